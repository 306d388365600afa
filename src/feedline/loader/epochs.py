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
    """Delivered in this epoch, on all ranks together."""
    earlier: int = 0
    """Rows of the stream that came before this epoch, if epochs carry on through it."""
    position: Position = None
    """None if it has to be worked out from the rows."""
    carried: Mapping[str, Any] = field(default_factory=dict)
    """What the epoch before left for this one to start from."""
    change: "Place | None" = None
    """Where a resume last changed this pass, which therefore cannot be run again from its start."""
    weight_history: Mapping[str, Any] = field(default_factory=dict)
    checksum: int = field(default=0, compare=False)
    """Of the rows of this pass so far, or of the pass that has just ended. It is for the digest.

    Within a window, positions are equal even on ranks that have kept different rows. This is not.
    """
    totals: Totals = field(default_factory=dict, compare=False)
    """What the sources of a mix gave in the passes before this one."""

    @property
    def in_pass(self) -> int:
        """The rows of the pass that came before it."""
        return self.earlier + self.rows


class Progress(NamedTuple):
    """All that a step changes in a loader, so that it changes at once or not at all."""

    place: Place = Place()
    start: Place = Place()
    """Where a new iterator begins: the epoch's start, or the position last set."""
    steps: int = 0
    rows: int = 0
    position: Callable[[], Position] | None = None
    """That of `place`, if it is yet to be worked out. Most steps are never saved."""

    def settled(self) -> "Progress":
        if self.position is None:
            return self
        return self._replace(place=replace(self.place, position=self.position()), position=None)


class Left(NamedTuple):
    """What a pass leaves as it ends: `Scope.carried` and `Scope.totals`."""

    carried: Mapping[str, Any]
    totals: Totals | None


@dataclass(frozen=True)
class RankPlan:
    """All that follows from a loader's rank and world size.

    An epoch is a pass, or else `steps` steps of an endless stream, or else there are none.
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
    def step_rows(self) -> int:
        return self.builder.rank_slice.step_rows

    @cached_property
    def own_lanes(self) -> list[int]:
        return self.builder.rank_slice.lanes(self.lanes) if self.lanes > 1 else [0]

    @cached_property
    def plan(self) -> Plan:
        return compile_plan(self._in_lanes)

    @cached_property
    def _in_lanes(self) -> Op:
        return in_lanes(self.op, self.lanes, self.own_lanes, self.step_rows)

    @cached_property
    def steps(self) -> int | None:
        """Nothing is counted until it is needed."""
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
        own = self.builder.rank_slice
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
        scope = replace(scope, own_slots=self.builder.rank_slice.slots, totals=totals)
        return replace(scope, carried=dict(place.carried), weight_history=history)

    def open(self, scope: Scope, place: Place, plan: Plan | None = None) -> Stream:
        root = (plan or self.plan).root
        if place.position is not None:
            return root.open(scope, place.position)
        return root.from_row(scope, place.in_pass)

    def start_of(self, epoch: int) -> Place:
        return Place(epoch, earlier=epoch * self.steps * self.step_rows if self.steps else 0)

    def totals(self, place: Place) -> Totals:
        """Of the sources of the mix that all rows come through, if there is one."""
        if (mix := main_mix(self.op)) is None:
            return {}
        totals = added(place.totals, self.plan.root.totals(place.position))
        return {name: totals.get(name, Total()) for name in (*mix.sources, *totals)}

    def has_lanes(self, place: Place) -> bool:
        """Whether the place tells where each of the own lanes stands."""
        if self.lanes == 1 or place.position is None:
            return True
        return all(str(lane) in place.position[1] for lane in self.own_lanes)

    def after(self, place: Place, step: Step | None, left: Left) -> Place:
        """The place after a step, but for the position that `step.after` gives.

        Without a step, the pass has ended.
        """
        rows = place.rows + (step.rows if step else 0)
        so_far = place.checksum if place.in_pass else 0
        checksum = (so_far + (step.checksum if step else 0)) % _CHECKSUMS
        if step is None or step.after is None:
            history = place.weight_history if left.carried else {}
            totals = added(place.totals, left.totals or {})
            return Place(
                place.epoch + 1,
                carried=left.carried,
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
        """The place `rows` rows into the epoch of the `known` places, or None if it is shorter."""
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
        return full + bool(short and self.builder.rank_slice.last != "drop")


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
