"""The three kinds of column, and what can be done to any of them.

A column is an Arrow array, an n-dimensional array (NumPy's, or CuPy's on a GPU) or a list of Python
objects. It keeps its kind until a step asks for another.
"""

import enum
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from operator import attrgetter, itemgetter, length_hint
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.data import inference, old_arrow, tensors
from feedline.data.foreign_types import converted, converted_field, is_foreign
from feedline.errors import DataError
from feedline.order.indices import Indices

Column: TypeAlias = "pa.Array | NDArray[Any] | list[Any]"

_TAKE, _UNCHECKED, _INT64 = pc.get_function("take"), pc.TakeOptions(boundscheck=False), pa.int64()
_SCALARS = frozenset([int, float, bool, NoneType])
PLAIN = _SCALARS | {str, bytes}
"""The classes whose values are immutable and contain no other values."""
_SCALAR_BYTES, _LIST_BYTES = 32, 56
_LONG = 256


class _Absent(enum.Enum):
    CELL = "absent"


ABSENT = _Absent.CELL
"""The cell of a row that lacks the column. With None instead, a row's keys would depend on the
rows that happen to share its block."""
NULLS = frozenset([NoneType, _Absent])
"""The classes of cells that hold no value."""


def on_device(values: object) -> bool:
    return hasattr(values, "__cuda_array_interface__")


def take(column: Column, index: Indices) -> Column:
    if isinstance(column, list):
        return list(map(column.__getitem__, index.tolist()))
    return arrow_take(column, index) if isinstance(column, pa.Array) else column[index]


def arrow_take(data: Any, index: Indices) -> Any:
    """`take` for an Arrow array or record batch, without pyarrow's wrapper and bounds check.

    This runs for each block of each task, and the indices are feedline's own.
    """
    buffers = [None, pa.py_buffer(np.ascontiguousarray(index, np.int64))]
    return _TAKE.call([data, pa.Array.from_buffers(_INT64, len(index), buffers)], _UNCHECKED)


def arrow_concat(parts: Sequence[Any]) -> Any:
    """Join arrays, or record batches, of one type.

    Dictionaries get wider indices if they have more values between them than their own can number.
    """
    first = parts[0]
    arrays = isinstance(first, pa.Array)
    join = pa.concat_arrays if arrays else old_arrow.concat_batches
    try:
        return join(parts)
    except pa.ArrowInvalid:
        narrow = first.type if arrays else pa.struct(first.schema)
        wide = _retyped(narrow, "dictionary", _with_wide_indices)
        return join([part.cast(wide if arrays else pa.schema(wide)) for part in parts])


def _with_wide_indices(arrow_type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(arrow_type) and arrow_type.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), arrow_type.value_type, arrow_type.ordered)
    return arrow_type


def kind(column: Column) -> object:
    """A value that is equal for columns that can be joined without changing a cell or a type."""
    if isinstance(column, list):
        return list
    if isinstance(column, pa.Array):
        return column.type
    return type(column), column.dtype, column.shape[1:]


def concat(columns: Sequence[Column]) -> Column:
    """Join columns. Numbers that differ only in width get the widest. Other mixtures are lists."""
    first = columns[0]
    if all(kind(column) == kind(first) for column in columns):
        if isinstance(first, list):
            return list(chain.from_iterable(columns))
        if not isinstance(first, pa.Array):
            return np.concatenate(columns)
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Not all dictionaries unite.
            return arrow_concat(columns)
    numbers = [dense(column) for column in columns]
    arrays = [array for array in numbers if array is not None]
    if len(arrays) == len(columns) and len({(a.dtype.kind, a.shape[1:]) for a in arrays}) == 1:
        return np.concatenate(arrays)
    return list(chain.from_iterable(map(cells, columns)))


def cells(column: Column, name: str | None = None) -> list[Any]:
    """One plain Python value a row. A row of an n-dimensional array stays an array."""
    if isinstance(column, list):
        return column
    values: list[Any]
    if isinstance(column, pa.Array):
        array = None if tensors.gives_arrays(column.type) else dense(column)
        values = _as_python(column, name) if array is None else array.tolist()
    else:
        values = column.tolist() if column.ndim == 1 else list(column)
    return values


def absent_as_none(values: list[Any]) -> list[Any]:
    return [None if cell is ABSENT else cell for cell in values]


def _as_python(array: pa.Array, name: str | None) -> list[Any]:
    try:
        return tensors.to_pylist(array)
    except (OverflowError, ValueError) as error:
        raise DataError(
            f"{'A column' if name is None else f'Column {name!r}'} holds a {array.type} that "
            f"Python cannot ({error}). Leave it out, read it as numbers with types=, or load with "
            'format="arrow".'
        ) from error


def dense(column: Column) -> NDArray[Any] | None:
    """The column as an array, if it holds numbers of one shape and no null. It may be a view."""
    if isinstance(column, np.ndarray):
        return column if column.dtype.kind in "biufc" else None
    if isinstance(column, list):
        return None
    if not isinstance(column, pa.Array):
        on_host: NDArray[Any] = column.get()
        return on_host
    if column.null_count:
        return None
    arrow_type = column.type
    if is_number(arrow_type):
        array: NDArray[Any] = column.to_numpy(zero_copy_only=False)
        return array
    if pa.types.is_fixed_size_list(arrow_type) and (flat := dense(column.flatten())) is not None:
        return flat.reshape(len(column), arrow_type.list_size, *flat.shape[1:])
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        flat = dense(column.storage)
        return None if flat is None else tensors.stacked(column, flat)
    return None


def is_number(arrow_type: pa.DataType) -> bool:
    types = pa.types
    return bool(
        types.is_floating(arrow_type)
        or types.is_integer(arrow_type)
        or types.is_boolean(arrow_type)
    )


def is_text(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))


def is_list(arrow_type: pa.DataType) -> bool:
    """Whether the type is a list whose length may vary from row to row."""
    return bool(pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type))


def compact(values: list[Any]) -> Column:
    """The values as an Arrow array, if that gives every one of them back exactly."""
    kinds = set(map(type, values))
    if len(kinds) == 1 and (arrow_type := _EXACT.get(kinds.pop())) is not None:
        try:
            return pa.array(values, arrow_type)
        except (OverflowError, UnicodeError):  # Beyond 64 bits, or half of a surrogate pair.
            pass
    return values


_EXACT = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def to_arrow(column: Column, arrow_type: "pa.DataType | None" = None) -> pa.Array:
    """The column as an Arrow array. Absent cells become nulls.

    Python objects get `arrow_type`, which must hold them, or else the type that they have between
    them. If they have none, it raises one of `inference.REFUSALS`.
    """
    if isinstance(column, pa.Array):
        return column
    if isinstance(column, list):
        values = [_for_arrow(cell) for cell in column]
        array = inference.of_objects(values) if arrow_type is None else pa.array(values, arrow_type)
        # As `compact` has it, so that a null elsewhere in the block does not decide the type.
        return array.cast(pa.large_string()) if pa.types.is_string(array.type) else array
    array = pa.array((dense(column) if on_device(column) else column).reshape(-1))  # type: ignore[union-attr]
    for width in reversed(column.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def of_array(array: NDArray[Any]) -> Column:
    """A column of an array's values. It shares the memory of numbers and of times."""
    if array.dtype.kind in "biufc":
        return array
    # `tolist` would turn nanosecond times into integers.
    return pa.array(array) if array.dtype.kind in "mM" else compact(array.tolist())


def without_foreign_types(values: Any, field: pa.Field) -> Any:
    """An array or a chunked array, converted as `foreign_types.py` describes."""
    if not is_foreign(field):
        return values
    if isinstance(values, pa.Array):
        return converted(values, field)
    chunks = [converted(chunk, field) for chunk in values.chunks]
    return pa.chunked_array(chunks, converted_field(field).type)


def of_arrow(values: "pa.Array | pa.ChunkedArray") -> pa.Array:
    """The values as one array, in a type that Arrow's kernels accept."""
    values = without_foreign_types(values, pa.field("", values.type))
    if (plain := without_views(values.type)) != values.type:
        values = old_arrow.cast(values, plain)
    if isinstance(values, pa.Array):
        return values
    return arrow_concat(values.chunks) if values.num_chunks else values.combine_chunks()


def _for_arrow(cell: Any) -> Any:
    if isinstance(cell, np.ndarray) and cell.ndim != 1:
        return cell.tolist()
    return None if cell is ABSENT else cell


def to_numpy(column: Column) -> NDArray[Any] | None:
    """A new array of the column's numbers, or None if no one type holds its values exactly.

    A missing float is NaN. An integer has no such value, so a missing one gives None.
    """
    if (array := dense(column)) is not None:
        return array.copy()
    if isinstance(column, pa.Array) and not tensors.is_tensor(column.type):
        floats = pa.types.is_floating(column.type)
        return np.asarray(column.to_numpy(zero_copy_only=False)) if floats else None
    values = absent_as_none(cells(column))
    kinds = set(map(type, values))
    if kinds and all(issubclass(each, np.ndarray) for each in kinds):
        return inference.stack(values)
    if NoneType in kinds and any(issubclass(each, float | np.floating) for each in kinds):
        values = [np.float32("nan") if cell is None else cell for cell in values]
        kinds.discard(NoneType)
    if not all(issubclass(each, int | float | np.number | np.bool_) for each in kinds):
        return None
    return inference.of_numbers(values)


def nbytes(column: Column) -> int:
    """The column's size in memory. Every cell counts, since one may be larger than all the rest."""
    return _objects_bytes(column, 6) if isinstance(column, list) else old_arrow.nbytes(column)


def rows_bytes(rows: Iterable[dict[str, Any]]) -> int:
    """The size of a few rows' cells. It runs between calls of a user's function, so it is quick."""
    values = list(chain.from_iterable(map(dict.values, rows)))
    if PLAIN.issuperset(map(type, values)):
        return _SCALAR_BYTES * len(values) + sum(map(length_hint, values))
    return nbytes(values)


def _objects_bytes(values: list[Any], depth: int) -> int:
    """The size of Python objects, down to `depth` levels.

    It goes a class and a level at a time, so that no Python code runs for each value.
    """
    kinds: set[Any] = set(map(type, values))
    size = 8 * len(values)
    for kind in kinds:
        own = values if len(kinds) == 1 else [value for value in values if type(value) is kind]
        if kind in _SCALARS or kind is _Absent:
            size += _SCALAR_BYTES * len(own)
        elif kind in (str, bytes) or not depth:
            size += sum(map(kind.__sizeof__ if depth else sys.getsizeof, own))
        elif kind is np.ndarray:
            size += sum(map(attrgetter("nbytes"), own))
        elif issubclass(kind, dict | list | tuple) and (uses := _long_and_shared(own)):
            # Each use counts, since a batch and a spill file make a copy for each.
            distinct = dict(zip(map(id, own), own, strict=True))
            size += sum(n * _objects_bytes([distinct[key]], depth) for key, n in uses.items())
        elif issubclass(kind, dict):
            inner = list(chain.from_iterable(map(kind.values, own)))
            size += sum(map(dict.__sizeof__, own)) + _objects_bytes(inner, depth - 1)
        elif issubclass(kind, list | tuple):
            size += _LIST_BYTES * len(own) + _items_bytes(own, depth - 1)
        else:
            size += sum(_object_bytes(value, depth) for value in own)
    return size


def _long_and_shared(containers: list[Any]) -> Counter[int] | None:
    """How often each container occurs, by its id. None unless measuring each once saves much."""
    if max(map(len, containers[:: len(containers) // 8 + 1])) < _LONG:
        return None
    uses = Counter(map(id, containers))
    return uses if 2 * len(uses) <= len(containers) else None


def _items_bytes(lists: list[Any], depth: int) -> int:
    """The size of lists' items. Lists that begin and end with numbers count as all numbers."""
    ends = chain.from_iterable(map(itemgetter(0, -1), filter(None, lists)))
    if _SCALARS.issuperset(map(type, ends)):
        return (8 + _SCALAR_BYTES) * sum(map(len, lists))
    return _objects_bytes(list(chain.from_iterable(lists)), depth)


def _object_bytes(value: Any, depth: int) -> int:
    if isinstance(size := getattr(value, "nbytes", None), int):
        return size
    if hasattr(value, "getbands"):  # An image of Pillow's.
        return int(value.width * value.height * 4)
    attributes = getattr(value, "__dict__", None) if depth > 2 and not callable(value) else None
    return sys.getsizeof(value) + (_objects_bytes([attributes], 2) if attributes else 0)


def without_views(arrow_type: pa.DataType) -> pa.DataType:
    """The type with plain strings in place of views, which Polars writes and few kernels accept."""
    return _retyped(arrow_type, "_view", _without_view)


def _without_view(arrow_type: pa.DataType) -> pa.DataType:
    types = pa.types
    if types.is_string_view(arrow_type):
        return pa.large_string()
    if types.is_binary_view(arrow_type):
        return pa.large_binary()
    if types.is_dictionary(arrow_type):
        values = without_views(arrow_type.value_type)
        return pa.dictionary(arrow_type.index_type, values, arrow_type.ordered)
    return arrow_type


def _retyped(
    arrow_type: pa.DataType, word: str, change: Callable[[pa.DataType], pa.DataType]
) -> pa.DataType:
    """The type, with `change` applied to the innermost types that have `word` in their name."""
    if word not in str(arrow_type):
        return arrow_type
    types, fields = pa.types, map(arrow_type.field, range(arrow_type.num_fields))
    new = [field.with_type(_retyped(field.type, word, change)) for field in fields]
    if types.is_struct(arrow_type):
        return pa.struct(new)
    if types.is_map(arrow_type):
        return pa.map_(*new[0].type, arrow_type.keys_sorted)
    if types.is_fixed_size_list(arrow_type):
        return pa.list_(new[0].type, arrow_type.list_size)
    return pa.large_list(new[0].type) if is_list(arrow_type) else change(arrow_type)
