"""Two stores that wrap another one: `Recorder` takes checksums, and `Checked` verifies them.

An index uses them to notice that a file has changed. A size would miss a change in place, and a
time or an ETag does not survive a copy.
"""

import io
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.errors import DataError, NotFoundError
from feedline.io.stores.client import ChangedError
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import ChunkStream, File, Store
from feedline.io.stores.local import FileChangedError
from feedline.order.indices import Indices
from feedline.runtime.task import check_still_wanted


def checksum(data: bytes | bytearray | memoryview) -> int:
    from isal import isal_zlib

    return isal_zlib.crc32(data)


@dataclass(eq=False)
class _Wrapper:
    """Passes every call on to the store that it wraps."""

    store: Store

    @property
    def remote(self) -> bool:
        return self.store.remote

    @property
    def context(self) -> StorageContext:
        return self.store.context

    def beside(self, file: File, suffix: str) -> File | None:
        return self.store.beside(self._unwrapped(file), suffix)

    def table_source(
        self, file: File, ranges: list[tuple[int, int]], *, at_once: bool = False
    ) -> pa.NativeFile:
        return self.store.table_source(self._unwrapped(file), ranges, at_once=at_once)

    def check_unchanged(self, file: File) -> None:
        self.store.check_unchanged(self._unwrapped(file))

    def _unwrapped(self, file: File) -> File:
        """The same file, in the wrapped store."""
        return File(self.store, file.path, file.name, file.size, file.version)


class Recorder(_Wrapper):
    """Takes checksums of one file from `start` on, as a side effect of reading `self.file`.

    It holds the bytes that were read until `cut` ends a range.
    """

    def __init__(self, file: File, start: int) -> None:
        super().__init__(file.store)
        self.file = File(self, file.path, file.name, file.size, file.version)
        self.ranges: list[tuple[int, int]] = []
        """The length and the checksum of each."""
        self._start, self._held = start, bytearray()

    def read(self, file: File, start: int, stop: int) -> bytes:
        self.keep(start, data := self.store.read(self._unwrapped(file), start, stop))
        return data

    def stream(self, file: File, start: int, stop: int) -> io.RawIOBase:
        return _RecordedStream(self, self.store.stream(self._unwrapped(file), start, stop), start)

    def keep(self, at: int, data: bytes | memoryview) -> None:
        """Hold whatever of `data`, which was read at `at`, continues the bytes held so far."""
        check_still_wanted()
        if 0 <= (known := self._start + len(self._held) - at) < len(data):
            self._held += memoryview(data)[known:]

    def cut(self, at: int) -> None:
        """End the current range at byte `at`, after reading any of it that is still unread."""
        self.file.read(self._start + len(self._held), at)
        if (length := at - self._start) > 0:
            self.ranges.append((length, checksum(memoryview(self._held)[:length])))
            del self._held[:length]
            self._start = at

    def cut_every(self, length: int) -> None:
        """Cut all that has been read so far into ranges of `length` bytes."""
        while len(self._held) >= length:
            self.cut(self._start + length)

    def close(self) -> None:
        self._held = bytearray()


class _RecordedStream(io.RawIOBase):
    def __init__(self, recorder: Recorder, stream: io.RawIOBase, at: int) -> None:
        self._recorder, self._stream, self._at = recorder, stream, at

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto(buffer) or 0
        self._recorder.keep(self._at, memoryview(buffer)[:size])
        self._at += size
        return size

    def close(self) -> None:
        self._stream.close()
        super().close()


@dataclass(eq=False)
class Checksums:
    """The checksums of many files. A file's ranges lie end to end, up to its last byte."""

    index: str
    """The path of the index that holds them."""
    names: Sequence[str]
    firsts: Indices
    """The number of each file's first range."""
    edges: Indices
    """Where each range starts, and where the last ends, if all files are laid end to end."""
    values: Indices

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    def of(self, file: File, start: int) -> tuple[Indices, Indices]:
        """The edges and checksums of the ranges that end after `start`."""
        number = self._numbers[file.name]
        first, last = self.firsts[number : number + 2].tolist()
        shift = int(self.edges[last]) - file.size
        first = min(max(first, int(self.edges.searchsorted(start + shift, "right")) - 1), last)
        return self.edges[first : last + 1], self.values[first:last]

    def refusal(self, path: str, problem: str) -> str:
        """The message for a file that does not match the index."""
        return (
            f"read: {path} {problem} the index {self.index} has. If that index is of other data, "
            "give index= another path. Else put the file back, or run `feedline index --update`, "
            "after which saved states may not resume."
        )


@dataclass(eq=False)
class Checked(_Wrapper):
    """Reads whole ranges, and gives no byte of one whose checksum is wrong."""

    checksums: Checksums

    def read(self, file: File, start: int, stop: int) -> bytes:
        edges, values = self._ranges(file, start, stop)
        first, last = min(start, edges[0]), edges[-1] if values else stop
        with self._explaining(file):
            data = self.store.read(self._unwrapped(file), first, last)
        for (low, high), value in zip(pairwise(edges), values, strict=True):
            self._check(file, memoryview(data)[low - first : high - first], value)
        return data[start - first : stop - first]

    def stream(self, file: File, start: int, stop: int) -> io.RawIOBase:
        edges, values = self.checksums.of(file, start)
        if start < (first := file.size - int(edges[-1] - edges[0])):
            return self.store.stream(self._unwrapped(file), start, stop)
        end = self._ranges(file, max(start, stop - 1), stop)[0][-1]

        def runs() -> Generator[bytes]:
            with self._explaining(file), self._unwrapped(file).stream(first, end) as stream:
                for number, value in enumerate(values):
                    data = stream.read(int(edges[number + 1] - edges[number]))
                    self._check(file, data, value)
                    yield data

        return ChunkStream(runs(), start - first)

    def table_source(
        self, file: File, ranges: list[tuple[int, int]], *, at_once: bool = False
    ) -> pa.NativeFile:
        with self._explaining(file):
            return super().table_source(file, ranges, at_once=at_once)

    def check_unchanged(self, file: File) -> None:
        with self._explaining(file):
            super().check_unchanged(file)

    def _ranges(self, file: File, start: int, stop: int) -> tuple[list[int], list[int]]:
        """The offsets in the file and the checksums of the ranges that `start:stop` touches."""
        edges, values = self.checksums.of(file, start)
        shift = edges[-1] - file.size
        count = np.searchsorted(edges, stop + shift)
        return (edges[: count + 1] - shift).tolist(), values[:count].tolist()

    def _check(self, file: File, data: bytes | memoryview, value: int) -> None:
        if checksum(data) != value:
            raise self._changed(file)

    def _changed(self, file: File) -> FileChangedError:
        return FileChangedError(self.checksums.refusal(file.path, "differs from the file that"))

    @contextmanager
    def _explaining(self, file: File) -> Iterator[None]:
        try:
            yield
        except ChangedError as error:
            raise self._changed(file) from error
        except (NotFoundError, DataError, FileNotFoundError) as error:
            if not any(isinstance(each, FileNotFoundError) for each in (error, error.__cause__)):
                raise
            problem = "does not exist, but is among the files that"
            raise NotFoundError(self.checksums.refusal(file.path, problem)) from error
