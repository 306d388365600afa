"""Decodes any image to upright pixels of the wanted part and size."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from cykooz_resizer import (
    CropBox,
    FilterType,
    ImageData,
    PixelType,
    ResizeAlg,
    ResizeOptions,
    Resizer,
)
from numpy.typing import NDArray
from PIL import Image

from feedline.errors import BadFile, warn
from feedline.media.image import jpeg
from feedline.media.image.geometry import (
    Box,
    Framing,
    PendingJpeg,
    Pixels,
    Placement,
    stored_box,
    turned,
    upright,
)
from feedline.media.image.reader import ImageReader, as_pil

_ALGORITHMS = {
    "nearest": ResizeAlg.nearest(),
    "bilinear": ResizeAlg.convolution(FilterType.bilinear),
    "bicubic": ResizeAlg.convolution(FilterType.catmull_rom),
    "lanczos": ResizeAlg.convolution(FilterType.lanczos3),
}


class _PerThread(threading.local):
    """A resizer and its buffers, which each thread reuses from image to image."""

    def __init__(self) -> None:
        self.resizer, self.target = Resizer(), lru_cache(1)(ImageData)
        self.options = {name: ResizeOptions(each) for name, each in _ALGORITHMS.items()}


_own = _PerThread()


@dataclass(frozen=True)
class ImageDecoder:
    reader: ImageReader
    gray: bool
    interpolation: str
    background: tuple[int, int, int]

    def pixels(
        self, source: Any, framing: Framing, draws: Sequence[float]
    ) -> tuple[Pixels, Placement]:
        """Return the finished image, as a view that need be neither contiguous nor writable."""
        decoded, flips, nearest = None, framing.flips(draws), self.interpolation == "nearest"
        # A line of BGR, read backwards byte by byte, is the mirrored line of RGB: a fast copy.
        colours = "GRAY" if self.gray else "BGR" if flips else "RGB"
        if isinstance(source, bytes) and (header := jpeg.header_of(source)) is not None:
            placement, turn = self._place(header, framing, draws), header.orientation
            box, size = _as_stored(placement, turn)
            # Reducing averages pixels, which is what "nearest" is chosen to avoid.
            decoded = jpeg.decode(source, header, box, None if nearest else size, colours)
        if decoded is None:
            whole = self.reader.colours(source, self.gray, self.background, nearest)
            placement, turn = framing.place(*whole.sides, whole.orientation, draws), whole.turn
            box, size = _as_stored(placement, turn)
            decoded, colours = (whole.pixels, box), ""
        pixels = self._resized(*decoded, size)
        pixels = upright(pixels[..., ::-1] if colours == "BGR" else pixels, turn)
        return pixels[:, ::-1] if flips else pixels, placement

    def plain(self, source: Any, framing: Framing, draws: Sequence[float]) -> Placement | None:
        """Choose the crop of an array that needs no decoding. Return None for any other source."""
        if not self.reader.is_plain(source, self.gray):
            return None
        return framing.place(source.shape[1], source.shape[0], 1, draws)

    def cropped(self, source: Pixels, placement: Placement) -> Pixels:
        """Crop, resize and flip a source that `plain` has accepted."""
        pixels = self._resized(source, placement.box, placement.size)
        return pixels[:, ::-1] if placement.flips else pixels

    def values(
        self, source: Any, framing: Framing, draws: Sequence[float]
    ) -> tuple[NDArray[Any], Placement]:
        """Return the finished image in the type and the channels in which it is stored."""
        whole = self.reader.values(source)
        height, width, channels = whole.pixels.shape
        if 4 * height < min(width, channels):
            warn(
                "decode_image: an array is taken as height x width x channels, but its first axis "
                "is by far the shortest. If its channels come first, transpose it."
            )
        if self.gray and channels > 1:
            raise BadFile(f"it stores {channels} channels, which raw=True cannot make gray")
        placement = framing.place(*whole.sides, whole.orientation, draws)
        return placement.nearest(upright(whole.pixels, whole.turn)), placement

    def pending(
        self, source: Any, framing: Framing, draws: Sequence[float]
    ) -> tuple[PendingJpeg, Placement] | None:
        """Leave the work to the device, if the file is one that any JPEG decoder gets right."""
        header = jpeg.header_of(source) if isinstance(source, bytes) else None
        if header is None or header.orientation != 1:
            return None
        placement = self._place(header, framing, draws)
        left, top, right, bottom = map(int, placement.box)
        size = placement.size if framing.size or framing.short_side else None
        return PendingJpeg(source, (left, top, right, bottom), size, placement.flips), placement

    def as_pil(self, pixels: Pixels) -> Image.Image:
        return as_pil(pixels)

    def as_jpeg(self, pixels: Pixels, quality: int) -> bytes:
        return jpeg.encode(pixels, quality)

    def _place(
        self, header: jpeg.JpegHeader, framing: Framing, draws: Sequence[float]
    ) -> Placement:
        self.reader.check_size(header.width, header.height)
        width, height = turned((header.width, header.height), header.orientation)
        return framing.place(width, height, header.orientation, draws)

    def _resized(self, pixels: Pixels, box: Box, size: tuple[int, int]) -> Pixels:
        left, top = int(box.left), int(box.top)
        part = pixels[top : math.ceil(box.bottom)][:, left : math.ceil(box.right)]
        if part.shape[:2] == size:
            return part
        kind = PixelType.U8 if self.gray else PixelType.U8x3
        # NumPy would give up the GIL for this short copy, which costs more than the copy does.
        source = ImageData(
            part.shape[1], part.shape[0], kind, part.reshape(len(part), -1).data.tobytes()
        )
        target = _own.target(size[1], size[0], kind)
        options = _own.options[self.interpolation]
        options.crop_box = CropBox(box.left - left, box.top - top, box.width, box.height)
        _own.resizer.resize(source, target, options)
        return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, -1)


def _as_stored(placement: Placement, turn: int) -> tuple[Box, tuple[int, int]]:
    """Give the box and the size as the image is stored, which is turned only once it is small."""
    box = stored_box(placement.box, placement.width, placement.height, turn)
    return box, turned(placement.size, turn)
