"""The running parts of a loader. They end when it is closed, or when nothing refers to it."""

import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

from feedline.data.block import Block
from feedline.data.origin import Origin, Origins
from feedline.distributed.ranks import ROW_BY_ROW
from feedline.distributed.steps import Step, StepBuilder, StepQueue, Steps
from feedline.errors import DataError
from feedline.loader.epochs import PassEnd, Place, RankPlan
from feedline.loader.transform import TRANSFORM, BatchTransform
from feedline.order.hashing import derive
from feedline.plan.physical import Scope
from feedline.runtime.metrics import Metrics
from feedline.runtime.run import Run, RunOptions
from feedline.runtime.workers import Workers


@dataclass
class _Running:
    """It is separate from `RunContext`, whose finalizer must not refer to the context itself."""

    workers: Workers | None = None
    queue: StepQueue | None = None

    def stop(self) -> None:
        queue, self.queue = self.queue, None
        if queue is not None:
            queue.close()

    def close(self) -> None:
        workers, self.workers = self.workers, None
        if workers is not None:
            workers.interrupt()
        self.stop()
        if workers is not None:
            workers.close()


class RunContext:
    """A loader's workers, prefetched steps and metrics. A copy of it starts with none of them."""

    def __init__(self, options: RunOptions, io_bound: bool) -> None:
        self.options, self._io_bound = options, io_bound
        self.metrics = Metrics()
        self.pass_end = PassEnd({}, None)
        self.waited = self.elapsed = 0.0
        self._began: float | None = None
        self._running = _Running()
        weakref.finalize(self, self._running.close)
        _contexts.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return RunContext, (self.options, self._io_bound)

    @property
    def running(self) -> bool:
        return self._running.queue is not None

    def next(self, plan: RankPlan, place: Place) -> Step | None:
        """The next step. If nothing is running, that is the one at `place`."""
        asked = time.perf_counter()
        self._began = self._began or asked
        try:
            if self._running.queue is None:
                run = Run(self._workers(), self.options, self.metrics)
                scope = plan.scope(run, place)
                self.pass_end = PassEnd(scope.carried, scope.totals)
                steps = _steps(plan, plan.builder, scope, place)
                self._running.queue = StepQueue(run, steps, run.budget.limits.tasks / 8)
            return self._running.queue.next()
        finally:
            now = time.perf_counter()
            self.waited, self.elapsed = self.waited + now - asked, now - self._began

    def stop(self) -> None:
        """Drop what was prefetched. The workers stay."""
        self._running.stop()

    def close(self) -> None:
        self._running.close()

    @contextmanager
    def side_run(self, *, trace: bool = False) -> Iterator[Run]:
        """A run that leaves no trace in the stats."""
        run = Run(self._workers(), self.options, trace=trace, stop_others=self._running.stop)
        try:
            yield run
        finally:
            run.stop()

    def one_step(self, plan: RankPlan, place: Place) -> Any:
        with self.side_run() as run:
            return _first_batch(run, plan, plan.builder, place)

    def origins(self, plan: RankPlan, place: Place) -> list[list[Origin]]:
        with self.side_run(trace=True) as run:
            origins = _first_batch(run, plan, replace(plan.builder, collate=_origins), place)
        return run.metrics.origins.origins(origins)

    def _workers(self) -> Workers:
        if self._running.workers is None:
            options = self.options
            self._running.workers = Workers(options.executor, options.workers, self._io_bound)
        return self._running.workers


_contexts: "weakref.WeakSet[RunContext]" = weakref.WeakSet()
_inherited: list[object] = []
"""Keeps a parent's workers from being collected, and so ended, in a forked child."""


def _forget_parent() -> None:
    """A forked child has none of its parent's threads, so it must neither use nor end them."""
    for context in _contexts:
        running = context._running
        _inherited.append((running.workers, running.queue))
        running.workers = running.queue = None
        context.metrics = Metrics()  # One of those threads may have held its lock.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


def _steps(plan: RankPlan, builder: StepBuilder, scope: Scope, place: Place) -> Iterator[Steps]:
    find_good_row = partial(_good_row, scope.run, plan, place.epoch)
    steps = builder.steps(scope.run, partial(plan.open, scope, place), find_good_row)
    if (function := plan.collator.transform) is None:
        return steps
    key = derive(TRANSFORM, plan.seed, plan.pass_of(place), builder.rank_slice.rank)
    transform = BatchTransform(function, plan.collator.send, scope.run, key, builder.flagged)
    return transform.steps(steps, place.in_pass)


def _first_batch(run: Run, plan: RankPlan, builder: StepBuilder, place: Place) -> Any:
    with closing(StepQueue(run, _steps(plan, builder, plan.scope(run, place), place), 0)) as queue:
        if (step := queue.next()) is None:
            raise DataError("The epoch has no batch at this step.")
        return step.batch


def _good_row(run: Run, plan: RankPlan, epoch: int) -> Block | None:
    """A good row from anywhere in the epoch, from which a masked row is filled.

    It is needed by a rank whose rows from here to the end of the epoch are all masked.
    """
    run, start = run.unmetered(), Place(epoch)
    builder = replace(plan.builder, rank_slice=ROW_BY_ROW, collate=_origins)
    results = builder.results(run, plan.open(plan.scope(run, start), start))
    return next((result.good_row for result in results if result.good_row), None)


def _origins(block: Block, edges: Sequence[int]) -> list[Origins]:
    return [block.origins[start:stop] for start, stop in pairwise(edges)]
