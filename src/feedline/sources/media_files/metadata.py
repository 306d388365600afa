"""`read(format="metadata")`: the rows of the `metadata.csv` files that lie beside media.

It is the layout of Hugging Face's image, audio and video folders.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from feedline import scan
from feedline.data import column
from feedline.data.block import Block, Columns
from feedline.data.column import ABSENT, Column
from feedline.data.origin import Origin, Origins
from feedline.data.schema import ColumnNames, Projection
from feedline.data.transform import ErrorPolicy, RowError
from feedline.errors import ArgumentError, DataError, DeniedError, NotFoundError, listed, warn
from feedline.io.formats import array_format_of, format_of
from feedline.io.formats.base import Options
from feedline.io.formats.compression import without_compression_suffix
from feedline.io.formats.zip import Zipped
from feedline.io.stores.file import File
from feedline.io.stores.listing import find
from feedline.io.stores.patterns import Listing, matches
from feedline.io.stores.urls import is_web
from feedline.order.indices import Indices
from feedline.plan.read import Read
from feedline.runtime.metrics import Metrics
from feedline.runtime.run import RunOptions
from feedline.sources.discovery.split_names import splits_by_name, warn_if_surely_divided
from feedline.sources.files import Files
from feedline.sources.media_files.manifest import BadRecord, Manifest, ManifestRecords
from feedline.sources.media_files.tree import is_media, is_video
from feedline.sources.objects.values import owned

METADATA = "metadata"
_FILE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_FILE_KEY = re.compile(r"(.*_)?file_name(s?)", re.DOTALL)
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_OUTSIDE = re.compile(r"/|\.\.(/|$)|[a-zA-Z]:/")


def is_metadata(path: str) -> bool:
    return posixpath.basename(without_compression_suffix(path)).lower() in _FILE_NAMES


def metadata_files(found: Listing) -> list[File]:
    """The tables to read. In a folder they need a usual name. One that is named may have any."""
    files = [file for file in found.files if is_metadata(file.path)]
    files = files or list(found.split.tables if found.split else ())
    if found.how == "file" or (found.how == "glob" and all(format_of(f.path) for f in found.files)):
        return files or found.files
    if not files:
        raise NotFoundError(
            f"read: the files that are meant in {found.root} include none of "
            f"{listed(_FILE_NAMES)}. If the table lies elsewhere or has another name, name it."
        )
    folder, count = Counter(posixpath.dirname(file.path) for file in files).most_common(1)[0]
    if count > 1:
        raise ArgumentError(f"read: {folder} has {count} metadata files. Name the one to read.")
    return files


class Metadata(Manifest):
    """The rows are held in memory, as a listing of the media is. Origins are those of `tables`."""

    def __init__(
        self,
        tables: Files,
        listings: Sequence[Listing],
        selected: ColumnNames,
        options: Options,
        policy: ErrorPolicy,
    ) -> None:
        """`tables` has all columns, and skips its bad records. `listings` include the media."""
        if tables.kind == "zip" or isinstance(tables.files[0].store, Zipped):
            raise ArgumentError(
                f'read: format="metadata" cannot name files within an archive, as '
                f"{tables.files[0].path} would. Unpack it."
            )
        self._tables = tables
        rows, bad = _read_whole(tables)
        numbers, offset = (each.astype(np.int64) for each in rows.origins.places())
        file = numbers - tables.first_file

        naming = [name for name, values in rows.columns.items() if _names_files(name, values)]
        if len(rows) and not naming:
            raise DataError(
                f"read: {tables.files[0].path} has no column file_name, file_names, or one that "
                f"ends in _file_name, but {listed(rows.names)}. Rename the column of the files, "
                "or read the table without format=."
            )
        # So that `columns` can leave out one such as `original_file_name`, which names no file.
        used = [name for name in naming if name in (selected or naming)] or naming
        media = _MediaFiles(tables.files, listings)
        paths = _Paths([tables.files[number] for number in file.tolist()], media)
        resolved = {name: paths.resolved(name, rows.columns[name]) for name in used}
        self._media, reasons = list(media.known.values()), paths.reasons
        elsewhere = paths.of_other_splits(listings)
        reasons = {row: why for row, why in reasons.items() if row not in elsewhere}
        good = np.delete(np.arange(len(rows)), [*reasons, *elsewhere])
        self._rows = Block(rows.columns_with(resolved), rows.origins).take(good)

        bad += [BadRecord(int(file[row]), int(offset[row]), why) for row, why in reasons.items()]
        records = ManifestRecords(rows.names, file[good], offset[good], bad)
        super().__init__(tables.files, METADATA, selected, options, policy, records)
        if bare := sorted(set(good.tolist()) - paths.by_row.keys()):
            (first,) = self.places(int(file[bare[0]]), [int(offset[bare[0]])])
            warn(
                f"read: no file is named in {len(bare):,} of the rows, first at {first}. They are "
                "kept. If that is not meant, fill them in or filter them out."
            )
        named = {path for own in paths.by_row.values() for path in own}
        _warn_of_splits(listings, tables.files, named)
        if used == naming and (unnamed := media.unnamed(named)):
            warn(
                f"read: no row of the metadata names {listed(unnamed, 3)}, so they are left out. "
                'Add their rows, or pass format="files" to list all.'
            )

    def fetch(self, index: Indices, needed: Projection) -> Columns:
        rows = self._rows.take(index).only(needed)
        return rows.with_objects(owned)[0].columns_with({})

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"media": self._media}

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return self._tables.origins(file, offsets)

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        return self._tables.whereabouts(file, offsets)


def _read_whole(tables: Files) -> tuple[Block, list[BadRecord]]:
    """All rows of the tables, and the records that could not be parsed."""
    errors = _AllErrors()
    blocks = list(scan.blocks(Read(tables), RunOptions(workers=0), metrics=errors))
    rows = Block.concat(blocks or [Block({}, Origins.of(0, "", np.arange(0), 0))])
    bad = [BadRecord(e.place[0] - tables.first_file, e.place[1], e.reason) for e in errors.all]
    return rows, bad


def _warn_of_splits(listings: Sequence[Listing], tables: Sequence[File], named: set[str]) -> None:
    """Warn if one table lies above the folders of several splits, and names files in them."""
    for found in (found for found in listings if found.how == "folder"):
        start = len(found.root) + 1
        own = [table.path[start:] for table in tables if table.path.startswith(f"{found.root}/")]
        paths = [file.path[start:] for file in found.files if file.path in named]
        if len(splits_by_name(own)) == 1:
            warn_if_surely_divided(found.root, paths)


def _elsewhere(listings: Sequence[Listing]) -> Callable[[str], bool]:
    """A function that says whether a path belongs to a split other than the one being read."""
    splits = [found.split for found in listings if found.split]
    return lambda path: any(split.is_elsewhere(path) for split in splits)


class _AllErrors(Metrics):
    """Keeps every bad row, where `Metrics` keeps only some."""

    def __init__(self) -> None:
        super().__init__()
        self.all: list[RowError] = []

    def log_error(self, row_error: RowError) -> None:
        self.all.append(row_error)


def _names_files(name: str, values: Column) -> bool:
    """Whether a column names files: by its own name, or by a key in its cells, as a chat may."""
    if _FILE_KEY.fullmatch(name):
        return True
    if isinstance(values, pa.Array):
        return "file_name" in str(values.type)
    return any(map(_FILE_KEY.fullmatch, set(_keys_within(values))))


def _keys_within(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        if isinstance(item, dict | list):
            yield from _keys_within(item)


class _Paths:
    """Turns the names in cells into the full paths of files that exist."""

    def __init__(self, tables: Sequence[File], media: "_MediaFiles") -> None:
        """`tables` has, for each row, the table that it came from."""
        self._tables, self._media = tables, media
        self.reasons: dict[int, str] = {}
        """For each bad row, what is wrong with it."""
        self.by_row: dict[int, list[str]] = {}
        """The files of each row that names any."""

    def of_other_splits(self, listings: Sequence[Listing]) -> set[int]:
        """If several splits share a table, its rows that belong to the others."""
        if not any(found.split for found in listings):
            return set()
        own = {file.path for found in listings for file in found.files}
        is_elsewhere, rows = _elsewhere(listings), set()
        for row, table in enumerate(self._tables):
            paths = self.by_row.get(row, [])
            if not own.isdisjoint(paths):
                continue
            if table.path not in own:
                rows |= {row} if paths or row not in self.reasons else set()
            elif any(map(is_elsewhere, paths)) and is_metadata(table.path):
                rows.add(row)
        return rows

    def resolved(self, name: str, values: Column) -> Column:
        cells = enumerate(column.cells(values, name))
        return column.compact([self._cell(row, name, cell) for row, cell in cells])

    def _cell(self, row: int, key: str, value: Any) -> Any:
        if (match := _FILE_KEY.fullmatch(key)) is None:
            if isinstance(value, dict):
                return {name: self._cell(row, name, item) for name, item in value.items()}
            return [self._cell(row, "", v) for v in value] if isinstance(value, list) else value
        if value is None or value is ABSENT or value == "":  # An empty cell of CSV is "".
            return value or None
        if not match[2]:
            return self._path(row, key, value)
        if not isinstance(value, list):
            problem = f"{key} must be a list, as JSON and Parquet have, but it is {value!r:.60}"
            self.reasons[row] = problem
            return None
        return [self._path(row, key, name) for name in value]

    def _path(self, row: int, key: str, name: Any) -> str | None:
        if not isinstance(name, str):
            self.reasons[row] = f"{key} holds {name!r:.60}, which is no file's name"
            return None
        relative = posixpath.normpath(name.replace("\\", "/"))
        if "://" in name or _OUTSIDE.match(relative):
            self.reasons[row] = (
                f"{key} holds {name!r:.200}, which leads out of the folder. To allow that, read "
                "the table without format="
            )
            return None
        if (path := self._media.find(relative, self._tables[row])) is None:
            self.reasons[row] = f"{key} holds {name!r:.200}, which does not exist"
            return None
        self.by_row.setdefault(row, []).append(path)
        return path


class _MediaFiles:
    """The files beside the tables. Their folders are listed only if `listings` lack a file."""

    def __init__(self, tables: Sequence[File], listings: Sequence[Listing]) -> None:
        self.known = {file.path: file for found in listings for file in found.files}
        # A table of another name, such as `train.csv`, may well be about some of the files only.
        self._about_all = all(is_metadata(table.path) for table in tables)
        whole = [found for found in listings if found.how == "folder"]
        self._listed = {file.path for found in whole for file in found.files}
        self._is_elsewhere = _elsewhere(listings)
        self._unlistable = {table.path for table in tables if is_web(table.path)}

    def find(self, relative: str, table: File) -> str | None:
        """The full path of a file that a table names, or None if it does not exist.

        If the folder cannot be listed, the file is taken to exist, and an error comes when it is
        fetched.
        """
        folder = posixpath.dirname(table.path)
        if (path := f"{folder}/{relative}") not in self.known and table.path not in self._listed:
            self._list(folder, table)
        if path in self.known or table.path in self._unlistable:
            return path
        if not matches("", relative):  # Listings leave out paths such as `_raw/a.jpg`.
            return path if table.store.beside(replace(table, path=path), "") else None
        # macOS stores the accents in a name apart from their letters.
        spellings = (f"{folder}/{normalize(form, relative)}" for form in _FORMS)
        return next(filter(self.known.__contains__, spellings), None)

    def unnamed(self, named: set[str]) -> list[str]:
        """The media files that no row names, although the tables should name them all."""
        paths = (path for path in self.known if self._about_all and path not in named)
        media = (
            path for path in paths if is_media(path) or is_video(path) or array_format_of(path)
        )
        return [path for path in media if not self._is_elsewhere(path)]

    def _list(self, folder: str, table: File) -> None:
        self._listed.add(table.path)
        try:
            found = [] if is_web(folder) else find(f"{folder}/", table.store.context)
        except DeniedError:
            self._unlistable.add(table.path)
        else:
            self.known |= {file.path: file for each in found for file in each.files}
