"""The CPU pool of one loader, and the processes or the executor behind it.

All work starts on a thread of this process, which gathers the input. The pure computation in it
goes through `compute`: under the thread executor it runs right there, and under any other the
thread hands it over and waits.
"""

import logging
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa

from feedline.errors import ArgumentError, WorkerError, check_choice, check_int
from feedline.runtime.pools import THREAD_PREFIX, ThreadPool, fulfil, io_pool, may_join
from feedline.runtime.processes import RemoteCaller, start_processes
from feedline.runtime.task import FilesInUse, check_still_wanted, computing

T = TypeVar("T")
ExecutorChoice: TypeAlias = str | Executor

EXECUTORS: dict[str, Callable[[], Executor]] = {}
"""Further executors that can be asked for by name, beside "threads" and "processes"."""

_MOST_WORKERS = 16
_ATTEMPTS = 3
_TASKS_A_CPU_WHILE_FETCHING = 2
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)

log = logging.getLogger(__name__)


def check_workers(executor: ExecutorChoice, workers: int | None) -> None:
    if not isinstance(executor, Executor):
        check_choice("executor", executor, ("threads", "processes", *EXECUTORS))
    if workers is not None:
        check_int("workers", workers, least=0)
    if workers == 0 and executor != "threads":
        raise ArgumentError(
            f"workers=0 runs everything in the calling thread, but executor is {executor!r}. "
            "Leave one of the two out."
        )


def default_workers() -> int:
    """This rank's part of the CPUs that affinity and a container's quota leave the process."""
    import loky

    machine, usable, ranks = os.cpu_count() or 1, loky.cpu_count(), local_ranks()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    # A launcher that pins each rank to CPUs of its own has already divided the machine.
    pinned = usable == allowed <= machine / ranks and "LOCAL_WORLD_SIZE" not in os.environ
    return max(1, min(_MOST_WORKERS, math.ceil(usable if pinned else usable / ranks)))


def local_ranks() -> int:
    for name in _LOCAL_RANKS:
        if (value := os.environ.get(name, "")).isdigit():
            return max(1, int(value))
    return 1


class Workers:
    """Threads and processes start when they are first needed, and last until `close`."""

    def __init__(
        self, executor: ExecutorChoice = "threads", count: int | None = None, io_bound: bool = False
    ) -> None:
        check_workers(executor, count)
        # glibc keeps free memory up to twice the largest block ever freed. This one, which is never
        # touched, spares blocks of a few MB the page faults of being given back task after task.
        pa.allocate_buffer(31 << 20, pa.system_memory_pool())
        self.in_process = executor == "threads"
        named = EXECUTORS.get(executor) if isinstance(executor, str) else None
        self._owned = named() if named else None
        self._given = executor if isinstance(executor, Executor) else self._owned
        alone = executor == "processes" or getattr(self._given, "one_task_a_process", False)
        self._caller = RemoteCaller(seed_globals=alone, shared_memory=executor == "processes")
        self.read_files: bool = getattr(self._given, "reads_files", False)
        """Whether workers read fragments themselves. It turns False once one of them cannot."""
        if count is None:
            count = getattr(self._given, "slots", None) or default_workers()
        self.count, self.io_bound = count, io_bound
        self.tasks = count * (_TASKS_A_CPU_WHILE_FETCHING if io_bound else 1)
        """How many tasks are under way at once. No more than `count` of them compute."""
        self.files_in_use = FilesInUse()
        self._processes: Any = None
        self._closed = False
        self._lock = threading.Lock()
        self._leases = ExitStack()
        self._io = self._leases.enter_context(io_pool())
        self._start_threads()

    def submit(self, work: Callable[[], T], *, io_bound: bool = False) -> Future[T]:
        if not self.count:
            return fulfil(Future(), work, Exception)
        return (self._io if io_bound else self._cpu).submit(work)

    def compute(
        self,
        function: Callable[..., T],
        fixed: tuple[Any, ...],
        *args: Any,
        fetches_first: bool = False,
    ) -> T:
        """Call `function(fixed, *args)` on the executor. A process gets each of `fixed` once.

        `fetches_first` says that it begins by asking for files.
        """
        if self.in_process and self.tasks > self.count:
            with computing(self._cores, fetches_first=fetches_first):
                return function(fixed, *args)
        if self.in_process:
            return function(fixed, *args)
        for _ in range(_ATTEMPTS):
            check_still_wanted()
            executor = self._executor()
            try:
                return self._caller.call(executor, function, fixed, args)
            except BrokenExecutor as error:
                failure = error
                if self._given is not None:
                    break
                if self._discard(executor):
                    log.warning("A worker process died, so all are started again: %s", error)
        raise WorkerError(
            "A worker process died, and trying again did not help. It may have run out of memory, "
            'or crashed in native code. With executor="threads" the work runs in this process.'
        ) from failure

    def abandon(self) -> None:
        """Leave behind the threads that are stuck, end the processes, and go on with new ones."""
        self._cpu.stuck = self._io.stuck = True
        self._cpu.close()
        self._start_threads()
        self._discard(self._processes)

    def interrupt(self) -> None:
        """Refuse new work, and end the processes, so that no thread goes on waiting for one."""
        self._closed = True
        self._discard(self._processes)
        if self._owned is not None:
            self._owned.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self.interrupt()
        self._cpu.close()
        self._caller.close()
        self._leases.close()

    def _start_threads(self) -> None:
        # Two threads a process: one gathers the next input while the other waits for a result.
        threads = max(1, self.tasks) * (1 if self.in_process else 2)
        self._cpu = ThreadPool(threads, f"{THREAD_PREFIX}-work")
        self._cores = threading.Semaphore(self.count)

    def _executor(self) -> Executor:
        with self._lock:
            if self._closed:
                raise WorkerError("The loader was closed.")
            if self._given is None and self._processes is None:
                self._processes = start_processes(self.count)
            executor: Executor = self._given or self._processes
            return executor

    def _discard(self, processes: Any) -> bool:
        with self._lock:
            if processes is None or processes is not self._processes:
                return False
            self._processes = None
        processes.shutdown(wait=may_join(), kill_workers=True)
        return True
