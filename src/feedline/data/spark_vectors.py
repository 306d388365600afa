"""Spark ML's vectors, which Parquet and Arrow hold as a struct of four fields.

Each row is dense or sparse, whichever Spark found shorter. What a sparse row lacks is zero.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.column import Column
from feedline.order.indices import Indices, ramps

_SPARSE, _DENSE = 0, 1
_FIELDS = {
    "type": pa.int8(),
    "size": pa.int32(),
    "indices": pa.large_list(pa.int32()),
    "values": pa.large_list(pa.float64()),
}


class VectorError(ValueError):
    """A row is no valid vector. The message is worded to follow the column's name."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(problem)
        self.row = row


def are_vectors(values: Column) -> bool:
    if isinstance(values, list):
        first = next((cell for cell in values if type(cell) not in column.NULLS), None)
        return isinstance(first, Mapping) and first.keys() == _FIELDS.keys()
    kind = getattr(values, "type", None)
    return isinstance(kind, pa.StructType) and {field.name for field in kind} == _FIELDS.keys()


class Vectors(NamedTuple):
    """Vectors of one size, as their stored `values`, each with its row and its place there."""

    size: int
    present: NDArray[np.bool_]
    rows: Indices
    places: Indices
    values: NDArray[np.float64]

    @classmethod
    def of(cls, vectors: Column) -> "Vectors":
        present, (kinds, sizes, indices, values) = _fields(vectors)
        kinds, sizes = kinds.fill_null(-1).to_numpy(), sizes.fill_null(-1).to_numpy()
        stored, listed = (a.value_lengths().fill_null(0).to_numpy() for a in (values, indices))
        is_sparse = kinds == _SPARSE
        unfit = np.where(is_sparse, (listed != stored) | (sizes < 0), kinds != _DENSE)
        _check(present & unfit, "is neither a dense nor a sparse vector of Spark's")
        sizes = np.where(is_sparse, sizes, stored)
        size = int(sizes[present.argmax()]) if len(sizes) else 0
        _check(present & (sizes != size), f"holds vectors of {size} and of other sizes")

        rows, places = np.repeat(np.arange(len(stored)), stored), ramps(stored).astype(np.int64)
        given = indices.flatten().fill_null(-1).to_numpy()
        places[is_sparse[rows]] = given[np.repeat(is_sparse, listed)]
        wrong = (places < 0) | (places >= size)
        wrong[1:] |= (np.diff(rows) == 0) & (np.diff(places) <= 0)
        _check(wrong, f"has indices that do not ascend within its size of {size}", rows)
        return cls(size, present, rows, places, values.flatten().to_numpy(zero_copy_only=False))

    def dense(self, dtype: type[np.floating[Any]]) -> NDArray[Any]:
        """The vectors as a matrix, in which a missing row is NaN."""
        table = np.zeros((len(self.present), self.size), dtype)
        with np.errstate(over="ignore"):
            table[self.rows, self.places] = self.values
        table[~self.present] = np.nan
        return table

    def sparse(self) -> pa.StructArray:
        """The vectors in Spark's struct, with every row sparse and no zero stored."""
        kept, count = self.values != 0, len(self.present)
        offsets = np.append(0, np.cumsum(np.bincount(self.rows[kept], minlength=count)))
        fields = [
            np.full(count, _SPARSE, np.int8),
            np.full(count, self.size, np.int32),
            pa.LargeListArray.from_arrays(offsets, self.places[kept].astype(np.int32)),
            pa.LargeListArray.from_arrays(offsets, self.values[kept]),
        ]
        return pa.StructArray.from_arrays(fields, list(_FIELDS))


def _fields(vectors: Column) -> tuple[NDArray[np.bool_], list[pa.Array]]:
    try:
        array = column.to_arrow(vectors, pa.struct(_FIELDS))
        found = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        fields = [found[name].cast(kind) for name, kind in _FIELDS.items()]
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise VectorError(
            f"has the fields of Spark's vectors, but other values ({error})"
        ) from None
    return array.is_valid().to_numpy(zero_copy_only=False), fields


def _check(wrong: NDArray[np.bool_], problem: str, rows: Indices | None = None) -> None:
    if wrong.any():
        first = int(wrong.argmax())
        raise VectorError(problem, first if rows is None else int(rows[first]))
