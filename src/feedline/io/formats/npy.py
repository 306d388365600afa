"""NumPy's `.npy` and `.npz` as tables, whose rows lie along each array's first axis.

A row of an uncompressed array is found by arithmetic, so any rows can be read by themselves.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data.block import Columns, by_name
from feedline.data.column import dense
from feedline.data.schema import ColumnNames
from feedline.errors import ArgumentError, DataError, check_columns
from feedline.io.formats.base import TableFormat, TableLayout, without_columns
from feedline.io.formats.compression import codec_of, is_sequential
from feedline.io.formats.npy_header import MAGIC, NpyHeader, native, read_header
from feedline.io.formats.zip import Zipped, list_members
from feedline.io.stores.file import File
from feedline.io.stores.ranges import read_ranges
from feedline.order.spec import OrderSpec

COLUMN = "array"
_HEAD_BYTES = 4 << 10
_STREAM_BYTES = 1 << 20
"""About what an array holds while it is being inflated."""
_LISTS = (pa.FixedSizeListArray, pa.ListArray, pa.LargeListArray)
_ONE_A_FILE = 'For one array a file, pass format="files" and use decode_array'


class _ArrayInFile(NamedTuple):
    file: File
    start: int
    """The offset of its first value in the file."""
    header: NpyHeader

    @property
    def rows(self) -> int:
        return self.header.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.header.shape[1:]) * self.header.dtype.itemsize

    @property
    def by_columns(self) -> bool:
        """Whether the values of a row lie apart."""
        return self.header.fortran and self.row_bytes > self.header.dtype.itemsize

    def read(self, rows: range) -> NDArray[Any]:
        if self.by_columns:
            item = self.header.dtype.itemsize
            columns = np.arange(self.row_bytes // item)
            starts = self.start + (columns * self.rows + rows.start) * item
            stored = read_ranges([self.file], np.zeros_like(starts), starts, len(rows) * item)
            return self._values(stored, len(rows))
        start, stop = (self.start + row * self.row_bytes for row in (rows.start, rows.stop))
        return self._values(self.file.read(start, stop), len(rows))

    def in_turn(self, rows: range, size: int) -> Iterator[NDArray[Any]]:
        """Yield the rows, `size` at a time. A compressed array must be asked for all its rows."""
        parts = [rows[at : at + size] for at in range(0, len(rows), size)]
        if not is_sequential(self.file):
            yield from map(self.read, parts)
            return
        with self.file.stream() as stream:
            stream.read(self.start)
            if self.by_columns:
                whole = self._values(stream.read(self.header.nbytes), self.rows)
                yield from (whole[part.start : part.stop].copy() for part in parts)
            else:
                for part in parts:
                    yield self._values(stream.read(len(part) * self.row_bytes), len(part))

    def _values(self, stored: Any, rows: int) -> NDArray[Any]:
        return native(self.header.stored(stored, (rows, *self.header.shape[1:])))


class _NpyLayout(NamedTuple):
    arrays: dict[str, _ArrayInFile]
    """The array of each column. A structured `.npy`, whose fields are the columns, is under ""."""
    fragment_rows: int


class Npy(TableFormat):
    def layout(self, file: File, order: OrderSpec) -> TableLayout:
        arrays = self._arrays(file)
        if not arrays:
            return TableLayout(pa.schema([]), [], [], 0, None)
        schema = _batch({name: _no_rows(name, each) for name, each in arrays.items()}).schema
        total, row_bytes = next(iter(arrays.values())).rows, _row_bytes(arrays.values())
        size, least = max(1, total), 0
        if compressed := [each for each in arrays.values() if is_sequential(each.file)]:
            resident = sum(e.header.nbytes if e.by_columns else _STREAM_BYTES for e in compressed)
        elif any(each.by_columns for each in arrays.values()):
            # A read takes a range for each value of a row, so it should be of many rows.
            many = min(order.arrow_column_bytes, order.disk_part_bytes // row_bytes)
            size = max(1, many, order.text_fragment_bytes // row_bytes)
            resident = min(size, total) * row_bytes
        else:
            least = max(1, order.least_fragment_bytes * len(arrays) // row_bytes)
            resident = min(least, total) * row_bytes
        rows = [min(size, total - start) for start in range(0, total, size)]
        nbytes, details = [count * row_bytes for count in rows], _NpyLayout(arrays, size)
        return TableLayout(schema, rows, nbytes, resident, details, [least] * len(rows))

    def projected_bytes(self, layout: TableLayout, fragment: int, columns: Collection[str]) -> int:
        return layout.rows[fragment] * _row_bytes(_needed(layout, columns).values())

    def batches(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        arrays, first = _needed(layout, columns), fragment * layout.details.fragment_rows
        own = range(first, first + layout.rows[fragment])
        if not arrays:
            yield without_columns(len(own))
        if not any(is_sequential(each.file) for each in layout.details.arrays.values()):
            rows = len(own)
        for parts in zip(*(each.in_turn(own, rows) for each in arrays.values()), strict=True):
            yield _batch(dict(zip(arrays, parts, strict=True))).select(list(columns))

    def part(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: range
    ) -> pa.RecordBatch:
        values = {name: each.read(rows) for name, each in _needed(layout, columns).items()}
        return _batch(values).select(list(columns)) if values else without_columns(len(rows))

    def columns(self, batch: pa.RecordBatch) -> Columns:
        """A row of several axes stays an array of its type, where Arrow would give Python lists."""
        columns = by_name(batch)
        arrays = {name: a for name, v in columns.items() if (a := _stacked(v)) is not None}
        return columns | arrays if arrays else batch

    def _arrays(self, file: File) -> dict[str, _ArrayInFile]:
        with file.stream(0, _HEAD_BYTES) as stream:
            if not (head := stream.peek(len(MAGIC))).startswith(MAGIC) and not codec_of(head):
                raise DataError(
                    f"read: {file.path} has no NumPy header. If it holds bare token ids, pass "
                    'format="tokens" and dtype=.'
                )
            array = self._checked(file, read_header(stream))
        in_fields = array.header.dtype.names and len(array.header.shape) == 1
        return {"" if in_fields else COLUMN: array}

    def _checked(self, file: File, header: NpyHeader) -> _ArrayInFile:
        header.check(file.size)
        array = _ArrayInFile(file, header.size, header)
        if not header.shape:
            raise ValueError(f"it is a single value, and has no rows. {_ONE_A_FILE}")
        if not array.row_bytes:
            raise ValueError(f"its shape is {header.shape}, so its rows hold nothing")
        limit = self.options.max_record_bytes
        whole = array.by_columns and is_sequential(file)
        if (header.nbytes if whole else array.row_bytes) > limit:
            what = "it is compressed in Fortran order, and" if whole else "a row"
            raise ValueError(f"{what} is larger than max_record_bytes={limit:,}. Raise that limit")
        if isinstance(store := file.store, Zipped) and not store.compressed:
            # Or each read would take another, for the member's own header.
            return _ArrayInFile(store.archive, store.first_byte(file) + header.size, header)
        return array


class Npz(Npy):
    _selected: ColumnNames = None

    def select(self, selected: ColumnNames) -> None:
        self._selected = selected

    def _arrays(self, file: File) -> dict[str, _ArrayInFile]:
        members = {member.name.removesuffix(".npy"): member for member in list_members(file)}
        if self._selected and members.keys().isdisjoint(self._selected):
            check_columns(f"read: {file.path}", self._selected, members)
        arrays = {}
        for name in filter((self._selected or members).__contains__, members):
            inner = Zipped(file, members[name]).as_file()
            try:
                with inner.stream(0, _HEAD_BYTES) as stream:
                    arrays[name] = self._checked(inner, read_header(stream))
            except ValueError as error:
                raise DataError(
                    f"read: {file.path}, array {name!r}: {error}. columns= can leave it out."
                ) from error
        if len({each.rows for each in arrays.values()}) > 1:
            lengths = {name: each.rows for name, each in arrays.items()}
            raise ArgumentError(
                f"read: the arrays of {file.path} must be equally long to be columns, but have "
                f"{lengths!r:.300} rows. Choose some with columns=. {_ONE_A_FILE}."
            )
        return arrays


def _row_bytes(arrays: Collection[_ArrayInFile]) -> int:
    return sum(each.row_bytes for each in arrays)


def _needed(layout: TableLayout, columns: Collection[str]) -> dict[str, _ArrayInFile]:
    arrays: dict[str, _ArrayInFile] = layout.details.arrays
    return {n: each for n, each in arrays.items() if n in columns or (columns and not n)}


def _stacked(values: pa.Array) -> NDArray[Any] | None:
    """Lists of numbers as one array, or None. Within a file, all lists are equally long."""
    shape = [len(values)]
    while isinstance(values, _LISTS) and len(values) and not values.null_count:
        shape.append(len(flat := values.flatten()) // len(values))
        values = flat
    array = dense(values) if len(shape) > 1 else None
    return None if array is None else array.reshape(shape)


def _no_rows(name: str, array: _ArrayInFile) -> NDArray[Any]:
    dtype = array.header.dtype
    values = native(np.empty((0, *array.header.shape[1:]), dtype))
    try:
        _to_arrow(values)
    except pa.ArrowNotImplementedError as error:
        raise ValueError(f"no column holds the {dtype} of {name or COLUMN!r}") from error
    return values


def _batch(arrays: Mapping[str, NDArray[Any]]) -> pa.RecordBatch:
    columns = {name: _to_arrow(values) for name, values in arrays.items()}
    if "" in columns:
        return pa.RecordBatch.from_struct_array(columns[""])
    return pa.record_batch(columns)


def _to_arrow(values: NDArray[Any]) -> pa.Array:
    if values.ndim > 1:
        rows, width, *rest = values.shape
        if not width:
            raise ValueError("one of its fields holds nothing")
        inner = _to_arrow(values.reshape(rows * width, *rest))
        return pa.FixedSizeListArray.from_arrays(inner, width)
    if names := values.dtype.names:
        return pa.StructArray.from_arrays([_to_arrow(values[name]) for name in names], names)
    if values.dtype.kind in "SUV":  # Arrow would end each value at its first zero.
        kind = pa.large_string() if values.dtype.kind == "U" else pa.large_binary()
        return pa.array(values.tolist(), kind)
    return pa.array(np.require(values, requirements=("C_CONTIGUOUS", "ALIGNED")))
