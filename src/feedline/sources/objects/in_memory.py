"""The sources for data that lies in memory: a list of dicts, an Arrow table, a dict of arrays."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Columns, columns_of
from feedline.data.column import Column
from feedline.data.schema import ColumnNames, Projection
from feedline.errors import ArgumentError, check_columns
from feedline.order.indices import Indices, by_key, inverse, is_run
from feedline.order.spec import OrderSpec
from feedline.sources.objects.base import RandomAccessObject
from feedline.sources.objects.values import check_distinct, mean_bytes, owned, plain_table


class Dicts(RandomAccessObject):
    """A list of dicts, each of which is a row."""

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


class ArrowTable(RandomAccessObject):
    """An Arrow table, or another library's table that Arrow can hold without loss."""

    kind = "table"

    def __init__(self, table: pa.Table, selected: ColumnNames) -> None:
        check_columns("source", selected or (), table.column_names)
        check_distinct(table.column_names)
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


class Arrays(RandomAccessObject):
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
