"""Arrow IPC, as a file (Feather) or as a stream. A fragment is a run of record batches.

Arrow's own readers load a batch to learn its length. To count rows, only the messages' headers are
read here, which are FlatBuffers tables of a few hundred bytes.
"""

import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

import pyarrow as pa

from feedline.io.formats.base import TableFormat, TableLayout
from feedline.io.stores.file import File
from feedline.order.spec import OrderSpec

_FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"
_RECORD_BATCH = 3
_BLOCK = struct.Struct("<qi4xq")
_HEADER_GUESS = 4 << 10
_WORTH_A_REQUEST = 2 << 20
"""About what a remote store delivers in the time that one more request would take."""


class _Message(NamedTuple):
    start: int
    stop: int
    rows: int | None
    """None for what the batches need besides themselves: the schema, and dictionaries."""


def _messages_in_stream(file: File) -> Iterator[_Message]:
    headers, at = _Headers(file), 0
    while at < file.size and (message := headers.message(at)):
        yield message
        at = message.stop


def _messages_in_file(file: File) -> Iterator[_Message]:
    """The footer, which holds the schema, and then what it lists."""
    tail = file.read(max(0, file.size - 10), file.size)
    start = file.size - 10 - int.from_bytes(tail[:4], "little")
    if not tail.endswith(_FILE_MAGIC) or start < 0:
        raise ValueError("it is cut short")
    yield _Message(start, file.size, None)
    footer, headers = _FlatBuffer.root(file.read(start, file.size)), _Headers(file)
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

    def message(self, at: int) -> _Message | None:
        """None at the mark that ends a stream."""
        prefix = self._read(at, 8)
        if not _CONTINUATION.startswith(prefix[:4]):
            raise ValueError(f"there is no Arrow message at byte {at:,}")
        if not (length := int.from_bytes(prefix[4:], "little")):
            return None
        header = _FlatBuffer.root(self._read(at + 8, length))
        body = header.number(3, "q")
        rows = header.table(2).number(0, "q") if header.number(1, "B") == _RECORD_BATCH else None
        if not 0 <= body <= self._file.size - at - 8 - length or (rows or 0) < 0:
            raise ValueError("it is cut short")
        if rows is not None:
            small = self._file.store.remote and 2 * body < _WORTH_A_REQUEST
            self._ahead = 4 * _WORTH_A_REQUEST if small else _HEADER_GUESS
        return _Message(at, at + 8 + length + body, rows)

    def _read(self, at: int, size: int) -> bytes:
        if at + size > self._file.size:
            raise ValueError("it is cut short")
        if not self._start <= at <= self._start + len(self._held) - size:
            self._start, self._held = at, self._file.read(at, at + max(size, self._ahead))
        return self._held[at - self._start : at - self._start + size]


class _FlatBuffer(NamedTuple):
    data: bytes
    at: int

    @classmethod
    def root(cls, data: bytes) -> "_FlatBuffer":
        return cls(data, cls(data, 0)._unpack("I", 0))

    def number(self, field: int, code: str) -> int:
        at = self._find(field)
        return at and self._unpack(code, at)

    def table(self, field: int) -> "_FlatBuffer":
        return _FlatBuffer(self.data, self._find(field) + self.number(field, "I"))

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


class _BatchRun(NamedTuple):
    start: int
    stop: int
    rows: int
    batches: range


class _Details(NamedTuple):
    has_footer: bool
    context: list[_Message]
    runs: list[_BatchRun]


class Arrow(TableFormat):
    def layout(self, file: File, order: OrderSpec) -> TableLayout:
        has_footer = file.read(0, len(_FILE_MAGIC)) == _FILE_MAGIC
        messages = list(_messages_in_file(file) if has_footer else _messages_in_stream(file))
        context = [message for message in messages if message.rows is None]
        first = file.read(context[0].start, context[0].stop) if context else b""
        if has_footer:
            schema = pa.ipc.open_file(_FILE_MAGIC + b"\0\0" + first).schema
        else:
            schema = pa.ipc.open_stream(first).schema
        runs = _runs(messages, order.arrow_fragment_bytes)
        nbytes = [run.stop - run.start for run in runs]
        details = _Details(has_footer, context, runs)
        return TableLayout(
            schema, [run.rows for run in runs], nbytes, max(nbytes, default=0), details
        )

    def batches(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        fields = [index for index, name in enumerate(layout.schema.names) if name in columns]
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        for batch in _read(file, layout.details, layout.details.runs[fragment], options):
            batch.validate(full=True)  # Offsets come straight from the file.
            yield batch


def _runs(messages: list[_Message], nbytes: int) -> list[_BatchRun]:
    runs: list[_BatchRun] = []
    batches = [(start, stop, rows) for start, stop, rows in messages if rows is not None]
    for number, (start, stop, rows) in enumerate(batches):
        if runs and runs[-1].stop == start and start - runs[-1].start < nbytes:
            last = runs.pop()
            runs.append(
                _BatchRun(last.start, stop, last.rows + rows, range(last.batches[0], number + 1))
            )
        else:
            runs.append(_BatchRun(start, stop, rows, range(number, number + 1)))
    return runs


def _read(
    file: File, details: _Details, run: _BatchRun, options: pa.ipc.IpcReadOptions
) -> Iterator[pa.RecordBatch]:
    needed = [each for each in details.context if details.has_footer or each.start < run.start]
    ranges = [*((each.start, each.stop) for each in needed), (run.start, run.stop)]
    if details.has_footer:
        with file.store.table_source(file, ranges) as source:
            yield from map(pa.ipc.open_file(source, options=options).get_batch, run.batches)
    else:
        yield from pa.ipc.open_stream(
            b"".join(file.read(*each) for each in ranges), options=options
        )
