"""Decodes the common kinds of JPEG, no further down and no larger than a crop needs."""

import math
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg

from feedline.errors import BadFile
from feedline.media.image.geometry import Box, Pixels, orientation_in

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_SCAN, _RESTART_INTERVAL, _EXIF = 0xDA, 0xDD, 0xE1
_START, _END = b"\xff\xd8", b"\xff\xd9"
_SURPLUS = re.compile(r"\d+ extraneous bytes before marker 0xd9")
_DAMAGE = re.compile(r"[Pp]remature end|bad Huffman code|bad arithmetic code|instead of RST")
_OVERSAMPLING = 1.5
"""A reduced image keeps this many pixels for each final one, so that the resizer's filter decides
how the result looks."""
_LEAST_REDUCED = 16
_LONGEST_SIDE = 65_500


class JpegHeader(NamedTuple):
    width: int
    height: int
    orientation: int
    height_at: int | None
    """Where the height is stored, if the rows come in one unbroken pass from top to bottom."""


def header_of(data: bytes) -> JpegHeader | None:
    """Parse the header. Return None unless it is a whole, ordinary 8-bit color or gray JPEG."""
    segments = dict(_segments(data))
    frame = segments.get(_BASELINE) or segments.get(_EXTENDED) or segments.get(_PROGRESSIVE)
    scan = segments.get(_SCAN)
    if frame is None or scan is None or data.rfind(_END, scan.start + 1) < 0:
        return None
    bits, height, width, components = struct.unpack_from(">BHHB", data, frame.start)
    if bits != 8 or components not in (1, 3) or not height or not width:
        return None
    orientation = orientation_in(data[segments[_EXIF]]) if _EXIF in segments else None
    broken_up = segments.keys() & {_PROGRESSIVE, _RESTART_INTERVAL}
    one_pass = not broken_up and data[scan.start] == components
    return JpegHeader(width, height, orientation or 1, frame.start + 1 if one_pass else None)


def without_exif(data: bytes) -> tuple[bytes, bytes | None]:
    """Split a JPEG into the file without its EXIF, and that EXIF. Any other file has None."""
    if (exif := dict(_segments(data)).get(_EXIF)) is None:
        return data, None
    return data[: exif.start - 4] + data[exif.stop :], data[exif]


def _segments(data: bytes) -> Iterator[tuple[int, slice]]:
    """Yield the markers up to the first scan, each with the place of its content."""
    at, marker = 2, 0
    while data.startswith(_START) and marker != _SCAN and at + 4 <= len(data):
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        if lead != 0xFF or marker == 0xFF:
            return
        if marker != _EXIF or data.startswith(b"Exif\0\0", at + 4):  # XMP has the same marker.
            yield marker, slice(at + 4, at + 2 + length)
        at += 2 + length


def decode(
    data: bytes, header: JpegHeader, box: Box, size: tuple[int, int] | None, colours: str
) -> tuple[Pixels, Box] | None:
    """Return pixels that cover `box` finely enough for `size`, and where the box lies in them.

    Return None if the file is odd but may be sound, which a more lenient decoder should decide.
    """
    shrink = 1 if size is None else _shrink(box, size)
    box = Box(*(edge / shrink for edge in box))
    source: bytes | bytearray = data
    height = header.height
    # Entropy decoding is most of the cost, and cannot start midway, but it can stop early: at the
    # height that the header claims. Two more rows keep the last one's chroma as it would be.
    if header.height_at is not None and (enough := (math.ceil(box.bottom) + 2) * shrink) < height:
        source, height = bytearray(data), enough
        struct.pack_into(">H", source, header.height_at, height)
    rows, columns = -(-height // shrink), -(-header.width // shrink)
    pixels = np.empty((rows, columns, 1 if colours == "GRAY" else 3), np.uint8)
    try:
        simplejpeg.decode_jpeg(source, colours, min_height=rows, min_width=columns, buffer=pixels)
    except ValueError as error:
        if _DAMAGE.search(str(error)):
            raise BadFile(f"damaged JPEG ({error})") from error
        # The decoder finds surplus data only after it has written the last row.
        if header.height_at is None or not _SURPLUS.search(str(error)):
            return None
    return pixels, box


def _shrink(box: Box, size: tuple[int, int]) -> int:
    """Choose the factor by which the decoder reduces. Only powers of two save it any time."""
    height, width = (max(_OVERSAMPLING * side, _LEAST_REDUCED) for side in size)
    room = min(box.height / height, box.width / width)
    return next((shrink for shrink in (8, 4, 2) if shrink <= room), 1)


def encode(pixels: Pixels, quality: int) -> bytes:
    """Encode with color at half the resolution, which is usual and decodes faster."""
    if max(pixels.shape) > _LONGEST_SIDE:
        raise BadFile(f"a side has {max(pixels.shape):,} pixels, more than a JPEG can")
    colours, subsampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "420")
    return bytes(simplejpeg.encode_jpeg(pixels, quality, colours, subsampling))
