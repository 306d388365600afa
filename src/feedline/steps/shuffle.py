"""`shuffle`: tumbling windows, over sources that read their pieces in random order."""

from dataclasses import replace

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


class Shuffle(Step):
    """A position is `[full window, window's number, input position at its start, offset]`."""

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
        window, number, start, offset = position or (self.window(scope.share), 0, None, 0)
        below, first = self._plan(scope, window)
        reader = Reader(self.input.open(below, start))
        key = scope.key("shuffle", self.ordinal("shuffle"))
        while reader.available(1):
            size = min(window, first << min(number, 64))
            yield _shuffled(reader.take(size), key, window, number).cut(offset)
            number, offset = number + 1, 0

    def locate(self, scope: Scope, row: int) -> Position:
        window = self.window(scope.share)
        below, size = self._plan(scope, window)
        number, offset = 0, row
        while size < window and offset >= size:
            number, offset, size = number + 1, offset - size, 2 * size
        if size >= window:
            number, offset = number + offset // window, offset % window
        return [window, number, self.input.locate(below, row - offset), offset]

    def _plan(self, scope: Scope, window: int) -> tuple[Scope, int]:
        """The input's scope, and the first window's size. What fits is permuted whole."""
        fits = self.input.size.rows <= window
        gradual = not fits and self.input.scatters
        return replace(scope, scatter=not fits), min(window, _FIRST_WINDOW) if gradual else window


def _shuffled(span: Span, key: int, window: int, number: int) -> Span:
    return numbered(_permuted(span.rows, derive(key, number)), window, number, span.before(0))


def _permuted(rows: Rows, key: int) -> Rows:
    """Rows move only among the places of their own strand, so that strands still take turns."""
    order = permutation(key, len(rows))
    if rows.strand.any():
        grouped = order[np.argsort(rows.strand[order], kind="stable")]
        order[np.argsort(rows.strand, kind="stable")] = grouped
    return rows[order]
