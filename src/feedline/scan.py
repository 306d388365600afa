"""One pass over a whole pipeline without a loader, as `rows`, `count` and `cache` need it."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice, pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from feedline.data.block import Block, Row
from feedline.data.refs import RowRefs
from feedline.data.stream import Before, Span, Stream, StreamReader
from feedline.distributed.ranks import ROW_BY_ROW
from feedline.distributed.steps import Collate, StepBuilder, StepQueue
from feedline.errors import ArgumentError
from feedline.ops.slice import Take
from feedline.plan.apply import masking
from feedline.plan.logical import Op, is_io_bound
from feedline.plan.passes import compile_plan
from feedline.runtime.evaluate import Evaluated
from feedline.runtime.gather import join
from feedline.runtime.metrics import Metrics
from feedline.runtime.run import Run, RunOptions
from feedline.runtime.workers import Workers

T = TypeVar("T")

_FEW_CUTS = 16
_RUN_ROWS = 1 << 16
"""`resample` sums floats by the run, so its states depend on this."""
_ROWS_BYTES = 4 << 20
"""How much `rows` keeps ready, as columns. As Python objects, that takes several times as much."""


@contextmanager
def running(
    op: Op, options: RunOptions, metrics: Metrics | None = None, *, trace: bool = False
) -> Iterator[Run]:
    """A run with workers that last as long as the context."""
    with closing(Workers(options.executor, options.workers, is_io_bound(op))) as workers:
        run = Run(workers, options, metrics, trace=trace)
        try:
            yield run
        finally:
            workers.interrupt()
            run.stop()


def count(op: Op, seed: int, options: RunOptions) -> int:
    """The number of rows in the first pass. Deferred transforms do not run."""
    if op.properties.endless:
        raise ArgumentError("count: the pipeline never ends. Limit it with take.")
    if (rows := op.count()) is not None:
        return rows
    with running(op, options) as run:
        spans = compile_plan(op, frozenset()).open(run, seed)
        return sum(len(span.rows) for span in run.each_in_context(spans))


def runs(op: Op, columns: frozenset[str], options: RunOptions) -> Iterator[RowRefs]:
    """The first pass in runs of rows, with at least these columns. Only shared work runs."""
    with running(op, options) as run:
        reader = StreamReader(run.each_in_context(compile_plan(op, columns).open(run, 0)))
        while reader.available(1):
            yield reader.take(_RUN_ROWS).rows


def rows(op: Op, seed: int, options: RunOptions) -> Iterator[Row]:
    """The rows of the first pass. Closing the iterator ends the work."""
    return _each_row(op, seed, options, _as_rows)


def first_rows(op: Op, count: int, seed: int) -> list[Block]:
    """The first `count` rows, each as a block, so that it keeps its types and its origin."""
    # Workers read ahead, which pays only where a shuffle has a whole window to fill.
    shuffles = any(each.properties.input_order == "random" for each in op.walk())
    options = RunOptions(workers=None if shuffles else 0)
    with closing(_each_row(Take(op, count), seed, options, _as_single_rows)) as found:
        return list(islice(found, count))  # `Take` counts groups, if there are any.


def _each_row(
    op: Op, seed: int, options: RunOptions, collate: Collate
) -> Generator[Any, None, None]:
    flagged = masking(op.properties.pending) is not None
    builder = StepBuilder(ROW_BY_ROW, flagged, collate, op.properties.grouped)
    with running(op, options) as run:
        steps = builder.steps(run, partial(compile_plan(op).open, run, seed))
        with closing(StepQueue(run, steps, _ROWS_BYTES)) as queue:
            while step := queue.next():
                yield from step.batch


def _as_rows(block: Block, edges: Sequence[int]) -> list[list[Row]]:
    rows = block.rows()
    return [rows[start:stop] for start, stop in pairwise(edges)]


def _as_single_rows(block: Block, edges: Sequence[int]) -> list[list[Block]]:
    return [[block.slice(row, row + 1) for row in range(*run)] for run in pairwise(edges)]


def blocks(
    op: Op, options: RunOptions, seed: int = 0, metrics: Metrics | None = None
) -> Generator[Block, None, None]:
    """The first pass, in order, in blocks of any size. Masked rows are left out.

    Closing the iterator ends the work.
    """
    with running(op, options, metrics) as run:
        spans = compile_plan(op).open(run, seed)
        for _, joined in run.each_in_context(evaluated(run, spans, _as_blocks)):
            yield from joined


def _as_blocks(rows: RowRefs) -> list[Block]:
    # Blocks differ in column types, and joining them would make Python objects of the values.
    cuts = (np.flatnonzero(np.diff(rows.serial)) + 1).tolist()
    edges = [0, *(cuts if len(cuts) < _FEW_CUTS else ()), len(rows)]
    return [join(rows[start:stop]) for start, stop in pairwise(edges) if start < stop]


def evaluated(run: Run, spans: Stream, make: Callable[[RowRefs], T]) -> Iterator[tuple[Span, T]]:
    """Each span after its pending transforms, with what `make` made of its rows on a worker."""

    def work(span: Span) -> _WorkerResult[T]:
        result = run.evaluate(span.rows)
        return _WorkerResult(result, span.before, make(result.rows))

    def make_task(span: Span, _: Span | None) -> Callable[[], _WorkerResult[T]]:
        span.rows.prefetch()
        return partial(work, span)

    for result, before, made in run.map_spans(spans, make_task, share=1 / 2):
        if error := run.settle(result)[1]:
            raise error
        yield Span(result.rows, before), made


class _WorkerResult(NamedTuple, Generic[T]):
    result: Evaluated
    before: Before
    made: T

    @property
    def nbytes(self) -> int:
        return self.result.nbytes
