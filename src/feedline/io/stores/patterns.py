"""What a listing holds, and the rules for globs and ignored names that all stores share."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from feedline.io.stores.file import File

OUTPUT_PLAN = "_feedline.jsonl"
"""What `write_parquet` puts in its folder first. It writes `_SUCCESS` last."""

_TOOLS_OWN = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", OUTPUT_PLAN)
_WILDCARD = re.compile(r"[*?\[]")
_ARCHIVED_TOOL_FOLDERS = frozenset({"__MACOSX", "__pycache__", ".git", ".ipynb_checkpoints"})
_ARCHIVED_NOTES = re.compile(r"(readme|licen[cs]e|notice)(\.(md|txt))?", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog)(\.\w+)?|dataset_infos?\.json|.*\.(md|crc)",
    re.IGNORECASE,
)
_NUMBERS = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


class ClassFolders(NamedTuple):
    """How a split's folders become labels, if its files turn out to be a tree."""

    level: int = 0
    """Which of a path's folders is the class. 0 is the first below the listing's root."""
    names: Sequence[str] = ()
    """The classes, in the order of their labels. If it is empty, they are sorted by name."""


class Split(NamedTuple):
    """What is known about the rest of a data set, when only one split of it is read."""

    train: "Callable[[], Listing | None]"
    """Lists the training split, unless this is that split or there is none."""
    is_elsewhere: Callable[[str], bool]
    """Whether a path is in another split, and not in this one."""
    tables: Sequence[File] = ()
    """The metadata files that lie in a folder above the split, and belong to no split."""
    correction: str = ""
    """If release 0.1.0 chose other files: why its states do not fit, and how to go on."""


class Listing(NamedTuple):
    """The files that one location names."""

    files: list[File]
    root: str
    """The folder that the location spells out."""
    how: Literal["file", "folder", "glob"]
    unmatched: Sequence[str] = ()
    """If a glob matches nothing, some of what its folder does hold."""
    split: Split | None = None
    classes: ClassFolders | None = None
    """Like `split`, it is set only if the files are a split of a data set."""
    hidden: frozenset[str] = frozenset()
    """In a remote store, the names in `root` that were passed over, such as `_delta_log`."""


def is_ignored(name: str) -> bool:
    """Whether a name is one that tools leave beside data, such as `_SUCCESS` or `.DS_Store`."""
    if name.startswith(".") or name in _TOOLS_OWN:
        return True
    # Markers and logs of Spark and Delta Lake. `_col=1` and `_train.csv` are data.
    return name.startswith("_") and "=" not in name and "." not in name


def is_ignored_member(path: str) -> bool:
    """`is_ignored` for a path in an archive.

    An archive keeps paths as they were typed, such as `.cache/data/a.jpg`, so a folder whose name
    starts with a dot hides nothing.
    """
    *folders, name = path.split("/")
    in_tool_folder = not _ARCHIVED_TOOL_FOLDERS.isdisjoint(folders)
    return is_ignored(name) or in_tool_folder or _ARCHIVED_NOTES.fullmatch(name) is not None


def is_about_the_data(name: str) -> bool:
    """Whether a file describes the data and holds none, as a README or a licence does."""
    return _ABOUT_THE_DATA.fullmatch(name) is not None


def shared_folder(paths: Sequence[str]) -> str:
    """The deepest folder that holds all the paths or URLs, with its last slash.

    >>> shared_folder(["s3://b/train/a1.txt", "s3://b/train/a2.txt", "s3://b/trains/a.txt"])
    's3://b/'
    """
    folder, last = min(paths), max(paths)
    folder = folder[: folder.rfind("/") + 1]
    while not last.startswith(folder):
        folder = folder[: folder.rfind("/", 0, -1) + 1]
    return folder


def split_glob(path: str) -> tuple[str, str]:
    """The folder before the first wildcard, and the pattern within it, which may be empty."""
    wildcard = _WILDCARD.search(path)
    if wildcard is None:
        return path, ""
    cut = path.rfind("/", 0, wildcard.start())
    return path[:cut] or "/", path[cut + 1 :]


def matches(pattern: str, path: str) -> bool:
    """Whether a relative path is one that `glob` finds on disk, or lies in a folder that it finds.

    >>> matches("**/*.txt", "a/b/c.txt"), matches("a/*", "a/b/c.txt"), matches("*.txt", "a/c.txt")
    (True, True, False)
    """
    parts, names = pattern.split("/") if pattern else [], path.split("/")
    # A pattern that spells out an underscore or a dot asks for such names.
    if not any(part.startswith(("_", ".")) for part in parts) and any(map(is_ignored, names)):
        return False
    if not parts:
        return True
    depths = {0}
    for part in parts:
        within = [depth for depth in depths if depth < len(names)]
        if part == "**":
            depths = {end for depth in within for end in _visible_depths(names, depth)}
        else:
            depths = {depth + 1 for depth in within if _fits(part, names[depth])}
    return any(not any(map(is_ignored, names[depth:])) for depth in depths)


def _fits(part: str, name: str) -> bool:
    return fnmatchcase(name, part) and (part.startswith(".") or not name.startswith("."))


def _visible_depths(names: list[str], depth: int) -> range:
    hidden = (at for at in range(depth, len(names)) if names[at].startswith("."))
    return range(depth, next(hidden, len(names)) + 1)


def expand_numbers(location: str) -> Iterator[str]:
    """The locations that ranges of numbers stand for.

    >>> list(expand_numbers("part-{08..10}.tar"))
    ['part-08.tar', 'part-09.tar', 'part-10.tar']
    """
    if not (numbers := _NUMBERS.search(location)):
        yield location
        return
    first, last = numbers.groups()
    for number in range(int(first), int(last) + 1):
        for rest in expand_numbers(location[numbers.end() :]):
            yield f"{location[: numbers.start()]}{number:0{len(first)}}{rest}"
