"""The fast way to a video's frames: their times come from packets, and few packets are decoded.

Decoding starts at the last keyframe before a wanted frame, and leaves out the frames that no other
one refers to. What comes out is checked against what the packets promised. If they disagree,
`sequential.py` takes over.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import av

from feedline.media.video.container import Container
from feedline.media.video.selection import USUAL_SECONDS

REORDER = 16
"""A frame is stored after at most this many frames that are shown after it."""
JUMP_SECONDS = 10
"""A longer gap in a broadcast stream is a new clock, and no pause. ffmpeg has the same rule."""
_SKIPPING = ("h264", "hevc")
"""Codecs whose decoders can be told, packet by packet, to pass over a frame."""
_INTRA = av.video.frame.PictureType.I
_MOST_QUEUED = 600


class UnreliablePackets(Exception):
    """The packets do not tell which frames the decoder gives, or it met damage."""


class _Packet(NamedTuple):
    time: float
    data: Any


class SeekingTimeline:
    """A `Timeline` from the times of packets. It trusts no count, rate or length in a header."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._reorder = REORDER if container.codec.codec.reorder else 0
        if lacks_display_times(container):
            raise UnreliablePackets
        if (first := next(self._timed(container.from_start()), None)) is None:
            raise UnreliablePackets
        self._first = self.start = first.time
        if first.data.is_discard:  # An edit list hides the first frames.
            if not (shown := self.times(first.time, math.inf, 1)):
                raise UnreliablePackets
            self.start = shown[0]

    def end(self, limit: float) -> float:
        before = last = -math.inf
        ticks = 0
        for time, packet in self._from(limit):
            if packet.is_discard:
                continue
            if time >= limit:
                return limit
            if time > last:
                before, last, ticks = last, time, packet.duration
            else:
                before = max(before, time)
        if last == -math.inf:
            raise UnreliablePackets
        gap = last - before if before > -math.inf else USUAL_SECONDS
        return min(
            limit, last + (float(ticks * self._container.stream.time_base) if ticks else gap)
        )

    def times(self, start: float, stop: float, most: int) -> list[float]:
        times: list[float] = []
        for time, packet in self._from(start):
            if time >= max(start, self._first) and not packet.is_discard:
                insort(times, time)
                if len(times) > min(most, bisect_left(times, stop)) + self._reorder:
                    break
        return times[: min(most, bisect_left(times, stop))]

    def frames(self, times: Sequence[float]) -> Iterator[tuple[float, Any]]:
        run = None
        try:
            for time, following in zip(times, [*times[1:], None], strict=True):
                run = run or _DecodeRun(self._container, self._from(time), times, self._reorder)
                run.read_past(time)
                last = following is None or self._container.has_keyframe(run.latest, following)
                yield run.frame_at(time, last)
                run = None if last else run
        except av.FFmpegError as error:
            raise UnreliablePackets from error

    def _from(self, time: float) -> Iterator[_Packet]:
        return self._timed(self._container.from_keyframe(time, self._first))

    def _timed(self, packets: Iterator[Any]) -> Iterator[_Packet]:
        """Yield the packets from the first keyframe on, each with its time."""
        container, started, clock = self._container, False, None
        for packet in packets:
            if not (started := started or packet.is_keyframe):
                continue
            if packet.pts is None:
                raise UnreliablePackets
            if not container.indexed and packet.dts is not None:
                previous, clock = clock, container.seconds(packet.dts)
                if previous is not None and not 0 < clock - previous <= JUMP_SECONDS:
                    raise UnreliablePackets
            yield _Packet(container.seconds(packet.pts), packet)


def lacks_display_times(container: Container) -> bool:
    """Whether it is an AVI with B-frames, for which FFmpeg's guesses at times are often wrong."""
    return container.format == "avi" and bool(container.codec.has_b_frames)


class _DecodeRun:
    """One pass over packets from a keyframe on, to the frames shown at ascending `targets`."""

    def __init__(
        self,
        container: Container,
        packets: Iterator[_Packet],
        targets: Sequence[float],
        reorder: int,
    ) -> None:
        self._container, self._codec = container, container.codec
        self._packets, self._targets, self._reorder = packets, targets, reorder
        self._skips = self._codec.name in _SKIPPING
        self._known: list[float] = []
        """The times of the frames that have been read, in order."""
        self._queue: deque[_Packet] = deque()
        """The packets that have been read, and not yet decoded."""
        self._keyframes: deque[_Packet] = deque()
        """The keyframes in the queue that have not been skipped to."""
        self._decoded: deque[tuple[float, Any]] = deque()
        self._shown: tuple[float, Any] | None = None
        self._start: float | None = None
        """The time of the keyframe from which the decoder started."""
        self._unconfirmed = False
        """Whether that keyframe has yet to come out of the decoder."""
        self._ended = False

    @property
    def latest(self) -> float:
        return math.inf if self._ended or not self._known else self._known[-1]

    def read_past(self, time: float) -> None:
        """Read until all frames up to `time` are known. Packets before a keyframe are dropped."""
        while True:
            while self._keyframes and self._keyframes[0].time <= time:
                self._skip_to(self._keyframes.popleft())
            if self._ended or len(self._known) - bisect_right(self._known, time) > self._reorder:
                return
            if len(self._queue) > _MOST_QUEUED:
                self._decode_next()
                self._advance(time)
            self._read()

    def frame_at(self, time: float, last: bool) -> tuple[float, Any]:
        """Return the frame shown at `time`, with its own time. The `last` one ends the run."""
        if not (count := bisect_right(self._known, time)):
            raise UnreliablePackets
        wanted = self._known[count - 1]
        while not self._advance(time) and (self._shown is None or self._shown[0] != wanted):
            # A decoder holds frames back until it gets later ones, or is told that none will come.
            if not self._queue and not self._ended:
                self._read()
            if not self._queue or (last and all(each.time != wanted for each in self._queue)):
                break
            self._decode_next()
        if last or (self._ended and not self._queue):
            self._drain()
            self._advance(time)
        # A packet may hold no frame. The one before stays on show, unless that was passed over.
        if self._shown is None or (self._skips and self._shown[0] != wanted):
            raise UnreliablePackets
        return self._shown

    def _read(self) -> None:
        if (packet := next(self._packets, None)) is None:
            self._ended = True
            return
        self._queue.append(packet)
        if not packet.data.is_discard:
            insort(self._known, packet.time)
        if packet.data.is_keyframe:
            self._keyframes.append(packet)

    def _skip_to(self, keyframe: _Packet) -> None:
        if self._queue[0] is not keyframe:
            self._drain()
            self._decoded.clear()
            self._shown = None
            while self._queue[0] is not keyframe:
                self._queue.popleft()

    def _decode_next(self) -> None:
        if self._keyframes and self._keyframes[0] is self._queue[0]:
            self._keyframes.popleft()
        time, packet = self._queue.popleft()
        if self._start is None:
            self._start, self._unconfirmed = time, not packet.is_discard
        if self._skips:
            self._codec.skip_frame = "DEFAULT" if self._may_be_wanted(time) else "NONREF"
        self._receive(self._codec.decode(packet))

    def _may_be_wanted(self, time: float) -> bool:
        target, later = bisect_left(self._targets, time), bisect_right(self._known, time)
        if target == len(self._targets):
            return False
        return later == len(self._known) or self._targets[target] < self._known[later]

    def _drain(self) -> None:
        """Flush the decoder. That shows any damage in a later frame that an earlier one needs."""
        if self._start is not None:
            self._receive(self._codec.decode(None))
            self._codec.flush_buffers()
            self._start = None

    def _receive(self, frames: list[Any]) -> None:
        for frame in frames:
            if frame.pts is None:
                raise UnreliablePackets
            time = self._container.seconds(frame.pts)
            if self._start is not None and time < self._start:
                continue  # It is stored after the keyframe, and made from frames before it.
            previous = self._decoded[-1] if self._decoded else self._shown
            if frame.is_corrupt or (previous is not None and time <= previous[0]):
                raise UnreliablePackets
            if self._unconfirmed and (time != self._start or frame.pict_type != _INTRA):
                raise UnreliablePackets  # What the container calls a keyframe needs earlier frames.
            self._unconfirmed = False
            self._decoded.append((time, frame))

    def _advance(self, time: float) -> bool:
        """Move on to the last frame decoded up to `time`. Return whether there is one after it."""
        while self._decoded and self._decoded[0][0] <= time:
            self._shown = self._decoded.popleft()
        return bool(self._decoded)
