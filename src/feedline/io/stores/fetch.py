"""Fetches the files that media steps need: in order, but with many requests in flight."""

import errno
import logging
import math
import os
import re
import stat
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, nullcontext
from contextvars import Context
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from feedline.errors import ArgumentError, BadFile, DataError, NotFoundError
from feedline.io.stores.client import TIMEOUT, Admit
from feedline.io.stores.context import StorageContext
from feedline.io.stores.ranged import RangedFile, RemoteOpener, on_disk
from feedline.io.stores.urls import is_url
from feedline.runtime.metrics import count_read, traffic
from feedline.runtime.pools import OrderedMap, Task, io_pool
from feedline.runtime.task import stopping, waiting

AT_ONCE = 64
AHEAD_BYTES = 16 << 20
"""The most that one call to `read` holds ahead of its caller, besides the next file."""
_ABOUT_THE_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)
# obstore spells a path anew, and only these come out as they went in.
# A download from the Hub is not plain: it needs the token.
_PLAIN_URL = re.compile(r"(?!.*/resolve/)(https?://[\w.-]+(?::\d+)?)((?:/[\w-][\w.-]*)+)", re.ASCII)
_WHOLE_FROM_DISK = 256 << 10
_WORTH_A_STORE = 8
_REST_SECONDS = 60

log = logging.getLogger(__name__)
_connecting = threading.Lock()


class Address(NamedTuple):
    """Where a file is, and the credentials and cache with which to fetch it."""

    location: str
    """An absolute path or a URL."""
    context: StorageContext
    wanted: Callable[[RangedFile], range] | None = None
    """Which bytes of a long remote file to fetch ahead. It may read the file to find that out."""


Fetched: TypeAlias = bytes | RangedFile | Exception


class ParallelReader:
    """Fetches files as bytes. If `whole_bytes` is given, a larger one comes as a `RangedFile`."""

    def __init__(
        self, concurrency: int | None, max_file_bytes: int, whole_bytes: int | None = None
    ) -> None:
        self._concurrency, self._max_file_bytes = concurrency, max_file_bytes
        self._opener = RemoteOpener(whole_bytes, max_file_bytes) if whole_bytes else None
        self._usual_bytes = 0.0
        """A running estimate, shared by all calls. It decides how far to look ahead, no more."""

    def read(self, addresses: Sequence[Address]) -> Generator[Fetched]:
        """Each file, or what went wrong with it.

        Later files are fetched while the caller works on earlier ones. Closing the generator
        ends that.
        """
        remote = any(is_url(address.location) for address in addresses)
        # A disk answers sooner than a thread wakes up.
        at_once = min(self._concurrency or (AT_ONCE if remote else 1), len(addresses))
        if at_once > 1:
            yield from self._in_parallel(addresses, at_once)
            return
        for address in addresses:
            with waiting() if remote else nullcontext():
                fetched = self._fetch(address, self._check_size, set())
            yield fetched
            del fetched  # It must be gone before the next is read.

    def _in_parallel(self, addresses: Sequence[Address], at_once: int) -> Generator[Fetched]:
        def admit(number: int, size: int | None) -> None:
            self._check_size(size)
            limit.reserve(number, size or int(self._usual_bytes))

        def work(number: int) -> Fetched:
            stopping.set(limit.closed)
            traffic.set(counts)
            return self._fetch(addresses[number], partial(admit, number), sites)

        def has_room(files: int, _: float) -> bool:
            # Requests that only wait for room would time out, so large files get fewer.
            return files < min(at_once, 1 + math.ceil(AHEAD_BYTES / max(1.0, self._usual_bytes)))

        limit, counts = _ByteLimit(), traffic.get()
        sites = _busy_sites(addresses)
        tasks = (Task(partial(Context().run, work, number)) for number in range(len(addresses)))
        with (
            io_pool() as pool,
            closing(OrderedMap(pool.submit, tasks, has_room)) as files,
            closing(limit),
        ):
            files.fill()
            for fetched in files:
                yield fetched
                del fetched  # It must be gone before the next is read.
                limit.advance()
                files.fill()

    def _fetch(self, address: Address, admit: Admit, sites: set[str]) -> Fetched:
        location, context, wanted = address
        try:
            if not is_url(location):
                return _read_local(location, admit, self._max_file_bytes if self._opener else None)
            if self._opener is not None:
                file = self._opener.open(location, context, admit)
                if wanted is not None and isinstance(file, RangedFile):
                    self._load(file, wanted, admit)
                return file
            data = _fast_get(location, sites, admit) if sites and context.plain else None
            return context.get(location, admit) if data is None else data
        except NotFoundError:
            return BadFile("no such file")
        except ArgumentError as error:
            return BadFile(str(error))
        except Exception as error:
            return error

    def _load(self, file: RangedFile, wanted: Callable[[RangedFile], range], admit: Admit) -> None:
        """Fetch ahead the bytes of a long file that its decoder is going to read."""
        try:
            ahead = wanted(file)[: min(AHEAD_BYTES, self._max_file_bytes)]
        finally:
            file.raise_any_failure()
        admit(len(ahead))
        file.load(ahead.start, ahead.stop)

    def _check_size(self, size: int | None) -> None:
        if size is not None:
            if size > self._max_file_bytes:
                raise BadFile(
                    f"it has {size:,} bytes, more than max_file_bytes={self._max_file_bytes:,}"
                )
            self._usual_bytes += (size - self._usual_bytes) / 8


class _ByteLimit:
    """Holds back a file's body until there is room for it, or until its turn has come."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: dict[int, int] = {}
        self._turn = 0
        self.closed = threading.Event()

    def reserve(self, number: int, size: int) -> None:
        def may_go() -> bool:
            fits = sum(self._held.values()) + size <= AHEAD_BYTES
            return fits or number == self._turn or number in self._held or self.closed.is_set()

        with self._changed:
            self._changed.wait_for(may_go)
            if self.closed.is_set():
                raise CancelledError
            self._held[number] = size

    def advance(self) -> None:
        """The caller is done with the file whose turn it was."""
        with self._changed:
            self._held.pop(self._turn, None)
            self._turn += 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._changed.notify_all()


def _read_local(path: str, admit: Admit, max_ranged_bytes: int | None) -> bytes | RangedFile:
    """A local file. If `max_ranged_bytes` is given, a long one comes as a `RangedFile`."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # A pipe or a device might never end.
            raise BadFile("not a regular file")
        if max_ranged_bytes and status.st_size > min(_WHOLE_FROM_DISK, max_ranged_bytes):
            return on_disk(path, status, max_ranged_bytes)
        admit(status.st_size)
        count_read(status.st_size)
        with open(path, "rb", buffering=0) as file:
            data = file.read(status.st_size + 1)  # `readall` gives up the GIL four times.
            return data if len(data) == status.st_size else data + file.readall()
    except ValueError as error:
        raise BadFile(f"not a valid path ({error})") from error
    except OSError as error:
        if error.errno in _ABOUT_THE_PATH:
            raise BadFile("no such file") from error
        raise DataError(str(error.strerror)) from error


def _busy_sites(addresses: Sequence[Address]) -> set[str]:
    """The web servers that have so many of the URLs that connecting through obstore pays."""
    sites = Counter(parts[1] for url, *_ in addresses if (parts := _PLAIN_URL.fullmatch(url)))
    return {site for site, count in sites.items() if count >= _WORTH_A_STORE}


def _fast_get(url: str, sites: set[str], admit: Admit) -> bytes | None:
    """Try once with obstore. On None, the caller uses `http`, which has the errors and retries.

    With urllib3 alone, decoding photographs from a web server takes a quarter more CPU time, and
    the GIL lets a third as many requests be in flight.
    """
    from feedline.io.stores.bucket import claim_obstore

    if not (parts := _PLAIN_URL.fullmatch(url)) or parts[1] not in sites or not claim_obstore():
        return None
    with _connecting:
        site = _site(parts[1])
    return site.get(parts[2][1:], admit)


@lru_cache(16)
def _site(root: str) -> "_Site":
    return _Site(root)


class _Site:
    """obstore's connections to one web server. After a failure, they go unused for a minute."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._store: Any = None
        self._resting_until = 0.0

    def get(self, path: str, admit: Admit) -> bytes | None:
        if time.monotonic() < self._resting_until:
            return None
        try:
            answer = self._connected().get(path)
            admit(answer.meta["size"])
            count_read(answer.meta["size"])
            return bytes(answer.bytes())
        except (BadFile, CancelledError):
            raise
        except FileNotFoundError:
            return None
        except Exception:
            # A server that is in trouble may ask for a pause, which obstore does not show.
            log.info("%s/%s: the first attempt failed. Trying again at once.", self._root, path)
            self._resting_until = time.monotonic() + _REST_SECONDS
            return None

    def _connected(self) -> Any:
        with _connecting:
            if self._store is None:
                from obstore.store import HTTPStore

                self._store = HTTPStore(
                    self._root,
                    client_options={
                        "allow_http": True,
                        "timeout": timedelta(seconds=TIMEOUT),
                        "user_agent": "feedline",
                    },
                    retry_config={"max_retries": 0},
                )
            return self._store
