"""Sequences of numbers as rectangles: the padding that a column gets without a `Pad`."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.column import Column
from feedline.data.inference import common_dtype, fits_a_float, of_numbers
from feedline.order.indices import Indices

_LONG = 256
"""From this length on, a copy for each row is faster than one masked assignment."""
_SHAPE_AND_TYPE = attrgetter("shape", "dtype")


class FlatSequences(NamedTuple):
    """Sequences of numbers, or of equal arrays of numbers, end to end."""

    values: NDArray[Any]
    lengths: Indices

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [self.values]

    def mask(self) -> NDArray[np.bool_]:
        return _mask(self.lengths)

    def padded(self, fill: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
        width = int(self.lengths.max(initial=0))
        result = full((len(self.lengths), width, *self.values.shape[1:]), fill, dtype)
        if width < _LONG:
            result[_mask(self.lengths)] = self.values
            return result
        start = 0
        for row, length in zip(result, self.lengths.tolist(), strict=True):
            row[:length] = self.values[start : start + length]
            start += length
        return result


class ArraySequences(NamedTuple):
    """Arrays that differ in their last axis alone, as recordings do. None is a missing one."""

    cells: list[NDArray[Any] | None]
    lengths: Indices
    dtype: np.dtype[Any]
    leading: tuple[int, ...]

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [cell for cell in self.cells if cell is not None]

    def mask(self) -> NDArray[np.bool_]:
        return _mask(self.lengths)

    def padded(self, fill: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
        shape = (len(self.cells), *self.leading, int(self.lengths.max()))
        if shape[-1] == self.lengths.min() > 0:
            return np.array(self.cells, dtype)
        result = full(shape, fill, dtype)
        for row, cell in zip(result, self.cells, strict=True):
            if cell is not None:
                row[..., : cell.shape[-1]] = cell
        return result


Ragged = FlatSequences | ArraySequences


def _mask(lengths: Indices) -> NDArray[np.bool_]:
    return np.arange(lengths.max(initial=0)) < lengths[:, None]


def ragged(values: Column) -> Ragged | None:
    """The column as sequences, if that is what it holds. A missing one has length 0."""
    if isinstance(values, pa.Array):
        if not column.is_list(values.type):
            return None
        flat = column.to_numpy(values.flatten())
        if flat is None and not pa.types.is_nested(values.type.value_type):
            return None
        if flat is None:  # Lists of lists, which may yet be equally long.
            return ragged(values.to_pylist())
        return FlatSequences(flat, values.value_lengths().fill_null(0).to_numpy().astype(np.int64))
    if not isinstance(values, list):
        return None
    if set(map(type, values)) == {np.ndarray}:
        return _of_arrays(values, values)
    cells = column.absent_as_none(values)
    given = [cell for cell in cells if cell is not None]
    if given and all(isinstance(cell, np.ndarray) for cell in given):
        return _of_arrays(cells, given)
    return _of_lists(cells, given) if given and all(map(_is_sequence, given)) else None


def _of_arrays(cells: list[Any], given: list[NDArray[Any]]) -> ArraySequences | None:
    model = given[0]
    if len(cells) == len(given) and len(set(map(_SHAPE_AND_TYPE, cells))) == 1 and len(cells) > 1:
        one = _of_arrays([model], [model])
        return one and one._replace(cells=cells, lengths=one.lengths.repeat(len(cells)))
    # Three axes make an image, which has no one axis to pad.
    if not all(cell.ndim in (1, 2) and cell.dtype.kind in "biuf" for cell in given):
        return None
    dtype = common_dtype([cell for cell in given if cell.size] or given[:1])
    if dtype is None or len({cell.shape[:-1] for cell in given}) > 1:
        return None
    lengths = np.array([0 if cell is None else cell.shape[-1] for cell in cells], np.int64)
    return ArraySequences(cells, lengths, dtype, given[0].shape[:-1])


def _of_lists(cells: list[Any], given: list[Any]) -> FlatSequences | None:
    lengths = np.array([0 if cell is None else len(cell) for cell in cells], np.int64)
    items = list(chain.from_iterable(given))
    try:
        flat = of_numbers(items) if items else np.empty(0, np.int64)
    except (TypeError, ValueError):  # Such as tensors that NumPy cannot read.
        return None
    return FlatSequences(flat, lengths) if flat is not None and flat.dtype.kind in "biuf" else None


def _is_sequence(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1)


def widened(
    dtype: np.dtype[Any], fill: Any, arrays: Iterable[NDArray[Any]]
) -> np.dtype[Any] | None:
    """The type that holds arrays of `dtype` and also `fill`, if there is one."""
    with np.errstate(invalid="ignore"):
        if dtype.kind == "f" or np.array(fill).astype(dtype) == fill:
            return dtype
    # Such as -1 among unsigned integers, or NaN among any.
    least = np.float32 if isinstance(fill, float | np.floating) else np.min_scalar_type(fill)
    wider = np.result_type(dtype, least)
    return None if wider.kind == "f" and not all(map(fits_a_float, arrays)) else wider


def full(shape: tuple[int, ...], fill: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`np.full`, which is slower than it need be for zeros."""
    return np.zeros(shape, dtype) if fill == 0 else np.full(shape, fill, dtype)
