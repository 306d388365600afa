"""The interface of a remote store's client, and the downloads and retries that all clients share.

urllib3 and obstore can both retry, and both are told not to. Neither ends a pause when the run
stops, urllib3 cannot continue a broken body, and fsspec would need a third policy.
"""

import logging
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from http import HTTPStatus
from typing import Any, NamedTuple, TypeAlias, TypeVar

from feedline.errors import DeniedError, NotFoundError, StorageError
from feedline.runtime.metrics import count_read
from feedline.runtime.task import check_still_wanted, sleep

T = TypeVar("T")
Admit: TypeAlias = Callable[[int | None], object]
"""A callback that gets an object's size before its bytes are read, and may block or raise. If the
server gives no size, it gets None, and then the number of bytes so far as they arrive."""

TIMEOUT = 30.0
RETRIES = 10

FIRST_PAUSE = 0.2
LONGEST_PAUSE = 30.0
_LONGEST_ASKED_PAUSE = 600.0
"""Quotas, such as the Hub's, renew every five minutes."""
_FIRST_CONTACT_RETRIES = 2
_NOTICEABLE_PAUSE = 5.0
"""A retry after so long a pause is logged as a warning, since training may be waiting for it."""

log = logging.getLogger(__name__)
_jitter = random.SystemRandom()  # The global generator is the user's, and ranks seed it alike.


class TransientError(Exception):
    """One attempt failed, and the next may not. Its text holds no secret."""

    def __init__(
        self, reason: str, *, wait: float = 0, unreachable: bool = False, denied: bool = False
    ) -> None:
        super().__init__(reason)
        self.wait = wait
        """The pause that the server asked for."""
        self.unreachable = unreachable
        self.denied = denied
        """Whether it is about credentials, and so a `DeniedError` if it lasts."""


class ChangedError(StorageError):
    """A file is no longer what its listing said."""


def refusal(
    path: str, status: int, *, code: str = "", message: str = "", wait: float = 0, remedy: str
) -> Exception:
    """The error for an HTTP status. `message` is the server's, and `remedy` says how to log in."""
    phrase = next((known.phrase for known in HTTPStatus if known == status), "")
    answer = f"the server answered {status} {code or phrase}".rstrip()
    answer += f": {message}" if message else ""
    if status in (404, 410):
        return NotFoundError(f"read: {path} does not exist ({answer}).")
    if status in (401, 403):
        return DeniedError(f"read: {path}: access is denied ({answer}). {remedy}")
    if status in (408, 425, 429) or (status >= 500 and status != 501):
        return TransientError(answer, wait=wait)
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
        """Note that data has arrived, which starts the count of failures anew."""
        self._failures, self._first_contact = 0, False

    def pause(self, failure: TransientError) -> None:
        """Wait for the next attempt, or raise if there is to be none."""
        self._failures += 1
        never_reached = self._first_contact and failure.unreachable
        retries = min(self._retries, _FIRST_CONTACT_RETRIES) if never_reached else self._retries
        if self._failures > retries:
            remedy = (
                "Check the address and credentials."
                if never_reached
                else 'storage_options={"retries": n} sets that.'
            )
            attempts = f"{self._failures} attempt{'s' * (self._failures > 1)}"
            raise (DeniedError if failure.denied else StorageError)(
                f"read: {self._path}: {failure}. Gave up after {attempts}. {remedy}"
            ) from None
        if failure.wait > _LONGEST_ASKED_PAUSE:
            raise StorageError(
                f"read: {self._path}: {failure}, and asks for a pause of {failure.wait:,.0f} s. "
                "Resume after that."
            ) from None
        longest = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(self._failures - 1, 20))
        seconds = failure.wait + _jitter.uniform(longest / 2, longest)
        level = logging.WARNING if seconds >= _NOTICEABLE_PAUSE else logging.INFO
        message = "%s: %s. Retry %d of %d in %.1f s."
        log.log(level, message, self._path, failure, self._failures, retries, seconds)
        sleep(seconds)

    def run(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it no longer raises `TransientError`, or the retries run out."""
        while True:
            try:
                count_read()
                return attempt()
            except TransientError as failure:
                self.pause(failure)


class ObjectInfo(NamedTuple):
    """A file as a client lists it."""

    path: str
    size: int
    version: str


class Body(NamedTuple):
    """The answer to one request for bytes."""

    chunks: Iterator[bytes]
    start: int
    """The offset of the first chunk in the file. It is 0 if the server ignored the range."""
    size: int | None
    """The size of the whole file, if the server gave it."""
    version: str = ""
    close: Callable[[], object] = lambda: None
    stop: int | None = None
    """Where the client ended its request, if that may be before the end that it was asked for."""


class Client(ABC):
    """Lists and fetches the files of one kind of server.

    Its paths are URLs without secrets. It is pickled without its connections.
    """

    ranges = True
    """Whether it can send a part of a file."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = {k: v for k, v in options.items() if k not in ("timeout", "retries")}
        self.timeout = float(options.get("timeout", TIMEOUT))
        self.retries = int(options.get("retries", RETRIES))

    @abstractmethod
    def open(self, path: str, start: int, stop: int | None) -> Body:
        """One attempt at the bytes `start:stop`. It and its chunks may raise `TransientError`."""

    @abstractmethod
    def stat(self, path: str) -> ObjectInfo:
        """One attempt to describe a file. Raises `NotFoundError` for a folder too."""

    @abstractmethod
    def list(self, folder: str) -> Iterator[ObjectInfo]:
        """All files under a folder, at any depth, or none if it is missing. It retries."""

    def describe(self, path: str) -> ObjectInfo:
        """`stat`, with retries."""
        return self.backoff(path).run(lambda: self.stat(path))

    def check_complete(self, paths: Iterable[str]) -> None:  # noqa: B027
        """Raise or warn if the listing that gave these files promised more than can be read."""

    def beside(self, path: str) -> "Client":
        """The client for another file in the same folder."""
        return self

    def identity(self, path: str) -> str:
        """A name that, with the size and the version, tells this file from all others."""
        return path

    def backoff(self, path: str) -> Backoff:
        """The retries for a listing, which is a client's first contact with its server."""
        return Backoff(path, self.retries, first_contact=True)


def download(
    client: Client,
    path: str,
    start: int = 0,
    stop: int | None = None,
    *,
    size: int | None = None,
    version: str = "",
    admit: Admit | None = None,
) -> Generator[memoryview, None, None]:
    """Yield exactly the bytes `start:stop` of one version of a file, or raise.

    A body that stalls or is cut is requested again from its next byte. If `size` or `version` is
    not given, later answers are compared with the first.
    """
    backoff, at = Backoff(path, client.retries), start
    while stop is None or at < stop:
        body = None
        try:
            count_read()
            body = client.open(path, at, None if stop == size else stop)
            size, version = _check_same(path, size, version, body)
            stop = size if stop is None else stop
            if admit is not None and at == start:
                admit(size)
            if body.start > at:
                raise TransientError("the server sent other bytes than those asked for")
            offset = body.start
            for chunk in body.chunks:
                check_still_wanted()
                count_read(len(chunk), requests=0)
                part = memoryview(chunk)[at - offset : None if stop is None else stop - offset]
                offset += len(chunk)
                if size is not None and offset > size:
                    raise changed(path)
                if part:
                    at += len(part)
                    backoff.progressed()
                    if admit is not None and size is None:
                        admit(at)
                    yield part
                if at == stop:
                    return
            if at == body.stop and at != stop:
                continue
            if stop is None or at == stop:
                return
            raise TransientError(f"the body ended at byte {at:,}, before byte {stop:,}")
        except TransientError as error:
            failure = error
        finally:
            if body is not None:
                body.close()
        backoff.pause(failure)


def download_start(
    client: Client, path: str, most: int, admit: Admit
) -> tuple[ObjectInfo, bytes] | None:
    """A file's description and its first `most` bytes, from one request.

    None if it can only be had whole: the server does not say its size, or sends no ranges.
    """

    def attempt() -> tuple[ObjectInfo, bytes] | None:
        with closing(client.open(path, 0, most)) as body:
            if body.size is None or (body.size > most and not client.ranges):
                return None
            admit(size := min(most, body.size))
            data = b"".join(body.chunks)
        count_read(len(data), requests=0)
        if body.start or len(data) != size:
            raise TransientError("the server sent other bytes than those asked for")
        return ObjectInfo(path, body.size, body.version), data

    try:
        return Backoff(path, client.retries).run(attempt)
    except ChangedError:  # No range lies within an empty file.
        return None


def changed(path: str) -> StorageError:
    return ChangedError(
        f"read: {path} changed while it was in use, so its parts may not fit together. "
        "Build the pipeline again once nothing writes to it."
    )


def version_of(etag: str | None) -> str:
    """An ETag without the marks that listings, headers and proxies disagree on."""
    return (etag or "").removeprefix("W/").strip('"')


def _check_same(path: str, size: int | None, version: str, body: Body) -> tuple[int | None, str]:
    """Check an answer against the size and version known so far, and return what is now known."""
    if size is not None and body.size not in (None, size):
        raise changed(path)
    if version and body.version not in ("", version):
        raise changed(path)
    return body.size if size is None else size, version or body.version
