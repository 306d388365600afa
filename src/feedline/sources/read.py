"""From the arguments of `read` to a source."""

import codecs
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from urllib.parse import unquote

import pyarrow as pa

from feedline.data.transform import ErrorPolicy
from feedline.errors import ArgumentError, check_choice, check_int, listed, warn
from feedline.io.formats import ALIASES, FORMATS, format_of
from feedline.io.formats.base import Format, Options, StreamedFormat
from feedline.io.formats.listing import unpacked
from feedline.io.stores.file import File, total_size
from feedline.io.stores.listing import with_relative_names
from feedline.io.stores.patterns import Listing, is_about_the_data, shared_folder
from feedline.plan.read import Source
from feedline.sources.files import Files
from feedline.sources.index.file import without_indexes
from feedline.sources.streamed import StreamedFiles
from feedline.sources.tables import TableFiles
from feedline.sources.tokens.options import TOKENS
from feedline.sources.tree import Tree, is_media

TREE = "files"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def open_files(
    listings: Sequence[Listing],
    kind: str | None,
    selected: tuple[str, ...] | None,
    options: Options,
    policy: ErrorPolicy,
    classes: Sequence[str] | None,
) -> Source:
    listings, kind = choose_files(listings, kind)
    check_options(options, kind, classes)
    files = iter(with_relative_names([file for found in listings for file in found.files]))
    named = [found._replace(files=list(islice(files, len(found.files)))) for found in listings]
    reader = None if kind == TREE else FORMATS[kind].make(options)
    return open_named(named, kind, selected, reader, policy, classes)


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
    files = [file for found in listings for file in found.files]
    if isinstance(reader, StreamedFormat):
        return StreamedFiles(files, kind, selected, partitions, reader, policy)
    return TableFiles(files, kind, selected, partitions, reader)


def choose_files(listings: Sequence[Listing], kind: str | None) -> tuple[list[Listing], str]:
    """The files that are meant, and their format."""
    if kind is not None:
        check_choice("format", kind := ALIASES.get(kind, kind), [*FORMATS, TREE])
    listings = list(map(without_indexes, listings))
    if kind == TREE or (kind is None and _mostly_media(listings)):
        return [found._replace(files=_tree_files(found, kind)) for found in listings], TREE
    listings = [unpacked(found, kind) for found in listings]
    listings = [found._replace(files=_data_files(found, kind)) for found in listings]
    return listings, kind or _common_format([file for found in listings for file in found.files])


def _mostly_media(listings: Sequence[Listing]) -> bool:
    """By count, for trees that have a caption beside each file, and by bytes, for a stray plot."""
    files = [file for found in listings for file in found.files if not is_about_the_data(file.name)]
    media = [file for file in files if is_media(file.path)]
    tables = [file for file in files if format_of(file.path)]
    if not media or 2 * len(media) < len(tables):
        return False
    return len(media) > 10 * len(tables) or total_size(media) > total_size(tables)


def _tree_files(found: Listing, kind: str | None) -> list[File]:
    """With format="files" any file is a row. Without, only images and sounds are."""
    if found.how == "file" or (found.how == "glob" and kind is not None):
        return found.files
    files = [f for f in found.files if not is_about_the_data(f.name)] or found.files
    if kind is None and (others := [file.path for file in files if not is_media(file.path)]):
        warn(
            f"read: {listed(others, 3)} are no images or sounds, and are left out. Use a glob to "
            'say which files are meant, or format="files" to list all.'
        )
    return files if kind else [file for file in files if is_media(file.path)]


def _data_files(found: Listing, kind: str | None) -> list[File]:
    """A folder may hold more than data. Files that were named or matched are all meant."""
    if found.how == "file" or (found.how == "glob" and kind is not None):
        return found.files
    files = [f for f in found.files if not is_about_the_data(f.name)] or found.files
    formats = [format_of(file.path) for file in files]
    chosen = [f for f, its in zip(files, formats, strict=True) if its and kind in (its, None)]
    unknown = [file.path for file, its in zip(files, formats, strict=True) if its is None]
    if chosen and unknown:
        warn(
            f"read: {listed(unknown, 3)} in no known format, and left out. "
            "Use a glob to say which files are meant."
        )
    return chosen or files


def _common_format(files: Sequence[File]) -> str:
    formats = Counter(format_of(file.path) for file in files)
    if None in formats:
        unknown = next(file.path for file in files if format_of(file.path) is None)
        raise ArgumentError(
            f"read: the extension of {unknown} stands for no format. "
            f"Pass format= with one of {listed([*FORMATS, TOKENS])}, or {TREE!r} for a row a file."
        )
    if len(formats) > 1:
        counts = ", ".join(f"{count} {kind}" for kind, count in formats.items())
        raise ArgumentError(
            f"read: the files have several formats ({counts}). Choose one with a glob or "
            "format=, and join the results with fl.concat."
        )
    return str(next(iter(formats)))


def check_options(options: Options, kind: str, classes: Sequence[str] | None) -> None:
    if classes is not None and kind != TREE:
        raise ArgumentError('read: classes is for format="files", whose folders are the classes.')
    check_int("max_record_bytes", options.max_record_bytes, least=1)
    check_int("max_depth", options.max_depth, least=1)
    for name in ("delimiter", "decimal", "header"):
        if getattr(options, name) is not None and kind not in ("csv", "tsv"):
            raise ArgumentError(f"read: {name} is for CSV and TSV, but the format is {kind!r}.")
    delimiter = options.delimiter
    if delimiter is not None and not re.fullmatch(r'[^"\r\n\x80-\U0010ffff]', str(delimiter)):
        raise ArgumentError(f"delimiter must be one ASCII character, but it is {delimiter!r}.")
    if options.decimal is not None:
        check_choice("decimal", options.decimal, (".", ","))
    if options.header is not None and not isinstance(options.header, tuple):
        check_int("header, the number of the header's line,", options.header, least=1)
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
