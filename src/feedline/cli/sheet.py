"""The contact sheet that `peek` saves."""

from pathlib import Path
from typing import Any

from feedline.data.block import Row
from feedline.errors import ArgumentError, check_columns, listed
from feedline.media.image.contact_sheet import contact_sheet, is_images
from feedline.pipeline import Pipeline
from feedline.sources.tree import is_media

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*")
_CAPTIONS = ("folder", "label", "cls", "caption", "txt", "text")


def save_sheet(batch: Pipeline, column: str | None, path: Path) -> None:
    """Save the images in `column`, or in the first that seems to have any, decoded if need be."""
    rows = list(batch.rows())
    first = rows[0] if rows else {}
    decoded = (name for name, cell in first.items() if is_images([cell]))
    held = (name for name, cell in first.items() if _holds_image(cell))
    named = (name for name, cell in first.items() if isinstance(cell, str) and is_media(cell))
    column = column or next(decoded, None) or next(held, None) or next(named, None)
    if column is None:
        raise ArgumentError(
            f"--sheet found no images in the columns {listed(first)}. Name one with --images."
        )
    check_columns("--images", [column], first)
    if not is_images([first[column]]):
        rows = list(batch.decode_image(column).rows())
    try:
        contact_sheet([row[column] for row in rows], path, _captions(rows, column))
    except OSError as error:
        raise ArgumentError(f"--sheet: cannot write {path}: {error.strerror}.") from error


def _holds_image(cell: Any) -> bool:
    if isinstance(cell, dict):  # As the Hub stores them.
        return _holds_image(cell.get("bytes")) or is_media(str(cell.get("path")))
    return isinstance(cell, bytes) and cell.startswith(_SIGNATURES)


def _captions(rows: list[Row], column: str) -> list[object] | None:
    name = next((name for name in _CAPTIONS if name in rows[0] and name != column), None)
    return None if name is None else [row.get(name, "") for row in rows]
