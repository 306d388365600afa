"""A wide table of numbers, laid out row by row for as long as its rows are being shuffled.

Taking a row from 40 columns touches 40 cache lines, and Arrow pays for each column of each call.
Here it is one short copy. To all else it is the block that it was made from.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data.block import Block, CachedProperty
from feedline.data.column import is_number
from feedline.data.origin import Origins
from feedline.order.indices import Indices

_LEAST_COLUMNS = 8
_ROWS_IN_CACHE = 2048
_TILE_ROWS = 128
_UNSIGNED = {1: pa.uint8(), 2: pa.uint16(), 4: pa.uint32(), 8: pa.uint64()}
_ORIGIN = slice(0, 32)


class _RowLayout(NamedTuple):
    """Where values lie in a line of bytes. The row's origin comes first."""

    schema: pa.Schema
    runs: dict[int, slice]
    """For each width of value, the bytes of the columns that have it."""
    numbers: list[tuple[str, np.dtype[Any]]] | None
    """Each column's name and its type for NumPy, unless there are times among them."""


def stacked(batch: pa.RecordBatch, origins: Origins) -> Block:
    """The block, stacked if it has many columns and all are numbers or times without a null."""
    arrays = batch.columns
    if len(arrays) < _LEAST_COLUMNS or not all(map(_is_plain, arrays)):
        return Block(batch, origins)
    layout = _row_layout(batch)
    words = -(-max(run.stop for run in layout.runs.values()) // 8)  # So that values are aligned.
    lines = np.empty((len(batch), 8 * words), np.uint8)
    lines[:, _ORIGIN].view(np.uint64)[...] = origins.words
    for width, run in layout.runs.items():
        group = [array.view(_UNSIGNED[width]) for array in arrays if array.type.byte_width == width]
        side_by_side(group, lines[:, run].view(f"u{width}"))
    return _Stacked(layout, lines)


def side_by_side(columns: Sequence[Any], matrix: NDArray[Any]) -> None:
    """Fill the matrix, a few rows at a time: a whole column would cross all of its memory."""
    table = pa.record_batch(list(columns), [""] * len(columns))
    for start in range(0, len(matrix), _ROWS_IN_CACHE):
        some = table.slice(start, _ROWS_IN_CACHE)
        matrix[start : start + _ROWS_IN_CACHE] = some.to_tensor().to_numpy()


def _is_plain(array: pa.Array) -> bool:
    kind = array.type
    return pa.types.is_primitive(kind) and not array.null_count and kind.bit_width / 8 in _UNSIGNED


def _row_layout(batch: pa.RecordBatch) -> _RowLayout:
    schema, runs, at = batch.schema, {}, _ORIGIN.stop
    for width, count in sorted(Counter(kind.byte_width for kind in schema.types).items())[::-1]:
        runs[width], at = slice(at, at + width * count), at + width * count
    numbers = [(f.name, batch[f.name].to_numpy().dtype) for f in schema if is_number(f.type)]
    return _RowLayout(schema, runs, numbers if len(numbers) == len(schema) else None)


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
        if self._layout.numbers is None:
            return None
        columns = self._new_columns()
        return {name: next(columns[to.itemsize]).view(to) for name, to in self._layout.numbers}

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

    def _joined(self, blocks: Sequence[Block]) -> Block:
        alike = [b for b in blocks if isinstance(b, _Stacked) and b.layout == self.layout]
        if len(alike) < len(blocks):
            return super()._joined(blocks)
        return _Stacked(self._layout, np.concatenate([block._lines for block in alike]))


def _transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """In tiles that stay in the CPU's first cache. Unlike a copy, a ufunc keeps to their order."""
    rows, width = matrix.shape
    result, whole = np.empty((width, rows), matrix.dtype), rows // _TILE_ROWS * _TILE_ROWS
    tiles = matrix[:whole].reshape(-1, _TILE_ROWS, width).transpose(0, 2, 1)
    into = result[:, :whole].reshape(width, -1, _TILE_ROWS).transpose(1, 0, 2)
    np.positive(tiles, out=into, order="C")
    result[:, whole:] = matrix[whole:].T
    return result
