"""One source of a mix: where it stands, and reading on from there, pass after pass."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from feedline.core.errors import DataError
from feedline.core.stream import Position, Reader, Stream

START = (0, 0, None)


class Mark(NamedTuple):
    """Where one source stands at the start of a round."""

    among: int
    """The number of sources that it shares the default window with, as of its first round."""
    next: Any = START
    """Its pass, its row in that, and its position. None if it has dropped out."""
    length: int | None = None
    """Its rows, once this pass of the mix has come to its end."""
    taken: int = 0
    """Rows given to this pass of the mix."""
    earlier: int = 0
    """Those of them that were given under other weights."""
    weight: float = 0
    quota: int = 0
    """Its rows in this round."""


class Cursor:
    def __init__(
        self, mark: Mark, passes: Callable[[int, Position], Stream], once: bool, empty: str
    ) -> None:
        self.taken, self.earlier = mark.taken, mark.earlier
        # The stream must not refer to the cursor, or its windows would wait for the collector.
        self._began, self._found = mark, [mark.length]
        self.reader = Reader(_spans(mark, passes, once, empty, self._found))
        self._awake = False

    @property
    def length(self) -> int | None:
        return self._found[0]

    @property
    def left(self) -> int | None:
        """The rows that it had yet to give, to be seen whole, when the weights last changed."""
        return None if self.length is None else max(0, self.length - self.earlier)

    def look_past(self, quota: int) -> None:
        """Read on to one row beyond the quota, or until the source's length turns up."""
        known, self._awake = self.length, True
        while known == self.length and (held := self.reader.fill(0)) <= quota:
            if self.reader.available(held + 1) == held:
                break

    def mark(self, weight: float = 0, quota: int = 0) -> Mark:
        mark = self._began._replace(
            taken=self.taken, earlier=self.earlier, weight=weight, quota=quota
        )
        if not self._awake or mark.next is None:
            return mark
        if (before := self.reader.peek()) is None:
            return mark._replace(next=None, length=self.length)
        number, (row, position) = before(0)
        # A length that was only read ahead to stays out, so that every rank has the same state.
        length = self.length if number > mark.next[0] else mark.length
        return mark._replace(next=[number, row, position], length=length)


def _spans(
    mark: Mark,
    passes: Callable[[int, Position], Stream],
    once: bool,
    empty: str,
    found: list[int | None],
) -> Stream:
    if mark.next is None:
        return
    first, row, start = mark.next
    for number in count(first):
        for span in passes(number, start):
            yield span.counting(row).within(number)
            row += len(span.rows)
        if not row:
            raise DataError(empty)
        if found[0] is None:
            found[0] = row
        if once:
            return
        row, start = 0, None
