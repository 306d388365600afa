"""A pass, divided among ranks that need not take equal steps.

Without that promise nothing has to be shared work. So the cut goes as near to the sources as it
can without changing a row, and a rank reads, filters and maps its own share only.
"""

from dataclasses import replace

import numpy as np

from feedline.core.node import Node, Scope, Step
from feedline.core.stream import Position, Stream, numbered
from feedline.steps.apply import Transforms
from feedline.steps.concat import Concat
from feedline.steps.map_batches import Runs
from feedline.steps.shuffle import Shuffle
from feedline.steps.skip import from_row

_STRIPE_ROWS = 256
_PIECES_A_RANK = 4


def share_of(node: Node, rank: int, world_size: int) -> Node:
    """All ranks' shares together hold each row of the pass once."""
    if world_size == 1:
        return node
    if _countable(node):
        return _Stretch(node, rank, world_size)
    if isinstance(node, Runs):
        kind = _Stretch if _countable(node.input) else _Stripes
        return node.over({"": kind(node.input, rank, world_size, node.unit)})
    if isinstance(node, Transforms | Shuffle | Concat):
        return node.over({k: share_of(each, rank, world_size) for k, each in node.inputs.items()})
    pieces = 0 if node.inputs else node.pieces
    if pieces and (pieces % world_size == 0 or pieces >= _PIECES_A_RANK * world_size):
        return _Hand(node, rank, world_size)
    return _Stripes(node, rank, world_size)


def _countable(node: Node) -> bool:
    return node.counted and node.count() is not None


class _Share(Step):
    """It is run once, from the start. Runs of `unit` rows stay together."""

    counted = False

    def __init__(self, source: Node, rank: int, world_size: int, unit: int = 1) -> None:
        super().__init__(source)
        self.rank, self.world_size, self.unit = rank, world_size, unit

    def describe(self) -> str:
        return f"share {self.rank} of {self.world_size}"

    def count(self) -> None:
        return None


class _Stretch(_Share):
    """Consecutive rows, found by arithmetic."""

    def open(self, scope: Scope, position: Position) -> Stream:
        runs = -(-(self.input.count() or 0) // self.unit)
        start, stop = (runs * r // self.world_size * self.unit for r in (self.rank, self.rank + 1))
        spans = from_row(self.input, scope, start)
        while start < stop and (span := next(spans, None)) is not None:
            yield span.cut(0, stop - start)
            start += len(span.rows)


class _Hand(_Share):
    """Whole pieces of a source that cannot be entered at a row."""

    def open(self, scope: Scope, position: Position) -> Stream:
        return self.input.open(replace(scope, hand=(self.rank, self.world_size)), None)


class _Stripes(_Share):
    """The last resort: every rank runs the input, and keeps some of its rows."""

    def open(self, scope: Scope, position: Position) -> Stream:
        row, width = 0, -(-_STRIPE_ROWS // self.unit) * self.unit
        for span in self.input.open(scope, None):
            stripes = np.arange(row, row := row + len(span.rows)) // width
            yield numbered(span.rows[np.flatnonzero(stripes % self.world_size == self.rank)])
