"""One rank's plan, and the rules of epochs: where they start, when they end, and what follows."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from feedline.data.refs import RowRefs
from feedline.data.stream import Position, Stream, without_first
from feedline.data.totals import Total, Totals, added
from feedline.distributed.lanes import in_lanes
from feedline.distributed.ranks import RankSlice
from feedline.distributed.steps import Step, StepBuilder
from feedline.errors import ArgumentError, LengthError
from feedline.loader.collate import Collator
from feedline.ops.mix.sample import main_mix
from feedline.plan.logical import Op
from feedline.plan.passes import Plan, compile_plan
from feedline.plan.physical import Scope
from feedline.runtime.progress import counting
from feedline.runtime.run import Run

_QUIET_SECONDS = 2.0
_CHECKSUMS = 1 << 64


@dataclass(slots=True)
class Place:
    """Where the next step starts. It is never changed, but a frozen class is slow to make."""

    epoch: int = 0
    rows: int = 0
    """The rows that were delivered in this epoch, on all ranks together."""
    earlier: int = 0
    """Rows of the stream that came before this epoch, if epochs carry on through it."""
    position: Position = None
    """None if it has to be worked out from the rows."""
    carried: Mapping[str, Any] = field(default_factory=dict)
    """What the epoch before left for this one to start from."""
    change: "Place | None" = None
    """Where a resume last changed this pass, which therefore cannot be run again from its start."""
    weight_history: Mapping[str, Any] = field(default_factory=dict)
    """The former weights of mixes, for the rounds that began before a resume changed them."""
    checksum: int = field(default=0, compare=False)
    """A sum over the rows of this pass so far, or of the pass that has just ended.

    The digest needs it: within a window, ranks that have kept different rows have equal positions.
    """
    totals: Totals = field(default_factory=dict, compare=False)
    """What the sources of a mix gave in the passes before this one."""

    @property
    def in_pass(self) -> int:
        """The rows of the pass that came before it."""
        return self.earlier + self.rows


class PassEnd(NamedTuple):
    """What a pass hands to the next one. The running pass fills these in, through its `Scope`."""

    carried: Mapping[str, Any]
    totals: Totals | None


@dataclass(frozen=True)
class RankPlan:
    """The compiled pipeline of one rank, with all that follows from its rank and the world size.

    An epoch is one pass over the data. With `steps_per_epoch` it is that many steps of an endless
    stream. An endless stream without `steps_per_epoch` has no epochs.
    """

    op: Op
    seed: int
    lanes: int
    steps_per_epoch: int | Literal["count"] | None
    count: Callable[[], int]
    """Runs one pass of the pipeline, and gives its rows."""
    builder: StepBuilder
    collator: Collator

    @property
    def rank_slice(self) -> RankSlice:
        return self.builder.rank_slice

    @property
    def step_rows(self) -> int:
        return self.builder.rank_slice.step_rows

    @cached_property
    def own_lanes(self) -> list[int]:
        return self.rank_slice.lanes(self.lanes) if self.lanes > 1 else [0]

    @cached_property
    def plan(self) -> Plan:
        return compile_plan(self._in_lanes)

    @cached_property
    def _in_lanes(self) -> Op:
        return in_lanes(self.op, self.lanes, self.own_lanes, self.step_rows)

    @cached_property
    def steps(self) -> int | None:
        """`steps_per_epoch` as a number. The rows are counted only when this is first needed."""
        if self.steps_per_epoch == "count":
            return max(1, self._steps_in(self.count()))
        return self.steps_per_epoch and int(self.steps_per_epoch)

    @property
    def has_epochs(self) -> bool:
        return self.steps_per_epoch is not None or not self.op.properties.endless

    @property
    def length(self) -> int:
        """The steps in a whole epoch."""
        if self.steps is not None:
            return self.steps
        if (rows := self.op.count()) is None:
            endless = self.op.properties.endless
            why = "never ends" if endless else "must be run to be counted"
            how = "a number" if endless else 'a number, or "count"'
            raise LengthError(f"The pipeline {why}. For a length, set steps_per_epoch to {how}.")
        return self._steps_in(rows)

    def resized(self, batch_size: int, ranks: tuple[int, int] | None = None) -> "RankPlan":
        own = self.rank_slice
        rank, world_size = ranks or own.ranks
        own = replace(own, batch_size=batch_size, rank=rank, world_size=world_size)
        return replace(self, builder=replace(self.builder, rank_slice=own))

    def pass_of(self, place: Place) -> int:
        """An endless stream is one pass, however many epochs it is cut into."""
        return 0 if self.op.properties.endless else place.epoch

    def scope(self, run: Run, place: Place) -> Scope:
        scope = self.plan.scope(run, self.seed, self.pass_of(place))
        history = dict(place.weight_history)
        totals: dict[str, Total] | None = {} if main_mix(self.op) else None
        scope = replace(scope, own_slots=self.rank_slice.slots, totals=totals)
        return replace(scope, carried=dict(place.carried), weight_history=history)

    def open(self, scope: Scope, place: Place, plan: Plan | None = None) -> Stream:
        root = (plan or self.plan).root
        if place.position is not None:
            return root.open(scope, place.position)
        return root.from_row(scope, place.in_pass)

    def start_of(self, epoch: int) -> Place:
        return Place(epoch, earlier=epoch * self.steps * self.step_rows if self.steps else 0)

    def totals(self, place: Place) -> Totals:
        """What each source has given by this place, if all rows come through one mix."""
        if (mix := main_mix(self.op)) is None:
            return {}
        totals = added(place.totals, self.plan.root.totals(place.position))
        return {name: totals.get(name, Total()) for name in (*mix.sources, *totals)}

    def has_lanes(self, place: Place) -> bool:
        """Whether the place tells where each of this rank's lanes stands."""
        if self.lanes == 1 or place.position is None:
            return True
        return all(str(lane) in place.position[1] for lane in self.own_lanes)

    def after(self, place: Place, step: Step | None, end: PassEnd) -> Place:
        """The place after a step. It lacks its position, which `step.after` works out on demand.

        If there is no step, the pass has ended.
        """
        rows = place.rows + (step.rows if step else 0)
        so_far = place.checksum if place.in_pass else 0
        checksum = (so_far + (step.checksum if step else 0)) % _CHECKSUMS
        if step is None or step.after is None:
            history = place.weight_history if end.carried else {}
            totals = added(place.totals, end.totals or {})
            return Place(
                place.epoch + 1,
                carried=end.carried,
                weight_history=history,
                checksum=checksum,
                totals=totals,
            )
        place = Place(  # `replace` takes three times as long.
            place.epoch,
            rows,
            place.earlier,
            None,
            place.carried,
            place.change,
            place.weight_history,
            checksum,
            place.totals,
        )
        if self.steps and rows // self.step_rows >= self.steps:
            return replace(place, epoch=place.epoch + 1, rows=0, earlier=place.earlier + rows)
        return place

    def find(self, run: Run, known: Sequence[Place], rows: int) -> Place | None:
        """The place `rows` rows into the epoch, or None if the epoch is shorter.

        `known` are places in that epoch, the current one first. Unless rows can be found without
        reading them, the stream is run forward from the nearest of those.
        """
        here, target = known[0], known[0].earlier + rows
        placed = [each for each in (*known, here.change) if each and each.position is not None]
        passed = [each for each in placed if each.in_pass <= target and self.has_lanes(each)]
        if here.change is not None and not passed:
            raise ArgumentError(
                "That step came before the resume that changed the mix or the pipeline. Load a "
                "state from before it into the former pipeline."
                if target < here.change.in_pass
                else "A resume has changed the mix or the pipeline, and this rank has followed its "
                "own lanes only. Load the list of all ranks' states."
            )
        start = max(passed, key=lambda each: each.in_pass, default=Place())
        # No column is needed: only the shared work that decides on rows has to run.
        root = compile_plan(self._in_lanes, frozenset()).root
        scope = replace(self.scope(run, here), own_slots=(0, 0))
        checksum = start.checksum

        def add(skipped: RowRefs) -> None:
            nonlocal checksum
            checksum = (checksum + int(skipped.keys().sum())) % _CHECKSUMS

        if root.op.properties.counted and here.change is None:
            stream = root.from_row(scope, target)
        else:
            skip = target - start.in_pass
            stream = _with_progress(root.open(scope, start.position), skip)
            stream = without_first(stream, skip, add if self.builder.summed else None)
        if (span := next((span for span in stream if len(span.rows)), None)) is None:
            return None
        return replace(here, rows=rows, position=span.before(0), checksum=checksum)

    def _steps_in(self, rows: int) -> int:
        full, short = divmod(rows, self.step_rows)
        return full + bool(short and self.rank_slice.last != "drop")


def _with_progress(stream: Stream, total: int) -> Stream:
    """Shows a bar on a terminal, once running forward has taken a while."""
    start, done = time.monotonic(), 0
    for span in stream:
        yield span
        done += len(span.rows)
        if time.monotonic() - start > _QUIET_SECONDS:
            break
    else:
        return
    with counting("Seeking", done, total) as advance:
        for span in stream:
            advance(len(span.rows))
            yield span
