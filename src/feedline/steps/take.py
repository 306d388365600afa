"""`take`: the first rows of a pass."""

from dataclasses import replace

from feedline.core.errors import check_int
from feedline.core.node import Node, Scope, Size, Step
from feedline.core.stream import Position, Stream


class Take(Step):
    """A position is `[rows taken, input position]`."""

    endless = False

    def __init__(self, source: Node, rows: int) -> None:
        super().__init__(source)
        self._rows = check_int("take: n", rows, least=0)

    def describe(self) -> str:
        return f"take({self._rows})"

    def open(self, scope: Scope, position: Position) -> Stream:
        taken, start = position or (0, None)
        spans = self.input.open(_below(scope), start)
        while taken < self._rows and (span := next(spans, None)) is not None:
            yield span.cut(0, self._rows - taken).counting(taken)
            taken += len(span.rows)

    def locate(self, scope: Scope, row: int) -> Position:
        return [row, self.input.locate(_below(scope), row)]

    def count(self) -> int | None:
        if self.input.endless:
            return self._rows
        rows = self.input.count()
        return None if rows is None else min(rows, self._rows)

    @property
    def size(self) -> Size:
        rows, row_bytes = self.input.size
        return Size(min(rows, self._rows), row_bytes)


def _below(scope: Scope) -> Scope:
    # The input's pass is left unfinished, so its next pass has nothing to carry on from.
    return replace(scope.anew(), scatter=False)
