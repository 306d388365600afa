"""Rows as a table in a terminal. It imports rich, so import it only when a table is wanted."""

import io
import shutil
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from feedline.data.block import Row
from feedline.preview.cells import brief, cut, escaped

_LEAST_COLUMN_WIDTH = 14
_NAME_LETTERS, _NARROW_LETTERS = 100, 28


def shown(value: object, style: str = "") -> Text:
    return Text(escaped(str(value)), style)


def table_of(columns: Mapping[str, str], rows: Sequence[Row], letters: int, width: int) -> Table:
    """`columns` has each one's type. If they do not fit side by side, each gets a line."""
    if rows and len(columns) * _LEAST_COLUMN_WIDTH <= width:
        return _by_rows(columns, rows, letters)
    return _by_columns(columns, rows)


def table_text(columns: Mapping[str, str], rows: Sequence[Row], letters: int) -> tuple[str, int]:
    """Without colours, at the terminal's width; and how many of the rows that has room for."""
    width = max(4 * _LEAST_COLUMN_WIDTH, shutil.get_terminal_size().columns)
    if len(columns) * _LEAST_COLUMN_WIDTH > width:
        rows = rows[: width // _LEAST_COLUMN_WIDTH]
    names = {name: cut(kind, _NAME_LETTERS) for name, kind in columns.items()}
    file = io.StringIO()
    console = Console(
        file=file, width=width, color_system=None, force_terminal=False, force_jupyter=False
    )
    console.print(table_of(names, rows, letters, width))
    return file.getvalue().rstrip(), len(rows)


def _by_rows(columns: Mapping[str, str], rows: Sequence[Row], letters: int) -> Table:
    table = Table(header_style="")
    for name, kind in columns.items():
        table.add_column(_name(name) + "\n" + shown(kind, "dim"), overflow="fold")
    for row in rows:
        table.add_row(*(shown(brief(row.get(name, ""), letters)) for name in columns))
    return table


def _by_columns(columns: Mapping[str, str], rows: Sequence[Row]) -> Table:
    table = Table("column", "type", *(f"row {number}" for number in range(len(rows))))
    for name, kind in columns.items():
        texts = (brief(row.get(name, ""), _NARROW_LETTERS) for row in rows)
        cells = (shown(cut(text, _NARROW_LETTERS)) for text in texts)  # No room for a length.
        table.add_row(_name(name), shown(kind, "dim"), *cells)
    table.columns[0].no_wrap = True
    return table


def _name(name: str) -> Text:
    return shown(cut(str(name), _NAME_LETTERS), "bold")
