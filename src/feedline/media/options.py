"""The keyword arguments of the media steps, with their defaults."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, Literal, TypedDict, TypeVar, cast

from feedline.data.transform import OnError
from feedline.errors import ArgumentError, listed
from feedline.media.normalize import Normalize


class MediaOptions(TypedDict, total=False):
    """What every media step takes."""

    folder: str | os.PathLike[str] | None
    """Where relative paths start. By default the table's folder, or else the working one."""
    storage_options: Mapping[str, Any] | None
    """By default those that the table was read with."""
    concurrency: int | None
    """Files in flight for each task. By default 64 for URLs, and 1 for a disk."""
    max_file_bytes: int
    """A larger file is a bad one, and is not fetched."""
    on_error: OnError
    max_errors: int | None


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


class AudioOptions(MediaOptions, total=False):
    max_duration: float | None
    """Seconds. A longer clip is cut to its start, and counted."""
    max_file_duration: float
    """Seconds. A clip that is longer, even once it is cut, is a bad one."""


MEDIA: MediaOptions = {
    "folder": None,
    "storage_options": None,
    "concurrency": None,
    "max_file_bytes": 1_000_000_000,
    "on_error": "raise",
    "max_errors": None,
}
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
AUDIO: AudioOptions = {**MEDIA, "max_duration": None, "max_file_duration": 3600}

T = TypeVar("T", bound=MediaOptions)


def completed(step: str, given: T, defaults: T) -> T:
    """The options with every default filled in. An unknown one is refused."""
    for name in given.keys() - defaults.keys():
        close = get_close_matches(name, list(defaults), n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The options are {listed(defaults)}."
        raise ArgumentError(f"{step} has no argument {name!r}. {hint}")
    return cast(T, {**defaults, **given})
