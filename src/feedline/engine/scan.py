"""One pass over a whole pipeline, for all that is not a Loader."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from feedline.core.block import Block, Row
from feedline.core.errors import ArgumentError
from feedline.core.node import Node, Scope
from feedline.core.order import derive
from feedline.core.rows import Rows
from feedline.core.runtime import Evaluated, Runtime
from feedline.core.stream import Before, Reader, Span, Stream
from feedline.core.transform import Names
from feedline.engine.deal import Dealer, masks
from feedline.engine.feed import Feed
from feedline.engine.fusion import join
from feedline.engine.ledger import Ledger
from feedline.engine.portion import ROW_BY_ROW
from feedline.engine.run import Run
from feedline.engine.workers import ExecutorChoice, Workers

T = TypeVar("T")

_FEW_CUTS = 16
_ROWS_MEMORY = 4 << 20
"""Of columns. As Python objects, the same rows take several times as much."""


def root_scope(runtime: Runtime, seed: int, epoch: int = 0) -> Scope:
    return Scope(runtime, derive("seed", seed), epoch)


@contextmanager
def running(
    node: Node,
    seed: int,
    executor: ExecutorChoice,
    workers: int | None,
    ledger: Ledger | None = None,
) -> Iterator[Scope]:
    """The scope of the first pass, with workers that last as long as the context."""
    with closing(Workers(executor, workers, waits=node.waits)) as pool:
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
    with running(node, seed, executor, workers) as scope:
        return sum(len(span.rows) for span in node.open(replace(scope, wanted=frozenset()), None))


def rows(node: Node, seed: int, executor: ExecutorChoice, workers: int | None) -> Iterator[Row]:
    """The rows of the first pass. Closing the iterator ends the work."""
    with closing(Workers(executor, workers, waits=node.waits)) as pool:
        run = Run(pool, Ledger())
        dealer = Dealer(ROW_BY_ROW, masks(node), _as_rows, node.grouped)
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
    with running(node, seed, executor, workers, ledger) as scope:
        spans = node.open(replace(scope, wanted=wanted), None)
        for _, joined in evaluated(scope, spans, _as_blocks):
            yield from joined


def _as_blocks(rows: Rows) -> list[Block]:
    # Parts differ in column types, and joining them would make Python objects of the values.
    cuts = (np.flatnonzero(np.diff(rows.serial)) + 1).tolist()
    edges = [0, *(cuts if len(cuts) < _FEW_CUTS else ()), len(rows)]
    return [join(rows[start:stop]) for start, stop in pairwise(edges) if start < stop]


def evaluated(scope: Scope, spans: Stream, make: Callable[[Rows], T]) -> Iterator[tuple[Span, T]]:
    """Spans with nothing pending, each with what a worker made of its rows."""
    runtime = scope.runtime

    def work(span: Span) -> _Made[T]:
        result = runtime.evaluate(span.rows)
        return _Made(result, span.before, make(result.rows))

    def plan(span: Span, _: Before | None) -> Callable[[], _Made[T]]:
        span.rows.request()
        return partial(work, span)

    for result, before, made in runtime.ahead(Reader(spans), plan, share=1 / 2):
        if error := runtime.settle(result)[1]:
            raise error
        yield Span(result.rows, before), made


class _Made(NamedTuple, Generic[T]):
    result: Evaluated
    before: Before
    made: T

    @property
    def nbytes(self) -> int:
        return self.result.nbytes
