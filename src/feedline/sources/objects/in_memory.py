"""Sources that can be read by index, and so are shuffled whole."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Block, Columns, columns_of, filled_cells
from feedline.data.column import Column
from feedline.data.origin import Origins
from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.schema import ColumnNames, Projection, Schema, sampled_types
from feedline.data.stream import Position, Stream, numbered
from feedline.data.transform import Chain
from feedline.errors import ArgumentError, check_columns
from feedline.order.hashing import derive, permute
from feedline.order.indices import Indices, by_key, inverse, is_run
from feedline.order.spec import PYTHON_FILE, OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.plan.read import Window
from feedline.sources.objects.base import PythonSource
from feedline.sources.objects.values import mean_bytes, owned, plain_table, stored_bytes

_SPAN_ROWS = 1 << 14
_FEW_ROWS, _SAMPLE_ROWS, _SAMPLE_BYTES = 4, 1024, 512 << 10
"""The first rows, which decide the types of the columns."""


def by_index(
    lazy: LazyBlock, length: int, scope: Scope, position: Position, pending: Chain = ()
) -> Stream:
    """One pass over rows that can be taken in any order. A position is `[row]`."""
    # All spans point into one block, so a task that has rows of several takes them in one call.
    order, blank = scope.order, RowRefs.of(lazy, np.zeros(min(length, _SPAN_ROWS), int), pending)
    for start in range(position[0] if position else 0, length, _SPAN_ROWS):
        index = np.arange(start, min(start + _SPAN_ROWS, length))
        if scope.scatter:
            index = permute(derive(scope.pass_seed, order.rows_key), length, index, order)
        yield numbered(replace(blank[: len(index)], index=index), first=start)


class Indexed(PythonSource):
    counted = scatters = True

    def __init__(self, length: int, names: ColumnNames) -> None:
        self._length, self._names = length, names
        self._sizes: dict[OrderSpec, Size] = {}

    @abstractmethod
    def fetch(self, index: Indices, projection: Projection) -> Columns:
        """The rows `index`, sharing nothing that can be changed with the user's object."""

    @abstractmethod
    def row_bytes(self, order: OrderSpec) -> int: ...

    @cached_property
    def schema(self) -> Schema:
        if self.pending or not self._length:  # The user's code would have to run.
            return Schema(self._names)
        few = np.arange(min(self._length, _FEW_ROWS))
        nbytes = 1 + stored_bytes(filled_cells(self.fetch(few, None)))
        rows = min(self._length, _SAMPLE_ROWS, max(_FEW_ROWS, _SAMPLE_BYTES * len(few) // nbytes))
        return Schema(self._names, types=sampled_types([(self.fetch(np.arange(rows), None), rows)]))

    def signature(self) -> str:
        return f"source({self._length} rows)"

    def count(self) -> int:
        return self._length

    def size(self, order: OrderSpec) -> Size:
        if order not in self._sizes:
            self._sizes[order] = Size(self._length, self.row_bytes(order))
        return self._sizes[order]

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        rows = _Fetched(self, scope, projection)
        return by_index(rows, self._length, scope, position, self.pending)

    def locate(self, scope: Scope, row: int) -> Position:
        return [row]

    def shuffled_bytes(self) -> float:
        return 0

    def reach(self, order: OrderSpec, window: Window) -> float:
        return math.inf


class _Fetched(LazyBlock):
    def __init__(self, source: Indexed, scope: Scope, projection: Projection) -> None:
        self._source, self._pass_seed, self._projection = source, scope.pass_seed, projection
        # Where a transform makes the rows, the source gives only their indices.
        self.row_bytes = 0 if source.pending else source.size(scope.order).row_bytes

    def take(self, index: Indices) -> Block:
        origins = Origins.of(self._source.first_file, PYTHON_FILE, index, self._pass_seed)
        return Block(self._source.fetch(index, self._projection), origins)


class Dicts(Indexed):
    kind = "dicts"

    def __init__(self, rows: Sequence[Mapping[str, Any]], selected: ColumnNames) -> None:
        self._rows, self.selected = list(rows), selected
        names: dict[str, Any] = {}
        for index, row in enumerate(self._rows):
            if not isinstance(row, Mapping):
                raise ArgumentError(
                    f"source: every row must be a dict, but row {index} is {row!r:.60}."
                )
            names.update(row)
        check_columns("source", [*names, *(selected or ())], names or None)
        super().__init__(len(rows), selected or tuple(names) or None)

    def content(self) -> object:
        return self._rows

    def row_bytes(self, order: OrderSpec) -> int:
        return mean_bytes(self._rows[:: max(1, self._length // order.sample_rows)])

    def fetch(self, index: Indices, projection: Projection) -> Columns:
        rows = list(map(self._rows.__getitem__, index.tolist()))
        if self.selected is not None:
            rows = [{name: row.get(name) for name in self.selected} for row in rows]
        return {
            name: list(map(owned, values)) if isinstance(values, list) else values
            for name, values in columns_of(rows, projection).items()
        }


class Table(Indexed):
    kind = "table"

    def __init__(self, table: pa.Table, selected: ColumnNames) -> None:
        check_columns("source", selected or (), table.column_names)
        if len(set(table.column_names)) < table.num_columns:
            raise ArgumentError(f"source: two columns have the same name: {table.column_names}.")
        self._table = plain_table(table.select(selected or table.column_names))
        super().__init__(len(table), tuple(self._table.column_names))

    def content(self) -> object:
        return self._table

    def row_bytes(self, order: OrderSpec) -> int:
        return mean_bytes(self._table.slice(0, order.sample_rows).to_pylist())

    @cached_property
    def _batches(self) -> tuple[list[pa.RecordBatch], Indices]:
        batches = self._table.to_batches()
        return batches, np.cumsum([0, *map(len, batches)])

    def fetch(self, index: Indices, projection: Projection) -> Columns:
        names = [
            name for name in self._table.column_names if projection is None or name in projection
        ]
        if not names:
            return {}
        if is_run(index):
            return column.arrow_concat(
                self._table.select(names).slice(index[0], len(index)).to_batches()
            )
        # `Table.take` would first join all chunks of every column.
        batches, starts = self._batches
        groups = by_key(np.searchsorted(starts, index, "right") - 1)
        taken = [batches[n].select(names).take(index[places] - starts[n]) for n, places in groups]
        if len(taken) == 1:
            return taken[0]
        order = np.concatenate([places for _, places in groups])
        return column.arrow_concat(taken).take(inverse(order))


class Arrays(Indexed):
    """Columns of any kind, such as a memory-mapped array beside a list of objects."""

    kind = "arrays"

    def __init__(self, columns: Mapping[str, Column], selected: ColumnNames) -> None:
        check_columns("source", [*columns, *(selected or ())], columns)
        lengths = {name: len(values) for name, values in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ArgumentError(f"source: the columns must be equally long, but have {lengths}.")
        self._columns = {name: columns[name] for name in selected or columns}
        super().__init__(max(lengths.values()), tuple(self._columns))

    def content(self) -> object:
        return self._columns

    def row_bytes(self, order: OrderSpec) -> int:
        samples = [column.cells(values[: order.sample_rows]) for values in self._columns.values()]
        return mean_bytes(list(zip(*samples, strict=True)))

    def fetch(self, index: Indices, projection: Projection) -> Columns:
        return {
            name: _taken(values, index)
            for name, values in self._columns.items()
            if projection is None or name in projection
        }


def _taken(values: Column, index: Indices) -> Column:
    taken = column.take(values, index)
    if isinstance(taken, list):
        return column.compact(list(map(owned, taken)))
    if isinstance(taken, np.ndarray):  # Neither a memory map's class nor its byte order travels.
        return np.asarray(taken, taken.dtype.newbyteorder("="))
    return taken
