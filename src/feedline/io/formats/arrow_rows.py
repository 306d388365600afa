"""Some rows and columns of an Arrow record batch, read without the rest.

A batch's header lists a node for each array, with its length and its nulls, and where the arrays'
buffers lie. Those are replaced, which gives a smaller message that Arrow reads like any other.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.io.stores.file import File

_PAIR = struct.Struct("<qq")
_COUNT = struct.Struct("<q")
_INLINE_BYTES = 12
_GAP = 4 << 10
"""Strings that lie so near to each other are read together."""
_OFFSETS = {
    **dict.fromkeys([pa.string().id, pa.binary().id, pa.list_(pa.null()).id], "<i4"),
    pa.map_(pa.int8(), pa.null()).id: "<i4",
    **dict.fromkeys([pa.large_string().id, pa.large_binary().id], "<i8"),
    pa.large_list(pa.null()).id: "<i8",
}
_VIEWS = (pa.string_view().id, pa.binary_view().id)


class FlatBuffer(NamedTuple):
    """A table in FlatBuffers data, at offset `at`. Its fields are known by their numbers."""

    data: bytes
    at: int

    @classmethod
    def root(cls, data: bytes) -> "FlatBuffer":
        return cls(data, cls(data, 0)._unpack("I", 0))

    def number(self, field: int, code: str) -> int:
        at = self.find(field)
        return at and self._unpack(code, at)

    def table(self, field: int) -> "FlatBuffer":
        return FlatBuffer(self.data, self.find(field) + self.number(field, "I"))

    def structs(self, field: int, layout: struct.Struct) -> Iterator[tuple[int, ...]]:
        at = self.table(field).at
        size = at and self._unpack("I", at) * layout.size
        if at + 4 + size > len(self.data):
            raise ValueError("a header is damaged")
        return layout.iter_unpack(self.data[at + 4 : at + 4 + size])

    def find(self, field: int) -> int:
        """Where a field lies, or 0 if it has its default."""
        fields = self.at - self._unpack("i", self.at)
        present = 4 + 2 * field < self._unpack("H", fields)
        offset = self._unpack("H", fields + 4 + 2 * field) if present else 0
        return offset and self.at + offset

    def _unpack(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self.data) - struct.calcsize(code):
            raise ValueError("a header is damaged")
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])


def is_divisible(kind: pa.DataType) -> bool:
    """Whether neighboring rows of this type have neighboring values."""
    kind, types = _stored(kind), pa.types
    others = (types.is_union, types.is_run_end_encoded, types.is_list_view)
    if types.is_large_list_view(kind) or any(is_other(kind) for is_other in others):
        return False
    return all(is_divisible(kind.field(child).type) for child in range(kind.num_fields))


def _stored(kind: pa.DataType) -> pa.DataType:
    while isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    return kind.index_type if isinstance(kind, pa.DictionaryType) else kind


class _ArrayNode(NamedTuple):
    """An array's place in a batch's header."""

    kind: pa.DataType
    node: int
    buffers: range
    """The numbers of its own buffers, and then of its children's."""
    children: list["_ArrayNode"]


class BatchHeader:
    """The header of a batch with divisible types. `body` is where its data lies in the file."""

    def __init__(self, data: bytes, body: range, types: Sequence[pa.DataType]) -> None:
        self.message, self.body = FlatBuffer.root(data), body
        self.batch = self.message.table(2)
        self.nodes = list(self.batch.structs(1, _PAIR))
        self.buffers = list(self.batch.structs(2, _PAIR))
        self._of_views = self.batch.structs(4, _COUNT)
        self._node = self._buffer = 0
        self.columns = list(map(self._array, types))
        if self._node > len(self.nodes) or self._buffer > len(self.buffers):
            raise ValueError("a header does not fit the schema")

    def column_bytes(self) -> list[int]:
        return [sum(self.buffers[n][1] for n in each.buffers) for each in self.columns]

    def _array(self, kind: pa.DataType) -> _ArrayNode:
        kind, node, first = _stored(kind), self._node, self._buffer
        self._node += 1
        if kind.id in _VIEWS:
            self._buffer += 2 + max(0, next(self._of_views, (0,))[0])
        elif kind.id != pa.lib.Type_NA:
            self._buffer += kind.num_buffers
        children = [self._array(kind.field(child).type) for child in range(kind.num_fields)]
        return _ArrayNode(kind, node, range(first, self._buffer), children)


def excerpt(
    file: File, header: BatchHeader, columns: Sequence[int], rows: range | None
) -> list[bytes]:
    """The parts of a message with only these columns. `rows` must be None if it is compressed."""
    made = _Excerpt(header)
    for array in map(header.columns.__getitem__, columns):
        if rows is not None:
            made.add(array, rows.start, rows.stop)
            continue
        for buffer in array.buffers:
            made.want(buffer, 0, header.buffers[buffer][1])
    while made.wanted:  # Offsets say what to read next.
        wanted, made.wanted = made.wanted, []
        with file.store.table_source(file, [each[:2] for each in wanted]) as source:
            for start, stop, buffer, change in wanted:
                if len(data := source.read_at(stop - start, start)) < stop - start:
                    raise ValueError("it is cut short")
                made.parts.setdefault(buffer, []).append(change(data) if change else data)
    return made.message(None if rows is None else len(rows))


class _Excerpt:
    """Builds the smaller message. `wanted` lists the reads to come, and `parts` their results."""

    def __init__(self, header: BatchHeader) -> None:
        self._header, self._nodes = header, header.nodes.copy()
        self.wanted: list[tuple[int, int, int, Callable[[bytes], bytes] | None]] = []
        self.parts: dict[int, list[bytes]] = {}

    def want(
        self, buffer: int, start: int, stop: int, change: Callable[[bytes], bytes] | None = None
    ) -> None:
        """Plan to read the bytes `start:stop` of a buffer, and to pass them through `change`."""
        (at, size), body = self._header.buffers[buffer], self._header.body
        if not (at >= 0 and 0 <= start <= stop <= size <= len(body) - at):
            raise ValueError("its offsets point outside a buffer")
        if start < stop:
            self.wanted.append((body.start + at + start, body.start + at + stop, buffer, change))

    def add(self, array: _ArrayNode, start: int, stop: int) -> None:
        """Plan to read the rows `start:stop` of an array."""
        (kind, node, buffers, children), rows = array, stop - start
        length, nulls = self._header.nodes[node]
        if not 0 <= start <= stop <= length:
            raise ValueError("its offsets point outside an array")
        self._nodes[node] = (rows, 0 if buffers else rows)
        if nulls and buffers and rows:
            valid = partial(self._valid, node, start, rows)
            self.want(buffers[0], start // 8, (stop + 7) // 8, valid)
        code = _OFFSETS.get(kind.id)
        if code and not rows:  # Arrow reads the first offset even of an empty array.
            self.parts[buffers[1]] = [bytes(int(code[-1]))]
        if code and rows:
            width, rebased = int(code[-1]), partial(self._offsets, array, code)
            self.want(buffers[1], width * start, width * (stop + 1), rebased)
        elif children or not rows or len(buffers) < 2:
            each = getattr(kind, "list_size", min(1, rows))
            for child in children:
                self.add(child, each * start, each * stop)
        elif kind.id in _VIEWS:
            self.want(buffers[1], 16 * start, 16 * stop, partial(self._views, array))
        elif kind.id == pa.lib.Type_BOOL:
            bits = partial(_bits, start, rows)
            self.want(buffers[1], start // 8, (stop + 7) // 8, lambda data: _packed(bits(data)))
        else:
            self.want(buffers[1], kind.byte_width * start, kind.byte_width * stop)

    def message(self, rows: int | None) -> list[bytes]:
        header, body, at = self._header, [], 0
        buffers = [(0, 0)] * len(header.buffers)
        for buffer, parts in self.parts.items():
            size = sum(map(len, parts))
            body += [*parts, bytes(-size % 8)]
            buffers[buffer], at = (at, size), at + size + -size % 8
        data = bytearray(header.message.data)
        _COUNT.pack_into(data, header.message.find(3), at)
        if rows is not None:
            _COUNT.pack_into(data, header.batch.find(0), rows)
        for field, pairs in ((1, self._nodes), (2, buffers)):
            packed, first = np.array(pairs, "<i8").tobytes(), header.batch.table(field).at + 4
            data[first : first + len(packed)] = packed
        return [framed(bytes(data)), *body]

    def _valid(self, node: int, start: int, rows: int, data: bytes) -> bytes:
        bits = _bits(start, rows, data)
        self._nodes[node] = (rows, rows - int(np.count_nonzero(bits)))
        return _packed(bits)

    def _offsets(self, array: _ArrayNode, code: str, data: bytes) -> bytes:
        offsets = np.frombuffer(data, code)
        start, stop = int(offsets[0]), int(offsets[-1])
        if array.children:
            self.add(array.children[0], start, stop)
        else:
            self.want(array.buffers[2], start, stop)
        return bytes((offsets - offsets[0]).tobytes())

    def _views(self, array: _ArrayNode, data: bytes) -> bytes:
        """A view is a length, four bytes, a buffer and an offset. It may point anywhere."""
        views = np.frombuffer(data, "<i4").reshape(-1, 4).copy()
        texts, long = array.buffers[2:], views[:, 0] > _INLINE_BYTES
        if self._nodes[array.node][1]:  # That of a null may hold anything.
            long &= _bits(0, len(views), self.parts[array.buffers[0]][0]).view(bool)
        for number in np.unique(views[long, 2]).tolist():
            if not 0 <= number < len(texts):
                raise ValueError("its strings point outside the buffers")
            rows = np.flatnonzero(long & (views[:, 2] == number))
            rows = rows[np.argsort(views[rows, 3])]
            starts = views[rows, 3].astype(np.int64)
            reach = np.maximum.accumulate(starts + views[rows, 0])
            is_first = np.append(True, starts[1:] > reach[:-1] + _GAP)
            lows, highs = starts[is_first], reach[np.roll(is_first, -1)]
            views[rows, 3] = starts + (np.cumsum(highs - lows) - highs)[np.cumsum(is_first) - 1]
            for low, high in zip(lows.tolist(), highs.tolist(), strict=True):
                self.want(texts[number], low, high)
        return views.tobytes()


def framed(header: bytes) -> bytes:
    """A message's header with the prefix and the padding that it has in a stream."""
    header += bytes(-len(header) % 8)
    return struct.pack("<ii", -1, len(header)) + header


def _bits(start: int, rows: int, data: bytes) -> NDArray[np.uint8]:
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[start % 8 :][:rows]


def _packed(bits: NDArray[Any]) -> bytes:
    return np.packbits(bits, bitorder="little").tobytes()
