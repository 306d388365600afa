"""Parquet. A fragment is a row group, decoded a little at a time, in the columns needed."""

from collections.abc import Collection, Hashable, Iterator
from typing import Any

import pyarrow as pa

from feedline.io.formats.base import TableFormat, TableLayout
from feedline.io.stores.file import File
from feedline.order.spec import OrderSpec

_FOOTER_GUESS = 64 << 10
_READ_BUFFER = 256 << 10
_ROWS_A_NULL = 1024
"""With fewer nulls than one in this many rows, the other rows stay plain numbers."""
_INT96_UNIT = "us"
"""Spark's old timestamps. In nanoseconds, those outside 1677 to 2262 wrap around silently."""


class Parquet(TableFormat):
    def layout(self, file: File, order: OrderSpec) -> TableLayout:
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
        width = sum(_least_width(kind, order) for kind in footer.schema_arrow.types)
        repeated = _repeated_width(groups[0], order) if groups else 0
        nbytes = [
            max(group.total_byte_size, group.num_rows * width) + group.num_rows * repeated
            for group in groups
        ]
        resident = min(max(nbytes, default=0), metadata.num_columns * order.parquet_column_bytes)
        rows = [group.num_rows for group in groups]
        return TableLayout(footer.schema_arrow, rows, nbytes, resident, metadata)

    def layout_key(self, order: OrderSpec) -> Hashable:
        return tuple(value for name, value in vars(order).items() if name.startswith("parquet"))

    def nullable(self, layout: TableLayout) -> Collection[str]:
        group = layout.details.row_group(next(n for n, rows in enumerate(layout.rows) if rows))
        return {
            chunk.path_in_schema
            for chunk in map(group.column, range(group.num_columns))
            if (stated := chunk.statistics)
            and (stated.null_count or 0) * _ROWS_A_NULL >= group.num_rows
        }

    def projected_bytes(self, layout: TableLayout, fragment: int, columns: Collection[str]) -> int:
        if len(columns) == len(layout.schema):
            return layout.nbytes[fragment]
        group = layout.details.row_group(fragment)
        own = sum(chunk.total_uncompressed_size for chunk in _chunks(group, columns))
        return int(layout.nbytes[fragment] - max(0, group.total_byte_size - own))

    def batches(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        import pyarrow.parquet as pq

        metadata = layout.details
        ranges = _ranges(metadata.row_group(fragment), columns)
        with file.store.table_source(file, ranges) as source:
            whole = rows >= layout.rows[fragment]
            reader = pq.ParquetFile(
                source,
                metadata=metadata,
                buffer_size=0 if whole else _READ_BUFFER,
                pre_buffer=False,
                coerce_int96_timestamp_unit=_INT96_UNIT,
                page_checksum_verification=True,
            )
            for batch in reader.iter_batches(rows, [fragment], list(columns), use_threads=False):
                batch.validate(full=True)  # The reader takes any bytes for UTF-8.
                yield batch


def _least_width(arrow_type: pa.DataType, order: OrderSpec) -> int:
    try:
        return int(arrow_type.bit_width // 8)
    except ValueError:
        return order.parquet_offset_bytes


def _repeated_width(group: Any, order: OrderSpec) -> int:
    """The bytes a row of long strings that are stored once and repeated, such as a prompt."""
    width = 0
    for chunk in map(group.column, range(group.num_columns)):
        statistics = chunk.physical_type == "BYTE_ARRAY" and chunk.statistics
        if not statistics or not chunk.has_dictionary_page:
            continue
        length = order.parquet_longest_statistic
        if statistics.has_min_max:
            length = min(len(statistics.min_raw), len(statistics.max_raw))
        decoded = length * statistics.num_values
        repeats = decoded > order.parquet_repetition * chunk.total_uncompressed_size
        if length >= order.parquet_long_string and repeats:
            width += decoded // max(1, group.num_rows)
    return width


def _chunks(group: Any, columns: Collection[str]) -> list[Any]:
    """The column chunks of a row group that hold `columns`."""
    prefixes = tuple(f"{name}." for name in columns)
    chunks = map(group.column, range(group.num_columns))
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]


def _ranges(group: Any, columns: Collection[str]) -> list[tuple[int, int]]:
    ranges = []
    for chunk in _chunks(group, columns):
        start = chunk.data_page_offset
        if chunk.dictionary_page_offset:
            start = min(start or chunk.dictionary_page_offset, chunk.dictionary_page_offset)
        ranges.append((start, start + chunk.total_compressed_size))
    return ranges
