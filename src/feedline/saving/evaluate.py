"""A stream's rows, through all their transforms, for what takes a whole pass and no batches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from feedline.core.errors import ArgumentError
from feedline.core.node import Node, Scope
from feedline.core.runtime import Evaluated
from feedline.core.stream import Reader, Span, Stream
from feedline.steps.apply import refuse_masks

T = TypeVar("T")


class _Done(NamedTuple):
    result: Evaluated
    span: Span
    made: Any

    @property
    def nbytes(self) -> int:
        return self.result.nbytes


def check_can_run_whole(step: str, node: Node) -> None:
    if node.endless:
        raise ArgumentError(f"{step}: the pipeline never ends. Limit it with take.")
    if node.grouped:
        raise ArgumentError(
            f"{step} takes single rows, but batch_by_length has grouped them. Put {step} first."
        )
    refuse_masks(node.pending, step)


def evaluated(scope: Scope, spans: Stream, make: Callable[[Span], T]) -> Iterator[tuple[Span, T]]:
    """Spans with nothing pending, each with what a worker made of it."""
    runtime = scope.runtime

    def work(span: Span) -> _Done:
        result = runtime.evaluate(span.rows)
        done = Span(result.rows, span.before)
        return _Done(result, done, make(done))

    def plan(span: Span) -> Callable[[], _Done]:
        span.rows.request()
        return lambda: work(span)

    for result, span, made in runtime.ahead(Reader(spans), plan, share=1 / 2):
        if error := runtime.settle(result)[1]:
            raise error
        yield span, made
