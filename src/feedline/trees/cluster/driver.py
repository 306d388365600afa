"""The driver of a distributed run: it starts workers, listens, and restarts after a loss."""

import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from multiprocessing import AuthenticationError
from typing import Any, Protocol

import cloudpickle
from xgboost.core import XGBoostError

from feedline.errors import FeedlineError, WorkerError, warn
from feedline.trees.cluster.worker import HEARTBEAT_SECONDS, Channel, Rendezvous, WorkerTask
from feedline.trees.model import Model
from feedline.trees.training.job import TrainingJob
from feedline.trees.training.monitor import Monitor

_CAUSE_WAIT_SECONDS = 2.0
"""How long to wait for the cause of a failure, when its effect has arrived first."""


class Launcher(Protocol):
    host: str
    """The address at which workers can reach this process."""

    def launch(
        self, work: WorkerTask
    ) -> AbstractContextManager[Callable[[], BaseException | None]]:
        """Call `work` for each slot, all at once. Gives a way to ask whether a task has failed.

        Leaving the context with an exception ends the tasks.
        """


class _WorkerLost(Exception):
    pass


def train_on(
    launcher: Launcher, job: TrainingJob, monitor: Monitor, restarts: int, timeout: float
) -> Model:
    """Run the job on the launcher's workers. After a loss, all start from the last checkpoint."""
    for restart in range(restarts + 1):
        job = replace(job, start=monitor.latest)
        if job.start is not None and not job.plan.remaining(job.start):
            return job.start
        try:
            return _attempt(launcher, job, monitor, timeout)
        except _WorkerLost as lost:
            done = monitor.latest.rounds - job.plan.first if monitor.latest else 0
            if restart == restarts:
                raise WorkerError(
                    f"train: {lost}, and max_restarts={restarts} allows no further start. It may "
                    "have run out of memory: try more workers, or external_memory=True."
                ) from lost.__cause__
            warn(f"train: {lost}. Starting again from round {done}.")
    raise AssertionError("every attempt returns or raises")


def _attempt(launcher: Launcher, job: TrainingJob, monitor: Monitor, timeout: float) -> Model:
    try:
        pickled = cloudpickle.dumps(job)
    except Exception as error:
        raise WorkerError(
            f"train: the data or a function cannot be sent to the workers: {error}. "
            "Create what cannot be pickled inside the function."
        ) from error
    with closing(_Listener(launcher.host, timeout)) as listener:  # noqa: SIM117
        with (
            launcher.launch(WorkerTask(listener.rendezvous, pickled)) as failure,
            closing(listener),  # Before the tasks are ended, so that workers can clean up.
        ):
            return _coordinate(listener, failure, job.world_size, monitor)


def _coordinate(
    listener: "_Listener", failure: Callable[[], BaseException | None], size: int, monitor: Monitor
) -> Model:
    ready = 0
    results: dict[int, Model | None] = {}
    while len(results) < size:
        for rank, kind, content in listener.messages(HEARTBEAT_SECONDS):
            match kind:
                case "ready" if (ready := ready + 1) == size:
                    listener.channels[0].send("start", None)
                case "tracker":
                    for channel in listener.channels.values():
                        channel.send("start", *content)
                case "round":
                    monitor.round(*content)
                case "checkpoint":
                    monitor.checkpoint(*content)
                case "done":
                    (results[rank],) = content
                case "failed":
                    raise _root_cause(listener, rank, *content)
                case "lost" if rank not in results:
                    raise _WorkerLost(f"worker {rank} {content[0]}") from _await_failure(failure)
        if (error := failure()) is not None:
            if len(listener.channels) == size:
                raise _WorkerLost("a worker was lost") from error
            raise WorkerError(
                f"train: a worker failed as it started. Each needs feedline and xgboost, and must "
                f"reach {listener.rendezvous.address[0]}. {type(error).__name__}: {error}"
            ) from error
    return next(result for result in results.values() if result is not None)


def _root_cause(
    listener: "_Listener", rank: int, error: BaseException, cause: BaseException | None, trace: str
) -> BaseException:
    if "XGBoostError" in trace or isinstance(error, XGBoostError):  # As when a peer has gone.
        for other, kind, content in listener.messages(_CAUSE_WAIT_SECONDS):
            if kind == "lost":
                return _WorkerLost(f"worker {other} {content[0]}")
    if not isinstance(error, FeedlineError):
        error, cause = WorkerError(f"train: {type(error).__name__}: {error}"), error
    error.__cause__ = cause
    error.add_note(f"On worker {rank}:\n{trace}")
    return error


def _await_failure(failure: Callable[[], BaseException | None]) -> BaseException | None:
    deadline = time.monotonic() + _CAUSE_WAIT_SECONDS
    while (error := failure()) is None and time.monotonic() < deadline:
        time.sleep(0.05)
    return error


class _Listener:
    """Accepts the workers' connections, and puts all their messages into one queue."""

    def __init__(self, host: str, timeout: float) -> None:
        try:
            family = socket.getaddrinfo(host, None)[0][0]
            self._server = socket.create_server((host, 0), family=family, backlog=1024)
        except OSError as error:
            raise WorkerError(f"train: cannot listen for workers at {host} ({error}).") from error
        self._server.setblocking(False)
        self.rendezvous = Rendezvous(
            self._server.getsockname()[:2], secrets.token_bytes(32), timeout
        )
        self.channels: dict[int, Channel] = {}
        self._connections: list[tuple[Channel, threading.Thread]] = []
        self._inbox: queue.SimpleQueue[tuple[int, str, tuple[Any, ...]]] = queue.SimpleQueue()

    def messages(self, seconds: float) -> Iterator[tuple[int, str, tuple[Any, ...]]]:
        """Each with its sender's rank, for about `seconds`, or until a worker is done."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._accept()
            with suppress(queue.Empty):
                yield (message := self._inbox.get(timeout=0.02))
                if message[1] == "done":
                    return

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            while True:
                channel = Channel(self._server.accept()[0])
                thread = threading.Thread(
                    target=self._listen, args=(channel,), name="feedline-listen", daemon=True
                )
                self._connections.append((channel, thread))
                thread.start()

    def _listen(self, channel: Channel) -> None:
        try:
            channel.authenticate(self.rendezvous.key)
            (rank,) = channel.receive()[1]
        except (AuthenticationError, AssertionError, EOFError, OSError):
            return channel.shutdown()
        self.channels[rank], timeout = channel, self.rendezvous.timeout
        try:
            while channel.poll(timeout):
                self._inbox.put((rank, *channel.receive()))
            self._inbox.put((rank, "lost", (f"gave no sign of life for {timeout:g} s",)))
        except (EOFError, OSError):
            self._inbox.put((rank, "lost", ("was lost",)))
        except Exception as error:  # As when its exception is of a class that is unknown here.
            self._inbox.put((rank, "failed", (error, None, "")))
        return None

    def close(self) -> None:
        """Stop sending, and give the workers a moment to remove their files."""
        self._server.close()
        connections, self._connections = self._connections, []
        for channel, _ in connections:
            channel.shutdown(still_receiving=True)
        deadline = time.monotonic() + _CAUSE_WAIT_SECONDS
        for channel, thread in connections:
            thread.join(max(0, deadline - time.monotonic()))
            channel.shutdown()
            thread.join()
            channel.close()
