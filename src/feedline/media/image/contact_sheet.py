"""A batch of images as one picture, to see what a model is given."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import ArgumentError, require

_CELL = 192
_GAP = 4
_CAPTION = 14


def is_images(column: Any) -> bool:
    """Whether a column of a batch holds images, in any form that `decode_image` gives."""
    return hasattr(column, "__len__") and len(column) > 0 and all(map(_is_image, column))


def contact_sheet(
    images: Any, path: "str | os.PathLike[str]", captions: Sequence[object] | None = None
) -> None:
    """Save images side by side as a PNG. Floats are stretched to the full range of levels."""
    if not is_images(images):
        raise ArgumentError(f"A contact sheet takes a column of images, but got {images!r:.60}.")
    pil, draw = (
        require(f"PIL.{name}", extra="images", purpose="A contact sheet")
        for name in ("Image", "ImageDraw")
    )
    across = math.ceil(math.sqrt(len(images)))
    width, height = _CELL + _GAP, _CELL + _GAP + (0 if captions is None else _CAPTION)
    size = (across * width + _GAP, math.ceil(len(images) / across) * height + _GAP)
    sheet = pil.new("RGB", size, "white")
    for index, image in enumerate(images):
        picture = image if _is_pil(image) else pil.fromarray(_levels(np.asarray(image)))
        zoom = _CELL / max(picture.size)
        picture = picture.resize([max(1, round(side * zoom)) for side in picture.size])
        cell = pil.new("RGB", (_CELL, height - _GAP), "white")
        cell.paste(picture, ((_CELL - picture.width) // 2, (_CELL - picture.height) // 2))
        if captions is not None:
            draw.Draw(cell).text((0, _CELL), " ".join(str(captions[index]).split()), "black")
        sheet.paste(cell, (_GAP + index % across * width, _GAP + index // across * height))
    sheet.save(path, "PNG")


def _is_pil(cell: Any) -> bool:
    return hasattr(cell, "getbands")


def _is_image(cell: Any) -> bool:
    shape: tuple[int, ...] = getattr(cell, "shape", ())
    return _is_pil(cell) or (len(shape) == 3 and bool({shape[0], shape[2]} & {1, 3}))


def _levels(pixels: Any) -> Any:
    if pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype != np.uint8:
        low, high = pixels.min(), pixels.max()
        pixels = ((pixels - low) * (255 / ((high - low) or 1))).round().astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels
