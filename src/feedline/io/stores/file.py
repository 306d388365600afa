"""A file as a listing describes it, and the store that holds its bytes."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, TypeVar

import pyarrow as pa

from feedline.runtime.pools import io_map

if TYPE_CHECKING:
    from feedline.io.stores.access import Access

S = TypeVar("S")
T = TypeVar("T")


class Store(Protocol):
    """Picklable. Every method fails if the file is no longer what the listing saw."""

    @property
    def remote(self) -> bool:
        """Whether a read mostly waits, so that many more than there are CPUs should run at once."""

    @property
    def access(self) -> "Access":
        """For the URLs that the file's rows may hold."""

    def beside(self, file: "File", suffix: str) -> "File | None":
        """The file whose path is this one's and `suffix`, if there is one."""

    def read(self, file: "File", start: int, stop: int) -> bytes:
        """Exactly the bytes `start:stop`, which lie within the file."""

    def stream(self, file: "File", start: int, stop: int) -> io.RawIOBase:
        """The bytes from `start` to the file's end. The caller expects to leave off near `stop`."""

    def table_source(self, file: "File", ranges: list[tuple[int, int]]) -> pa.NativeFile:
        """The file for Arrow to seek in. It is going to read `ranges`."""


@dataclass(frozen=True, slots=True)
class File:
    store: Store
    path: str
    """Where the store finds it, and what errors call it. It holds no secret."""
    name: str
    """Relative to the folder that holds the whole source, so that moving the data keeps it."""
    size: int
    version: str = ""
    """Changes when the content does. Unlike the name and size, it is no part of a saved state."""

    def beside(self, suffix: str) -> "File | None":
        found = self.store.beside(self, suffix)
        return found and replace(found, name=self.name + suffix)

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        return self.store.read(self, start, stop) if start < stop else b""

    def stream(self, start: int = 0, stop: int | None = None) -> io.BufferedReader:
        stop = self.size if stop is None else min(stop, self.size)
        return io.BufferedReader(self.store.stream(self, start, stop))


def total_size(files: Sequence[File]) -> int:
    return sum(file.size for file in files)


def for_each(look: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """Take a short look at each file. Remote ones are looked at together, to hide their latency."""
    if any(file.store.remote for file in files):
        return together(look, files)
    return [look(file) for file in files]


def together(work: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """`work` for each item, many at once. It is for work that waits, and leaves no thread."""
    return list(map(work, items) if len(items) < 2 else io_map(work, items))
