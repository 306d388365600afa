"""`split`: each row goes to one part, by a hash that depends on neither the seed nor the epoch."""

import math
import numbers
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from feedline.data import column
from feedline.data.block import Block
from feedline.data.schema import Projection
from feedline.data.transform import Identity, Outcome, Transform
from feedline.errors import ArgumentError, warn
from feedline.order.hashing import Hashes, derive, scramble
from feedline.order.spec import SPLIT_SERIES
from feedline.plan.apply import apply
from feedline.plan.logical import Op

_BITS = 53
_RANKING_COLUMNS = {"qid", "indices", "values"}
"""The columns of LibSVM ranking data. In other data, `qid` is often just a question's id."""


def split(op: Op, given: Iterable[float], by: str | None) -> list[Op]:
    fractions = list(given) if isinstance(given, Iterable) else [given]
    valid = all(isinstance(each, numbers.Real) and 0 <= float(each) <= 1 for each in fractions)
    if not valid or len(fractions) < 2 or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise ArgumentError(
            f"split needs two or more fractions that add up to 1, but got {fractions}."
        )
    if by is None and not op.properties.fixed_rows:
        raise ArgumentError(
            "split: these rows are put together anew in each epoch, so their content would move "
            "between the parts. Split before shuffling or mixing, and pack each part."
        )
    schema = op.properties.schema
    if by is None and _RANKING_COLUMNS.issubset(schema.names or schema.types):
        warn(
            "split: these rows belong to ranking queries, which a split by row cuts in two, so "
            'that each part is scored on queries that another has. Pass by="qid".'
        )
    edges = [0, *(round(edge * 2**_BITS) for edge in accumulate(fractions[:-1])), 2**_BITS]
    return [apply(op, SplitPart(low, high, by)) for low, high in pairwise(edges)]


class SplitPart(Transform):
    """Keeps the rows whose hash lies from `low` up to `high`."""

    one_to_one = False
    drops_only = True
    writes: Projection = frozenset()
    series = SPLIT_SERIES  # So that splitting a part again does not see the same hash.

    def __init__(self, low: int, high: int, by: str | None) -> None:
        self.name = f"split({low / 2**_BITS:.4g} to {high / 2**_BITS:.4g}{f', by {by}' * bool(by)})"
        self.low, self.high, self.by = low, high, by
        self.reads = frozenset(() if by is None else (by,))

    @property
    def share(self) -> float:
        return (self.high - self.low) / 2.0**_BITS

    def identity(self) -> Identity:
        low, high, by = self.low / 2**_BITS, self.high / 2**_BITS, self.by
        signature = f"split({low:.9g} to {high:.9g}{'' if by is None else f', by {by}'})"
        return Identity("split", {"low": self.low, "high": self.high, "by": by}, signature)

    def apply(self, block: Block) -> Outcome:
        keys = block.origins.keys if self.by is None else _keys(block.get_with_nulls(self.by))
        point = scramble(derive(SPLIT_SERIES, self.ordinal), keys) >> np.uint64(64 - _BITS)
        kept = np.flatnonzero((self.low <= point) & (point < self.high))
        return Outcome(block.take(kept), kept)


def _keys(values: column.Column) -> Hashes:
    """Equal values get equal keys, whatever type of column holds them."""
    array = column.dense(values)
    if array is not None and array.ndim == 1 and array.dtype.kind in "iu":
        return array.astype(np.uint64)
    return np.array([_key(cell) for cell in column.cells(values)], np.uint64)


def _key(value: Any) -> int:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value) % 2**64
    return derive(str(value))
