"""Sources that can be read by index, and so are shuffled whole."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core import column
from feedline.core.block import Block, Columns, columns_of
from feedline.core.errors import ArgumentError, check_columns
from feedline.core.node import Node, Scope, Size
from feedline.core.order import Indices, derive, permute
from feedline.core.origin import Origin, Origins
from feedline.core.rows import Rows, is_run
from feedline.core.stream import Position, Stream, numbered
from feedline.core.transform import Chain, Known, Names

_NAME = "<source>"
_SPAN_ROWS = 1 << 14
_SAMPLED_ROWS = 64


class Indexed(Node):
    """A position is `[row]`."""

    counted = True
    file_count = 1

    def __init__(self, length: int, names: Known, row_bytes: int) -> None:
        self._length, self._names, self._row_bytes = length, names, max(1, row_bytes)

    @abstractmethod
    def fetch(self, index: Indices, wanted: Names) -> Columns:
        """The rows `index`, sharing nothing that can be changed with the user's object."""

    def open(self, scope: Scope, position: Position) -> Stream:
        cargo = _Cargo(self, scope.runtime.register(self), scope.salt, scope.wanted)
        for start in range(position[0] if position else 0, self._length, _SPAN_ROWS):
            index = np.arange(start, min(start + _SPAN_ROWS, self._length))
            if scope.scatter:
                index = permute(derive(scope.salt, "rows"), self._length, index)
            yield numbered(Rows.of(cargo, index), first=start)

    def locate(self, scope: Scope, row: int) -> Position:
        return [row]

    def count(self) -> int:
        return self._length

    @property
    def size(self) -> Size:
        return Size(self._length, self._row_bytes)

    @property
    def columns(self) -> Known:
        return self._names

    @property
    def pending(self) -> list[Chain]:
        return [()]

    def describe(self) -> str:
        return f"source({self._length} rows)"

    def origin(self, file: int, offset: int) -> Origin:
        return Origin(_NAME, offset)

    def place(self, file: int, offset: int) -> str:
        return f"row {offset} of the source"


@dataclass(frozen=True)
class _Cargo:
    source: Indexed
    file: int
    salt: int
    wanted: Names

    def request(self, index: Indices) -> None:
        pass

    def take(self, index: Indices) -> Block:
        origins = Origins.of(self.file, _NAME, index, self.salt)
        return Block(self.source.fetch(index, self.wanted), origins)


class Dicts(Indexed):
    def __init__(self, rows: Sequence[Mapping[str, Any]], selected: Known) -> None:
        self._rows, self._selected = list(rows), selected
        names: dict[str, Any] = {}
        for index, row in enumerate(self._rows):
            if not isinstance(row, Mapping):
                raise ArgumentError(
                    f"source: every row must be a dict, but row {index} is {row!r:.60}."
                )
            names.update(row)
        check_columns("source", [*names, *(selected or ())], names or None)
        sample = self._rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
        row_bytes = sum(map(_stored_bytes, sample)) // max(1, len(sample))
        super().__init__(len(rows), selected or tuple(names) or None, row_bytes)

    def fetch(self, index: Indices, wanted: Names) -> Columns:
        rows = list(map(self._rows.__getitem__, index.tolist()))
        if self._selected is not None:
            rows = [{name: row.get(name) for name in self._selected} for row in rows]
        return {
            name: list(map(_copy, values)) if isinstance(values, list) else values
            for name, values in columns_of(rows, wanted).items()
        }


class Table(Indexed):
    def __init__(self, table: pa.Table, selected: Known) -> None:
        check_columns("source", selected or (), table.column_names)
        if len(set(table.column_names)) < table.num_columns:
            raise ArgumentError(f"source: two columns have the same name: {table.column_names}.")
        fields = [field.with_type(column.without_views(field.type)) for field in table.schema]
        self._table = table.cast(pa.schema(fields)).select(selected or table.column_names)
        names = tuple(self._table.column_names)
        sample = table.slice(0, _SAMPLED_ROWS).to_pylist()
        super().__init__(len(table), names, sum(map(_stored_bytes, sample)) // max(1, len(sample)))

    @cached_property
    def _batches(self) -> tuple[list[pa.RecordBatch], Indices]:
        batches = self._table.to_batches()
        return batches, np.cumsum([0, *map(len, batches)])

    def fetch(self, index: Indices, wanted: Names) -> Columns:
        names = [name for name in self._table.column_names if wanted is None or name in wanted]
        if not names:
            return {}
        if is_run(index):
            return pa.concat_batches(
                self._table.select(names).slice(index[0], len(index)).to_batches()
            )
        # `Table.take` would first join all chunks of every column.
        batches, starts = self._batches
        which = np.searchsorted(starts, index, "right") - 1
        order = np.argsort(which, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(which[order])) + 1)
        taken = [
            batches[which[group[0]]].select(names).take(index[group] - starts[which[group[0]]])
            for group in groups
        ]
        return taken[0] if len(taken) == 1 else pa.concat_batches(taken).take(np.argsort(order))


def _copy(value: Any) -> Any:
    if type(value) is list:
        return [_copy(item) for item in value]
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value


def _stored_bytes(value: Any) -> int:
    """A size that is the same under every Python version, because it shapes the order."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_stored_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_stored_bytes, value))
    return int(getattr(value, "nbytes", 8))
