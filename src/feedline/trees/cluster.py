"""The caller's side of a distributed run: start workers, listen, restart after a loss."""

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
from feedline.trees.channel import BEAT_SECONDS, Channel, Invitation
from feedline.trees.job import Job
from feedline.trees.model import Model
from feedline.trees.record import Record
from feedline.trees.worker import Work

_AFTERMATH_SECONDS = 2.0
"""How long to wait for the cause of a failure, when its effect has arrived first."""


class Launcher(Protocol):
    host: str
    """The address at which workers can reach this process."""

    def launch(self, work: Work) -> AbstractContextManager[Callable[[], BaseException | None]]:
        """Call `work` for each seat, all at once. Gives a way to ask whether a task has failed.

        Leaving the context with an exception ends the tasks.
        """


class _Lost(Exception):
    pass


def train_on(launcher: Launcher, job: Job, record: Record, restarts: int, timeout: float) -> Model:
    for restart in range(restarts + 1):
        job = replace(job, start=record.latest)
        if job.start is not None and not job.plan.remaining(job.start):
            return job.start
        try:
            return _attempt(launcher, job, record, timeout)
        except _Lost as lost:
            done = record.latest.rounds - job.plan.first if record.latest else 0
            if restart == restarts:
                raise WorkerError(
                    f"train: {lost}, and max_restarts={restarts} allows no further start. It may "
                    "have run out of memory: try more workers, or external_memory=True."
                ) from lost.__cause__
            warn(f"train: {lost}. Starting again from round {done}.")
    raise AssertionError("every attempt returns or raises")


def _attempt(launcher: Launcher, job: Job, record: Record, timeout: float) -> Model:
    try:
        pickled = cloudpickle.dumps(job)
    except Exception as error:
        raise WorkerError(
            f"train: the data or a function cannot be sent to the workers: {error}. "
            "Create what cannot be pickled inside the function."
        ) from error
    with closing(_Switchboard(launcher.host, timeout)) as board:  # noqa: SIM117
        with launcher.launch(Work(board.invitation, pickled)) as failure, closing(board):
            return _direct(board, failure, job.world_size, record)


def _direct(
    board: "_Switchboard", failure: Callable[[], BaseException | None], size: int, record: Record
) -> Model:
    ready = 0
    results: dict[int, Model | None] = {}
    while len(results) < size:
        for rank, kind, content in board.messages(BEAT_SECONDS):
            match kind:
                case "ready" if (ready := ready + 1) == size:
                    board.channels[0].send("start", None)
                case "tracker":
                    for channel in board.channels.values():
                        channel.send("start", *content)
                case "round":
                    record.round(*content)
                case "checkpoint":
                    record.checkpoint(*content)
                case "done":
                    (results[rank],) = content
                case "failed":
                    raise _blame(board, rank, *content)
                case "lost" if rank not in results:
                    raise _Lost(f"worker {rank} {content[0]}") from _soon(failure)
        if (error := failure()) is not None:
            if len(board.channels) == size:
                raise _Lost("a worker was lost") from error
            raise WorkerError(
                f"train: a worker failed as it started. Each needs feedline and xgboost, and must "
                f"reach {board.invitation.address[0]}. {type(error).__name__}: {error}"
            ) from error
    return next(result for result in results.values() if result is not None)


def _blame(
    board: "_Switchboard", rank: int, error: BaseException, cause: BaseException | None, trace: str
) -> BaseException:
    if "XGBoostError" in trace or isinstance(error, XGBoostError):  # As when a peer has gone.
        for other, kind, content in board.messages(_AFTERMATH_SECONDS):
            if kind == "lost":
                return _Lost(f"worker {other} {content[0]}")
    if not isinstance(error, FeedlineError):
        error, cause = WorkerError(f"train: {type(error).__name__}: {error}"), error
    error.__cause__ = cause
    error.add_note(f"On worker {rank}:\n{trace}")
    return error


def _soon(failure: Callable[[], BaseException | None]) -> BaseException | None:
    deadline = time.monotonic() + _AFTERMATH_SECONDS
    while (error := failure()) is None and time.monotonic() < deadline:
        time.sleep(0.05)
    return error


class _Switchboard:
    """Takes the workers' calls, and puts all that they say into one queue."""

    def __init__(self, host: str, timeout: float) -> None:
        try:
            family = socket.getaddrinfo(host, None)[0][0]
            self._server = socket.create_server((host, 0), family=family, backlog=1024)
        except OSError as error:
            raise WorkerError(f"train: cannot listen for workers at {host} ({error}).") from error
        self._server.setblocking(False)
        self.invitation = Invitation(
            self._server.getsockname()[:2], secrets.token_bytes(32), timeout
        )
        self.channels: dict[int, Channel] = {}
        self._lines: list[tuple[Channel, threading.Thread]] = []
        self._heard: queue.SimpleQueue[tuple[int, str, tuple[Any, ...]]] = queue.SimpleQueue()

    def messages(self, seconds: float) -> Iterator[tuple[int, str, tuple[Any, ...]]]:
        """Each with its sender's rank, for about `seconds`, or until a worker is done."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._take_calls()
            with suppress(queue.Empty):
                yield (message := self._heard.get(timeout=0.02))
                if message[1] == "done":
                    return

    def _take_calls(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            while True:
                channel = Channel(self._server.accept()[0])
                thread = threading.Thread(
                    target=self._listen, args=(channel,), name="feedline-listen", daemon=True
                )
                self._lines.append((channel, thread))
                thread.start()

    def _listen(self, channel: Channel) -> None:
        try:
            channel.admit(self.invitation.key)
            (rank,) = channel.receive()[1]
        except (AuthenticationError, AssertionError, EOFError, OSError):
            return channel.hang_up()
        self.channels[rank], timeout = channel, self.invitation.timeout
        try:
            while channel.waiting(timeout):
                self._heard.put((rank, *channel.receive()))
            self._heard.put((rank, "lost", (f"gave no sign of life for {timeout:g} s",)))
        except (EOFError, OSError):
            self._heard.put((rank, "lost", ("was lost",)))
        except Exception as error:  # As when its exception is of a class that is unknown here.
            self._heard.put((rank, "failed", (error, None, "")))
        return None

    def close(self) -> None:
        """Hang up, and give the workers a moment to remove their files."""
        self._server.close()
        lines, self._lines = self._lines, []
        for channel, _ in lines:
            channel.hang_up(listen=True)
        deadline = time.monotonic() + _AFTERMATH_SECONDS
        for channel, thread in lines:
            thread.join(max(0, deadline - time.monotonic()))
            channel.hang_up()
            thread.join()
            channel.close()
