"""`sample` and `round_robin`: rounds with exact quotas, shuffled within or taken in turn."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from feedline.core.eras import Weights, alike
from feedline.core.errors import ArgumentError, check_choice
from feedline.core.node import Node, Scope, Size
from feedline.core.order import Indices, derive, inverse, permutation
from feedline.core.rows import Rows
from feedline.core.stream import Position, Span, Stream, without_first
from feedline.steps.cursor import Cursor, Mark
from feedline.steps.schedule import Limits, Schedule, checked_weights

ROUND_ROWS = 1024
"""It shapes the order."""
_EMPTY = "{step}: the source {name!r} has no rows. Leave it out, or give it the weight 0."


class Mix(Node):
    """A position is `[round, first round under its weights, {name: mark}, offset]`."""

    windowed = True

    def __init__(self, sources: Mapping[str, Node], weights: Weights | None, until: str) -> None:
        check_choice("until", until, ("shortest", "longest", "once", "never"))
        self.step = "round_robin" if weights is None else "sample"
        self.until = until
        self.weights = checked_weights(weights or dict.fromkeys(sources, 1))
        self._schedule = Schedule(self.weights)
        self._adopt(sources)
        for name, node in self.inputs.items():
            if not node.size.rows and node.count() == 0:
                raise ArgumentError(_EMPTY.format(step=self.step, name=name))

    def _adopt(self, branches: Mapping[str, Node]) -> None:
        self._sources = branches
        self.inputs = {name: branches[name] for name in self.weights}

    @property
    def branches(self) -> Mapping[str, Node]:
        return self._sources

    def describe(self) -> str:
        shares = zip(self.weights, self._schedule.weights, strict=True)
        return f"{self.step}({', '.join(f'{n} {s:.6g}' for n, s in shares)}, until {self.until})"

    def signature(self) -> str:
        return f"{self.step}(until {self.until})"

    def open(self, scope: Scope, position: Position) -> Stream:
        number, first, saved, offset = position or (0, 0, self._start(scope), 0)
        marks = {name: Mark(*mark) for name, mark in saved.items()}
        cursors = {
            name: self._cursor(scope, name, marks.get(name) or Mark(len(self.inputs)))
            for name in self._sources
        }
        key = scope.key("mix")
        weights: Weights = {name: mark.weight for name, mark in marks.items() if mark.weight}
        schedule = Schedule(weights) if position else self._schedule
        while True:
            due = scope.eras.weights(self, f"{scope.lane}:{key:x}", number) or self.weights
            if position is None:  # The round in hand stays as it was, whatever is due.
                if not alike(due, weights):
                    first, weights, schedule = number, due, Schedule(due)
                    for cursor in cursors.values():
                        cursor.earlier = cursor.taken
                quotas = self._quotas(schedule, [cursors[n] for n in weights], number - first)
                if not any(quotas):
                    break
                planned = dict(
                    zip(weights, zip(weights.values(), quotas, strict=True), strict=True)
                )
                marks = {name: c.mark(*planned.get(name, ())) for name, c in cursors.items()}
            rows, places = self._round(scope, schedule, cursors, marks, derive(key, number))
            listed = _listed(marks, weights)
            span = Span(rows, places.item).within(number, first, listed)
            yield span.cut(int(np.searchsorted(places, offset)))
            number, offset, position = number + 1, 0, None
        if self.until == "shortest":
            ends = {name: list(cursor.mark()[:2]) for name, cursor in cursors.items()}
            scope.carried[self._legacy(scope)] = [scope.number + 1, ends]

    def _cursor(self, scope: Scope, name: str, mark: Mark) -> Cursor:
        passes = partial(_pass, self._sources[name], self._series(scope, name, mark.among))
        empty = _EMPTY.format(step=self.step, name=name)
        return Cursor(mark, passes, self.until == "once", empty)

    def _quotas(self, schedule: Schedule, cursors: list[Cursor], rounds: int) -> list[int]:
        """Looking one row past each quota may find a source's end, which changes the quotas."""
        while True:
            lengths = [cursor.left for cursor in cursors]
            counts = schedule.counts(
                (rounds + 1) * ROUND_ROWS, schedule.limits(self.until, lengths)
            )
            quotas = [n - c.taken + c.earlier for n, c in zip(counts, cursors, strict=True)]
            for cursor, quota in zip(cursors, quotas, strict=True):
                cursor.look_past(quota)
            if lengths == [cursor.left for cursor in cursors]:
                return quotas

    def _round(
        self,
        scope: Scope,
        schedule: Schedule,
        cursors: Mapping[str, Cursor],
        marks: Mapping[str, Mark],
        key: int,
    ) -> tuple[Rows, Indices]:
        """A round's rows, and their offsets in it. A source that was removed leaves gaps."""
        given = [marks[name] for name in schedule.names]
        quotas = np.array([mark.quota for mark in given])
        if self.step == "round_robin":
            order = schedule.in_turn(np.array([m.taken - m.earlier for m in given]), quotas)
        else:
            sources = np.repeat(np.arange(len(quotas), dtype=np.uint16), quotas)
            order = inverse(np.argsort(sources[permutation(key, len(sources))], kind="stable"))
        present = np.repeat([name in cursors for name in schedule.names], quotas)
        places = np.flatnonzero(present[order])
        taken = [
            self._take(scope, name, cursors[name], marks[name].quota)
            for name in schedule.names
            if name in cursors
        ]
        return Rows.concat(taken)[(np.cumsum(present) - 1)[order[places]]], places

    def _take(self, scope: Scope, name: str, cursor: Cursor, quota: int) -> Rows:
        cursor.look_past(quota)
        rows = cursor.reader.take(quota).rows
        cursor.taken += len(rows)
        scope.runtime.count(name, "drawn", len(rows))
        if cursor.length is not None:
            again = min(len(rows), max(0, cursor.taken - cursor.length))
            scope.runtime.count(f"{self.step}({name})", "repeated", again)
        return rows

    def _series(self, scope: Scope, name: str, among: int) -> Scope:
        """The scope of a source's pass number 0."""
        if self.until == "once":
            return scope.branch(name, among)
        # Under "shortest" a source's passes run on through the passes of the mix.
        base = replace(scope, number=0, carried={}) if self.until == "shortest" else scope.anew()
        return base.branch(name, among)

    def _legacy(self, scope: Scope) -> str:
        """The name under which one pass leaves its sources' ends for the next."""
        return f"{scope.lane}:{scope.family:x}"

    def _start(self, scope: Scope) -> dict[str, Mark]:
        if self.until != "shortest" or not scope.number:
            return dict.fromkeys(self._sources, Mark(len(self.inputs)))
        known = scope.carried.get(self._legacy(scope), [0])[0]
        if known != scope.number and self.counted:
            earlier = dict(zip(self.inputs, self._limits(), strict=True))
            among = len(self.inputs)
            return {
                name: Mark(among, self._next(scope, name, among, scope.number * (rows or 0)))
                for name, rows in earlier.items()
            }
        for number in range(known if known <= scope.number else 0, scope.number):
            for _ in self.open(replace(scope, number=number), None):
                pass
        return {name: Mark(*end) for name, end in scope.carried[self._legacy(scope)][1].items()}

    def locate(self, scope: Scope, row: int) -> Position:
        if scope.eras.spells or scope.eras.former:
            return next(without_first(self.open(scope, None), row)).before(0)
        number, offset = divmod(row, ROUND_ROWS)
        before, after = (
            self._schedule.counts(n * ROUND_ROWS, self._limits()) for n in (number, number + 1)
        )
        starts = self._start(scope)
        marks = {name: starts.get(name) or Mark(len(self.inputs)) for name in self._sources}
        for (name, node), taken, total in zip(self.inputs.items(), before, after, strict=True):
            among, (passes, within, _), rows = *marks[name][:2], node.count()
            following = self._next(scope, name, among, passes * (rows or 0) + within + taken)
            length = rows if following is None or following[0] > passes else None
            marks[name] = Mark(
                among, following, length, taken, 0, self.weights[name], total - taken
            )
        return [number, 0, _listed(marks, self.weights), offset]

    def _next(self, scope: Scope, name: str, among: int, row: int) -> list[Position] | None:
        """The pass, row and position of a counted source that has given `row` rows in all."""
        node, series = self.inputs[name], self._series(scope, name, among)
        passes, within = divmod(row, rows) if (rows := node.count()) else (0, row)
        if self.until == "once" and passes:
            return None
        return [passes, within, node.locate(replace(series, number=series.number + passes), within)]

    def _limits(self) -> Limits:
        return self._schedule.limits(self.until, [node.count() for node in self.inputs.values()])

    def count(self) -> int | None:
        if self.endless or any(not n.endless and n.count() is None for n in self.inputs.values()):
            return None
        return sum(filter(None, self._limits()))

    @property
    def endless(self) -> bool:
        ends = all if self.until == "shortest" else any
        return self.until == "never" or ends(node.endless for node in self.inputs.values())

    @property
    def size(self) -> Size:
        sizes = [node.size for node in self.inputs.values()]
        lengths = [None if size.rows == math.inf else int(size.rows) for size in sizes]
        limits = self._schedule.limits(self.until, lengths)
        unknown = self.endless or None in limits
        rows = math.inf if unknown else sum(filter(None, limits))
        shares = self._schedule.weights
        return Size(rows, sum(w * s.row_bytes for w, s in zip(shares, sizes, strict=True)))

    @property
    def fixed_order(self) -> bool:
        turns = self.step == "round_robin" and self.until != "shortest"
        return turns and super().fixed_order


def _listed(marks: Mapping[str, Mark], weights: Weights) -> dict[str, Position]:
    return {name: list(marks[name]) for name in (*weights, *marks)}


def _pass(node: Node, series: Scope, number: int, position: Position) -> Stream:
    return node.open(replace(series, number=series.number + number), position)
