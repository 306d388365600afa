"""Which failures are worth another try, and how long to wait before it."""

import random
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

from feedline.errors import DeniedError, NotFoundError, StorageError
from feedline.runtime.task import sleep

T = TypeVar("T")

FIRST_PAUSE = 0.2
LONGEST_PAUSE = 30.0
_LONGEST_ASKED_PAUSE = 600.0
"""Quotas, such as the Hub's, renew every five minutes."""
_RETRIES_FOR_A_STRANGER = 2

_jitter = random.SystemRandom()  # The global generator is the user's, and ranks seed it alike.


class Transient(Exception):
    """One attempt failed, and the next may not. Its text holds no secret."""

    def __init__(self, reason: str, *, wait: float = 0, unreachable: bool = False) -> None:
        super().__init__(reason)
        self.wait = wait
        """The pause that the server asked for."""
        self.unreachable = unreachable


def refusal(path: str, status: int, *, code: str = "", wait: float = 0, remedy: str) -> Exception:
    """What an HTTP status means. `remedy` says how to give credentials."""
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    answer = f"the server answered {status} {code or phrase}".rstrip()
    if status in (404, 410):
        return NotFoundError(f"read: {path} does not exist ({answer}).")
    if status in (401, 403):
        return DeniedError(f"read: {path}: access is denied ({answer}). {remedy}")
    if status in (408, 425, 429) or (status >= 500 and status != 501):
        return Transient(answer, wait=wait)
    return StorageError(f"read: {path}: {answer}.")


class Backoff:
    """Pauses that double, with jitter, for a bounded number of failures in a row.

    On `first_contact`, an address that cannot be reached is more likely misspelt than down, so it
    is given up within a second.
    """

    def __init__(self, path: str, retries: int, *, first_contact: bool = False) -> None:
        self._path, self._retries, self._first_contact = path, retries, first_contact
        self._failures = 0

    def progressed(self) -> None:
        self._failures, self._first_contact = 0, False

    def pause(self, failure: Transient) -> None:
        """Wait for the next attempt, or raise if there is to be none."""
        self._failures += 1
        stranger = self._first_contact and failure.unreachable
        if self._failures > min(self._retries, _RETRIES_FOR_A_STRANGER if stranger else 1 << 30):
            remedy = (
                "Check the address and credentials."
                if stranger
                else 'storage_options={"retries": n} sets that.'
            )
            attempts = f"{self._failures} attempt{'s' * (self._failures > 1)}"
            raise StorageError(
                f"read: {self._path}: {failure}. Gave up after {attempts}. {remedy}"
            ) from None
        if failure.wait > _LONGEST_ASKED_PAUSE:
            raise StorageError(
                f"read: {self._path}: {failure}, and asks for a pause of {failure.wait:,.0f} s. "
                "Resume after that."
            ) from None
        longest = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(self._failures - 1, 20))
        sleep(failure.wait + _jitter.uniform(longest / 2, longest))

    def run(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except Transient as failure:
                self.pause(failure)
