"""The `types` argument: reading it, and making columns obey it."""

import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.column import ABSENT, Column, cells, to_arrow
from feedline.data.inference import REFUSALS
from feedline.errors import ArgumentError

_NAMED = {
    str: pa.large_string(),
    bytes: pa.large_binary(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    datetime.date: pa.date32(),
    datetime.datetime: pa.timestamp("us"),
}
_BY_NAME = {python.__name__: arrow for python, arrow in _NAMED.items()}


def arrow_types(types: Mapping[str, Any] | None) -> dict[str, pa.DataType]:
    if types is not None and not isinstance(types, Mapping):
        raise ArgumentError(f"types must be a dict from column to type, but it is {types!r}.")
    return {name: _arrow_type(name, given) for name, given in (types or {}).items()}


def _arrow_type(name: str, given: Any) -> pa.DataType:
    try:
        if isinstance(given, pa.DataType):
            return given
        if isinstance(given, str):
            return _BY_NAME.get(given) or pa.type_for_alias(given)
        return _NAMED.get(given) or pa.from_numpy_dtype(np.dtype(given))
    except REFUSALS as error:
        raise ArgumentError(
            f"types[{name!r}] is {given!r}, which is no type. Give str, int, float, bool, a name "
            'such as "float32" or "date", or a pyarrow type.'
        ) from error


def cast(name: str, column: Column, target: pa.DataType) -> tuple[pa.Array, dict[int, str]]:
    """The column as `target`. Rows that cannot be are null in it, and listed with the reason."""
    try:
        return _cast(column, target), {}
    except REFUSALS:
        pass
    arrays, invalid = [], {}

    def halve(start: int, stop: int) -> None:
        try:
            arrays.append(_cast(column[start:stop], target))
        except REFUSALS:
            if stop - start > 1:
                halve(start, (start + stop) // 2)
                halve((start + stop) // 2, stop)
            else:
                value = cells(column[start:stop])[0]
                invalid[start] = f"column {name!r} holds {value!r:.60}, which is not {target}"
                arrays.append(pa.nulls(1, target))

    halve(0, len(column))
    return pa.concat_arrays(arrays), invalid


def _cast(column: Column, target: pa.DataType) -> pa.Array:
    if not isinstance(column, list):
        return to_arrow(column).cast(target)
    values = [None if cell is ABSENT else cell for cell in column]
    if pa.types.is_nested(target):
        return pa.array(values, target)
    # Arrow would turn [1, 2.5] into floats first, so a value's fate would depend on its block.
    if len(set(map(type, values)) - {type(None)}) > 1:
        return pa.concat_arrays([pa.array([value]).cast(target) for value in values])
    return pa.array(values).cast(target)
