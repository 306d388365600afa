"""Which part of an image is kept, and at what size. It is decided before any pixel is decoded."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ArgumentError, check_choice, check_int
from feedline.media.options import IMAGE, ImageOptions

Pixels: TypeAlias = NDArray[np.uint8]
"""Height by width by channels."""

_ATTEMPTS = 10
DRAWS = 3 + 2 * _ATTEMPTS
"""The uniform numbers that a row may need: for the flip, the crop's place, and its shape."""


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


@dataclass(frozen=True)
class Framing:
    size: tuple[int, int] | None
    """Height and width."""
    crop: str | None
    flip: bool
    scale: tuple[float, float]
    ratio: tuple[float, float]
    fraction: float

    @classmethod
    def checked(cls, size: Any, crop: str | None, flip: bool, options: ImageOptions) -> "Framing":
        if crop is not None:
            check_choice("crop", crop, ("center", "random"))
            if size is None:
                raise ArgumentError(f"crop is {crop!r}, which needs a size. Pass size=224, say.")
        if not isinstance(flip, bool):
            raise ArgumentError(f"flip must be True or False, but it is {flip!r}.")
        scale = _range("scale", options["scale"], 1)
        ratio = _range("ratio", options["ratio"], math.inf)
        fraction: Any = options["crop_fraction"]
        if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) <= 1:
            raise ArgumentError(f"crop_fraction must be in (0, 1], but it is {fraction!r}.")
        for name, given, kind in (
            ("scale", scale != IMAGE["scale"], "random"),
            ("ratio", ratio != IMAGE["ratio"], "random"),
            ("crop_fraction", fraction != 1, "center"),
        ):
            if given and crop != kind:
                raise ArgumentError(f"{name} is for crop={kind!r}, but crop is {crop!r}.")
        return cls(_size(size), crop, flip, scale, ratio, float(fraction))

    @property
    def random(self) -> bool:
        return self.flip or self.crop == "random"

    def flips(self, draws: Sequence[float]) -> bool:
        return self.flip and draws[0] < 0.5

    def box(self, width: int, height: int, draws: Sequence[float]) -> Box:
        """The part to keep of an upright image. Its edges are whole numbers."""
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
