"""Reading table files: their footers, and their fragments a block at a time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.data import old_arrow
from feedline.data.block import Block
from feedline.data.column import arrow_concat
from feedline.data.foreign_types import converted_field
from feedline.data.origin import Origins
from feedline.data.refs import LazyBlock
from feedline.data.stacked import stacked
from feedline.errors import DataError, FeedlineError
from feedline.io.formats.base import FETCHED, TableFormat, TableLayout
from feedline.io.formats.compression import codec_of
from feedline.io.stores.file import File, for_each
from feedline.order.spec import OrderSpec
from feedline.plan.physical import Scope
from feedline.runtime.pools import io_map
from feedline.runtime.run import Run
from feedline.runtime.task import check_still_wanted
from feedline.sources.on_workers import read_on_a_worker, workers_may_read
from feedline.sources.sequential_reader import SequentialReader, UnreadRows
from feedline.sources.tables.schemas import TargetSchema

_BLOCKS_IN_ONE_GO = 8
_LARGE_LAYOUTS_AT_ONCE = 4
_MOST_BYTES_FROM_A_WORKER = 256 << 20
_WAIT_FOR_A_WORKER = 1.0
"""After so many seconds an I/O thread decodes by itself: all workers may be waiting for one."""
_NARROW = 0.4
"""A filter's columns are read ahead of the others only if they take at most this part of a row."""


@contextmanager
def _as_data_error(file: File, problem: str) -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"read: {file.path}: {problem} ({str(error).strip()}).") from error


def read_layouts(
    reader: TableFormat, kind: str, order: OrderSpec, files: Sequence[File]
) -> list[TableLayout]:
    """Read the footers of these files, and check their schemas.

    Large footers are parsed by only a few threads, since an allocator keeps the memory that each
    thread has freed.
    """
    problem = f"not a readable {kind} file"
    checked: list[pa.Schema] = []

    def begin(file: File) -> TableLayout | Callable[[], TableLayout]:
        if not file.size:
            return TableLayout(pa.schema([]), [], [], 0, None)
        with _as_data_error(file, problem):
            try:
                return reader.layout(file, order)
            except ValueError as error:
                if codec := codec_of(file.read(0, 10)):
                    raise DataError(
                        f"read: {file.path}: a {kind} file cannot be entered midway while it is "
                        f"inside {codec}. Decompress it first."
                    ) from error
                raise

    def finish(number: int) -> TableLayout:
        with _as_data_error(files[number], problem):
            layout = found() if callable(found := begun[number]) else found
            if len(set(layout.schema.names)) < len(layout.schema):
                raise ValueError("two columns have the same name")
            if not checked or not layout.schema.equals(checked[-1], check_metadata=True):
                for field in layout.schema:
                    converted_field(field)  # So that a damaged one is reported with its file.
                old_arrow.warn_of_unknown_types(layout.schema)
                checked.append(layout.schema)
        return layout

    begun = for_each(begin, files)
    if any(file.store.remote for file in files) and sum(map(callable, begun)) > 1:
        return list(io_map(finish, range(len(files)), _LARGE_LAYOUTS_AT_ONCE))
    return list(map(finish, range(len(files))))


class TableFragment(NamedTuple):
    format: TableFormat
    file: File
    layout: TableLayout
    number: int
    """Among the fragments of its file."""
    file_number: int
    """The number that the file has in origins."""
    first_row: int


def _from_a_worker(
    run: Run, reader: TableFormat, file: File, *arguments: Any
) -> Iterator[pa.RecordBatch]:
    """As `reader.batches`, but a cluster's worker reads them, and sends them all at once."""
    batches = run.in_context(lambda: read_on_a_worker(run, _batches, reader, [file], *arguments))
    if batches is None:
        yield from reader.batches(file, *arguments)
    while batches:
        yield batches.pop(0)


def _batches(reader: TableFormat, files: list[File], *arguments: Any) -> list[pa.RecordBatch]:
    batches, nbytes = [], 0
    for batch in reader.batches(files[0], *arguments):
        if (nbytes := nbytes + old_arrow.nbytes(batch)) > 2 * _MOST_BYTES_FROM_A_WORKER:
            raise MemoryError("a row group is far larger than its footer suggests")
        if batch is not FETCHED:
            batches.append(batch)
    return batches


class FragmentReader(SequentialReader[Iterator[pa.RecordBatch]]):
    """Reads one row group or record batch, and gives its rows in the `target` schema."""

    def __init__(self, scope: Scope, fragment: TableFragment, target: TargetSchema) -> None:
        reader, file, layout, number, self._file_number, self._first_row = fragment
        present = set(layout.schema.names)
        stored = [name for name in target.names if name in present]
        nbytes, rows = reader.projected_bytes(layout, number, stored), layout.rows[number]
        self._row_bytes = max(1, nbytes / rows)
        self._size = max(1, int(2 * scope.run.sizes.chunk_bytes / self._row_bytes))
        self._part, resident, on_a_worker = None, 0, False
        batches: Iterator[pa.RecordBatch] = iter(())
        if layout.least_rows and layout.least_rows[number]:
            self._part = partial(reader.part, file, layout, number, stored)
        else:
            # An open reader holds several times its pages, so a small fragment is read in one go.
            if rows <= _BLOCKS_IN_ONE_GO * self._size:
                self._size = rows
            batches = reader.batches(file, layout, number, stored, self._size)
            resident = layout.resident * nbytes // max(1, layout.nbytes[number])
            most = min(_MOST_BYTES_FROM_A_WORKER, scope.run.budget.limits.readers / 2)
            if on_a_worker := nbytes <= most and workers_may_read(scope.run, file):
                arguments = (layout, number, stored, self._size)
                batches, resident = _from_a_worker(scope.run, reader, file, *arguments), nbytes
        super().__init__(scope, file, batches)
        self._resident, self._io_bound = resident, self._io_bound or on_a_worker
        self._pass_seed, self._as_block = scope.pass_seed, stacked if scope.scatter else Block
        self._target, self._with_target = target, partial(FragmentReader, scope, fragment)
        self._columns = reader.columns
        self._held: pa.RecordBatch | None = None
        self._cut, self._decoding_began = (0, 0, 0), threading.Event()
        self._narrow: dict[frozenset[str], dict[int, tuple[LazyBlock, int]]] = {}
        """The blocks of `only` by their starts, each with the rows that are yet to be taken."""

    def rows(self, rows: range) -> Iterator[tuple[LazyBlock, int]]:
        """Some rows of the fragment, as lazy blocks with their lengths."""
        size = rows.stop if self._part and len(rows) <= self._size else self._size
        self._cut = (rows.start, rows.stop, size)
        return self.blocks(*self._cut, self._row_bytes, self._resident)

    def only(self, start: int, columns: frozenset[str], rows: int) -> LazyBlock | None:
        if start not in self._narrow.get(columns, ()):
            names = [name for name in self._target.names if name in columns]
            other = self._with_target(self._target._replace(names=names))
            if names and other._row_bytes > _NARROW * self._row_bytes:
                return None
            blocks = other.blocks(*self._cut, other._row_bytes, other._resident)
            self._narrow[columns], at = {}, self._cut[0]
            for lazy, length in blocks:
                self._narrow[columns][at], at = (lazy, length), at + length
        lazy, left = self._narrow[columns].pop(start)
        if left > rows:
            self._narrow[columns][start] = (lazy, left - rows)
        return lazy

    def load_ahead(self, block: UnreadRows) -> None:
        """Fetch on this thread, and decode on a worker's.

        Arrow's allocator keeps a heap for each thread, so decoding on all the I/O threads would
        take hundreds of MB more. The lock is free meanwhile, since the workers may wait for it.
        """
        if self._file.store.remote and self._target.names and self._fetch(block.start):
            decoding = self._run.submit_read(partial(self.load, block))
            decoding.add_done_callback(lambda _: self._decoding_began.set())
            # A task that needs the rows may get to them first, and the next fetch waits for this.
            self._decoding_began.wait(_WAIT_FOR_A_WORKER)
            decoding.cancel()
            check_still_wanted()
        self.load(block)

    def _fetch(self, start: int) -> bool:
        """Begin to read, unless that has happened, and say whether only decoding remains."""
        with self._lock:
            if not self._row and self._held is None and self._error is None:
                try:
                    with self._reading(self._first_row + start):
                        self._held = next(self._open_file, None)
                except Exception as error:
                    self._error = error
            return self._held is FETCHED

    @contextmanager
    def _reading(self, first: int) -> Iterator[None]:
        with _as_data_error(self._file, f"the rows from {first} on cannot be read"):
            try:
                yield
            finally:  # A file that was overwritten may also look damaged.
                self._run.in_context(lambda: self._file.store.check_unchanged(self._file))

    def _block(self, start: int, stop: int) -> Block:
        first = self._first_row + start
        origins = Origins.of(
            self._file_number,
            self._file.name,
            np.arange(first, first + stop - start),
            self._pass_seed,
        )
        if not self._target.names:
            return Block({}, origins)
        self._decoding_began.set()
        with self._reading(first):
            batch = self._part(range(start, stop)) if self._part else self._decode(start, stop)
            batch = self._target.unpacked(batch, range(first, first + stop - start))

        def where(row: int) -> str:
            return f"{self._file.path}, row {first + row}"

        data = self._columns(self._target.conform(batch, where, stop - start))
        block = Block(data, origins) if isinstance(data, dict) else self._as_block(data, origins)
        self._run.metrics.meter("read", len(block), block.nbytes)
        return block

    def _decode(self, start: int, stop: int) -> pa.RecordBatch:
        """Decode up to `stop`. What is left of the last batch waits in `_held`, from `_row` on."""
        slices = []
        while self._row < stop:
            batch = self._held if self._held is not None else next(self._open_file, None)
            if batch is None:
                raise ValueError("it has fewer rows than its footer says")
            used = min(len(batch), stop - self._row)
            if (skipped := max(0, start - self._row)) < used:
                slices.append(batch.slice(skipped, used - skipped))
            self._held = batch.slice(used) if used < len(batch) else None
            self._row += used
        if stop == self._stop:
            self._open_file, self._held = iter(()), None  # Closes the file.
        return slices[0] if len(slices) == 1 else arrow_concat(slices)
