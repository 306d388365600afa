"""Draws rows as a table in a terminal. It imports rich, so import it only when it is needed."""

import io
import shutil
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from feedline.data.block import Row
from feedline.preview.cells import brief, cut, escaped

_LEAST_COLUMN_WIDTH = 14
_NAME_CHARS, _NARROW_CHARS = 100, 28


def shown(value: object, style: str = "") -> Text:
    """Make text that is safe to print: rich reads no markup in it, and a terminal no codes."""
    return Text(escaped(str(value)), style)


def table_of(columns: Mapping[str, str], rows: Sequence[Row], chars: int, width: int) -> Table:
    """Make a table of `columns`, by name and type. If they are too wide, each gets a line."""
    if rows and len(columns) * _LEAST_COLUMN_WIDTH <= width:
        return _by_rows(columns, rows, chars)
    return _by_columns(columns, rows)


def table_text(columns: Mapping[str, str], rows: Sequence[Row], chars: int) -> tuple[str, int]:
    """Return the table as plain text at the terminal's width, and how many rows it has room for."""
    width = max(4 * _LEAST_COLUMN_WIDTH, shutil.get_terminal_size().columns)
    if len(columns) * _LEAST_COLUMN_WIDTH > width:
        rows = rows[: width // _LEAST_COLUMN_WIDTH]
    names = {name: cut(kind, _NAME_CHARS) for name, kind in columns.items()}
    file = io.StringIO()
    console = Console(
        file=file, width=width, color_system=None, force_terminal=False, force_jupyter=False
    )
    console.print(table_of(names, rows, chars, width))
    return file.getvalue().rstrip(), len(rows)


def _by_rows(columns: Mapping[str, str], rows: Sequence[Row], chars: int) -> Table:
    table = Table(header_style="")
    for name, kind in columns.items():
        table.add_column(_name(name) + "\n" + shown(kind, "dim"), overflow="fold")
    for row in rows:
        table.add_row(*(shown(brief(row.get(name, ""), chars)) for name in columns))
    return table


def _by_columns(columns: Mapping[str, str], rows: Sequence[Row]) -> Table:
    table = Table("column", "type", *(f"row {number}" for number in range(len(rows))))
    for name, kind in columns.items():
        texts = (brief(row.get(name, ""), _NARROW_CHARS) for row in rows)
        cells = (shown(cut(text, _NARROW_CHARS)) for text in texts)  # No room for a length.
        table.add_row(_name(name), shown(kind, "dim"), *cells)
    table.columns[0].no_wrap = True
    return table


def _name(name: str) -> Text:
    return shown(cut(str(name), _NAME_CHARS), "bold")
