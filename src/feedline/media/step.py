"""The base of all media steps, and `read_bytes`.

A step has two stages: `Fetch`, and a decoder that is a pure function of a file and its row. Files
pass from one to the other singly. As two transforms they would pass in blocks, and a batch of
images would be decoded in parts that must be copied together, at up to half as much CPU again.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.column import Column, cells, nbytes
from feedline.data.schema import ColumnNames, Schema
from feedline.data.transform import (
    Chain,
    ErrorPolicy,
    Identity,
    OnError,
    Outcome,
    RowError,
    Transform,
)
from feedline.errors import (
    ArgumentError,
    BadFile,
    DataError,
    NotFoundError,
    StorageError,
    check_columns,
)
from feedline.io.stores.ranged import RangedFile
from feedline.media.fetch import Fetch, FileCell, MediaFile, may_name_files
from feedline.media.options import MEDIA, MediaOptions, with_defaults
from feedline.media.rows import Draws, MediaRow, RowFiles, arrived, files_of, regrouped, rows_of
from feedline.order.hashing import derive
from feedline.order.spec import RANDOM_SERIES
from feedline.plan.logical import Op

Content = TypeVar("Content", bound=bytes | RangedFile)
Arrays: TypeAlias = Mapping[str, NDArray[Any]]

DECODED_SLICE_BYTES = 16 << 20
"""Results are handed on in slices. A slice ends with the row that takes it past this size."""
_FETCHED = "\0fetched "
"""The prefix of the hidden column in which a step hands a column's fetched files to a later
step."""
_NOT_COVERED = (
    "on_error covers only files that are missing or damaged, and this one may be neither."
)


def media_policy(on_error: OnError, max_errors: int | None) -> ErrorPolicy:
    remedy = 'Pass on_error="mask" to flag such rows, or "skip" to leave them out.'
    return ErrorPolicy.checked(on_error, max_errors, ("raise", "skip", "mask"), remedy)


class _Failure(NamedTuple):
    file: MediaFile
    error: Exception


@dataclass
class _Slice:
    """A slice of results that is being filled: its good rows so far, and their results."""

    arrays: Arrays
    """The arrays from `allocate`. If any cell is a list there are none, and each file gets arrays
    of its own in `outs`."""
    has_lists: bool
    rows: list[RowFiles] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    outs: list[Arrays] = field(default_factory=list)
    fetched: list[dict[str, FileCell]] = field(default_factory=list)
    """For each row, the files that are handed on to a later step."""
    nbytes: int = 0
    fetched_bytes: int = 0


class MediaStep(Transform, Generic[Content]):
    """Fetches the files of a column, and has a subclass decode each.

    `decode` gets a file's bytes. With `whole_bytes` it gets a `RangedFile`, and of a file that is
    larger than that, only what it reads is fetched. Where a cell is a list of files, each is
    decoded by itself, and the new cells are lists too.
    """

    step: str
    """The name of the public method."""
    takes_pixels = False
    """Whether `decode` may also get an array or a PIL image."""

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
        self.policy = media_policy(options["on_error"], options["max_errors"])
        self.one_to_one = self.policy.on_error != "skip"
        self._fetch = Fetch(op, options, whole_bytes, self.takes_pixels)
        self._seeks, self._fetched = bool(whole_bytes), [column]
        # Tasks that outnumber the CPUs only get in each other's way if none of them waits.
        self.io_bound = may_name_files(op, column)
        self._hands_on: list[str] = []
        self._optional: dict[str, bool] = {}
        """For each further column that is read, whether it may be missing."""
        self._written, self._draws = [self.into], 0

    def also_read(self, column: str, *, optional: bool = False) -> None:
        """Show `decode` a further column. If `optional`, some rows or all may lack it."""
        self._optional[column] = optional and self._optional.get(column, True)
        self.reads = frozenset([*self._fetched, *self._optional])

    def also_fetch(self, op: Op, column: str) -> None:
        """Show `decode` the files of a further column. They go with one file, and not a list."""
        self._fetched.append(column)
        self.io_bound |= may_name_files(op, column)
        self.reads = frozenset([*self._fetched, *self._optional])

    def also_write(self, column: str) -> None:
        """Declare a further column that `allocate` or `collect` gives."""
        self._written.append(column)
        self.writes = frozenset(self._written)

    def add_column(self, op: Op, column: str, argument: str) -> None:
        """Declare a further column that must be new. Passing `argument` would avoid a clash."""
        if column in (op.columns or ()):
            raise ArgumentError(
                f"{self.step} adds the column {column!r}, but there is such a column. "
                f"Rename it, or pass {argument}."
            )
        self.also_write(column)

    def request_draws(self, count: int) -> None:
        """Give each row `count` random numbers. A larger count leaves the first ones the same."""
        self._draws, self.series = count, RANDOM_SERIES

    def identity(self) -> Identity:
        """Leave out credentials and concurrency, which change no row."""
        left_out = ("storage_options", "concurrency")
        arguments = {name: value for name, value in self.arguments.items() if name not in left_out}
        return Identity(self.step, arguments | {"folder": self._fetch.identity()}, None)

    @abstractmethod
    def decode(self, data: Content, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        """Return what the file becomes, and the size of that in bytes, or raise `BadFile`.

        `out` has this row's part of each array from `allocate`.
        """

    def wanted(self, file: RangedFile, row: MediaRow) -> range:
        """Name the bytes of a long remote file that `decode` is going to read, as far as known.

        This runs on the I/O pool for many rows at once, so what it reads or names costs no wait.
        """
        return range(0)

    def allocate(self, rows: int) -> Arrays:
        """Make the new columns whose cells all have one shape, for `decode` to fill in place."""
        return {}

    def collect(self, results: list[Any]) -> tuple[dict[str, Column], dict[str, int]]:
        """Turn the results into columns and `Outcome.events`. Allocated ones may be left out."""
        return {self.into: results}, {}

    def list_problem(self) -> str | None:
        """Why this step cannot take a list of files, if it cannot."""
        return None

    def with_results(self, block: Block, new: dict[str, Column]) -> Block:
        return Block(block.columns_with(new), block.origins)

    def ahead_of(self, rest: Chain) -> Transform:
        """Hand on the files that a later step of the same task would otherwise fetch again."""
        if not (again := [name for name in self._fetched if self._is_fetched_by(rest, name)]):
            return self
        step = copy(self)
        step._hands_on = again
        return step

    def _is_fetched_by(self, rest: Chain, column: str) -> bool:
        if self._seeks or column in self._written:
            return False
        for step in rest:
            if isinstance(step, MediaStep) and column in step._fetched:
                return step._way_to_files() == self._way_to_files()
            # A step that may look at any column must not meet the one that has the files.
            if step.reads is None or step.writes is None or column in step.writes:
                break
        return False

    def _way_to_files(self) -> object:
        """Two steps share fetched files only if this is equal for both."""
        options = [self.arguments[name] for name in ("storage_options", "max_file_bytes")]
        return self.step, self._seeks, self._fetch.identity(), options

    def bind(self, schema: Schema, ordinal: int) -> None:
        if schema.names is not None:
            names = schema.names
            self._optional = {n: o for n, o in self._optional.items() if n in names or not o}
            self.reads = frozenset([*self._fetched, *self._optional])
        super().bind(schema, ordinal)

    @property
    def decoded(self) -> frozenset[str]:
        return frozenset(self._written)

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(dict.fromkeys([*known, *self._written]))

    def apply(self, block: Block) -> Outcome:
        (outcome,) = self._slices(block, math.inf)
        return outcome

    @property
    def required(self) -> list[str]:
        return self._fetched + [name for name, optional in self._optional.items() if not optional]

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        if not (lacking := self.lacking(block)):
            yield from self._slices(block, DECODED_SLICE_BYTES)
            return
        bad = np.array(sorted(lacking))
        good = np.delete(np.arange(len(block)), bad)
        yield self.run(block.take(bad)).within(bad)
        for outcome in self._slices(block.take(good), DECODED_SLICE_BYTES):
            yield outcome.within(good)
            del outcome

    def _slices(self, block: Block, most: float) -> Iterator[Outcome]:
        """Fetch and decode the block, and yield the results in slices of about `most` bytes."""
        given = [(name, self._cells(block, name)) for name in self._fetched]
        if handed := [_FETCHED + name for name in self._fetched if _FETCHED + name in block.names]:
            block = block.renamed(dict.fromkeys(handed))
        draws = Draws(derive(RANDOM_SERIES, self.ordinal), self._draws)
        rows = rows_of(block, given, list(self._optional), draws)
        has_lists = any(isinstance(row.cell, list) for row in rows)
        order = [each for row in rows for each in row.in_order()]
        wanted = (lambda place, file: self.wanted(file, order[place][1])) if self._seeks else None
        with closing(self._fetch.read([file for file, _ in order], wanted)) as files:
            # The files are not zipped in, since `zip` keeps each until it has the next.
            remaining, left = iter(rows), len(rows)
            while left:
                outcome = self._slice(block, remaining, files, self._empty(left, has_lists), most)
                left -= len(outcome.block) + len(outcome.row_errors)
                if any(row_error.policy.on_error == "raise" for row_error in outcome.row_errors):
                    left = 0
                yield outcome
                del outcome  # Its memory must be free before the next slice is made.

    def _cells(self, block: Block, column: str) -> list[FileCell]:
        if _FETCHED + column in block.names:
            return cells(block.get(_FETCHED + column))
        return self._fetch.cells(block, column)

    def _empty(self, rows: int, has_lists: bool) -> _Slice:
        return _Slice({} if has_lists else self.allocate(rows), has_lists)

    def _slice(
        self,
        block: Block,
        rows: Iterator[RowFiles],
        files: Iterator[MediaFile],
        made: _Slice,
        most: float,
    ) -> Outcome:
        """Decode the next rows into `made` until it is full, and return it as an outcome."""
        row_errors = []
        for row in rows:
            if (failure := self._add(made, row, files)) is not None:
                row_errors.append(self._row_error(block, row.number, *failure))
                if row_errors[-1].policy.on_error == "raise":
                    break
            elif max(made.nbytes, made.fetched_bytes) >= most:
                break

        parents = np.array([row.number for row in made.rows], np.int64)
        kept = block if len(parents) == len(block) else block.take(parents)
        new, events = self.collect(made.results)
        if made.has_lists:
            new |= {n: [cells(out[n])[0] for out in made.outs] for n in self.allocate(0)}
            new = {name: regrouped(values, made.rows) for name, values in new.items()}
        new |= {n: a if kept is block else a[: len(parents)] for n, a in made.arrays.items()}
        new = {name: new[name] for name in self._written}
        new |= {_FETCHED + name: [row[name] for row in made.fetched] for name in self._hands_on}
        return Outcome(self.with_results(kept, new), parents, row_errors, events)

    def _add(self, made: _Slice, row: RowFiles, files: Iterator[MediaFile]) -> _Failure | None:
        """Decode a row into the slice, unless it is bad. Either way it takes all of its files."""
        fetched = {name: arrived(cell, files) for name, cell in row.others.items()}
        failure = _first_failure(fetched)
        if isinstance(row.cell, list) and (problem := self.list_problem()):
            failure = _Failure(MediaFile(None, ""), BadFile(problem))
        others = {name: _contents(cell) for name, cell in fetched.items()}
        results, outs, own, size = [], [], [], 0
        for number, known in enumerate(row.rows):
            file = next(files)
            if failure is not None:
                continue
            arrays, at = (self.allocate(1), 0) if made.has_lists else (made.arrays, len(made.rows))
            out = {name: array[at, ...] for name, array in arrays.items()}
            decoded = self._decoded(
                file.content, known._replace(files=others) if others else known, out
            )
            if isinstance(decoded, Exception):
                place = f"file {number + 1} of {len(row.rows)}" * known.in_list
                failure = _Failure(file._replace(name=file.name or place), decoded)
                continue
            results.append(decoded[0])
            outs.append(arrays)
            size += decoded[1]
            if self._hands_on:
                own.append(file)
        if failure is None:
            made.rows.append(row)
            made.results += results
            made.outs += outs
            made.nbytes += size
            if self._hands_on:
                fetched[self.column] = arrived(row.cell, iter(own))
                made.fetched.append({name: fetched[name] for name in self._hands_on})
                made.fetched_bytes += nbytes(list(made.fetched[-1].values()))
        return failure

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
        remedy = "" if self.policy.on_error == "raise" else _NOT_COVERED
        lost = self.row_error(block, row, file.blame(error), error)
        return replace(lost, policy=ErrorPolicy(remedy=remedy))


def _first_failure(fetched: Mapping[str, FileCell]) -> _Failure | None:
    for column, cell in fetched.items():
        for file in files_of(cell):
            if isinstance(file.content, Exception):
                return _Failure(file._replace(name=file.name or f"column {column!r}"), file.content)
    return None


def _contents(cell: FileCell) -> Any:
    return [file.content for file in cell] if isinstance(cell, list) else cell.content


class ReadBytes(MediaStep[bytes]):
    step = "read_bytes"

    def __init__(self, op: Op, column: str, into: str | None, options: MediaOptions) -> None:
        super().__init__(op, column, into, with_defaults(self.step, options, MEDIA))

    def decode(self, data: bytes, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        return data, len(data)
