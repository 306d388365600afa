"""What a task can ask of the thread and the process that run it.

It can learn that its run has stopped, lend its core while it waits, and show a watchdog which row
the user's code is working on.
"""

import logging
import random
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from feedline.errors import warn

GRACE_SECONDS = 2.0
"""How long a run that is stopping waits for the user's code."""

log = logging.getLogger(__name__)

owns_generators = False
"""Whether this process runs one task at a time and nothing else, so that global seeds are safe."""

stopping: ContextVar[threading.Event | None] = ContextVar("stopping", default=None)
"""Set once the run that the calling thread works for has stopped, so that work can end early."""
watchdog: "ContextVar[Watchdog | None]" = ContextVar("watchdog", default=None)
files_in_use: "ContextVar[FilesInUse | None]" = ContextVar("files_in_use", default=None)


def check_still_wanted() -> None:
    """Raise `CancelledError` if the run that the calling thread works for has stopped."""
    if (stopped := stopping.get()) is not None and stopped.is_set():
        raise CancelledError


def sleep(seconds: float) -> None:
    """Pause, unless the run that the calling thread works for stops meanwhile."""
    if (stopping.get() or threading.Event()).wait(seconds):
        raise CancelledError


def seed_global_generators(seed: int) -> None:
    """Seed Python, NumPy and torch, but only in a worker process. Threads share the trainer's."""
    if owns_generators:
        random.seed(seed)
        np.random.seed(seed >> 32)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)


class _Core(threading.local):
    """The cores that the calling thread's task shares with others, and whether it holds one."""

    among: threading.Semaphore | None = None
    held = False
    queued_seconds = 0.0


_core = _Core()


@contextmanager
def computing(cores: threading.Semaphore, *, fetches_first: bool) -> Iterator[None]:
    """Hold one of `cores`, except while `waiting`.

    Tasks that fetch files outnumber the CPUs, to overlap their waits. If they all computed at
    once, they would spend their time on the GIL and on cold caches.

    With `fetches_first`, a task starts without a core, and calls `take_a_core` once it has a file.
    Else none could send its requests while the others compute, and then all would wait together.
    """
    before, _core.among, _core.held = (_core.among, _core.held), cores, False
    try:
        if not fetches_first:
            take_a_core()
        yield
    finally:
        _give_up_the_core()
        _core.among, _core.held = before


def take_a_core() -> None:
    """Wait for a core, if the calling thread is `computing` and holds none."""
    if _core.among is not None and not _core.held:
        asked = time.perf_counter()
        _core.held = _core.among.acquire()
        _core.queued_seconds += time.perf_counter() - asked


def work_clock() -> float:
    """A clock for the calling thread that stands still while it queues for a core."""
    return time.perf_counter() - _core.queued_seconds


def _give_up_the_core() -> None:
    if _core.among is not None and _core.held:
        _core.among.release()
        _core.held = False


@contextmanager
def waiting() -> Iterator[None]:
    """Lend the calling thread's core, if it holds one, to another task."""
    _give_up_the_core()
    try:
        yield
    finally:
        take_a_core()


@dataclass
class FilesInUse:
    """The local files that a loader or a scan has read. They must not change until it ends."""

    since_ns: int = field(default_factory=time.time_ns)
    versions: dict[object, dict[str, str]] = field(default_factory=dict)
    """The version of each file when it was first read, by store and path."""
    firsts: dict[object, str] = field(default_factory=dict)
    """For each store, the path that was read first."""


@dataclass(eq=False)
class UserCall:
    """A call of the user's code on some rows. The caller updates `row` and `rows` as it goes."""

    step: str
    place: Callable[[int], tuple[int, int]] | None = None
    """Gives a row's file and offset. It is None while a source is sampled, before any run."""
    rows: int = 1
    row: int = 0
    seen: tuple[int, float] = field(default_factory=lambda: (0, time.monotonic()))
    """The row at which the watchdog last found it, and since when."""
    thread: int = field(default_factory=threading.get_ident)


@contextmanager
def watched(call: UserCall) -> Iterator[UserCall]:
    """Show the call to the watchdog of the calling thread's run."""
    calls = found.calls if (found := watchdog.get()) else set()
    calls.add(call)
    try:
        yield call
    finally:
        calls.discard(call)


class Watchdog:
    """Warns of user code that seems to hang, and gives up waiting for it when a run stops.

    A thread cannot be killed, so one that hangs is left behind.
    """

    def __init__(
        self, warn_after: float | None, places: Callable[[Iterable[tuple[int, int]]], list[str]]
    ) -> None:
        self.calls: set[UserCall] = set()
        self._warn_after, self._places = warn_after, places
        self._reported: weakref.WeakSet[UserCall] = weakref.WeakSet()
        self._deadline: float | None = None

    def check(self) -> None:
        """Warn of a call that has been at one row for too long, as far as earlier checks tell."""
        now, calls = time.monotonic(), self.calls.copy()
        if self._warn_after is None or not calls.isdisjoint(self._reported):
            return
        for call in calls:
            if call.seen[0] != call.row:
                call.seen = (call.row, now)
            elif now - call.seen[1] >= self._warn_after:
                self._reported.add(call)
                warn(
                    f"{call.step} has been at work on {self._rows_of(call)} for over "
                    f"{self._warn_after:g} s, and may hang. feedline goes on waiting. If the step "
                    "is meant to be so slow, raise the loader's warn_after=."
                )
                return

    def _rows_of(self, call: UserCall) -> str:
        if call.place is None:
            return "its first rows"
        (place,) = self._places([call.place(call.row)])
        return place if call.rows == 1 else f"the {call.rows:,} rows that start with {place}"

    def wait(self, finished: Callable[[float], bool]) -> bool:
        """Wait until `finished(timeout)`. Gives up if the user's code does not return in time."""
        self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS
        while not finished(0.05):
            if time.monotonic() > self._deadline and (calls := self.calls.copy()):
                log.warning("%s has not returned, and is left behind.", calls.pop().step)
                return False
        return True
