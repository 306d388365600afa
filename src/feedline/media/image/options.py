"""The keyword arguments of `decode_image`, with their defaults. The Loader shares `normalize`."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ArgumentError
from feedline.media.options import MEDIA, MediaOptions

Normalize: TypeAlias = (
    bool | Literal["imagenet"] | tuple[float | Sequence[float], float | Sequence[float]]
)
"""True gives 0 to 1. A mean and a std, or ImageNet's, go on from there."""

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
    format: Literal["numpy", "pil"]
    decoder: Literal["cpu", "device"]
    """With "device", plain JPEGs are decoded by `Loader(device=...)`."""
    background: tuple[int, int, int]
    """The colour that shows through a transparent image."""
    max_pixels: int
    """An image with more pixels is a bad one, and is not decoded."""


IMAGE: ImageOptions = {
    **MEDIA,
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
