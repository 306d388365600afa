"""Threads that wait for files. Fetches that overlap share them, and the last to end stops them."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_MOST_THREADS = 512
"""One starts only when none is idle."""


class _Crew:
    def __init__(self) -> None:
        self._forget()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None
        self._users = 0

    @contextmanager
    def hired(self) -> Iterator[ThreadPoolExecutor]:
        with self._lock:
            pool = self._pool = self._pool or ThreadPoolExecutor(_MOST_THREADS, "feedline-media")
            self._users += 1
        try:
            yield pool
        finally:
            with self._lock:
                self._users -= 1
                if last := not self._users:
                    self._pool = None
            if last:
                pool.shutdown()


hired = _Crew().hired
