"""The running parts of a loader. They end when it is closed, or when nothing refers to it."""

import os
import re
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

from feedline.core.block import Block
from feedline.core.errors import DataError, check_int
from feedline.core.origin import Origin, Origins
from feedline.engine.deal import Dealer, Delivery
from feedline.engine.feed import Feed
from feedline.engine.ledger import Ledger
from feedline.engine.portion import ROW_BY_ROW
from feedline.engine.run import Run
from feedline.engine.workers import ExecutorChoice, Workers, check_workers
from feedline.loader.course import Course
from feedline.loader.place import Place

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([KMG])(i?)B", re.IGNORECASE)


@dataclass
class _Running:
    """Apart from `Supply`, so that its finalizer can reach them."""

    pool: Workers | None = None
    feed: Feed | None = None

    def stop(self) -> None:
        feed, self.feed = self.feed, None
        if feed is not None:
            feed.close()

    def close(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None:
            pool.interrupt()
        self.stop()
        if pool is not None:
            pool.close()


class Supply:
    def __init__(
        self, executor: ExecutorChoice, workers: int | None, memory: int | str | None, waits: bool
    ) -> None:
        check_workers(executor, workers)
        self.executor = (executor, workers)
        self.ledger = Ledger()
        self.carried: Mapping[str, Any] = {}
        """What the pass in progress leaves for the next."""
        self.waited = self.elapsed = 0.0
        self._began: float | None = None
        self._memory, self._waits = _bytes(memory), waits
        self._running = _Running()
        weakref.finalize(self, self._running.close)
        _supplies.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Supply, (*self.executor, self._memory, self._waits)

    def next(self, course: Course, place: Place) -> Delivery | None:
        """The next step. If nothing is running, that is the one at `place`."""
        asked = time.perf_counter()
        self._began = self._began or asked
        try:
            if self._running.feed is None:
                run = Run(self._pool(), self.ledger, self._memory)
                scope = course.epochs.scope(run, place)
                self.carried = scope.carried
                stream, lend = (
                    course.epochs.open(scope, place),
                    partial(_good_row, run, course, place.epoch),
                )
                deliveries = course.dealer.deliveries(run, stream, lend)
                self._running.feed = Feed(run, deliveries, run.memory / 8)
            return self._running.feed.next()
        except BaseException:
            self.stop()  # After Ctrl-C too: the step in hand may be lost, so start from `place`.
            raise
        finally:
            now = time.perf_counter()
            self.waited, self.elapsed = self.waited + now - asked, now - self._began

    def stop(self) -> None:
        """Drop what was prefetched. The workers stay."""
        self._running.stop()

    def close(self) -> None:
        self._running.close()

    @contextmanager
    def side_run(self) -> Iterator[Run]:
        """A run that leaves no trace in the stats."""
        run = Run(self._pool(), Ledger(), self._memory)
        try:
            yield run
        finally:
            run.stop()

    def one_step(self, course: Course, place: Place) -> Any:
        with self.side_run() as run:
            return _first_batch(run, course, course.dealer, place)

    def origins(self, course: Course, place: Place) -> list[list[Origin]]:
        ledger = Ledger()
        run = Run(self._pool(), ledger, self._memory, trace=True)
        origins = _first_batch(run, course, replace(course.dealer, make=_origins), place)
        return [ledger.origins(origins, row) for row in range(len(origins))]

    def _pool(self) -> Workers:
        if self._running.pool is None:
            self._running.pool = Workers(*self.executor, waits=self._waits)
        return self._running.pool


_supplies: "weakref.WeakSet[Supply]" = weakref.WeakSet()
_inherited: list[object] = []


def _forget_parent() -> None:
    """A forked child has none of its parent's threads, so it must neither use nor end them."""
    for supply in _supplies:
        running = supply._running
        _inherited.append((running.pool, running.feed))
        running.pool = running.feed = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


def _first_batch(run: Run, course: Course, dealer: Dealer, place: Place) -> Any:
    stream = course.epochs.open(course.epochs.scope(run, place), place)
    deliveries = dealer.deliveries(run, stream, partial(_good_row, run, course, place.epoch))
    with closing(Feed(run, deliveries, 0)) as feed:
        if (step := feed.next()) is None:
            raise DataError("The epoch has no batch at this step.")
        return step.batch


def _good_row(run: Run, course: Course, epoch: int) -> Block | None:
    """From anywhere in the epoch, for a rank whose rows from here to the end are all masked."""
    run, start = run.unaccounted(), Place(epoch)
    dealer = replace(course.dealer, portion=ROW_BY_ROW, make=_origins)
    results = dealer.results(run, course.epochs.open(course.epochs.scope(run, start), start))
    return next((result.good_row for result in results if result.good_row), None)


def _origins(block: Block, edges: Sequence[int]) -> list[Origins]:
    return [block.origins[start:stop] for start, stop in pairwise(edges)]


def _bytes(memory: int | str | None) -> int | None:
    if isinstance(memory, str) and (size := _SIZE.fullmatch(memory)):
        unit = (1024 if size[3] else 1000) ** ("KMG".index(size[2].upper()) + 1)
        memory = int(float(size[1]) * unit)
    if memory is None:
        return None
    return check_int('memory, unless it is a size such as "512MB",', memory, least=1)
