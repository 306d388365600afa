"""JSON Lines, one large array of objects, or indented objects one after another.

The content decides which, not the extension. Values are those that `json.loads` gives.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import orjson

from feedline.data.block import columns_of
from feedline.data.schema import Projection
from feedline.errors import DataError
from feedline.io.formats.base import Chunk, Fragment, Parsed
from feedline.io.formats.encoding import NOT_UTF8, TextStream
from feedline.io.formats.json_uniform import parse_uniform
from feedline.io.formats.records import TextFormat, cut, line_bounds
from feedline.order.indices import Indices

_INDENTED = re.compile(rb"\s*\{[ \t]*\r?\n")
_ARRAY = re.compile(rb"\s*\[")
_SPACE = re.compile(rb"\s*")
_BLANK = re.compile(rb"(\xef\xbb\xbf)?\s*\x1a?")
_PROBES = 6
_DEPTH_CHANGE = np.array([(code in b"[{") - (code in b"]}") for code in range(256)], np.int8)
_MARKS = np.array([code in b'[]{},"' for code in range(256)])


class Json(TextFormat):
    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        text = self.open(fragment)
        parse = partial(_parse, projection=projection, max_depth=self.options.max_depth)
        if self.has_a_record_a_line(text):
            for offset, data in cut(text, fragment, sizes, self.options, first=text.first):
                yield partial(parse, offset, data)
            return
        array = _ARRAY.match(text.head, text.first)

        def boundary(data: bytes) -> int:
            return int(_ends(data, in_array=bool(array))[-1:].sum())

        first = array.end() if array else text.first
        closed = not array or fragment.start > 0
        for offset, data in cut(
            text, fragment, sizes, self.options, first=first, boundary=boundary, by_line=False
        ):
            if array and closed and data.strip():
                raise self._broken(
                    fragment, offset, "something follows the array's closing bracket"
                )
            ends = _ends(data, in_array=bool(array))
            if not array:
                starts = np.append(0, ends)
                yield partial(parse, offset, data, starts, np.append(ends, len(data)))
            elif len(ends):
                closed = data.endswith(b"]")
                yield partial(parse, offset, data, np.append(0, ends[:-1]), ends - 1)
        if not closed:
            raise self._broken(fragment, text.offset, "the file ends before its array is closed")

    def has_a_record_a_line(self, text: TextStream) -> bool:
        return not any(start.match(text.head, text.first) for start in (_ARRAY, _INDENTED))

    def _broken(self, fragment: Fragment, offset: int, problem: str) -> DataError:
        where = f"{fragment.file.path}, {self.describe(fragment.file, [offset])[0]}"
        return DataError(f"read: {where}: {problem}. Expected one array of objects, or one a line.")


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
        probes = _parse_in_haste(_records(view, starts[probed], ends[probed]), max_depth)
        if probes and (columns := parse_uniform(data, bounds, probes, projection)) is not None:
            return Parsed(columns, offset + starts)
    else:  # So that a record's line is where it starts, not where the one before it ends.
        spaces = (_SPACE.match(data, start) for start in starts.tolist())
        starts = np.array([space.end() for space in spaces if space], np.int64)
    records = _records(view, starts, ends)
    if (rows := _parse_in_haste(records, max_depth)) is not None:
        return Parsed(columns_of(rows, projection), offset + starts)

    rows, good, bad = [], [], []
    for start, record in zip(starts.tolist(), records, strict=True):
        if not _BLANK.fullmatch(record):
            hasty = _parse_in_haste([record], max_depth)
            row = hasty[0] if hasty else _parse_with_care(bytes(record), max_depth)
            if isinstance(row, dict):
                rows.append(row)
                good.append(offset + start)
            else:
                bad.append((offset + start, row))
    return Parsed(columns_of(rows, projection), np.array(good, np.int64), bad)


def _records(view: memoryview, starts: Indices, ends: Indices) -> list[memoryview]:
    return [view[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _parse_in_haste(records: list[memoryview], max_depth: int) -> list[dict[str, Any]] | None:
    """The rows by orjson, if all are sound. It silently makes floats of very large integers."""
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


def _parse_with_care(record: bytes, max_depth: int) -> dict[str, Any] | str:
    """The row, or why there is none."""
    try:
        value = parse_value(record, max_depth)
    except ValueError as error:
        return str(error)
    if not isinstance(value, dict):
        return f"a row must be a JSON object, but this is {json.dumps(value):.40}"
    return value


def parse_value(record: bytes, max_depth: int) -> Any:
    """Takes all that Python's `json` writes, such as NaN. A ValueError says why it does not."""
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
