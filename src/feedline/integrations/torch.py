"""For training loops in plain PyTorch, and for the frameworks that are built on it."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from feedline.errors import ArgumentError, diverged, require
from feedline.integrations.internals import check_internals
from feedline.loader.loader import Loader

require("torch", extra="torch", purpose=__name__)

from torch import distributed  # noqa: E402

JobState: TypeAlias = Mapping[str, Any] | list[Mapping[str, Any]]

_WAIT_SECONDS = 10.0
_SHORT_WAIT_SECONDS = 0.5
"""The wait after some ranks took no part in a checkpoint, since they may never do so."""
_POLL_SECONDS = 0.02

log = logging.getLogger(__name__)


def gather_state(loader: Loader, group: Any = None) -> JobState:
    """Return the state of the whole job, which one rank can save and any number of ranks can load.

    Call it on every rank. With one lane it is `loader.state_dict()`, and sends no message. With
    more, each rank knows only its own lanes, so it gathers the list of all ranks' states.

    Args:
        loader: This rank's Loader.
        group: The process group of those that make the call. It must hold every data-parallel
            rank. None is all processes.
    """
    return gathered(loader, loader.state_dict(), group)


def gathered(loader: Loader, state: Mapping[str, Any], group: Any = None) -> JobState:
    """As `gather_state`, for a state that each rank took earlier, at the same step."""
    if loader.lanes == 1 or loader.world_size == 1:
        return state
    if not distributed.is_initialized():
        raise ArgumentError(
            f"The loader has lanes={loader.lanes}, so the states of all its ranks are needed, but "
            "torch.distributed is not initialized. Save each rank's state_dict() yourself."
        )
    states: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(states, (loader.rank, state), group)
    return list(dict(states).values())  # Tensor-parallel peers hold the same.


def check_digests(loader: Loader, group: Any = None) -> None:
    """Raise a `DataError` on every rank if the ranks' `Loader.digest()` differ.

    Call it on all ranks of `group`, at the same step, before you save. The integrations with
    trainers make this check themselves, at each checkpoint.

    Args:
        loader: This rank's Loader.
        group: The process group to compare. None is all ranks.
    """
    if not _is_distributed():
        return
    found: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(found, (loader.digest(), distributed.get_rank()), group)
    for digest, rank in found:
        if digest != found[0][0]:
            raise diverged(f"rank {found[0][1]} has {found[0][0]}", f"rank {rank} has {digest}")


class Snapshot(NamedTuple):
    """A loader's state and digest, kept where a framework fetches ahead of the model."""

    state: Mapping[str, Any]
    digest: str

    @classmethod
    def of(cls, loader: Loader) -> "Snapshot":
        return cls(loader.state_dict(), loader.digest())


class CheckpointGuard:
    """`check_digests` for a framework, whose users may save on one rank only, or after a crash.

    A collective would then hang, or pair up with another. So the digests go through the process
    group's key-value store, under the name of their step, and a rank waits only so long for the
    others. All ranks must make their guards in the same order, one for each loader of each run.
    """

    _numbers = itertools.count()

    def __init__(self, processes: int) -> None:
        if processes > 1 and not hasattr(distributed.ProcessGroup, "get_group_store"):
            check_internals("torch", distributed, "distributed_c10d._get_default_store")
        self._processes, self._number = processes, next(self._numbers)
        self._checks: Counter[str] = Counter()
        self._differences: dict[str, tuple[str, str]] = {}
        self._complete = True
        """All ranks took part in the last check."""

    def check(self, step: str, digest: str) -> None:
        """Raise if the digests differ. A refused step stays so, as a framework may save again."""
        has_store = _is_distributed() and distributed.get_backend() not in ("mpi", "fake")
        if has_store and self._processes > 1 and step not in self._differences:
            self._compare(step, digest)
        if step in self._differences:
            raise diverged(*self._differences[step])

    def _compare(self, step: str, digest: str) -> None:
        self._checks[step] += 1
        prefix = f"feedline/{self._number}/{step}/{self._checks[step]}"
        store = distributed.PrefixStore(prefix, _default_store())
        mine = f"rank {distributed.get_rank()} has {digest}"
        first = store.compare_set("first", "", mine).decode()
        if not first.endswith(digest):
            store.compare_set("other", "", mine)
        deadline = time.monotonic() + (_WAIT_SECONDS if self._complete else _SHORT_WAIT_SECONDS)
        arrived = store.add("arrived", 1)
        while arrived < self._processes and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            arrived = store.add("arrived", 0)
        if store.check(["other"]):
            self._differences[step] = first, store.get("other").decode()
        elif arrived < self._processes and self._complete:
            log.warning(
                "Only %d of %d ranks are saving at %s, so the others' digests are not compared.",
                arrived,
                self._processes,
                step,
            )
        self._complete = arrived >= self._processes


def _default_store() -> Any:
    if hasattr(distributed.ProcessGroup, "get_group_store"):
        return distributed.group.WORLD.get_group_store()
    return distributed.distributed_c10d._get_default_store()  # torch 2.6 has no public way.


def _is_distributed() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized())


def check_world_size(loader: Loader, world_size: int, framework: str) -> None:
    """Refuse a loader that divides the rows among other ranks than the framework trains on."""
    if loader.world_size != world_size:
        raise ArgumentError(
            f"{framework} trains on {world_size} data-parallel ranks, but the Loader has "
            f"world_size={loader.world_size}. Leave rank and world_size out, or, if the model is "
            "split over ranks, pass those of the data-parallel group."
        )
