"""A background thread that keeps deliveries ready, up to a number of bytes."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator

from feedline.core import process
from feedline.core.errors import FeedlineError, WorkerError
from feedline.engine.deal import Deliveries, Delivery
from feedline.engine.run import Run
from feedline.engine.workers import THREAD_PREFIX, on_own_thread

_live: "weakref.WeakSet[Feed]" = weakref.WeakSet()


class Feed:
    """Arrangers run on this thread. With no workers there is none, and they run in `next`."""

    def __init__(self, run: Run, deliveries: Iterator[Deliveries], memory: float) -> None:
        self.run = run
        self._source, self._memory = deliveries, memory
        self._changed = threading.Condition()
        self._ready: deque[Deliveries] = deque()
        self._current: deque[Delivery] = deque()
        self._held = 0
        self._finished = self._closed = False
        self._error: BaseException | None = None
        self._thread = None
        if run.workers:
            _live.add(self)
            self._thread = threading.Thread(target=self._fill, name=THREAD_PREFIX, daemon=True)
            self._thread.start()

    def next(self) -> Delivery | None:
        """The next step, with its faults and tally accounted for. None at the end."""
        while not self._current:
            if self._thread is None and not self._finished:
                self._advance()
            with self._changed:
                self._changed.wait_for(lambda: self._ready or self._finished)
                if not self._ready:
                    if self._error is not None:
                        raise self._error
                    return None
                deliveries = self._ready.popleft()
                self._held -= deliveries.nbytes
                self._changed.notify_all()
            self._current.extend(deliveries.steps)
        step = self._current.popleft()
        for fault in step.faults:
            if error := self.run.report(fault):
                raise error
        for (name, event), rows in step.tally.items():
            self.run.count(name, event, rows)
        return step

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self.run.stop()
        if self._thread is not None and not on_own_thread():
            self._thread.join()
        self._source = iter(())
        self._ready.clear()

    def _fill(self) -> None:
        process.stopping.set(self.run.stopping)
        while not self._finished:
            with self._changed:
                self._changed.wait_for(lambda: self._held <= self._memory or self._closed)
            if self._closed:
                self._finish(WorkerError("The loader was closed."))
            else:
                start = time.thread_time()
                self._advance()
                self.run.meter("arrange", seconds=time.thread_time() - start)

    def _advance(self) -> None:
        try:
            deliveries = next(self._source, None)
        except FeedlineError as error:
            self._finish(error)
        except BaseException as error:
            if self._thread is None and not isinstance(error, Exception):
                self._finish(WorkerError("The loader was interrupted."))
                raise
            wrapped = WorkerError(f"Loading failed with {type(error).__name__}: {error}")
            wrapped.__cause__ = error
            self._finish(wrapped)
        else:
            if deliveries is None:
                self._finish(None)
                return
            with self._changed:
                self._ready.append(deliveries)
                self._held += deliveries.nbytes
                self._changed.notify_all()

    def _finish(self, error: BaseException | None) -> None:
        with self._changed:
            self._finished, self._error = True, error
            self._changed.notify_all()


@atexit.register
def _close_all() -> None:
    """A daemon thread that is still inside native code can crash the interpreter as it exits."""
    for feed in list(_live):
        feed.close()
