"""Rows by reference.

Arrangers never touch data. They reorder `Rows`, each of which points into a `Part`, and a part
remembers the transforms that its rows have yet to pass. Data is read, copied and transformed when
somebody finally asks for it, and only for the rows asked for. That one device defers row-wise
work past shuffles and mixes, and lets a rank leave other ranks' rows unread.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from feedline.core.block import Block
from feedline.core.errors import ArgumentError
from feedline.core.order import Indices, by_key, ramps
from feedline.core.transform import Chain

_serials = count()


class Cargo(Protocol):
    """The data of a part, which need not have been read or built yet."""

    def request(self, index: Indices) -> None:
        """Start to get these rows ready. Returns at once."""

    def take(self, index: Indices) -> Block:
        """These rows, in this order. Called by workers, several at a time."""


class Whole(ABC):
    """Cargo that is one block, once it has been read."""

    @abstractmethod
    def whole(self) -> Block: ...


@dataclass(frozen=True, slots=True)
class Ready(Whole):
    """Cargo that is in memory."""

    block: Block

    def whole(self) -> Block:
        return self.block

    def request(self, index: Indices) -> None:
        pass

    def take(self, index: Indices) -> Block:
        if is_run(index):
            return self.block.slice(int(index[0]), int(index[-1]) + 1)
        return self.block.take(index)


@dataclass(frozen=True, slots=True)
class Part:
    cargo: Cargo
    pending: Chain = ()


@dataclass(frozen=True, slots=True)
class Rows:
    """A sequence of rows, each given as a part's serial number and an index into that part."""

    parts: Mapping[int, Part]
    serial: Indices
    index: Indices
    strand: NDArray[np.uint16]
    """Rows of one strand are cheap to read together. It is 0 where reading is already done."""

    @classmethod
    def of(cls, cargo: Cargo, index: Indices, pending: Chain = (), strand: int = 0) -> "Rows":
        serial, size = next(_serials), len(index)
        parts = {serial: Part(cargo, pending)}
        return cls(parts, np.full(size, serial), index, np.full(size, strand, np.uint16))

    @classmethod
    def ready(cls, block: Block, pending: Chain = ()) -> "Rows":
        return cls.of(Ready(block), np.arange(len(block)), pending)

    @classmethod
    def concat(cls, pieces: Sequence["Rows"]) -> "Rows":
        if len(pieces) == 1:
            return pieces[0]
        if not pieces:
            return cls({}, np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint16))
        parts: dict[int, Part] = {}
        for rows in pieces:
            parts.update(rows.parts)
        return cls(
            parts,
            np.concatenate([rows.serial for rows in pieces]),
            np.concatenate([rows.index for rows in pieces]),
            np.concatenate([rows.strand for rows in pieces]),
        )

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Indices | slice) -> "Rows":
        if isinstance(which, slice):
            return Rows(self.parts, self.serial[which], self.index[which], self.strand[which])
        serial, index = self.serial.take(which), self.index.take(which)  # Faster than `[]`.
        return Rows(self.parts, serial, index, self.strand.take(which))

    def then(self, chain: Chain) -> "Rows":
        """The same rows, with more transforms to pass."""
        if not chain:
            return self
        parts = {key: Part(part.cargo, part.pending + chain) for key, part in self.parts.items()}
        return Rows(parts, self.serial, self.index, self.strand)

    def by_part(self) -> list[tuple[Part, Indices]]:
        """Each part that is pointed into, with the places in this sequence that do so."""
        if len(self.parts) == 1 and len(self):
            return [(next(iter(self.parts.values())), np.arange(len(self)))]
        return [(self.parts[serial], places) for serial, places in by_key(self.serial)]

    def request(self) -> None:
        for part, places in self.by_part():
            part.cargo.request(self.index[places])


@dataclass(frozen=True, slots=True)
class Groups:
    """Cargo each of whose rows stands for several: those of `rows` between two `edges`."""

    rows: Rows
    edges: Indices

    def request(self, index: Indices) -> None:
        pass

    def take(self, index: Indices) -> Block:
        raise ArgumentError(
            "batch_by_length: only a Loader and rows() can take its groups. "
            "Put it at the end of the pipeline."
        )


def ungrouped(groups: Rows) -> tuple[Rows, Indices]:
    """The rows of some groups, end to end, and the size of each group."""
    sizes = np.empty(len(groups), np.int64)
    members, owners = [], [sizes[:0]]
    for part, places in groups.by_part():
        cargo = cast(Groups, part.cargo)
        starts = cargo.edges[groups.index[places]]
        sizes[places] = lengths = cargo.edges[groups.index[places] + 1] - starts
        members.append(cargo.rows[np.repeat(starts, lengths) + ramps(lengths)].then(part.pending))
        owners.append(np.repeat(places, lengths))
    return Rows.concat(members)[np.argsort(np.concatenate(owners), kind="stable")], sizes


def is_run(index: Indices) -> bool:
    """Whether the indices count up one by one."""
    size = len(index)
    return (
        size > 0 and index[-1] - index[0] == size - 1 and bool((index[1:] - index[:-1] == 1).all())
    )
