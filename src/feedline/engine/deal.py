"""Own work: a rank's share of each step, through the deferred transforms, into batches."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline.core.block import Block
from feedline.core.errors import DataError
from feedline.core.node import Node
from feedline.core.rows import Rows, ungrouped
from feedline.core.runtime import Evaluated, Runtime
from feedline.core.stream import Before, Position, Reader, Span, Stream
from feedline.core.transform import Fault
from feedline.engine.fusion import join
from feedline.engine.portion import Portion

VALID = "valid"
_HOPELESS = 10_000
"""This many masked rows before the first good one mean that none is coming."""


class Maker(Protocol):
    def __call__(self, block: Block, edges: Sequence[int]) -> list[Any]:
        """A batch for each stretch of the block between two `edges`."""


@dataclass(slots=True)
class Delivery:
    """One step, as one rank sees it."""

    batch: Any
    rows: int
    """The rows of the stream that the step covers, on all ranks together."""
    after: Callable[[], Position] | None
    """The position of the next step. None if this is the last."""
    faults: Sequence[Fault] = ()
    tally: Mapping[tuple[str, str], int] = field(default_factory=dict)


class Deliveries(NamedTuple):
    steps: list[Delivery]
    nbytes: int
    good_row: Block | None = None


class _Unfilled(NamedTuple):
    """A batch with no good row, among steps that had none to lend it."""

    size: int


def masks(node: Node) -> bool:
    return any(step.policy.on_error == "mask" for chain in node.pending for step in chain)


@dataclass(frozen=True)
class Dealer:
    portion: Portion
    flagged: bool
    """Whether batches have the column `valid`."""
    make: Maker
    grouped: bool = False
    """Each row of the stream is a group of rows, and `batch_size` is 1."""

    def results(self, runtime: Runtime, stream: Stream) -> Iterator[Deliveries]:
        """The steps, in which a batch that has no good row is not yet filled."""
        portion = self.portion
        # Whether a step is the last is known before it is delivered, so the reader looks past it.
        spare = portion.step_rows if portion.last == "drop" else 1
        plan = partial(self._plan, runtime)
        return runtime.ahead(Reader(stream), plan, share=1 / 2, unit=portion.step_rows, spare=spare)

    def deliveries(
        self, runtime: Runtime, stream: Stream, lend: Callable[[], Block | None] = lambda: None
    ) -> Iterator[Deliveries]:
        """`lend` finds a good row elsewhere, if the stream ends without one."""
        good_row, held = None, []
        for result in self.results(runtime, stream):
            good_row = result.good_row or good_row
            held.append(result)
            faults = [fault for each in held for step in each.steps for fault in step.faults]
            if good_row is None and faults and all(f.policy.on_error == "mask" for f in faults):
                if len(faults) < _HOPELESS:
                    continue
                raise _nothing_good(runtime, faults[0])
            yield from (self._filled(each, good_row) for each in held)
            held.clear()
        if held and (good_row := lend()) is None:
            raise _nothing_good(runtime, faults[0])
        yield from (self._filled(each, good_row) for each in held)

    def _plan(
        self, runtime: Runtime, span: Span, follows: Before | None
    ) -> Callable[[], Deliveries]:
        portion = self.portion
        full, short = divmod(len(span.rows), portion.step_rows)
        places = portion.of_whole(
            span.rows.strand[: full * portion.step_rows].reshape(full, portion.step_rows)
        )
        real = np.ones(len(places), bool)
        edges = list(range(0, len(places) + 1, portion.batch_size))
        covered = [portion.step_rows] * full
        tally: dict[tuple[str, str], int] = {}
        if short and portion.last != "drop":
            mine, filler, tally = portion.of_short(span.rows.strand[-short:])
            places = np.concatenate([places, full * portion.step_rows + np.append(mine, filler)])
            real = np.concatenate([real, np.ones(len(mine), bool), np.zeros(len(filler), bool)])
            edges.append(len(places))
            covered.append(short)

        afters: list[Callable[[], Position] | None] = [
            partial(span.before, step * portion.step_rows) for step in range(1, len(covered))
        ]
        afters.append(None if follows is None else partial(follows, 0))
        if portion.last == "drop" and follows is None:
            tally = {("last", "dropped"): short}
        steps = [Delivery(None, *pair) for pair in zip(covered, afters, strict=False)]
        if steps:
            steps[-1].tally = tally
        else:
            runtime.count("last", "dropped", short)
        rows = (
            span.rows[: len(places)]
            if portion.world_size == 1 and real.all()
            else span.rows[places]
        )
        if self.grouped:
            rows, sizes = ungrouped(rows)
            real, edges = np.repeat(real, sizes), [0, *np.cumsum(sizes).tolist()]
        rows.request()
        return partial(self._work, runtime, rows, real, edges, steps)

    def _work(
        self,
        runtime: Runtime,
        rows: Rows,
        real: NDArray[np.bool_],
        edges: list[int],
        steps: list[Delivery],
    ) -> Deliveries:
        if not steps:
            return Deliveries([], 0)
        result = runtime.evaluate(rows)
        steps[0].tally = {**steps[0].tally, **result.tally}
        sound = len(steps)
        for fault in result.faults:
            index = bisect_left(edges, fault.row + 1) - 1
            steps[index].faults = [*steps[index].faults, fault]
            if fault.policy.on_error == "raise":
                sound, steps = index, steps[: index + 1]
                break
        edges = edges[: sound + 1]
        if not len(result.rows):
            for step, size in zip(steps, np.diff(edges).tolist(), strict=False):
                step.batch = _Unfilled(size)
            return Deliveries(steps, result.nbytes)

        start = time.perf_counter()
        batches = self._batches(*_slots(result, real, edges), edges)
        runtime.meter(
            "batch", rows=edges[-1], nbytes=result.nbytes, seconds=time.perf_counter() - start
        )
        for step, batch in zip(steps, batches, strict=False):
            step.batch = batch
        good_row = join(result.rows[-1:]) if self.flagged else None
        return Deliveries(steps, result.nbytes, good_row)

    def _batches(self, rows: Rows, valid: NDArray[np.bool_], edges: list[int]) -> list[Any]:
        batches = []
        for cuts in _stretches(rows, edges) if len(rows) else ():
            block = join(rows[cuts[0] : cuts[-1]])
            if self.flagged:
                block = Block({**block.columns, VALID: valid[cuts[0] : cuts[-1]]}, block.origins)
            batches += self.make(block, [cut - cuts[0] for cut in cuts])
        return batches

    def _filled(self, result: Deliveries, good_row: Block | None) -> Deliveries:
        for step in result.steps:
            if isinstance(step.batch, _Unfilled) and good_row is not None:
                size = step.batch.size
                rows = Rows.ready(good_row)[np.zeros(size, np.int64)]
                (step.batch,) = self._batches(rows, np.zeros(size, bool), [0, size])
        return result


def _stretches(rows: Rows, edges: list[int]) -> list[list[int]]:
    """The edges, in runs of batches that lie in one part. A batch that does not is a run itself.

    So rows whose columns differ in type meet only within a batch, where they must.
    """
    changes = np.flatnonzero(np.diff(rows.serial)) + 1
    around = (np.searchsorted(edges, changes, "right") - 1, np.searchsorted(edges, changes))
    cuts = np.unique(np.concatenate([[0], *around, [len(edges) - 1]]).clip(0, len(edges) - 1))
    return [edges[first : last + 1] for first, last in pairwise(cuts.tolist())]


def _slots(
    result: Evaluated, real: NDArray[np.bool_], edges: list[int]
) -> tuple[Rows, NDArray[np.bool_]]:
    """A row for each slot, and whether it is the slot's own.

    A masked row's slot takes the next good row of its batch, or else the last before it.
    """
    if not result.faults:
        return result.rows, real
    slots = np.arange(edges[-1])
    source = np.searchsorted(result.parents, slots)
    ends = np.repeat(np.searchsorted(result.parents, edges[1:]), np.diff(edges))
    source = np.where(source < ends, source, np.maximum(ends - 1, 0))
    return result.rows[source], real[: edges[-1]] & (result.parents[source] == slots)


def _nothing_good(runtime: Runtime, fault: Fault) -> Exception:
    remedy = "No row is good, so none can fill the slots of the masked ones."
    strict = replace(fault, policy=replace(fault.policy, on_error="raise", remedy=remedy))
    return runtime.report(strict) or DataError(remedy)
