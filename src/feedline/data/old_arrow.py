"""What older versions of pyarrow lack. Each function uses pyarrow's own where there is one."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

import pyarrow as pa

from feedline.errors import warn

_VERSION = int(pa.__version__.partition(".")[0])
HAS_VIEWS = _VERSION >= 21
"""Whether an array of string views can be built from its buffers, and cast."""
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.MapType)


def concat_batches(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    if hasattr(pa, "concat_batches"):
        return pa.concat_batches(batches)
    joined = pa.concat_arrays([batch.to_struct_array() for batch in batches])
    metadata = batches[0].schema.metadata
    return pa.RecordBatch.from_struct_array(joined).replace_schema_metadata(metadata)


def copy_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The batch in memory of its own, so that it keeps no larger buffer alive."""
    if hasattr(batch, "copy_to"):
        return batch.copy_to(pa.default_cpu_memory_manager())
    return concat_batches([batch])


def nbytes(data: Any) -> int:
    """The size of an array or a batch. If it holds views, its whole buffers may be counted."""
    try:
        return int(data.nbytes)
    except pa.ArrowTypeError:
        return int(data.get_total_buffer_size())


def field_names(struct: pa.StructType) -> list[str]:
    return [field.name for field in struct]


def with_keys_in_order(array: pa.Array, values: Sequence[Any]) -> pa.Array:
    """An array that was inferred from `values`, with struct fields in the order of their keys.

    Older versions sort the keys, which would change the text that a chat template makes of them.
    """
    if not _sorts_keys() or "struct" not in str(array.type):
        return array
    return cast(array, _in_order(array.type, values))


@cache
def _sorts_keys() -> bool:
    """This is not found out at import, since inferring a type makes pyarrow import pandas."""
    return bool(pa.infer_type([{"b": 0, "a": 0}]).field(0).name == "a")


def _in_order(kind: pa.DataType, values: Sequence[Any]) -> pa.DataType:
    if pa.types.is_list(kind):
        lists = (value for value in values if hasattr(value, "__len__"))
        return pa.list_(_in_order(kind.value_type, list(chain.from_iterable(lists))))
    dicts = [value for value in values if isinstance(value, dict)]
    names = dict.fromkeys(chain.from_iterable(dicts))
    if not pa.types.is_struct(kind) or names.keys() != set(field_names(kind)):
        return kind
    cells = {name: [each.get(name) for each in dicts] for name in names}
    return pa.struct({name: _in_order(kind.field(name).type, cells[name]) for name in names})


def is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def warn_of_unknown_types(schema: pa.Schema) -> None:
    """Warn of JSON and UUID columns under pyarrow 17, which gives their raw bytes or text."""
    if _VERSION >= 18:
        return
    for column in schema:
        if name := _unknown_type(column):
            warn(
                f"Column {column.name!r} holds values of the type {name}, which pyarrow "
                f"{pa.__version__} does not know, so they come as raw bytes or text. Install "
                "pyarrow 18 or later to read them as they were written."
            )


def _unknown_type(field: pa.Field) -> str | None:
    name: bytes = (field.metadata or {}).get(b"ARROW:extension:name", b"")
    if name in (b"arrow.json", b"arrow.uuid"):
        return name.decode()
    inner = map(field.type.field, range(field.type.num_fields))
    return next(filter(None, map(_unknown_type, inner)), None)


def cast(values: "pa.Array | pa.ChunkedArray", target: pa.DataType) -> Any:
    """A cast that also works from string views, and to a struct with more or reordered fields."""
    if _VERSION >= 21 or values.type == target:
        return values.cast(target)
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array([cast(chunk, target) for chunk in values.chunks], target)
    kind, types = values.type, pa.types
    if types.is_string_view(kind) or types.is_binary_view(kind):
        plain = pa.large_string() if types.is_string_view(kind) else pa.large_binary()
        values = pa.array(values.to_numpy(zero_copy_only=False), plain)
    elif types.is_dictionary(kind):
        words = cast(values.dictionary, getattr(target, "value_type", target))
        values = pa.DictionaryArray.from_arrays(values.indices, words, ordered=kind.ordered)
    elif types.is_struct(kind) and types.is_struct(target):
        values = _cast_fields(values, target)
    elif isinstance(kind, _LISTS) and isinstance(target, _LISTS):
        values = _cast_items(values, target.field(0).type)
    return values.cast(target)


def _cast_fields(values: pa.StructArray, target: pa.StructType) -> pa.StructArray:
    given = dict(zip(field_names(values.type), values.flatten(), strict=True))
    arrays = [
        cast(given[field.name], field.type)
        if field.name in given
        else pa.nulls(len(values), field.type)
        for field in target
    ]
    return pa.StructArray.from_arrays(arrays, fields=list(target), mask=values.is_null())


def _cast_items(values: pa.Array, item: pa.DataType) -> pa.Array:
    # A slice keeps all the items of its array, and one of the others may not fit.
    values, kind = pa.concat_arrays([values]), values.type
    if pa.types.is_map(kind):
        keys, items = item  # By place, as their names differ among writers.
        pairs = [cast(values.keys, keys.type), cast(values.items, items.type)]
        kind = pa.map_(keys.type, items.type, kind.keys_sorted)
        child = pa.StructArray.from_arrays(pairs, fields=list(kind.field(0).type))
    else:
        child = cast(values.values, item)
        if pa.types.is_large_list(kind):
            kind = pa.large_list(item)
        else:
            kind = pa.list_(item, getattr(kind, "list_size", -1))
    buffers = values.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(values), buffers, children=[child])
