"""Strands: several places in a source that are read at once, a row from each in turn."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.core.order import Indices
from feedline.core.rows import Rows
from feedline.core.stream import Before, Position, Reader, Span, Stream

MOST_STRANDS = 64
ENDED = 0
"""The position of a strand that has no more rows."""


class _Taken(NamedTuple):
    rows: int
    before: Before
    after: Before | None

    def position(self, row: int) -> Position:
        if row < self.rows:
            return self.before(row)
        return ENDED if self.after is None else self.after(0)


def interleave(strands: Sequence[Stream], turn: int, span_rows: float) -> Stream:
    """A row from each strand in turn, beginning with the strand `turn`. Ended strands drop out.

    A position is `[turn, [each strand's position]]`.
    """
    readers = [Reader(strand) for strand in strands]
    count = len(readers)
    each, most = 1, max(1, int(span_rows / count))
    while True:
        spans = [reader.take(each) for reader in readers]
        taken = [
            _Taken(len(span.rows), span.before, reader.peek())
            for span, reader in zip(spans, readers, strict=True)
        ]
        lengths = np.array([strand.rows for strand in taken])
        if not lengths.any():
            return
        # One line for each lap, with the place of each strand's row in it, if it has one.
        turns = np.roll(np.arange(count), -turn)
        laps = np.arange(lengths.max())[:, None]
        slots = np.flatnonzero(laps < lengths[turns])
        order = (laps + (np.cumsum(lengths) - lengths)[turns]).reshape(-1)[slots]
        rows = Rows.concat([span.rows for span in spans])[order]
        yield Span(rows, partial(_before, taken, turn, slots))
        each = min(2 * each, most)


def _before(taken: Sequence[_Taken], turn: int, slots: Indices, row: int) -> Position:
    count = len(taken)
    lap, place = divmod(int(slots[row]), count)
    positions = [
        strand.position(lap + ((index - turn) % count < place))
        for index, strand in enumerate(taken)
    ]
    return [(turn + place) % count, positions]
