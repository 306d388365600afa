"""Delta Lake. Its library reads the log, and each Parquet file that the log names is a shard."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.errors import require
from feedline.ext import File, Folder, Rows, Shard, Source

_FEATURES = frozenset(
    ["columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "typeWidening-preview"]
) | {"v2Checkpoint", "vacuumProtocolCheck"}
"""The reader features of the protocol that are supported. The last two concern only the log."""
_FEW_FILES = 128
"""With up to this many files, all footers are read at once, so that ranks can share a file."""
_COLUMN_BYTES = 2 << 20
_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 8192
"""A second limit, since values that repeat take far more memory than the footer says."""
_KEPT_FOOTERS = 64
_NO_ROWS = np.empty(0, np.int64)


class _DataFile(NamedTuple):
    """A file of the table, as the log has it."""

    name: str
    size: int
    rows: int | None
    """Including the deleted ones. None if the log does not say."""
    partition: Mapping[str, Any]
    deleted: NDArray[np.int64]
    """The rows in its deletion vector, in ascending order."""


class Delta(Source):
    """One version of a Delta Lake table, by default the latest."""

    name, version = "delta", 1

    def __init__(self, folder: Folder, revision: int | None = None) -> None:
        deltalake = require("deltalake", extra="delta", purpose='format="delta"')
        table = deltalake.DeltaTable(folder.path, revision, folder.storage_options() or None)
        if unknown := set(table.protocol().reader_features or ()) - _FEATURES:
            raise ValueError(f"the table uses {', '.join(sorted(unknown))}, which is not supported")
        self._folder, self.revision = folder, int(table.version())
        self._schema = pa.schema(table.schema().to_arrow())
        self._mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        self._data_files = _data_files(table)
        self.columns = self._schema.names
        self.buffer_bytes = len(self._schema) * _COLUMN_BYTES

    def at(self, revision: int | str) -> Self:
        return self if int(revision) == self.revision else type(self)(self._folder, int(revision))

    def whole_files(self) -> list[str] | None:
        """The table's files, if reading those as plain Parquet gives its rows."""
        plain = self._mapping == "none" and not any(len(each.deleted) for each in self._data_files)
        return [each.name for each in self._data_files] if plain else None

    def shards(self) -> Iterator[Shard]:
        files = self._folder.files(each.name for each in self._data_files)
        for each in self._data_files:
            if each.name not in files:
                raise ValueError(
                    f"version {self.revision} of the table has the file {each.name}, which is "
                    "missing. VACUUM removes the files of old versions"
                )
            if (size := files[each.name].size) != each.size:
                raise ValueError(f"{each.name} has {size:,} bytes, but the log says {each.size:,}")

        def shard(logged: _DataFile) -> Shard:
            file, rows, starts = files[logged.name], logged.rows, []
            if rows is None or len(self._data_files) <= _FEW_FILES:
                try:
                    *starts, rows = _group_edges(self._footer(file), logged)
                except (pa.ArrowException, OSError, ValueError) as error:
                    raise ValueError(f"{logged.name} is no readable Parquet ({error})") from error
            rows -= len(logged.deleted)
            live = {int(start - logged.deleted.searchsorted(start)) for start in starts}
            return Shard(logged.name, rows, logged.size, sorted(live - {rows}), (file, logged))

        with ThreadPoolExecutor(16) as pool:
            yield from list(pool.map(shard, self._data_files))

    def read(self, shard: Shard, start: int, stop: int | None, columns: list[str] | None) -> Rows:
        import pyarrow.parquet as pq

        file, logged = shard.details
        footer, fields = self._footer(file), [self._schema.field(name) for name in columns or ()]
        edges, deleted = _group_edges(footer, logged), logged.deleted
        # `start` and `stop` count the rows that are left. `low` and `high` count the file's rows.
        left_before = deleted - np.arange(len(deleted))
        low, high = (
            row + int(left_before.searchsorted(row, "right")) for row in (start, stop or 0)
        )
        stored = footer.schema.to_arrow_schema()
        names = {
            f.name: self._stored_name(f, stored) for f in fields if f.name not in logged.partition
        }
        wanted = [name for name in names.values() if name is not None]
        for group in range(np.searchsorted(edges, low, "right") - 1, np.searchsorted(edges, high)):
            metadata, at = footer.row_group(group), edges[group]
            size = _BATCH_BYTES * metadata.num_rows // max(1, metadata.total_byte_size)
            size = min(max(1, size), _BATCH_ROWS)
            with file.open_arrow(_byte_ranges(metadata, wanted)) as source:
                reader = pq.ParquetFile(
                    source,
                    metadata=footer,
                    buffer_size=256 << 10,
                    pre_buffer=False,
                    coerce_int96_timestamp_unit="us",
                    page_checksum_verification=True,
                )
                for batch in reader.iter_batches(size, [group], wanted, use_threads=False):
                    first, at = at, at + len(batch)
                    if at > low:
                        batch.validate(full=True)
                        batch = _undeleted(
                            batch, first, range(max(first, low), min(at, high)), deleted
                        )
                        yield self._conformed(batch, fields, names, logged.partition)
                    if at >= high:
                        break

    def _conformed(
        self,
        batch: pa.RecordBatch,
        fields: list[pa.Field],
        names: Mapping[str, str | None],
        partition: Mapping[str, Any],
    ) -> pa.RecordBatch:
        """A batch in the table's columns and types. A file may predate a change of those."""
        arrays = [
            self._cast(batch[name], field.type)
            if (name := names.get(field.name)) is not None
            else pa.repeat(pa.scalar(partition.get(field.name), field.type), len(batch))
            for field in fields
        ]
        return pa.RecordBatch.from_arrays(arrays, [field.name for field in fields])

    def _cast(self, array: pa.Array, target: pa.DataType) -> pa.Array:
        """Cast an array, finding the fields of its structs by their stored names at every depth."""
        if array.type == target and self._mapping == "none":
            return array
        if not target.num_fields or pa.types.is_null(array.type):
            return array.cast(target)
        if pa.types.is_struct(target):
            children = [
                pa.nulls(len(array), field.type)
                if (name := self._stored_name(field, array.type)) is None
                else self._cast(array.field(name), field.type)
                for field in target
            ]
            return pa.StructArray.from_arrays(children, fields=list(target), mask=array.is_null())
        array = pa.concat_arrays([array])  # So that its values start at its first row.
        if pa.types.is_map(target):
            pairs = [
                self._cast(array.keys, target.key_type),
                self._cast(array.items, target.item_type),
            ]
            values = pa.StructArray.from_arrays(pairs, fields=list(target.field(0).type))
        else:
            array = array.cast(pa.list_(array.type.value_field))
            values = self._cast(array.values, target.value_type)
        return pa.Array.from_buffers(target, len(array), array.buffers()[:2], children=[values])

    def _stored_name(self, field: pa.Field, stored: Any) -> str | None:
        """The name that a field has among the `stored` fields of a file, if it is there.

        With column mapping the two differ, because renaming a column rewrites no file.
        """
        said = field.metadata or {}
        if self._mapping == "id":
            wanted = said.get(b"delta.columnMapping.id")
            same = (f for f in stored if (f.metadata or {}).get(b"PARQUET:field_id") == wanted)
        else:
            physical = said.get(b"delta.columnMapping.physicalName", b"").decode()
            name = (self._mapping == "name" and physical) or field.name
            same = (f for f in stored if f.name.lower() == name.lower())
        return next((each.name for each in same), None)

    @cached_property
    def _footer(self) -> Callable[[File], Any]:
        return lru_cache(_KEPT_FOOTERS)(_footer)


def _data_files(table: Any) -> list[_DataFile]:
    actions = pa.table(table.get_add_actions())
    names = ("path", "size_bytes", "num_records", "partition", "deletion_vector")
    rows = actions.select([name for name in names if name in actions.column_names]).to_pylist()
    root, deleted = unquote(table.table_uri).rstrip("/"), {}

    def name_of(path: str) -> str:
        return unquote(path).removeprefix(f"{root}/")

    # Only late versions of the library show a file's deletion vector among the actions.
    if "deletionVectors" in (table.protocol().reader_features or ()):
        if not hasattr(table, "deletion_vectors"):
            raise ValueError("the table has deletion vectors, which need deltalake 1.7 or later")
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
            for path, kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
                gone = ~kept.values.to_numpy(zero_copy_only=False)
                deleted[name_of(path.as_py())] = np.flatnonzero(gone)
    files = []
    for row in rows:
        name = name_of(row["path"])
        own = deleted.pop(name, _NO_ROWS)
        if len(own) != (row.get("deletion_vector") or {}).get("cardinality", len(own)):
            raise ValueError(f"the deletion vector of {name} does not agree with the log")
        partition = row.get("partition") or {}
        files.append(_DataFile(name, row["size_bytes"], row.get("num_records"), partition, own))
    if deleted:
        raise ValueError(f"{min(deleted)} has a deletion vector, but is no file of the table")
    return sorted(files, key=lambda each: each.name)


def _footer(file: File) -> Any:
    import pyarrow.parquet as pq

    with file.open_arrow() as source:
        return pq.read_metadata(source)


def _group_edges(footer: Any, logged: _DataFile) -> list[int]:
    """The first row of each row group, and last the number of rows."""
    groups = map(footer.row_group, range(footer.num_row_groups))
    edges = list(accumulate((group.num_rows for group in groups), initial=0))
    if logged.rows not in (None, edges[-1]):
        raise ValueError(f"it has {edges[-1]:,} rows, but the log says {logged.rows:,}")
    return edges


def _byte_ranges(group: Any, names: list[str]) -> Iterator[tuple[int, int]]:
    prefixes = tuple(f"{name}." for name in names)
    for chunk in map(group.column, range(group.num_columns)):
        if f"{chunk.path_in_schema}.".startswith(prefixes):
            start = min(
                filter(None, [chunk.data_page_offset, chunk.dictionary_page_offset]), default=0
            )
            yield start, start + chunk.total_compressed_size


def _undeleted(batch: pa.RecordBatch, first: int, rows: range, deleted: NDArray[np.int64]) -> Any:
    """These `rows` of the file, without the deleted ones. The batch starts at the row `first`."""
    batch = batch.slice(rows.start - first, len(rows))
    if not len(gone := deleted[slice(*deleted.searchsorted([rows.start, rows.stop]))]):
        return batch
    kept = np.ones(len(rows), bool)
    kept[gone - rows.start] = False
    return batch.filter(kept)
