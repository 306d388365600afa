"""A background thread that keeps results ready, up to a number of bytes."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, Generic

from feedline.errors import FeedlineError, WorkerError
from feedline.runtime.pools import POLL_SECONDS, THREAD_PREFIX, may_join
from feedline.runtime.prefetch import S
from feedline.runtime.run import Run


class PrefetchQueue(Generic[S]):
    """Takes results from an iterator on a background thread, where the plan's operators run.

    With no workers there is no thread, and `get` advances the iterator itself.
    """

    def __init__(self, run: Run, results: Iterator[S], max_bytes: float) -> None:
        self._run, self._results, self._max_bytes = run, results, max_bytes
        self._changed = threading.Condition()
        self._ready: deque[S] = deque()
        self._held = 0
        self._finished = self._closed = False
        self._error: BaseException | None = None
        self._thread = None
        if run.workers.count:
            _live.add(self)
            self._thread = threading.Thread(
                target=run.in_context, args=(self._fill,), name=THREAD_PREFIX, daemon=True
            )
            self._thread.start()

    def get(self) -> S | None:
        """The next result, or None at the end."""
        if self._thread is None and not self._finished:
            self._run.in_context(self._advance)
        while True:
            with self._changed:
                if self._changed.wait_for(self._has_answer, POLL_SECONDS):
                    return self._pop()
            self._run.watchdog.check()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._run.stop()
        if may_join():
            self._run.watchdog.wait(self._joined)
        _live.discard(self)
        self._results, self._error = iter(()), None
        self._ready.clear()

    def _joined(self, timeout: float) -> bool:
        if self._thread is not None:
            self._thread.join(timeout)
        return self._thread is None or not self._thread.is_alive()

    def _has_answer(self) -> bool:
        return bool(self._ready) or self._finished or self._closed

    def _pop(self) -> S | None:
        if self._closed:  # By a signal handler or another thread. This must not look like the end.
            raise WorkerError("The loader was closed.")
        if not self._ready:
            if self._error is not None:
                raise self._error
            return None
        result = self._ready.popleft()
        self._held -= result.nbytes
        self._changed.notify_all()
        return result

    def _fill(self) -> None:
        while not self._finished:
            with self._changed:
                self._changed.wait_for(lambda: self._held <= self._max_bytes or self._closed)
            if self._closed:
                self._finish(None)
            else:
                start = time.thread_time()
                self._advance()
                self._run.metrics.meter("arrange", seconds=time.thread_time() - start)

    def _advance(self) -> None:
        try:
            result = next(self._results, None)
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
            if result is None:
                self._finish(None)
                return
            with self._changed:
                self._ready.append(result)
                self._held += result.nbytes
                self._changed.notify_all()

    def _finish(self, error: BaseException | None) -> None:
        with self._changed:
            self._finished, self._error = True, error
            self._changed.notify_all()


_live: "weakref.WeakSet[PrefetchQueue[Any]]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live.clear)


@atexit.register
def _close_all() -> None:
    """End the background threads before the interpreter does. The runs are stopped after this."""
    for queue in list(_live):
        queue.close()
