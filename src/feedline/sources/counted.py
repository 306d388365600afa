"""The order of files whose fragments have known numbers of rows, under `OrderSpec.by_bytes`.

That order is arithmetic on those numbers, so nothing is read until rows are asked for. The
fragments are permuted and laid end to end. A shard is an equal part of that run of rows, and an
interleave slot is an equal part of a shard.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.schema import Projection
from feedline.data.stream import Position, Stream, numbered
from feedline.ops.interleave import interleave, shares
from feedline.order.hashing import derive, permutation, scramble
from feedline.order.indices import Indices, ramps
from feedline.order.slots import Slots, slots_of
from feedline.order.spec import OrderSpec
from feedline.plan.physical import Scope
from feedline.plan.read import Window
from feedline.sources.files import Files

_SPAN_CHUNKS = 32


class Fragments(NamedTuple):
    """Many fragments as arrays: the rows `start:stop` of fragment `number` of `file`."""

    file: Indices
    number: Indices
    start: Indices
    stop: Indices
    resident: int
    """The most bytes that one of them holds while it is being read."""

    @property
    def rows(self) -> int:
        return int((self.stop - self.start).sum())

    def take(self, which: Indices) -> "Fragments":
        arrays = (self.file[which], self.number[which], self.start[which], self.stop[which])
        return Fragments(*arrays, self.resident)

    def between(self, edges: Sequence[int]) -> list["Fragments"]:
        """Lay the fragments end to end, and give the part between each two of these rows."""
        ends, parts = np.cumsum(self.stop - self.start), []
        for low, high in pairwise(edges):
            first, last = np.searchsorted(ends, low, "right"), np.searchsorted(ends, high)
            part = self.take(np.arange(first, last + 1 if low < high else first))
            if low < high:
                part.start[0] = part.stop[0] - (ends[first] - low)
                part.stop[-1] -= ends[last] - high
            parts.append(part)
        return parts


class CountedFiles(Files):
    """Files that state their rows. A position is `[group, row in the group]`."""

    counted = scatters = shards_by_bytes = True

    @abstractmethod
    def all_fragments(self, order: OrderSpec) -> Fragments:
        """Every fragment, in the order of the files."""

    @abstractmethod
    def blocks(
        self, scope: Scope, needed: Projection, file: int, number: int, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        """These rows of a fragment, as blocks that have not been read yet, with their lengths."""

    def blocks_of(
        self, scope: Scope, needed: Projection, fragments: Fragments
    ) -> Iterator[tuple[LazyBlock, int]]:
        for file, number, start, stop in zip(*(map(int, a) for a in fragments[:4]), strict=True):
            yield from self.blocks(scope, needed, file, number, range(start, stop))

    def groups(self, scope: Scope, first: int = 0) -> Iterator[Fragments]:
        """The shard's fragments, in groups that are read one after another, from `first` on."""
        if not first:
            yield in_shard(scope, permuted(scope, self.all_fragments(scope.order), 0))

    def reach(self, order: OrderSpec, window: Window) -> float:
        fragments = self.all_fragments(order)
        return window.reach(len(fragments.file), slot_count(order, window.share, 1, fragments))

    def locate(self, scope: Scope, row: int) -> Position:
        for group, fragments in enumerate(self.groups(scope)):
            if row < fragments.rows:
                return [group, row]
            row -= fragments.rows
        raise AssertionError("the row does not exist")

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        first, row = position or (0, 0)
        needed = self.needed(projection)
        span_bytes = _SPAN_CHUNKS * scope.run.sizes.chunk_bytes * scope.ranks
        for group, fragments in enumerate(self.groups(scope, first), first):
            count = slot_count(scope.order, scope.share, scope.shard[1], fragments)
            count = count if scope.scatter else 1
            # Slots are equal to within a row, and `row` rows have gone to them in turn.
            parts = fragments.between([0, *np.cumsum(shares(fragments.rows, count)).tolist()])
            streams = [
                self.slot(scope, needed, parts[slot], (slot, count), given)
                for slot, given in enumerate(shares(row, count).tolist())
            ]
            for span in streams[0] if count == 1 else interleave(streams, row % count, span_bytes):
                yield numbered(span.rows, group, first=row)
                row += len(span.rows)
            row = 0

    def slot(
        self,
        scope: Scope,
        needed: Projection,
        fragments: Fragments,
        slot: tuple[int, int],
        row: int,
    ) -> Stream:
        """The rows of one interleave slot, from `row` on. `slot` is `(number, count)`.

        Each row gets a number that decides which rank takes it (see `order/slots.py`). One window's
        worth of rows is spread over this slot's range of numbers, a fragment at a time. So ranks
        that share the range get whole fragments of their own, or random rows of a large one.
        """
        ends = np.cumsum(sizes := fragments.stop - fragments.start)
        period = max(1, int(min(fragments.rows, scope.window_rows * scope.share / slot[1])))
        key = derive(scope.pass_seed, scope.order.rows_key)

        def slots(rows: Indices) -> Slots:
            """A function, so that its arrays are freed while the generator waits."""
            first, last = ends.searchsorted(rows[[0, -1]], "right")
            which = first if first == last else ends.searchsorted(rows, "right")
            drawn = scramble(key, rows) % sizes[which].astype(np.uint64)
            places = (ends[which] - 1 - drawn.view(np.int64)) % period
            return slots_of(slot[0] * period + places, slot[1] * period)

        (rest,) = fragments.between([row, fragments.rows])
        for lazy, length in self.blocks_of(scope, needed, rest):
            refs = RowRefs.of(lazy, np.arange(length))
            if scope.scatter:
                refs.slot[:] = slots(refs.index + row)
            row += length
            yield numbered(refs)


class CutToWindow(CountedFiles):
    """Files that can be entered at many rows, so that a shuffle's window decides the fragments."""

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def fragments_for(self, order: OrderSpec, window_rows: float) -> Fragments:
        """The largest fragments of which a window of `window_rows` still holds many.

        `window_rows` is 0 if no shuffle follows.
        """

    def groups(self, scope: Scope, first: int = 0) -> Iterator[Fragments]:
        if not first:
            fragments = self.fragments_for(scope.order, scope.window_rows * scope.scatter)
            yield in_shard(scope, permuted(scope, fragments, 0))

    def reach(self, order: OrderSpec, window: Window) -> float:
        fragments = self.fragments_for(order, window.part * self.count() / window.share)
        return window.reach(len(fragments.file), slot_count(order, window.share, 1, fragments))


def in_shard(scope: Scope, fragments: Fragments) -> Fragments:
    """The scope's equal part of the fragments' rows."""
    shard, shards = scope.shard
    return fragments.between([fragments.rows * n // shards for n in (shard, shard + 1)])[0]


def permuted(scope: Scope, fragments: Fragments, group: int) -> Fragments:
    """The fragments that have rows, in random order if a shuffle follows."""
    filled = np.flatnonzero(fragments.stop > fragments.start)
    key = derive(scope.pass_seed, scope.order.fragments_key, group)
    return fragments.take(filled[permutation(key, len(filled))] if scope.scatter else filled)


def cut_fragments(fragments: Indices, least: Indices, most: int) -> Indices:
    """Cut each fragment into equal pieces of up to `most` rows, but of no fewer than its `least`.

    `fragments` has the four arrays of `Fragments` as its rows. One whose `least` is 0 stays whole.
    """
    rows = fragments[3] - fragments[2]
    counts = np.minimum(-(-rows // max(1, most)), rows // np.maximum(1, least)) * (least > 0)
    counts = np.maximum(1, counts)
    file, number, start, rows, count = np.repeat([*fragments[:3], rows, counts], counts, axis=1)
    edges = (start + rows * (ramps(counts) + end) // count for end in (0, 1))
    return np.stack([file, number, *edges])


def slot_count(order: OrderSpec, share: float, shards: int, fragments: Fragments) -> int:
    """How many interleave slots read the fragments, within what open readers may hold.

    A fragment that two slots share is read twice, so each slot should have several fragments.
    """
    count, few = len(fragments.file), order.few_table_slots
    useful = max(count // order.table_fragments_a_slot, min(count, few) if shards == 1 else 1)
    resident = max(1, fragments.resident)
    for_few, for_many = (
        int(nbytes * share / resident)
        for nbytes in (order.few_table_slots_bytes, order.many_table_slots_bytes)
    )
    most = max(1, min(order.max_slots, useful, max(min(for_few, few), for_many)))
    if most < few and not order.by_bytes:
        return most
    return most - most % order.table_slots_multiple or most
