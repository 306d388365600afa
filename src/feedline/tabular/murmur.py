"""MurmurHash3 (x86, 32 bits, seed 0) of many strings at once.

Trained embeddings depend on every bit of it, so it never changes. It is a published function so
that a server in another language can find the same ids.
"""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Words: TypeAlias = NDArray[np.uint32]

_IN_CACHE = 1 << 14
_FEW_STRINGS = 16
_TAILS = np.array([0, 0xFF, 0xFFFF, 0xFFFFFF], np.uint32)
_STEP = 0xE6546B64


def murmur3(strings: pa.Array) -> Words:
    """The hash of each cell of a binary or string array without nulls."""
    hashes = np.empty(len(strings), np.uint32)
    if not len(strings):
        return hashes
    _, offsets, data = strings.buffers()
    large = pa.types.is_large_string(strings.type) or pa.types.is_large_binary(strings.type)
    count = strings.offset + len(strings) + 1
    edges = np.frombuffer(offsets, np.int64 if large else np.int32, count)[strings.offset :]
    text = np.frombuffer(data or b"", np.uint8)
    for start in range(0, len(strings), _IN_CACHE):
        some = edges[start : start + _IN_CACHE + 1].astype(np.int64)
        hashes[start : start + _IN_CACHE] = _hashed(text[some[0] : some[-1]], some - some[0])
    return hashes


def _hashed(text: NDArray[np.uint8], edges: NDArray[np.int64]) -> Words:
    padded = np.concatenate([text, np.zeros(4, np.uint8)])
    word_at: Words = np.ndarray(len(text) + 1, "<u4", padded, strides=(1,))
    starts, lengths = edges[:-1], np.diff(edges)
    words, hashes = lengths >> 2, np.zeros(len(lengths), np.uint32)

    done = int(words.min()) if len(words) > _FEW_STRINGS else 0
    for word in range(done):
        hashes = _joined(hashes, word_at[4 * word :][starts])
    rows = np.flatnonzero(words > done)
    while len(rows) > _FEW_STRINGS:
        hashes[rows] = _joined(hashes[rows], word_at[4 * done :][starts[rows]])
        done += 1
        rows = rows[words[rows] > done]
    for row in rows.tolist():  # NumPy would pay for ten calls at each word of one long string.
        state, first = int(hashes[row]), int(starts[row])
        for word in _mixed(word_at[first : first + 4 * words[row] : 4][done:]).tolist():
            state ^= word
            state = ((state << 13 | state >> 19) * 5 + _STEP) & 0xFFFFFFFF
        hashes[row] = state

    if (tails := lengths & 3).any():
        hashes ^= _mixed(word_at[edges[1:] - tails] & _TAILS[tails])
    hashes ^= lengths.astype(np.uint32)
    hashes ^= hashes >> np.uint32(16)
    hashes *= np.uint32(0x85EBCA6B)
    hashes ^= hashes >> np.uint32(13)
    hashes *= np.uint32(0xC2B2AE35)
    hashes ^= hashes >> np.uint32(16)
    return hashes


def _mixed(words: Words) -> Words:
    return _rotated(words * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)


def _joined(hashes: Words, words: Words) -> Words:
    return _rotated(hashes ^ _mixed(words), 13) * np.uint32(5) + np.uint32(_STEP)


def _rotated(words: Words, bits: int) -> Words:
    return words << np.uint32(bits) | words >> np.uint32(32 - bits)
