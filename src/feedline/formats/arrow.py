"""Arrow IPC, as a file (Feather) or as a stream. A piece is a run of record batches.

Arrow's own readers load a batch to learn its length. Here the message headers are walked instead,
so that counting reads a few hundred bytes a batch.
"""

import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

import pyarrow as pa

from feedline.formats.base import Layout, TableFormat
from feedline.storage.file import File

_PIECE_BYTES = 4 << 20
_HEADER_GUESS = 4 << 10
_FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"
_RECORD_BATCH = 3


class _Message(NamedTuple):
    start: int
    stop: int
    rows: int | None
    """None for the schema and for dictionaries, which the batches after them need."""


class Arrow(TableFormat):
    def layout(self, file: File) -> Layout:
        context: list[_Message] = []
        pieces: list[_Message] = []
        for message in _messages(file):
            last = pieces[-1] if pieces else None
            if message.rows is None:
                context.append(message)
            elif last and last.stop == message.start and last.stop - last.start < _PIECE_BYTES:
                pieces[-1] = _Message(last.start, message.stop, (last.rows or 0) + message.rows)
            else:
                pieces.append(message)
        schema = pa.ipc.open_stream(file.read(*context[0][:2]) if context else b"").schema
        nbytes = [piece.stop - piece.start for piece in pieces]
        rows = [piece.rows or 0 for piece in pieces]
        return Layout(schema, rows, nbytes, max(nbytes, default=0), (context, pieces))

    def batches(
        self, file: File, layout: Layout, piece: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        context, pieces = layout.details
        messages = [*(m for m in context if m.start < pieces[piece].start), pieces[piece]]
        data = b"".join(file.read(message.start, message.stop) for message in messages)
        fields = [index for index, name in enumerate(layout.schema.names) if name in columns]
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        for batch in pa.ipc.open_stream(data, options=options):
            batch.validate(full=True)  # Offsets come straight from the file.
            yield batch


def _messages(file: File) -> Iterator[_Message]:
    at, end = 0, file.size
    if file.read(0, 6) == _FILE_MAGIC:
        tail = file.read(file.size - 10, file.size)
        if not tail.endswith(_FILE_MAGIC):
            raise ValueError("it is cut short")
        at, end = 8, file.size - 10 - int.from_bytes(tail[:4], "little")
        at += max(0, file.read(8, 72).find(_CONTINUATION))  # Some writers align to 64 bytes.
    while at < end:
        head = file.read(at, at + _HEADER_GUESS)
        if not head.startswith(_CONTINUATION):
            raise ValueError(f"there is no Arrow message at byte {at:,}")
        try:
            (length,) = struct.unpack_from("<I", head, 4)
            if not length:
                return
            header = head[8:] if 8 + length <= len(head) else file.read(at + 8, at + 8 + length)
            body, rows = _read_header(header)
        except struct.error as error:
            raise ValueError("it is cut short") from error
        if not 0 <= body <= file.size - at - 8 - length:
            raise ValueError("it is cut short")
        yield _Message(at, at := at + 8 + length + body, rows)


def _read_header(header: bytes) -> tuple[int, int | None]:
    """The body's length and the batch's rows, from the FlatBuffers table `Message`."""

    def number(code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", header, at)[0]) if at else 0

    def field(table: int, index: int) -> int:
        vtable = table - number("i", table)
        present = 4 + 2 * index < number("H", vtable)
        offset = number("H", vtable + 4 + 2 * index) if present else 0
        return offset and table + offset

    (message,) = struct.unpack_from("<I", header)
    body = number("q", field(message, 3))
    if number("B", field(message, 1)) != _RECORD_BATCH:
        return body, None
    batch = field(message, 2) + number("I", field(message, 2))
    return body, number("q", field(batch, 0))
