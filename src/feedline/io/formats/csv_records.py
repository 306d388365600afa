"""Finding the records and fields of CSV bytes, by the rules of Python's and Arrow's readers.

A quote opens a quoted field only at the field's start, so the inch mark in `5" nail` is text.
"""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.io.formats.records import bounds_from, line_bounds
from feedline.order.indices import Indices

_QUOTE, _LINE_FEED, _RETURN = b'"\n\r'


class Records(NamedTuple):
    bounds: Indices
    """Where each record starts, and last where the data ends."""
    fields: Indices
    blank: NDArray[np.bool_]
    """Records of nothing but delimiters and spaces, as spreadsheets write empty rows."""
    broken: dict[int, str]


def after_last_record(data: bytes, delimiter: str) -> int:
    if b'"' not in data:
        return data.rfind(b"\n") + 1
    codes = np.frombuffer(data, np.uint8)
    ends = _unquoted(codes, _LINE_FEED, _quote_edges(data, delimiter, None))
    return int(ends[-1]) + 1 if len(ends) else 0


def find_records(
    data: bytes, delimiter: str, *, quotes: bool = True, multiline: bool = True
) -> Records:
    codes = np.frombuffer(data, np.uint8)
    lines = None if multiline else line_bounds(data)
    edges = _quote_edges(data, delimiter, lines) if quotes else np.empty(0, np.int64)
    bounds = lines
    if bounds is None:
        bounds = bounds_from(_unquoted(codes, _LINE_FEED, edges) + 1, len(data))
    fields = np.diff(np.searchsorted(_unquoted(codes, ord(delimiter), edges), bounds)) + 1

    filler = b" \t\r\n" + delimiter.encode()
    blank = _among(filler)[codes[bounds[:-1]]]
    for record in np.flatnonzero(blank).tolist():
        blank[record] = not data[bounds[record] : bounds[record + 1]].strip(filler)

    broken: dict[int, str] = {}

    def mark(places: Indices, reason: str) -> None:
        records = np.searchsorted(bounds, places, "right") - 1
        broken.update(dict.fromkeys(records[~blank[records]].tolist(), reason))

    if b"\r" in data:
        returns = _unquoted(codes[:-1], _RETURN, edges)
        stray = returns[~_among(b"\r\n")[codes[returns + 1]]]
        mark(stray, "a carriage return stands within the row, outside quotes")
    closing = edges[1::2]
    if (unclosed := (closing == len(data)) | (codes.take(closing, mode="clip") != _QUOTE)).any():
        where = "" if multiline else " on its line, and multiline is False"
        mark(edges[::2][unclosed], f"a quote is never closed{where}")
    return Records(bounds, fields, blank, broken)


@lru_cache(16)
def _among(some: bytes) -> NDArray[np.bool_]:
    """For each code, whether it is one of these. `np.isin` takes far longer to begin."""
    return np.array([code in some for code in range(256)])


def _unquoted(codes: NDArray[np.uint8], code: int, edges: Indices) -> Indices:
    places = np.flatnonzero(codes == code)
    return places[np.searchsorted(edges, places) % 2 == 0] if len(edges) else places


def _quote_edges(data: bytes, delimiter: str, lines: Indices | None) -> Indices:
    """Where quotes open and close, in turn. One that is never closed ends where it must.

    `lines` are the bounds of the lines, if each is a record.
    """
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == _QUOTE)
    opening = quotes[::2]
    edges = np.append(quotes, np.full(len(quotes) % 2, len(data)))
    stray = ~_among(b'\n"' + delimiter.encode())[codes[opening[opening > 0] - 1]]
    if not stray.any() and (lines is None or not _spans_lines(codes, edges, lines)):
        return edges
    inside = b'[^"]' if lines is None else b'[^"\n]'
    field = rb'(?<![^\n%b])"(?:%b++|"")*+()"?' % (re.escape(delimiter.encode()), inside)
    found = [edge for match in re.finditer(field, data) for edge in (match.start(), match.start(1))]
    return np.array(found, np.int64)


def _spans_lines(codes: NDArray[np.uint8], edges: Indices, lines: Indices) -> bool:
    ends = lines[1:] - 1
    return bool((np.searchsorted(edges, ends[codes[ends] == _LINE_FEED]) % 2).any())
