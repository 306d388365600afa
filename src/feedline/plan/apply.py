"""Transforms in a plan, and the two ways in which they run.

A transform that gives one row for each row is deferred. It is only noted on the references, and
runs at the end, on the rank that gets the row. A transform that decides which rows exist, such as a
filter, is shared work: every rank runs it for all rows, so that all ranks agree on the stream.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import methodcaller
from typing import Any, NamedTuple

from feedline.data.refs import RowRefs
from feedline.data.stream import Before, Position, Span, Stream, is_at
from feedline.data.transform import Chain, Identity, Transform, split_chain
from feedline.errors import ArgumentError, listed, warn
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec
from feedline.plan.late import Narrowed, compacted, tested_columns
from feedline.plan.logical import NaryOp, Op, Properties, Size, UnaryOp
from feedline.plan.physical import Operator, Scope
from feedline.plan.read import sources_of
from feedline.runtime.evaluate import Evaluated
from feedline.runtime.metrics import warning_if_all_skipped
from feedline.runtime.run import Run


def apply(op: Op, transform: Transform) -> Op:
    """Add a transform to a plan."""
    bind(op, transform)
    if transform.policy.on_error != "raise" and transform.reads:
        for name in _sources_without(op, transform.reads):
            warn(
                f"{transform.name}: the source {name!r} seems to have no "
                f"{listed(sorted(transform.reads))}, so all its rows would be bad, and on_error "
                "would hide that. Apply the step to each source, or rename their columns alike."
            )
    return Apply(op, (transform,))


def _sources_without(op: Op, columns: frozenset[str]) -> Iterator[str]:
    """The names of a mix's sources that have none of the `columns`, as far as that is known."""
    if any(each.writes is None or each.writes & columns for each in op.transforms):
        return
    if not isinstance(op, NaryOp):
        for below in op.inputs.values():
            yield from _sources_without(below, columns)
    elif not op.joins_columns:
        for name, source in op.inputs.items():
            seen = source.properties.schema.seen
            if seen is not None and not seen & columns:
                yield name
            else:
                yield from _sources_without(source, columns)


def bind(op: Op, transform: Transform) -> None:
    """Check a transform against its input, and number it within its series."""
    below = op.properties
    transform.bind(below.schema, op.ordinals[transform.series or ""])
    if transform.one_to_one:
        return
    if below.grouped:
        raise ArgumentError(
            f"{transform.name} can change the number of rows, so it must come before "
            'batch_by_length or batch_by. To survive bad rows after it, pass on_error="mask".'
        )
    refuse_masks([split_chain((*each, transform))[0] for each in below.pending], transform.name)


def masking(chains: Iterable[Chain]) -> Transform | None:
    """The first of these transforms that has `on_error="mask"`, if any has."""
    return next((t for chain in chains for t in chain if t.policy.on_error == "mask"), None)


def refuse_masks(chains: Iterable[Chain], step: str) -> None:
    """Refuse to put `step`, which needs every row's data, after a transform that masks bad rows."""
    if transform := masking(chains):
        raise ArgumentError(
            f'{transform.name} has on_error="mask", but {step} comes after it and cannot keep '
            'a masked row\'s slot. Pass on_error="skip": steps stay equal there too.'
        )


def check_whole_pass(operation: str, op: Op) -> None:
    """Refuse a pipeline that cannot be taken to its end, row by row."""
    if op.properties.endless:
        raise ArgumentError(f"{operation}: the pipeline never ends. Limit it with take.")
    if op.properties.grouped:
        raise ArgumentError(
            f"{operation} takes single rows, but batch_by_length or batch_by has grouped them. "
            f"Put {operation} first."
        )
    refuse_masks(op.properties.pending, operation)


@dataclass(frozen=True, eq=False)
class Apply(UnaryOp):
    """Passes its input through `chain`, which is one transform until `fuse_transforms` has run."""

    chain: Chain

    @property
    def transforms(self) -> Chain:
        return self.chain

    @property
    def shared(self) -> bool:
        """Whether it decides which rows there are, so that every rank must run it."""
        return not all(transform.one_to_one for transform in self.chain)

    def identity(self) -> Identity:
        steps = [transform.identity() for transform in self.chain]
        return Identity("apply", {"steps": steps}, "shared" if self.shared else None)

    def describe(self) -> str:
        return ", ".join(each.describe() for each in self.chain if not each.hidden)

    def analyze(self) -> Properties:
        below = self.input.properties
        schema, pending = below.schema, [chain + self.chain for chain in below.pending]
        for transform in self.chain:
            schema = transform.schema(schema)
        return Properties(
            schema=schema,
            pending=tuple(split_chain(chain)[1] if self.shared else chain for chain in pending),
            endless=below.endless,
            counted=below.counted and not self.shared,
            grouped=below.grouped,
            fixed_order=below.fixed_order,
            fixed_rows=below.fixed_rows,
            scatters=below.scatters,
            windowed=False,
            input_order="any",
        )

    def count(self) -> int | None:
        return None if self.shared else self.input.count()

    def size(self, order: OrderSpec) -> Size:
        return self.input.size(order)  # What a transform makes of a row is unknown until it runs.

    def lower(self) -> Operator[Any]:
        return SharedOperator(self) if self.shared else DeferredOperator(self)


class DeferredOperator(Operator[Apply]):
    """Notes one-to-one transforms on the rows, to be run when somebody needs the data."""

    def open(self, scope: Scope, position: Position) -> Stream:
        return map(methodcaller("then", self.op.chain), self.input.open(scope, position))

    def locate(self, scope: Scope, row: int) -> Position:
        return self.input.locate(scope, row)


class _SharedResult(NamedTuple):
    result: Evaluated
    before: Before
    nbytes: int


class SharedOperator(Operator[Op]):
    """Runs transforms that decide which rows exist, in tasks on the workers.

    A position is `[input position, rows to skip]`. The first is that of the input row from which a
    row was made, and the second counts the rows that were made from it earlier.
    """

    input_at, offset_at = 0, 1
    unit = 1
    """Tasks are multiples of this many input rows."""

    @cached_property
    def _work(self) -> Hashable:
        """A key under which the size of tasks is remembered.

        It is the same for all passes and lanes, and for branches of a mix that filter one source
        alike.
        """
        codes = (each.code for op in self.op.walk() for each in op.transforms)
        return (*sources_of(self.op), *codes)

    @cached_property
    def _tested(self) -> frozenset[str] | None:
        return tested_columns(self.op)

    def evaluate(self, run: Run, rows: RowRefs) -> Evaluated:
        return run.evaluate(rows, self.op.transforms, defer=True)

    def open(self, scope: Scope, position: Position) -> Stream:
        spans = self._spans(scope, position)
        if position is not None or scope.lanes > 1:
            return spans
        steps = {step.label for step in self.op.transforms}
        return warning_if_all_skipped(spans, scope.run.metrics, steps)

    def _spans(self, scope: Scope, position: Position) -> Stream:
        run = scope.run
        start, skip = position or (None, 0)
        tested = self._tested if scope.order.by_bytes else None
        late = tested is not None and scope.ranks > 1

        def work(span: Span, narrowed: Narrowed | None) -> _SharedResult:
            if narrowed:
                result = run.evaluate(narrowed.tested)
                rows, nbytes = narrowed.whole[result.parents], result.nbytes
                # A shuffle's window would hold the rows that were dropped too.
                if scope.scatter and 0 < 2 * len(rows) < len(span.rows):
                    rows = compacted(run, rows)
            else:
                result = self.evaluate(run, span.rows)
                rows, nbytes = run.budget.held(result.rows), int(result.rows.nbytes)
            if tested is not None:  # Slots shape the order, so they stay whoever has read the rows.
                rows = replace(rows, slot=span.rows.slot[result.parents])
            if self.unit == 1:  # A row that is made of several has no one source.
                rows = rows.made_of(span.rows, result.parents)
            return _SharedResult(replace(result, rows=rows), span.before, nbytes)

        def make_task(span: Span, _: Span | None) -> Callable[[], _SharedResult]:
            narrowed = None
            if late and tested is not None:
                narrowed = Narrowed.of(span.rows, self.op.transforms, tested)
            (narrowed.tested if narrowed else span.rows).prefetch()
            return partial(work, span, narrowed)

        spans = self.input.open(scope if late else replace(scope, own_slots=(0, 1)), start)
        share = scope.task_share / 4
        for result, before, _ in run.map_spans(
            spans, make_task, share=share, unit=self.unit, work=self._work
        ):
            good, error = run.settle(result)
            span = Span(result.rows[:good], partial(_before, before, result.parents))
            if skip and good:  # Siblings are never cut apart.
                span, skip = span.cut(skip * is_at(span.before, [start, 0])), 0
            yield span
            if error is not None:
                raise error


def _before(before: Before, parents: Indices, row: int) -> Position:
    """This runs on the trainer's thread at each step, so it avoids calls that give up the GIL."""
    parent = int(parents[row])
    is_first = not row or parents[row - 1] != parent
    return [before(parent), 0 if is_first else row - bisect_left(parents, parent)]
