"""What the first lines of a CSV file say: its delimiter, its column names, where its rows start."""

import csv
import io
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from feedline.core.errors import DataError, listed, warn
from feedline.formats.base import Options
from feedline.formats.csv_records import Records, find_records
from feedline.formats.encoding import HEAD_BYTES, NOT_UTF8, TextStream

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?\r?\n')
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_MOST_TITLE_LINES = 20


class Header(NamedTuple):
    delimiter: str
    names: tuple[str, ...]
    first: int
    """The offset of the first row."""
    quotes: bool = True


def read_header(text: TextStream, options: Options, usual: str) -> Header:
    start, delimiter = text.first, options.delimiter
    if hint := _EXCEL_HINT.match(text.head, start):
        start, delimiter = hint.end(), delimiter or hint[1].decode(errors="replace")
    if isinstance(options.header, int):
        lines = text.head.split(b"\n", options.header - 1)
        start = max(start, len(text.head) - len(lines[-1]))
        if len(lines) < options.header:
            raise DataError(
                f"read: {text.file.path}: header={options.header}, but there is no such line "
                f"in its first {HEAD_BYTES:,} bytes."
            )
    head = text.head[start:]
    delimiter = delimiter or _guess_delimiter(head, usual)
    quotes = delimiter != "\t" or _has_sound_quotes(head)
    if isinstance(options.header, tuple):
        return Header(delimiter, options.header, start, quotes)

    records = find_records(head, delimiter, quotes=quotes)
    filled = np.flatnonzero(~records.blank).tolist()
    if not filled:
        return Header(delimiter, (), len(text.head), quotes)
    bounds = records.bounds.tolist()
    top = [
        _cells(head[bounds[record] : bounds[record + 1]], delimiter, quotes)
        for record in filled[: _MOST_TITLE_LINES + 1]
    ]
    titles = 0 if options.header else _title_lines(top, filled, records)
    line = text.head.count(b"\n", 0, start + bounds[filled[titles]]) + 1
    first = start + bounds[filled[titles] + 1]
    if first == HEAD_BYTES and not text.head.endswith(b"\n"):
        raise DataError(
            f"read: {text.file.path}: the header does not end within {HEAD_BYTES:,} bytes. "
            "Close its quote, or remove it and give the names as header=[...]."
        )
    if titles:
        warn(
            f"{text.file.path}: line {line} is taken as the header, and what stands above it as a "
            f"title. Pass header={line} to confirm that, or the header's real line."
        )
    return Header(delimiter, _names(top[titles], f"{text.file.path}, line {line}"), first, quotes)


def _guess_delimiter(head: bytes, usual: str) -> str:
    """The usual one, unless another cuts the header and the rows to one width where it does not."""

    def fit(delimiter: str) -> tuple[bool, float]:
        records = find_records(head, delimiter)
        widths = records.fields[~records.blank][:200].tolist()
        width = _usual_width(widths)
        above = widths.index(width) if widths else 0
        agreement = widths.count(width) / max(1, len(widths) - above)
        plausible = width > 1 and (agreement >= 0.8 or (delimiter == usual and not above))
        return plausible and above <= _MOST_TITLE_LINES, agreement - above / 100

    fits = {delimiter: fit(delimiter) for delimiter in dict.fromkeys(usual + _DELIMITERS)}
    best = max(fits, key=fits.__getitem__)
    return best if fits[best][0] else usual


def _usual_width(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width == widths[0], width), default=1)


def _has_sound_quotes(head: bytes) -> bool:
    """Many TSV files use no quoting, and have fields that merely begin with a quotation mark."""
    quoted = re.finditer(rb'(?<![^\n\t])"(?:[^"]++|"")*+"(.?)', head, re.DOTALL)
    return all(match[1] in b"\t\r\n" for match in quoted)


def _title_lines(top: list[list[str]], filled: list[int], records: Records) -> int:
    """How many of the first lines stand above the header."""
    width = _usual_width(records.fields[filled[:200]].tolist())
    for index, cells in enumerate(top):
        named = [cell for cell in cells if cell.strip()]
        # pandas leaves the name of its index empty.
        if len(cells) == width and (len(named) > width // 2 or (len(named) == 1 and cells[-1])):
            above = top[:index]
            apart = index > 0 and filled[index] > filled[index - 1] + 1
            sparse = all(sum(bool(cell.strip()) for cell in line) == 1 for line in above)
            wordy = not any(_NUMBER.fullmatch(cell.strip()) for cell in named[:1] + named[-1:])
            return index if (apart or sparse) and (apart or wordy) else 0
    return 0


def _cells(record: bytes, delimiter: str, quotes: bool) -> list[str]:
    line = record.decode(errors="surrogateescape").rstrip("\r\n")
    if not quotes:
        return line.split(delimiter)
    try:
        return next(csv.reader(io.StringIO(line, newline=""), delimiter=delimiter), [])
    except csv.Error:
        return [line]


def _names(cells: list[str], where: str) -> tuple[str, ...]:
    if any("\udc80" <= letter <= "\udcff" for cell in cells for letter in cell):
        raise DataError(f"read: {where}: {NOT_UTF8}.")
    names = [cell.strip() or f"column_{index + 1}" for index, cell in enumerate(cells)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(
            f"read: {where}: the header names {listed(twice)} more than once. If the file has no "
            "header, give the names as header=[...]."
        )
    return tuple(names)
