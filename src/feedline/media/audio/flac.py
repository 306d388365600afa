"""Seeks in FLAC files: finds blocks by their headers, and decodes only those that are wanted.

libsndfile can seek too, but decodes a block at each place that it tries, does not say which bytes a
segment needs, and cannot seek in a file that was written to a pipe.
"""

import math
import re
import struct
from bisect import bisect_right, insort
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import miniaudio
import numpy as np
from numpy.typing import NDArray

from feedline.data.ranged_file import RangedFile
from feedline.errors import BadFile
from feedline.media.audio.sound import (
    RUN_SAMPLES,
    WHOLE_SAMPLES,
    Damaged,
    SampleRun,
    Sound,
    id3_bytes,
)

_MARKER = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_SEEK_TABLE = 3
_HEADER_BYTES = 16
_NEAR_BYTES = 32 << 10
"""Up to this much before a segment is cheaper to fetch and pass over than to avoid with a
request."""
_MOST_PROBES, _MOST_POINTS = 40, 400
_BLOCK_SIZES = [0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << n for n in range(8))]
_RATES = [0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000, *[0] * 4]


class _StreamInfo(NamedTuple):
    """The STREAMINFO block."""

    raw: bytes
    least_block: int
    most_block: int
    most_frame_bytes: int
    """The size of the largest block. This and `frames` are 0 if they are unknown."""
    rate: int
    channels: int
    bits: int
    frames: int

    @classmethod
    def of(cls, head: bytes) -> "_StreamInfo | None":
        if not _MARKER.match(head) or len(head) < 42:
            return None
        least, most, sizes, word = struct.unpack_from(">HH6sQ", head, 8)
        form = word >> 44, (word >> 41 & 7) + 1, (word >> 36 & 31) + 1, word & (1 << 36) - 1
        return cls(head[8:42], least, most, int.from_bytes(sizes[3:]), *form)

    def most_bytes(self, frames: int) -> int:
        """The most bytes that the blocks around so many frames may take, with the next header."""
        uncompressed = self.channels * (self.bits + 1) / 8 + 32 / self.least_block
        each = min(uncompressed, self.most_frame_bytes / self.least_block or uncompressed)
        return int((frames + self.most_block) * each) + _HEADER_BYTES

    def decoded(self, blocks: bytes, frames: int) -> NDArray[Any] | None:
        """Decode whole blocks that hold `frames`, by giving them the header of a file."""
        word = int.from_bytes(self.raw[10:18]) - self.frames + frames
        head = b"fLaC\x80\0\0\x22" + self.raw[:10] + word.to_bytes(8) + bytes(16)
        return _decoded(head + blocks, self, frames)


class _SeekPoint(NamedTuple):
    """Where a block starts. FLAC calls that a frame, but here a frame is one sample a channel."""

    frame: int
    byte: int


def short_flac(data: bytes, seconds: float) -> Sound | None:
    """Read a short file with dr_flac, which takes a third less time but decodes it all at once."""
    if (info := _StreamInfo.of(data[:42])) is None or info.bits != 16:
        return None
    if not 0 < info.frames * info.channels <= WHOLE_SAMPLES or info.frames > seconds * info.rate:
        return None
    if (samples := _decoded(data, info, info.frames)) is None:  # libsndfile will name the damage.
        return None
    return Sound(info.rate, info.frames, info.frames, lambda start, stop: iter([(0, samples)]))


def with_true_length(data: bytes) -> bytes:
    """Mend a FLAC file whose header counts too few samples, since decoders stop there."""
    head = id3_bytes(data)
    if (info := _StreamInfo.of(data[head : head + 42])) is None or info.least_block < 16:
        return data
    at, least = len(data), max(head, len(data) - info.most_bytes(0) - 128)
    sync = b"\xff\xf8" if info.least_block == info.most_block else b"\xff\xf9"
    while info.frames and (at := data.rfind(sync, least, at)) >= 0:
        if (last := _header(data, at, info)) is None:
            continue
        # Bytes may look like a header by chance, but then they do not decode.
        if sum(last) <= info.frames or info.decoded(data[at:], last[1]) is None:
            break
        word = int.from_bytes(info.raw[10:18]) - info.frames + min(sum(last), (1 << 36) - 1)
        return data[: head + 18] + word.to_bytes(8) + data[head + 26 :]
    return data


def joined_flacs(data: bytes) -> list[bytes]:
    """Split a file that is several FLAC files end to end. The list is empty for any other."""
    if not _MARKER.match(data, id3_bytes(data)):
        return []
    starts = [marker.start() for marker in _MARKER.finditer(data)]
    return [data[a:b] for a, b in pairwise([*starts, len(data)])] if len(starts) > 1 else []


def is_excerpt(file: RangedFile) -> bool:
    """Whether the file was cut from a longer FLAC file, and still has that one's header."""
    return (found := _metadata(file)) is not None and found[2].frame > 0


def seekable_flac(file: RangedFile) -> Sound | None:
    """Open a FLAC file for seeking, if it is one file whose header, start and end agree."""
    if file.whole and joined_flacs(file.whole):
        return None
    if "flac" not in file.notes:
        file.notes["flac"] = _SeekIndex.of(file)
    if (index := file.notes["flac"]) is None:
        return None
    blocks, frames = _Blocks(file, index), index.points[-1].frame
    return Sound(index.info.rate, frames, frames, blocks.runs, blocks.place)


class _SeekIndex(NamedTuple):
    """The points that are known: both ends, any seek table, and what searches have found."""

    info: _StreamInfo
    points: list[_SeekPoint]

    @classmethod
    def of(cls, file: RangedFile) -> "_SeekIndex | None":
        if (found := _metadata(file)) is None:
            return None
        info, table, (first, at) = found
        if first or (end := _last_frame(file, info)) is None or info.frames not in (0, end):
            return None
        if not file.whole and _starts_again(file, info, at, end):
            return None
        rows = struct.iter_unpack(">QQ2x", table[: len(table) // 18 * 18])
        stated = [
            _SeekPoint(f, at + byte) for f, byte in rows if f < end and 0 < byte < file.size - at
        ]
        inner = sorted(stated[:: 1 + len(stated) // _MOST_POINTS])
        return cls(info, [_SeekPoint(0, at), *inner, _SeekPoint(end, file.size)])

    def around(self, frame: int) -> tuple[_SeekPoint, _SeekPoint]:
        """Find the known points on both sides of a frame."""
        points = self.points.copy()  # Another thread may add one.
        after = bisect_right(points, (frame, math.inf))
        return points[after - 1], points[after]

    def remember(self, point: _SeekPoint) -> None:
        if len(self.points) < _MOST_POINTS:
            insort(self.points, point)


class _Blocks:
    """Finds and decodes the blocks of a segment. Its `place` and `runs` are those of a `Sound`."""

    def __init__(self, file: RangedFile, index: _SeekIndex) -> None:
        self._file, self._index, self._info = file, index, index.info
        self._frames = index.points[-1].frame
        self._step = RUN_SAMPLES // self._info.channels

    def place(self, start: int, stop: float) -> range:
        frame, byte = self._before(start)
        return range(byte, byte + self._info.most_bytes(int(min(stop, self._frames)) - frame))

    def runs(self, start: int, stop: float) -> Iterator[SampleRun]:
        point, stop = self._before(start), int(min(stop, self._frames))
        while point.frame < stop:
            until = min(stop, point.frame + self._step)
            data = _read(self._file, point.byte, self._info.most_bytes(until - point.frame))
            edges = list(self._edges(data, point.frame, start, until))
            first = max((edge for edge in edges if edge.frame <= start), default=edges[0])
            if (last := edges[-1]) != first:
                samples = self._info.decoded(data[first.byte : last.byte], last.frame - first.frame)
                if samples is None:
                    raise Damaged("damaged FLAC")
                yield first.frame, samples
            point = _SeekPoint(last.frame, point.byte + last.byte)

    def _edges(self, data: bytes, frame: int, start: int, until: int) -> Iterator[_SeekPoint]:
        """Yield where the blocks in `data` start, from the one at `frame` to one past `until`."""
        for at, first, size in _headers(data, self._info):
            if frame < first <= start and _header(data, at, self._info):
                frame = first  # Any damage in between lies before the segment.
            if first == frame:  # Any other only looks like a header by chance.
                yield _SeekPoint(frame, at)
                if frame >= until:
                    return
                if (frame := frame + size) == self._frames:
                    yield _SeekPoint(frame, len(data))
                    return
        raise Damaged("damaged FLAC")

    def _before(self, frame: int) -> _SeekPoint:
        """Find a block that starts a little before `frame`, by interpolating between known ones.

        Which ones are known depends on other rows, so damage that it meets on the way must not
        matter.
        """
        low, high = self._index.around(frame)
        for probe in range(_MOST_PROBES):
            share = (frame - low.frame) / (high.frame - low.frame)
            ahead = int(share * (high.byte - low.byte))
            if ahead <= _NEAR_BYTES + self._info.most_bytes(0):
                break
            # Long silences take no room, and interpolating across them closes in slowly.
            ahead = (high.byte - low.byte) // 2 if probe > 3 and probe % 2 else ahead
            aim = low.byte + max(1, ahead - _NEAR_BYTES // 2 - self._info.most_bytes(0))
            if (found := self._first_between(aim, high.byte)) is None:
                high = high._replace(byte=aim)
                continue
            if not low.frame < found.frame < high.frame:
                raise Damaged("damaged FLAC")
            self._index.remember(found)
            low, high = (found, high) if found.frame <= frame else (low, found)
        return low

    def _first_between(self, start: int, stop: int) -> _SeekPoint | None:
        size = self._info.most_bytes(0)
        while start < stop:
            if found := _first_in(self._file, self._info, start, size):
                return found if found.byte < stop else None
            start, size = start + size - _HEADER_BYTES, min(4 * size, 1 << 20)
        return None


def _metadata(file: RangedFile) -> tuple[_StreamInfo, bytes, _SeekPoint] | None:
    """Read the stream's header, any seek table, and the place of the first block."""
    at = id3_bytes(file.between(0, 10))
    if (info := _StreamInfo.of(file.between(at, at + 42))) is None or info.least_block < 16:
        return None
    at, table, last = at + 4, b"", False
    while not last and any(head := file.between(at, at + 4)):
        size, last = int.from_bytes(head[1:]), head[0] > 127
        if head[0] & 127 == _SEEK_TABLE:
            table = file.between(at + 4, at + 4 + size)
        at += 4 + size
    first = _header(head := file.between(at, at + _HEADER_BYTES), 0, info)
    # Only the block's header has a checksum.
    if first and (rate := _RATES[head[2] & 15] or info.rate) != info.rate:
        raise BadFile(f"damaged: its header states {info.rate:,} Hz, but its sound has {rate:,}")
    return first and (info, table, _SeekPoint(first[0], at))


def _starts_again(file: RangedFile, info: _StreamInfo, first: int, frames: int) -> bool:
    """Whether the file is several of one length end to end, so that its ends only seem to agree."""

    def share_at(share: float) -> float:
        found = _first_in(file, info, first + int(share * (file.size - first)), info.most_bytes(0))
        return found.frame / frames if found else 1

    if file.size - first > info.most_bytes(frames) + _NEAR_BYTES:
        return True
    # Most files show with one look that their frames are about where they should be.
    if abs(share_at(0.7) - 0.7) < 0.1:
        return False
    shares = [share_at(step / 17) for step in range(1, 17)]
    return shares != sorted(shares)


def _first_in(file: RangedFile, info: _StreamInfo, byte: int, size: int) -> _SeekPoint | None:
    found = next(_headers(_read(file, byte, size), info, checked=True), None)
    return found and _SeekPoint(found[1], byte + found[0])


def _read(file: RangedFile, start: int, size: int) -> bytes:
    """Read these bytes, and fetch no more than them."""
    file.load(start, start + size)
    return file.between(start, start + size)


def _last_frame(file: RangedFile, info: _StreamInfo) -> int | None:
    """Find where the last block ends. A tag may follow it, but no other file."""
    for size in (info.most_bytes(0) + 128, 1 << 20):
        tail = _read(file, max(0, file.size - size), size)
        if headers := list(_headers(tail, info, checked=True)):
            at, first, frames = headers[-1]
            return None if _MARKER.search(tail, at) else first + frames
    return None


def _headers(
    data: bytes, info: _StreamInfo, *, checked: bool = False
) -> Iterator[tuple[int, int, int]]:
    """Yield the offset, first frame and number of frames of all that looks like a block."""
    for sync in _SYNC.finditer(data):
        if header := _header(data, sync.start(), info, checked):
            yield sync.start(), *header


def _header(
    data: bytes, at: int, info: _StreamInfo, checked: bool = True
) -> tuple[int, int] | None:
    """Parse a block's header into its first frame and its number of frames, or return None."""
    if len(head := data[at : at + _HEADER_BYTES]) < 6 or not _SYNC.match(head):
        return None
    # The number is written as UTF-8 would write it.
    ones = 8 - (head[4] ^ 255).bit_length()
    number, end = head[4] & 127 >> ones, 4 + max(1, ones)
    for byte in head[5:end]:
        number = number << 6 | byte & 63
    size_code, rate_code, layout = head[2] >> 4, head[2] & 15, head[3] >> 4
    size = _BLOCK_SIZES[size_code]
    if size_code in (6, 7):
        size, end = int.from_bytes(head[end : end + size_code - 5]) + 1, end + size_code - 5
    end += (rate_code == 12) + 2 * (rate_code in (13, 14))
    channels = layout + 1 if layout < 8 else 2 * (layout < 11)
    if channels != info.channels or not 0 < size <= info.most_block or ones == 1 or head[3] & 1:
        return None
    if checked and (len(head) <= end or _crc8(head[: end + 1])):
        return None
    return number if head[1] & 1 else number * info.most_block, size


def _crc8(data: bytes) -> int:
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 128 else 0)
    return crc


def _decoded(data: bytes, info: _StreamInfo, frames: int) -> NDArray[Any] | None:
    """Decode a file, or return None if it is damaged: dr_flac drops a block with a bad checksum."""
    read = miniaudio.flac_read_s16 if info.bits <= 16 else miniaudio.flac_read_s32
    try:
        samples = np.asarray(read(data).samples)
    except miniaudio.MiniaudioError:
        return None
    return samples.reshape(frames, -1) if len(samples) == frames * info.channels else None
