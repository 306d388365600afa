"""A Parquet footer, taken apart so that a row group can be read with its own part alone.

Parsed, a footer takes up to ten times its stored size, and Arrow parses it only whole. It is a
struct in Thrift's compact protocol, one of whose fields lists the row groups. The same bytes with
a list of one are a footer too.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.io.stores.file import File

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_WIDTHS = {_TRUE: 0, _FALSE: 0, _BYTE: 1, _DOUBLE: 8, 13: 16}
_ROW_GROUPS_FIELD = 4
_PAGE_BYTES = 32 << 10
_MOST_KEPT = 1 << 20
_CODEC = "zstd"


class Footer:
    """Knows where each row group's part of the footer lies, and reads it when it is needed.

    A small remote footer is kept, compressed, to save those requests.
    """

    def __init__(self, file: File, data: bytes, sizes: Sequence[tuple[int, int]]) -> None:
        """`data` is the footer. `sizes` are each row group's `total_byte_size` and `num_rows`."""
        at = field = 0
        while field != _ROW_GROUPS_FIELD:
            step, kind = divmod(data[at], 16)
            given, at = (0, at + 1) if step else _varint(data, at + 1)
            field = field + step if step else given >> 1
            at = at if field == _ROW_GROUPS_FIELD else _skip(data, at, kind)
        edges = _edges(data, _list(data, at)[2], sizes)
        self._head, self._tail = data[:at] + bytes([1 << 4 | _STRUCT]), data[edges[-1] :]
        self._edges, self._start = np.array(edges), file.size - 8 - len(data)
        self._a_page = max(1, _PAGE_BYTES * len(sizes) // len(data))
        kept = file.store.remote and len(data) <= _MOST_KEPT
        cuts = [*edges[: -1 : self._a_page], edges[-1]] if kept else []
        # Arrow's own result keeps the room that incompressible data would have needed.
        self._pages = [pa.compress(data[a:b], _CODEC).to_pybytes() for a, b in pairwise(cuts)]

    def of_group(self, file: File, number: int) -> Any:
        """The `FileMetaData` of a file that has this row group only."""
        import pyarrow.parquet as pq

        start, stop = self._edges[number : number + 2].tolist()
        if self._pages:
            page, later = divmod(number, self._a_page)
            low, high = self._edges[number - later :][: self._a_page + 1][[0, -1]].tolist()
            whole = pa.decompress(self._pages[page], high - low, _CODEC, asbytes=True)
            group = whole[start - low : stop - low]
        else:
            group = file.read(self._start + start, self._start + stop)
        data = self._head + group + self._tail
        reader = pq.ParquetReader()
        reader.open(pa.BufferReader(data + len(data).to_bytes(4, "little") + b"PAR1"))
        return reader.metadata


def _edges(data: bytes, first: int, sizes: Sequence[tuple[int, int]]) -> list[int]:
    """Where the row groups start, and where the last ends.

    Walking through all columns is slow in Python, so this looks for the two sizes that follow
    them. Statistics may hold the same bytes, but then a search from the end finds other places.
    """
    marks = [b"\0\x16%b\x16%b" % (_encoded(nbytes), _encoded(rows)) for nbytes, rows in sizes]
    found, at = [], first
    for mark in marks:
        found.append(at := data.find(mark, at + 1))
    at = len(data)
    for mark, place in zip(reversed(marks), reversed(found), strict=True):
        if (at := data.rfind(mark, first, at)) != place or at < 0:
            break
    else:
        ends = (place + len(mark) for place, mark in zip(found, marks, strict=True))
        return [first, *(_skip(data, end, _STRUCT) for end in ends)]
    edges = [first]
    for _ in sizes:
        edges.append(_skip(data, edges[-1], _STRUCT))
    return edges


def _skip(data: bytes, at: int, kind: int) -> int:
    """The end of the value that starts at `at`. Within a struct, `at` may be that of any field."""
    if kind == _STRUCT:
        while header := data[at]:
            at = _skip(data, at + 1 if header >> 4 else _varint(data, at + 1)[1], header & 15)
        return at + 1
    if kind in (_I16, _I32, _I64):
        while data[at] & 128:
            at += 1
        return at + 1
    if kind == _BINARY:
        return sum(_varint(data, at))
    if kind in _WIDTHS:
        return at + _WIDTHS[kind]
    if kind == _MAP:
        count, at = _varint(data, at)
        kinds, at = divmod(data[at], 16), at + (count > 0)
        for each in kinds * count:
            at = _skip(data, at, max(each, _BYTE))
        return at
    count, each, at = _list(data, at)
    for _ in range(count):
        at = _skip(data, at, max(each, _BYTE))  # Only a field's header can hold a boolean.
    return at


def _list(data: bytes, at: int) -> tuple[int, int, int]:
    """The number of items, their kind, and where the first starts."""
    count, kind = divmod(data[at], 16)
    count, at = _varint(data, at + 1) if count == 15 else (count, at + 1)
    return count, kind, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and its end."""
    value = shift = 0
    while data[at] & 128:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _encoded(value: int) -> bytes:
    """An integer as Thrift writes it: zigzag, and then as a varint."""
    value, result = value << 1 ^ value >> 63, bytearray()
    while value > 127:
        result.append(value & 127 | 128)
        value >>= 7
    result.append(value)
    return bytes(result)
