"""`feedline peek`: what a location holds, from its first rows alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import typer
from rich.filesize import decimal as in_units
from rich.table import Table

from feedline import scan
from feedline.cli.arguments import ReadArguments, is_target, load_target, with_read_arguments
from feedline.cli.output import Output, counted, shown, summary
from feedline.data.block import Block, Row
from feedline.data.column import ABSENT, Column
from feedline.errors import ArgumentError, check_columns, listed
from feedline.loader.loader import Loader
from feedline.media.image.contact_sheet import contact_sheet, is_images
from feedline.order.spec import DEFAULT_ORDER
from feedline.pipeline import Pipeline, op_of
from feedline.plan.read import Read
from feedline.runtime.run import RunOptions
from feedline.sources.tree import is_media

_ROWS_FOR_TYPES = 16
_CELL_LETTERS = 300
_LEAST_COLUMN_WIDTH = 14
_PLAIN_NAMES = {str: "string", int: "int64", float: "double", type(None): "null", bytes: "binary"}
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*")
_CAPTIONS = ("folder", "label", "cls", "caption", "txt", "text")


@with_read_arguments
def peek(
    output: Output,
    arguments: ReadArguments,
    rows: Annotated[int, typer.Option("--rows", "-n", min=0, help="How many to show.")] = 5,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Show random rows.")] = False,
    sheet: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Save a batch's images as one picture.")
    ] = None,
    images: Annotated[str | None, typer.Option(metavar="COLUMN", help="For --sheet.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The images on the sheet.")] = 16,
) -> None:
    """Show the schema, sizes, splits and first rows of a location, or of module:pipeline."""
    location = arguments.location
    pipeline, report = _imported(location) if is_target(location) else _opened(arguments)
    pipeline = pipeline.shuffle() if shuffle else pipeline
    op = op_of(pipeline.take(max(rows, _ROWS_FOR_TYPES)), "peek")
    blocks = list(scan.blocks(op, RunOptions()))
    report["columns"] = _schema(blocks) or dict.fromkeys(op.columns or (), "unknown")
    report["first_rows"] = [row for block in blocks for row in block.rows()][:rows]
    if sheet is not None:
        _save_sheet(pipeline.take(batch_size), images, sheet)
        report["sheet"] = str(sheet)
    if output.as_json:
        output.json(report)
    else:
        _print(output, report)


def _imported(target: str) -> tuple[Pipeline, dict[str, Any]]:
    found = load_target(target)
    pipeline = found.pipeline if isinstance(found, Loader) else found
    return pipeline, {"explain": pipeline.explain()}


def _opened(arguments: ReadArguments) -> tuple[Pipeline, dict[str, Any]]:
    arguments = arguments.one_split(splits := arguments.splits())
    source = arguments.source()
    # Counting more tables than that would read a footer for each.
    exact = (
        source.count()
        if source.kind == "files" or len(source.files) <= DEFAULT_ORDER.table_group_files
        else None
    )
    return Pipeline(Read(source)), {
        "format": source.kind,
        "files": len(source.files),
        "bytes": source.stored_bytes,
        "rows": round(source.size(DEFAULT_ORDER).rows) if exact is None else exact,
        "rows_are_exact": exact is not None,
        "splits": splits,
        "config": arguments.config,
        "split": arguments.split,
    }


def _schema(blocks: Sequence[Block]) -> dict[str, str]:
    kinds: dict[str, set[str]] = {}
    for block in blocks:
        for name, column in block.columns.items():
            kinds.setdefault(name, set()).update(_kinds(column))
    return {name: " | ".join(sorted(each)) for name, each in kinds.items() if each}


def _kinds(column: Column) -> set[str]:
    if isinstance(column, pa.Array):
        return {
            str(column.type).replace("large_", "").replace("item: ", "").replace("element: ", "")
        }
    if not isinstance(column, list):
        return {"".join([str(column.dtype), *(f"[{size}]" for size in column.shape[1:])])}
    kinds = {type(cell) for cell in column if cell is not ABSENT}
    return {_PLAIN_NAMES.get(kind, kind.__name__) for kind in kinds}


def _print(output: Output, report: dict[str, Any]) -> None:
    for line in report.get("explain", "").splitlines():
        output.line(line)
    for config, names in report.get("splits", {}).items():
        marked = (
            f"{n} (shown)" if (config, n) == (report["config"], report["split"]) else n
            for n in names
        )
        output.line(f"{config}: {', '.join(marked)}")
    if "format" in report:
        kind = "" if report["format"] == "files" else f"{report['format']} "
        files, rows = counted(report["files"], f"{kind}file"), counted(report["rows"], "row")
        about = "" if report["rows_are_exact"] else "about "
        output.line(f"{files}, {in_units(report['bytes'])}, {about}{rows}", "bold")
    rows, columns = report["first_rows"], report["columns"]
    across = rows and len(columns) * _LEAST_COLUMN_WIDTH <= output.results.width
    output.results.print(_by_rows(columns, rows) if across else _by_columns(columns, rows))
    if "sheet" in report:
        output.line(f"Saved {report['sheet']}")


def _by_rows(columns: dict[str, str], rows: list[Row]) -> Table:
    table = Table(header_style="")
    for name, kind in columns.items():
        table.add_column(shown(name, "bold") + "\n" + shown(kind, "dim"), overflow="fold")
    for row in rows:
        table.add_row(*(shown(_cell(row, name)) for name in columns))
    return table


def _by_columns(columns: dict[str, str], rows: list[Row]) -> Table:
    """For more columns than fit side by side."""
    table = Table("column", "type", *(f"row {number}" for number in range(len(rows))))
    for name, kind in columns.items():
        cells = (shown(_cell(row, name, 2 * _LEAST_COLUMN_WIDTH)) for row in rows)
        table.add_row(shown(name, "bold"), shown(kind, "dim"), *cells)
    table.columns[0].no_wrap = True
    return table


def _cell(row: Row, name: str, letters: int = _CELL_LETTERS) -> str:
    text = summary(row.get(name, ""))
    return text if len(text) <= letters else f"{text[:letters]}…"


def _save_sheet(batch: Pipeline, column: str | None, path: Path) -> None:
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
