"""Makes a loader's `RankPlan` from its arguments, and makes it again when it no longer fits.

It stops fitting if the ranks turn out to be others, or if a loaded state was saved in another
order or at another revision of a table.
"""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, Literal

from feedline import scan
from feedline.distributed.ranks import Ranks, RankSlice
from feedline.distributed.steps import StepBuilder
from feedline.errors import ArgumentError, check_int
from feedline.loader.collate import Collator
from feedline.loader.epochs import Place, RankPlan
from feedline.loader.state import StateFormat
from feedline.ops.slice import Repeat
from feedline.order.spec import OrderSpec
from feedline.pipeline import Pipeline, op_of
from feedline.plan.logical import Op
from feedline.plan.passes import order_of, with_order
from feedline.runtime.run import RunOptions

_CACHED = ("one_pass", "op", "states")


@dataclass(eq=False)
class Planner:
    pipeline: Pipeline
    """The user's pipeline, with its tables at the revisions of the last state that was loaded."""
    batch_size: int | None
    seed: int
    lanes: int
    ranks: Ranks
    last: Literal["keep", "drop", "pad"]
    steps_per_epoch: int | Literal["count"] | None
    adds_valid: bool
    """Whether every batch gets the column `valid`."""
    collator: Collator
    options: RunOptions
    current: RankPlan | None = field(default=None, init=False)
    _saved_order: OrderSpec | None = field(default=None, init=False)

    def __getstate__(self) -> dict[str, Any]:
        """The plan is left out, so that the ranks are found again wherever the copy runs."""
        return {k: v for k, v in vars(self).items() if k not in _CACHED} | {"current": None}

    @cached_property
    def one_pass(self) -> Op:
        op = op_of(self.pipeline, "Loader")
        return with_order(op, self._saved_order) if self._saved_order else op

    @cached_property
    def op(self) -> Op:
        """What the loader runs: one pass, or under `steps_per_epoch` one pass after another."""
        return self._in_epochs(self.one_pass)

    @cached_property
    def states(self) -> StateFormat:
        return StateFormat(self.op, self.seed, self.lanes)

    def refreshed(self) -> RankPlan:
        """The plan for the ranks as they are now."""
        ranks = self.ranks.find()
        if self.current is None or ranks != self.current.rank_slice.ranks:
            self.current = self._plan_of(self.one_pass, ranks)
        return self.current

    def load(self, state: object, plan: RankPlan, *, strict: bool) -> Place:
        """Adopt a state's order and revisions, and return its place. A refusal changes nothing."""
        before, states = op_of(self.pipeline, "Loader"), self.states
        op = states.at_revisions_of(state, before)
        one_pass = states.in_order_of(state, op)
        if op is before and order_of(one_pass) == order_of(self.one_pass, self.lanes):
            one_pass = self.one_pass
        else:
            plan = self._plan_of(one_pass, plan.rank_slice.ranks)
            states = StateFormat(plan.op, self.seed, self.lanes)
        place = states.read(state, plan, self.options, strict=strict)
        self._saved_order = order_of(one_pass, self.lanes)
        self.pipeline = self.pipeline if op is before else Pipeline(op)
        self.one_pass, self.current, self.op, self.states = one_pass, plan, plan.op, states
        return place

    def _in_epochs(self, op: Op) -> Op:
        repeats = self.steps_per_epoch and not op.properties.endless
        return Repeat(op, None, as_epochs=True) if repeats else op

    def _plan_of(self, one_pass: Op, ranks: tuple[int, int]) -> RankPlan:
        op, collator = self._in_epochs(one_pass), self.collator.here()
        # A loaded state may have gone back to a revision of a table that has other types.
        columns = replace(collator.columns, types=op.properties.schema.types)
        collator = replace(collator, columns=columns)
        by_range = order_of(op, self.lanes).by_bytes
        rank_slice = RankSlice(int(self.batch_size or 1), *ranks, self.last, by_range)
        # The digest needs a checksum of the rows only if they do not follow from the position.
        # With lanes, ranks cannot have one in common, since each sees its own lanes only.
        summed = self.lanes == 1 and not op.properties.counted
        grouped = self.batch_size is None
        builder = StepBuilder(rank_slice, self.adds_valid, collator, grouped, summed)
        count = cache(partial(scan.count, one_pass, self.seed, self.options))
        return RankPlan(op, self.seed, self.lanes, self.steps_per_epoch, count, builder, collator)


def check_batch_size(op: Op, batch_size: int | None) -> None:
    if not op.properties.grouped:
        check_int("batch_size, without batch_by_length or batch_by,", batch_size, least=1)
    elif batch_size is not None:
        raise ArgumentError(
            f"batch_size is {batch_size!r}, but batch_by or batch_by_length has made the batches. "
            "Pass batch_size=None."
        )
    for each in op.walk():
        if len({below.properties.grouped for below in each.inputs.values()}) > 1:
            raise ArgumentError(
                "Only some of the pipelines that are joined have batch_by_length or batch_by."
            )
