"""Dividing a stream into shards, for lanes and for ranks that need not take equal steps.

If steps need not be equal, no work has to be shared. So the stream is divided as near to the
sources as it can be without changing a row, and each shard reads, filters and maps only its own.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from feedline.data.stream import Before, Position, Span, Stream, numbered
from feedline.data.transform import Identity
from feedline.errors import DataError
from feedline.ops.combine import Concat
from feedline.ops.map_batches import MapBatches
from feedline.ops.shuffle import Shuffle
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec
from feedline.plan.apply import Apply
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.plan.passes import WithOrder, order_of
from feedline.plan.physical import Operator, Scope
from feedline.plan.read import Read

_STRIPE_ROWS = 256
_FRAGMENTS_A_RANK = 4
_ROW_BY_ROW = (Apply, Shuffle, Concat, WithOrder)
"""Operations that give the same rows from the shards of their input as from all of it."""


def shard_of(op: Op, index: int, shards: int, order: OrderSpec | None = None) -> Op:
    """The plan of one shard of a pass. All shards together hold each row once."""
    if shards == 1:
        return op
    whole, order = order is None, order or order_of(op)
    if order.by_bytes and not whole:  # Only a whole plan's ranges keep the stream's order.
        if isinstance(op, Read) and op.source.shards_by_bytes:
            return SelectShard(op, shards, index, groups=shards)
        if isinstance(op, _ROW_BY_ROW):
            return op.rewritten(lambda each: shard_of(each, index, shards, order))
    if _has_length(op):
        return SelectShard(op, shards, index, groups=None)
    if isinstance(op, MapBatches):  # Its runs of rows stay whole.
        unit = op.function.batch_rows
        if _has_length(op.input):
            return replace(op, input=SelectShard(op.input, shards, index, groups=None, stripe=unit))
        stripe = -(-_STRIPE_ROWS // unit) * unit
        return replace(op, input=SelectShard(op.input, shards, index, groups=1, stripe=stripe))
    if isinstance(op, _ROW_BY_ROW):
        return op.rewritten(lambda each: shard_of(each, index, shards, order))
    fragments = op.source.fragments(order) if isinstance(op, Read) else 0
    even = fragments and (fragments % shards == 0 or fragments >= _FRAGMENTS_A_RANK * shards)
    return SelectShard(op, shards, index, groups=shards if even else 1, stripe=_STRIPE_ROWS)


def shard_by_lane(op: Op, lanes: int, order: OrderSpec) -> Op:
    """The plan in which each lane reads its own shard of each source.

    If a source can be divided neither by bytes nor by rows, its fragments go to groups of lanes.
    There are as many groups as can get equal, or nearly equal, numbers of fragments.
    """
    if not isinstance(op, Read):
        return op.rewritten(lambda each: shard_by_lane(each, lanes, order))
    if order.by_bytes and op.source.shards_by_bytes:
        return SelectShard(op, lanes, None, groups=lanes)
    if order.by_bytes and _has_length(op):
        return SelectShard(op, lanes, None, groups=None)
    fragments = max(1, op.source.fragments(order))
    most = min(lanes, fragments // order.fragments_a_group)
    fair = [groups for groups in range(1, most + 1) if lanes % groups == 0]
    return SelectShard(op, lanes, None, groups=max([math.gcd(lanes, fragments), *fair]))


def _has_length(op: Op) -> bool:
    return op.properties.counted and op.count() is not None


@dataclass(frozen=True, eq=False)
class SelectShard(UnaryOp):
    """Keeps one of `shards` parts of its input."""

    shards: int
    index: int | None
    """Which shard to keep. None stands for that of the lane that runs it."""
    groups: int | None
    """The source's fragments are divided among this many groups of shards. All shards of a group
    read the same fragments, and take stripes of their rows in turn. With None, the input is
    counted, and a shard is one range of its stripes."""
    stripe: int = 1
    """The number of consecutive rows that go to the same shard."""

    def identity(self) -> Identity:
        return Identity("shard", {"shards": self.shards, "index": self.index}, None)

    def describe(self) -> str:
        return f"shard {'by lane' if self.index is None else self.index} of {self.shards}"

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=below.schema,
            pending=below.pending,
            endless=below.endless,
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
        return self.input.size(order)  # So that a later shuffle decides as it does for the whole.

    def lower(self) -> "SelectShardOperator":
        return SelectShardOperator(self)


class SelectShardOperator(Operator[SelectShard]):
    """A position is `[row of its group, input position]`, or `[row of the pass]` for a range."""

    def open(self, scope: Scope, position: Position) -> Stream:
        op = self.op
        if op.index is not None:
            return self._shard(scope, op.index, scope.number, position)
        if not scope.order.by_bytes:
            # Groups go round from pass to pass, so that an unshuffled source's largest does too.
            return self._shard(scope, scope.lane, scope.number, position)
        if scope.lanes == 1:
            return self.input.open(scope, position)
        # A shuffle sees the lane's rows only, so they must be drawn at random however few they are.
        fragment_bytes = scope.fragment_bytes or scope.order.least_fragment_bytes
        scope = replace(scope, scatter=True, fragment_bytes=fragment_bytes)
        return self._shard(scope, (scope.lane + scope.number) % op.shards, 0, position)

    def _shard(self, scope: Scope, index: int, rotation: int, position: Position) -> Stream:
        op = self.op
        if op.groups is None:
            yield from self._range(scope, index, position)
            return
        row, start = position or (0, None)
        (turn, group), sharing = divmod(index, op.groups), op.shards // op.groups
        shard = ((group + rotation) % op.groups, op.groups)
        for span in self.input.open(replace(scope, shard=shard), start):
            counted = span.counting(row)
            if sharing > 1:
                stripes = np.arange(row, row + len(span.rows)) // op.stripe
                mine = np.flatnonzero(stripes % sharing == turn)
                counted = Span(span.rows[mine], partial(_among, counted.before, mine))
            yield counted
            row += len(span.rows)
        if op.index is None and row <= turn and not scope.order.by_bytes:
            raise DataError(
                f"{op.input.describe()} has too few rows for lanes={op.shards}. Use fewer lanes."
            )

    def _range(self, scope: Scope, index: int, position: Position) -> Stream:
        op = self.op
        stripes = -(-(op.input.count() or 0) // op.stripe)
        start, stop = (stripes * each // op.shards * op.stripe for each in (index, index + 1))
        start = position[0] if position else start
        spans = self.input.from_row(scope, start) if start < stop else iter(())
        while start < stop and (span := next(spans, None)) is not None:
            yield numbered(span.rows[: stop - start], first=start)
            start += len(span.rows)


def _among(before: Before, places: Indices, row: int) -> Position:
    return before(int(places[row]))
