"""For training loops in plain PyTorch, and for the frameworks that are built on it."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from feedline.errors import ArgumentError, require
from feedline.loader.loader import Loader

require("torch", extra="torch", purpose=__name__)

from torch import distributed  # noqa: E402

JobState: TypeAlias = Mapping[str, Any] | list[Mapping[str, Any]]


def gather_state(loader: Loader) -> JobState:
    """The state of the whole job, which one rank can save and any number of ranks can load.

    Call it on every rank. With one lane it is `loader.state_dict()`, and sends no message. With
    more, each rank knows only its own lanes, and it is the list of all their states.
    """
    return gathered(loader, loader.state_dict())


def gathered(loader: Loader, state: Mapping[str, Any]) -> JobState:
    """As `gather_state`, for a state that each rank took earlier, at the same step."""
    if loader.lanes == 1 or loader.world_size == 1:
        return state
    if not distributed.is_initialized():
        raise ArgumentError(
            f"The loader has lanes={loader.lanes}, so the states of all its ranks are needed, but "
            "torch.distributed is not initialised. Save each rank's state_dict() yourself."
        )
    states: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(states, (loader.rank, state))
    return list(dict(states).values())  # Tensor-parallel peers hold the same.


def check_shares(loader: Loader, world_size: int, framework: str) -> None:
    """Refuse a loader that divides the rows among other ranks than the framework trains on."""
    if loader.world_size != world_size:
        raise ArgumentError(
            f"{framework} trains on {world_size} data-parallel ranks, but the Loader has "
            f"world_size={loader.world_size}. Leave rank and world_size out, or, if the model is "
            "split over ranks, pass those of the data-parallel group."
        )
