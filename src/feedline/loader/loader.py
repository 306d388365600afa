"""The Loader: a pipeline's stream as batches for one rank."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Literal, Self

from feedline import scan
from feedline.data.origin import Origin
from feedline.distributed.lanes import check_lanes
from feedline.distributed.ranks import Ranks, RankSlice
from feedline.distributed.steps import VALID, StepBuilder
from feedline.errors import (
    ArgumentError,
    FeedlineError,
    check_choice,
    check_int,
    warn,
)
from feedline.loader.arguments import check_batch_size, refusing_dataloader_arguments
from feedline.loader.collate import Collator
from feedline.loader.epochs import Place, Progress, RankPlan
from feedline.loader.jax_arrays import JaxArrays
from feedline.loader.run_context import RunContext
from feedline.loader.source_rows import SourceRow, source_rows
from feedline.loader.state import State, StateFormat
from feedline.loader.stats import Diagnosis, Setting, Stats, diagnose
from feedline.loader.transform import BatchFunction
from feedline.loader.wrapping import Wrapping
from feedline.media.image.options import Normalize
from feedline.ops.mix.sample import main_mix
from feedline.ops.slice import Repeat
from feedline.order.spec import OrderSpec
from feedline.pipeline import Pipeline, op_of
from feedline.plan.apply import masking
from feedline.plan.logical import Op, is_io_bound
from feedline.plan.passes import order_of, with_order
from feedline.runtime.budget import checked_folder, checked_memory
from feedline.runtime.run import RunOptions
from feedline.runtime.workers import ExecutorChoice
from feedline.shuffle_quality import warn_if_weak
from feedline.text.vocabulary import warn_if_vocabularies_differ

_DERIVED = ("_one_pass", "_op", "_format")
_RESTARTS_ALLOWED = 2
_ADVISE_AFTER_SECONDS = 30

log = logging.getLogger(__name__)


class Loader:
    """Batches of a pipeline for one rank, with equal steps on all ranks and exact resume.

    A step of the whole job is the next `batch_size * world_size` rows of the stream. Nothing
    starts before the first batch is asked for.

    >>> import feedline as fl
    >>> numbers = fl.source([{"n": n} for n in range(10)])
    >>> loader = fl.Loader(numbers, batch_size=4)
    >>> next(iter(loader))
    {'n': array([0, 1, 2, 3])}
    >>> resumed = fl.Loader(numbers, batch_size=2, rank=1, world_size=2)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed)
    [{'n': array([6, 7])}, {'n': array([9])}]

    Args:
        batch_size: Rows a step on this rank. None after `batch_by` or `batch_by_length`.
        rank, world_size, group: The data-parallel ones. Left out, they come at first use from
            `torch.distributed`, Ray Train, or `RANK` and `WORLD_SIZE`, or are 0 and 1.
        last: A short last step is shared out ("keep"), left out ("drop"), or filled ("pad"),
            which gives every batch the column `valid`.
        format: "numpy", "torch", "arrow" or "jax".
        pad: For each column, the value for its padding and for missing numbers; or a `Pad`, which
            also says which axes are padded and how far; or None, which keeps its arrays a list.
        collate: Makes the batch from a list of rows, in place of `format` and `pad`. After
            `source(raw=True)` it gets the items of the dataset, as a `collate_fn` does.
        device: Batches are tensors on this device. For CUDA, copying overlaps the model's work.
        normalize: For each column of uint8 images, a `normalize` as `decode_image` takes it. They
            become float32 with their channels first, on the device.
        steps_per_epoch: Epochs of this many steps, which carry on through the stream. "count"
            takes the number from one counting pass.
        workers: By default, this rank's share of the CPUs. 0 does all work in the caller.
        executor: "threads", "processes", or a `concurrent.futures.Executor`.
        memory: The budget for all buffers, in bytes or as in "512MB". It never affects order.
        spill: The folder for rows that the order needs at hand and that exceed `memory`. By
            default the system's temporary one.
        warn_after: The seconds that a function may take over one row before a warning names them.
        lanes: Divides the shared work of an endless pipeline among the ranks. It shapes the order,
            and each rank then has a state of its own.
        varlen: Batches of tokens also have the inputs of variable-length attention.
        sharding: A JAX `NamedSharding`. Batches are global arrays, and it gives the ranks.
        transform: `transform(batch, rng)` gives the batch to deliver, as for mixup. It runs on a
            worker thread, before `device` and `normalize`. The NumPy generator `rng`, and torch's
            random functions, follow from the seed, the epoch, the step's first row and the rank.
    """

    @refusing_dataloader_arguments
    def __init__(
        self,
        pipeline: Pipeline,
        batch_size: int | None,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        last: Literal["keep", "drop", "pad"] = "keep",
        format: Literal["numpy", "torch", "arrow", "jax"] = "numpy",
        pad: Mapping[str, Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        device: Any = None,
        normalize: Mapping[str, Normalize] | None = None,
        steps_per_epoch: int | Literal["count"] | None = None,
        workers: int | None = None,
        executor: ExecutorChoice = "threads",
        memory: int | str | None = None,
        lanes: int = 1,
        spill: str | os.PathLike[str] | None = None,
        warn_after: float | None = RunOptions.warn_after,
        varlen: bool = False,
        sharding: Any = None,
        transform: BatchFunction | None = None,
    ) -> None:
        self.pipeline = pipeline
        self._batch_size = batch_size
        self.lanes = check_int("lanes", lanes, least=1)
        self.seed = check_int("seed", seed, least=0)
        op = op_of(pipeline, "Loader")
        check_batch_size(op, batch_size)
        if self.lanes > 1:
            check_lanes(op, self.lanes)
        warn_if_vocabularies_differ(op)
        check_choice("format", format, ("numpy", "torch", "arrow", "jax"))
        self._jax = None
        if format == "jax" or sharding is not None:
            short = last == "keep" and not (op.properties.endless or steps_per_epoch)
            others = {"device": device, "normalize": normalize, "group": group}
            self._jax = JaxArrays.checked(sharding, format, short, varlen, pad, others)
            self._jax.check_batch_size(batch_size)
            format, (rank, world_size) = "jax", self._jax.ranks_given(rank, world_size)
        self._ranks = Ranks(rank, world_size, group)
        self._wrapping = Wrapping(Loader, ranks_given=self._ranks.given)
        check_choice("last", last, ("keep", "drop", "pad"))
        self._flagged = last == "pad" or masking(op.properties.pending) is not None
        if self._flagged and VALID in (op.columns or ()):
            raise ArgumentError(
                f"The loader adds the column {VALID!r}. Rename the one in the data."
            )
        if steps_per_epoch not in (None, "count"):
            check_int('steps_per_epoch, unless it is "count",', steps_per_epoch, least=1)
        if steps_per_epoch == "count" and op.properties.endless:
            raise ArgumentError('steps_per_epoch is "count", but the pipeline never ends.')

        self._last, self._steps = last, steps_per_epoch
        self._collator = Collator.checked(
            op, format, pad, collate, device, normalize, varlen, transform
        )
        options = RunOptions(
            executor, workers, checked_memory(memory), checked_folder(spill), warn_after
        )
        self._context = RunContext(options, is_io_bound(op))
        self._saved_order: OrderSpec | None = None
        self._as_saved = pipeline
        """With its tables at the revisions of the last state loaded."""
        self._settled: RankPlan | None = None
        self._progress = Progress()
        self._active: object = None
        self._may_advise, self._just_loaded = op.properties.endless, False
        self._restarts = 0

    @property
    def batch_size(self) -> int | None:
        """It may be set between any two batches, on all ranks alike. The stream stays the same."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int | None) -> None:
        check_batch_size(op_of(self.pipeline, "Loader"), batch_size)
        if self._jax:
            self._jax.check_batch_size(batch_size)
        if self._settled is not None and batch_size != self._batch_size:
            plan, progress = self._settled.resized(batch_size or 1), self._progress.settled()
            needed = [progress.place, progress.start] if plan.has_epochs else [progress.place]
            if not all(map(plan.has_lanes, needed)):
                raise ArgumentError(
                    f"With batch_size={batch_size}, this rank would need other lanes. Keep "
                    f"batch_size * world_size a multiple of lanes={self.lanes}, or load the list "
                    "of all ranks' states first."
                )
            self._context.stop()
            self._settled, self._progress = plan, progress
        self._batch_size = batch_size

    @property
    def row(self) -> int:
        """The rows of this epoch that came before the next batch, on all ranks together."""
        return self._progress.place.rows

    @property
    def rank(self) -> int:
        return self._rank_plan.builder.rank_slice.rank

    @property
    def world_size(self) -> int:
        return self._rank_plan.builder.rank_slice.world_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._progress.place.epoch

    def __iter__(self) -> Iterator[Any]:
        """The rest of an epoch, from the position last set. An endless stream carries on."""
        return _Batches(self) if self._wrapping.delivers(self) else iter(())

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume."""
        return self._rank_plan.length

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> State:
        """The position after the last batch delivered. Without lanes, all ranks have the same."""
        return self._format.write(self._place, self._rank_plan.own_lanes)

    def digest(self) -> str:
        """A short string that is equal on all ranks while they agree on the stream.

        It covers the seed, the steps, the files' names and sizes, the position, and which rows the
        job has had in this pass. Ranks that differ in it have read other data, or a step has kept
        other rows on each.
        """
        return self._format.digest(self._place)

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, strict: bool = True
    ) -> None:
        """Go on from a saved position, under any world size and batch size.

        The weights and sources of a mix may have changed. With lanes, pass all ranks' states.
        A Delta or Lance table is read at the state's revision, whatever was written since.
        `strict=False` also goes on after another length of `pack`, other filters or added files,
        and warns how many rows may repeat or be missed.
        """
        op = self._format.at_revisions_of(state, before := op_of(self._as_saved, "Loader"))
        one_pass = self._format.in_order_of(state, op)
        plan, states = self._rank_plan, self._format
        if op is before and order_of(one_pass) == order_of(self._one_pass, self.lanes):
            one_pass = self._one_pass
        else:
            plan = self._plan_of(one_pass, (self.rank, self.world_size))
            states = StateFormat(plan.op, self.seed, self.lanes)
        self._move(states.read(state, plan, self._context.options, strict=strict))
        self._saved_order = order_of(one_pass, self.lanes)
        self._as_saved = self._as_saved if op is before else Pipeline(op)
        self._one_pass, self._settled, self._op, self._format = one_pass, plan, plan.op, states
        log.info("Resuming in epoch %d, after %d rows.", self.epoch, self._place.rows)
        self._just_loaded = True

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless it is the current one or there are no epochs."""
        ahead = check_int("epoch", epoch, least=0) - self.epoch
        if not ahead or not (epochs := self._rank_plan).has_epochs:
            return
        if ahead == -1 and self._just_loaded and not self._place.rows:
            warn(
                f"The loaded state has finished epoch {epoch}, and set_epoch starts it again. "
                "To go on instead, count epochs from loader.epoch."
            )
        place = epochs.start_of(int(epoch))
        if ahead > 0 and not self._op.properties.endless:
            place = replace(place, totals=epochs.totals(self._place))
        if epochs.steps and ahead > 0 and self._place.position is not None:
            # From here and not from the start, since the batch size or the mix may have changed.
            rows = max(self._place.rows, ahead * epochs.steps * epochs.step_rows)
            if found := self._place_at(rows, epochs):
                place = replace(found, epoch=int(epoch), rows=0, earlier=found.earlier + rows)
        self._move(place)

    def seek(self, step: int | None = None, *, row: int | None = None) -> None:
        """Go to a step, or to a `row` of the stream. Both count from the start of the epoch."""
        self._move(self._find(step, row))

    def peek(self) -> Any:
        """The batch after the last one delivered. Neither the position nor the stats move."""
        plan = self._rank_plan
        return self._deliver(plan, self._context.one_step(plan, self._place))

    def origin(self, step: int | None = None, *, row: int | None = None) -> list[list[Origin]]:
        """The file and row of each row in this rank's batch at a step, or in the step that starts
        at `row`. A packed row has several."""
        return self._context.origins(self._rank_plan, self._find(step, row))

    def source_rows(self, step: int | None = None, *, row: int | None = None) -> list[SourceRow]:
        """What the sources gave for a step of the whole job: the text behind every rank's batch."""
        ranks = self._rank_plan.builder.rank_slice
        whole = self._rank_plan.resized(ranks.step_rows, (0, 1))
        return source_rows(whole, self._find(step, row, whole), ranks, self._context.options)

    def stats(self) -> Stats:
        """Rows, bytes, time and errors by step. Printed, it names the bottleneck and a remedy."""
        context, metrics = self._context, self._context.metrics
        steps, rows = self._progress.steps, self._progress.rows
        counts = (metrics.events(), metrics.errors(), metrics.work(), metrics.drawn())
        times, moved = (context.waited, context.elapsed), metrics.traffic
        traffic = (moved.nbytes, moved.requests, moved.sent, moved.received)
        holders, place = metrics.gil.holders(), self._place
        sources = self._rank_plan.totals(place) if main_mix(self._op) else {}
        return Stats(steps, rows, *counts, *times, self._diagnosis(), *traffic, holders, sources)

    def close(self) -> None:
        """End all threads and processes. The position stays, and using the loader starts anew."""
        self._context.close()

    def __repr__(self) -> str:
        return f"<Loader: batches of {self.batch_size}, epoch {self.epoch}, of {self.pipeline!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Ranks are found again wherever the copy runs."""
        state = {k: v for k, v in self.__dict__.items() if k not in _DERIVED}
        return state | {"_settled": None, "_progress": self._progress.settled()}

    @cached_property
    def _one_pass(self) -> Op:
        op = op_of(self._as_saved, "Loader")
        return with_order(op, self._saved_order) if self._saved_order else op

    @cached_property
    def _op(self) -> Op:
        return self._in_epochs(self._one_pass)

    def _in_epochs(self, op: Op) -> Op:
        return Repeat(op, None, as_epochs=True) if self._steps and not op.properties.endless else op

    @cached_property
    def _format(self) -> StateFormat:
        return StateFormat(self._op, self.seed, self.lanes)

    @property
    def _place(self) -> Place:
        return self._progress.settled().place

    @property
    def _rank_plan(self) -> RankPlan:
        """Until the first step, the ranks may change: `len` can come before the process group."""
        plan = self._settled
        if plan is not None and self._progress.steps:
            return plan
        ranks = self._ranks.find()
        if plan is None or ranks != plan.builder.rank_slice.ranks:
            plan = self._settled = self._plan_of(self._one_pass, ranks)
        return plan

    def _plan_of(self, one_pass: Op, ranks: tuple[int, int]) -> RankPlan:
        op, collator = self._in_epochs(one_pass), self._collator.here()
        # A loaded state may have gone back to a revision of a table that has other types.
        columns = replace(collator.columns, types=op.properties.schema.types)
        collator = replace(collator, columns=columns)
        by_range = order_of(op, self.lanes).by_bytes
        rank_slice = RankSlice(int(self.batch_size or 1), *ranks, self._last, by_range)
        # A counted pipeline's rows follow from its position, and a rank has its own lanes only.
        summed = self.lanes == 1 and not op.properties.counted
        builder = StepBuilder(rank_slice, self._flagged, collator, self.batch_size is None, summed)
        count = cache(partial(scan.count, one_pass, self.seed, self._context.options))
        return RankPlan(op, self.seed, self.lanes, self._steps, count, builder, collator)

    def _diagnosis(self) -> Diagnosis:
        context = self._context
        threads = context.options.executor == "threads"
        setting = Setting(
            self._op, self.world_size, self.lanes, threads, context.metrics.gil.holders()
        )
        return diagnose(setting, context.metrics.work(), context.waited, context.elapsed)

    def _deliver(self, plan: RankPlan, batch: Any) -> Any:
        batch = plan.collator.deliver(batch)
        return self._jax(batch, self._batch_size) if self._jax else batch

    def _find(self, step: int | None, row: int | None, plan: RankPlan | None = None) -> Place:
        plan = plan or self._rank_plan
        if (step is None) == (row is None):
            raise ArgumentError(f"Give either step or row, but they are {step!r} and {row!r}.")
        name, given, unit = ("row", row, 1) if step is None else ("step", step, plan.step_rows)
        rows = check_int(name, given, least=0) * unit
        within = plan.steps is None or rows < plan.steps * plan.step_rows
        if not within or (place := self._place_at(rows, plan)) is None:
            raise ArgumentError(f"{name} is {given}, but the epoch ends before that.")
        return place

    def _place_at(self, rows: int, plan: RankPlan) -> Place | None:
        with self._context.side_run() as run:
            known = [self._place, self._progress.start]
            return run.as_own(lambda: plan.find(run, known, rows))

    def _move(self, place: Place) -> None:
        self._context.stop()
        self._progress = self._progress._replace(place=place, start=place, position=None)
        self._just_loaded = False
        self._restarts = 0

    def _begin(self, token: object) -> None:
        self._active, self._just_loaded = token, False
        if not self._rank_plan.has_epochs or self._place == self._progress.start:
            return
        self._context.stop()
        self._progress = self._progress._replace(place=self._progress.start, position=None)
        self._restarts += 1
        if self._restarts == _RESTARTS_ALLOWED + 1 and not self._op.properties.fixed_order:
            warn(
                f"Epoch {self.epoch} keeps being started again, and gives the same batches each "
                "time. Keep one iterator, call set_epoch, or set steps_per_epoch."
            )

    def _abandon(self) -> None:
        # An endless stream keeps its prefetched batches, since the next iterator carries on.
        if self._settled is not None and self._settled.has_epochs:
            self._context.stop()

    def _step(self) -> tuple[list[Any], bool]:
        """The next batch, if there is one, and whether the epoch has ended."""
        context, plan, progress = self._context, self._rank_plan, self._progress
        before, start, steps, rows, _ = progress if context.running else progress.settled()
        step = context.next(plan, before)
        place = plan.after(before, step, context.left)
        if step is None or step.after is None:
            context.stop()
        position = step.after if step else None
        if ended := place.epoch != before.epoch:
            start = place = replace(place, position=position()) if position else place
            position, self._restarts = None, 0
            log.info("Epoch %d has ended.", before.epoch)
        if step is None:
            self._progress = Progress(place, start, steps, rows)
            return [], True
        if not steps and self.lanes == 1:  # Lanes are that many more places.
            warn_if_weak(self._one_pass)
        if step.events.get(("last", "repeated")):
            warn(
                f"The last step has {step.rows} rows for {self.world_size} ranks, so rank "
                f'{self.rank} repeats one. Pass last="pad" to have it flagged, or last="drop".'
            )
        if self._may_advise and context.elapsed > _ADVISE_AFTER_SECONDS:
            self._may_advise = False
            if (found := self._diagnosis()).wants_lanes:
                warn(f"{found.advice} Lanes cannot be changed once a run has checkpoints.")
        self._progress = Progress(place, start, steps + 1, rows + step.rows, position)
        return [self._deliver(plan, step.batch)], ended


class _Batches(Iterator[Any]):
    """Once it has failed it keeps failing, so that it never looks like one that finished."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._token: object = None
        self._ended = False
        self._error: FeedlineError | None = None

    def __next__(self) -> Any:
        loader = self._loader
        if self._error is not None:
            raise self._error
        if self._ended:
            raise StopIteration
        if self._token is None:
            loader._begin(token := object())
            self._token = token
        elif loader._active is not self._token:
            raise ArgumentError("A newer iterator has taken over this loader. Use one at a time.")
        progress = loader._progress
        try:
            batches, self._ended = loader._step()
            if batches:
                return batches[0]
        except BaseException as error:
            # Ctrl-C can come at any point. The caller has no batch, so the step is taken back.
            loader._progress, self._ended = progress, False
            self._error = error if isinstance(error, FeedlineError) else None
            loader._context.stop()
            raise
        raise StopIteration

    def __del__(self) -> None:
        if self._token is not None and self._loader._active is self._token and not self._ended:
            self._loader._abandon()
