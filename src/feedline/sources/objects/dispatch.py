"""Choosing the source for the object that `fl.source` was given."""

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import partial
from typing import Any

import numpy as np

from feedline.data.schema import ColumnNames
from feedline.errors import ArgumentError
from feedline.plan.read import RowSource
from feedline.sources.objects.engines import open_engine_frame
from feedline.sources.objects.frames import columns_of_arrays, frame_data, is_frame, stream_table
from feedline.sources.objects.hf_datasets import open_hugging_face
from feedline.sources.objects.in_memory import Arrays, ArrowTable, Dicts
from feedline.sources.objects.iterables import Replayed
from feedline.sources.objects.map_style import MapStyle
from feedline.sources.objects.values import is_a


def open_object(data: Any, selected: ColumnNames, *, raw: bool = False) -> RowSource:
    _refuse_mistakes(data)
    if raw:
        return _open_raw(data, selected)
    if source := open_hugging_face(data, selected) or open_engine_frame(data, selected):
        return source
    if isinstance(data, list | tuple):
        is_named = selected is None or not data or isinstance(data[0], Mapping)
        return Dicts(data, selected) if is_named else MapStyle(list(data), selected)
    if isinstance(data, Mapping):
        return _from_arrays(data, selected)
    if isinstance(data, np.ndarray) or is_a(data, "torch", "Tensor"):
        return _from_arrays(_named_columns(data, selected), selected)
    if is_a(data, "pandas", "Series") or is_a(data, "polars", "Series"):
        data = data.to_frame()
    if is_frame(data) or hasattr(type(data), "__arrow_c_stream__"):
        table = frame_data(data if is_frame(data) else stream_table(data))
        return Arrays(table, selected) if isinstance(table, dict) else ArrowTable(table, selected)
    return _from_code(data, selected)


def _refuse_mistakes(data: Any) -> None:
    if isinstance(data, str | bytes | os.PathLike):
        problem = "For files, use fl.read"
    elif isinstance(data, Set):
        problem = "A set's order differs from one process to the next. Pass a list"
    elif is_a(data, "torch", "DataLoader"):
        problem = "Pass its dataset: fl.Loader shuffles and batches"
    elif is_a(data, "feedline", "Pipeline", "Loader"):
        problem = "It is already feedline's, and needs no fl.source"
    elif isinstance(data, type):
        problem = f"Pass an instance, as in {data.__name__}()"
    else:
        return
    raise ArgumentError(f"source takes rows, but got {type(data).__name__}. {problem}.")


def _open_raw(data: Any, selected: ColumnNames) -> RowSource:
    if selected is not None:
        raise ArgumentError(
            f"source: raw=True keeps each item whole, but columns is {list(selected)}. Give only "
            "one of the two."
        )
    other = open_hugging_face(data, None)
    if isinstance(other, Replayed):
        return Replayed(data.__iter__, "IterableDataset", None, raw=True)
    is_table = isinstance(data, Mapping) or is_frame(data) or open_engine_frame(data, None)
    if other is None and is_table:
        raise ArgumentError(
            f"source: raw=True is for datasets and generator functions, but got "
            f"{type(data).__name__}, which has columns. Leave it out."
        )
    return _from_code(data, None, raw=True)


def _from_arrays(arrays: Mapping[str, Any], selected: ColumnNames) -> RowSource:
    if not arrays:
        raise ArgumentError("source: the dict has no columns.")
    return Arrays(columns_of_arrays(arrays), selected)


def _named_columns(array: Any, selected: ColumnNames) -> dict[str, Any]:
    """A bare array as a dict of columns, named by its fields or by `columns`."""
    if fields := getattr(array.dtype, "names", None):
        return {name: array[name] for name in fields}
    if selected and len(selected) == 1:
        return {selected[0]: array}
    if selected and tuple(array.shape[1:]) == (len(selected),):
        return {name: array[:, index] for index, name in enumerate(selected)}
    raise ArgumentError(
        f"source: an array of shape {tuple(array.shape)} needs one name, or one for each of its "
        f'columns, but columns is {selected and list(selected)}. Or pass {{"x": array}}.'
    )


def _from_code(data: Any, selected: ColumnNames, *, raw: bool = False) -> RowSource:
    """The source for a dataset, an iterable or a generator function."""
    kind = type(data)
    iterable_dataset = is_a(data, "torch", "IterableDataset")
    if hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not iterable_dataset:
        return MapStyle(data, selected, raw=raw)
    if isinstance(data, Iterator) and not iterable_dataset:
        raise ArgumentError(
            f"source: a {kind.__name__} can be read only once, but each epoch and each resume "
            "starts anew. Pass the function that makes it: fl.source(rows), not fl.source(rows())."
        )
    if isinstance(data, Iterable):
        source = Replayed(data, kind.__name__, selected, raw=raw)
    elif callable(data):
        source = Replayed(data, _function_name(data), selected, raw=raw)
    else:
        raise ArgumentError(
            "source takes a list of dicts, a dict of arrays, a table, a dataset or a generator "
            f"function, but got {kind.__name__}."
        )
    if selected:
        source.check_names()
    return source


def _function_name(function: Any) -> str:
    if inspect.isasyncgenfunction(function) or inspect.iscoroutinefunction(function):
        raise ArgumentError("source takes an ordinary generator function, but this one is async.")
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise ArgumentError(
            f"source calls its function with no arguments, but it has some ({error}). "
            "Give them with functools.partial."
        ) from error
    except ValueError:  # A built-in that states no signature.
        pass
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
