"""Parses the `types` argument of `read`, and casts columns to those types."""

import datetime
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data import old_arrow
from feedline.data.column import Column, absent_as_none, cells, is_list, to_arrow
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
_INEXACT = (float, np.floating, Decimal)


def declared_types(types: Mapping[str, Any] | None) -> dict[str, pa.DataType]:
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
        return old_arrow.cast(to_arrow(column), target)
    values = absent_as_none(column)
    if pa.types.is_nested(target):
        array = pa.array(values, target)
        # A sum is the quickest way to see that lists hold integers alone.
        with suppress(TypeError, ValueError):
            if is_list(target) and type(sum(map(sum, filter(None, values)))) is int:
                return array
        _refuse_fractions(values, target)
        return array
    # Arrow would turn [1, 2.5] into floats first, so a value's fate would depend on its block.
    if len(set(map(type, values)) - {type(None)}) > 1:
        return pa.concat_arrays([pa.array([value]).cast(target) for value in values])
    return pa.array(values).cast(target)


def _refuse_fractions(values: Iterable[Any], target: pa.DataType) -> None:
    """Raise for a fraction in a nested integer, since there Arrow silently takes 1.5 for 1."""
    types = pa.types
    if types.is_integer(target) or types.is_temporal(target):
        numbers = list(values)
        inexact = {kind for kind in set(map(type, numbers)) if issubclass(kind, _INEXACT)}
        if inexact and any(number % 1 for number in numbers if type(number) in inexact):
            raise ValueError(f"a number with a fraction is not {target}")
    elif types.is_dictionary(target):
        _refuse_fractions(values, target.value_type)
    elif types.is_struct(target):
        names = old_arrow.field_names(target)
        given = [_as_dict(value, names) for value in values if value is not None]
        for field in target:
            _refuse_fractions((each.get(field.name) for each in given), field.type)
    elif target.num_fields:
        lists = (v.items() if isinstance(v, dict) else v for v in values if v is not None)
        _refuse_fractions(chain.from_iterable(lists), target.field(0).type)


def _as_dict(struct: Any, names: list[str]) -> dict[str, Any]:
    """Arrow also takes a tuple of the fields' values, and a list of pairs."""
    return dict(zip(names, struct, strict=True) if isinstance(struct, tuple) else struct)
