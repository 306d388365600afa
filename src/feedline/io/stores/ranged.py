"""Opens a long media file, on a disk or a server, so that a decoder can read parts of it.

Many rows are often segments of one file. So the first bytes of recent files are kept, along with
the notes that decoders have made about them.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

from feedline.data.ranged_file import RangedFile
from feedline.errors import DataError
from feedline.io.stores.client import Admit, changed
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File
from feedline.runtime.metrics import count_read
from feedline.runtime.task import waiting

__all__ = ["RangedFile", "RemoteOpener", "on_disk"]

_HEAD_BYTES, _DISK_HEAD_BYTES = 64 << 10, 16 << 10
_KEPT_HEADS = 256
_LONG_IN_A_ROW = 8
_PATIENCE = 1.0


def on_disk(path: str, status: os.stat_result, max_bytes: int) -> RangedFile:
    file = _OnDisk(path, status.st_size, status.st_mtime_ns)
    head, notes = _head_on_disk(
        file, status.st_ctime_ns, min(_DISK_HEAD_BYTES, max_bytes, file.size)
    )
    return RangedFile(file.size, head, file.read, max_bytes=max_bytes, notes=notes)


class _OnDisk(NamedTuple):
    path: str
    size: int
    modified: int

    def read(self, start: int, stop: int) -> bytes:
        """No descriptor stays open, so a file that is never decoded needs no closing."""
        try:
            with open(self.path, "rb") as file:
                file.seek(start)
                data, now = file.read(stop - start), os.fstat(file.fileno())
        except OSError as error:
            raise DataError(str(error.strerror)) from error
        count_read(len(data))
        if len(data) < stop - start or now.st_mtime_ns != self.modified:
            raise changed(self.path)
        return data


@lru_cache(_KEPT_HEADS)
def _head_on_disk(file: _OnDisk, changed_at: int, size: int) -> tuple[bytes, dict[str, Any]]:
    """A file's first bytes and its notes.

    `changed_at` is only part of the cache's key. It tells apart a copy that has kept the
    modification time of the file that it replaced.
    """
    return file.read(0, size), {}


def _from_server(file: File, start: int, stop: int) -> bytes:
    with waiting():
        return file.read(start, stop)


class _Head:
    """What is known of a URL: that the file is short, or else its description and first bytes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.short = False
        self.notes: dict[str, Any] = {}
        self.found: tuple[File, bytes] | None = None

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Wait briefly for another thread that is opening the same file.

        The lock only saves requests, and its holder may be waiting for this thread to make room.
        """
        held = self._lock.acquire(timeout=_PATIENCE)
        try:
            yield
        finally:
            if held:
                self._lock.release()


class RemoteOpener:
    """Opens a URL with one request, which brings all of a short file or the start of a long one."""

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
                found, head.found = opened, (opened[0], opened[1][:_HEAD_BYTES])
        if found is None:
            return context.get(url, admit)
        file, data = found
        return RangedFile(
            file.size,
            data,
            partial(_from_server, file),
            remote=True,
            max_bytes=self._max_bytes,
            notes=head.notes,
        )

    def _request(
        self, url: str, context: StorageContext, admit: Admit
    ) -> bytes | tuple[File, bytes]:
        """Ask for a file whose size is not yet known. After many long files, ask for less of it."""
        most = min(self._whole_bytes, self._max_bytes)
        asked = min(most, _HEAD_BYTES) if self._long_in_a_row >= _LONG_IN_A_ROW else most
        opened = context.get_start(url, asked, admit)
        if isinstance(opened, tuple) and (file := opened[0]).size <= most:
            # A decoder may treat a whole file differently, so the files before must not decide.
            admit(file.size)
            opened = opened[1] + file.read(len(opened[1]), file.size)
        self._long_in_a_row = 0 if isinstance(opened, bytes) else self._long_in_a_row + 1
        return opened
