"""What all media steps share: fetching beside decoding, bad files, and the bound on memory."""

import math
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data import column as columns
from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.origin import Origins
from feedline.data.schema import ColumnNames
from feedline.data.transform import ErrorPolicy, Identity, Outcome, RowError, Transform
from feedline.errors import ArgumentError, check_columns, check_int
from feedline.io.stores.fetch import Address, BadFile, Fetched, Fetcher
from feedline.media.cells import Cell, Cells
from feedline.media.options import MEDIA, MediaOptions, completed
from feedline.plan.logical import Op

STRETCH_BYTES = 16 << 20
"""A stretch ends with the file that takes it past this."""
_REMEDY = 'Pass on_error="mask" to flag such rows, or "skip" to leave them out.'


class MediaStep(Transform):
    """Subclasses say what becomes of one file."""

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

        if (concurrency := options["concurrency"]) is not None:
            check_int("concurrency", concurrency, least=1)
        max_file_bytes = check_int("max_file_bytes", options["max_file_bytes"], least=1)
        self._fetcher = Fetcher(concurrency, max_file_bytes)
        self._cells = Cells(op, options["folder"], options["storage_options"])

    def identity(self) -> Identity:
        """Credentials and concurrency change no row."""
        left_out = ("storage_options", "concurrency")
        arguments = {name: value for name, value in self.arguments.items() if name not in left_out}
        return Identity(self.step, arguments | {"folder": self._cells.identity()}, None)

    @abstractmethod
    def convert(
        self, data: bytes, draws: Sequence[float], slot: NDArray[Any] | None
    ) -> tuple[Any, int]:
        """What the file becomes, and the size of that in bytes. Raises `BadFile`."""

    def slots(self, rows: int) -> NDArray[Any] | None:
        """If all results have one shape, the column to be, whose rows `convert` fills in place."""
        return None

    def draws(self, origins: Origins) -> Sequence[Sequence[float]]:
        """Each row's random numbers."""
        return [()] * len(origins)

    def collect(self, results: list[Any]) -> tuple[dict[str, Column], dict[str, int]]:
        """The new columns of a step without `slots`, and its tally."""
        return {self.into: results}, {}

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(dict.fromkeys([*known, self.into]))

    def apply(self, block: Block) -> Outcome:
        (outcome,) = self._outcomes(block, math.inf)
        return outcome

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        if not self.checked and block.first_without(self.column) is not None:
            return super().run_in_slices(block)
        return self._outcomes(block, STRETCH_BYTES)

    def _outcomes(self, block: Block, most: float) -> Iterator[Outcome]:
        values = columns.cells(block.select([self.column]).columns[self.column])
        cells = [
            self._cells.understand(value, block.origins.place(row)[0])
            for row, value in enumerate(values)
        ]
        addresses = [cell.content for cell in cells if isinstance(cell.content, Address)]
        with closing(self._fetcher.fetch(addresses)) as fetched:
            work = zip(range(len(block)), cells, self.draws(block.origins), strict=True)
            left = len(block)
            while left:
                outcome = self._stretch(block, work, fetched, self.slots(left), most)
                left -= len(outcome.block) + len(outcome.row_errors)
                if any(row_error.policy.on_error == "raise" for row_error in outcome.row_errors):
                    left = 0
                yield outcome
                del outcome  # It must be gone before the next is made.

    def _stretch(
        self,
        block: Block,
        work: Iterator[tuple[int, Cell, Sequence[float]]],
        fetched: Generator[Fetched],
        slots: NDArray[Any] | None,
        most: float,
    ) -> Outcome:
        good: list[int] = []
        results, row_errors, held = [], [], 0
        for row, cell, draws in work:
            data = next(fetched) if isinstance(cell.content, Address) else cell.content
            if isinstance(data, bytes):
                try:
                    slot = None if slots is None else slots[len(good)]
                    result, size = self.convert(data, draws, slot)
                except BadFile as error:
                    data = error
            if isinstance(data, Exception):
                row_errors.append(self._row_error(block, row, cell, data))
                if row_errors[-1].policy.on_error == "raise":
                    break
                continue
            good.append(row)
            results.append(result)
            if (held := held + size) >= most:
                break

        parents = np.array(good, np.int64)
        kept = block if len(good) == len(block) else block.take(parents)
        if slots is None:
            new, events = self.collect(results)
        else:
            new, events = {self.into: slots if kept is block else slots[: len(good)]}, {}
        return Outcome(Block({**kept.columns, **new}, kept.origins), parents, row_errors, events)

    def _row_error(self, block: Block, row: int, cell: Cell, error: Exception) -> RowError:
        if isinstance(error, BadFile):
            return self.row_error(block, row, cell.blame(error), error.__cause__)
        # Another rank or another try might get this file, so no `on_error` may hide its loss.
        return replace(self.row_error(block, row, cell.blame(error), error), policy=ErrorPolicy())


class ReadBytes(MediaStep):
    step = "read_bytes"

    def __init__(self, op: Op, column: str, into: str | None, options: MediaOptions) -> None:
        super().__init__(op, column, into, completed(self.step, options, MEDIA))

    def convert(
        self, data: bytes, draws: Sequence[float], slot: NDArray[Any] | None
    ) -> tuple[Any, int]:
        return data, len(data)
