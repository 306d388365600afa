"""Arithmetic on arrays of row numbers."""

from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]


def inverse(order: Indices) -> Indices:
    """The permutation that undoes `order`."""
    result = np.empty_like(order)
    result[order] = np.arange(len(order))
    return result


def ramps(lengths: Indices) -> Indices:
    """`range(n)` for each `n` of `lengths`, end to end."""
    starts = np.cumsum(lengths) - lengths
    return np.arange(int(lengths.sum())) - np.repeat(starts, lengths)


def by_key(keys: Indices) -> list[tuple[int, Indices]]:
    """Each distinct key, with the places where it occurs. Keys and places both ascend."""
    if not len(keys):
        return []
    low, high = int(keys.min()), int(keys.max())
    if low == high:
        return [(low, np.arange(len(keys)))]
    # NumPy sorts 16-bit keys in linear time.
    short = (keys - low).astype(np.uint16) if high - low < 1 << 16 else keys
    order = np.argsort(short, kind="stable")
    ranked = short[order]
    starts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist()]
    places = [order[start:stop] for start, stop in pairwise([*starts, len(keys)])]
    return list(zip(keys[order[starts]].tolist(), places, strict=True))


def is_run(index: Indices) -> bool:
    """Whether the indices count up one by one."""
    size = len(index)
    return (
        size > 0 and index[-1] - index[0] == size - 1 and bool((index[1:] - index[:-1] == 1).all())
    )
