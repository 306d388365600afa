"""Running a function in another process, without sending its large arguments again and again."""

import os
import signal
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

from feedline.errors import WorkerError
from feedline.runtime import task, transfer
from feedline.runtime.metrics import count_transfer
from feedline.runtime.transfer import PackedResult, Segments, SharedSegment

T = TypeVar("T")

_KEPT = 256
_unpacked: OrderedDict[str, Any] = OrderedDict()
_unpacking = threading.Lock()

seconds_queued: ContextVar[float] = ContextVar("seconds_queued", default=0.0)
"""How long the calling thread has waited, in all, for workers to start or to finish other tasks."""


def start_processes(count: int) -> Executor:
    """Start fresh interpreters, never forks. Unlike `multiprocessing`, loky skips `__main__`."""
    import loky

    # loky takes growth of 300 MB for a leak, and restarts the worker. Importing torch is as much.
    variables = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
    # As in a DataLoader. With a thread a core in each, workers would spin while they wait for one.
    variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    executor: Executor = loky.ProcessPoolExecutor(
        count, initializer=_start, initargs=(os.getpid(),), env=variables
    )
    return executor


def _start(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def portable(error: BaseException | None) -> BaseException | None:
    """The exception, or a stand-in with its text if it would not survive pickling."""
    import cloudpickle

    try:
        cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


class _Pickled(NamedTuple):
    content: object  # Held so that its id is not given to another object.
    token: str
    pickled: bytes


class RemoteCaller:
    """Calls functions in other processes.

    Each of the `fixed` arguments is named by a token, and is sent only to a worker that lacks it.
    """

    def __init__(self, *, seed_globals: bool, shared_memory: bool) -> None:
        """`shared_memory` works only if the workers are children of this process."""
        self._seed_globals = seed_globals
        self._segments = Segments(enabled=shared_memory)
        self._pickles: dict[int, _Pickled] = {}

    def call(
        self,
        executor: Executor,
        function: Callable[..., T],
        fixed: tuple[Any, ...],
        args: tuple[Any, ...],
    ) -> T:
        pickles = [self._pickled(item) for item in fixed]
        tokens = [each.token for each in pickles]
        call = _dumps((function, args), "the rows")
        with self._segments.borrow() as segment:
            run = partial(_run, call, tokens, self._seed_globals, segment)
            sent, start = len(call), time.perf_counter()
            if (answer := executor.submit(run, None).result()) is None:
                contents = [each.pickled for each in pickles]
                answer = executor.submit(run, contents).result()
                assert answer is not None
                sent += sent + sum(map(len, contents))
            packed, busy = answer
            seconds_queued.set(seconds_queued.get() + time.perf_counter() - start - busy)
            count_transfer(sent, packed.nbytes)
            result: T = transfer.unpacked(packed, segment)
        return result

    def close(self) -> None:
        self._segments.close()

    def _pickled(self, item: object) -> _Pickled:
        if id(item) not in self._pickles:
            pickled = _dumps(item, str(getattr(item, "name", "a step")))
            self._pickles.setdefault(id(item), _Pickled(item, uuid.uuid4().hex, pickled))
        return self._pickles[id(item)]


def _run(
    call: bytes,
    tokens: list[str],
    seed_globals: bool,
    segment: SharedSegment | None,
    contents: list[bytes] | None,
) -> tuple[PackedResult, float] | None:
    """The worker's side of a call. It returns the result, and the seconds that the function took.

    It returns None to ask for the `contents` of the tokens.
    """
    import cloudpickle

    task.owns_generators = seed_globals
    with _unpacking:
        for index, token in enumerate(tokens):
            if token not in _unpacked:
                if contents is None:
                    return None
                _unpacked[token] = cloudpickle.loads(contents[index])
            _unpacked.move_to_end(token)
        fixed = tuple(_unpacked[token] for token in tokens)
        while len(_unpacked) > _KEPT:
            _unpacked.popitem(last=False)
    function, args = cloudpickle.loads(call)
    start = time.perf_counter()
    result = function(fixed, *args)
    with _sending("the result"):
        return transfer.packed(result, segment), time.perf_counter() - start


def _dumps(item: object, what: str) -> bytes:
    import cloudpickle

    with _sending(what):
        return bytes(cloudpickle.dumps(item))


@contextmanager
def _sending(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise WorkerError(
            f"Cannot send {what} to another process: {error}. Create what cannot be pickled "
            'inside the function, or pass executor="threads".'
        ) from error
