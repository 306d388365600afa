"""Streams: what an operator gives to the next, and how any of its rows can be resumed from.

A stream is an iterator of spans. A span is some consecutive rows, with a function `before(i)` that
gives the position of row `i`: a small JSON value. Opened at that position, the operator gives the
same stream again, from row `i` on. A saved state is the position of the next row.

Positions nest. An operator wraps its input's position in a list with what it must remember itself,
such as the number of rows that `take` has given. They are computed only when they are asked for.
"""

import json
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from feedline.data.refs import RowRefs
from feedline.data.transform import Chain

Position: TypeAlias = Any
"""A JSON value that only the operator that made it understands. None is the start of a pass."""
Before: TypeAlias = Callable[[int], Position]
"""From a row's index in a span to the position at which the stream starts with that row."""


class Span(NamedTuple):
    """Consecutive rows of a stream. Opened at `before(i)`, the stream starts with row `i`.

    A position depends on the row alone and never on where spans are cut, which is why all ranks
    hold the same state. `before` is kept longer than the rows, so it must not refer to their data.
    """

    rows: RowRefs
    before: Before

    def cut(self, start: int, stop: int | None = None) -> "Span":
        """The rows `start:stop`, with their positions."""
        if not start:
            return Span(self.rows[:stop], self.before)
        if isinstance(self.before, _Shifted):
            before = _Shifted(self.before.inner, self.before.shift + start)
        else:
            before = _Shifted(self.before, start)
        return Span(self.rows[start:stop], before)

    def then(self, chain: Chain) -> "Span":
        """The same rows, with more transforms to pass."""
        return Span(self.rows.then(chain), self.before)

    def within(self, *outer: Position) -> "Span":
        """The same rows, with each position `p` nested as `[*outer, p]`."""
        return Span(self.rows, partial(_nested, outer, self.before))

    def counting(self, first: int) -> "Span":
        """The same rows, with the position `p` of row `i` nested as `[first + i, p]`."""
        return Span(self.rows, partial(_counted, first, self.before))


Stream: TypeAlias = Iterator[Span]


def numbered(rows: RowRefs, *outer: Position, first: int = 0) -> Span:
    """A span in which row `i` has the position `[*outer, first + i]`."""
    return Span(rows, first.__add__).within(*outer)


@dataclass(frozen=True, slots=True)
class _Shifted:
    """A `Before` for a span whose first rows were cut off. Cutting again adds no nesting."""

    inner: Before
    shift: int

    def __call__(self, row: int) -> Position:
        return self.inner(row + self.shift)


def _nested(outer: Sequence[Position], inner: Before, row: int) -> Position:
    return [*outer, inner(row)]


def _counted(first: int, inner: Before, row: int) -> Position:
    return [first + row, inner(row)]


def _joined(starts: Sequence[int], befores: Sequence[Before], row: int) -> Position:
    which = bisect_right(starts, row) - 1
    return befores[which](row - starts[which])


def is_at(before: Before | None, position: Position) -> bool:
    """Whether a stream begins with the very row whose position it was opened at.

    It does not if a resume has removed that row's source from a mix.
    """
    return before is not None and json.dumps(before(0)) == json.dumps(position)


class StreamReader:
    """Takes exact numbers of rows from a stream, however its spans are cut.

    If the stream fails, the rows that came before the failure can still be taken. The error is
    raised by every call that needs a row beyond them.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._spans: deque[Span] = deque()
        self._held = 0
        self.error: Exception | None = None

    def fill(self, wanted: int) -> int:
        """Read on until `wanted` rows are held or no more come, and return the number held.

        It never raises. A failure of the stream is kept in `error`.
        """
        while self._held < wanted and self.error is None:
            try:
                span = next(self._stream)
            except StopIteration:
                break
            except Exception as error:
                self.error = error
                break
            if len(span.rows):
                self._spans.append(span)
                self._held += len(span.rows)
        return self._held

    def fitting(self, wanted: int, nbytes: float) -> tuple[int, float]:
        """How many of the next `wanted` rows fit into `nbytes`, and the bytes that those take.

        If the stream ends before the bytes are used up, the first number is still `wanted`. It
        reads no further than it must to tell.
        """
        seen, used, which = 0, 0.0, 0
        while seen < wanted and self.fill(seen + 1) > seen:
            rows = self._spans[which].rows[: wanted - seen]
            fit, size = rows.fitting(nbytes - used)
            seen, used, which = seen + fit, used + size, which + 1
            if fit < len(rows):
                return seen, used
        return wanted, used

    def available(self, wanted: int) -> int:
        """How many of the next `wanted` rows exist. It raises if the stream fails before them."""
        if self.fill(wanted) < wanted and self.error is not None:
            raise self.error
        return min(wanted, self._held)

    def peek(self) -> Before | None:
        """The positions from the next row on, or None at the end of the stream."""
        return self._spans[0].before if self.available(1) else None

    @property
    def in_first_span(self) -> int:
        """How many of the next rows can be taken without joining spans."""
        return len(self._spans[0].rows) if self._spans else 0

    def look(self, wanted: int) -> Span:
        """The next `wanted` rows, or as many as remain, without moving past them."""
        missing = self.available(wanted)
        seen: list[Span] = []
        for span in self._spans:
            if missing <= 0:
                break
            seen.append(span if len(span.rows) <= missing else span.cut(0, missing))
            missing -= len(span.rows)
        if len(seen) == 1:
            return seen[0]
        starts = [0, *accumulate(len(span.rows) for span in seen)]
        before = partial(_joined, starts[:-1], [span.before for span in seen])
        return Span(RowRefs.concat([span.rows for span in seen]), before)

    def ahead(self, start: int, stop: int) -> Iterator[RowRefs]:
        """The rows `start:stop` from here on, as far as they exist, without moving past them."""
        self.fill(stop)
        for rows, _ in self._spans:
            if start < len(rows) and stop > 0:
                yield rows[max(0, start) : stop]
            start, stop = start - len(rows), stop - len(rows)

    def drop(self, rows: int) -> None:
        """Move past this many rows, which must be held."""
        self._held -= rows
        while rows:
            span = self._spans.popleft()
            if len(span.rows) > rows:
                self._spans.appendleft(span.cut(rows))
            rows -= min(rows, len(span.rows))

    def take(self, wanted: int) -> Span:
        """The next `wanted` rows, or as many as remain."""
        span = self.look(wanted)
        self.drop(len(span.rows))
        return span


def without_first(
    stream: Stream, rows: int, see: Callable[[RowRefs], None] | None = None
) -> Stream:
    """The stream without its first `rows` rows. Those are passed to `see`, if it is given."""
    for span in stream:
        if rows and see:
            see(span.rows[:rows])
        if rows < len(span.rows):
            yield span.cut(rows)
        rows = max(0, rows - len(span.rows))
