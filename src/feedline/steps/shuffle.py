"""`shuffle`: tumbling windows, over sources that read their pieces in random order."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline.core.errors import check_int, warn
from feedline.core.node import WINDOW_BYTES, Node, Scope, Step
from feedline.core.order import derive, permutation
from feedline.core.rows import Rows
from feedline.core.stream import Position, Reader, Span, Stream, numbered

# These shape the order.
_FIRST_WINDOW = 1024
_ROW_OVERHEAD = 64

_USUAL_SEEDS = (42, 123, 1234, 1337)
"""In Hugging Face Datasets, the first argument of `shuffle` is the seed."""


class _Plan(NamedTuple):
    """Kept in the position, since a mix before the shuffle may have changed at a resume."""

    window: int
    first: int
    scatter: bool
    ordinal: int


class Shuffle(Step):
    """A position is `[plan, window's number, input position at its start, offset]`."""

    series = "shuffle"
    windowed = True

    def __init__(self, source: Node, window: int | None) -> None:
        super().__init__(source)
        self._window = None if window is None else check_int("window", window, least=1)
        if window in _USUAL_SEEDS:
            warn(f"shuffle({window}) holds {window} rows at a time. A seed goes to the Loader.")

    def describe(self) -> str:
        return f"shuffle({self._window or ''})"

    def window(self, share: float) -> int:
        row_bytes = self.input.size.row_bytes + _ROW_OVERHEAD
        return self._window or max(2, int(WINDOW_BYTES * share / row_bytes))

    def open(self, scope: Scope, position: Position) -> Stream:
        saved, number, start, offset = position or (self._plan(scope), 0, None, 0)
        plan = _Plan(*saved)
        reader = Reader(self.input.open(replace(scope, scatter=plan.scatter), start))
        key = scope.key("shuffle", plan.ordinal)
        while reader.available(1):
            size = min(plan.window, plan.first << min(number, 64))
            yield _shuffled(reader.take(size), key, plan, number).cut(offset)
            number, offset = number + 1, 0

    def locate(self, scope: Scope, row: int) -> Position:
        plan = self._plan(scope)
        number, offset, size = 0, row, plan.first
        while size < plan.window and offset >= size:
            number, offset, size = number + 1, offset - size, 2 * size
        if size >= plan.window:
            number, offset = number + offset // plan.window, offset % plan.window
        start = self.input.locate(replace(scope, scatter=plan.scatter), row - offset)
        return [list(plan), number, start, offset]

    def _plan(self, scope: Scope) -> _Plan:
        """What fits the window is permuted whole."""
        window = self.window(scope.share)
        scatter = bool(self.input.size.rows > window)
        first = min(window, _FIRST_WINDOW) if scatter and self.input.scatters else window
        return _Plan(window, first, scatter, self.ordinal("shuffle"))


def _shuffled(span: Span, key: int, plan: _Plan, number: int) -> Span:
    return numbered(_permuted(span.rows, derive(key, number)), list(plan), number, span.before(0))


def _permuted(rows: Rows, key: int) -> Rows:
    """Rows move only among the places of their own strand, so that strands still take turns."""
    order = permutation(key, len(rows))
    if rows.strand.any():
        grouped = order[np.argsort(rows.strand[order], kind="stable")]
        order[np.argsort(rows.strand, kind="stable")] = grouped
    return rows[order]
