"""`zip`: the columns of several pipelines, side by side."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from feedline.core.block import Block
from feedline.core.errors import ArgumentError, DataError, listed
from feedline.core.node import Node, Scope, Size
from feedline.core.order import Indices
from feedline.core.origin import Origins
from feedline.core.rows import Rows
from feedline.core.runtime import Runtime
from feedline.core.stream import Before, Position, Reader, Span, Stream
from feedline.steps.apply import refuse_masks

_UNEQUAL = "Cut them to one length with take."


class Zip(Node):
    """Inputs that end must end together. A position lists the position of each."""

    def __init__(self, inputs: Mapping[str, Node]) -> None:
        self.inputs = inputs
        refuse_masks(self.pending, "zip")
        if clash := _clash(node.columns or () for node in inputs.values()):
            raise ArgumentError(clash)
        counts = {name: rows for name, node in inputs.items() if (rows := node.count()) is not None}
        if len(set(counts.values())) > 1:
            raise ArgumentError(f"zip: the pipelines differ in length: {counts}. {_UNEQUAL}")

    def describe(self) -> str:
        return "zip"

    def open(self, scope: Scope, position: Position) -> Stream:
        starts = position or [None] * len(self.inputs)
        readers = {
            name: Reader(node.open(self._below(scope, name), start))
            for (name, node), start in zip(self.inputs.items(), starts, strict=True)
        }
        while True:
            ended = [name for name, reader in readers.items() if not reader.available(1)]
            if ended:
                break
            size = min(reader.fill(1) for reader in readers.values())
            spans = [reader.take(size) for reader in readers.values()]
            cargo = _Sides(scope.runtime, [span.rows for span in spans])
            rows = replace(Rows.of(cargo, np.arange(size)), strand=spans[0].rows.strand)
            yield Span(rows, partial(_before, [span.before for span in spans]))
        if longer := [n for n, node in self.inputs.items() if n not in ended and not node.endless]:
            raise DataError(f"zip: {listed(ended)} ended before {listed(longer)}. {_UNEQUAL}")

    def locate(self, scope: Scope, row: int) -> Position:
        return [node.locate(self._below(scope, name), row) for name, node in self.inputs.items()]

    def _below(self, scope: Scope, name: str) -> Scope:
        scope = scope.anew() if self.inputs[name].endless else scope
        return replace(scope.branch(name, len(self.inputs)), scatter=False)

    def count(self) -> int | None:
        return next((r for node in self.inputs.values() if (r := node.count()) is not None), None)

    @property
    def endless(self) -> bool:
        return all(node.endless for node in self.inputs.values())

    @property
    def size(self) -> Size:
        sizes = [node.size for node in self.inputs.values()]
        return Size(min(size.rows for size in sizes), sum(size.row_bytes for size in sizes))

    @property
    def fixed_rows(self) -> bool:
        return self.fixed_order


def _before(befores: Sequence[Before], row: int) -> Position:
    return [before(row) for before in befores]


def _clash(columns: Iterable[Iterable[str]]) -> str:
    counts = Counter(name for names in columns for name in names)
    twice = listed(name for name, count in counts.items() if count > 1)
    return twice and f"zip: more than one pipeline has the column {twice}. Use rename or select."


@dataclass(frozen=True)
class _Sides:
    runtime: Runtime
    sides: Sequence[Rows]

    def request(self, index: Indices) -> None:
        for rows in self.sides:
            rows[index].request()

    def take(self, index: Indices) -> Block:
        blocks = [self.runtime.gather(rows[index]) for rows in self.sides]
        if clash := _clash(block.columns for block in blocks):
            raise DataError(clash)
        origins = self.runtime.combine(
            blocks[0].origins,
            lambda row: Origins.concat([b.origins[row : row + 1] for b in blocks]),
        )
        return Block({k: v for block in blocks for k, v in block.columns.items()}, origins)
