"""A worker of a distributed run. Ray and Spark both start it through `Work`."""

import os
import pickle
import queue
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xgboost
from xgboost.tracker import RabitTracker

from feedline.runtime.processes import portable
from feedline.trees.channel import BEAT_SECONDS, Channel, Invitation
from feedline.trees.job import Job, Seat
from feedline.trees.model import Model
from feedline.trees.spool import make_scratch

_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Work:
    invitation: Invitation
    job: bytes
    """Unpickled only once there is a line on which to say that this failed."""

    def __call__(self, seat: Seat) -> None:
        _Worker(self.invitation, seat).run(self.job)


class _Worker:
    def __init__(self, invitation: Invitation, seat: Seat) -> None:
        self._seat, self._timeout = seat, invitation.timeout
        self._channel = Channel.call(invitation)
        self._orders: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._finished = threading.Event()
        self._scratch: str | None = None
        self._tracker: RabitTracker | None = None

    def run(self, pickled: bytes) -> None:
        self._channel.send("hello", self._seat.rank)
        watching = threading.Thread(target=self._watch, name="feedline-watch", daemon=True)
        watching.start()
        try:
            job: Job = pickle.loads(pickled)
            if job.storage.scratch is not None:
                make_scratch(job.storage.scratch)
            self._scratch = tempfile.mkdtemp(prefix="feedline-", dir=job.storage.scratch)
            job = replace(job, storage=replace(job.storage, scratch=Path(self._scratch)))
            model = job.run(self._seat, self, lambda: self._together(job.world_size))
            self._clean()
            self._finished.set()
            self._channel.send("done", model)
        except Exception as error:
            self._finished.clear()
            trace = "".join(traceback.format_exception(error))
            self._channel.send("failed", portable(error), portable(error.__cause__), trace)
        watching.join()

    def round(self, done: int, scores: Mapping[str, float]) -> None:
        self._channel.send("round", done, scores)

    def checkpoint(self, model: Model) -> None:
        self._channel.send("checkpoint", model)

    @contextmanager
    def _together(self, world_size: int) -> Iterator[None]:
        """The tracker starts when all have read their shares, so reading may take any time.

        It lives in a worker, and so ends with it. After a failure the communicator is left open:
        closing it would wait for the others, or make them fail too and bury the true cause.
        """
        self._channel.send("ready")
        (arguments,) = self._orders.get()
        if arguments is None:
            self._tracker = RabitTracker(
                world_size, self._channel.host, sortby="task", timeout=max(60, int(self._timeout))
            )
            self._tracker.start()
            self._channel.send("tracker", self._tracker.worker_args())
            (arguments,) = self._orders.get()
        task = f"{self._seat.rank:09d}"  # The tracker sorts these as text.
        communicator = xgboost.collective.CommunicatorContext(**arguments, dmlc_task_id=task)
        communicator.__enter__()
        yield
        communicator.__exit__()
        if self._tracker is not None:
            self._tracker.wait_for()
            self._tracker.free()

    def _watch(self) -> None:
        """Give signs of life until the caller hangs up. If that is early, end the process."""
        with suppress(EOFError, OSError):
            while True:
                if self._channel.waiting(BEAT_SECONDS):
                    self._orders.put(self._channel.receive()[1])
                else:
                    self._channel.send("beat")
        self._clean()
        self._channel.hang_up()
        self._channel.close()
        if not self._finished.is_set():
            time.sleep(_GRACE_SECONDS)  # For the executor to end it, which it does more quietly.
            os._exit(1)  # Nothing else interrupts a wait in the collective.

    def _clean(self) -> None:
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
