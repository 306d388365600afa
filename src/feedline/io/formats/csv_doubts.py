"""Finds signs that a CSV file is being misread. Each gives a warning, and none changes a row.

An ordinary file must draw no warning, so a sign is something that a well-formed table hardly ever
has.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.errors import listed
from feedline.io.formats.base import Options
from feedline.io.formats.csv_header import NO_HEADER, CsvHeader, has_sound_quotes, starts_like_a_row
from feedline.io.formats.csv_records import SPARK, SPARK_REMEDY, masked, quoted_fields
from feedline.io.formats.csv_types import MISSING
from feedline.io.formats.records import line_bounds
from feedline.order.indices import Indices

_SPARK_PART = re.compile(r"part-\d{5,}-[^/]*[-.]c\d{3}\.[^/]+$")
_NUMBER = re.compile(r"(?i)[-+]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf|infinity)")
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum):?")
_NEEDLESS_QUOTES = re.compile(rb'"[^\s"#,;][^\t\r\n",;]*+"(?![^\t\r\n])')
"""Excel also quotes a cell for a comma, Spark for a leading #, and Go for a leading space."""
_NO_QUOTING = "Pass quote=False if quotation marks are plain text in this file, or else quote='\"'."
_ROWS, _COLUMNS, _FIELDS = 100, 40, 300
"""How many are looked at one by one: of a file's sample, and quoted fields of a chunk."""
_MOST_UPPER_ROWS = 2


class Doubt(NamedTuple):
    """A warning to give, unless one of its `kind` has been given."""

    kind: str
    message: str
    columns: Sequence[str] = ()
    """The columns in which it explains words among numbers, so that they draw no second warning."""


class CsvSample(NamedTuple):
    """The first rows of one file, as text."""

    path: str
    header: CsvHeader
    cells: Mapping[str, pa.Array]
    whole: bool
    """Whether the sample reaches to the end of the file."""


def doubt_of_quotes(path: str, data: bytes, header: CsvHeader, *, multiline: bool) -> Doubt | None:
    """Look in whole records for signs that the default `quote` and `escape` do not fit."""

    def doubt(start: int, problem: str) -> Doubt:
        example = data[start : start + 60].decode(errors="replace").splitlines()[0]
        return Doubt("quotes", f"read: {path}: the cell that starts with `{example}` {problem}")

    as_spark = f"seems to have a backslash as its escape, and is garbled. {SPARK_REMEDY}"
    if not header.quotes:
        cell = re.search(rb'"(?<![^\n\t]")[^"\n]*\\"', data) if b'\\"' in data else None
        sound = cell and has_sound_quotes(masked(data, header.delimiter, SPARK))
        return doubt(cell.start(), as_spark) if cell and sound else None

    codes, delimiter = np.frombuffer(data, np.uint8), header.delimiter.encode()
    opens, closes = quoted_fields(data, header.delimiter, multiline=multiline)
    after = codes.take(closes + 1, mode="clip")
    runs_on = (after != ord(delimiter)) & (after != ord("\n")) & (after != ord("\r"))
    cell_end = re.compile(rb"[ \t]*(%b|\r|\n|\Z)" % re.escape(delimiter))
    for start, close in np.column_stack([opens, closes])[runs_on][:_FIELDS].tolist():
        if not cell_end.match(data, close + 1):
            if b'\\"' in data[start : close + 1]:
                return doubt(start, as_spark)
            lost = "goes on after its closing quote, so it loses its quotes and may swallow rows"
            return doubt(start, f"{lost}. {_NO_QUOTING}")
    if _SPARK_PART.search(path) and b"\\" in data:
        pairs = np.flatnonzero((codes[:-1] == ord("\\")) & np.isin(codes[1:], list(b'\\"')))
        fields = np.searchsorted(closes, pairs)
        inside = fields[np.append(opens, len(data))[fields] < pairs]
        if len(inside):
            return doubt(opens[inside[0]], as_spark)
    if delimiter == b"\t" and (found := _unquoted_tsv(data, header, opens, closes)):
        return doubt(found[0], f"{found[1]}. {_NO_QUOTING}")
    return None


def _unquoted_tsv(
    data: bytes, header: CsvHeader, opens: Indices, closes: Indices
) -> tuple[int, str] | None:
    """The offset of a well-formed pair of quotes that is more likely to be text, and why."""
    codes, lines = np.frombuffer(data, np.uint8), line_bounds(data)
    tight = (codes[opens + 1] > ord(" ")) & (codes[closes - 1] > ord(" "))
    first, last = (np.searchsorted(lines, edge, "right") - 1 for edge in (opens, closes))
    tabs = len(header.names) + header.padding - 1
    for field in np.flatnonzero((first < last) & tight & (tabs > 0))[:_FIELDS].tolist():
        spanned = range(first[field], last[field] + 1)
        if all(data.count(b"\t", lines[n], lines[n + 1]) == tabs for n in spanned):
            return opens[field], f"joins {len(spanned)} lines, each of which looks like a row"
    if not header.mostly_quoted:
        for start in opens[(first == last) & tight][:_FIELDS].tolist():
            if _NEEDLESS_QUOTES.match(data, start):
                return start, "loses its quotes, which it has no need of"
    return None


def doubt_of_empty_rows(path: str) -> Doubt:
    """For an empty row above a filled one. Those at the end are usual in spreadsheets."""
    return Doubt(
        "empty rows",
        f'read: {path}: a row whose cells are all empty is left out. Pass nulls=[""] to keep such '
        "rows, which is how pandas and Polars write a row of nulls, or nulls=[] to confirm.",
    )


def doubts_of_rows(files: Sequence[CsvSample], options: Options) -> Iterator[Doubt]:
    """Look for a header that is really a row, and for rows that are units, totals or an index."""
    for file in files:
        top = {
            name: [(cell or "").strip() for cell in file.cells[name][:_ROWS].to_pylist()]
            for name in islice(file.cells, _COLUMNS)
        }
        if options.header is None and len(top) > 1 and (*top,) in zip(*top.values(), strict=True):
            message = f"read: {file.path}: its header recurs as a row, as in joined files."
            yield Doubt("header", f"{message} Read the parts, or pass header=1 and filter.", [*top])
        elif options.header is None and (sign := _sign_of_no_header(file, top, files)):
            message = f"read: {file.path}: its first line may be a row, since {sign}. {NO_HEADER}"
            yield Doubt("header", f"{message} If it is the header, pass header={file.header.line}.")
        if options.pandas_index is None and file.header.unnamed:
            yield from _pandas_index(file, top)
        if options.first_row is None and file.header.line:
            yield from _upper_rows(file, top, options)
        if options.footer is None and file.whole:
            yield from _totals(file, top)


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell not in MISSING]


def _are_numbers(cells: Sequence[str], least: int = 1) -> bool:
    return len(filled := _filled(cells)) >= least and all(map(_NUMBER.fullmatch, filled))


def _form(cell: str) -> str | None:
    """The pattern of a number, boolean, date or numbered file, or None for a possible name."""
    if _NUMBER.fullmatch(cell):
        return "0"
    if cell.lower() in ("true", "false"):
        return "true"
    return re.sub(r"\w+", "w", cell) if re.search(r"\d[-/:.]\w", cell) else None


def _sign_of_no_header(
    file: CsvSample, top: Mapping[str, list[str]], files: Sequence[CsvSample]
) -> str | None:
    if starts_like_a_row(file.header.names):  # That has drawn a warning already.
        return None
    columns = {
        name: filled
        for place, (name, cells) in enumerate(top.items(), 1)
        if (filled := _filled(cells)) and name not in (f"column_{place}", *MISSING)
    }
    forms = {name: set(map(_form, cells)) for name, cells in columns.items()}
    formed = {name: own for name, own in forms.items() if None not in own}
    if any(_form(name) is None for name in formed):  # A word above numbers or dates is a name.
        return None
    if any(name.isidentifier() and _are_prose(cells) for name, cells in columns.items()):
        return None
    alike = [name for name, own in formed.items() if _form(name) in own]
    if alike and not _are_labels(alike):
        return f"{alike[0]!r:.60} looks like the cells below it"
    for name, cells in columns.items():
        if len(set(cells)) > 1 and 10 * cells.count(name) > len(cells) and name not in alike:
            return f"{name!r:.60} is also a value in its column"
        ending = sum(cell.endswith((".", "!", "?")) for cell in cells)
        if len(name.split()) > 2 and name.endswith((".", "!")) and 2 * ending > len(cells):
            return f"{name!r:.60} is a sentence, like the cells below it"
    headers = [each.header.names for each in files if each.header.names]
    if _SPARK_PART.search(file.path) and headers.count(file.header.names) == 1:
        return "Spark writes no header by default"
    apart = (len(a) == len(b) and set(a).isdisjoint(b) for a, b in combinations(headers, 2))
    if len(headers) > 2 and file.header.names and all(apart):
        return "no two files start alike"
    return None


def _are_prose(cells: Sequence[str]) -> bool:
    """Whether the cells are so many, and all so long, that a single word cannot be one of them."""
    return len(cells) >= 10 and all(cell.count(" ") > 1 for cell in cells)


def _are_labels(names: Sequence[str]) -> bool:
    """Whether numbers may be column names: years, rising steps, or pandas' count from 0."""
    if not all(name.isascii() and name.isdecimal() and len(name) < 9 for name in names):
        return False
    numbers = list(map(int, names))
    rising = len(numbers) > 1 and numbers == sorted(set(numbers))
    return rising or numbers == [0] or all(1900 <= number <= 2100 for number in numbers)


def _pandas_index(file: CsvSample, top: Mapping[str, list[str]]) -> Iterator[Doubt]:
    name = file.header.names[0]
    if (cells := top.get(name)) and all(map(str.isdecimal, cells)):
        yield Doubt(
            "index",
            f"read: {file.path}: the column {name!r} has no name in the file, and looks like the "
            "index that pandas writes. As a feature, it would give away the order of the rows. "
            'Pass pandas_index="drop" to leave it out, or "keep".',
        )


def _upper_rows(file: CsvSample, top: Mapping[str, list[str]], options: Options) -> Iterator[Doubt]:
    """Look for units or a second header: first rows with words in all columns of numbers."""
    for rows in range(_MOST_UPPER_ROWS, 0, -1):
        numeric = {name: cells for name, cells in top.items() if _are_numbers(cells[rows:], 2)}
        upper = [_filled([cells[row] for cells in numeric.values()]) for row in range(rows)]
        if not all(row and not any(re.match(r"[-+.,]?\d", cell) for cell in row) for row in upper):
            continue
        words = [word for row in upper for word in row]
        named = [name for name, cells in numeric.items() if _filled(cells[:rows])]
        if any(map(_NUMBER.fullmatch, words)) or _are_declared_text(named, options):
            return
        line = file.header.last_line + rows
        yield Doubt(
            "upper rows",
            f"read: {file.path}: above its columns of numbers it has {listed(words, 3)}, which "
            f"may be units or a second header. Pass first_row={line + 1} to start below that, "
            f"header={line} if it has the names, or types={{{named[0]!r}: str}} if it is data.",
            named,
        )
        return


def _are_declared_text(names: Sequence[str], options: Options) -> bool:
    return any(options.types.get(name) in (pa.string(), pa.large_string()) for name in names)


def _totals(file: CsvSample, top: Mapping[str, list[str]]) -> Iterator[Doubt]:
    """Look for a last row that holds a column's sum, and has a label or a gap that others lack."""
    rows = max(map(len, file.cells.values()), default=0) - 1
    if rows < 2:
        return
    last = {name: (file.cells[name][rows].as_py() or "").strip() for name in top}
    numeric = [name for name, cells in top.items() if _are_numbers(cells[:rows])]
    labels = [n for n in top if _TOTAL.fullmatch(last[n]) and last[n] not in top[n][:rows]]
    odd = [n for n in numeric if last[n] and not _NUMBER.fullmatch(last[n])]
    gaps = [n for n in top if not last[n] and all(top[n][:rows])]
    totals = [name for name in numeric if _NUMBER.fullmatch(last[name])]
    # Without a label, it takes more rows to rule out chance: 1, 2 and 3 would pass for a sum.
    summed = [name for name in totals if _ends_in_its_sum(file.cells[name], 2 if labels else 3)]
    stands_out = labels or odd or gaps or len(summed) > 1
    if (summed and stands_out) or (labels and totals and (gaps or set(labels) <= set(odd))):
        yield Doubt(
            "totals",
            f"read: {file.path}: its last row, {listed(last.values(), 4)}, looks like a row of "
            "totals. Pass footer=1 to leave it out, or footer=0 if it is data.",
            odd,
        )


def _ends_in_its_sum(cells: pa.Array, least: int) -> bool:
    for mark, other in (".,", ",."):
        digits = pc.replace_substring(pc.ascii_trim_whitespace(cells), other, "")
        digits = pc.replace_substring(digits, mark, ".")
        plain = pc.fill_null(pc.match_substring_regex(digits, r"^-?\d{1,30}(\.\d*)?$"), False)
        numbers = pc.if_else(plain, digits, "0").cast(pa.float64()).to_numpy()
        above, total = numbers[:-1], numbers[-1]
        if total and np.count_nonzero(above) >= least and np.isclose(above.sum(), total, 1e-6, 0):
            return True
    return False
