"""A wide table of numbers, laid out row by row for as long as its rows are being shuffled.

Taking a row from 40 columns touches 40 cache lines, and Arrow pays for each column of each call.
Here it is one short copy. To all else it is the block that it was made from.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.core.block import Block, Kept
from feedline.core.order import Indices
from feedline.core.origin import Origins

_LEAST_COLUMNS = 8
_ROWS_IN_CACHE = 2048
_BY_BITS = {8: pa.uint8(), 16: pa.uint16(), 32: pa.uint32(), 64: pa.uint64()}


def stacked(batch: pa.RecordBatch, origins: Origins) -> Block:
    """The block, stacked if it has many columns and all are numbers or times without a null."""
    arrays = batch.columns
    if len(arrays) < _LEAST_COLUMNS or not all(map(_is_plain, arrays)):
        return Block(batch, origins)
    # glibc gives back free memory beyond twice the largest block ever freed. Freeing a large one,
    # untouched, spares the many small arrays of the batches the page faults of getting it again.
    np.empty(16 << 20, np.uint8)
    by_bits: dict[int, list[pa.Array]] = {}
    for array in arrays:
        by_bits.setdefault(bits := array.type.bit_width, []).append(array.view(_BY_BITS[bits]))
    matrices = {
        bits: pa.RecordBatch.from_arrays(group, [""] * len(group)).to_tensor().to_numpy()
        for bits, group in by_bits.items()
    }
    return _Stacked(batch.schema, matrices, origins)


def _is_plain(array: pa.Array) -> bool:
    kind = array.type
    return pa.types.is_primitive(kind) and not array.null_count and kind.bit_width in _BY_BITS


class _Stacked(Block):
    """It has one matrix for each width of value."""

    def __init__(
        self, schema: pa.Schema, matrices: dict[int, NDArray[Any]], origins: Origins
    ) -> None:
        self._schema, self._matrices, self.origins = schema, matrices, origins

    @Kept
    def _data(self) -> pa.RecordBatch:
        columns = {bits: iter(_transposed(matrix)) for bits, matrix in self._matrices.items()}
        arrays = [
            pa.Array.from_buffers(
                kind, len(self), [None, pa.py_buffer(next(columns[kind.bit_width]))]
            )
            for kind in self._schema.types
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)

    @property
    def width(self) -> int:
        return len(self._schema) // 4  # Laying out columns again costs less than taking from them.

    @property
    def layout(self) -> object:
        return (self._schema,)

    @Kept
    def nbytes(self) -> int:
        return self.origins.words.nbytes + sum(each.nbytes for each in self._matrices.values())

    def take(self, index: Indices) -> Block:
        taken = {bits: matrix.take(index, axis=0) for bits, matrix in self._matrices.items()}
        return _Stacked(self._schema, taken, self.origins[index])

    def slice(self, start: int, stop: int) -> Block:
        if stop - start == len(self):
            return self
        cut = {bits: matrix[start:stop] for bits, matrix in self._matrices.items()}
        return _Stacked(self._schema, cut, self.origins[start:stop])

    def _joined(self, blocks: Sequence[Block], origins: Origins) -> Block:
        alike = [b for b in blocks if isinstance(b, _Stacked) and b._schema == self._schema]
        if len(alike) < len(blocks):
            return super()._joined(blocks, origins)
        joined = {
            bits: np.concatenate([b._matrices[bits] for b in alike]) for bits in self._matrices
        }
        return _Stacked(self._schema, joined, origins)


def _transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), _ROWS_IN_CACHE):
        result[:, start : start + _ROWS_IN_CACHE] = matrix[start : start + _ROWS_IN_CACHE].T
    return result
