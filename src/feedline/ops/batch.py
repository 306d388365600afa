"""`batch_by_length`: groups of rows of similar length, each of which becomes one batch."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.block import Block
from feedline.data.refs import Groups, RowRefs
from feedline.data.schema import Projection
from feedline.data.stream import Position, Stream, StreamReader, numbered
from feedline.data.transform import Identity, Outcome, Transform
from feedline.errors import ArgumentError, check_choice, check_int
from feedline.ops.keys import take_columns
from feedline.order.hashing import derive, permutation
from feedline.order.spec import OrderSpec
from feedline.plan.apply import apply
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.plan.physical import Operator, Scope


def batch_by_length(op: Op, name: str, max_total: float, too_long: str, window: int | None) -> Op:
    if isinstance(max_total, bool) or not isinstance(max_total, int | float) or not max_total > 0:
        raise ArgumentError(f"max_total must be a positive number, but it is {max_total!r}.")
    check_choice("too_long", too_long, ("raise", "skip"))
    if window is not None:
        check_int("window", window, least=1)
    return ByLength(apply(op, _Measure(name, max_total, too_long)), name, max_total, window)


@dataclass(eq=False)
class _Measure(Transform):
    """Checks each row's length. It needs only one column, so decoding can wait until after it."""

    column: str
    limit: float
    too_long: str

    name = "batch_by_length"
    one_to_one = False
    drops_only = hidden = True

    def __post_init__(self) -> None:
        self.reads: Projection = frozenset([self.column])
        self.writes: Projection = frozenset()

    def identity(self) -> Identity:
        arguments = {"column": self.column, "max_total": self.limit, "too_long": self.too_long}
        return Identity("batch_by_length", arguments, None)

    def apply(self, block: Block) -> Outcome:
        lengths = _lengths(block, self.column)
        long = lengths > self.limit
        bad = ~(lengths >= 0) | (long & (self.too_long == "raise"))
        if not bad.any():
            kept = np.flatnonzero(~long)
            return Outcome(block.take(kept), kept, events={"skipped": int(long.sum())})
        row = int(bad.argmax())
        if long[row]:
            problem = f"has the length {lengths[row]:,g}, but max_total is {self.limit:,g}"
            problem += '. Raise that, or pass too_long="skip"'
        else:
            cell = block.slice(row, row + 1).rows()[0].get(self.column)
            problem = f"must hold a sequence, or a number of at least 0, not {cell!r:.60}"
        return self.stop_at(block, row, f"column {self.column!r} {problem}")


def lengths_of(rows: RowRefs, name: str) -> NDArray[np.float64]:
    """The length of each row's cell, for rows that have been read. No other column is copied."""
    lengths = np.empty(len(rows))
    for block, places in take_columns(rows, frozenset([name])):
        lengths[places] = _lengths(block, name)
    return lengths


def _lengths(block: Block, name: str) -> NDArray[np.float64]:
    """Each cell's length, or NaN if it has none. An array's length is that of its last axis."""
    values = block.get_with_nulls(name)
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


@dataclass(frozen=True, eq=False)
class Grouping(UnaryOp):
    """An operation whose rows are groups of its input's rows. Each group becomes one batch."""

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=below.schema,
            pending=below.pending,
            endless=below.endless,
            counted=False,
            grouped=True,
            fixed_order=False,
            fixed_rows=False,
            scatters=below.scatters,
            windowed=True,
            input_order="fixed",
        )

    def count(self) -> None:
        return None


@dataclass(frozen=True, eq=False)
class ByLength(Grouping):
    column: str
    max_total: float
    window: int | None

    def identity(self) -> Identity:
        arguments = {"column": self.column, "max_total": self.max_total, "window": self.window}
        signature = f"batch_by_length({self.column}, {self.max_total:g})"
        return Identity("batch_by_length", arguments, signature)

    def describe(self) -> str:
        return f"batch_by_length({self.column}, {self.max_total:g})"

    def size(self, order: OrderSpec) -> Size:
        rows, row_bytes = self.input.size(order)
        return Size(rows, row_bytes * order.group_rows)

    def lower(self) -> "ByLengthOperator":
        return ByLengthOperator(self)


class ByLengthOperator(Operator[ByLength]):
    """Sorts a window by length, cuts it into groups, and gives those in random order.

    A position is `[window size, window's number, input position at its start, offset]`.
    """

    input_at, offset_at = 2, 3

    def open(self, scope: Scope, position: Position) -> Stream:
        order = scope.order
        row_bytes = self.op.input.size(order).row_bytes
        affordable = max(2, int(order.window_bytes * scope.share / row_bytes))
        usual = self.op.window or min(order.length_window, affordable)
        window, number, start, offset = position or (usual, 0, None, 0)
        reader, key = StreamReader(self.input.open(scope, start)), scope.key(order.groups_key)
        while reader.available(1):
            span = reader.take(min(window, order.first_length_window << min(number, 64)))
            groups = self._groups(span.rows)
            rows = RowRefs.of(groups, permutation(derive(key, number), len(groups.edges) - 1))
            yield numbered(rows, window, number, span.before(0)).cut(offset)
            number, offset = number + 1, 0

    def _groups(self, rows: RowRefs) -> Groups:
        lengths = lengths_of(rows, self.op.column)
        order = np.argsort(-lengths, kind="stable")
        edges = [0]
        while edges[-1] < len(rows):
            longest = lengths[order[edges[-1]]]
            fit = int(min(self.op.max_total // longest, len(rows))) if longest else len(rows)
            edges.append(min(edges[-1] + fit, len(rows)))
        return Groups(rows[order], np.array(edges))
