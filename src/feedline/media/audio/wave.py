"""Reads WAV files whose samples need no decoding, so that any frame's place can be computed."""

import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.ranged_file import RangedFile
from feedline.errors import BadFile
from feedline.media.audio.sound import RUN_SAMPLES, WHOLE_SAMPLES, SampleRun, Sound

_PLAIN = {(1, 16): "<i2", (1, 24): "<i4", (1, 32): "<i4", (3, 32): "<f4"}
"""The NumPy type for each format tag and number of bits in a sample."""
_EXTENSIBLE = 0xFFFE
_UNKNOWN_BYTES = 0x7FFF_0000
"""A program that writes to a pipe cannot fill in the size, and leaves 0 or a huge one."""
_CHUNK_NAME = re.compile(rb"[A-Za-z][A-Za-z0-9 ]{3}")


def plain_wave(file: RangedFile) -> Sound | None:
    """Open a plain WAV. Any other gives None, but is checked: libsndfile hides a missing end."""
    if (head := file.between(0, 12))[:4] != b"RIFF" or head[8:] != b"WAVE":
        return None
    at, form = 12, None
    try:
        while (chunk := struct.unpack("<4sI", file.between(at, at + 8)))[0] != b"data":
            if not chunk[0][0]:  # Zeros would be walked through eight at a time.
                return None
            if chunk[0] == b"fmt ":
                form = _form(file.between(at + 8, at + 8 + min(chunk[1], 26)))
            at += 8 + chunk[1] + chunk[1] % 2
    except struct.error:
        return None
    first, size = at + 8, _true_size(file, at + 8, chunk[1])
    if not size:
        raise BadFile("it holds no samples")
    if form is None:
        return None
    tag, channels, rate, _, frame_bytes, bits = form
    if (tag, bits) not in _PLAIN or not channels or frame_bytes != channels * bits // 8:
        return None
    frames = size // frame_bytes
    step = max(1, frames if frames * channels <= WHOLE_SAMPLES else RUN_SAMPLES // channels)

    def place(start: int, stop: float) -> range:
        return range(first + start * frame_bytes, first + int(min(stop, frames)) * frame_bytes)

    def runs(start: int, stop: float) -> Iterator[SampleRun]:
        for at in range(start, int(min(stop, frames)), step):
            where = place(at, min(stop, at + step))
            data = file.view(where.start, where.stop)
            samples = _widened(data) if bits == 24 else np.frombuffer(data, _PLAIN[tag, bits])
            yield at, samples.reshape(-1, channels)

    return Sound(rate, frames, frames, runs, place)


def _form(chunk: bytes) -> tuple[int, ...]:
    tag, *rest = struct.unpack_from("<HHIIHH", chunk)
    return (struct.unpack_from("<H", chunk, 24)[0] if tag == _EXTENSIBLE else tag), *rest


def _true_size(file: RangedFile, first: int, stated: int) -> int:
    """Count the bytes of the samples that begin at `first`, whose `stated` size may be wrong."""
    rest = file.size - first
    if stated == 0:
        after = file.between(first, first + 8)
        is_chunk = _CHUNK_NAME.match(after) and int.from_bytes(after[4:], "little") <= rest - 8
        return 0 if is_chunk else rest
    # Some programs count the header in.
    if stated in (0xFFFF_FFFF, file.size, file.size - 8):
        return rest
    if rest < stated < _UNKNOWN_BYTES:
        raise BadFile(f"cut short: it has {rest:,} of {stated:,} bytes of samples")
    return min(stated, rest)


def _widened(data: memoryview) -> NDArray[Any]:
    """Widen 24 bits to 32. Each sample is read with the byte before it, which is then cleared."""
    words: NDArray[np.int32] = np.ndarray(len(data) // 3, "<i4", b"\0" + data, strides=3)
    return words & np.int32(-256)
