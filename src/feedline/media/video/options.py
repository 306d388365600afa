"""The keyword arguments of `decode_video`, with their defaults."""

from typing import Literal, TypeAlias

from feedline.media.image.options import PIXELS, PixelOptions

Clip: TypeAlias = Literal["start", "center", "random", "spread"]


class VideoOptions(PixelOptions, total=False):
    """The keyword arguments of `decode_video`."""

    allow_short: bool
    """What becomes of a video that cannot fill the clip. With True it repeats frames, and the
    loader's stats count the row as `"short"`. With False its row is bad."""
    max_pixels: int
    """A video with more pixels in a frame makes its row bad, and is not decoded."""
    max_frames: int
    """A clip with more frames makes its row bad."""
    max_clip_bytes: int
    """A clip whose array would take more bytes makes its row bad."""


VIDEO: VideoOptions = {
    **PIXELS,
    "allow_short": True,
    "max_pixels": 40_000_000,
    "max_frames": 10_000,
    "max_clip_bytes": 2_000_000_000,
}
