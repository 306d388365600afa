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

from feedline.core.block import columns_of
from feedline.core.errors import DataError
from feedline.core.order import Indices
from feedline.core.transform import Names
from feedline.formats.base import Chunk, Parsed, Piece
from feedline.formats.encoding import NOT_UTF8
from feedline.formats.records import TextFormat, cut, line_bounds

_INDENTED = re.compile(rb"\s*\{[ \t]*\r?\n")
_ARRAY = re.compile(rb"\s*\[")
_SPACE = re.compile(rb"\s*")
_DIGITS = bytes(code in b"0123456789" for code in range(256))
_LONG_NUMBER = b"\1" * 19
_DEPTH_CHANGE = np.array([(code in b"[{") - (code in b"]}") for code in range(256)], np.int8)
_MARKS = np.array([code in b'[]{},"' for code in range(256)])


class Json(TextFormat):
    def chunks(self, piece: Piece, sizes: Iterator[int], wanted: Names) -> Iterator[Chunk]:
        text = self.open(piece)
        parse = partial(_parse, wanted=wanted, max_depth=self.options.max_depth)
        array = _ARRAY.match(text.head, text.first)
        if not array and not _INDENTED.match(text.head, text.first):
            for offset, data in cut(text, piece, sizes, self.options, first=text.first):
                yield partial(parse, offset, data)
            return

        def boundary(data: bytes) -> int:
            return int(_ends(data, in_array=bool(array))[-1:].sum())

        first = array.end() if array else text.first
        closed = not array or piece.start > 0
        for offset, data in cut(
            text, piece, sizes, self.options, first=first, boundary=boundary, by_line=False
        ):
            if array and closed and data.strip():
                raise self._broken(piece, offset, "something follows the array's closing bracket")
            ends = _ends(data, in_array=bool(array))
            if not array:
                starts = np.append(0, ends)
                yield partial(parse, offset, data, starts, np.append(ends, len(data)))
            elif len(ends):
                closed = data.endswith(b"]")
                yield partial(parse, offset, data, np.append(0, ends[:-1]), ends - 1)
        if not closed:
            raise self._broken(piece, text.offset, "the file ends before its array is closed")

    def _broken(self, piece: Piece, offset: int, problem: str) -> DataError:
        where = f"{piece.file.path}, {self.describe(piece.file, offset)}"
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
    wanted: Names,
    max_depth: int,
) -> Parsed:
    if starts is None or ends is None:
        bounds = line_bounds(data)
        starts, ends = bounds[:-1], bounds[1:]
    else:  # So that a record's line is where it starts, not where the one before it ends.
        starts = np.array([_SPACE.match(data, start).end() for start in starts.tolist()])  # type: ignore[union-attr]
    view = memoryview(data)
    records = [view[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    try:
        rows = list(map(orjson.loads, records))
    except orjson.JSONDecodeError:
        rows = [None]
    if set(map(type, rows)) <= {dict} and _is_plain(rows, data, records, max_depth):
        return Parsed(columns_of(rows, wanted), offset + starts)

    rows, good, bad = [], [], []
    for start, record in zip(starts.tolist(), map(bytes, records), strict=True):
        if record.strip():
            row = _parse_with_care(record, max_depth)
            if isinstance(row, dict):
                rows.append(row)
                good.append(offset + start)
            else:
                bad.append((offset + start, row))
    return Parsed(columns_of(rows, wanted), np.array(good, np.int64), bad)


def _is_plain(
    rows: list[dict[str, Any]], data: bytes, records: list[memoryview], max_depth: int
) -> bool:
    """Whether orjson's result stands. It turns integers beyond 64 bits into floats, silently."""
    kinds = set(map(type, chain.from_iterable(map(dict.values, rows))))
    nested = bool(kinds & {list, dict})
    if nested and any(_too_deep(bytes(record), max_depth) for record in records):
        return False
    if (nested or float in kinds) and _LONG_NUMBER in data.translate(_DIGITS):
        return not any(_has_long_integer(bytes(record)) for record in records)
    return True


def _has_long_integer(record: bytes) -> bool:
    if _LONG_NUMBER not in record.translate(_DIGITS):
        return False
    return re.search(rb"[:,\[]\s*-?\d{19,}\s*[,\]}]", record) is not None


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
