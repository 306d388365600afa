"""What the pages of an Ogg file show, and no decoder reports: damage, and joined files."""

import re
import struct
import zlib
from itertools import pairwise

from feedline.data.ranged_file import RangedFile
from feedline.errors import BadFile

PAGE = b"OggS\0"
_FIRST_PAGE = re.compile(rb"OggS\0[\2\6]")
_MOST_PAGE_BYTES = 65_307
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check_last_page(data: bytes) -> None:
    """An Ogg file has no length but its last page's, so no decoder misses the pages after it."""
    if _body(data, data.rfind(PAGE)).stop > len(data):
        raise BadFile("cut short: its last Ogg page is incomplete")


def check_pages(data: bytes) -> None:
    """FFmpeg passes over a page that is damaged or missing."""
    at, expected = data.find(PAGE), dict[int, int]()
    while at >= 0:
        end = _body(data, at).stop
        if (
            _checksum(data[at : at + 22] + bytes(4) + data[at + 26 : end])
            != data[at + 22 : at + 26]
        ):
            raise BadFile(f"damaged: the Ogg page at byte {at:,} has a wrong checksum")
        granule, serial, number = struct.unpack_from("<qII", data, at + 6)
        if not _FIRST_PAGE.match(data, at) and expected.get(serial, number) != number:
            raise BadFile(f"damaged: an Ogg page is missing before byte {at:,}")
        expected[serial] = number + 1
        if not granule:  # After its headers, a recording of a broadcast may start with any page.
            del expected[serial]
        at = data.find(PAGE, end)


def joined_oggs(data: bytes) -> list[bytes]:
    """Empty unless it is a chain of files. It is cut only where FFmpeg cannot go on by itself."""
    firsts = [page.start() for page in _FIRST_PAGE.finditer(data)]
    # The first pages of a video's sound and picture follow each other.
    links = [0, *(at for before, at in pairwise(firsts) if _body(data, before).stop != at)]
    if len(links) == 1:
        return []
    cuts = [b for a, b in pairwise(links) if data[_body(data, a)] != data[_body(data, b)]]
    return [data[start:stop] for start, stop in pairwise([0, *cuts, len(data)])]


def ends_as_it_starts(file: RangedFile) -> bool:
    """Whether the first and the last page are of one stream."""
    if "ogg" not in file.notes:
        tail = file.between(max(0, file.size - _MOST_PAGE_BYTES), file.size)
        file.notes["ogg"] = tail[tail.rfind(PAGE) :][14:18] == file.between(14, 18)
    return bool(file.notes["ogg"])


def _body(data: bytes, page: int) -> slice:
    count = sum(data[page + 26 : page + 27])
    start = page + 27 + count
    return slice(start, start + sum(data[page + 27 : start]))


def _checksum(page: bytes) -> bytes:
    """It is zlib's CRC with all bits in the other order, and with none inverted."""
    crc = zlib.crc32(page.translate(_MIRRORED), 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return crc.to_bytes(4).translate(_MIRRORED)
