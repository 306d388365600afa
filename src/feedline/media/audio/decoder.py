"""From the bytes of any sound file to float samples of the wanted rate, channels and length."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import soxr
from numpy.typing import NDArray

from feedline.errors import BadFile
from feedline.media.audio.readers import AudioStream, opened

_HIGHEST_RATE = 1_000_000


class Clip(NamedTuple):
    samples: NDArray[np.float32]
    rate: int
    truncated: bool


@dataclass(frozen=True)
class AudioDecoder:
    sample_rate: int | None
    mono: bool
    max_duration: float | None
    max_file_duration: float

    def clip(self, data: bytes) -> Clip:
        """Memory holds the result and one run, however much larger the file's own samples are."""
        with ExitStack() as stack:
            audio = opened(data, stack, self.max_duration or math.inf)
            if not 0 < audio.rate <= _HIGHEST_RATE:
                raise BadFile(f"damaged: its sample rate is {audio.rate:,}")
            return self._clip(audio)

    def _clip(self, audio: AudioStream) -> Clip:
        rate = self.sample_rate or audio.rate
        wanted = (self.max_duration or math.inf) * audio.rate
        self._check_duration(min(audio.frames or 0, wanted) / audio.rate)
        parts: list[NDArray[np.float32]]
        parts, seen, resampler = [], 0, None
        for run in audio.runs:
            room, seen = wanted - seen, seen + len(run)
            self._check_duration(min(seen, wanted) / audio.rate)
            part = _floats(run if seen <= wanted else run[: int(room)], self.mono)
            done = seen > wanted or seen == audio.least == audio.frames
            if rate != audio.rate and done and not parts:
                part = soxr.resample(part, audio.rate, rate)  # A sixth faster than a stream.
            elif rate != audio.rate:
                resampler = resampler or soxr.ResampleStream(audio.rate, rate, part.shape[1])
                part = resampler.resample_chunk(part, last=done)
            parts.append(part)
            if done:
                break
        else:
            if resampler is not None:
                parts.append(resampler.resample_chunk(parts[0][:0], last=True))
        if not seen:
            raise BadFile("it holds no samples")
        if seen < audio.least and seen <= wanted:
            raise BadFile(f"cut short: it has {seen:,} of {audio.frames:,} samples")

        whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
        samples = np.require(whole.T, requirements=("C", "W"))
        if seen > wanted:  # Rounding may have added a sample.
            samples = samples[:, : round(wanted / audio.rate * rate)]
        return Clip(samples[0] if self.mono else samples, rate, seen > wanted)

    def _check_duration(self, seconds: float) -> None:
        if seconds > self.max_file_duration:
            raise BadFile(
                f"it lasts at least {seconds:,.1f} s, more than max_file_duration="
                f"{self.max_file_duration:g}. max_duration would keep only its start"
            )


def _floats(run: NDArray[Any], mono: bool) -> NDArray[np.float32]:
    """Between -1 and 1. Mono is the mean of the channels."""
    scale = 1 / (1 << 8 * run.itemsize - 1) if run.dtype.kind == "i" else 1
    samples: NDArray[np.float32] = np.require(run, np.float32, ("C", "A"))
    if mono and (channels := run.shape[1]) > 1:
        # `mean` along so short an axis takes twenty times as long.
        total = samples[:, :1] + samples[:, 1:2]
        for channel in range(2, channels):
            total += samples[:, channel : channel + 1]
        samples, scale = total, scale / channels
    if scale != 1:  # Then `samples` is a copy.
        samples *= np.float32(scale)
    return samples
