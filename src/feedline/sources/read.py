"""Choosing the source for a call of `fl.read`: an extension, or one of the built-in formats."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from feedline import ext
from feedline.data.schema import ColumnNames
from feedline.data.transform import ErrorPolicy
from feedline.errors import ArgumentError, check_int, warn
from feedline.ext import registry
from feedline.io.formats import FORMATS
from feedline.io.formats.arguments import check_text_options
from feedline.io.formats.base import Format, Options, StreamedFormat
from feedline.io.stores.context import StorageContext
from feedline.io.stores.patterns import Listing
from feedline.order.spec import ORDER_1
from feedline.sources.discovery.data_files import (
    MANIFESTS,
    TREE,
    choose_files,
    common_format,
    files_of,
    in_no_format,
    named_together,
    partitions_of,
)
from feedline.sources.discovery.hub import find_data
from feedline.sources.discovery.split_names import splits_by_name, warn_of_several_splits
from feedline.sources.discovery.table_logs import check_table_logs
from feedline.sources.extensions.read import open_folder, open_format, open_in_folder
from feedline.sources.extensions.shards import ReadSettings
from feedline.sources.files import Files
from feedline.sources.media_files.coco import COCO, Coco
from feedline.sources.media_files.metadata import METADATA, Metadata
from feedline.sources.media_files.tree import Tree
from feedline.sources.streamed.source import StreamedFiles
from feedline.sources.tables.source import TableFiles


@dataclass(frozen=True)
class ReadCall:
    """The arguments of `read`, after the checks that need no file."""

    locations: Sequence[str]
    context: StorageContext
    config: str | None
    split: str | None
    revision: int | str | None
    format: str | registry.Reader | type[ext.Format] | None
    selected: ColumnNames
    options: Options
    policy: ErrorPolicy
    classes: Sequence[str] | None = None

    def open(self) -> Files:
        if isinstance(found := self.extension_or_files(), Files):
            return found
        assert self.format is None or isinstance(self.format, str)
        return open_files(
            found, self.format, self.selected, self.options, self.policy, self.classes
        )

    def extension_or_files(self) -> Files | list[Listing]:
        """The source of an extension, or else the files that the location has."""
        reader = registry.reader_of(self.format)
        if isinstance(reader, type):
            return self._of_folder(reader)
        # Only the Hub has revisions here, and `find_data` says so of any other.
        revision = None if self.revision is None else str(self.revision)
        listings = find_data(self.locations, self.context, self.config, self.split, revision)
        if self.format is None and in_no_format(listings):
            reader = registry.by_extension([file.path for file in files_of(listings)])
        if isinstance(reader, ext.Format):
            return open_format(reader, listings, self._settings(reader.name))
        if reader is not None:
            return self._of_folder(reader)
        assert self.format is None or isinstance(self.format, str)
        if delta := check_table_logs(listings, self.format, may_switch=True):
            folder, table = delta
            return open_in_folder(table, folder, self.context, self._settings(table.name))
        return listings

    def _of_folder(self, kind: type[ext.Source]) -> Files:
        if self.config is not None:
            raise ArgumentError(f"read: config is not for format={kind.name!r}. Name its folder.")
        settings = self._settings(kind.name)
        return open_folder(kind, self.locations, self.context, settings, self.split, self.revision)

    def _settings(self, name: str) -> ReadSettings:
        check_options(self.options, name, self.classes)
        if self.options.encoding is not None:
            raise ArgumentError(f"read: encoding is not for format={name!r}.")
        return ReadSettings(
            self.selected, self.policy, self.options.types, guessed=self.format is None
        )


def open_files(
    listings: Sequence[Listing],
    asked: str | None,
    selected: ColumnNames,
    options: Options,
    policy: ErrorPolicy,
    classes: Sequence[str] | None,
) -> Files:
    """The source for listings in a built-in format. `asked` is the `format` argument."""
    chosen, kind = choose_files(listings, asked)
    named = named_together(chosen)
    stored = common_format(files_of(named)) if kind == METADATA else kind
    check_options(options, stored, classes)
    if kind in MANIFESTS:
        for found in (found for found in named if found.how == "folder"):
            paths = [file.path[len(found.root) + 1 :] for file in found.files]
            warn_of_several_splits(found.root, splits_by_name(paths))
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


def _warn_of_coco(source: Files) -> None:
    """Read as plain JSON, a file of COCO annotations is one huge row."""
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
    """The source for files that have been chosen and named. A tree has no `reader`."""
    partitions = partitions_of(listings)
    if reader is None:
        return Tree(listings, selected, partitions, classes)
    files = files_of(listings)
    if isinstance(reader, StreamedFormat):
        return StreamedFiles(files, kind, selected, partitions, reader, policy)
    return TableFiles(files, kind, selected, partitions, reader)


def check_options(options: Options, kind: str, classes: Sequence[str] | None) -> None:
    """Refuse the arguments of `read` that are invalid, or are not for the format `kind`."""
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
