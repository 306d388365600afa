"""The source for text, JSON, CSV and tar files with an index, which makes them counted."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.origin import Origin
from feedline.data.refs import LazyBlock
from feedline.data.schema import Projection, Schema
from feedline.data.stream import Stream
from feedline.data.transform import ErrorPolicy, RowError
from feedline.errors import DataError
from feedline.io.formats.base import Chunk, Fragment, StreamedFormat
from feedline.io.stores.file import File
from feedline.order.indices import Indices, ramps
from feedline.order.spec import OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.runtime.task import check_still_wanted
from feedline.sources.counted import Fragments, in_shard
from feedline.sources.index.base import ChainedBlocks, FilesWithIndex, outdated
from feedline.sources.index.file import Index, edges
from feedline.sources.sequential_reader import SequentialReader
from feedline.sources.streamed.chunks import Parser
from feedline.sources.streamed.source import StreamedFiles

_BLOCKS_IN_ONE_GO = 2
_MANY_RANKS, _FEW_ROWS, _CHAINED_FRAGMENTS = 6, 64, 32
_UNKEPT_REASON = "the index has it as a bad record. `feedline check` says why"


class IndexedRecords(FilesWithIndex):
    """Columns, types and origins are those of the same files without an index."""

    def __init__(
        self, plain: StreamedFiles, reader: StreamedFormat, policy: ErrorPolicy, index: Index
    ) -> None:
        super().__init__(plain.files, plain.kind, plain.selected, plain.partitions)
        self._plain, self._format, self._policy, self._index = plain, reader, policy, index
        counts = index.counts
        self._bad_file = np.repeat(np.arange(len(self.files)), counts.bad)
        # A bad record is counted with the row that follows it, or with the last.
        self._bad_row = np.minimum(
            edges(counts.total)[self._bad_file] + counts.bad_row, index.rows - 1
        )
        most = 0 if policy.on_error == "raise" else policy.max_errors
        if most is not None and len(self._bad_row) > most:
            error = self._row_error(most)
            (place,) = self.places(int(self._bad_file[most]), [error.place[1]])
            limit = f"That is more bad rows than max_errors={most} allows."
            remedy = policy.remedy if policy.on_error == "raise" else limit
            raise DataError(f"read: {place}: {error.reason.rstrip('.')}. {remedy}")

    @property
    def schema(self) -> Schema:
        return self._plain.schema

    def arguments(self) -> dict[str, Any]:
        return self._plain.arguments()

    def _signature_of(self, files: Sequence[File]) -> str:
        return super()._signature_of(files) + self._format.options.signature()

    def size(self, order: OrderSpec) -> Size:
        rows = self._index.rows
        return Size(rows, max(1, int(self._index.first_bytes[-1]) // max(1, rows)))

    def fragments(self, order: OrderSpec) -> int:
        return len(self.all_fragments(order).file)

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return self._plain.origins(file, offsets)

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        return self._plain.whereabouts(file, offsets)

    def shuffle_advice(self) -> str | None:
        return None if np.all(self.enterable()) else "decompress the files, or write more of them"

    def enterable(self) -> NDArray[np.bool_]:
        counts = self._index.counts
        is_first: NDArray[np.bool_] = ramps(counts.entries) == 0
        return is_first | np.repeat(counts.head > 0, counts.entries)

    def reader_starts(self, entries: range) -> Sequence[int]:
        firsts = self._index.first_entries
        low, high = firsts.searchsorted([entries.start + 1, entries.stop])
        return list(dict.fromkeys(firsts[low:high].tolist()))

    def groups(self, scope: Scope, first: int = 0) -> Iterator[Fragments]:
        """Without a shuffle, long fragments give the same order and are cheaper to parse."""
        if first or scope.scatter or scope.ranks > 1:
            return super().groups(scope, first)
        return iter([in_shard(scope, self.joined(scope.run.sizes.chunk_bytes))])

    def slot(
        self,
        scope: Scope,
        needed: Projection,
        fragments: Fragments,
        slot: tuple[int, int],
        row: int,
    ) -> Stream:
        """Also report the bad records that the index has among the slot's rows.

        If the slot starts in the middle of a compressed file, that fragment is moved to the end.
        Otherwise the first batch would wait while the file's start is decompressed.
        """
        if scope.scatter and fragments.start[:1].any():
            fragments = fragments.take(np.roll(np.arange(len(fragments.file)), -1))
        bad, places = self._bad_in(fragments)
        for span in super().slot(scope, needed, fragments, slot, row):
            for each in bad[slice(*places.searchsorted([row, row := row + len(span.rows)]))]:
                if error := scope.run.report(self._row_error(each)):
                    raise error
            yield span

    def blocks_of(
        self, scope: Scope, needed: Projection, fragments: Fragments
    ) -> Iterator[tuple[LazyBlock, int]]:
        """If fragments are as small as one image, make no readers for those of other ranks."""
        count, each = len(fragments.file), partial(super().blocks_of, scope, needed)
        if scope.ranks < _MANY_RANKS or fragments.rows > _FEW_ROWS * count:
            yield from each(fragments)
            return

        def one(first: int, number: int) -> Iterator[tuple[LazyBlock, int]]:
            return each(fragments.take(np.array([first + number])))

        sizes, row_bytes = fragments.stop - fragments.start, self.size(scope.order).row_bytes
        for first in range(0, count, _CHAINED_FRAGMENTS):
            bounds = edges(sizes[first : first + _CHAINED_FRAGMENTS])
            yield ChainedBlocks(partial(one, first), bounds, row_bytes), int(bounds[-1])

    def _bad_in(self, fragments: Fragments) -> tuple[Indices, Indices]:
        """The numbers of the fragments' bad records, and their places among the fragments' rows."""
        index, (file, number, start, stop, _) = self._index, fragments
        firsts = index.first_rows[index.first_entries[file] + number]
        low, high = (self._bad_row.searchsorted(firsts + edge) for edge in (start, stop))
        bad = np.repeat(low, high - low) + ramps(high - low)
        shifts = edges(stop - start)[:-1] - firsts - start
        return bad, self._bad_row[bad] + np.repeat(shifts, high - low)

    def reader_blocks(
        self, scope: Scope, needed: Projection, file: int, entries: range, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        index = self._index
        total = int(index.first_rows[entries.stop] - index.first_rows[entries.start])
        nbytes = int(index.first_bytes[entries.stop] - index.first_bytes[entries.start])
        chunk_bytes = 2 * scope.run.sizes.chunk_bytes
        if nbytes <= _BLOCKS_IN_ONE_GO * chunk_bytes:
            chunk_bytes = nbytes + 1
        parser = partial(self._plain.parser, file, needed, scope.pass_seed)
        chunks = self._chunks(file, entries, parser, chunk_bytes)
        reader = _RecordReader(scope, self.files[file], chunks, total)
        size, resident = max(1, total * chunk_bytes // nbytes), int(index.counts.resident[file])
        return reader.blocks(rows.start, rows.stop, size, nbytes / total, resident)

    def _chunks(
        self, file: int, entries: range, make_parser: Callable[[], Parser], size: int
    ) -> Iterator[tuple[Parser, Chunk]]:
        """A generator, so that a fragment of another rank costs next to nothing."""
        index, parser = self._index, make_parser()
        first, beyond = index.first_entries[file : file + 2].tolist()
        zero, start, stop = index.first_bytes[[first, entries.start, entries.stop]].tolist()
        end, head = None if entries.stop == beyond else stop - zero, index.counts.head[file]
        fragment = Fragment.between(self.files[file], start - zero, end, index.heads[head])
        for chunk in self._format.chunks(fragment, repeat(size), parser.columns):
            yield parser, chunk

    def _row_error(self, bad: int) -> RowError:
        index = self._index
        place = (self.first_file + int(self._bad_file[bad]), int(index.counts.bad_offset[bad]))
        reason = index.reasons[bad] if bad < len(index.reasons) else _UNKEPT_REASON
        return RowError(0, place, "read", reason, self._policy)


class _RecordReader(SequentialReader[Iterator[tuple[Parser, Chunk]]]):
    def __init__(
        self, scope: Scope, file: File, chunks: Iterator[tuple[Parser, Chunk]], rows: int
    ) -> None:
        super().__init__(scope, file, chunks)
        self._rows = rows
        self._held: Block | None = None
        """What is left of the last block. It starts at the row `_row`."""

    def _block(self, start: int, stop: int) -> Block:
        slices = []
        while self._row < stop:
            if (block := self._next()) is None:
                raise outdated(self._file, "fewer")
            used = min(len(block), stop - self._row)
            if (skipped := max(0, start - self._row)) < used:
                slices.append(block.slice(skipped, used))
            self._held = block.slice(used, len(block)) if used < len(block) else None
            self._row += used
        if stop == self._rows and self._next() is not None:
            raise outdated(self._file, "more")
        if stop == self._stop:
            self._open_file, self._held = iter(()), None  # Closes the file.
        block = Block.concat(slices)
        self._run.metrics.meter("read", len(block), block.nbytes)
        return block

    def _next(self) -> Block | None:
        """The next rows, if there are any."""
        if self._held is not None:
            return self._held
        for parser, chunk in self._open_file:
            check_still_wanted()
            if len(block := self._run.workers.compute(_parse, (), parser, chunk)):
                return block
        return None


def _parse(_: tuple[()], parser: Parser, chunk: Chunk) -> Block:
    return parser(chunk)[0]
