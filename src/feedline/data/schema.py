"""What the plan knows of the columns at some point of a pipeline."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from feedline.data import column
from feedline.data.block import Columns, filled_cells
from feedline.data.column import Column
from feedline.data.inference import column_type, value_types

ColumnNames: TypeAlias = tuple[str, ...] | None
"""None if only running the pipeline would tell."""
Projection: TypeAlias = frozenset[str] | None
"""A set of columns. None stands for all of them, or for any."""

_RARE = 256
"""A key that fewer than one row in this many has gets no type: it may be a row's own."""


class ColumnType(NamedTuple):
    """What a source's format or sample shows of a column. A later row need not fit it."""

    arrow: pa.DataType
    """The null type if the values show none, or disagree."""
    nullable: bool
    """Whether some rows have a null there, or lack the column."""


@dataclass(frozen=True)
class Schema:
    names: ColumnNames
    tokens: Mapping[str, int] = field(default_factory=dict)
    """The columns that hold token ids, each with its padding id."""
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    """For the columns that are still as a source gave them."""
    filtered: bool = False
    """Rows have been left out since, so those that remain may have no null, or no float."""

    def with_fewer_rows(self) -> "Schema":
        return replace(self, filtered=True)

    @classmethod
    def union(cls, schemas: Iterable["Schema"]) -> "Schema":
        """Of rows that come from several pipelines."""
        each = list(schemas)
        names: dict[str, None] | None = {}
        tokens: dict[str, int] = {}
        for schema in each:
            known = names is not None and schema.names is not None
            names = (names or {}) | dict.fromkeys(schema.names or ()) if known else None
            tokens.update(schema.tokens)
        filtered = any(schema.filtered for schema in each)
        return cls(None if names is None else tuple(names), tokens, _agreed(each), filtered)


def _agreed(schemas: list[Schema]) -> dict[str, ColumnType]:
    """A column keeps its type if every pipeline that has the column gives it that one."""
    if not all(schema.types for schema in schemas):
        return {}
    found = defaultdict(list)
    for schema in schemas:
        for name in dict.fromkeys([*schema.types, *(schema.names or ())]):
            found[name].append(schema.types.get(name, ColumnType(pa.null(), False)))
    return {
        name: ColumnType(types[0].arrow, sum(each.nullable for each in types) == len(schemas))
        for name, types in found.items()
        if all(each.arrow == types[0].arrow for each in types)
    }


def sampled_types(sample: Collection[tuple[Columns, int]]) -> dict[str, ColumnType]:
    """The types that some blocks show, each of which is given with its number of rows."""
    found: dict[str, list[Column]] = defaultdict(list)
    for data, rows in sample:
        for name, values in filled_cells(data).items() if rows else ():
            found[name].append(values)
    total, types = sum(rows for _, rows in sample), {}
    for name, columns in found.items():
        if (cells := sum(map(len, columns))) * _RARE < total:
            continue
        values = columns[0] if len(columns) == 1 else column.concat(columns)
        if isinstance(values, pa.Array):
            types[name] = ColumnType(values.type, cells < total or values.null_count > 0)
        elif isinstance(values, list):
            seen = value_types(values)
            types[name] = ColumnType(column_type(seen), cells < total or NoneType in seen)
    return types
