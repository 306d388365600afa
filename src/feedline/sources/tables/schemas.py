"""The schemas of table files: bringing them into one, and reading the notes that they carry.

pandas, Spark and Ray leave notes in a schema's metadata, which say what its columns stand for.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.data.block import by_name
from feedline.data.column import is_text, without_views
from feedline.data.foreign_types import converted, converted_field, extension_name
from feedline.errors import DataError
from feedline.io.formats.types import cast

_PANDAS, _SPARK = b"pandas", b"org.apache.spark.sql.parquet.row.metadata"
_PICKLED = "ray.data.arrow_pickled_object"


def unify(schemas: Sequence[pa.Schema]) -> dict[str, pa.DataType]:
    """For each column, the type that holds all its values exactly, where there is one."""
    seen: dict[str, list[pa.DataType]] = {}  # An extension type need not have a hash.
    for schema in schemas:
        for field in schema:
            kind = without_views(converted_field(field).type)
            if kind not in seen.setdefault(field.name, []):
                seen[field.name].append(kind)
    unified = {}
    for name, types in seen.items():
        try:
            single = [pa.schema([(name, each)]) for each in types]
            widest = pa.unify_schemas(single, promote_options="permissive").types[0]
        except pa.ArrowException:
            continue
        if all(_holds(widest, each) for each in types):
            unified[name] = widest
    return unified


def _holds(wide: pa.DataType, narrow: pa.DataType) -> bool:
    """Whether `wide` holds every value of `narrow` exactly.

    Arrow's own promotion does not ensure that: it turns integers into floats, text into bytes, and
    uint64 into int64.
    """
    types = pa.types
    if wide == narrow or types.is_null(narrow):
        return True
    if types.is_struct(narrow):
        return all(_holds(wide.field(field.name).type, field.type) for field in narrow)
    if types.is_dictionary(narrow):
        return _holds(wide.value_type, narrow.value_type)
    if narrow.num_fields:
        return _holds(wide.field(0).type, narrow.field(0).type)
    kinds = (types.is_integer, types.is_floating, is_text)
    return narrow != pa.uint64() and all(is_kind(wide) == is_kind(narrow) for is_kind in kinds)


class TargetSchema(NamedTuple):
    """The columns and types that the blocks of a fragment must have, whatever its file stores."""

    names: list[str]
    types: Mapping[str, pa.DataType]
    declared: Collection[str]
    """The columns whose type the user gave. The others only ever widen."""
    constants: Mapping[str, pa.Scalar]
    foreign: Sequence[pa.Field] = ()
    """The file's fields whose types are converted."""
    ranges: Mapping[str, range] = {}
    """Columns that the file states, with a value for each of its rows, and does not store."""

    def unpacked(self, batch: pa.RecordBatch, rows: range) -> pa.RecordBatch:
        """A batch with the file's `rows`, in which `foreign` and `ranges` are plain columns."""
        if not self.foreign and not self.ranges:
            return batch
        found = by_name(batch)
        for field in (field for field in self.foreign if field.name in found):
            found[field.name] = converted(found[field.name], field)
        for name, values in self.ranges.items():
            found[name] = pa.array(values.start + values.step * np.arange(rows.start, rows.stop))
        return pa.record_batch(found) if found else batch

    def conform(
        self, batch: pa.RecordBatch, where: Callable[[int], str], rows: int
    ) -> pa.RecordBatch:
        """The batch in these columns and types. `where` names one of its rows for an error."""
        schema = batch.schema
        if schema.names == self.names and schema.types == list(map(self.types.get, self.names)):
            return pa.RecordBatch.from_arrays(batch.columns, self.names)
        found = by_name(batch)
        arrays = []
        for name in self.names:
            if name in found:
                array = found[name]
            elif name in self.constants:
                array = pa.repeat(self.constants[name], rows)
            else:
                array = pa.nulls(rows, self.types.get(name, pa.null()))
            target = self.types.get(name)
            if array.type != target and name not in self.declared:
                schemas = [pa.schema([(name, each)]) for each in (array.type, target or pa.null())]
                target = unify(schemas).get(name) or without_views(array.type)
            if array.type != target:
                array, invalid = cast(name, array, target)
                if invalid:
                    raise DataError(f"read: {where(min(invalid))}: {invalid[min(invalid)]}.")
            arrays.append(array)
        return pa.RecordBatch.from_arrays(arrays, self.names)


def index_columns(schema: pa.Schema) -> list[str]:
    """The columns that pandas reads back as the frame's index."""
    levels = _noted_list(schema, _PANDAS, "index_columns")
    names = (level.get("name") if isinstance(level, dict) else level for level in levels)
    return [str(name) for name in names if name is not None]


def range_indexes(schema: pa.Schema, rows: int) -> dict[str, range]:
    """The named indexes that pandas stored as a range of integers, and not as a column.

    A note that does not fit the file's `rows` was copied from a larger table, and pandas ignores
    it.
    """
    found = {}
    for level in _noted_list(schema, _PANDAS, "index_columns"):
        if isinstance(level, dict) and (name := level.get("name")) is not None:
            start, stop, step = (level.get(key) for key in ("start", "stop", "step"))
            if all(type(n) is int and abs(n) < 2**62 for n in (start, stop, step)) and step:
                found[str(name)] = range(start, stop, step)  # type: ignore[arg-type]
    return {name: v for name, v in found.items() if len(v) == rows and name not in schema.names}


def with_index_note_only(schema: pa.Schema) -> pa.Schema:
    """The schema without its other notes, so that most files of a source have the same one."""
    levels = _noted_list(schema, _PANDAS, "index_columns")
    named = [each for each in levels if not isinstance(each, dict) or each.get("name") is not None]
    note = {_PANDAS: json.dumps({"index_columns": named})}
    return schema.with_metadata(note) if named else schema.remove_metadata()


def undecoded_columns(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """The columns that are read as something else than was written, with what to tell the user."""
    for field in _noted_list(schema, _SPARK, "fields"):
        kind = field.get("type") if isinstance(field, dict) else None
        if isinstance(kind, str) and kind.startswith("interval") and "name" in field:
            name = str(field["name"])
            if kind.endswith(("year", "month")):
                yield name, f"Spark's intervals, as months. Pass types={{{name!r}: int}} to confirm"
            else:
                ways = f'Pass types={{{name!r}: "duration[us]"}} for durations, or int to confirm'
                yield name, f"Spark's intervals, as microseconds. {ways}"
    for field in schema:
        name, kind = field.name, extension_name(field)
        if kind == "pandas.period":
            ways = f"Store them with to_timestamp(), or pass types={{{name!r}: int}} to confirm"
            yield name, f"periods of pandas, as their numbers since 1970. {ways}"
        elif kind == _PICKLED and isinstance(field.type, pa.BaseExtensionType):
            risk = "Since ray.data has been imported, it unpickles them, which can run any code"
            ways = f"Pass types={{{name!r}: bytes}}, and if you trust the file, load them in a map"
            yield name, f"objects that Ray has pickled. {risk}. {ways}"
        elif kind == _PICKLED:
            ways = f"If you trust the file, load them in a map, and pass types={{{name!r}: bytes}}"
            yield name, f"objects that Ray has pickled, as bytes. {ways}"


def _noted_list(schema: pa.Schema, writer: bytes, key: str) -> list[Any]:
    """A list in a writer's note. A damaged note counts as none, since no row depends on it."""
    try:
        found = json.loads((schema.metadata or {})[writer])[key]
    except (KeyError, RecursionError, TypeError, ValueError):
        return []
    return found if isinstance(found, list) else []
