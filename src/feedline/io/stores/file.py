"""`File`, which is all that formats see of a file, and the `Store` that holds its bytes."""

import io
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import pyarrow as pa

from feedline.runtime.pools import io_map

if TYPE_CHECKING:
    from feedline.io.stores.context import StorageContext

S = TypeVar("S")
T = TypeVar("T")


class Store(Protocol):
    """Where files lie. It can be pickled. A read fails if the file changed after its listing."""

    @property
    def remote(self) -> bool:
        """Whether a read mostly waits, so that many more than there are CPUs should run at once."""

    @property
    def context(self) -> "StorageContext":
        """The credentials and cache with which to fetch any URLs in the file's rows."""

    def beside(self, file: "File", suffix: str) -> "File | None":
        """The file whose path is this one's followed by `suffix`, if it exists."""

    def read(self, file: "File", start: int, stop: int) -> bytes:
        """Exactly the bytes `start:stop`, which lie within the file."""

    def stream(self, file: "File", start: int, stop: int) -> io.RawIOBase:
        """The bytes from `start` to the file's end. The caller expects to leave off near `stop`."""

    def table_source(
        self, file: "File", ranges: list[tuple[int, int]], *, at_once: bool = False
    ) -> pa.NativeFile:
        """Open the file for Arrow, which is going to read the given `ranges`.

        With `at_once`, a remote store fetches all of them before it returns.
        """

    def check_unchanged(self, file: "File") -> None:
        """Raise if the file changed. It follows a `table_source`, which may bypass the store."""


@dataclass(frozen=True, slots=True)
class File:
    """A file as its listing described it."""

    store: Store
    path: str
    """Where the store finds it, and what errors call it. It holds no secret."""
    name: str
    """Its path from the folder that holds the whole source, which stays the same if data is moved.
    """
    size: int
    version: str = ""
    """Changes when the content does. Unlike the name and size, it is no part of a saved state."""

    def beside(self, suffix: str, instead_of: str = "") -> "File | None":
        """The file with `suffix` added to this one's path, in place of the ending `instead_of`."""
        found = self.store.beside(replace(self, path=self.path.removesuffix(instead_of)), suffix)
        return found and replace(found, name=self.name.removesuffix(instead_of) + suffix)

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        return self.store.read(self, start, stop) if start < stop else b""

    def stream(self, start: int = 0, stop: int | None = None) -> io.BufferedReader:
        stop = self.size if stop is None else min(stop, self.size)
        return io.BufferedReader(self.store.stream(self, start, stop))


def total_size(files: Sequence[File]) -> int:
    return sum(file.size for file in files)


def for_each(look: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """Call `look` on each file. Remote files are done in parallel, to hide their latency."""
    if any(file.store.remote for file in files):
        return together(look, files)
    return [look(file) for file in files]


def together(work: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """Call `work` on each item, in parallel on the I/O pool. No thread is left running."""
    return list(map(work, items) if len(items) < 2 else io_map(work, items))


class ChunkStream(io.RawIOBase):
    """A file object over a generator of bytes, less the first `skip`. It closes the generator."""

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


class SeekableFile(io.RawIOBase):
    """A seekable file object over a `File`. It has no buffer, so each read reaches the store."""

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
