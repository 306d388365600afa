"""`Sound`, which is what every reader makes of a sound file, whatever its format."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from feedline.errors import BadFile

SampleRun: TypeAlias = tuple[int, NDArray[Any]]
"""Consecutive frames: the number of the first, and an array of frames by channels. It holds floats,
or integers at full scale."""

RUN_SAMPLES = 1 << 19
"""Readers decode about this many samples at a time."""
WHOLE_SAMPLES = 1 << 21
"""A clip of no more samples than this may be held whole, as it was decoded."""


class Damaged(BadFile):
    """One reader cannot make sense of a file, which the next may."""


class Sound(NamedTuple):
    rate: int
    frames: int | None
    """The length that the header states, if it states one."""
    least: int
    """A file that ends before this many frames was cut short."""
    runs: Callable[[int, float], Iterator[SampleRun]]
    """Given `start` and `stop`, it yields runs that cover those frames. They may begin earlier."""
    place: Callable[[int, float], range] = lambda start, stop: range(0)
    """Given `start` and `stop`, it names the bytes that `runs` is going to read, if that is
    known."""

    @property
    def length(self) -> int | None:
        """The number of frames, if that is certain."""
        return self.frames if self.frames == self.least else None


def numbered(arrays: Iterable[NDArray[Any]], at: int) -> Iterator[SampleRun]:
    for samples in arrays:
        yield at, samples
        at += len(samples)


def id3_bytes(data: bytes) -> int:
    """The size of the ID3 tag that `data` starts with, or 0."""
    if not data.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * place for place, byte in enumerate(data[9:5:-1]))
