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

    A step of the whole job is the next `batch_size * world_size` rows of the stream, and all ranks
    take the same number of steps. Nothing starts before the first batch is asked for. Use the
    loader in a `with` block, or call `close`, to end its threads and processes.

    A batch is a dict of columns, and is yours to change. A column whose rows differ in length is
    padded: tokens get an `attention_mask`, and any other column gets `<column>_length`. If the
    data already has a column of that name, it must say the same. Strings stay lists.

    Args:
        pipeline: The rows to deliver.
        batch_size: The rows of a batch on this rank. Pass None after `batch_by_length` or
            `batch_by`, which make the batches themselves.
        seed: Decides all shuffles, mixes and random numbers of the run. Give all ranks the same.
        rank: This process's data-parallel rank. Give it together with `world_size`. If both are
            None, they come at first use from `torch.distributed`, from Ray Train, or from the
            variables `RANK` and `WORLD_SIZE`. Without any of those they are 0 and 1.
        world_size: The number of data-parallel ranks.
        group: A process group or a `DeviceMesh` that gives `rank` and `world_size`.
        last: What becomes of a last step that has too few rows. `"keep"` shares them out, and a
            rank that would get none repeats a row, with a warning. `"drop"` leaves the step out.
            `"pad"` fills it, and gives every batch the column `valid`, which is False for filler.
        format: What a batch's columns are: `"numpy"`, `"torch"`, `"jax"` or `"arrow"`.
        pad: A dict by column. A number is the value for the column's padding and for its missing
            numbers, null or NaN. A `Pad` also says which axes are padded, and how far. None keeps
            the column's arrays in a list. Without an entry, a missing float is NaN, and a missing
            integer makes the column a list in that batch.
        collate: Makes the batch from a list of rows, in place of `format` and `pad`. After
            `source(raw=True)` it gets the dataset's own items, as a `collate_fn` does.
        device: A torch device. Batches are then tensors on it. For CUDA, they are copied while
            the model works.
        normalize: A dict by column of `uint8` images or videos, with channels last or first. Each
            value is True, `"imagenet"` or `(mean, std)`, as for `decode_image`. The images become
            `float32` with their channels first, on the device.
        steps_per_epoch: Each epoch has this many steps, and the next epoch continues where the
            last one stopped. `"count"` takes the number from one counting pass. With None, an
            epoch is one pass over the data.
        workers: How many steps of the pipeline run at once. None is this rank's share of the CPUs,
            up to 16, and 0 does all work in the caller.
        executor: Where the pipeline's steps run: `"threads"`, `"processes"`, `"ray"` or a
            `concurrent.futures.Executor`. It never changes the order.
        memory: The budget for all buffers, in bytes or as in `"512MB"`. It never changes the
            order. With None, each kind of buffer has a limit of its own.
        lanes: Runs this many copies of an endless pipeline, each over its own shard of the data,
            so that the ranks divide the work that each would otherwise repeat. It changes the
            order, and each rank then has a state of its own.
        spill: The local folder for rows that a shuffle or a mix must hold and that exceed
            `memory`. None is the system's temporary folder.
        warn_after: The seconds that your function may spend on one row before a warning names the
            step and the row. None turns that warning off.
        varlen: Adds the inputs of variable-length attention, as Transformers'
            `DataCollatorWithFlattening` does: `cu_seq_lens_q`, `cu_seq_lens_k`, `seq_idx`,
            `max_length_q` and `max_length_k`. Packed rows keep their shape and count as laid end
            to end, with a row's padding as a sequence of its own. Documents that are not packed
            lose their padding and become one row.
        sharding: A JAX `NamedSharding`. Batches are then global arrays, and the sharding gives
            `rank` and `world_size`. Such a loader cannot be pickled.
        transform: `transform(batch, rng)` returns the batch to deliver, as for mixup. It runs on a
            worker thread, before `device` and `normalize`. The NumPy generator `rng`, and torch's
            random functions, follow from the seed, the epoch, the step's first row and the rank.

    Attributes:
        pipeline: The pipeline, as it was given.
        seed: The seed, as it was given.
        lanes: The number of lanes, as it was given.

    Example:
        One rank takes a step, and then the second of two ranks resumes from its state.

        >>> import feedline as fl
        >>> numbers = fl.source([{"n": n} for n in range(10)])
        >>> loader = fl.Loader(numbers, batch_size=4)
        >>> next(iter(loader))
        {'n': array([0, 1, 2, 3])}
        >>> resumed = fl.Loader(numbers, batch_size=2, rank=1, world_size=2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [{'n': array([6, 7])}, {'n': array([9])}]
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
        """The rows of a batch on this rank.

        You may set it between any two batches, to the same number on all ranks. The stream stays
        the same, and steps are then counted in the new size.
        """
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
        """This process's data-parallel rank, as it was given or found."""
        return self._rank_plan.builder.rank_slice.rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks, as it was given or found."""
        return self._rank_plan.builder.rank_slice.world_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0."""
        return self._progress.place.epoch

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the rest of an epoch.

        The iterator starts at the position that was last set: the start of the epoch, a loaded
        state or a `seek`. The last batch ends the epoch, and the next epoch has a new order. An
        endless stream without `steps_per_epoch` carries on from the last batch delivered.
        """
        return _Batches(self) if self._wrapping.delivers(self) else iter(())

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume.

        It needs `steps_per_epoch`, or a pipeline whose rows can be counted without running it.
        Otherwise it raises `LengthError`.
        """
        return self._rank_plan.length

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> State:
        """The position after the last batch delivered, as a flat dict of strings and integers.

        It holds no rows, so it is small. Without lanes it is the same on all ranks.
        """
        return self._format.write(self._place, self._rank_plan.own_lanes)

    def digest(self) -> str:
        """A short string that is equal on all ranks while they agree on the stream.

        It covers the seed, the steps, the files' names and sizes, the position, and which rows the
        job has had in this pass. If it differs between ranks, they have read different data, or a
        step has kept different rows on each.
        """
        return self._format.digest(self._place)

    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, strict: bool = True
    ) -> None:
        """Go on from a saved position, under any world size and batch size.

        Files may have moved, and a mix may have other weights and sources. A Delta or Lance table
        is read at the revision that the state names, whatever has been written to it since. A
        state that is damaged, or belongs to another pipeline or other data, raises `StateError`.

        Args:
            state: What `state_dict` returned. With lanes, pass the list of all ranks' states.
            strict: With False, it also goes on after a change of the length of `pack`, of the
                filters, or after files were added. A warning then says how many rows may repeat
                or be missed.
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
        """Go to the start of an epoch.

        It does nothing if that is the current epoch, so it keeps a state that was just loaded. It
        also does nothing for an endless stream that has no epochs.

        Args:
            epoch: The epoch, counted from 0.
        """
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
        """Go to a step, or to a row of the stream. Give one of the two.

        Args:
            step: The step to deliver next, counted from 0 at the start of the epoch.
            row: The row with which the next step starts, counted from 0 at the start of the epoch
                and over all ranks.
        """
        self._move(self._find(step, row))

    def peek(self) -> Any:
        """Return the next batch, without moving the position or the stats."""
        plan = self._rank_plan
        return self._deliver(plan, self._context.one_step(plan, self._place))

    def origin(self, step: int | None = None, *, row: int | None = None) -> list[list[Origin]]:
        """Tell which rows of which files make up this rank's batch at a step.

        Args:
            step: The step, counted from 0 at the start of the epoch.
            row: In place of `step`, the row of the epoch with which the step starts.

        Returns:
            For each row of the batch, a list of `Origin`, each with a `file` and a `row` that
            counts from 0. A packed row has several.
        """
        return self._context.origins(self._rank_plan, self._find(step, row))

    def source_rows(self, step: int | None = None, *, row: int | None = None) -> list[SourceRow]:
        """Return all rows that went into a step of the whole job, as their sources gave them.

        Use it to read the text behind every rank's batch, after a spike in the loss.

        Args:
            step: The step, counted from 0 at the start of the epoch.
            row: In place of `step`, the row of the epoch with which the step starts.

        Example:
            >>> import feedline as fl
            >>> texts = fl.source([{"text": text} for text in ("ab", "c", "defg")])
            >>> loader = fl.Loader(texts.tokenize("bytes").pack(5), batch_size=1)
            >>> [each.values["text"] for each in loader.source_rows(step=0)]
            ['ab', 'c']
        """
        ranks = self._rank_plan.builder.rank_slice
        whole = self._rank_plan.resized(ranks.step_rows, (0, 1))
        return source_rows(whole, self._find(step, row, whole), ranks, self._context.options)

    def stats(self) -> Stats:
        """Return the counts so far. Printed, they name the bottleneck and a remedy."""
        context, metrics = self._context, self._context.metrics
        steps, rows = self._progress.steps, self._progress.rows
        counts = (metrics.events(), metrics.errors(), metrics.work(), metrics.drawn())
        times, moved = (context.waited, context.elapsed), metrics.traffic
        traffic = (moved.nbytes, moved.requests, moved.sent, moved.received)
        holders, place = metrics.gil.holders(), self._place
        sources = self._rank_plan.totals(place) if main_mix(self._op) else {}
        return Stats(steps, rows, *counts, *times, self._diagnosis(), *traffic, holders, sources)

    def close(self) -> None:
        """End all threads and processes, as leaving a `with` block does.

        The position stays, and the loader can be used again.
        """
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
