"""Works out which moments of a video make a clip. It is arithmetic on times, and knows no codec."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from feedline.errors import BadFile

USUAL_SECONDS = 1 / 25
"""How long a frame is shown if nothing says so."""
_ROUNDING = 0.001
"""Matroska keeps times in milliseconds, and so do most tables of segments."""
_SAMPLE = 16
"""How many frames are looked at to estimate the frame rate."""


class Timeline(Protocol):
    """The frames of one video. Each is shown from its own time until that of the next."""

    start: float
    """The time of the first frame."""

    def end(self, limit: float) -> float:
        """The time at which the last frame is over, or `limit` if that comes first."""

    def times(self, start: float, stop: float, most: int) -> list[float]:
        """The times of the first `most` frames from `start` up to `stop`."""

    def frames(self, times: Sequence[float]) -> Iterator[tuple[float, Any]]:
        """Yield the frame shown at each of these ascending times, with its own. Call this last."""


class Choice(NamedTuple):
    times: list[float]
    """The clip is the frames that are shown at these times."""
    distinct: int = 0
    """How many of the first `times` must be those of different frames."""
    shortfall: str | None = None
    """What is missing from a short clip."""


@dataclass(frozen=True)
class FrameSelection:
    frames: int | None
    fps: float | None
    clip: str
    max_frames: int

    def choose(self, video: Timeline, offset: float, duration: float | None, draw: float) -> Choice:
        """Choose the times of a clip. `draw`, from 0 up to 1, places a random clip."""
        start = max(offset, video.start)
        asked = math.inf if duration is None else offset + duration
        if asked <= start:
            raise BadFile(f"the segment ends at {asked:g} s, but the video starts at {start:g} s")
        stop = video.end(min(asked, self._reach(start)))
        if stop - start < _ROUNDING and stop < asked:
            raise BadFile(f"the segment starts at {offset:g} s, but the video ends at {stop:g} s")
        place = {"center": 0.5, "random": draw}.get(self.clip, 0.0)
        if self.frames is None:
            choice = self._all(video, start, stop)
        elif self.clip == "spread":
            choice = _spread(video, start, stop, self.frames)
        elif self.fps is None:
            return _in_a_row(video, start, stop, self.frames, place)
        else:
            return _at_rate(start, stop, self.frames, self.fps, place)
        if choice.shortfall is None and stop + USUAL_SECONDS < asked < math.inf:
            shortfall = f"the segment ends at {asked:g} s, but the video at {stop:g} s"
            return choice._replace(shortfall=shortfall)
        return choice

    def _reach(self, start: float) -> float:
        """A time beyond which the video does not matter, which saves a seek to its end."""
        if self.fps is None or self.clip != "start":
            return math.inf
        return start + (self.frames or self.max_frames) / self.fps + 1

    def _all(self, video: Timeline, start: float, stop: float) -> Choice:
        if self.fps is None:
            times = _starting(video, start, stop, self.max_frames + 1)
            choice = Choice(times, len(times))
        else:
            count = _count(start, stop, self.fps)
            choice = _at_rate(start, stop, min(count, self.max_frames + 1), self.fps, 0)
        if len(choice.times) > self.max_frames:
            raise BadFile(
                f"the clip has more frames than max_frames={self.max_frames:,}. "
                "Take fewer with frames, fps or duration"
            )
        return choice


def _count(start: float, stop: float, fps: float) -> int:
    """Count the times at this rate that lie in the segment."""
    return max(1, math.ceil((stop - start - _slack(1 / fps)) * fps))


def _slack(step: float) -> float:
    """A frame counts as shown this much before its time, which may have been rounded up."""
    return min(_ROUNDING, step / 4)


def _at_rate(start: float, stop: float, frames: int, fps: float, place: float) -> Choice:
    if (count := _count(start, stop, fps)) < frames:
        times = _at_rate(start, stop, count, fps, 0).times
        shortfall = f"{stop - start:.3g} s give {count:,} of {frames:,} frames at fps={fps:g}"
        return Choice(_filled(times, frames), 0, shortfall)
    first = start + place * max(0, stop - start - frames / fps) + _slack(1 / fps)
    return Choice([first + number / fps for number in range(frames)])


def _spread(video: Timeline, start: float, stop: float, frames: int) -> Choice:
    """Choose the middles of `frames` equal parts."""
    step, count = (stop - start) / frames, len(_starting(video, start, stop, frames))
    times = [start + (number + 0.5) * step + _slack(step) for number in range(frames)]
    return Choice(times, 0, _lacking(count, frames))


def _in_a_row(video: Timeline, start: float, stop: float, frames: int, place: float) -> Choice:
    """Choose consecutive frames. `place` goes from 0 for the segment's start to 1 for its end."""
    times = _starting(video, start, stop, max(frames, _SAMPLE) if place else frames)
    if place and len(times) >= max(frames, 2):
        # Listing all frames would read the whole file, so their rate is taken from the first few.
        step = (times[-1] - times[0]) / (len(times) - 1)
        spare = max(0, round((stop - times[0]) / step) - frames)
        aim, back = times[0] + (min(int(place * (spare + 1)), spare) - 0.5) * step, frames * step
        times = video.times(max(aim, start - _ROUNDING), stop - _ROUNDING, frames)
        while len(times) < frames and aim > start:  # They are sparser here, so take the last ones.
            aim, back = aim - back, 2 * back
            times = video.times(max(aim, start - _ROUNDING), stop - _ROUNDING, 1 << 30)[-frames:]
    return Choice(_filled(times, frames), len(times), _lacking(len(times), frames))


def _starting(video: Timeline, start: float, stop: float, most: int) -> list[float]:
    """List the frames that start in the segment, or else the one that is shown all through it."""
    return video.times(start - _ROUNDING, stop - _ROUNDING, most) or [start]


def _filled(times: list[float], frames: int) -> list[float]:
    return times + times[-1:] * (frames - len(times))


def _lacking(count: int, frames: int) -> str | None:
    return f"it has {count:,} of {frames:,} frames" if count < frames else None
