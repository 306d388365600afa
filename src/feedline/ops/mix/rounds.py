"""A mix comes in rounds with exact quotas, which are shuffled within or taken in turn.

A resume may change the weights. A window that was in hand when the state was saved is rebuilt from
its start, so a mix that feeds it keeps its former weights up to the last round that the window
touches. `Scope.weight_history` holds, for each pass of each such mix, `[last round, weights]` for
each phase of former weights.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from feedline.data.schema import Schema
from feedline.data.stream import Position, Span, Stream, without_first
from feedline.data.totals import Total, Totals, added, restored, stored
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, check_choice, warn
from feedline.ops.mix.credits import Turns, rows_within
from feedline.ops.mix.inputs import Mark, MixInput, whole_passes, with_known_tokens
from feedline.ops.mix.quotas import Caps, Quotas, Weights
from feedline.ops.mix.round import Given, Round
from feedline.ops.mix.schedule import (
    GivenWeights,
    Rule,
    Schedule,
    Timetable,
    alike,
    described,
    restored_rule,
    rule_of,
)
from feedline.ops.slice import EmptyPasses
from feedline.order.hashing import derive, permutation
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec
from feedline.plan.logical import NaryOp, Op, Properties, Size, UnaryOp
from feedline.plan.passes import order_of
from feedline.plan.physical import InputChange, Operator, Scope

_EMPTY = "{step}: the source {name!r} has no rows. Leave it out, or give it the weight 0."


def mix(
    sources: Mapping[str, Op],
    weights: GivenWeights | Schedule | None,
    until: str,
    unit: str = "rows",
) -> Op:
    """Without `weights`, a round robin."""
    check_choice("until", until, ("shortest", "longest", "once", "never"))
    check_choice("unit", unit, ("rows", "tokens"))
    step, in_tokens = "round_robin" if weights is None else "sample", unit == "tokens"
    rule = rule_of([1] * len(sources) if weights is None else weights, sources, timed=in_tokens)
    if in_tokens:
        sources = {name: with_known_tokens(name, source) for name, source in sources.items()}
    op = Mix(sources, step, rule, until, in_tokens)
    for name, source in op.inputs.items():
        if not source.size(order_of(source)).rows and source.count() == 0:
            raise ArgumentError(_EMPTY.format(step=step, name=name))
    return op


def main_mix(op: Op) -> "Mix | None":
    """The mix that all rows come through."""
    while isinstance(op, UnaryOp):
        op = op.input
    return op if isinstance(op, Mix) else None


@dataclass(frozen=True, eq=False)
class Mix(NaryOp):
    step: str
    rule: Rule
    until: str
    in_tokens: bool = False
    former: Rule | None = None
    """While the windows in hand are being rebuilt: the weights that the state was saved with."""
    at_once: bool = False
    """New weights end the round in hand. For lanes, each of which takes many steps over a round."""
    lanes: int = 1
    """A timetable counts the rows of all of them."""

    @cached_property
    def weights(self) -> Weights:
        """Those that are not 0. For a timetable, their means."""
        return self.rule.mean() if isinstance(self.rule, Timetable) else self.rule

    @property
    def inputs(self) -> Mapping[str, Op]:
        return {name: self.sources[name] for name in self.weights}

    @cached_property
    def quotas(self) -> Quotas:
        return Quotas(self.weights)

    def identity(self) -> Identity:
        arguments: dict[str, Any] = {"weights": self.weights, "until": self.until}
        if isinstance(self.rule, Timetable):
            arguments |= {"schedule": list(self.rule), "in_tokens": self.in_tokens}
        return Identity(self.step, arguments, f"{self.step}({self._ending})")

    def describe(self) -> str:
        return f"{self.step}({described(self.rule)}, {self._ending})"

    @property
    def _ending(self) -> str:
        return f"{'in tokens, ' * self.in_tokens}until {self.until}"

    def analyze(self) -> Properties:
        below, rule = self.input_properties(), self.rule
        if self.until == "shortest":
            endless = all(each.endless for each in below)
        else:
            lasting = rule.weights[-1] if isinstance(rule, Timetable) else rule
            endless = any(self.sources[name].properties.endless for name in lasting)
        turns = self.step == "round_robin" and self.until != "shortest"
        return Properties(
            schema=Schema.union(each.schema for each in below),
            pending=tuple(chain for each in below for chain in each.pending),
            endless=endless or self.until == "never",
            counted=all(each.counted for each in below) and not isinstance(rule, Timetable),
            grouped=any(each.grouped for each in below),
            fixed_order=turns and all(each.fixed_order for each in below),
            fixed_rows=all(each.fixed_rows for each in below),
            scatters=all(each.scatters for each in below),
            windowed=True,
            input_order="any",
        )

    def count(self) -> int | None:
        if self.properties.endless or isinstance(self.rule, Timetable):
            return None
        finite = [op for op in self.inputs.values() if not op.properties.endless]
        if any(op.count() is None for op in finite):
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


class MixOperator(Operator[Mix]):
    """A position is `[round, first round under its weights, {name: mark}, offset, totals]`.

    Under a timetable, the second is None. Format 1 has no totals.
    """

    offset_at = 3

    def __init__(self, op: Mix) -> None:
        super().__init__(op)
        self._empty = {
            name: EmptyPasses(source, _EMPTY.format(step=op.step, name=name))
            for name, source in self.branches.items()
        }

    def open(self, scope: Scope, position: Position) -> Stream:
        op, key = self.op, scope.key(scope.order.mix_key)
        number, first, saved, offset, *_ = position or (0, 0, self._start(scope), 0)
        marks = {name: Mark(*mark) for name, mark in saved.items()}
        inputs = {
            name: self._input(scope, name, marks.get(name) or Mark(len(op.weights)))
            for name in op.sources
        }
        weights: Weights = {name: mark.weight for name, mark in marks.items() if mark.weight}
        quotas = _quotas(scope, weights) if position else op.quotas
        totals = self.totals(position)
        while True:
            rule = self._rule(scope.weight_history, f"{scope.lane}:{key:x}", number)
            time = self._time(totals) + (offset if _in_format_1(position) else 0)
            due, room = self._due(scope, rule, time)
            if position is None:
                timed = isinstance(rule, Timetable)
                if not alike(due, weights) or timed != (first is None):
                    first, weights, quotas = None if timed else number, due, _quotas(scope, due)
                    for each in inputs.values():
                        each.earlier, each.credit = each.taken, each.credit * timed
                if isinstance(rule, Timetable):
                    wanted = rule.names_from(time * op.lanes + scope.lane)
                    turns = Turns(quotas, inputs, op.in_tokens)
                    counts = turns.counts(scope.order.round_rows, room, op.until, wanted)
                else:
                    rows_by_then = (number - first + 1) * scope.order.round_rows
                    counts = self._counts(quotas, [inputs[name] for name in weights], rows_by_then)
                if not any(counts):
                    break
                each_own = zip(weights.items(), counts, strict=True)
                planned = {name: (weight, count) for (name, weight), count in each_own}
                marks = {name: each.mark(*planned.get(name, ())) for name, each in inputs.items()}
            owners, sizes = self._owners(quotas, inputs, marks, derive(key, number))
            # The round in hand keeps its weights, unless the new ones name their rows.
            if position is not None and (op.at_once or isinstance(rule, Timetable)):
                ahead = rows_within(sizes[offset:], room) if alike(due, weights) else 1
                owners = owners[: offset + ahead]
            rows, offsets, given = self._take(scope, inputs, quotas.names, owners)
            kept = position if _in_format_1(position) else None
            if not kept:
                totals = added(totals, given.before(offset), -1)
            head = (number, first, _listed(marks, weights))
            before = partial(_before, head, offsets, totals, given, kept)
            whole = given.before(len(owners))
            totals = added(totals, whole)
            if first is None:
                units = [self._time({name: whole.get(name, Total())}) for name in quotas.names]
                Turns(quotas, inputs, op.in_tokens).settle(units)
            yield Span(rows, before).cut(int(np.searchsorted(offsets, offset)))
            number, offset, position = number + 1, 0, None
        self._end(scope, inputs, totals)

    def locate(self, scope: Scope, row: int) -> Position:
        op, size = self.op, scope.order.round_rows
        if scope.weight_history or op.former is not None:
            return next(without_first(self.open(scope, None), row)).before(0)
        number, offset = divmod(row, size)
        caps = op.caps()
        before, after = (op.quotas.counts(n * size, caps) for n in (number, number + 1))
        starts = self._start(scope)
        marks = {name: starts.get(name) or Mark(len(op.weights)) for name in op.sources}
        firsts = {}
        for (name, source), taken, total in zip(op.inputs.items(), before, after, strict=True):
            among, (passes, within, _), rows = *marks[name][:2], source.count()
            firsts[name] = passes * (rows or 0) + within
            following = self._next(scope, name, among, firsts[name] + taken)
            length = rows if following is None or following[0] > passes else None
            marks[name] = Mark(among, following, length, taken, 0, op.weights[name], total - taken)
        key = derive(scope.key(scope.order.mix_key), number)
        owners, _ = self._owners(op.quotas, {}, marks, key)
        given = np.bincount(owners[:offset], minlength=len(firsts)).tolist()
        totals = {
            name: self._total(scope, name, marks[name], first, more)
            for (name, first), more in zip(firsts.items(), given, strict=True)
        }
        return [number, 0, _listed(marks, op.weights), offset, stored(totals)]

    def totals(self, position: Position) -> Totals:
        if not _in_format_1(position):
            return restored(position[-1]) if position else {}
        # Those at the start of its round, which is as near as format 1 tells.
        marks = {name: Mark(*mark) for name, mark in position[2].items() if name in self.branches}
        return {
            name: self._of_rows(name, mark.taken, whole_passes(self.branches[name], mark.next))
            for name, mark in marks.items()
        }

    def with_inputs(self, position: Position, change: InputChange) -> Position:
        def moved(name: str, mark: Mark) -> Mark:
            if name not in self.branches or mark.next is None:
                return mark
            return mark._replace(next=[*mark.next[:2], change(name, mark.next[2])])

        marks = {name: moved(name, Mark(*mark)).listed() for name, mark in position[2].items()}
        return [*position[:2], marks, *position[3:]]

    def _rule(self, history: dict[str, Any], key: str, number: int) -> Rule:
        phases, former = history.get(key, []), self.op.former
        found = next((restored_rule(rule) for last, rule in phases if number <= last), None)
        if found is None and former is not None:
            kept = phases[:-1] if phases and alike(phases[-1][1], former) else phases
            history[key] = [*kept, [number, former]]
        return found or former or self.op.rule

    def _time(self, totals: Totals) -> int:
        """The rows or tokens that this lane has given."""
        return sum((t.tokens or 0) if self.op.in_tokens else t.rows for t in totals.values())

    def _due(self, scope: Scope, rule: Rule, time: int) -> tuple[Weights, float]:
        """The weights at a lane's time, and for how many of its rows or tokens they hold."""
        if not isinstance(rule, Timetable):
            return rule, math.inf
        weights, end = rule.at(overall := time * self.op.lanes + scope.lane)
        return weights, end if end == math.inf else -((overall - end) // self.op.lanes)

    def _input(self, scope: Scope, name: str, mark: Mark) -> MixInput:
        first, once = self._first_pass(scope, name, mark.among), self.op.until == "once"
        return MixInput(mark, self.branches[name], first, once, self._empty[name])

    def _counts(self, quotas: Quotas, inputs: list[MixInput], rows_by_then: int) -> list[int]:
        """Each source's quota. Looking one row past it may find the source's end, and change it."""
        while True:
            lengths = [each.left for each in inputs]
            totals = quotas.counts(rows_by_then, quotas.caps(self.op.until, lengths))
            counts = [n - each.taken + each.earlier for n, each in zip(totals, inputs, strict=True)]
            for each, quota in zip(inputs, counts, strict=True):
                each.look_past(quota)
            if lengths == [each.left for each in inputs]:
                return counts

    def _owners(
        self, quotas: Quotas, inputs: Mapping[str, MixInput], marks: Mapping[str, Mark], key: int
    ) -> tuple[Indices, Indices]:
        """The source of each of a round's rows, as an index of `quotas.names`, and its size."""
        given = [marks[name] for name in quotas.names]
        counts = np.array([mark.quota for mark in given])
        if self.op.in_tokens:
            return Turns(quotas, inputs, True).owners(counts.tolist())
        if self.op.step == "round_robin":
            order = quotas.in_turn(np.array([m.taken - m.earlier for m in given]), counts)
        else:
            order = permutation(key, int(counts.sum()))
        return np.repeat(np.arange(len(counts)), counts)[order], np.ones_like(order)

    def _take(
        self, scope: Scope, inputs: Mapping[str, MixInput], names: Sequence[str], owners: Indices
    ) -> Round:
        made = Round.taken(inputs, names, owners, in_tokens=self.op.in_tokens, tagged=scope.tagged)
        for name, part in made.given.parts.items():
            source, rows = inputs[name], len(part.offsets)
            scope.run.metrics.count(name, "drawn", rows)
            if source.length is not None:
                again = min(rows, max(0, source.taken - source.length))
                scope.run.metrics.count(f"{self.op.step}({name})", "repeated", again)
        return made

    def _end(self, scope: Scope, inputs: Mapping[str, MixInput], totals: Totals) -> None:
        op, reached = self.op, self._time(totals) * self.op.lanes
        scope.leave(totals)
        if op.until == "shortest":
            ends = {name: list(each.mark()[:2]) for name, each in inputs.items()}
            scope.carried[_carry_key(scope)] = [scope.number + 1, ends]
        if isinstance(op.rule, Timetable) and reached < (last := op.rule.keys[-1]):
            warn(
                f"sample has ended after {reached:,} {'tokens' if op.in_tokens else 'rows'}, "
                f"before its schedule's key {last:,}, and the next pass starts the schedule again. "
                'Pass until="never".'
            )

    def _total(self, scope: Scope, name: str, mark: Mark, first: int, more: int) -> Total:
        """Of a counted source that began at its row `first`, `more` rows after its mark."""
        rows = mark.taken + more
        start, stop = (
            whole_passes(self.branches[name], self._next(scope, name, mark.among, row))
            for row in (first, first + rows)
        )
        return self._of_rows(name, rows, stop - start)

    def _of_rows(self, name: str, rows: int, passes: int) -> Total:
        tokens = self.op.sources[name].properties.schema.row_tokens
        return Total(rows, tokens and rows * tokens, passes)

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


def _in_format_1(position: Position) -> bool:
    return position is not None and not isinstance(position[-1], Mapping)


def _quotas(scope: Scope, weights: Weights) -> Quotas:
    return Quotas(weights, scope.lane if scope.lanes > 1 else None)


def _listed(marks: Mapping[str, Mark], weights: Weights) -> dict[str, Position]:
    return {name: marks[name].listed() for name in (*weights, *marks)}


def _before(
    head: Sequence[Position],
    offsets: Indices,
    earlier: Totals,
    given: Given,
    format1: Position,
    row: int,
) -> Position:
    """Later steps compare the first position with the saved one, so that stays as it was."""
    offset = int(offsets[row])
    if format1 and offset == format1[-1]:
        return format1
    return [*head, offset, stored(added(earlier, given.before(offset)))]
