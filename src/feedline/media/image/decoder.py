"""From the bytes of any image to upright 8-bit pixels of the wanted part and size."""

import io
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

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
from PIL import Image

from feedline.errors import BadFile
from feedline.media.image import jpeg
from feedline.media.image.geometry import (
    Box,
    Framing,
    PendingJpeg,
    Pixels,
    orientation_in,
    stored_box,
    turned,
    upright,
)

# Not all that Pillow knows: some of its other readers start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_ALGORITHMS = {
    "nearest": ResizeAlg.nearest(),
    "bilinear": ResizeAlg.convolution(FilterType.bilinear),
    "bicubic": ResizeAlg.convolution(FilterType.catmull_rom),
    "lanczos": ResizeAlg.convolution(FilterType.lanczos3),
}

Image.init()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.resizer, self.target = Resizer(), lru_cache(1)(ImageData)


_own = _PerThread()


@dataclass(frozen=True)
class ImageDecoder:
    framing: Framing
    gray: bool
    interpolation: str
    background: tuple[int, int, int]
    max_pixels: int

    def pixels(self, data: bytes, draws: Sequence[float]) -> Pixels:
        """The finished image, as a view that need be neither contiguous nor writable."""
        decoded, flips = None, self.framing.flips(draws)
        # A line of BGR, read backwards byte by byte, is the mirrored line of RGB: a fast copy.
        colours = "GRAY" if self.gray else "BGR" if flips else "RGB"
        if (header := jpeg.header_of(data)) is not None:
            orientation = header.orientation
            box, size = self._plan(header.width, header.height, orientation, draws)
            # Reducing averages pixels, which is what "nearest" is chosen to avoid.
            coarsest = None if self.interpolation == "nearest" else size
            decoded = jpeg.decode(data, header, box, coarsest, colours)
        if decoded is None:
            whole, orientation = self._with_pillow(data)
            box, size = self._plan(whole.shape[1], whole.shape[0], orientation, draws)
            decoded, colours = (whole, box), ""
        pixels = decoded[0] if size is None else self._resized(*decoded, size)
        pixels = upright(pixels[..., ::-1] if colours == "BGR" else pixels, orientation)
        return pixels[:, ::-1] if flips else pixels

    def pending(self, data: bytes, draws: Sequence[float]) -> PendingJpeg | None:
        """The work to be done, if the file is one that any JPEG decoder gets right."""
        if (header := jpeg.header_of(data)) is None or header.orientation != 1:
            return None
        box, size = self._plan(header.width, header.height, 1, draws)
        left, top, right, bottom = map(int, box)
        return PendingJpeg(data, (left, top, right, bottom), size, self.framing.flips(draws))

    def as_pil(self, pixels: Pixels) -> Image.Image:
        return Image.fromarray(pixels[..., 0] if self.gray else pixels)

    def _plan(
        self, width: int, height: int, orientation: int, draws: Sequence[float]
    ) -> tuple[Box, tuple[int, int] | None]:
        """The box and the size for the image as it is stored: it is turned once it is small."""
        self._check_size(width, height)
        width, height = turned((width, height), orientation)
        box = stored_box(self.framing.box(width, height, draws), width, height, orientation)
        return box, self.framing.size and turned(self.framing.size, orientation)

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise BadFile(
                f"it has {width:,} x {height:,} pixels, more than max_pixels={self.max_pixels:,}"
            )

    def _with_pillow(self, data: bytes) -> tuple[Pixels, int]:
        data, exif = jpeg.without_exif(data)  # Pillow would warn of any damage in it.
        with _blaming_the_file():
            image = _opened(data)
            self._check_size(*image.size)
            image.load()
            exif = exif or image.info.get("exif")  # A TIFF has none: Pillow has turned it.
            pixels = np.asarray(self._in_plain_colours(image))
        orientation = orientation_in(exif) if isinstance(exif, bytes) else None
        return np.atleast_3d(pixels), orientation or 1

    def _in_plain_colours(self, image: Image.Image) -> Image.Image:
        if image.mode.startswith(("I", "F")):
            image = _in_eight_bits(image)
        if image.has_transparency_data:
            ground = Image.new("RGBA", image.size, self.background)
            image = Image.alpha_composite(ground, image.convert("RGBA"))
        mode = "L" if self.gray else "RGB"
        return image if image.mode == mode else image.convert(mode)

    def _resized(self, pixels: Pixels, box: Box, size: tuple[int, int]) -> Pixels:
        left, top = int(box.left), int(box.top)
        part = pixels[top : math.ceil(box.bottom), left : math.ceil(box.right)]
        if part.shape[:2] == size:
            return part
        kind = PixelType.U8 if self.gray else PixelType.U8x3
        source = ImageData(part.shape[1], part.shape[0], kind, part.tobytes())
        target = _own.target(size[1], size[0], kind)
        within = CropBox(box.left - left, box.top - top, box.width, box.height)
        options = ResizeOptions(_ALGORITHMS[self.interpolation], crop_box=within)
        _own.resizer.resize(source, target, options)
        return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, -1)


def _opened(data: bytes) -> Image.Image:
    """Like `Image.open`, but without its process-wide limit on pixels: the step has its own."""
    for name in _FORMATS:
        reader, accepts = Image.OPEN.get(name, (None, None))
        if reader is not None and accepts is not None and accepts(data[:16]) is True:
            return reader(io.BytesIO(data), "")
    raise BadFile(f"not an image in a known format (it starts with {data[:16]!r})")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which makes most 16-bit images white."""
    values = np.asarray(image)
    if image.mode == "F":
        levels = np.nan_to_num(values).clip(0, 1) * 255 + 0.5
    else:
        levels = values.clip(0, 0xFFFF) >> 8
    result = Image.fromarray(levels.astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        result.putalpha(Image.fromarray(values != clear))
    return result


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    """Pillow's readers meet damage with almost any kind of exception."""
    try:
        yield
    except (BadFile, MemoryError):
        raise
    except Exception as error:
        raise BadFile(f"damaged image ({error or type(error).__name__})") from error
