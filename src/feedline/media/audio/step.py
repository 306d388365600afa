"""`decode_audio`: decoding, mixing down, cutting and resampling as one step."""

import numbers
from typing import Any

import numpy as np

from feedline.data.column import Column
from feedline.errors import ArgumentError, check_int, require
from feedline.media.options import MEDIA, MediaOptions, completed
from feedline.media.step import Arrays, MediaRow, MediaStep
from feedline.plan.logical import Op


class AudioOptions(MediaOptions, total=False):
    max_duration: float | None
    """Seconds. A longer clip is cut to its start, and counted."""
    max_file_duration: float
    """Seconds. A clip that is longer, even once it is cut, is a bad one."""


AUDIO: AudioOptions = {**MEDIA, "max_duration": None, "max_file_duration": 3600}


class DecodeAudio(MediaStep[bytes]):
    step = "decode_audio"

    def __init__(
        self,
        op: Op,
        column: str,
        into: str | None,
        sample_rate: int | None,
        mono: bool,
        options: AudioOptions,
    ) -> None:
        options = completed(self.step, options, AUDIO)
        super().__init__(op, column, into, options)
        self.arguments |= {"sample_rate": sample_rate, "mono": mono}
        max_duration, max_file_duration = options["max_duration"], options["max_file_duration"]
        if sample_rate is not None:
            check_int("sample_rate", sample_rate, least=1)
        if max_duration is not None:
            _check_seconds("max_duration", max_duration)
        _check_seconds("max_file_duration", max_file_duration)
        # Samples mean nothing without their rate, so one that was not chosen is reported.
        self._rate_column = f"{self.into}_sample_rate" if sample_rate is None else None
        if self._rate_column in (op.columns or ()):
            raise ArgumentError(
                f"{self.step} adds the column {self._rate_column!r}, but there is such a column. "
                "Rename it, or pass sample_rate."
            )
        if self._rate_column is not None:
            self.also_write(self._rate_column)

        for module in ("soundfile", "soxr", "miniaudio"):
            require(module, extra="audio", purpose=self.step)
        from feedline.media.audio.decoder import AudioDecoder

        self._decoder = AudioDecoder(sample_rate, mono, max_duration, max_file_duration)

    def describe(self) -> str:
        rate, mono = self._decoder.sample_rate, self._decoder.mono
        details = [self.column, f"{rate} Hz" if rate else None, "mono" if mono else None]
        return f"{self.step}({', '.join(filter(None, details))})"

    def decode(self, data: bytes, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        clip = self._decoder.clip(data)
        return clip, clip.samples.nbytes

    def collect(self, results: list[Any]) -> tuple[dict[str, Column], dict[str, int]]:
        new: dict[str, Column] = {self.into: [clip.samples for clip in results]}
        if self._rate_column is not None:
            new[self._rate_column] = np.array([clip.rate for clip in results], np.int64)
        return new, {"truncated": sum(clip.truncated for clip in results)}


def _check_seconds(name: str, seconds: Any) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ArgumentError(f"{name} must be a number of seconds above 0, but it is {seconds!r}.")
