"""`resample`: each row comes as often as its weight says, by stratified sampling.

The rows are laid end to end on a line, each as long as its expected number of copies. One point
falls at random into each unit of the line, and gives a copy of the row that it hits. So a pass has
an exact length, each row's copies are within two of what it is due, and no row is looked up.
"""

import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.data.block import Block
from feedline.data.column import PLAIN, Column
from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.stream import Before, Position, Span, Stream
from feedline.data.transform import SKIP_REMEDY, ErrorPolicy, Identity
from feedline.errors import ArgumentError, DataError, check_columns, check_int, warn
from feedline.ops.combine import Concat, Zip
from feedline.ops.keys import as_key
from feedline.ops.map_batches import MapBatches
from feedline.ops.row_weights import CheckWeights, ClassTotals, RowWeights, class_totals
from feedline.ops.shuffle import Shuffle, shuffle
from feedline.ops.slice import Repeat, Skip, Take
from feedline.order.hashing import Hashes, derive, scramble
from feedline.order.indices import Indices
from feedline.order.spec import DEFAULT_ORDER, RANDOM_SERIES, OrderSpec
from feedline.plan.apply import Apply, apply
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.plan.passes import WithOrder
from feedline.plan.physical import Operator, Scope
from feedline.plan.read import Read

Scan: TypeAlias = Callable[[Op, frozenset[str]], Iterable[RowRefs]]
"""Reads one pass of a plan, with at least the given columns, in runs of a fixed length."""

_SERIES = "resample"
_BITS = 32
"""Lengths on the line are whole numbers of 2**-32 rows, so their sums are exact."""
_POINTS_A_SPAN = 1 << 16
_MANY_COPIES = 16
_KEEP_ALL_ROWS = (Read, Apply, MapBatches, Shuffle, Repeat, Concat, WithOrder)
_GO_BY_ORDER = (Take, Skip, Zip, MapBatches)


def resample(
    op: Op,
    row_weights: RowWeights,
    scan: Scan,
    *,
    rows: int | None,
    totals: float | Mapping[Any, float] | None,
    passes: int,
    window: int | str | None,
    on_error: Any,
    max_errors: int | None,
) -> Op:
    if not (given := [name for name in vars(row_weights).values() if name is not None]):
        raise ArgumentError("resample needs the name of a column, as weights= or balance=.")
    check_columns("resample", given, op.columns)
    if op.properties.endless:
        raise ArgumentError("resample: the pipeline never ends. Put repeat after resample.")
    rows = None if rows is None else check_int("rows", rows, least=1)
    passes = check_int("passes", passes, least=1)
    policy = ErrorPolicy.checked(on_error, max_errors, ("raise", "skip"), SKIP_REMEDY)
    checked = apply(op, CheckWeights(row_weights, policy))
    _warn_if_copies_are_alike(checked)

    plain = _as_far_as_needed(op, row_weights.columns)
    if totals is None:
        runs = scan(apply(plain, CheckWeights(row_weights, policy)), row_weights.columns)
        found = class_totals(row_weights, runs)
    else:
        found = _stated(op, row_weights, totals, rows)
    weighty = {key: total for key, total in found.totals.items() if total}
    if not weighty or math.inf in weighty.values():
        raise DataError(
            f"{row_weights.describe()}: the weights of the {found.rows:,} rows must have a finite "
            "sum above 0."
        )
    rows = -(-(rows or found.rows) // passes)
    scales = dict.fromkeys(found.totals, 0.0)
    scales |= {key: rows / len(weighty) / total for key, total in weighty.items()}
    stated = totals is not None
    drawn = Resample(
        checked, row_weights, scales, rows, not stated and _has_same_rows(plain), stated
    )
    shuffled = shuffle(drawn if passes == 1 else Repeat(drawn, passes), window, None)
    _warn_if_copies_crowd(shuffled, found, scales, passes)
    return shuffled


def _as_far_as_needed(op: Op, columns: frozenset[str]) -> Op:
    """The plan without its last steps, if those change neither these columns nor the rows."""
    while isinstance(op, Shuffle | Apply) and all(
        step.one_to_one and step.writes is not None and not step.writes & columns
        for step in op.transforms
    ):
        op = op.input
    return op


def _has_same_rows(op: Op) -> bool:
    """Whether every pass has the same rows, under every seed."""
    return all(
        all(step.series != RANDOM_SERIES for step in each.transforms)
        and (each.properties.fixed_order or not isinstance(each, _GO_BY_ORDER))
        for each in op.walk()
    )


def _stated(op: Op, row_weights: RowWeights, totals: Any, rows: int | None) -> ClassTotals:
    """The totals that the user gave, checked."""
    if isinstance(totals, Mapping) != (row_weights.balance is not None):
        kind = "one number" if row_weights.balance is None else "a dict from class to number"
        raise ArgumentError(f"totals must be {kind} here, but it is {totals!r:.60}.")
    given = {as_key(k): v for k, v in totals.items()} if row_weights.balance else {"": totals}
    if not all(isinstance(v, numbers.Real) and 0 <= float(v) < math.inf for v in given.values()):
        raise ArgumentError(f"totals must be finite and at least 0, but it is {totals!r:.60}.")
    sums = {key: float(total) for key, total in given.items()}
    if row_weights.weights is None:
        return ClassTotals(round(math.fsum(sums.values())), sums, dict.fromkeys(sums, 1))
    if (rows := rows or op.count()) is None:
        raise ArgumentError("resample: with totals, the rows are not counted. Pass rows= too.")
    return ClassTotals(rows, sums, {})


def _warn_if_copies_are_alike(op: Op) -> None:
    """Warn of a random step that cannot be deferred, and so runs before a row is copied."""
    waiting = {step for chain in op.properties.pending for step in chain}
    steps = (step for each in op.walk() for step in each.transforms)
    for step in steps:
        if step.series == RANDOM_SERIES and not step.drops_only and step not in waiting:
            warn(
                f"resample: {step.name} has to run before it, on every rank, so all copies of a "
                "row share its random numbers. To draw them anew for each, put resample first."
            )
            return


def _warn_if_copies_crowd(
    op: Shuffle, found: ClassTotals, scales: Mapping[Hashable, float], passes: int
) -> None:
    copies = max((most * scales[key] for key, most in found.heaviest.items()), default=0)
    window = op.windows(DEFAULT_ORDER, 1).rows
    if copies > _MANY_COPIES and window * passes < op.size(DEFAULT_ORDER).rows / 2:
        warn(
            f"resample: a row comes up to {copies:,.0f} times in a pass, and its copies all lie in "
            f"one or two windows of {window:,} rows. To spread them, give it a larger window, or "
            f"pass passes={math.ceil(copies * passes / _MANY_COPIES)}, which reads the data that "
            "often."
        )


@dataclass(frozen=True, eq=False)
class Resample(UnaryOp):
    """Repeats each row as often as is due. Copies are adjacent, so a shuffle must come next."""

    row_weights: RowWeights
    scales: Mapping[Hashable, float]
    """For each class, the expected number of copies of a row of weight 1."""
    rows: int
    same_rows: bool
    """Whether the `scales` were found from the very rows that every pass has."""
    stated: bool
    """Whether the `scales` come from the user's `totals`, which nothing has checked."""

    @cached_property
    def digest(self) -> str:
        return f"{derive(*sorted(map(repr, self.scales.items()))):016x}"

    def identity(self) -> Identity:
        arguments = vars(self.row_weights) | {"scales": self.digest, "rows": self.count()}
        return Identity("resample", arguments, f"{self.describe()[:-1]}, {self.digest})")

    def describe(self) -> str:
        return self.row_weights.describe()

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=below.schema,
            pending=below.pending,
            endless=False,
            counted=False,
            grouped=False,
            fixed_order=False,
            fixed_rows=below.fixed_rows,
            scatters=below.scatters,
            windowed=False,
            input_order="any",
        )

    @property
    def is_whole(self) -> bool:
        """Whether its input is all of the data, and not a lane's shard or a mix's part of it."""
        return all(isinstance(op, _KEEP_ALL_ROWS + _GO_BY_ORDER) for op in self.input.walk())

    def count(self) -> int | None:
        return self.rows if self.same_rows and self.is_whole else None

    def size(self, order: OrderSpec) -> Size:
        return Size(self.rows, self.input.size(order).row_bytes)

    def series(self) -> Iterable[str]:
        return [_SERIES]

    def lower(self) -> "ResampleOperator":
        return ResampleOperator(self)


class _WithLengths(NamedTuple):
    span: Span
    lengths: Indices

    @property
    def nbytes(self) -> int:
        return int(self.span.rows.nbytes)


class ResampleOperator(Operator[Resample]):
    """A position is `[point, where on the line its row starts, the input position of that row]`."""

    input_at = 2

    def open(self, scope: Scope, position: Position) -> Stream:
        point, start, below = position or (0, 0, None)
        key = scope.key(scope.order.resample_key, self.op.input.ordinals[_SERIES])
        stop, spans = self.op.count(), self.input.open(scope, below)
        for span, lengths in scope.run.map_spans(spans, self._task, share=scope.task_share / 4):
            edges = np.concatenate([[0], np.cumsum(lengths)])
            end = start + int(edges[-1])
            last = _points_below(key, end)
            last = last if stop is None else min(last, stop)
            while point < last:
                points = np.arange(point, min(point + _POINTS_A_SPAN, last))
                parents = np.searchsorted(edges, _places(key, points, start), "right") - 1
                before = partial(_before, span.before, point, start, edges[parents], parents)
                yield Span(_copies(span.rows[parents], points), before)
                point += len(points)
            start = end
        if stop is not None and point < stop:
            raise DataError(
                f"{self.op.describe()} ended after {point:,} of {stop:,} rows: its input is not "
                "what it was when the weights were added up. The data must stay as it is, and a "
                "function that draws random numbers needs rng=True."
            )
        if self.op.stated and self.op.is_whole and not 0.5 < (point + 2) / (self.op.rows + 2) < 2:
            warn(
                f"{self.op.describe()} drew {point:,} rows in a pass, and not about "
                f"{self.op.rows:,}. totals must say what the data holds, and not what is wanted."
            )

    def _task(self, span: Span, _: Span | None) -> Callable[[], _WithLengths]:
        return partial(self._lengths, span)

    def _lengths(self, span: Span) -> _WithLengths:
        weights, (classes, codes) = self.op.row_weights.of(span.rows)
        if unknown := [key for key in classes if key not in self.op.scales]:
            raise DataError(
                f"{self.op.describe()}: the class {unknown[0]!r:.60} has no total. Name it in "
                "totals, or resample before any step that takes other rows in each epoch."
            )
        due = weights * np.array([self.op.scales[key] for key in classes])[codes]
        if due.sum() >= 2 ** (62 - _BITS):
            raise DataError(f"{self.op.describe()}: the weights add up to far more than totals.")
        # Rounded up, so that the line is never shorter than the pass.
        return _WithLengths(span, np.ceil(np.ldexp(due, _BITS)).astype(np.int64))


def _places(key: int, points: Indices, start: int) -> Indices:
    """Where the points lie on the line, counted from `start`."""
    whole, part = divmod(start, 1 << _BITS)
    within = (scramble(key, points) >> np.uint64(64 - _BITS)).astype(np.int64)
    return ((points - whole) << _BITS) + within - part


def _points_below(key: int, place: int) -> int:
    """The number of points that lie before a place on the line."""
    whole = place >> _BITS
    return whole + bool(_places(key, np.array([whole]), place)[0] < 0)


def _before(
    inner: Before, point: int, start: int, edges: Indices, parents: Indices, row: int
) -> Position:
    return [point + row, start + int(edges[row]), inner(int(parents[row]))]


def _copies(rows: RowRefs, points: Indices) -> RowRefs:
    copies = rows.wrapped(lambda lazy, places: _Copies(lazy, rows.index[places], points[places]))
    return replace(copies, slot=rows.slot, source=rows.source)


class _Copies(LazyBlock):
    """Rows of another block, each with cells and random numbers of its own."""

    def __init__(self, lazy: LazyBlock, index: Indices, points: Indices) -> None:
        self._lazy, self._index, self._points = lazy, index, points
        self.row_bytes, self.unrequested = lazy.row_bytes, lazy.unrequested

    def take(self, index: Indices) -> Block:
        return self._redrawn(self._lazy.take(self._index[index]), index)

    def take_apart(self, index: Indices) -> Sequence[tuple[Block, Indices | slice]]:
        parts = self._lazy.take_apart(self._index[index])
        return [(self._redrawn(block, index[places]), places) for block, places in parts]

    def prefetch(self, index: Indices) -> None:
        self._lazy.prefetch(self._index[index])
        self.unrequested = self._lazy.unrequested

    def preload(self, work: Callable[[], object]) -> None:
        self._lazy.preload(work)

    def keys(self, index: Indices) -> Hashes | None:
        return self._lazy.keys(self._index[index])

    def _redrawn(self, block: Block, index: Indices) -> Block:
        data = {name: _unshared(values) for name, values in block.columns_with({}).items()}
        return Block(data, block.origins.redrawn(self._points[index]))


def _unshared(values: Column) -> Column:
    """A copy of the column, so that a function which changes a cell affects no other copy."""
    if isinstance(values, list):
        return [_copy(cell) for cell in values]
    return values.copy() if isinstance(values, np.ndarray) else values


def _copy(cell: Any) -> Any:
    if type(cell) is not list:
        return deepcopy(cell)
    # `deepcopy` is slow on long lists of numbers, such as tokens and polygons.
    return cell.copy() if PLAIN.issuperset(map(type, cell)) else [_copy(item) for item in cell]
