"""Tasks in which a cluster's worker reads fragments of streamed files, and parses them too."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import repeat
from typing import Any

import numpy as np

from feedline.data.block import Block
from feedline.data.origin import Origins
from feedline.errors import FeedlineError
from feedline.io.formats.base import Fragment, StreamedFormat
from feedline.io.formats.compression import is_sequential
from feedline.io.stores.file import File
from feedline.runtime.run import InCaller, Run
from feedline.sources.on_workers import read_on_a_worker, workers_may_read
from feedline.sources.streamed.chunks import (
    MOST_TOGETHER,
    Blocks,
    Extent,
    Parser,
    Unparsed,
    Unread,
    in_turn,
    parse_chunks,
)

_WHOLE_CHUNK_BYTES = 2 << 20


def suits_a_worker(run: Run, reader: StreamedFormat, unread: Unread) -> bool:
    """A task's result must be small, so a large file must be one that can be cut."""
    file = unread.fragment.file
    if not workers_may_read(run, file) or is_sequential(file):
        return False
    with suppress(FeedlineError):  # Reading meets it again, after the rows that come before.
        small = file.size <= run.sizes.chunk_bytes
        return small or (reader.splittable and reader.can_split(file))
    return False


def on_workers(
    run: Run, reader: StreamedFormat, fragments: Iterator[Unread]
) -> Iterator[Callable[[], Blocks]]:
    """As `together`, but each task also reads its bytes."""
    some: list[Unread] = []
    size = run.sizes.chunk_bytes
    for each in (part for fragment in fragments for part in _cut(fragment, size)):
        full = len(some) == MOST_TOGETHER or sum(s.nbytes for s in some) + each.nbytes > size
        if some and (full or each.fragment.file.store is not some[0].fragment.file.store):
            yield InCaller(_read_anywhere, run, reader, some)
            some = []
        some.append(each)
    yield InCaller(_read_anywhere, run, reader, some)


def _cut(unread: Unread, nbytes: int) -> Iterator[Unread]:
    parser, fragment = unread
    while fragment.file.size > nbytes < Unread(parser, fragment).nbytes * 0.8:
        stop = (fragment.resume or fragment.start) + nbytes
        yield Unread(parser, fragment._replace(stop=stop))
        fragment = fragment._replace(start=stop, resume=None)
    yield Unread(parser, fragment)


def _read_anywhere(run: Run, reader: StreamedFormat, some: list[Unread]) -> Blocks:
    files = [each.fragment.file for each in some]
    bare = [(parser, fragment[1:]) for parser, fragment in some]
    if (blocks := read_on_a_worker(run, _read_all, reader, files, bare)) is not None:
        return blocks
    chunks: list[Unparsed] = []
    try:
        chunks.extend(in_turn(reader, iter(some), repeat(run.sizes.chunk_bytes)))
    except FeedlineError as error:  # The rows before it are still good.
        nothing = np.empty(0, np.int64)
        failed = Block({}, Origins.of(0, "", nothing, 0)), [Extent((), 0, nothing, (), error)]
        return [*parse_chunks(chunks), failed]
    return parse_chunks(chunks)


def _read_all(reader: StreamedFormat, files: list[File], bare: list[tuple[Parser, Any]]) -> Blocks:
    some = (Unread(p, Fragment(file, *rest)) for file, (p, rest) in zip(files, bare, strict=True))
    return parse_chunks(list(in_turn(reader, some, repeat(_WHOLE_CHUNK_BYTES))))
