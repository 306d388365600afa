"""What the first lines of a CSV file say: its delimiter, its column names, where its rows start."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError, listed, warn
from feedline.io.formats.base import Options
from feedline.io.formats.csv_records import CsvRecords, Quoting, find_records, with_doubled_quotes
from feedline.io.formats.encoding import NOT_UTF8, TextStream
from feedline.io.formats.records import too_long

NO_HEADER = "For a file without a header, pass the names as header=[...], or header=False."

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?\r?\n')
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_UNNAMED = re.compile(r"|Unnamed: 0(\.\d+)?")
"""How pandas heads its index, and what that becomes if the file is read and written again."""
_MOST_TITLE_LINES = 20
_LEAST_LINES = 3


class CsvHeader(NamedTuple):
    """What the first lines of one file say about how to read it."""

    delimiter: str
    names: tuple[str, ...]
    first: int
    """The offset of the first row."""
    quotes: bool = True
    padding: int = 0
    """Columns after the named ones that hold nothing, as spreadsheets write them."""
    spaced: bool = False
    """Whether a space follows each delimiter, and is no part of the cell."""
    line: int = 0
    """The number of the header's line, or 0 if the file has none."""
    last_line: int = 0
    """The line after which rows start, unless `first_row` says otherwise."""
    unnamed: int = 0
    """How many of the first columns have no name, as when pandas writes its index."""
    mostly_quoted: bool = True
    """Whether the writer seems to quote cells even if they do not need it."""


def quoting_of(options: Options, quotes: bool) -> Quoting:
    """The quoting of a file, given the options and its header's `quotes`."""
    quote = (options.quote or '"') if quotes else ""
    return Quoting(quote, "" if options.escape in (None, quote) else str(options.escape))


def read_header(text: TextStream, options: Options, usual: str) -> CsvHeader:
    _hold_first_lines(text, options)
    start, delimiter = text.first, options.delimiter
    if hint := _EXCEL_HINT.match(text.head, start):
        start, delimiter = hint.end(), delimiter or hint[1].decode(errors="replace")
    headerless = options.header is False or isinstance(options.header, tuple)
    first_row = _start_of_line(text.head, options.first_row or 1)
    first_row = len(text.head) if first_row is None else first_row
    if headerless:
        start = max(start, first_row)
    elif isinstance(options.header, int):
        if (own := _start_of_line(text.head, options.header)) is None:
            raise DataError(
                f"read: {text.file.path}: header={options.header}, but there is no such line "
                f"in its first {len(text.head):,} bytes."
            )
        start = max(start, own)
    head, quotes = text.head[start:], options.quote is not False
    delimiter = delimiter or _guess_delimiter(head, usual, quoting_of(options, quotes))
    if delimiter in (options.quote, options.escape):
        raise DataError(
            f"read: {text.file.path}: its delimiter {delimiter!r} is given as quote or escape."
        )
    mostly_quoted = True
    if delimiter == "\t" and options.quote is None and options.escape is None:
        quotes = has_sound_quotes(head)
        mostly_quoted = 2 * (head.count(b'\t"') + head.count(b'\n"')) >= head.count(b"\n")
    line = text.head.count(b"\n", 0, start)
    header = CsvHeader(delimiter, (), start, quotes, last_line=line, mostly_quoted=mostly_quoted)
    if isinstance(options.header, tuple):
        return header._replace(names=options.header)

    records = find_records(head, delimiter, quoting_of(options, quotes))
    filled = np.flatnonzero(~records.blank)
    if headerless and (len(filled) or (head and "" in (options.nulls or ()))):
        width = records.fields[filled[0] if len(filled) else 0]
        return header._replace(names=_names([""] * width, text.file.path))
    if not len(filled):
        return header._replace(first=len(text.head))
    header = _named(header, text, records, options)
    if options.first_row is not None and options.first_row <= header.last_line:
        raise DataError(
            f"read: {text.file.path}: first_row={options.first_row}, but the header reaches to "
            f"line {header.last_line}. Give a later line, or the header's real line as header=."
        )
    return header._replace(first=max(header.first, first_row))


def _named(header: CsvHeader, text: TextStream, records: CsvRecords, options: Options) -> CsvHeader:
    """Add the column names to `header`, from the `records` that start at `header.first`."""
    quoting, filled = quoting_of(options, header.quotes), np.flatnonzero(~records.blank).tolist()
    bounds = (header.first + records.bounds).tolist()
    top = [
        _cells(text.head[bounds[record] : bounds[record + 1]], header.delimiter, quoting)
        for record in filled[: _MOST_TITLE_LINES + 1]
    ]
    titles = 0 if options.header else _title_lines(top, filled, records)
    line = text.head.count(b"\n", 0, bounds[filled[titles]]) + 1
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
    first = bounds[filled[titles] + 1]
    return header._replace(
        names=names,
        first=first,
        padding=padding,
        spaced=_is_spaced(*top[titles:]),
        line=line,
        last_line=text.head.count(b"\n", 0, first - 1) + 1,
        unnamed=len(list(takewhile(_UNNAMED.fullmatch, cells[: len(names) - 1]))),
    )


def _start_of_line(head: bytes, line: int) -> int | None:
    lines = head.split(b"\n", line - 1)
    return len(head) - len(lines[-1]) if len(lines) == line else None


def _hold_first_lines(text: TextStream, options: Options) -> None:
    """See that the head holds a header and a few rows, however wide the table is."""
    while text.head.count(b"\n") < _LEAST_LINES + (options.first_row or 0):
        if len(text.head) - text.head.rfind(b"\n") - 1 > options.max_record_bytes:
            raise too_long(text.file, len(text.head), options)
        if not text.look_further():
            return


def _is_spaced(header: list[str], *rows: list[str]) -> bool:
    """Whether a space follows each delimiter. Quoted cells lack it, so a majority is enough."""
    spaced = [cell.startswith(" ") for cells in rows for cell in cells[1:] if cell]
    return all(name.startswith(" ") for name in header[1:]) and 2 * sum(spaced) > len(spaced)


def _empty_at_end(cells: list[str]) -> int:
    return len(list(takewhile(lambda cell: not cell.strip(), reversed(cells))))


def starts_like_a_row(cells: Sequence[str]) -> bool:
    """Whether the numbers in a header are enough to doubt it, whatever stands below."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    if not numbers or [*cells] == list(map(str, range(len(cells)))):  # As pandas names columns.
        return False
    return numbers[0] == cells[0] or any("." in number for number in numbers)


def _check_is_header(cells: list[str], where: str, line: int) -> None:
    cells = [cell.strip() for cell in cells if cell.strip()]
    if not starts_like_a_row(cells):
        return
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    doubt = (
        f"{where}: the header holds numbers such as {numbers[0]}, so it may be a row. {NO_HEADER} "
        f"If it is the header, pass header={line}."
    )
    if numbers == cells:
        raise DataError(f"read: {doubt}")
    warn(doubt)


def _guess_delimiter(head: bytes, usual: str, quoting: Quoting) -> str:
    """The delimiter that best cuts the header and the rows to one width, or else the usual one."""

    def fit(delimiter: str) -> tuple[bool, float]:
        records = find_records(head, delimiter, quoting)
        widths = records.fields[~records.blank][:200].tolist()
        width = _usual_width(widths)
        above = widths.index(width) if widths else 0
        agreement = widths.count(width) / max(1, len(widths) - above)
        plausible = width > 1 and (agreement >= 0.8 or (delimiter == usual and not above))
        if above and head.count(f"{delimiter} ".encode()) > head.count(delimiter.encode()) / 2:
            plausible = False  # One column of prose, rather than a table under a title.
        return plausible and above <= _MOST_TITLE_LINES, agreement - above / 100

    fits = {each: fit(each) for each in dict.fromkeys(usual + _DELIMITERS) if each not in quoting}
    best = max(fits, key=fits.__getitem__)
    return best if fits[best][0] else usual


def _usual_width(widths: list[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width == widths[0], width), default=1)


def has_sound_quotes(head: bytes) -> bool:
    """Whether each quoted field ends at a tab or a line's end.

    Many TSV files use no quoting, and have fields that merely begin with a quotation mark.
    """
    quoted = re.finditer(rb'(?<![^\n\t])"(?:[^"]++|"")*+"(.?)', head, re.DOTALL)
    return all(match[1] in b"\t\r\n" for match in quoted)


def _title_lines(top: list[list[str]], filled: list[int], records: CsvRecords) -> int:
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


def _cells(record: bytes, delimiter: str, quoting: Quoting) -> list[str]:
    record = with_doubled_quotes(record, delimiter, quoting)
    line = record.decode(errors="surrogateescape").rstrip("\r\n")
    if not any(quoting):
        return line.split(delimiter)
    quote, escape = (quoting.quote, None) if quoting.quote else (None, quoting.escape)
    try:
        lines = io.StringIO(line, newline="")
        return next(csv.reader(lines, delimiter=delimiter, quotechar=quote, escapechar=escape), [])
    except csv.Error:
        return [line]


def _names(cells: list[str], where: str) -> tuple[str, ...]:
    if any("\udc80" <= letter <= "\udcff" for cell in cells for letter in cell):
        raise DataError(f"read: {where}: {NOT_UTF8}.")
    names = [cell.strip() or f"column_{index + 1}" for index, cell in enumerate(cells)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(
            f"read: {where}: the header names {listed(twice)} more than once. {NO_HEADER} If it "
            "has two, give the better one's line as header=, or names with first_row=."
        )
    return tuple(names)
