"""The two ways in which a transform enters a pipeline: deferred, or as shared work."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import ArgumentError, check_columns
from feedline.core.node import Node, Scope, Step
from feedline.core.order import Indices
from feedline.core.rows import Rows
from feedline.core.runtime import Evaluated
from feedline.core.stream import Before, Position, Reader, Span, Stream, is_at
from feedline.core.transform import Chain, Known, Transform, split_chain


def apply(node: Node, transform: Transform) -> Node:
    """Add a transform. Shared ones with only transforms between them fuse into one task."""
    check_columns(transform.name, sorted(transform.reads or ()), node.columns)
    transform.checked = node.columns is not None
    if transform.series is not None:
        transform.ordinal = node.steps_of(transform.series)
    if transform.one_to_one:
        return Deferred(node, (transform,))
    below: Any = node
    chain: Chain = (transform,)
    while isinstance(below, Deferred):
        below, chain = below.input, below.chain + chain
    if type(below) is Shared:
        return Shared(below.input, below.chain + chain)
    return Shared(node, (transform,))


def refuse_masks(chains: list[Chain], step: str) -> None:
    for transform in (each for chain in chains for each in chain):
        if transform.policy.on_error == "mask":
            raise ArgumentError(
                f'{transform.name} has on_error="mask", but {step} comes after it and cannot keep '
                'a masked row\'s slot. Pass on_error="skip": steps stay equal there too.'
            )


def check_whole_pass(operation: str, node: Node) -> None:
    """Refuse a pipeline that cannot be taken to its end, row by row."""
    if node.endless:
        raise ArgumentError(f"{operation}: the pipeline never ends. Limit it with take.")
    if node.grouped:
        raise ArgumentError(
            f"{operation} takes single rows, but batch_by_length has grouped them. "
            f"Put {operation} first."
        )
    refuse_masks(node.pending, operation)


class Transforms(Step):
    """A node that passes its input through `chain`."""

    def __init__(self, source: Node, chain: Chain) -> None:
        super().__init__(source)
        self.chain = chain

    def describe(self) -> str:
        return ", ".join(each.describe() for each in self.chain if not each.hidden)

    @property
    def columns(self) -> Known:
        known = self.input.columns
        for transform in self.chain:
            known = transform.columns(known)
        return known

    @property
    def token_columns(self) -> Mapping[str, int]:
        columns = self.input.token_columns
        for transform in self.chain:
            columns = transform.token_columns(columns)
        return columns

    @property
    def waits(self) -> bool:
        return self.input.waits or any(transform.waits for transform in self.chain)

    def steps_of(self, series: str) -> int:
        return self.ordinal(series) + sum(step.series == series for step in self.chain)

    def below(self, scope: Scope) -> Scope:
        wanted = scope.wanted
        for transform in reversed(self.chain):
            wanted = transform.needs(wanted)
        return replace(scope, wanted=wanted)


class Deferred(Transforms):
    """One-to-one transforms. They travel with the rows until somebody needs the data."""

    def open(self, scope: Scope, position: Position) -> Stream:
        for rows, before in self.input.open(self.below(scope), position):
            yield Span(rows.then(self.chain), before)

    def locate(self, scope: Scope, row: int) -> Position:
        return self.input.locate(scope, row)

    def signature(self) -> None:
        return None

    @property
    def pending(self) -> list[Chain]:
        return [chain + self.chain for chain in self.input.pending]


class _Done(NamedTuple):
    result: Evaluated
    before: Before

    @property
    def nbytes(self) -> int:
        return self.result.nbytes


class Shared(Transforms):
    """Transforms that decide which rows there are, so that every rank must run them.

    A position is `[input position, rows to skip]`: a row's parent, and its place among siblings.
    """

    counted = False
    unit = 1
    """Rows of the input that must stay together."""

    def __init__(self, source: Node, chain: Chain) -> None:
        super().__init__(source, chain)
        if source.grouped:
            raise ArgumentError(
                f"{chain[-1].name} can change the number of rows, so it must come before "
                'batch_by_length. To survive bad rows after it, pass on_error="mask".'
            )
        refuse_masks([split_chain(each + chain)[0] for each in source.pending], chain[-1].name)

    def count(self) -> None:
        return None

    def signature(self) -> str:
        return "shared"

    @property
    def pending(self) -> list[Chain]:
        return [split_chain(chain + self.chain)[1] for chain in self.input.pending]

    def evaluate(self, scope: Scope, rows: Rows) -> Evaluated:
        return scope.runtime.evaluate(rows, self.chain, defer=True)

    def open(self, scope: Scope, position: Position) -> Stream:
        start, skip = position or (None, 0)
        for span in self._spans(scope, start):
            if skip and len(span.rows):  # Siblings are never cut apart.
                span, skip = span.cut(skip * is_at(span.before, [start, 0])), 0
            yield span

    def _spans(self, scope: Scope, start: Position) -> Stream:
        def plan(span: Span, _: Before | None) -> Callable[[], _Done]:
            span.rows.request()
            return lambda: _Done(self.evaluate(scope, span.rows), span.before)

        reader = Reader(self.input.open(self.below(scope), start))
        runtime = scope.runtime
        for result, before in runtime.ahead(reader, plan, share=scope.share / 4, unit=self.unit):
            good, error = runtime.settle(result)
            yield Span(result.rows[:good], partial(_before, before, result.parents))
            if error is not None:
                raise error


def _before(before: Before, parents: Indices, row: int) -> Position:
    parent = int(parents[row])
    return [before(parent), row - int(np.searchsorted(parents, parent))]
