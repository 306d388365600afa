"""Checks the pages of an Ogg file for what no decoder reports: damage, joins and wrong times."""

import math
import re
import struct
import zlib
from collections.abc import Iterator
from itertools import pairwise

from feedline.data.ranged_file import RangedFile
from feedline.errors import BadFile

PAGE = b"OggS\0"
_FIRST_PAGE = re.compile(rb"OggS\0[\2\6]")
_LAST_PAGE = 4
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_MOST_PAGE_BYTES = 65_307
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check_last_page(data: bytes) -> None:
    """Refuse a file whose last page is cut off. Only that page states the length of the file."""
    if _body(data, data.rfind(PAGE)).stop > len(data):
        raise BadFile("cut short: its last Ogg page is incomplete")


def check_pages(data: bytes, start: float = 0, stop: float = math.inf) -> None:
    """Check the checksums and numbers of the pages from `start` to `stop`, which count granules."""
    # A decoder counts from the first page of sound, which in a broadcast may have any time.
    first = _time_from(data, 0)
    if start:
        _check_from(data, 0, first)
    _check_from(data, _page_before(data, start), stop + first)


def _check_from(data: bytes, at: int, stop: float) -> None:
    expected: dict[int, int] = {}
    while at >= 0:
        end = _body(data, at).stop
        page = data[at : at + 22] + bytes(4) + data[at + 26 : end]
        if end > len(data) or _checksum(page) != data[at + 22 : at + 26]:
            raise BadFile(f"damaged: the Ogg page at byte {at:,} has a wrong checksum")
        granule, serial, number = struct.unpack_from("<qII", data, at + 6)
        if not _FIRST_PAGE.match(data, at) and expected.get(serial, number) != number:
            raise BadFile(f"damaged: an Ogg page is missing before byte {at:,}")
        expected[serial] = number + 1
        if not granule:  # After its headers, a recording of a broadcast may start with any page.
            del expected[serial]
        if granule >= stop:
            return
        goes_on = end < len(data) and not data[at + 5] & _LAST_PAGE
        if (at := data.find(PAGE, end)) != end and goes_on and not data.startswith(_TAGS, end):
            raise BadFile(f"damaged: there is no Ogg page at byte {end:,}")


def _page_before(data: bytes, time: float) -> int:
    """Find the last page that ends before `time`, or else the first page."""
    low, high = data.find(PAGE), len(data) if time else 0
    while high - low > 1:
        middle = (low + high) // 2
        if (page := data.find(PAGE, middle, high + len(PAGE) - 1)) < 0:
            high = middle
        else:
            low, high = (page, high) if _time_from(data, page) < time else (low, middle)
    return low


def _time_from(data: bytes, page: int) -> float:
    """The time of this page, or of the next that has one. Pages of headers have none."""
    while page >= 0:
        if (time := int.from_bytes(data[page + 6 : page + 14], "little", signed=True)) > 0:
            return time
        page = data.find(PAGE, _body(data, page).stop)
    return math.inf


def joined_oggs(data: bytes) -> list[bytes]:
    """Split a chain of files where FFmpeg cannot go on by itself. One file gives an empty list."""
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


def is_well_timed_vorbis(file: RangedFile, data: bytes) -> bool:
    """Whether the times of its pages, by which a decoder seeks, count its samples.

    They do not in a file that was cut, joined or taken out of WebM without being encoded again.
    """
    if "vorbis" not in file.notes:
        # The last page's time also cuts off the padding. A broadcast may start at any time.
        leads = set(list(_vorbis_leads(data))[:-1])
        file.notes["vorbis"] = len(leads) == 1 and min(leads) >= 0
    return bool(file.notes["vorbis"])


def _vorbis_leads(data: bytes) -> Iterator[int]:
    """For each page of sound, how far its time is ahead of the samples so far."""
    header = data[_body(data, 0)]
    if not header.startswith(b"\1vorbis") or len(header) < 30:
        return
    # A packet's second bit chooses between two sizes of block, which overlap by half. If an encoder
    # uses it otherwise, the count is off, and the file is merely decoded from its start.
    quarters = (1 << (header[28] & 15)) // 4, (1 << (header[28] >> 4)) // 4
    page, begins, previous, samples = 0, True, 0, 0
    while data.startswith(PAGE, page) and (body := _body(data, page)).stop <= len(data):
        at, ended = body.start, None
        for size in data[page + 27 : at]:
            if begins and size and not data[at] & 1:
                quarter = quarters[data[at] >> 1 & 1]
                samples, previous = samples + (previous and previous + quarter), quarter
            if begins := size < 255:
                ended = samples
            at += size
        if ended:
            yield int.from_bytes(data[page + 6 : page + 14], "little", signed=True) - ended
        page = body.stop


def _body(data: bytes, page: int) -> slice:
    count = sum(data[page + 26 : page + 27])
    start = page + 27 + count
    return slice(start, start + sum(data[page + 27 : start]))


def _checksum(page: bytes) -> bytes:
    """Ogg's checksum is zlib's CRC with all bits in the other order, and with none inverted."""
    crc = zlib.crc32(page.translate(_MIRRORED), 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return crc.to_bytes(4).translate(_MIRRORED)
