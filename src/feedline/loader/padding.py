"""Ragged columns as rectangles."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.core import column
from feedline.core.column import ABSENT, Column
from feedline.core.order import Indices


class Ragged(NamedTuple):
    """Sequences of numbers, or of equal arrays of numbers, end to end."""

    values: NDArray[Any]
    lengths: Indices

    def mask(self) -> NDArray[np.bool_]:
        return np.arange(self.lengths.max(initial=0)) < self.lengths[:, None]

    def padded(self, fill: Any) -> NDArray[Any]:
        mask = self.mask()
        dtype = self.values.dtype
        if np.array(fill).astype(dtype) != fill:  # Such as -1 among unsigned integers.
            dtype = np.result_type(dtype, np.min_scalar_type(fill))
        result = np.full(mask.shape + self.values.shape[1:], fill, dtype)
        result[mask] = self.values
        return result


def ragged(values: Column) -> Ragged | None:
    """The column as sequences, if that is what it holds. A missing one has length 0."""
    if isinstance(values, pa.Array):
        if not column.is_list(values.type):
            return None
        flat = column.to_numpy(values.flatten())
        lengths = values.value_lengths().fill_null(0).to_numpy().astype(np.int64)
        return None if flat is None or flat.dtype == object else Ragged(flat, lengths)
    if not isinstance(values, list):
        return None
    cells = [() if cell is None or cell is ABSENT else cell for cell in values]
    given = [cell for cell in values if cell is not None and cell is not ABSENT]
    if not given or not all(map(_is_sequence, given)):
        return None
    lengths = np.array([len(cell) for cell in cells], np.int64)
    try:
        arrays = [np.asarray(cell) for cell in given if len(cell) or isinstance(cell, np.ndarray)]
        flat = np.concatenate(arrays) if arrays else np.empty(0, np.int64)
    except ValueError:
        return None
    return Ragged(flat, lengths) if flat.dtype.kind in "biuf" else None


def _is_sequence(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1)
