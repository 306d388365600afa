"""Files in a remote store: as bytes, as streams, and as ranges for Arrow to seek in."""

import io
from bisect import bisect_right
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa

from feedline.errors import DeniedError, NotFoundError
from feedline.io.stores.client import Client, ObjectInfo, download
from feedline.io.stores.file import ChunkStream, File, SeekableFile, together

if TYPE_CHECKING:
    from feedline.io.stores.context import StorageContext

_OVERRUN = 1 << 20
_HEAD_BYTES = 512

_GAP = 32 << 10
"""Bytes that are cheaper to fetch and drop than to leave out with one more request."""
_SMALL = 2 << 20
_MOST_JOINED = 8 << 20
_MOST_STREAMS = 4
"""Each stream holds a connection, and many files may be open. Other ranges come in blocks."""


@dataclass(frozen=True)
class RemoteStore:
    """The `Store` for any `Client`. It adds the download cache, and plans the requests."""

    client: Client = field(repr=False)
    context: "StorageContext"

    remote = True

    def file(self, entry: ObjectInfo) -> File:
        return File(self, entry.path, entry.path.rpartition("/")[2], entry.size, entry.version)

    def beside(self, file: File, suffix: str) -> File | None:
        store = RemoteStore(self.client.beside(file.path + suffix), self.context)
        try:
            return store.file(store.client.describe(file.path + suffix))
        except (NotFoundError, DeniedError):  # Who may not list is told no more than "denied".
            return None

    def read(self, file: File, start: int, stop: int) -> bytes:
        return b"".join(self._chunks(file, start, stop))

    def stream(self, file: File, start: int, stop: int) -> io.RawIOBase:
        def chunks() -> Generator[memoryview, None, None]:
            # A caller that passes `stop` mostly wants the end of one record, and else all the rest.
            end = max(start, stop) if self.client.ranges else file.size
            further = min(file.size, end + _OVERRUN)
            for first, last in ((start, end), (end, further), (further, file.size)):
                if first < last:
                    yield from self._chunks(file, first, last)

        # What arrives before it is asked for waits in the socket: reading ahead costs no thread.
        return ChunkStream(_with_whole_head(chunks()))

    def table_source(
        self, file: File, ranges: list[tuple[int, int]], *, at_once: bool = False
    ) -> pa.NativeFile:
        return pa.PythonFile(PrefetchedFile(file, ranges, at_once=at_once), "r")

    def check_unchanged(self, file: File) -> None:
        """There is nothing to do, since `download` has checked every answer."""

    def _chunks(self, file: File, start: int, stop: int) -> Generator[memoryview, None, None]:
        def fetch(first: int, last: int) -> Generator[memoryview, None, None]:
            return download(
                self.client, file.path, first, last, size=file.size, version=file.version
            )

        if self.context.cache is None:
            return fetch(start, stop)
        key = f"{self.client.identity(file.path)} {file.size} {file.version}"
        return self.context.cache.part(key, file.size, start, stop, fetch, self.client.ranges)


def _with_whole_head(chunks: Generator[memoryview]) -> Generator[bytes | memoryview]:
    """Join the first chunks, so that one `peek` shows enough bytes to recognize a format."""
    with closing(chunks):
        head = next(chunks, memoryview(b""))
        while len(head) < _HEAD_BYTES and (more := next(chunks, None)):
            head = memoryview(b"".join((head, more)))
        yield head
        del head
        yield from chunks


class _PlannedRange:
    """A range that is going to be read, either from a stream or from one block at a time."""

    def __init__(self, file: File, start: int, stop: int, *, small: bool) -> None:
        self.start, self.stop, self.small = start, stop, small
        self._file, self._at, self._held = file, start, b""
        self.stream: io.BufferedReader | None = None

    def begin(self) -> None:
        if self.stream is not None:
            self.stream.peek(1)
        else:
            self._held = self._file.read(
                self.start, self.stop if self.small else self.start + _SMALL
            )

    def read(self, start: int, size: int) -> bytes:
        """Up to `size` bytes, and at least one."""
        size = min(size, self.stop - start)
        if self.stream is not None and start == self._at:
            self._at += size
            return self.stream.read(size)
        if self.stream is not None:
            self.close()
        if not self._at <= start < self._at + len(self._held):
            stop = min(self.stop, start + max(size, _SMALL))
            self._at, self._held = start, self._file.read(start, stop)
        return self._held[start - self._at : start - self._at + size]

    def close(self) -> None:
        if self.stream is not None:
            self.stream.close()
        self.stream, self._held = None, b""


class PrefetchedFile(SeekableFile):
    """A seekable file that fetches ahead the ranges that are going to be read.

    A Parquet reader goes through its column chunks side by side, each from start to end. So small
    chunks are fetched whole, neighbors in one request, and a large one is a stream of its own.
    With `at_once`, all count as small.
    """

    def __init__(self, file: File, ranges: list[tuple[int, int]], *, at_once: bool) -> None:
        super().__init__(file)
        self._ranges = _planned(file, ranges, file.size if at_once else _SMALL)
        self._starts = [each.start for each in self._ranges]
        large = [each for each in self._ranges if not each.small]
        for each in sorted(large, key=lambda each: each.start - each.stop)[:_MOST_STREAMS]:
            each.stream = file.stream(each.start, each.stop)
        together(_PlannedRange.begin, self._ranges)

    def _between(self, start: int, stop: int) -> bytes:
        parts = []
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            if index >= 0 and start < self._ranges[index].stop:
                parts.append(self._ranges[index].read(start, stop - start))
            else:
                parts.append(self._file.read(start, stop))
            start += len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        for each in self._ranges:
            each.close()
        super().close()


def _planned(file: File, ranges: list[tuple[int, int]], most_small: int) -> list[_PlannedRange]:
    """The ranges in order, with small neighbors joined into one request."""
    planned: list[_PlannedRange] = []
    for start, stop in sorted(ranges):
        last = planned[-1] if planned else None
        # A damaged footer may name any bytes.
        start, stop = max(start, last.stop if last else 0), min(stop, file.size)
        small = stop - start <= most_small
        if start >= stop:
            continue
        near = last is not None and start - last.stop <= _GAP and stop - last.start <= _MOST_JOINED
        if last is not None and near and small and last.small:
            last.stop = stop
        else:
            planned.append(_PlannedRange(file, start, stop, small=small))
    return planned
