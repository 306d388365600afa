"""Reads the packets of a file's video stream, with their times. No frame is decoded here."""

import io
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any

import av

from feedline.errors import BadFile
from feedline.media.pyav import open_container
from feedline.media.stated_size import HEAD_BYTES, check_size, stated_size

_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,ivf,gif,apng,h264,hevc,yuv4mpegpipe"
_INDEXED = ("mov", "matroska", "avi")
"""These have an index. In the others a seek is a guess, and times may start again midway."""
_PICTURES = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
_LAST_TICK = 1 << 52


class Container:
    """An open video file. Times are seconds from its start, as a player shows them."""

    def __init__(self, file: io.RawIOBase, max_pixels: int) -> None:
        self._file, self._size, self._max_pixels = file, file.seek(0, io.SEEK_END), max_pixels
        self._open()

    def _open(self) -> None:
        self._file.seek(0)
        head = self._file.read(HEAD_BYTES)
        self._file.seek(0)
        limit = {"max_pixels": str(_with_padding(self._max_pixels)), "threads": "1"}
        try:
            self._input = open_container(self._file, _CONTAINERS, **limit)
        except av.FFmpegError as error:
            problem = f"damaged, or not a video in a known format (it starts with {head[:16]!r})"
            raise BadFile(problem) from error
        try:
            self._choose_stream()
            self._check_length(head)
        except BaseException:
            self.close()
            raise
        self.codec.options, self.codec.thread_count = limit, 1
        self.format: str = self._input.format.name.partition(",")[0]
        self.indexed, self._untouched = self.format in _INDEXED, True
        self._tick = self.stream.time_base.numerator, self.stream.time_base.denominator
        self._zero: int = round((self._input.start_time or 0) / self.stream.time_base / 1_000_000)

    def _choose_stream(self) -> None:
        videos = [each for each in self._input.streams.video if not each.disposition & _PICTURES]
        if not videos:
            cover = ", only a cover picture" if self._input.streams.video else ""
            raise BadFile(f"it holds no video{cover}")
        if not (videos := [each for each in videos if each.codec_context is not None]):
            raise BadFile("PyAV has no decoder for its video")
        self.stream = max(videos, key=_preference)
        self.codec = self.stream.codec_context
        check_pixels(self.codec.width, self.codec.height, self._max_pixels)
        for other in self._input.streams:
            if other is not self.stream:
                other.discard = av.stream.Discard.all

    def _check_length(self, head: bytes) -> None:
        """Refuse a file that is cut short, which FFmpeg would take for a shorter video."""
        stated, index = stated_size(head), self.stream.index_entries
        if len(index):
            last = index[len(index) - 1]
            stated = max(stated, last.pos + last.size)
        check_size(self._size, stated)

    def close(self) -> None:
        self._input.close()

    def seconds(self, ticks: int) -> float:
        seconds: float = (ticks - self._zero) * self._tick[0] / self._tick[1]
        return seconds

    def _ticks(self, seconds: float) -> int:
        return round(min(seconds * self._tick[1] / self._tick[0], _LAST_TICK)) + self._zero

    def from_start(self) -> Iterator[Any]:
        """Return every packet, and make sure that the decoder has seen none."""
        if not self._untouched:
            self.close()
            self._open()
        self._untouched = False
        return self._packets()

    def from_keyframe(self, time: float, first: float) -> Iterator[Any]:
        """Return packets from a keyframe no later than `time`, or from the first one, at `first`.

        An index may hold decoding times, so a seek can land too late. Then it is tried earlier.
        """
        aim, back = time, 0.25
        while self.indexed and aim > first - 1:
            self._untouched = False
            try:
                self._input.seek(self._ticks(max(aim, first)), stream=self.stream)
            except av.FFmpegError:
                break
            packet = next(packets := self._packets(), None)
            if packet is None or packet.pts is None:
                break
            found = self.seconds(packet.pts)
            if packet.is_keyframe and (found == first or (found <= time and not packet.is_discard)):
                return chain([packet], packets)
            aim, back = min(aim, found) - back, 2 * back
        return self.from_start()

    def has_keyframe(self, after: float, until: float) -> bool:
        """Whether the index knows of a keyframe between these times."""
        if not self.indexed:
            return False
        index = self.stream.index_entries
        entry = index.search_timestamp(self._ticks(until))
        return entry >= 0 and self.seconds(index[entry].timestamp) > after

    def _packets(self) -> Iterator[Any]:
        # PyAV leaks a packet if this generator is dropped without being closed.
        with closing(self._input.demux(self.stream)) as packets:
            for packet in packets:
                if self.format == "avi":  # It has only these. FFmpeg's guess at the others is late.
                    packet.pts = packet.dts
                if packet.size:
                    yield packet


@contextmanager
def opened(file: io.RawIOBase, max_pixels: int) -> Iterator[Container]:
    """Open a video for a `with`, within which FFmpeg's errors become `BadFile`."""
    try:
        with closing(Container(file, max_pixels)) as container:
            yield container
    except av.FFmpegError as error:
        raise BadFile(f"damaged video ({error.strerror})") from error


def check_pixels(width: int, height: int, most: int) -> None:
    if width * height > most:
        raise BadFile(
            f"its frames have {width:,} x {height:,} pixels, more than max_pixels={most:,}"
        )


def _preference(stream: Any) -> tuple[bool, int]:
    """Rank as ffmpeg does: a stream that is marked as the default, and then the largest."""
    codec = stream.codec_context
    return bool(stream.disposition & av.stream.Disposition.default), codec.width * codec.height


def _with_padding(pixels: int) -> int:
    """Raise a limit on pixels by a frame's padding, which FFmpeg counts towards its own limit."""
    return min(pixels + 1024 * math.isqrt(pixels), (1 << 31) - 1)
