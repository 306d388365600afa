"""The keyword arguments of `decode_image`, with their defaults. The Loader shares `normalize`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline.errors import ArgumentError
from feedline.media.options import MEDIA, MediaOptions

Normalize: TypeAlias = (
    bool | Literal["imagenet"] | tuple[float | Sequence[float], float | Sequence[float]]
)
"""True gives 0 to 1. A mean and a std, or ImageNet's, go on from there."""

Columns: TypeAlias = str | Sequence[str] | Mapping[str, str]
"""Names of columns to replace, or a dict from each to the new column for its result."""
BoxFormat: TypeAlias = Literal["xyxy", "xywh", "cxcywh", "yolo"]
"""In pixels, but for "yolo", which is "cxcywh" in fractions of the width and height."""

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class ImageOptions(MediaOptions, total=False):
    scale: tuple[float, float]
    """The least and the most of the image's area that a random crop covers."""
    ratio: tuple[float, float]
    """The least and the most width over height of a random crop."""
    crop_fraction: float
    """How much of the largest possible box, by side, a centre crop keeps."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"]
    gray: bool
    channels_first: bool
    normalize: Normalize
    """Gives `float32`: from 0 to 1 if True, or that less a mean and divided by a std."""
    format: Literal["numpy", "pil", "jpeg"]
    """A JPEG is the bytes of a file, to `cache` and decode again. Its masks are lossless."""
    quality: int
    """Of `format="jpeg"`, from 1 to 100."""
    short_side: int | None
    """In place of `size`: shrinks an image until its shorter side is no longer than this."""
    raw: bool
    """Keeps the stored values, type and channels. Resizing takes the nearest pixel."""
    mask: Columns | None
    """Columns of masks, which get the image's crop and flip, and become height x width ids."""
    mask_dtype: DTypeLike
    mask_channel: int | None
    """The channel of a colour mask that holds the ids. By default they are R + 256 G + 65536 B."""
    boxes: Columns | None
    """Columns of boxes, which get the image's crop and flip, and become `float32`, N x 4."""
    box_format: BoxFormat
    """Of the boxes that go in, and of those that come out."""
    box_columns: Columns | None
    """Columns with an entry for each box. Boxes that the crop removes are dropped from them all."""
    annotated_on: Literal["upright", "stored"] | None
    """Which way up masks and boxes are, where EXIF turns the image. None is upright, and warns."""
    decoder: Literal["cpu", "device"]
    """With "device", plain JPEGs are decoded by `Loader(device=...)`."""
    background: tuple[int, int, int]
    """The colour that shows through a transparent image."""
    max_pixels: int
    """An image with more pixels is a bad one, and is not decoded."""


ADDED: ImageOptions = {
    "quality": 90,
    "short_side": None,
    "raw": False,
    "mask": None,
    "mask_dtype": "int64",
    "mask_channel": None,
    "boxes": None,
    "box_format": "xyxy",
    "box_columns": None,
    "annotated_on": None,
}
"""These stay out of a step's identity while they have their defaults, so older caches are found."""

IMAGE: ImageOptions = {
    **MEDIA,
    **ADDED,
    "scale": (0.08, 1.0),
    "ratio": (3 / 4, 4 / 3),
    "crop_fraction": 1.0,
    "interpolation": "bilinear",
    "gray": False,
    "channels_first": False,
    "normalize": False,
    "format": "numpy",
    "decoder": "cpu",
    "background": (255, 255, 255),
    "max_pixels": 80_000_000,
}


def mean_and_std(argument: str, given: Any, channels: int | None = None) -> NDArray[np.float64]:
    """Two lines of one number a channel."""
    named = isinstance(given, str) and given == "imagenet"
    try:
        mean, std = (0, 1) if given is True else _IMAGENET if named else given
        pair = np.array(np.broadcast_arrays(mean, std, np.empty(channels or 1))[:2], float)
        fits = pair.ndim == 2 and channels in (None, pair.shape[1])
        if fits and np.isfinite(pair).all() and (pair[1] > 0).all():
            return pair
    except (TypeError, ValueError):
        pass
    raise ArgumentError(
        f'{argument} must be True, "imagenet" (for colour) or (mean, std), each one number or one '
        f"a channel, with std above 0, but it is {given!r}."
    )
