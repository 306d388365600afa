"""Grouping a block's rows by type, so that a vectorised step never sees types that a cut decided.

A row has the plan's type for a column if that holds its value, and otherwise its value's own.
Both follow from the row alone. Tidy rows all fall into one group, at no cost for Arrow columns.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.column import ABSENT, Column
from feedline.data.inference import ValueType, column_type, holds, holds_all, value_type
from feedline.order.indices import Indices, by_key

K = TypeVar("K")
T = TypeVar("T")

OBJECTS, UNTYPED = "objects", "untyped"
"""For NumPy: values that stay Python objects, and nulls of which nothing tells the type."""
_MOST_GUESSED = 3
_DTYPES = {bool: "?", float: "f8", "unsigned": "u8", object: None}
_NO_NUMBERS = frozenset([str, bytes, list, dict])
_NUMBERS = (pa.float64(), pa.uint64())
"""The types that the plan may give to integers."""


class RowTypes(NamedTuple):
    """The type of each cell of a column."""

    distinct: Sequence[Any]
    codes: Indices | None = None
    """Each row's index into `distinct`. None if there is only one."""

    @classmethod
    def of(cls, types: Sequence[Any]) -> "RowTypes":
        codes = {each: code for code, each in enumerate(dict.fromkeys(types))}
        if len(codes) == 1:
            return cls([*codes])
        return cls([*codes], np.fromiter(map(codes.__getitem__, types), np.int64, len(types)))

    def replaced(self, types: Sequence[Any]) -> "RowTypes":
        """With `types` in place of `distinct`. Rows whose new types are equal come together."""
        new = RowTypes.of(types)
        return new if new.codes is None else RowTypes(new.distinct, new.codes[self.codes])


def groups(columns: Mapping[K, RowTypes], rows: int) -> list[tuple[Indices, dict[K, Any]]]:
    """The rows that have the same type in every column, each time with those types."""
    keys = np.zeros(rows, np.int64)
    for distinct, codes in columns.values():
        if codes is not None:
            keys = np.unique(keys * len(distinct) + codes, return_inverse=True)[1]
    return [
        (
            index,
            {
                n: c.distinct[0 if c.codes is None else c.codes[index[0]]]
                for n, c in columns.items()
            },
        )
        for _, index in by_key(keys)
    ]


def arrow_types(values: Column, planned: pa.DataType, *, widen: bool = True) -> RowTypes:
    """None stands for a value that no Arrow type holds, and that `as_arrow` will refuse.

    `planned` is the null type if the plan has none. Without `widen`, integers stay integers.
    """
    if not isinstance(values, list):
        own = column.to_arrow(values[:1]).type
        if not (widen and own == pa.int64() and planned in _NUMBERS):
            return RowTypes([planned if pa.types.is_null(own) else own])
        values = column.cells(values)
    if (widen or planned not in _NUMBERS) and holds_all(planned, values):
        return RowTypes([planned])

    def chosen(own: ValueType) -> pa.DataType | None:
        if holds(planned, own) and (widen or not isinstance(own, str)):
            return planned
        alone = column_type([own])
        return alone if holds(alone, own) else None

    found = RowTypes.of([NoneType if cell is ABSENT else value_type(cell) for cell in values])
    return found.replaced(list(map(chosen, found.distinct)))


def as_arrow(values: Column, arrow_type: "pa.DataType | None") -> pa.Array:
    """Cells for which `arrow_types` gave this type. By default, the one that they share."""
    if isinstance(values, list):
        return column.to_arrow(values, arrow_type)
    array = column.to_arrow(values)
    if arrow_type is None or array.type == arrow_type:
        return array
    return (
        pa.nulls(len(array), arrow_type) if pa.types.is_null(array.type) else array.cast(arrow_type)
    )


def numpy_types(values: Column, planned: pa.DataType, *, widen: bool, nullable: bool) -> RowTypes:
    """Each is `OBJECTS`, `UNTYPED`, a dtype for Python numbers, or else what numbers keep."""
    if nullable and (pa.types.is_integer(planned) or pa.types.is_boolean(planned)):
        return RowTypes([OBJECTS])
    if isinstance(values, pa.Array):
        kind = values.type
        if not pa.types.is_null(kind) and not (
            widen and kind == pa.int64() and planned in _NUMBERS
        ):
            gaps = None if pa.types.is_floating(kind) else _gaps(values)
            return RowTypes([None]) if gaps is None else RowTypes([None, OBJECTS], gaps)
        values = column.cells(values)
    if not isinstance(values, list):
        return RowTypes([None])
    if _NO_NUMBERS.issuperset(map(type, values)):
        return RowTypes([OBJECTS])

    def chosen(own: ValueType) -> Any:
        if own is NoneType and pa.types.is_null(planned):
            return UNTYPED
        if own is NoneType:
            floats = pa.types.is_floating(planned)
            return np.dtype(planned.to_pandas_dtype()) if floats else OBJECTS
        if isinstance(own, tuple):
            return own
        if widen and planned in _NUMBERS and holds(planned, own):
            return np.dtype(planned.to_pandas_dtype())
        return np.dtype(dtype) if (dtype := _DTYPES.get(own, "i8")) else OBJECTS

    found = RowTypes.of(list(map(_number_type, values)))
    return found.replaced(list(map(chosen, found.distinct)))


def _number_type(cell: Any) -> ValueType:
    kind = type(cell)
    if kind is int or kind is float or kind is bool:
        return value_type(cell)
    if cell is None or cell is ABSENT:
        return NoneType
    if isinstance(cell, np.ndarray | np.number | np.bool_):
        return isinstance(cell, np.ndarray), cell.dtype, cell.shape
    return (kind,) if isinstance(cell, int | float) else object


def _gaps(array: pa.Array) -> Indices | None:
    """1 for each row that NumPy cannot hold as numbers for its nulls, if there is such a row."""
    inner = None
    if pa.types.is_fixed_size_list(array.type) and (width := array.type.list_size):
        flat = array.values.slice(array.offset * width, len(array) * width)
        inner = _gaps(flat)
    elif not column.is_number(array.type):
        return None
    if not array.null_count and inner is None:
        return None
    gaps: Indices = array.is_null().to_numpy(zero_copy_only=False).astype(np.int64)
    return gaps if inner is None else gaps | inner.reshape(len(array), -1).max(axis=1)


def as_numpy(values: Column, kind: Any = None) -> Any:
    """Cells for which `numpy_types` gave `kind`, as a new array. By default, numbers if exact."""
    if column.on_device(values):
        return values.copy()
    if isinstance(kind, np.dtype):
        return np.array(
            [np.nan if v is None or v is ABSENT else v for v in column.cells(values)], kind
        )
    if not isinstance(kind, str) and (array := column.to_numpy(values)) is not None:
        return array
    cells = (None if cell is ABSENT else cell for cell in column.cells(values))
    return np.fromiter(cells, object, len(values))


def guesses(untyped: Sequence[K], types: Iterable[T]) -> Iterator[dict[K, T]]:
    """Types to try for nulls that have none, where a step refuses them. The fewest come first.

    The row's neighbours would tell, but must not be asked.
    """
    types = list(types)
    for count in range(min(len(untyped), _MOST_GUESSED) + 1):
        for names, chosen in product(combinations(untyped, count), product(types, repeat=count)):
            yield dict(zip(names, chosen, strict=True))
    if len(untyped) > _MOST_GUESSED:
        yield from (dict.fromkeys(untyped, each) for each in types)
