"""`sample` and `round_robin`: rounds with exact quotas, shuffled within or taken in turn."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import ArgumentError, DataError, check_choice
from feedline.core.node import Node, Scope, Size
from feedline.core.order import Indices, derive, inverse, permutation
from feedline.core.rows import Rows
from feedline.core.stream import Position, Reader, Stream, numbered
from feedline.steps.schedule import Limits, Schedule, exact_weights

ROUND_ROWS = 1024
"""It shapes the order."""
_EMPTY = "{step}: the source {name!r} has no rows. Leave it out, or give it the weight 0."


class _Mark(NamedTuple):
    """Where one source stands."""

    taken: int = 0
    """Rows given to this pass of the mix."""
    length: int | None = None
    """Its rows, once this pass of the mix has seen it from its start to its end."""
    whole: bool = True
    """It began this pass of the mix at its own start."""
    next: Any = (0, 0, None)
    """Its pass, its row in that, and its position. None if it has dropped out."""


class _Cursor:
    """Reads one source, pass after pass."""

    def __init__(self, mix: "Mix", scope: Scope, name: str, mark: _Mark) -> None:
        self.taken, self.whole, self._found = mark.taken, mark.whole, [mark.length]
        spans = _passes(mix, scope, name, mark, self._found) if mark.next else iter(())
        self.reader = Reader(spans)

    @property
    def length(self) -> int | None:
        return self._found[0]

    def mark(self) -> _Mark:
        before = self.reader.peek()
        # A length that was only read ahead to stays out, so that every rank has the same state.
        length = self.length if self.length is not None and self.length <= self.taken else None
        if before is None:
            return _Mark(self.taken, length, self.whole, None)
        number, (row, position) = before(0)
        return _Mark(self.taken, length, self.whole, [number, row, position])


def _passes(mix: "Mix", scope: Scope, name: str, mark: _Mark, found: list[int | None]) -> Stream:
    first, row, start = mark.next
    series = mix.series_of(scope, name)
    for number in count(first):
        for span in mix.inputs[name].open(replace(series, number=series.number + number), start):
            yield span.counting(row).within(number)
            row += len(span.rows)
        if not row:
            raise DataError(_EMPTY.format(step=mix.step, name=name))
        if found[0] is None and mark.whole:
            found[0] = row
        if mix.until == "once":
            return
        row, start = 0, None


class Mix(Node):
    """A position is `[round, {name: mark at the round's start}, offset]`."""

    def __init__(
        self, inputs: Mapping[str, Node], weights: Mapping[str, float] | None, until: str
    ) -> None:
        check_choice("until", until, ("shortest", "longest", "once", "never"))
        self.step = "round_robin" if weights is None else "sample"
        self.until = until
        self._shares = exact_weights(weights or dict.fromkeys(inputs, 1))
        self._schedule = Schedule(list(self._shares.values()))
        self.inputs = {name: inputs[name] for name in self._shares}
        for name, node in self.inputs.items():
            if not node.size.rows and node.count() == 0:
                raise ArgumentError(_EMPTY.format(step=self.step, name=name))

    def describe(self) -> str:
        shares = ", ".join(f"{name} {float(share):.6g}" for name, share in self._shares.items())
        return f"{self.step}({shares}, until {self.until})"

    def open(self, scope: Scope, position: Position) -> Stream:
        number, marks, offset = position or (0, self._start(scope), 0)
        cursors = {name: _Cursor(self, scope, name, _Mark(*marks[name])) for name in self.inputs}
        key = derive(scope.salt, "mix")
        while (quotas := self._quotas(list(cursors.values()), number)).any():
            marks = {name: list(cursor.mark()) for name, cursor in cursors.items()}
            order = self._order(cursors, quotas, derive(key, number))
            rows = Rows.concat(
                [
                    self._take(scope, *item, n)
                    for item, n in zip(cursors.items(), quotas, strict=True)
                ]
            )
            yield numbered(rows[order], number, marks).cut(offset)
            number, offset = number + 1, 0
        if self.until == "shortest" and not self.counted:
            ends = {name: cursor.mark().next for name, cursor in cursors.items()}
            scope.carried[f"{scope.family:x}"] = [scope.number + 1, ends]

    def _quotas(self, cursors: list[_Cursor], number: int) -> Indices:
        """Looking one row past each quota may find a source's end, which changes the quotas."""
        while True:
            lengths = [cursor.length for cursor in cursors]
            limits = self._schedule.limits(self.until, lengths)
            counts = self._schedule.counts((number + 1) * ROUND_ROWS, limits)
            quotas = [total - cursor.taken for total, cursor in zip(counts, cursors, strict=True)]
            for cursor, quota in zip(cursors, quotas, strict=True):
                known = cursor.length
                while known == cursor.length and (held := cursor.reader.fill(0)) <= quota:
                    if cursor.reader.available(held + 1) == held:
                        break
            if lengths == [cursor.length for cursor in cursors]:
                return np.array(quotas)

    def _order(self, cursors: Mapping[str, _Cursor], quotas: Indices, key: int) -> Indices:
        if self.step == "round_robin":
            return self._schedule.in_turn(np.array([c.taken for c in cursors.values()]), quotas)
        sources = np.repeat(np.arange(len(quotas), dtype=np.uint16), quotas)
        return inverse(np.argsort(sources[permutation(key, len(sources))], kind="stable"))

    def _take(self, scope: Scope, name: str, cursor: _Cursor, quota: int) -> Rows:
        rows = cursor.reader.take(int(quota)).rows
        cursor.taken += len(rows)
        if cursor.length is not None:
            again = min(len(rows), max(0, cursor.taken - cursor.length))
            scope.runtime.count(f"{self.step}({name})", "repeated", again)
        return rows

    def series_of(self, scope: Scope, name: str) -> Scope:
        """The scope of a source's pass number 0."""
        if self.until == "once":
            return scope.branch(name, len(self.inputs))
        # Under "shortest" a source's passes run on through the passes of the mix.
        base = replace(scope, number=0, carried={}) if self.until == "shortest" else scope.anew()
        return base.branch(name, len(self.inputs))

    def _start(self, scope: Scope) -> Mapping[str, Any]:
        if self.until != "shortest" or not scope.number:
            return dict.fromkeys(self.inputs, _Mark())
        if self.counted:
            return self.locate(scope, 0)[1]  # type: ignore[no-any-return]
        family = f"{scope.family:x}"
        known = scope.carried.get(family, [0])[0]
        for number in range(known if known <= scope.number else 0, scope.number):
            for _ in self.open(replace(scope, number=number), None):
                pass
        ends = scope.carried[family][1]
        return {name: _Mark(whole=not end[1], next=end) for name, end in ends.items()}

    def locate(self, scope: Scope, row: int) -> Position:
        number, offset = divmod(row, ROUND_ROWS)
        limits = self._limits()
        counts = self._schedule.counts(number * ROUND_ROWS, limits)
        marks = {}
        for (name, node), taken, limit in zip(self.inputs.items(), counts, limits, strict=True):
            rows, series = node.count(), self.series_of(scope, name)
            earlier = scope.number * (limit or 0) if self.until == "shortest" else 0
            passes, within = divmod(earlier + taken, rows) if rows else (0, earlier + taken)
            whole = not (earlier % rows if rows else earlier)
            length = rows if whole and rows is not None and rows <= taken else None
            below = replace(series, number=series.number + passes)
            ended = self.until == "once" and passes
            following = None if ended else [passes, within, node.locate(below, within)]
            marks[name] = list(_Mark(taken, length, whole, following))
        return [number, marks, offset]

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
        rows = math.inf if self.endless else sum(filter(None, limits))
        shares = self._shares.values()
        return Size(rows, sum(float(w) * s.row_bytes for w, s in zip(shares, sizes, strict=True)))

    @property
    def fixed_order(self) -> bool:
        turns = self.step == "round_robin" and self.until != "shortest"
        return turns and super().fixed_order
