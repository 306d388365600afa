"""One run of a pipeline: the `Runtime` that its nodes work with."""

import copy
import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from feedline.core import process
from feedline.core.block import Block
from feedline.core.errors import FeedlineError
from feedline.core.origin import Origins
from feedline.core.rows import Rows
from feedline.core.runtime import Evaluated, Places, Plan, S
from feedline.core.stream import Reader
from feedline.core.transform import Chain, Fault
from feedline.engine import fusion, prefetch
from feedline.engine.ledger import JOINED, Ledger
from feedline.engine.workers import Workers, on_own_thread

T = TypeVar("T")

_MEMORY_A_SLOT = 64 << 20
_FILES_A_TASK = 64


class Run:
    """Stopping a run ends its work, and leaves the workers for the next one."""

    grain = prefetch.Grain()

    def __init__(
        self, pool: Workers, ledger: Ledger, memory: float | None = None, *, trace: bool = False
    ) -> None:
        self.workers = pool.slots
        self.memory = memory or _MEMORY_A_SLOT * max(2, pool.slots)
        # Under the default limit, large steps must not leave CPUs idle.
        self._always = 1 if memory else max(1, pool.count)
        self.stopping = threading.Event()
        self.chunk_bytes = self.grain.chunk_bytes
        if pool.patient:
            self.grain = replace(self.grain, task_seconds=10 * self.grain.task_seconds)
        if pool.waits:  # Each row is a file, whose size those before it do not foretell.
            rows = min(self.grain.task_rows, _FILES_A_TASK)
            self.grain = replace(self.grain, task_rows=rows, by_span=True)
        self._pool, self._ledger, self._trace = pool, ledger, trace
        self._errors: Counter[str] = Counter()
        self._open: set[Future[Any]] = set()
        self._readers: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._lock = threading.RLock()

    def stop(self) -> None:
        self.stopping.set()
        with self._lock:
            running = [future for future in list(self._open) if not future.cancel()]
        if not on_own_thread():
            wait(running)
            # Stored errors hold them in cycles, and connections must not wait for the collector.
            with self._lock:
                readers = list(self._readers)
            for reader in readers:
                reader.close()

    def unaccounted(self) -> "Run":
        """The same run, which stops with this one, but leaves no trace in the stats."""
        twin = copy.copy(self)
        twin._ledger, twin._errors = Ledger(), Counter()
        return twin

    def submit(self, work: Callable[..., T], *args: Any, remote: bool = False) -> Future[T]:
        return self._start(partial(self._reading, partial(work, *args), remote), remote=remote)

    def _reading(self, work: Callable[[], T], remote: bool) -> T:
        # Waiting for a network or for a file's lock is not work. Waiting for a process is.
        clock = time.thread_time if remote or self._pool.in_process else time.perf_counter
        start = clock()
        try:
            return work()
        finally:
            self.meter("read", seconds=clock() - start)

    def _start(self, work: Callable[[], T], *, remote: bool = False) -> Future[T]:
        with self._lock:
            if self.stopping.is_set():
                raise CancelledError
            future = self._pool.submit(self._as_own, work, remote=remote)
            self._open.add(future)
        future.add_done_callback(self._open.discard)
        return future

    def _as_own(self, work: Callable[[], T]) -> T:
        token = process.stopping.set(self.stopping)
        try:
            return work()
        finally:
            process.stopping.reset(token)

    def evaluate(self, rows: Rows, chain: Chain = (), *, defer: bool = False) -> Evaluated:
        return fusion.evaluate(self._pool, self._ledger, rows, chain, defer=defer)

    def gather(self, rows: Rows) -> Block:
        if cost := fusion.task_cost.get():
            cost.most_bytes = math.inf  # What is counted here must not be run again.
        result = self.evaluate(rows)
        _, error = self.settle(result)
        if error is not None:
            raise error
        return fusion.join(result.rows)

    def ahead(
        self,
        reader: Reader,
        plan: Plan[S],
        *,
        share: float,
        unit: int = 1,
        spare: int = 0,
    ) -> Iterator[S]:
        # Enough that workers do not run dry while an arranger lays out its next window.
        tasks = max(1, 2 * self.workers, 4 * self._pool.count)
        room = prefetch.Room(tasks, self.memory * share, self._always)
        return prefetch.ahead(self._start, reader, plan, self.grain, room, unit=unit, spare=spare)

    def read_ahead(
        self,
        chunks: Callable[[Iterator[int]], Iterator[Callable[[], T]]],
        *,
        share: float,
        remote: bool,
    ) -> Iterator[T]:
        allowance = self.memory * share
        depth = max(1, min(2 * self.workers, int(allowance // (2 * self.grain.chunk_bytes))))
        sizes = prefetch.chunk_sizes(self.grain, allowance / (depth + 1))
        parse = partial(self._parse, remote)
        reader = chunks(sizes)
        if isinstance(reader, Generator):
            with self._lock:
                self._readers.add(reader)
        return prefetch.ReadAhead(self, reader, parse, depth=depth, remote=remote)

    def _parse(self, remote: bool, chunk: Callable[[], T]) -> T:
        parse: Callable[[], T] = partial(self._pool.compute, _call, (), chunk)
        # There are many more fetching threads than CPUs to parse on.
        return self.submit(parse).result() if remote else parse()

    def register(self, source: Places) -> int:
        return self._ledger.register(source)

    def settle(self, result: Evaluated) -> tuple[int, FeedlineError | None]:
        for (step, event), rows in result.tally.items():
            self.count(step, event, rows)
        for fault in result.faults:
            if error := self.report(fault):
                return int(np.searchsorted(result.parents, fault.row)), error
        return len(result.rows), None

    def report(self, fault: Fault) -> FeedlineError | None:
        return self._ledger.report(fault, self._errors)

    def count(self, step: str, event: str, rows: int) -> None:
        self._ledger.count(step, event, rows)

    def meter(self, step: str, *, rows: int = 0, nbytes: int = 0, seconds: float = 0) -> None:
        self._ledger.meter(step, rows, nbytes, seconds)

    def combine(self, first: Origins, members: Callable[[int], Origins]) -> Origins:
        if not self._trace:
            return first
        with self._lock:
            start = len(self._ledger.members)
            self._ledger.members += map(members, range(len(first)))
        return first.relocated(JOINED, np.arange(start, start + len(first)))


def _call(_: tuple[()], chunk: Callable[[], T]) -> T:
    return chunk()
