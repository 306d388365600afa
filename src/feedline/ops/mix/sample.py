"""The operation behind `sample` and `round_robin`, and the passes that its sources make.

A mix comes in rounds (`rounds.py`). Each source's quota in a round follows from arithmetic on the
weights (`quotas.py`), or from credits if the weights change or count tokens (`credits.py`).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from feedline.data.schema import Schema
from feedline.data.stream import Position, Stream, without_first
from feedline.data.totals import Total, Totals, has_totals, restored, stored
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, check_choice
from feedline.ops.mix.inputs import MixInput, SourceMark, whole_passes, with_known_tokens
from feedline.ops.mix.quotas import Caps, Quotas, Weights
from feedline.ops.mix.rounds import Rounds, listed_marks, owners_of
from feedline.ops.mix.schedule import GivenWeights, Rule, Schedule, Timetable, described, rule_of
from feedline.ops.slice import EmptyPasses
from feedline.order.hashing import derive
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
    """Mix the sources by `weights`. With None for those, the sources take turns."""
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
    """The mix that all rows of the plan come through, if there is one."""
    while isinstance(op, UnaryOp):
        op = op.input
    return op if isinstance(op, Mix) else None


@dataclass(frozen=True, eq=False)
class Mix(NaryOp):
    step: str
    """"sample" or "round_robin"."""
    rule: Rule
    until: str
    in_tokens: bool = False
    former: Rule | None = None
    """The weights that the state was saved with. It is set only while a resume rebuilds windows."""
    at_once: bool = False
    """Whether new weights end the current round. Lanes need that, as a round lasts many steps."""
    lanes: int = 1
    """The number of lanes, since a timetable counts the rows of all of them."""

    @cached_property
    def weights(self) -> Weights:
        """The weights that are not 0. For a timetable, they are the means over its keys."""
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

    Under a timetable, the second item is None. Positions of state format 1 have no totals.
    """

    offset_at = 3

    def __init__(self, op: Mix) -> None:
        super().__init__(op)
        self._empty = {
            name: EmptyPasses(source, _EMPTY.format(step=op.step, name=name))
            for name, source in self.branches.items()
        }

    def open(self, scope: Scope, position: Position) -> Stream:
        op, saved = self.op, position[2] if position else self._start(scope)
        marks = {name: SourceMark(*mark) for name, mark in saved.items()}
        inputs = {
            name: self._input(scope, number, name, marks.get(name) or SourceMark(len(op.weights)))
            for number, name in enumerate(op.sources)
        }
        yield from Rounds(op, scope, inputs, marks, self.totals(position)).open(position)
        if op.until == "shortest":
            ends = {name: list(each.mark()[:2]) for name, each in inputs.items()}
            scope.carried[_carry_key(scope)] = [scope.number + 1, ends]

    def locate(self, scope: Scope, row: int) -> Position:
        op, size = self.op, scope.order.round_rows
        if scope.weight_history or op.former is not None:
            return next(without_first(self.open(scope, None), row)).before(0)
        number, offset = divmod(row, size)
        caps = op.caps()
        before, after = (op.quotas.counts(n * size, caps) for n in (number, number + 1))
        starts = self._start(scope)
        marks = {name: starts.get(name) or SourceMark(len(op.weights)) for name in op.sources}
        firsts = {}
        for (name, source), taken, total in zip(op.inputs.items(), before, after, strict=True):
            among, (passes, within, _), rows = *marks[name][:2], source.count()
            firsts[name] = passes * (rows or 0) + within
            following = self._next(scope, name, among, firsts[name] + taken)
            length = rows if following is None or following[0] > passes else None
            marks[name] = SourceMark(
                among, following, length, taken, 0, op.weights[name], total - taken
            )
        key = derive(scope.key(scope.order.mix_key), number)
        owners = owners_of(op.step, op.quotas, marks, key)
        given = np.bincount(owners[:offset], minlength=len(firsts)).tolist()
        totals = {
            name: self._total(scope, name, marks[name], first, more)
            for (name, first), more in zip(firsts.items(), given, strict=True)
        }
        return [number, 0, listed_marks(marks, op.weights), offset, stored(totals)]

    def totals(self, position: Position) -> Totals:
        if position is None or has_totals(position):
            return restored(position[-1]) if position else {}
        # Those at the start of its round, which is as near as format 1 tells.
        marks = {
            name: SourceMark(*mark) for name, mark in position[2].items() if name in self.branches
        }
        return {
            name: self._of_rows(name, mark.taken, whole_passes(self.branches[name], mark.next))
            for name, mark in marks.items()
        }

    def with_inputs(self, position: Position, change: InputChange) -> Position:
        return [*position[:2], self.moved_marks(position[2], change), *position[3:]]

    def moved_marks(self, marks: Mapping[str, Any], change: InputChange) -> dict[str, Any]:
        """Like `with_inputs`, for the marks that a position holds or that a pass has left."""

        def moved(name: str, mark: SourceMark) -> SourceMark:
            if name not in self.branches or mark.next is None:
                return mark
            return mark._replace(next=[*mark.next[:2], change(name, mark.next[2])])

        return {name: moved(name, SourceMark(*mark)).listed() for name, mark in marks.items()}

    def _input(self, scope: Scope, number: int, name: str, mark: SourceMark) -> MixInput:
        first, once = self._first_pass(scope, name, mark.among), self.op.until == "once"
        return MixInput(number, mark, self.branches[name], first, once, self._empty[name])

    def _total(self, scope: Scope, name: str, mark: SourceMark, first: int, more: int) -> Total:
        """The total of a counted source that began at row `first`, `more` rows after its mark."""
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

    def _start(self, scope: Scope) -> dict[str, SourceMark]:
        """The marks at the start of a pass. Under "shortest", sources go on where they stopped."""
        op, among = self.op, len(self.op.weights)
        if op.until != "shortest" or not scope.number:
            return dict.fromkeys(op.sources, SourceMark(among))
        known = scope.carried.get(_carry_key(scope), [0])[0]
        if known != scope.number and op.properties.counted:
            return {
                name: SourceMark(among, self._next(scope, name, among, scope.number * (rows or 0)))
                for name, rows in zip(op.weights, op.caps(), strict=True)
            }
        for number in range(known if known <= scope.number else 0, scope.number):
            for _ in self.open(replace(scope, number=number), None):
                pass
        return {name: SourceMark(*end) for name, end in scope.carried[_carry_key(scope)][1].items()}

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
