"""The rows of the sources that went into one step of the whole job, found by running it twice.

The first run tells their origins, and the second keeps those rows as they leave their sources. So
it works for every source, and holds no other rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline import scan
from feedline.data.block import Block, Row
from feedline.data.origin import Origin
from feedline.data.refs import RowRefs, ungrouped
from feedline.data.schema import Projection
from feedline.data.stream import StreamReader
from feedline.data.transform import Chain, Identity, Outcome, Transform
from feedline.distributed.ranks import RankSlice
from feedline.loader.epochs import Place, RankPlan
from feedline.runtime.run import Run, RunOptions


class SourceRow(NamedTuple):
    """A row as its source gave it, and where it went in a step. See `Loader.source_rows`."""

    rank: int
    """The rank whose batch it went into."""
    batch_row: int
    """The row of that batch that it became, or became part of."""
    origin: Origin
    """Its file, and its row in that file."""
    values: Row
    """The columns that the pipeline uses, as the source gave them."""


def source_rows(
    plan: RankPlan, place: Place, ranks: RankSlice, options: RunOptions
) -> list[SourceRow]:
    """`plan` is that of a single rank that takes whole steps. `ranks` is one of the real ones."""
    with _step(plan, place, options) as (run, rows):
        shares = list(_rank_shares(rows, ranks, plan.builder.grouped))
        rows = RowRefs.concat([own for _, own in shares])
        members: list[list[tuple[int, int]]] = [[] for _ in range(len(rows))]
        for block, which in rows.taken():
            for row, index in enumerate(which.tolist()):
                members[index] = run.metrics.origins.leaves(block.origins.place(row))
        wanted = {each for own in members for each in own}
        origins = run.metrics.origins.of_places(wanted)
    keep = _Keep(wanted)
    with _step(plan, place, options, (keep,)) as (run, rows):
        run.evaluate(ungrouped(rows)[0] if plan.builder.grouped else rows)
    owners = [(rank, row) for rank, own in shares for row in range(len(own))]
    return [
        SourceRow(*owner, origins[each], keep.found[each])
        for owner, own in zip(owners, members, strict=True)
        for each in own
    ]


@contextmanager
def _step(
    plan: RankPlan, place: Place, options: RunOptions, first: Chain = ()
) -> Iterator[tuple[Run, RowRefs]]:
    with scan.running(plan.op, replace(options, executor="threads"), trace=True) as run:
        scope = replace(plan.scope(run, place), first_steps=first)
        span = run.in_context(lambda: StreamReader(plan.open(scope, place)).take(plan.step_rows))
        yield run, span.rows


def _rank_shares(rows: RowRefs, ranks: RankSlice, grouped: bool) -> Iterator[tuple[int, RowRefs]]:
    for rank in range(ranks.world_size):
        own, whole = replace(ranks, rank=rank), len(rows) == ranks.step_rows
        share = rows[own.of_whole(rows.slot[None]) if whole else own.of_short(rows.slot)[0]]
        yield rank, ungrouped(share)[0] if grouped else share


class _Keep(Transform):
    """Runs right after each source, and keeps the rows that have the wanted origins."""

    name = "source_rows"
    hidden = True
    reads: Projection = frozenset()
    writes: Projection = frozenset()

    def __init__(self, wanted: set[tuple[int, int]]) -> None:
        self._wanted, self._offsets = wanted, np.array([each[1] for each in wanted], np.uint64)
        self.found: dict[tuple[int, int], Row] = {}

    def identity(self) -> Identity:
        return Identity(self.name, {}, None)

    def apply(self, block: Block) -> Outcome:
        for row in np.flatnonzero(np.isin(block.origins.places()[1], self._offsets)).tolist():
            if (place := block.origins.place(row)) in self._wanted:
                self.found[place] = block.slice(row, row + 1).rows()[0]
        return Outcome(block)
