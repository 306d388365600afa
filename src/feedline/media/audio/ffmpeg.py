"""Reads sound through PyAV: the formats that libsndfile lacks, and files that it cuts short."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.ranged_file import RangedFile
from feedline.errors import BadFile, require
from feedline.media.audio.sound import SampleRun, Sound, id3_bytes, numbered
from feedline.media.pyav import open_container

_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,eac3,flac,flv,loas,matroska,mov,mp3,mpc,mpc8,"
    "mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,shn,sox,tak,truehd,tta,voc,w64,wav,wv,xwma"
)
_WELL_TIMED = ("mov", "matroska", "aac", "mp3")
"""In these containers, times count samples. In the others they drift."""
_SLACK_SECONDS = 0.25
"""Lossy formats state their length only roughly."""
_SETTLING_SECONDS = 2
"""A decoder needs what came before, so a seek goes back this much further."""
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_MOST_PACKET_BYTES = 8192


def with_ffmpeg(
    parts: Sequence[RangedFile], stack: ExitStack, may_seek: Callable[[int], bool]
) -> Sound:
    """Read files that follow each other as one, at the rate and with the channels of the first.

    `may_seek` says whether the file's times can be trusted up to a given frame.
    """
    unused = [_FfmpegInput(parts[0], stack)]
    rate, frames = unused[0].rate, unused[0].stated_frames if len(parts) == 1 else None
    slack = int(_SLACK_SECONDS * rate)

    def decoded(start: int) -> tuple[int, Iterator[Any]]:
        first = unused.pop() if unused else _FfmpegInput(parts[0], stack)
        if len(parts) == 1 and start > 2 * _SETTLING_SECONDS * rate and may_seek(start):
            if found := first.frames_before(start):
                return found
            first = _FfmpegInput(parts[0], stack)
        return 0, chain(first.frames(), _frames_of(parts[1:]))

    def runs(start: int, stop: float) -> Iterator[SampleRun]:
        av = _av()
        try:
            at, each = decoded(start)
            arrays = _arrays(each, rate)
            yield from numbered(_unpadded(arrays, frames - at, slack) if frames else arrays, at)
        except (av.FFmpegError, OSError, ValueError) as error:
            raise BadFile(f"damaged audio ({error})") from error

    return Sound(rate, frames, frames - slack if frames else 0, runs)


def _av() -> Any:
    return require("av", extra="audio", purpose="decode_audio, for a file such as M4A,")


class _FfmpegInput:
    def __init__(self, file: RangedFile, stack: ExitStack) -> None:
        self._av = av = _av()
        file.seek(0)
        source = file if file.whole is None else io.BytesIO(file.whole)
        try:
            self._container = open_container(source, _CONTAINERS)
        except (av.FFmpegError, OSError, ValueError) as error:
            head = file.between(0, 16)
            problem = f"damaged, or not audio in a known format (it starts with {head!r})"
            raise BadFile(problem) from error
        stack.enter_context(self._container)
        self._stream: Any = next(iter(self._container.streams.audio), None)
        codec = None if self._stream is None else self._stream.codec_context
        if codec is None or not codec.sample_rate:
            raise BadFile("it holds no sound that can be decoded")
        self.rate: int = codec.sample_rate

    @property
    def stated_frames(self) -> int | None:
        """The length that an MP4 states. In other containers it is only a guess."""
        counted = "mp4" in self._container.format.name and self._stream.duration
        return self._in_frames(self._stream.duration) if counted else None

    def frames(self) -> Iterator[Any]:
        """Decode all packets. Only those that hold the tags between joined files may fail."""
        tag_end = -1
        # PyAV leaks a packet if this generator is dropped without being closed.
        with closing(self._container.demux(self._stream)) as packets:
            for packet in packets:
                try:
                    yield from packet.decode()
                except self._av.FFmpegError:
                    data, at = bytes(packet), packet.pos or 0
                    if data.startswith(_TAGS):
                        size = id3_bytes(data[max(0, data.find(b"ID3")) :])
                        tag_end = at + size + _MOST_PACKET_BYTES
                    if at > tag_end:
                        raise

    def frames_before(self, start: int) -> tuple[int, Iterator[Any]] | None:
        """Seek to a little before `start`. Return that place and the frames, or None on failure."""
        if not self._container.format.name.startswith(_WELL_TIMED):
            return None
        with suppress(self._av.FFmpegError, StopIteration, TypeError):  # A time may be None.
            origin = next(self.frames()).pts
            seconds = start / self.rate
            if self._container.duration:
                seconds = min(seconds, self._container.duration / self._av.time_base)
            target = origin + int((seconds - _SETTLING_SECONDS) / self._stream.time_base)
            self._container.seek(target, stream=self._stream)
            # Opus drops samples from the first frame after a seek, as it does at the start.
            _, first = next(each := self.frames()), next(each)
            if 0 <= (at := self._in_frames(first.pts - origin)) <= start:
                return at, chain([first], each)
        return None

    def _in_frames(self, time: int) -> int:
        return round(float(time * self._stream.time_base * self.rate))


def _frames_of(files: Iterable[RangedFile]) -> Iterator[Any]:
    for file in files:
        with ExitStack() as stack:
            yield from _FfmpegInput(file, stack).frames()


def _arrays(frames: Iterator[Any], rate: int) -> Iterator[NDArray[Any]]:
    """Convert FFmpeg's frames to floats at `rate`, with the channels of the first."""
    av, channels = _av(), 0
    for _, alike in groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
        # Joining frames here costs less than handing on each of a thousand samples.
        floats = av.AudioResampler("fltp", rate=rate, frame_size=1 << 15)
        for frame in chain(alike, [None]):
            for run in floats.resample(frame):
                samples = run.to_ndarray()
                if len(samples) != (channels := channels or len(samples)):
                    samples = np.tile(samples.mean(axis=0), (channels, 1))
                yield samples.T


def _unpadded(runs: Iterator[NDArray[Any]], frames: int, slack: int) -> Iterator[NDArray[Any]]:
    """Cut off the silence that fills up the last packet. A surplus over `slack` is real sound."""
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
