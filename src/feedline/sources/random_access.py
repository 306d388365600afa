"""The base class of sources that can fetch any row by its index.

They need no window to be shuffled: a shuffle permutes the indices of all their rows.
"""

import math
from abc import abstractmethod
from dataclasses import replace

import numpy as np

from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.schema import Projection
from feedline.data.stream import Position, Stream, numbered
from feedline.order.hashing import derive, permute
from feedline.order.spec import OrderSpec
from feedline.plan.physical import Scope
from feedline.plan.read import RowSource, Window

_SPAN_ROWS = 1 << 14


class RandomAccess(RowSource):
    """A source whose rows can be taken in any order. A position is `[row]`."""

    counted = scatters = True

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def all_rows(self, scope: Scope, projection: Projection) -> LazyBlock:
        """The rows of one pass, as a block that fetches them when they are taken."""

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        # All spans point into one block, so a task that has rows of several takes them in one call.
        lazy, length, order = self.all_rows(scope, projection), self.count(), scope.order
        blank = RowRefs.of(lazy, np.zeros(min(length, _SPAN_ROWS), int), self.pending)
        for start in range(position[0] if position else 0, length, _SPAN_ROWS):
            index = np.arange(start, min(start + _SPAN_ROWS, length))
            if scope.scatter:
                index = permute(derive(scope.pass_seed, order.rows_key), length, index, order)
            yield numbered(replace(blank[: len(index)], index=index), first=start)

    def locate(self, scope: Scope, row: int) -> Position:
        return [row]

    def shuffled_bytes(self) -> float:
        return 0

    def reach(self, order: OrderSpec, window: Window) -> float:
        return math.inf
