"""Converting the tables and arrays of pandas, Polars, Arrow and PyTorch to columns."""

import mmap
import tempfile
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data import old_arrow, tensors
from feedline.data.block import Columns, by_name
from feedline.data.column import Column, compact, dense, of_array, of_arrow, without_foreign_types
from feedline.data.foreign_types import is_foreign
from feedline.data.inference import PANDAS_NULLS
from feedline.errors import ArgumentError, DataError
from feedline.sources.objects.values import check_distinct, is_a, owned, plain_table

_STREAM_MEMORY = 64 << 20
_RAY_TENSORS = "ray.data.arrow_"


def is_frame(obj: object) -> bool:
    """Whether the object is a table in memory."""
    arrow = isinstance(obj, pa.Table | pa.RecordBatch)
    return arrow or is_a(obj, "pandas", "DataFrame") or is_a(obj, "polars", "DataFrame")


def frame_data(frame: Any) -> "pa.Table | dict[str, Column]":
    """An Arrow table if that holds every value as it is, and otherwise columns."""
    if is_a(frame, "pandas", "DataFrame"):
        columns = _pandas_columns(frame)
        if not all(isinstance(values, pa.Array) for values in columns.values()):
            return columns
        return pa.table(columns)
    table = frame.to_arrow() if is_a(frame, "polars", "DataFrame") else pa.table(frame)
    for number, field in enumerate(table.schema):
        if is_foreign(field) and not _holds_objects(field.type):
            plain = without_foreign_types(table.column(number), field)
            table = table.set_column(number, field.name, plain)
    if any(map(_holds_objects, table.schema.types)):
        return columns_of_arrays(by_name(table))
    return table


def frame_columns(frame: Any) -> tuple[Columns, int]:
    """A table as the columns of one block, and its number of rows."""
    data = frame_data(frame)
    if isinstance(data, dict):
        return data, len(frame)
    table = plain_table(data)
    arrays = list(map(of_arrow, table.columns))
    return pa.RecordBatch.from_arrays(arrays, schema=table.schema), len(frame)


def columns_of_arrays(arrays: Mapping[str, Any]) -> dict[str, Column]:
    return {name: _column(name, values) for name, values in arrays.items()}


def _column(name: str, values: Any) -> Column:
    if is_a(values, "pandas", "Series", "Index"):
        return _pandas_column(values)
    if is_a(values, "polars", "Series"):
        values = values.to_arrow()
    if isinstance(values, pa.ChunkedArray | pa.Array):
        return _arrow_column(values)
    if isinstance(values, list | tuple | range):
        return list(values)
    if is_a(values, "torch", "Tensor"):
        values = _tensor_column(values)
    if not isinstance(values, np.ndarray | list) or not getattr(values, "ndim", 1):
        raise ArgumentError(
            f"source: column {name!r} must be an array or a list, with a value for each row, but "
            f"it is {values!r:.60}. If the dict is a single row, put it in a list."
        )
    if isinstance(values, np.ma.MaskedArray):
        return pa.array(values) if values.ndim == 1 else list(values)
    return values if isinstance(values, list) else of_array(values)


def _tensor_column(tensor: Any) -> Any:
    try:
        return tensor.detach().cpu().numpy()
    except TypeError:  # NumPy has no such type.
        return list(tensor)


def _holds_objects(arrow_type: pa.DataType) -> bool:
    """Whether the type is one of tensors or of Ray's objects, whose cells must leave Arrow."""
    ray_type = getattr(arrow_type, "extension_name", "").startswith(_RAY_TENSORS)
    return ray_type or isinstance(arrow_type, pa.FixedShapeTensorType)


def _arrow_column(values: "pa.Array | pa.ChunkedArray") -> Column:
    if not _holds_objects(values.type):
        return of_arrow(values)
    chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    if isinstance(values.type, pa.FixedShapeTensorType):
        # Arrow's own conversion mixes up the values where three axes are permuted.
        parts = [part for part in map(dense, chunks) if part is not None]
        if chunks and len(parts) == len(chunks):
            return np.ascontiguousarray(np.concatenate(parts))
        return [cell for chunk in chunks for cell in tensors.arrays(chunk)]
    return [owned(cell.as_py()) for cell in chain.from_iterable(chunks)]


def index_levels(frame: Any, index: Any) -> list[Any]:
    """The levels of a pandas index that become columns. One without a name only numbers rows."""
    return [name for name in index.names if name is not None and name not in frame.columns]


def _pandas_columns(frame: Any) -> dict[str, Column]:
    index = frame.index
    levels = index_levels(frame, index)
    pairs = [*((name, index.get_level_values(name)) for name in levels), *frame.items()]
    check_distinct([str(name) for name, _ in pairs])
    return {str(name): _pandas_column(values) for name, values in pairs}


def _pandas_column(series: Any) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return pa.array(series.to_numpy())  # From the array, so that NaN does not become null.
    if dtype != np.dtype(object):
        try:
            return _arrow_column(pa.array(series))
        except (pa.ArrowException, TypeError):  # Complex or sparse, for instance.
            pass
    # Arrow would make floats of a column that mixes numbers, and give dicts each other's keys.
    return compact([None if type(v).__name__ in PANDAS_NULLS else v for v in series.tolist()])


def stream_table(stream: Any) -> pa.Table:
    """Read an Arrow stream to its end, since it may not restart. A long one is kept on disk."""
    try:
        reader = pa.RecordBatchReader.from_stream(stream)
        held, nbytes = [], 0
        for batch in reader:
            held.append(batch)
            if (nbytes := nbytes + old_arrow.nbytes(batch)) > _STREAM_MEMORY:
                break
        else:
            return pa.Table.from_batches(held, reader.schema)
        with tempfile.TemporaryFile(prefix="feedline-") as file:
            with pa.ipc.new_stream(file, reader.schema) as writer:
                for batch in chain(held, reader):
                    writer.write_batch(batch)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return pa.ipc.open_stream(pa.py_buffer(mapped)).read_all()
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"source: the Arrow stream of a {type(stream).__name__} cannot be read as a table, or "
            f"kept in {tempfile.gettempdir()} ({str(error).strip()}). If it is too large for that, "
            "pass a function that opens the stream."
        ) from error
