"""Parquet and Arrow with an index, which stands in for each footer until its file is read."""

import base64
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.block import Columns
from feedline.data.refs import LazyBlock
from feedline.data.schema import ColumnNames, Projection
from feedline.io.formats.base import TableFormat, TableLayout
from feedline.io.formats.cursor import PerFile
from feedline.io.stores.file import File
from feedline.order.spec import ORDER_1, OrderSpec
from feedline.plan.physical import Scope
from feedline.sources.class_names import ClassNames
from feedline.sources.counted import Fragments, cut_fragments
from feedline.sources.files import spread
from feedline.sources.index.base import FilesWithIndex, outdated
from feedline.sources.index.file import LAYOUT_ORDER, Index
from feedline.sources.tables.reader import read_layouts
from feedline.sources.tables.source import TableFiles

_KEPT_FOOTERS = 1024


class IndexedTables(FilesWithIndex, TableFiles):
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

    def count(self) -> int:
        return TableFiles.count(self)  # Unlike the index's total, this allows for `only`.

    @cached_property
    def checked_class_names(self) -> ClassNames:
        """An index does not keep the names, so even the sample is read from the files."""
        sample = [self.files[n] for n in spread(len(self.files), ORDER_1.table_sample_files)]
        found = self._class_names_in(sample)
        return (
            self._class_names_in(self.files) if found and len(sample) < len(self.files) else found
        )

    def reader_blocks(
        self, scope: Scope, needed: Projection, file: int, entries: range, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        number = entries.start - int(self._index.first_entries[file])
        return TableFiles.blocks(self, scope, needed, file, number, rows)

    def reader_starts(self, entries: range) -> Sequence[int]:
        return entries[1:]

    def groups(self, scope: Scope, first: int = 0) -> Iterator[Fragments]:
        whole = scope.order.by_bytes and self._one_group(scope.order, scope.shard[1])
        return (FilesWithIndex if whole else TableFiles).groups(self, scope, first)

    def fragments_for(self, order: OrderSpec, window_rows: float) -> Fragments:
        """Fragments that can be entered at any row are cut, as they are without an index."""
        index, whole = self._index, super().fragments_for(order, window_rows)
        if not (window_rows and index.counts.least_rows.any()):
            return whole
        least = index.counts.least_rows[index.first_entries[whole.file] + whole.number]
        most = int(window_rows / order.window_fragments)
        file, number, start, stop = cut_fragments(np.stack(whole[:4]), least.astype(np.int64), most)
        return Fragments(file, number, start, stop, whole.resident)

    def _one_group(self, order: OrderSpec, shards: int) -> bool:
        """All files are one group, unless long footers would then be read again and again."""
        if not order.by_bytes:
            return super()._one_group(order, shards)
        short = len(self._index.counts.rows) <= order.short_footer_fragments * len(self.files)
        return short or len(self.files) <= order.most_table_group_files


class _FromIndex(TableFormat):
    """A table format that takes layouts from the index, and reads a footer only with its rows."""

    def __init__(self, reader: TableFormat, files: Sequence[File], index: Index) -> None:
        super().__init__(reader.options)
        self._reader, self._index = reader, index
        self._numbers = dict(zip(index.files.names, range(len(files)), strict=True))
        self._footers = PerFile[TableLayout](_KEPT_FOOTERS)
        self._schemas: dict[int, pa.Schema] = {}

    def select(self, selected: ColumnNames) -> None:
        self._reader.select(selected)

    def columns(self, batch: pa.RecordBatch) -> Columns:
        return self._reader.columns(batch)

    def layout(self, file: File, order: OrderSpec) -> TableLayout:
        index, counts, number = self._index, self._index.counts, self._numbers[file.name]
        if (head := int(counts.head[number])) not in self._schemas:
            self._schemas[head] = pa.ipc.read_schema(
                pa.py_buffer(base64.b64decode(index.heads[head]))
            )
        own = slice(*index.first_entries[number : number + 2])
        rows, nbytes = counts.rows[own].tolist(), counts.nbytes[own].tolist()
        resident, least = int(counts.resident[number]), counts.least_rows[own].tolist()
        return TableLayout(self._schemas[head], rows, nbytes, resident, None, least)

    def layout_key(self, order: OrderSpec) -> Hashable:
        return None

    def nullable(self, layout: TableLayout) -> Collection[str]:
        return [name for name, (_, nulls) in self._index.columns.items() if nulls]

    def projected_bytes(self, layout: TableLayout, fragment: int, columns: Collection[str]) -> int:
        """The columns are taken to have the part that they have in the first file."""
        known, wanted = self._index.columns, set(columns)
        if len(wanted) == len(layout.schema) or not wanted <= known.keys():
            return layout.nbytes[fragment]
        saved = sum(part for name, (part, _) in known.items() if name not in wanted)
        return int(layout.nbytes[fragment] * max(0, 1 - saved))

    def part(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: range
    ) -> pa.RecordBatch:
        footer = self._footers.get(file, self._read_footer)
        return self._reader.part(file, footer, fragment, columns, rows)

    def batches(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        footer = self._footers.get(file, self._read_footer)
        yield from self._reader.batches(file, footer, fragment, columns, rows)

    def _read_footer(self, file: File) -> TableLayout:
        (footer,) = read_layouts(self._reader, self._index.kind, LAYOUT_ORDER, [file])
        if list(footer.rows) != self.layout(file, LAYOUT_ORDER).rows:
            raise outdated(file, "other")
        return footer
