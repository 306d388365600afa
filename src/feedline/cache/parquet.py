"""`write_parquet`: a pipeline's rows as files that any tool reads."""

import os
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from feedline.cache.fingerprint import OpaqueError
from feedline.cache.journal import Journal, local_folder, locked, reporting_disk_errors
from feedline.cache.writer import WriteJob, row_sizes
from feedline.data import column
from feedline.data.column import ABSENT, Column
from feedline.data.inference import REFUSALS
from feedline.data.refs import RowRefs
from feedline.errors import ArgumentError, DataError, check_choice, check_columns, listed
from feedline.io.formats.types import cast, declared_types
from feedline.io.stores.local import write_atomically
from feedline.plan.logical import Op
from feedline.plan.read import sources_of
from feedline.runtime.gather import join
from feedline.sources.files import Files
from feedline.sources.objects.values import owned

SUCCESS = "_SUCCESS"
_NO_ROWS = "part-000000.parquet"
"""Readers refuse a folder without a file."""
_COMPRESSIONS = ("zstd", "snappy", "gzip", "lz4", "brotli", "none")
_ROW_GROUP_BYTES = 8 << 20
"""Small enough that a shuffle finds several fragments in each file."""
_REMEDY = "Convert it with map, or leave it out with select."


def write_parquet(
    job: WriteJob,
    folder: object,
    types: Mapping[str, Any] | None,
    compression: str,
    overwrite: bool,
) -> list[Path]:
    home, declared = local_folder("write_parquet", folder), declared_types(types)
    check_choice("compression", compression, _COMPRESSIONS)
    check_columns("write_parquet", declared, job.op.columns)
    _refuse_own_source(job.op, home)
    settings = (job.part_bytes, declared, compression)
    doubt = "The pipeline, its data or the arguments differ"
    try:
        fingerprints = job.fingerprints(*settings)
    except OpaqueError as error:
        fingerprints = [uuid.uuid4().hex]
        doubt = f"Without key=, there is no telling whether the rows are the same: {error}"

    with reporting_disk_errors("write_parquet", home):
        _refuse_foreign_files(home)
        with locked(home):
            journal = Journal.read(home)
            found = journal and journal.fingerprint
            same = found in fingerprints or (found and found == job.format1_fingerprint(*settings))
            if journal and journal.parts and not same and not overwrite:
                raise ArgumentError(
                    f"write_parquet: {home} holds the output of another run. {doubt}. "
                    "Pass overwrite=True to replace it, or choose another folder."
                )
            if journal is None or not same or (overwrite and journal.complete):
                journal = job.new_journal(home, fingerprints[0])
            job.log_state(journal)
            if not journal.complete:
                (home / SUCCESS).unlink(missing_ok=True)
                job.finish(journal, ".parquet", partial(_write, declared, compression))
            if not journal.rows:
                write_atomically(home / _NO_ROWS, partial(_write_no_rows, job.op, declared))
            (home / SUCCESS).touch()
    return [home / part.name for part in journal.parts if part.rows]


def _refuse_own_source(op: Op, folder: Path) -> None:
    sources = [each for each in sources_of(op) if isinstance(each, Files)]
    read = {os.path.dirname(file.path) for source in sources for file in source.files}
    if os.path.realpath(folder) in map(os.path.realpath, read):
        raise ArgumentError(
            f"write_parquet: the pipeline reads from {folder}, so writing there would destroy or "
            "double its rows. Choose another folder."
        )


def _refuse_foreign_files(folder: Path) -> None:
    """They would be read as part of the output, and are not ours to delete."""
    names = [path.name for path in folder.glob("*") if not path.name.startswith(("_", "."))]
    if names and Journal.read(folder) is None:
        raise ArgumentError(
            f"write_parquet: {folder} already holds {listed(sorted(names), 3)}, which it did not "
            "write. Choose an empty folder."
        )


def _write(
    types: Mapping[str, pa.DataType], compression: str, rows: RowRefs, file: IO[bytes]
) -> None:
    import pyarrow.parquet as pq

    block = join(rows)
    columns = block.present()
    for name in types:
        columns.setdefault(name, pa.nulls(len(rows)))
    if not columns:
        raise DataError("write_parquet: the rows have no columns, and Parquet cannot hold that.")
    table = pa.table({name: _array(name, v, types.get(name)) for name, v in columns.items()})
    # Not by `table.nbytes`, which depends on how the blocks were cut.
    group_rows = max(1, len(table) * _ROW_GROUP_BYTES // int(row_sizes(block).sum()))
    try:
        pq.write_table(table, file, group_rows, compression=compression, write_page_checksum=True)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DataError(
            f"write_parquet: Parquet cannot hold a column ({error}). {_REMEDY}"
        ) from error


def _write_no_rows(op: Op, types: Mapping[str, pa.DataType], file: IO[bytes]) -> None:
    """With no column if a function decides them, since a reader would take a few for all."""
    import pyarrow.parquet as pq

    known = {name: each.arrow for name, each in op.properties.schema.types.items() if not each.hint}
    fields = [
        pa.field(name, (known | dict(types)).get(name, pa.null())) for name in op.columns or ()
    ]
    try:
        pq.write_table(pa.schema(fields).empty_table(), sink := pa.BufferOutputStream())
    except pa.ArrowException:  # Such as a struct without fields, which a sample of JSON may show.
        untyped = pa.schema([(field.name, types.get(field.name, pa.null())) for field in fields])
        pq.write_table(untyped.empty_table(), sink := pa.BufferOutputStream())
    file.write(sink.getvalue())


def _array(name: str, values: Column, declared: "pa.DataType | None") -> pa.Array:
    try:
        array = _from_objects(values) if isinstance(values, list) else column.to_arrow(values)
        return array if declared is None else array.cast(declared)
    except REFUSALS as error:
        if declared is not None and isinstance(values, list):
            array, invalid = cast(name, values, declared)  # Each value by itself.
            if not invalid:
                return array
        wanted = "one Parquet type" if declared is None else str(declared)
        raise DataError(
            f"write_parquet: the values of column {name!r} do not fit {wanted} "
            f"({str(error).strip():.200}). {_REMEDY}"
        ) from error


def _from_objects(cells: list[Any]) -> pa.Array:
    cells = [None if c is ABSENT else owned(c) if hasattr(c, "detach") else c for c in cells]
    present = [cell for cell in cells if cell is not None]
    kinds = {(c.dtype, c.ndim) if isinstance(c, np.ndarray) else None for c in present}
    if len(kinds) == 1 and (kind := kinds.pop()) and kind[0].kind in "biuf" and kind[1] > 1:
        missing = np.array([cell is None for cell in cells])
        return _nested(present).take(pa.array(np.cumsum(~missing) - 1, mask=missing))
    return column.to_arrow(cells)


def _nested(arrays: list[Any]) -> pa.Array:
    """Arrays of any shapes as lists of lists, in their own type of number."""
    shapes = np.array([array.shape for array in arrays])
    nested = pa.array(np.concatenate([array.reshape(-1) for array in arrays]))
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        nested = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), nested)
    return nested
