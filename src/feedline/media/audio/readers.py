"""The bytes of a sound file as runs of samples, from the cheapest reader that knows the format."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any, NamedTuple

import miniaudio
import numpy as np
import soundfile
from numpy.typing import NDArray

from feedline.errors import BadFile, require

_HAS_MEMORY_FILES = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")
_RUN_SAMPLES = 1 << 19
_WHOLE_SAMPLES = 1 << 21
_UNKNOWN_FRAMES = 1 << 62
_OGG_PAGE = b"OggS\0"
_XING = re.compile(rb"(?:Xing|Info)\0\0\0(.)", re.DOTALL)
_PLAIN_WAVES = {(1, 16): "<i2", (1, 32): "<i4", (3, 32): "<f4"}
"""By format tag and bits a sample."""
_UNKNOWN_WAVE_BYTES = 0x7FFF_0000
"""A program that writes to a pipe cannot go back to fill in the size, and leaves a huge one."""
# FFmpeg also reads playlists, which name other files and hosts.
_CONTAINERS = "mov,aac,matroska,ogg,mp3,flac,wav,w64,aiff,caf,asf,amr,ac3,wv,ape,nistsphere"
_SLACK_SECONDS = 0.25
"""Lossy formats state their length only roughly."""


class AudioStream(NamedTuple):
    rate: int
    frames: int | None
    """As the header has it."""
    least: int
    """A file that ends before this many frames was cut short."""
    runs: Iterator[NDArray[Any]]
    """Each is frames by channels: signed integers at full scale, or floats."""


def opened(data: bytes, stack: ExitStack, seconds: float) -> AudioStream:
    """The reader is chosen from the bytes. It stays open as long as `stack`.

    Only the first `seconds` are going to be used, so it is not worth decoding far beyond them.
    """
    _check_last_page(data)
    quick = _plain_wave(data) or _short_flac(data, seconds)
    return quick or _with_libsndfile(data, stack, seconds) or _with_ffmpeg(data, stack)


def _check_last_page(data: bytes) -> None:
    """An Ogg file has no length but its last page's, so no decoder misses the pages after it."""
    if data.startswith(_OGG_PAGE):
        sizes_at = data.rfind(_OGG_PAGE) + 27
        sizes = data[sizes_at : sizes_at + sum(data[sizes_at - 1 : sizes_at])]
        if sizes_at + len(sizes) + sum(sizes) > len(data):
            raise BadFile("cut short: its last Ogg page is incomplete")


def _plain_wave(data: bytes) -> AudioStream | None:
    """Its samples need no decoding. Any WAV is checked here: libsndfile hides a missing end."""
    if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
        return None
    at, form = 12, None
    try:
        while (chunk := struct.unpack_from("<4sI", data, at))[0] != b"data":
            if chunk[0] == b"fmt ":
                form = struct.unpack_from("<HHIIHH", data, at + 8)
            at += 8 + chunk[1] + chunk[1] % 2
    except struct.error:
        return None
    start, size = at + 8, chunk[1]
    if len(data) - start < size < _UNKNOWN_WAVE_BYTES:
        raise BadFile(f"cut short: it has {len(data) - start:,} of {size:,} bytes of samples")
    if form is None or not 0 < size <= len(data) - start:
        return None
    tag, channels, rate, _, frame_bytes, bits = form
    if (tag, bits) not in _PLAIN_WAVES or not channels or frame_bytes != channels * bits // 8:
        return None
    frames, step = size // frame_bytes, max(1, _RUN_SAMPLES // channels)
    samples = np.frombuffer(data, _PLAIN_WAVES[tag, bits], frames * channels, start)
    samples = samples.reshape(frames, channels)
    runs = (samples[at : at + step] for at in range(0, frames, step))
    return AudioStream(rate, frames, frames, runs)


def _short_flac(data: bytes, seconds: float) -> AudioStream | None:
    """dr_flac takes two thirds of libsndfile's time, but decodes a file all at once."""
    if not data.startswith(b"fLaC") or len(data) < 26:
        return None
    (info,) = struct.unpack_from(">Q", data, 18)
    rate, channels = info >> 44, (info >> 41 & 7) + 1
    bits, frames = (info >> 36 & 31) + 1, info & (1 << 36) - 1
    if bits != 16 or not 0 < frames * channels <= _WHOLE_SAMPLES or frames > seconds * rate:
        return None
    try:
        sound = miniaudio.flac_read_s16(data)
    except miniaudio.MiniaudioError:
        return None
    samples = np.frombuffer(sound.samples, np.int16)
    if len(samples) != frames * channels:  # It passes over damage. libsndfile will name it.
        return None
    return AudioStream(rate, frames, frames, iter([samples.reshape(frames, channels)]))


class _InOrder(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Otherwise each read ends with a seek, for which FLAC and MP3 decode frames again."""
        return False


def _with_libsndfile(data: bytes, stack: ExitStack, seconds: float) -> AudioStream | None:
    if data[4:8] == b"ftyp":
        return None
    try:
        file = stack.enter_context(_InOrder(_as_file(data, stack)))
    except soundfile.SoundFileError:
        return None
    # Where an MP3 does not state its length, libsndfile guesses one, and stops there.
    if file.frames >= _UNKNOWN_FRAMES or (file.format == "MP3" and not _states_length(data)):
        return None

    def runs() -> Iterator[NDArray[Any]]:
        dtype = "int16" if file.subtype == "PCM_16" else "float32"
        step = int(min(_RUN_SAMPLES // file.channels, file.frames, seconds * file.samplerate)) + 1
        try:
            while len(run := file.read(step, dtype, always_2d=True)):
                yield run
        except soundfile.SoundFileError as error:
            raise BadFile(f"damaged {file.format} ({error})") from error

    return AudioStream(file.samplerate, file.frames, file.frames, runs())


def _as_file(data: bytes, stack: ExitStack) -> str | io.BytesIO:
    """To read a Python object, libsndfile takes the GIL some hundred times for each clip."""
    if not _HAS_MEMORY_FILES:
        return io.BytesIO(data)
    file = stack.enter_context(open(os.memfd_create("feedline"), "wb"))  # noqa: SIM115
    file.write(data)
    file.flush()
    return f"/proc/self/fd/{file.fileno()}"


def _states_length(mp3: bytes) -> bool:
    """Whether the first frame, after any ID3 tag, is a Xing header with a count of frames."""
    start = 0
    if mp3.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(mp3[9:5:-1]))
    header = _XING.search(mp3, start, start + 48)
    return header is not None and bool(header[1][0] & 1)


def _with_ffmpeg(data: bytes, stack: ExitStack) -> AudioStream:
    av = require("av", extra="audio", purpose="decode_audio, for a file such as M4A,")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        container = av.open(io.BytesIO(data), options=options, metadata_errors="ignore")
        stack.enter_context(container)
    except (av.FFmpegError, OSError, ValueError) as error:
        problem = f"damaged, or not audio in a known format (it starts with {data[:16]!r})"
        raise BadFile(problem) from error
    stream = next(iter(container.streams.audio), None)
    if stream is None or stream.codec_context is None or not stream.rate:
        raise BadFile("it holds no sound that can be decoded")
    rate = stream.rate
    # Only MP4's length is a count and not a guess.
    counted = "mp4" in container.format.name and stream.duration
    frames = round(stream.duration * stream.time_base * rate) if counted else None

    def runs() -> Iterator[NDArray[Any]]:
        # Joining frames here costs less than handing on each of a thousand samples.
        floats = av.AudioResampler("fltp", rate=rate, frame_size=1 << 15)
        try:
            for frame in chain(container.decode(stream), [None]):
                yield from (run.to_ndarray().T for run in floats.resample(frame))
        except (av.FFmpegError, OSError, ValueError) as error:
            raise BadFile(f"damaged audio ({error})") from error

    if frames is None:
        return AudioStream(rate, None, 0, runs())
    slack = int(_SLACK_SECONDS * rate)
    return AudioStream(rate, frames, frames - slack, _unpadded(runs(), frames, slack))


def _unpadded(runs: Iterator[NDArray[Any]], frames: int, slack: int) -> Iterator[NDArray[Any]]:
    """Without the silence that fills up the last packet. More than `slack` is not that."""
    surplus = []
    for run in runs:
        keep, frames = max(0, frames), frames - len(run)
        if keep:
            yield run[:keep]
        if frames < 0:
            surplus.append(run[keep:])
        if -frames > slack:
            yield from chain(surplus, runs)
            return
