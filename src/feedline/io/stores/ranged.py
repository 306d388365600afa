"""Opening a long file on a disk or a server, to be read by ranges."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from feedline.data.ranged_file import RangedFile
from feedline.errors import DataError
from feedline.io.stores.client import Admit, changed
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File
from feedline.runtime.metrics import count_read
from feedline.runtime.task import waiting

__all__ = ["RangedFile", "RemoteOpener", "on_disk"]

HEAD_BYTES = 64 << 10
_KEPT_HEADS = 256
_LONG_IN_A_ROW = 8
_PATIENCE = 1.0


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


def _from_server(file: File, start: int, stop: int) -> bytes:
    with waiting():
        return file.read(start, stop)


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
        """Only its answer tells a file's size. Where all files are long, it asks for little."""
        most = min(self._whole_bytes, self._max_bytes)
        asked = min(most, HEAD_BYTES) if self._long_in_a_row >= _LONG_IN_A_ROW else most
        opened = context.get_start(url, asked, admit)
        is_long = isinstance(opened, tuple) and opened[0].size > most
        self._long_in_a_row = self._long_in_a_row + 1 if is_long else 0
        return opened
