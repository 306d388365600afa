"""A line between the caller's process and one worker, beside XGBoost's collective.

Ray and Spark differ in what a running task can tell its caller, and the collective cannot tell a
lost worker from a slow one. So progress, checkpoints, errors and signs of life go over a socket.
Both ends prove that they know the run's random key before either unpickles anything.
"""

import pickle
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

import cloudpickle

BEAT_SECONDS = 0.5


class Invitation(NamedTuple):
    address: tuple[str, int]
    key: bytes
    timeout: float


class Channel:
    """Any thread may send. One thread receives, and gets `EOFError` or `OSError` at the end."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.host: str = connected.getsockname()[0]
        """This end's address, which the other machines can evidently reach."""
        self._socket = connected
        self._connection = Connection(connected.dup().detach())
        self._sending = threading.Lock()

    @classmethod
    def call(cls, invitation: Invitation) -> "Channel":
        channel = cls(socket.create_connection(invitation.address, invitation.timeout))
        answer_challenge(channel._connection, invitation.key)
        deliver_challenge(channel._connection, invitation.key)
        return channel

    def admit(self, key: bytes) -> None:
        deliver_challenge(self._connection, key)
        answer_challenge(self._connection, key)

    def send(self, kind: str, *content: Any) -> None:
        message = cloudpickle.dumps((kind, content))
        with self._sending, suppress(OSError):  # The receiving thread notices a broken line.
            self._connection.send_bytes(message)

    def waiting(self, seconds: float) -> bool:
        return self._connection.poll(seconds)

    def receive(self) -> tuple[str, tuple[Any, ...]]:
        message: tuple[str, tuple[Any, ...]] = pickle.loads(self._connection.recv_bytes())
        return message

    def hang_up(self, *, listen: bool = False) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR if listen else socket.SHUT_RDWR)

    def close(self) -> None:
        with self._sending:
            self._connection.close()
            self._socket.close()
