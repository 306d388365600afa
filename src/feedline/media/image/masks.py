"""Decodes segmentation masks to the ids that lie under the pixels of the finished image."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedline.errors import BadFile, warn
from feedline.media.image.geometry import Placement, turned, undoing, upright
from feedline.media.image.reader import ImageReader, WholeImage

_JPEG = b"\xff\xd8"


@dataclass(frozen=True)
class MaskDecoder:
    reader: ImageReader
    dtype: np.dtype[Any]
    channel: int | None
    stored: bool
    """Whether masks lie as their images are stored, whatever their own EXIF tags say."""

    def ids(self, source: Any, placement: Placement) -> tuple[NDArray[Any], int]:
        """Return height x width ids, or a stack of them, and the mask's own EXIF tag."""
        sides = turned((placement.height, placement.width), self._turn(placement))
        if is_stack := self._is_stack(source, sides):
            mask = WholeImage(np.moveaxis(np.asarray(source), 0, 2))
        else:
            mask = self.reader.values(source)
        if isinstance(source, bytes) and source.startswith(_JPEG):
            warn("decode_image: a mask is a JPEG, which blurs ids at their edges. Use PNG masks.")
        values = placement.nearest(self._upright(mask, placement))
        ids = np.moveaxis(values, 2, 0) if is_stack else self._of_channels(values)
        return self._converted(ids), mask.orientation

    def as_file(self, ids: NDArray[Any]) -> bytes | list[bytes]:
        """Encode the ids as a small lossless file, or as one for each instance."""
        return list(map(_as_file, ids)) if ids.ndim == 3 else _as_file(ids)

    def _turn(self, placement: Placement) -> int:
        return placement.orientation if self.stored else 1

    def _is_stack(self, source: Any, sides: tuple[int, int]) -> bool:
        """Whether it is an array of instances x height x width. A cube may have channels last."""
        shape = tuple(getattr(source, "shape", ()))
        if len(shape) != 3 or shape[1:] != sides:
            return False
        return shape[:2] != sides or (self.channel is None and shape[2] > 4)

    def _upright(self, mask: WholeImage, placement: Placement) -> NDArray[Any]:
        values = upright(mask.pixels, mask.turn)
        if self.stored:
            values = upright(upright(values, undoing(mask.orientation)), placement.orientation)
        height, width = values.shape[:2]
        if (width, height) == (placement.width, placement.height):
            return values
        found = f"an array of {values.shape}" if values.shape[2] > 4 else f"{width} x {height}"
        problem = f"the mask is {found}, but its image is {placement.width} x {placement.height}"
        if turned((width, height), placement.orientation) == (placement.width, placement.height):
            other = "upright" if self.stored else "stored"
            problem += f' once EXIF has turned it. If all masks lie so, pass annotated_on="{other}"'
        raise BadFile(problem)

    def _of_channels(self, values: NDArray[Any]) -> NDArray[Any]:
        channels = values.shape[2]
        if self.channel is not None and channels > 1:
            if self.channel >= channels:
                raise BadFile(f"mask_channel is {self.channel}, but it has {channels} channels")
            return values[..., self.channel]
        if channels <= 2:  # The second is alpha.
            return values[..., 0]
        if channels > 4 or values.dtype != np.uint8:
            raise BadFile(
                f"a mask must have one channel or be 8-bit RGB, but it has {channels} of "
                f"{values.dtype}. Choose one with mask_channel"
            )
        red, green, blue = (values[..., channel].astype(np.int32) for channel in range(3))
        if np.array_equal(red, green) and np.array_equal(red, blue) and red.any():
            warn(
                "decode_image: a mask is gray, but stored as RGB, so its ids are read as "
                "R + 256 G + 65536 B. If each channel holds the ids, pass mask_channel=0."
            )
        return red | green << 8 | blue << 16

    def _converted(self, ids: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(invalid="ignore", over="ignore"):
            result = ids.astype(self.dtype, order="C")
        if np.can_cast(ids.dtype, self.dtype):
            return result
        may_round = ids.dtype.kind == self.dtype.kind == "f"
        if (lost := np.isinf(result) != np.isinf(ids) if may_round else result != ids).any():
            raise BadFile(
                f"the mask holds {ids[lost][0]}, which mask_dtype={self.dtype.name!r} cannot. "
                "Pass a type that can"
            )
        return result


def _as_file(ids: NDArray[Any]) -> bytes:
    for dtype in ("float32",) if ids.dtype.kind == "f" else ("uint8", "uint16", "int32"):
        if np.array_equal(narrow := ids.astype(dtype), ids, equal_nan=True):
            file = io.BytesIO()
            if narrow.itemsize <= 2:
                Image.fromarray(narrow).save(file, "PNG")
            else:
                Image.fromarray(narrow).save(file, "TIFF", compression="tiff_adobe_deflate")
            return file.getvalue()
    raise BadFile('the mask needs more than 32 bits, which format="jpeg" cannot store')
