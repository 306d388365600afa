"""`decode_image`: decoding, cropping, resizing and flipping as one step."""

from typing import Any

from feedline.errors import ArgumentError, check_choice, check_int, require
from feedline.media.image.geometry import DRAWS, Framing
from feedline.media.image.layout import PixelLayout
from feedline.media.image.options import ADDED, IMAGE, ImageOptions
from feedline.media.options import completed
from feedline.media.step import Arrays, MediaRow, MediaStep
from feedline.plan.logical import Op


class DecodeImage(MediaStep[bytes]):
    step = "decode_image"

    def __init__(
        self,
        op: Op,
        column: str,
        into: str | None,
        size: int | tuple[int, int] | None,
        crop: str | None,
        flip: bool,
        options: ImageOptions,
    ) -> None:
        options = completed(self.step, options, IMAGE)
        super().__init__(op, column, into, options)
        gray, interpolation = options["gray"], options["interpolation"]
        check_choice("interpolation", interpolation, ("nearest", "bilinear", "bicubic", "lanczos"))
        check_choice("format", options["format"], ("numpy", "pil"))
        check_choice("decoder", options["decoder"], ("cpu", "device"))
        self._as_pil, self._on_device = options["format"] == "pil", options["decoder"] == "device"
        self._framing = Framing.checked(size, crop, flip, options)
        self._layout = PixelLayout.checked(options)
        self._check_options(gray, interpolation)
        if self._framing.random:
            self.draw(DRAWS)

        for module in ("PIL.Image", "simplejpeg", "cykooz_resizer"):
            require(module, extra="images", purpose=self.step)
        from feedline.media.image.decoder import ImageDecoder

        background = _colour(options["background"])
        max_pixels = check_int("max_pixels", options["max_pixels"], least=1)
        self._decoder = ImageDecoder(self._framing, gray, interpolation, background, max_pixels)
        self.arguments |= {
            "size": self._framing.size,
            "crop": crop,
            "flip": flip,
            "scale": self._framing.scale,
            "ratio": self._framing.ratio,
            "crop_fraction": self._framing.fraction,
            "normalize": (self._layout.mean, self._layout.std),
            "background": background,
            "max_pixels": max_pixels,
        }
        for name in ADDED:
            del self.arguments[name]

    def _check_options(self, gray: bool, interpolation: str) -> None:
        arranged = self._layout.channels_first or self._layout.mean is not None
        if self._as_pil and arranged:
            raise ArgumentError('channels_first and normalize are for arrays, but format is "pil".')
        if self._on_device and (arranged or self._as_pil or gray or interpolation != "bilinear"):
            raise ArgumentError(
                'decoder="device" gives bilinear colour images as uint8, so it cannot be combined '
                "with channels_first, normalize, format, gray or interpolation. To normalise on "
                "the device, pass normalize= to the Loader."
            )

    def describe(self) -> str:
        size, crop = self._framing.size, self._framing.crop
        details = [self.column, size and "{} x {}".format(*size), crop and f"{crop} crop"]
        details += ["flip"] * self._framing.flip + ["on the device"] * self._on_device
        return f"{self.step}({', '.join(filter(None, details))})"

    def allocate(self, rows: int) -> Arrays:
        if self._framing.size is None or self._as_pil or self._on_device:
            return {}
        return {self.into: self._layout.empty(self._framing.size, rows)}

    def decode(self, data: bytes, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        if self._on_device and (pending := self._decoder.pending(data, row.draws)) is not None:
            return pending, pending.nbytes
        pixels = self._decoder.pixels(data, row.draws)
        image = out[self.into] if out else self._layout.empty(pixels.shape[:2])
        self._layout.write(pixels, image)
        return self._decoder.as_pil(image) if self._as_pil else image, image.nbytes


def _colour(background: Any) -> tuple[int, int, int]:
    levels = background if isinstance(background, list | tuple) else ()
    if len(levels) != 3 or not all(isinstance(v, int) and 0 <= v <= 255 for v in levels):
        raise ArgumentError(
            f"background must be (red, green, blue), each from 0 to 255, but it is {background!r}."
        )
    return levels[0], levels[1], levels[2]
