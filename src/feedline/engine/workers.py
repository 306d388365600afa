"""The threads and processes of one loader.

All work starts on a thread of this process, which gathers the input. The pure computation in it
goes through `compute`: under the thread executor it runs right there, and under any other the
thread hands it over and waits.
"""

import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

from feedline.core.cores import computing
from feedline.core.errors import ArgumentError, WorkerError, check_choice, check_int
from feedline.engine.machine import default_workers, warm_allocator
from feedline.engine.shipping import Shipper, start_processes

T = TypeVar("T")
ExecutorChoice: TypeAlias = str | Executor

THREAD_PREFIX = "feedline"
_CONNECTIONS = 64
_ATTEMPTS = 3
_WHILE_WAITING = 2
_RAY = "feedline.integrations.ray"


def check_workers(executor: ExecutorChoice, workers: int | None) -> None:
    if not isinstance(executor, Executor):
        check_choice("executor", executor, ("threads", "processes", "ray"))
    if (
        workers is not None
        and check_int("workers", workers, least=0) == 0
        and executor != "threads"
    ):
        raise ArgumentError(
            f"workers=0 runs everything in the calling thread, but executor is {executor!r}. "
            "Leave one of the two out."
        )


def on_own_thread() -> bool:
    """Whether feedline started the calling thread, which therefore must not wait for the rest."""
    return threading.current_thread().name.startswith(THREAD_PREFIX)


class Workers:
    """Threads and processes start when they are first needed, and last until `close`."""

    def __init__(
        self, executor: ExecutorChoice = "threads", count: int | None = None, *, waits: bool = False
    ) -> None:
        check_workers(executor, count)
        warm_allocator()
        self.in_process = executor == "threads"
        self._owned = import_module(_RAY).executor() if executor == "ray" else None
        self._given = executor if isinstance(executor, Executor) else self._owned
        alone = executor == "processes" or getattr(self._given, "one_task_a_process", False)
        self._shipper = Shipper(seed_globals=alone)
        if count is None:
            count = getattr(self._given, "slots", None) or default_workers()
        self.count, self.waits = count, waits
        self.slots = count * (_WHILE_WAITING if waits else 1)
        """How many tasks are under way at once. No more than `count` of them compute."""
        self.patient = waits or not self.in_process
        """A task takes a while even if it is small, so tasks should be large."""
        self._cores = threading.Semaphore(count)
        self._processes: Any = None
        self._closed = False
        self._lock = threading.Lock()
        # Two threads a process: one gathers the next input while the other waits for a result.
        threads = max(1, self.slots) * (1 if self.in_process else 2)
        self._local = ThreadPoolExecutor(threads, f"{THREAD_PREFIX}-work")
        self._remote = ThreadPoolExecutor(_CONNECTIONS, f"{THREAD_PREFIX}-fetch")

    def submit(self, work: Callable[..., T], *args: Any, remote: bool = False) -> Future[T]:
        if self.count:
            return (self._remote if remote else self._local).submit(work, *args)
        done: Future[T] = Future()
        try:
            done.set_result(work(*args))
        except Exception as error:
            done.set_exception(error)
        return done

    def compute(self, function: Callable[..., T], fixed: tuple[Any, ...], *args: Any) -> T:
        """`function(fixed, *args)`. Each of `fixed` is sent to a process only once."""
        if self.in_process and self.slots > self.count:
            with computing(self._cores):
                return function(fixed, *args)
        if self.in_process:
            return function(fixed, *args)
        for _ in range(_ATTEMPTS):
            executor = self._executor()
            try:
                return self._shipper.call(executor, function, fixed, args)
            except BrokenExecutor as error:
                failure = error
                if self._given is not None:
                    break
                self._discard(executor)
        raise WorkerError(
            "A worker process died, and trying again did not help. It may have run out of memory, "
            'or crashed in native code. With executor="threads" the work runs in this process.'
        ) from failure

    def interrupt(self) -> None:
        """Refuse new work, and end the processes, so that no thread goes on waiting for one."""
        self._closed = True
        self._discard(self._processes)
        if self._owned is not None:
            self._owned.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self.interrupt()
        for pool in (self._remote, self._local):
            pool.shutdown(wait=not on_own_thread(), cancel_futures=True)

    def _executor(self) -> Executor:
        with self._lock:
            if self._closed:
                raise WorkerError("The loader was closed.")
            if self._given is None and self._processes is None:
                self._processes = start_processes(self.count)
            executor: Executor = self._given or self._processes
            return executor

    def _discard(self, processes: Any) -> None:
        with self._lock:
            if processes is None or processes is not self._processes:
                return
            self._processes = None
        processes.shutdown(wait=not on_own_thread(), kill_workers=True)
