"""CSV and TSV.

Each column's type is inferred once, from the start of a few files, so that it never depends on
where a block ends. A later cell that does not fit is an error, not a silent change.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.schema import ColumnNames, Projection
from feedline.io.formats.base import Chunk, Fragment, Options, Parsed
from feedline.io.formats.csv_header import Header, read_header
from feedline.io.formats.csv_records import after_last_record, find_records
from feedline.io.formats.csv_types import CellType, convert, infer
from feedline.io.formats.cursor import PerFile
from feedline.io.formats.encoding import NOT_UTF8, TextStream
from feedline.io.formats.records import Head, TextFormat, arrow_source, undecodable
from feedline.io.stores.file import File

_SAMPLE_BYTES = 1 << 20


class Csv(TextFormat):
    same_columns = True

    def __init__(self, options: Options, usual: str = ",") -> None:
        super().__init__(options)
        self.splittable = not options.multiline
        self._usual = usual
        self._selected: ColumnNames = None
        self._further = PerFile[dict[str, CellType]](1024)
        self._types = {
            name: CellType(arrow, options.decimal or ".", bool(options.decimal), inferred=False)
            for name, arrow in options.types.items()
        }

    def learn(self, sample: Sequence[File], files: Sequence[File], selected: ColumnNames) -> None:
        self._selected = selected
        self._types = self._infer(sample, _SAMPLE_BYTES // len(sample)) | self._types

    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        head, chunks = self.cut(fragment, sizes)
        header, types = head.details, self._types
        for offset, data in chunks:
            if not types.keys() >= set(header.names):
                types = self._further.get(fragment.file, self._infer_further) | types
            yield partial(_parse, offset, data, header, types, self.options)

    def read_head(self, text: TextStream) -> Head:
        header = read_header(text, self.options, self._usual)
        return Head(text.direct, header.first, not self.options.multiline, header)

    def head_from_json(self, head: Any) -> Head:
        *common, (delimiter, names, *rest) = head
        return Head._make([*common, Header(delimiter, tuple(names), *rest)])

    def after_last_record(self, data: bytes, head: Head) -> int:
        if head.by_line or not head.details.quotes:
            return super().after_last_record(data, head)
        return after_last_record(data, head.details.delimiter)

    def _infer_further(self, file: File) -> dict[str, CellType]:
        """The types of the columns that this file has, and the sample lacks."""
        return self._infer([file], _SAMPLE_BYTES)

    def _infer(self, files: Sequence[File], size: int) -> dict[str, CellType]:
        samples: dict[str, list[pa.Array]] = {}
        delimiter = self._usual
        for file in files:
            head, chunks = self.cut(Fragment(file), repeat(size))
            header = head.details
            # The second chunk is the last line, if the file is small and lacks a final break.
            for _, (offset, data) in zip(range(2), chunks, strict=False):
                delimiter = header.delimiter
                cells = _split(offset, data, header, self.options).data
                for name in header.names:
                    samples.setdefault(name, []).append(cells[name])
        columns = {name: pa.concat_arrays(cells) for name, cells in samples.items()}
        new = [name for name in columns if name not in self._types]
        # A column that is left out stays text, so that nothing in it can spoil a row.
        kept = set(new).intersection(self._selected or new)
        inferred = infer(columns, kept, delimiter, self.options.decimal)
        return dict.fromkeys(new, CellType(pa.string())) | inferred


def _split(offset: int, data: bytes, header: Header, options: Options) -> Parsed:
    """The records as columns of text. Arrow only ever sees records that are valid."""
    from pyarrow import csv  # `pyarrow.csv` may be unbound while another thread imports it.

    names = [*header.names, *(f"\0{n}" for n in range(header.padding))]
    width = len(names)
    bounds, fields, blank, broken = find_records(
        data, header.delimiter, quotes=header.quotes, multiline=options.multiline
    )
    row_errors = {
        record: f"the header has {width} fields, but this row has {fields[record]}"
        for record in np.flatnonzero((fields != width) & ~blank).tolist()
    }
    row_errors.update(dict.fromkeys(undecodable(data, bounds), NOT_UTF8))
    row_errors.update(broken)
    good = ~blank
    good[list(row_errors)] = False
    if not good.all():
        data = np.frombuffer(data, np.uint8)[np.repeat(good, np.diff(bounds))].tobytes()

    cells = [pa.array([], pa.string())] * width
    if data:
        table = csv.read_csv(
            # Arrow would take a first cell's U+FEFF for a byte-order mark.
            arrow_source(data, b"\n"),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=names),
            csv.ParseOptions(
                delimiter=header.delimiter,
                quote_char='"' if header.quotes else False,
                newlines_in_values=True,
            ),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
        cells = table.combine_chunks().to_batches()[0].columns
    columns = dict(zip(header.names, cells, strict=False))
    for name in header.names[1:] if header.spaced else ():
        columns[name] = pc.ascii_ltrim(columns[name], " ")
    bad = [(offset + int(bounds[record]), reason) for record, reason in row_errors.items()]
    strays = {
        row: f"field {field + 1} is filled, but the header gives it no name"
        for field in range(len(header.names), width)
        for row in np.flatnonzero(pc.not_equal(pc.ascii_trim_whitespace(cells[field]), "")).tolist()
    }
    return Parsed(columns, offset + bounds[:-1][good], bad).without(strays)


def _parse(
    offset: int, data: bytes, header: Header, types: Mapping[str, CellType], options: Options
) -> Parsed:
    cells, offsets, bad = _split(offset, data, header, options)
    arrays, invalid = convert(cells, types)
    parsed = Parsed(pa.RecordBatch.from_arrays(arrays, header.names), offsets, bad)
    return parsed.without(invalid)
