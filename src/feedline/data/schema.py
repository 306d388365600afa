"""What the plan knows of the columns at some point of a pipeline."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

ColumnNames: TypeAlias = tuple[str, ...] | None
"""None if only running the pipeline would tell."""
Projection: TypeAlias = frozenset[str] | None
"""A set of columns. None stands for all of them, or for any."""


@dataclass(frozen=True)
class Schema:
    names: ColumnNames
    tokens: Mapping[str, int] = field(default_factory=dict)
    """The columns that hold token ids, each with its padding id."""

    @classmethod
    def union(cls, schemas: Iterable["Schema"]) -> "Schema":
        """Of rows that come from several pipelines."""
        names: dict[str, None] | None = {}
        tokens: dict[str, int] = {}
        for schema in schemas:
            known = names is not None and schema.names is not None
            names = (names or {}) | dict.fromkeys(schema.names or ()) if known else None
            tokens.update(schema.tokens)
        return cls(None if names is None else tuple(names), tokens)
