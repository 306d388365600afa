"""The arithmetic of `Hash`: each value's text, its MurmurHash3, and the bucket of that.

A number is hashed as its decimal text. A hash has no memory of what it saw in training, so it could
not notice that an id is 7 in one file, 7.0 in another and "7" in a request.

Trained embeddings depend on every bit of the hash, so it never changes. It is a published function,
so that a server in another language can find the same ids.
"""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.column import Column
from feedline.errors import ArgumentError, check_bool, check_int, warn
from feedline.order.indices import Indices
from feedline.tabular.conversion import (
    CellError,
    first_present,
    in_plain_type,
    is_sequence,
    plain_cell,
)

Words: TypeAlias = NDArray[np.uint32]

_MOST_BUCKETS = 2**32
_LISTS = (list, tuple, np.ndarray)
_STRINGS_AT_ONCE = 1 << 14
"""The arrays for this many strings stay in the CPU's cache."""
_FEW_STRINGS = 16
_TAILS = np.array([0, 0xFF, 0xFFFF, 0xFFFFFF], np.uint32)
_STEP = 0xE6546B64


@dataclass(frozen=True)
class Hashing:
    """The rule of `Hash`: a value's hash modulo `buckets`, and `buckets` for a missing value."""

    buckets: int
    lists: bool

    def __post_init__(self) -> None:
        if check_int("buckets", self.buckets, least=1) > _MOST_BUCKETS:
            raise ArgumentError(
                f"buckets must be at most 2**32, as the hash has 32 bits, but it is {self.buckets}."
            )
        check_bool("lists", self.lists)

    def encode(self, name: str, values: Column) -> Column:
        if not self.lists:
            return self._ids(name, values)
        lengths, items = _flattened(name, values)
        ends = np.cumsum(lengths)
        try:
            ids = self._ids(name, items)
        except CellError as error:
            error.row = int(np.searchsorted(ends, error.row, "right"))
            raise
        return pa.LargeListArray.from_arrays(np.append(0, ends), ids)

    def _ids(self, name: str, values: Column) -> Indices:
        values = in_plain_type(values)
        if isinstance(values, pa.DictionaryArray):
            values = values.dictionary_decode()
        text = self._as_text(name, values)
        hashes = _murmur3(text.drop_null() if text.null_count else text)
        if self.buckets < _MOST_BUCKETS:  # NumPy divides several times faster than it takes `%`.
            hashes -= hashes // np.uint32(self.buckets) * np.uint32(self.buckets)
        if not text.null_count:
            return hashes.astype(np.int64)
        ids: Indices = np.full(len(text), self.buckets, np.int64)
        ids[text.is_valid().to_numpy(zero_copy_only=False)] = hashes
        return ids

    def _as_text(self, name: str, values: "pa.Array | list[Any]") -> pa.Array:
        if isinstance(values, list):
            cells = [self._cell_as_text(name, row, cell) for row, cell in enumerate(values)]
            return pa.array(cells, pa.large_binary())
        kind, types = values.type, pa.types
        if values.null_count == len(values):
            return pa.nulls(len(values), pa.large_binary())
        if column.is_text(kind) or types.is_binary(kind) or types.is_large_binary(kind):
            return values
        if types.is_fixed_size_binary(kind):
            return values.cast(pa.large_binary())
        if types.is_boolean(kind):
            return values.cast(pa.int8()).cast(pa.large_string())
        if types.is_integer(kind) or (types.is_decimal(kind) and not kind.scale):
            return values.cast(pa.large_string())
        if types.is_floating(kind):
            numbers = values.to_numpy(zero_copy_only=False)
            missing = np.isnan(numbers)
            numbers = np.where(missing, numbers.dtype.type(0), numbers)
            if _are_exact(name, numbers) and (numbers == np.floor(numbers)).all():
                return pa.array(numbers.astype(np.int64), mask=missing).cast(pa.large_string())
        elif not types.is_decimal(kind):
            raise self._refusal(name, kind, is_sequence(kind), first_present(values))
        return self._as_text(name, values.to_pylist())

    def _cell_as_text(self, name: str, row: int, cell: Any) -> bytes | None:
        cell = plain_cell(cell)
        if cell is None or isinstance(cell, bytes):
            return cell
        if isinstance(cell, str):
            return cell.encode(errors="surrogatepass")
        if not isinstance(cell, int | float | Decimal):
            raise self._refusal(name, f"{cell!r:.40}", isinstance(cell, _LISTS), row)
        if isinstance(cell, float):
            if abs(cell) >= 2**53:
                _warn_of_lost_digits(name, "float64", 53)
            cell = int(cell) if cell.is_integer() else repr(cell)
        text = f"{Decimal(cell or 0):f}"
        return (text.rstrip("0").removesuffix(".") if "." in text else text).encode()

    def _refusal(self, name: str, what: object, is_list: bool, row: int) -> CellError:
        remedy = "Pass lists=True to Hash" if is_list and not self.lists else "Convert it with map"
        return CellError(name, f"holds {what}, not strings or numbers. {remedy}", row)


def _are_exact(name: str, floats: Any) -> bool:
    """Whether the floats are so small that no two integers became the same one. If not, warn."""
    bits = np.finfo(floats.dtype).nmant + 1
    if np.abs(floats).max() < 2.0**bits:
        return True
    _warn_of_lost_digits(name, floats.dtype, bits)
    return False


def _warn_of_lost_digits(name: str, dtype: object, bits: int) -> None:
    warn(
        f"Hash: column {name!r} holds {dtype} values of 2**{bits} or more. If they are ids, they "
        "have lost digits, and get other buckets than the ids do. Keep them as integers or strings."
    )


def _flattened(name: str, values: Column) -> tuple[Indices, Column]:
    """Return the length of each list, and all their items. A missing list is an empty one."""
    problem = "where lists=True expects a list. Give the column to a Hash without it"
    values = in_plain_type(values)
    if isinstance(values, pa.Array) and is_sequence(values.type):
        return pc.list_value_length(values).fill_null(0).to_numpy(), values.flatten()
    lists = list(map(plain_cell, column.cells(values, name)))
    for row, cell in enumerate(lists):
        if cell is not None and not isinstance(cell, _LISTS):
            raise CellError(name, f"holds {cell!r:.40}, {problem}", row)
    lists = [() if cell is None else cell for cell in lists]
    return np.array(list(map(len, lists)), np.int64), [item for cell in lists for item in cell]


def _murmur3(strings: pa.Array) -> Words:
    """The MurmurHash3 (x86, 32 bits, seed 0) of each cell of a string array without nulls."""
    hashes = np.empty(len(strings), np.uint32)
    if not len(strings):
        return hashes
    _, offsets, data = strings.buffers()
    large = pa.types.is_large_string(strings.type) or pa.types.is_large_binary(strings.type)
    count = strings.offset + len(strings) + 1
    edges = np.frombuffer(offsets, np.int64 if large else np.int32, count)[strings.offset :]
    text = np.frombuffer(data or b"", np.uint8)
    for start in range(0, len(strings), _STRINGS_AT_ONCE):
        some = edges[start : start + _STRINGS_AT_ONCE + 1].astype(np.int64)
        hashes[start : start + _STRINGS_AT_ONCE] = _murmur3_of_some(
            text[some[0] : some[-1]], some - some[0]
        )
    return hashes


def _murmur3_of_some(text: NDArray[np.uint8], edges: NDArray[np.int64]) -> Words:
    """Hash the first word of all strings together, then the second, and so on."""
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
