"""An estimate of how well each shuffle of a plan mixes its rows, from the sizes of the files.

`explain` shows it, and a loader warns if a shuffle is weak.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from feedline.errors import warn
from feedline.ops.combine import Concat
from feedline.ops.shuffle import Shuffle, WindowSizes
from feedline.order.spec import ORDER_1, OrderSpec
from feedline.plan.logical import Op
from feedline.plan.passes import order_of
from feedline.plan.read import Read, RowSource, Window, sources_of
from feedline.runtime.budget import as_size

_WEAK_PART, _WEAK_PLACES = 0.5, 8
_MOST_ADVISED_BYTES = 50e9


class ShuffleQuality(NamedTuple):
    shuffle: Shuffle
    windows: WindowSizes
    part: float | None
    """The fraction of the data that one window holds. None if the size of the data is unknown."""
    places: float
    """The number of places that a window's rows come from. Infinite if sources are permuted whole,
    as a list in memory is."""
    remedy: str
    """A sentence on how to shuffle better. It is empty if there is no way."""

    @property
    def whole(self) -> bool:
        return self.part == 1 or self.places == math.inf

    @property
    def weak(self) -> bool:
        return self.part is not None and self.part < _WEAK_PART and self.places < _WEAK_PLACES

    def __str__(self) -> str:
        if self.whole:
            return "whole"
        text = (
            f"in windows of {self.windows.rows:,} rows{' on disk' * bool(self.windows.part_rows)}"
        )
        if self.part is None:
            return text
        places = f"{self.places:,.0f} place{'s' * (round(self.places) != 1)}"
        return f"{text}: {float(f'{100 * self.part:.2g}'):g}% of the data, from {places}"


def shuffle_qualities(
    op: Op, order: OrderSpec | None = None, share: float = 1
) -> Iterator[ShuffleQuality]:
    """The quality of each shuffle in the plan, from the sources on."""
    order = order or order_of(op)
    for below in op.inputs.values():
        yield from shuffle_qualities(below, order, _share(op, share))
    if isinstance(op, Shuffle):
        yield _quality(op, order, share)


def warn_if_weak(op: Op) -> None:
    """Warn of a weak shuffle, unless a later one follows it or the data is small."""
    order = order_of(op)
    found = list(shuffle_qualities(op, order)) if order.by_bytes else []
    for each in found:
        later = any(other is not each and each.shuffle in other.shuffle.walk() for other in found)
        nbytes = sum(map(_bytes_to_mix, sources_of(each.shuffle)))
        if each.weak and not later and nbytes > ORDER_1.window_bytes:
            warn(
                f"{each.shuffle.describe()} mixes little if the data is sorted. It works {each}. "
                f"{each.remedy} `feedline check --shuffle` measures the result."
            )


def _bytes_to_mix(source: RowSource) -> float:
    """A source's real size. One with an index claims to be infinite, so as never to get order 1."""
    return min(source.shuffled_bytes(), RowSource.shuffled_bytes(source))


def _quality(op: Shuffle, order: OrderSpec, share: float) -> ShuffleQuality:
    windows, (rows, row_bytes) = op.windows(order, share), op.input_size(order)
    if rows == math.inf:  # One pass over each source stands for all the data.
        rows = sum(source.size(order).rows for source in sources_of(op))
    if rows == math.inf:
        return ShuffleQuality(op, windows, None, 1, "")
    part = min(1, windows.rows / max(1, rows))
    window = Window(part, share, windows.fragment_bytes)
    reached = list(_reached(op.input, order, window, fixed_by=None))
    # Sources that are permuted whole must not hide one that is read from a few places.
    limited = [places for _, places, _ in reached if places < math.inf]
    places = sum(limited) if limited else math.inf
    if part == 1 or places == math.inf:
        return ShuffleQuality(op, windows, part, places, "")
    source, _, fixed_by = min(reached, key=lambda each: each[1])
    nbytes = min(1.1 * rows * row_bytes, max(_MOST_ADVISED_BYTES, 4 * windows.rows * row_bytes))
    other = (
        f"shuffle before {fixed_by.describe()} too"
        if fixed_by
        else source and source.shuffle_advice()
    )
    if not order.by_bytes and order.version == 1:
        other = "leave out with_order(1)"
    alternative = f", or {other}" if other else ""
    remedy = f'For a window on disk, use shuffle("{as_size(nbytes)}"){alternative}.'
    return ShuffleQuality(op, windows, part, places, remedy)


def _reached(
    op: Op, order: OrderSpec, window: Window, fixed_by: Op | None
) -> Iterator[tuple[RowSource | None, float, Op | None]]:
    """For each source, the places that the window draws on, and any step that fixes its order."""
    if isinstance(op, Read):
        yield op.source, 1 if fixed_by else op.source.reach(order, window), fixed_by
    elif isinstance(op, Shuffle):
        earlier = _quality(op, order, window.share)
        windows = max(1, window.part / (earlier.part or 1))
        yield None, math.inf if earlier.whole else earlier.places * windows, None
    else:
        fixed_by = op if op.properties.input_order == "fixed" else fixed_by
        window = window._replace(share=_share(op, window.share))
        for below in op.inputs.values():
            yield from _reached(below, order, window, fixed_by)


def _share(op: Op, share: float) -> float:
    return share if isinstance(op, Concat) else share / len(op.inputs)
