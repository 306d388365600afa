"""Text, JSON, CSV and tar as counted sources, whose fragments are read when they are needed."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import repeat
from math import inf
from typing import Any

import numpy as np

from feedline.data.block import Block
from feedline.data.origin import Origin
from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.schema import Projection, Schema
from feedline.data.transform import ErrorPolicy, Identity, RowError
from feedline.errors import DataError
from feedline.io.formats.base import Chunk, Fragment, StreamedFormat
from feedline.io.stores.checksums import checksum
from feedline.io.stores.file import File
from feedline.order.hashing import derive
from feedline.order.indices import Indices, by_key, inverse
from feedline.order.spec import OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.runtime.gather import join
from feedline.runtime.task import check_still_wanted
from feedline.sources.counted import CountedFiles, Fragments
from feedline.sources.index.file import Index, edges
from feedline.sources.streamed import Parser, StreamedFiles
from feedline.sources.table_reader import SequentialReader

_BLOCKS_IN_ONE_GO = 2
_UNKEPT_REASON = "the index has it as a bad record. `feedline check` says why"


class WithIndex(CountedFiles):
    """Small fragments that follow one another are permuted as one, though each is read by itself.

    So a window of very many small files costs no more to lay out than one of a few large files.
    """

    _index: Index

    @abstractmethod
    def own_blocks(
        self, scope: Scope, needed: Projection, file: int, number: int, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        """`blocks`, for rows that lie within the one fragment."""

    def count(self) -> int:
        return self._index.rows

    def shuffled_bytes(self) -> float:
        return inf

    def identity(self) -> Identity:
        plain, (entries, content) = super().identity(), self._digests
        return plain._replace(
            arguments={**plain.arguments, "index": (entries, content)},
            signature=f"{plain.signature} indexed {entries:016x}",
        )

    def all_fragments(self, order: OrderSpec) -> Fragments:
        return self._joined

    def blocks(
        self, scope: Scope, needed: Projection, file: int, number: int, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        index = self._index
        first = int(index.first_fragments[file]) + number
        if rows.stop <= index.counts.rows[first]:
            return self.own_blocks(scope, needed, file, number, rows)
        start = index.first_rows[first]
        stop = int(index.first_rows.searchsorted(start + rows.stop))
        bounds = index.first_rows[first : stop + 1] - start
        row_bytes = int(index.counts.nbytes[first:stop].sum()) / bounds[-1]
        refer = partial(self._refer, scope, needed, first)
        return iter([(_Several(refer, bounds - rows.start, row_bytes), len(rows))])

    def _refer(self, scope: Scope, needed: Projection, first: int, later: int) -> RowRefs:
        """All rows of a fragment."""
        index, fragment = self._index, first + later
        file = int(index.first_fragments.searchsorted(fragment, "right")) - 1
        number, rows = fragment - int(index.first_fragments[file]), int(index.counts.rows[fragment])
        blocks = self.own_blocks(scope, needed, file, number, range(rows))
        return RowRefs.concat([RowRefs.of(lazy, np.arange(length)) for lazy, length in blocks])

    @cached_property
    def _joined(self) -> Fragments:
        index, counts = self._index, self._index.counts
        stretch, large = (
            edges(counts.nbytes)[:-1] // index.spacing,
            counts.nbytes > index.spacing / 2,
        )
        firsts = np.flatnonzero(large | np.roll(large, 1) | (np.diff(stretch, prepend=-1) > 0))
        file = index.first_fragments.searchsorted(firsts, "right") - 1
        rows = np.diff(index.first_rows[firsts], append=index.rows)
        number, resident = firsts - index.first_fragments[file], counts.resident.max(initial=0)
        return Fragments(file, number, np.zeros_like(rows), rows, int(resident))

    @cached_property
    def _digests(self) -> tuple[int, int]:
        """Of what positions rely on, and of the content."""
        counts = self._index.counts
        fragments, rows, content = (
            checksum(each.astype("<u4").data)
            for each in (counts.fragments, counts.rows, counts.checksums)
        )
        return derive(self._index.spacing, fragments, rows), content


class _Several(LazyBlock):
    """The rows of small fragments, which start at `bounds`."""

    def __init__(self, refer: Callable[[int], RowRefs], bounds: Indices, row_bytes: float) -> None:
        self._refer, self._bounds, self.row_bytes = refer, bounds, row_bytes
        self._fragments: dict[int, RowRefs] = {}
        self._lock = threading.Lock()

    def take(self, index: Indices) -> Block:
        return join(self._rows(index))

    def take_apart(self, index: Indices) -> Sequence[tuple[Block, Indices | slice]]:
        return list(self._rows(index).taken())

    def prefetch(self, index: Indices) -> None:
        self._rows(index).prefetch()

    def _rows(self, index: Indices) -> RowRefs:
        groups = by_key(self._bounds.searchsorted(index, "right") - 1)
        with self._lock:
            self._fragments |= {n: self._refer(n) for n, _ in groups if n not in self._fragments}
        parts = [self._fragments[n][index[places] - self._bounds[n]] for n, places in groups]
        if len(parts) == 1:
            return parts[0]
        return RowRefs.concat(parts)[inverse(np.concatenate([places for _, places in groups]))]


class IndexedRecords(WithIndex):
    """Columns, types and origins are those of the same files without an index."""

    def __init__(
        self, plain: StreamedFiles, reader: StreamedFormat, policy: ErrorPolicy, index: Index
    ) -> None:
        super().__init__(plain.files, plain.kind, plain.selected, plain.partitions)
        self._plain, self._format, self._policy, self._index = plain, reader, policy, index
        counts = index.counts
        self._offsets = edges(counts.nbytes)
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

    def size(self, order: OrderSpec) -> Size:
        rows = self._index.rows
        return Size(rows, max(1, int(self._offsets[-1]) // max(1, rows)))

    def fragments(self, order: OrderSpec) -> int:
        return len(self._joined.file)

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return self._plain.origins(file, offsets)

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        return self._plain.whereabouts(file, offsets)

    def blocks(
        self, scope: Scope, needed: Projection, file: int, number: int, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        if len(self._bad_row):
            start = self._index.first_rows[self._index.first_fragments[file] + number]
            for bad in range(*self._bad_row.searchsorted([start + rows.start, start + rows.stop])):
                if error := scope.run.report(self._row_error(bad)):
                    raise error
        return super().blocks(scope, needed, file, number, rows)

    def own_blocks(
        self, scope: Scope, needed: Projection, file: int, number: int, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        counts, own = self._index.counts, int(self._index.first_fragments[file]) + number
        total, nbytes = int(counts.rows[own]), int(counts.nbytes[own])
        chunk_bytes = 2 * scope.run.sizes.chunk_bytes
        if nbytes <= _BLOCKS_IN_ONE_GO * chunk_bytes:
            chunk_bytes = nbytes + 1
        parser = partial(self._plain.parser, file, needed, scope.pass_seed)
        chunks = self._chunks(file, own, parser, chunk_bytes)
        reader = _RecordReader(scope, self.files[file], chunks, total)
        size, resident = max(1, total * chunk_bytes // nbytes), int(counts.resident[file])
        return reader.blocks(rows.start, rows.stop, size, nbytes / total, resident)

    def _chunks(
        self, file: int, own: int, make_parser: Callable[[], Parser], size: int
    ) -> Iterator[tuple[Parser, Chunk]]:
        """A generator, so that a fragment of another rank costs next to nothing."""
        index, fragment, parser = self._index, Fragment(self.files[file]), make_parser()
        if (head := index.heads[index.counts.head[file]]) is not None:
            start, stop = (
                self._offsets[own : own + 2] - self._offsets[index.first_fragments[file]]
            ).tolist()
            end = stop if stop < fragment.file.size else None
            fragment = Fragment.between(fragment.file, start, end, head)
        for chunk in self._format.chunks(fragment, repeat(size), parser.columns):
            yield parser, chunk

    def _row_error(self, bad: int) -> RowError:
        index = self._index
        place = (self.first_file + int(self._bad_file[bad]), int(index.counts.bad_offset[bad]))
        reason = index.reasons[bad] if bad < len(index.reasons) else _UNKEPT_REASON
        return RowError(0, place, "read", reason, self._policy)


class _RecordReader(SequentialReader):
    def __init__(
        self, scope: Scope, file: File, chunks: Iterator[tuple[Parser, Chunk]], rows: int
    ) -> None:
        super().__init__(scope, file, chunks)
        self._rows = rows
        self._held: Block | None = None
        """It starts with the row `_row`."""

    def _block(self, start: int, stop: int) -> Block:
        slices = []
        while self._row < stop:
            if (block := self._next()) is None:
                raise self._miscounted("fewer")
            used = min(len(block), stop - self._row)
            if (skipped := max(0, start - self._row)) < used:
                slices.append(block.slice(skipped, used))
            self._held = block.slice(used, len(block)) if used < len(block) else None
            self._row += used
        if stop == self._rows and self._next() is not None:
            raise self._miscounted("more")
        if stop == self._stop:
            self._batches, self._held = iter(()), None  # Closes the file.
        block = Block.concat(slices)
        self._run.metrics.meter("read", len(block), block.nbytes)
        return block

    def _next(self) -> Block | None:
        """The next rows, if there are any."""
        if self._held is not None:
            return self._held
        for parser, chunk in self._batches:
            check_still_wanted()
            if len(block := self._run.workers.compute(_parse, (), parser, chunk)):
                return block
        return None

    def _miscounted(self, which: str) -> DataError:
        return DataError(
            f"read: {self._file.path} has {which} rows than its index says. "
            "Run `feedline index --update`, after which saved states do not resume."
        )


def _parse(_: tuple[()], parser: Parser, chunk: Chunk) -> Block:
    return parser(chunk)[0]
