"""`Pipeline.head`: the first rows, as a list that shows as a table."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from feedline import scan
from feedline.data.block import Block, Row
from feedline.plan.logical import Op
from feedline.preview.cells import as_html, brief, cut, html_output, plural
from feedline.preview.schema import type_names
from feedline.preview.thumbnails import PictureCell, Thumbnail, has_picture, thumbnails

_MOST_ROWS, _MOST_COLUMNS, _MOST_PICTURES = 50, 40, 100
_CELL_CHARS, _NAME_CHARS = 200, 60
_NO_PICTURES = ("keypoints",)
"""These columns get no thumbnail, although objects x points x 3 is the shape of an image too."""
_CELL = "text-align:left;vertical-align:top;padding:4px 8px;border-bottom:1px solid #8884"
_TEXT = "display:block;max-width:40em;min-width:4em;overflow-wrap:break-word"
_SMALL = "display:block;max-width:20em;font-size:85%;font-weight:normal;overflow-wrap:anywhere"


def head(op: Op, count: int, seed: int) -> list[Row]:
    return HeadRows(op, scan.first_rows(op, count, seed))


class HeadRows(list[Row]):
    """A list of rows. It shows what it holds at the time, so it may be sorted or changed."""

    def __init__(self, op: Op, blocks: Sequence[Block]) -> None:
        super().__init__(row for block in blocks for row in block.rows())
        self._op, self._types = op, type_names(blocks) or dict.fromkeys(op.columns or (), "")
        self._origins = [(row, block.origins) for row, block in zip(self, blocks, strict=True)]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # Not the plan, with its data and its credentials.

    def __repr__(self) -> str:
        from feedline.preview.table import table_text

        if not all(isinstance(row, Mapping) for row in self):
            return super().__repr__()
        rows, columns = self[:_MOST_ROWS], self._columns()
        shown = dict(islice(columns.items(), _MOST_COLUMNS))
        text, count = table_text(shown, rows, _CELL_CHARS) if columns else ("", len(self))
        return "\n".join(filter(None, [text, self._note(count, len(columns))]))

    def _repr_html_(self) -> str | None:
        if not all(isinstance(row, Mapping) for row in self):
            return None
        rows, columns = self[:_MOST_ROWS], self._columns()
        shown = dict(islice(columns.items(), _MOST_COLUMNS))
        cells = dict(islice(self._pictured(rows, shown), _MOST_PICTURES))
        pictures = dict(zip(cells, thumbnails(self._op, list(cells.values())), strict=True))
        lines = [
            "".join(_cell(row.get(name, ""), pictures.get((number, name))) for name in shown)
            for number, row in enumerate(rows)
        ]
        titles = "".join(_title(name, kind) for name, kind in shown.items())
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        return html_output(
            f'<table style="border-collapse:collapse;table-layout:auto"><thead><tr>{titles}</tr>'
            f'</thead><tbody>{body}</tbody></table><p style="opacity:.6">'
            f"{self._note(len(rows), len(columns))}</p>"
        )

    def _columns(self) -> dict[str, str]:
        """The names of the columns, each with its type."""
        names = (name for row in self[:_MOST_ROWS] for name in row) if self else self._types
        return {name: self._types.get(name, "") for name in names}

    def _note(self, rows: int, columns: int) -> str:
        """Write the line below the table, given the `rows` shown and the `columns` in all."""
        of_rows = f"{rows:,} of " * (rows < len(self)) + plural(len(self), "row")
        of_columns = f"{_MOST_COLUMNS} of " * (columns > _MOST_COLUMNS) + plural(columns, "column")
        return f"{of_rows}, {of_columns}"

    def _pictured(
        self, rows: Sequence[Row], columns: Mapping[str, str]
    ) -> Iterator[tuple[tuple[int, str], PictureCell]]:
        origins = {id(row): own for row, own in self._origins}
        masks = self._op.properties.schema.unpadded
        for number, row in enumerate(rows):
            for name in columns if id(row) in origins else ():
                if name not in _NO_PICTURES and has_picture(value := row.get(name)):
                    yield (number, name), PictureCell(value, origins[id(row)], name in masks)


def _title(name: str, kind: str) -> str:
    below = as_html(cut(kind, _NAME_CHARS), f"{_SMALL};opacity:.6")
    return f'<th style="{_CELL}">{as_html(cut(str(name), _NAME_CHARS))}{below}</th>'


def _cell(value: Any, picture: Thumbnail | None) -> str:
    text = brief(value, _CELL_CHARS)
    if picture is None:
        content = as_html(text, _TEXT)
    elif picture.jpeg:
        source = f"data:image/jpeg;base64,{base64.b64encode(picture.jpeg).decode()}"
        content = f'<img src="{source}" alt="" style="max-width:none">{as_html(text, _SMALL)}'
    else:
        problem = f"No picture: {cut(picture.problem, _CELL_CHARS)}"
        content = as_html(text, _TEXT) + as_html(problem, f"{_SMALL};opacity:.6")
    return f'<td style="{_CELL}">{content}</td>'
