"""Finding the user's functions that hold the GIL, and sparing quick ones the fight for it."""

import ctypes
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from feedline.runtime.pools import THREAD_PREFIX
from feedline.runtime.task import UserCall, watchdog

_QUICK_ROW_SECONDS, _TRIAL_SECONDS, _PATIENCE_SECONDS = 50e-6, 0.05, 0.2
_FREE_SECONDS, _HELD_SECONDS = 4e-3, 1e-3
_SAMPLES, _MOST_TRIES, _MOST_TASKS = 16, 100, 500
_LEAST_PROGRESS_SECONDS, _LEAST_BUSY, _MOSTLY = 15e-6, 0.05, 0.75
_CAN_SAMPLE = hasattr(time, "pthread_getcpuclockid")


class Turns:
    """Lets threads run a function one at a time, for as long as its rows are very quick.

    Torch gives up the GIL in each small operation. Another thread then takes it, and handing it
    back and forth costs several times what the operations do.
    """

    def __init__(self) -> None:
        self._lock, self._began = threading.Lock(), 0.0
        self._rows, self._seconds = 0, 0.0
        self._free_calls, self._next_free_calls = 0, 4

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()

    @contextmanager
    def taken(self, rows: int) -> Iterator[None]:
        """Hold the turn for a call on `rows` rows, unless such calls have proved slow.

        Rows can be timed only while one thread runs alone, so slow rows are tried again ever more
        rarely.
        """
        while self._free_calls > 0 or not self._lock.acquire(timeout=_TRIAL_SECONDS):
            if self._free_calls > 0 or time.perf_counter() - self._began > _PATIENCE_SECONDS:
                self._free_calls -= 1
                yield
                return
        self._began = time.perf_counter()
        try:
            yield
        finally:
            self._judge(rows, time.perf_counter() - self._began)
            self._lock.release()

    def _judge(self, rows: int, seconds: float) -> None:
        self._rows, self._seconds = self._rows + rows, self._seconds + seconds
        if self._seconds > _TRIAL_SECONDS:
            quick = self._seconds < self._rows * _QUICK_ROW_SECONDS
            self._rows, self._seconds = 0, 0
            self._free_calls = 0 if quick else self._next_free_calls
            self._next_free_calls = 4 if quick else 4 * self._next_free_calls


@dataclass
class _Samples:
    count: int = 0
    stopped: int = 0
    """The samples in which the function made no progress without the GIL."""
    busy: float = 0
    """The sum, over the samples, of the fraction of a CPU that it used just before."""

    @property
    def needs_gil(self) -> bool:
        computes = self.busy > _LEAST_BUSY * self.count
        return self.count >= _SAMPLES and computes and self.stopped >= _MOSTLY * self.count


class GilProbe:
    """Finds the functions that can compute only while they hold the GIL.

    A helper thread takes the GIL for a millisecond, and checks whether the function's thread goes
    on using its CPU. That is done a few times for each step. Unlike the time that a call takes, the
    result depends neither on the number of workers nor on what the trainer does.
    """

    def __init__(self) -> None:
        self._samples: dict[str, _Samples] = defaultdict(_Samples)
        self._tasks: Counter[str] = Counter()
        self._lock = threading.Lock()

    def holders(self) -> list[str]:
        return [step for step, own in self._samples.copy().items() if own.needs_gil]

    @contextmanager
    def sampling(self, steps: Sequence[str]) -> Iterator[None]:
        """Sample the calling thread, while it runs one of these steps."""
        steps = [step for step in steps if self._wanted(step)]
        watching = watchdog.get()
        if not steps or not watching or not _CAN_SAMPLE or not self._lock.acquire(blocking=False):
            yield
            return
        self._tasks.update(steps)
        done = threading.Event()
        arguments = (threading.get_ident(), watching.calls, done)
        helper = threading.Thread(None, self._sample, THREAD_PREFIX, arguments, daemon=True)
        try:
            helper.start()
            yield
        finally:
            done.set()
            helper.join()
            self._lock.release()

    def _wanted(self, step: str) -> bool:
        return self._samples[step].count < _SAMPLES and self._tasks[step] < _MOST_TASKS

    def _sample(self, thread: int, calls: set[UserCall], done: threading.Event) -> None:
        clock = time.pthread_getcpuclockid(thread)
        hold = ctypes.PyDLL(None).usleep  # Unlike `time.sleep`, it keeps the GIL.

        def step_now() -> str | None:
            return next((call.step for call in calls.copy() if call.thread == thread), None)

        for _ in range(_MOST_TRIES):
            step, start, began = step_now(), time.clock_gettime(clock), time.perf_counter()
            if done.wait(_FREE_SECONDS):
                return
            if step is None or step != step_now() or self._samples[step].count >= _SAMPLES:
                continue
            middle, waited = time.clock_gettime(clock), time.perf_counter() - began
            hold(int(_HELD_SECONDS * 1e6))
            own = self._samples[step]
            own.stopped += time.clock_gettime(clock) - middle < _LEAST_PROGRESS_SECONDS
            own.busy += (middle - start) / waited
            own.count += 1
