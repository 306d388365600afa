"""`concat` and `zip`: pipelines one after another, or side by side."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Self

import numpy as np

from feedline.data.block import Block, with_row_keys
from feedline.data.column import ABSENT, Column, cells
from feedline.data.origin import Origins
from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.schema import Schema
from feedline.data.stream import Before, Position, Span, Stream, StreamReader
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, DataError, listed
from feedline.ops.interleave import ENDED, in_proportion
from feedline.ops.mix.quotas import Quotas
from feedline.order.hashing import Hashes
from feedline.order.indices import Indices, by_key
from feedline.order.spec import OrderSpec
from feedline.plan.apply import refuse_masks
from feedline.plan.logical import NaryOp, Op, Properties, Size
from feedline.plan.physical import InputChange, Operator, Scope
from feedline.runtime.gather import join
from feedline.runtime.run import Run

_UNEQUAL = "Cut them to one length with take."


def concat(sources: Mapping[str, Op]) -> Op:
    for name, op in list(sources.items())[:-1]:
        if op.properties.endless:
            raise ArgumentError(f"concat: {name!r} never ends, so nothing can follow it.")
    return Concat(sources)


@dataclass(frozen=True, eq=False)
class Concat(NaryOp):
    """Its inputs, one after another.

    If a shuffle follows, order 2 reads all inputs at once, so that the shuffle can mix them.
    """

    may_interleave: bool = False

    def in_random_order(self) -> Self:
        return replace(self, may_interleave=not self.properties.endless)

    def identity(self) -> Identity:
        return Identity("concat", {}, "concat")

    def describe(self) -> str:
        return "concat"

    def analyze(self) -> Properties:
        below = self.input_properties()
        return Properties(
            schema=Schema.union(each.schema for each in below),
            pending=tuple(chain for each in below for chain in each.pending),
            endless=any(each.endless for each in below),
            counted=all(each.counted for each in below),
            grouped=any(each.grouped for each in below),
            fixed_order=all(each.fixed_order for each in below),
            fixed_rows=all(each.fixed_rows for each in below),
            scatters=all(each.scatters for each in below),
            windowed=False,
            input_order="any",
        )

    def count(self) -> int | None:
        counts = [op.count() for op in self.sources.values()]
        return None if None in counts else sum(filter(None, counts))

    def size(self, order: OrderSpec) -> Size:
        sizes = [op.size(order) for op in self.sources.values()]
        rows = math.inf if self.properties.endless else sum(size.rows for size in sizes)
        return Size(rows, max(size.row_bytes for size in sizes))

    def lower(self) -> "ConcatOperator":
        return ConcatOperator(self)


class ConcatOperator(Operator[Concat]):
    """A position is `[input's index, what earlier inputs left for the next pass, its position]`.

    If the inputs are read at once, it is `[their sizes, a position of in_proportion]`.
    """

    def open(self, scope: Scope, position: Position) -> Stream:
        opened = self._at_once if self._interleaves(scope) else self._in_turn
        return opened(scope, position)

    def with_inputs(self, position: Position, change: InputChange) -> Position:
        names = list(self.branches)
        if isinstance(position[0], int):
            return [*position[:2], change(names[position[0]], position[2])]
        each = zip(names, position[1], strict=True)
        return [
            position[0],
            [[n, at if at == ENDED else change(name, at)] for name, (n, at) in each],
        ]

    def _interleaves(self, scope: Scope) -> bool:
        return scope.order.by_bytes and scope.scatter and self.op.may_interleave

    def _at_once(self, scope: Scope, position: Position) -> Stream:
        def open_input(index: int, start: Position) -> Stream:
            name = list(self.branches)[index]
            return self.branches[name].open(scope.branch(name, len(self.branches)), start)

        sizes, start = position or (self._sizes(scope), None)
        rates, span_bytes = _quotas(sizes).weights, 32 * scope.run.sizes.chunk_bytes
        return (span.within(sizes) for span in in_proportion(open_input, rates, start, span_bytes))

    def _sizes(self, scope: Scope) -> list[int]:
        """Each input's rows. A generator's are unknown, so it gets the mean of the others."""
        sizes = [op.size(scope.order).rows for op in self.op.sources.values()]
        known = [rows for rows in sizes if rows < math.inf] or [1]
        return [max(1, int(rows if rows < math.inf else fmean(known))) for rows in sizes]

    def _in_turn(self, scope: Scope, position: Position) -> Stream:
        first, left, start = position or (0, {}, None)
        scope.carried.update(left)
        for index, (name, source) in list(enumerate(self.branches.items()))[first:]:
            before, carried = dict(scope.carried), dict(scope.carried)
            for span in source.open(replace(scope.branch(name), carried=carried), start):
                yield span.within(index, left)
            left = left | {key: value for key, value in carried.items() if before.get(key) != value}
            scope.carried.update(left)
            start = None

    def locate(self, scope: Scope, row: int) -> Position:
        if self._interleaves(scope):
            sizes, counts = self._sizes(scope), [op.count() for op in self.op.sources.values()]
            each = zip(
                self.branches.items(), _quotas(sizes).counts(row, counts), counts, strict=True
            )
            starts = [
                [n, source.locate(scope.branch(name, len(sizes)), n)] if n != rows else [0, ENDED]
                for (name, source), n, rows in each
            ]
            return [sizes, starts]
        for index, (name, source) in enumerate(self.branches.items()):
            rows = source.op.count()
            if rows is None or row < rows:
                return [index, {}, source.locate(scope.branch(name), row)]
            row -= rows
        raise AssertionError("the row does not exist")


def _quotas(sizes: Sequence[int]) -> Quotas:
    return Quotas({str(index): rows for index, rows in enumerate(sizes)})


def zipped(sources: Mapping[str, Op]) -> Op:
    refuse_masks((op := Zip(sources)).properties.pending, "zip")
    if clash := _clash_message(each.columns or () for each in sources.values()):
        raise ArgumentError(clash)
    counts = {name: rows for name, each in sources.items() if (rows := each.count()) is not None}
    if len(set(counts.values())) > 1:
        raise ArgumentError(f"zip: the pipelines differ in length: {counts}. {_UNEQUAL}")
    return op


@dataclass(frozen=True, eq=False)
class Zip(NaryOp):
    """Joins the columns of one row from each input. Inputs that end must end together."""

    joins_columns = True

    def identity(self) -> Identity:
        return Identity("zip", {}, "zip")

    def describe(self) -> str:
        return "zip"

    def analyze(self) -> Properties:
        below = self.input_properties()
        return Properties(
            schema=Schema.side_by_side([each.schema for each in below]),
            pending=tuple(chain for each in below for chain in each.pending),
            endless=all(each.endless for each in below),
            counted=all(each.counted for each in below),
            grouped=any(each.grouped for each in below),
            fixed_order=all(each.fixed_order for each in below),
            fixed_rows=all(each.fixed_order for each in below),
            scatters=all(each.scatters for each in below),
            windowed=False,
            input_order="fixed",
        )

    def count(self) -> int | None:
        return next(
            (rows for op in self.sources.values() if (rows := op.count()) is not None), None
        )

    def size(self, order: OrderSpec) -> Size:
        sizes = [op.size(order) for op in self.sources.values()]
        return Size(min(size.rows for size in sizes), sum(size.row_bytes for size in sizes))

    def lower(self) -> "ZipOperator":
        return ZipOperator(self)


class ZipOperator(Operator[Zip]):
    """A position lists the position of each input."""

    def open(self, scope: Scope, position: Position) -> Stream:
        starts = position or [None] * len(self.branches)
        readers = {
            name: StreamReader(source.open(self._scope(scope, name), start))
            for (name, source), start in zip(self.branches.items(), starts, strict=True)
        }
        while not (ended := [name for name, reader in readers.items() if not reader.available(1)]):
            size = min(reader.fill(1) for reader in readers.values())
            spans = [reader.take(size) for reader in readers.values()]
            sides = _ZippedBlock(scope.run, [span.rows for span in spans])
            rows = replace(RowRefs.of(sides, np.arange(size)), slot=spans[0].rows.slot)
            yield Span(rows, partial(_before, [span.before for span in spans]))
        going = [name for name in readers if name not in ended]
        if longer := [name for name in going if not self.op.sources[name].properties.endless]:
            raise DataError(f"zip: {listed(ended)} ended before {listed(longer)}. {_UNEQUAL}")

    def locate(self, scope: Scope, row: int) -> Position:
        return [each.locate(self._scope(scope, name), row) for name, each in self.branches.items()]

    def with_inputs(self, position: Position, change: InputChange) -> Position:
        return [change(name, at) for name, at in zip(self.branches, position, strict=True)]

    def _scope(self, scope: Scope, name: str) -> Scope:
        scope = scope.anew() if self.op.sources[name].properties.endless else scope
        return scope.branch(name, len(self.branches))


def _before(befores: Sequence[Before], row: int) -> Position:
    return [before(row) for before in befores]


def _clash_message(columns: Iterable[Iterable[str]]) -> str:
    counts = Counter(name for names in columns for name in names)
    twice = listed(name for name, count in counts.items() if count > 1)
    return twice and f"zip: more than one pipeline has the column {twice}. Use rename or select."


class _ZippedBlock(LazyBlock):
    """The rows of a zip. Its sides are read and transformed only when rows are taken."""

    unrequested = True

    def __init__(self, run: Run, sides: Sequence[RowRefs]) -> None:
        self._run, self._sides = run, sides
        self.row_bytes = sum(rows.nbytes / len(rows) for rows in sides)

    def prefetch(self, index: Indices) -> None:
        for rows in self._sides:
            rows[index].prefetch()

    def keys(self, index: Indices) -> Hashes:
        keys: Hashes = np.sum([rows[index].keys() for rows in self._sides], 0, np.uint64)
        return keys

    def take(self, index: Indices) -> Block:
        return self._zipped([self._run.ready(rows[index]) for rows in self._sides])

    def take_apart(self, index: Indices) -> list[tuple[Block, Indices]]:
        sides = [self._run.ready(rows[index]) for rows in self._sides]
        blocks = np.unique([rows.serial for rows in sides], axis=1, return_inverse=True)[1]
        alike = [places for _, places in by_key(blocks.reshape(-1))]
        return [(self._zipped([rows[places] for rows in sides]), places) for places in alike]

    def _zipped(self, sides: Sequence[RowRefs]) -> Block:
        blocks = list(map(join, sides))
        columns: dict[str, Column] = {}
        for name, values in (item for block in blocks for item in block.present().items()):
            columns[name] = _either(name, columns[name], values) if name in columns else values
        if not all(block.uniform for block in blocks):
            each = zip(*(block.row_keys() for block in blocks), strict=True)
            columns = with_row_keys(columns, [sum(keys, ()) for keys in each])
        origins = self._run.combine(
            blocks[0].origins,
            lambda row: Origins.concat([b.origins[row : row + 1] for b in blocks]),
        )
        return Block(columns, origins)


def _either(name: str, first: Column, second: Column) -> Column:
    """Merge a column that two sides have. That is allowed as long as no row has it from both."""
    pairs = list(zip(cells(first), cells(second), strict=True))
    if any(one is not ABSENT and other is not ABSENT for one, other in pairs):
        raise DataError(_clash_message([[name], [name]]))
    return [other if one is ABSENT else one for one, other in pairs]
