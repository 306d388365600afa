"""Finding this process's data-parallel rank, and which rows of a step go to it."""

import math
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ArgumentError, check_rank
from feedline.order.indices import Indices, inverse
from feedline.order.slots import by_slot

_LOST = ...
"""Stands for a group that could not be pickled."""


@dataclass(frozen=True)
class Ranks:
    """Finds the rank, from the user's arguments or else from a framework or the environment.

    A framework is asked only if the program has already imported it.
    """

    rank: int | None = None
    world_size: int | None = None
    group: Any = None
    """A process group, or a `DeviceMesh` of the data-parallel dimensions."""
    inherited: tuple[int, int] | None = None
    """The rank and world size in the process that pickled this, for a DataLoader's worker."""

    def __post_init__(self) -> None:
        rank, world_size = self.rank, self.world_size
        if (rank is None) != (world_size is None) and (rank, world_size) != (None, 1):
            raise ArgumentError(
                f"rank is {rank!r} and world_size is {world_size!r}. Give both, or neither."
            )
        if world_size is not None:
            if self.group is not None:
                raise ArgumentError("Give either group, or rank and world_size.")
            check_rank(rank or 0, world_size)

    @property
    def given(self) -> bool:
        return self.world_size is not None

    def find(self) -> tuple[int, int]:
        """The rank and the world size."""
        if self.world_size is not None:
            return int(self.rank or 0), int(self.world_size)
        if self.inherited is not None and dataloader_worker() is not None:
            return self.inherited
        if self.group is _LOST:
            raise ArgumentError("group does not survive pickling. Make the Loader on each rank.")
        return _from_torch(self.group) or _from_ray_train() or _from_environment()

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker has no process group, and would take itself for the only rank.
        found = self.inherited if self.group is _LOST else _from_torch(self.group)
        return Ranks, (self.rank, self.world_size, None if self.group is None else _LOST, found)


def dataloader_worker() -> Any:
    """PyTorch's description of this process, if it is a worker of a DataLoader."""
    data = sys.modules.get("torch.utils.data")
    return None if data is None else data.get_worker_info()


def _from_torch(group: Any) -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        if group is not None:
            raise ArgumentError("group is given, but torch.distributed is not initialized.")
        return None
    if hasattr(group, "get_coordinate"):
        if (place := group.get_coordinate()) is not None:
            return int(np.ravel_multi_index(place, group.shape)), int(group.size())
    elif isinstance(group, distributed.ProcessGroup | None):
        return distributed.get_rank(group), distributed.get_world_size(group)
    elif group != distributed.GroupMember.NON_GROUP_MEMBER:
        raise ArgumentError(f"group must be a ProcessGroup or a DeviceMesh, but it is {group!r}.")
    raise ArgumentError("This process is not a member of group.")


def _from_ray_train() -> tuple[int, int] | None:
    """Ray Train must be asked, since only its TorchTrainer sets up a group and the environment."""
    if (train := sys.modules.get("ray.train")) is None:
        return None
    try:
        context = train.get_context()
        return int(context.get_world_rank()), int(context.get_world_size())
    except (RuntimeError, TypeError):  # This is no training function.
        return None


def _from_environment() -> tuple[int, int]:
    found = [os.environ.get(name) for name in ("RANK", "WORLD_SIZE")]
    if found[1] is None or found == [None, "1"]:
        return 0, 1
    if not all(value and value.isdigit() for value in found):
        raise ArgumentError(
            f"The environment has RANK={found[0]} and WORLD_SIZE={found[1]}. Set both to "
            "integers, or pass rank and world_size."
        )
    rank, world_size = (int(value or 0) for value in found)
    check_rank(rank, world_size)
    return rank, world_size


@dataclass(frozen=True)
class RankSlice:
    """Chooses one rank's rows from each step. Saved states rely on this choice."""

    batch_size: int
    rank: int
    world_size: int
    last: str
    by_range: bool = False
    """Whether the rank gets one range of the slots, as under `OrderSpec.by_bytes`."""

    @property
    def ranks(self) -> tuple[int, int]:
        return self.rank, self.world_size

    @property
    def slots(self) -> tuple[float, float]:
        """The range of slots that it gets under `by_range`, as fractions."""
        return self.rank / self.world_size, (self.rank + 1) / self.world_size

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.world_size

    def of_whole(self, slots: NDArray[np.uint16]) -> Indices:
        """The indices of this rank's rows in full steps. `slots` has a line for each step."""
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
        """The indices of this rank's rows in a short last step.

        It also returns the indices of the rows that it repeats to fill its batch, and a count for
        the stats.
        """
        mine = np.sort(np.array_split(self._by_slot(slots[None])[0], self.world_size)[self.rank])
        missing = (self.batch_size if self.last == "pad" else max(1, len(mine))) - len(mine)
        filler = np.resize(mine if len(mine) else [self.rank % len(slots)], missing)
        event = "padded" if self.last == "pad" else "repeated"
        return mine, filler.astype(np.int64), {("last", event): missing}

    def _by_slot(self, slots: NDArray[np.uint16]) -> Indices:
        """The indices of each step's rows, in the order in which ranks get them.

        Without `by_range`, rank `r` gets the slots `r`, `r + world_size` and so on, as far as equal
        shares allow.
        """
        if self.world_size == 1 or not slots.any():
            return np.broadcast_to(np.arange(slots.shape[1]), slots.shape)
        if self.by_range:
            return by_slot(slots)
        turns = inverse(self._in_turn(int(slots.max()) + 1)).astype(np.uint16)
        return np.argsort(turns[slots], axis=1, kind="stable")

    def _in_turn(self, slots: int) -> Indices:
        return np.argsort(np.arange(slots) % self.world_size, kind="stable")

    def lanes(self, count: int) -> list[int]:
        """The lanes that this rank's share comes from, at whichever row a step starts."""
        if self.by_range:
            first, beyond = (count * rank / self.world_size for rank in (self.rank, self.rank + 1))
            mine = listed_lanes(count, self.step_rows)[math.floor(first) : math.ceil(beyond)]
            return sorted(mine.tolist())
        order = self._in_turn(count)
        each, more = divmod(self.step_rows, count)
        low, own = self.rank * self.batch_size, np.zeros(count, bool)
        for first in range(count if more else 1):
            sizes = each + ((order - first) % count < more)
            ends = np.cumsum(sizes)
            own |= (sizes > 0) & (ends > low) & (ends - sizes < low + self.batch_size)
        return sorted(order[own].tolist())


def listed_lanes(count: int, step_rows: int) -> Indices:
    """The lanes in the order in which ranks get their rows, under `OrderSpec.by_bytes`.

    The list follows the cycles of `lane -> (lane + step_rows) % count`. Wherever a step starts, the
    first `k` lanes then hold `k * step_rows / count` of its rows, rounded up or down. So a rank's
    range of rows lies in the same range of lanes at every step.
    """
    cycle, turn = np.divmod(np.arange(count), count // math.gcd(count, step_rows))
    lanes: Indices = (cycle + turn * step_rows) % count
    return lanes


ROW_BY_ROW = RankSlice(1, 0, 1, "keep")
