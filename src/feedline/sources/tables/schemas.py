"""What pandas, Spark and Ray note in a table's schema about its columns."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from feedline.data.foreign_types import extension_name

_PANDAS, _SPARK = b"pandas", b"org.apache.spark.sql.parquet.row.metadata"
_PICKLED = "ray.data.arrow_pickled_object"


def index_columns(schema: pa.Schema) -> list[str]:
    """The columns that pandas reads back as the frame's index."""
    levels = _listed(schema, _PANDAS, "index_columns")
    names = (level.get("name") if isinstance(level, dict) else level for level in levels)
    return [str(name) for name in names if name is not None]


def range_indexes(schema: pa.Schema, rows: int) -> dict[str, range]:
    """An index of evenly spaced integers is stored as its ends, and not as a column.

    A note that does not fit the file's rows was copied from a larger table, and pandas ignores it.
    """
    found = {}
    for level in _listed(schema, _PANDAS, "index_columns"):
        if isinstance(level, dict) and (name := level.get("name")) is not None:
            start, stop, step = (level.get(key) for key in ("start", "stop", "step"))
            if all(type(n) is int and abs(n) < 2**62 for n in (start, stop, step)) and step:
                found[str(name)] = range(start, stop, step)  # type: ignore[arg-type]
    return {name: v for name, v in found.items() if len(v) == rows and name not in schema.names}


def with_index_note_only(schema: pa.Schema) -> pa.Schema:
    """For a copy that is kept for many files, which share it unless their named ranges differ."""
    levels = _listed(schema, _PANDAS, "index_columns")
    named = [each for each in levels if not isinstance(each, dict) or each.get("name") is not None]
    note = {_PANDAS: json.dumps({"index_columns": named})}
    return schema.with_metadata(note) if named else schema.remove_metadata()


def undecoded_columns(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """The columns that store something else than their writer was given, each with advice."""
    for field in _listed(schema, _SPARK, "fields"):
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


def _listed(schema: pa.Schema, writer: bytes, key: str) -> list[Any]:
    """A note that cannot be read is as good as none, since the columns do not depend on it."""
    try:
        found = json.loads((schema.metadata or {})[writer])[key]
    except (KeyError, RecursionError, TypeError, ValueError):
        return []
    return found if isinstance(found, list) else []
