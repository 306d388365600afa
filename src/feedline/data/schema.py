"""What the plan knows of the columns at some point of a pipeline."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Columns, filled_cells, merged_order, names_in
from feedline.data.column import Column
from feedline.data.inference import column_type, value_types

ColumnNames: TypeAlias = tuple[str, ...] | None
"""The names of all columns, or None if only running the pipeline would tell."""
Projection: TypeAlias = frozenset[str] | None
"""A set of columns. None stands for all of them, or for "it may be any"."""

_RARE = 256
"""A key that fewer than one row in this many has gets no type, as it may be unique to a row."""


class ColumnType(NamedTuple):
    """What a source's format or sample shows of a column. A later row need not fit it."""

    arrow: pa.DataType
    """The null type if the values show none, or disagree."""
    nullable: bool
    """Whether some rows have a null there, or lack the column."""
    mixed: bool = False
    """Integers were seen among its floats."""
    one_shape: bool = False
    """Its cells are NumPy arrays, all of one shape."""
    partial: bool = False
    """Whether rows were filtered by it or joined with others, so that `nullable` may be wrong."""
    hint: bool = False
    """Whether a function may have changed it. If so, only cells that show no type get this one."""
    pandas_index: bool = False
    """pandas stored it as a frame's index, and would not read it back as a column."""

    def as_hint(self) -> "ColumnType":
        """The type after a function has had the values as Python objects, free to change them."""
        kind = self.arrow
        if column.is_number(kind) and not pa.types.is_boolean(kind):
            kind = pa.float64() if pa.types.is_floating(kind) else pa.int64()
        kind = pa.large_string() if column.is_text(kind) else kind
        return self._replace(arrow=kind, partial=True, hint=True)


UNKNOWN = ColumnType(pa.null(), False, partial=True, hint=True)


@dataclass(frozen=True)
class Schema:
    """The names, types and roles of the columns, as far as they are known without running."""

    names: ColumnNames
    tokens: Mapping[str, int] = field(default_factory=dict)
    """The columns that hold token ids, each with its padding id."""
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    """The types of the columns that come from a source, in the source's order."""
    shifted: bool = False
    """Whether `labels` hold the next token, and not the token itself."""
    row_tokens: int | None = None
    """The length of `input_ids`, if it is known to be the same in every row."""
    unpadded: frozenset[str] = frozenset()
    """Columns of masks and boxes. They have two axes, as a stereo recording has, but the last is
    not time and so is not padded."""
    decoded: frozenset[str] = frozenset()
    """Columns that a media step wrote. They name no file, and a list there has images or clips."""

    @property
    def known(self) -> set[str]:
        """Columns that rows are known to have. Where `names` is None, they may have others."""
        if self.names is not None:
            return set(self.names)
        sampled = [name for name, each in self.types.items() if not each.hint]
        return {*sampled, *self.tokens, *(["labels"] if self.shifted else [])}

    @property
    def seen(self) -> set[str] | None:
        """The columns that a source states or its sample shows, or None if there may be others."""
        sampled = not all(each.hint for each in self.types.values())
        return self.known if self.names is not None or sampled else None

    def types_after(self, tested: Projection, written: Projection) -> dict[str, ColumnType]:
        """The types after a step that drops rows by the `tested` columns, and writes `written`."""
        if written is None:
            return {name: each.as_hint() for name, each in self.types.items()}
        return {
            name: each._replace(partial=True) if tested is None or name in tested else each
            for name, each in self.types.items()
            if name not in written
        }

    @classmethod
    def side_by_side(cls, schemas: Sequence["Schema"]) -> "Schema":
        """The schema of rows that join the columns of several pipelines, as in `zip`."""
        each = [item for schema in schemas for item in schema.types.items()]
        sure = {name: kind for name, kind in each if not kind.hint}
        types = {name: kind for name, kind in each if sure.get(name, kind) is kind}
        known = all(schema.names is not None for schema in schemas)
        names = dict.fromkeys(name for schema in schemas for name in schema.names or ())
        tokens = {name: pad for schema in schemas for name, pad in schema.tokens.items()}
        shifted = any(schema.shifted for schema in schemas)
        row_tokens = next((schema.row_tokens for schema in schemas if schema.row_tokens), None)
        unpadded = frozenset(name for schema in schemas for name in schema.unpadded)
        decoded = frozenset(name for schema in schemas for name in schema.decoded)
        columns = tuple(names) if known else None
        return cls(columns, tokens, types, shifted, row_tokens, unpadded, decoded)

    @classmethod
    def union(cls, schemas: Iterable["Schema"]) -> "Schema":
        """The schema of rows that each come from one of several pipelines, as in a mix."""
        each = list(schemas)
        lacking = [schema._for_other_columns() for schema in each]
        types = {
            name: _merged(
                [s.types.get(name, other) for s, other in zip(each, lacking, strict=True)]
            )
            for name in merged_order(schema.types for schema in each)
        }
        lengths = {schema.row_tokens for schema in each}
        row_tokens = lengths.pop() if len(lengths) == 1 else None
        return replace(cls.side_by_side(each), types=types, row_tokens=row_tokens)

    def _for_other_columns(self) -> ColumnType:
        """The type of a column that `types` lacks: absent, unless a function may have added it."""
        return UNKNOWN._replace(hint=all(each.hint for each in self.types.values()))


def _merged(types: Sequence[ColumnType]) -> ColumnType:
    """One type for a column of several pipelines. Where they disagree, it is only a hint."""
    if all(each == types[0] for each in types):
        return types[0]
    typed = [each for each in types if not pa.types.is_null(each.arrow)] or types[:1]
    nullable = {each.nullable for each in types}
    merged = typed[0]._replace(
        nullable=any(nullable),
        one_shape=any(each.one_shape for each in types),
        partial=len(nullable) > 1 or any(each.partial for each in types),
    )
    if any(each.mixed and not each.hint for each in typed):
        return merged._replace(arrow=pa.float64(), mixed=True, hint=False)
    if all(each.arrow == merged.arrow for each in typed) and not any(each.hint for each in types):
        return merged
    schemas = [pa.schema([("", each.as_hint().arrow)]) for each in typed]
    try:
        common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        common = pa.null()
    return merged._replace(arrow=common).as_hint()


def _joined(columns: Sequence[Column]) -> "Column | pa.ChunkedArray":
    """Join a sample's columns without a copy if possible, since its rows may be very long."""
    first = columns[0]
    if isinstance(first, pa.Array) and all(column.kind(each) == first.type for each in columns):
        return pa.chunked_array(columns)
    return first if len(columns) == 1 else column.concat(columns)


def sampled_types(sample: Collection[tuple[Columns, int]]) -> dict[str, ColumnType]:
    """The types that some blocks show, each of which is given with its number of rows."""
    found: dict[str, list[Column]] = defaultdict(list)
    for data, rows in sample:
        filled = filled_cells(data)
        for name in names_in(data) if rows else ():
            found[name].append(filled[name])
    total, types = sum(rows for _, rows in sample), {}
    for name, columns in found.items():
        if (cells := sum(map(len, columns))) * _RARE < total:
            continue
        values = _joined(columns)
        if isinstance(values, pa.Array | pa.ChunkedArray):
            types[name] = ColumnType(values.type, cells < total or values.null_count > 0)
        elif isinstance(values, list):
            kind, classes = column_type(value_types(values)), set(map(type, values))
            types[name] = ColumnType(
                kind,
                nullable=cells < total or NoneType in classes,
                mixed=int in classes and kind == pa.float64(),
                one_shape=classes == {np.ndarray} and len({cell.shape for cell in values}) == 1,
            )
    return types
