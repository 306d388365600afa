"""The EXIF orientation: how a stored image must be turned to stand upright."""

import struct

from feedline.media.framing import Box, Pixels

_TAG = 0x0112
_SHORT, _LONG = 3, 4
_ORDERS = {b"II": "<", b"MM": ">"}
_TRANSPOSED = (5, 6, 7, 8)
# What remains to be done once the axes are the right way round.
_MIRRORED = (2, 3, 6, 7)
_UPSIDE_DOWN = (3, 4, 7, 8)


def orientation_in(exif: bytes) -> int | None:
    """The tag's value, from 1 to 8. None if it is missing or the metadata is damaged."""
    exif = exif.removeprefix(b"Exif\0\0")
    try:
        order = _ORDERS[exif[:2]]
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (entries,) = struct.unpack_from(f"{order}H", exif, start)
        for at in range(start + 2, start + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(f"{order}HH", exif, at)
            if tag == _TAG and kind in (_SHORT, _LONG):
                (value,) = struct.unpack_from(
                    order + ("H" if kind == _SHORT else "I"), exif, at + 8
                )
                return int(value) if 1 <= value <= 8 else None
    except (KeyError, struct.error):
        pass
    return None


def turned(sides: tuple[int, int], orientation: int) -> tuple[int, int]:
    """The two sides of a stored image as they are when it is upright, or the reverse."""
    return (sides[1], sides[0]) if orientation in _TRANSPOSED else sides


def stored_box(box: Box, width: int, height: int, orientation: int) -> Box:
    """Where a box of the upright image, which is `width` by `height`, lies in the stored one."""
    left, top, right, bottom = box
    if orientation in _MIRRORED:
        left, right = width - right, width - left
    if orientation in _UPSIDE_DOWN:
        top, bottom = height - bottom, height - top
    if orientation in _TRANSPOSED:
        return Box(top, left, bottom, right)
    return Box(left, top, right, bottom)


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """A view of stored pixels that stands upright."""
    if orientation in _TRANSPOSED:
        pixels = pixels.swapaxes(0, 1)
    if orientation in _MIRRORED:
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in _UPSIDE_DOWN else pixels
