"""Python values as rows and cells: telling libraries apart, copying values and sizing them."""

import copy
import sys
from collections import UserDict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data import old_arrow
from feedline.data.block import Row
from feedline.data.column import PLAIN, without_views
from feedline.data.schema import ColumnNames
from feedline.errors import ArgumentError

ITEM = "__item__"
"""The one column of `source(raw=True)`. The name alone tells a Loader so, even after a cache."""


def check_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise ArgumentError(f"source: two columns have the same name: {names}.")


def mean_bytes(sample: Sequence[Any]) -> int:
    return max(1, stored_bytes(list(sample)) // max(1, len(sample)))


def is_a(obj: object, library: str, *names: str) -> bool:
    """`isinstance` for a library that need not be installed, let alone imported."""
    return any(
        each.__name__ in names and str(each.__module__).partition(".")[0] == library
        for each in type(obj).__mro__
    )


def owned(value: Any, keep_tensors: bool = False) -> Any:
    """A copy that shares no list, dict or array. Tensors become NumPy arrays, unless kept."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if kind.__name__ == "Tensor" and kind.__module__ == "torch":  # Most items of a dataset.
        return value if keep_tensors else _from_tensor(value)
    if kind is list or kind is tuple:
        plain = PLAIN.issuperset(map(type, value))
        return kind(value if plain else map(owned, value, repeat(keep_tensors)))
    if kind is dict:
        return {
            key: item if type(item) in PLAIN else owned(item, keep_tensors)
            for key, item in value.items()
        }
    if isinstance(value, np.ndarray):
        return np.array(value) if kind is np.memmap else value.copy()
    return _from_tensor(value) if not keep_tensors and hasattr(value, "detach") else value


def _from_tensor(tensor: Any) -> Any:
    try:
        if not tensor.ndim and fits_python_number(tensor.dtype):
            return tensor.item()
        try:
            array = tensor.numpy()  # Twice as fast as with `force`.
        except (RuntimeError, TypeError):
            array = tensor.numpy(force=True)
    except TypeError:  # NumPy has no bfloat16, and no sparse arrays.
        return tensor.detach().clone()
    return array.copy() if array.ndim else array[()]


@cache
def fits_python_number(dtype: object) -> bool:
    """Whether a scalar of this type gets the same type back after being a Python number."""
    return str(dtype).rpartition(".")[2] in ("int64", "float64", "bool")


def raw_row(item: Any) -> Row:
    """The row that `source(raw=True)` makes of an item."""
    return {ITEM: _cloned(item)}


def _cloned(value: Any) -> Any:
    """A copy that keeps its classes. Rows are fetched ahead, and a dataset may reuse a buffer."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if isinstance(value, tensor_class()):
        return value.detach().clone() if value.requires_grad else value.clone()
    if kind is list or kind is tuple:
        return kind(value if PLAIN.issuperset(map(type, value)) else map(_cloned, value))
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(map(_cloned, value))
    if isinstance(value, dict | UserDict):
        clone = copy.copy(value)
        clone.update(zip(value, map(_cloned, value.values()), strict=True))
        return clone
    return owned(value, keep_tensors=True)


def tensor_class() -> Any:
    """`torch.Tensor` for `isinstance`. If torch has not been imported, nothing matches it."""
    return getattr(sys.modules.get("torch"), "Tensor", ())


def as_row(item: Any, names: ColumnNames) -> Row:
    """A dataset's item as a row. `names` chooses among a dict's columns, and names a tuple's."""
    if not names and type(item) is dict and PLAIN.issuperset(map(type, item.values())):
        return item.copy()
    if isinstance(item, Mapping):
        return {name: owned(item.get(name)) for name in names or item}
    fields: ColumnNames = getattr(item, "_fields", None)
    if isinstance(item, tuple) and fields and set(names or ()) <= set(fields):
        return {name: owned(getattr(item, name)) for name in names or fields}
    several = isinstance(item, tuple) or (isinstance(item, list) and len(names or ()) > 1)
    values = item if several else (item,)
    if names is None:
        raise ArgumentError(
            f"the item is a {type(item).__name__} and not a dict, so its {len(values)} "
            f"value{'s' * (len(values) != 1)} must be named. Pass columns=[...] to fl.source, "
            "or raw=True for the batches of PyTorch's DataLoader"
        )
    if len(values) != len(names):
        raise ArgumentError(
            f"columns has {len(names)} names, but the item has {len(values)} "
            f"value{'s' * (len(values) != 1)}. Give one name per value"
        )
    return dict(zip(names, map(owned, values), strict=True))


def plain_table(table: pa.Table) -> pa.Table:
    """The table in types that Arrow's kernels take, and without another library's metadata."""
    # Arrow fails to cast a list of structs to its own type, if a field has the null type.
    plain = ((values, without_views(values.type)) for values in table.columns)
    columns = [each if each.type == kind else old_arrow.cast(each, kind) for each, kind in plain]
    return pa.table(columns, table.column_names) if columns else table.replace_schema_metadata()


def stored_bytes(value: Any) -> int:
    """A value's size. It shapes the order, so it is the same in every version of Python."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(stored_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(stored_bytes, value))
    if is_a(value, "PIL", "Image"):
        return int(value.width * value.height * len(value.getbands()))
    return int(getattr(value, "nbytes", 8))
