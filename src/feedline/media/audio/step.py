"""The step `decode_audio`: checks its arguments, and seeks, decodes, mixes down and resamples."""

import numbers
import re
from collections import Counter
from typing import Any

import numpy as np

from feedline.data.column import Column
from feedline.data.ranged_file import RangedFile
from feedline.errors import ArgumentError, check_bool, check_int, require, warn
from feedline.media.audio.selection import AudioSelection
from feedline.media.options import MEDIA, MediaOptions, with_defaults
from feedline.media.rows import MediaRow
from feedline.media.segment import TimeSegment, checked_seconds, seconds_in
from feedline.media.step import Arrays, MediaStep
from feedline.plan.logical import Op

_WHOLE_BYTES = 1 << 20
"""A remote file up to this size, half a minute of speech, comes sooner whole than in parts."""


class AudioOptions(MediaOptions, total=False):
    """The keyword arguments of `decode_audio`."""

    offset: float | str | None
    """Where the segment to decode starts: a number of seconds, or the name of a column that holds
    them. The segment is found by seeking. None stands for the start of the file."""
    duration: float | str | None
    """How long the segment lasts: a number of seconds, or the name of a column that holds them.
    None stands for the rest of the file."""
    crop: float | str | None
    """The length of a random crop within the segment: a number of seconds, or the name of a column
    that holds them. A shorter clip stays whole, and is counted in the loader's stats."""
    exact: bool
    """With True, a segment has exactly the samples that decoding the whole file gives. False also
    seeks in Opus and AAC, whose samples then differ a little from those."""
    max_duration: float | None
    """A clip that lasts more seconds than this is cut to its start, and is counted in the loader's
    stats. None is no limit."""
    max_file_duration: float
    """A clip that lasts more seconds than this, even after it has been cut, makes its row bad."""


_SEEKING: AudioOptions = {"offset": None, "duration": None, "crop": None, "exact": True}
AUDIO: AudioOptions = {**MEDIA, **_SEEKING, "max_duration": None, "max_file_duration": 3600}


class DecodeAudio(MediaStep[bytes | RangedFile]):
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
        options = with_defaults(self.step, options, AUDIO)
        max_duration, max_file_duration = options["max_duration"], options["max_file_duration"]
        self._segment = segment = TimeSegment.checked(options["offset"], options["duration"])
        self._crop, exact = checked_seconds("crop", options["crop"]), options["exact"]
        each = {"offset": segment.offset, "duration": segment.duration, "crop": self._crop}
        self._given = {name: value for name, value in each.items() if value is not None}
        seeks = self._given or max_duration is not None
        super().__init__(op, column, into, options, _WHOLE_BYTES if seeks else None)
        # Caches are found by the arguments, so these are among them only if they are given.
        self.arguments = {k: v for k, v in self.arguments.items() if k not in _SEEKING}
        self.arguments |= {"sample_rate": sample_rate, "mono": mono, **self._given}
        check_bool("exact", exact)
        if not exact:
            self.arguments["exact"] = exact
        self._read_segments(op)
        if sample_rate is not None:
            check_int("sample_rate", sample_rate, least=1)
        if max_duration is not None:
            _check_seconds("max_duration", max_duration)
        _check_seconds("max_file_duration", max_file_duration)
        # Samples mean nothing without their rate, so one that was not chosen is reported.
        self._rate_column = f"{self.into}_sample_rate" if sample_rate is None else None
        if self._rate_column is not None:
            self.add_column(op, self._rate_column, "sample_rate")

        for module in ("soundfile", "soxr", "miniaudio"):
            require(module, extra="audio", purpose=self.step)
        from feedline.media.audio.decoder import AudioDecoder

        self._decoder = AudioDecoder(sample_rate, mono, max_duration, max_file_duration, exact)

    def _read_segments(self, op: Op) -> None:
        named = [value for value in self._given.values() if isinstance(value, str)]
        for column in named:
            # A NeMo manifest has this key only where a row is a part of its file.
            self.also_read(column, optional=column == "offset")
        if "offset" in named and op.columns and "offset" not in op.columns:
            for name in op.columns:
                if re.search("offset|start|begin", name, re.IGNORECASE):
                    warn(
                        f'{self.name}: there is no column "offset", so all segments start at 0. '
                        f"Did you mean {name!r}?"
                    )
        if self._crop is not None:
            self.request_draws(1)

    def describe(self) -> str:
        rate, mono = self._decoder.sample_rate, self._decoder.mono
        details = [self.column, f"{rate} Hz" if rate else None, "mono" if mono else None]
        details += [f"{name}={value!r}" for name, value in self._given.items()]
        return f"{self.step}({', '.join(filter(None, details))})"

    def wanted(self, file: RangedFile, row: MediaRow) -> range:
        return self._decoder.wanted(file, self._selection(row))

    def decode(self, data: bytes | RangedFile, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        file = RangedFile.of(data) if isinstance(data, bytes) else data
        clip = self._decoder.clip(file, self._selection(row))
        empty = [
            f"without {name}"
            for name, value in self._given.items()
            if isinstance(value, str) and seconds_in(name, value, row.cells) is None
        ]
        return clip._replace(events=(*clip.events, *empty)), clip.samples.nbytes

    def _selection(self, row: MediaRow) -> AudioSelection | None:
        if not self._given:
            return None
        crop = seconds_in("crop", self._crop, row.cells)
        return AudioSelection(*self._segment.of(row.cells), crop, row.draws[0] if row.draws else 0)

    def collect(self, results: list[Any]) -> tuple[dict[str, Column], dict[str, int]]:
        new: dict[str, Column] = {self.into: [clip.samples for clip in results]}
        if self._rate_column is not None:
            new[self._rate_column] = np.array([clip.rate for clip in results], np.int64)
        return new, dict(Counter(event for clip in results for event in clip.events))


def _check_seconds(name: str, seconds: Any) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ArgumentError(f"{name} must be a number of seconds above 0, but it is {seconds!r}.")
