"""What `resample` knows of rows: each one's weight and class, and the total weight of a class."""

import numbers
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.block import Block
from feedline.data.refs import RowRefs
from feedline.data.transform import ErrorPolicy, Identity, Outcome, Transform
from feedline.errors import DataError
from feedline.ops.keys import Keys, keys_in, take_columns

_MOST_CLASSES = 1_000_000


@dataclass(frozen=True)
class RowWeights:
    """The names of the columns that hold each row's weight and its class.

    Without `weights` each row weighs 1, and without `balance` all rows are of one class.
    """

    weights: str | None
    balance: str | None

    @property
    def columns(self) -> frozenset[str]:
        return frozenset(name for name in (self.weights, self.balance) if name is not None)

    def describe(self) -> str:
        given = (f"{name}={value}" for name, value in vars(self).items() if value is not None)
        return f"resample({', '.join(given)})"

    def weights_in(self, block: Block) -> NDArray[np.float64]:
        """Each row's weight, or NaN where its cell holds no number."""
        if self.weights is None:
            return np.ones(len(block))
        values = block.get_with_nulls(self.weights)
        array = column.dense(values)
        if array is not None and array.ndim == 1 and array.dtype.kind != "c":
            return array.astype(np.float64)
        return np.array(list(map(_number, column.cells(values))), np.float64)

    def classes_in(self, block: Block) -> Keys:
        if self.balance is None:
            return Keys([""], np.zeros(len(block), np.int64))
        return keys_in(block, self.balance)

    def of(self, rows: RowRefs) -> tuple[NDArray[np.float64], Keys]:
        weights, codes = np.empty(len(rows)), np.empty(len(rows), np.int64)
        classes: dict[Hashable, int] = {}
        for block, places in take_columns(rows, self.columns):
            distinct, own = self.classes_in(block)
            weights[places] = self.weights_in(block)
            codes[places] = np.array([classes.setdefault(k, len(classes)) for k in distinct])[own]
        return weights, Keys(list(classes), codes)


def _number(cell: object) -> float:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return float(cell) if isinstance(cell, numbers.Real | Decimal) else np.nan


class CheckWeights(Transform):
    """Checks weights and classes. It needs no other column, so those can be read after it."""

    name = "resample"
    one_to_one = False
    drops_only = hidden = reads_narrowly = True

    def __init__(self, row_weights: RowWeights, policy: ErrorPolicy) -> None:
        self._of, self.policy = row_weights, policy
        self.reads, self.writes = row_weights.columns, frozenset()

    def identity(self) -> Identity:
        return Identity("resample", vars(self._of) | self.policy.arguments, None)

    def apply(self, block: Block) -> Outcome:
        weights, (classes, codes) = self._of.weights_in(block), self._of.classes_in(block)
        bad_weight = ~(np.isfinite(weights) & (weights >= 0))
        bad_class = np.array([key is None or isinstance(key, tuple) for key in classes])[codes]

        def problem(row: int) -> str:
            if bad_weight[row]:
                name, rule = self._of.weights, "a finite number of at least 0"
            else:
                name, rule = self._of.balance, "one class"
            cell = block.slice(row, row + 1).rows()[0].get(str(name))
            return f"column {name!r} must hold {rule}, not {cell!r:.60}"

        return self.without(block, bad_weight | bad_class, problem)


class ClassTotals(NamedTuple):
    rows: int
    totals: dict[Hashable, float]
    """The total weight of each class."""
    heaviest: dict[Hashable, float]
    """The weight of the heaviest row in each class."""


def class_totals(row_weights: RowWeights, runs: Iterable[RowRefs]) -> ClassTotals:
    """Add up the weights. Float sums depend on their order, so all ranks need the same `runs`."""
    rows, totals, heaviest = 0, dict[Hashable, float](), dict[Hashable, float]()
    for run in runs:
        weights, (classes, codes) = row_weights.of(run)
        largest = np.zeros(len(classes))
        np.maximum.at(largest, codes, weights)
        sums = np.bincount(codes, weights, len(classes))
        for key, total, most in zip(classes, sums.tolist(), largest.tolist(), strict=True):
            totals[key] = totals.get(key, 0) + total
            heaviest[key] = max(heaviest.get(key, 0), most)
        rows += len(run)
        if len(totals) > _MOST_CLASSES:
            raise DataError(
                f"resample: column {row_weights.balance!r} has over {_MOST_CLASSES:,} values, so "
                "it cannot hold classes. For a column of numbers to draw by, pass weights=."
            )
    return ClassTotals(rows, totals, heaviest)
