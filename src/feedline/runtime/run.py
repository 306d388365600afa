"""One run of a plan. Operators ask it for workers and memory, and never start a thread."""

import atexit
import copy
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterator
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from feedline.data.block import Block
from feedline.data.origin import Origins
from feedline.data.refs import RowRefs
from feedline.data.stream import Stream, StreamReader
from feedline.data.transform import Chain, RowError
from feedline.errors import ArgumentError, DataError, FeedlineError
from feedline.runtime import prefetch, task
from feedline.runtime.budget import Budget, Limits
from feedline.runtime.evaluate import Evaluated, evaluate, task_cost
from feedline.runtime.gather import join
from feedline.runtime.metrics import Metrics, traffic
from feedline.runtime.pools import Task, may_join
from feedline.runtime.prefetch import (
    InFlight,
    MakeTask,
    Preloads,
    S,
    SpanMap,
    TaskEstimate,
    TaskSizes,
    chunk_sizes,
)
from feedline.runtime.processes import seconds_queued
from feedline.runtime.task import Watchdog
from feedline.runtime.workers import ExecutorChoice, Workers, check_workers

T = TypeVar("T")
C = TypeVar("C")

_FILES_A_TASK = 64


@dataclass(frozen=True)
class RunOptions:
    """The settings that change how a plan runs, and never its rows."""

    executor: ExecutorChoice = "threads"
    workers: int | None = None
    memory: int | None = None
    spill: str | None = None
    warn_after: float | None = 30.0

    def __post_init__(self) -> None:
        check_workers(self.executor, self.workers)
        seconds = self.warn_after
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise ArgumentError(f"warn_after must be seconds above 0, or None, not {seconds!r}.")


class InCaller(partial[T]):
    """Work for `Run.read_ahead` that must start in this process."""


class Run:
    """The tasks, the memory budget and the metrics of one execution of a plan.

    Stopping a run ends its work, but leaves the workers for the next run.
    """

    sizes = TaskSizes()

    def __init__(
        self,
        workers: Workers,
        options: RunOptions,
        metrics: Metrics | None = None,
        *,
        trace: bool = False,
        stop_others: Callable[[], None] = lambda: None,
    ) -> None:
        """`stop_others` stops the runs that share the workers, before those are abandoned."""
        self.workers, self.options, self.metrics = workers, options, metrics or Metrics()
        self.budget = Budget(Limits.of(options.memory, workers.tasks), options.spill, self.metrics)
        self.stopping = threading.Event()
        self.watchdog = Watchdog(options.warn_after, self.metrics.origins.places)
        # Over a network even a small task takes a while. On this machine, long tasks would leave
        # workers idle at the end of a pass.
        if workers.io_bound or options.executor not in ("threads", "processes"):
            self.sizes = replace(self.sizes, task_seconds=10 * self.sizes.task_seconds)
        if workers.io_bound:  # Each row is a file, whose size those before it do not foretell.
            self.sizes = replace(self.sizes, task_rows=min(self.sizes.task_rows, _FILES_A_TASK))
        max_bytes = min(self.sizes.max_bytes, self.budget.limits.tasks / 4)
        self.sizes = replace(self.sizes, max_bytes=max_bytes)
        self._estimates: dict[Hashable, TaskEstimate] = {}
        self._preloads = Preloads(self.budget.limits.readers)
        self._trace, self._stop_others = trace, stop_others
        self._bad_rows: defaultdict[str, set[Hashable]] = defaultdict(set)
        """For each step that has `max_errors`, the `RowError.identity` of each bad row."""
        self._open: set[Future[Any]] = set()
        self._readers: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._lock = threading.RLock()
        _live.add(self)

    def stop(self) -> None:
        """Cancel the run's tasks, wait a little for those that have begun, and free its memory."""
        self.stopping.set()
        with self._lock:
            running = [future for future in list(self._open) if not future.cancel()]
        if not may_join():
            return
        if self.watchdog.wait(lambda timeout: not wait(running, timeout).not_done):
            # Stored errors hold them in cycles, and connections must not wait for the collector.
            with self._lock:
                readers = list(self._readers)
            for reader in readers:
                reader.close()
        else:
            self._open.clear()
            self._stop_others()
            self.workers.abandon()
        self.budget.close()

    def unmetered(self) -> "Run":
        """A twin of this run that stops with it, but leaves no trace in the stats."""
        twin = copy.copy(self)
        twin.metrics, twin._bad_rows = Metrics(), defaultdict(set)
        return twin

    def in_context(self, work: Callable[[], T]) -> T:
        """Call `work` in this run's context, so it learns of a stop and the watchdog sees it."""
        stopping, watchdog = task.stopping.set(self.stopping), task.watchdog.set(self.watchdog)
        files = task.files_in_use.set(self.workers.files_in_use)
        counts = traffic.set(self.metrics.traffic)
        try:
            return work()
        finally:
            task.stopping.reset(stopping)
            task.watchdog.reset(watchdog)
            task.files_in_use.reset(files)
            traffic.reset(counts)

    def each_in_context(self, items: Iterator[T]) -> Iterator[T]:
        """Advance an iterator in this context, for a caller that runs the operators itself."""
        while taken := self.in_context(lambda: list(islice(items, 1))):
            yield taken.pop()

    def submit(self, work: Callable[[], T], *, io_bound: bool = False) -> Future[T]:
        """Run `work` on a thread of this process. `io_bound` work mostly waits for a network."""
        with self._lock:
            if self.stopping.is_set():
                raise CancelledError
            future = self.workers.submit(partial(self.in_context, work), io_bound=io_bound)
            self._open.add(future)
        future.add_done_callback(self._open.discard)
        return future

    def submit_read(self, work: Callable[[], T], *, io_bound: bool = False) -> Future[T]:
        """`submit`, for work that the stats count as reading."""
        return self.submit(partial(self._read, work, io_bound), io_bound=io_bound)

    def preload(self, work: Callable[[], None], nbytes: float, *, io_bound: bool) -> None:
        """Start a read that stores its own result, and holds `nbytes` while it runs."""
        if io_bound:
            self._preloads.put(Task(work, nbytes), partial(self.submit_read, io_bound=True))
        else:
            self.submit_read(work)

    def _read(self, work: Callable[[], T], io_bound: bool) -> T:
        # Waiting for a network or for a file's lock is not work. Waiting for a process is, but only
        # while it works on this task.
        clock = time.thread_time if io_bound or self.workers.in_process else _time_unless_queued
        start = clock()
        try:
            return work()
        finally:
            self.metrics.meter("read", seconds=clock() - start)

    def map_spans(
        self,
        stream: Stream,
        make_task: MakeTask[S],
        *,
        share: float,
        unit: int = 1,
        spare: int = 0,
        work: Hashable = None,
    ) -> Iterator[S]:
        """Cut the stream into spans, and run a task for each, several at a time.

        Results come in order. Every span but the last is a multiple of `unit` rows, and is followed
        by at least `spare` rows. `share` is the caller's fraction of the budget for tasks. Calls
        that give the same key as `work` learn from each other how large a task should be.
        """
        estimate = TaskEstimate(self.sizes.first_task_rows)
        if work is not None and self.sizes.remembered:
            estimate = self._estimates.setdefault(work, estimate)
        # More and smaller ones were slower: each task holds the GIL for about as long.
        tasks = max(1, 2 * self.workers.tasks)
        # Under the default budget, large steps must not leave CPUs idle.
        exempt = 1 if self.options.memory else self.workers.count
        limit = InFlight(tasks, self.budget.limits.tasks * share, exempt)
        mapped = SpanMap(self.submit, make_task, self.sizes, limit, unit, spare)
        return mapped.results(StreamReader(stream), estimate)

    def read_ahead(
        self,
        chunks: Callable[[Iterator[int]], Iterator[Callable[[], C]]],
        finish: Callable[[C], T],
        *,
        share: float,
        io_bound: bool,
    ) -> Iterator[T]:
        """Read a file's chunks in the background, and parse them on the workers.

        `chunks` gets an iterator of sizes, and yields a function for each chunk that parses it.
        That may run in another process. `finish` gets each parsed chunk, in this one.
        """
        allowance = self.budget.limits.tasks * share
        depth = int(max(1, min(2 * self.workers.tasks, allowance / (2 * self.sizes.chunk_bytes))))
        # The chunk in use is a block, which the budget has counted, unless it waits for a CPU.
        reader = chunks(chunk_sizes(self.sizes, allowance / (depth + io_bound)))
        if isinstance(reader, Generator):
            with self._lock:
                self._readers.add(reader)

        def parse(chunk: Callable[[], C]) -> T:
            here = isinstance(chunk, InCaller)
            return finish(chunk() if here else self.workers.compute(_call, (), chunk))

        def parse_on_a_cpu(chunk: Callable[[], C]) -> T:
            return self.submit_read(partial(parse, chunk)).result()

        submit = partial(self.submit_read, io_bound=io_bound)
        return prefetch.read_ahead(submit, reader, parse_on_a_cpu if io_bound else parse, depth)

    def evaluate(self, rows: RowRefs, chain: Chain = (), *, defer: bool = False) -> Evaluated:
        """Pass rows through their pending transforms and then `chain`. For use within a task.

        With `defer`, the transforms that can wait stay pending.
        """
        return evaluate(self.workers, self.metrics, rows, chain, defer=defer)

    def gather(self, rows: RowRefs) -> Block:
        """The rows after their pending transforms, as a single block. For use within a task."""
        return join(self.ready(rows))

    def ready(self, rows: RowRefs) -> RowRefs:
        """The rows after their pending transforms. It raises if one fails. For use in a task."""
        result = self.evaluate(rows)
        if result.events and (cost := task_cost.get()):
            cost.max_bytes = cost.max_media_bytes = np.inf  # What is counted must not run again.
        if error := self.settle(result)[1]:
            raise error
        return result.rows

    def settle(self, result: Evaluated) -> tuple[int, FeedlineError | None]:
        """Count a result's events and apply `on_error` to its bad rows.

        It returns how many of the rows may be used, and the error to raise after them, if any.
        """
        for (step, event), rows in result.events.items():
            self.metrics.count(step, event, rows)
        for row_error in result.row_errors:
            if error := self.report(row_error):
                return int(np.searchsorted(result.parents, row_error.row)), error
        return len(result.rows), None

    def report(self, row_error: RowError) -> FeedlineError | None:
        """Count a bad row. It returns the error to raise, or None if `on_error` lets it pass.

        A row that comes again, in another pass or as another draw, adds nothing to `max_errors`.
        """
        policy = row_error.policy
        bad_rows = self._bad_rows[policy.account]
        if policy.max_errors is not None:
            bad_rows.add(row_error.identity)
        if policy.on_error == "raise":
            advice = policy.remedy
        elif policy.max_errors is not None and len(bad_rows) > policy.max_errors:
            advice = f"That is more bad rows than max_errors={policy.max_errors} allows."
        else:
            self.metrics.log_error(row_error)
            return None
        error = DataError(f"{self.metrics.messages([row_error])[0]} {advice}".rstrip())
        error.__cause__ = row_error.cause
        return error

    def combine(self, first: Origins, members: Callable[[int], Origins]) -> Origins:
        """Origins for rows that were each made from several. `members(i)` gives those of row `i`.

        Only a run that traces rows keeps the members. In any other, a row has the origin in
        `first`.
        """
        return self.metrics.origins.joined(first, members) if self._trace else first


def _time_unless_queued() -> float:
    return time.perf_counter() - seconds_queued.get()


def _call(_: tuple[()], chunk: Callable[[], T]) -> T:
    return chunk()


_live: "weakref.WeakSet[Run]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live.clear)


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is still inside native code can crash the interpreter as it exits."""
    for run in list(_live):
        run.stop()
