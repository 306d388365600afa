"""Where the messages of an Arrow IPC file or stream lie, and how many rows each holds.

Arrow's own readers load a batch to learn its length. Here only the headers are read, which are
FlatBuffers tables of a few hundred bytes.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from feedline.io.stores.file import File

FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"
_RECORD_BATCH = 3
_BLOCK = struct.Struct("<qi4xq")
_HEADER_GUESS = 4 << 10
_WORTH_A_REQUEST = 2 << 20
"""About what a remote store delivers in the time that one more request would take."""


class Message(NamedTuple):
    start: int
    stop: int
    rows: int | None
    """None for what the batches need besides themselves: the schema, and dictionaries."""


def in_stream(file: File) -> Iterator[Message]:
    headers, at = _Headers(file), 0
    while at < file.size and (message := headers.message(at)):
        yield message
        at = message.stop


def in_file(file: File) -> Iterator[Message]:
    """The footer, which holds the schema, and then what it lists."""
    tail = file.read(max(0, file.size - 10), file.size)
    start = file.size - 10 - int.from_bytes(tail[:4], "little")
    if not tail.endswith(FILE_MAGIC) or start < 0:
        raise ValueError("it is cut short")
    yield Message(start, file.size, None)
    footer, headers = _Table.root(file.read(start, file.size)), _Headers(file)
    for dictionaries_or_batches in (2, 3):
        for at, _, _ in footer.structs(dictionaries_or_batches, _BLOCK):
            if at < 0 or (message := headers.message(at)) is None:
                raise ValueError("its footer is damaged")
            yield message


class _Headers:
    """Reads on past a header where the batches are so small that this saves requests."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._start, self._held = 0, b""
        self._ahead = _HEADER_GUESS

    def message(self, at: int) -> Message | None:
        """None at the mark that ends a stream."""
        prefix = self._read(at, 8)
        if not _CONTINUATION.startswith(prefix[:4]):
            raise ValueError(f"there is no Arrow message at byte {at:,}")
        if not (length := int.from_bytes(prefix[4:], "little")):
            return None
        header = _Table.root(self._read(at + 8, length))
        body = header.number(3, "q")
        rows = header.table(2).number(0, "q") if header.number(1, "B") == _RECORD_BATCH else None
        if not 0 <= body <= self._file.size - at - 8 - length or (rows or 0) < 0:
            raise ValueError("it is cut short")
        if rows is not None:
            small = self._file.store.remote and 2 * body < _WORTH_A_REQUEST
            self._ahead = 4 * _WORTH_A_REQUEST if small else _HEADER_GUESS
        return Message(at, at + 8 + length + body, rows)

    def _read(self, at: int, size: int) -> bytes:
        if at + size > self._file.size:
            raise ValueError("it is cut short")
        if not self._start <= at <= self._start + len(self._held) - size:
            self._start, self._held = at, self._file.read(at, at + max(size, self._ahead))
        return self._held[at - self._start : at - self._start + size]


class _Table(NamedTuple):
    data: bytes
    at: int

    @classmethod
    def root(cls, data: bytes) -> "_Table":
        return cls(data, cls(data, 0)._unpack("I", 0))

    def number(self, field: int, code: str) -> int:
        at = self._find(field)
        return at and self._unpack(code, at)

    def table(self, field: int) -> "_Table":
        return _Table(self.data, self._find(field) + self.number(field, "I"))

    def structs(self, field: int, layout: struct.Struct) -> Iterator[tuple[int, ...]]:
        at = self.table(field).at
        size = at and self._unpack("I", at) * layout.size
        if at + 4 + size > len(self.data):
            raise ValueError("a header is damaged")
        return layout.iter_unpack(self.data[at + 4 : at + 4 + size])

    def _find(self, field: int) -> int:
        """Where a field lies, or 0 if it has its default."""
        fields = self.at - self._unpack("i", self.at)
        present = 4 + 2 * field < self._unpack("H", fields)
        offset = self._unpack("H", fields + 4 + 2 * field) if present else 0
        return offset and self.at + offset

    def _unpack(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self.data) - struct.calcsize(code):
            raise ValueError("a header is damaged")
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])
