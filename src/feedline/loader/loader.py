"""The Loader: a pipeline's stream as batches for one rank.

This file is the public face. `planner.py` makes the rank's plan, `iteration.py` moves through the
stream, and `run_context.py` owns the threads.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from feedline.data.origin import Origin
from feedline.distributed.lanes import check_lanes
from feedline.distributed.ranks import Ranks
from feedline.distributed.steps import VALID
from feedline.errors import ArgumentError, check_choice, check_int, warn
from feedline.loader.collate import Collator
from feedline.loader.dataloader import WrapperGuard, refusing_dataloader_arguments
from feedline.loader.iteration import BatchIterator, Iteration
from feedline.loader.jax_arrays import JaxArrays
from feedline.loader.planner import Planner, check_batch_size
from feedline.loader.run_context import RunContext
from feedline.loader.source_rows import SourceRow, source_rows
from feedline.loader.state import State
from feedline.loader.stats import Stats
from feedline.loader.transform import BatchFunction
from feedline.media.image.options import Normalize
from feedline.pipeline import Pipeline, op_of
from feedline.plan.apply import masking
from feedline.plan.logical import is_io_bound
from feedline.runtime.budget import checked_folder, checked_memory
from feedline.runtime.run import RunOptions
from feedline.runtime.workers import ExecutorChoice
from feedline.text.vocabulary import warn_if_vocabularies_differ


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
        lanes, seed = check_int("lanes", lanes, least=1), check_int("seed", seed, least=0)
        op = op_of(pipeline, "Loader")
        check_batch_size(op, batch_size)
        if lanes > 1:
            check_lanes(op, lanes)
        warn_if_vocabularies_differ(op)
        check_choice("format", format, ("numpy", "torch", "arrow", "jax"))
        jax = None
        if format == "jax" or sharding is not None:
            short = last == "keep" and not (op.properties.endless or steps_per_epoch)
            others = {"device": device, "normalize": normalize, "group": group}
            jax = JaxArrays.checked(sharding, format, short, varlen, pad, others)
            jax.check_batch_size(batch_size)
            format, (rank, world_size) = "jax", jax.ranks_given(rank, world_size)
        ranks = Ranks(rank, world_size, group)
        self._guard = WrapperGuard(Loader, ranks_given=ranks.given)
        check_choice("last", last, ("keep", "drop", "pad"))
        adds_valid = last == "pad" or masking(op.properties.pending) is not None
        if adds_valid and VALID in (op.columns or ()):
            raise ArgumentError(
                f"The loader adds the column {VALID!r}. Rename the one in the data."
            )
        if steps_per_epoch not in (None, "count"):
            check_int('steps_per_epoch, unless it is "count",', steps_per_epoch, least=1)
        if steps_per_epoch == "count" and op.properties.endless:
            raise ArgumentError('steps_per_epoch is "count", but the pipeline never ends.')
        if last == "pad" and steps_per_epoch and not op.properties.endless:
            warn(
                'With steps_per_epoch, last="pad" pads nothing: a short last step is filled from '
                "the next pass over the data, and those rows are valid. To count each row once, as "
                "in an evaluation, leave steps_per_epoch out."
            )

        collator = Collator.checked(op, format, pad, collate, device, normalize, varlen, transform)
        options = RunOptions(
            executor, workers, checked_memory(memory), checked_folder(spill), warn_after
        )
        planner = Planner(
            pipeline=pipeline,
            batch_size=batch_size,
            seed=seed,
            lanes=lanes,
            ranks=ranks,
            last=last,
            steps_per_epoch=steps_per_epoch,
            adds_valid=adds_valid,
            collator=collator,
            options=options,
        )
        self._iteration = Iteration(planner, RunContext(options, is_io_bound(op)), jax)

    @property
    def batch_size(self) -> int | None:
        """The rows of a batch on this rank.

        You may set it between any two batches, to the same number on all ranks. The stream stays
        the same, and steps are then counted in the new size.
        """
        return self._iteration.planner.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int | None) -> None:
        check_batch_size(op_of(self.pipeline, "Loader"), batch_size)
        if jax := self._iteration.jax:
            jax.check_batch_size(batch_size)
        self._iteration.resize(batch_size)

    @property
    def seed(self) -> int:
        """The seed, as it was given."""
        return self._iteration.planner.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._iteration.reseed(check_int("seed", seed, least=0))

    @property
    def lanes(self) -> int:
        """The number of lanes, as it was given."""
        return self._iteration.planner.lanes

    @property
    def row(self) -> int:
        """The rows of this epoch that came before the next batch, on all ranks together."""
        return self._iteration.progress.place.rows

    @property
    def rank(self) -> int:
        """This process's data-parallel rank, as it was given or found."""
        return self._iteration.plan.rank_slice.rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks, as it was given or found."""
        return self._iteration.plan.rank_slice.world_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0."""
        return self._iteration.progress.place.epoch

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the rest of an epoch.

        The iterator starts at the position that was last set: the start of the epoch, a loaded
        state or a `seek`. The last batch ends the epoch, and the next epoch has a new order. An
        endless stream without `steps_per_epoch` carries on from the last batch delivered.
        """
        return BatchIterator(self._iteration) if self._guard.delivers(self) else iter(())

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume.

        It needs `steps_per_epoch`, or a pipeline whose rows can be counted without running it.
        Otherwise it raises `LengthError`.
        """
        return self._iteration.plan.length

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> State:
        """The position after the last batch delivered, as a flat dict of strings and integers.

        It holds no rows, so it is small. Without lanes it is the same on all ranks.
        """
        iteration = self._iteration
        return iteration.planner.states.write(iteration.place, iteration.plan.own_lanes)

    def digest(self) -> str:
        """A short string that is equal on all ranks while they agree on the stream.

        It covers the seed, the steps, the files' names and sizes, the position, and which rows the
        job has had in this pass. If it differs between ranks, they have read different data, or a
        step has kept different rows on each.
        """
        return self._iteration.planner.states.digest(self._iteration.place)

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
        self._iteration.load(state, strict=strict)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch.

        It does nothing if that is the current epoch, so it keeps a state that was just loaded. It
        also does nothing for an endless stream that has no epochs.

        Args:
            epoch: The epoch, counted from 0.
        """
        self._iteration.set_epoch(check_int("epoch", epoch, least=0))

    def seek(self, step: int | None = None, *, row: int | None = None) -> None:
        """Go to a step, or to a row of the stream. Give one of the two.

        Args:
            step: The step to deliver next, counted from 0 at the start of the epoch.
            row: The row with which the next step starts, counted from 0 at the start of the epoch
                and over all ranks.
        """
        self._iteration.move(self._iteration.find(step, row))

    def peek(self) -> Any:
        """Return the next batch, without moving the position or the stats."""
        return self._iteration.peek()

    def origin(self, step: int | None = None, *, row: int | None = None) -> list[list[Origin]]:
        """Tell which rows of which files make up this rank's batch at a step.

        Args:
            step: The step, counted from 0 at the start of the epoch.
            row: In place of `step`, the row of the epoch with which the step starts.

        Returns:
            For each row of the batch, a list of `Origin`, each with a `file` and a `row` that
            counts from 0. A packed row has several.
        """
        return self._context.origins(self._iteration.plan, self._iteration.find(step, row))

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
        plan = self._iteration.plan
        whole = plan.resized(plan.step_rows, (0, 1))
        place = self._iteration.find(step, row, whole)
        return source_rows(whole, place, plan.rank_slice, self._context.options)

    def stats(self) -> Stats:
        """Return the counts so far. Printed, they name the bottleneck and a remedy."""
        iteration, context, metrics = self._iteration, self._context, self._context.metrics
        plan = iteration.plan
        return Stats(
            steps=iteration.progress.steps,
            rows=iteration.progress.rows,
            events=metrics.events(),
            errors=metrics.errors(),
            work=metrics.work(),
            mix=metrics.drawn(),
            waited=context.waited,
            elapsed=context.elapsed,
            diagnosis=iteration.diagnosis(),
            bytes_read=metrics.traffic.nbytes,
            requests=metrics.traffic.requests,
            bytes_sent=metrics.traffic.sent,
            bytes_received=metrics.traffic.received,
            hold_gil=metrics.gil.holders(),
            sources=plan.totals(iteration.place),
        )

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

    def __copy__(self) -> Self:
        """Two loaders that shared their prefetched batches would each miss the other's."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _iteration=self._iteration.copy())
        return other

    @property
    def _context(self) -> RunContext:
        return self._iteration.context
