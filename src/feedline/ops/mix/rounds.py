"""One pass of a mix. It comes in rounds with exact quotas, which are shuffled or taken in turn.

A resume may change the weights. If a later step, such as a shuffle, held a window when the state
was saved, that window is rebuilt from its start and must get the same rows. So the mix keeps its
former weights up to the last round that the window touches.

`Scope.weight_history` records this. For each pass of each such mix it lists phases, each of which
is `[last round, weights]`. A third item, if there is one, is the offset at which that round ends
early.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from feedline.data.refs import RowRefs
from feedline.data.stream import Position, Span, Stream
from feedline.data.totals import Total, Totals, added, has_totals, stored
from feedline.errors import warn
from feedline.ops.mix.credits import CreditQuotas, rows_within
from feedline.ops.mix.inputs import MixInput, PassCounter, SourceMark
from feedline.ops.mix.quotas import Quotas, Weights
from feedline.ops.mix.schedule import Rule, Timetable, alike, restored_rule
from feedline.order.hashing import derive, permutation
from feedline.order.indices import Indices, inverse
from feedline.plan.physical import Scope

if TYPE_CHECKING:
    from feedline.ops.mix.sample import Mix


class _SourceRows(NamedTuple):
    """One source's rows in a round: their offsets in it, and their tokens if those are known."""

    offsets: Indices
    tokens: Indices | None
    passes: PassCounter


class _RoundTotals(NamedTuple):
    """What the sources give in one round. Positions keep it, so it does not refer to any data."""

    sources: Mapping[str, _SourceRows]

    def before(self, offset: int) -> Totals:
        totals = {}
        for name, (offsets, tokens, passes) in self.sources.items():
            if rows := int(offsets.searchsorted(offset)):
                counted = None if tokens is None else int(tokens[:rows].sum())
                totals[name] = Total(rows, counted, passes.within(rows))
        return totals


class Rounds:
    """The state of a mix during one pass."""

    def __init__(
        self,
        op: "Mix",
        scope: Scope,
        inputs: Mapping[str, MixInput],
        marks: Mapping[str, SourceMark],
        totals: Totals,
    ) -> None:
        self._op, self._scope, self._inputs, self._marks = op, scope, inputs, marks
        self._totals, self._key = totals, scope.key(scope.order.mix_key)
        self._history_key = f"{scope.lane}:{self._key:x}"
        self._number = 0
        self._first: int | None = None
        """The first round under the current weights. None under a timetable."""
        self._use({name: mark.weight for name, mark in marks.items() if mark.weight})

    def open(self, position: Position) -> Stream:
        self._number, self._first = position[:2] if position else (0, None)
        while True:
            rule, end, rebuilt = self._phase()
            if rebuilt:  # Also if the pass ends here, since the window in hand then does.
                self._record(rule)
            if position is None and not self._plan(rule):
                break
            offset = position[3] if position else 0
            owners, sizes = self._lay_out()
            if position is not None:
                end = min(end or len(owners), self._end_in_hand(rule, position, sizes))
            span, offsets, time = self._take(owners[:end], position)
            if rebuilt:
                yield from self._rebuilding(span, offsets, offset, rule, time, sizes[:end])
            else:
                yield span.cut(int(np.searchsorted(offsets, offset)))
            self._number, position = self._number + 1, None
        self._scope.leave(self._totals)
        self._warn_if_early()

    def _use(self, weights: Weights) -> None:
        lane = self._scope.lane if self._scope.lanes > 1 else None
        self._weights, self._quotas = weights, Quotas(weights, lane)
        self._credits = CreditQuotas(self._quotas, self._inputs, self._op.in_tokens)

    def _phase(self) -> tuple[Rule, int | None, bool]:
        """The round's rule, the offset at which the history ends it, and whether to record it.

        A round is recorded in the history if it is being rebuilt under former weights.
        """
        for last, rule, *end in self._scope.weight_history.get(self._history_key, ()):
            if self._number <= last:
                return restored_rule(rule), end[0] if end and self._number == last else None, False
        return self._op.former or self._op.rule, None, self._op.former is not None

    def _record(self, rule: Rule, *end: int) -> None:
        history = self._scope.weight_history
        phases = history.get(self._history_key, [])
        if phases:
            last, its_rule, *its_end = phases[-1]
            if last == self._number or (not its_end and alike(its_rule, rule)):
                phases = phases[:-1]
        history[self._history_key] = [*phases, [self._number, rule, *end]]

    def _time(self, totals: Totals) -> int:
        """The rows or tokens that the sources have given, which is the clock of a timetable."""
        return sum((t.tokens or 0) if self._op.in_tokens else t.rows for t in totals.values())

    def _overall(self, time: int) -> int:
        """Convert a time of this lane to the timetable's time, which counts all lanes."""
        return time * self._op.lanes + self._scope.lane

    def _due(self, rule: Rule, time: int) -> tuple[Weights, float]:
        """The weights at this lane's time, and for how many of its rows or tokens they hold."""
        if not isinstance(rule, Timetable):
            return rule, math.inf
        weights, end = rule.at(now := self._overall(time))
        return weights, end if end == math.inf else -((now - end) // self._op.lanes)

    def _plan(self, rule: Rule) -> bool:
        """Set the quotas and marks of a new round. It returns False if the pass has ended."""
        op, size, time = self._op, self._scope.order.round_rows, self._time(self._totals)
        due, room = self._due(rule, time)
        if not (same := alike(due, self._weights)):
            self._use(due)
        if isinstance(rule, Timetable):
            self._first, wanted = None, rule.names_from(self._overall(time))
            counts = self._credits.counts(size, room, op.until, wanted)
        else:
            if not same or self._first is None:
                self._first = self._number
                for each in self._inputs.values():
                    each.earlier, each.credit = each.taken, 0
            counts = self._plain_counts((self._number - self._first + 1) * size)
        planned = dict(zip(due, zip(due.values(), counts, strict=True), strict=True))
        self._marks = {n: each.mark(*planned.get(n, ())) for n, each in self._inputs.items()}
        return any(counts)

    def _plain_counts(self, rows_by_then: int) -> list[int]:
        """Each source's quota under plain weights.

        Looking one row past a quota may find the source's end. That changes the quotas, so it
        repeats.
        """
        quotas, inputs = self._quotas, [self._inputs[name] for name in self._weights]
        while True:
            lengths = [each.left for each in inputs]
            totals = quotas.counts(rows_by_then, quotas.caps(self._op.until, lengths))
            counts = [n - each.taken + each.earlier for n, each in zip(totals, inputs, strict=True)]
            for each, quota in zip(inputs, counts, strict=True):
                each.look_past(quota)
            if lengths == [each.left for each in inputs]:
                return counts

    def _lay_out(self) -> tuple[Indices, Indices]:
        """For each row of the round, the index of its source among the weights, and its size."""
        if self._op.in_tokens:
            return self._credits.owners([self._marks[name].quota for name in self._weights])
        owners = owners_of(
            self._op.step, self._quotas, self._marks, derive(self._key, self._number)
        )
        return owners, np.broadcast_to(np.int64(1), len(owners))

    def _end_in_hand(self, rule: Rule, position: Position, sizes: Indices) -> int:
        """The offset at which the round of a saved position ends.

        That round keeps its saved weights. So it ends early if new weights must take effect within
        it, as they must under a schedule or with lanes.
        """
        offset = position[3]
        if not (self._op.at_once or isinstance(rule, Timetable)):
            return len(sizes)
        time = self._time(self._totals) + (0 if has_totals(position) else offset)
        due, room = self._due(rule, time)
        return int(offset + (rows_within(sizes[offset:], room) if alike(due, self._weights) else 1))

    def _take(self, owners: Indices, position: Position) -> tuple[Span, Indices, int]:
        """The round's rows, their offsets in it, and the time at which it starts."""
        op, metrics, names = self._op, self._scope.run.metrics, self._quotas.names
        rows, offsets, given = self._draw(owners)
        earlier, whole = self._totals, given.before(len(owners))
        format1 = None if has_totals(position) else position
        if position and not format1:
            earlier = added(earlier, given.before(position[3]), -1)
        self._totals = added(earlier, whole)
        for name, total in whole.items():
            metrics.count(name, "drawn", total.rows)
            if (source := self._inputs[name]).length is not None:
                again = min(total.rows, max(0, source.taken - source.length))
                metrics.count(f"{op.step}({name})", "repeated", again)
        if self._first is None:
            self._credits.settle([self._time({name: whole.get(name, Total())}) for name in names])
        head = (self._number, self._first, listed_marks(self._marks, self._weights))
        before = partial(_before, head, offsets, earlier, given, format1)
        return Span(rows, before), offsets, self._time(earlier)

    def _draw(self, owners: Indices) -> tuple[RowRefs, Indices, _RoundTotals]:
        """Take a row from the source that each of `owners` names. Also gives the rows' offsets.

        A source that a resume has removed or shortened leaves gaps in the offsets.
        """
        names = self._quotas.names
        by_source = np.argsort(owners.astype(np.uint16), kind="stable")
        edges = [0, *accumulate(np.bincount(owners, minlength=len(names)).tolist())]
        taken, parts = [], {}
        for name, (start, stop) in zip(names, pairwise(edges), strict=True):
            if (source := self._inputs.get(name)) is None:
                continue
            known = self._op.in_tokens or source.row_tokens
            tokens = source.sizes(stop - start, in_tokens=True) if known else None
            rows, passes = source.take(stop - start)
            if self._scope.tagged:
                rows = replace(rows, source=np.full(len(rows), source.number, np.uint16))
            taken.append(rows)
            parts[name] = _SourceRows(by_source[start : start + len(rows)], tokens, passes)
        rows = RowRefs.concat(taken)
        if len(rows) == len(owners):
            return rows[inverse(by_source)], np.arange(len(rows)), _RoundTotals(parts)
        offsets = np.concatenate([owners[:0], *(part.offsets for part in parts.values())])
        return rows[np.argsort(offsets)], np.sort(offsets), _RoundTotals(parts)

    def _rebuilding(
        self, span: Span, offsets: Indices, offset: int, rule: Rule, time: int, sizes: Indices
    ) -> Stream:
        """A round under former weights, in parts. The history ends it after the last part taken."""
        changes = {at: new for at, new in self._changes(time, sizes) if at > offset}
        for start, stop in pairwise([offset, *changes, len(sizes)]):
            if start in changes and not alike(changes[start], self._weights):
                warn(
                    "sample: the new schedule changes its weights among rows that a later window "
                    "had in hand when the state was saved. It takes effect after those."
                )
            self._record(rule, *([stop] if stop < len(sizes) else []))
            yield span.cut(*np.searchsorted(offsets, [start, stop]).tolist())

    def _changes(self, time: int, sizes: Indices) -> Iterator[tuple[int, Weights]]:
        """The offsets in a round from which each of the new rule's weights would hold."""
        at = 0
        while at < len(sizes):
            weights, room = self._due(self._op.rule, time + int(sizes[:at].sum()))
            yield at, weights
            at += rows_within(sizes[at:], room)

    def _warn_if_early(self) -> None:
        op, reached = self._op, self._time(self._totals) * self._op.lanes
        if isinstance(op.rule, Timetable) and reached < (last := op.rule.keys[-1]):
            warn(
                f"sample has ended after {reached:,} {'tokens' if op.in_tokens else 'rows'}, "
                f"before its schedule's key {last:,}, and the next pass starts the schedule again. "
                'Pass until="never".'
            )


def owners_of(step: str, quotas: Quotas, marks: Mapping[str, SourceMark], key: int) -> Indices:
    """The source of each row of a round that counts rows, as an index of `quotas.names`."""
    given = [marks[name] for name in quotas.names]
    counts = np.array([mark.quota for mark in given])
    if step == "round_robin":
        order = quotas.in_turn(np.array([mark.taken - mark.earlier for mark in given]), counts)
    else:
        order = permutation(key, int(counts.sum()))
    return np.repeat(np.arange(len(counts)), counts)[order]


def listed_marks(marks: Mapping[str, SourceMark], weights: Weights) -> dict[str, Position]:
    return {name: marks[name].listed() for name in (*weights, *marks)}


def _before(
    head: Sequence[Position],
    offsets: Indices,
    earlier: Totals,
    given: _RoundTotals,
    format1: Position,
    row: int,
) -> Position:
    """The position of a round's row.

    After a resume from state format 1, the first row keeps the saved position, which has no totals.
    Later steps compare the two.
    """
    offset = int(offsets[row])
    if format1 and offset == format1[-1]:
        return format1
    return [*head, offset, stored(added(earlier, given.before(offset)))]
