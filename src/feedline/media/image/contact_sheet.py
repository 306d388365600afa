"""Draws a batch of images or clips as one picture, to show what a model is given."""

import colorsys
import io
import math
import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ArgumentError, require
from feedline.media.image.boxes import to_corners

STRIP = 8
"""The most frames of a clip, or images of a list, that are shown."""
_TILE = 192
_GAP = 4
_CAPTION = 14
_MASK_OPACITY = 0.55
_GOLDEN_RATIO = 0.618
"""Hues that lie this far apart stay distinct, however many there are."""


class Overlay(NamedTuple):
    """What is drawn over one image."""

    mask: Any = None
    """Height x width ids, of which 0 is left clear, or a stack with a mask for each instance."""
    boxes: Any = None
    box_format: str = "xyxy"
    labels: Sequence[object] | None = None
    """A label for each box."""


def is_images(column: Any) -> bool:
    """Whether a column of a batch holds images or clips, in any form that a decoder gives."""
    if not hasattr(column, "__len__") or isinstance(column, str | bytes | dict):
        return False
    return all(_is_image(cell) or _is_strip(cell) for cell in column) and any(map(_strip, column))


def contact_sheet(
    images: Any,
    path: "str | os.PathLike[str]",
    captions: Sequence[object] | None = None,
    overlays: Sequence[Overlay] | None = None,
) -> None:
    """Save images side by side as a PNG. A clip or a list of images is a strip of them.

    Pixels of another type than bytes are stretched to the full range of levels.
    """
    if not is_images(images):
        raise ArgumentError(f"A contact sheet takes a column of images, but got {images!r:.60}.")
    strips = list(map(_strip, images))
    length = max(map(len, strips))
    # Under a strip there is always room to say what was left out of it.
    below = _CAPTION * (captions is not None or length > 1)
    width, height = length * _TILE + _GAP * min(length, 4), _TILE + below + _GAP
    across = math.ceil(math.sqrt(len(strips) / length))
    size = (across * width + _GAP, math.ceil(len(strips) / across) * height + _GAP)
    sheet = _pillow("Image").new("RGB", size, "white")
    for index, strip in enumerate(strips):
        tile = _pillow("Image").new("RGB", (length * _TILE, _TILE + below), "white")
        for place, picture in enumerate(_pictures(strip)):
            shown = _shown(picture, overlays[index] if overlays else Overlay())
            corner = place * _TILE + (_TILE - shown.width) // 2, (_TILE - shown.height) // 2
            tile.paste(shown, corner)
        words = [] if captions is None else str(captions[index]).split()
        if len(strip) == STRIP < len(images[index]):
            words.insert(0, f"({STRIP} of {len(images[index]):,})")
        _pillow("ImageDraw").Draw(tile).text((0, _TILE), " ".join(words), "black")
        sheet.paste(tile, (_GAP + index % across * width, _GAP + index // across * height))
    sheet.save(path, "PNG")


def thumbnail(images: Any, side: int, most: int) -> bytes:
    """Draw one cell as a JPEG. Of a cell with several images, up to `most` are put in a line."""
    pictures = [_fitted(picture, side) for picture in _pictures(_strip(images, most))]
    width = sum(picture.width + _GAP for picture in pictures) - _GAP
    line = _pillow("Image").new("RGB", (width, max(each.height for each in pictures)), "white")
    left = 0
    for picture in pictures:
        line.paste(picture, (left, 0))
        left += picture.width + _GAP
    line.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def _pillow(name: str) -> ModuleType:
    return require(f"PIL.{name}", extra="images", purpose="Drawing images")


def _is_pil(cell: Any) -> bool:
    return hasattr(cell, "getbands")


def _is_image(cell: Any) -> bool:
    shape: tuple[int, ...] = getattr(cell, "shape", ())
    return _is_pil(cell) or (len(shape) == 3 and all(shape) and bool({*shape[::2]} & {1, 3, 4}))


def _is_strip(cell: Any) -> bool:
    several = isinstance(cell, list) or len(getattr(cell, "shape", ())) == 4
    return cell is None or (several and all(map(_is_image, cell)))


def _strip(cell: Any, most: int = STRIP) -> list[Any]:
    """Choose the images to show of a cell. If it has too many, they are spread over its length."""
    if _is_image(cell):
        return [cell]
    count = 0 if cell is None else len(cell)
    return [cell[round(at)] for at in np.linspace(0, count - 1, min(count, most)).tolist()]


def _pictures(strip: list[Any]) -> list[Any]:
    """Convert to PIL images. All get the same stretch of levels, or a fade would not show."""
    arrays = {n: np.asarray(each) for n, each in enumerate(strip) if not _is_pil(each)}
    finite = [np.nan_to_num(each, posinf=0, neginf=0) for each in arrays.values()]
    low = min((float(each.min()) for each in finite), default=0)
    high = max((float(each.max()) for each in finite), default=0)
    pictures = list(strip)
    for number, pixels in zip(arrays, finite, strict=True):
        if pixels.dtype != np.uint8:
            pixels = ((pixels - low) * (255 / ((high - low) or 1))).round().astype(np.uint8)
        if pixels.shape[2] not in (1, 3) and (pixels.shape[2] != 4 or len(pixels) in (1, 3)):
            pixels = pixels.transpose(1, 2, 0)
        pictures[number] = _pillow("Image").fromarray(
            pixels[..., 0] if pixels.shape[2] == 1 else pixels
        )
    return [picture.convert("RGB") for picture in pictures]


def _fitted(picture: Any, longest: int) -> Any:
    zoom = longest / max(picture.size)
    return picture.resize([max(1, round(side * zoom)) for side in picture.size])


def _shown(picture: Any, overlay: Overlay) -> Any:
    """Fit a picture to its tile. Overlays are drawn afterwards, so that they stay sharp."""
    zoom = _TILE / max(picture.size)
    shown = _fitted(picture, _TILE)
    if overlay.mask is not None:
        shown = _with_mask(shown, _ids(np.asarray(overlay.mask), picture.size[::-1]))
    if overlay.boxes is not None:
        corners = to_corners(_boxes(overlay.boxes), overlay.box_format, *picture.size)
        _draw_boxes(shown, corners * zoom, overlay.labels)
    return shown


def _colour(number: int) -> tuple[int, ...]:
    hue = number * _GOLDEN_RATIO % 1
    return tuple(round(255 * level) for level in colorsys.hsv_to_rgb(hue, 0.85, 1))


def _ids(mask: NDArray[Any], size: tuple[int, int]) -> NDArray[np.int64]:
    """Reduce a mask to one id a pixel. The image's `size` tells a stack of masks from channels."""
    if mask.ndim not in (2, 3) or mask.dtype.kind not in "biuf":
        raise ArgumentError(f"A mask must be an array of two or three axes, not {mask!r:.60}.")
    ids: NDArray[np.int64] = np.rint(np.nan_to_num(mask)).astype(np.int64)
    if ids.ndim == 3 and ids.shape[1:] != size and ids.shape[2] in (1, 3):
        ids = ids @ 256 ** np.arange(ids.shape[2])
    elif ids.ndim == 3 and len(ids) != 1:
        ids = np.max((ids != 0) * np.arange(1, len(ids) + 1)[:, None, None], axis=0, initial=0)
    return ids.reshape(ids.shape[-2:])


def _with_mask(shown: Any, ids: NDArray[np.int64]) -> Any:
    lines, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for new, old in zip(shown.size[::-1], ids.shape, strict=True)
    )
    values, places = np.unique(ids := ids[np.ix_(lines, columns)], return_inverse=True)
    colours = np.array(list(map(_colour, values.tolist())))[places.reshape(ids.shape)]
    weight = _MASK_OPACITY * (ids != 0)[..., None]
    blended = np.asarray(shown) * (1 - weight) + colours * weight
    return _pillow("Image").fromarray(blended.round().astype(np.uint8))


def _boxes(cell: Any) -> NDArray[np.float64]:
    try:
        boxes = np.asarray(cell, np.float64)
        if boxes.shape in ((0,), (4,)) or boxes.shape[1:] == (4,):
            return np.nan_to_num(boxes.reshape(-1, 4))
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"Boxes must be N x 4 numbers, not {cell!r:.60}.")


def _draw_boxes(shown: Any, corners: NDArray[Any], labels: Sequence[object] | None) -> None:
    """Equal labels have one color on the whole sheet."""
    draw = _pillow("ImageDraw").Draw(shown)
    within = corners.clip(0, [shown.width - 1, shown.height - 1] * 2).tolist()
    for number, (x1, y1, x2, y2) in enumerate(within):
        text = "" if labels is None else " ".join(str(labels[number]).split())
        key = text or str(number)
        colour = _colour(int(key) if key.isdecimal() else crc32(ascii(key).encode()))
        left, top = min(x1, x2), min(y1, y2)
        draw.rectangle((left, top, max(x1, x2), max(y1, y2)), outline=colour, width=2)
        if text:
            _, _, right, bottom = draw.textbbox((0, 0), text)
            left, top = max(0, min(left, shown.width - right - 2)), max(0, top - bottom - 1)
            draw.rectangle((left, top, left + right + 2, top + bottom), fill=colour)
            draw.text((left + 1, top - 1), text, "black")
