"""`batch_by_length`: groups of rows of similar length, each of which becomes one batch."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.core import column
from feedline.core.block import Block
from feedline.core.errors import ArgumentError, check_choice, check_int
from feedline.core.node import WINDOW_BYTES, Node, Scope, Size, Step
from feedline.core.order import derive, permutation
from feedline.core.rows import Groups, Rows
from feedline.core.stream import Position, Reader, Stream, numbered
from feedline.core.transform import Names, Outcome, Transform
from feedline.steps.apply import apply

# These shape the order.
_WINDOW_ROWS = 8192
_FIRST_WINDOW = 1024


def batch_by_length(
    node: Node, name: str, max_total: float, too_long: str, window: int | None
) -> Node:
    if isinstance(max_total, bool) or not isinstance(max_total, int | float) or not max_total > 0:
        raise ArgumentError(f"max_total must be a positive number, but it is {max_total!r}.")
    check_choice("too_long", too_long, ("raise", "skip"))
    if window is not None:
        check_int("window", window, least=1)
    return ByLength(apply(node, _Measure(name, max_total, too_long)), name, max_total, window)


@dataclass(eq=False)
class _Measure(Transform):
    """Checks the lengths. It needs one column only, so decoding can wait until after it."""

    column: str
    limit: float
    too_long: str

    name = "batch_by_length"
    one_to_one = False
    drops_only = hidden = True

    def __post_init__(self) -> None:
        self.reads: Names = frozenset([self.column])
        self.writes: Names = frozenset()

    def apply(self, block: Block) -> Outcome:
        lengths = _lengths(block, self.column)
        long = lengths > self.limit
        bad = ~(lengths >= 0) | (long & (self.too_long == "raise"))
        if not bad.any():
            kept = np.flatnonzero(~long)
            return Outcome(block.take(kept), kept, tally={"skipped": int(long.sum())})
        row = int(bad.argmax())
        if long[row]:
            problem = f"has the length {lengths[row]:,g}, but max_total is {self.limit:,g}"
            problem += '. Raise that, or pass too_long="skip"'
        else:
            cell = block.slice(row, row + 1).rows()[0].get(self.column)
            problem = f"must hold a sequence, or a number of at least 0, not {cell!r:.60}"
        return self.stop_at(block, row, f"column {self.column!r} {problem}")


def _lengths(block: Block, name: str) -> NDArray[np.float64]:
    """NaN where a cell has no length. That of an array with channels is its last axis."""
    values = block.select([name]).columns[name]
    if isinstance(values, pa.Array) and column.is_list(values.type):
        values = pc.list_value_length(values)
    if isinstance(values, pa.Array) and column.is_number(values.type):
        return np.asarray(values.to_numpy(zero_copy_only=False), np.float64)
    return np.array(list(map(_length, column.cells(values))), np.float64)


def _length(cell: object) -> float:
    if isinstance(cell, int | float | np.number):
        return float(cell)
    if shape := getattr(cell, "shape", None):
        return float(shape[-1])
    return len(cell) if isinstance(cell, list | tuple | str | bytes) else np.nan


class ByLength(Step):
    """Each of its rows is a group. A position is as that of a shuffle."""

    counted = False
    windowed = grouped = True
    series = "group"

    def __init__(self, source: Node, name: str, limit: float, window: int | None) -> None:
        super().__init__(source)
        self._column, self._limit, self._window = name, limit, window

    def describe(self) -> str:
        return f"batch_by_length({self._column}, {self._limit:g})"

    def count(self) -> None:
        return None

    @property
    def size(self) -> Size:
        rows, row_bytes = self.input.size
        return Size(rows, row_bytes * 16)  # A guess at a group's rows, for a later shuffle.

    @property
    def fixed_rows(self) -> bool:
        return False

    def open(self, scope: Scope, position: Position) -> Stream:
        affordable = max(2, int(WINDOW_BYTES * scope.share / self.input.size.row_bytes))
        usual = self._window or min(_WINDOW_ROWS, affordable)
        window, number, start, offset = position or (usual, 0, None, 0)
        reader = Reader(self.input.open(replace(scope, scatter=False), start))
        while reader.available(1):
            span = reader.take(min(window, _FIRST_WINDOW << min(number, 64)))
            groups = self._groups(span.rows)
            order = permutation(derive(scope.key("groups"), number), len(groups.edges) - 1)
            yield numbered(Rows.of(groups, order), window, number, span.before(0)).cut(offset)
            number, offset = number + 1, 0

    def _groups(self, rows: Rows) -> Groups:
        lengths = np.empty(len(rows))
        for part, places in rows.by_part():
            block = part.cargo.take(np.arange(rows.index[places].max() + 1))
            lengths[places] = _lengths(block, self._column)[rows.index[places]]
        order = np.argsort(-lengths, kind="stable")
        edges = [0]
        while edges[-1] < len(rows):
            longest = lengths[order[edges[-1]]]
            fit = int(min(self._limit // longest, len(rows))) if longest else len(rows)
            edges.append(min(edges[-1] + fit, len(rows)))
        return Groups(rows[order], np.array(edges))
