"""Running a golden case, and putting its rows in the short form in which they are recorded."""

import hashlib
import json
import warnings
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

import feedline as fl

RECORDED = Path(__file__).with_name("recorded")
SEGMENTS = 4


def in_released_order(pipeline):
    """Every pipeline that must give the released rows without a released state passes here."""
    return pipeline.with_order(1) if hasattr(pipeline, "with_order") else pipeline


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text("utf-8"))


@dataclass(frozen=True)
class Case:
    build: Callable
    """From the `Inputs` to a pipeline."""
    batch: int | None = 64
    steps: int | None = None
    """The most steps that are taken of an epoch."""
    later_steps: int | None = 4
    """The same for the epochs after the first. None is as many as `steps`."""
    epochs: int = 2
    saves: tuple = ((0, 7),)
    """The epochs, and the steps within them, after which a state is saved."""
    follow: int | None = None
    """The most steps that a resumed run takes. By default it goes on into the next epoch."""
    world: int = 1
    resumed_world: int | None = None
    options: dict = field(default_factory=dict)
    """For the Loader."""
    after: "Case | None" = None
    """The run starts from the last state that this other case saves."""


class Job:
    """The loaders of all ranks, in step."""

    def __init__(self, loaders):
        self.loaders = loaders

    def steps(self, most):
        return islice(zip(*self.loaders, strict=True), most)

    def state(self):
        states = json.loads(json.dumps([loader.state_dict() for loader in self.loaders]))
        return states if self.loaders[0].lanes > 1 else states[0]


@contextmanager
def started(case, inputs, state=None, *, world=None, ordered=True):
    """A released state must bring its order with it, so it is also loaded without `ordered`."""
    world = world or case.world
    batch = case.batch and case.batch * case.world // world
    options = {"seed": 7, "workers": 0} | case.options
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=fl.FeedlineWarning))
        pipeline = in_released_order(case.build(inputs)) if ordered else case.build(inputs)
        loaders = [
            stack.enter_context(fl.Loader(pipeline, batch, rank=rank, world_size=world, **options))
            for rank in range(world)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        yield Job(loaders)


def run(case, inputs, start=None, *, ordered=True):
    """A summary of each epoch, and the states that were saved on the way."""
    epochs, states = [], []
    with started(case, inputs, start, ordered=ordered) as job:
        for epoch in range(case.epochs):
            for loader in job.loaders if epoch else ():
                loader.set_epoch(epoch)
            steps = []
            for step in job.steps((epoch and case.later_steps) or case.steps):
                steps.append(step)
                if (epoch, len(steps)) in case.saves:
                    states.append(job.state())
            epochs.append(summary(steps))
    return epochs, states


def start_of(case, inputs):
    """The state that a case starts from, as this version saves it."""
    return case.after and run(case.after, inputs, start_of(case.after, inputs))[1][-1]


def resume(case, inputs, state, *, ordered=True):
    with started(case, inputs, state, world=case.resumed_world, ordered=ordered) as job:
        most = case.follow or case.steps
        steps = list(job.steps(most))
        if most is None:
            steps += job.steps(3)
    return summary(steps)


def summary(steps):
    """Each step is a batch for each rank. The digests are of equal parts of the steps."""
    edges = [len(steps) * n // SEGMENTS for n in range(SEGMENTS + 1)]
    first = next(iter(steps[0][0].values()))
    return {
        "steps": len(steps),
        "first": np.ravel(first)[:5].tolist(),
        "digests": " ".join(digest(steps[edges[n] : edges[n + 1]]) for n in range(SEGMENTS)),
    }


def digest(steps):
    hashed = hashlib.sha256()
    for batch in (batch for step in steps for batch in step):
        for name, values in sorted(batch.items()):
            array = np.asarray(values)
            hashed.update(f"{name}{array.shape}".encode())
            whole = array.dtype.kind in "biu"
            hashed.update(array.astype("<i8").tobytes() if whole else repr(array.tolist()).encode())
    return hashed.hexdigest()[:10]


def record(case, inputs):
    start = start_of(case, inputs)
    epochs, states = run(case, inputs, start)
    assert len(states) == len(case.saves), "an epoch ends before its state is saved"
    resumed = [resume(case, inputs, state) for state in states]
    return {"epochs": epochs, "resumed": resumed, "start": start, "states": states}


def check(case, inputs, expected):
    """The rows, and the rows that follow a state of the release and a state of this version."""
    epochs, states = run(case, inputs, start_of(case, inputs))
    assert epochs == expected["epochs"]
    if case.after:
        assert run(case, inputs, expected["start"], ordered=False)[0] == expected["epochs"]
    for released, new, rows in zip(expected["states"], states, expected["resumed"], strict=True):
        assert resume(case, inputs, released, ordered=False) == rows
        assert resume(case, inputs, new) == rows


def shares(build, inputs):
    """The ids that each of three workers gets for its matrix. They take no equal steps."""
    pipeline = build(inputs).map_batches(lambda batch: batch | {"x": batch["id"]}, rowwise=True)
    options = {"label": "id", "seed": 7, "workers": 0, "world_size": 3}
    matrices = [fl.trees.matrix(in_released_order(pipeline), rank=r, **options) for r in range(3)]
    return [digest([[{"id": matrix.get_label().astype(int)}]]) for matrix in matrices]
