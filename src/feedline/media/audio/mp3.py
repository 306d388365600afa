"""Finds the frames of an MP3 file from their headers, since an exact seek has to count them."""

import re
import struct

from feedline.media.audio.sound import id3_bytes

_XING = re.compile(rb"(?:Xing|Info)\0\0\0(.)", re.DOTALL)
_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
"""The bit rates by their code: under True for MPEG 1, and under False for the later versions."""
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_ID3V1_BYTES = 128
_MARGINS = (16, 64, 512)
"""How many frames before a segment to try. At a lower bit rate, a frame's data lies further
back."""
_PADDING = 16
"""How many frames to keep after a segment, since the decoder drops samples from the last few."""
_SETTLING = 4
"""How many frames a decoder must have seen for its next one to be right."""


def _frame_bytes(second: int, third: int) -> int:
    """The size of a layer III frame, from the second and third bytes of its header, or 0."""
    if (version := second >> 3 & 3) == 1 or second & 0xE6 != 0xE2 or (rate := third >> 2 & 3) == 3:
        return 0
    bits = 1000 * _KILOBITS[version == 3][third >> 4] * (144 if version == 3 else 72)
    return bits and bits // _RATES[version][rate] + (third >> 1 & 1)


_FRAME_BYTES = {
    bytes([255, second, third]): size
    for second in (0xE2, 0xE3, 0xF2, 0xF3, 0xFA, 0xFB)
    for third in range(256)
    if (size := _frame_bytes(second, third))
}


class Mp3:
    def __init__(self, data: bytes) -> None:
        self._data, self._first = data, id3_bytes(data)
        head = data[self._first : self._first + 3]
        self.found = head in _FRAME_BYTES
        """Whether the data starts with a frame of layer III."""
        self._frame_samples = 1152 if self.found and head[1] & 8 else 576
        xing = _XING.search(data, self._first, self._first + 48)
        self._counts_at = xing.end() if xing and xing[1][0] & 1 else None
        self._states_bytes = bool(xing and xing[1][0] & 2)

    @property
    def states_length(self) -> bool:
        """Whether the first frame is a Xing header with a count of frames."""
        return self._counts_at is not None

    def is_joined(self) -> bool:
        """Whether more frames follow those that the header counts."""
        if not self.found or self._counts_at is None:
            return False
        frames, size = self._count(0), self._count(1)
        if self._states_bytes and self._first + size + _ID3V1_BYTES >= len(self._data):
            return False
        if (end := self._after(self._first, frames + 1)) is None:
            return False
        # Tags follow too, and their pictures hold all sorts of bytes.
        return any(self._after(sync.start(), 4) for sync in _SYNC.finditer(self._data, end))

    def is_unbroken(self, samples: int) -> bool:
        """Whether frames follow each other that far, so that FFmpeg's times count samples."""
        return self._after(self._first, samples // self._frame_samples) is not None

    def cut(self, start: int, stop: float) -> tuple[bytes, int] | None:
        """Make a shorter file that holds those samples. Return it and the number of its first.

        The file needs a Xing header. libsndfile can seek too, but mpg123 then prints errors about
        the first frames.
        """
        for margin in _MARGINS:
            if (skipped := start // self._frame_samples - margin) < margin:
                return None
            kept = int(min(self._count(0), stop / self._frame_samples + _PADDING)) - skipped
            begin = self._after(self._first, 1 + skipped)
            if begin is None or kept < margin or (end := self._after(begin, kept)) is None:
                return None
            if frames := _muted(self._data[begin:end], margin - _SETTLING):
                return b"".join(
                    [self._header(kept, end - begin), frames]
                ), skipped * self._frame_samples
        return None

    def _header(self, frames: int, size: int) -> bytearray:
        """Rewrite the Xing frame for a file that has so many `frames` after it, of that `size`."""
        assert self._counts_at is not None
        header = bytearray(self._data[self._first : self._after(self._first, 1)])
        counts = [frames, len(header) + size][: 1 + self._states_bytes]
        at = self._counts_at - self._first
        header[at : at + 4 * len(counts)] = struct.pack(f">{len(counts)}I", *counts)
        return header

    def _count(self, number: int) -> int:
        at = (self._counts_at or 0) + 4 * number
        return int.from_bytes(self._data[at : at + 4])

    def _after(self, at: int, frames: int) -> int | None:
        """Find where so many frames from `at` end. Return None if anything else lies among them."""
        data, sizes = self._data, _FRAME_BYTES
        try:
            for _ in range(frames):
                at += sizes[data[at : at + 3]]
        except KeyError:
            return None
        return at if at <= len(data) else None


def _muted(frames: bytes, count: int) -> bytearray | None:
    """Silence the first `count` frames, whose data was cut off.

    A frame's data may start in earlier frames, so the silent ones still hand on their bytes. Return
    None if those are too few for the next frame to be sure of its own.
    """
    result, at, held = bytearray(frames), 0, 0
    mpeg1 = frames[1] & 8
    bits = 9 if mpeg1 else 8
    for _ in range(count):
        side = ((9, 17), (17, 32))[bool(mpeg1)][frames[at + 3] < 0xC0]
        begin = at + 4 + 2 * (~frames[at + 1] & 1)  # After any checksum.
        at += _FRAME_BYTES[frames[at : at + 3]]
        result[begin : begin + side] = (held << 16 - bits).to_bytes(2).ljust(side, b"\0")
        held = min((1 << bits) - 1, held + at - begin - side)
    return result if held == (1 << bits) - 1 else None
