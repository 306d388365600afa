"""From the arguments of `read` to a source."""

import codecs
import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from feedline.data.schema import ColumnNames
from feedline.data.transform import ErrorPolicy
from feedline.errors import ArgumentError, check_int, listed, warn
from feedline.io.formats import FORMATS
from feedline.io.formats.arguments import check_text_options
from feedline.io.formats.base import Format, Options, StreamedFormat
from feedline.io.stores.patterns import Listing, shared_folder
from feedline.order.spec import ORDER_1
from feedline.sources.choice import (
    MANIFESTS,
    TREE,
    choose_files,
    common_format,
    files_of,
    named_together,
)
from feedline.sources.coco import COCO, Coco
from feedline.sources.files import Files
from feedline.sources.metadata import METADATA, Metadata
from feedline.sources.split_names import splits_by_name
from feedline.sources.streamed import StreamedFiles
from feedline.sources.tables import TableFiles
from feedline.sources.tree import Tree

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def open_files(
    listings: Sequence[Listing],
    asked: str | None,
    selected: ColumnNames,
    options: Options,
    policy: ErrorPolicy,
    classes: Sequence[str] | None,
) -> Files:
    chosen, kind = choose_files(listings, asked)
    named = named_together(chosen)
    stored = common_format(files_of(named)) if kind == METADATA else kind
    check_options(options, stored, classes)
    if kind in MANIFESTS:
        _warn_of_several_splits(named)
    if kind == COCO:
        return Coco(files_of(named), selected, options, policy, classes)
    reader = None if kind == TREE else FORMATS[stored].make(options)
    if kind == METADATA:
        tables = open_named(named, stored, None, reader, ErrorPolicy("skip"), None)
        return Metadata(tables, listings, selected, options, policy)
    source = open_named(named, kind, selected, reader, policy, classes)
    source.correction = max(found.split.correction if found.split else "" for found in named)
    if asked is None and kind == "json" and selected is None and not options.added():
        _warn_of_coco(source)
    return source


def _warn_of_several_splits(listings: Sequence[Listing]) -> None:
    for found in (found for found in listings if found.how == "folder"):
        splits = splits_by_name([file.path[len(found.root) + 1 :] for file in found.files])
        if len(splits) > 1:
            warn(
                f"read: by their names, the files in {found.root} are of the splits "
                f"{listed(splits)}, and all are read. Choose one with split=, or use a glob."
            )


def _warn_of_coco(source: Files) -> None:
    """Such a file is one row, which holds all of it."""
    names = source.schema.known
    has_sections = "images" in names and names & {"annotations", "categories"}
    if has_sections and source.size(ORDER_1).rows <= len(source.files):
        warn(
            f"read: {source.files[0].path} looks like COCO annotations, and is read as one row. "
            'Pass format="coco" for a row for each image, or format="json" to confirm this.'
        )


def open_named(
    listings: Sequence[Listing],
    kind: str,
    selected: tuple[str, ...] | None,
    reader: Format | None,
    policy: ErrorPolicy,
    classes: Sequence[str] | None,
) -> Files:
    """The files have been chosen and named. A tree has no `reader`."""
    partitions = partitions_of(listings)
    if reader is None:
        return Tree(listings, selected, partitions, classes)
    files = files_of(listings)
    if isinstance(reader, StreamedFormat):
        return StreamedFiles(files, kind, selected, partitions, reader, policy)
    return TableFiles(files, kind, selected, partitions, reader)


def check_options(options: Options, kind: str, classes: Sequence[str] | None) -> None:
    if classes is not None and kind not in (TREE, COCO):
        raise ArgumentError(
            'read: classes is for format="files", whose folders are the classes, and for "coco".'
        )
    if options.types and kind == COCO:
        raise ArgumentError('read: types has no effect with format="coco". Convert in a map.')
    check_int("max_record_bytes", options.max_record_bytes, least=1)
    check_int("max_depth", options.max_depth, least=1)
    check_text_options(options, kind)
    try:
        codecs.lookup(options.encoding or "utf-8")
    except LookupError as error:
        raise ArgumentError(f"encoding is {options.encoding!r}, which Python lacks.") from error


def partitions_of(listings: Sequence[Listing]) -> dict[str, pa.Array]:
    """The columns that `key=value` folders give. For named files, those that tell them apart."""
    shared = len(shared_folder([f"{found.root}/" for found in listings]))
    if not any("=" in file.path for found in listings for file in found.files):
        return {}
    values = [
        {
            unquote(folder.partition("=")[0]): unquote(folder.partition("=")[2])
            for folder in file.path[shared:].split("/")[:-1]
            if "=" in folder[1:]
        }
        for found in listings
        for file in found.files
    ]
    columns = {}
    for name in dict.fromkeys(name for each in values for name in each):
        cells = [None if each.get(name) == _NULL_PARTITION else each.get(name) for each in values]
        whole = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", cell) for cell in cells if cell is not None)
        columns[name] = pa.array(cells, pa.string()).cast(pa.int64() if whole else pa.string())
    return columns
