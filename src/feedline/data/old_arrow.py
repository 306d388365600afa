"""What pyarrow 17 and 18 lack. Each function uses pyarrow's own where there is one."""

from collections.abc import Sequence

import pyarrow as pa

CASTS_VIEWS = int(pa.__version__.partition(".")[0]) >= 18
"""Before that, an array of string views cannot be cast, measured or built from buffers."""


def concat_batches(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    if hasattr(pa, "concat_batches"):
        return pa.concat_batches(batches)
    joined = pa.concat_arrays([batch.to_struct_array() for batch in batches])
    metadata = batches[0].schema.metadata
    return pa.RecordBatch.from_struct_array(joined).replace_schema_metadata(metadata)


def copy_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """In memory of its own, so that it keeps no larger buffer alive."""
    if hasattr(batch, "copy_to"):
        return batch.copy_to(pa.default_cpu_memory_manager())
    return concat_batches([batch])


def is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def cast_views(values: "pa.Array | pa.ChunkedArray", plain: pa.DataType) -> pa.Array:
    """To `plain`, which is `without_views` of their type."""
    if CASTS_VIEWS or values.type == plain:
        return values.cast(plain)
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array([cast_views(chunk, plain) for chunk in values.chunks], plain)
    if pa.types.is_dictionary(plain):
        words = cast_views(values.dictionary, plain.value_type)
        return pa.DictionaryArray.from_arrays(values.indices, words, ordered=plain.ordered)
    if not plain.num_fields:
        return pa.array(values.to_numpy(zero_copy_only=False), plain)
    if pa.types.is_struct(plain):
        fields = [cast_views(values.field(at), each.type) for at, each in enumerate(plain)]
        return pa.StructArray.from_arrays(fields, fields=list(plain), mask=values.is_null())
    items = cast_views(values.values, plain.field(0).type)
    same_offsets = pa.list_(items.type) if isinstance(values.type, pa.ListType) else plain
    kind = plain if pa.types.is_map(plain) else same_offsets
    buffers = values.buffers()[: kind.num_buffers]
    lists = pa.Array.from_buffers(kind, len(values), buffers, -1, values.offset, [items])
    return lists.cast(plain)
