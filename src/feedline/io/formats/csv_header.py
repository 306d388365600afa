"""What the first lines of a CSV file say: its delimiter, its column names, where its rows start."""

import csv
import io
import re
from collections import Counter
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError, listed, warn
from feedline.io.formats.base import Options
from feedline.io.formats.csv_records import Records, find_records
from feedline.io.formats.encoding import NOT_UTF8, TextStream
from feedline.io.formats.records import too_long

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?\r?\n')
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_MOST_TITLE_LINES = 20
_LEAST_LINES = 3


class Header(NamedTuple):
    delimiter: str
    names: tuple[str, ...]
    first: int
    """The offset of the first row."""
    quotes: bool = True
    padding: int = 0
    """Columns after the named ones that hold nothing, as spreadsheets write them."""
    spaced: bool = False
    """A space follows each delimiter, and is no part of the cell."""


def read_header(text: TextStream, options: Options, usual: str) -> Header:
    _hold_first_lines(text, options)
    start, delimiter = text.first, options.delimiter
    if hint := _EXCEL_HINT.match(text.head, start):
        start, delimiter = hint.end(), delimiter or hint[1].decode(errors="replace")
    if isinstance(options.header, int):
        lines = text.head.split(b"\n", options.header - 1)
        start = max(start, len(text.head) - len(lines[-1]))
        if len(lines) < options.header:
            raise DataError(
                f"read: {text.file.path}: header={options.header}, but there is no such line "
                f"in its first {len(text.head):,} bytes."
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
    where, cells = f"{text.file.path}, line {line}", top[titles]
    if filled[titles] in records.broken:
        raise DataError(f"read: {where}: in the header, {records.broken[filled[titles]]}.")
    if titles:
        warn(
            f"{text.file.path}: line {line} is taken as the header, and what stands above it as a "
            f"title. Pass header={line} to confirm that, or the header's real line."
        )
    padding = min(map(_empty_at_end, top[titles:]))
    padding = padding if padding < len(cells) else 0
    names = _names(cells[: len(cells) - padding], where)
    if not options.header:
        _check_is_header(cells[: len(names)], where, line)
    first = start + bounds[filled[titles] + 1]
    return Header(delimiter, names, first, quotes, padding, _is_spaced(*top[titles:]))


def _hold_first_lines(text: TextStream, options: Options) -> None:
    """See that the head holds a header and a few rows, however wide the table is."""
    while text.head.count(b"\n") < _LEAST_LINES:
        if len(text.head) - text.head.rfind(b"\n") - 1 > options.max_record_bytes:
            raise too_long(text.file, len(text.head), options)
        if not text.look_further():
            return


def _is_spaced(header: list[str], *rows: list[str]) -> bool:
    """Most cells will do, since a quoted one has no space before it."""
    spaced = [cell.startswith(" ") for cells in rows for cell in cells[1:] if cell]
    return all(name.startswith(" ") for name in header[1:]) and 2 * sum(spaced) > len(spaced)


def _empty_at_end(cells: list[str]) -> int:
    return len(list(takewhile(lambda cell: not cell.strip(), reversed(cells))))


def _check_is_header(cells: list[str], where: str, line: int) -> None:
    cells = [cell.strip() for cell in cells if cell.strip()]
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    if not numbers or cells == list(map(str, range(len(cells)))):  # As pandas names columns.
        return
    doubt = (
        f"{where}: the header holds numbers such as {numbers[0]}, so it may be a row. If it is, "
        f"give the names as header=[...]. If not, pass header={line}."
    )
    if numbers == cells:
        raise DataError(f"read: {doubt}")
    if numbers[0] == cells[0] or any("." in number for number in numbers):
        warn(doubt)


def _guess_delimiter(head: bytes, usual: str) -> str:
    """The usual one, unless another cuts the header and the rows to one width where it does not."""

    def fit(delimiter: str) -> tuple[bool, float]:
        records = find_records(head, delimiter)
        widths = records.fields[~records.blank][:200].tolist()
        width = _usual_width(widths)
        above = widths.index(width) if widths else 0
        agreement = widths.count(width) / max(1, len(widths) - above)
        plausible = width > 1 and (agreement >= 0.8 or (delimiter == usual and not above))
        if above and head.count(f"{delimiter} ".encode()) > head.count(delimiter.encode()) / 2:
            plausible = False  # One column of prose, rather than a table under a title.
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
