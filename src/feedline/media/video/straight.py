"""The sure way to a video's frames, for files whose packets mislead: decode from the start.

One pass learns the frames' times, as far as they are asked for. Another fetches the chosen ones.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

import av

from feedline.errors import BadFile
from feedline.media.video.container import Container
from feedline.media.video.seeking import JUMP_SECONDS, REORDER, lacks_display_times
from feedline.media.video.selection import USUAL_SECONDS

_BROADCAST = ("mpegts", "mpeg")


class _Entry(NamedTuple):
    seconds: float
    """How long the frame is shown, if it is the last."""
    key: bool
    damaged: bool


class Straight:
    """A `Timeline` of what the decoder gives. Where times are missing or go back, they run on."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._times: list[float] = []
        self._entries: list[_Entry] = []
        self._unlisted = self._list()
        if next(self._unlisted, None) is None:
            raise BadFile("damaged video: none of its frames can be decoded")
        self.start = self._times[0]

    def end(self, limit: float) -> float:
        self._list_past(limit)
        return min(limit, self._times[-1] + self._entries[-1].seconds)

    def times(self, start: float, stop: float, most: int) -> list[float]:
        self._list_past(start)
        first = bisect_left(self._times, start)
        while len(self._times) - first < most and self._times[-1] < stop:
            if next(self._unlisted, None) is None:
                break
        return self._times[first : min(first + most, bisect_left(self._times, stop))]

    def frames(self, times: Sequence[float]) -> Iterator[tuple[float, Any]]:
        self._list_past(times[-1])
        list(islice(self._unlisted, REORDER))
        numbers = [max(0, bisect_right(self._times, time) - 1) for time in times]
        for number in numbers:
            self._check(number)
        decoded, at, frame = self._decoded(), -1, None
        for number in numbers:
            while at < number:
                (frame, _), at = next(decoded), at + 1
            yield self._times[number], frame

    def _check(self, number: int) -> None:
        """A frame is made from those since the last keyframe, and perhaps from the next few."""
        first = next((at for at in range(number, 0, -1) if self._entries[at].key), 0)
        later = takewhile(lambda each: not each.key, self._entries[number + 1 :][:REORDER])
        if any(each.damaged for each in (*self._entries[first : number + 1], *later)):
            raise BadFile(f"damaged video near {self._times[number]:,.2f} s")

    def _list_past(self, time: float) -> None:
        while self._times[-1] <= time and next(self._unlisted, None) is not None:
            pass

    def _list(self) -> Iterator[float]:
        """Lists one more frame for each item taken."""
        decoded, container = self._decoded(), self._container
        by_dts, tick = lacks_display_times(container), container.stream.time_base
        seconds, shift = float(1 / (container.stream.guessed_rate or 1 / USUAL_SECONDS)), 0.0
        for frame, damaged in decoded:
            due = self._times[-1] + seconds if self._times else 0.0
            stamp = frame.dts if by_dts else frame.pts
            time = due if stamp is None else container.seconds(stamp) + shift
            if not self._times:
                new_clock = by_dts  # Those times lag by the frames that the decoder holds back.
            else:
                gap = time - self._times[-1]
                new_clock = container.format in _BROADCAST and not 0 < gap <= JUMP_SECONDS
            if new_clock:
                shift, time = shift + due - time, due
            elif self._times and time <= self._times[-1]:
                time = due
            seconds = float(frame.duration * tick) if frame.duration > 0 else seconds
            self._times.append(time)
            self._entries.append(_Entry(seconds, frame.key_frame, damaged))
            yield time

    def _decoded(self) -> Iterator[tuple[Any, bool]]:
        """Each frame, and whether there was damage in or near it."""
        packets, codec = self._container.from_start(), self._container.codec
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
