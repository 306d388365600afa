"""Rows by reference: what lets a shuffle or a mix reorder rows without touching their data.

A `RowRefs` is a sequence of rows, each of which points into a `LazyBlock`. Such a block may be in
memory, in a spill file, or not read yet. With each block go the transforms that its rows have yet
to pass, which are called pending.

Operations that decide the order only index and join these references. Data is read, copied and
transformed when a task finally asks for it, and only for the rows that it asks for. So a decode
that is written before a shuffle runs after it, and a rank leaves the other ranks' rows unread.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.transform import Chain
from feedline.errors import ArgumentError
from feedline.order.hashing import Hashes
from feedline.order.indices import Indices, by_key, inverse, is_run, ramps

_serials = count()


class LazyBlock(ABC):
    """A block that may not have been read or built yet, or that lies in a spill file.

    A subclass sets `row_bytes` and implements `take`. The other methods are optional shortcuts.
    """

    row_bytes: float
    """The mean size of a row: measured if the rows have been read, else as the source states it."""
    unrequested = False
    """Whether `prefetch` has anything left to do."""

    @abstractmethod
    def take(self, index: Indices) -> Block:
        """The rows at `index`, in that order. Several workers may call this at once."""

    def take_apart(self, index: Indices) -> Sequence[tuple[Block, Indices | slice]]:
        """Like `take`, but rows whose columns differ in type come in separate blocks.

        Each block comes with the places in `index` that its rows belong to.
        """
        return [(self.take(index), slice(None))]

    def prefetch(self, index: Indices) -> None:  # noqa: B027
        """Start to read these rows in the background, and return at once."""

    def preload(self, work: Callable[[], object]) -> None:  # noqa: B027
        """Run `work`, which takes rows of this block, in the background. This is only a hint."""

    def whole(self) -> Block | None:
        """The whole block, if it can be had without a copy."""
        return None

    def only(self, columns: frozenset[str], rows: int) -> "LazyBlock | None":
        """A block of only these columns, if that is far less to read for this many `rows`."""
        return None

    def uncopied(self, columns: frozenset[str]) -> "LazyBlock":
        """The same rows, in which these columns may be read-only views and not copies.

        That is safe for a transform that names the columns in `Transform.consumes`.
        """
        return self

    def keys(self, index: Indices) -> Hashes | None:
        """The `Origins.keys` of these rows, if every rank knows them without reading."""
        return None


class InMemory(LazyBlock):
    """A block that is at hand."""

    def __init__(self, block: Block) -> None:
        self.block, self.row_bytes = block, block.nbytes / max(1, len(block))

    def take(self, index: Indices) -> Block:
        if is_run(index):
            return self.block.slice(int(index[0]), int(index[-1]) + 1)
        return self.block.take(index)

    def whole(self) -> Block:
        return self.block

    def keys(self, index: Indices) -> Hashes:
        return self.block.origins.keys[index]


class BlockRef(NamedTuple):
    """A lazy block, and the transforms that its rows have yet to pass."""

    lazy: LazyBlock
    pending: Chain


@dataclass(frozen=True, slots=True)
class RowRefs:
    """A sequence of rows, each given as a block's serial number and an index into that block.

    Row `i` is row `index[i]` of the block `blocks[serial[i]]`. Indexing and joining work on these
    small arrays, and never on data. A block stays alive for as long as `blocks` names it.
    """

    blocks: Mapping[int, BlockRef]
    serial: Indices
    index: Indices
    slot: NDArray[np.uint16]
    """Each row's interleave slot. Unread rows of one slot are cheap to read together, so they go to
    one rank where possible. It is 0 for a row that any rank can take at the same cost."""
    source: NDArray[np.uint16] | None = None
    """Which source of a mix each row came from, if a later step has asked for that."""

    @classmethod
    def of(cls, lazy: LazyBlock, index: Indices, pending: Chain = (), slot: int = 0) -> "RowRefs":
        """References to the rows `index` of one block."""
        serial, size = next(_serials), len(index)
        blocks = {serial: BlockRef(lazy, pending)}
        return cls(blocks, np.full(size, serial), index, np.full(size, slot, np.uint16))

    @classmethod
    def in_memory(cls, block: Block, pending: Chain = ()) -> "RowRefs":
        """All rows of a block, for use within a task. To keep rows longer, use `Budget.hold`."""
        return cls.of(InMemory(block), np.arange(len(block)), pending)

    @classmethod
    def concat(cls, parts: Sequence["RowRefs"]) -> "RowRefs":
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return cls({}, np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint16))
        blocks: dict[int, BlockRef] = {}
        for rows in parts:
            blocks.update(rows.blocks)
        sources = [rows.source for rows in parts if rows.source is not None]
        return cls(
            blocks,
            np.concatenate([rows.serial for rows in parts]),
            np.concatenate([rows.index for rows in parts]),
            np.concatenate([rows.slot for rows in parts]),
            np.concatenate(sources) if len(sources) == len(parts) else None,
        )

    @classmethod
    def merge(cls, parts: Sequence["RowRefs"], places: Sequence[Indices]) -> "RowRefs":
        """`concat`, with each row moved to its place. Each place must be given exactly once."""
        return cls.concat(parts)[inverse(np.concatenate(places))]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Indices | slice) -> "RowRefs":
        source = None if self.source is None else self.source[which]
        if isinstance(which, slice):
            serial, index, slot = self.serial[which], self.index[which], self.slot[which]
        else:  # Faster than `[]`.
            serial, index = self.serial.take(which), self.index.take(which)
            slot = self.slot.take(which)
        return RowRefs(self.blocks, serial, index, slot, source)

    def made_of(self, rows: "RowRefs", parents: Indices | slice = slice(None)) -> "RowRefs":
        """These rows, each with the mix source of its parent among `rows`."""
        return self if rows.source is None else replace(self, source=rows.source[parents])

    def then(self, chain: Chain) -> "RowRefs":
        """The same rows, with more transforms to pass."""
        return self.with_blocks(lambda ref: BlockRef(ref.lazy, ref.pending + chain))

    def with_blocks(self, change: Callable[[BlockRef], BlockRef]) -> "RowRefs":
        blocks = {serial: change(ref) for serial, ref in self.blocks.items()}
        return RowRefs(blocks, self.serial, self.index, self.slot, self.source)

    def wrapped(self, wrap: Callable[[LazyBlock, Indices], LazyBlock]) -> "RowRefs":
        """The same rows, in a new lazy block for each old one. They lose their slots and sources.

        `wrap` gets an old block and the places in this sequence that point into it. It returns a
        block that has a row for each of those places.
        """
        groups = self.by_block()
        parts = [
            RowRefs.of(wrap(ref.lazy, places), np.arange(len(places)), ref.pending)
            for ref, places in groups
        ]
        return RowRefs.merge(parts, [places for _, places in groups])

    def pruned(self) -> "RowRefs":
        """The same rows, without the blocks that none points into, so that those can be freed."""
        blocks = {serial: self.blocks[serial] for serial in np.unique(self.serial).tolist()}
        return RowRefs(blocks, self.serial, self.index, self.slot, self.source)

    def by_block(self) -> list[tuple[BlockRef, Indices]]:
        """Each block that rows point into, with the places of those rows in this sequence."""
        if len(self.blocks) == 1 and len(self):
            return [(next(iter(self.blocks.values())), np.arange(len(self)))]
        return [(self.blocks[serial], places) for serial, places in by_key(self.serial)]

    def taken(self) -> Iterator[tuple[Block, Indices]]:
        """The data before its pending transforms, a block at a time, with its rows' places."""
        for ref, places in self.by_block():
            yield ref.lazy.take(self.index[places]), places

    def prefetch(self) -> None:
        if any(ref.lazy.unrequested for ref in self.blocks.values()):
            for ref, places in self.by_block():
                if ref.lazy.unrequested:
                    ref.lazy.prefetch(self.index[places])

    def keys(self) -> Hashes:
        """Each row's `Origins.keys`, for a digest. It is 0 if some ranks may not have read it."""
        keys = np.zeros(len(self), np.uint64)
        if not self.slot.all():
            for ref, places in self.by_block():
                if (known := ref.lazy.keys(self.index[places])) is not None:
                    keys[places] = known
            keys[self.slot > 0] = 0
        return keys

    def fitting(self, nbytes: float) -> tuple[int, float]:
        """How many of the first rows fit into `nbytes`, and about how many bytes those take."""
        sizes = [ref.lazy.row_bytes for ref in self.blocks.values()]
        largest = max(sizes, default=0)
        if largest <= 2 * min(sizes, default=0):
            rows = len(self) if largest * len(self) <= nbytes else int(max(0, nbytes // largest))
            return rows, largest * rows
        serials = np.fromiter(self.blocks, np.int64, len(sizes))
        order = np.argsort(serials)
        ends = np.cumsum(np.array(sizes)[order][np.searchsorted(serials[order], self.serial)])
        rows = int(np.searchsorted(ends, nbytes, "right"))
        return rows, float(ends[rows - 1]) if rows else 0.0

    @property
    def nbytes(self) -> float:
        return self.fitting(np.inf)[1]


class Groups(LazyBlock):
    """A block in which each row stands for a group of rows, such as one batch of `batch_by`.

    Group `i` is `rows[edges[i] : edges[i + 1]]`.
    """

    def __init__(self, rows: RowRefs, edges: Indices) -> None:
        self.rows, self.edges, self.row_bytes = rows, edges, rows.nbytes / (len(edges) - 1)

    def take(self, index: Indices) -> Block:
        raise ArgumentError(
            "Only a Loader and rows() can take the groups of batch_by_length or batch_by. "
            "Put that step at the end of the pipeline."
        )

    def keys(self, index: Indices) -> Hashes:
        return self.rows[self.edges[index]].keys()

    def members(self, index: Indices) -> tuple[RowRefs, Indices]:
        """The rows of these groups, end to end, and the size of each group."""
        starts = self.edges[index]
        sizes = self.edges[index + 1] - starts
        return self.rows[np.repeat(starts, sizes) + ramps(sizes)], sizes


def ungrouped(groups: RowRefs) -> tuple[RowRefs, Indices]:
    """The rows of the groups that `groups` refers to, end to end, and the size of each group."""
    sizes = np.empty(len(groups), np.int64)
    members, owners = [], [sizes[:0]]
    for ref, places in groups.by_block():
        rows, sizes[places] = cast(Groups, ref.lazy).members(groups.index[places])
        members.append(rows.then(ref.pending))
        owners.append(np.repeat(places, sizes[places]))
    return RowRefs.concat(members)[np.argsort(np.concatenate(owners), kind="stable")], sizes
