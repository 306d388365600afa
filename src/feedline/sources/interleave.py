"""Reading several places of a source at once. Each has a slot, and the slots take turns."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.data.refs import RowRefs
from feedline.data.stream import Before, Position, Span, Stream, StreamReader
from feedline.order.indices import Indices

_MOST_ROWS = 1 << 17
ENDED = 0
"""The position of a slot that has no more rows."""


class _Taken(NamedTuple):
    rows: int
    before: Before
    after: Before | None

    def position(self, row: int) -> Position:
        if row < self.rows:
            return self.before(row)
        return ENDED if self.after is None else self.after(0)


def interleave(slots: Sequence[Stream], turn: int, span_bytes: float) -> Stream:
    """A row from each slot in turn, beginning with the slot `turn`. Ended slots drop out.

    A position is `[turn, [each slot's position]]`.
    """
    readers = [StreamReader(slot) for slot in slots]
    count = len(readers)
    each = 1
    while True:
        each = max(1, min(reader.fitting(each, span_bytes / count)[0] for reader in readers))
        spans = [reader.take(each) for reader in readers]
        taken = [
            _Taken(len(span.rows), span.before, reader.peek())
            for span, reader in zip(spans, readers, strict=True)
        ]
        lengths = np.array([slot.rows for slot in taken])
        if not lengths.any():
            return
        # One line for each lap, with the place of each slot's row in it, if it has one.
        turns = np.roll(np.arange(count), -turn)
        laps = np.arange(lengths.max())[:, None]
        filled = np.flatnonzero(laps < lengths[turns])
        order = (laps + (np.cumsum(lengths) - lengths)[turns]).reshape(-1)[filled]
        rows = RowRefs.concat([span.rows for span in spans])[order]
        yield Span(rows, partial(_before, taken, turn, filled))
        each = min(2 * each, _MOST_ROWS // count)


def _before(taken: Sequence[_Taken], turn: int, filled: Indices, row: int) -> Position:
    count = len(taken)
    lap, place = divmod(int(filled[row]), count)
    positions = [
        slot.position(lap + ((index - turn) % count < place)) for index, slot in enumerate(taken)
    ]
    return [(turn + place) % count, positions]


def shares(total: int, among: int) -> Indices:
    """How many of `total` things each gets when they are handed out in turn."""
    return (total - np.arange(among) + among - 1) // among
