"""Transforms that choose, drop, rename and add columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from feedline.data.block import Block
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.transform import Identity, Outcome, Transform
from feedline.errors import (
    ArgumentError,
    check_columns,
    listed,
    misspelling_of,
    no_such_column,
    warn,
)


class Select(Transform):
    keeps_data = True

    def __init__(self, names: Sequence[str], known: ColumnNames) -> None:
        if not names:
            raise ArgumentError("select needs at least one column.")
        check_columns("select", names, known)
        self._names = tuple(dict.fromkeys(names))
        self.name = f"select({', '.join(map(str, self._names))})"
        self.reads = frozenset(self._names)
        self.writes = None if known is None else frozenset(known) - self.reads

    def identity(self) -> Identity:
        return Identity("select", {"names": self._names}, None)

    def apply(self, block: Block) -> Outcome:
        return Outcome(block.select(self._names))

    def needs(self, projection: Projection) -> Projection:
        return self.reads

    def schema(self, before: Schema) -> Schema:
        tokens = {name: pad for name, pad in before.tokens.items() if name in self._names}
        types = {name: before.types[name] for name in self._names if name in before.types}
        shifted = before.shifted and "labels" in self._names
        row_tokens = before.row_tokens if "input_ids" in self._names else None
        unpadded = before.unpadded.intersection(self._names)
        decoded = before.decoded.intersection(self._names)
        return Schema(self._names, tokens, types, shifted, row_tokens, unpadded, decoded)


class Drop(Transform):
    """Leaves out columns, which a row need not have."""

    keeps_data = True
    reads: Projection = frozenset()
    writes: frozenset[str]

    def __init__(self, names: Sequence[str], known: ColumnNames) -> None:
        if not names:
            raise ArgumentError("drop needs at least one column.")
        check_columns("drop", names, known)
        self.name = f"drop({', '.join(dict.fromkeys(names))})"
        self.writes = frozenset(names)
        if known is not None and self.writes.issuperset(known):
            raise ArgumentError(f"drop names all columns: {listed(known)}. Keep at least one.")
        self._kept: Projection = None
        self._unseen: list[str] = []
        """Names that the schema cannot confirm, so that they are checked against the rows."""

    def identity(self) -> Identity:
        return Identity("drop", {"names": sorted(self.writes)}, None)

    def bind(self, schema: Schema, ordinal: int) -> None:
        super().bind(schema, ordinal)
        if schema.names is not None:
            self._kept = frozenset(schema.names) - self.writes
            return
        unseen = sorted(self.writes - schema.known - schema.types.keys())
        if all(each.hint for each in schema.types.values()):
            self._unseen = unseen
            return
        for name in unseen:
            warn(f"drop: in the first rows, {no_such_column(name, sorted(schema.known))}")

    def apply(self, block: Block) -> Outcome:
        names = block.names
        kept = {name for name in names if name not in self.writes}
        for name in self._unseen:
            if name not in names and (close := misspelling_of(name, map(str, kept))):
                warn(f"drop: some rows have no column {name!r}. Did you mean {close!r}?")
        return Outcome(block.only(kept))

    def needs(self, projection: Projection) -> Projection:
        return self._kept if projection is None else projection - self.writes

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(name for name in known if name not in self.writes)

    def schema(self, before: Schema) -> Schema:
        after = super().schema(before)
        tokens = {name: pad for name, pad in after.tokens.items() if name not in self.writes}
        unpadded, decoded = after.unpadded - self.writes, after.decoded - self.writes
        return replace(after, tokens=tokens, unpadded=unpadded, decoded=decoded)


class Rename(Transform):
    name = "rename"
    keeps_data = True

    def __init__(self, mapping: Mapping[str, str], known: ColumnNames) -> None:
        if not isinstance(mapping, Mapping) or not all(
            isinstance(v, str) for v in mapping.values()
        ):
            raise ArgumentError(f"rename takes a dict from old to new name, but got {mapping!r}.")
        self._mapping = dict(mapping)
        self.reads = frozenset(mapping)
        self.writes = self.reads | frozenset(mapping.values())
        if clash := self._clash(known or tuple(mapping)):
            raise ArgumentError(f"rename: {clash}.")

    def identity(self) -> Identity:
        return Identity("rename", {"mapping": self._mapping}, None)

    def describe(self) -> str:
        return f"rename({', '.join(f'{old} to {new}' for old, new in self._mapping.items())})"

    def apply(self, block: Block) -> Outcome:
        if self._clash(tuple(block.names)):
            for row, cells in enumerate(block.rows()):
                if clash := self._clash(tuple(cells)):
                    return self.stop_at(block, row, clash)
            block = block.only(block.present())
        return Outcome(block.renamed(self._mapping))

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(self._mapping.get(name, name) for name in known)

    def schema(self, before: Schema) -> Schema:
        tokens = {self._mapping.get(name, name): pad for name, pad in before.tokens.items()}
        types = {self._mapping.get(name, name): each for name, each in before.types.items()}
        unpadded = frozenset(self._mapping.get(name, name) for name in before.unpadded)
        decoded = frozenset(self._mapping.get(name, name) for name in before.decoded)
        after = super().schema(before)
        return replace(after, tokens=tokens, types=types, unpadded=unpadded, decoded=decoded)

    def _clash(self, names: tuple[str, ...]) -> str:
        twice = [name for name, count in Counter(self.columns(names)).items() if count > 1]
        return f"two columns would be named {listed(twice)}. Drop one first" if twice else ""


class Constant(Transform):
    """Adds a column that holds one value."""

    reads: Projection = frozenset()

    def __init__(self, into: str, value: str | int) -> None:
        self.name = f"into({into})"
        self._into, self._value = into, value
        self.writes = frozenset([into])

    def identity(self) -> Identity:
        return Identity("into", {"into": self._into, "value": self._value}, None)

    def apply(self, block: Block) -> Outcome:
        values = pa.repeat(self._value, len(block))
        return Outcome(Block(block.columns_with({self._into: values}), block.origins))

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(dict.fromkeys([*known, self._into]))
