"""`filter` by a `pyarrow.compute` expression."""

import functools
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data import column
from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.inference import REFUSALS
from feedline.data.old_arrow import field_names
from feedline.data.row_types import RowTypes, arrow_guesses, arrow_types, as_arrow, groups
from feedline.data.schema import UNKNOWN, ColumnType, Projection, Schema
from feedline.data.transform import Identity, Outcome, Transform
from feedline.errors import misspelling_of, warn
from feedline.order.indices import Indices

FieldPath: TypeAlias = tuple[str, ...]
"""A column, and the fields within it."""

_INDEX = "\0index"
_AS_NULL = "It counts as null."
_NULL_TYPES = (
    pa.string(),
    pa.bool_(),
    pa.float64(),
    pa.list_(pa.string()),
    pa.timestamp("us"),
    pa.int64(),
)
_misspelling_of = functools.lru_cache(maxsize=1024)(misspelling_of)


class Where(Transform):
    """Keeps the rows for which the expression is true. A null counts as false."""

    one_to_one = False
    drops_only = True
    writes: Projection = frozenset()

    def __init__(self, expression: pc.Expression) -> None:
        self.name = f"filter({' '.join(str(expression).split()):.60})"
        self._expression, self._paths = expression, _paths(expression)
        self.reads = None if self._paths is None else frozenset(path[0] for path in self._paths)
        self._types: Mapping[str, ColumnType] = {}
        self._unknown: list[FieldPath] = []
        """Nested fields that the schema lacks, but that an earlier function may have added."""

    def identity(self) -> Identity:
        return Identity("filter", {"expression": self._expression}, None)

    @property
    def code(self) -> Hashable:
        return Where

    def bind(self, schema: Schema, ordinal: int) -> None:
        super().bind(schema, ordinal)
        reads, paths = self.reads or schema.types.keys(), self._paths or ()
        self._types = {name: schema.types[name] for name in reads if name in schema.types}
        known = {name for name, each in self._types.items() if not each.hint}
        sampled = not all(each.hint for each in schema.types.values())
        for path in (path for path in paths if len(path) > 1):
            plan, planned = self._types.get(path[0], UNKNOWN), self._planned(path)
            if not plan.hint or (sampled and plan is UNKNOWN):
                known.add(path[0])
                if planned is None:
                    warn(f"{self.name}: the first rows have no {'.'.join(path)!r}. {_AS_NULL}")
                continue
            if plan.nullable:
                known.add(path[0])
            if planned is None or pa.types.is_null(planned):
                self._unknown.append(path)
        self.checked |= known == set(reads)

    def apply(self, block: Block) -> Outcome:
        paths = self._paths or [(name,) for name in block.present()]
        for path in self._unknown:
            if misspelt := self._misspelt(block.get(path[0]), path):
                return self.stop_at(block, *misspelt)
        tested = dict(_tested(block.get(path[0]), path) for path in paths)
        types = {path: self._row_types(path, values) for path, values in tested.items()}
        kept, failures = [np.empty(0, np.int64)], []
        for rows, chosen in groups(types, len(block)):
            try:
                kept.append(self._kept(tested, chosen, rows))
            except REFUSALS as error:
                failures.append(self._first_failure(tested, chosen, rows, error))
        if failures:
            row, cause = min(failures, key=lambda failure: failure[0])
            return self.stop_at(block, row, str(cause).splitlines()[0], cause)
        rows = np.sort(np.concatenate(kept))
        return Outcome(block.take(rows), rows, events={"filtered": len(block) - len(rows)})

    def _misspelt(self, values: Column, path: FieldPath) -> tuple[int, str] | None:
        """The first row that lacks the field but has one of a similar name, and a message."""
        found = lacking = False
        for row, cell in enumerate(values if isinstance(values, list) else ()):
            for name in path[1:]:
                if not isinstance(cell, Mapping) or not cell:
                    break
                if name not in cell:
                    if close := _misspelling_of(name, tuple(map(str, cell))):
                        return row, (
                            f"there is no field {'.'.join(path)!r}. Did you mean {close!r}? "
                            "If only some rows have it, give the others None there"
                        )
                    lacking = True
                    break
                cell = cell[name]
            else:
                found = True
        if lacking and not found:
            warn(f"{self.name}: some rows have no {'.'.join(path)!r}. {_AS_NULL}")
        return None

    def _row_types(self, path: FieldPath, values: Column) -> RowTypes:
        plan, planned = self._types.get(path[0], UNKNOWN), self._planned(path)
        planned = pa.null() if planned is None else planned
        widen = not plan.hint or plan.mixed or pa.types.is_nested(planned)
        return arrow_types(values, planned, widen=widen)

    def _planned(self, path: FieldPath) -> "pa.DataType | None":
        """The plan's type for the field, or None if it does not know the field."""
        kind = self._types[path[0]].arrow if path[0] in self._types else None
        for name in path[1:]:
            if kind is not None and not pa.types.is_null(kind):
                found = pa.types.is_struct(kind) and kind.get_field_index(name) >= 0
                kind = kind.field(name).type if found else None
        return kind

    def _kept(
        self, tested: Mapping[FieldPath, Column], types: Mapping[FieldPath, Any], rows: Indices
    ) -> Indices:
        """Those of `rows` that pass. If Arrow refuses untyped nulls, other types are tried."""
        arrays = {
            path: as_arrow(v if len(v) == len(rows) else column.take(v, rows), types[path])
            for path, v in tested.items()
        }
        blank: dict[FieldPath, type] = {}
        for path, array in arrays.items():
            hint = self._types.get(path[0], UNKNOWN).hint
            if pa.types.is_null(array.type) or (hint and array.null_count == len(array)):
                blank[path] = NoneType
            elif array.type == pa.list_(pa.null()):
                blank[path] = list
        errors = []
        for guess in arrow_guesses(blank, _NULL_TYPES):
            typed = {
                path: arrays[path].cast(to) if blank[path] is list else pa.nulls(len(rows), to)
                for path, to in guess.items()
            }
            table = pa.table({**_nested(arrays | typed), _INDEX: rows})
            try:
                kept: Indices = table.filter(self._expression)[_INDEX].to_numpy()
            except REFUSALS as error:
                errors.append(error)
            else:
                return kept
        raise errors[0]

    def _first_failure(
        self,
        tested: Mapping[FieldPath, Column],
        types: Mapping[FieldPath, Any],
        rows: Indices,
        error: Exception,
    ) -> tuple[int, Exception]:
        """Find the first row that fails by bisection, since a single value may be to blame."""
        while len(rows) > 1:
            first, rows = np.split(rows, [len(rows) // 2])
            try:
                self._kept(tested, types, first)
            except REFUSALS as earlier:
                rows, error = first, earlier
        return int(rows[0]), error


def _tested(values: Column, path: FieldPath) -> tuple[FieldPath, Column]:
    """The values to test for a path, and the part of the path that leads to them.

    From Python dicts only the field itself is taken, so that other fields may hold anything. It is
    None where it is absent, or where its parent is not a dict.
    """
    if len(path) == 1 or (isinstance(values, pa.Array) and pa.types.is_nested(values.type)):
        return path[:1], values
    cells = column.cells(values)
    for name in path[1:]:
        cells = [cell.get(name) if isinstance(cell, Mapping) else None for cell in cells]
    return path, cells


def _nested(arrays: Mapping[FieldPath, pa.Array]) -> dict[str, pa.Array]:
    """Struct columns that have these fields. One that is also tested whole keeps its others."""
    inner: dict[str, dict[FieldPath, pa.Array]] = defaultdict(dict)
    columns = {path[0]: array for path, array in arrays.items() if len(path) == 1}
    for path, array in arrays.items():
        if len(path) > 1:
            inner[path[0]][path[1:]] = array
    for name, own in inner.items():
        whole, fields = columns.get(name), _nested(own)
        if whole is not None and pa.types.is_struct(whole.type):
            fields = dict(zip(field_names(whole.type), whole.flatten(), strict=True)) | fields
        absent = None if whole is None else whole.is_null()
        columns[name] = pa.StructArray.from_arrays([*fields.values()], [*fields], mask=absent)
    return columns


def _paths(expression: pc.Expression) -> list[FieldPath] | None:
    """The fields that an expression uses, or None if that cannot be told.

    Arrow has no call for this, but lists them in the metadata of a pickled expression.
    """
    try:
        schema = pa.ipc.open_file(expression.__reduce__()[1][0]).schema
    except (pa.ArrowException, IndexError, TypeError):
        return None
    text = schema.to_string(truncate_metadata=False).partition("-- schema metadata --")[2]
    entries = re.findall(r"^(nested_)?field_ref: '(.*)'$", text, re.MULTILINE)
    if not entries or len(entries) != text.count("field_ref: "):
        return None
    paths, rest = [], iter(entries)
    for nested, value in rest:  # A nested one states how many names follow.
        paths.append(tuple(next(rest)[1] for _ in range(int(value))) if nested else (value,))
    return list(dict.fromkeys(paths))
