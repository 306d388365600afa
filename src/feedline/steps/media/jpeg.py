"""The common kinds of JPEG, decoded no further down and no larger than a crop needs."""

import math
import re
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from feedline.steps.media.framing import Box, Pixels
from feedline.steps.media.orientation import orientation_in
from feedline.storage.fetch import BadFile

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_SCAN, _RESTART_INTERVAL, _EXIF = 0xDA, 0xDD, 0xE1
_END = b"\xff\xd9"
_SURPLUS = re.compile(r"\d+ extraneous bytes before marker 0xd9")
_DAMAGE = re.compile(r"[Pp]remature end|bad Huffman code|bad arithmetic code|instead of RST")
_OVERSAMPLING = 1.5
"""A reduced image keeps this many pixels for each final one, so the resizer's filter still rules."""
_LEAST_REDUCED = 16


class Header(NamedTuple):
    width: int
    height: int
    orientation: int
    height_at: int | None
    """Where the height is stored, if the rows come in one unbroken pass from top to bottom."""


def header_of(data: bytes) -> Header | None:
    """None for all but an ordinary 8-bit colour or grey JPEG that has its end marker."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, orientation, frame_at, one_pass = 2, 1, None, True
    try:
        while True:
            lead, marker, length = struct.unpack_from(">BBH", data, at)
            if lead != 0xFF or marker == 0xFF:
                return None
            if marker == _SCAN:
                break
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                frame_at = at + 4
            elif marker == _EXIF and data.startswith(b"Exif\0\0", at + 4):
                orientation = orientation_in(data[at + 4 : at + 2 + length]) or orientation
            one_pass &= marker not in (_PROGRESSIVE, _RESTART_INTERVAL)
            at += 2 + length
        if frame_at is None or data.rfind(_END, at) < 0:
            return None
        bits, height, width, components = struct.unpack_from(">BHHB", data, frame_at)
        one_pass &= data[at + 4] == components
    except (struct.error, IndexError):
        return None
    if bits != 8 or components not in (1, 3) or not height or not width:
        return None
    return Header(width, height, orientation, frame_at + 1 if one_pass else None)


def decode(
    data: bytes, header: Header, box: Box, size: tuple[int, int] | None, grey: bool
) -> tuple[Pixels, Box] | None:
    """Pixels that cover `box` finely enough for `size`, and the box among them.

    None if the file is odd but may be sound, which a more lenient decoder should decide.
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
    pixels = np.empty((rows, columns, 1 if grey else 3), np.uint8)
    try:
        colours = "GRAY" if grey else "RGB"
        simplejpeg.decode_jpeg(source, colours, min_height=rows, min_width=columns, buffer=pixels)
    except ValueError as error:
        if _DAMAGE.search(str(error)):
            raise BadFile(f"damaged JPEG ({error})") from error
        # The decoder finds surplus data only after it has written the last row.
        if header.height_at is None or not _SURPLUS.search(str(error)):
            return None
    return pixels, box


def _shrink(box: Box, size: tuple[int, int]) -> int:
    """Only powers of two are faster than decoding in full."""
    height, width = (max(_OVERSAMPLING * side, _LEAST_REDUCED) for side in size)
    room = min(box.height / height, box.width / width)
    return next((shrink for shrink in (8, 4, 2) if shrink <= room), 1)
