"""`skip`: a pass without its first rows."""

from dataclasses import replace

from feedline.core.errors import check_int
from feedline.core.node import Node, Scope, Size, Step
from feedline.core.stream import Position, Stream, without_first


class Skip(Step):
    """Its positions are those of its input."""

    def __init__(self, source: Node, rows: int) -> None:
        super().__init__(source)
        self._rows = check_int("skip: n", rows, least=0)

    def describe(self) -> str:
        return f"skip({self._rows})"

    def open(self, scope: Scope, position: Position) -> Stream:
        scope = replace(scope, scatter=False)
        if position is not None:
            return self.input.open(scope, position)
        return from_row(self.input, scope, self._rows)

    def locate(self, scope: Scope, row: int) -> Position:
        return self.input.locate(replace(scope, scatter=False), row + self._rows)

    def count(self) -> int | None:
        rows = self.input.count()
        return None if rows is None else max(0, rows - self._rows)

    @property
    def size(self) -> Size:
        rows, row_bytes = self.input.size
        return Size(max(rows - self._rows, min(rows, 1)), row_bytes)


def from_row(node: Node, scope: Scope, row: int) -> Stream:
    """A pass from its row `row` on: by arithmetic if the node is counted, else by running it."""
    if not row or not node.counted:
        return without_first(node.open(scope, None), row)
    rows = node.count()
    return (
        iter(()) if rows is not None and row >= rows else node.open(scope, node.locate(scope, row))
    )
