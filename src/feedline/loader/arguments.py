"""Checks of a Loader's arguments, and what it has in place of those of PyTorch's DataLoader."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from feedline.errors import ArgumentError, check_int
from feedline.plan.logical import Op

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
    """Python raises a `TypeError` for any other argument that a function lacks."""


def refusing_dataloader_arguments(init: Callable[P, None]) -> Callable[P, None]:
    """A decorator, since `**others` in the signature would hide misspellings from type checkers."""

    @wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        if names := [name for name in kwargs if name in _IN_PLACE_OF]:
            lines = (f"Loader takes no {name}. {_IN_PLACE_OF[name]}" for name in names)
            raise _UnknownArgumentError("\n".join(lines))
        init(*args, **kwargs)

    return checked


def check_batch_size(op: Op, batch_size: int | None) -> None:
    if not op.properties.grouped:
        check_int("batch_size, without batch_by_length or batch_by,", batch_size, least=1)
    elif batch_size is not None:
        raise ArgumentError(
            f"batch_size is {batch_size!r}, but batch_by or batch_by_length has made the batches. "
            "Pass batch_size=None."
        )
    if any(
        len({below.properties.grouped for below in each.inputs.values()}) > 1 for each in op.walk()
    ):
        raise ArgumentError(
            "Only some of the pipelines that are joined have batch_by_length or batch_by."
        )
