"""A file that a decoder seeks in. It fetches only the ranges that are read, and knows no store."""

import io
import sys
from collections.abc import Callable
from typing import Any

from feedline.errors import BadFile

_LEAST_AHEAD = {False: 16 << 10, True: 128 << 10}
"""The fewest bytes to fetch at a time, by whether the file is remote."""
_MOST_AHEAD = 8 << 20
_KEPT_BYTES, _KEPT_RANGES = 16 << 20, 32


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
        read: Callable[[int, int], bytes] | None = None,
        *,
        remote: bool = False,
        max_bytes: int | None = None,
        notes: dict[str, Any] | None = None,
    ) -> None:
        self.size, self.remote = size, remote
        self.whole = head if len(head) == size else None
        """All bytes of the file, if it is so short that `head` holds them."""
        self.notes = {} if notes is None else notes
        """A place for what a decoder has found out about the file. Other rows may share it."""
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
        if self.whole is not None:
            return self.whole[start:stop]
        # The head counts too, since its size depends on which files were opened before.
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
        if self.whole:
            return memoryview(self.whole)[start:stop]
        return memoryview(self.between(start, stop))

    def load(self, start: int, stop: int) -> None:
        """Fetch bytes that are going to be read, with one request, and none beyond them."""
        stop = min(stop, self.size, start + _KEPT_BYTES)
        while start < stop and (held := self._holding(start)):
            start = held[0] + len(held[1])
        if start < stop:
            self._fetch(start, stop)

    def _holding(self, at: int) -> tuple[int, bytes] | None:
        """The range in memory that holds the byte `at`, as its start and its data."""
        if at < len(self._head):
            return 0, self._head
        return next((r for r in reversed(self._kept) if 0 <= at - r[0] < len(r[1])), None)

    def _end(self, start: int, stop: int) -> int:
        """Where a fetch should end. The read-ahead grows while reads follow each other."""
        goes_on = start > 0 and self._holding(start - 1) is not None
        self._ahead = max(_LEAST_AHEAD[self.remote], min(_MOST_AHEAD, 4 * self._ahead * goes_on))
        held = [first for first, _ in self._kept if first >= stop]
        return min(self.size, max(stop, start + self._ahead), *held)

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        assert self._read is not None
        fetched = start, self._read(start, stop)
        self._kept = [*self._kept[1 - _KEPT_RANGES :], fetched]
        while len(self._kept) > 1 and sum(len(data) for _, data in self._kept) > _KEPT_BYTES:
            del self._kept[0]
        return fetched
