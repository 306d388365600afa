"""CSV and TSV.

Each column's type is inferred once, from the start of a few files, so that it never depends on
where a block ends. A later cell that does not fit is an error, not a silent change.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.schema import ColumnNames, Projection
from feedline.errors import warn
from feedline.io.formats.base import Chunk, Fragment, Options, Parsed
from feedline.io.formats.csv_doubts import (
    CsvSample,
    Doubt,
    doubt_of_empty_rows,
    doubt_of_quotes,
    doubts_of_rows,
)
from feedline.io.formats.csv_header import CsvHeader, quoting_of, read_header
from feedline.io.formats.csv_records import (
    SPARK_REMEDY,
    CsvRecords,
    after_last_record,
    find_records,
    with_doubled_quotes,
)
from feedline.io.formats.csv_types import CellType, convert, infer
from feedline.io.formats.cursor import PerFile
from feedline.io.formats.encoding import NOT_UTF8, TextStream
from feedline.io.formats.records import TextFormat, TextHead, arrow_source, undecodable
from feedline.io.stores.file import File

_SAMPLE_BYTES = 1 << 20


class Csv(TextFormat):
    same_columns = True

    def __init__(self, options: Options, usual: str = ",") -> None:
        super().__init__(options)
        # Which rows are the footer only shows on reading to the end.
        self.splittable = not options.multiline and not options.footer
        self._doubted: set[str] = set()
        self._usual = usual
        self._selected: ColumnNames = None
        self._further = PerFile[dict[str, CellType]](1024)
        self._types = {
            name: CellType(arrow, options.decimal or ".", bool(options.decimal), inferred=False)
            for name, arrow in options.types.items()
        }

    def learn(self, sample: Sequence[File], files: Sequence[File], selected: ColumnNames) -> None:
        self._selected = selected
        sampled = [self._sample(file, _SAMPLE_BYTES // len(sample)) for file in sample]
        doubts = list(doubts_of_rows(sampled, self.options))
        if self._selected is not None:  # Then the index is either asked for or left out.
            doubts = [doubt for doubt in doubts if doubt.kind != "index"]
        self._warn(doubts)
        explained = {name for doubt in doubts for name in doubt.columns}
        self._types = self._infer(sampled, explained) | self._types

    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        head, chunks = self.cut(fragment, sizes)
        header, types = head.details, self._types
        for offset, data in chunks:
            if not types.keys() >= set(_kept(header, self.options)):
                types = self._further.get(fragment.file, self._infer_further) | types
            yield partial(_parse, offset, data, header, types, self.options)

    def cut(
        self, fragment: Fragment, sizes: Iterator[int]
    ) -> tuple[TextHead, Iterator[tuple[int, bytes]]]:
        head, chunks = super().cut(fragment, sizes)
        if self.options.footer and not (fragment.exact and fragment.stop is not None):
            chunks = _without_footer(chunks, head.details, self.options)
        if self.options.quote is None and self.options.escape is None:
            chunks = map(partial(self._check_quotes, fragment.file, head.details), chunks)
        if self.options.nulls is None:
            chunks = self._check_empty_rows(fragment.file, head.details, chunks)
        return head, chunks

    def read_head(self, text: TextStream) -> TextHead:
        header = read_header(text, self.options, self._usual)
        return TextHead(text.direct, header.first, self.splittable, header)

    def head_from_json(self, head: Any) -> TextHead:
        *common, (delimiter, names, *rest) = head
        return TextHead._make([*common, CsvHeader(delimiter, tuple(names), *rest)])

    def after_last_record(self, data: bytes, head: TextHead) -> int:
        if not self.options.multiline:
            return super().after_last_record(data, head)
        header = head.details
        return after_last_record(data, header.delimiter, quoting_of(self.options, header.quotes))

    def _check_quotes(
        self, file: File, header: CsvHeader, chunk: tuple[int, bytes]
    ) -> tuple[int, bytes]:
        """Warn of odd quoting here, since a warning from a parsing process may reach nobody."""
        if "quotes" not in self._doubted and b'"' in chunk[1]:
            doubt = doubt_of_quotes(file.path, chunk[1], header, multiline=self.options.multiline)
            self._warn([doubt] if doubt else [])
        return chunk

    def _check_empty_rows(
        self, file: File, header: CsvHeader, chunks: Iterator[tuple[int, bytes]]
    ) -> Iterator[tuple[int, bytes]]:
        """Pass the chunks on, and warn if a row of empty cells stands above a filled one."""
        width, seen = len(header.names) + header.padding, False
        empty = re.escape(header.delimiter * (width - 1)).encode() + rb"\r?\n"
        for offset, data in chunks:
            if "empty rows" not in self._doubted and (
                seen or re.match(empty, data) or re.search(b"\n" + empty, data)
            ):
                _, fields, blank, _ = _records(data, header, self.options)
                below = np.logical_or.accumulate(np.append(seen, blank & (fields == width)))
                self._warn([doubt_of_empty_rows(file.path)] if (below[1:] & ~blank).any() else [])
                seen = bool(below[-1])
            yield offset, data

    def _warn(self, doubts: Iterable[Doubt]) -> None:
        """Warn once of each kind, since the remedy holds for all files."""
        for doubt in doubts:
            if doubt.kind not in self._doubted:
                warn(doubt.message)
                self._doubted.add(doubt.kind)

    def _infer_further(self, file: File) -> dict[str, CellType]:
        """The types of the columns that this file has, and the sample lacks."""
        return self._infer([self._sample(file, _SAMPLE_BYTES)], ())

    def _sample(self, file: File, size: int) -> CsvSample:
        head, chunks = self.cut(Fragment(file), repeat(size))
        header, parts, end = head.details, [], head.first
        # The second chunk is the last line, if the file is small and lacks a final break.
        for offset, data in islice(chunks, 2):
            parts.append(_split(offset, data, header, self.options).data)
            end = offset + len(data)
        names = _kept(header, self.options) if parts else ()
        cells = {name: pa.concat_arrays([part[name] for part in parts]) for name in names}
        whole = len(parts) < 2 or end - head.first < size or (head.direct and end == file.size)
        return CsvSample(file.path, header, cells, whole)

    def _infer(self, files: Sequence[CsvSample], explained: Collection[str]) -> dict[str, CellType]:
        samples: dict[str, list[pa.Array]] = {}
        delimiter = self._usual
        for file in files:
            for name, cells in file.cells.items():
                samples.setdefault(name, []).append(cells)
                delimiter = file.header.delimiter
        columns = {name: pa.concat_arrays(cells) for name, cells in samples.items()}
        new = [name for name in columns if name not in self._types]
        # A column that is left out stays text, so that nothing in it can spoil a row.
        kept = set(new).intersection(self._selected or new)
        inferred = infer(columns, kept, delimiter, self.options.decimal, explained)
        return dict.fromkeys(new, CellType(pa.string())) | inferred


def _kept(header: CsvHeader, options: Options) -> tuple[str, ...]:
    """The names of the columns that are read."""
    return header.names[header.unnamed :] if options.pandas_index == "drop" else header.names


def _records(data: bytes, header: CsvHeader, options: Options) -> CsvRecords:
    width = len(header.names) + header.padding
    return find_records(
        data,
        header.delimiter,
        quoting_of(options, header.quotes),
        multiline=options.multiline,
        null_fields=width if "" in (options.nulls or ()) else None,
    )


def _without_footer(
    chunks: Iterator[tuple[int, bytes]], header: CsvHeader, options: Options
) -> Iterator[tuple[int, bytes]]:
    """The last records so far are held back, and at the file's end they are the footer."""
    held, footer = b"", options.footer or 0
    for offset, data in chunks:
        start, held = offset - len(held), held + data
        records = _records(held, header, options)
        if len(starts := records.bounds[:-1][~records.blank]) > footer:
            yield start, held[: starts[-footer]]
            held = held[starts[-footer] :]


def _split(offset: int, data: bytes, header: CsvHeader, options: Options) -> Parsed:
    """The records as columns of text. Arrow only ever sees records that are valid."""
    width = len(header.names) + header.padding
    bounds, fields, blank, broken = _records(data, header, options)
    row_errors = {
        record: f"the header has {width} fields, but this row has {fields[record]}"
        for record in np.flatnonzero((fields != width) & ~blank).tolist()
    }
    row_errors |= broken
    for record in row_errors if options.quote is None and options.escape is None else ():
        row_errors[record] += _remedy(data[bounds[record] : bounds[record + 1]], header)
    row_errors |= dict.fromkeys(set(undecodable(data, bounds)) - broken.keys(), NOT_UTF8)
    good, codes = ~blank, np.frombuffer(data, np.uint8)
    good[list(row_errors)] = False
    if not good.all():
        data = codes[np.repeat(good, np.diff(bounds))].tobytes()

    cells = _cells(data, header, options)
    if width == 1 and len(cells[0]) < good.sum():  # Arrow passes over a null that is a whole line.
        empty = np.isin(codes[bounds[:-1][good]], list(b"\r\n"))
        cells = [cells[0].take(pa.array(np.cumsum(~empty) - 1, mask=empty))]
    columns = dict(zip(header.names, cells, strict=False))
    for name in header.names[1:] if header.spaced else ():
        columns[name] = pc.ascii_ltrim(columns[name], " ")
    bad = [(offset + int(bounds[record]), reason) for record, reason in row_errors.items()]
    strays = {
        row: f"field {field + 1} is filled, but the header gives it no name"
        for field in range(len(header.names), width)
        for row in pc.indices_nonzero(
            pc.not_equal(pc.ascii_trim_whitespace(cells[field]), "")
        ).to_pylist()
    }
    kept = {name: columns[name] for name in _kept(header, options)}
    return Parsed(kept, offset + bounds[:-1][good], bad).without(strays)


def _remedy(record: bytes, header: CsvHeader) -> str:
    """Advice to add to a bad record's error, if other quoting would explain it."""
    if b'\\"' in record:
        return f". {SPARK_REMEDY.removesuffix('.')}"
    opens = record.startswith(b'"') or f'{header.delimiter}"'.encode() in record
    return ". If quotation marks are plain text, pass quote=False" * (header.quotes and opens)


def _cells(data: bytes, header: CsvHeader, options: Options) -> list[pa.Array]:
    from pyarrow import csv  # `pyarrow.csv` may be unbound while another thread imports it.

    names = [*header.names, *(f"\0{n}" for n in range(header.padding))]
    if not data.lstrip(b"\r\n"):
        return [pa.array([], pa.string())] * len(names)
    quote, escape = quoting = quoting_of(options, header.quotes)
    data = with_doubled_quotes(data, header.delimiter, quoting)
    nulls = [space + null for null in options.nulls or () for space in {"", " " * header.spaced}]
    table = csv.read_csv(
        # Arrow would take a first cell's U+FEFF for a byte-order mark.
        arrow_source(data, b"\n"),
        csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=names),
        csv.ParseOptions(
            delimiter=header.delimiter,
            quote_char=quote or False,
            escape_char=escape if escape and not quote else False,
            newlines_in_values=True,
        ),
        csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=nulls,
            strings_can_be_null=bool(nulls),
            quoted_strings_can_be_null=False,
        ),
    )
    cells: list[pa.Array] = table.combine_chunks().to_batches()[0].columns
    return cells


def _parse(
    offset: int, data: bytes, header: CsvHeader, types: Mapping[str, CellType], options: Options
) -> Parsed:
    cells, offsets, bad = _split(offset, data, header, options)
    arrays, invalid = convert(cells, types)
    parsed = Parsed(pa.RecordBatch.from_arrays(arrays, list(cells)), offsets, bad)
    return parsed.without(invalid)
