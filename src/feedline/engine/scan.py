"""One pass over a whole pipeline, for all that is not a Loader."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feedline.core.block import Block, Row
from feedline.core.errors import ArgumentError
from feedline.core.node import Node, Scope
from feedline.core.order import derive
from feedline.core.rows import Rows
from feedline.core.runtime import Evaluated, Runtime
from feedline.core.stream import Reader, Span
from feedline.core.transform import Names
from feedline.engine.deal import Dealer, masks
from feedline.engine.feed import Feed
from feedline.engine.fusion import join
from feedline.engine.ledger import Ledger
from feedline.engine.run import Run
from feedline.engine.workers import ExecutorChoice, Workers

_FEW_CUTS = 16
_ROWS_MEMORY = 4 << 20
"""Of columns. As Python objects, the same rows take several times as much."""


def root_scope(runtime: Runtime, seed: int, epoch: int = 0) -> Scope:
    return Scope(runtime, derive("seed", seed), epoch)


@contextmanager
def running(
    seed: int,
    executor: ExecutorChoice,
    workers: int | None,
    *,
    waits: bool = False,
    ledger: Ledger | None = None,
) -> Iterator[Scope]:
    with closing(Workers(executor, workers, waits=waits)) as pool:
        run = Run(pool, ledger or Ledger())
        try:
            yield root_scope(run, seed)
        finally:
            pool.interrupt()
            run.stop()


def count(node: Node, seed: int, executor: ExecutorChoice, workers: int | None) -> int:
    """The rows of the first pass. Only shared work runs."""
    if node.endless:
        raise ArgumentError("count: the pipeline never ends. Limit it with take.")
    if (rows := node.count()) is not None:
        return rows
    with running(seed, executor, workers, waits=node.waits) as scope:
        return sum(len(span.rows) for span in node.open(replace(scope, wanted=frozenset()), None))


def rows(node: Node, seed: int, executor: ExecutorChoice, workers: int | None) -> Iterator[Row]:
    """The rows of the first pass. Closing the iterator ends the work."""
    with closing(Workers(executor, workers, waits=node.waits)) as pool:
        run = Run(pool, Ledger())
        dealer = Dealer(1, 0, 1, "keep", masks(node), _as_rows, node.grouped)
        deliveries = dealer.deliveries(run, node.open(root_scope(run, seed), None))
        with closing(Feed(run, deliveries, _ROWS_MEMORY)) as feed:
            while step := feed.next():
                yield from step.batch


def _as_rows(block: Block, edges: Sequence[int]) -> list[list[Row]]:
    rows = block.rows()
    return [rows[start:stop] for start, stop in pairwise(edges)]


def blocks(
    node: Node,
    *,
    seed: int = 0,
    executor: ExecutorChoice = "threads",
    workers: int | None = None,
    wanted: Names = None,
    ledger: Ledger | None = None,
) -> Generator[Block, None, None]:
    """The first pass, in order, in blocks of any size. Masked rows are left out.

    Blocks may have more columns than the `wanted` ones. Closing the iterator ends the work.
    """
    with running(seed, executor, workers, waits=node.waits, ledger=ledger) as scope:
        runtime = scope.runtime

        def plan(span: Span) -> Callable[[], _Gathered]:
            span.rows.request()
            return partial(_gather, runtime, span.rows)

        spans = node.open(replace(scope, wanted=wanted), None)
        for result, gathered in runtime.ahead(Reader(spans), plan, share=1 / 2):
            if error := runtime.settle(result)[1]:
                raise error
            yield from gathered


class _Gathered(NamedTuple):
    result: Evaluated
    blocks: list[Block]

    @property
    def nbytes(self) -> int:
        return self.result.nbytes


def _gather(runtime: Runtime, rows: Rows) -> _Gathered:
    result = runtime.evaluate(rows)
    # Parts differ in column types, and joining them would make Python objects of the values.
    cuts = (np.flatnonzero(np.diff(result.rows.serial)) + 1).tolist()
    edges = [0, *(cuts if len(cuts) < _FEW_CUTS else ()), len(result.rows)]
    return _Gathered(result, [join(result.rows[a:b]) for a, b in pairwise(edges) if a < b])
