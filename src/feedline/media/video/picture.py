"""Converts decoded frames to upright RGB pixels, with one crop, size and flip for a whole clip."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np

from feedline.errors import BadFile
from feedline.media.image.geometry import Box, Framing, Pixels, stored_box, turned, upright
from feedline.media.video.container import check_pixels

_Flag = av.video.reformatter.Interpolation
_ALGORITHMS = {
    "nearest": _Flag.POINT,
    "bilinear": _Flag.BILINEAR,
    "bicubic": _Flag.BICUBIC,
    "lanczos": _Flag.LANCZOS,
}
# Without these, a resize halves the result's color resolution, and darkens it by two levels.
_EXACT = _Flag.FULL_CHR_H_INT | _Flag.FULL_CHR_H_INP | _Flag.ACCURATE_RND
_PLANAR = {"yuv420p": np.uint8, "yuvj420p": np.uint8, "yuv420p10le": np.uint16}
"""Formats that are cropped before their colors are converted."""
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""The EXIF tag that does what a display matrix does."""
_NEARLY_SQUARE = 0.01
"""Pixels that are this close to square count as square. Encoders state such shapes to make up for
rounding a size to even numbers."""


class FrameConverter:
    """Takes its geometry from the clip's first frame. One of another size is stretched to that.

    It uses no filter graph, since PyAV's are reference cycles whose buffers wait for the collector.
    """

    def __init__(
        self,
        first: Any,
        pixel_shape: Fraction | None,
        framing: Framing,
        interpolation: str,
        max_pixels: int,
        draws: Sequence[float],
    ) -> None:
        self._orientation, self._max_pixels = _orientation(first), max_pixels
        square = not pixel_shape or abs(pixel_shape - 1) < _NEARLY_SQUARE
        shown = max(1, round(first.width * (1 if square else pixel_shape))), first.height
        check_pixels(*shown, max_pixels)
        width, height = turned(shown, self._orientation)
        self.size = framing.size or (height, width)
        box = stored_box(framing.box(width, height, draws), width, height, self._orientation)
        self._part = Box(*(edge / side for edge, side in zip(box, shown * 2, strict=True)))
        # A random crop is as good a pixel away, where it can be cut from the color planes too.
        self._grid = 2 if framing.crop == "random" else 1
        self._flips, self._flags = framing.flips(draws), _ALGORITHMS[interpolation] | _EXACT
        self._converter, self._scaler = (av.video.reformatter.VideoReformatter() for _ in range(2))

    def pixels(self, frame: Any) -> Pixels:
        """Return the finished frame, as a view that need not be contiguous."""
        check_pixels(frame.width, frame.height, self._max_pixels)
        try:
            return self._converted(frame)
        except av.FFmpegError as error:
            colours = f"{frame.format.name}, matrix {frame.colorspace}"
            raise BadFile(f"FFmpeg cannot convert its colors ({colours}) to RGB") from error

    def _converted(self, frame: Any) -> Pixels:
        rows = _span(self._part.top, self._part.bottom, frame.height, self._grid)
        columns = _span(self._part.left, self._part.right, frame.width, self._grid)
        whole = (rows, columns) == (slice(0, frame.height), slice(0, frame.width))
        # FFmpeg would resize each field by itself, and so enlarge the comb. A crop has no fields.
        if not whole or frame.interlaced_frame:
            frame = self._cropped(frame, rows, columns)
        height, width = turned(self.size, self._orientation)
        # `PixelLayout` mirrors BGR fastest.
        colours, order = ("bgr24", -1) if self._flips else ("rgb24", 1)
        flags = None if (width, height) == (frame.width, frame.height) else self._flags
        frame = self._scaler.reformat(frame, width, height, colours, interpolation=flags, threads=1)
        return upright(frame.to_ndarray()[..., ::order], self._orientation)[:, ::order]

    def _cropped(self, frame: Any, rows: slice, columns: slice) -> Any:
        name, edges = frame.format.name, (rows.start, rows.stop, columns.start, columns.stop)
        if name not in _PLANAR or any(edge % 2 for edge in edges):
            whole = self._converter.reformat(frame, format="rgb24", threads=1)
            return av.VideoFrame.from_ndarray(whole.to_ndarray()[rows, columns])
        top, bottom, left, right = edges
        planes = [
            np.frombuffer(plane, _PLANAR[name]).reshape(plane.height, -1)[
                top // step : bottom // step, left // step : right // step
            ]
            for plane, step in zip(frame.planes, (1, 2, 2), strict=True)
        ]
        part = av.VideoFrame.from_dlpack(planes, name)
        part.colorspace, part.color_range = frame.colorspace, frame.color_range
        return part


def _span(start: float, stop: float, side: int, grid: int) -> slice:
    """Find the pixels between two fractions of a side: at least one, with ends on the grid."""
    first = min(round(start * side), side - 1) // grid * grid
    return slice(first, min(side, max(first + grid, round(stop * side) // grid * grid)))


def _orientation(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    turn = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].astype(float)
    if not turn.any():
        return 1
    signs = np.sign(turn) * (abs(turn) > abs(turn).max() / 50)
    if (orientation := _ORIENTATIONS.get(tuple(signs.tolist()))) is None:
        raise BadFile(f"it is turned by {frame.rotation} degrees, which is no multiple of 90")
    return orientation
