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
from feedline.core.column import Column
from feedline.core.errors import ArgumentError, check_columns
from feedline.core.node import Scope, Size
from feedline.core.order import Indices, by_key, derive, inverse, permute
from feedline.core.origin import Origins
from feedline.core.rows import Cargo, Rows, is_run
from feedline.core.stream import Position, Stream, numbered
from feedline.core.transform import Chain, Known, Names
from feedline.sources.in_python import NAME, InPython
from feedline.sources.values import SAMPLED_ROWS, owned, plain_table, stored_bytes

_SPAN_ROWS = 1 << 14


def by_index(
    cargo: Cargo, length: int, scope: Scope, position: Position, pending: Chain = ()
) -> Stream:
    """One pass over rows that can be taken in any order. A position is `[row]`."""
    for start in range(position[0] if position else 0, length, _SPAN_ROWS):
        index = np.arange(start, min(start + _SPAN_ROWS, length))
        if scope.scatter:
            index = permute(derive(scope.salt, "rows"), length, index)
        yield numbered(Rows.of(cargo, index, pending), first=start)


class Indexed(InPython):
    counted = True

    def __init__(self, length: int, names: Known, row_bytes: int) -> None:
        self._length, self._names, self._row_bytes = length, names, max(1, row_bytes)

    @abstractmethod
    def fetch(self, index: Indices, wanted: Names) -> Columns:
        """The rows `index`, sharing nothing that can be changed with the user's object."""

    def open(self, scope: Scope, position: Position) -> Stream:
        cargo = _Cargo(self, scope.runtime.register(self), scope.salt, scope.wanted)
        return by_index(cargo, self._length, scope, position, self.pending[0])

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

    def describe(self) -> str:
        return f"source({self._length} rows)"


@dataclass(frozen=True)
class _Cargo:
    source: Indexed
    file: int
    salt: int
    wanted: Names

    def request(self, index: Indices) -> None:
        pass

    def take(self, index: Indices) -> Block:
        origins = Origins.of(self.file, NAME, index, self.salt)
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
        sample = self._rows[:: max(1, len(rows) // SAMPLED_ROWS)]
        row_bytes = sum(map(stored_bytes, sample)) // max(1, len(sample))
        super().__init__(len(rows), selected or tuple(names) or None, row_bytes)

    def fetch(self, index: Indices, wanted: Names) -> Columns:
        rows = list(map(self._rows.__getitem__, index.tolist()))
        if self._selected is not None:
            rows = [{name: row.get(name) for name in self._selected} for row in rows]
        return {
            name: list(map(owned, values)) if isinstance(values, list) else values
            for name, values in columns_of(rows, wanted).items()
        }


class Table(Indexed):
    def __init__(self, table: pa.Table, selected: Known) -> None:
        check_columns("source", selected or (), table.column_names)
        if len(set(table.column_names)) < table.num_columns:
            raise ArgumentError(f"source: two columns have the same name: {table.column_names}.")
        self._table = plain_table(table.select(selected or table.column_names))
        names = tuple(self._table.column_names)
        sample = self._table.slice(0, SAMPLED_ROWS).to_pylist()
        super().__init__(len(table), names, sum(map(stored_bytes, sample)) // max(1, len(sample)))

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
        groups = by_key(np.searchsorted(starts, index, "right") - 1)
        taken = [batches[n].select(names).take(index[places] - starts[n]) for n, places in groups]
        if len(taken) == 1:
            return taken[0]
        order = np.concatenate([places for _, places in groups])
        return pa.concat_batches(taken).take(inverse(order))


class Arrays(Indexed):
    """Columns of any kind, such as a memory-mapped array beside a list of objects."""

    def __init__(self, columns: Mapping[str, Column], selected: Known) -> None:
        check_columns("source", [*columns, *(selected or ())], columns)
        lengths = {name: len(values) for name, values in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ArgumentError(f"source: the columns must be equally long, but have {lengths}.")
        self._columns = {name: columns[name] for name in selected or columns}
        sample = [column.cells(values[:SAMPLED_ROWS]) for values in self._columns.values()]
        row_bytes = stored_bytes(sample) // max(1, len(sample[0]))
        super().__init__(max(lengths.values()), tuple(self._columns), row_bytes)

    def fetch(self, index: Indices, wanted: Names) -> Columns:
        return {
            name: _taken(values, index)
            for name, values in self._columns.items()
            if wanted is None or name in wanted
        }


def _taken(values: Column, index: Indices) -> Column:
    taken = column.take(values, index)
    if isinstance(taken, list):
        return column.compact(list(map(owned, taken)))
    if isinstance(taken, np.ndarray):  # Neither a memory map's class nor its byte order travels.
        return np.asarray(taken, taken.dtype.newbyteorder("="))
    return taken
