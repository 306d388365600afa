"""The source for files that state their row counts, such as Parquet and Arrow.

Their order is arithmetic on those counts, and nothing is read until rows are asked for. Files are
taken a group at a time, so that starting needs the footers of one group and not of all.
"""

import copy
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise, starmap
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.foreign_types import is_foreign, is_ray_tensor
from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.schema import ColumnType, Projection, Schema
from feedline.data.stream import Position, Stream, numbered
from feedline.errors import check_columns, warn
from feedline.io.formats.arrow import Arrow, ArrowSchema
from feedline.io.formats.base import Options, TableFormat, TableLayout
from feedline.io.formats.parquet import Parquet
from feedline.io.stores.file import File
from feedline.ops.interleave import interleave, shares
from feedline.order.hashing import derive, permutation
from feedline.order.indices import Indices
from feedline.order.shards import Parts, end_to_end
from feedline.order.spec import ORDER_1, OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.plan.read import Window
from feedline.sources.class_names import ClassNames, of_files
from feedline.sources.counted import (
    CountedFiles,
    Fragments,
    cut_fragments,
    in_shard,
    permuted,
    slot_count,
)
from feedline.sources.files import spread, unknown_column
from feedline.sources.tables.reader import (
    FragmentReader,
    TableFragment,
    read_layouts,
)
from feedline.sources.tables.schemas import (
    TargetSchema,
    index_columns,
    range_indexes,
    undecoded_columns,
    unify,
)

_KEPT_FOOTERS = 256
_MEASURED_FRAGMENTS = 4
_SCHEMA_READERS: dict[str, type[TableFormat]] = {"parquet": Parquet, "arrow": ArrowSchema}
"""The formats whose schemas may name classes, each with the cheapest way to its schema."""

_footers_lock = threading.Lock()


@dataclass
class _SharedLayout:
    """A file's layout. It lives while its group is read, and the latest few live longer."""

    layout: TableLayout
    starts: Indices
    """The first row of each fragment, and last the number of rows."""

    @cached_property
    def foreign(self) -> list[pa.Field]:
        return list(filter(is_foreign, self.layout.schema))

    @cached_property
    def ranges(self) -> dict[str, range]:
        return range_indexes(self.layout.schema, int(self.starts[-1]))


class TableFiles(CountedFiles):
    """The fragments are row groups or record batches.

    A position is that of `CountedFiles`. In order 1 it is `[group, slots, row in the group]`.
    """

    divisible = True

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
        reader.select(selected)
        self._keep_files(range(len(files)))
        # Columns and types are the same in every order, so they come from the first one's sample.
        self._all_sampled = len(files) <= ORDER_1.table_group_files
        sampled = self._sampled(ORDER_1)
        # Arrow states its rows batch by batch, so counting them is put off if that takes requests.
        if counts_later := self.remote and isinstance(reader, Arrow):
            some = [files[index] for index in sampled]
            layouts = read_layouts(ArrowSchema(reader.options), kind, ORDER_1, some)
        else:
            layouts = self._layouts(sampled, ORDER_1)
        pairs = zip(sampled, layouts, strict=True)
        self._classes = of_files((files[n].path, layout.schema) for n, layout in pairs)
        self._learn_columns(sampled, layouts)
        if not counts_later:
            self.size(ORDER_1)

    def _learn_columns(self, sampled: list[int], layouts: list[TableLayout]) -> None:
        """Fix the columns and their types from the sampled files, and check the user's names."""
        selected, declared = self.selected, self._format.options.types
        distinct = _without_repeats([layout.schema for layout in layouts])
        self._schema = {**unify(distinct), **declared}
        found = [name for schema in distinct for name in schema.names]
        self._found = tuple(dict.fromkeys([*found, *self.partitions]))
        self.has_ray_tensors = any(is_ray_tensor(field) for each in distinct for field in each)
        indexes = {name for schema in distinct for name in index_columns(schema)}
        # An index that pandas stored as a range is a column only if `columns` names it, or if other
        # files store it as a column.
        asked = indexes.intersection(selected or ()).difference(self._found)
        footers = self._footers(sampled, ORDER_1) if asked else []
        ranges = [name for footer in footers for name in footer.ranges]
        self._schema = dict.fromkeys(ranges, pa.int64()) | self._schema
        if self._all_sampled:
            check_columns("read", declared, (*self._found, *ranges) or None)
        known = [*self._found, *ranges, *declared]
        for name in selected or ():
            if known and name not in known:
                raise unknown_column(name, known, certain=self._all_sampled)
        first = next((layout for layout in layouts if any(layout.rows)), None)
        nullable = self._format.nullable(first) if first else ()
        self._types = {
            name: ColumnType(self._schema[name], name in nullable, pandas_index=name in indexes)
            for name in selected or self._found
            if name in self._schema
        }
        for name, advice in dict(chain.from_iterable(map(undecoded_columns, distinct))).items():
            if name in self._types and name not in declared:
                warn(f"read: column {name!r} holds {advice}.")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_recent": None, "_kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget_footers()

    def _keep_files(self, indices: Sequence[int]) -> None:
        self._chosen, self._rows = np.arange(len(indices)), np.full(len(indices), -1)
        self._sizes: dict[tuple[OrderSpec, Projection], Size] = {}
        self._forget_footers()

    def _forget_footers(self) -> None:
        self._recent: deque[_SharedLayout] = deque(maxlen=_KEPT_FOOTERS)
        self._kept: weakref.WeakValueDictionary[tuple[Any, int], _SharedLayout]
        self._kept = weakref.WeakValueDictionary()

    def class_names(self) -> ClassNames:
        """The names that the sampled files state. Nothing is read."""
        return dict(self._classes)

    @cached_property
    def checked_class_names(self) -> ClassNames:
        """If the sample states any names, all footers are read, since any one may disagree."""
        if self._all_sampled or not self._classes:
            return self._classes
        return self._class_names_in(self.files)

    def _class_names_in(self, files: Sequence[File]) -> ClassNames:
        if self.kind not in _SCHEMA_READERS:
            return {}
        reader, step = _SCHEMA_READERS[self.kind](Options()), ORDER_1.table_group_files
        groups = (files[start : start + step] for start in range(0, len(files), step))
        layouts = chain.from_iterable(read_layouts(reader, self.kind, ORDER_1, g) for g in groups)
        return of_files((f.path, layout.schema) for f, layout in zip(files, layouts, strict=True))

    def arguments(self) -> dict[str, Any]:
        return vars(self._format.options)

    @property
    def schema(self) -> Schema:
        names = self.selected or (self._found if self._all_sampled and self._found else None)
        return Schema(names, types=self._types)

    def count(self) -> int:
        return self._count(self._chosen, ORDER_1)

    def size(self, order: OrderSpec) -> Size:
        return self.size_of(order, None)

    def size_of(self, order: OrderSpec, projection: Projection) -> Size:
        needed = self.needed(projection) if order.by_bytes else None
        if (order, needed) not in self._sizes:
            layouts = self._layouts(sampled := self._sampled(order), order)
            rows = sum(sum(layout.rows) for layout in layouts)
            nbytes = sum(int(sum(each.nbytes) * self._byte_share(each, needed)) for each in layouts)
            stored = max(1, sum(self.files[index].size for index in sampled))
            row_bytes = max(1, nbytes // max(1, rows))
            self._sizes[order, needed] = Size(rows * self.stored_bytes // stored, row_bytes)
        return self._sizes[order, needed]

    def fragments(self, order: OrderSpec) -> int:
        """If there are many files, shards get whole ones, and so need only their own footers."""
        if len(self._chosen) > order.table_group_files:
            return len(self.files)
        layouts = self._layouts(self._chosen.tolist(), order)
        return sum(rows > 0 for layout in layouts for rows in layout.rows)

    def all_fragments(self, order: OrderSpec) -> Fragments:
        return self._fragments(self._chosen, self._footers(self._chosen.tolist(), order), order)

    def reach(self, order: OrderSpec, window: Window) -> float:
        """Estimated from the footers that were sampled."""
        files = self._sampled(order)
        rows = window.part * self.size(order).rows / window.share
        some = self._fragments(np.array(files), self._footers(files, order), order, None, rows)
        count = len(some.file) * len(self.files) // len(files)
        return window.reach(count, slot_count(order, window.share, 1, some))

    def shuffle_advice(self) -> str | None:
        if self.kind in ("npy", "npz"):
            return "save the arrays without compression, and in C order"
        return f"write smaller {'row groups' if self.kind == 'parquet' else 'record batches'}"

    def groups(self, scope: Scope, first: int = 0) -> Iterator[Fragments]:
        order, (shard, shards) = scope.order, scope.shard
        for group, (files, parts) in enumerate(self._file_groups(scope)[first:], first):
            footers = self._footers(files.tolist(), order)  # They stay while the group is read.
            window_rows = scope.window_rows * scope.scatter
            fragments = self._fragments(files, footers, order, parts, window_rows)
            fragments = permuted(scope, fragments, group)
            if not self._one_group(order, shards):
                yield fragments
            elif order.by_bytes:
                yield in_shard(scope, fragments)
            else:
                own = fragments.take(np.arange(len(fragments.file))[shard::shards])
                layouts = self._layouts(np.unique(own.file).tolist(), order)
                yield own._replace(resident=max((each.resident for each in layouts), default=0))

    def locate(self, scope: Scope, row: int) -> Position:
        for group, (files, _) in enumerate(self._file_groups(scope)):
            if row < (rows := self._count(files, scope.order)):
                if scope.order.by_bytes:
                    return [group, row]
                return [group, _order_1_slots(scope, next(self.groups(scope, group))), row]
            row -= rows
        raise AssertionError("the row does not exist")

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        opened = super().open if scope.order.by_bytes else self._open_in_turn
        return opened(scope, projection, position)

    def blocks(
        self, scope: Scope, needed: Projection, file: int, number: int, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        (footer,) = self._footers([file], scope.order)
        layout = footer.layout
        names = [*(self.selected or self._found), *([] if self.selected else layout.schema.names)]
        names = [name for name in dict.fromkeys(names) if needed is None or name in needed]
        lacking = set(names).difference(layout.schema.names, self.partitions)
        target = TargetSchema(
            names,
            self._schema,
            self._format.options.types,
            self.constants(file, needed),
            footer.foreign,
            {name: footer.ranges[name] for name in lacking if name in footer.ranges},
        )
        place = (self.file_number(file), int(footer.starts[number]))
        fragment = TableFragment(self._format, self.files[file], layout, number, *place)
        return FragmentReader(scope, fragment, target).rows(rows)

    def only(self, file: int) -> "TableFiles":
        """One of the files, with the columns and types of them all."""
        one = copy.copy(self)
        one._chosen = np.array([file])
        return one

    def _open_in_turn(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        """`open` in order 1, where every row carries the number of its interleave slot."""

        def stream(slot: int, fragments: Fragments) -> Stream:
            for lazy, length in self.blocks_of(scope, needed, fragments):
                yield numbered(RowRefs.of(lazy, np.arange(length), slot=slot))

        first, slots, row = position or (0, None, 0)
        needed, span_bytes = self.needed(projection), 8 * scope.run.sizes.chunk_bytes
        for group, fragments in enumerate(self.groups(scope, first), first):
            slots = slots or _order_1_slots(scope, fragments)
            # Slots are equal to within a row, and `row` rows have gone to them in turn.
            ends = np.cumsum(sizes := shares(fragments.rows, slots))
            edges = np.stack([ends - sizes + shares(row, slots), ends], axis=1).reshape(-1)
            streams = list(starmap(stream, enumerate(fragments.between(edges.tolist())[::2])))
            for span in streams[0] if slots == 1 else interleave(streams, row % slots, span_bytes):
                yield numbered(span.rows, group, slots, first=row)
                row += len(span.rows)
            slots, row = None, 0

    def _byte_share(self, layout: TableLayout, needed: Projection) -> float:
        """The part of a file's bytes that these columns take."""
        if needed is None or not layout.rows:
            return 1
        some = spread(len(layout.rows), _MEASURED_FRAGMENTS)
        stored = [name for name in layout.schema.names if name in needed]
        own = sum(self._format.projected_bytes(layout, number, stored) for number in some)
        return own / max(1, sum(layout.nbytes[number] for number in some))

    def _group_files(self, order: OrderSpec, shards: int) -> int:
        """How many files make a group."""
        if not order.by_bytes or shards > 1:
            return order.table_group_files
        nbytes = order.table_group_windows * order.window_bytes
        files = nbytes * len(self.files) // max(1, self.stored_bytes)
        return min(max(files, order.table_group_files), order.most_table_group_files)

    def _one_group(self, order: OrderSpec, shards: int) -> bool:
        return len(self._chosen) <= self._group_files(order, shards)

    def _sampled(self, order: OrderSpec) -> list[int]:
        few = len(self.files) <= order.table_group_files
        return spread(len(self.files), order.table_group_files if few else order.table_sample_files)

    def _file_groups(self, scope: Scope) -> list[tuple[Indices, Parts]]:
        """The files of each group, and the parts of them that are not whole."""
        order, files, (shard, shards) = scope.order, self._chosen, scope.shard
        parts: Parts = {}
        if self._one_group(order, shards):
            return [(files, parts)]
        if scope.scatter:
            files = files[permutation(derive(scope.pass_seed, order.files_key), len(files))]
        if order.by_bytes and shards > 1:
            files, parts = end_to_end(files, self.sizes[files], shard, shards)
        else:
            files = files[shard::shards]
        groups = max(1, -(-len(files) // self._group_files(order, shards)))
        return [(each, parts) for each in np.array_split(files, groups)]

    def _fragments(
        self,
        files: Indices,
        footers: list[_SharedLayout],
        order: OrderSpec,
        parts: Parts | None = None,
        window_rows: float = 0,
    ) -> Fragments:
        """The files' fragments. Those that can be entered anywhere are cut to suit the window."""
        arrays, resident = [np.empty((4, 0), np.int64)], 0
        needed = self.needed(None) if order.by_bytes else None
        for file, footer in zip(files.tolist(), footers, strict=True):
            firsts, rows, total = footer.starts[:-1], np.diff(footer.starts), footer.starts[-1]
            low, high = (int(total * edge) for edge in (parts or {}).get(file, (0, 1)))
            edges = [np.clip(edge - firsts, 0, rows) for edge in (low, high)]
            whole = np.stack([np.full(len(rows), file), np.arange(len(rows)), *edges])
            least = footer.layout.least_rows if window_rows else ()
            most = int(window_rows / order.window_fragments)
            arrays.append(cut_fragments(whole, np.array(least), most) if any(least) else whole)
            if total and footer.layout.resident > resident:
                resident = max(
                    resident, int(footer.layout.resident * self._byte_share(footer.layout, needed))
                )
        file_of, number, start, stop = np.hstack(arrays)
        return Fragments(file_of, number, start, stop, resident)

    def _count(self, files: Indices, order: OrderSpec) -> int:
        unknown = files[self._rows[files] < 0].tolist()
        for start in range(0, len(unknown), order.table_group_files):
            self._layouts(unknown[start : start + order.table_group_files], order)
        return int(self._rows[files].sum())

    def _layouts(self, files: list[int], order: OrderSpec) -> list[TableLayout]:
        return [footer.layout for footer in self._footers(files, order)]

    def _footers(self, files: list[int], order: OrderSpec) -> list[_SharedLayout]:
        key = self._format.layout_key(order)
        with _footers_lock:
            footers = {i: kept for i in files if (kept := self._kept.get((key, i))) is not None}
        missing = [index for index in files if index not in footers]
        layouts = read_layouts(self._format, self.kind, order, [self.files[i] for i in missing])
        with _footers_lock:
            for index, layout in zip(missing, layouts, strict=True):
                footer = _SharedLayout(layout, np.cumsum([0, *layout.rows]))
                footers[index] = self._kept[key, index] = footer
                self._rows[index] = footer.starts[-1]
                self._recent.append(footer)
        return [footers[index] for index in files]


def _without_repeats(schemas: list[pa.Schema]) -> list[pa.Schema]:
    """Drop each schema that equals the one before, since it may have thousands of columns."""
    changed = (b for a, b in pairwise(schemas) if not a.equals(b, check_metadata=True))
    return [*schemas[:1], *changed]


def _order_1_slots(scope: Scope, fragments: Fragments) -> int:
    return slot_count(scope.order, scope.share, 1, fragments) if scope.scatter else 1
