"""What a bucket, a web server or a repository must be able to do, and reading on top of that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from feedline.errors import StorageError
from feedline.io.stores.retry import Backoff, Transient
from feedline.runtime.task import check_still_wanted

Admit: TypeAlias = Callable[[int | None], object]
"""Told an object's size before its bytes are read, and may block or raise. If the server does not
give the size, it is told None, and then the bytes so far as they arrive."""

TIMEOUT = 30.0
RETRIES = 10


class Entry(NamedTuple):
    """A file as a service lists it."""

    path: str
    size: int
    version: str


class Body(NamedTuple):
    """The answer to one request for bytes."""

    chunks: Iterator[bytes]
    start: int
    """Of the first chunk. It is 0 if the server ignored the range."""
    size: int | None
    """Of the whole file."""
    version: str = ""
    close: Callable[[], object] = lambda: None


class Service(ABC):
    """Paths are URLs without secrets. A service pickles without its connections."""

    ranges = True
    """Whether it can send a part of a file."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = {k: v for k, v in options.items() if k not in ("timeout", "retries")}
        self.timeout = float(options.get("timeout", TIMEOUT))
        self.retries = int(options.get("retries", RETRIES))

    @abstractmethod
    def open(self, path: str, start: int, stop: int | None) -> Body:
        """One attempt at the bytes `start:stop`. It and its chunks may raise `Transient`."""

    @abstractmethod
    def stat(self, path: str) -> Entry:
        """One attempt to describe a file. Raises `NotFoundError` for a folder too."""

    @abstractmethod
    def list(self, folder: str) -> Iterator[Entry]:
        """All files under a folder, at any depth, or none if it is missing. It retries."""

    def describe(self, path: str) -> Entry:
        return self.backoff(path).run(lambda: self.stat(path))

    def beside(self, suffix: str) -> "Service":
        """The service for paths that are its own with `suffix` added."""
        return self

    def identity(self, path: str) -> str:
        """What, with the size and the version, tells this file from all others."""
        return path

    def backoff(self, path: str) -> Backoff:
        """For listing, which is the first that a service is asked to do."""
        return Backoff(path, self.retries, first_contact=True)


def download(
    service: Service,
    path: str,
    start: int = 0,
    stop: int | None = None,
    *,
    size: int | None = None,
    version: str = "",
    admit: Admit | None = None,
) -> Generator[memoryview, None, None]:
    """Exactly the bytes `start:stop` of one version of a file, or an error.

    A body that stalls or is cut goes on from its next byte. Whatever `size` and `version` leave
    open, the first answer settles.
    """
    backoff, at = Backoff(path, service.retries), start
    while stop is None or at < stop:
        body = None
        try:
            body = service.open(path, at, None if stop == size else stop)
            size, version = _same(path, size, version, body)
            stop = size if stop is None else stop
            if admit is not None and at == start:
                admit(size)
            if body.start > at:
                raise Transient("the server sent other bytes than those asked for")
            offset = body.start
            for chunk in body.chunks:
                check_still_wanted()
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
            if stop is None or at == stop:
                return
            raise Transient(f"the body ended at byte {at:,}, before byte {stop:,}")
        except Transient as error:
            failure = error
        finally:
            if body is not None:
                body.close()
        backoff.pause(failure)


def changed(path: str) -> StorageError:
    return StorageError(
        f"read: {path} changed while it was in use, so its parts may not fit together. "
        "Build the pipeline again once nothing writes to it."
    )


def version_of(etag: str | None) -> str:
    """An ETag without the marks that listings, headers and proxies disagree on."""
    return (etag or "").removeprefix("W/").strip('"')


def _same(path: str, size: int | None, version: str, body: Body) -> tuple[int | None, str]:
    if size is not None and body.size not in (None, size):
        raise changed(path)
    if version and body.version not in ("", version):
        raise changed(path)
    return body.size if size is None else size, version or body.version
