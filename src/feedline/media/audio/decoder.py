"""Decodes a sound file, or a segment of one, to floats at the wanted rate and channels.

In this folder a frame is one sample of each channel, at the file's own rate.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import soxr
from numpy.typing import NDArray

from feedline.data.ranged_file import RangedFile
from feedline.errors import BadFile, warn
from feedline.media.audio.readers import is_streamed, seekable, sounds
from feedline.media.audio.selection import AudioSelection, SampleRange
from feedline.media.audio.sound import WHOLE_SAMPLES, Damaged, SampleRun, Sound
from feedline.media.audio.wave import plain_wave
from feedline.media.stated_size import HEAD_BYTES, check_size, stated_size

_HIGHEST_RATE = 1_000_000
_MOST_UPSAMPLING = 2000
"""A higher factor is never meant, and would turn a short clip into an hour of samples."""
_FILTER_SAMPLES = 256
"""How far the resampler looks to each side, at the lower of its two rates."""
_FAR_SECONDS = 60


class AudioClip(NamedTuple):
    samples: NDArray[np.float32]
    rate: int
    events: tuple[str, ...]


@dataclass(frozen=True)
class AudioDecoder:
    sample_rate: int | None
    mono: bool
    max_duration: float | None
    max_file_duration: float
    exact: bool

    def clip(self, file: RangedFile, selection: AudioSelection | None) -> AudioClip:
        """Decode a clip. Memory holds the result and one run, however large the file is."""
        seconds = min(self.max_duration or math.inf, selection.seconds if selection else math.inf)
        with ExitStack() as stack:
            for sound in sounds(file, stack, seconds, selection is not None, self.exact):
                _check_rate(sound)
                try:
                    clip = self._segment(sound, selection) if selection else self._start(sound)
                except Damaged as error:
                    damage = error
                    continue
                # A start that `max_duration` cut off is right, whatever became of the file's end.
                if selection or "truncated" not in clip.events:
                    check_size(file.size, stated_size(file.between(0, HEAD_BYTES)))
                return clip
        raise damage

    def wanted(self, file: RangedFile, selection: AudioSelection | None) -> range:
        """Name the bytes that `clip` is going to read, as far as headers show that."""
        with ExitStack() as stack:
            if (sound := plain_wave(file) or seekable(file, stack, self.exact)) is None:
                return range(0 if is_streamed(file) else file.size)
            _check_rate(sound)
            span = self._span(sound, selection or AudioSelection(0, None, None, 0))
            try:
                return sound.place(*self._frames(sound, span))
            except Damaged:
                return range(0)

    def _start(self, sound: Sound) -> AudioClip:
        """Decode the whole file, or its first `max_duration`, which is cut before resampling."""
        rate, most = self.sample_rate or sound.rate, (self.max_duration or math.inf) * sound.rate
        samples, length = self._read(sound, 0, most if math.isinf(most) else int(most))
        if length is not None and length <= most:
            return self._finished(samples, rate, ())
        # Rounding may have added a sample.
        return self._finished(samples[: round(most / sound.rate * rate)], rate, ("truncated",))

    def _segment(self, sound: Sound, selection: AudioSelection) -> AudioClip:
        """Decode a segment. Even when resampled, it equals that slice of the whole file."""
        rate = self.sample_rate or sound.rate
        if selection.crop is not None and sound.length is None:
            sound = _measured(sound, (selection.end + 1) * sound.rate + _reach(sound.rate, rate))
        span = self._span(sound, selection)
        first, last = self._frames(sound, span)
        spare = (
            0 if rate == sound.rate else 2 * _reach(sound.rate, rate) + _period(sound.rate, rate)
        )
        samples, length = self._read(sound, first, last, spare)
        if sound.length is None and length is not None:
            span = self._span(sound._replace(frames=length, least=length), selection)
        before = first * rate // sound.rate
        stop = None if math.isinf(span.stop) else int(span.stop) - before
        return self._finished(samples[span.start - before : stop], rate, span.events)

    def _span(self, sound: Sound, selection: AudioSelection) -> SampleRange:
        rate = self.sample_rate or sound.rate
        if sound.length == 0:
            raise BadFile("it holds no samples")
        total = math.inf if sound.length is None else int(sound.length * rate / sound.rate + 0.5)
        return selection.span(total, rate, self.max_duration)

    def _frames(self, sound: Sound, span: SampleRange) -> tuple[int, float]:
        """Find the first and the last of the file's frames that a range of the result needs.

        A resampler needs some on both sides, and must start where the two rates have a sample at
        the same instant.
        """
        if (rate := self.sample_rate or sound.rate) == sound.rate:
            return span.start, span.stop
        reach, period = _reach(sound.rate, rate), _period(sound.rate, rate)
        first = max(0, span.start * sound.rate // rate - reach) // period * period
        return first, span.stop if math.isinf(span.stop) else span.stop * sound.rate // rate + reach

    def _read(
        self, sound: Sound, first: int, last: float, spare: int = 0
    ) -> tuple[NDArray[np.float32], int | None]:
        """Return the frames from `first` to `last`, converted, and the file's length if known.

        `spare` of the frames are only for the resampler, and do not count for `max_file_duration`.
        """
        rate, length = self.sample_rate or sound.rate, sound.length
        self._check_duration((min(sound.frames or 0, last) - first - spare) / sound.rate)
        _check_rate(sound, rate / _MOST_UPSAMPLING)
        # Only a further frame shows that a file of unknown length does not end at `last`.
        goal = last + 1 if length is None else min(last, length)
        parts: list[NDArray[np.float32]]
        parts, seen, passed, resampler = [], first, 0, None
        for at, run in sound.runs(first, goal):
            if at < first:
                _warn_if_far(passed := passed + min(len(run), first - at), sound.rate)
            if (seen := at + len(run)) <= first:
                continue
            self._check_duration((min(seen, last) - first - spare) / sound.rate)
            part = _floats(run[max(0, first - at) : int(min(seen, last)) - at], self.mono)
            done = seen >= goal
            if rate != sound.rate and done and not parts:
                part = soxr.resample(part, sound.rate, rate)  # A sixth faster than a stream.
            elif rate != sound.rate:
                resampler = resampler or soxr.ResampleStream(sound.rate, rate, part.shape[1])
                part = resampler.resample_chunk(part, last=done)
            parts.append(part)
            if done:
                break
        else:
            length = _checked_length(sound, seen)
            if resampler is not None:
                parts.append(resampler.resample_chunk(parts[0][:0], last=True))
        parts = parts or [np.empty((0, 1), np.float32)]
        return np.concatenate(parts) if len(parts) > 1 else parts[0], length

    def _finished(
        self, frames: NDArray[np.float32], rate: int, events: tuple[str, ...]
    ) -> AudioClip:
        samples = np.require(frames.T, requirements=("C", "W"))
        # A view would keep all that was decoded, of which the budget sees nothing.
        if isinstance(samples.base, np.ndarray) and samples.base.nbytes > 1.25 * samples.nbytes:
            samples = samples.copy()
        return AudioClip(samples[0] if self.mono else samples, rate, events)

    def _check_duration(self, seconds: float) -> None:
        if seconds > self.max_file_duration:
            raise BadFile(
                f"it lasts at least {seconds:,.1f} s, more than max_file_duration="
                f"{self.max_file_duration:g}. max_duration would keep only its start"
            )


def _check_rate(sound: Sound, least: float = 0) -> None:
    if not least < sound.rate <= _HIGHEST_RATE:
        raise BadFile(f"damaged: its sample rate is {sound.rate:,}")


def _checked_length(sound: Sound, seen: int) -> int:
    if not seen:
        raise BadFile("it holds no samples")
    if seen < sound.least:
        raise Damaged(f"cut short: it has {seen:,} of {sound.frames:,} samples")
    return seen


def _measured(sound: Sound, limit: float) -> Sound:
    """Decode a sound up to `limit` to learn its length. A short one keeps its samples for reuse."""
    held: list[SampleRun] | None = []
    seen = 0
    for at, run in sound.runs(int(min(limit, 1 << 40)), limit):
        seen = at + len(run)
        if held is not None:
            fits = (held or not at) and seen * run.shape[1] <= WHOLE_SAMPLES
            held = [*held, (at, run)] if fits else None
        if seen > limit:
            break
    else:
        sound = sound._replace(frames=_checked_length(sound, seen), least=seen)

    def again(start: int, stop: float) -> Iterator[SampleRun]:
        return iter(held or ())

    return sound._replace(runs=again) if held else sound


def _reach(source: int, target: int) -> int:
    """How many of the file's frames the resampler looks to each side."""
    return _FILTER_SAMPLES * math.ceil(source / target)


def _period(source: int, target: int) -> int:
    """After how many of the file's frames the two rates have a sample at the same instant again."""
    return source // math.gcd(source, target)


def _warn_if_far(frames: int, rate: int) -> None:
    if frames > _FAR_SECONDS * rate:
        warn(
            f"decode_audio: over {_FAR_SECONDS} s of a file are being decoded only to reach a "
            "segment, since a seek in it would not give quite the same samples. For Opus and AAC, "
            "pass exact=False. Otherwise convert long recordings to FLAC."
        )


def _floats(run: NDArray[Any], mono: bool) -> NDArray[np.float32]:
    """Convert to floats between -1 and 1. Mono is the mean of the channels."""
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
