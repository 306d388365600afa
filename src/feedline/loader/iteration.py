"""Where a loader stands in its stream, and how it moves: a step at a time, or by a jump."""

import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from feedline.data.stream import Position
from feedline.errors import ArgumentError, FeedlineError, check_int, warn
from feedline.loader.epochs import Place, RankPlan
from feedline.loader.jax_arrays import JaxArrays
from feedline.loader.planner import Planner
from feedline.loader.run_context import RunContext
from feedline.loader.stats import Diagnosis, Setup, diagnose
from feedline.shuffle_quality import warn_if_weak

_RESTARTS_ALLOWED = 2
"""An epoch may be started again this often before a warning says that it repeats its batches."""
_ADVISE_AFTER_SECONDS = 30

log = logging.getLogger(__name__)


class Progress(NamedTuple):
    """All that a step changes in a loader, so that it changes at once or not at all."""

    place: Place = Place()
    start: Place = Place()
    """Where a new iterator begins: the epoch's start, or the position last set."""
    steps: int = 0
    rows: int = 0
    position: Callable[[], Position] | None = None
    """Works out the position of `place`. That is put off, since most steps are never saved."""

    def with_position(self) -> "Progress":
        if self.position is None:
            return self
        return self._replace(place=replace(self.place, position=self.position()), position=None)


class Iteration:
    """The part of a loader that changes as it is used. The loader and its iterators share it."""

    def __init__(self, planner: Planner, context: RunContext, jax: JaxArrays | None) -> None:
        self.planner, self.context, self.jax = planner, context, jax
        self.progress = Progress()
        self.active: object = None
        """The token of the iterator that last began. Only that one may go on."""
        self._just_loaded = False
        self._restarts = 0
        self._may_advise = planner.one_pass.properties.endless

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"progress": self.progress.with_position()}

    def copy(self) -> "Iteration":
        """One that stands at the same place, and has workers of its own."""
        other = copy.copy(self)
        other.planner, other.context = copy.copy(self.planner), copy.copy(self.context)
        return other

    @property
    def place(self) -> Place:
        return self.progress.with_position().place

    @property
    def plan(self) -> RankPlan:
        """Until the first step, the ranks may change: `len` can come before the process group."""
        plan = self.planner.current
        return plan if plan is not None and self.progress.steps else self.planner.refreshed()

    def reseed(self, seed: int) -> None:
        if seed == self.planner.seed:
            return
        if self.progress == Progress():
            self.planner = replace(self.planner, seed=seed)
        else:
            warn(
                f"The loader keeps seed={self.planner.seed}, since it has already begun. Each "
                "epoch has a new order anyway. For another seed, make a new Loader."
            )

    def resize(self, batch_size: int | None) -> None:
        planner = self.planner
        if planner.current is not None and batch_size != planner.batch_size:
            plan, progress = planner.current.resized(batch_size or 1), self.progress.with_position()
            needed = [progress.place, progress.start] if plan.has_epochs else [progress.place]
            if not all(map(plan.has_lanes, needed)):
                raise ArgumentError(
                    f"With batch_size={batch_size}, this rank would need other lanes. Keep "
                    f"batch_size * world_size a multiple of lanes={plan.lanes}, or load the list "
                    "of all ranks' states first."
                )
            self.context.stop()
            planner.current, self.progress = plan, progress
        planner.batch_size = batch_size

    def load(self, state: object, *, strict: bool) -> None:
        self.move(place := self.planner.load(state, self.plan, strict=strict))
        log.info("Resuming in epoch %d, after %d rows.", place.epoch, place.rows)
        self._just_loaded = True

    def set_epoch(self, epoch: int) -> None:
        ahead = epoch - self.progress.place.epoch
        if not ahead or not (plan := self.plan).has_epochs:
            return
        here, place = self.place, plan.start_of(epoch)
        if ahead == -1 and self._just_loaded and not here.rows:
            warn(
                f"The loaded state has finished epoch {epoch}, and set_epoch starts it again. "
                "To go on instead, count epochs from loader.epoch."
            )
        if ahead > 0 and not plan.op.properties.endless:
            place = replace(place, totals=plan.totals(here))
        if plan.steps and ahead > 0 and here.position is not None:
            # From here and not from the start, since the batch size or the mix may have changed.
            rows = max(here.rows, ahead * plan.steps * plan.step_rows)
            if found := self._place_at(rows, plan):
                place = replace(found, epoch=epoch, rows=0, earlier=found.earlier + rows)
        self.move(place)

    def find(self, step: int | None, row: int | None, plan: RankPlan | None = None) -> Place:
        """The place of a step or a row of this epoch. `plan` is by default this rank's."""
        plan = plan or self.plan
        if (step is None) == (row is None):
            raise ArgumentError(f"Give either step or row, but they are {step!r} and {row!r}.")
        name, given, unit = ("row", row, 1) if step is None else ("step", step, plan.step_rows)
        rows = check_int(name, given, least=0) * unit
        within = plan.steps is None or rows < plan.steps * plan.step_rows
        if not within or (place := self._place_at(rows, plan)) is None:
            raise ArgumentError(f"{name} is {given}, but the epoch ends before that.")
        return place

    def move(self, place: Place) -> None:
        self.context.stop()
        self.progress = self.progress._replace(place=place, start=place, position=None)
        self._just_loaded = False
        self._restarts = 0

    def begin(self, token: object) -> None:
        """A new iterator takes over. If there are epochs, it goes back to the position last set."""
        self.active, self._just_loaded = token, False
        if not self.plan.has_epochs or self.place == self.progress.start:
            return
        self.context.stop()
        self.progress = self.progress._replace(place=self.progress.start, position=None)
        self._restarts += 1
        if self._restarts == _RESTARTS_ALLOWED + 1 and not self.planner.op.properties.fixed_order:
            warn(
                f"Epoch {self.place.epoch} keeps being started again, and gives the same batches "
                "each time. Keep one iterator, call set_epoch, or set steps_per_epoch."
            )

    def abandon(self) -> None:
        """An endless stream keeps its prefetched batches, since the next iterator carries on."""
        if self.planner.current is not None and self.planner.current.has_epochs:
            self.context.stop()

    def step(self) -> tuple[list[Any], bool]:
        """A list of the next batch, which is empty if there is none, and whether the epoch ends."""
        context, plan, progress = self.context, self.plan, self.progress
        before, start, steps, rows, _ = progress if context.running else progress.with_position()
        step = context.next(plan, before)
        place = plan.after(before, step, context.pass_end)
        if step is None or step.after is None:
            context.stop()
        position = step.after if step else None
        if ended := place.epoch != before.epoch:
            start = place = replace(place, position=position()) if position else place
            position, self._restarts = None, 0
            log.info("Epoch %d has ended.", before.epoch)
        if step is None:
            self.progress = Progress(place, start, steps, rows)
            return [], True
        if not steps and plan.lanes == 1:  # Lanes mix better, since each reads at other places.
            warn_if_weak(self.planner.one_pass)
        if step.events.get(("last", "repeated")):
            rank, world_size = plan.rank_slice.ranks
            warn(
                f"The last step has {step.rows} rows for {world_size} ranks, so rank "
                f'{rank} repeats one. Pass last="pad" to have it flagged, or last="drop".'
            )
        if self._may_advise and context.elapsed > _ADVISE_AFTER_SECONDS:
            self._may_advise = False
            if (found := self.diagnosis()).wants_lanes:
                warn(f"{found.advice} Lanes cannot be changed once a run has checkpoints.")
        self.progress = Progress(place, start, steps + 1, rows + step.rows, position)
        return [self._deliver(plan, step.batch)], ended

    def peek(self) -> Any:
        plan = self.plan
        return self._deliver(plan, self.context.one_step(plan, self.place))

    def diagnosis(self) -> Diagnosis:
        plan, context, metrics = self.plan, self.context, self.context.metrics
        world_size, threads = plan.rank_slice.world_size, context.options.executor == "threads"
        setup = Setup(self.planner.op, world_size, plan.lanes, threads, metrics.gil.holders())
        return diagnose(setup, metrics.work(), context.waited, context.elapsed)

    def _deliver(self, plan: RankPlan, batch: Any) -> Any:
        batch = plan.collator.deliver(batch)
        return self.jax(batch, self.planner.batch_size) if self.jax else batch

    def _place_at(self, rows: int, plan: RankPlan) -> Place | None:
        with self.context.side_run() as run:
            known = [self.place, self.progress.start]
            return run.in_context(lambda: plan.find(run, known, rows))


class BatchIterator(Iterator[Any]):
    """What `iter(loader)` returns. After an error it keeps raising, and never looks finished."""

    def __init__(self, iteration: Iteration) -> None:
        self._iteration = iteration
        self._token: object = None
        self._ended = False
        self._error: FeedlineError | None = None

    def __next__(self) -> Any:
        iteration = self._iteration
        if self._error is not None:
            raise self._error
        if self._ended:
            raise StopIteration
        if self._token is None:
            iteration.begin(token := object())
            self._token = token
        elif iteration.active is not self._token:
            raise ArgumentError("A newer iterator has taken over this loader. Use one at a time.")
        progress = iteration.progress
        try:
            batches, self._ended = iteration.step()
            if batches:
                return batches[0]
        except BaseException as error:
            # Ctrl-C can come at any point. The caller has no batch, so the step is taken back.
            iteration.progress, self._ended = progress, False
            self._error = error if isinstance(error, FeedlineError) else None
            iteration.context.stop()
            raise
        raise StopIteration

    def __del__(self) -> None:
        if self._token is not None and self._iteration.active is self._token and not self._ended:
            self._iteration.abandon()
