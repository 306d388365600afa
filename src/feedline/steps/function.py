"""`map`, `filter` and `flat_map`: a user's function, called for each row."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from feedline.core.block import Block, columns_of
from feedline.core.errors import ArgumentError
from feedline.core.order import Indices, derive, ramps
from feedline.core.process import seed_global_generators
from feedline.core.transform import Fault, Outcome, Policy, Transform

_KEEP_GOING = 'Pass on_error="skip" to leave such rows out.'


def step_name(step: str, function: Any) -> str:
    if not callable(function):
        raise ArgumentError(f"{step} takes a function, but got {function!r:.60}.")
    while isinstance(function, functools.partial):
        function = function.func
    return f"{step}({getattr(function, '__name__', type(function).__name__)})"


class _WrongResult(Exception):
    """The function is at fault and not the row, so no `on_error` forgives it."""


class RowFunction(Transform):
    step: str

    def __init__(
        self, function: Callable[..., Any], *, rng: bool, on_error: Any, max_errors: int | None
    ) -> None:
        self.name = step_name(self.step, function)
        self._function, self._rng = function, rng
        self.series = "random" if rng else "function"
        allowed = ("raise", "skip", "mask") if self.step == "map" else ("raise", "skip")
        self.policy = Policy.checked(on_error, max_errors, allowed, _KEEP_GOING)
        self.one_to_one = self.step == "map" and on_error != "skip"

    @abstractmethod
    def check(self, result: Any) -> Any:
        """What to keep of the function's result."""

    @abstractmethod
    def collect(self, block: Block, good: Indices, results: list[Any]) -> Outcome: ...

    def apply(self, block: Block) -> Outcome:
        seeds = block.origins.seeds(derive(str(self.series), self.ordinal)).tolist()
        good, results = [], []
        faults: list[Fault] = []
        for index, (row, seed) in enumerate(zip(block.rows(), seeds, strict=True)):
            seed_global_generators(seed)
            arguments = (row, np.random.Generator(np.random.PCG64(seed))) if self._rng else (row,)
            try:
                results.append(self.check(self._function(*arguments)))
                good.append(index)
            except _WrongResult as wrong:
                faults.append(
                    Fault(index, block.origins.place(index), self.name, str(wrong), Policy())
                )
                break
            except Exception as error:
                faults.append(self.fault(block, index, f"{type(error).__name__}: {error}", error))
                if self.policy.on_error == "raise":
                    break
        outcome = self.collect(block, np.array(good, np.int64), results)
        return Outcome(outcome.block, outcome.parents, faults, outcome.tally)


def _row(result: Any) -> Mapping[str, Any]:
    if not isinstance(result, Mapping):
        hint = " Return the row, or drop rows with filter." if result is None else ""
        raise _WrongResult(f"a row must be a dict, but the function gave {result!r:.60}.{hint}")
    return dict(result)  # The function may fill the same dict again for the next row.


class Map(RowFunction):
    step = "map"

    def check(self, result: Any) -> Any:
        return _row(result)

    def collect(self, block: Block, good: Indices, results: list[Any]) -> Outcome:
        return Outcome(Block(columns_of(results), block.origins[good]), good)


class Filter(RowFunction):
    step = "filter"
    drops_only = True

    def check(self, result: Any) -> Any:
        return bool(result)

    def collect(self, block: Block, good: Indices, results: list[Any]) -> Outcome:
        kept = good[np.array(results, bool)]
        return Outcome(block.take(kept), kept, tally={"filtered": len(good) - len(kept)})


class FlatMap(RowFunction):
    step = "flat_map"

    def check(self, result: Any) -> Any:
        if isinstance(result, Mapping | str) or not isinstance(result, Iterable):
            raise _WrongResult(f"the function must give a list of rows, but it gave {result!r:.60}")
        return [_row(row) for row in result]

    def collect(self, block: Block, good: Indices, results: list[Any]) -> Outcome:
        lengths = np.array([len(rows) for rows in results], np.int64)
        parents = np.repeat(good, lengths)
        columns = columns_of([row for rows in results for row in rows])
        return Outcome(Block(columns, block.origins.children(parents, ramps(lengths))), parents)
