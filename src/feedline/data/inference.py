"""Python values as Arrow and NumPy arrays, in types that hold every one of them exactly.

Left to themselves, both libraries find one type for whatever values they are given together, and
change those that do not suit it: True becomes 1.0 beside a float, and 2**53 + 1 loses a digit.
"""

import datetime
import numbers
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import old_arrow

ValueType: TypeAlias = Any
"""What decides which Arrow types can hold a value, in a form that is quick to make and to hash.

It is a class, an Arrow type, the name of a range of integers, or a tuple of `list` or `dict` and
the types within.
"""

REFUSALS = (pa.ArrowException, OverflowError, TypeError, ValueError)
"""The exceptions that a conversion to Arrow may raise."""
PANDAS_NULLS = ("NAType", "NaTType")

_FLOAT_DIGITS = 2**53
_MOST_FIELDS = 1024
"""Dicts that have more keys than this between them are lookup tables, and get no common struct."""
_HELD_BY: dict[ValueType, tuple[pa.DataType, ...]] = {
    str: (pa.string(), pa.large_string()),
    bytes: (pa.binary(), pa.large_binary()),
    bool: (pa.bool_(),),
    float: (pa.float64(),),
    "natural": (pa.int64(), pa.uint64(), pa.float64()),
    "negative": (pa.int64(), pa.float64()),
    "long natural": (pa.int64(), pa.uint64()),
    "long negative": (pa.int64(),),
    "unsigned": (pa.uint64(),),
    datetime.date: (pa.date32(),),
    datetime.datetime: (pa.timestamp("us"),),
    object: (),
}
_DECIDED_BY_CLASS = frozenset([NoneType, str, bytes, bool, float, datetime.date])
BOOLEANS = (bool, np.bool_)
_FAMILIES = (BOOLEANS, numbers.Number, str, (bytes, bytearray), datetime.datetime, datetime.date)
"""Values of two different families never share a type."""


def value_type(value: Any) -> ValueType:
    kind = type(value)
    if kind in _DECIDED_BY_CLASS:
        return kind
    if kind is int:
        return _integer_type(value)
    if isinstance(value, dict):
        return (dict, *zip(value, map(value_type, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return (list, *value_types(value))
    if isinstance(value, np.ndarray) and value.ndim != 1:
        if value.ndim and value.size and value.dtype.kind in "biufc":  # It may be an image.
            value = np.array([np.asarray(value).min(), np.asarray(value).max()], ndmin=value.ndim)
        return value_type(value.tolist())
    if kind is datetime.datetime and value.tzinfo is None:
        return kind
    try:
        found: pa.DataType = _inferred([value]).type
    except REFUSALS:
        return object
    return found


def value_types(values: Collection[Any]) -> Collection[ValueType]:
    """Enough of the values' types to tell which Arrow types hold them all, in a fixed order."""
    kinds = dict.fromkeys(map(type, values))
    if _DECIDED_BY_CLASS.issuperset(kinds):
        return kinds
    return dict.fromkeys(
        map(value_type, (min(values), max(values)) if [*kinds] == [int] else values)
    )


def _integer_type(value: int) -> ValueType:
    if value < -(2**63) or value >= 2**64:
        return object
    if value < 0:
        return "negative" if value >= -_FLOAT_DIGITS else "long negative"
    if value <= _FLOAT_DIGITS:
        return "natural"
    return "long natural" if value < 2**63 else "unsigned"


def common_type(types: Iterable[ValueType]) -> pa.DataType:
    """The Arrow type that holds all such values. It is null where they have none in common."""
    given: list[Any] = [each for each in dict.fromkeys(types) if each is not NoneType]
    containers = {each[0] if isinstance(each, tuple) else None for each in given}
    if containers == {list}:
        return pa.list_(common_type(chain.from_iterable(each[1:] for each in given)))
    if containers == {dict}:
        fields = defaultdict(list)
        for name, field in chain.from_iterable(each[1:] for each in given):
            fields[name].append(field)
        if len(given) > 1 and len(fields) > _MOST_FIELDS:
            return pa.null()
        return pa.struct({n: common_type(v) for n, v in fields.items() if isinstance(n, str)})
    if containers != {None}:
        return pa.null()
    if float in given:  # An integer that a float cannot hold does not speak against the others.
        given = [each for each in given if not isinstance(each, str)]
    candidates = _HELD_BY.get(given[0], given[:1])
    return next((to for to in candidates if all(holds(to, each) for each in given)), pa.null())


def column_type(types: Iterable[ValueType]) -> pa.DataType:
    """`common_type`, for a whole column, whose text may take more than 2 GiB."""
    common = common_type(types)
    return pa.large_string() if pa.types.is_string(common) else common


def holds(arrow_type: pa.DataType, value: ValueType) -> bool:
    """Whether an array of this type gives back such a value unchanged."""
    if value is NoneType:
        return True
    if not isinstance(value, tuple):
        return arrow_type in _HELD_BY.get(value, (value,))
    if value[0] is list:
        items = pa.types.is_list(arrow_type) and arrow_type.value_type
        return items is not False and all(holds(items, each) for each in value[1:])
    return pa.types.is_struct(arrow_type) and all(
        isinstance(name, str)
        and arrow_type.get_field_index(name) >= 0
        and holds(arrow_type.field(name).type, each)
        for name, each in value[1:]
    )


def holds_all(arrow_type: pa.DataType, values: Sequence[Any]) -> bool:
    """A quick `holds` for many JSON values at once. It is False for values of any other kind."""
    kinds = set(map(type, values)) - {NoneType}
    if kinds == {list} and pa.types.is_list(arrow_type):
        return holds_all(arrow_type.value_type, list(chain.from_iterable(filter(None, values))))
    if kinds == {dict} and pa.types.is_struct(arrow_type):
        given = list(filter(None, values))
        keys = set(chain.from_iterable(given))
        return keys <= set(old_arrow.field_names(arrow_type)) and all(
            holds_all(arrow_type.field(key).type, [each.get(key) for each in given]) for key in keys
        )
    plain = kinds <= {int, *_DECIDED_BY_CLASS}
    return plain and all(holds(arrow_type, each) for each in value_types(values))


def of_objects(values: list[Any], *, nan_is_null: bool = False) -> pa.Array:
    """The values in one Arrow type. Raises one of `REFUSALS` if none holds them exactly."""
    try:
        array = _inferred(values, nan_is_null)
    except OverflowError:  # Arrow never infers the integers that need all 64 bits.
        types = value_types(values)
        common = common_type(types)
        if not all(holds(common, each) for each in types):
            raise
        return pa.array(values, common)
    _refuse_mixtures(values, array.type, nan_is_null)
    return old_arrow.with_keys_in_order(array, values)


def _inferred(values: list[Any], nan_is_null: bool = False) -> pa.Array:
    array = pa.array(values, from_pandas=nan_is_null)
    kind = array.type
    # Arrow drops nanoseconds. Only the times of pandas have them, and it marks those by their unit.
    if pa.types.is_temporal(kind) and any(getattr(v, "unit", "") == "ns" for v in values):
        finer = pa.timestamp("ns", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("ns")
        return pa.array(values, finer)
    return array


def _refuse_mixtures(values: Iterable[Any], inferred: pa.DataType, nan_is_null: bool) -> None:
    """Raise if Arrow has changed one of the values by giving them the type `inferred`."""
    if pa.types.is_string(inferred) or pa.types.is_null(inferred):
        return
    if pa.types.is_struct(inferred):
        given = [value for value in values if isinstance(value, dict)]
        for name, field in zip(old_arrow.field_names(inferred), inferred, strict=True):
            _refuse_mixtures([each.get(name) for each in given], field.type, nan_is_null)
        return
    if nan_is_null:
        values = [value for value in values if not _is_nan(value)]
    if pa.types.is_list(inferred):
        lists = [v[:1] if isinstance(v, np.ndarray) else v for v in values if hasattr(v, "__len__")]
        _refuse_mixtures(chain.from_iterable(lists), inferred.value_type, nan_is_null)
    elif pa.types.is_temporal(inferred):
        times = [value for value in values if value is not None and value == value]
        if len({(_family(type(each)), not getattr(each, "tzinfo", None)) for each in times}) > 1:
            raise TypeError("dates, times with a zone, times without one and numbers do not mix")
    elif len(families := {_family(kind): kind for kind in {*map(type, values)} - {NoneType}}) > 1:
        kinds = " and ".join(sorted(kind.__name__ for kind in families.values()))
        raise TypeError(f"{kinds} do not mix")


def _is_nan(value: Any) -> bool:
    """Whether the value is NaN, or another that pandas and Arrow treat as missing."""
    if isinstance(value, float | Decimal):
        return bool(value != value)
    return type(value).__name__ in PANDAS_NULLS


def _family(kind: type) -> object:
    if issubclass(kind, np.timedelta64):  # NumPy counts it among the integers.
        return None
    return next((family for family in _FAMILIES if issubclass(kind, family)), None)


def of_numbers(values: Sequence[Any]) -> NDArray[Any] | None:
    """Numbers, or equally long sequences of them, as one array. None if no type holds them all."""
    kinds = set(map(type, values))
    if all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        return _of_scalars(values, kinds)
    arrays = {k for k in kinds if hasattr(k, "__array__") or hasattr(k, "__array_interface__")}
    if arrays == kinds:
        return stack(list(map(np.asarray, values)))
    if arrays:  # An array or a tensor without axes becomes a scalar.
        values = [np.asarray(value)[()] if type(value) in arrays else value for value in values]
        if set(map(type, values)) != kinds:
            return of_numbers(values)
    nested = all(issubclass(kind, list | tuple | np.ndarray) for kind in kinds)
    if not nested or len(widths := set(map(len, values))) > 1:
        return None
    flat = of_numbers(list(chain.from_iterable(values)))
    return None if flat is None else flat.reshape(len(values), *widths, *flat.shape[1:])


def _of_scalars(values: Sequence[Any], kinds: set[type]) -> NDArray[Any] | None:
    if len({issubclass(kind, BOOLEANS) for kind in kinds}) > 1:
        return None
    if kinds == {int}:
        try:
            return np.fromiter(values, np.int64, len(values))
        except OverflowError:
            pass
    array = np.fromiter(values, np.float64, len(values)) if kinds == {float} else np.array(values)
    integers = {kind for kind in kinds if issubclass(kind, int | np.integer)}
    if array.dtype.kind in "fc" and integers:
        large = np.flatnonzero(np.abs(array) >= np.float64(_FLOAT_DIGITS)).tolist()
        large = [row for row in large if type(values[row]) in integers]
        # NumPy also makes floats of integers that no one width holds.
        if integers == kinds or any(int(values[row]) != array[row].item() for row in large):
            return None
    return None if array.dtype == object else array


def stack(arrays: Sequence[NDArray[Any]]) -> NDArray[Any] | None:
    """The arrays as one, if they have one shape and one type holds them."""
    if len({array.shape for array in arrays}) > 1 or common_dtype(arrays) is None:
        return None
    return np.stack(arrays)


def common_dtype(arrays: Sequence[NDArray[Any]]) -> np.dtype[Any] | None:
    """The type that holds all values of the arrays, if there is one."""
    dtypes = {array.dtype for array in arrays}
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= set("iufc"):
        return None
    common = np.result_type(*dtypes)
    if len(kinds) == 1 or common.kind in "iu":
        return common
    return common if common.kind in kinds and all(map(fits_a_float, arrays)) else None


def fits_a_float(array: NDArray[Any]) -> bool:
    """Whether no value would change as a float of 64 bits."""
    if array.dtype.kind not in "iu" or array.itemsize < 8:
        return True
    large = array[np.abs(array.astype(np.float64)) >= _FLOAT_DIGITS].tolist()
    return all(value == float(value) for value in large)
