"""A worker of a distributed run, and its connection to the driver.

Ray and Spark differ in what a running task can tell its caller, and XGBoost's collective cannot
tell a lost worker from a slow one. So progress, checkpoints, errors and heartbeats go over a
socket. Both ends prove that they know the run's random key before either unpickles anything.
"""

import os
import pickle
import queue
import shutil
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import xgboost
from xgboost.tracker import RabitTracker

from feedline.errors import WorkerError
from feedline.runtime.processes import portable
from feedline.trees.matrices.build import ScratchOptions
from feedline.trees.matrices.scratch import make_scratch
from feedline.trees.model import Model
from feedline.trees.training.job import TrainingJob, WorkerSlot

HEARTBEAT_SECONDS = 0.5
_GRACE_SECONDS = 5


class Rendezvous(NamedTuple):
    """What a worker needs to connect to the driver."""

    address: tuple[str, int]
    key: bytes
    timeout: float


class Channel:
    """One end of the connection between the driver and a worker.

    Any thread may send. One thread receives, and gets `EOFError` or `OSError` at the end.
    """

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.host: str = connected.getsockname()[0]
        """This end's address, which the other machines can evidently reach."""
        self._socket = connected
        self._connection = Connection(connected.dup().detach())
        self._sending = threading.Lock()

    @classmethod
    def connect(cls, rendezvous: Rendezvous) -> "Channel":
        channel = cls(socket.create_connection(rendezvous.address, rendezvous.timeout))
        answer_challenge(channel._connection, rendezvous.key)
        deliver_challenge(channel._connection, rendezvous.key)
        return channel

    def authenticate(self, key: bytes) -> None:
        deliver_challenge(self._connection, key)
        answer_challenge(self._connection, key)

    def send(self, kind: str, *content: Any) -> None:
        message = cloudpickle.dumps((kind, content))
        with self._sending, suppress(OSError):  # The receiving thread notices a lost connection.
            self._connection.send_bytes(message)

    def poll(self, seconds: float) -> bool:
        return self._connection.poll(seconds)

    def receive(self) -> tuple[str, tuple[Any, ...]]:
        message: tuple[str, tuple[Any, ...]] = pickle.loads(self._connection.recv_bytes())
        return message

    def shutdown(self, *, still_receiving: bool = False) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR if still_receiving else socket.SHUT_RDWR)

    def close(self) -> None:
        with self._sending:
            self._connection.close()
            self._socket.close()


@dataclass(frozen=True)
class WorkerTask:
    rendezvous: Rendezvous
    job: bytes
    """Unpickled only once there is a connection on which to say that this failed."""

    def __call__(self, slot: WorkerSlot) -> None:
        _Worker(self.rendezvous, slot).run(self.job)


class _Worker:
    def __init__(self, rendezvous: Rendezvous, slot: WorkerSlot) -> None:
        self._slot, self._timeout = slot, rendezvous.timeout
        self._channel = Channel.connect(rendezvous)
        self._inbox: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._finished = threading.Event()
        self._scratch: str | None = None
        self._cleaned, self._cleaning = False, threading.Lock()
        self._tracker: RabitTracker | None = None

    def run(self, pickled: bytes) -> None:
        self._channel.send("hello", self._slot.rank)
        heartbeat = threading.Thread(target=self._heartbeat, name="feedline-heartbeat", daemon=True)
        heartbeat.start()
        try:
            job: TrainingJob = pickle.loads(pickled)
            job = replace(job, storage=self._in_own_folder(job.storage))
            model = job.run(self._slot, self, lambda: self._communicator(job.world_size))
            self._clean()
            self._finished.set()
            self._channel.send("done", model)
        except Exception as error:
            self._finished.clear()
            trace = "".join(traceback.format_exception(error))
            self._channel.send("failed", portable(error), portable(error.__cause__), trace)
        heartbeat.join()

    def round(self, done: int, scores: Mapping[str, float]) -> None:
        self._channel.send("round", done, scores)

    def checkpoint(self, model: Model) -> None:
        self._channel.send("checkpoint", model)

    @contextmanager
    def _communicator(self, world_size: int) -> Iterator[None]:
        """The tracker starts when all have read their shards, so reading may take any time.

        It lives in a worker, and so ends with it. After a failure the communicator is left open:
        closing it would wait for the others, or make them fail too and bury the true cause.
        """
        self._channel.send("ready")
        (arguments,) = self._inbox.get()
        if arguments is None:
            self._tracker = RabitTracker(
                world_size, self._channel.host, sortby="task", timeout=max(60, int(self._timeout))
            )
            self._tracker.start()
            self._channel.send("tracker", self._tracker.worker_args())
            (arguments,) = self._inbox.get()
        task = f"{self._slot.rank:09d}"  # The tracker sorts these as text.
        context = xgboost.collective.CommunicatorContext(**arguments, dmlc_task_id=task)
        context.__enter__()
        yield
        context.__exit__()
        if self._tracker is not None:
            self._tracker.wait_for()
            self._tracker.free()

    def _heartbeat(self) -> None:
        """Send heartbeats until the driver disconnects. If that is early, end the process."""
        with suppress(EOFError, OSError):
            while True:
                if self._channel.poll(HEARTBEAT_SECONDS):
                    self._inbox.put(self._channel.receive()[1])
                else:
                    self._channel.send("heartbeat")
        self._clean()
        self._channel.shutdown()
        self._channel.close()
        if not self._finished.is_set():
            time.sleep(_GRACE_SECONDS)  # For the executor to end it, which it does more quietly.
            os._exit(1)  # Nothing else interrupts a wait in the collective.

    def _in_own_folder(self, storage: ScratchOptions) -> ScratchOptions:
        with self._cleaning:
            if self._cleaned:  # Nothing would remove a folder that was made now.
                raise WorkerError("train: the run ended before this worker had started.")
            if storage.scratch is not None:
                make_scratch(storage.scratch)
            self._scratch = tempfile.mkdtemp(prefix="feedline-", dir=storage.scratch)
        return replace(storage, scratch=Path(self._scratch), borrowed=True)

    def _clean(self) -> None:
        with self._cleaning:
            self._cleaned = True
            if self._scratch is not None:
                shutil.rmtree(self._scratch, ignore_errors=True)
