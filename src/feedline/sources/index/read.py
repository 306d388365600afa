"""`read(index=)`: loading an index, building it if it is missing, and opening its files."""

import codecs
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data.schema import ColumnNames
from feedline.data.transform import ErrorPolicy
from feedline.errors import ArgumentError, NotFoundError
from feedline.io.formats import ALIASES, FORMATS, format_of
from feedline.io.formats.base import Format, Options, StreamedFormat, TableFormat
from feedline.io.stores.checksums import Checksums
from feedline.io.stores.context import StorageContext
from feedline.io.stores.listing import spelled_out
from feedline.io.stores.local import local_path, read_whole, write_whole
from feedline.io.stores.urls import is_url, public
from feedline.runtime.run import RunOptions
from feedline.sources.discovery.data_files import (
    MANIFESTS,
    TREE,
    choose_files,
    named_together,
    partitions_of,
)
from feedline.sources.discovery.hub import find_data
from feedline.sources.discovery.table_logs import check_table_logs
from feedline.sources.files import Files
from feedline.sources.index.build import scan_files
from feedline.sources.index.file import Index, edges
from feedline.sources.index.locations import Locations
from feedline.sources.index.records import IndexedRecords
from feedline.sources.index.tables import IndexedTables
from feedline.sources.read import check_options, open_named
from feedline.sources.streamed.source import StreamedFiles

_CSV = ("csv", "tsv")


@dataclass(frozen=True)
class IndexedRead:
    """A call of `read` that has an index."""

    path: str
    locations: Sequence[str]
    context: StorageContext
    config: str | None
    split: str | None
    revision: str | None
    format: str | None
    selected: ColumnNames
    options: Options
    policy: ErrorPolicy
    classes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.format in MANIFESTS:
            raise ArgumentError(
                f'read: index is not for format="{self.format}", whose rows are counted without it.'
            )

    def load(self, storage_options: Mapping[str, Any] | None = None) -> Index | None:
        """The index at `path`. None if it is missing, and can be built there."""
        if not is_url(self.path):
            path = local_path("index", self.path)
            return Index.from_bytes(read_whole("read", path), self.path) if path.exists() else None
        # Not through the download cache, which would miss that an index was replaced.
        context = StorageContext(storage_options, sites=self.locations)
        try:
            return Index.from_bytes(context.get(self.path), public(self.path))
        except NotFoundError:
            raise NotFoundError(
                f"read: the index {public(self.path)} does not exist, and cannot be written there. "
                "Build it on a disk with `feedline index`, and copy it to that place."
            ) from None

    def build(self, options: RunOptions, *, update: bool = False) -> Index:
        """Build and write the index. If several ranks call at once, the others wait and load it."""
        path = local_path("an index that is to be written", self.path)
        with _locked(path):
            earlier = self.load()
            if earlier is not None and not update:
                return earlier
            index = self._scan(options, earlier)
            write_whole("read", path, index.to_bytes())
            return index

    def open(self, index: Index) -> Files:
        """Nothing is listed. Some file is read, so that an index of other data is noticed."""
        self.check(index)
        kind, counts, reader = index.kind, index.counts, self._reader(index.kind)
        firsts = edges(counts.ranges if reader else np.zeros(len(index.files.names), np.int64))
        checksums = Checksums(
            public(self.path), index.files.names, firsts, edges(counts.lengths), counts.checksums
        )
        listings = self._locations(index).listings(index.files, checksums)
        files = [file for found in listings for file in found.files]
        if not isinstance(reader, StreamedFormat):  # Else a sample is read anyway.
            files[0].read(0, 1)
        if isinstance(reader, TableFormat):
            return IndexedTables(files, self.selected, partitions_of(listings), reader, index)
        source = open_named(listings, kind, self.selected, reader, self.policy, self.classes)
        if isinstance(source, StreamedFiles) and reader is not None:
            return IndexedRecords(source, reader, self.policy, index)
        return source

    def check(self, index: Index) -> None:
        """Refuse an index that was built with arguments that give other rows."""
        built, given = dict(index.arguments), self._arguments(index.kind)
        given["format"] = given["format"] or built["format"]
        built["format"] = index.kind
        # A column of CSV that is left out cannot spoil a row, so with no bad row, fewer will do.
        kept, wanted = built.get("columns"), given.get("columns")
        if not index.counts.bad.any() and (kept is None or (wanted and set(wanted) <= set(kept))):
            given["columns"] = kept
        for name in given | built:
            if (value := given.get(name)) != built.get(name):
                raise self._built_otherwise(
                    f"with {name}={built.get(name)!r}, but here it is {value!r}"
                )

    def _locations(self, index: Index | None, *, pinned: bool = True) -> Locations:
        files = index.files if index and pinned else None
        locations = Locations(self.locations, self.context, self.revision, files)
        if index and locations.digest != index.files.locations:
            raise self._built_otherwise("for another location, glob or list of files")
        return locations

    def _built_otherwise(self, how: str) -> ArgumentError:
        return ArgumentError(
            f"read: the index {public(self.path)} was built {how}. "
            "Read as it was built, or give index= another path."
        )

    def _arguments(self, kind: str) -> dict[str, Any]:
        """The arguments that decide which rows exist, in the form in which JSON gives them back."""
        asked = self.format and ALIASES.get(self.format, self.format)
        given: dict[str, Any] = {"format": asked, "config": self.config, "split": self.split}
        if isinstance(self._reader(kind), StreamedFormat):
            options = self.options
            given["types"] = {name: str(each) for name, each in options.types.items()}
            given["encoding"] = options.encoding and codecs.lookup(options.encoding).name
            given["max_depth"] = int(options.max_depth)
            given |= json.loads(json.dumps(options.added(), default=int))
        if kind in _CSV:
            header = self.options.header
            given |= {name: getattr(self.options, name) for name in ("delimiter", "decimal")}
            given["header"] = list(header) if isinstance(header, tuple) else header and int(header)
            given["multiline"] = bool(self.options.multiline)
        if kind in (*_CSV, "npz"):
            given["columns"] = self.selected and sorted(self.selected)
        return given

    def _reader(self, kind: str) -> Format | None:
        check_options(self.options, kind, self.classes)
        return None if kind == TREE else FORMATS[kind].make(self.options)

    def _scan(self, options: RunOptions, earlier: Index | None) -> Index:
        found = find_data(self.locations, self.context, self.config, self.split, self.revision)
        own = os.path.abspath(os.path.expanduser(self.path))
        found = [each._replace(files=[f for f in each.files if f.path != own]) for each in found]
        check_table_logs(found, self.format, may_switch=False)
        chosen, kind = choose_files(found, self.format)
        listings = named_together(chosen)
        reader, locations = self._reader(kind), self._locations(earlier, pinned=False)
        files = locations.file_list(listings, earlier.files if earlier else None)
        source = open_named(listings, kind, self.selected, reader, self.policy, self.classes)
        arguments = self._arguments(kind)
        # What a read without `format` would take the files for.
        arguments["format"] = (self.format and format_of(source.files[0].path)) or kind
        return Index(kind, arguments, files, *scan_files(source, reader, self.policy, options))


def index_path(index: object) -> str:
    if not isinstance(index, str | os.PathLike) or not os.fspath(index):
        raise ArgumentError(f"index must be the path of a file, but it is {index!r:.60}.")
    path = os.fspath(index)
    path = spelled_out(path)[0] if path.startswith("file://") else path
    if os.path.isdir(os.path.expanduser(path)):
        raise ArgumentError(f"index is {path}, which is a folder. Give the path of a file.")
    return path


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a lock beside the index. The system frees it if the process is killed."""
    from filelock import FileLock

    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The lock's file is hidden, so that no listing takes it for data.
            stack.enter_context(FileLock(path.with_name(f".{path.name}.lock")))
        except OSError as error:
            raise ArgumentError(
                f"read: the index {path} cannot be written ({error.strerror}). "
                "Give index= a path in a folder that can."
            ) from error
        yield
