"""Random order as arithmetic on a key and a counter.

NumPy does not promise that its generators give the same numbers in every version, so order comes
from this file alone. Saved states depend on every constant here, and golden tests freeze them.
"""

from hashlib import blake2b
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]
Hashes: TypeAlias = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SORTED_UP_TO = 4096
_FEISTEL_ROUNDS = 6


def derive(*words: int | str) -> int:
    """A 64-bit key that depends on every word and on their order."""
    text = "\0".join(word if isinstance(word, str) else f"#{word:d}" for word in words)
    digest = blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def scramble(key: int | Hashes, counters: Indices | Hashes) -> Hashes:
    """The SplitMix64 outputs number `counters` of the sequence that starts at `key`."""
    x = counters.astype(np.uint64)
    x += np.uint64(1)
    x *= _GOLDEN
    x += np.asarray(key, np.uint64)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def permutation(key: int, size: int) -> Indices:
    """A random order of `range(size)`."""
    # With the index in the low bits there are no ties, so every sorting algorithm agrees, and
    # sorting values is several times faster than `argsort`.
    low = np.uint64((1 << size.bit_length()) - 1)
    index = np.arange(size, dtype=np.uint64)
    ranked = (scramble(key, index) & ~low) | index
    ranked.sort()
    return (ranked & low).astype(np.int64)


def permute(key: int, size: int, index: Indices) -> Indices:
    """The entries `index` of a random order of `range(size)`, without building all of it."""
    if size <= _SORTED_UP_TO:  # A Feistel network on a few bits mixes poorly.
        return permutation(key, size)[index]
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = scramble(key, np.arange(_FEISTEL_ROUNDS)).tolist()
    result = index.astype(np.uint64)
    outside = np.arange(len(index))
    while len(outside):  # The network permutes a power of four: walk on until back in range.
        left, right = result[outside] >> half, result[outside] & mask
        for round_key in keys:
            left, right = right, left ^ (scramble(round_key, right) & mask)
        result[outside] = (left << half) | right
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)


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
    """Each distinct key, with the places that have it. Both ascend."""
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
