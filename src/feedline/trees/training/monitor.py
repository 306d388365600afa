"""What the caller's process keeps of a run: the last checkpoint, and the progress bar."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from feedline.errors import StateError
from feedline.order.hashing import derive
from feedline.plan.logical import Op
from feedline.plan.passes import WithOrder, asked_order, fuse_transforms, order_of, with_order
from feedline.trees.model import Model, read_model, write_model
from feedline.trees.training.job import TrainingJob

_WITHOUT_EFFECT_ON_TREES = ("nthread", "device", "verbosity")


def run_identity(job: TrainingJob) -> dict[str, str]:
    """All that must be the same for a checkpoint to be this run's. Rounds may be raised.

    Checkpoints store it. So its keys, the fields of `Roles` and the text of the steps must stay.
    """
    params = {k: v for k, v in job.plan.params.items() if k not in _WITHOUT_EFFECT_ON_TREES}
    identity = {"params": repr(sorted(params.items())), "evals": repr(list(job.data)[1:])}
    identity |= {role: repr(value) for role, value in asdict(job.roles).items()}
    identity["the first round"] = str(job.plan.first)
    for name, data in job.data.items():
        ops = fuse_transforms(_without_order(data)).walk() if isinstance(data, Op) else ()
        steps = [op.describe() if op.inputs else str(op.identity().signature) for op in ops]
        identity[f"the digest of {name or 'the training data'}"] = f"{derive(*steps):016x}"
        if isinstance(data, Op) and (order := order_of(data)).by_bytes:
            identity[_order_key(name)] = str(order.version)
    return identity


def in_checkpoint_order(job: TrainingJob, path: Path | None) -> TrainingJob:
    """A run keeps the order of rows that it began in. A checkpoint names any but the first."""
    if path is None or not path.exists():
        return job
    found, data = read_model("train", path)[1], dict(job.data)
    for name, each in data.items():
        if isinstance(each, Op) and not asked_order(each) and _order_key(name) not in found:
            data[name] = with_order(each, 1)
    return replace(job, data=data)


def _order_key(name: str | None) -> str:
    return f"the order of {name or 'the training data'}"


def _without_order(op: Op) -> Op:
    """A run that began before orders had versions goes on under `with_order(1)`."""
    if isinstance(op, WithOrder) and op.order.version == 1:
        return _without_order(op.input)
    return op.rewritten(_without_order)


class Monitor:
    """`identity` describes the run, so that another run's checkpoint is never taken for its own."""

    def __init__(self, path: Path | None, identity: Mapping[str, str], start: Model | None) -> None:
        self._path, self._identity = path, identity
        self._bar: bars.Progress | None = None
        self.latest = start
        if path is not None and path.exists():
            self.latest, found = read_model("train", path)
            if changed := [k for k in {**identity, **found} if found.get(k) != identity.get(k)]:
                was = f"{changed[0]} was {found.get(changed[0])} and is {identity.get(changed[0])}"
                raise StateError(
                    f"train: {path} is not this run's checkpoint: "
                    f"{was if found else 'it is a saved model'}. Give another path, or pass "
                    "start_from=fl.trees.Model.load(path) to go on from it all the same."
                )

    @contextmanager
    def progress_bar(self, rounds: int, wanted: bool | None) -> Iterator[None]:
        if not (sys.stderr.isatty() if wanted is None else wanted):
            yield
            return
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.fields[scores]}", markup=False),
            console=Console(stderr=True),
        )
        self._bar.add_task("Reading", total=rounds, start=False, scores="")
        with self._bar:
            yield

    def round(self, done: int, scores: Mapping[str, float]) -> None:
        if self._bar is not None:
            text = "  ".join(f"{name} {score:.5g}" for name, score in scores.items())
            (task,) = self._bar.task_ids
            self._bar.start_task(task)
            self._bar.update(task, completed=done, description="Training", scores=text)

    def checkpoint(self, model: Model) -> None:
        self.latest = model
        if self._path is not None:
            write_model("train", self._path, model, self._identity)
