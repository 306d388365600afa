"""Reads whole images with Pillow, either as 8-bit colors or as the values that they store."""

import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from feedline.errors import BadFile, warn
from feedline.media.image import jpeg
from feedline.media.image.geometry import ORIENTATION_TAG, orientation_in, turned

# Not all that Pillow knows: some of its other readers start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_BITS_TAG, _PHOTOMETRIC_TAG, _SAMPLES_TAG, _SAMPLE_FORMAT_TAG = 258, 262, 277, 339
_WHITE_IS_ZERO, _SIGNED = 0, 2
_IN_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_LOCKS = [threading.Lock() for _ in range(61)]
"""A PIL image that has yet to read its file may be in several rows, and so on several threads."""

Image.init()


class WholeImage(NamedTuple):
    pixels: NDArray[Any]
    """Height by width by channels. It may be a `StoredArray`, whose rows are read when sliced."""
    turn: int = 1
    """The orientation that makes `pixels` upright."""
    orientation: int = 1
    """The file's EXIF tag. It differs from `turn` for a TIFF, which Pillow turns by itself."""

    @property
    def sides(self) -> tuple[int, int]:
        """Its width and height when it is upright."""
        return turned((self.pixels.shape[1], self.pixels.shape[0]), self.turn)


@dataclass(frozen=True)
class ImageReader:
    """Reads a `source`, which is the bytes of a file, a PIL image, or an array."""

    max_pixels: int

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise BadFile(
                f"it has {width:,} x {height:,} pixels, more than max_pixels={self.max_pixels:,}"
            )
        if not width or not height:
            raise BadFile(f"it has {width:,} x {height:,} pixels")

    def is_plain(self, source: Any, gray: bool) -> bool:
        """Whether the source is an array that `colours` would leave as it is."""
        shape: Any = getattr(source, "shape", ())
        if shape[2:] != ((1,) if gray else (3,)) or source.dtype != np.uint8:
            return False
        self.check_size(shape[1], shape[0])
        return True

    def colours(
        self, source: Any, gray: bool, background: tuple[int, int, int], nearest: bool
    ) -> WholeImage:
        """Read the image as 8-bit RGB or gray."""
        if self.is_plain(source, gray):
            return WholeImage(source)
        if not isinstance(source, bytes | Image.Image):
            source = as_pil(_as_levels(self._array(source)))
        image, _, *turns = self._loaded(source)
        if nearest and image.mode.startswith(("P", "I")):
            warn(
                'decode_image: interpolation="nearest" does not keep the ids of a palette or '
                "16-bit mask, which becomes 8-bit colors. Name its column in mask=, or pass "
                "raw=True."
            )
        with _blaming_the_file():
            pixels = np.asarray(_in_plain_colours(image, gray, background))
        return WholeImage(np.atleast_3d(pixels), *turns)

    def values(self, source: Any) -> WholeImage:
        """Read the stored values, such as a palette's indices, neither scaled nor blended."""
        if not isinstance(source, bytes | Image.Image):
            return WholeImage(self._array(source))
        image, layout, *turns = self._loaded(source)
        values = np.asarray(image)
        # Pillow's booleans are the bytes 0 and 255.
        values = values.astype(np.uint8 if image.mode == "1" else values.dtype.newbyteorder("="))
        if layout is not None and isinstance(source, bytes):
            values = layout.restored(values, image.mode, source)
        return WholeImage(np.atleast_3d(values), *turns)

    def _loaded(self, source: bytes | Image.Image) -> "_Loaded":
        exif = layout = None
        with _blaming_the_file():
            if isinstance(source, bytes):
                data, exif = jpeg.without_exif(source)  # Pillow would warn of any damage in it.
                image: Image.Image = _opened(data)
                layout = _StoredLayout.of(image)  # Loading forgets it.
            else:
                image = source
            self.check_size(*image.size)
            with nullcontext() if layout else _LOCKS[id(image) % len(_LOCKS)]:
                image.load()
        exif = exif or image.info.get("exif")  # A TIFF has none.
        turn = (orientation_in(exif) if isinstance(exif, bytes) else None) or 1
        return _Loaded(image, layout, turn, (layout and layout.orientation) or turn)

    def _array(self, source: Any) -> NDArray[Any]:
        array = np.asarray(source)
        if array.ndim not in (2, 3) or array.dtype.kind not in "biuf":
            raise BadFile(
                "an array must hold numbers, height x width or height x width x channels, but it "
                f"is {array.dtype} of shape {array.shape}"
            )
        self.check_size(array.shape[1], array.shape[0])
        return array if array.ndim == 3 else array[..., None]


class _StoredLayout(NamedTuple):
    """How a file stores its values. Pillow scales some to the full range, and inverts others."""

    format: str | None
    rawmode: str
    most: int | None
    """The highest value that the file can hold, where Pillow's mode may have another."""
    inverted: bool
    orientation: int | None
    """This field and those below are known only for a TIFF."""
    dtype: str | None
    """The stored type, where Pillow has no mode for it."""
    channels: int

    @classmethod
    def of(cls, image: Any) -> "_StoredLayout":
        codec, _, _, details = image.tile[0] if image.tile else ("", 0, 0, "")
        details = details if isinstance(details, tuple) else (details,)
        rawmode, tags = str(details[0]), getattr(image, "tag_v2", {})
        most = None
        if codec in ("ppm", "ppm_plain") and image.mode != "1":
            most = details[-1]
        elif bits := re.match(r"L;([24])|(?:RGBA?|LA);(16)", rawmode):
            most = (1 << int(bits[1] or bits[2])) - 1
        elif len(image.getbands()) > 1 and _BITS_TAG in tags:
            most = (1 << max(tags[_BITS_TAG])) - 1
        inverted = tags.get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO and image.mode in ("1", "L")
        tag = tags.get(ORIENTATION_TAG)
        orientation, dtype = tag if tag in range(1, 9) else None, None
        if _SIGNED in tags.get(_SAMPLE_FORMAT_TAG, ()):
            dtype = f"int{tags[_BITS_TAG][0]}"
        elif rawmode in ("I;32", "I;32N"):
            dtype = "uint32"
        channels = tags.get(_SAMPLES_TAG, 1)
        return cls(image.format, rawmode, most, inverted, orientation, dtype, channels)

    def restored(self, values: NDArray[Any], mode: str, data: bytes) -> NDArray[Any]:
        """Undo what Pillow has done to the values, or raise `BadFile` if they are lost."""
        full = {"1": 1, "I": 0xFFFF}.get(mode, 0xFF)
        if self.format == "PNG" and self.rawmode in ("RGB;16B", "RGBA;16B"):
            return values.astype(np.uint16) << 8 | _low_bytes(data, self.rawmode)
        # Pillow leaves out the bands that it has no mode for, and undoes premultiplied alpha.
        changed = self.channels > Image.getmodebands(mode) or "a" in self.rawmode
        if changed or self.format in ("AVIF", "JPEG2000") or (self.most or 0) > full:
            raise BadFile(
                f"the stored values of this kind of {self.format} cannot be read exactly. "
                "Store it as a gray or RGB PNG, or as .npy for decode_array"
            )
        if self.inverted:
            values = full - values
        if self.most is not None and self.most != full:
            values = np.rint(values * (self.most / full)).astype(values.dtype)
        if self.format == "PPM" and mode == "I":
            return values.astype(np.uint16)
        return values if self.dtype is None else values.astype(self.dtype)


class _Loaded(NamedTuple):
    image: Image.Image
    layout: _StoredLayout | None
    """None for the user's own PIL image, whose values are taken as Pillow gives them."""
    turn: int
    orientation: int


def _low_bytes(data: bytes, rawmode: str) -> NDArray[np.uint8]:
    """Pillow keeps the high byte of 16-bit color. Told the other byte order, it keeps the low."""
    with _blaming_the_file():
        image = _opened(data)
        image.tile = [tile._replace(args=f"{rawmode[:-1]}L") for tile in image.tile]
        return np.asarray(image)


def _opened(data: bytes) -> ImageFile.ImageFile:
    """Like `Image.open`, but without its process-wide limit on pixels: the step has its own."""
    for name in _FORMATS:
        reader, accepts = Image.OPEN.get(name, (None, None))
        if reader is not None and accepts is not None and accepts(data[:16]) is True:
            return _with_right_byte_order(reader(io.BytesIO(data), ""))
    raise BadFile(f"not an image in a known format (it starts with {data[:16]!r})")


def _with_right_byte_order(image: ImageFile.ImageFile) -> ImageFile.ImageFile:
    """libtiff gives a compressed TIFF's numbers in native order. Pillow would swap some again."""
    if image.tile and image.tile[0].codec_name == "libtiff":
        details: Any = image.tile[0].args
        rawmode = _IN_NATIVE_ORDER.get(details[0], details[0])
        image.tile = [image.tile[0]._replace(args=(rawmode, *details[1:]))]
    return image


def _as_levels(array: NDArray[Any]) -> NDArray[Any]:
    """Convert an array to `uint8`, from the range that a file of its type has."""
    if array.shape[2] not in (1, 2, 3, 4):
        raise BadFile(
            f"an array must be height x width x 1 to 4 channels, but its shape is {array.shape}. "
            "If its channels come first, transpose it"
        )
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.itemsize == 2:
        return np.asarray(array >> 8, np.uint8)
    most = 1 if array.dtype.kind in "bf" else 0xFF
    if not 0 <= array.min() <= array.max() <= most:
        raise BadFile(
            f"an array of {array.dtype} must hold 0 to {most}, but it holds {array.min()} to "
            f"{array.max()}. Pass raw=True to keep other values"
        )
    return np.asarray(array * np.float32(0xFF / most) + 0.5, np.uint8)


def as_pil(levels: NDArray[Any]) -> Image.Image:
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)


def _in_plain_colours(
    image: Image.Image, gray: bool, background: tuple[int, int, int]
) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        ground = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(ground, image.convert("RGBA"))
    mode = "L" if gray else "RGB"
    return image if image.mode == mode else image.convert(mode)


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
    """Turn exceptions into `BadFile`, since Pillow meets damage with almost any kind of them."""
    try:
        yield
    except (BadFile, MemoryError):
        raise
    except Exception as error:
        raise BadFile(f"damaged image ({error or type(error).__name__})") from error
