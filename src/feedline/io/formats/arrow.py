"""Arrow IPC, as a file (Feather) or as a stream. A fragment is a run of record batches.

Arrow's own readers load a batch to learn its length. To count rows, only the messages' headers are
read here, which are FlatBuffers tables of a few hundred bytes.
"""

import math
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, starmap
from typing import NamedTuple

import pyarrow as pa

from feedline.data.old_arrow import copy_batch
from feedline.io.formats.arrow_rows import BatchHeader, FlatBuffer, excerpt, framed, is_divisible
from feedline.io.formats.base import TableFormat, TableLayout, without_columns
from feedline.io.stores.file import File
from feedline.order.spec import OrderSpec
from feedline.runtime.pools import io_map

_FILE_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff\xff\xff\xff"
_SCHEMA, _RECORD_BATCH = 1, 3
_COMPRESSION_FIELD = 3
_BLOCK = struct.Struct("<qi4xq")
_HEADER_GUESS = 4 << 10
_WORTH_A_REQUEST = 2 << 20
"""About what a remote store delivers in the time that one more request would take."""
_WORTH_A_PARALLEL_REQUEST = 32 << 10
"""The same, where many requests are under way at once."""
_MOST_JOINED = 1 << 20
_WORTH_THE_FOOTER = 1 << 20
"""Above this size, Arrow's file reader pays: it spares a copy and the unused columns, but it reads
the footer each time."""


class _Message(NamedTuple):
    start: int
    stop: int
    rows: int | None
    """None if it is no record batch, but the schema or a dictionary."""
    header: bytes


def _messages_in_stream(file: File) -> Iterator[_Message]:
    headers, at = _MessageReader(file), 0
    while at < file.size and (message := headers.message(at)):
        yield message
        at = message.stop


def _messages_in_file(file: File) -> Iterator[_Message]:
    """The footer, which holds the schema, and then what it lists."""
    tail = file.read(max(0, file.size - 10), file.size)
    start = file.size - 10 - int.from_bytes(tail[:4], "little")
    if not tail.endswith(_FILE_MAGIC) or start < 0:
        raise ValueError("it is cut short")
    footer = FlatBuffer.root(file.read(start, file.size - 10))
    yield _Message(start, file.size, None, footer.data)
    dictionaries, batches = (footer.structs(field, _BLOCK) for field in (2, 3))
    places = [range(at, at + size) for at, size, _ in chain(dictionaries, batches)]
    if not all(0 <= place.start < place.stop <= start for place in places):
        raise ValueError("its footer is damaged")

    def read(near: list[range]) -> list[_Message]:
        headers = _MessageReader(file, near[-1].stop - near[0].start, reads_on=False)
        messages = [headers.message(place.start) for place in near]
        if None in messages:
            raise ValueError("its footer is damaged")
        return list(filter(None, messages))

    if not file.store.remote:
        yield from chain.from_iterable(map(read, _near_each_other(places, _HEADER_GUESS)))
        return
    with closing(io_map(read, _near_each_other(places, _WORTH_A_PARALLEL_REQUEST))) as results:
        yield from chain.from_iterable(results)


def _near_each_other(places: list[range], gap: int) -> Iterator[list[range]]:
    """Group the places that are less than `gap` apart, so that one read covers each group."""
    near: list[range] = []
    for place in places:
        if near and not (
            0 <= place.start - near[-1].stop < gap and place.stop - near[0].start <= _MOST_JOINED
        ):
            yield near
            near = []
        near.append(place)
    if near:
        yield near


class _MessageReader:
    """Reads the headers of messages, with a buffer.

    In a stream, only a header tells where the next one is. With `reads_on`, small remote batches
    are read through, which is quicker than a request for each header.
    """

    def __init__(self, file: File, ahead: int = _HEADER_GUESS, *, reads_on: bool = True) -> None:
        self._file, self._ahead, self._reads_on = file, ahead, reads_on
        self._start, self._held = 0, b""

    def message(self, at: int) -> _Message | None:
        """The message at an offset, or None at the mark that ends a stream."""
        prefix = self._read(at, 8)
        if not _CONTINUATION.startswith(prefix[:4]):
            raise ValueError(f"there is no Arrow message at byte {at:,}")
        if not (length := int.from_bytes(prefix[4:], "little")):
            return None
        header = FlatBuffer.root(self._read(at + 8, length))
        body = header.number(3, "q")
        rows = header.table(2).number(0, "q") if header.number(1, "B") == _RECORD_BATCH else None
        if not 0 <= body <= self._file.size - at - 8 - length or (rows or 0) < 0:
            raise ValueError("it is cut short")
        if rows is not None and self._reads_on:
            small = self._file.store.remote and 2 * body < _WORTH_A_REQUEST
            self._ahead = 4 * _WORTH_A_REQUEST if small else _HEADER_GUESS
        return _Message(at, at + 8 + length + body, rows, header.data)

    def _read(self, at: int, size: int) -> bytes:
        if at + size > self._file.size:
            raise ValueError("it is cut short")
        if not self._start <= at <= self._start + len(self._held) - size:
            self._start, self._held = at, self._file.read(at, at + max(size, self._ahead))
        return self._held[at - self._start : at - self._start + size]


class _BatchRun(NamedTuple):
    """A fragment: record batches that lie next to each other."""

    start: int
    stop: int
    rows: int
    batches: range
    dictionaries: Sequence[tuple[int, int]]
    """The byte ranges of the dictionaries that its batches use."""
    header: bytes
    """The batch's header if it is one large batch that can be read in part, and otherwise empty."""


class _ArrowLayout(NamedTuple):
    head: bytes
    """The schema, as a stream begins with it."""
    footer: tuple[int, int] | None
    runs: list[_BatchRun]
    types: list[pa.DataType]
    numbers: dict[str, int]
    shares: list[float]
    """Each column's part of the bytes, if that is known."""


class Arrow(TableFormat):
    def layout(self, file: File, order: OrderSpec) -> TableLayout:
        has_footer, first, schema, later = _opened(file)
        messages = list(later)
        stated = FlatBuffer.root(first.header).table(1 if has_footer else 2)
        little_endian = not stated.number(0, "h")
        if has_footer:
            plain = little_endian and all(message.rows is not None for message in messages)
            head = schema.serialize().to_pybytes() if plain else _as_message(stated)
        else:
            head = framed(first.header)
        types = schema.types
        in_part = order.by_bytes and little_endian and all(map(is_divisible, types))
        runs = list(_runs(messages, order, has_footer=has_footer, in_part=in_part))
        footer = (first.start, first.stop) if has_footer else None
        numbers = {name: number for number, name in enumerate(schema.names)}
        shares = _shares(messages, types, order) if in_part else []

        nbytes = [run.stop - run.start for run in runs]
        least = [_least_rows(run, len(types), order) for run in runs]
        held = (
            size * min(part, run.rows) // run.rows if part else size
            for size, part, run in zip(nbytes, least, runs, strict=True)
        )
        details = _ArrowLayout(head, footer, runs, types, numbers, shares)
        rows = [run.rows for run in runs]
        return TableLayout(schema, rows, nbytes, max(held, default=0), details, least)

    def projected_bytes(self, layout: TableLayout, fragment: int, columns: Collection[str]) -> int:
        details: _ArrowLayout = layout.details
        if not details.shares or len(columns) == len(details.shares):
            return layout.nbytes[fragment]
        share = sum(details.shares[details.numbers[name]] for name in columns)
        return math.ceil(layout.nbytes[fragment] * share)

    def batches(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        return _read(file, layout.details, fragment, columns, None)

    def part(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: range
    ) -> pa.RecordBatch:
        return next(_read(file, layout.details, fragment, columns, rows))


class ArrowSchema(Arrow):
    """Reads only the schema, for callers that need no count of the rows."""

    def layout(self, file: File, order: OrderSpec) -> TableLayout:
        return TableLayout(_opened(file)[2], [], [], 0, None)


def _opened(file: File) -> tuple[bool, _Message, pa.Schema, Iterator[_Message]]:
    """Whether it has a footer; the schema, as stored and parsed; and the messages yet unread."""
    has_footer = file.read(0, len(_FILE_MAGIC)) == _FILE_MAGIC
    messages = _messages_in_file(file) if has_footer else _messages_in_stream(file)
    if (first := next(messages, None)) is None or first.rows is not None:
        raise ValueError("it does not begin with a schema")
    if has_footer:
        tail = len(first.header).to_bytes(4, "little") + _FILE_MAGIC
        schema = pa.ipc.open_file(_FILE_MAGIC + b"\0\0" + first.header + tail).schema
    else:
        schema = pa.ipc.open_stream(framed(first.header)).schema
    return has_footer, first, schema, messages


def _as_message(schema: FlatBuffer) -> bytes:
    """Wrap a footer's schema in a stream's first message, which keeps its dictionaries' ids."""
    version = FlatBuffer.root(schema.data).number(0, "h")
    table = struct.pack("<I5H2xihBxI4x", 16, 10, 12, 4, 6, 8, 12, version, _SCHEMA, 8 + schema.at)
    return framed(table + schema.data)


def _runs(
    messages: list[_Message], order: OrderSpec, *, has_footer: bool, in_part: bool
) -> Iterator[_BatchRun]:
    run, number, nbytes = None, 0, order.arrow_fragment_bytes
    by_id: dict[int, list[tuple[int, int]]] = {}
    dictionaries: list[tuple[int, int]] | None = None
    for start, stop, rows, header in messages:
        if rows is None:
            dictionary = FlatBuffer.root(header).table(2)
            earlier = by_id.setdefault(dictionary.number(0, "q"), [])
            if earlier and not dictionary.number(2, "B"):
                if has_footer:
                    raise ValueError("it replaces a dictionary, which only a stream may do")
                earlier.clear()
            earlier.append((start, stop))
            dictionaries = None
            continue
        if dictionaries is None:
            # A stream must begin with one for each id.
            dictionaries = sorted(each[0] for each in by_id.values())
            dictionaries += sorted(delta for each in by_id.values() for delta in each[1:])
            if order.by_bytes:  # Each fragment reads them again.
                nbytes = max(order.arrow_fragment_bytes, _size(dictionaries))
        most = 2 * nbytes if order.by_bytes else math.inf
        if run and run.stop == start and start - run.start < nbytes and stop - run.start <= most:
            batches = range(run.batches.start, number + 1)
            run = _BatchRun(run.start, stop, run.rows + rows, batches, dictionaries, b"")
        else:
            if run:
                yield run
            large = in_part and rows and stop - start > max(most, 8 + len(header))
            header = header if large else b""
            run = _BatchRun(start, stop, rows, range(number, number + 1), dictionaries, header)
        number += 1
    if run:
        yield run


def _size(ranges: Sequence[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)


def _least_rows(run: _BatchRun, columns: int, order: OrderSpec) -> int:
    """The fewest rows that are worth reading alone, given that each column takes its own read."""
    if not run.header or FlatBuffer.root(run.header).table(2).find(_COMPRESSION_FIELD):
        return 0
    nbytes = max(order.least_fragment_bytes, columns * order.arrow_column_bytes)
    return max(1, run.rows * max(nbytes, _size(run.dictionaries)) // (run.stop - run.start))


def _shares(messages: list[_Message], types: list[pa.DataType], order: OrderSpec) -> list[float]:
    """Each column's share of the bytes, measured on some of the batches."""
    batches = [message for message in messages if message.rows]
    some = batches[:: max(1, -(-len(batches) // order.arrow_measured_batches))]
    each = [BatchHeader(message.header, range(0), types).column_bytes() for message in some]
    sizes = [max(1, sum(column)) for column in zip(*each, strict=True)]
    total = sum(sizes)
    return [size / total for size in sizes]


def _with_first_offsets(batch: pa.RecordBatch, nested: Sequence[int]) -> pa.RecordBatch:
    """Rebuild empty list arrays that lack offsets, since Arrow would read one and crash."""
    for number in nested:
        column = batch.column(number)
        if any(buffer is not None and not buffer.size for buffer in column.buffers()):
            batch = batch.set_column(number, batch.field(number), pa.concat_arrays([column]))
    return batch


def _read(
    file: File, details: _ArrowLayout, fragment: int, columns: Collection[str], rows: range | None
) -> Iterator[pa.RecordBatch]:
    run, fields = details.runs[fragment], sorted(map(details.numbers.__getitem__, columns))
    if not fields:  # To Arrow, that means all.
        yield without_columns(run.rows if rows is None else len(rows))
        return
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    projected = len(fields) < len(details.types)
    types = (getattr(details.types[n], "storage_type", details.types[n]) for n in fields)
    nested = [number for number, kind in enumerate(types) if kind.num_fields]
    in_part = run.header and (projected or rows is not None)
    ranges = [*run.dictionaries, *([] if in_part else [(run.start, run.stop)])]
    with ExitStack() as stack:
        if details.footer and not in_part and run.stop - run.start > _WORTH_THE_FOOTER:
            source = stack.enter_context(file.store.table_source(file, [details.footer, *ranges]))
            batches = map(pa.ipc.open_file(source, options=options).get_batch, run.batches)
        else:
            parts = [details.head, *starmap(file.read, ranges)]
            if in_part:
                body = range(run.start + 8 + len(run.header), run.stop)
                parts += excerpt(file, BatchHeader(run.header, body, details.types), fields, rows)
            batches = pa.ipc.open_stream(b"".join(parts), options=options)
            del parts
        for batch in batches:
            batch.validate(full=True)  # Offsets come straight from the file.
            batch = _with_first_offsets(batch, nested)
            # Its columns would keep the memory of the others.
            copied = projected and not in_part
            yield copy_batch(batch) if copied else batch
