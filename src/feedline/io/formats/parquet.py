"""Parquet. A fragment is a row group, decoded a little at a time, in the columns needed."""

from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.io.formats.base import FETCHED, TableFormat, TableLayout
from feedline.io.formats.parquet_footer import Footer
from feedline.io.stores.file import File
from feedline.order.spec import OrderSpec

_FOOTER_GUESS = 64 << 10
_READ_BUFFER = 256 << 10
_ROWS_A_NULL = 1024
"""With fewer nulls than one in this many rows, the other rows stay plain numbers."""
_INT96_UNIT = "us"
"""The unit for Spark's old timestamps. In nanoseconds, those outside 1677 to 2262 wrap around."""
_LARGE_FOOTER = 256 << 10


class _ParquetLayout(NamedTuple):
    footer: Footer
    nullable: Collection[str]
    columns: dict[str, int]
    savings: NDArray[np.float64]
    """For every `step`th row group, the part of its `nbytes` that is saved without each column."""
    step: int


class Parquet(TableFormat):
    def layout(self, file: File, order: OrderSpec) -> TableLayout | Callable[[], TableLayout]:
        tail = file.read(max(0, file.size - _FOOTER_GUESS), file.size)
        if tail[-4:] != b"PAR1":
            raise ValueError("it does not end as Parquet does, so it is cut short or is no Parquet")
        missing = int.from_bytes(tail[-8:-4], "little") + 8 - len(tail)
        rest = partial(_layout, file, tail, missing, order)
        return rest if missing > _LARGE_FOOTER else rest()

    def layout_key(self, order: OrderSpec) -> Hashable:
        return tuple(value for name, value in vars(order).items() if name.startswith("parquet"))

    def nullable(self, layout: TableLayout) -> Collection[str]:
        details: _ParquetLayout = layout.details
        return details.nullable

    def projected_bytes(self, layout: TableLayout, fragment: int, columns: Collection[str]) -> int:
        if len(columns) == len(layout.schema):
            return layout.nbytes[fragment]
        details: _ParquetLayout = layout.details
        savings = details.savings[fragment // details.step]
        saved = savings.sum() - savings[[details.columns[name] for name in columns]].sum()
        return int(layout.nbytes[fragment] * (1 - saved))

    def batches(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        import pyarrow.parquet as pq

        metadata = layout.details.footer.of_group(file, fragment)
        ranges = _ranges(metadata.row_group(0), columns)
        whole = rows >= layout.rows[fragment]
        with file.store.table_source(file, ranges, at_once=whole) as source:
            if whole and file.store.remote:
                yield FETCHED
            reader = pq.ParquetFile(
                source,
                metadata=metadata,
                buffer_size=0 if whole else _READ_BUFFER,
                pre_buffer=False,
                coerce_int96_timestamp_unit=_INT96_UNIT,
                page_checksum_verification=True,
            )
            for batch in reader.iter_batches(rows, [0], list(columns), use_threads=False):
                batch.validate(full=True)  # The reader takes any bytes for UTF-8.
                yield batch


def _layout(file: File, tail: bytes, missing: int, order: OrderSpec) -> TableLayout:
    """Parse the footer. The result does not refer to the parsed form, so its memory is freed."""
    import pyarrow.parquet as pq

    if 0 < missing <= file.size - len(tail):
        tail = file.read(file.size - len(tail) - missing, file.size - len(tail)) + tail
    parsed = pq.ParquetFile(pa.BufferReader(tail), coerce_int96_timestamp_unit=_INT96_UNIT)
    metadata, schema = parsed.metadata, parsed.schema_arrow
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    sizes = [(group.total_byte_size, group.num_rows) for group in groups]
    # Stored sizes miss what dictionaries and run lengths save, so never go below the widths.
    width = sum(_least_width(kind, order) for kind in schema.types)
    repeated = _repeated_width(groups[0], order) if groups else 0
    nbytes = [max(stored, rows * width) + rows * repeated for stored, rows in sizes]
    resident = min(max(nbytes, default=0), metadata.num_columns * order.parquet_column_bytes)

    columns = {name: number for number, name in enumerate(schema.names)}
    owners = [columns[path[0]] for path in parsed.reader.column_paths]
    step = max(1, -(-len(groups) * len(owners) // order.parquet_measured_chunks))
    savings = np.zeros((len(groups[::step]), len(schema)))
    for line, group, total in zip(savings, groups[::step], nbytes[::step], strict=True):
        stored = [group.column(leaf).total_uncompressed_size for leaf in range(len(owners))]
        line[:] = np.bincount(owners, stored, len(schema)) / max(1, total, sum(stored))
    footer = Footer(file, tail[-8 - int.from_bytes(tail[-8:-4], "little") : -8], sizes)
    nullable = next((_nullable(group) for group in groups if group.num_rows), ())
    details = _ParquetLayout(footer, nullable, columns, savings, step)
    return TableLayout(schema, [rows for _, rows in sizes], nbytes, resident, details)


def _nullable(group: Any) -> Collection[str]:
    return {
        chunk.path_in_schema
        for chunk in map(group.column, range(group.num_columns))
        if (stated := chunk.statistics)
        and (stated.null_count or 0) * _ROWS_A_NULL >= group.num_rows
    }


def _least_width(arrow_type: pa.DataType, order: OrderSpec) -> int:
    try:
        return int(arrow_type.bit_width // 8)
    except ValueError:
        return order.parquet_offset_bytes


def _repeated_width(group: Any, order: OrderSpec) -> int:
    """The bytes that a row gains from long strings which are stored once, such as a prompt."""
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
