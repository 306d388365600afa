"""Parses the records of JSON files into columns.

Values are those that `json.loads` gives. Arrow parses lines that all have one shape, orjson the
others, and Python's `json` what orjson cannot.
"""

import json
import re
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.block import columns_of
from feedline.data.column import Column
from feedline.data.schema import Projection
from feedline.io.formats.base import Parsed
from feedline.io.formats.encoding import NOT_UTF8
from feedline.io.formats.records import arrow_source, line_bounds
from feedline.order.indices import Indices

_SPACE = re.compile(rb"\s*")
_BLANK = re.compile(rb"(\xef\xbb\xbf)?\s*\x1a?")
_PROBES = 6
_DEPTH_CHANGE = np.array([(code in b"[{") - (code in b"]}") for code in range(256)], np.int8)
_MARKS = np.array([code in b'[]{},"' for code in range(256)])
_EXACT = {str: pa.large_string(), int: pa.int64(), bool: pa.bool_()}
"""The types that Arrow parses as Python does. Floats are not among them: it takes 1 for 1.0."""
_MOST_BLOCK_BYTES = 1 << 30
_MOST_JOINED_BYTES = 4 << 20


class Lines(NamedTuple):
    """A chunk of JSON Lines."""

    projection: Projection
    max_depth: int
    offset: int
    data: bytes

    def __call__(self) -> Parsed:
        bounds = line_bounds(self.data)
        if (columns := self.uniform(bounds, [0, len(bounds) - 1])) is not None:
            return Parsed(columns, self.offset + bounds[:-1])
        return _parse_each(
            self.projection, self.max_depth, self.offset, self.data, bounds[:-1], bounds[1:]
        )

    def uniform(self, bounds: Indices, edges: Sequence[int]) -> dict[str, Column] | None:
        """`parse_uniform`, with a few lines between each two of `edges` as its probes."""
        spread = (range(a, b, max(1, (b - a) // _PROBES)) for a, b in pairwise(edges))
        lines = np.fromiter(chain.from_iterable(spread), np.int64)
        records = _records(self.data, bounds[lines], bounds[lines + 1])
        probes = _parse_with_orjson(records, self.max_depth)
        return parse_uniform(self.data, bounds, probes, self.projection) if probes else None


def parse_joined(chunks: list[Lines]) -> list[Parsed] | None:
    """The result of each chunk, if Arrow can parse them all in one call.

    A shuffle reads small ranges. Apart, each would hand the GIL to and fro a dozen times.
    """
    if sum(len(each.data) for each in chunks) > _MOST_JOINED_BYTES:
        return None
    parts = [each.data if each.data.endswith(b"\n") else each.data + b"\n" for each in chunks]
    joined = chunks[0]._replace(data=b"".join(parts))
    bounds = line_bounds(joined.data)
    firsts = np.searchsorted(bounds, [0, *accumulate(map(len, parts))]).tolist()
    if (columns := joined.uniform(bounds, firsts)) is None:
        return None
    return [
        Parsed(
            {name: values[first:stop] for name, values in columns.items()},
            bounds[first:stop] + (each.offset - bounds[first]),
        )
        for each, (first, stop) in zip(chunks, pairwise(firsts), strict=True)
    ]


def parse_records(
    projection: Projection, max_depth: int, offset: int, data: bytes, starts: Indices, ends: Indices
) -> Parsed:
    """Parse a chunk whose records are not its lines."""
    # A record's line is where it starts, not where the one before it ends.
    spaces = (_SPACE.match(data, start) for start in starts.tolist())
    starts = np.array([space.end() for space in spaces if space], np.int64)
    return _parse_each(projection, max_depth, offset, data, starts, ends)


def _parse_each(
    projection: Projection, max_depth: int, offset: int, data: bytes, starts: Indices, ends: Indices
) -> Parsed:
    records = _records(data, starts, ends)
    if (rows := _parse_with_orjson(records, max_depth)) is not None:
        return Parsed(columns_of(rows, projection), offset + starts)

    rows, good, bad = [], [], []
    for start, record in zip(starts.tolist(), records, strict=True):
        if not _BLANK.fullmatch(record):
            fast = _parse_with_orjson([record], max_depth)
            row = fast[0] if fast else _parse_with_json(bytes(record), max_depth)
            if isinstance(row, dict):
                rows.append(row)
                good.append(offset + start)
            else:
                bad.append((offset + start, row))
    return Parsed(columns_of(rows, projection), np.array(good, np.int64), bad)


def _records(data: bytes, starts: Indices, ends: Indices) -> list[memoryview]:
    view = memoryview(data)
    return [view[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _parse_with_orjson(records: list[memoryview], max_depth: int) -> list[dict[str, Any]] | None:
    """The rows, or None if one is invalid or may hold a huge integer that became a float."""
    try:
        rows = list(map(orjson.loads, records))
    except orjson.JSONDecodeError:
        return None
    if not set(map(type, rows)) <= {dict}:
        return None
    values = list(chain.from_iterable(map(dict.values, rows)))
    for _ in range(max_depth):
        kinds = set(map(type, values))
        if float in kinds:
            floats = values if len(kinds) == 1 else [v for v in values if type(v) is float]
            if max(map(abs, floats)) >= 2.0**63:
                return None
        if not kinds & {list, dict}:
            return rows
        inner = [v.values() if type(v) is dict else v for v in values if type(v) in (list, dict)]
        values = list(chain.from_iterable(inner))
    return None


def structure(data: bytes) -> tuple[Indices, Indices, Indices]:
    """The brackets and commas outside strings: their places, codes and the depth after each."""
    codes = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    places = np.flatnonzero(_MARKS[codes])
    quote = codes[places] == ord('"')
    places = places[~quote & ~np.logical_xor.accumulate(quote)]
    return places, codes[places].astype(np.int64), np.cumsum(_DEPTH_CHANGE[codes[places]])


def _too_deep(record: bytes, max_depth: int) -> bool:
    if record.count(b"[") + record.count(b"{") <= max_depth:
        return False
    return bool(structure(record)[2].max(initial=0) > max_depth)


def _parse_with_json(record: bytes, max_depth: int) -> dict[str, Any] | str:
    """The row, or why there is none."""
    try:
        value = parse_value(record, max_depth)
    except ValueError as error:
        return str(error)
    if not isinstance(value, dict):
        lists = '. For a file of one array of arrays, pass orient="values"' * (type(value) is list)
        return f"a row must be a JSON object, but this is {json.dumps(value):.40}{lists}"
    return value


def parse_value(record: bytes, max_depth: int) -> Any:
    """Parse all that Python's `json` writes, even NaN, or raise a ValueError with the reason."""
    if _too_deep(record, max_depth):
        raise ValueError(f"values are nested deeper than max_depth={max_depth}")
    try:
        # Files that were joined with `cat` have byte-order marks between them.
        return json.loads(record.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        raise ValueError(NOT_UTF8) from error
    except json.JSONDecodeError as error:
        line = f"line {error.lineno} of the record, " if b"\n" in record.strip() else ""
        cut_short = error.pos >= len(error.doc.rstrip())
        problem = "unexpected end" if cut_short else f"{error.msg}: {line}column {error.colno}"
        raise ValueError(f"not valid JSON ({problem})") from error
    except (RecursionError, ValueError) as error:
        raise ValueError(f"not JSON that Python can hold ({error})") from error


def parse_uniform(
    data: bytes, bounds: Indices, probes: Sequence[dict[str, Any]], projection: Projection
) -> dict[str, Column] | None:
    """The projected columns, if all lines are valid and like the `probes`. Arrow frees the GIL.

    Left to itself, its reader guesses timestamps, merges integers with floats, and takes some text
    that is not JSON. So it is given the schema of a few rows, and its result is used only where
    that is certain to equal Python's.
    """
    from pyarrow import json  # `pyarrow.json` may be unbound while another thread imports it.

    names = [name for name in probes[0] if projection is None or name in projection]
    try:
        schema = _schema(probes, names)
        if schema is None or not _has_braces_at_line_ends(data, bounds):
            return None
        table = json.read_json(
            arrow_source(data),
            json.ReadOptions(use_threads=False, block_size=_MOST_BLOCK_BYTES),
            json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)  # Of UTF-8.
    except (pa.ArrowException, OverflowError):
        return None
    if len(table) != len(bounds) - 1 or table[0].num_chunks != 1:
        return None
    columns = {name: table[name].chunk(0) for name in schema.names}
    # A null may stand for a key that is absent, and Arrow takes Inf and -NaN for numbers.
    if any(columns[name].null_count for name in names) or not all(map(_finite, columns.values())):
        return None
    return {name: columns[name] for name in names}


def _schema(probes: Sequence[dict[str, Any]], names: list[str]) -> pa.Schema | None:
    """The schema of all fields, since those that no step needs must be valid too.

    It is None if the probes differ in their keys, or a column of `names` has no exact type.
    """
    first = probes[0]
    if not first or any([*row] != [*first] for row in probes):
        return None
    fields = {}
    for name in first:
        values = [row[name] for row in probes]
        kinds = set(map(type, values))
        exact = _EXACT.get(kinds.pop()) if len(kinds) == 1 else None
        if exact is None and name in names:
            return None
        fields[name] = exact or pa.infer_type(values)
    return pa.schema(fields)


def _has_braces_at_line_ends(data: bytes, bounds: Indices) -> bool:
    """Whether each line starts with `{` and ends with `}`.

    No JSON value can hold `}` and then `{`, so each such line holds whole objects.
    """
    codes, last = np.frombuffer(data, np.uint8), bounds[1:] - 1
    if not (codes[bounds[:-1]] == ord("{")).all() or b"\0" in data:  # Arrow stops at a zero.
        return False
    for terminator in b"\n\r":
        last = last - (codes[last] == terminator)
    return bool((codes[last] == ord("}")).all())


def _finite(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return all(map(_finite, array.flatten()))
    if pa.types.is_list(array.type):
        return _finite(array.flatten())
    return not pa.types.is_floating(array.type) or not pc.is_finite(array).false_count
