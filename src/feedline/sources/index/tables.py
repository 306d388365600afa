"""Parquet and Arrow with an index, which stands in for each footer until its file is read."""

import base64
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.refs import LazyBlock
from feedline.data.schema import ColumnNames, Projection
from feedline.errors import DataError
from feedline.io.formats.base import TableFormat, TableLayout
from feedline.io.formats.cursor import PerFile
from feedline.io.stores.file import File
from feedline.order.spec import OrderSpec
from feedline.plan.physical import Scope
from feedline.sources.counted import CountedFiles, Fragments
from feedline.sources.index.file import LAYOUT_ORDER, Index
from feedline.sources.index.source import WithIndex
from feedline.sources.table_reader import read_layouts
from feedline.sources.tables import TableFiles

_KEPT_FOOTERS = 1024


class IndexedTables(WithIndex, TableFiles):
    def __init__(
        self,
        files: Sequence[File],
        selected: ColumnNames,
        partitions: Mapping[str, Sequence[Any]],
        reader: TableFormat,
        index: Index,
    ) -> None:
        self._index = index
        super().__init__(files, index.kind, selected, partitions, _FromIndex(reader, files, index))
        self._rows = index.counts.total.copy()

    def own_blocks(
        self, scope: Scope, needed: Projection, file: int, number: int, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        return TableFiles.blocks(self, scope, needed, file, number, rows)

    def groups(self, scope: Scope, first: int = 0) -> Iterator[Fragments]:
        whole = scope.order.by_bytes and self._one_group(scope.order, scope.shard[1])
        return (CountedFiles if whole else TableFiles).groups(self, scope, first)

    def _one_group(self, order: OrderSpec, shards: int) -> bool:
        """Unless that would have a long footer read again for each of its file's fragments."""
        if not order.by_bytes:
            return super()._one_group(order, shards)
        short = len(self._index.counts.rows) <= order.short_footer_fragments * len(self.files)
        return short or len(self.files) <= order.most_table_group_files


class _FromIndex(TableFormat):
    """The `details` of a layout are its file."""

    def __init__(self, reader: TableFormat, files: Sequence[File], index: Index) -> None:
        super().__init__(reader.options)
        self._reader, self._index = reader, index
        self._numbers = dict(zip(index.files.names, range(len(files)), strict=True))
        self._sample = files[int(np.argmax(index.counts.total > 0))]
        self._footers = PerFile[TableLayout](_KEPT_FOOTERS)
        self._schemas: dict[int, pa.Schema] = {}
        self._parts: dict[tuple[str, ...], float] = {}

    def layout(self, file: File, order: OrderSpec) -> TableLayout:
        index, counts, number = self._index, self._index.counts, self._numbers[file.name]
        if (head := int(counts.head[number])) not in self._schemas:
            self._schemas[head] = pa.ipc.read_schema(
                pa.py_buffer(base64.b64decode(index.heads[head]))
            )
        own = slice(*index.first_fragments[number : number + 2])
        rows, nbytes = counts.rows[own].tolist(), counts.nbytes[own].tolist()
        return TableLayout(self._schemas[head], rows, nbytes, int(counts.resident[number]), file)

    def layout_key(self, order: OrderSpec) -> Hashable:
        return None

    def nullable(self, layout: TableLayout) -> Collection[str]:
        return self._reader.nullable(self._footers.get(layout.details, self._read_footer))

    def projected_bytes(self, layout: TableLayout, fragment: int, columns: Collection[str]) -> int:
        """The columns are taken to have the part that they have in the first file."""
        if len(columns) == len(layout.schema) or not self._index.rows:
            return layout.nbytes[fragment]
        if (key := tuple(columns)) not in self._parts:
            sample = self._footers.get(self._sample, self._read_footer)
            number, known = int(np.argmax(sample.rows)), set(columns) <= set(sample.schema.names)
            own = self._reader.projected_bytes(sample, number, columns)
            self._parts[key] = own / max(1, sample.nbytes[number]) if known else 1
        return int(layout.nbytes[fragment] * self._parts[key])

    def batches(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        footer = self._footers.get(file, self._read_footer)
        yield from self._reader.batches(file, footer, fragment, columns, rows)

    def _read_footer(self, file: File) -> TableLayout:
        (footer,) = read_layouts(self._reader, self._index.kind, LAYOUT_ORDER, [file])
        if list(footer.rows) != self.layout(file, LAYOUT_ORDER).rows:
            raise DataError(
                f"read: {file.path} has other rows than its index says. "
                "Run `feedline index --update`, after which saved states do not resume."
            )
        return footer
