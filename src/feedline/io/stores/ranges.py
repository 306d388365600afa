"""Reads many short byte ranges of many files in one call, as for windows of tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedline.io.stores.file import File, together
from feedline.io.stores.local import LocalStore
from feedline.order.indices import Indices, by_key

_MOST_JOINED = 8 << 20


def read_ranges(
    files: Sequence[File], which: Indices, starts: Indices, size: int
) -> NDArray[np.uint8]:
    """For each `i`, `size` bytes of `files[which[i]]` from `starts[i]` on, and 0 past its end."""
    result, runs = np.zeros((len(starts), size), np.uint8), []
    for number, places in by_key(which):
        file = files[number]
        if isinstance(file.store, LocalStore):
            lines = map(result.__getitem__, places.tolist())
            file.store.read_into(file, starts[places].tolist(), lines)
        else:
            runs += _runs(places[np.argsort(starts[places])], starts, size)

    def fetch(run: Indices) -> None:
        file, first, last = files[which[run[0]]], int(starts[run[0]]), int(starts[run[-1]])
        data = np.frombuffer(file.read(first, last + size), np.uint8)
        for place, start in zip(run, starts[run] - first, strict=True):
            part = data[start : start + size]
            result[place, : len(part)] = part

    together(fetch, runs)
    return result


def _runs(places: Indices, starts: Indices, size: int) -> list[Indices]:
    """Group the ranges that touch, so that each group takes one request and fetches no gap."""
    own = starts[places]
    apart = (np.diff(own) > size) | (np.diff(own // _MOST_JOINED) > 0)
    return np.split(places, np.flatnonzero(apart) + 1)
