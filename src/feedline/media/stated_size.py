"""Reads the size that a file's header states, since few decoders notice a missing end."""

import struct

from feedline.errors import BadFile

HEAD_BYTES = 128
EBML = b"\x1a\x45\xdf\xa3"
"""How Matroska and WebM start."""
_SEGMENT = b"\x18\x53\x80\x67"
_FIELDS = {b"RIFF": "<4xI", b"FORM": ">4xI", b".snd": ">8xI", b"RF64": "<20xQ", b"riff": "<16xQ"}
"""Where AVI, AIFF, AU and two kinds of long WAV state their size. A plain WAV's is too often wrong
to be of use."""
_UNKNOWN = {"I": 0x7F00_0000, "Q": 1 << 48}
"""A program that writes to a pipe cannot fill in the size, and leaves 0 or a huge one."""


def stated_size(head: bytes) -> int:
    """The fewest bytes that a file with this start should have, or 0 if it does not say."""
    if head.startswith(EBML) and (number := head.partition(_SEGMENT)[2]):
        # Leading zeros give the number's length, and all ones mean "unknown".
        length = 9 - number[0].bit_length()
        unknown = (1 << 7 * length) - 1
        size = int.from_bytes(number[:length]) & unknown
        return 0 if size == unknown else len(head) - len(number) + length + size
    field = _FIELDS.get(head[:4])
    if field is None or len(head) < HEAD_BYTES or (head[:4], head[8:12]) == (b"RIFF", b"WAVE"):
        return 0
    (size,) = struct.unpack_from(field, head)
    return size if size < _UNKNOWN[field[-1]] else 0


def check_size(size: int, stated: int) -> None:
    if size < stated:
        raise BadFile(f"cut short: it has {size:,} of at least {stated:,} bytes")
