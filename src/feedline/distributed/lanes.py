"""Lanes: several copies of a pipeline, each over its own shard of the sources, which take turns.

A rank runs only the lanes that its rows come from, so shared work is divided among the ranks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from feedline.data.block import Block
from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.stream import Before, Position, Span, Stream, StreamReader
from feedline.data.totals import Total, Totals, added
from feedline.data.transform import Identity
from feedline.distributed.ranks import listed_lanes
from feedline.distributed.shards import shard_by_lane
from feedline.errors import ArgumentError
from feedline.ops.combine import Zip
from feedline.ops.mix.reweighting import among_lanes, reweighted_at_once
from feedline.ops.slice import Skip, Take
from feedline.order.indices import Indices, inverse
from feedline.order.spec import OrderSpec
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.plan.passes import WithOrder, order_of
from feedline.plan.physical import Operator, Scope

MOST_LANES = 4096

_MOST_TURNS = 64


def check_lanes(op: Op, lanes: int) -> None:
    if lanes > MOST_LANES:
        raise ArgumentError(f"lanes must be at most {MOST_LANES}, but it is {lanes}.")
    for each in op.walk():
        if isinstance(each, Take | Skip | Zip):
            raise ArgumentError(
                f"lanes is {lanes}, but {each.describe()} needs all rows in one place. "
                "Leave it out, or cache the pipeline up to there."
            )
    if not op.properties.endless:
        raise ArgumentError(
            f"lanes is {lanes}, but the pipeline ends, and its lanes would end at different "
            'steps. Make it endless with repeat() or until="never".'
        )


def in_lanes(op: Op, lanes: int, own: Sequence[int], step_rows: int) -> Op:
    """The plan in this many lanes, of which this rank runs `own`."""
    if lanes == 1:
        return op
    order, op = order_of(op, lanes), among_lanes(op, lanes)
    op = shard_by_lane(reweighted_at_once(op) if order.by_bytes else op, lanes, order)
    return WithOrder(Lanes(op, lanes, own, step_rows), order)


@dataclass(frozen=True, eq=False)
class Lanes(UnaryOp):
    """Row `i` comes from lane `i % lanes`. Only the `own` lanes run, and other rows are blanks."""

    lanes: int
    own: Sequence[int]
    step_rows: int
    """The rows in a step of all ranks. It decides which rank runs a lane, and never the order."""

    def identity(self) -> Identity:
        return Identity("lanes", {"lanes": self.lanes}, None)

    def describe(self) -> str:
        return f"lanes({self.lanes})"

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=below.schema,
            pending=below.pending,
            endless=True,
            counted=False,
            grouped=below.grouped,
            fixed_order=below.fixed_order,
            fixed_rows=below.fixed_rows,
            scatters=below.scatters,
            windowed=False,
            input_order="any",
        )

    def count(self) -> None:
        return None

    def size(self, order: OrderSpec) -> Size:
        return self.input.size(order)

    def lower(self) -> "LanesOperator":
        return LanesOperator(self)


class LanesOperator(Operator[Lanes]):
    """A position is `[row, {lane: its position}]`, for the own lanes."""

    def open(self, scope: Scope, position: Position) -> Stream:
        row, starts = position or (0, dict.fromkeys(map(str, self.op.own)))
        share = scope.share / min(self.op.lanes, scope.order.lanes_a_window)
        scope = replace(scope, share=share, task_share=max(share, 1 / len(self.op.own)))
        slots = np.arange(self.op.lanes)
        if scope.order.by_bytes:
            scope = replace(scope, lanes=self.op.lanes, own_slots=(0, 1))
            slots = 1 + inverse(listed_lanes(self.op.lanes, self.op.step_rows))
        readers = {
            lane: StreamReader(self.input.open(replace(scope, lane=lane), starts[str(lane)]))
            for lane in self.op.own
        }
        turns = 1
        while True:
            lanes = np.arange(row, row + turns * self.op.lanes) % self.op.lanes
            befores, taken = {}, []
            for lane, reader in readers.items():
                befores[lane] = reader.look(turns + 1).before
                taken.append(reader.take(turns).rows)
            own = np.isin(lanes, self.op.own)
            blanks = RowRefs.of(_Blank(), np.arange(len(lanes) - turns * len(taken)))
            order = inverse(np.argsort(np.where(own, lanes, self.op.lanes), kind="stable"))
            rows = RowRefs.concat([*taken, blanks])[order]
            rows = replace(rows, slot=slots[lanes].astype(np.uint16))
            yield Span(rows, partial(_before, befores, row, self.op.lanes))
            row, turns = row + len(lanes), min(2 * turns, _MOST_TURNS)

    def totals(self, position: Position) -> Totals:
        """The totals of this rank's lanes. A source's passes are those of its slowest lane."""
        each = [self.input.totals(position[1][str(lane)]) for lane in self.op.own if position]
        return {
            name: total._replace(passes=min(lane.get(name, Total()).passes for lane in each))
            for name, total in reduce(added, each, dict[str, Total]()).items()
        }


def _before(befores: Mapping[int, Before], first: int, lanes: int, row: int) -> Position:
    turns, place = divmod(row, lanes)
    positions = {
        str(lane): before(turns + ((lane - first) % lanes < place))
        for lane, before in befores.items()
    }
    return [first + row, positions]


class _Blank(LazyBlock):
    row_bytes = 0

    def take(self, index: Indices) -> Block:
        raise AssertionError("these rows belong to another rank's lanes")
