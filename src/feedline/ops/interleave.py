"""Reading several places of a source at once. Each has a slot, and the slots take turns."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.data.refs import RowRefs
from feedline.data.stream import Before, Position, Span, Stream, StreamReader
from feedline.order.indices import Indices, ramps

_MOST_ROWS = 1 << 17
ENDED = 0
"""The position of a slot that has no more rows."""


class _SlotRows(NamedTuple):
    """The rows that one slot gave to a span: their number, their positions, and the next row's."""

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
            _SlotRows(len(span.rows), span.before, reader.peek())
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


def _before(taken: Sequence[_SlotRows], turn: int, filled: Indices, row: int) -> Position:
    count = len(taken)
    lap, place = divmod(int(filled[row]), count)
    positions = [
        slot.position(lap + ((index - turn) % count < place)) for index, slot in enumerate(taken)
    ]
    return [(turn + place) % count, positions]


def in_proportion(
    open_slot: Callable[[int, Position], Stream],
    weights: Sequence[float],
    position: Position,
    span_bytes: float,
) -> Stream:
    """Rows from all slots at rates that follow `weights`, so that the slots end together.

    Row `k` of a slot is due at `(k + 1/2) / weight`, as in a mix. A position lists
    `[rows given, position]` for each slot.
    """
    starts = position or [(0, None)] * len(weights)
    given, rates, rows = np.array([count for count, _ in starts]), np.array(weights), len(weights)
    readers = {
        slot: StreamReader(open_slot(slot, at))
        for slot, (_, at) in enumerate(starts)
        if at != ENDED
    }
    while readers := {slot: reader for slot, reader in readers.items() if reader.available(1)}:
        live = list(readers)
        rate = rates[live].sum()
        horizon = ((given[live] + 0.5) / rates[live]).min() + rows / rate
        for slot, due in zip(live, (_due(horizon, rates) - given)[live].tolist(), strict=True):
            fit, _ = readers[slot].fitting(due, span_bytes * rates[slot] / rate)
            if fit < due:
                horizon = min(horizon, (given[slot] + fit + 1.5) / rates[slot])
        quotas = (_due(horizon, rates) - given).tolist()
        spans = {slot: reader.take(quotas[slot]) for slot, reader in readers.items()}
        taken = {
            slot: _SlotRows(len(span.rows), span.before, readers[slot].peek())
            for slot, span in spans.items()
        }
        lengths = np.array([len(span.rows) for span in spans.values()])
        slots = np.repeat(live, lengths)
        order = np.argsort((ramps(lengths) + given[slots] + 0.5) / rates[slots], kind="stable")
        refs = RowRefs.concat([span.rows for span in spans.values()])[order]
        yield Span(refs, partial(_given_before, taken, given, slots[order]))
        given, rows = given + np.bincount(slots, minlength=len(given)), min(2 * rows, _MOST_ROWS)


def _due(time: float, rates: NDArray[np.float64]) -> Indices:
    """How many rows of each slot are due before `time`.

    The estimate is corrected with the same division that orders the rows, so rounding cannot
    differ.
    """
    rows = np.maximum(0, np.ceil(time * rates - 1.5)).astype(np.int64)
    for _ in range(2):
        rows += (rows + 0.5) / rates < time
    return rows


def _given_before(
    taken: Mapping[int, _SlotRows], given: Indices, slots: Indices, row: int
) -> Position:
    counts = np.bincount(slots[:row], minlength=len(given)).tolist()
    starts = [taken[slot].position(n) if slot in taken else ENDED for slot, n in enumerate(counts)]
    rows = (given + counts).tolist()
    return [[0 if at == ENDED else n, at] for n, at in zip(rows, starts, strict=True)]


def shares(total: int, among: int) -> Indices:
    """How many of `total` things each gets when they are handed out in turn."""
    return (total - np.arange(among) + among - 1) // among
