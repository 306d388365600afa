"""`Pipeline.schema`: the columns and their types, from the plan or else from a few rows."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from feedline import scan
from feedline.data import column
from feedline.data.block import Block, merged_order
from feedline.data.column import ABSENT, Column
from feedline.data.inference import REFUSALS, column_type, value_types
from feedline.ops.columns import Rename
from feedline.ops.shuffle import Shuffle
from feedline.ops.slice import Skip
from feedline.plan.logical import Op
from feedline.plan.read import Read, RowSource
from feedline.sources.files import Files
from feedline.sources.objects.base import PythonSource
from feedline.sources.tables.source import TableFiles

_SAMPLE_ROWS = 16
_TYPED_IN_MEMORY = ("table", "stored dataset")
_PLAIN_NAMES = {str: "string", int: "int64", float: "double", type(None): "null", bytes: "binary"}

_schemas: WeakKeyDictionary[Op, pa.Schema] = WeakKeyDictionary()
"""People use a property in loops, and its sample must not be read each time."""


def schema_of(op: Op) -> pa.Schema:
    if op not in _schemas:
        _schemas[op] = _schema(op)
    return _schemas[op]


def _schema(op: Op) -> pa.Schema:
    plan = op.properties.schema
    types = {
        name: each.arrow
        for name, each in plan.types.items()
        # For arrays, the plan has a type that holds their values, but not their width or shape.
        if not (each.hint or each.one_shape or pa.types.is_null(each.arrow))
    }
    stated = _stated(op) & types.keys()
    names = list(plan.names or (name for name, each in plan.types.items() if not each.hint))
    if not names or set(names) - types.keys() or (plan.names is None and _adds_columns(op)):
        rows = scan.first_rows(_from_the_start(op), _SAMPLE_ROWS, 0)
        seen = _by_name(rows)
        types |= {name: _arrow_type(each) for name, each in seen.items() if name not in types}
        names = names if plan.names else merged_order([seen, names])
    fields = [(str(name), types.get(name, pa.null())) for name in names]
    unknown = [name for name, kind in fields if pa.types.is_null(kind)]
    sampled = [name for name, _ in fields if name not in stated and name not in unknown]
    notes = {"sampled": sampled, "unknown": unknown, "all_columns": plan.names is not None}
    return pa.schema(fields, {key: json.dumps(value) for key, value in notes.items()})


def _adds_columns(op: Op) -> bool:
    steps = (step for each in op.walk() for step in each.transforms)
    unsampled = (each for each in op.walk() if not each.inputs and not each.properties.schema.types)
    return any(not (step.drops_only or step.keeps_data) for step in steps) or any(unsampled)


def _from_the_start(op: Op) -> Op:
    """Remove the steps that read much before their first row, and that change no column."""
    if isinstance(op, Shuffle | Skip):
        return _from_the_start(op.input)
    return op.rewritten(_from_the_start)


def _stated(op: Op) -> set[str]:
    """The columns that still have the type that a format or `types=` gave them."""
    if isinstance(op, Read):
        return _stated_by(op.source)
    below = [(_stated(each), each.columns) for each in op.inputs.values()]
    names = {
        name
        for own, _ in below
        for name in own
        if all(name in other or (known is not None and name not in known) for other, known in below)
    }
    for step in op.transforms:
        if isinstance(step, Rename):
            names = set(step.columns(tuple(names)) or ())
    return {n for n, each in op.properties.schema.types.items() if n in names and not each.hint}


def _stated_by(source: RowSource) -> set[str]:
    if isinstance(source, PythonSource):
        return set(source.schema.types if source.kind in _TYPED_IN_MEMORY else ())
    if isinstance(source, TableFiles) and source.schema.names is not None:
        return set(source.schema.types)
    return set(source.arguments().get("types", ()) if isinstance(source, Files) else ())


def _by_name(blocks: Sequence[Block]) -> dict[str, list[Column]]:
    found = defaultdict(list)
    for block in blocks:
        for name, values in block.present().items():
            found[name].append(values)
    return found


def _arrow_type(columns: Sequence[Column]) -> pa.DataType:
    """Find the values' Arrow type. It is the null type if none holds them, or all are null."""
    kinds = {each.type if isinstance(each, pa.Array) else None for each in columns} - {pa.null()}
    if len(kinds) == 1 and (kind := kinds.pop()) is not None:
        return kind
    cells = [cell for each in columns for cell in _cells(each) if type(cell) not in column.NULLS]
    if cells and all(hasattr(cell, "__array__") for cell in cells):
        with suppress(*REFUSALS, RuntimeError):  # Arrow has no complex numbers, for one.
            return _array_type(list(map(np.asarray, cells)))
        return pa.null()
    return column_type(value_types(cells))


def _cells(values: Column) -> list[Any]:
    return list(values) if isinstance(values, np.ndarray) else column.cells(values)


def _array_type(arrays: Sequence[np.ndarray[Any, Any]]) -> pa.DataType:
    kind, shape = pa.from_numpy_dtype(np.result_type(*{a.dtype for a in arrays})), arrays[0].shape
    if any(array.ndim != len(shape) for array in arrays):
        return pa.null()
    if shape and all(array.shape == shape for array in arrays):
        return pa.fixed_shape_tensor(kind, shape) if shape[1:] else pa.list_(kind, shape[0])
    for _ in shape:
        kind = pa.list_(kind)
    return kind


def type_names(blocks: Sequence[Block]) -> dict[str, str]:
    """Name what each column of these rows holds, for the head of a table."""
    kinds: dict[str, set[str]] = {}
    for block in blocks:
        for name, values in block.columns.items():
            kinds.setdefault(name, set()).update(_type_names(values))
    return {name: " | ".join(sorted(each)) for name, each in kinds.items() if each}


def _type_names(values: Column) -> set[str]:
    if isinstance(values, pa.Array):
        return {
            str(values.type).replace("large_", "").replace("item: ", "").replace("element: ", "")
        }
    if not isinstance(values, list):
        return {"".join([str(values.dtype), *(f"[{size}]" for size in values.shape[1:])])}
    kinds = {type(cell) for cell in values if cell is not ABSENT}
    return {_PLAIN_NAMES.get(kind, kind.__name__) for kind in kinds}
