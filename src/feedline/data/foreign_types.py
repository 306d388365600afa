"""Arrow types that are converted where a table comes in, so that no later step meets them.

These are run-end encoding, which Arrow's kernels refuse, and the tensor types of Ray, Datasets and
Arrow that `tensors.py` does not handle. An extension type whose library has not been imported
arrives as its storage type, with its name in the field's metadata. So these functions take a field.
"""

import json
import math
import pickletools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.inference import REFUSALS
from feedline.data.tensors import with_shapes

_NAME, _PARAMETERS = b"ARROW:extension:name", b"ARROW:extension:metadata"
_VARIABLE = "arrow.variable_shape_tensor"
_RAY_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_VARIABLE = "ray.data.arrow_variable_shaped_tensor"
_DATASETS = tuple(f"datasets.features.features.Array{n}DExtensionType" for n in range(2, 6))
_NESTED = (pa.StructType, pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.MapType)


def is_foreign(field: pa.Field) -> bool:
    """Whether `converted` has anything to do, at any depth."""
    kind = field.type
    if _extension(field) or pa.types.is_run_end_encoded(kind):
        return True
    nested = isinstance(kind, _NESTED)
    return nested and any(is_foreign(kind.field(child)) for child in range(kind.num_fields))


def is_ray_tensor(field: pa.Field) -> bool:
    return extension_name(field) in (*_RAY_FIXED, _RAY_VARIABLE)


def converted_field(field: pa.Field) -> pa.Field:
    if not is_foreign(field):
        return field
    return pa.field(field.name, converted(pa.nulls(0, field.type), field).type)


def converted(array: pa.Array, field: pa.Field) -> pa.Array:
    """The array without foreign types. It raises `ValueError` if values do not fit the field."""
    if not is_foreign(field):
        return array
    kind = field.type
    if name := _extension(field):
        try:
            return _tensors(getattr(array, "storage", array), name, field)
        except (*REFUSALS, AttributeError, LookupError) as error:
            raise ValueError(f"{field.name!r} is no valid {name}: {error}") from error
    if pa.types.is_run_end_encoded(kind):
        rows = np.arange(array.offset, array.offset + len(array))
        runs = array.run_ends.to_numpy().searchsorted(rows, "right")
        return converted(array.values, kind.field(1)).take(runs)
    if pa.types.is_struct(kind):
        children = list(map(converted, array.flatten(), kind))
        names = [child.name for child in kind]
        return pa.StructArray.from_arrays(children, names, mask=array.is_null())
    lists = _lists(array, converted(_as_list(array).flatten(), kind.field(0)))
    if not pa.types.is_map(kind):
        return lists
    entries = lists.type.value_type
    return lists.cast(pa.list_(entries)).view(pa.map_(*(each.type for each in entries)))


def extension_name(field: pa.Field) -> str:
    """The name of the field's extension type, or "" if it has none."""
    if isinstance(kind := field.type, pa.BaseExtensionType):
        return str(kind.extension_name)
    return str((field.metadata or {}).get(_NAME, b"").decode(errors="replace"))


def _extension(field: pa.Field) -> str | None:
    """The name of the field's extension type, if that is one to convert."""
    name = extension_name(field)
    return name if name in (_VARIABLE, *_RAY_FIXED, _RAY_VARIABLE, *_DATASETS) else None


def _tensors(stored: pa.Array, name: str, field: pa.Field) -> pa.Array:
    if name == _VARIABLE:
        data, shapes = stored.flatten()
        return with_shapes(data, shapes, _permutation(field))
    imported = isinstance(field.type, pa.ExtensionType)
    stated = field.type.__arrow_ext_serialize__() if imported else field.metadata.get(_PARAMETERS)
    if name in _DATASETS:
        # Datasets gives nested lists. With their widths in the type, a batch keeps their dtype.
        widths = json.loads(stated)[0][1:]
        return _lists(stored, _with_widths(stored.flatten(), widths))
    if name == _RAY_VARIABLE:
        data, shapes = stored.flatten()
        return with_shapes(_with_text(data), shapes)
    shape, stored = _ray_shape(stated), _with_text(stored)
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    if len(shape) == 1 and not imported:  # Lists lose no shape, and may be token ids.
        return stored
    if len(shape) == 1 or not math.prod(shape):  # As Ray gives them: arrays, and never lists.
        return with_shapes(stored, pa.array([shape] * len(stored), pa.list_(pa.int64())))
    values = _with_widths(stored, [math.prod(shape)])
    return pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(values.type.value_type, shape), values
    )


def _permutation(field: pa.Field) -> Any:
    if not isinstance(field.type, pa.BaseExtensionType):
        return json.loads(field.metadata.get(_PARAMETERS) or "{}").get("permutation") or ()
    # pyarrow has no class for this type, and states its parameters nowhere else.
    stated = re.search(r"permutation=(\[[\d,]*\])", str(field.type))
    return json.loads(stated[1]) if stated else ()


def _ray_shape(stated: bytes) -> Any:
    """Ray 2.49 to 2.54 pickled the shape. Only its integers are read, so that no code is run."""
    if stated.startswith(b"\x80"):
        return [value for op, value, _ in pickletools.genops(stated) if "BININT" in op.name]
    return json.loads(stated)


def _with_text(lists: pa.Array) -> pa.Array:
    """Decode the strings of a Ray tensor, which Ray stores in NumPy's fixed-width layout."""
    if not pa.types.is_fixed_size_binary(lists.type.value_type):
        return lists
    flat = lists.flatten()
    text = np.frombuffer(b"".join(flat.to_pylist()), f"<U{flat.type.byte_width // 4}")
    return _lists(lists, pa.array(text, pa.string()))


def _with_widths(lists: pa.Array, widths: list[int]) -> pa.Array:
    """Nested lists, as lists of a fixed size."""
    if not widths:
        return lists
    width, lengths = widths[0], lists.value_lengths()
    if pc.any(pc.not_equal(lengths, width)).as_py():
        raise ValueError(f"it has a list of other than {width} values")
    items = _with_widths(lists.flatten(), widths[1:])
    rows = len(lists) - lists.null_count
    fixed = pa.Array.from_buffers(pa.list_(items.type, width), rows, [None], children=[items])
    if not lists.null_count:
        return fixed
    missing = lists.is_null().to_numpy(zero_copy_only=False)
    return fixed.take(pa.array(np.cumsum(~missing) - 1, mask=missing))


def _as_list(lists: pa.Array) -> pa.Array:
    """A map as a list of its entries, since Arrow gives no lengths for a map."""
    return lists.view(pa.list_(lists.type.field(0))) if pa.types.is_map(lists.type) else lists


def _lists(model: pa.Array, items: pa.Array) -> pa.Array:
    """Lists with the lengths and nulls of `model`, which hold `items`."""
    lengths = _as_list(model).value_lengths().fill_null(0).to_numpy()
    offsets = pa.array(np.append(0, np.cumsum(lengths, dtype=np.int64)))
    return pa.LargeListArray.from_arrays(offsets, items, mask=model.is_null())
