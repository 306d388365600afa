"""Which rows of a step go to which rank. Saved states rely on it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline.order.indices import Indices, inverse


@dataclass(frozen=True)
class RankSlice:
    """One rank's part of each step."""

    batch_size: int
    rank: int
    world_size: int
    last: str

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.world_size

    def of_whole(self, slots: NDArray[np.uint16]) -> Indices:
        """This rank's places in whole steps, given as one line of interleave slots a step."""
        steps, width = slots.shape
        if self.world_size == 1:
            return np.arange(steps * width)
        mine = slice(self.rank * self.batch_size, (self.rank + 1) * self.batch_size)
        own = np.sort(self._by_slot(slots)[:, mine], axis=1)
        places: Indices = (own + width * np.arange(steps)[:, None]).reshape(-1)
        return places

    def of_short(
        self, slots: NDArray[np.uint16]
    ) -> tuple[Indices, Indices, dict[tuple[str, str], int]]:
        """This rank's places in a short last step, and the places that it repeats."""
        mine = np.sort(np.array_split(self._by_slot(slots[None])[0], self.world_size)[self.rank])
        missing = (self.batch_size if self.last == "pad" else max(1, len(mine))) - len(mine)
        filler = np.resize(mine if len(mine) else [self.rank % len(slots)], missing)
        event = "padded" if self.last == "pad" else "repeated"
        return mine, filler.astype(np.int64), {("last", event): missing}

    def _by_slot(self, slots: NDArray[np.uint16]) -> Indices:
        """Each step's places in the order in which ranks get them.

        Rank `r` gets the slots `r`, `r + world_size` and so on, as far as equal shares allow.
        """
        if self.world_size == 1 or not slots.any():
            return np.broadcast_to(np.arange(slots.shape[1]), slots.shape)
        turns = inverse(self._in_turn(int(slots.max()) + 1)).astype(np.uint16)
        return np.argsort(turns[slots], axis=1, kind="stable")

    def _in_turn(self, slots: int) -> Indices:
        return np.argsort(np.arange(slots) % self.world_size, kind="stable")

    def lanes(self, count: int) -> list[int]:
        """The lanes that this rank's share comes from, at whichever row a step starts."""
        order = self._in_turn(count)
        each, more = divmod(self.step_rows, count)
        low, own = self.rank * self.batch_size, np.zeros(count, bool)
        for first in range(count if more else 1):
            sizes = each + ((order - first) % count < more)
            ends = np.cumsum(sizes)
            own |= (sizes > 0) & (ends > low) & (ends - sizes < low + self.batch_size)
        return sorted(order[own].tolist())


ROW_BY_ROW = RankSlice(1, 0, 1, "keep")
