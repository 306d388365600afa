"""Finding the records and fields of CSV bytes, by the rules of Python's and Arrow's readers.

A quote opens a quoted field only at the field's start, so the inch mark in `5" nail` is text. An
escape follows Spark: it counts within a quoted field, and there only before a quote or itself.
"""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.io.formats.records import bounds_from, line_bounds
from feedline.order.indices import Indices

_LINE_FEED, _RETURN = b"\n\r"


class Quoting(NamedTuple):
    quote: str = '"'
    """Empty if there is no quoting. An escape then makes text of any character after it."""
    escape: str = ""


STANDARD, SPARK = Quoting(), Quoting(escape="\\")
SPARK_REMEDY = (
    'If Spark wrote the file, pass escape="\\\\". If quotes are doubled, pass escape=\'"\'.'
)


class CsvRecords(NamedTuple):
    """Where the records of some CSV bytes lie, and which of them are unusable."""

    bounds: Indices
    """Where each record starts, and last where the data ends."""
    fields: Indices
    """The number of fields in each record."""
    blank: NDArray[np.bool_]
    """Records of nothing but delimiters and spaces, as spreadsheets write empty rows."""
    broken: dict[int, str]
    """The reason for each record that is malformed, by its number."""


def masked(data: bytes, delimiter: str, quoting: Quoting, *, multiline: bool = True) -> bytes:
    """The data with zeros in place of each escape and the character that it protects.

    Spark leaves an escape outside quotes as it is. Masking that does no harm, since a quote after
    it would not be at a field's start either.
    """
    escape = quoting.escape.encode()
    if escape and escape in data:
        protected = quoting.quote or delimiter + "\r" + "\n" * multiline
        for mark in quoting.escape + protected:
            data = data.replace(escape + mark.encode(), b"\0\0")
    return data


def with_doubled_quotes(data: bytes, delimiter: str, quoting: Quoting) -> bytes:
    """Rewrite valid records from escapes to standard quoting.

    Arrow and Python would also obey an escape outside quotes, which Spark leaves as it is.
    """
    if not (quoting.quote and quoting.escape and quoting.escape.encode() in data):
        return data
    plain = masked(data, delimiter, quoting)
    codes = np.frombuffer(data, np.uint8).copy()
    escapes = np.flatnonzero(codes != np.frombuffer(plain, np.uint8))[::2]
    edges = _quote_edges(plain, delimiter, quoting.quote, None)
    escapes = escapes[np.searchsorted(edges, escapes) % 2 == 1]
    before_quote = codes[escapes + 1] == ord(quoting.quote)
    codes[escapes[before_quote]] = ord(quoting.quote)
    return np.delete(codes, escapes[~before_quote]).tobytes()


def quoted_fields(data: bytes, delimiter: str, *, multiline: bool) -> tuple[Indices, Indices]:
    """The opening and the closing quote of each field that has both, in standard quoting."""
    codes, quote = np.frombuffer(data, np.uint8), ord(STANDARD.quote)
    edges = _quote_edges(data, delimiter, STANDARD.quote, None if multiline else line_bounds(data))
    opens, closes = edges[::2], edges[1::2]
    # A doubled quote may appear as one part closing and the next opening.
    doubled = np.flatnonzero((opens[1:] == closes[:-1] + 1) & (codes[closes[:-1]] == quote))
    opens, closes = np.delete(opens, doubled + 1), np.delete(closes, doubled)
    closed = (closes < len(data)) & (codes.take(closes, mode="clip") == quote)
    return opens[closed], closes[closed]


def after_last_record(data: bytes, delimiter: str, quoting: Quoting = STANDARD) -> int:
    """Where the last whole record ends, in data that starts with one. 0 if none is whole."""
    data = masked(data, delimiter, quoting)
    if not quoting.quote or quoting.quote.encode() not in data:
        return data.rfind(b"\n") + 1
    codes = np.frombuffer(data, np.uint8)
    ends = _unquoted(codes, _LINE_FEED, _quote_edges(data, delimiter, quoting.quote, None))
    return int(ends[-1]) + 1 if len(ends) else 0


def find_records(
    data: bytes,
    delimiter: str,
    quoting: Quoting = STANDARD,
    *,
    multiline: bool = True,
    null_fields: int | None = None,
) -> CsvRecords:
    """Find the records. One of exactly `null_fields` empty fields is a row of nulls, not blank."""
    data, quote = masked(data, delimiter, quoting, multiline=multiline), quoting.quote
    codes = np.frombuffer(data, np.uint8)
    lines = None if multiline else line_bounds(data)
    edges = _quote_edges(data, delimiter, quote, lines) if quote else np.empty(0, np.int64)
    bounds = lines
    if bounds is None:
        bounds = bounds_from(_unquoted(codes, _LINE_FEED, edges) + 1, len(data))
    fields = np.diff(np.searchsorted(_unquoted(codes, ord(delimiter), edges), bounds)) + 1

    filler = b" \t\r\n" + delimiter.encode()
    blank = _among(filler)[codes[bounds[:-1]]]
    if null_fields is not None:
        blank &= fields != null_fields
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
    where = "" if multiline else " on its line, and multiline is False"
    if quote:
        closing = edges[1::2]
        unclosed = (closing == len(data)) | (codes.take(closing, mode="clip") != ord(quote))
        if unclosed.any():
            mark(edges[::2][unclosed], f"a quote is never closed{where}")
    elif quoting.escape:
        last = bounds[1:] - 1
        last -= codes[last] == _LINE_FEED
        mark(last[codes[last] == ord(quoting.escape)], f"nothing follows an escape{where}")
    return CsvRecords(bounds, fields, blank, broken)


@lru_cache(16)
def _among(some: bytes) -> NDArray[np.bool_]:
    """A table of whether each byte is in `some`. `np.isin` is slower on short data."""
    return np.array([code in some for code in range(256)])


def _unquoted(codes: NDArray[np.uint8], code: int, edges: Indices) -> Indices:
    """The offsets at which the byte `code` stands outside quotes."""
    places = np.flatnonzero(codes == code)
    return places[np.searchsorted(edges, places) % 2 == 0] if len(edges) else places


def _quote_edges(data: bytes, delimiter: str, quote: str, lines: Indices | None) -> Indices:
    """Where quotes open and close, in turn. One that is never closed ends where it must.

    `lines` are the bounds of the lines, if each is a record.
    """
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == ord(quote))
    opening = quotes[::2]
    edges = np.append(quotes, np.full(len(quotes) % 2, len(data)))
    stray = ~_among(f"\n{quote}{delimiter}".encode())[codes[opening[opening > 0] - 1]]
    if not stray.any() and (lines is None or not _spans_lines(codes, edges, lines)):
        return edges
    mark, before = re.escape(quote), re.escape(delimiter)
    inside = f"[^{mark}]" if lines is None else f"[^{mark}\n]"
    field = f"(?<![^\n{before}]){mark}(?:{inside}++|{mark}{mark})*+(){mark}?".encode()
    found = [edge for match in re.finditer(field, data) for edge in (match.start(), match.start(1))]
    return np.array(found, np.int64)


def _spans_lines(codes: NDArray[np.uint8], edges: Indices, lines: Indices) -> bool:
    ends = lines[1:] - 1
    return bool((np.searchsorted(edges, ends[codes[ends] == _LINE_FEED]) % 2).any())
