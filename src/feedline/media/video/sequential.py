"""The sure way to a video's frames, for files whose packets mislead: decode from the start.

One pass learns the frames' times, as far as they are asked for. Another fetches the chosen ones.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import av

from feedline.errors import BadFile
from feedline.media.video.container import Container
from feedline.media.video.seeking import JUMP_SECONDS, REORDER, lacks_display_times
from feedline.media.video.selection import USUAL_SECONDS

_BROADCAST = ("mpegts", "mpeg")
_TIME = attrgetter("time")


class _FrameInfo(NamedTuple):
    time: float
    seconds: float
    """How long the frame is shown, if it is the last."""
    key: bool
    damaged: bool


class SequentialTimeline:
    """A `Timeline` of what the decoder gives. A time that is missing or goes back is made up."""

    def __init__(self, container: Container) -> None:
        self._container, self._unlisted = container, _entries(container)
        self._listed = list(islice(self._unlisted, 1))
        if not self._listed:
            raise BadFile("damaged video: none of its frames can be decoded")
        self.start = self._listed[0].time

    def end(self, limit: float) -> float:
        self._list_past(limit)
        return min(limit, self._listed[-1].time + self._listed[-1].seconds)

    def times(self, start: float, stop: float, most: int) -> list[float]:
        self._list_past(start)
        first = bisect_left(self._listed, start, key=_TIME)
        while len(self._listed) - first < most and self._listed[-1].time < stop and self._list():
            pass
        return [each.time for each in self._listed[first : first + most] if each.time < stop]

    def frames(self, times: Sequence[float]) -> Iterator[tuple[float, Any]]:
        self._list_past(times[-1])
        self._listed += islice(self._unlisted, REORDER)
        numbers = [max(0, bisect_right(self._listed, time, key=_TIME) - 1) for time in times]
        for number in numbers:
            self._check(number)
        decoded, at, frame = _decoded(self._container), -1, None
        for number in numbers:
            while at < number:
                (frame, _), at = next(decoded), at + 1
            yield self._listed[number].time, frame

    def _check(self, number: int) -> None:
        """Refuse a frame if one that it may be made from is damaged, before it or shortly after."""
        listed = self._listed
        first = next((at for at in range(number, 0, -1) if listed[at].key), 0)
        later = takewhile(lambda each: not each.key, listed[number + 1 : number + 1 + REORDER])
        if any(each.damaged for each in chain(listed[first : number + 1], later)):
            raise BadFile(f"damaged video near {listed[number].time:,.2f} s")

    def _list_past(self, time: float) -> None:
        while self._listed[-1].time <= time and self._list():
            pass

    def _list(self) -> bool:
        """List one more frame, if there is one."""
        self._listed += (more := list(islice(self._unlisted, 1)))
        return bool(more)


def _entries(container: Container) -> Iterator[_FrameInfo]:
    by_dts, tick = lacks_display_times(container), container.stream.time_base
    rate = container.stream.guessed_rate
    previous, seconds, shift = None, float(1 / rate) if rate else USUAL_SECONDS, 0.0
    for frame, damaged in _decoded(container):
        due = 0.0 if previous is None else previous + seconds
        stamp = frame.dts if by_dts else frame.pts
        time = due if stamp is None else container.seconds(stamp) + shift
        if previous is None:
            new_clock = by_dts  # Those times lag by the frames that the decoder holds back.
        else:
            new_clock = container.format in _BROADCAST and not 0 < time - previous <= JUMP_SECONDS
        if new_clock:
            shift, time = shift + due - time, due
        elif previous is not None and time <= previous:
            time = due
        previous, seconds = time, float(frame.duration * tick) if frame.duration > 0 else seconds
        yield _FrameInfo(time, seconds, frame.key_frame, damaged)


def _decoded(container: Container) -> Iterator[tuple[Any, bool]]:
    """Yield each frame, and whether there was damage in or near it."""
    packets, codec = container.from_start(), container.codec
    suspects, started = 0, False
    for packet in chain(packets, [None]):
        # A recording may begin between keyframes, which is no damage.
        started = started or packet is None or packet.is_keyframe
        try:
            frames = codec.decode(packet)
        except av.FFmpegError:
            # The frames that the decoder holds back come out first.
            frames, suspects = [], started * (codec.reorder_depth + 1)
        for frame in frames:
            yield frame, frame.is_corrupt or suspects > 0
            suspects -= 1
