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
"""True scales pixels to the range 0 to 1. A mean and a std are applied after that."""

Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Columns: TypeAlias = str | Sequence[str] | Mapping[str, str]
"""Names of columns to replace, or a dict from each to the new column for its result."""
BoxFormat: TypeAlias = Literal["xyxy", "xywh", "cxcywh", "yolo"]
"""In pixels, but for "yolo", which is "cxcywh" in fractions of the width and height."""

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class PixelOptions(MediaOptions, total=False):
    """The keyword arguments that `decode_image` and `decode_video` share."""

    scale: tuple[float, float]
    """The least and the greatest share of the picture's area that a random crop covers."""
    ratio: tuple[float, float]
    """The least and the greatest aspect ratio, width over height, of a random crop."""
    crop_fraction: float
    """Shrinks each side of a center crop to this share of the largest that fits. 0.875 is the usual
    "resize to 256, crop to 224"."""
    interpolation: Interpolation
    """The filter for resizing: `"nearest"`, `"bilinear"`, `"bicubic"` or `"lanczos"`."""
    channels_first: bool
    """Whether each picture is channels x height x width, and not height x width x channels."""
    normalize: Normalize
    """Gives `float32` in place of `uint8`. True scales the pixels to the range 0 to 1. With `(mean,
    std)`, each one number or one for each channel, the mean is then subtracted and the result is
    divided by the std. `"imagenet"` stands for ImageNet's mean and std."""


class ImageOptions(PixelOptions, total=False):
    """The keyword arguments of `decode_image`."""

    gray: bool
    """Gives one channel in place of three."""
    format: Literal["numpy", "pil", "jpeg"]
    """`"numpy"` gives arrays, and `"pil"` gives PIL images. `"jpeg"` gives the bytes of a JPEG
    file, which are small enough to `cache` and decode again. Masks then become lossless files."""
    quality: int
    """The quality of the files that `format="jpeg"` gives, from 1 to 100."""
    short_side: int | None
    """In place of `size`: shrinks an image, keeping its shape, until its shorter side has no more
    pixels than this. No image is enlarged."""
    raw: bool
    """Keeps the values, the type and the channels that the file stores, as for a depth map.
    Resizing then takes the nearest pixel."""
    mask: Columns | None
    """The column or columns of segmentation masks. They get the image's crop, resize and flip, and
    become arrays of ids, height x width. A dict names a new column for each result."""
    mask_dtype: DTypeLike
    """The NumPy type of a mask's ids. An id that it cannot hold makes the row bad."""
    mask_channel: int | None
    """The channel of a color mask that holds the ids. With None, an id is R + 256 G + 65,536 B."""
    boxes: Columns | None
    """The column or columns of bounding boxes. They get the image's crop, resize and flip, and
    become `float32` arrays, N x 4. A dict names a new column for each result."""
    box_format: BoxFormat
    """The format of the boxes that go in and of those that come out. `"xyxy"`, `"xywh"` and
    `"cxcywh"` are in pixels. `"yolo"` is `"cxcywh"` in fractions of the image."""
    box_columns: Columns | None
    """The columns that have an entry for each box, such as labels. A box that the crop removes is
    dropped from `boxes` and from all of these. With None, no box is dropped."""
    annotated_on: Literal["upright", "stored"] | None
    """Whether masks and boxes were drawn on the `"upright"` image or on the `"stored"` pixels,
    where an EXIF tag turns the image. None takes them as upright, and warns of such an image."""
    decoder: Literal["cpu", "device"]
    """`"cpu"` decodes every image on the workers. `"device"` leaves plain JPEGs to be decoded on
    the Loader's `device`."""
    background: tuple[int, int, int]
    """The color, as `(red, green, blue)`, that shows through transparent pixels."""
    max_pixels: int
    """An image with more pixels makes its row bad, and is not decoded."""


PIXELS: PixelOptions = {
    **MEDIA,
    "scale": (0.08, 1.0),
    "ratio": (3 / 4, 4 / 3),
    "crop_fraction": 1.0,
    "interpolation": "bilinear",
    "channels_first": False,
    "normalize": False,
}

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
    **PIXELS,
    **ADDED,
    "gray": False,
    "format": "numpy",
    "decoder": "cpu",
    "background": (255, 255, 255),
    "max_pixels": 80_000_000,
}


def mean_and_std(argument: str, given: Any, channels: int | None = None) -> NDArray[np.float64]:
    """What a `normalize` argument stands for: a row of means and a row of stds, by channel."""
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
        f'{argument} must be True, "imagenet" (for color) or (mean, std), each one number or one '
        f"a channel, with std above 0, but it is {given!r}."
    )
