"""Building an index: one pass over a source's files, which the workers read themselves."""

import base64
import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, compress, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from feedline.data.transform import ErrorPolicy, RowError
from feedline.io.formats.base import Format, Fragment, StreamedFormat, TableFormat
from feedline.io.formats.compression import is_sequential
from feedline.io.stores.checksums import Recorder, checksum
from feedline.io.stores.file import File, for_each, together
from feedline.plan.read import Read
from feedline.runtime.pools import OrderedMap, Task
from feedline.runtime.progress import counting
from feedline.runtime.run import Run, RunOptions
from feedline.scan import running
from feedline.sources.files import Files
from feedline.sources.index.file import LAYOUT_ORDER, IndexCounts
from feedline.sources.streamed.byte_ranges import LARGE_DECODERS
from feedline.sources.streamed.chunks import Parser
from feedline.sources.streamed.source import StreamedFiles
from feedline.sources.tables.reader import read_layouts
from feedline.sources.tables.schemas import with_index_note_only

_LEAST_SPACING, _USUAL_SPACING = 4 << 10, 128 << 10
_FEW_ENTRIES, _MOST_ENTRIES = 1 << 12, 1 << 22
_TASK_BYTES, _TASK_FILES = 16 << 20, 64
_CHUNK_BYTES = 1 << 20
_TABLE_TAIL = 64 << 10
"""Only the end of a table has a checksum, so that building an index reads only its footer."""
_OPEN_FILE_BYTES, _LARGE_DECODER_BYTES = 1 << 20, 8 << 20
"""About what a compressed file holds between its blocks."""
_SPARSE = 8
"""In a compressed file, entry points are this many times rarer: they only save parsing."""
_KEPT_REASONS = 1000


class ScanResult(NamedTuple):
    """The fields of an `Index` that the pass finds."""

    spacing: int
    heads: list[Any]
    columns: dict[str, tuple[float, bool]]
    reasons: list[str]
    counts: IndexCounts


class _ScanRange(NamedTuple):
    """The records of a file that start within `start:stop`."""

    number: int
    file: File
    start: int
    stop: int
    parser: Parser | None


@dataclass
class _Scanned:
    """What was found in one range, or in all ranges of a file so far."""

    head: Any = None
    resident: int = 0
    rows: int = 0
    nbytes: int = 0
    """Decoded, up to the end of the range."""
    entries: list[tuple[int, int]] = field(default_factory=list)
    """The offset of each entry point, and the rows before it."""
    least_rows: Sequence[int] = ()
    ranges: list[tuple[int, int]] = field(default_factory=list)
    """The length and the checksum of each."""
    bad: list[tuple[int, int, str]] = field(default_factory=list)
    """The offset of each, the rows before it, and the reason."""

    def extend(self, more: "_Scanned") -> None:
        self.entries += [(offset, self.rows + rows) for offset, rows in more.entries]
        self.bad += [(offset, self.rows + rows, reason) for offset, rows, reason in more.bad]
        self.ranges += more.ranges
        self.head, self.resident, self.nbytes = more.head, more.resident, more.nbytes
        self.rows, self.least_rows = self.rows + more.rows, more.least_rows


def scan_files(
    source: Files, reader: Format | None, policy: ErrorPolicy, options: RunOptions
) -> ScanResult:
    total = source.stored_bytes
    spacing = min(max(total // _FEW_ENTRIES, _LEAST_SPACING), _USUAL_SPACING)
    spacing = max(spacing, total // _MOST_ENTRIES)
    columns = {name: array("q") for name in IndexCounts._fields}
    heads: dict[str, int] = {"null": 0}
    reasons: list[str] = []
    with running(Read(source), options) as run, counting("index", 0, total, "bytes") as advance:
        run.metrics.origins.register(source)
        whole = _Scanned()
        for part, scanned in _scanned(run, source, reader, policy, spacing) if reader else ():
            for offset, _, reason in scanned.bad:
                place = (source.first_file + part.number, offset)
                if error := run.report(RowError(0, place, "read", reason, policy)):
                    raise error
            whole.extend(scanned)
            advance(part.stop - part.start)
            if part.stop == part.file.size:
                _append(columns, whole, heads.setdefault(json.dumps(whole.head), len(heads)))
                reasons += [each[2] for each in whole.bad[: _KEPT_REASONS - len(reasons)]]
                whole = _Scanned()
    counts = IndexCounts(*(np.frombuffer(each, np.int64) for each in columns.values()))
    measured = {}
    if isinstance(reader, TableFormat) and counts.total.any():
        first = source.files[int(np.argmax(counts.total > 0))]
        measured = _measure_columns(reader, source.kind, first)
    return ScanResult(spacing, list(map(json.loads, heads)), measured, reasons, counts)


def _measure_columns(reader: TableFormat, kind: str, file: File) -> dict[str, tuple[float, bool]]:
    (layout,) = read_layouts(reader, kind, LAYOUT_ORDER, [file])
    number, nullable = int(np.argmax(layout.rows)), reader.nullable(layout)
    nbytes, total = partial(reader.projected_bytes, layout, number), max(1, layout.nbytes[number])
    return {
        name: ((nbytes([name]) - nbytes([])) / total, name in nullable)
        for name in layout.schema.names
    }


def _append(columns: dict[str, "array[int]"], file: _Scanned, head: int) -> None:
    """Add one file's values to the arrays of `IndexCounts`."""
    ends = [*file.entries[1:], (file.nbytes, file.rows)][: len(file.entries)]
    spans = list(zip([(0, 0), *ends], ends, strict=False))
    values = {
        "head": [head],
        "resident": [file.resident],
        "total": [file.rows],
        "entries": [len(spans)],
        "nbytes": [end[0] - start[0] for start, end in spans],
        "rows": [end[1] - start[1] for start, end in spans],
        "least_rows": file.least_rows or [0] * len(spans),
        "ranges": [len(file.ranges)],
        "lengths": [length for length, _ in file.ranges],
        "checksums": [value for _, value in file.ranges],
        "bad": [len(file.bad)],
        "bad_offset": [each[0] for each in file.bad],
        "bad_row": [each[1] for each in file.bad],
    }
    for name, column in columns.items():
        column.extend(values[name])


def _scanned(
    run: Run, source: Files, reader: Format, policy: ErrorPolicy, spacing: int
) -> Iterator[tuple[_ScanRange, _Scanned]]:
    scan: Callable[[_ScanRange], _Scanned]
    if isinstance(reader, TableFormat):
        scan = partial(_scan_table, reader, source.kind)
    else:
        scan = partial(_scan_records, reader, spacing, policy.on_error == "raise")

    def work(ranges: list[_ScanRange]) -> list[tuple[_ScanRange, _Scanned]]:
        return list(zip(ranges, run.workers.compute(_scan_all, (scan,), ranges), strict=True))

    tasks = (Task(partial(work, each)) for each in _in_tasks(_ranges(source, reader, spacing)))
    at_once = 4 * max(1, run.workers.count)
    submit = partial(run.submit, io_bound=source.remote)
    with closing(OrderedMap(submit, tasks, lambda count, _: count < at_once)) as results:
        for result in results:
            yield from result


def _ranges(source: Files, reader: Format, spacing: int) -> Iterator[_ScanRange]:
    """A file is cut at multiples of `spacing`, so its entry points are those of a single pass."""
    size, divided = max(1, _TASK_BYTES // spacing) * spacing, set()
    if isinstance(reader, StreamedFormat) and reader.splittable:
        large = [file for file in source.files if file.size > size and not is_sequential(file)]
        divided = set(compress(large, for_each(reader.can_split, large)))
    for number, file in enumerate(source.files):
        parser = None
        if isinstance(source, StreamedFiles):
            parser = source.parser(number, frozenset(), 0)
        cuts = range(size, file.size, size) if file in divided else ()
        for start, stop in pairwise([0, *cuts, file.size]):
            yield _ScanRange(number, file, start, stop, parser)


def _in_tasks(ranges: Iterator[_ScanRange]) -> Iterator[list[_ScanRange]]:
    """Group the ranges, so that small files share a task."""
    task: list[_ScanRange] = []
    nbytes = 0
    for each in ranges:
        size = each.stop - each.start if each.parser else _TABLE_TAIL
        if task and (nbytes + size > _TASK_BYTES or len(task) == _TASK_FILES):
            yield task
            task, nbytes = [], 0
        task.append(each)
        nbytes += size
    yield task


def _scan_all(
    fixed: tuple[Callable[[_ScanRange], _Scanned]], ranges: Sequence[_ScanRange]
) -> list[_Scanned]:
    (scan,) = fixed
    return together(scan, ranges) if ranges[0].file.store.remote else list(map(scan, ranges))


def _scan_table(reader: TableFormat, kind: str, part: _ScanRange) -> _Scanned:
    file = part.file
    (layout,) = read_layouts(reader, kind, LAYOUT_ORDER, [file])
    schema = base64.b64encode(with_index_note_only(layout.schema).serialize()).decode()
    tail = file.read(max(0, file.size - _TABLE_TAIL), file.size)
    nbytes, rows = (list(accumulate(each, initial=0)) for each in (layout.nbytes, layout.rows))
    entries = list(zip(nbytes[:-1], rows[:-1], strict=True))
    ranges = [(len(tail), checksum(tail))] if tail else []
    least = layout.least_rows
    return _Scanned(schema, layout.resident, rows[-1], nbytes[-1], entries, least, ranges)


def _scan_records(
    reader: StreamedFormat, spacing: int, stop_at_bad: bool, part: _ScanRange
) -> _Scanned:
    """An entry point is the first good record that starts in each stretch of `spacing` bytes."""
    _, file, start, stop, parser = part
    assert parser is not None
    found, last = _Scanned(nbytes=stop), -1
    if not file.size:
        return found
    with closing(Recorder(file, start)) as recorder:
        if file.size > spacing and not is_sequential(file):
            found.head = reader.head(recorder.file)
        fragment = Fragment(recorder.file, start, stop if stop < file.size else None)
        for chunk in reader.chunks(fragment, repeat(_CHUNK_BYTES), parser.columns):
            extent = parser(chunk)[1]
            offsets = extent.offsets
            for offset, reason in sorted(extent.bad):
                found.bad.append((offset, found.rows + int(offsets.searchsorted(offset)), reason))
            if found.bad and stop_at_bad:
                return found
            stretches = np.append(last, offsets) // (spacing * (1 if found.head else _SPARSE))
            for row in np.flatnonzero(np.diff(stretches)).tolist():
                if found.head and (start or found.entries):  # The first range has the head too.
                    recorder.cut(int(offsets[row]))
                found.entries.append((int(offsets[row]), found.rows + row))
            if found.head is None:
                recorder.cut_every(spacing)
            found.rows, last = found.rows + len(offsets), int(offsets.max(initial=last))
        if found.head is None:
            recorder.cut_every(spacing)
        recorder.cut(stop)
    found.ranges = recorder.ranges
    if found.head is None and found.rows:
        found.nbytes = max(file.size, 1 + last * found.rows // max(1, found.rows - 1))
    held = _LARGE_DECODER_BYTES if file.path.endswith(LARGE_DECODERS) else _OPEN_FILE_BYTES
    found.resident = spacing if found.head else min(found.nbytes, held)
    return found
