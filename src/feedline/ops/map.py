"""`map`, `filter` and `flat_map`: a user's function, called for each row."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from feedline.data import column
from feedline.data.block import SPARSE, Block, Row, columns_of
from feedline.data.origin import Origins
from feedline.data.transform import (
    SKIP_REMEDY,
    SLICE_BYTES,
    ErrorPolicy,
    Identity,
    Outcome,
    RowError,
    Transform,
)
from feedline.data.views import ViewCopier
from feedline.errors import ArgumentError, check_columns, listed
from feedline.order.hashing import Hashes, derive
from feedline.order.indices import Indices, ramps
from feedline.order.spec import FUNCTION_SERIES, RANDOM_SERIES
from feedline.runtime import task
from feedline.runtime.task import UserCall, seed_global_generators, stopping, watched

_ROWS_BETWEEN_CHECKS = 8


def step_name(step: str, function: Any) -> str:
    """The step's name in messages, such as `map(clean)`. It refuses what cannot be called."""
    if not callable(function):
        raise ArgumentError(f"{step} takes a function, but got {function!r:.60}.")
    while isinstance(function, functools.partial):
        function = function.func
    return f"{step}({getattr(function, '__name__', type(function).__name__)})"


class WrongResult(Exception):
    """A function returned the wrong kind of value. No row is at fault, so `on_error` is ignored."""


class RowFunction(Transform):
    """Calls the user's function on each row. Subclasses say what becomes of the results."""

    step: str
    calls_user = True
    check: Callable[[Any], Any]
    """Checks one result of the function, and returns what to keep of it."""

    def __init__(
        self, function: Callable[..., Any], *, rng: bool, on_error: Any, max_errors: int | None
    ) -> None:
        self.name = step_name(self.step, function)
        self._function, self._rng = function, rng
        self.series = RANDOM_SERIES if rng else FUNCTION_SERIES
        allowed = ("raise", "skip", "mask") if self.step == "map" else ("raise", "skip")
        self.policy = ErrorPolicy.checked(on_error, max_errors, allowed, SKIP_REMEDY)
        self.one_to_one = self.step == "map" and on_error != "skip"

    def identity(self) -> Identity:
        arguments = {"fn": self._function, "rng": self._rng, **self.policy.arguments}
        return Identity(self.step, arguments, None)

    @property
    def code(self) -> Hashable:
        function = getattr(self._function, "func", self._function)  # Of a `partial`.
        return getattr(function, "__code__", self)

    def seeds(self, origins: Origins) -> Hashes:
        return origins.seeds(derive(str(self.series), self.ordinal))

    @abstractmethod
    def collect(self, block: Block, good: Indices, results: list[Any]) -> Outcome:
        """The outcome, from the `results` of the rows `good`, on which the function worked."""

    def apply(self, block: Block) -> Outcome:
        (outcome,) = self._slices(block, math.inf)
        return outcome

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        return self._slices(block, math.inf if self.drops_only else SLICE_BYTES)

    def _slices(self, block: Block, max_bytes: float) -> Iterator[Outcome]:
        rows = enumerate(zip(block.rows(), self.seeds(block.origins).tolist(), strict=True))
        more = True
        while more:
            with watched(UserCall(self.label, block.origins.place)) as call:
                outcome, more = self._slice(block, rows, call, max_bytes)
            yield outcome
            del outcome  # It must be gone before the next is made.

    def _slice(
        self, block: Block, rows: Iterator[tuple[int, tuple[Row, int]]], call: UserCall, room: float
    ) -> tuple[Outcome, bool]:
        """The outcome of the next rows, up to `room` bytes of results, and whether more follow."""
        good, results, more = [], [], False
        errors: list[RowError] = []
        function, check, copied = self._function, self.check, ViewCopier().copied
        stopped, seeding = stopping.get(), task.owns_generators
        for index, (row, seed) in rows:
            call.row = index
            if stopped is not None and stopped.is_set():
                raise CancelledError
            if seeding:
                seed_global_generators(seed)
            try:
                if self._rng:
                    rng = np.random.Generator(np.random.PCG64(seed))
                    results.append(copied(check(function(row, rng))))
                else:
                    results.append(copied(check(function(row))))
                good.append(index)
            except WrongResult as wrong:
                row_error = self.row_error(block, index, str(wrong))
                errors.append(replace(row_error, policy=ErrorPolicy()))
                break
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                errors.append(self.row_error(block, index, reason, error))
                if self.policy.on_error == "raise":
                    break
                continue
            if not len(results) % _ROWS_BETWEEN_CHECKS:
                if room < math.inf:
                    room -= self.nbytes(results[-_ROWS_BETWEEN_CHECKS:])
                if more := room <= 0 and index + 1 < len(block):
                    break
        outcome = self.collect(block, np.array(good, np.int64), results)
        return replace(outcome, row_errors=errors), more

    def nbytes(self, results: list[Any]) -> int:
        return column.rows_bytes(results)


def _row(result: Any) -> Mapping[str, Any]:
    if type(result) is not dict and not isinstance(result, Mapping):
        hint = " Return the row, or drop rows with filter." if result is None else ""
        raise WrongResult(f"a row must be a dict, but the function gave {result!r:.60}.{hint}")
    return dict(result)  # The function may fill the same dict again for the next row.


class Map(RowFunction):
    step = "map"

    check = staticmethod(_row)

    def collect(self, block: Block, good: Indices, results: list[Any]) -> Outcome:
        return Outcome(Block(columns_of(results), block.origins[good]), good)


class MapColumns(Map):
    """A `map` that names the columns it writes, so it can be deferred past filters on others."""

    writes: frozenset[str]

    def __init__(self, function: Callable[..., Any], writes: Any, **options: Any) -> None:
        super().__init__(function, **options)
        names = list(writes) if isinstance(writes, list | tuple | set | frozenset) else [writes]
        check_columns(self.name, names, None)
        self.writes, self._given = frozenset(names), function
        self._function = functools.partial(_written, function, self.writes)

    def collect(self, block: Block, good: Indices, results: list[Any]) -> Outcome:
        """The other columns are taken from the input block, so they keep their types."""
        new = super().collect(block, good, results).block
        kept = block if len(good) == len(block) else block.take(good)
        data = kept.columns_with({name: new.get(name) for name in sorted(self.writes)})
        if SPARSE in data:  # An absent cell does not remove what is there.
            data[SPARSE] = [
                {
                    name: cell
                    for name, cell in rare.items()
                    if name in given or name not in self.writes
                }
                for rare, given in zip(data[SPARSE], results, strict=True)
            ]
        return Outcome(Block(data, new.origins), good)

    def identity(self) -> Identity:
        arguments = {"fn": self._given, "writes": sorted(self.writes)}
        return Identity(self.step, {**super().identity().arguments, **arguments}, None)

    @property
    def code(self) -> Hashable:
        return getattr(self._given, "__code__", self)


def _written(function: Callable[..., Any], writes: frozenset[str], row: Row, *rng: Any) -> Row:
    """Call the function, check that it changed only the columns `writes`, and return those."""
    result = _row(function(dict(row), *rng))
    for name, cell in result.items():
        if name not in writes and (name not in row or cell is not row[name]):
            raise WrongResult(
                f"the function gave a new {name!r}, but writes names only {listed(sorted(writes))}"
                ". Add it there"
            )
    return {name: cell for name, cell in result.items() if name in writes}


class Filter(RowFunction):
    step = "filter"
    drops_only = True

    check = staticmethod(bool)

    def collect(self, block: Block, good: Indices, results: list[Any]) -> Outcome:
        kept = good[np.array(results, bool)]
        return Outcome(block.take(kept), kept, events={"filtered": len(good) - len(kept)})


class FlatMap(RowFunction):
    step = "flat_map"

    def check(self, result: Any) -> Any:
        if type(result) is not list and (
            isinstance(result, Mapping | str) or not isinstance(result, Iterable)
        ):
            raise WrongResult(f"the function must give a list of rows, but it gave {result!r:.60}")
        return list(map(_row, result))

    def nbytes(self, results: list[Any]) -> int:
        return column.rows_bytes(chain.from_iterable(results))

    def collect(self, block: Block, good: Indices, results: list[Any]) -> Outcome:
        lengths = np.array([len(rows) for rows in results], np.int64)
        parents = np.repeat(good, lengths)
        columns = columns_of([row for rows in results for row in rows])
        return Outcome(Block(columns, block.origins.children(parents, ramps(lengths))), parents)
