"""One rank's plan, and the rules of epochs: where they start, when they end, and what follows."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from feedline.data.refs import RowRefs
from feedline.data.stream import Position, Stream, without_first
from feedline.distributed.lanes import in_lanes
from feedline.distributed.steps import Step, StepBuilder
from feedline.errors import ArgumentError, LengthError
from feedline.loader.collate import Collator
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
    reweighted: bool = False
    """A mix has changed since this pass began, so the pass cannot be run again from its start."""
    weight_history: Mapping[str, Any] = field(default_factory=dict)
    checksum: int = field(default=0, compare=False)
    """Of the rows of this pass so far, or of the pass that has just ended. It is for the digest.

    Within a window, positions are equal even on ranks that have kept different rows. This is not.
    """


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

    def scope(self, run: Run, place: Place) -> Scope:
        scope = self.plan.scope(run, self.seed, 0 if self.op.properties.endless else place.epoch)
        history = dict(place.weight_history)
        scope = replace(scope, own_slots=self.builder.rank_slice.slots)
        return replace(scope, carried=dict(place.carried), weight_history=history)

    def open(self, scope: Scope, place: Place, plan: Plan | None = None) -> Stream:
        root = (plan or self.plan).root
        if place.position is not None:
            return root.open(scope, place.position)
        return root.from_row(scope, place.earlier + place.rows)

    def start_of(self, epoch: int) -> Place:
        return Place(epoch, earlier=epoch * self.steps * self.step_rows if self.steps else 0)

    def after(self, place: Place, step: Step | None, carried: Mapping[str, Any]) -> Place:
        """The place after a step, but for the position that `step.after` gives.

        Without a step, the pass has ended.
        """
        rows = place.rows + (step.rows if step else 0)
        so_far = place.checksum if place.earlier + place.rows else 0
        checksum = (so_far + (step.checksum if step else 0)) % _CHECKSUMS
        if step is None or step.after is None:
            history = place.weight_history if carried else {}
            return Place(
                place.epoch + 1, carried=carried, weight_history=history, checksum=checksum
            )
        place = Place(  # `replace` takes three times as long.
            place.epoch,
            rows,
            place.earlier,
            None,
            place.carried,
            place.reweighted,
            place.weight_history,
            checksum,
        )
        if self.steps and rows // self.step_rows >= self.steps:
            return replace(place, epoch=place.epoch + 1, rows=0, earlier=place.earlier + rows)
        return place

    def find(self, run: Run, known: Sequence[Place], rows: int) -> Place | None:
        """The place `rows` rows into the epoch of the `known` places, or None if it is shorter."""
        passed = [place for place in known if place.position is not None and place.rows <= rows]
        start = max(passed, key=lambda place: place.rows, default=known[0])
        if start.reweighted and not passed:
            raise ArgumentError("That step came before the resume that changed the mix.")
        # No column is needed: only the shared work that decides on rows has to run.
        root = compile_plan(self._in_lanes, frozenset()).root
        scope = replace(self.scope(run, start), own_slots=(0, 0))
        checksum = start.checksum if passed else 0

        def add(skipped: RowRefs) -> None:
            nonlocal checksum
            checksum = (checksum + int(skipped.keys().sum())) % _CHECKSUMS

        if root.op.properties.counted and not start.reweighted:
            stream = root.from_row(scope, start.earlier + rows)
        else:
            skip = rows - start.rows if passed else start.earlier + rows
            stream = _with_progress(root.open(scope, start.position if passed else None), skip)
            stream = without_first(stream, skip, add if self.builder.summed else None)
        if (span := next((span for span in stream if len(span.rows)), None)) is None:
            return None
        return replace(start, rows=rows, position=span.before(0), checksum=checksum)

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
