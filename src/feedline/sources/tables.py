"""Files that state their row counts: Parquet and Arrow.

Their order is arithmetic on those counts, and nothing is read until rows are asked for. Files are
taken a group at a time, so that starting needs the footers of one group and not of all.
"""

import copy
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.data.origin import Origin
from feedline.data.refs import RowRefs
from feedline.data.schema import ColumnType, Projection, Schema
from feedline.data.stream import Position, Stream, numbered
from feedline.errors import check_columns
from feedline.io.formats.base import TableFormat, TableLayout
from feedline.io.stores.file import File, for_each
from feedline.order.hashing import derive, permutation
from feedline.order.indices import Indices
from feedline.order.spec import DEFAULT_ORDER, ORDER_1, OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.sources.files import Files, spread, unknown_column
from feedline.sources.interleave import interleave, shares
from feedline.sources.table_reader import FragmentReader, TargetSchema, read_layout, unify

_BLOCKS_IN_ONE_GO = 8
_KEPT_LAYOUTS = 256


class _TableFragment(NamedTuple):
    file: int
    layout: TableLayout
    number: int
    first_row: int


class TableFiles(Files):
    """A position is `[group, slots, row in the group]`."""

    counted = scatters = True

    def __init__(
        self,
        files: Sequence[File],
        kind: str,
        selected: tuple[str, ...] | None,
        partitions: Mapping[str, Sequence[Any]],
        reader: TableFormat,
    ) -> None:
        super().__init__(files, kind, selected, partitions)
        self._format = reader
        self._chosen = np.arange(len(files))
        self._rows = np.full(len(files), -1)
        self._kept: OrderedDict[tuple[OrderSpec, int], TableLayout] = OrderedDict()
        self._sizes: dict[OrderSpec, Size] = {}
        # Columns and types are the same in every order, so they come from the first one's sample.
        self._all_sampled = len(files) <= ORDER_1.table_group_files
        layouts = self._layouts(self._sampled(ORDER_1), ORDER_1)
        self._schema = {**unify([layout.schema for layout in layouts]), **reader.options.types}
        found = [name for layout in layouts for name in layout.schema.names]
        self._found = tuple(dict.fromkeys([*found, *partitions]))
        if self._all_sampled:
            check_columns("read", reader.options.types, self._found or None)
        known = [*self._found, *reader.options.types]
        for name in selected or ():
            if known and name not in known:
                raise unknown_column(name, known, certain=self._all_sampled)
        first = next((layout for layout in layouts if any(layout.rows)), None)
        nullable = reader.nullable(first) if first else ()
        self._types = {
            name: ColumnType(self._schema[name], name in nullable)
            for name in selected or self._found
            if name in self._schema
        }
        self.size(ORDER_1)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kept": OrderedDict()}

    def arguments(self) -> dict[str, Any]:
        return vars(self._format.options)

    @property
    def schema(self) -> Schema:
        names = self.selected or (self._found if self._all_sampled and self._found else None)
        return Schema(names, types=self._types)

    def count(self) -> int:
        return self._count(self._chosen, DEFAULT_ORDER)

    def size(self, order: OrderSpec) -> Size:
        if order not in self._sizes:
            layouts = self._layouts(sampled := self._sampled(order), order)
            rows = sum(sum(layout.rows) for layout in layouts)
            nbytes = sum(sum(layout.nbytes) for layout in layouts)
            stored = max(1, sum(self.files[index].size for index in sampled))
            row_bytes = max(1, nbytes // max(1, rows))
            self._sizes[order] = Size(rows * self.stored_bytes // stored, row_bytes)
        return self._sizes[order]

    def fragments(self, order: OrderSpec) -> int:
        """Many files are divided whole, so that a shard needs the footers of its own only."""
        if not self._one_group(order):
            return len(self.files)
        layouts = self._layouts(self._chosen.tolist(), order)
        return sum(rows > 0 for layout in layouts for rows in layout.rows)

    def locate(self, scope: Scope, row: int) -> Position:
        for group, files in enumerate(self._groups(scope)):
            if row < (rows := self._count(files, scope.order)):
                return [group, _slots(scope, self._fragments(scope, group, files)), row]
            row -= rows
        raise AssertionError("the row does not exist")

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        first, slots, row = position or (0, None, 0)
        needed = self.needed(projection)
        for group, files in enumerate(self._groups(scope)[first:], first):
            fragments = self._fragments(scope, group, files)
            starts = np.cumsum([0, *(each.layout.rows[each.number] for each in fragments)])
            slots = slots or _slots(scope, fragments)
            # Slots are equal to within a row, and `row` rows have gone to them in turn.
            edges = np.append(0, np.cumsum(shares(int(starts[-1]), slots)))
            bounds = zip(
                (edges[:-1] + shares(row, slots)).tolist(), edges[1:].tolist(), strict=True
            )
            streams = [
                self._slot(scope, needed, fragments, starts, slot, range(*rows))
                for slot, rows in enumerate(bounds)
            ]
            span_bytes = 8 * scope.run.sizes.chunk_bytes
            for span in streams[0] if slots == 1 else interleave(streams, row % slots, span_bytes):
                yield numbered(span.rows, group, slots, first=row)
                row += len(span.rows)
            slots, row = None, 0

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return [Origin(self.files[file].path, offset) for offset in offsets]

    def only(self, file: int) -> "TableFiles":
        """One of the files, with the columns and types of them all."""
        one = copy.copy(self)
        one._chosen = np.array([file])
        return one

    def _slot(
        self,
        scope: Scope,
        needed: Projection,
        fragments: list[_TableFragment],
        starts: Indices,
        slot: int,
        rows: range,
    ) -> Stream:
        """These rows of the fragments laid end to end."""
        names = [n for n in self.selected or self._found if needed is None or n in needed]
        row = rows.start
        while row < rows.stop:
            which = int(np.searchsorted(starts, row, "right")) - 1
            (index, layout, number, first_row), start = fragments[which], int(starts[which])
            end, file = min(rows.stop, int(starts[which + 1])), self.files[index]
            extra = [] if self.selected else layout.schema.names
            target = TargetSchema(
                list(dict.fromkeys([*names, *(n for n in extra if needed is None or n in needed)])),
                self._schema,
                self._format.options.types,
                self.constants(index, needed),
            )
            present = set(layout.schema.names)
            stored = [name for name in target.names if name in present]
            nbytes = self._format.projected_bytes(layout, number, stored)
            row_bytes = max(1, nbytes / layout.rows[number])
            size = max(1, int(2 * scope.run.sizes.chunk_bytes / row_bytes))
            # An open reader holds several times its pages, so a small fragment is read in one go.
            if layout.rows[number] <= _BLOCKS_IN_ONE_GO * size:
                size = layout.rows[number]
            batches = self._format.batches(file, layout, number, stored, size)
            reader = FragmentReader(
                scope, file, self.first_file + index, first_row, batches, target
            )
            del batches  # Its buffers must go once it is read, while this slot waits its turn.
            resident = layout.resident * nbytes // max(1, layout.nbytes[number])
            for lazy, length in reader.blocks(row - start, end - start, size, row_bytes, resident):
                yield numbered(RowRefs.of(lazy, np.arange(length), slot=slot))
            row = end

    def _one_group(self, order: OrderSpec) -> bool:
        return len(self._chosen) <= order.table_group_files

    def _sampled(self, order: OrderSpec) -> list[int]:
        few = len(self.files) <= order.table_group_files
        return spread(len(self.files), order.table_group_files if few else order.table_sample_files)

    def _groups(self, scope: Scope) -> list[Indices]:
        order, files, (shard, shards) = scope.order, self._chosen, scope.shard
        if self._one_group(order):
            return [files]
        if scope.scatter:
            files = files[permutation(derive(scope.pass_seed, order.files_key), len(files))]
        files = files[shard::shards]
        groups = max(1, -(-len(files) // order.table_group_files))
        return np.split(files, np.cumsum(shares(len(files), groups))[:-1])

    def _fragments(self, scope: Scope, group: int, files: Indices) -> list[_TableFragment]:
        found, order = [], scope.order
        for file, layout in zip(files.tolist(), self._layouts(files.tolist(), order), strict=True):
            firsts = np.cumsum([0, *layout.rows]).tolist()
            numbers = [number for number, rows in enumerate(layout.rows) if rows]
            found += [_TableFragment(file, layout, number, firsts[number]) for number in numbers]
        if scope.scatter:
            key = derive(scope.pass_seed, order.fragments_key, group)
            found = [found[index] for index in permutation(key, len(found))]
        shard, shards = scope.shard
        return found[shard::shards] if self._one_group(order) else found

    def _count(self, files: Indices, order: OrderSpec) -> int:
        unknown = files[self._rows[files] < 0].tolist()
        for start in range(0, len(unknown), order.table_group_files):
            self._layouts(unknown[start : start + order.table_group_files], order)
        return int(self._rows[files].sum())

    def _layouts(self, files: list[int], order: OrderSpec) -> list[TableLayout]:
        with _keeping:
            layouts = {i: kept for i in files if (kept := self._kept.get((order, i))) is not None}
        missing = [index for index in files if index not in layouts]
        read = partial(read_layout, self._format, self.kind, order)
        layouts.update(zip(missing, for_each(read, [self.files[i] for i in missing]), strict=True))
        with _keeping:
            for index in missing:
                self._kept[order, index] = layouts[index]
                self._rows[index] = sum(layouts[index].rows)
            while len(self._kept) > _KEPT_LAYOUTS:
                self._kept.popitem(last=False)
        return [layouts[index] for index in files]


def _slots(scope: Scope, fragments: list[_TableFragment]) -> int:
    if not scope.scatter or not fragments:
        return 1
    order = scope.order
    few = order.few_table_slots
    useful = max(min(len(fragments), few), len(fragments) // order.table_fragments_a_slot)
    resident = max(1, *(fragment.layout.resident for fragment in fragments))
    for_few, for_many = (
        int(nbytes * scope.share / resident)
        for nbytes in (order.few_table_slots_bytes, order.many_table_slots_bytes)
    )
    most = max(1, min(order.max_slots, useful, max(min(for_few, few), for_many)))
    return most if most < few else most - most % order.table_slots_multiple


_keeping = threading.Lock()
