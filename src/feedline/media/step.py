"""A media step is two stages: `Fetch`, and a decoder that is a pure function of a file and its row.

Files pass from one to the other singly. As two transforms they would pass in blocks, and a batch
of images would be decoded in parts that must be copied together, at up to half as much CPU again.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.column import Column, cells
from feedline.data.origin import Origins
from feedline.data.schema import ColumnNames, Schema
from feedline.data.transform import ErrorPolicy, Identity, Outcome, RowError, Transform
from feedline.errors import (
    ArgumentError,
    BadFile,
    DataError,
    NotFoundError,
    StorageError,
    check_columns,
    no_such_column,
)
from feedline.io.stores.ranged import RangedFile
from feedline.media.fetch import Fetch, MediaFile
from feedline.media.options import MEDIA, MediaOptions, completed
from feedline.order.hashing import derive, scramble
from feedline.order.spec import RANDOM_SERIES
from feedline.plan.logical import Op

Content = TypeVar("Content", bound=bytes | RangedFile)
Arrays: TypeAlias = Mapping[str, NDArray[Any]]

DECODED_SLICE_BYTES = 16 << 20
"""A slice ends with the result that takes it past this."""
_REMEDY = 'Pass on_error="mask" to flag such rows, or "skip" to leave them out.'


class MediaRow(NamedTuple):
    """What a decoder knows of a file's row."""

    cells: Mapping[str, Any]
    """Of the columns given to `also_read`. None where a cell is null or absent."""
    draws: Sequence[float]
    """Its random numbers, from 0 up to 1."""


class MediaStep(Transform, Generic[Content]):
    """Subclasses say what becomes of one file.

    They get its bytes. With `whole_bytes` they get a `RangedFile`, and of a file that is larger
    than that, only what they read is fetched.
    """

    step: str
    io_bound = True

    def __init__(
        self,
        op: Op,
        column: str,
        into: str | None,
        options: MediaOptions,
        whole_bytes: int | None = None,
    ) -> None:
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
        self._fetch, self._seeks = Fetch(op, column, options, whole_bytes), bool(whole_bytes)
        self._optional: dict[str, bool] = {}
        """For each further column that is read, whether it may be missing."""
        self._written, self._draws = [self.into], 0

    def also_read(self, column: str, *, optional: bool = False) -> None:
        """Show `decode` a further column. If `optional`, some rows or all may lack it."""
        self._optional[column] = optional and self._optional.get(column, True)
        self.reads = frozenset([self.column, *self._optional])

    def also_write(self, column: str) -> None:
        """Declare a further column that `allocate` or `collect` gives."""
        self._written.append(column)
        self.writes = frozenset(self._written)

    def draw(self, count: int) -> None:
        """Give each row `count` random numbers. A larger count leaves the first ones the same."""
        self._draws, self.series = count, RANDOM_SERIES

    def identity(self) -> Identity:
        """Credentials and concurrency change no row."""
        left_out = ("storage_options", "concurrency")
        arguments = {name: value for name, value in self.arguments.items() if name not in left_out}
        return Identity(self.step, arguments | {"folder": self._fetch.identity()}, None)

    @abstractmethod
    def decode(self, data: Content, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        """What the file becomes, and the size of that in bytes. Raises `BadFile`.

        `out` has this row's part of each array from `allocate`.
        """

    def wanted(self, file: RangedFile, row: MediaRow) -> range:
        """The bytes of a long remote file that `decode` is going to read, as far as is known.

        It runs on the I/O pool for many rows at once, so what it reads or names costs no wait.
        """
        return range(0)

    def allocate(self, rows: int) -> Arrays:
        """The new columns whose cells all have one shape, which `decode` fills in place."""
        return {}

    def collect(self, results: list[Any]) -> tuple[dict[str, Column], dict[str, int]]:
        """The new columns, of which allocated ones may be left out, and `Outcome.events`."""
        return {self.into: results}, {}

    def bind(self, schema: Schema, ordinal: int) -> None:
        if schema.names is not None:
            names = schema.names
            self._optional = {n: o for n, o in self._optional.items() if n in names or not o}
            self.reads = frozenset([self.column, *self._optional])
        super().bind(schema, ordinal)

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(dict.fromkeys([*known, *self._written]))

    def apply(self, block: Block) -> Outcome:
        (outcome,) = self._slices(block, math.inf)
        return outcome

    def run(self, block: Block) -> Outcome:
        if (lacking := self._first_lacking(block)) is None:
            return self.apply(block)
        row, name = lacking
        problem = no_such_column(name, block.slice(row, row + 1).present())
        remedy = "If only some rows have it, name it in read(columns=[...])"
        return self.stop_at(block, row, f"{problem} {remedy}")

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        if self._first_lacking(block) is not None:
            return super().run_in_slices(block)
        return self._slices(block, DECODED_SLICE_BYTES)

    def _first_lacking(self, block: Block) -> tuple[int, str] | None:
        needed = [self.column, *(name for name, optional in self._optional.items() if not optional)]
        rows = [] if self.checked else [(block.first_without(name), name) for name in needed]
        return min(((row, name) for row, name in rows if row is not None), default=None)

    def _rows(self, block: Block) -> list[MediaRow]:
        chosen = block.select(list(self._optional)).columns if self._optional else {}
        values = {name: cells(column, name) for name, column in chosen.items()}
        return [
            MediaRow({name: each[row] for name, each in values.items()}, draws)
            for row, draws in enumerate(self._uniform(block.origins))
        ]

    def _uniform(self, origins: Origins) -> Sequence[Sequence[float]]:
        if not self._draws:
            return [()] * len(origins)
        seeds = origins.seeds(derive(RANDOM_SERIES, self.ordinal))
        words = scramble(seeds[:, None], np.tile(np.arange(self._draws), (len(seeds), 1)))
        uniform: list[list[float]] = ((words >> np.uint64(11)) / (1 << 53)).tolist()
        return uniform

    def _slices(self, block: Block, most: float) -> Iterator[Outcome]:
        known = self._rows(block)
        wanted = (lambda row, file: self.wanted(file, known[row])) if self._seeks else None
        with closing(self._fetch.files(block, wanted)) as files:
            # The files are not zipped in, since `zip` keeps each until it has the next.
            rows, left = enumerate(known), len(block)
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
        rows: Iterator[tuple[int, MediaRow]],
        files: Iterator[MediaFile],
        arrays: Arrays,
        most: float,
    ) -> Outcome:
        good: list[int] = []
        results, row_errors, held = [], [], 0
        for number, row in rows:
            file = next(files)
            out = {name: array[len(good), ...] for name, array in arrays.items()}
            if isinstance(decoded := self._decoded(file.content, row, out), Exception):
                row_errors.append(self._row_error(block, number, file, decoded))
                if row_errors[-1].policy.on_error == "raise":
                    break
                continue
            good.append(number)
            results.append(decoded[0])
            if (held := held + decoded[1]) >= most:
                break

        parents = np.array(good, np.int64)
        kept = block if len(good) == len(block) else block.take(parents)
        new, events = self.collect(results)
        new |= {n: array if kept is block else array[: len(good)] for n, array in arrays.items()}
        new = {name: new[name] for name in self._written}
        return Outcome(Block(kept.columns_with(new), kept.origins), parents, row_errors, events)

    def _decoded(self, data: Any, row: MediaRow, out: Arrays) -> tuple[Any, int] | Exception:
        if isinstance(data, Exception):
            return data
        try:
            if not self._seeks:
                return self.decode(data, row, out)
            file: Any = RangedFile.of(data) if isinstance(data, bytes) else data
            with file:
                return self.decode(file, row, out)
        except (BadFile, DataError, NotFoundError, StorageError) as error:
            return error

    def _row_error(self, block: Block, row: int, file: MediaFile, error: Exception) -> RowError:
        if isinstance(error, BadFile):
            return self.row_error(block, row, file.blame(error), error.__cause__)
        # Another rank or another try might get this file, so no `on_error` may hide its loss.
        return replace(self.row_error(block, row, file.blame(error), error), policy=ErrorPolicy())


class ReadBytes(MediaStep[bytes]):
    step = "read_bytes"

    def __init__(self, op: Op, column: str, into: str | None, options: MediaOptions) -> None:
        super().__init__(op, column, into, completed(self.step, options, MEDIA))

    def decode(self, data: bytes, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        return data, len(data)
