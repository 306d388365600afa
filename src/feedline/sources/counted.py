"""Files whose fragments have known numbers of rows, under `OrderSpec.by_bytes`.

Their order is arithmetic on those numbers, and nothing is read until rows are asked for. Fragments
are permuted and laid end to end. A shard is an equal part of that, and a slot is one of a shard.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.schema import Projection
from feedline.data.stream import Position, Stream, numbered
from feedline.order.hashing import derive, permutation
from feedline.order.indices import Indices
from feedline.order.slots import slots_of
from feedline.order.spec import OrderSpec
from feedline.plan.physical import Scope
from feedline.sources.files import Files
from feedline.sources.interleave import interleave, shares

_SPAN_CHUNKS = 32


class Fragments(NamedTuple):
    """Each is the rows `start:stop` of the fragment that has this `number` in its `file`."""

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
        """Those that lie between each two edges, when they are laid end to end."""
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
    """A position is `[group, row in the group]`."""

    counted = scatters = shards_by_bytes = True

    @abstractmethod
    def all_fragments(self, order: OrderSpec) -> Fragments:
        """In the order of the files."""

    @abstractmethod
    def blocks(
        self, scope: Scope, needed: Projection, file: int, number: int, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        """These rows of a fragment, as blocks that have not been read yet, with their lengths."""

    def groups(self, scope: Scope, first: int = 0) -> Iterator[Fragments]:
        """The shard's fragments, in groups that are read one after another, from `first` on."""
        if not first:
            fragments, (shard, shards) = self.all_fragments(scope.order), scope.shard
            fragments = permuted(scope, fragments, 0)
            yield from fragments.between([fragments.rows * n // shards for n in (shard, shard + 1)])

    def locate(self, scope: Scope, row: int) -> Position:
        for group, fragments in enumerate(self.groups(scope)):
            if row < fragments.rows:
                return [group, row]
            row -= fragments.rows
        raise AssertionError("the row does not exist")

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        first, row = position or (0, 0)
        needed, span_bytes = self.needed(projection), _SPAN_CHUNKS * scope.run.sizes.chunk_bytes
        for group, fragments in enumerate(self.groups(scope, first), first):
            count = slot_count(scope.order, scope.share, scope.shard[1], fragments)
            count = count if scope.scatter else 1
            # Slots are equal to within a row, and `row` rows have gone to them in turn.
            ends = np.cumsum(sizes := shares(fragments.rows, count))
            edges = np.stack([ends - sizes + shares(row, count), ends], axis=1).reshape(-1)
            slots = (slots_of(np.arange(count), count) * scope.scatter).tolist()
            parts = zip(fragments.between(edges.tolist())[::2], slots, strict=True)
            streams = [self._slot(scope, needed, *each) for each in parts]
            for span in streams[0] if count == 1 else interleave(streams, row % count, span_bytes):
                yield numbered(span.rows, group, first=row)
                row += len(span.rows)
            row = 0

    def _slot(self, scope: Scope, needed: Projection, fragments: Fragments, slot: int) -> Stream:
        for file, number, start, stop in zip(*(map(int, a) for a in fragments[:4]), strict=True):
            for lazy, length in self.blocks(scope, needed, file, number, range(start, stop)):
                yield numbered(RowRefs.of(lazy, np.arange(length), slot=slot))


def permuted(scope: Scope, fragments: Fragments, group: int) -> Fragments:
    """Those that have rows, in random order if a shuffle follows."""
    filled = np.flatnonzero(fragments.stop > fragments.start)
    key = derive(scope.pass_seed, scope.order.fragments_key, group)
    return fragments.take(filled[permutation(key, len(filled))] if scope.scatter else filled)


def slot_count(order: OrderSpec, share: float, shards: int, fragments: Fragments) -> int:
    """A fragment that two slots share is read twice, so a slot should have several."""
    count, few = len(fragments.file), order.few_table_slots
    useful = max(count // order.table_fragments_a_slot, min(count, few) if shards == 1 else 1)
    resident = max(1, fragments.resident)
    for_few, for_many = (
        int(nbytes * share / resident)
        for nbytes in (order.few_table_slots_bytes, order.many_table_slots_bytes)
    )
    most = max(1, min(order.max_slots, useful, max(min(for_few, few), for_many)))
    return most - most % order.table_slots_multiple or most
