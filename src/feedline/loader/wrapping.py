"""A Loader inside PyTorch's DataLoader, or inside Accelerate's, where habit may put it."""

import inspect
import sys
from typing import Any

from feedline.distributed.ranks import dataloader_worker
from feedline.errors import ArgumentError, warn


class Wrapping:
    """Keeps a wrapper from repeating rows, or from sharding them a second time."""

    def __init__(self, loader_type: type, *, ranks_given: bool) -> None:
        self._made_for_worker = ranks_given and dataloader_worker() is not None
        _count_as_iterable_dataset(loader_type)

    def delivers(self, loader: Any) -> bool:
        """Whether this copy of the loader gives the batches. Of several workers, the first does.

        That keeps the batches and their order, and repeats no work. The loader's own threads
        still run in parallel.
        """
        if _called_from("accelerate.data_loader") and loader.world_size > 1:
            raise ArgumentError(
                "Accelerate is about to shard a Loader, which already gives each rank its own "
                "rows. Iterate over the Loader itself, with no DataLoader around it. For "
                "Transformers, use feedline.integrations.transformers.Trainer."
            )
        worker = dataloader_worker()
        if worker is None:
            return True
        if self._made_for_worker:
            if worker.num_workers > 1 and loader.world_size % worker.num_workers:
                raise ArgumentError(
                    f"Each of {worker.num_workers} DataLoader workers made a Loader with "
                    f"world_size={loader.world_size}, so rows would repeat. Make one Loader, "
                    "outside the DataLoader."
                )
            return True
        if worker.id == 0:
            warn(
                "A Loader runs in a DataLoader's worker. Only the first worker gives batches, and "
                "the original Loader does not move: its state_dict() stays behind, and each epoch "
                "needs set_epoch. Iterate over the Loader itself, which has workers of its own."
            )
        return bool(worker.id == 0)


def _count_as_iterable_dataset(loader_type: type) -> None:
    """Inheriting from it would import torch. A DataLoader indexes whatever is not one."""
    if (data := sys.modules.get("torch.utils.data")) is not None:
        data.IterableDataset.register(loader_type)


def _called_from(module: str) -> bool:
    frame = inspect.currentframe() if module in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None
