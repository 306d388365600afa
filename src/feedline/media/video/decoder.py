"""Decodes the frames of one clip, and their times, from a video file that can seek."""

import io
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.media.image.geometry import DRAWS, Framing
from feedline.media.image.layout import PixelLayout
from feedline.media.video.container import opened
from feedline.media.video.picture import FrameConverter
from feedline.media.video.seeking import SeekingTimeline, UnreliablePackets
from feedline.media.video.selection import Choice, FrameSelection, Timeline
from feedline.media.video.sequential import SequentialTimeline


class VideoClip(NamedTuple):
    pixels: NDArray[Any]
    times: NDArray[np.float64]
    short: bool


@dataclass(frozen=True)
class VideoDecoder:
    selection: FrameSelection
    framing: Framing
    layout: PixelLayout
    interpolation: str
    allow_short: bool
    max_pixels: int
    max_clip_bytes: int

    def frames(
        self,
        file: io.RawIOBase,
        offset: float,
        duration: float | None,
        draws: Sequence[float],
        out: NDArray[Any] | None,
    ) -> VideoClip:
        """Decode a clip. Memory holds it, a few decoded frames, and the packets since a keyframe.

        `draws` are those of `Framing`, and then one that places a random clip.
        """

        def taken(video: Timeline) -> VideoClip:
            choice = self.selection.choose(video, offset, duration, draws[DRAWS] if draws else 0)
            if choice.shortfall is not None and not self.allow_short:
                raise BadFile(f"too short for allow_short=False: {choice.shortfall}")
            return self._decoded(video, choice, container.stream.sample_aspect_ratio, draws, out)

        with opened(file, self.max_pixels) as container:
            with suppress(UnreliablePackets):
                return taken(SeekingTimeline(container))
            return taken(SequentialTimeline(container))

    def excess(self, size: tuple[int, int], frames: int) -> str | None:
        """Say what is wrong with a clip of this shape, if it is too large."""
        nbytes = self.layout.empty((1, 1)).nbytes * math.prod(size) * frames
        if nbytes <= self.max_clip_bytes:
            return None
        return (
            f"{frames:,} frames of {size[1]:,} x {size[0]:,} take {nbytes:,} bytes, more than "
            f"max_clip_bytes={self.max_clip_bytes:,}. Pass a smaller size, or take fewer frames"
        )

    def _decoded(
        self,
        video: Timeline,
        choice: Choice,
        pixel_shape: Fraction | None,
        draws: Sequence[float],
        out: NDArray[Any] | None,
    ) -> VideoClip:
        first = next(frames := video.frames(choice.times))
        converter = FrameConverter(
            first[1], pixel_shape, self.framing, self.interpolation, self.max_pixels, draws
        )
        times = np.empty(len(choice.times))
        if out is None:
            if problem := self.excess(converter.size, len(times)):
                raise BadFile(problem)
            out = self.layout.empty(converter.size, len(times))
        for number, (time, frame) in enumerate(chain([first], frames)):
            if not number or time != times[number - 1]:
                self.layout.write(converter.pixels(frame), out[number])
            elif number < choice.distinct:
                raise UnreliablePackets
            else:
                out[number] = out[number - 1]
            times[number] = time
        return VideoClip(out, times, choice.shortfall is not None)
