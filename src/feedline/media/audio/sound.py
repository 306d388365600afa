"""What every reader makes of a sound file."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from feedline.errors import BadFile

Run: TypeAlias = tuple[int, NDArray[Any]]
"""The number of its first frame, and frames by channels: floats, or integers at full scale."""

RUN_SAMPLES = 1 << 19
WHOLE_SAMPLES = 1 << 21
"""A clip of no more than this may be held as it was decoded."""


class Damaged(BadFile):
    """One reader cannot make sense of a file, which the next may."""


class Sound(NamedTuple):
    rate: int
    frames: int | None
    """As the header has it."""
    least: int
    """A file that ends before this many frames was cut short."""
    runs: Callable[[int, float], Iterator[Run]]
    """Given `start` and `stop`, runs that cover those frames. They may begin anywhere before."""
    place: Callable[[int, float], range] = lambda start, stop: range(0)
    """The bytes that those runs are going to read, if that is known."""

    @property
    def length(self) -> int | None:
        """In frames, if that is certain."""
        return self.frames if self.frames == self.least else None


def numbered(arrays: Iterable[NDArray[Any]], at: int) -> Iterator[Run]:
    for samples in arrays:
        yield at, samples
        at += len(samples)


def id3_bytes(data: bytes) -> int:
    """The size of the ID3 tag that `data` starts with, or 0."""
    if not data.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * place for place, byte in enumerate(data[9:5:-1]))
