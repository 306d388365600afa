"""A wide table of numbers, laid out row by row for as long as its rows are being shuffled.

Taking a row from 40 columns touches 40 cache lines, and Arrow has an overhead for each column in
each call. In this layout it is one short copy. To all other code, a stacked block behaves like the
block that it was made from.

Permuting a whole window a column at a time takes a tenth less CPU, but a third more memory, and was
no faster, since workers wait for it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data.block import Block, CachedProperty
from feedline.data.column import is_number
from feedline.data.origin import Origins
from feedline.order.indices import Indices

_LEAST_COLUMNS = 8
_ROWS_IN_CACHE = 6000
_TILE_ROWS = 256
_UNSIGNED = {1: pa.uint8(), 2: pa.uint16(), 4: pa.uint32(), 8: pa.uint64()}
_ORIGIN, _ORIGIN_WORDS = slice(0, 32), np.dtype("V32")


class _RowLayout(NamedTuple):
    """Where a row's values lie in its line of bytes. The row's origin comes first."""

    schema: pa.Schema
    runs: dict[int, slice]
    """For each width of value, the bytes of the columns that have it."""
    numbers: dict[str, np.dtype[Any]] | None
    """Each column's type for NumPy, unless there are times among them."""
    alike: np.dtype[Any] | None
    """The type of all columns, if they have one."""


def stacked(batch: pa.RecordBatch, origins: Origins) -> Block:
    """The block, stacked if it has many columns and all are numbers or times without a null."""
    schema = batch.schema
    if len(schema) < _LEAST_COLUMNS or (layout := _row_layout(bytes(schema.serialize()))) is None:
        return Block(batch, origins)
    arrays = batch.columns
    # An extension type that is not registered comes back from `_row_layout` as its storage.
    if any(map(attrgetter("null_count"), arrays)) or layout.schema != schema:
        return Block(batch, origins)
    words = -(-max(run.stop for run in layout.runs.values()) // 8)  # So that values are aligned.
    lines = np.empty((len(batch), 8 * words), np.uint8)
    lines[:, _ORIGIN].view(_ORIGIN_WORDS)[...] = origins.words.view(_ORIGIN_WORDS)
    for width, run in layout.runs.items():
        if layout.alike is not None:
            _side_by_side(batch, lines[:, run].view(layout.alike))
        else:
            group = [a.view(_UNSIGNED[width]) for a in arrays if a.type.byte_width == width]
            side_by_side(group, lines[:, run].view(f"u{width}"))
    return _Stacked(layout, lines)


def side_by_side(columns: Sequence[Any], matrix: NDArray[Any]) -> None:
    """Fill the matrix with the columns, which are of its type."""
    _side_by_side(pa.record_batch(list(columns), [""] * len(columns)), matrix)


def _side_by_side(table: pa.RecordBatch, matrix: NDArray[Any]) -> None:
    """Copy a few rows at a time, since a whole column would cross all of the matrix's memory."""
    for start in range(0, len(matrix), _ROWS_IN_CACHE):
        some = table.slice(start, _ROWS_IN_CACHE)
        matrix[start : start + _ROWS_IN_CACHE] = some.to_tensor(row_major=False).to_numpy()


@lru_cache(64)
def _row_layout(serialized: bytes) -> _RowLayout | None:
    """The schema comes serialized, as it is slow to hash, and unhashable with an extension type."""
    schema = pa.ipc.read_schema(pa.py_buffer(serialized)).remove_metadata()
    kinds = schema.types
    if not all(pa.types.is_primitive(kind) and kind.bit_width / 8 in _UNSIGNED for kind in kinds):
        return None
    runs, at = {}, _ORIGIN.stop
    for width, count in sorted(Counter(kind.byte_width for kind in kinds).items())[::-1]:
        runs[width], at = slice(at, at + width * count), at + width * count
    if not all(map(is_number, kinds)):
        return _RowLayout(schema, runs, None, None)
    numbers = {field.name: pa.nulls(0, field.type).to_numpy().dtype for field in schema}
    alike = numbers[schema.names[0]] if len({*kinds}) == 1 else None
    return _RowLayout(schema, runs, numbers, alike)


class _Stacked(Block):
    def __init__(self, layout: _RowLayout, lines: NDArray[np.uint8]) -> None:
        self._layout, self._lines = layout, lines
        self.origins = Origins(lines[:, _ORIGIN].view(np.uint64))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stacked, (self._layout, self._lines)

    @CachedProperty
    def _data(self) -> pa.RecordBatch:
        columns, schema = self._new_columns(), self._layout.schema
        buffers = [[None, pa.py_buffer(next(columns[kind.byte_width]))] for kind in schema.types]
        arrays = list(map(pa.Array.from_buffers, schema.types, repeat(len(self)), buffers))
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def as_new_arrays(self) -> dict[str, NDArray[Any]] | None:
        _, runs, numbers, alike = self._layout
        if numbers is None:
            return None
        if alike is not None:
            values = _transposed(self._lines[:, runs[alike.itemsize]].view(f"u{alike.itemsize}"))
            return dict(zip(numbers, values.view(alike), strict=True))
        columns = self._new_columns()
        return {name: next(columns[to.itemsize]).view(to) for name, to in numbers.items()}

    def _new_columns(self) -> dict[int, Iterator[NDArray[Any]]]:
        return {
            width: iter(_transposed(self._lines[:, run].view(f"u{width}")))
            for width, run in self._layout.runs.items()
        }

    @property
    def width(self) -> int:
        return len(self._layout.schema) // 4  # Laying out columns costs less than taking from them.

    @CachedProperty
    def layout(self) -> object:
        return (self._layout.schema,)

    @CachedProperty
    def nbytes(self) -> int:
        return self._lines.nbytes

    def take(self, index: Indices) -> Block:
        return _Stacked(self._layout, self._lines.take(index, axis=0))

    def slice(self, start: int, stop: int) -> Block:
        return (
            self if stop - start == len(self) else _Stacked(self._layout, self._lines[start:stop])
        )

    @classmethod
    def _merged(cls, blocks: list[Block], places: Indices) -> Block:
        """Each line goes straight to its place, which spares a copy."""
        if not (alike := _alike(blocks)):
            return super()._merged(blocks, places)
        blocks.clear()
        layout, width = alike[0]._layout, alike[0]._lines.shape[1]
        lines, stop = np.empty(len(places), f"V{width}"), len(places)
        while alike:
            some = alike.pop()._lines.view(lines.dtype)[:, 0]
            lines[places[stop - len(some) : stop]], stop = some, stop - len(some)
        return _Stacked(layout, lines.view(np.uint8).reshape(-1, width))

    def _joined(self, blocks: Sequence[Block]) -> Block:
        if not (alike := _alike(blocks)):
            return super()._joined(blocks)
        return _Stacked(self._layout, np.concatenate([block._lines for block in alike]))


def _alike(blocks: Sequence[Block]) -> list[_Stacked]:
    """The blocks, if all are stacked in the same way, and otherwise an empty list."""
    alike = [b for b in blocks if isinstance(b, _Stacked) and b.layout == blocks[0].layout]
    return alike if len(alike) == len(blocks) else []


def _transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """Transpose in tiles that fit the CPU's first cache. A ufunc keeps to them, unlike a copy."""
    rows, width = matrix.shape
    result, whole = np.empty((width, rows), matrix.dtype), rows // _TILE_ROWS * _TILE_ROWS
    tiles = matrix[:whole].reshape(-1, _TILE_ROWS, width).transpose(0, 2, 1)
    into = result[:, :whole].reshape(width, -1, _TILE_ROWS).transpose(1, 0, 2)
    np.positive(tiles, out=into, order="C")
    result[:, whole:] = matrix[whole:].T
    return result
