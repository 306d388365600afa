"""A mix comes in rounds with exact quotas, which are shuffled within or taken in turn.

A resume may change the weights. A window that was in hand when the state was saved is rebuilt from
its start, so a mix that feeds it keeps its former weights up to the last round that the window
touches. `Scope.weight_history` holds, for each pass of each such mix, `[last round, weights]` for
each phase of former weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from feedline.data.refs import RowRefs
from feedline.data.schema import Schema
from feedline.data.stream import Position, Span, Stream, StreamReader, without_first
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, check_choice
from feedline.ops.mix.quotas import Caps, Quotas, Weights, alike, checked_weights
from feedline.ops.slice import EmptyPasses
from feedline.order.hashing import derive, permutation
from feedline.order.indices import Indices, inverse
from feedline.order.spec import OrderSpec
from feedline.plan.logical import NaryOp, Op, Properties, Size
from feedline.plan.passes import order_of
from feedline.plan.physical import Operator, Scope

_EMPTY = "{step}: the source {name!r} has no rows. Leave it out, or give it the weight 0."


def mix(sources: Mapping[str, Op], weights: Weights | None, until: str) -> Op:
    """Without `weights`, a round robin."""
    check_choice("until", until, ("shortest", "longest", "once", "never"))
    step = "round_robin" if weights is None else "sample"
    op = Mix(sources, step, checked_weights(weights or dict.fromkeys(sources, 1)), until)
    for name, source in op.inputs.items():
        if not source.size(order_of(source)).rows and source.count() == 0:
            raise ArgumentError(_EMPTY.format(step=step, name=name))
    return op


@dataclass(frozen=True, eq=False)
class Mix(NaryOp):
    step: str
    weights: Weights
    """Those that are not 0."""
    until: str
    former: Weights | None = None
    """While the windows in hand are being rebuilt: the weights that the state was saved with."""
    at_once: bool = False
    """New weights end the round in hand. For lanes, each of which takes many steps over a round."""

    @property
    def inputs(self) -> Mapping[str, Op]:
        return {name: self.sources[name] for name in self.weights}

    @cached_property
    def quotas(self) -> Quotas:
        return Quotas(self.weights)

    def identity(self) -> Identity:
        arguments = {"weights": self.weights, "until": self.until}
        return Identity(self.step, arguments, f"{self.step}(until {self.until})")

    def describe(self) -> str:
        shares = zip(self.weights, self.quotas.weights, strict=True)
        return f"{self.step}({', '.join(f'{n} {s:.6g}' for n, s in shares)}, until {self.until})"

    def analyze(self) -> Properties:
        below = self.input_properties()
        ends = all if self.until == "shortest" else any
        turns = self.step == "round_robin" and self.until != "shortest"
        return Properties(
            schema=Schema.union(each.schema for each in below),
            pending=tuple(chain for each in below for chain in each.pending),
            endless=self.until == "never" or ends(each.endless for each in below),
            counted=all(each.counted for each in below),
            grouped=any(each.grouped for each in below),
            fixed_order=turns and all(each.fixed_order for each in below),
            fixed_rows=all(each.fixed_rows for each in below),
            scatters=all(each.scatters for each in below),
            windowed=True,
            input_order="any",
        )

    def count(self) -> int | None:
        finite = [op for op in self.inputs.values() if not op.properties.endless]
        if self.properties.endless or any(op.count() is None for op in finite):
            return None
        return sum(filter(None, self.caps()))

    def caps(self) -> Caps:
        return self.quotas.caps(self.until, [op.count() for op in self.inputs.values()])

    def size(self, order: OrderSpec) -> Size:
        sizes = [op.size(order) for op in self.inputs.values()]
        lengths = [None if size.rows == math.inf else int(size.rows) for size in sizes]
        caps = self.quotas.caps(self.until, lengths)
        rows = math.inf if self.properties.endless or None in caps else sum(filter(None, caps))
        shares = zip(self.quotas.weights, sizes, strict=True)
        return Size(rows, sum(weight * size.row_bytes for weight, size in shares))

    def lower(self) -> "MixOperator":
        return MixOperator(self)


class Mark(NamedTuple):
    """Where one source stands at the start of a round. States hold the fields in this order."""

    among: int
    """The number of sources that it shares the default window with, as of its first round."""
    next: Any = (0, 0, None)
    """Its pass, its row in that, and its position. None if it has dropped out."""
    length: int | None = None
    """Its rows, once this pass of the mix has come to its end."""
    taken: int = 0
    """Rows given to this pass of the mix."""
    earlier: int = 0
    """Those of them that were given under other weights."""
    weight: float = 0
    quota: int = 0
    """Its rows in this round."""


class MixOperator(Operator[Mix]):
    """A position is `[round, first round under its weights, {name: mark}, offset]`."""

    def __init__(self, op: Mix) -> None:
        super().__init__(op)
        self._empty = {
            name: EmptyPasses(source, _EMPTY.format(step=op.step, name=name))
            for name, source in self.branches.items()
        }

    def open(self, scope: Scope, position: Position) -> Stream:
        op = self.op
        number, first, saved, offset = position or (0, 0, self._start(scope), 0)
        marks = {name: Mark(*mark) for name, mark in saved.items()}
        cursors = {
            name: self._cursor(scope, name, marks.get(name) or Mark(len(op.weights)))
            for name in op.sources
        }
        key = scope.key(scope.order.mix_key)
        weights: Weights = {name: mark.weight for name, mark in marks.items() if mark.weight}
        lane = scope.lane if scope.lanes > 1 else None
        quotas = Quotas(weights, lane) if position else op.quotas
        while True:
            due = self._weights(scope.weight_history, f"{scope.lane}:{key:x}", number)
            stop = offset + 1 if position and op.at_once and not alike(due, weights) else None
            if position is None:  # The round in hand keeps its weights, whatever is due.
                if not alike(due, weights):
                    first, weights, quotas = number, due, Quotas(due, lane)
                    for cursor in cursors.values():
                        cursor.earlier = cursor.taken
                rows_by_then = (number - first + 1) * scope.order.round_rows
                counts = self._counts(quotas, [cursors[name] for name in weights], rows_by_then)
                if not any(counts):
                    break
                planned = dict(
                    zip(weights, zip(weights.values(), counts, strict=True), strict=True)
                )
                marks = {name: c.mark(*planned.get(name, ())) for name, c in cursors.items()}
            rows, places = self._round(scope, quotas, cursors, marks, derive(key, number), stop)
            span = Span(rows, places.item).within(number, first, _listed(marks, weights))
            yield span.cut(int(np.searchsorted(places, offset)))
            number, offset, position = number + 1, 0, None
        if op.until == "shortest":
            ends = {name: list(cursor.mark()[:2]) for name, cursor in cursors.items()}
            scope.carried[_carry_key(scope)] = [scope.number + 1, ends]

    def locate(self, scope: Scope, row: int) -> Position:
        op, size = self.op, scope.order.round_rows
        if scope.weight_history or op.former is not None:
            return next(without_first(self.open(scope, None), row)).before(0)
        number, offset = divmod(row, size)
        caps = op.caps()
        before, after = (op.quotas.counts(n * size, caps) for n in (number, number + 1))
        starts = self._start(scope)
        marks = {name: starts.get(name) or Mark(len(op.weights)) for name in op.sources}
        for (name, source), taken, total in zip(op.inputs.items(), before, after, strict=True):
            among, (passes, within, _), rows = *marks[name][:2], source.count()
            following = self._next(scope, name, among, passes * (rows or 0) + within + taken)
            length = rows if following is None or following[0] > passes else None
            marks[name] = Mark(among, following, length, taken, 0, op.weights[name], total - taken)
        return [number, 0, _listed(marks, op.weights), offset]

    def _weights(self, history: dict[str, Any], key: str, number: int) -> Weights:
        phases, former = history.get(key, []), self.op.former
        found: Weights | None = next((weights for last, weights in phases if number <= last), None)
        if found is None and former is not None:
            kept = phases[:-1] if phases and alike(phases[-1][1], former) else phases
            history[key] = [*kept, [number, former]]
        return found or former or self.op.weights

    def _cursor(self, scope: Scope, name: str, mark: Mark) -> "_MixInput":
        source, first = self.branches[name], self._first_pass(scope, name, mark.among)
        found = _Length(mark.length, mark.next[0] if mark.next else 0)
        passes = _passes(mark, source, first, self.op.until == "once", self._empty[name], found)
        return _MixInput(mark, passes, found)

    def _counts(self, quotas: Quotas, cursors: list["_MixInput"], rows_by_then: int) -> list[int]:
        """Each source's quota. Looking one row past it may find the source's end, and change it."""
        while True:
            lengths = [cursor.left for cursor in cursors]
            totals = quotas.counts(rows_by_then, quotas.caps(self.op.until, lengths))
            counts = [n - c.taken + c.earlier for n, c in zip(totals, cursors, strict=True)]
            for cursor, quota in zip(cursors, counts, strict=True):
                cursor.look_past(quota)
            if lengths == [cursor.left for cursor in cursors]:
                return counts

    def _round(
        self,
        scope: Scope,
        quotas: Quotas,
        cursors: Mapping[str, "_MixInput"],
        marks: Mapping[str, Mark],
        key: int,
        stop: int | None,
    ) -> tuple[RowRefs, Indices]:
        """A round's rows up to `stop`, and their offsets. A source that was removed leaves gaps."""
        given = [marks[name] for name in quotas.names]
        counts = np.array([mark.quota for mark in given])
        if self.op.step == "round_robin":
            order = quotas.in_turn(np.array([m.taken - m.earlier for m in given]), counts)
        else:
            sources = np.repeat(np.arange(len(counts), dtype=np.uint16), counts)
            order = inverse(np.argsort(sources[permutation(key, len(sources))], kind="stable"))
        if stop is not None:  # Each source gives the first rows of its quota.
            owners = np.repeat(np.arange(len(counts)), counts)[order[:stop]]
            counts = np.bincount(owners, minlength=len(counts))
            order = inverse(np.argsort(owners, kind="stable"))
        present = np.repeat([name in cursors for name in quotas.names], counts)
        places = np.flatnonzero(present[order])
        taken = [
            self._take(scope, name, cursors[name], quota)
            for name, quota in zip(quotas.names, counts.tolist(), strict=True)
            if name in cursors
        ]
        return RowRefs.concat(taken)[(np.cumsum(present) - 1)[order[places]]], places

    def _take(self, scope: Scope, name: str, cursor: "_MixInput", quota: int) -> RowRefs:
        cursor.look_past(quota)
        rows = cursor.reader.take(quota).rows
        cursor.taken += len(rows)
        scope.run.metrics.count(name, "drawn", len(rows))
        if cursor.length is not None:
            again = min(len(rows), max(0, cursor.taken - cursor.length))
            scope.run.metrics.count(f"{self.op.step}({name})", "repeated", again)
        return rows

    def _first_pass(self, scope: Scope, name: str, among: int) -> Scope:
        """The scope of a source's pass number 0."""
        if self.op.until == "once":
            return scope.branch(name, among)
        # Under "shortest" a source's passes run on through the passes of the mix.
        base = replace(scope, number=0, carried={}) if self.op.until == "shortest" else scope.anew()
        return base.branch(name, among)

    def _start(self, scope: Scope) -> dict[str, Mark]:
        op, among = self.op, len(self.op.weights)
        if op.until != "shortest" or not scope.number:
            return dict.fromkeys(op.sources, Mark(among))
        known = scope.carried.get(_carry_key(scope), [0])[0]
        if known != scope.number and op.properties.counted:
            return {
                name: Mark(among, self._next(scope, name, among, scope.number * (rows or 0)))
                for name, rows in zip(op.weights, op.caps(), strict=True)
            }
        for number in range(known if known <= scope.number else 0, scope.number):
            for _ in self.open(replace(scope, number=number), None):
                pass
        return {name: Mark(*end) for name, end in scope.carried[_carry_key(scope)][1].items()}

    def _next(self, scope: Scope, name: str, among: int, row: int) -> list[Position] | None:
        """The pass, row and position of a counted source that has given `row` rows in all."""
        source, first = self.branches[name], self._first_pass(scope, name, among)
        passes, within = divmod(row, rows) if (rows := source.op.count()) else (0, row)
        if self.op.until == "once" and passes:
            return None
        return [passes, within, source.locate(first.later(passes), within)]


def _carry_key(scope: Scope) -> str:
    """The name under which one pass leaves its sources' ends for the next."""
    return f"{scope.lane}:{scope.base_seed:x}"


def _listed(marks: Mapping[str, Mark], weights: Weights) -> dict[str, Position]:
    return {name: list(marks[name]) for name in (*weights, *marks)}


@dataclass
class _Length:
    rows: int | None
    number: int
    """The pass whose end showed it."""


class _MixInput:
    """One source of a mix: where it stands, and reading on from there, pass after pass."""

    def __init__(self, mark: Mark, passes: Stream, found: _Length) -> None:
        self.taken, self.earlier = mark.taken, mark.earlier
        # The stream must not refer to the cursor, or its windows would wait for the collector.
        self._began, self._found = mark, found
        self.reader = StreamReader(passes)
        self._awake = False

    @property
    def length(self) -> int | None:
        return self._found.rows

    @property
    def left(self) -> int | None:
        """The rows that it had yet to give, to be seen whole, when the weights last changed."""
        return None if self.length is None else max(0, self.length - self.earlier)

    def look_past(self, quota: int) -> None:
        """Read on to one row beyond the quota, or until the source's length turns up."""
        known, self._awake = self.length, True
        while known == self.length and (held := self.reader.fill(0)) <= quota:
            if self.reader.available(held + 1) == held:
                break

    def mark(self, weight: float = 0, quota: int = 0) -> Mark:
        mark = self._began._replace(
            taken=self.taken, earlier=self.earlier, weight=weight, quota=quota
        )
        if not self._awake or mark.next is None:
            return mark
        if (before := self.reader.peek()) is None:
            return mark._replace(next=None, length=self.length)
        number, (row, position) = before(0)
        # A length that was only read ahead to stays out, so that every rank has the same state.
        length = self.length if number > self._found.number else mark.length
        return mark._replace(next=[number, row, position], length=length)


def _passes(
    mark: Mark, source: Operator[Any], scope: Scope, once: bool, empty: EmptyPasses, found: _Length
) -> Stream:
    if mark.next is None:
        return
    first, row, start = mark.next
    filled = first - 1
    for number in count(first):
        for span in source.open(scope.later(number), start):
            yield span.counting(row).within(number)
            row += len(span.rows)
        if row:
            filled, empty.has_rows = number, True
        else:
            empty.check(scope.later(number), number - filled, last=once)
        if found.rows is None and (row or once):
            found.rows, found.number = row, number
        if once:
            return
        row, start = 0, None
