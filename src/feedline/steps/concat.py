"""`concat`: one pipeline after another."""

from collections.abc import Mapping

from feedline.core.errors import ArgumentError
from feedline.core.node import Node, Scope
from feedline.core.stream import Position, Stream


class Concat(Node):
    """A position is `[which input, its position]`."""

    def __init__(self, inputs: Mapping[str, Node]) -> None:
        self.inputs = inputs
        for name, node in list(inputs.items())[:-1]:
            if node.endless:
                raise ArgumentError(f"concat: {name!r} never ends, so nothing can follow it.")

    def describe(self) -> str:
        return "concat"

    def open(self, scope: Scope, position: Position) -> Stream:
        first, start = position or (0, None)
        for index, (name, node) in list(enumerate(self.inputs.items()))[first:]:
            for span in node.open(scope.branch(name), start):
                yield span.within(index)
            start = None

    def locate(self, scope: Scope, row: int) -> Position:
        for index, (name, node) in enumerate(self.inputs.items()):
            rows = node.count()
            if rows is None or row < rows:
                return [index, node.locate(scope.branch(name), row)]
            row -= rows
        raise AssertionError("the row does not exist")

    def count(self) -> int | None:
        counts = [node.count() for node in self.inputs.values()]
        return None if None in counts else sum(filter(None, counts))
