"""`feedline peek`: shows what a location or a pipeline holds, from its first rows alone."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from rich.filesize import decimal as in_units

from feedline import scan
from feedline.cli.arguments import (
    ReadArguments,
    is_target,
    load_target,
    option,
    with_read_arguments,
)
from feedline.cli.output import Output
from feedline.cli.peek_tokens import Detokenizer, print_decoded
from feedline.cli.sheet import SheetOptions
from feedline.data.block import Block, columns_of
from feedline.data.origin import Origins
from feedline.distributed.lanes import in_lanes
from feedline.errors import ArgumentError, listed
from feedline.loader.loader import Loader
from feedline.order.spec import DEFAULT_ORDER
from feedline.pipeline import Pipeline, op_of
from feedline.plan.logical import Op
from feedline.plan.read import Read
from feedline.preview.cells import plural
from feedline.preview.schema import type_names
from feedline.preview.table import table_of
from feedline.runtime.run import RunOptions
from feedline.sources.discovery.data_files import MANIFESTS, TREE
from feedline.text.backends import Tokenizer
from feedline.text.load import load_tokenizer
from feedline.text.vocabulary import tokenizers_of, warn_if_vocabularies_differ

_ROWS_FOR_TYPES = 16
_CELL_CHARS, _DECODED_CELL_CHARS = 300, 40
_sheet = partial(option, rich_help_panel="With --sheet", metavar="COLUMN")


@with_read_arguments
def peek(
    output: Output,
    arguments: ReadArguments,
    rows: Annotated[int, option("The number of rows to show.", "--rows", "-n", min=0)] = 5,
    shuffle: Annotated[
        bool, option("Show random rows in place of the first ones.", "--shuffle")
    ] = False,
    sheet: Annotated[
        Path | None,
        option(
            "Save the images of the first batch as one PNG, captioned with their class or text. A "
            "video or a list of images is shown as a strip of up to eight.",
            metavar="FILE.png",
        ),
    ] = None,
    images: Annotated[
        str | None,
        _sheet(
            "The column of images, or of lists of them. By default the first that a step decoded, "
            "or that holds or names some."
        ),
    ] = None,
    video: Annotated[str | None, _sheet("The column of videos, in place of --images.")] = None,
    mask: Annotated[
        str | None,
        _sheet(
            "The column of masks to lay over the images, in a color for each id or instance. 0 "
            "stays clear. By default that of decode_image(mask=), or else mask, masks, "
            "mask_file_name, mask.png or seg.png."
        ),
    ] = None,
    boxes: Annotated[
        str | None,
        _sheet("The column of boxes to draw. By default that of decode_image(boxes=), or boxes."),
    ] = None,
    labels: Annotated[
        str | None,
        _sheet(
            "The column with a label for each box. By default category_names or labels, or one of "
            "decode_image's box_columns."
        ),
    ] = None,
    box_format: Annotated[
        str | None,
        _sheet(
            "The format of the boxes: xyxy, xywh, cxcywh or yolo. By default the one that "
            "decode_image had, or xyxy.",
            metavar="NAME",
        ),
    ] = None,
    folder: Annotated[
        str | None, _sheet("The folder at which relative paths start.", metavar="PATH")
    ] = None,
    batch_size: Annotated[
        int, _sheet("The number of images on the sheet.", min=1, metavar=None)
    ] = 16,
    tokenizer: Annotated[
        str | None,
        option(
            "The tokenizer that turns stored ids into text. It takes what tokenize takes. By "
            "default the pipeline's own is used, and without one ids are shown as numbers.",
            metavar="NAME",
        ),
    ] = None,
    max_tokens: Annotated[
        int, option("Leave out the middle of a document that has more tokens than this.", min=1)
    ] = 1024,
) -> None:
    """Show the schema, sizes, splits and first rows of a location or a pipeline.

    It reads only the start of the data. The types are those of the first 16 rows.

    Token ids are shown as text, in which the tokens that get loss are marked.
    """
    location, seed, lanes = arguments.location, 0, 1
    if not is_target(location):
        pipeline, report = _opened(arguments)
    else:
        if isinstance(found := load_target(location), Loader):
            seed, lanes, found = found.seed, found.lanes, found.pipeline
        pipeline, report = found, {"explain": found.explain()}
    op = op_of(pipeline.shuffle() if shuffle else pipeline, "peek")
    pipeline = Pipeline(in_lanes(op, lanes, range(lanes), 1))
    blocks = _first_blocks(pipeline, max(rows, _ROWS_FOR_TYPES), seed)
    report["columns"] = type_names(blocks) or dict.fromkeys(op.columns or (), "unknown")
    report["first_rows"] = [row for block in blocks for row in block.rows()][:rows]
    if is_target(location) or op.properties.schema.tokens or tokenizer is not None:
        decoder = Detokenizer(op.properties.schema, _tokenizers(op, tokenizer, blocks), max_tokens)
        if any(decoded := list(islice(decoder.rows(blocks), rows))):
            report["decoded"] = decoded
        elif tokenizer is not None and decoded:
            raise ArgumentError(
                f"--tokenizer found no ids in the columns {listed(report['columns'])}. It decodes "
                "input_ids. To see text tokenized, name a pipeline that has tokenize."
            )
    if sheet is not None:
        columns = SheetOptions(images, video, mask, boxes, labels, box_format, folder)
        columns.save(pipeline.take(1 if op.properties.grouped else batch_size), seed, sheet)
        report["sheet"] = str(sheet)
    if output.as_json:
        output.json(report)
    else:
        _print(output, report)


def _first_blocks(pipeline: Pipeline, rows: int, seed: int) -> list[Block]:
    op = op_of(pipeline.take(rows), "peek")
    if not op.properties.grouped:
        return list(scan.blocks(op, RunOptions(), seed))
    first = list(scan.rows(op, seed, RunOptions()))[:rows]
    return [Block(columns_of(first), Origins.of(0, "", np.arange(len(first)), seed))]


def _tokenizers(op: Op, name: str | None, blocks: Sequence[Block]) -> dict[str, Tokenizer]:
    """Find the tokenizer of each column: the one that is asked for, or else the plan's."""
    if name is not None:
        columns = (column for block in blocks for column in block.names)
        return dict.fromkeys(columns, load_tokenizer(name))
    warn_if_vocabularies_differ(op)
    return {column: found[0] for column, found in tokenizers_of(op).items()}


def _opened(arguments: ReadArguments) -> tuple[Pipeline, dict[str, Any]]:
    arguments = arguments.one_split(splits := arguments.splits())
    source = arguments.source()
    # Counting more tables than that would read a footer for each.
    few = len(source.files) <= DEFAULT_ORDER.table_group_files
    exact = source.count() if few or source.kind in (TREE, *MANIFESTS) else None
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
        files, rows = plural(report["files"], f"{kind}file"), plural(report["rows"], "row")
        about = "" if report["rows_are_exact"] else "about "
        output.line(f"{files}, {in_units(report['bytes'])}, {about}{rows}", "bold")
    rows, columns = report["first_rows"], report["columns"]
    chars = _DECODED_CELL_CHARS if "decoded" in report else _CELL_CHARS
    output.results.print(table_of(columns, rows, chars, output.results.width))
    if "decoded" in report:
        print_decoded(output, report["decoded"])
    if "sheet" in report:
        output.line(f"Saved {report['sheet']}")
