"""A media step is two stages: `Fetch`, and a decoder that is a pure function of a file's bytes.

Files pass from one to the other singly. As two transforms they would pass in blocks, and a batch
of images would be decoded in parts that must be copied together, at up to half as much CPU again.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.origin import Origins
from feedline.data.schema import ColumnNames
from feedline.data.transform import ErrorPolicy, Identity, Outcome, RowError, Transform
from feedline.errors import ArgumentError, BadFile, check_columns
from feedline.media.fetch import Fetch, MediaFile
from feedline.media.options import MEDIA, MediaOptions, completed
from feedline.plan.logical import Op

DECODED_SLICE_BYTES = 16 << 20
"""A slice ends with the result that takes it past this."""
_REMEDY = 'Pass on_error="mask" to flag such rows, or "skip" to leave them out.'


class MediaStep(Transform):
    """Subclasses say what becomes of one file's bytes."""

    step: str
    io_bound = True

    def __init__(self, op: Op, column: str, into: str | None, options: MediaOptions) -> None:
        self.column, self.into = column, column if into is None else into
        check_columns(self.step, [column, self.into], None)
        if self.into != column and into in (op.columns or ()):
            raise ArgumentError(f"into is {into!r}, but there is such a column. Choose a new name.")
        self.name = f"{self.step}({column})"
        self.arguments: dict[str, Any] = {"column": column, "into": self.into, **options}
        self.reads, self.writes = frozenset([column]), frozenset([self.into])
        allowed = ("raise", "skip", "mask")
        self.policy = ErrorPolicy.checked(
            options["on_error"], options["max_errors"], allowed, _REMEDY
        )
        self.one_to_one = self.policy.on_error != "skip"
        self._fetch = Fetch(op, column, options)

    def identity(self) -> Identity:
        """Credentials and concurrency change no row."""
        left_out = ("storage_options", "concurrency")
        arguments = {name: value for name, value in self.arguments.items() if name not in left_out}
        return Identity(self.step, arguments | {"folder": self._fetch.identity()}, None)

    @abstractmethod
    def decode(
        self, data: bytes, draws: Sequence[float], out: NDArray[Any] | None
    ) -> tuple[Any, int]:
        """What the file becomes, and the size of that in bytes. Raises `BadFile`."""

    def allocate(self, rows: int) -> NDArray[Any] | None:
        """If all results have one shape, the column to be, whose rows `decode` fills in place."""
        return None

    def draws(self, origins: Origins) -> Sequence[Sequence[float]]:
        """Each row's random numbers."""
        return [()] * len(origins)

    def collect(self, results: list[Any]) -> tuple[dict[str, Column], dict[str, int]]:
        """The new columns of a step that does not `allocate`, and its `Outcome.events`."""
        return {self.into: results}, {}

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(dict.fromkeys([*known, self.into]))

    def apply(self, block: Block) -> Outcome:
        (outcome,) = self._slices(block, math.inf)
        return outcome

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        if not self.checked and block.first_without(self.column) is not None:
            return super().run_in_slices(block)
        return self._slices(block, DECODED_SLICE_BYTES)

    def _slices(self, block: Block, most: float) -> Iterator[Outcome]:
        with closing(self._fetch.files(block)) as files:
            # The files are not zipped in, since `zip` keeps each until it has the next.
            rows, left = enumerate(self.draws(block.origins)), len(block)
            while left:
                outcome = self._slice(block, rows, files, self.allocate(left), most)
                left -= len(outcome.block) + len(outcome.row_errors)
                if any(row_error.policy.on_error == "raise" for row_error in outcome.row_errors):
                    left = 0
                yield outcome
                del outcome  # It must be gone before the next is made.

    def _slice(
        self,
        block: Block,
        rows: Iterator[tuple[int, Sequence[float]]],
        files: Iterator[MediaFile],
        out: NDArray[Any] | None,
        most: float,
    ) -> Outcome:
        good: list[int] = []
        results, row_errors, held = [], [], 0
        for row, draws in rows:
            data = (file := next(files)).content
            if isinstance(data, bytes):
                try:
                    result, size = self.decode(data, draws, None if out is None else out[len(good)])
                except BadFile as error:
                    data = error
            if isinstance(data, Exception):
                row_errors.append(self._row_error(block, row, file, data))
                if row_errors[-1].policy.on_error == "raise":
                    break
                continue
            good.append(row)
            results.append(result)
            if (held := held + size) >= most:
                break

        parents = np.array(good, np.int64)
        kept = block if len(good) == len(block) else block.take(parents)
        if out is None:
            new, events = self.collect(results)
        else:
            new, events = {self.into: out if kept is block else out[: len(good)]}, {}
        return Outcome(Block(kept.columns_with(new), kept.origins), parents, row_errors, events)

    def _row_error(self, block: Block, row: int, file: MediaFile, error: Exception) -> RowError:
        if isinstance(error, BadFile):
            return self.row_error(block, row, file.blame(error), error.__cause__)
        # Another rank or another try might get this file, so no `on_error` may hide its loss.
        return replace(self.row_error(block, row, file.blame(error), error), policy=ErrorPolicy())


class ReadBytes(MediaStep):
    step = "read_bytes"

    def __init__(self, op: Op, column: str, into: str | None, options: MediaOptions) -> None:
        super().__init__(op, column, into, completed(self.step, options, MEDIA))

    def decode(
        self, data: bytes, draws: Sequence[float], out: NDArray[Any] | None
    ) -> tuple[Any, int]:
        return data, len(data)
