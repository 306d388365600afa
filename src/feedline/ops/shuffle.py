"""`shuffle`: tumbling windows, over sources that read their fragments in random order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from feedline.data.stream import Position, Span, Stream, StreamReader, numbered
from feedline.data.transform import Identity
from feedline.errors import check_int, warn
from feedline.order.hashing import derive, permutation
from feedline.order.spec import ORDER_1, OrderSpec
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.plan.physical import Operator, Scope
from feedline.plan.read import sources_of

_SERIES = "shuffle"
_USUAL_SEEDS = (42, 123, 1234, 1337)
"""In Hugging Face Datasets, the first argument of `shuffle` is the seed."""


def shuffle(op: Op, window: int | None) -> Op:
    if window in _USUAL_SEEDS:
        warn(f"shuffle({window}) holds {window} rows at a time. A seed goes to the Loader.")
    return Shuffle(op, None if window is None else check_int("window", window, least=1))


class Windows(NamedTuple):
    """Kept in the position, in this order: a mix before the shuffle may change at a resume."""

    rows: int
    first: int
    scatter: bool
    ordinal: int


@dataclass(frozen=True, eq=False)
class Shuffle(UnaryOp):
    window: int | None

    def identity(self) -> Identity:
        return Identity("shuffle", {"window": self.window}, f"shuffle({self.window or ''})")

    def describe(self) -> str:
        return f"shuffle({self.window or ''})"

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=below.schema,
            pending=below.pending,
            endless=below.endless,
            counted=below.counted,
            grouped=below.grouped,
            fixed_order=False,
            fixed_rows=below.fixed_rows,
            scatters=below.scatters,
            windowed=True,
            input_order="random",
        )

    def count(self) -> int | None:
        return self.input.count()

    def size(self, order: OrderSpec) -> Size:
        return self.input.size(order)

    def series(self) -> Iterable[str]:
        return [_SERIES]

    def shuffled_bytes(self) -> Mapping[object, float]:
        rows, row_bytes = self.input.size(ORDER_1)
        nbytes = rows * (row_bytes + ORDER_1.row_overhead)
        return {each: min(nbytes, each.shuffled_bytes()) for each in sources_of(self)}

    def windows(self, order: OrderSpec, share: float) -> Windows:
        """What fits the window is permuted whole."""
        rows, row_bytes = self.input.size(order)
        fitting = max(2, int(order.window_bytes * share / (row_bytes + order.row_overhead)))
        window = self.window or fitting
        scatter = bool(rows > window)
        grows = scatter and self.input.properties.scatters
        first = min(window, order.first_window) if grows else window
        return Windows(window, first, scatter, self.input.ordinals[_SERIES])

    def lower(self) -> "ShuffleOperator":
        return ShuffleOperator(self)


class ShuffleOperator(Operator[Shuffle]):
    """A position is `[windows, window's number, input position at its start, offset]`."""

    def open(self, scope: Scope, position: Position) -> Stream:
        position = position or (self.op.windows(scope.order, scope.share), 0, None, 0)
        saved, number, start, offset = position
        windows = Windows(*saved)
        reader = StreamReader(self.input.open(replace(scope, scatter=windows.scatter), start))
        key = scope.key(scope.order.shuffle_key, windows.ordinal)
        while reader.available(1):
            size = min(windows.rows, windows.first << min(number, 64))
            yield _shuffled(reader.take(size), key, windows, number).cut(offset)
            number, offset = number + 1, 0

    def locate(self, scope: Scope, row: int) -> Position:
        windows = self.op.windows(scope.order, scope.share)
        number, offset, size = 0, row, windows.first
        while size < windows.rows and offset >= size:
            number, offset, size = number + 1, offset - size, 2 * size
        if size >= windows.rows:
            number, offset = number + offset // windows.rows, offset % windows.rows
        start = self.input.locate(replace(scope, scatter=windows.scatter), row - offset)
        return [list(windows), number, start, offset]


def _shuffled(span: Span, key: int, windows: Windows, number: int) -> Span:
    """Rows move only among the places of their own slot, so that slots still take turns."""
    rows = span.rows
    order = permutation(derive(key, number), len(rows))
    if rows.slot.any():
        grouped = order[np.argsort(rows.slot[order], kind="stable")]
        order[np.argsort(rows.slot, kind="stable")] = grouped
    return numbered(rows[order], list(windows), number, span.before(0))
