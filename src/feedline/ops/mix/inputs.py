"""The sources of a mix: where each stands, and reading on from there, pass after pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data import column
from feedline.data.block import Block
from feedline.data.refs import RowRefs
from feedline.data.schema import Projection
from feedline.data.stream import Before, Position, Stream, StreamReader
from feedline.data.transform import Identity, Outcome, Transform
from feedline.errors import ArgumentError
from feedline.ops.batch import lengths_of
from feedline.ops.slice import EmptyPasses, Repeat, Take
from feedline.order.indices import Indices
from feedline.plan.added_files import has_added_files
from feedline.plan.apply import apply
from feedline.plan.logical import Op
from feedline.plan.physical import Operator, Scope

IDS = "input_ids"
_NO_SIZES = np.empty(0, np.int64)


class SourceMark(NamedTuple):
    """Where one source stands at the start of a round. States hold the fields in this order."""

    among: int
    """How many sources share the default shuffle window. It is fixed as the source joins."""
    next: Any = (0, 0, None)
    """The pass, the row in it and the position of its next row. None if it has dropped out."""
    length: int | None = None
    """Its number of rows, once this pass of the mix has seen it end."""
    taken: int = 0
    """The rows that it has given to this pass of the mix."""
    earlier: int = 0
    """How many of those it gave under earlier weights."""
    weight: float = 0
    quota: int = 0
    """Its rows in this round."""
    credit: float = 0
    """Under a timetable, the rows or tokens by which it is behind its share."""

    def listed(self) -> list[Any]:
        """The fields as a position holds them, which is without a credit of 0."""
        return list(self if self.credit else self[:-1])


@dataclass
class _FoundLength:
    rows: int | None
    number: int
    """The pass at whose end the length was found."""


class MixInput:
    """Reads one source of a mix from its `SourceMark` on, and starts it again whenever it ends."""

    def __init__(
        self,
        number: int,
        mark: SourceMark,
        source: Operator[Any],
        scope: Scope,
        once: bool,
        empty: EmptyPasses,
    ) -> None:
        """`scope` is that of the source's pass number 0."""
        self.number = number
        """Its index among the sources of the mix."""
        self._source, self.row_tokens = source, source.op.properties.schema.row_tokens
        self.taken, self.earlier, self.credit = mark.taken, mark.earlier, mark.credit
        self.quota = mark.quota
        """Its quota in the latest round."""
        # The stream must not refer to this object, or its windows would wait for the collector.
        self._began, self._found = mark, _FoundLength(mark.length, mark.next[0] if mark.next else 0)
        self._reader = StreamReader(_passes(mark, source, scope, once, empty, self._found))
        self._started = False
        self._tokens = _NO_SIZES

    @property
    def length(self) -> int | None:
        return self._found.rows

    @property
    def left(self) -> int | None:
        """The rows that it still had to give to be seen whole, when the weights last changed."""
        return None if self.length is None else max(0, self.length - self.earlier)

    def look_past(self, quota: int) -> None:
        """Read on to one row beyond the quota, or until the source's length turns up."""
        known, self._started = self.length, True
        while known == self.length and (held := self._reader.fill(0)) <= quota:
            if self._reader.available(held + 1) == held:
                break

    def has(self, rows: int) -> bool:
        """Whether that many more rows are coming. It raises if the source fails before them."""
        self._started = True
        return self._reader.available(rows) == rows

    def sizes(self, wanted: int, *, in_tokens: bool) -> Indices:
        """The sizes of the next `wanted` rows, or of as many as come: their tokens, or else 1."""
        self._started, rows = True, min(wanted, self._reader.fill(wanted))
        if size := (self.row_tokens if in_tokens else 1):
            return np.full(rows, size)
        unmeasured = self._reader.ahead(len(self._tokens), rows) if rows > len(self._tokens) else ()
        lengths = [lengths_of(each, IDS).astype(np.int64) for each in unmeasured]
        self._tokens = np.concatenate([self._tokens, *lengths])
        return self._tokens[:rows]

    def take(self, quota: int) -> tuple[RowRefs, "PassCounter"]:
        self._started = True
        span = self._reader.look(quota + 1)
        rows = span.rows[:quota]
        self._reader.drop(len(rows))
        self.taken, self.quota = self.taken + len(rows), quota
        self._tokens = self._tokens[quota:]
        return rows, PassCounter(self._source, span.before, len(span.rows))

    def mark(self, weight: float = 0, quota: int = 0) -> SourceMark:
        """Where the source stands now, with its weight and quota in the coming round."""
        mark = self._began._replace(
            taken=self.taken, earlier=self.earlier, weight=weight, quota=quota, credit=self.credit
        )
        if not self._started or mark.next is None:
            return mark
        if (before := self._reader.peek()) is None:
            return mark._replace(next=None, length=self.length)
        number, (row, position) = before(0)
        # A length that was only read ahead to stays out, so that every rank has the same state.
        length = self.length if number > self._found.number else mark.length
        return mark._replace(next=[number, row, position], length=length)


class PassCounter(NamedTuple):
    """Counts the passes that end within some rows of a source. It does not refer to their data."""

    source: Operator[Any]
    before: Before
    rows: int
    """The number of rows that `before` covers. A question beyond them means the source ended."""

    def within(self, rows: int) -> int:
        return self._whole(rows) - self._whole(0)

    def _whole(self, row: int) -> int:
        if row >= self.rows:
            return whole_passes(self.source, None)
        number, (within, position) = self.before(row)
        return whole_passes(self.source, (number, within, position))


def whole_passes(source: Operator[Any], following: Sequence[Position] | None) -> int:
    """The passes that a source has completed before `following`, which is a `SourceMark.next`.

    If the source has a `repeat` of its own, its passes are counted.
    """
    number, _, position = following or (1, 0, None)
    while not isinstance(source.op, Repeat):
        if "" not in source.branches or isinstance(source.op, Take) or has_added_files(position):
            return int(number)
        source, position = source.input, source.input_position(position)
    return int(number * (source.op.times or 0) + (position[0] if position else 0))


def _passes(
    mark: SourceMark,
    source: Operator[Any],
    scope: Scope,
    once: bool,
    empty: EmptyPasses,
    found: _FoundLength,
) -> Stream:
    """The source's passes end to end, at the positions `[pass, [row, position]]`."""
    if mark.next is None:
        return
    first, row, start = mark.next
    filled = first - 1
    for number in count(first):
        for span in source.open(scope.later(number), start):
            yield span.counting(row).within(number)
            row += len(span.rows)
        if row:
            filled, empty.has_rows = number, True
        else:
            empty.check(scope.later(number), number - filled, last=once)
        if found.rows is None and (row or once):
            found.rows, found.number = row, number
        if once:
            return
        row, start = 0, None


def with_known_tokens(name: str, source: Op) -> Op:
    """Prepare a source so that a mix can count its tokens. Rows of a known length stay unread."""
    schema = source.properties.schema
    if schema.names is not None and IDS not in schema.names:
        raise ArgumentError(
            f'sample: unit is "tokens", but the source {name!r} has no column {IDS!r}. '
            "Tokenize each source before the mix."
        )
    return source if schema.row_tokens else apply(source, _CheckTokens())


class _CheckTokens(Transform):
    """Checks the token ids, and drops empty documents.

    It is a shared step, so it also makes the workers tokenize rows before the mix needs their
    lengths.
    """

    name = 'sample(unit="tokens")'
    one_to_one = False
    drops_only = hidden = True
    reads: Projection = frozenset([IDS])
    writes: Projection = frozenset()

    def identity(self) -> Identity:
        return Identity("sample", {"unit": "tokens"}, None)

    def apply(self, block: Block) -> Outcome:
        values = block.get_with_nulls(IDS)
        if isinstance(values, pa.Array) and column.is_list(values.type):
            lengths = pc.list_value_length(values).fill_null(-1).to_numpy()
        else:
            lengths = np.array(list(map(_count, column.cells(values))))
        if lengths.min() < 0:
            cell = column.cells(values)[row := int(lengths.argmin())]
            return self.stop_at(block, row, f"{IDS} must be a list of ids, not {cell!r:.60}")
        if lengths.all():
            return Outcome(block)
        kept = np.flatnonzero(lengths)
        return Outcome(block.take(kept), kept, events={"empty": len(block) - len(kept)})


def _count(cell: Any) -> int:
    return len(cell) if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1 else -1
