"""The tasks that turn the fragments of streamed files into blocks.

A format cuts a fragment into chunks of bytes, and any worker can parse a chunk. Remote fragments
are opened ahead of their turn. A cluster's worker may also read the bytes itself.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, groupby, islice, repeat
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from feedline.data.block import Block, by_name, column_in
from feedline.data.column import ABSENT
from feedline.data.origin import Origins
from feedline.data.schema import Projection
from feedline.errors import FeedlineError
from feedline.io.formats.base import Chunk, Fragment, Parsed, StreamedFormat
from feedline.io.formats.compression import is_sequential
from feedline.io.formats.types import cast
from feedline.io.stores.file import File
from feedline.order.hashing import scramble
from feedline.order.indices import Indices
from feedline.order.shards import Part
from feedline.runtime.pools import OrderedMap, Task
from feedline.runtime.run import InCaller, Run
from feedline.sources.on_workers import read_on_a_worker, workers_may_read

T = TypeVar("T")

_AHEAD_FRAGMENTS, _AHEAD_BYTES, _AHEAD_CHUNK_BYTES = 64, 32 << 20, 64 << 10
_MOST_TOGETHER = 8
"""The most fragments in one task."""
_WORKER_CHUNK_BYTES = 2 << 20


class Extent(NamedTuple):
    """Where the records of a block lie in their file, and which bad ones lie between them."""

    place: tuple[int, ...]
    """Of their fragment, in its interleave slot."""
    file: int
    offsets: Indices
    bad: Sequence[tuple[int, str]]
    error: Exception | None = None
    """Why the file cannot be read beyond these."""


@dataclass(frozen=True)
class Parser:
    """Turns the chunks of one fragment into blocks, on whichever worker is free."""

    file: int
    name: str
    pass_seed: int
    types: Mapping[str, pa.DataType]
    constants: Mapping[str, pa.Scalar]
    columns: Projection
    """The columns to ask the format for."""
    needed: Projection
    """The columns that a block keeps."""
    always: tuple[str, ...]
    """The columns that a block gets even if no row has them."""
    place: tuple[int, ...] = ()
    part: Part = (0, 1)

    def __call__(self, chunk: Chunk) -> tuple[Block, Extent]:
        return self.block(chunk())

    def block(self, parsed: Parsed) -> tuple[Block, Extent]:
        parsed = self._typed(self._with_constants(self._in_part(parsed)))
        origins = Origins.of(self.file, self.name, parsed.offsets, self.pass_seed)
        block = Block(parsed.data, origins).only(self.needed)
        if self.always:
            block = block.select(self.always)
        return block, Extent(self.place, self.file, parsed.offsets, parsed.bad)

    def _in_part(self, parsed: Parsed) -> Parsed:
        """If several shards share the file, a hash of each record's offset says whose it is."""
        if self.part == (0, 1):
            return parsed
        offsets = np.append(parsed.offsets, np.array([at for at, _ in parsed.bad], np.int64))
        point = (scramble(self.pass_seed, offsets) >> np.uint64(11)) / 2**53
        good, bad = np.split(
            (self.part[0] <= point) & (point < self.part[1]), [len(parsed.offsets)]
        )
        return parsed.take(np.flatnonzero(good))._replace(bad=list(compress(parsed.bad, bad)))

    def _with_constants(self, parsed: Parsed) -> Parsed:
        if not self.constants:
            return parsed
        rows = len(parsed.offsets)
        columns = dict(parsed.data if isinstance(parsed.data, dict) else by_name(parsed.data))
        for name, value in self.constants.items():
            own = column_in(columns, name, rows)
            if isinstance(own, list) and all(cell is ABSENT for cell in own):
                columns[name] = pa.repeat(value, rows)
            elif isinstance(own, list):  # A row's own value comes before its folder's.
                columns[name] = [value.as_py() if cell is ABSENT else cell for cell in own]
        return parsed._replace(data=columns)

    def _typed(self, parsed: Parsed) -> Parsed:
        if not isinstance(parsed.data, dict):  # The format has applied the types itself.
            return parsed
        columns = dict(parsed.data)
        invalid: dict[int, str] = {}
        for name, arrow_type in self.types.items():
            values = column_in(columns, name, len(parsed.offsets))
            columns[name], reasons = cast(name, values, arrow_type)
            invalid = reasons | invalid
        return parsed._replace(data=columns).without(invalid)


class UnparsedChunk(NamedTuple):
    parser: Parser
    chunk: Chunk
    most_bytes: int | None
    """What the chunk holds at most. None if only the size that was asked for bounds it."""


class UnreadFragment(NamedTuple):
    parser: Parser
    fragment: Fragment

    @property
    def nbytes(self) -> int:
        fragment = self.fragment
        return (fragment.stop or fragment.file.size) - (fragment.resume or fragment.start)

    def chunks(self, reader: StreamedFormat, sizes: Iterator[int]) -> Iterator[UnparsedChunk]:
        most = None if is_sequential(self.fragment.file) else self.nbytes
        # Only the first chunk can be a small one that is all of the fragment.
        bounds = chain([most], repeat(None))
        chunks = reader.chunks(self.fragment, sizes, self.parser.columns)
        yield from map(UnparsedChunk, repeat(self.parser), chunks, bounds)


def chunks_in_turn(
    reader: StreamedFormat, fragments: Iterator[UnreadFragment], sizes: Iterator[int]
) -> Generator[UnparsedChunk]:
    for each in fragments:
        yield from each.chunks(reader, sizes)


Blocks: TypeAlias = list[tuple[Block, Sequence[Extent]]]


def parse_tasks(
    reader: StreamedFormat, chunks: Generator[UnparsedChunk], sizes: Iterator[int]
) -> Iterator[Callable[[], Blocks]]:
    """The tasks that parse these chunks. Several small fragments share a task, and then a block.

    That is because gathering rows costs the same for each block of a window, however small it is.
    """
    some: list[UnparsedChunk] = []
    room = 0
    try:
        for each in chunks:
            if each.most_bytes is None:
                room = 0
            else:
                room = (room if some else next(sizes)) - each.most_bytes
            some.append(each)
            del each
            if room <= 0 or len(some) == _MOST_TOGETHER:
                yield partial(_parse_chunks, type(reader), _emptied(some))
    except Exception:
        if some:  # The rows before an error are still good.
            yield partial(_parse_chunks, type(reader), some)
        raise
    finally:
        chunks.close()
    if some:
        yield partial(_parse_chunks, type(reader), some)


def _emptied(items: list[T]) -> list[T]:
    """Move the items to a new list, so that a waiting generator keeps no parsed chunk alive."""
    taken, items[:] = items.copy(), []
    return taken


def _parse_chunks(kind: type[StreamedFormat], chunks: list[UnparsedChunk]) -> Blocks:
    parsed = kind.parse_all([each.chunk for each in chunks])
    made = map(Parser.block, (each.parser for each in chunks), parsed)
    alike = (zip(*some, strict=True) for _, some in groupby(made, lambda each: each[0].layout))
    return [(Block.concat(blocks), extents) for blocks, extents in alike]


_ChunkReader: TypeAlias = Callable[[Iterator[int]], Iterator[T]]
"""Given the sizes of chunks, those of one fragment. It does nothing until one is asked for."""


def opened_ahead(
    run: Run, readers: Iterator[tuple[int, _ChunkReader[T]]], sizes: Iterator[int], share: float
) -> Generator[T]:
    """The chunks of one fragment after another, with the next few opened to hide their latency.

    A waiting fragment holds one chunk. Unless that is all of it, the rest waits in the socket.
    """

    def open_fragment(read: _ChunkReader[T], nbytes: int) -> Iterator[T]:
        # `sizes` is one generator, which only the fragment whose turn it is may advance.
        size = max(_AHEAD_CHUNK_BYTES, nbytes * (nbytes <= run.sizes.chunk_bytes))
        current: list[Iterator[int]] = [repeat(size)]
        chunks = read(iter(lambda: next(current[0]), None))
        first = list(islice(chunks, 1))

        def in_its_turn() -> Iterator[T]:
            current[0] = sizes
            yield from first
            yield from chunks

        return in_its_turn()

    def has_room(fragments: int, nbytes: float) -> bool:
        return begun and fragments < _AHEAD_FRAGMENTS * share and nbytes < _AHEAD_BYTES * share

    begun = False
    tasks = (Task(partial(open_fragment, read, nbytes), nbytes) for nbytes, read in readers)
    with closing(OrderedMap(partial(run.submit_read, io_bound=True), tasks, has_room)) as opened:
        for chunks in opened:
            with closing(chunks):  # type: ignore[type-var]
                # Only then look ahead, so that the first batch does not queue behind later ones.
                yield from islice(chunks, 1)
                begun = True
                opened.fill()
                yield from chunks


def suits_a_worker(run: Run, reader: StreamedFormat, unread: UnreadFragment) -> bool:
    """A task's result must be small, so a worker reads a large file only if it can be cut."""
    file = unread.fragment.file
    if not workers_may_read(run, file) or is_sequential(file):
        return False
    with suppress(FeedlineError):  # Reading meets it again, after the rows that come before.
        small = file.size <= run.sizes.chunk_bytes
        return small or (reader.splittable and reader.can_split(file))
    return False


def worker_tasks(
    run: Run, reader: StreamedFormat, fragments: Iterator[UnreadFragment]
) -> Iterator[Callable[[], Blocks]]:
    """As `parse_tasks`, but each task also reads its bytes, on a cluster's worker if it can."""
    some: list[UnreadFragment] = []
    size = run.sizes.chunk_bytes
    for each in (part for fragment in fragments for part in _cut(fragment, size)):
        full = len(some) == _MOST_TOGETHER or sum(s.nbytes for s in some) + each.nbytes > size
        if some and (full or each.fragment.file.store is not some[0].fragment.file.store):
            yield InCaller(_read_anywhere, run, reader, some)
            some = []
        some.append(each)
    yield InCaller(_read_anywhere, run, reader, some)


def _cut(unread: UnreadFragment, nbytes: int) -> Iterator[UnreadFragment]:
    parser, fragment = unread
    while fragment.file.size > nbytes < UnreadFragment(parser, fragment).nbytes * 0.8:
        stop = (fragment.resume or fragment.start) + nbytes
        yield UnreadFragment(parser, fragment._replace(stop=stop))
        fragment = fragment._replace(start=stop, resume=None)
    yield UnreadFragment(parser, fragment)


def _read_anywhere(run: Run, reader: StreamedFormat, some: list[UnreadFragment]) -> Blocks:
    files = [each.fragment.file for each in some]
    bare = [(parser, fragment[1:]) for parser, fragment in some]
    if (blocks := read_on_a_worker(run, _read_all, reader, files, bare)) is not None:
        return blocks
    chunks: list[UnparsedChunk] = []
    try:
        chunks.extend(chunks_in_turn(reader, iter(some), repeat(run.sizes.chunk_bytes)))
    except FeedlineError as error:  # The rows before it are still good.
        nothing = np.empty(0, np.int64)
        failed = Block({}, Origins.of(0, "", nothing, 0)), [Extent((), 0, nothing, (), error)]
        return [*_parse_chunks(type(reader), chunks), failed]
    return _parse_chunks(type(reader), chunks)


def _read_all(reader: StreamedFormat, files: list[File], bare: list[tuple[Parser, Any]]) -> Blocks:
    some = (
        UnreadFragment(p, Fragment(file, *rest))
        for file, (p, rest) in zip(files, bare, strict=True)
    )
    chunks = chunks_in_turn(reader, some, repeat(_WORKER_CHUNK_BYTES))
    return _parse_chunks(type(reader), list(chunks))
