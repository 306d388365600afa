"""Reading one fragment of a table file, a block at a time, in the types of the whole source."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.data import old_arrow
from feedline.data.block import Block, by_name
from feedline.data.column import arrow_concat, is_text, without_views
from feedline.data.foreign_types import converted, converted_field
from feedline.data.origin import Origins
from feedline.data.refs import LazyBlock
from feedline.data.stacked import stacked
from feedline.errors import DataError, FeedlineError
from feedline.io.formats.base import TableFormat, TableLayout
from feedline.io.formats.compression import codec_of
from feedline.io.formats.types import cast
from feedline.io.stores.file import File, for_each
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec
from feedline.plan.physical import Scope
from feedline.runtime.pools import io_map
from feedline.runtime.run import Run
from feedline.runtime.task import check_still_wanted
from feedline.sources.on_workers import read_on_a_worker, workers_may_read

_COPIES = 6
"""Of a remote fragment while it is read: fetched, joined, decompressed, decoded and spilled."""
_BLOCKS_IN_ONE_GO = 8
_LARGE_LAYOUTS_AT_ONCE = 4
_MOST_BYTES_FROM_A_WORKER = 256 << 20
_NARROW = 0.4
"""Columns that take a larger part of a row are not worth reading twice."""


def unify(schemas: Sequence[pa.Schema]) -> dict[str, pa.DataType]:
    """For each column, the type that holds all its values exactly, where there is one."""
    seen: dict[str, list[pa.DataType]] = {}  # An extension type need not have a hash.
    for schema in schemas:
        for field in schema:
            kind = without_views(converted_field(field).type)
            if kind not in seen.setdefault(field.name, []):
                seen[field.name].append(kind)
    unified = {}
    for name, types in seen.items():
        try:
            single = [pa.schema([(name, each)]) for each in types]
            widest = pa.unify_schemas(single, promote_options="permissive").types[0]
        except pa.ArrowException:
            continue
        if all(_holds(widest, each) for each in types):
            unified[name] = widest
    return unified


def _holds(wide: pa.DataType, narrow: pa.DataType) -> bool:
    """Arrow also promotes integers to floats, text to bytes, and uint64 to int64."""
    types = pa.types
    if wide == narrow or types.is_null(narrow):
        return True
    if types.is_struct(narrow):
        return all(_holds(wide.field(field.name).type, field.type) for field in narrow)
    if types.is_dictionary(narrow):
        return _holds(wide.value_type, narrow.value_type)
    if narrow.num_fields:
        return _holds(wide.field(0).type, narrow.field(0).type)
    kinds = (types.is_integer, types.is_floating, is_text)
    return narrow != pa.uint64() and all(is_kind(wide) == is_kind(narrow) for is_kind in kinds)


class TargetSchema(NamedTuple):
    """The columns that a fragment's blocks must have."""

    names: list[str]
    types: Mapping[str, pa.DataType]
    declared: Collection[str]
    """The columns whose type the user gave. The others only ever widen."""
    constants: Mapping[str, pa.Scalar]
    foreign: Sequence[pa.Field] = ()
    """The file's fields whose types are converted."""
    ranges: Mapping[str, range] = {}
    """Columns that the file states, with a value for each of its rows, and does not store."""

    def unpacked(self, batch: pa.RecordBatch, rows: range) -> pa.RecordBatch:
        """With `foreign` and `ranges` as plain columns. It holds these `rows` of the file."""
        if not self.foreign and not self.ranges:
            return batch
        found = by_name(batch)
        for field in (field for field in self.foreign if field.name in found):
            found[field.name] = converted(found[field.name], field)
        for name, values in self.ranges.items():
            found[name] = pa.array(values.start + values.step * np.arange(rows.start, rows.stop))
        return pa.record_batch(found) if found else batch

    def conform(
        self, batch: pa.RecordBatch, where: Callable[[int], str], rows: int
    ) -> pa.RecordBatch:
        schema = batch.schema
        if schema.names == self.names and schema.types == list(map(self.types.get, self.names)):
            return pa.RecordBatch.from_arrays(batch.columns, self.names)
        found = by_name(batch)
        arrays = []
        for name in self.names:
            if name in found:
                array = found[name]
            elif name in self.constants:
                array = pa.repeat(self.constants[name], rows)
            else:
                array = pa.nulls(rows, self.types.get(name, pa.null()))
            target = self.types.get(name)
            if array.type != target and name not in self.declared:
                schemas = [pa.schema([(name, each)]) for each in (array.type, target or pa.null())]
                target = unify(schemas).get(name) or without_views(array.type)
            if array.type != target:
                array, invalid = cast(name, array, target)
                if invalid:
                    raise DataError(f"read: {where(min(invalid))}: {invalid[min(invalid)]}.")
            arrays.append(array)
        return pa.RecordBatch.from_arrays(arrays, self.names)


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
    """Large ones are made by few threads, since an allocator keeps what each thread has freed."""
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


class _Unread(LazyBlock):
    """Some consecutive rows of a fragment."""

    def __init__(self, reader: "SequentialReader", start: int, row_bytes: float) -> None:
        self._reader, self._start, self.row_bytes = reader, start, row_bytes
        self.unrequested = True
        self.loaded: LazyBlock | None = None

    def prefetch(self, index: Indices) -> None:
        if self.unrequested:
            self.unrequested = False
            self.preload(partial(self._reader.load, self))

    def preload(self, work: Callable[[], object]) -> None:
        self._reader.preload(work)

    def only(self, columns: frozenset[str], rows: int) -> LazyBlock | None:
        return self._reader.only(self._start, columns, rows)

    def whole(self) -> Block | None:
        return (self.loaded or self._reader.load(self)).whole()

    def take(self, index: Indices) -> Block:
        return (self.loaded or self._reader.load(self)).take(index)


class SequentialReader(ABC):
    """A fragment decodes from its start only, so loading a block loads those before it.

    It holds its blocks weakly. One that nothing points to any more belonged to other ranks or was
    skipped, and is passed over. If the budget has no room for one more open file, the reader goes
    on to the fragment's end at once, and the blocks spill.
    """

    def __init__(self, scope: Scope, file: File, batches: Iterator[Any]) -> None:
        """`batches` is the open file."""
        self._run, self._file, self._batches = scope.run, file, batches
        self._waits = file.store.remote
        """Its bytes come from elsewhere, so the budget limits how many are on their way."""
        self._lock = threading.Lock()
        self._waiting: deque[tuple[weakref.ref[_Unread], int, int]] = deque()
        self._row = self._stop = self._resident = self._block_bytes = 0
        self._error: Exception | None = None

    @abstractmethod
    def _block(self, start: int, stop: int) -> Block:
        """These rows of the fragment, which come after those of any earlier call."""

    def blocks(
        self, start: int, stop: int, size: int, row_bytes: float, resident: int
    ) -> Iterator[tuple[LazyBlock, int]]:
        """The rows `start:stop`, as blocks of up to `size` rows, with their lengths.

        `resident` is what the file holds while it is open.
        """
        self._stop, self._resident = stop, resident
        self._block_bytes = int(min(size, stop - start) * row_bytes)
        edges = [start, *range((start // size + 1) * size, stop, size), stop]
        coming = deque(_Unread(self, first, row_bytes) for first in edges[:-1])
        self._waiting.extend(zip(map(weakref.ref, coming), edges, edges[1:], strict=False))
        for first, beyond in pairwise(edges):
            yield coming.popleft(), beyond - first

    def only(self, start: int, columns: frozenset[str], rows: int) -> LazyBlock | None:
        """`LazyBlock.only`, for the block that begins at `start`."""
        return None

    def preload(self, work: Callable[[], object]) -> None:
        def preload() -> None:
            work()  # Its result must not stay with the task.

        nbytes = _COPIES * max(self._resident, self._block_bytes)
        self._run.preload(preload, nbytes, io_bound=self._waits)

    def load(self, block: _Unread) -> LazyBlock:
        with self._lock:
            while block.loaded is None:
                if self._error is not None:
                    raise self._error
                self._load_next()
            resident, self._resident = self._resident, 0
            open_file = self._batches
            if resident and self._waiting and not self._run.budget.admits(open_file, resident):
                while self._waiting and self._error is None:
                    check_still_wanted()
                    self._load_next()
            return block.loaded

    def _load_next(self) -> None:
        reference, start, stop = self._waiting.popleft()
        try:
            if (waiting := reference()) is not None:
                waiting.loaded = self._run.budget.hold(self._block(start, stop))
                waiting.row_bytes = waiting.loaded.row_bytes
        except Exception as error:
            self._error = error


class TableFragment(NamedTuple):
    format: TableFormat
    file: File
    layout: TableLayout
    number: int
    file_number: int
    """In origins, as is the number of its first row."""
    first_row: int


def _from_a_worker(
    run: Run, reader: TableFormat, file: File, *arguments: Any
) -> Iterator[pa.RecordBatch]:
    """`reader.batches`, of which a worker sends all at once."""
    batches = run.as_own(lambda: read_on_a_worker(run, _batches, reader, [file], *arguments))
    if batches is None:
        yield from reader.batches(file, *arguments)
    while batches:
        yield batches.pop(0)


def _batches(reader: TableFormat, files: list[File], *arguments: Any) -> list[pa.RecordBatch]:
    batches, nbytes = [], 0
    for batch in reader.batches(files[0], *arguments):
        if (nbytes := nbytes + old_arrow.nbytes(batch)) > 2 * _MOST_BYTES_FROM_A_WORKER:
            raise MemoryError("a row group is far larger than its footer suggests")
        batches.append(batch)
    return batches


class FragmentReader(SequentialReader):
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
        self._resident, self._waits = resident, self._waits or on_a_worker
        self._pass_seed, self._as_block = scope.pass_seed, stacked if scope.scatter else Block
        self._target, self._with_target = target, partial(FragmentReader, scope, fragment)
        self._columns = reader.columns
        self._held: pa.RecordBatch | None = None
        self._cut = (0, 0, 0)
        self._narrow: dict[frozenset[str], dict[int, tuple[LazyBlock, int]]] = {}
        """The blocks of `only` by their starts, each with the rows that are yet to be taken."""

    def rows(self, rows: range) -> Iterator[tuple[LazyBlock, int]]:
        """As blocks, with their lengths."""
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
        with _as_data_error(self._file, f"the rows from {first} on cannot be read"):
            try:
                batch = self._part(range(start, stop)) if self._part else self._decode(start, stop)
            finally:  # A file that was overwritten may also look damaged.
                self._run.as_own(lambda: self._file.store.check_unchanged(self._file))
            batch = self._target.unpacked(batch, range(first, first + stop - start))

        def where(row: int) -> str:
            return f"{self._file.path}, row {first + row}"

        data = self._columns(self._target.conform(batch, where, stop - start))
        block = Block(data, origins) if isinstance(data, dict) else self._as_block(data, origins)
        self._run.metrics.meter("read", len(block), block.nbytes)
        return block

    def _decode(self, start: int, stop: int) -> pa.RecordBatch:
        """`_held` is a batch whose first row is `_row`."""
        slices = []
        while self._row < stop:
            batch = self._held if self._held is not None else next(self._batches, None)
            if batch is None:
                raise ValueError("it has fewer rows than its footer says")
            used = min(len(batch), stop - self._row)
            if (skipped := max(0, start - self._row)) < used:
                slices.append(batch.slice(skipped, used - skipped))
            self._held = batch.slice(used) if used < len(batch) else None
            self._row += used
        if stop == self._stop:
            self._batches, self._held = iter(()), None  # Closes the file.
        return slices[0] if len(slices) == 1 else arrow_concat(slices)
