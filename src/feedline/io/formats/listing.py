"""Adjusts a listing for formats: query files are left out, and zip archives become folders."""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from feedline.errors import DataError, NotFoundError, listed, warn
from feedline.io.formats import FORMATS, array_format_of, format_of
from feedline.io.formats.libsvm import QUERY_SUFFIXES
from feedline.io.formats.zip import Zipped, list_members
from feedline.io.stores.file import File, for_each, total_size
from feedline.io.stores.patterns import Listing

_NEVER_EMPTY = ("arrow", "npy", "npz", "parquet", "webdataset", "zip")
"""No writer of these formats leaves a file of 0 bytes, even for no rows."""


def unpacked(found: Listing, kind: str | None) -> Listing:
    """The listing without query files, and with zip archives of data replaced by their members."""
    files = _without_companions(found.files)
    _warn_of_empty(files, kind)
    archives = [file for file in files if file.path[-4:].lower() == ".zip"]
    if not archives or not _are_folders(archives, files, kind):
        return found._replace(files=files)
    members = [member for each in for_each(_members, archives) for member in each]
    if not members:
        raise NotFoundError(f"read: {archives[0].path} holds no file.")
    return Listing(_without_companions(members), found.root, "folder")


def within_zip(location: str) -> tuple[str, str] | None:
    """The archive and the pattern, for a location such as `data.zip/train.csv`."""
    match = re.fullmatch(r"([^*?\[]+?\.zip)/(.+)", location, re.IGNORECASE)
    return match and (match[1], match[2])


def matching(found: Listing, pattern: str) -> Listing:
    """The members of the one archive in `found` that a name, a folder or a glob stands for."""
    (archive,) = found.files
    names = {file.path[len(archive.path) + 1 :]: file for file in _members(archive)}
    if pattern in names:
        return Listing([names[pattern]], names[pattern].path.rpartition("/")[0], "file")
    folder = pattern.rstrip("/")
    files = [f for n, f in names.items() if fnmatchcase(n, pattern) or n.startswith(f"{folder}/")]
    if not files:
        raise NotFoundError(f"read: {archive.path} has no {pattern}, but {listed(names, 10)}.")
    return Listing(_without_companions(files), archive.path, "folder")


def _warn_of_empty(files: list[File], kind: str | None) -> None:
    empty = [file.path for file in files if not file.size]
    cut = [p for p in empty if (array_format_of(p) or format_of(p) or kind) in _NEVER_EMPTY]
    if cut:  # In a bucket, an empty object may stand for a folder such as `out.parquet`.
        folders = {str(folder) for file in files for folder in PurePosixPath(file.path).parents}
        cut = [path for path in cut if str(PurePosixPath(path)) not in folders]
    if cut:
        warn(
            f"read: {listed(cut, 3)}: a file of 0 bytes gives no rows. It was probably cut short. "
            "Fetch or write it again, or delete it."
        )


def _without_companions(files: list[File]) -> list[File]:
    paths = {file.path for file in files}
    return [
        f
        for f in files
        if not (f.path.endswith(QUERY_SUFFIXES) and f.path.rpartition(".")[0] in paths)
    ]


def _are_folders(archives: Sequence[File], files: Sequence[File], kind: str | None) -> bool:
    """Whether the archives are to be read as folders of data files, and not as rows of media."""
    if kind == "zip" or (kind is not None and kind not in FORMATS):
        return False
    # An archive that lies beside other data is most often where that data came from.
    others = {file.path for file in files} - {archive.path for archive in archives}
    if any(map(format_of, others)) or 2 * total_size(archives) < total_size(files):
        return False
    if kind is not None:
        return True
    members = _members(archives[0])
    return 2 * total_size([file for file in members if format_of(file.path)]) > total_size(members)


def _members(archive: File) -> list[File]:
    members = sorted(list_members(archive))
    if twice := [name for name, count in Counter(m.name for m in members).items() if count > 1]:
        raise DataError(f"read: {archive.path} holds {listed(twice)} twice. Write it again.")
    return [Zipped(archive, member).as_file() for member in members]
