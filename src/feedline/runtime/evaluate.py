"""From references to data: gather rows, and run their transforms as one fused task."""

import math
import os
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from feedline.data.block import Block
from feedline.data.refs import RowRefs
from feedline.data.transform import Chain, RowError, split_chain
from feedline.order.indices import Indices
from feedline.runtime.gather import gather, joined_by_layout
from feedline.runtime.metrics import Metrics
from feedline.runtime.processes import portable
from feedline.runtime.task import UserCall, take_a_core, watched, work_clock
from feedline.runtime.workers import Workers


@dataclass
class Cost:
    """The limits of one task, and what it has spent. The latter decides the size of the next."""

    max_bytes: float = math.inf
    max_media_bytes: float = math.inf
    seconds: float = 0
    """The time in transforms. If gathering counted, tasks would shrink on a busy machine."""
    nbytes: int = 0
    """The size of its rows before or after their transforms, whichever is larger."""
    gathered: int = 0
    """The number of arrays that its rows were taken from: blocks times columns."""


class TaskTooLarge(Exception):
    """The rows of a task are far larger than those before them. It is cut up and run again."""


task_cost: ContextVar[Cost | None] = ContextVar("task_cost", default=None)


def check_task_size(nbytes: float) -> None:
    if (cost := task_cost.get()) is not None and nbytes > cost.max_bytes:
        raise TaskTooLarge


@dataclass(frozen=True)
class Evaluated:
    """Rows that have been through their transforms."""

    rows: RowRefs
    parents: Indices
    """For each row, the index of the input row that it was made from. They ascend."""
    row_errors: list[RowError]
    """The rows that failed, in their order."""
    events: Mapping[tuple[str, str], int]
    """The counts of `Outcome.events`, by step and event."""
    nbytes: int


class _ChainResult(NamedTuple):
    blocks: list[tuple[Block, Indices]]
    """A block for each set of column types, with the places of its rows in the task."""
    row_errors: list[RowError]
    events: Counter[tuple[str, str]]
    work: list[tuple[str, int, int, float]]
    """The step, rows, bytes and seconds of each slice, for `Metrics.meter`."""


def evaluate(
    workers: Workers, metrics: Metrics, rows: RowRefs, chain: Chain, *, defer: bool
) -> Evaluated:
    """Gather the rows and run their pending transforms, and then `chain`. See `Run.evaluate`."""
    results: list[RowRefs] = []
    parents = [np.empty(0, np.int64)]
    row_errors: list[RowError] = []
    events: Counter[tuple[str, str]] = Counter()
    nbytes = 0
    cost, start = task_cost.get() or Cost(), time.thread_time()
    groups, arrays = gather(rows, check_task_size, joined=bool(chain))
    cost.gathered += arrays
    metrics.meter("gather", seconds=time.thread_time() - start)
    while groups:
        pending, block, places = groups.pop(0)
        size = block.nbytes
        check_task_size(nbytes + size)
        now, later = split_chain(pending + chain) if defer else (pending + chain, ())
        made = [(block, places)]
        if now:
            on_threads = workers.in_process and workers.count
            with metrics.gil.sampling([t.label for t in now if t.calls_user and on_threads]):
                done = _compute(workers, now, block, cost, nbytes)
            row_errors += [replace(each, row=int(places[each.row])) for each in done.row_errors]
            events += done.events
            for work in done.work:
                metrics.meter(*work)
                cost.seconds += work[-1]
            made = [(block, places[rows]) for block, rows in done.blocks]
            size = max(size, sum(block.nbytes for block, _ in made))
        del block
        results += [RowRefs.in_memory(block, later) for block, _ in made]
        parents += [places for _, places in made]
        nbytes += size

    cost.nbytes += nbytes
    result, parent = RowRefs.concat(results), np.concatenate(parents)
    if (parent[1:] < parent[:-1]).any():
        order = np.argsort(parent, kind="stable")
        result, parent = result[order], parent[order]
    row_errors.sort(key=lambda error: error.row)
    return Evaluated(result, parent, row_errors, events, nbytes)


def _compute(workers: Workers, chain: Chain, block: Block, cost: Cost, used: int) -> _ChainResult:
    fetches = any(transform.io_bound for transform in chain)
    room = min(cost.max_bytes, cost.max_media_bytes if fetches else math.inf) - used
    if workers.in_process:
        # The watchdog would take a wait for a core within the user's step for that step's work.
        first = chain[0].io_bound and not chain[0].calls_user
        return workers.compute(_run_chain, chain, block, os.getpid(), room, fetches_first=first)
    # Which transform and row another process has come to cannot be seen from here.
    steps = " or ".join(transform.label for transform in chain)
    with watched(UserCall(steps, block.origins.place, len(block))):
        return workers.compute(_run_chain, chain, block, os.getpid(), room)


def _run_chain(chain: Chain, block: Block, home: int, room: float) -> _ChainResult:
    """Run the chain, here or in a worker process. `home` is the id of the process that waits."""
    done = _ChainResult([], [], Counter(), [])
    results = []
    for result in _pass_through(chain, block, np.arange(len(block)), done):
        results.append(result)
        if (room := room - result[0].nbytes) < 0:
            raise TaskTooLarge
    if os.getpid() != home:
        done.row_errors[:] = [
            replace(each, cause=_with_traceback(each.cause)) for each in done.row_errors
        ]
    return done._replace(blocks=joined_by_layout(results))


def _pass_through(
    chain: Chain, block: Block, parents: Indices, totals: _ChainResult
) -> Iterator[tuple[Block, Indices]]:
    """The rows that come out of the chain, in slices, each with its rows' places in the task."""
    if not len(block):
        return
    if not chain:
        yield block, parents
        return
    step, rest = chain[0].ahead_of(chain[1:]), chain[1:]
    start = work_clock()
    for outcome in step.run_in_slices(block):
        seconds = work_clock() - start
        take_a_core()  # A step that fetches may have had no file.
        totals.work.append((step.label, len(outcome.block), outcome.block.nbytes, seconds))
        totals.row_errors.extend(replace(e, row=int(parents[e.row])) for e in outcome.row_errors)
        totals.events.update({(step.label, event): rows for event, rows in outcome.events.items()})
        kept = slice(len(outcome.block)) if outcome.parents is None else outcome.parents
        yield from _pass_through(rest, outcome.block, parents[kept], totals)
        del outcome  # Before the next slice is made.
        start = work_clock()


def _with_traceback(cause: BaseException | None) -> BaseException | None:
    """The exception with its traceback as a note, since pickling loses the traceback itself."""
    if (sent := portable(cause)) is not None:
        sent.add_note("In the worker process:\n" + "".join(traceback.format_exception(cause)))
    return sent
