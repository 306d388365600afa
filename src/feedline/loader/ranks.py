"""Finding this process's data-parallel rank."""

import os
import sys
from typing import Any

from feedline.core.errors import ArgumentError, check_int


def check_ranks(rank: int | None, world_size: int | None, group: Any) -> None:
    if (rank is None) != (world_size is None) and (rank, world_size) != (None, 1):
        raise ArgumentError(
            f"rank is {rank!r} and world_size is {world_size!r}. Give both, or neither."
        )
    if world_size is not None:
        if group is not None:
            raise ArgumentError("Give either group, or rank and world_size.")
        if check_int("rank", rank or 0, least=0) >= check_int("world_size", world_size, least=1):
            raise ArgumentError(f"rank must be below world_size={world_size}, but it is {rank}.")


def find_ranks(rank: int | None, world_size: int | None, group: Any) -> tuple[int, int]:
    """The rank and the world size. A framework counts only if the program has imported it."""
    if world_size is not None:
        return int(rank or 0), int(world_size)
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        if (rank := distributed.get_rank(group)) < 0:
            raise ArgumentError("This process is not a member of group.")
        return rank, distributed.get_world_size(group)
    if group is not None:
        raise ArgumentError("group is given, but torch.distributed is not initialised.")
    # Ray Train, torchrun and Accelerate all set these.
    found = [os.environ.get(name) for name in ("RANK", "WORLD_SIZE")]
    if found[1] is None or found == [None, "1"]:
        return 0, 1
    if not all(value and value.isdigit() for value in found):
        raise ArgumentError(
            f"The environment has RANK={found[0]} and WORLD_SIZE={found[1]}. Set both to "
            "integers, or pass rank and world_size."
        )
    rank, world_size = (int(value or 0) for value in found)
    check_ranks(rank, world_size, None)
    return rank, world_size
