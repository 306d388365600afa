"""Keeps data between XGBoost's passes, so that the pipeline runs once and all passes are equal."""

import mmap
import pickle
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from feedline.errors import ArgumentError, DataError

T = TypeVar("T")

MEMORY_BYTES = 4 << 20
_MAPPED_BYTES = 256 << 10


def make_scratch(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"scratch is {folder}, which is no folder ({error}).") from error


class ScratchFile:
    """The first items stay in memory, and the rest go to a file.

    The file has no name, so the system removes it however the process ends. Each item is mapped
    by itself, so that only the one in use counts as the process's memory.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._memory_left = MEMORY_BYTES
        self._file: IO[bytes] | None = None

    def store(self, item: T, *, in_place: bool = False) -> Callable[[], T]:
        """Returns the way to get the item back. `in_place` is for what lies on a device."""
        if in_place:
            return lambda: item
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(item, protocol=5, buffer_callback=buffers.append)
        parts = [memoryview(head), *(buffer.raw() for buffer in buffers)]
        sizes = [len(part) for part in parts]
        if sum(sizes) <= self._memory_left:
            self._memory_left -= sum(sizes)
            return partial(_unpickle, b"".join(_padded(parts)), sizes)
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            start = self._file.seek(0, 2)
            self._file.writelines(_padded(parts))
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"The rows cannot be kept in {self._folder or tempfile.gettempdir()} "
                f"({error.strerror}). Pass scratch= a folder with 4 bytes of room for each value."
            ) from error
        return partial(self._read, start, self._file.tell() - start, sizes)

    def _read(self, start: int, length: int, sizes: list[int]) -> Any:
        assert self._file is not None
        if length < _MAPPED_BYTES:
            self._file.seek(start)
            return _unpickle(self._file.read(length), sizes)
        lead = start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(
            self._file.fileno(), lead + length, access=mmap.ACCESS_READ, offset=start - lead
        )
        return _unpickle(memoryview(pages)[lead:], sizes)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _padded(parts: list[memoryview]) -> list[memoryview | bytes]:
    """Arrays are used where they lie, so each must start at an aligned address."""
    return [each for part in parts for each in (part, bytes(-len(part) % 16))]


def _unpickle(content: bytes | memoryview, sizes: list[int]) -> Any:
    parts, start = [], 0
    for size in sizes:
        parts.append(memoryview(content)[start : start + size])
        start += size + -size % 16
    return pickle.loads(parts[0], buffers=parts[1:])
