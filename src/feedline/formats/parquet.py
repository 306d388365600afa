"""Parquet. A piece is a row group, decoded a little at a time, and only in the columns needed."""

from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa

from feedline.formats.base import Layout, TableFormat
from feedline.storage.file import File

_FOOTER_GUESS = 64 << 10
_READ_BUFFER = 256 << 10
_RESIDENT_PER_COLUMN = 2 << 20
"""A data page and a dictionary, at the sizes that most writers give them."""
_LONG_STRING, _LONGEST_STATISTIC = 64, 4096
"""Writers leave out a minimum or a maximum that is longer than the second."""
_INT96_UNIT = "us"
"""Spark's old timestamps. In nanoseconds, those outside 1677 to 2262 wrap around silently."""


class Parquet(TableFormat):
    def layout(self, file: File) -> Layout:
        import pyarrow.parquet as pq

        tail = file.read(max(0, file.size - _FOOTER_GUESS), file.size)
        if tail[-4:] != b"PAR1":
            raise ValueError("it does not end as Parquet does, so it is cut short or is no Parquet")
        missing = int.from_bytes(tail[-8:-4], "little") + 8 - len(tail)
        if 0 < missing <= file.size - len(tail):
            tail = file.read(file.size - len(tail) - missing, file.size - len(tail)) + tail
        footer = pq.ParquetFile(pa.BufferReader(tail), coerce_int96_timestamp_unit=_INT96_UNIT)
        metadata = footer.metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        # Stored sizes miss what dictionaries and run lengths save, so never go below the widths.
        width = sum(map(_least_width, footer.schema_arrow.types))
        repeated = _repeated_width(groups[0]) if groups else 0
        nbytes = [
            max(group.total_byte_size, group.num_rows * width) + group.num_rows * repeated
            for group in groups
        ]
        resident = min(max(nbytes, default=0), metadata.num_columns * _RESIDENT_PER_COLUMN)
        rows = [group.num_rows for group in groups]
        return Layout(footer.schema_arrow, rows, nbytes, resident, metadata)

    def batches(
        self, file: File, layout: Layout, piece: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        import pyarrow.parquet as pq

        metadata = layout.details
        ranges = _ranges(metadata.row_group(piece), columns) if file.store.remote else []
        with file.store.table_source(file, ranges) as source:
            whole = rows >= layout.rows[piece]
            reader = pq.ParquetFile(
                source,
                metadata=metadata,
                buffer_size=0 if whole else _READ_BUFFER,
                pre_buffer=False,
                coerce_int96_timestamp_unit=_INT96_UNIT,
                page_checksum_verification=True,
            )
            for batch in reader.iter_batches(rows, [piece], list(columns), use_threads=False):
                batch.validate(full=True)  # The reader takes any bytes for UTF-8.
                yield batch


def _least_width(arrow_type: pa.DataType) -> int:
    try:
        return int(arrow_type.bit_width // 8)
    except ValueError:
        return 4  # An offset.


def _repeated_width(group: Any) -> int:
    """The bytes a row of long strings that are stored once and repeated, such as a prompt."""
    width = 0
    for chunk in map(group.column, range(group.num_columns)):
        statistics = chunk.physical_type == "BYTE_ARRAY" and chunk.statistics
        if not statistics or not chunk.has_dictionary_page:
            continue
        length = _LONGEST_STATISTIC
        if statistics.has_min_max:
            length = min(len(statistics.min_raw), len(statistics.max_raw))
        decoded = length * statistics.num_values
        if length >= _LONG_STRING and decoded > 4 * chunk.total_uncompressed_size:
            width += decoded // max(1, group.num_rows)
    return width


def _ranges(group: Any, columns: Collection[str]) -> list[tuple[int, int]]:
    """The bytes of a row group that hold `columns`."""
    prefixes = tuple(f"{name}." for name in columns)
    ranges = []
    for chunk in map(group.column, range(group.num_columns)):
        if f"{chunk.path_in_schema}.".startswith(prefixes):
            start = chunk.data_page_offset
            if chunk.dictionary_page_offset:
                start = min(start or chunk.dictionary_page_offset, chunk.dictionary_page_offset)
            ranges.append((start, start + chunk.total_compressed_size))
    return ranges
