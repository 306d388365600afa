"""A long file that a decoder seeks in, of which only the ranges that it reads are fetched."""

import io
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from feedline.errors import BadFile, DataError
from feedline.io.stores.client import Admit, changed
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File
from feedline.runtime.metrics import count_read
from feedline.runtime.task import waiting

ReadRange: TypeAlias = Callable[[int, int], bytes]

HEAD_BYTES = 64 << 10
_LEAST_AHEAD = {False: 16 << 10, True: 128 << 10}
"""From a disk, and from a server."""
_MOST_AHEAD = 8 << 20
_KEPT_BYTES, _KEPT_RANGES = 16 << 20, 32
_KEPT_HEADS = 256
_LONG_IN_A_ROW = 8
_PATIENCE = 1.0


class RangedFile(io.RawIOBase):
    """A file object for PyAV and soundfile. It reads further ahead while reads follow each other.

    Those libraries call `read` from C, and take its failure for the file's end or for damage. So
    `read` never raises. It gives nothing more, and leaving the file's `with` block raises the
    failure, in place of whatever the decoder made of it.
    """

    def __init__(
        self,
        size: int,
        head: bytes,
        read: ReadRange | None = None,
        *,
        remote: bool = False,
        max_bytes: int | None = None,
        notes: dict[str, Any] | None = None,
    ) -> None:
        self.size, self.remote = size, remote
        self.whole = head if len(head) == size else None
        """All its bytes, if it is a short file."""
        self.notes = {} if notes is None else notes
        """For what a decoder has worked out about the file. Other rows of it may share them."""
        self._head, self._read, self._max_bytes = head, read, max_bytes
        self._kept: list[tuple[int, bytes]] = []
        self._at = self._given = self._ahead = 0
        self._failure: BaseException | None = None

    @classmethod
    def of(cls, data: bytes) -> "RangedFile":
        return cls(len(data), data)

    def __exit__(self, *_: object) -> None:
        self._kept = []
        self.raise_any_failure()

    def raise_any_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, min((0, self._at, self.size)[whence] + offset, sys.maxsize))
        return self._at

    def read(self, size: int = -1) -> bytes:
        try:
            data = self.between(self._at, self.size if size < 0 else self._at + size)
        except BaseException as failure:
            self._failure = failure
            return b""
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def between(self, start: int, stop: int) -> bytes:
        """The bytes `start:stop`, as far as the file goes. Unlike `read`, it raises."""
        self.raise_any_failure()
        if stop <= len(self._head):
            return self._head[start:stop]
        stop, parts = min(stop, self.size), []
        self._given += max(0, stop - start)
        if self._max_bytes is not None and min(self._given, self.size) > self._max_bytes:
            raise BadFile(
                f"more than max_file_bytes={self._max_bytes:,} of its {self.size:,} bytes "
                "would have to be read"
            )
        while start < stop:
            first, data = self._holding(start) or self._fetch(start, self._end(start, stop))
            parts.append(data[start - first : stop - first])
            start += len(parts[-1])
        return b"".join(parts)

    def view(self, start: int, stop: int) -> memoryview:
        """Like `between`, but a short file's bytes are not copied."""
        return (
            memoryview(self.whole)[start:stop]
            if self.whole
            else memoryview(self.between(start, stop))
        )

    def load(self, start: int, stop: int) -> None:
        """Fetch bytes that are going to be read, with one request, and none beyond them."""
        stop = min(stop, self.size, start + _KEPT_BYTES)
        while start < stop and (held := self._holding(start)):
            start = held[0] + len(held[1])
        if start < stop:
            self._fetch(start, stop)

    def _holding(self, at: int) -> tuple[int, bytes] | None:
        if at < len(self._head):
            return 0, self._head
        return next((r for r in reversed(self._kept) if 0 <= at - r[0] < len(r[1])), None)

    def _end(self, start: int, stop: int) -> int:
        goes_on = start > 0 and self._holding(start - 1) is not None
        self._ahead = max(_LEAST_AHEAD[self.remote], min(_MOST_AHEAD, 4 * self._ahead * goes_on))
        held = [first for first, _ in self._kept if first >= stop]
        return min(self.size, max(stop, start + self._ahead), *held)

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        assert self._read is not None
        if self.remote:
            with waiting():
                fetched = start, self._read(start, stop)
        else:
            fetched = start, self._read(start, stop)
        self._kept = [*self._kept[1 - _KEPT_RANGES :], fetched]
        while len(self._kept) > 1 and sum(len(data) for _, data in self._kept) > _KEPT_BYTES:
            del self._kept[0]
        return fetched


def on_disk(path: str, status: os.stat_result, max_bytes: int) -> RangedFile:
    return RangedFile(status.st_size, b"", partial(_from_disk, path, status), max_bytes=max_bytes)


def _from_disk(path: str, before: os.stat_result, start: int, stop: int) -> bytes:
    """No descriptor stays open, so a file that is fetched and never decoded needs no closing."""
    try:
        with open(path, "rb") as file:
            file.seek(start)
            data, now = file.read(stop - start), os.fstat(file.fileno())
    except OSError as error:
        raise DataError(str(error.strerror)) from error
    count_read(len(data))
    if len(data) < stop - start or now.st_mtime_ns != before.st_mtime_ns:
        raise changed(path)
    return data


class _Head:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.short = False
        self.notes: dict[str, Any] = {}
        self.found: tuple[File, bytes] | None = None

    @contextmanager
    def claim(self) -> Iterator[None]:
        """It only saves requests, and its holder may be waiting for the caller to make room."""
        held = self._lock.acquire(timeout=_PATIENCE)
        try:
            yield
        finally:
            if held:
                self._lock.release()


class RemoteOpener:
    """Opens URLs with at most one request, which brings all of a short file, or a long one's head.

    The latest heads are kept, since many rows are often segments of one file.
    """

    def __init__(self, whole_bytes: int, max_bytes: int) -> None:
        self._whole_bytes, self._max_bytes = whole_bytes, max_bytes
        self._heads: OrderedDict[tuple[str, StorageContext], _Head] = OrderedDict()
        self._lock = threading.Lock()
        self._long_in_a_row = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteOpener, (self._whole_bytes, self._max_bytes)

    def open(self, url: str, context: StorageContext, admit: Admit) -> bytes | RangedFile:
        with self._lock:
            head = self._heads.setdefault((url, context), _Head())
            self._heads.move_to_end((url, context))
            if len(self._heads) > _KEPT_HEADS:
                self._heads.popitem(last=False)
        with head.claim():
            if (found := head.found) is None and not head.short:
                opened = self._request(url, context, admit)
                if isinstance(opened, bytes):
                    head.short = True
                    return opened
                found, head.found = opened, (opened[0], opened[1][:HEAD_BYTES])
        if found is None:
            return context.get(url, admit)
        file, data = found
        return RangedFile(
            file.size, data, file.read, remote=True, max_bytes=self._max_bytes, notes=head.notes
        )

    def _request(
        self, url: str, context: StorageContext, admit: Admit
    ) -> bytes | tuple[File, bytes]:
        """Only its answer tells a file's size. Where all files are long, it asks for little."""
        most = min(self._whole_bytes, self._max_bytes)
        asked = min(most, HEAD_BYTES) if self._long_in_a_row >= _LONG_IN_A_ROW else most
        opened = context.get_start(url, asked, admit)
        is_long = isinstance(opened, tuple) and opened[0].size > most
        self._long_in_a_row = self._long_in_a_row + 1 if is_long else 0
        return opened
