"""`shuffle`: a random order that needs bounded memory, and that can be resumed at any row.

It works in two stages. The sources are told to scatter, which is to read their fragments in random
order and from many places at once. Then the shuffle takes a window of rows, permutes it, gives all
of it, and takes the next. Windows never overlap. So a position needs only the start of the current
window and an offset, and a resume reads that one window again.

A window holds references, so no data has to move. `memory_window.py` copies a large window so that
it can be freed in parts, and `disk_window.py` has the window that is too large for memory.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple

import numpy as np

from feedline.data.refs import RowRefs
from feedline.data.stream import Position, Stream, StreamReader, numbered
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, check_int, warn
from feedline.ops.combine import Concat
from feedline.ops.disk_window import DiskWindow
from feedline.ops.memory_window import in_parts
from feedline.order.hashing import derive, permutation
from feedline.order.indices import Indices
from feedline.order.slots import LAST_SLOT, Slots, by_slot, stratified
from feedline.order.spec import ORDER_1, OrderSpec
from feedline.plan.added_files import has_added_files, open_with_added_files
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.plan.passes import push_down_projection
from feedline.plan.physical import Operator, Scope
from feedline.plan.read import sources_of
from feedline.runtime.budget import as_size, checked_folder, parse_size
from feedline.runtime.pools import result_of

_SERIES = "shuffle"
_SLICES, _LEAST_SLICE_BYTES = 32, 2 << 20
_LEAST_DRAWN_AHEAD, _DRAWING_BYTES_A_ROW = 1 << 15, 48
_USUAL_SEEDS = (42, 123, 1234, 1337)
"""In Hugging Face Datasets, the first argument of `shuffle` is the seed."""


def shuffle(op: Op, window: int | str | None, spill: str | os.PathLike[str] | None) -> "Shuffle":
    folder = checked_folder(spill)
    if isinstance(window, str):
        if not (nbytes := parse_size(window)):
            raise ArgumentError(f'window must be rows, or a size such as "20GB", not {window!r}.')
        return Shuffle(op, None, nbytes, folder)
    if window in _USUAL_SEEDS:
        warn(f"shuffle({window}) holds {window} rows at a time. A seed goes to the Loader.")
    rows = None if window is None else check_int("window", window, least=1)
    return Shuffle(op, rows, None, folder)


class WindowSizes(NamedTuple):
    """How one shuffle cuts its input into windows.

    Positions hold these fields, in this order. They are not worked out again at a resume, since a
    mix before the shuffle may have changed by then.
    """

    rows: int
    """The rows of a full window."""
    first: int
    """The rows of the first window. If it is smaller than `rows`, windows double up to that."""
    scatter: bool
    """Whether the sources are told to read their fragments in random order."""
    ordinal: int
    """The number of shuffles before this one, which keeps their random numbers apart."""
    fragment_bytes: int = 0
    """The size of fragment to ask the sources for, under `OrderSpec.by_bytes`."""
    part_rows: int = 0
    """For a window on disk, the rows that are in memory at a time. It is 0 for any other."""

    def rows_of(self, number: int) -> int:
        return min(self.rows, self.first << min(number, 64))

    def listed(self) -> list[int]:
        """The fields as a position holds them, which is without the last two if both are 0."""
        return list(self if self.fragment_bytes or self.part_rows else self[:4])


@dataclass(frozen=True, eq=False)
class Shuffle(UnaryOp):
    window: int | None
    """The window in rows. If both this and `nbytes` are None, it has the order's default size."""
    nbytes: int | None = None
    """The window in bytes."""
    spill: str | None = None

    def identity(self) -> Identity:
        arguments = {"window": self.window} | ({"bytes": self.nbytes} if self.nbytes else {})
        size = f"{self.nbytes} bytes" if self.nbytes else self.window or ""
        return Identity("shuffle", arguments, f"shuffle({size})")

    def describe(self) -> str:
        return f"shuffle({as_size(self.nbytes) if self.nbytes else self.window or ''})"

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=below.schema,
            pending=below.pending,
            endless=below.endless,
            counted=below.counted,
            grouped=below.grouped,
            fixed_order=False,
            fixed_rows=below.fixed_rows,
            scatters=below.scatters,
            windowed=True,
            input_order="random",
        )

    def count(self) -> int | None:
        return self.input.count()

    def size(self, order: OrderSpec) -> Size:
        return self.input.size(order)

    def series(self) -> Iterable[str]:
        return [_SERIES]

    def shuffled_bytes(self) -> Mapping[object, float]:
        if self.nbytes or any(isinstance(op, Concat) for op in self.walk()):
            return {self: math.inf}
        sizes: dict[object, float] = {each: each.shuffled_bytes() for each in sources_of(self)}
        if not all(0 < size < math.inf for size in sizes.values()):
            return sizes  # Sizing a generator would run it.
        rows, row_bytes = self.input.size(ORDER_1)
        part = min(1, rows * (row_bytes + ORDER_1.row_overhead) / sum(sizes.values()))
        return {source: part * size for source, size in sizes.items()}

    def input_size(self, order: OrderSpec) -> Size:
        """The size of the input in all its columns, so later steps cannot change the window."""
        if order not in self._sizes:
            below = push_down_projection(self.input, None) if order.by_bytes else self.input
            self._sizes[order] = below.size(order)
        return self._sizes[order]

    @cached_property
    def _sizes(self) -> dict[OrderSpec, Size]:
        return {}

    def windows(self, order: OrderSpec, share: float, lanes: int = 1) -> WindowSizes:
        """Choose the windows. `share` is this shuffle's fraction of the default window."""
        (rows, row_bytes), ordinal = self.input_size(order), self.input.ordinals[_SERIES]
        fitting = max(2, int(order.window_bytes * share / (row_bytes + order.row_overhead)))
        window, part_rows = self.window or fitting, 0
        if self.nbytes:
            window = max(2, int(self.nbytes / lanes / max(1, row_bytes)))
        # A window of rows over counted data stays lazy, so that a rank reads only its part of it.
        lazy = not self.nbytes and (self.input.properties.counted or not order.by_bytes)
        if window > fitting and not lazy:
            part_bytes = max(
                order.disk_part_bytes * share, (window * row_bytes * order.disk_read_bytes) ** 0.5
            )
            part_rows = max(2, int(part_bytes / (row_bytes + order.row_overhead)))
        if not order.by_bytes:
            scatter = bool(rows > window)
            grows = scatter and self.input.properties.scatters and not part_rows
            first = min(window, order.first_window) if grows else window
            return WindowSizes(window, first, scatter, ordinal, 0, part_rows)

        is_default = not (self.window or self.nbytes)
        window_bytes = window * row_bytes / (share if is_default else 1)
        wanted_bytes = min(window_bytes / order.window_fragments, order.most_fragment_bytes)
        fragment_bytes = int(max(wanted_bytes, order.least_fragment_bytes, row_bytes))
        if self.nbytes and rows <= window * lanes:  # `rows` is an estimate, and may be too low.
            window *= order.disk_window_margin
        first = window
        if is_default and rows == math.inf:
            # Before the first batch, a small source must not be read over and over to fill it.
            once = sum(source.size(order).rows for source in sources_of(self)) / lanes
            first = int(min(window, max(once, order.first_window / lanes, 2)))
        return WindowSizes(window, first, True, ordinal, fragment_bytes, part_rows)

    def lower(self) -> "ShuffleOperator":
        return ShuffleOperator(self)


class ShuffleOperator(Operator[Shuffle]):
    """A position is `[window sizes, window's number, input position at its start, offset]`."""

    input_at, offset_at = 2, 3

    def open(self, scope: Scope, position: Position) -> Stream:
        if has_added_files(position):
            yield from open_with_added_files(self.op, scope, position)
            return
        saved, number, start, offset = position or (self._windows(scope), 0, None, 0)
        windows = WindowSizes(*saved)
        scope.run.budget.folder = scope.run.budget.folder or self.op.spill
        reader = StreamReader(self.input.open(_input_scope(scope, windows), start))
        key = scope.key(scope.order.shuffle_key, windows.ordinal)
        if windows.part_rows:
            yield from self._on_disk(scope, reader, key, windows, number, offset)
        permutations = _Permutations(scope, key)
        while reader.available(1):
            yield from self._in_memory(scope, reader, permutations, windows, number, offset)
            number, offset = number + 1, 0

    def locate(self, scope: Scope, row: int) -> Position:
        windows = self._windows(scope)
        number, offset, size = 0, row, windows.first
        while size < windows.rows and offset >= size:
            number, offset, size = number + 1, offset - size, 2 * size
        if size >= windows.rows:
            number, offset = number + offset // windows.rows, offset % windows.rows
        start = self.input.locate(_input_scope(scope, windows), row - offset)
        return [windows.listed(), number, start, offset]

    def _windows(self, scope: Scope) -> WindowSizes:
        return self.op.windows(scope.order, scope.share, scope.lanes)

    def _in_memory(
        self,
        scope: Scope,
        reader: StreamReader,
        permutations: "_Permutations",
        windows: WindowSizes,
        number: int,
        offset: int,
    ) -> Stream:
        """One window. It is a generator of its own, so that its rows are freed when it ends."""
        run, order, start = scope.run, scope.order, reader.look(1).before(0)
        rows = reader.take(windows.rows_of(number)).rows
        rows = permutations.shuffled(rows, number, windows)[offset:]
        parts, size = iter([rows]), len(rows)
        if order.by_bytes and run.workers.count and size:
            if scope.own_slots == (0, 1) and not self.op.properties.grouped:
                parts = in_parts(run, rows)
            coming = windows.rows_of(number + 1)
            if permutations.worth_preparing(coming) and reader.fill(1):
                permutations.prepare(number + 1, coming)
            parts = _reading_ahead(scope, parts, Size(size, rows[:1].nbytes), reader, coming)
        for rows in parts:
            yield numbered(rows, windows.listed(), number, start, first=offset)
            offset += len(rows)

    def _on_disk(
        self,
        scope: Scope,
        reader: StreamReader,
        key: int,
        windows: WindowSizes,
        first: int,
        offset: int,
    ) -> Stream:
        """All windows. The next is written while one is read, so that the stream never pauses."""
        run, coming = scope.run, None
        keep = None if self.op.properties.grouped else partial(run.budget.store, self.op.spill)

        def begin(number: int) -> DiskWindow:
            rows = windows.rows_of(number)
            return DiskWindow(run, reader, derive(key, number), rows, windows.part_rows, keep)

        for number in count(first):
            if coming is None and not reader.available(1):
                return
            window, coming = coming or begin(number), None
            for rows in window.parts(offset):
                yield numbered(rows, windows.listed(), number, window.start, first=offset)
                offset += len(rows)
                if run.workers.count and reader.fill(windows.part_rows + 1) > windows.part_rows:
                    (coming := coming or begin(number + 1)).grow()
            offset = 0


def _input_scope(scope: Scope, windows: WindowSizes) -> Scope:
    return replace(
        scope,
        scatter=windows.scatter,
        fragment_bytes=windows.fragment_bytes,
        window_rows=windows.rows / scope.share,
        own_slots=(0, 1) if windows.part_rows else scope.own_slots,
    )


class _Permutations:
    """Permutes a shuffle's windows.

    Drawing the permutation of a long window would keep all workers waiting, so one draws it ahead.
    """

    def __init__(self, scope: Scope, key: int) -> None:
        self._run, self._order, self._key = scope.run, scope.order, key
        self._ahead: dict[tuple[int, int], Future[tuple[Indices, Slots]]] = {}

    def worth_preparing(self, size: int) -> bool:
        return _LEAST_DRAWN_AHEAD <= size < self._run.budget.spare / _DRAWING_BYTES_A_ROW

    def prepare(self, number: int, size: int) -> None:
        draw = partial(stratified, derive(self._key, number), size, self._order)
        self._ahead = {(number, size): self._run.submit(draw)}

    def shuffled(self, rows: RowRefs, number: int, windows: WindowSizes) -> RowRefs:
        key, unread = derive(self._key, number), rows.slot.any()
        if self._order.by_bytes and (unread or len(rows) == windows.rows):
            ahead = self._ahead.pop((number, len(rows)), None)
            places, slots = result_of(ahead) if ahead else stratified(key, len(rows), self._order)
            return replace(rows[by_slot(rows.slot)[places]], slot=slots) if unread else rows[places]
        places = permutation(key, len(rows))
        if unread:  # Rows move only among the places of their own slot, so slots still take turns.
            grouped = places[np.argsort(rows.slot[places], kind="stable")]
            places[np.argsort(rows.slot, kind="stable")] = grouped
        return rows[places]


def _reading_ahead(
    scope: Scope, parts: Iterator[RowRefs], window: Size, reader: StreamReader, coming: int
) -> Iterator[RowRefs]:
    """The window in slices. Between them, it reads as much of the next window as fits in memory.

    `coming` is the number of rows in that next window.
    """
    size, row_bytes = int(window.rows), window.row_bytes
    slices = max(1, min(_SLICES, size, int(size * row_bytes) // _LEAST_SLICE_BYTES))
    step, done, begun = max(1, -(-size // slices)), 0, 0
    for part in parts:
        for start in range(0, len(part), step):
            yield part[start : start + step]
            done += min(step, len(part) - start)
            wanted = coming * done // size
            if done < size and scope.run.budget.spare > 2 * (wanted - begun) * row_bytes:
                for rows in reader.ahead(begun, wanted):
                    _unread_in(rows, *scope.own_slots).prefetch()
                    begun += len(rows)


def _unread_in(rows: RowRefs, low: float, high: float) -> RowRefs:
    """The rows that have not been read, and whose slots lie in this part of all slots."""
    if (low, high) == (0, 1):
        return rows if rows.slot.all() else rows[np.flatnonzero(rows.slot)]
    return rows[np.flatnonzero((rows.slot > low * LAST_SLOT) & (rows.slot <= high * LAST_SLOT))]
