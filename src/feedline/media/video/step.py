"""The step `decode_video`: checks its arguments, and chooses, decodes and crops frames."""

import math
import numbers
from typing import Any, get_args

import numpy as np

from feedline.data.column import Column
from feedline.errors import ArgumentError, check_bool, check_choice, check_int, require
from feedline.io.stores.ranged import RangedFile
from feedline.media.image.geometry import DRAWS, Framing
from feedline.media.image.layout import PixelLayout
from feedline.media.image.options import Interpolation
from feedline.media.options import with_defaults
from feedline.media.rows import MediaRow
from feedline.media.segment import TimeSegment
from feedline.media.step import Arrays, MediaStep
from feedline.media.video.options import VIDEO, Clip, VideoOptions
from feedline.media.video.selection import FrameSelection
from feedline.plan.logical import Op

_WHOLE_BYTES = 2 << 20
"""A remote file up to this size comes sooner with one request than its parts would with three."""


class DecodeVideo(MediaStep[RangedFile]):
    step = "decode_video"

    def __init__(
        self,
        op: Op,
        column: str,
        into: str | None,
        frames: int | None,
        fps: float | None,
        offset: float | str | None,
        duration: float | str | None,
        clip: Clip | None,
        size: int | tuple[int, int] | None,
        crop: str | None,
        flip: bool,
        options: VideoOptions,
    ) -> None:
        options = with_defaults(self.step, options, VIDEO)
        super().__init__(op, column, into, options, _WHOLE_BYTES)
        selection = _selection(frames, fps, clip, options["max_frames"])
        self._segment = TimeSegment.checked(offset, duration)
        framing = Framing.checked(size, crop, flip, options)
        layout = PixelLayout.checked(options, gray=False)
        allow_short = check_bool("allow_short", options["allow_short"])

        self._times_column = f"{self.into}_times"
        self.add_column(op, self._times_column, "into")
        for name in self._segment.columns:
            self.also_read(name)
        if framing.random or selection.clip == "random":
            self.request_draws(DRAWS + 1)

        require("av", extra="video", purpose=self.step)
        from feedline.media.video.decoder import VideoDecoder

        check_choice("interpolation", options["interpolation"], get_args(Interpolation))
        self._decoder = VideoDecoder(
            selection,
            framing,
            layout,
            options["interpolation"],
            allow_short,
            check_int("max_pixels", options["max_pixels"], least=1),
            check_int("max_clip_bytes", options["max_clip_bytes"], least=1),
        )
        if problem := self._decoder.excess(framing.size or (1, 1), selection.frames or 1):
            raise ArgumentError(f"{problem}.")
        self.arguments |= {
            "frames": selection.frames,
            "fps": selection.fps,
            "clip": selection.clip,
            "offset": self._segment.offset,
            "duration": self._segment.duration,
            **framing.arguments,
            "normalize": (layout.mean, layout.std),
        }

    def describe(self) -> str:
        selection, framing = self._decoder.selection, self._decoder.framing
        details = [
            self.column,
            selection.frames and f"{selection.frames} frames",
            selection.fps and f"{selection.fps:g} a second",
            selection.frames and f"{selection.clip} clip",
            framing.size and "{} x {}".format(*framing.size),
            framing.crop and f"{framing.crop} crop",
            framing.flip and "flip",
        ]
        return f"{self.step}({', '.join(str(each) for each in details if each)})"

    def allocate(self, rows: int) -> Arrays:
        frames, size = self._decoder.selection.frames, self._decoder.framing.size
        if frames is None or size is None:
            return {}
        return {self.into: self._decoder.layout.empty(size, rows, frames)}

    def decode(self, data: RangedFile, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        offset, duration = self._segment.of(row.cells)
        frames = self._decoder.frames(data, offset, duration, row.draws, out.get(self.into))
        return frames, frames.pixels.nbytes

    def collect(self, results: list[Any]) -> tuple[dict[str, Column], dict[str, int]]:
        times: Any = [frames.times for frames in results]
        if (count := self._decoder.selection.frames) is not None:
            times = np.array(times).reshape(len(results), count)
        new = {self.into: [frames.pixels for frames in results], self._times_column: times}
        return new, {"short": sum(frames.short for frames in results)}


def _selection(frames: Any, fps: Any, clip: Any, max_frames: Any) -> FrameSelection:
    max_frames = check_int("max_frames", max_frames, least=1)
    if frames is not None and (frames := check_int("frames", frames, least=1)) > max_frames:
        raise ArgumentError(
            f"frames is {frames:,}, more than max_frames={max_frames:,}. Raise that."
        )
    if fps is not None:
        if (
            isinstance(fps, bool)
            or not isinstance(fps, numbers.Real)
            or not 0 < float(fps) < math.inf
        ):
            raise ArgumentError(f"fps must be a number above 0, but it is {fps!r}.")
        fps = float(fps)
    if clip is None:
        clip = "spread" if frames is not None and fps is None else "start"
    check_choice("clip", clip, get_args(Clip))
    if frames is None and clip != "start":
        raise ArgumentError(
            f"clip is {clip!r}, which needs a number of frames. For 2 seconds from such a place, "
            "pass frames=16, fps=8, say."
        )
    if clip == "spread" and fps is not None:
        raise ArgumentError(
            f'clip is "spread", so the video\'s length sets the rate, but fps is {fps:g}. '
            "Leave one of them out."
        )
    return FrameSelection(frames, fps, clip, max_frames)
