"""`concat`: one pipeline after another."""

from collections.abc import Mapping
from dataclasses import replace

from feedline.core.errors import ArgumentError
from feedline.core.node import Node, Scope
from feedline.core.stream import Position, Stream


class Concat(Node):
    """A position is `[which input, what earlier ones left for their next pass, its position]`."""

    def __init__(self, inputs: Mapping[str, Node]) -> None:
        self.inputs = inputs
        for name, node in list(inputs.items())[:-1]:
            if node.endless:
                raise ArgumentError(f"concat: {name!r} never ends, so nothing can follow it.")

    def describe(self) -> str:
        return "concat"

    def open(self, scope: Scope, position: Position) -> Stream:
        first, left, start = position or (0, {}, None)
        scope.carried.update(left)
        for index, (name, node) in list(enumerate(self.inputs.items()))[first:]:
            carried = dict(before := dict(scope.carried))
            for span in node.open(replace(scope.branch(name), carried=carried), start):
                yield span.within(index, left)
            left = left | {key: value for key, value in carried.items() if before.get(key) != value}
            scope.carried.update(left)
            start = None

    def locate(self, scope: Scope, row: int) -> Position:
        for index, (name, node) in enumerate(self.inputs.items()):
            rows = node.count()
            if rows is None or row < rows:
                return [index, {}, node.locate(scope.branch(name), row)]
            row -= rows
        raise AssertionError("the row does not exist")

    def count(self) -> int | None:
        counts = [node.count() for node in self.inputs.values()]
        return None if None in counts else sum(filter(None, counts))
