"""The Loader: a pipeline's stream as batches for one rank."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, Self

from feedline.core.block import Row
from feedline.core.errors import (
    ArgumentError,
    check_choice,
    check_int,
    warn,
)
from feedline.core.node import Node
from feedline.core.origin import Origin
from feedline.engine import scan
from feedline.engine.deal import VALID, Dealer, masks
from feedline.engine.portion import Portion
from feedline.engine.workers import ExecutorChoice
from feedline.loader.batches import Batcher
from feedline.loader.course import Course
from feedline.loader.diagnosis import Diagnosis, Setting, diagnose
from feedline.loader.iterator import Batches
from feedline.loader.place import Place
from feedline.loader.ranks import Ranks
from feedline.loader.state import State, StateFormat
from feedline.loader.stats import Stats
from feedline.loader.supply import Supply
from feedline.loader.wrapping import Wrapping
from feedline.pipeline import Pipeline, node_of
from feedline.steps.lanes import check_lanes
from feedline.steps.media.normalize import Normalize
from feedline.steps.repeat import Passes

_RESTARTS_ALLOWED = 2
_ADVISE_AFTER_SECONDS = 30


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
        batch_size: Rows a step on this rank. None after `batch_by_length`: one group a step.
        rank, world_size, group: The data-parallel ones. Left out, they come at first use from
            `torch.distributed`, Ray Train, or `RANK` and `WORLD_SIZE`, or are 0 and 1.
        last: A short last step is shared out ("keep"), left out ("drop"), or filled ("pad"),
            which gives every batch the column `valid`.
        format: "numpy", "torch" or "arrow".
        pad: For each column, the value for its padding and for missing numbers.
        collate: Makes the batch from a list of rows, in place of `format` and `pad`.
        device: Batches are tensors on this device. For CUDA, copying overlaps the model's work.
        normalize: For each column of uint8 images, a `normalize` as `decode_image` takes it. They
            become float32 with their channels first, on the device.
        steps_per_epoch: Epochs of this many steps, which carry on through the stream. "count"
            takes the number from one counting pass.
        workers: By default, this rank's share of the CPUs. 0 does all work in the caller.
        executor: "threads", "processes", or a `concurrent.futures.Executor`.
        memory: The limit for prefetched data, in bytes or as in "512MB". It never affects order.
        lanes: Divides the shared work of an endless pipeline among the ranks. It shapes the order,
            and each rank then has a state of its own.
    """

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
        format: Literal["numpy", "torch", "arrow"] = "numpy",
        pad: Mapping[str, Any] | None = None,
        collate: Callable[[list[Row]], Any] | None = None,
        device: Any = None,
        normalize: Mapping[str, Normalize] | None = None,
        steps_per_epoch: int | Literal["count"] | None = None,
        workers: int | None = None,
        executor: ExecutorChoice = "threads",
        memory: int | str | None = None,
        lanes: int = 1,
    ) -> None:
        self.pipeline = pipeline
        self.batch_size = batch_size
        self.lanes = check_int("lanes", lanes, least=1)
        self.seed = check_int("seed", seed, least=0)
        node = node_of(pipeline, "Loader")
        _check_batch_size(node, batch_size)
        if self.lanes > 1:
            check_lanes(node, self.lanes)
        self._ranks = Ranks(rank, world_size, group)
        self._wrapping = Wrapping(Loader, ranks_given=self._ranks.given)
        check_choice("last", last, ("keep", "drop", "pad"))
        self._flagged = last == "pad" or masks(node)
        if self._flagged and VALID in (node.columns or ()):
            raise ArgumentError(
                f"The loader adds the column {VALID!r}. Rename the one in the data."
            )
        if steps_per_epoch not in (None, "count"):
            check_int('steps_per_epoch, unless it is "count",', steps_per_epoch, least=1)
        if steps_per_epoch == "count" and node.endless:
            raise ArgumentError('steps_per_epoch is "count", but the pipeline never ends.')

        self._last, self._steps = last, steps_per_epoch
        self._batcher = Batcher.checked(node, format, pad, collate, device, normalize)
        self._supply = Supply(executor, workers, memory, node.waits)
        self._settled: Course | None = None
        self._start = self._place = Place()
        self._active: object = None
        self._may_advise, self._just_loaded = node.endless, False
        self._restarts = self._steps_taken = self._rows_taken = 0

    @property
    def rank(self) -> int:
        return self._course.dealer.portion.rank

    @property
    def world_size(self) -> int:
        return self._course.dealer.portion.world_size

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._place.epoch

    def __iter__(self) -> Iterator[Any]:
        """The rest of an epoch, from the position last set. An endless stream carries on."""
        return Batches(self) if self._wrapping.delivers(self) else iter(())

    def __len__(self) -> int:
        """This rank's batches in a whole epoch, also after a resume."""
        return self._course.length

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> State:
        """The position after the last batch delivered. Without lanes, all ranks have the same."""
        return self._format.write(self._place, self._course.own_lanes)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from a saved position, under any world size and batch size.

        The weights and sources of a mix may have changed. With lanes, pass all ranks' states.
        """
        course = self._course
        self._move(self._format.read(state, course.epochs, course.own_lanes))
        self._just_loaded = True

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless it is the current one or there are no epochs."""
        ahead = check_int("epoch", epoch, least=0) - self.epoch
        if not ahead or not (epochs := self._course.epochs).exist:
            return
        if ahead == -1 and self._just_loaded and not self._place.rows:
            warn(
                f"The loaded state has finished epoch {epoch}, and set_epoch starts it again. "
                "To go on instead, count epochs from loader.epoch."
            )
        place = epochs.start_of(int(epoch))
        if epochs.steps and ahead > 0 and self._place.position is not None:
            # From here and not from the start, since the batch size or the mix may have changed.
            rows = max(self._place.rows, ahead * epochs.steps * epochs.step_rows)
            if found := self._place_at(rows):
                place = replace(found, epoch=int(epoch), rows=0, earlier=found.earlier + rows)
        self._move(place)

    def seek(self, step: int) -> None:
        """Go to a step, counted from the start of the epoch."""
        self._move(self._find(step))

    def peek(self) -> Any:
        """The batch after the last one delivered. Neither the position nor the stats move."""
        course = self._course
        return course.batcher.deliver(self._supply.one_step(course, self._place))

    def origin(self, step: int) -> list[list[Origin]]:
        """The file and row of each row in this rank's batch at `step`. A packed row has several."""
        return self._supply.origins(self._course, self._find(step))

    def stats(self) -> Stats:
        """Rows, bytes, time and errors by step. Printed, it names the bottleneck and a remedy."""
        supply, ledger = self._supply, self._supply.ledger
        counts = (self._steps_taken, self._rows_taken, ledger.tally(), ledger.forgiven())
        times = (supply.waited, supply.elapsed)
        return Stats(*counts, ledger.work(), ledger.drawn(), *times, self._diagnosis())

    def close(self) -> None:
        """End all threads and processes. The position stays, and using the loader starts anew."""
        self._supply.close()

    def __repr__(self) -> str:
        return f"<Loader: batches of {self.batch_size}, epoch {self.epoch}, of {self.pipeline!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in self.__dict__.items() if k not in ("_format", "_node")}
        return state | {"_settled": None}  # Ranks are found again wherever the copy runs.

    @cached_property
    def _node(self) -> Node:
        node = node_of(self.pipeline, "Loader")
        return Passes(node) if self._steps and not node.endless else node

    @cached_property
    def _format(self) -> StateFormat:
        return StateFormat(self._node, self.seed, self.lanes)

    @property
    def _course(self) -> Course:
        """Until the first step, the ranks may change: `len` can come before the process group."""
        course = self._settled
        if course is not None and self._steps_taken:
            return course
        portion = Portion(int(self.batch_size or 1), *self._ranks.find(), self._last)
        if course is None or portion != course.dealer.portion:
            batcher = self._batcher.here()
            dealer = Dealer(portion, self._flagged, batcher, grouped=self.batch_size is None)
            one_pass = node_of(self.pipeline, "Loader")
            count = partial(scan.count, one_pass, self.seed, *self._supply.executor)
            course = Course(self._node, self.seed, self.lanes, self._steps, count, dealer, batcher)
        self._settled = course
        return course

    def _diagnosis(self) -> Diagnosis:
        supply = self._supply
        setting = Setting(self._node, self.world_size, self.lanes, supply.executor[0] == "threads")
        return diagnose(setting, supply.ledger.work(), supply.waited, supply.elapsed)

    def _find(self, step: int) -> Place:
        epochs = self._course.epochs
        rows = check_int("step", step, least=0) * epochs.step_rows
        place = self._place_at(rows) if epochs.steps is None or step < epochs.steps else None
        if place is None:
            raise ArgumentError(f"step is {step}, but the epoch ends before that.")
        return place

    def _place_at(self, rows: int) -> Place | None:
        with self._supply.side_run() as run:
            return self._course.epochs.find(run, [self._place, self._start], rows)

    def _move(self, place: Place) -> None:
        self._supply.stop()
        self._start = self._place = place
        self._just_loaded = False
        self._restarts = 0

    def _begin(self, token: object) -> None:
        self._active, self._just_loaded = token, False
        if not self._course.epochs.exist or self._place == self._start:
            return
        self._supply.stop()
        self._place = self._start
        self._restarts += 1
        if self._restarts == _RESTARTS_ALLOWED + 1 and not self._node.fixed_order:
            warn(
                f"Epoch {self.epoch} keeps being started again, and gives the same batches each "
                "time. Keep one iterator, call set_epoch, or set steps_per_epoch."
            )

    def _abandon(self) -> None:
        # An endless stream keeps its prefetched batches, since the next iterator carries on.
        if self._settled is not None and self._settled.epochs.exist:
            self._supply.stop()

    def _step(self) -> tuple[list[Any], bool]:
        """The next batch, if there is one, and whether the epoch has ended."""
        supply, course, before = self._supply, self._course, self._place
        step = supply.next(course, before)
        position = step.after() if step and step.after else None
        self._place = course.epochs.after(
            before, step.rows if step else 0, position, supply.carried
        )
        if position is None:
            supply.stop()
        if ended := self._place.epoch != before.epoch:
            self._start, self._restarts = self._place, 0
        if step is None:
            return [], True
        self._steps_taken += 1
        self._rows_taken += step.rows
        if step.tally.get(("last", "repeated")):
            warn(
                f"The last step has {step.rows} rows for {self.world_size} ranks, so rank "
                f'{self.rank} repeats one. Pass last="pad" to have it flagged, or last="drop".'
            )
        if self._may_advise and supply.elapsed > _ADVISE_AFTER_SECONDS:
            self._may_advise = False
            if (found := self._diagnosis()).wants_lanes:
                warn(f"{found.advice} Lanes cannot be changed once a run has checkpoints.")
        return [course.batcher.deliver(step.batch)], ended


def _check_batch_size(node: Node, batch_size: int | None) -> None:
    if not node.grouped:
        check_int("batch_size, without batch_by_length,", batch_size, least=1)
    elif batch_size is not None:
        raise ArgumentError(
            f"batch_size is {batch_size!r}, but batch_by_length has made the batches. "
            "Pass batch_size=None."
        )
    if any(len({below.grouped for below in each.inputs.values()}) > 1 for each in node.walk()):
        raise ArgumentError("Only some of the pipelines that are joined have batch_by_length.")
