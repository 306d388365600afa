"""Grouping a block's rows by type, so that what a vectorized step sees never depends on block cuts.

A cell gets the type that the plan has for its column, if that type holds its value exactly.
Otherwise it gets a type of its own. Both follow from the row alone, and never from its neighbors.
The step is then called once for each group of rows that agree. Tidy rows all fall into one group,
which costs nothing for Arrow columns.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, product
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.column import ABSENT, NULLS, Column, absent_as_none
from feedline.data.inference import ValueType, column_type, holds, holds_all, value_type
from feedline.order.indices import Indices, by_key

K = TypeVar("K")
T = TypeVar("T")

OBJECTS = "objects"
"""In place of a NumPy dtype: the values stay Python objects."""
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

    def at(self, row: int) -> Any:
        return self.distinct[0 if self.codes is None else self.codes[row]]

    def replaced(self, types: Sequence[Any]) -> "RowTypes":
        """With `types` in place of `distinct`. Rows whose new types are equal come together."""
        new = RowTypes.of(types)
        return new if new.codes is None else RowTypes(new.distinct, new.codes[self.codes])


def groups(columns: Mapping[K, RowTypes], rows: int) -> list[tuple[Indices, dict[K, Any]]]:
    """Each group of rows that agree in the type of every column, with those types."""
    keys = np.zeros(rows, np.int64)
    for distinct, codes in columns.values():
        if codes is not None:
            keys = np.unique(keys * len(distinct) + codes, return_inverse=True)[1]
    return [
        (index, {name: types.at(index[0]) for name, types in columns.items()})
        for _, index in by_key(keys)
    ]


def arrow_types(values: Column, planned: pa.DataType, *, widen: bool) -> RowTypes:
    """The Arrow type of each cell. It is None for a value that `as_arrow` is going to refuse.

    `planned` is the plan's type for the column, or the null type if it has none. With `widen`,
    every cell that it holds gets it. Without, only cells that show no type do, such as a null or an
    empty list. So integers stay integers, and dicts gain no field.
    """
    if not isinstance(values, list):
        own = column.to_arrow(values[:1]).type
        if not (widen and own == pa.int64() and planned in _NUMBERS):
            return RowTypes([planned if pa.types.is_null(own) else own])
        values = column.cells(values)
    values = absent_as_none(values)
    same = widen or not (planned in _NUMBERS or pa.types.is_nested(planned))
    if same and holds_all(planned, values):
        return RowTypes([planned])

    def chosen(own: ValueType) -> pa.DataType | None:
        alone = column_type([own])
        if (widen or _untyped(alone)) and holds(planned, own):
            return planned
        return alone if holds(alone, own) else None

    found = RowTypes.of(list(map(value_type, values)))
    return found.replaced(list(map(chosen, found.distinct)))


def _untyped(kind: pa.DataType) -> bool:
    return bool(kind in (pa.null(), pa.list_(pa.null()), pa.struct([])))


def blanks(values: Column) -> RowTypes:
    """Which cells show no type: `NoneType` for a null, `list` for an empty list, and else None."""
    if not isinstance(values, list):
        untyped = isinstance(values, pa.Array) and pa.types.is_null(values.type)
        return RowTypes([NoneType if untyped else None])
    return RowTypes.of(
        [
            NoneType if cell is None else list if type(cell) is list and not cell else None
            for cell in absent_as_none(values)
        ]
    )


def as_arrow(values: Column, arrow_type: "pa.DataType | None") -> pa.Array:
    """The cells as an array of the type from `arrow_types`. None stands for their common type."""
    if isinstance(values, list):
        return column.to_arrow(values, arrow_type)
    array = column.to_arrow(values)
    if arrow_type is None or array.type == arrow_type:
        return array
    return (
        pa.nulls(len(array), arrow_type) if pa.types.is_null(array.type) else array.cast(arrow_type)
    )


def numpy_types(values: Column, planned: pa.DataType, *, widen: bool, nullable: bool) -> RowTypes:
    """The NumPy type of each cell, for `as_numpy`.

    It is `OBJECTS`, or a dtype that Python numbers are converted to. Any other value only tells
    groups apart, and means that numbers keep the type that they have.
    """
    if nullable and (pa.types.is_integer(planned) or pa.types.is_boolean(planned)):
        return RowTypes([OBJECTS])
    if isinstance(values, pa.Array):
        kind = values.type
        if not pa.types.is_null(kind) and not (
            widen and kind == pa.int64() and planned in _NUMBERS
        ):
            gaps = None if pa.types.is_floating(kind) else _null_rows(values)
            return RowTypes([None]) if gaps is None else RowTypes([None, OBJECTS], gaps)
        values = column.cells(values)
    if not isinstance(values, list):
        return RowTypes([None])
    floats, classes = pa.types.is_floating(planned), set(map(type, values))
    if _NO_NUMBERS.issuperset(classes if floats else classes - NULLS):
        return RowTypes([OBJECTS])
    if planned == pa.float64() and classes - NULLS <= {float}:
        return RowTypes([np.dtype(np.float64)])

    def chosen(own: ValueType) -> Any:
        if own is NoneType:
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


def _null_rows(array: pa.Array) -> Indices | None:
    """1 for each row whose nulls keep NumPy from holding it as numbers. None if no row has any."""
    inner = None
    if pa.types.is_fixed_size_list(array.type) and (width := array.type.list_size):
        flat = array.values.slice(array.offset * width, len(array) * width)
        inner = _null_rows(flat)
    elif not column.is_number(array.type):
        return None
    if not array.null_count and inner is None:
        return None
    gaps: Indices = array.is_null().to_numpy(zero_copy_only=False).astype(np.int64)
    return gaps if inner is None else gaps | inner.reshape(len(array), -1).max(axis=1)


def as_numpy(values: Column, kind: Any = None) -> Any:
    """The cells as a new array of the type from `numpy_types`. None gives numbers if exact."""
    if column.on_device(values):
        return values.copy()
    if isinstance(kind, np.dtype):
        return np.array(absent_as_none(column.cells(values)), kind)  # None becomes NaN.
    if not isinstance(kind, str) and (array := column.to_numpy(values)) is not None:
        return array
    return np.fromiter(absent_as_none(column.cells(values)), object, len(values))


def guesses(untyped: Sequence[K], types: Iterable[T]) -> Iterator[dict[K, T]]:
    """Assignments of types to untyped nulls, to try when a step refuses them. Small ones are first.

    The row's neighbors would show the right type, but a row's result must not depend on them.
    """
    types = list(types)
    for count in range(min(len(untyped), _MOST_GUESSED) + 1):
        for names, chosen in product(combinations(untyped, count), product(types, repeat=count)):
            yield dict(zip(names, chosen, strict=True))
    if len(untyped) > _MOST_GUESSED:
        yield from (dict.fromkeys(untyped, each) for each in types)


def arrow_guesses(blank: Mapping[K, Any], types: Iterable[T]) -> Iterator[dict[K, pa.DataType]]:
    """`guesses` for what `blanks` has found. An empty list gets the type as that of its items."""
    lists = {to: pa.list_(pa.string() if column.is_text(to) else to) for to in types}
    for guess in guesses(list(blank), lists):
        yield {key: lists[to] if blank[key] is list else to for key, to in guess.items()}
