"""Works out which samples of a recording make a clip. It is arithmetic, and knows no format."""

import math
from typing import NamedTuple

from feedline.errors import BadFile

_ROUNDING_SECONDS = 0.5
"""A table's durations are rounded, at worst to whole seconds."""
_LONGEST_SECONDS = 1e9


class SampleRange(NamedTuple):
    """Where a clip lies, in samples at the rate of the result."""

    start: int
    stop: float
    """This is infinite for all the rest of a file of unknown length."""
    events: tuple[str, ...]


class AudioSelection(NamedTuple):
    """The segment and the crop that one row asks for, in seconds."""

    offset: float
    duration: float | None
    crop: float | None
    draw: float
    """The random number, from 0 up to 1, that places the crop."""

    @property
    def end(self) -> float:
        return self.offset + (self.duration or math.inf)

    @property
    def seconds(self) -> float:
        """The clip is no longer than this."""
        return min(self.duration or math.inf, self.crop or math.inf)

    def span(self, total: float, rate: int, max_duration: float | None) -> SampleRange:
        """Place the clip in a file of `total` samples, which is infinite if it is not known."""

        def count(seconds: float | None) -> float:
            if seconds is None:
                return math.inf
            return max(1, round(min(seconds, _LONGEST_SECONDS) * rate))

        start, events = round(min(self.offset, _LONGEST_SECONDS) * rate), []
        if start >= total:
            raise BadFile(
                f"the segment starts at {self.offset:g} s, but the file ends at {total / rate:g} s"
            )
        if self.duration is not None and (lack := start + count(self.duration) - total) > 0:
            if lack > _ROUNDING_SECONDS * rate:
                raise BadFile(
                    f"the segment ends at {self.end:g} s, but the file at {total / rate:g} s. "
                    "To take at most so many seconds, pass max_duration and not duration"
                )
            events.append("shorter than duration")
        size = min(count(self.duration), total - start)
        if self.crop is not None:
            if (room := size - count(self.crop)) < 0:
                events.append("shorter than crop")
            else:
                start, size = start + int(self.draw * (room + 1)), count(self.crop)
        if size > count(max_duration):
            size = count(max_duration)
            events.append("truncated")
        return SampleRange(start, start + size, tuple(events))
