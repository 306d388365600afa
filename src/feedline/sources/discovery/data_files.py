"""Which of a location's files are the data, and what their format is.

Videos and NumPy's files often lie beside other data, so they count only where there is no other.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain, compress, islice
from urllib.parse import unquote

import pyarrow as pa

from feedline.errors import ArgumentError, DataError, StorageError, check_choice, listed, warn
from feedline.ext import registry
from feedline.io.formats import ALIASES, FORMATS, array_format_of, format_of
from feedline.io.formats.listing import unpacked
from feedline.io.stores.file import File, for_each, total_size
from feedline.io.stores.listing import with_relative_names
from feedline.io.stores.patterns import Listing, is_about_the_data, shared_folder
from feedline.sources.index.file import MAGIC
from feedline.sources.media_files.coco import COCO
from feedline.sources.media_files.metadata import METADATA, is_metadata, metadata_files
from feedline.sources.media_files.tree import classes_like_train, hint_at_videos, is_media, is_video
from feedline.sources.tokens.options import TOKENS

TREE = "files"
MANIFESTS = (COCO, METADATA)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_NOT_DATA = ("config.json", "dataset_dict.json", "dummy_data.zip")
_TEXTS = ("text", "json", "csv", "tsv", "libsvm")
"""The formats whose extensions are often mixed up."""
_EXTENSIONS = tuple(extension for entry in FORMATS.values() for extension in entry.extensions)
_MOST_SUSPECTS = 8


def choose_files(listings: Sequence[Listing], kind: str | None) -> tuple[list[Listing], str]:
    """Narrow the listings to the files that are data, and find their format unless it is given."""
    if kind is not None:
        known = [*FORMATS, TREE, *MANIFESTS]
        if (kind := ALIASES.get(kind, kind)) not in known:
            check_choice("format", kind, [*known, TOKENS, *registry.names(registry.FORMAT_GROUP)])
            raise ArgumentError(f"read: the files of format={kind!r} cannot be indexed.")
    listings = list(map(_without_indexes, listings))
    if kind in MANIFESTS:
        chosen = metadata_files if kind == METADATA else _coco_files
        return [found._replace(files=chosen(found)) for found in listings], kind
    if kind == TREE:
        return [
            _with_classes(found, _candidates(found, asked=True), None) for found in listings
        ], TREE
    if kind is None and (is_row := _row_test_of_tree(listings)):
        return [
            _with_classes(found, _tree_files(found, is_row), is_row) for found in listings
        ], TREE
    listings = [unpacked(found, kind) for found in listings]
    # Cached, because each file's format is needed twice, and there may be a million files.
    by_name = cache(array_format_of if _are_arrays(listings, kind) else format_of)
    listings = [found._replace(files=_data_files(found, kind, by_name)) for found in listings]
    return listings, kind or common_format(files_of(listings), by_name)


def files_of(listings: Sequence[Listing]) -> list[File]:
    return [file for found in listings for file in found.files]


def named_together(listings: Sequence[Listing]) -> list[Listing]:
    """The listings, with each file named relative to the folder that all of them share."""
    files = iter(with_relative_names(files_of(listings)))
    return [found._replace(files=list(islice(files, len(found.files)))) for found in listings]


def in_no_format(listings: Sequence[Listing]) -> bool:
    """Whether none of the files has a format that feedline reads by itself."""
    paths = _candidate_paths(listings)
    return not any(format_of(p) or array_format_of(p) or is_media(p) or is_video(p) for p in paths)


def data_among(paths: list[str]) -> list[str]:
    """The paths that are data. Videos and arrays count only where there is no other data."""
    return list(filter(_is_data, paths)) or [p for p in paths if is_video(p) or array_format_of(p)]


def _is_data(path: str) -> bool:
    name = posixpath.basename(path)
    known = is_media(name) or format_of(name) is not None
    return known and name not in _NOT_DATA and not is_about_the_data(name)


def _candidates(found: Listing, *, asked: bool) -> list[File]:
    """The files that may be data, without the READMEs and licences that a folder also holds.

    If the user `asked` for a format, everything that a glob matches is data.
    """
    if found.how == "file" or (found.how == "glob" and asked):
        return found.files
    return [file for file in found.files if not is_about_the_data(file.name)] or found.files


def _candidate_paths(listings: Sequence[Listing]) -> Iterator[str]:
    """The paths of `_candidates` one by one, for questions that the first file usually settles."""
    for found in listings:
        others = (file for file in found.files if not is_about_the_data(file.name))
        first = next(others, None)
        for file in found.files if found.how == "file" or first is None else chain([first], others):
            yield file.path


def _without_indexes(found: Listing) -> Listing:
    """An index may lie among its data, under any name, so suspect files are looked into.

    Those are the files with "index" in their names and the files in no known format, as long as
    there are only a few of either.
    """
    if found.how == "file":
        return found
    named = [file for file in found.files if "index" in file.name.lower()]
    # Most names end in a usual extension, and that is the quickest to test.
    unusual = (file for file in found.files if not file.name.endswith(_EXTENSIONS))
    odd = [file for file in unusual if not _is_known(file.name)]
    few = (files for files in (named, odd) if len(files) <= _MOST_SUSPECTS)
    suspects = list(dict.fromkeys(file for files in few for file in files))
    indexes = {file.path for file in compress(suspects, for_each(_is_index, suspects))}
    return found._replace(files=[f for f in found.files if f.path not in indexes] or found.files)


def _is_known(name: str) -> bool:
    return is_media(name) or format_of(name) is not None or is_about_the_data(name)


def _is_index(file: File) -> bool:
    try:
        return file.read(0, len(MAGIC)) == MAGIC
    except (DataError, StorageError):  # It matters only if the file turns out to be data.
        return False


def _row_test_of_tree(listings: Sequence[Listing]) -> Callable[[str], bool] | None:
    """If the listings are a tree of media, the function that says which paths are its rows."""
    files = [file for file in files_of(listings) if not is_about_the_data(file.name)]
    media = [file for file in files if is_media(file.path)]
    if not media:
        has_tables = any(format_of(file.path) for file in files)
        return is_video if not has_tables and any(is_video(file.path) for file in files) else None
    tables = [f for f in files if format_of(f.path)] if len(media) < len(files) else []
    # Counts allow for a caption beside each image, and bytes for a stray plot beside tables.
    if 2 * len(media) < len(tables):
        return None
    mostly = len(media) > 10 * len(tables) or total_size(media) > total_size(tables)
    return is_media if mostly else None


def _with_classes(
    found: Listing, files: list[File], is_row: Callable[[str], bool] | None
) -> Listing:
    """A listing of these files. A split gets the classes that the training split would get."""
    found = found._replace(files=files)
    if files and found.split and (train := found.split.train()):
        rows = _candidates(train, asked=is_row is None)
        if rows := [file for file in rows if is_row is None or is_row(file.path)]:
            return found._replace(classes=classes_like_train(found, train._replace(files=rows)))
    return found


def _tree_files(found: Listing, is_row: Callable[[str], bool]) -> list[File]:
    """The files of a tree that are rows. It warns of those that are left out."""
    if found.how == "file":
        return found.files
    files = _candidates(found, asked=False)
    others = [file.path for file in files if not is_row(file.path)]
    above = [file.path for file in found.split.tables] if found.split else []
    if tables := list(filter(is_metadata, others)) or above:
        warn(
            f"read: the columns of {listed(tables, 3)} are left out, and a row is a file. Pass "
            'format="metadata" for those columns, or format="files" to list all files.'
        )
    if others := [path for path in others if not is_metadata(path)]:
        media = "videos" if is_row is is_video else "images or sounds"
        warn(
            f"read: {listed(others, 3)} are no {media}, and are left out. Use a glob to "
            f'say which files are meant, or format="files" to list all.{hint_at_videos(others)}'
        )
    return [file for file in files if is_row(file.path)]


def _are_arrays(listings: Sequence[Listing], kind: str | None) -> bool:
    """Whether NumPy's files are the data: they were asked for, or there is nothing else."""
    if kind is not None:
        return kind in ("npy", "npz")
    if any(map(format_of, _candidate_paths(listings))):
        return False
    if len(arrays := list(filter(array_format_of, _candidate_paths(listings)))) > 1:
        warn(
            f"read: {listed(arrays, 2)} are read as parts of one table, with rows along their "
            f'first axes. Pass format="{array_format_of(arrays[0])}" to confirm that. For one row '
            'a file, pass format="files" and use decode_array.'
        )
    return bool(arrays)


def _data_files(
    found: Listing, kind: str | None, by_name: Callable[[str], str | None]
) -> list[File]:
    """The files of a folder or a glob that have the format `kind`, or else any known format."""
    files = _candidates(found, asked=kind is not None)
    if found.split and kind is not None:
        return _without_other_formats(files, kind)
    if found.how == "file" or (found.how == "glob" and kind is not None):
        return files
    formats = [by_name(file.path) for file in files]
    chosen = [f for f, its in zip(files, formats, strict=True) if its and kind in (its, None)]
    unknown = [file.path for file in files if not (by_name(file.path) or format_of(file.path))]
    if chosen and unknown:
        hint = hint_at_videos(unknown) if kind is None else ""
        if kind is None and any(is_metadata(file.path) for file in chosen):
            hint = ' To check the files that its rows name, pass format="metadata".'
        if kind is None and (reader := registry.by_extension(unknown)):
            hint = f' To read those, pass format="{reader.name}".'
        warn(
            f"read: {listed(unknown, 3)} in no known format, and left out. "
            f"Use a glob to say which files are meant.{hint}"
        )
    return chosen or files


def _without_other_formats(files: list[File], kind: str) -> list[File]:
    """A split cannot be narrowed by a glob, so `format` drops the files that cannot have it."""

    def may_be(path: str) -> bool:
        its = format_of(path)
        return not is_media(path) and (its in (kind, None) or {its, kind} <= set(_TEXTS))

    return [file for file in files if may_be(file.path)] or files


def _coco_files(found: Listing) -> list[File]:
    """The JSON files of a listing, since COCO's annotations often lie among their images."""
    if found.how == "file":
        return found.files
    files = _candidates(found, asked=False)
    if chosen := [file for file in files if format_of(file.path) == "json"]:
        return chosen
    names = [posixpath.basename(file.path) for file in files]
    raise ArgumentError(
        f"read: {found.root} has no JSON file, but {listed(names, 3)}. Name the file of "
        "annotations, and give the images' folder to decode_image."
    )


def common_format(files: Sequence[File], by_name: Callable[[str], str | None] = format_of) -> str:
    """The one format that the files' extensions stand for. Anything else is an error."""
    formats = Counter(by_name(file.path) for file in files)
    if None in formats:
        unknown = next(file.path for file in files if by_name(file.path) is None)
        names = [*FORMATS, TOKENS, *MANIFESTS, *registry.names(registry.FORMAT_GROUP)]
        raise ArgumentError(
            f"read: the extension of {unknown} stands for no format. Pass format= with one of "
            f"{listed(names)}, or {TREE!r} for a row a file."
        )
    if len(formats) > 1:
        counts = ", ".join(f"{count} {kind}" for kind, count in formats.items())
        raise ArgumentError(
            f"read: the files have several formats ({counts}). Choose one with a glob or "
            "format=, and join the results with fl.concat."
        )
    return str(next(iter(formats)))


def partitions_of(listings: Sequence[Listing]) -> dict[str, pa.Array]:
    """The columns that `key=value` folders give, with a value for each file.

    Only folders below the locations count, and among several locations those that tell them apart.
    """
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
