"""Guards against the habits that users bring from PyTorch's DataLoader.

They pass its arguments to a Loader, which then says what to use instead. Or they put a Loader
inside a DataLoader, or hand it to Accelerate, which must not repeat rows or shard them again.
"""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from feedline.distributed.ranks import dataloader_worker
from feedline.errors import ArgumentError, warn

P = ParamSpec("P")

_ON_THE_DEVICE = 'Pass device="cuda", which copies through pinned memory while the model works.'
_IN_PLACE_OF = {
    "dataset": "Pass fl.source(dataset) as the first argument.",
    "shuffle": "Call shuffle() on the pipeline, as in fl.source(dataset).shuffle(), or else leave "
    "it out.",
    "sampler": "The pipeline decides the order, and the Loader gives each rank its rows. Call "
    "shuffle() for a random order, resample(weights=...) or resample(balance=...) for a weighted "
    "one, and batch_by(key, size) for buckets.",
    "batch_sampler": "Make the batches in the pipeline with batch_by(key, size) or "
    "batch_by_length(column, max_total), and pass batch_size=None.",
    "num_workers": "Pass workers=, or leave it out to use the CPUs. Workers are threads, unless "
    'executor="processes".',
    "collate_fn": "Pass collate=, which gets a list of dicts. With fl.source(dataset, raw=True) it "
    "gets the dataset's own items, as collate_fn did.",
    "pin_memory": _ON_THE_DEVICE,
    "pin_memory_device": _ON_THE_DEVICE,
    "drop_last": 'Pass last="drop", or leave it out to keep a short last batch.',
    "timeout": "Pass warn_after=, for a warning that names the step and the row that hang.",
    "worker_init_fn": 'With executor="processes" the global generators are seeded for each row. '
    "Open files and connections in the dataset, on first use.",
    "multiprocessing_context": 'Pass executor="processes", or a concurrent.futures.Executor.',
    "generator": "Pass seed=, the same on all ranks.",
    "prefetch_factor": 'Batches are made ahead within a budget of bytes: pass memory="2GB".',
    "persistent_workers": "Leave it out: workers stay from one epoch to the next.",
    "in_order": "Leave it out: batches always come in order.",
}


class _UnknownArgumentError(ArgumentError, TypeError):
    """It is a `TypeError` too, as Python raises for any other unknown argument."""


def refusing_dataloader_arguments(init: Callable[P, None]) -> Callable[P, None]:
    """A decorator, since `**others` in the signature would hide misspellings from type checkers."""

    @wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        if names := [name for name in kwargs if name in _IN_PLACE_OF]:
            lines = (f"Loader takes no {name}. {_IN_PLACE_OF[name]}" for name in names)
            raise _UnknownArgumentError("\n".join(lines))
        init(*args, **kwargs)

    return checked


class WrapperGuard:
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
    """A DataLoader indexes all but an `IterableDataset`. To inherit from it would import torch."""
    if (data := sys.modules.get("torch.utils.data")) is not None:
        data.IterableDataset.register(loader_type)


def _called_from(module: str) -> bool:
    frame = inspect.currentframe() if module in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None
