"""Arrow IPC, as a file (Feather) or as a stream. A fragment is a run of record batches."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import pyarrow as pa

from feedline.io.formats.arrow_messages import FILE_MAGIC, Message, in_file, in_stream
from feedline.io.formats.base import Layout, TableFormat
from feedline.io.stores.file import File
from feedline.order.spec import OrderSpec


class _BatchRun(NamedTuple):
    start: int
    stop: int
    rows: int
    batches: range


class _Details(NamedTuple):
    has_footer: bool
    context: list[Message]
    runs: list[_BatchRun]


class Arrow(TableFormat):
    def layout(self, file: File, order: OrderSpec) -> Layout:
        has_footer = file.read(0, len(FILE_MAGIC)) == FILE_MAGIC
        messages = list(in_file(file) if has_footer else in_stream(file))
        context = [message for message in messages if message.rows is None]
        first = file.read(context[0].start, context[0].stop) if context else b""
        if has_footer:
            schema = pa.ipc.open_file(FILE_MAGIC + b"\0\0" + first).schema
        else:
            schema = pa.ipc.open_stream(first).schema
        runs = _runs(messages, order.arrow_fragment_bytes)
        nbytes = [run.stop - run.start for run in runs]
        details = _Details(has_footer, context, runs)
        return Layout(schema, [run.rows for run in runs], nbytes, max(nbytes, default=0), details)

    def batches(
        self, file: File, layout: Layout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        fields = [index for index, name in enumerate(layout.schema.names) if name in columns]
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        for batch in _read(file, layout.details, layout.details.runs[fragment], options):
            batch.validate(full=True)  # Offsets come straight from the file.
            yield batch


def _runs(messages: list[Message], nbytes: int) -> list[_BatchRun]:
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
