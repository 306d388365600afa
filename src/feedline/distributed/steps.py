"""Building batches: a rank takes its slice of each step, transforms it and collates it."""

import time
from bisect import bisect_left
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.block import Block
from feedline.data.refs import RowRefs, ungrouped
from feedline.data.stream import Position, Span, Stream
from feedline.data.transform import RowError
from feedline.distributed.ranks import RankSlice
from feedline.errors import DataError, FeedlineError
from feedline.runtime.evaluate import Evaluated, task_cost
from feedline.runtime.gather import join
from feedline.runtime.queue import PrefetchQueue
from feedline.runtime.run import Run

VALID = "valid"
_MOST_MASKED_FIRST = 10_000
"""This many masked rows before the first good one mean that none is coming."""


class Collate(Protocol):
    def __call__(self, block: Block, edges: Sequence[int]) -> Iterable[Any]:
        """A batch for each run of the block's rows between two `edges`.

        If the call fails, it is repeated for each batch alone. So that the user's code does not run
        twice, it must run only as the batches are taken from the result.
        """


@dataclass(slots=True)
class Step:
    """One step, as one rank sees it."""

    batch: Any
    rows: int
    """The rows of the stream that the step covers, on all ranks together."""
    after: Callable[[], Position] | None
    """Gives the position of the next step. None if this is the last."""
    checksum: int = 0
    """The sum of the `RowRefs.keys` of those rows, for the loader's digest."""
    row_errors: Sequence[RowError] = ()
    events: Mapping[tuple[str, str], int] = field(default_factory=dict)
    error: FeedlineError | None = None
    """Why its batch could not be collated."""


class Steps(NamedTuple):
    """The steps that one task has built."""

    steps: list[Step]
    nbytes: int
    good_row: Block | None = None
    """A row that was not masked, to fill batches that have no good row of their own."""


class _Unfilled(NamedTuple):
    """Stands for a batch of masked rows, whose task had no good row to fill it with."""

    size: int


@dataclass(frozen=True)
class StepBuilder:
    """Turns a stream into one rank's steps."""

    rank_slice: RankSlice
    flagged: bool
    """Whether batches have the column `valid`."""
    collate: Collate
    grouped: bool = False
    """Whether each row of the stream is a group of rows. If so, `batch_size` is 1."""
    summed: bool = False
    """Whether steps have a `checksum`."""

    def results(self, run: Run, stream: Stream) -> Iterator[Steps]:
        """The steps, in which a batch that has no good row may still be `_Unfilled`."""
        mine = self.rank_slice
        # Whether a step is the last is known before it is delivered, so the reader looks past it.
        spare = mine.step_rows if mine.last == "drop" else 1
        make_task = partial(self._task, run)
        return run.map_spans(stream, make_task, share=1 / 2, unit=mine.step_rows, spare=spare)

    def steps(
        self,
        run: Run,
        open_stream: Callable[[], Stream],
        find_good_row: Callable[[], Block | None] = lambda: None,
    ) -> Iterator[Steps]:
        """The finished steps.

        Opening the stream may read files, so it happens on the thread that takes the steps. If all
        rows of the stream are masked, `find_good_row` looks for a good one elsewhere.
        """
        good_row, held = None, []
        for result in self.results(run, open_stream()):
            good_row = result.good_row or good_row
            held.append(result)
            errors = [error for each in held for step in each.steps for error in step.row_errors]
            if good_row is None and errors and all(e.policy.on_error == "mask" for e in errors):
                if len(errors) < _MOST_MASKED_FIRST:
                    continue
                raise _nothing_good(run, errors[0])
            yield from (self._filled(each, good_row) for each in held)
            held.clear()
        if held and (good_row := find_good_row()) is None:
            raise _nothing_good(run, errors[0])
        yield from (self._filled(each, good_row) for each in held)

    def _task(self, run: Run, span: Span, follows: Span | None) -> Callable[[], Steps]:
        """Choose this rank's rows from a span's steps, and return the task that batches them."""
        mine = self.rank_slice
        full, short = divmod(len(span.rows), mine.step_rows)
        slots = span.rows.slot[: full * mine.step_rows].reshape(full, mine.step_rows)
        places = mine.of_whole(slots)
        real = np.ones(len(places), bool)
        edges = list(range(0, len(places) + 1, mine.batch_size))
        covered = [mine.step_rows] * full
        events: dict[tuple[str, str], int] = {}
        if short and mine.last != "drop":
            kept, filler, events = mine.of_short(span.rows.slot[-short:])
            places = np.concatenate([places, full * mine.step_rows + np.append(kept, filler)])
            real = np.concatenate([real, np.ones(len(kept), bool), np.zeros(len(filler), bool)])
            edges.append(len(places))
            covered.append(short)

        afters: list[Callable[[], Position] | None] = [
            partial(span.before, step * mine.step_rows) for step in range(1, len(covered))
        ]
        afters.append(None if follows is None else partial(follows.before, 0))
        if mine.last == "drop" and follows is None:
            events = {("last", "dropped"): short}
        sums = [0] * len(covered)
        if self.summed and covered:
            keys = span.rows[: sum(covered)].keys()
            sums = np.add.reduceat(keys, np.arange(len(covered)) * mine.step_rows).tolist()
        steps = [Step(None, *each) for each in zip(covered, afters, sums, strict=False)]
        if steps:
            steps[-1].events = events
        else:
            run.metrics.count("last", "dropped", short)
        is_prefix = mine.world_size == 1 and real.all()  # A slice spares copying the references.
        rows = span.rows[: len(places)] if is_prefix else span.rows[places]
        if self.grouped:
            rows, sizes = ungrouped(rows)
            real, edges = np.repeat(real, sizes), [0, *np.cumsum(sizes).tolist()]
        rows.prefetch()
        return partial(self._work, run, rows, real, edges, steps)

    def _work(
        self,
        run: Run,
        rows: RowRefs,
        real: NDArray[np.bool_],
        edges: list[int],
        steps: list[Step],
    ) -> Steps:
        """Transform and collate the rows. `real` is False for those that only fill a short step."""
        if not steps:
            return Steps([], 0)
        result = run.evaluate(rows)
        steps[0].events = {**steps[0].events, **result.events}
        sound = len(steps)
        for row_error in result.row_errors:
            index = bisect_left(edges, row_error.row + 1) - 1
            steps[index].row_errors = [*steps[index].row_errors, row_error]
            if row_error.policy.on_error == "raise":
                sound, steps = index, steps[: index + 1]
                break
        edges = edges[: sound + 1]
        if not len(result.rows):
            for step, size in zip(steps, np.diff(edges).tolist(), strict=False):
                step.batch = _Unfilled(size)
            return Steps(steps, result.nbytes)

        start = time.perf_counter()
        batches: list[Any] = []
        try:
            for batch in self._batches(*_fill_masked(result, real, edges), edges):
                steps[len(batches)].batch = batch
                batches.append(batch)
        except FeedlineError as error:
            steps = steps[: len(batches) + 1]
            steps[-1].error = error
        seconds = time.perf_counter() - start
        run.metrics.meter("batch", rows=edges[-1], nbytes=result.nbytes, seconds=seconds)
        if cost := task_cost.get():
            cost.seconds += seconds
        good_row = join(result.rows[-1:]) if self.flagged else None
        # Padding, or the user's `collate`, may make batches far larger than their rows.
        made = column.nbytes([dict(b) if isinstance(b, UserDict) else b for b in batches])
        return Steps(steps, max(result.nbytes, made), good_row)

    def _batches(self, rows: RowRefs, valid: NDArray[np.bool_], edges: list[int]) -> Iterator[Any]:
        for cuts in _runs_in_one_block(rows, edges) if len(rows) else ():
            block = join(rows[cuts[0] : cuts[-1]])
            if self.flagged:
                flags = {VALID: valid[cuts[0] : cuts[-1]]}
                block = Block(block.columns_with(flags), block.origins)
            own = [cut - cuts[0] for cut in cuts]
            try:
                batches = self.collate(block, own)
            except FeedlineError:  # The batches before the one at fault are still good.
                each = (block.slice(start, stop) for start, stop in pairwise(own))
                batches = (batch for some in each for batch in self.collate(some, [0, len(some)]))
            yield from batches

    def _filled(self, result: Steps, good_row: Block | None) -> Steps:
        for step in result.steps:
            if isinstance(step.batch, _Unfilled) and good_row is not None:
                size = step.batch.size
                rows = RowRefs.in_memory(good_row)[np.zeros(size, np.int64)]
                (step.batch,) = self._batches(rows, np.zeros(size, bool), [0, size])
        return result


class StepQueue:
    """Steps that are built ahead, and counted in the stats only as they are taken."""

    def __init__(self, run: Run, steps: Iterator[Steps], max_bytes: float) -> None:
        self._run, self._queue = run, PrefetchQueue(run, steps, max_bytes)
        self._current: deque[Step] = deque()

    def next(self) -> Step | None:
        """The next step, or None at the end."""
        while not self._current:
            if (ready := self._queue.get()) is None:
                return None
            self._current.extend(ready.steps)
        step = self._current.popleft()
        for row_error in step.row_errors:
            if error := self._run.report(row_error):
                raise error
        if step.error is not None:
            raise step.error
        for (name, event), rows in step.events.items():
            self._run.metrics.count(name, event, rows)
        return step

    def close(self) -> None:
        self._queue.close()


def _runs_in_one_block(rows: RowRefs, edges: list[int]) -> list[list[int]]:
    """Group the batches' edges into runs that each lie in one block, and can be collated at once.

    A batch that spans blocks is a run by itself. So rows whose columns differ in type are joined
    only within a batch, where they must be.
    """
    changes = np.flatnonzero(np.diff(rows.serial)) + 1
    around = (np.searchsorted(edges, changes, "right") - 1, np.searchsorted(edges, changes))
    cuts = np.unique(np.concatenate([[0], *around, [len(edges) - 1]]).clip(0, len(edges) - 1))
    return [edges[first : last + 1] for first, last in pairwise(cuts.tolist())]


def _fill_masked(
    result: Evaluated, real: NDArray[np.bool_], edges: list[int]
) -> tuple[RowRefs, NDArray[np.bool_]]:
    """A row for each place in the batches, and whether it is that place's own row.

    The place of a masked row is filled by the next good row of its batch, or else by the last good
    row before it.
    """
    if not result.row_errors:
        return result.rows, real
    slots = np.arange(edges[-1])
    source = np.searchsorted(result.parents, slots)
    ends = np.repeat(np.searchsorted(result.parents, edges[1:]), np.diff(edges))
    source = np.where(source < ends, source, np.maximum(ends - 1, 0))
    return result.rows[source], real[: edges[-1]] & (result.parents[source] == slots)


def _nothing_good(run: Run, row_error: RowError) -> Exception:
    remedy = "No row is good, so none can fill the slots of the masked ones."
    strict = replace(row_error, policy=replace(row_error.policy, on_error="raise", remedy=remedy))
    return run.report(strict) or DataError(remedy)
