"""Which of a location's files are the data, and what their format is.

Videos and NumPy's files often lie beside other data, so they count only where there is no other.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from urllib.parse import unquote

import pyarrow as pa

from feedline.errors import ArgumentError, check_choice, listed, warn
from feedline.ext import registry
from feedline.io.formats import ALIASES, FORMATS, array_format_of, format_of
from feedline.io.formats.listing import unpacked
from feedline.io.stores.file import File, total_size
from feedline.io.stores.listing import with_relative_names
from feedline.io.stores.patterns import Listing, is_about_the_data, shared_folder
from feedline.sources.index.file import without_indexes
from feedline.sources.media_files.coco import COCO
from feedline.sources.media_files.metadata import METADATA, is_metadata, metadata_files
from feedline.sources.media_files.tree import hint_at_videos, is_media, is_video, numbered_as
from feedline.sources.tokens.options import TOKENS

TREE = "files"
MANIFESTS = (COCO, METADATA)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_NOT_DATA = ("config.json", "dataset_dict.json", "dummy_data.zip")
_TEXTS = ("text", "json", "csv", "tsv", "libsvm")
"""The formats whose extensions are often mixed up."""


def choose_files(listings: Sequence[Listing], kind: str | None) -> tuple[list[Listing], str]:
    """The files that are meant, and their format."""
    if kind is not None:
        known = [*FORMATS, TREE, *MANIFESTS]
        if (kind := ALIASES.get(kind, kind)) not in known:
            check_choice("format", kind, [*known, TOKENS, *registry.names(registry.FORMAT_GROUP)])
            raise ArgumentError(f"read: the files of format={kind!r} cannot be indexed.")
    listings = list(map(without_indexes, listings))
    if kind in MANIFESTS:
        chosen = metadata_files if kind == METADATA else _coco_files
        return [found._replace(files=chosen(found)) for found in listings], kind
    if kind == TREE:
        return [_tree(found, _meant(found, asked=True), None) for found in listings], TREE
    if kind is None and (is_row := _kind_of_tree(listings)):
        return [_tree(found, _tree_files(found, is_row), is_row) for found in listings], TREE
    listings = [unpacked(found, kind) for found in listings]
    by_name = array_format_of if _are_arrays(listings, kind) else format_of
    listings = [found._replace(files=_data_files(found, kind, by_name)) for found in listings]
    return listings, kind or common_format(files_of(listings), by_name)


def files_of(listings: Sequence[Listing]) -> list[File]:
    return [file for found in listings for file in found.files]


def named_together(listings: Sequence[Listing]) -> list[Listing]:
    """With the files of all listings named from the folder that they share."""
    files = iter(with_relative_names(files_of(listings)))
    return [found._replace(files=list(islice(files, len(found.files)))) for found in listings]


def in_no_format(listings: Sequence[Listing]) -> bool:
    """Whether `read` could make nothing of the files without an extension."""
    paths = [file.path for found in listings for file in _meant(found, asked=False)]
    return not any(format_of(p) or array_format_of(p) or is_media(p) or is_video(p) for p in paths)


def data_among(paths: list[str]) -> list[str]:
    """As in any folder, videos and arrays count only where there is no other data."""
    return list(filter(_is_data, paths)) or [p for p in paths if is_video(p) or array_format_of(p)]


def _is_data(path: str) -> bool:
    name = posixpath.basename(path)
    known = is_media(name) or format_of(name) is not None
    return known and name not in _NOT_DATA and not is_about_the_data(name)


def _meant(found: Listing, *, asked: bool) -> list[File]:
    """A folder may hold more than data. If a format was `asked` for, all of a glob is meant."""
    if found.how == "file" or (found.how == "glob" and asked):
        return found.files
    return [file for file in found.files if not is_about_the_data(file.name)] or found.files


def _kind_of_tree(listings: Sequence[Listing]) -> Callable[[str], bool] | None:
    """Which files are rows, if the listings are a tree of media."""
    files = [file for file in files_of(listings) if not is_about_the_data(file.name)]
    media = [file for file in files if is_media(file.path)]
    tables = [f for f in files if format_of(f.path)] if len(media) < len(files) else []
    if not media:
        return is_video if not tables and any(is_video(file.path) for file in files) else None
    # By count, for trees that have a caption beside each file, and by bytes, for a stray plot.
    if 2 * len(media) < len(tables):
        return None
    mostly = len(media) > 10 * len(tables) or total_size(media) > total_size(tables)
    return is_media if mostly else None


def _tree(found: Listing, files: list[File], is_row: Callable[[str], bool] | None) -> Listing:
    """A split's labels are those that the training split would get from the same call."""
    found = found._replace(files=files)
    if files and found.split and (train := found.split.train()):
        rows = _meant(train, asked=is_row is None)
        if rows := [file for file in rows if is_row is None or is_row(file.path)]:
            return found._replace(classes=numbered_as(found, train._replace(files=rows)))
    return found


def _tree_files(found: Listing, is_row: Callable[[str], bool]) -> list[File]:
    if found.how == "file":
        return found.files
    files = _meant(found, asked=False)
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
    if kind is not None:
        return kind in ("npy", "npz")
    files = [file for found in listings for file in _meant(found, asked=False)]
    if any(format_of(file.path) for file in files):
        return False
    if len(arrays := [file.path for file in files if array_format_of(file.path)]) > 1:
        warn(
            f"read: {listed(arrays, 2)} are read as parts of one table, with rows along their "
            f'first axes. Pass format="{array_format_of(arrays[0])}" to confirm that. For one row '
            'a file, pass format="files" and use decode_array.'
        )
    return bool(arrays)


def _data_files(
    found: Listing, kind: str | None, by_name: Callable[[str], str | None]
) -> list[File]:
    files = _meant(found, asked=kind is not None)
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
    """No glob narrows a split, so `format` does, where a file cannot be of that format."""

    def may_be(path: str) -> bool:
        its = format_of(path)
        return not is_media(path) and (its in (kind, None) or {its, kind} <= set(_TEXTS))

    return [file for file in files if may_be(file.path)] or files


def _coco_files(found: Listing) -> list[File]:
    """They often lie among their images."""
    if found.how == "file":
        return found.files
    files = _meant(found, asked=False)
    if chosen := [file for file in files if format_of(file.path) == "json"]:
        return chosen
    names = [posixpath.basename(file.path) for file in files]
    raise ArgumentError(
        f"read: {found.root} has no JSON file, but {listed(names, 3)}. Name the file of "
        "annotations, and give the images' folder to decode_image."
    )


def common_format(files: Sequence[File], by_name: Callable[[str], str | None] = format_of) -> str:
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
