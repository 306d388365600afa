"""Arrow columns whose cells are arrays with a shape.

They stay in Arrow until their values are asked for, so they are shuffled, spilled and cached like
any other column. There are two forms: Arrow's `fixed_shape_tensor`, and a struct of `data` and
`shape` with a mark on the latter. pyarrow cannot make or pickle its own `variable_shape_tensor`.
"""

import json
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_MARK = b"feedline:permutation"


def with_shapes(data: pa.Array, shapes: pa.Array, permutation: Sequence[int] = ()) -> pa.Array:
    """A column of tensors, from each row's flat list of values and its shape."""
    mark = {_MARK: json.dumps(list(permutation))}
    fields = [pa.field("data", data.type), pa.field("shape", shapes.type, metadata=mark)]
    return pa.StructArray.from_arrays([data, shapes], fields=fields, mask=data.is_null())


def is_tensor(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.StructType):
        return kind.num_fields == 2 and _MARK in (kind.field(1).metadata or ())
    return isinstance(kind, pa.FixedShapeTensorType)


def gives_arrays(kind: pa.DataType) -> bool:
    """Whether Arrow's own Python values would lose a shape, at any depth."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return len(kind.shape) != 1
    fields = map(kind.field, range(kind.num_fields))
    return is_tensor(kind) or any(gives_arrays(field.type) for field in fields)


def stacked(tensors: pa.FixedShapeTensorArray, values: NDArray[Any]) -> NDArray[Any]:
    """The flat `values` of the tensors, as a view that has the rows along its first axis."""
    axes = [1 + axis for axis in _permutation(tensors.type)]
    stored = values.reshape(len(tensors), *tensors.type.shape)
    return stored.transpose(0, *axes) if axes else stored


def arrays(tensors: pa.Array) -> list[NDArray[Any] | None]:
    """A new NumPy array for each row, or None for a null."""
    kind, stored = tensors.type, getattr(tensors, "storage", tensors)
    if isinstance(kind, pa.FixedShapeTensorType):
        data, shapes = stored, [kind.shape] * len(stored)
    else:
        data, lengths = stored.flatten()
        shapes = lengths.to_pylist()
    values, axes = _values(data.flatten()), _permutation(kind)
    is_text = pa.types.is_string(data.type.value_type) and not data.flatten().null_count
    dtype = str if is_text else values.dtype
    cells: list[NDArray[Any] | None] = []
    for shape, place in zip(shapes, _places(data), strict=True):
        if place is None:
            cells.append(None)
        elif shape is None or None in shape or math.prod(shape) != place.stop - place.start:
            raise ValueError(f"{place.stop - place.start} values do not fill the shape {shape}")
        else:
            cell = values[place].reshape(shape)
            cells.append(np.array(cell.transpose(axes) if axes else cell, dtype, order="C"))
    return cells


def to_pylist(array: pa.Array) -> list[Any]:
    """Arrow's Python values, with a NumPy array for each tensor."""
    kind = array.type
    if not gives_arrays(kind):
        values: list[Any] = array.to_pylist()
        return values
    if is_tensor(kind):
        return arrays(array)
    if pa.types.is_struct(kind):
        names, fields = [field.name for field in kind], map(to_pylist, array.flatten())
        rows = zip(array.is_valid().to_pylist(), *fields, strict=True)
        return [dict(zip(names, row, strict=True)) if valid else None for valid, *row in rows]
    if pa.types.is_map(kind):
        entries = to_pylist(array.view(pa.list_(kind.field(0))))
        return [row and [tuple(entry.values()) for entry in row] for row in entries]
    items = to_pylist(array.flatten())
    return [None if place is None else items[place] for place in _places(array)]


def _places(lists: pa.Array) -> list[slice | None]:
    """Where each row lies in `lists.flatten()`."""
    lengths = lists.value_lengths()
    edges = pairwise([0, *np.cumsum(lengths.fill_null(0).to_numpy(), dtype=np.int64).tolist()])
    rows = zip(edges, lengths.is_valid().to_pylist(), strict=True)
    return [slice(*each) if valid else None for each, valid in rows]


def _values(flat: pa.Array) -> NDArray[Any]:
    """The values for NumPy. Integers among nulls become objects, or they would turn to floats."""
    if flat.null_count and not pa.types.is_floating(flat.type):
        return np.fromiter(flat.to_pylist(), object, len(flat))
    values: NDArray[Any] = flat.to_numpy(zero_copy_only=False)
    return values


def _permutation(kind: pa.DataType) -> list[int]:
    """For each axis of a tensor, the stored axis that it is. Empty if they are in that order."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return list(kind.permutation or ())
    return list(json.loads(kind.field(1).metadata[_MARK]))
