"""Works out which part of an image is kept, at what size and which way up, from its size alone."""

import math
import numbers
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ArgumentError, check_bool, check_choice, check_int
from feedline.media.image.options import PIXELS, PixelOptions

Pixels: TypeAlias = NDArray[np.uint8]
"""Height by width by channels."""

_ATTEMPTS = 10
DRAWS = 3 + 2 * _ATTEMPTS
"""How many random numbers a row may need: for the flip, the crop's place, and the crop's shape."""

ORIENTATION_TAG = 0x0112
_SHORT, _LONG = 3, 4
_ORDERS = {b"II": "<", b"MM": ">"}
_TRANSPOSED = (5, 6, 7, 8)
# What remains to be done once the axes are the right way round.
_MIRRORED = (2, 3, 6, 7)
_UPSIDE_DOWN = (3, 4, 7, 8)


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top


class Placement(NamedTuple):
    """The crop, size and flip that one image gets. All of it is said of the upright image."""

    width: int
    height: int
    box: Box
    size: tuple[int, int]
    """The height and width that the box is resized to."""
    flips: bool
    orientation: int
    """The image's EXIF tag."""

    def nearest(self, values: NDArray[Any]) -> NDArray[Any]:
        """Crop, resize and flip upright `values`, by taking the one under each pixel's center."""
        left, top, right, bottom = map(int, self.box)
        rows, columns = _centres(top, bottom, self.size[0]), _centres(left, right, self.size[1])
        taken: NDArray[Any] = values[rows].take(columns[::-1] if self.flips else columns, axis=1)
        return taken


def _centres(start: int, stop: int, count: int) -> NDArray[np.int64]:
    return start + np.arange(1, 2 * count, 2) * (stop - start) // (2 * count)


@dataclass(frozen=True)
class Framing:
    """A step's arguments for size, crop and flip, from which each image gets its `Placement`."""

    size: tuple[int, int] | None
    """The height and width of the result."""
    crop: str | None
    flip: bool
    scale: tuple[float, float]
    ratio: tuple[float, float]
    fraction: float
    short_side: int | None = None
    """In place of `size`: the most that the shorter side may be."""

    @classmethod
    def checked(cls, size: Any, crop: str | None, flip: bool, options: PixelOptions) -> "Framing":
        if crop is not None:
            check_choice("crop", crop, ("center", "random"))
            if size is None:
                raise ArgumentError(f"crop is {crop!r}, which needs a size. Pass size=224, say.")
        check_bool("flip", flip)
        scale = _range("scale", options["scale"], 1)
        ratio = _range("ratio", options["ratio"], math.inf)
        fraction: Any = options["crop_fraction"]
        if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) <= 1:
            raise ArgumentError(f"crop_fraction must be in (0, 1], but it is {fraction!r}.")
        for name, given, kind in (
            ("scale", scale != PIXELS["scale"], "random"),
            ("ratio", ratio != PIXELS["ratio"], "random"),
            ("crop_fraction", fraction != 1, "center"),
        ):
            if given and crop != kind:
                raise ArgumentError(f"{name} is for crop={kind!r}, but crop is {crop!r}.")
        return cls(_size(size), crop, flip, scale, ratio, float(fraction))

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments for a step's identity, the same however the user spelled them."""
        ranges = {"scale": self.scale, "ratio": self.ratio, "crop_fraction": self.fraction}
        return {"size": self.size, "crop": self.crop, "flip": self.flip, **ranges}

    @property
    def random(self) -> bool:
        return self.flip or self.crop == "random"

    def flips(self, draws: Sequence[float]) -> bool:
        return self.flip and draws[0] < 0.5

    def for_bucket(self, size: tuple[int, int]) -> "Framing":
        """Adapt to a row with a size of its own. `ratio` then counts relative to that shape."""
        narrowest, widest = (end * size[1] / size[0] for end in self.ratio)
        return replace(self, size=size, ratio=(narrowest, widest))

    def place(self, width: int, height: int, orientation: int, draws: Sequence[float]) -> Placement:
        """Choose the placement of an image that is `width` by `height` when it is upright."""
        size = self.size or (height, width)
        if self.short_side is not None and self.short_side < min(size):
            shrink = self.short_side / min(size)
            size = round(height * shrink), round(width * shrink)
        box = self.box(width, height, draws)
        return Placement(width, height, box, size, self.flips(draws), orientation)

    def box(self, width: int, height: int, draws: Sequence[float]) -> Box:
        """Choose the part to keep of an upright image. Its edges are whole numbers."""
        if self.crop is None or self.size is None:
            return Box(0, 0, width, height)
        if self.crop == "center":
            return _centered(width, height, self.size[1] / self.size[0], self.fraction)
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for attempt in range(3, DRAWS, 2):
            area = width * height * (least + (most - least) * draws[attempt])
            ratio = narrowest * (widest / narrowest) ** draws[attempt + 1]
            across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < across <= width and 0 < down <= height:
                left = int(draws[1] * (width - across + 1))
                top = int(draws[2] * (height - down + 1))
                return Box(left, top, left + across, top + down)
        return _centered(width, height, min(max(width / height, narrowest), widest), 1)


def _centered(width: int, height: int, ratio: float, fraction: float) -> Box:
    """The largest box whose width is `ratio` times its height, shrunk to `fraction`."""
    across = max(1, round(min(width, height * ratio) * fraction))
    down = max(1, round(min(height, width / ratio) * fraction))
    left, top = (width - across) // 2, (height - down) // 2
    return Box(left, top, left + across, top + down)


def _size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    height, width = (check_int("size, unless it is (height, width),", s, least=1) for s in sides)
    return height, width


def _range(name: str, ends: Any, most: float) -> tuple[float, float]:
    pair = isinstance(ends, list | tuple) and len(ends) == 2
    if not pair or not all(isinstance(end, numbers.Real) and math.isfinite(end) for end in ends):
        raise ArgumentError(f"{name} must be two numbers, (low, high), but it is {ends!r}.")
    if not 0 < ends[0] <= ends[1] <= most:
        limit = f" <= {most}" if math.isfinite(most) else ""
        raise ArgumentError(f"{name} must have 0 < low <= high{limit}, but it is {ends!r}.")
    return float(ends[0]), float(ends[1])


def orientation_in(exif: bytes) -> int | None:
    """Read the orientation tag, from 1 to 8. Return None if it is missing or damaged."""
    exif = exif.removeprefix(b"Exif\0\0")
    try:
        order = _ORDERS[exif[:2]]
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (entries,) = struct.unpack_from(f"{order}H", exif, start)
        for at in range(start + 2, start + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(f"{order}HH", exif, at)
            if tag == ORIENTATION_TAG and kind in (_SHORT, _LONG):
                (value,) = struct.unpack_from(
                    order + ("H" if kind == _SHORT else "I"), exif, at + 8
                )
                return int(value) if 1 <= value <= 8 else None
    except (KeyError, struct.error):
        pass
    return None


def turned(sides: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Swap the two sides of an image if its orientation is a quarter turn."""
    return (sides[1], sides[0]) if orientation in _TRANSPOSED else sides


def stored_box(box: Box, width: int, height: int, orientation: int) -> Box:
    """Find where a box of the upright image, of `width` by `height`, lies in the stored one."""
    left, top, right, bottom = box
    if orientation in _MIRRORED:
        left, right = width - right, width - left
    if orientation in _UPSIDE_DOWN:
        top, bottom = height - bottom, height - top
    if orientation in _TRANSPOSED:
        return Box(top, left, bottom, right)
    return Box(left, top, right, bottom)


def upright_box(edges: Iterable[Any], width: int, height: int, orientation: int) -> Box:
    """The reverse of `stored_box`. Each of the four edges may be an array, for many boxes."""
    return stored_box(Box(*edges), *turned((width, height), orientation), undoing(orientation))


def undoing(orientation: int) -> int:
    """The orientation that turns an upright image back into the stored one."""
    return {6: 8, 8: 6}.get(orientation, orientation)


def upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return an upright view of stored pixels."""
    if orientation in _TRANSPOSED:
        pixels = pixels.swapaxes(0, 1)
    if orientation in _MIRRORED:
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in _UPSIDE_DOWN else pixels


@dataclass(frozen=True)
class PendingJpeg:
    """A plain upright JPEG that the device is to decode, and what is to be done to its pixels."""

    data: bytes = field(repr=False)
    box: tuple[int, int, int, int]
    """The part to keep: left, top, right and bottom."""
    size: tuple[int, int] | None
    """The height and width to resize the box to. None keeps them."""
    flip: bool

    @property
    def nbytes(self) -> int:
        """The size with the decoded pixels, which a batch holds once it waits on the device."""
        left, top, right, bottom = self.box
        height, width = self.size or (bottom - top, right - left)
        return len(self.data) + 3 * height * width
