"""Chooses the cheapest reader that gives a sound file's true samples, by the file's own bytes."""

import io
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import soundfile
from numpy.typing import NDArray

from feedline.data.ranged_file import RangedFile
from feedline.media.audio import ogg
from feedline.media.audio.ffmpeg import with_ffmpeg
from feedline.media.audio.flac import (
    is_excerpt,
    joined_flacs,
    seekable_flac,
    short_flac,
    with_true_length,
)
from feedline.media.audio.mp3 import Mp3
from feedline.media.audio.sound import RUN_SAMPLES, Damaged, SampleRun, Sound, numbered
from feedline.media.audio.wave import plain_wave
from feedline.media.stated_size import EBML

_HAS_MEMORY_FILES = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")
_UNKNOWN_FRAMES = 1 << 62
_UNCOMPRESSED = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b".snd", b"NIST", b"caff")
"""The first bytes of the containers that mostly hold uncompressed samples."""
_FIXED_SIZE = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM")
_WORTH_A_SEARCH = 64 << 10
_SETTLING_SECONDS = 1
_OPUS_GRANULES = 48_000
"""Opus has this many granules in a second, at whichever rate it is decoded."""


def sounds(
    file: RangedFile, stack: ExitStack, seconds: float, seeks: bool, exact: bool
) -> Iterator[Sound]:
    """Yield one or more readers of the file, each for when the one before raises `Damaged`.

    They stay open as long as `stack`. Only `seconds` of the file are going to be used: its first,
    unless the caller `seeks`. With `exact`, a reader seeks only where that gives the samples of a
    decode from the start.
    """
    if sound := plain_wave(file):
        yield sound
        return
    if (seeks or not file.whole) and (sound := seekable(file, stack, exact)):
        yield sound
    if is_streamed(file):
        yield with_ffmpeg([file], stack, lambda _: not exact)
    else:
        yield from _of_whole(file, stack, seconds, exact)


def seekable(file: RangedFile, stack: ExitStack, exact: bool) -> Sound | None:
    """Open a reader that needs only the file's header and the bytes of a segment, if one does."""
    if file.size < _WORTH_A_SEARCH:
        return None
    if (sound := seekable_flac(file)) or file.whole:
        return sound
    head = file.between(0, 4)
    # Only all of an Ogg file shows for certain that it is not several, and a seek needs one.
    if head in _UNCOMPRESSED or (
        head == ogg.PAGE[:4] and not exact and ogg.ends_as_it_starts(file)
    ):
        file.seek(0)
        return _with_libsndfile(file, stack, lambda _: not exact)
    return None


def is_streamed(file: RangedFile) -> bool:
    """Whether the file is MP4 or Matroska, of which FFmpeg reads only as much as it needs."""
    head = file.between(0, 8)
    return head[4:] == b"ftyp" or head[:4] == EBML


def _of_whole(file: RangedFile, stack: ExitStack, seconds: float, exact: bool) -> Iterator[Sound]:
    """Yield the readers that need all of the file's bytes."""
    data = file.whole or file.between(0, file.size)
    if is_ogg := data.startswith(ogg.PAGE):
        ogg.check_last_page(data)
    mp3, parts = Mp3(data), ogg.joined_oggs(data) if is_ogg else joined_flacs(data)

    def may_seek(frame: int) -> bool:
        if mp3.found:
            return mp3.is_unbroken(frame)
        # Opus never quite forgets where its decoder began, but Vorbis does.
        return not parts and (not exact or (is_ogg and ogg.is_well_timed_vorbis(file, data)))

    if not (parts or mp3.is_joined() or is_excerpt(file)):
        sound = short_flac(data := with_true_length(data), seconds)
        # Of a long lossy file libsndfile reads too little to be worth a copy.
        source = io.BytesIO(data) if (is_ogg or mp3.found) and not file.whole else data
        if sound := sound or _with_libsndfile(
            source, stack, may_seek, mp3, data if is_ogg else b""
        ):
            yield sound
            # FFmpeg would hide damage. But libsndfile also fails on a whole Ogg with uneven times.
            if not is_ogg:
                return
    if is_ogg:
        ogg.check_pages(data)
    yield with_ffmpeg([RangedFile.of(part) for part in parts or [data]], stack, may_seek)


class _SequentialFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Deny it, or each read would end with a seek, for which FLAC and MP3 decode again."""
        return False


def _with_libsndfile(
    source: bytes | io.IOBase,
    stack: ExitStack,
    may_seek: Callable[[int], bool],
    mp3: Mp3 | None = None,
    pages: bytes = b"",
) -> Sound | None:
    """Open with libsndfile, if it reads the file rightly. An Ogg's `pages` are checked as read."""
    try:
        file = _opened(source, stack)
    except soundfile.SoundFileError:
        return None
    # Where an MP3 does not state its length, libsndfile guesses one, and stops there.
    guessed = file.subtype.startswith("MPEG") and not (mp3 and mp3.states_length)
    # It takes the headers of a VOC file's blocks for samples.
    if guessed or file.format == "VOC" or not 0 < file.frames < _UNKNOWN_FRAMES:
        return None
    fixed_size = file.subtype.startswith(_FIXED_SIZE) and file.format != "FLAC"

    def reader_before(start: int, stop: float) -> tuple[Any, int]:
        if mp3 and file.format == "MP3" and (cut := mp3.cut(start, stop)):
            return _opened(cut[0], stack), cut[1]
        if start and fixed_size:
            return file, file.seek(start)
        earlier = start - _SETTLING_SECONDS * file.samplerate
        seeks = earlier > 0 and file.subtype in ("VORBIS", "OPUS") and may_seek(earlier)
        return file, file.seek(earlier) if seeks else 0

    def runs(start: int, stop: float) -> Iterator[SampleRun]:
        try:
            reader, at = reader_before(start, stop)
            if pages:
                each = _OPUS_GRANULES / file.samplerate if file.subtype == "OPUS" else 1
                first = max(0, at - _SETTLING_SECONDS * file.samplerate)  # A seek lands early.
                ogg.check_pages(
                    pages, first * each, stop * each if stop < file.frames else math.inf
                )
            yield from numbered(_arrays(reader, int(min(stop, file.frames)) - at), at)
        except soundfile.SoundFileError as error:
            raise Damaged(f"damaged {file.format} ({error})") from error

    def place(start: int, stop: float) -> range:
        if not fixed_size or not isinstance(source, RangedFile):
            return range(0)
        file.seek(start)
        size = (min(stop, file.frames) - start) * source.size / file.frames
        return range(source.tell(), source.tell() + int(size) + 1)

    return Sound(file.samplerate, file.frames, file.frames, runs, place)


def _arrays(file: Any, frames: int) -> Iterator[NDArray[Any]]:
    dtype, step = "int16" if file.subtype == "PCM_16" else "float32", RUN_SAMPLES // file.channels
    while frames > 0 and len(run := file.read(min(step, frames), dtype, always_2d=True)):
        frames -= len(run)
        yield run


def _opened(source: bytes | io.IOBase, stack: ExitStack) -> Any:
    return stack.enter_context(
        _SequentialFile(_as_file(source, stack) if isinstance(source, bytes) else source)
    )


def _as_file(data: bytes, stack: ExitStack) -> str | io.BytesIO:
    """Put the bytes in a memory file. From a Python object, libsndfile takes the GIL very often."""
    if not _HAS_MEMORY_FILES:
        return io.BytesIO(data)
    file = stack.enter_context(open(os.memfd_create("feedline"), "wb"))  # noqa: SIM115
    file.write(data)
    file.flush()
    return f"/proc/self/fd/{file.fileno()}"
