"""Bytes that come in other ways, as the file objects that libraries read."""

import io
from collections.abc import Generator
from typing import Any

from feedline.io.stores.file import File


class Runs(io.RawIOBase):
    """Runs of bytes, one after another. Closing it closes their generator."""

    def __init__(self, runs: Generator[bytes | memoryview], skip: int = 0) -> None:
        self._runs, self._skip = runs, skip
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._held and (run := next(self._runs, None)) is not None:
            self._held = memoryview(run)[self._skip :]
            self._skip = max(0, self._skip - len(run))
        size = min(len(buffer), len(self._held))
        buffer[:size], self._held = self._held[:size], self._held[size:]
        return size

    def close(self) -> None:
        self._runs.close()
        super().close()


class Seekable(io.RawIOBase):
    """A file of any store. Each read is one of the store's."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (target := (0, self._at, self._file.size)[whence] + offset) < 0:
            raise OSError("before the start of the file")
        self._at = target
        return target

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._file.size, self._at + size)
        data = self._between(self._at, stop)
        self._at += len(data)
        return data

    def _between(self, start: int, stop: int) -> bytes:
        return self._file.read(start, stop)
