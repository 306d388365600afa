"""Random order as arithmetic on a key and a counter.

NumPy does not promise that its generators give the same numbers in every version, so order comes
from this file alone. Saved states depend on every constant here, and golden tests freeze them.
"""

from hashlib import blake2b
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec

Hashes: TypeAlias = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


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
    ranked, low = ranks(key, size)
    ranked.sort()
    return (ranked & low).view(np.int64)


def ranks(key: int, size: int) -> tuple[Hashes, np.uint64]:
    """A random number for each of `range(size)`, whose low bits are its index; and their mask.

    With the index in it, no two numbers are equal, so every sorting algorithm gives the same order.
    Sorting such values is also several times faster than `argsort`.
    """
    low = np.uint64((1 << size.bit_length()) - 1)
    index = np.arange(size, dtype=np.uint64)
    return (scramble(key, index) & ~low) | index, low


def permute(key: int, size: int, index: Indices, order: OrderSpec) -> Indices:
    """The entries `index` of a random order of `range(size)`, without building all of it."""
    if size <= order.sorted_up_to:  # A Feistel network on a few bits mixes poorly.
        return permutation(key, size)[index]
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = scramble(key, np.arange(order.feistel_rounds)).tolist()
    result = index.astype(np.uint64)
    outside = np.arange(len(index))
    while len(outside):  # The network permutes a power of four: walk on until back in range.
        left, right = result[outside] >> half, result[outside] & mask
        for round_key in keys:
            left, right = right, left ^ (scramble(round_key, right) & mask)
        result[outside] = (left << half) | right
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)
