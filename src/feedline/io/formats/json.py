"""JSON Lines, one large array of objects, or indented objects one after another.

The content decides which, not the extension. Values are those that `json.loads` gives. Arrow
parses lines that all have one shape, orjson the others, and Python's `json` what orjson cannot.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.block import Columns, columns_of
from feedline.data.column import Column, cells
from feedline.data.schema import Projection
from feedline.errors import DataError, warn
from feedline.io.formats.base import Chunk, Fragment, Parsed
from feedline.io.formats.compression import without_compression_suffix
from feedline.io.formats.encoding import NOT_UTF8, TextStream
from feedline.io.formats.records import TextFormat, TextHead, arrow_source, line_bounds, to_parse
from feedline.io.stores.file import File
from feedline.order.indices import Indices

_INDENTED = re.compile(rb"\s*\{[ \t]*\r?\n")
_ARRAY = re.compile(rb"\s*\[")
_SPACE = re.compile(rb"\s*")
_BLANK = re.compile(rb"(\xef\xbb\xbf)?\s*\x1a?")
_PROBES = 6
_DEPTH_CHANGE = np.array([(code in b"[{") - (code in b"]}") for code in range(256)], np.int8)
_MARKS = np.array([code in b'[]{},"' for code in range(256)])
_EXACT = {str: pa.large_string(), int: pa.int64(), bool: pa.bool_()}
"""The types that Arrow parses as Python does. Floats are not among them: it takes 1 for 1.0."""
_MOST_BLOCK_BYTES = 1 << 30
_USUAL_FIELDS = ("data", "rows", "records", "examples", "instances", "train")
_CHATS = ("messages", "conversations", "conversation")


class Json(TextFormat):
    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        head, chunks = self.cut(fragment, sizes)
        parse = partial(_parse, projection=projection, max_depth=self.options.max_depth)
        if head.by_line:
            yield from to_parse(parse, chunks)
            return
        array, end = head.details, fragment.resume or head.first
        closed = not array or fragment.start > 0
        for offset, data in chunks:
            ends, end = _ends(data, in_array=array), offset + len(data)
            if not array:
                starts = np.append(0, ends)
                yield partial(parse, offset, data, starts, np.append(ends, len(data)))
            elif len(ends):
                yield partial(parse, offset, data, np.append(0, ends[:-1]), ends - 1)
                if data.endswith(b"]"):
                    self.check_after_array(fragment, end, chunks)
                    return
        if not closed and not (fragment.exact and fragment.stop is not None):
            raise self._broken(fragment, end, "the file ends before its array is closed")

    def check_after_array(
        self, fragment: Fragment, offset: int, chunks: Iterator[tuple[int, bytes]]
    ) -> None:
        """Raise if anything follows the array. `chunks` start at `offset`, after its bracket."""
        for start, data in chunks:
            if data.strip():
                raise self._broken(fragment, start, "something follows the array's closing bracket")

    def review_single_rows(self, files: Sequence[File], rows: Sequence[Columns]) -> None:
        for file, data in zip(files, rows, strict=True):
            by_line = without_compression_suffix(file.path).lower().endswith((".jsonl", ".ndjson"))
            if self.options.added() or by_line:
                return
            row = {name: cells(column)[0] for name, column in dict(data).items()}
            options = _table_options(row, alone=len(files) == 1)
            # An array holds rows, however few.
            if options and not self._heads.get(file, self._fetch_head).details:
                warn(
                    f"read: {file.path} is read as one row, but seems to hold a table. Pass "
                    f'{options} to read its rows, or orient="records" to confirm the one row.'
                )
                return

    def read_head(self, text: TextStream) -> TextHead:
        """The head's `details` say whether the file is one array."""
        if array := _ARRAY.match(text.head, text.first):
            return TextHead(text.direct, array.end(), False, True)
        return TextHead(text.direct, text.first, not _INDENTED.match(text.head, text.first), False)

    def after_last_record(self, data: bytes, head: TextHead) -> int:
        if head.by_line:
            return super().after_last_record(data, head)
        return int(_ends(data, in_array=head.details)[-1:].sum())

    def _broken(self, fragment: Fragment, offset: int, problem: str) -> DataError:
        where = f"{fragment.file.path}, {self.describe(fragment.file, [offset])[0]}"
        return DataError(f"read: {where}: {problem}. Expected one array of objects, or one a line.")


def _table_options(row: Mapping[str, Any], *, alone: bool) -> str | None:
    """The options of `read` for the table that a file's only row seems to hold, if it does.

    Unless the file is `alone`, one row a file is likely to be meant, so it takes more to doubt it.
    """
    if "images" in row and row.keys() & {"annotations", "categories"}:  # COCO has its own warning.
        return None
    match row:
        case {"columns": list(), "data": [list(), *_]}:
            return 'orient="split"'
        case {"schema": {"fields": list()}, "data": list()}:
            return 'orient="table"'
    values = list(row.values())
    if values and all(type(value) is dict and value.keys() == values[0].keys() for value in values):
        if values[0] and all(map(str.isdecimal, values[0])):
            return 'orient="columns"'
        if values[0] and all(map(str.isdecimal, row)):
            return 'orient="index"'
        if alone and len(values) > 1 and len(values[0]) > 1:
            return 'orient="columns" if its keys are columns, or orient="index" if they are rows,'
    tables = {
        key: len(value)
        for key, value in row.items()
        if type(value) is list and value and all(type(item) is dict for item in value)
        if key in _USUAL_FIELDS or (alone and len(value) > 1 and key not in _CHATS)
    }
    if tables:
        return f'field="{max(tables, key=tables.__getitem__)}"'
    lengths = {len(value) if type(value) is list else 0 for value in values}
    is_table = alone and len(values) > 1 and len(lengths) == 1 and min(lengths) > 1
    return 'orient="columns"' if is_table else None


def _structure(data: bytes) -> tuple[Indices, Indices, Indices]:
    """The brackets and commas outside strings: their places, codes and the depth after each."""
    codes = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    places = np.flatnonzero(_MARKS[codes])
    quote = codes[places] == ord('"')
    places = places[~quote & ~np.logical_xor.accumulate(quote)]
    return places, codes[places].astype(np.int64), np.cumsum(_DEPTH_CHANGE[codes[places]])


def _ends(data: bytes, *, in_array: bool) -> Indices:
    """Where each whole value ends, after its comma or the closing bracket if it is in an array."""
    places, codes, depth = _structure(data)
    comma = codes == ord(",")
    if not in_array:
        ends: Indices = places[(depth == 0) & ~comma] + 1
        return ends
    closing = np.flatnonzero(depth < 0)[:1]
    inside = slice(closing[0] if len(closing) else None)
    return np.append(places[inside][(comma & (depth == 0))[inside]], places[closing]) + 1


def _parse(
    offset: int,
    data: bytes,
    starts: Indices | None = None,
    ends: Indices | None = None,
    *,
    projection: Projection,
    max_depth: int,
) -> Parsed:
    view = memoryview(data)
    if starts is None or ends is None:
        bounds = line_bounds(data)
        starts, ends = bounds[:-1], bounds[1:]
        probed = slice(None, None, max(1, len(starts) // _PROBES))
        probes = _parse_with_orjson(_records(view, starts[probed], ends[probed]), max_depth)
        if probes and (columns := parse_uniform(data, bounds, probes, projection)) is not None:
            return Parsed(columns, offset + starts)
    else:  # So that a record's line is where it starts, not where the one before it ends.
        spaces = (_SPACE.match(data, start) for start in starts.tolist())
        starts = np.array([space.end() for space in spaces if space], np.int64)
    records = _records(view, starts, ends)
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


def _records(view: memoryview, starts: Indices, ends: Indices) -> list[memoryview]:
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


def _too_deep(record: bytes, max_depth: int) -> bool:
    if record.count(b"[") + record.count(b"{") <= max_depth:
        return False
    return bool(_structure(record)[2].max(initial=0) > max_depth)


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
