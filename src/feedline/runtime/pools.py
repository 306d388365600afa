"""Thread pools, and the one ordered, bounded map over them."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from feedline.runtime.task import check_still_wanted, waiting, watchdog

S = TypeVar("S")
T = TypeVar("T")
Submit: TypeAlias = Callable[[Callable[[], T]], Future[T]]

THREAD_PREFIX = "feedline"
_IO_THREADS = 512
_IO_IDLE_SECONDS = 5.0
"""An I/O thread that is idle for so long ends. Else the pool would grow with each burst of requests
that is larger than all before it."""
_IO_PREFIX = f"{THREAD_PREFIX}-io"
POLL_SECONDS = 0.1


def _on_own_thread() -> bool:
    return threading.current_thread().name.startswith(THREAD_PREFIX)


def may_join() -> bool:
    """Whether the caller may wait for feedline's threads to end.

    One of them must not wait for the others. And once the interpreter exits, they never run again.
    """
    return not (sys.is_finalizing() or _on_own_thread())


class ThreadPool:
    """A pool that uses as few threads as it can, and never keeps the process alive.

    A thread starts only when none is idle, and work goes to the one that was busy last. Allocators
    keep freed memory for each thread, so fewer threads keep less. `ThreadPoolExecutor` rotates
    through all its threads. It also joins them at exit, so one function that hangs would block that
    for ever.
    """

    def __init__(self, size: int, name: str, idle_seconds: float | None = None) -> None:
        self._size, self._name, self._idle_seconds = size, name, idle_seconds
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads: dict[SimpleQueue[None], threading.Thread] = {}
        self._idle: list[SimpleQueue[None]] = []
        self._lock = threading.RLock()  # The collector may close a loader at any point.
        self._closed = False
        self.stuck = False
        """Whether a thread may never return. If so, `close` waits for none."""

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise CancelledError
            self._queue.append((future, work))
            if self._idle:
                self._idle.pop().put(None)
            elif len(self._threads) < self._size:
                wake: SimpleQueue[None] = SimpleQueue()
                thread = threading.Thread(None, self._serve, self._name, [wake], daemon=True)
                thread.start()
                self._threads[wake] = thread
        return future

    def close(self) -> None:
        """Work that has not begun is cancelled."""
        with self._lock:
            self._closed = True
        for wake in self._threads:
            wake.put(None)
        if may_join() and not self.stuck:
            for thread in self._threads.values():
                thread.join()

    def _serve(self, wake: SimpleQueue[None]) -> None:
        while self._queue or not self._closed:
            with self._lock:
                if (item := self._queue.popleft() if self._queue else None) is None:
                    self._idle.append(wake)
            if item is None:
                if not self._closed and not self._woken(wake):
                    return
                continue
            if self._closed:
                item[0].cancel()
            if item[0].set_running_or_notify_cancel():
                fulfil(*item, BaseException)
            del item  # An idle thread must not keep a result alive.

    def _woken(self, wake: SimpleQueue[None]) -> bool:
        """Wait for work. A thread that gets none in time leaves the pool, and has to end."""
        with suppress(Empty):
            wake.get(timeout=self._idle_seconds)
            return True
        with self._lock:
            if not self._closed and wake in self._idle:
                self._idle.remove(wake)
                del self._threads[wake]
                return False
        wake.get()  # `submit` or `close` has chosen to wake it just now.
        return True


def fulfil(future: Future[T], work: Callable[[], T], caught: type[BaseException]) -> Future[T]:
    """Run `work`, and put its result into the future, or its exception if that is a `caught`."""
    try:
        future.set_result(work())
    except caught as error:
        future.set_exception(error)
    return future


def result_of(future: Future[T]) -> T:
    """`future.result()`, unless the run that the calling thread works for stops meanwhile."""
    if not future.done():
        with waiting():
            while not _finishes(future):
                check_still_wanted()
                if not _on_own_thread() and (watching := watchdog.get()):
                    watching.check()
    return future.result()


def _finishes(future: Future[Any]) -> bool:
    with suppress(TimeoutError):
        future.exception(POLL_SECONDS)
    return future.done()


class _SharedPool:
    """The process's one pool for I/O. Its threads end when its last user leaves."""

    def __init__(self) -> None:
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._pool: ThreadPool | None = None
        self._users = 0

    @contextmanager
    def use(self) -> Iterator[ThreadPool]:
        with self._lock:
            self._users += 1
            pool = self._pool = self._pool or ThreadPool(_IO_THREADS, _IO_PREFIX, _IO_IDLE_SECONDS)
        try:
            yield pool
        finally:
            with self._lock:
                self._users -= pool is self._pool  # After a fork, it is the parent's.
                if last := pool is self._pool and not self._users:
                    self._pool = None
            if last:
                pool.close()


io_pool = _SharedPool().use


class Task(NamedTuple, Generic[T]):
    work: Callable[[], T]
    nbytes: float = 0
    """The memory that it is expected to hold until its result is taken."""


class TaskQueue(Generic[T]):
    """Tasks that are under way. Their results are taken in the order in which they were put."""

    def __init__(self, submit: Submit[T]) -> None:
        self._submit = submit
        self._started: deque[tuple[Task[T], Future[T]]] = deque()
        self.nbytes = 0.0

    def __len__(self) -> int:
        return len(self._started)

    @property
    def ready(self) -> bool:
        return bool(self._started) and self._started[0][1].done()

    def put(self, task: Task[T]) -> None:
        unstarted = [task.work]  # Once it has run, its input must go, though its result waits.
        task = Task(lambda: unstarted.pop()(), task.nbytes)
        self._started.append((task, self._submit(task.work)))
        self.nbytes += task.nbytes

    def get(self) -> T:
        task, future = self._started.popleft()
        self.nbytes -= task.nbytes
        # Every thread of the pool may be waiting as this one is, so it takes unstarted work back.
        if threading.current_thread().name == _IO_PREFIX and future.cancel():
            return task.work()
        return result_of(future)

    def close(self) -> None:
        """Cancel the tasks that have not begun."""
        while self._started:
            self._started.pop()[1].cancel()


class OrderedMap(Iterator[T]):
    """Keeps a `TaskQueue` filled from `tasks`, and gives their results.

    `has_room(tasks, nbytes)` says whether another may start beside those under way. One always
    may. In place of a task, `tasks` may give None while it is still working one out. If it fails,
    the error comes after the results of the tasks before it.
    """

    def __init__(
        self,
        submit: Submit[T],
        tasks: Iterable[Task[T] | None],
        has_room: Callable[[int, float], bool],
    ) -> None:
        self._queue, self._has_room = TaskQueue(submit), has_room
        self._tasks: Iterator[Task[T] | None] | None = iter(tasks)
        self._error: Exception | None = None

    def fill(self) -> None:
        """Start all that there is room for, without waiting for the next result to be asked for."""
        while self._start():
            pass

    def __next__(self) -> T:
        # Working out a task may take long, and must not hold back a result that is ready.
        while self._start() and not self._queue.ready:
            pass
        if not self._queue:
            error, self._error = self._error, None
            raise error or StopIteration
        return self._queue.get()

    def close(self) -> None:
        self._tasks = None
        self._queue.close()

    def _start(self) -> bool:
        queue = self._queue
        if self._tasks is None or (queue and not self._has_room(len(queue), queue.nbytes)):
            return False
        try:
            task = next(self._tasks)
        except StopIteration:
            self._tasks = None
            return False
        except Exception as error:
            self._tasks, self._error = None, error
            return False
        if task is not None:
            queue.put(task)
        return True


def io_map(
    work: Callable[[S], T], items: Iterable[S], at_once: int = 64
) -> Generator[T, None, None]:
    """`map` for work that mostly waits. Closing the iterator cancels what has not begun."""
    tasks = (Task(partial(copy_context().run, work, item)) for item in items)
    with (
        io_pool() as pool,
        closing(OrderedMap(pool.submit, tasks, lambda count, _: count < at_once)) as results,
    ):
        results.fill()
        yield from results
