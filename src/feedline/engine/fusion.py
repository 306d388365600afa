"""From references to data: gather rows, and run their transforms as one fused task."""

import math
import os
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from feedline.core.block import Block
from feedline.core.order import Indices, inverse
from feedline.core.rows import Rows, is_run
from feedline.core.runtime import Evaluated
from feedline.core.transform import Chain, Fault, split_chain
from feedline.engine.ledger import Ledger
from feedline.engine.long_rows import gather_long
from feedline.engine.shipping import portable
from feedline.engine.workers import Workers

_FEW_PARTS = 3


@dataclass
class Cost:
    """What a task has spent, which decides the size of the next."""

    seconds: float = 0
    """In transforms. Were gathering to count, tasks would shrink without end on a busy machine."""
    gathered: int = 0
    """The arrays that its rows were taken from: parts times columns."""
    most_bytes: float = math.inf
    """The most that it may make of the files that its rows name."""


class Overflow(Exception):
    """The files of a task are far larger than those before them. It is cut up and run again."""


task_cost: ContextVar[Cost | None] = ContextVar("task_cost", default=None)


class _Group(NamedTuple):
    """Rows that share their pending transforms and their column types."""

    pending: Chain
    layout: object
    blocks: list[Block]
    places: list[Indices]

    def joined(self) -> tuple[Block, Indices]:
        """The rows as one block, in the order of the stream, and their places in it."""
        block, places = Block.concat(self.blocks), np.concatenate(self.places)
        self.blocks.clear()  # So that there are two copies at a time, and not three.
        if len(self.places) == 1 or is_run(places):
            return block, places
        whole = places.max() == len(places) - 1
        order = inverse(places) if whole else np.argsort(places)
        return block.take(order), places[order]

    def in_runs(self) -> list[tuple[Block, Indices]]:
        """As `joined`, but a few parts that follow one another are left uncopied."""
        if len(self.blocks) <= _FEW_PARTS and all(map(is_run, self.places)):
            return list(zip(self.blocks, self.places, strict=True))
        return [self.joined()]


class _Fused(NamedTuple):
    block: Block
    parents: Indices
    faults: list[Fault]
    tally: Counter[tuple[str, str]]
    work: list[tuple[str, int, int, float]]


def evaluate(
    workers: Workers, ledger: Ledger, rows: Rows, chain: Chain, *, defer: bool
) -> Evaluated:
    results: list[Rows] = []
    parents = [np.empty(0, np.int64)]
    faults: list[Fault] = []
    tally: Counter[tuple[str, str]] = Counter()
    nbytes = 0
    cost, start = task_cost.get() or Cost(), time.thread_time()
    if long := gather_long(rows):
        groups = [(*long, np.arange(len(rows)))]
    else:
        groups = [
            (group.pending, *each)
            for group in _groups(rows, cost)
            for each in ([group.joined()] if group.pending or chain else group.in_runs())
        ]
    del long
    ledger.meter("gather", 0, 0, time.thread_time() - start)
    while groups:
        pending, block, places = groups.pop(0)
        size = block.nbytes
        whole = pending + chain
        now, later = split_chain(whole) if defer else (whole, ())
        if now:
            room = cost.most_bytes - nbytes if any(step.waits for step in now) else math.inf
            fused = workers.compute(_run_chain, now, block, os.getpid(), room)
            faults += [replace(fault, row=int(places[fault.row])) for fault in fused.faults]
            tally += fused.tally
            for work in fused.work:
                ledger.meter(*work)
                cost.seconds += work[-1]
            block, places = fused.block, places[fused.parents]
            size = max(size, block.nbytes)
        results.append(Rows.ready(block, later))
        parents.append(places)
        nbytes += size

    result, parent = Rows.concat(results), np.concatenate(parents)
    if len(results) > 1:
        order = np.argsort(parent, kind="stable")
        result, parent = result[order], parent[order]
    faults.sort(key=lambda fault: fault.row)
    return Evaluated(result, parent, faults, tally, nbytes)


def join(rows: Rows) -> Block:
    """Rows that have nothing pending, as one block whatever their column types."""
    blocks, places = [], []
    for part, where in rows.by_part():
        blocks.append(part.cargo.take(rows.index[where]))
        places.append(where)
    return _Group((), None, blocks, places).joined()[0]


def _groups(rows: Rows, cost: Cost) -> list[_Group]:
    groups: list[_Group] = []
    for part, places in rows.by_part():
        block = part.cargo.take(rows.index[places])
        cost.gathered += block.width
        key = (part.pending, block.layout)
        group = next((group for group in groups if group[:2] == key), None)
        if group is None:
            groups.append(group := _Group(*key, [], []))
        group.blocks.append(block)
        group.places.append(places)
    return groups


def _run_chain(chain: Chain, block: Block, home: int, room: float) -> _Fused:
    """The fused task. `home` is the id of the process that waits for it."""
    fused = _Fused(block, np.arange(len(block)), [], Counter(), [])
    results = []
    for result in _pass_through(chain, block, fused.parents, fused, cut_last=room < math.inf):
        results.append(result)
        if (room := room - result[0].nbytes) < 0:
            raise Overflow
    if os.getpid() != home:
        fused.faults[:] = [replace(fault, cause=_noted(fault.cause)) for fault in fused.faults]
    if not results:
        return fused._replace(block=Block({}, block.origins[:0]), parents=fused.parents[:0])
    blocks, parents = zip(*results, strict=True)
    return fused._replace(block=Block.concat(blocks), parents=np.concatenate(parents))


def _pass_through(
    chain: Chain, block: Block, parents: Indices, account: _Fused, *, cut_last: bool
) -> Iterator[tuple[Block, Indices]]:
    """The rows that come out of the chain, in stretches, each with its rows' places in the task."""
    if not len(block):
        return
    if not chain:
        yield block, parents
        return
    step, rest = chain[0], chain[1:]
    start = time.perf_counter()
    for outcome in step.stretches(block) if rest or cut_last else [step.run(block)]:
        seconds = time.perf_counter() - start
        account.work.append((step.label, len(outcome.block), outcome.block.nbytes, seconds))
        account.faults.extend(replace(f, row=int(parents[f.row])) for f in outcome.faults)
        account.tally.update({(step.label, event): rows for event, rows in outcome.tally.items()})
        kept = slice(len(outcome.block)) if outcome.parents is None else outcome.parents
        yield from _pass_through(rest, outcome.block, parents[kept], account, cut_last=cut_last)
        del outcome  # Before the next stretch is made.
        start = time.perf_counter()


def _noted(cause: BaseException | None) -> BaseException | None:
    """Pickling loses a traceback, so it travels as a note."""
    if (sent := portable(cause)) is not None:
        sent.add_note("In the worker process:\n" + "".join(traceback.format_exception(cause)))
    return sent
