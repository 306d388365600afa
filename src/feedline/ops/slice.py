"""`take`, `skip` and `repeat`: a part of a pass, or several passes as one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from typing import Any

from feedline.data.stream import Before, Position, Span, Stream, StreamReader
from feedline.data.totals import Total, Totals, added, restored, stored
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, DataError, check_int
from feedline.order.spec import OrderSpec
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.plan.physical import Operator, Scope
from feedline.runtime.task import check_still_wanted

_PASSES_ADDED = 64
"""A seek adds up the totals of this many passes, and assumes that later ones are like the last."""
_EMPTY_PASSES = 4
"""After this many empty passes in a row, a lane checks that the pipeline has rows at all."""
_EMPTY_ROTATIONS = 32
"""A lane gives up after this many empty passes for each lane that there is. Shards rotate, so even
a single row reaches a lane about once in as many passes as there are lanes."""


@dataclass(frozen=True, eq=False)
class Take(UnaryOp):
    n: int

    def identity(self) -> Identity:
        return Identity("take", {"n": self.n}, f"take({self.n})")

    def describe(self) -> str:
        return f"take({self.n})"

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=below.schema,
            pending=below.pending,
            endless=False,
            counted=below.counted,
            grouped=below.grouped,
            fixed_order=below.fixed_order,
            fixed_rows=below.fixed_rows,
            scatters=below.scatters,
            windowed=False,
            input_order="fixed",
        )

    def count(self) -> int | None:
        if self.input.properties.endless:
            return self.n
        rows = self.input.count()
        return None if rows is None else min(rows, self.n)

    def size(self, order: OrderSpec) -> Size:
        rows, row_bytes = self.input.size(order)
        return Size(min(rows, self.n), row_bytes)

    def lower(self) -> "TakeOperator":
        return TakeOperator(self)


class TakeOperator(Operator[Take]):
    """A position is `[rows taken, input position]`.

    The input's pass is left unfinished, so its next pass has nothing to carry on from.
    """

    input_at = 1

    def open(self, scope: Scope, position: Position) -> Stream:
        taken, start = position or (0, None)
        spans, rest = self.input.open(scope.anew(), start), []
        while taken < self.op.n and (span := next(spans, None)) is not None:
            used = min(len(span.rows), self.op.n - taken)
            yield span.cut(0, used).counting(taken)
            taken, rest = taken + used, [span.cut(used)]
        if scope.totals is not None and (following := StreamReader(chain(rest, spans))).fill(1):
            scope.leave(self.input.totals(following.look(1).before(0)))

    def locate(self, scope: Scope, row: int) -> Position:
        return [row, self.input.locate(scope.anew(), row)]


@dataclass(frozen=True, eq=False)
class Skip(UnaryOp):
    n: int

    def identity(self) -> Identity:
        return Identity("skip", {"n": self.n}, f"skip({self.n})")

    def describe(self) -> str:
        return f"skip({self.n})"

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=below.schema,
            pending=below.pending,
            endless=below.endless,
            counted=below.counted,
            grouped=below.grouped,
            fixed_order=below.fixed_order,
            fixed_rows=below.fixed_rows,
            scatters=below.scatters,
            windowed=False,
            input_order="fixed",
        )

    def count(self) -> int | None:
        rows = self.input.count()
        return None if rows is None else max(0, rows - self.n)

    def size(self, order: OrderSpec) -> Size:
        rows, row_bytes = self.input.size(order)
        return Size(max(rows - self.n, min(rows, 1)), row_bytes)

    def lower(self) -> "SkipOperator":
        return SkipOperator(self)


class SkipOperator(Operator[Skip]):
    """Its positions are those of its input."""

    def open(self, scope: Scope, position: Position) -> Stream:
        if position is not None:
            return self.input.open(scope, position)
        return self.input.from_row(scope, self.op.n)

    def locate(self, scope: Scope, row: int) -> Position:
        return self.input.locate(scope, row + self.op.n)


def repeat(op: Op, times: int | None) -> Op:
    times = None if times is None else check_int("times", times, least=0)
    if op.properties.endless:
        raise ArgumentError("repeat: the pipeline never ends, so it cannot be repeated.")
    return Repeat(op, times)


@dataclass(frozen=True, eq=False)
class Repeat(UnaryOp):
    """Each pass has its own order and its own random numbers."""

    times: int | None
    as_epochs: bool = False
    """Whether the passes are the loader's epochs, joined end to end for `steps_per_epoch`."""

    def identity(self) -> Identity:
        times = "" if self.times is None else self.times
        signature = "steps_per_epoch" if self.as_epochs else f"repeat({times})"
        return Identity("repeat", {"times": self.times}, signature)

    def describe(self) -> str:
        return str(self.identity().signature)

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=below.schema,
            pending=below.pending,
            endless=self.times is None,
            counted=below.counted,
            grouped=below.grouped,
            fixed_order=below.fixed_order,
            fixed_rows=below.fixed_rows,
            scatters=below.scatters,
            windowed=False,
            input_order="any",
        )

    def count(self) -> int | None:
        rows = None if self.times is None else self.input.count()
        return None if rows is None else rows * (self.times or 0)

    def size(self, order: OrderSpec) -> Size:
        rows, row_bytes = self.input.size(order)
        return Size(math.inf if self.times is None else rows * self.times, row_bytes)

    def lower(self) -> "RepeatOperator":
        return RepeatOperator(self)


class RepeatOperator(Operator[Repeat]):
    """A position is `[pass, input position]`, and then the totals of earlier passes, if any."""

    input_at = 1

    def __init__(self, op: Repeat) -> None:
        super().__init__(op)
        message = f"{op.describe()}: the pipeline has no rows to go on with."
        self._empty = EmptyPasses(self.input, message)

    def open(self, scope: Scope, position: Position) -> Stream:
        first, start, *saved = position or (0, None)
        times, scope = self.op.times, self._first_pass(scope)
        filled, earlier = first - 1, restored(saved[0]) if saved else {}
        for number in count(first) if times is None else range(first, times):
            rows, own = 0, replace(scope.later(number), totals=None if scope.totals is None else {})
            last = [stored(earlier)] if earlier else []
            for span in self.input.open(own, start):
                rows += len(span.rows)
                yield Span(span.rows, partial(_before, number, span.before, last))
            if rows or start is not None:
                filled, self._empty.has_rows = number, True
            elif times is None:
                self._empty.check(own, number - filled)
            start, earlier = None, added(earlier, own.totals or {})
        scope.leave(earlier)

    def locate(self, scope: Scope, row: int) -> Position:
        if not (rows := self.op.input.count()):
            return None
        (number, within), scope = divmod(row, rows), self._first_pass(scope)
        position = [number, self.input.locate(scope.later(number), within)]
        if scope.totals is None or not number:
            return position
        return [*position, stored(self._totals_of(scope, number, rows))]

    def totals(self, position: Position) -> Totals:
        earlier = restored(position[2]) if position and position[2:] else {}
        return added(earlier, super().totals(position))

    def _totals_of(self, scope: Scope, passes: int, rows: int) -> Totals:
        """The totals of the first passes of a counted input. Only each one's last row is read."""
        totals: Totals = {}
        scope = replace(scope, run=scope.run.unmetered(), carried={})
        for number in range(min(passes, _PASSES_ADDED)):
            last: dict[str, Total] = {}
            for _ in self.input.from_row(replace(scope.later(number), totals=last), rows - 1):
                pass
            totals = added(totals, last)
        return added(totals, last, max(0, passes - _PASSES_ADDED))

    def _first_pass(self, scope: Scope) -> Scope:
        if self.op.as_epochs:
            return scope
        if self.op.times is None:
            return scope.anew().reseeded(scope.order.repeat_key)
        return replace(scope.reseeded(scope.order.repeat_key), number=scope.number * self.op.times)


def _before(number: int, inner: Before, last: Sequence[Position], row: int) -> Position:
    return [number, inner(row), *last]


class EmptyPasses:
    """Tells apart a lane whose shard is empty in some passes, and a pipeline that has no rows."""

    def __init__(self, source: Operator[Any], message: str) -> None:
        self._source, self._message = source, message
        self.has_rows = False
        """Whether a row has been seen, in any lane."""

    def check(self, scope: Scope, passes: int, *, last: bool = False) -> None:
        """Raise if no row is going to come, after `passes` empty ones in a row."""
        check_still_wanted()
        if scope.lanes == 1:
            raise DataError(self._message)
        if not self.has_rows and (last or passes >= _EMPTY_PASSES):
            run = scope.run.unmetered()
            whole = replace(scope, run=run, lane=0, lanes=1, carried={}, weight_history={})
            if not any(len(span.rows) for span in self._source.open(whole, None)):
                raise DataError(self._message)
            self.has_rows = True
        if passes > _EMPTY_ROTATIONS * scope.lanes:
            raise DataError(
                f"lanes is {scope.lanes}, and {self._source.op.describe()} gives no rows from so "
                "small a part of the data. Use fewer lanes, or cache the pipeline up to there."
            )
