"""Reads forward through a file from any offset, and remembers small facts about each file."""

import io
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from feedline.io.stores.file import File
from feedline.runtime.task import check_still_wanted, files_in_use

T = TypeVar("T")

_SKIP_BYTES = 1 << 20
_NEAR = 16 << 10
"""Less than this is read through, since opening a remote file again takes a request."""
_WHOLE_BYTES = 2 << 20
"""A range up to this size is read at once, which frees its connection."""
_LEAST_MORE = 16 << 10


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass
class ByteCursor:
    """A position in a file. Its offsets count the bytes after any decompression and recoding."""

    file: File
    head: bytes
    """The first bytes, where they were read already to be looked at."""
    direct: bool
    """Whether offsets are those of the stored file, so that it can be entered anywhere."""
    _stream: _Readable
    offset: int = 0
    end: int | None = None
    """Where the file is taken to end."""

    @classmethod
    def at(cls, file: File, start: int, stop: int) -> "ByteCursor":
        """A cursor at `start`, in a stream that is expected to be read up to about `stop`."""
        return cls(file, b"", True, file.stream(start, stop), start)

    @classmethod
    def by_ranges(cls, file: File, start: int, stop: int | None) -> "ByteCursor":
        """Like `at`, but what is read past `stop` is requested a little at a time."""
        ranges = _GrowingRanges(file, start, file.size if stop is None else stop)
        return cls(file, b"", True, ranges, start)

    def read(self, size: int) -> bytes:
        """`size` bytes, unless the file ends."""
        size = size if self.end is None else max(0, min(size, self.end - self.offset))
        data = self.head[self.offset : self.offset + size]
        if len(data) < size:
            data += self._stream.read(size - len(data))
        self.offset += len(data)
        return data

    def look_further(self) -> bool:
        """Double the length of `head`, before any `read`. Returns whether the file had more."""
        more = self._stream.read(len(self.head))
        self.head += more
        return bool(more)

    def skip_to(self, offset: int, stop: int | None = None) -> None:
        """Move forward to `offset`. `stop` is about how far the caller is then going to read."""
        if self.direct and offset > max(self.offset, len(self.head)) + _NEAR:
            self._stream, self.offset = self.file.stream(offset, stop), offset
        while self.offset < offset and self.read(min(_SKIP_BYTES, offset - self.offset)):
            check_still_wanted()  # A resume may have gigabytes to inflate.


class _GrowingRanges:
    """Reads `start:stop` with one request, and anything beyond it with small, growing ones.

    A read ends where its request does, so that none is made before its bytes are needed.
    """

    def __init__(self, file: File, start: int, stop: int) -> None:
        self._file, self._more = file, max(_LEAST_MORE, min(stop - start, _WHOLE_BYTES) // 4)
        self._request(start, stop)

    def read(self, size: int) -> bytes:
        if self._at == self._stop:
            self._request(self._at, self._at + self._more)
            self._more = min(2 * self._more, _WHOLE_BYTES)
        data = self._stream.read(min(size, self._stop - self._at))
        self._at += len(data)
        return data

    def _request(self, start: int, stop: int) -> None:
        file = self._file
        self._at, self._stop = start, max(start, min(stop, file.size))
        whole = self._stop - start <= _WHOLE_BYTES
        self._stream = io.BytesIO(file.read(start, stop)) if whole else file.stream(start, stop)


class PerFile(Generic[T]):
    """Caches one small value for each recent file. Threads that ask at once share the work.

    The values are left out when it is pickled.
    """

    def __init__(self, most: int = 1 << 16) -> None:
        self._most = most
        self._values: OrderedDict[object, T] = OrderedDict()
        self._finding: dict[object, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PerFile, (self._most,)

    def get(self, file: File, find: Callable[[File], T]) -> T:
        # A local file may be written anew between runs. A remote one would be refused.
        in_use = None if file.store.remote else files_in_use.get()
        key = file, in_use and in_use.since_ns
        with suppress(KeyError):
            return self._values[key]
        claim = key, os.getpid()  # A lock that was held at a fork is never released in the child.
        lock = self._finding.setdefault(claim, threading.Lock())
        while not lock.acquire(timeout=0.1):
            check_still_wanted()
        try:
            with suppress(KeyError):
                return self._values[key]
            self._values[key] = value = find(file)
            if len(self._values) > self._most:
                self._values.popitem(last=False)
            return value
        finally:
            self._finding.pop(claim, None)
            lock.release()
