"""`repeat`: several passes as one. Each has its own order and its own random numbers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from feedline.core.errors import ArgumentError, DataError, check_int
from feedline.core.node import Node, Scope, Size, Step
from feedline.core.stream import Position, Stream


class Repeat(Step):
    """A position is `[pass, input position]`."""

    def __init__(self, source: Node, times: int | None) -> None:
        super().__init__(source)
        self._times = None if times is None else check_int("times", times, least=0)
        if source.endless:
            raise ArgumentError("repeat: the pipeline never ends, so it cannot be repeated.")

    def describe(self) -> str:
        return f"repeat({'' if self._times is None else self._times})"

    def open(self, scope: Scope, position: Position) -> Stream:
        first, start = position or (0, None)
        series = self.series_in(scope)
        passes: Iterator[int] = count(first)
        for number in passes if self._times is None else range(first, self._times):
            rows = 0
            for span in self.input.open(replace(series, number=series.number + number), start):
                rows += len(span.rows)
                yield span.within(number)
            if not rows and start is None and self._times is None:
                raise DataError(f"{self.describe()}: the pipeline has no rows to go on with.")
            start = None

    def locate(self, scope: Scope, row: int) -> Position:
        if not (rows := self.input.count()):
            return None
        number, series = row // rows, self.series_in(scope)
        below = replace(series, number=series.number + number)
        return [number, self.input.locate(below, row % rows)]

    def series_in(self, scope: Scope) -> Scope:
        """The scope of the first pass."""
        if self._times is None:
            return scope.anew().branch("repeat")
        return replace(scope.branch("repeat"), number=scope.number * self._times)

    def count(self) -> int | None:
        rows = None if self._times is None else self.input.count()
        return None if rows is None else rows * (self._times or 0)

    @property
    def endless(self) -> bool:
        return self._times is None

    @property
    def size(self) -> Size:
        rows, row_bytes = self.input.size
        return Size(math.inf if self._times is None else rows * self._times, row_bytes)


class Passes(Repeat):
    """The passes that would have been the epochs, end to end, for `steps_per_epoch`."""

    def __init__(self, source: Node) -> None:
        super().__init__(source, None)

    def describe(self) -> str:
        return "steps_per_epoch"

    def series_in(self, scope: Scope) -> Scope:
        return scope
