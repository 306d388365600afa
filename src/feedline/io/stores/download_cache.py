"""The download cache: the parts of remote files that were read, kept in a folder.

A file is kept as blocks, so that reading one column of it never costs the whole. Whoever lacks a
block takes a lock and fetches a run of them, and other ranks wait for that and then read the disk.

downloads-1/3f/3f9c…   a blob, followed by its CRC-32
downloads-1/used       no less than the bytes that the blobs take
downloads-1/incoming   the blob being written, until it is renamed
downloads-1/locks/     locks of the operating system, which end with their process
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias, TypeVar

from feedline.errors import ArgumentError, warn
from feedline.runtime.task import sleep

T = TypeVar("T")
Fetch: TypeAlias = Callable[[int, int], Generator[memoryview, None, None]]

BLOCK_BYTES = 1 << 20
_RUN_BLOCKS = 8

_FORMAT = 1
_DISK_BLOCK = 4096
_AFTER_EVICTION = 0.9
_PATIENCE = 60.0
"""For another's lock. Past it, the holder is taken to be stuck, and its work is done without it."""
_POLL = 0.005

_writing: dict[tuple[int, Path], threading.Lock] = {}
"""So that the threads of a process queue, and only one of them polls the lock file."""


class BlobCache:
    """Named blobs in a folder, under a size cap.

    Several processes may share the folder, and any of them may be killed at any time.
    """

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int) -> None:
        self._root = Path(folder).expanduser().absolute() / f"downloads-{_FORMAT}"
        self._max_bytes = max_bytes
        self.writable = True
        try:
            (self._root / "locks").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if not self._root.parent.is_dir():
                raise ArgumentError(
                    f"read: cache is {str(folder)!r}, but that folder cannot be made "
                    f"({error.strerror})."
                ) from error
            self._give_up(error)

    def has(self, name: str) -> bool:
        return os.path.exists(self._path(name))

    def get(self, name: str) -> memoryview | None:
        """The blob, or None if it is missing or damaged."""
        try:
            data = memoryview(self._path(name).read_bytes())
        except OSError:
            return None
        if _checksum(data[:-4]) != data[-4:]:
            return None
        with suppress(OSError):
            os.utime(self._path(name))
        return data[:-4]

    def put(self, name: str, data: bytes) -> None:
        """Keep a blob, dropping those unused for longest to make room. It never raises."""
        size = _on_disk(len(data) + 4)
        if not self.writable or size > self._max_bytes:
            return
        checksum, incoming = _checksum(data), self._root / "incoming"
        queue = _writing.setdefault((os.getpid(), self._root), threading.Lock())
        try:
            with queue, self._lock("write") as held:
                if not held:
                    raise TimeoutError(0, "another process does not let go of its lock")
                try:
                    self._reserve(size)
                    with incoming.open("wb") as file:
                        file.writelines((data, checksum))
                    self._path(name).parent.mkdir(exist_ok=True)
                    incoming.replace(self._path(name))
                finally:
                    incoming.unlink(missing_ok=True)
        except OSError as error:
            self._give_up(error)

    @contextmanager
    def claim(self, name: str) -> Iterator[None]:
        """Make others who want the same bytes wait. That only saves work, so it never fails."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(self._lock(name[:3]))
            yield

    def _path(self, name: str) -> Path:
        return self._root / name[:2] / name

    @contextmanager
    def _lock(self, name: str) -> Iterator[bool]:
        from filelock import FileLock, Timeout

        lock = FileLock(self._root / "locks" / name)
        deadline = time.monotonic() + _PATIENCE
        while not lock.is_locked and time.monotonic() < deadline:
            try:
                lock.acquire(blocking=False)
            except Timeout:
                sleep(_POLL)
            except NotImplementedError as error:
                raise OSError(0, "its file system has no locks") from error
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def _reserve(self, size: int) -> None:
        """Count bytes before they are written, so that a kill can only leave the count too high."""
        counter = self._root / "used"
        counter.touch()
        with counter.open("r+b") as file:
            text = file.read()
            used = int(text) if text.isdigit() else None
            if used is None or used + size > self._max_bytes:
                used = self._evict(size)
            file.seek(0)
            file.write(b"%020d" % (used + size))
            file.truncate()

    def _evict(self, room: int) -> int:
        """Make `room`, and some more so that this is rare. Returns the bytes that remain."""
        blobs = []
        for path in self._root.glob("[0-9a-f][0-9a-f]/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                blobs.append((status.st_mtime_ns, _on_disk(status.st_size), str(path)))
        used = sum(size for _, size, _ in blobs)
        for _, size, name in sorted(blobs):
            if used + room <= self._max_bytes * _AFTER_EVICTION:
                break
            Path(name).unlink(missing_ok=True)
            used -= size
        return used

    def _give_up(self, error: OSError) -> None:
        was_writable, self.writable = self.writable, False
        if was_writable:
            warn(
                f"read: the cache {self._root.parent} cannot be written ({error.strerror}). What "
                "it holds is still used, and the rest is streamed. Free some space, lower "
                "max_cache_bytes, or choose another folder."
            )


class DownloadCache:
    """Keeps remote files in a `BlobCache`, and fetches whatever is missing or damaged there."""

    def __init__(self, blobs: BlobCache) -> None:
        self._blobs = blobs

    def whole(self, key: str, fetch: Callable[[], T], found: Callable[[int], object]) -> bytes | T:
        """A whole object, from the cache or else from `fetch`, whose result is kept if it is bytes.

        If the object is in the cache, `found` is called with its size.
        """
        if (data := self._blobs.get(name := _name(key))) is not None:
            found(len(data))
            return bytes(data)
        if isinstance(fetched := fetch(), bytes):
            self._blobs.put(name, fetched)
        return fetched

    def part(
        self, key: str, size: int, start: int, stop: int, fetch: Fetch, ranges: bool
    ) -> Generator[memoryview, None, None]:
        """The bytes `start:stop` of the version of a file that `key` stands for."""
        first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        for block in range(first, last):
            at = block * BLOCK_BYTES
            data = self._blobs.get(_name(key, block))
            if data is None and self._blobs.writable:
                # Runs start short, as the caller may only want a look. Without ranges, the server
                # sends all that stands before a block anyway.
                end = min(last, 2 * block - first + 1, (block // _RUN_BLOCKS + 1) * _RUN_BLOCKS)
                run = range(block, end) if ranges else range(-(-size // BLOCK_BYTES))
                data = self._fill(key, size, block, run, fetch)
            if data is None:
                yield from fetch(max(start, at), stop)
                return
            yield data[max(0, start - at) : stop - at]

    def _fill(self, key: str, size: int, wanted: int, run: range, fetch: Fetch) -> memoryview:
        """Fetch and keep the blocks of `run`, until one is kept already. Return `wanted`'s."""
        with self._blobs.claim(_name(key, run.start // _RUN_BLOCKS)):
            if (found := self._blobs.get(_name(key, wanted))) is not None:
                return found
            later = range(wanted + 1, run.stop)
            end = next((b for b in later if self._blobs.has(_name(key, b))), run.stop)
            with closing(fetch(run.start * BLOCK_BYTES, min(size, end * BLOCK_BYTES))) as chunks:
                for block, data in enumerate(_blocks(chunks), run.start):
                    self._blobs.put(_name(key, block), data)
                    if block == wanted:
                        found = memoryview(data)
        assert found is not None
        return found


def _blocks(chunks: Iterator[memoryview]) -> Iterator[bytes]:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) >= BLOCK_BYTES:
            yield bytes(memoryview(held)[:BLOCK_BYTES])
            del held[:BLOCK_BYTES]
    if held:
        yield bytes(held)


def _name(key: str, block: int = -1) -> str:
    """A hash, so that no name that a server chose, and no secret, reaches the disk."""
    return hashlib.sha256(f"{block} {key}".encode(errors="surrogatepass")).hexdigest()[:40]


def _checksum(data: bytes | memoryview) -> bytes:
    from isal import isal_zlib

    return isal_zlib.crc32(data).to_bytes(4, "little")


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK
