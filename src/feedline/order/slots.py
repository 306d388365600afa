"""Arithmetic on interleave slots, for orders that have `OrderSpec.by_bytes`.

A row that has not been read carries a slot number from 1 to 65,535, and rows whose numbers are
close lie close in the files. A rank's slice of a step is one range of these numbers, so the rank
reads its own share of the data and little more.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.order.hashing import derive, ranks, scramble
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec

Slots: TypeAlias = NDArray[np.uint16]

LAST_SLOT = 65_535


def slots_of(parts: Indices, count: int) -> Slots:
    """The slot in the middle of each of these parts, out of `count` equal ones."""
    return (1 + (2 * parts + 1) * LAST_SLOT // (2 * count)).astype(np.uint16)


def by_slot(slots: Slots) -> Indices:
    """The indices that sort each line of `slots`. Rows of slot 0 are spread among the rest."""
    order = np.argsort(slots, axis=-1, kind="stable")
    width = slots.shape[-1]
    loose = width - np.count_nonzero(slots, axis=-1, keepdims=True)
    if not (loose % max(1, width)).any():
        return order
    place = np.arange(width)
    before = place * loose // width
    is_loose = (place + 1) * loose // width > before
    return np.take_along_axis(order, np.where(is_loose, before, loose + place - before), axis=-1)


def stratified(key: int, size: int, order: OrderSpec) -> tuple[Indices, Slots]:
    """A random order of `range(size)` in which any run draws evenly on all of it; and the slots.

    The range is cut into equal strata. Each is permuted, and then they take turns. A lap is one row
    from each stratum. Within a lap, each aligned pair of rows comes from different halves of the
    range, each aligned four from different quarters, and so on.
    """
    strata = min(order.strata, 1 << max(0, size.bit_length() - 1))
    laps = -(-size // strata)
    turns = _turns(derive(key, order.laps_key), strata, min(laps, order.lap_orders))
    order_of_lap = np.arange(laps) % len(turns)
    # A line for each stratum, with its rows in random order. Those of the last lap have one more.
    filled = np.ones((strata, laps), bool)
    filled[:, -1:] = False
    filled[turns[order_of_lap[-1:], : size - (laps - 1) * strata], -1:] = True
    lines = np.full(filled.shape, np.iinfo(np.uint64).max, np.uint64)
    lines[filled], low = ranks(key, size)
    lines.sort(axis=1)
    places = (turns * laps)[order_of_lap]
    places += np.arange(laps)[:, None]
    result = lines.take(places.reshape(-1)[:size])
    result &= low
    return result.view(np.int64), slots_of(turns, strata)[order_of_lap].reshape(-1)[:size]


def _turns(key: int, strata: int, count: int) -> Indices:
    """`count` orders of the strata: van der Corput's sequence under Owen's scrambling."""
    turns = np.zeros((count, 1), np.int64)
    while turns.shape[1] < strata:
        drawn = scramble(derive(key, turns.shape[1]), np.arange(turns.size)) >> np.uint64(63)
        half = drawn.astype(np.int64).reshape(turns.shape)
        turns = np.hstack([2 * turns + half, 2 * turns + 1 - half])
    return turns
