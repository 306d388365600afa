"""One pass over a whole pipeline, for all that is not a Loader."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from feedline.core.block import Block, Row
from feedline.core.errors import ArgumentError
from feedline.core.node import Node, Scope
from feedline.core.order import derive
from feedline.core.runtime import Runtime
from feedline.engine.deal import Dealer, masks
from feedline.engine.feed import Feed
from feedline.engine.ledger import Ledger
from feedline.engine.run import Run
from feedline.engine.workers import ExecutorChoice, Workers

_ROWS_MEMORY = 4 << 20
"""Of columns. As Python objects, the same rows take several times as much."""


def root_scope(runtime: Runtime, seed: int, epoch: int = 0) -> Scope:
    return Scope(runtime, derive("seed", seed), epoch)


@contextmanager
def running(seed: int, executor: ExecutorChoice, workers: int | None) -> Iterator[Scope]:
    with closing(Workers(executor, workers)) as pool:
        run = Run(pool, Ledger())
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
    with running(seed, executor, workers) as scope:
        return sum(len(span.rows) for span in node.open(replace(scope, wanted=frozenset()), None))


def rows(node: Node, seed: int, executor: ExecutorChoice, workers: int | None) -> Iterator[Row]:
    """The rows of the first pass. Closing the iterator ends the work."""
    with closing(Workers(executor, workers)) as pool:
        run = Run(pool, Ledger())
        dealer = Dealer(1, 0, 1, "keep", masks(node), _as_rows)
        deliveries = dealer.deliveries(run, node.open(root_scope(run, seed), None))
        with closing(Feed(run, deliveries, _ROWS_MEMORY)) as feed:
            while step := feed.next():
                yield step.batch


def _as_rows(block: Block, edges: Sequence[int]) -> list[Row]:
    return block.rows()
