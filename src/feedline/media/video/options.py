"""The keyword arguments of `decode_video`, with their defaults."""

from typing import Literal, TypeAlias

from feedline.media.image.options import IMAGE, Normalize
from feedline.media.options import MEDIA, MediaOptions

Clip: TypeAlias = Literal["start", "center", "random", "spread"]


class VideoOptions(MediaOptions, total=False):
    allow_short: bool
    """Whether a video with too few frames repeats some, or is a bad one."""
    scale: tuple[float, float]
    """This and the next five are as in `ImageOptions`."""
    ratio: tuple[float, float]
    crop_fraction: float
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"]
    channels_first: bool
    normalize: Normalize
    max_pixels: int
    """A video with larger frames is a bad one, and is not decoded."""
    max_frames: int
    """A clip with more frames is a bad one."""
    max_clip_bytes: int
    """A clip whose array would be larger is a bad one."""


VIDEO: VideoOptions = {
    **MEDIA,
    "allow_short": True,
    "scale": IMAGE["scale"],
    "ratio": IMAGE["ratio"],
    "crop_fraction": IMAGE["crop_fraction"],
    "interpolation": "bilinear",
    "channels_first": False,
    "normalize": False,
    "max_pixels": 40_000_000,
    "max_frames": 10_000,
    "max_clip_bytes": 2_000_000_000,
}
