"""From the fragments of streamed files to blocks: opening them ahead, and parsing their chunks."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, groupby, islice, repeat
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from feedline.data.block import Block, by_name, column_in
from feedline.data.column import ABSENT
from feedline.data.origin import Origins
from feedline.data.schema import Projection
from feedline.io.formats.base import Chunk, Fragment, Parsed, StreamedFormat
from feedline.io.formats.compression import is_sequential
from feedline.io.formats.types import cast
from feedline.order.hashing import scramble
from feedline.order.indices import Indices
from feedline.order.shards import Part
from feedline.runtime.pools import OrderedMap, Task
from feedline.runtime.run import Run

T = TypeVar("T")

_AHEAD_FRAGMENTS, _AHEAD_BYTES, _AHEAD_CHUNK_BYTES = 64, 32 << 20, 64 << 10
MOST_TOGETHER = 8


class Extent(NamedTuple):
    """Where the records of a block lie."""

    place: tuple[int, ...]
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
    """Those to ask the format for."""
    needed: Projection
    always: tuple[str, ...]
    place: tuple[int, ...] = ()
    part: Part = (0, 1)

    def __call__(self, chunk: Chunk) -> tuple[Block, Extent]:
        parsed = self._typed(self._with_constants(self._own(chunk())))
        origins = Origins.of(self.file, self.name, parsed.offsets, self.pass_seed)
        block = Block(parsed.data, origins).only(self.needed)
        if self.always:
            block = block.select(self.always)
        return block, Extent(self.place, self.file, parsed.offsets, parsed.bad)

    def _own(self, parsed: Parsed) -> Parsed:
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


class Unparsed(NamedTuple):
    parser: Parser
    chunk: Chunk
    most_bytes: int | None
    """What the chunk holds at most. None if only the size that was asked for bounds it."""


class Unread(NamedTuple):
    parser: Parser
    fragment: Fragment

    @property
    def nbytes(self) -> int:
        fragment = self.fragment
        return (fragment.stop or fragment.file.size) - (fragment.resume or fragment.start)

    def chunks(self, reader: StreamedFormat, sizes: Iterator[int]) -> Iterator[Unparsed]:
        most = None if is_sequential(self.fragment.file) else self.nbytes
        # If there is more than one, they are as large as they should be.
        bounds = chain([most], repeat(None))
        chunks = reader.chunks(self.fragment, sizes, self.parser.columns)
        yield from map(Unparsed, repeat(self.parser), chunks, bounds)


def in_turn(
    reader: StreamedFormat, fragments: Iterator[Unread], sizes: Iterator[int]
) -> Generator[Unparsed]:
    for each in fragments:
        yield from each.chunks(reader, sizes)


Blocks: TypeAlias = list[tuple[Block, Sequence[Extent]]]


def together(chunks: Generator[Unparsed], sizes: Iterator[int]) -> Iterator[Callable[[], Blocks]]:
    """Tasks that parse the chunks. Small fragments share one, and then a block.

    Gathering rows costs the same for each block of a window, however small it is.
    """
    some: list[Unparsed] = []
    room = 0
    try:
        for each in chunks:
            if each.most_bytes is None:
                room = 0
            else:
                room = (room if some else next(sizes)) - each.most_bytes
            some.append(each)
            del each
            if room <= 0 or len(some) == MOST_TOGETHER:
                yield partial(parse_chunks, _emptied(some))
    except Exception:
        if some:  # The rows before an error are still good.
            yield partial(parse_chunks, some)
        raise
    finally:
        chunks.close()
    if some:
        yield partial(parse_chunks, some)


def _emptied(items: list[T]) -> list[T]:
    """Every interleave slot waits at a yield, and must not keep a chunk that has been parsed."""
    taken, items[:] = items.copy(), []
    return taken


def parse_chunks(chunks: list[Unparsed]) -> Blocks:
    parsed = (parser(chunk) for parser, chunk, _ in chunks)
    alike = (zip(*some, strict=True) for _, some in groupby(parsed, lambda each: each[0].layout))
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
