"""Turns on the CPUs, for tasks that outnumber them so as to overlap their waits.

If all such tasks computed at once, they would spend their time on the GIL and on cold caches.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_held: ContextVar[threading.Semaphore | None] = ContextVar("held", default=None)


@contextmanager
def computing(cores: threading.Semaphore) -> Iterator[None]:
    """Hold one of `cores`, except while `waiting`."""
    with cores:
        token = _held.set(cores)
        try:
            yield
        finally:
            _held.reset(token)


@contextmanager
def waiting() -> Iterator[None]:
    """Lend the calling thread's core, if it holds one, to another task."""
    if (cores := _held.get()) is not None:
        cores.release()
    try:
        yield
    finally:
        if cores is not None:
            cores.acquire()
