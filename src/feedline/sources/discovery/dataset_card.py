"""The `configs` in the YAML header of a data set's README, and the files that their globs name.

These globs mean what they mean to Hugging Face Datasets, so `io/stores/patterns.py` cannot match
them. There, a glob that matches a folder takes all that the folder holds. Here, matching a file
must be told apart from matching its folder, and the rule for hidden names is another one.
"""

import posixpath
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import cache, cached_property
from typing import Any, NamedTuple

from feedline.errors import DataError, NotFoundError, listed, warn
from feedline.io.stores.patterns import is_ignored, split_glob
from feedline.sources.discovery.data_files import data_among
from feedline.sources.discovery.split_words import TRAIN, split_of_name
from feedline.sources.media_files.metadata import is_metadata

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(\r?\n|\Z)", re.DOTALL)
_ONLY_BY_NAME = frozenset(
    ["README.md", "config.json", "dummy_data.zip"]
    + [f"dataset_{what}.json" for what in ("dict", "info", "infos")]
)


class DatasetConfig(NamedTuple):
    folder: str
    patterns: dict[str, list[str]] | None
    """For each split, globs from the data set's root. None leaves it to the files' names."""
    default: bool = False


def configs_in(readme: bytes, path: str) -> dict[str, DatasetConfig]:
    """The `configs` of a README's YAML header, if it has any."""
    header = _FRONT_MATTER.match(readme.decode("utf-8-sig", "replace"))
    if header is None or not re.search(r"^configs\s*:", header[1], re.MULTILINE):
        return {}
    import yaml

    try:
        card = yaml.load(header[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        # Old cards list bare names, which say nothing about files.
        entries = [entry for entry in card["configs"] or () if not isinstance(entry, str)]
        return {str(entry["config_name"]): _config(entry) for entry in entries}
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise DataError(
            f"read: {path}: its configs cannot be understood ({' '.join(problem.split())}). "
            "Mend it, or name the files with a glob."
        ) from error


def _config(entry: dict[str, Any]) -> DatasetConfig:
    folder, files = _joined(entry.get("data_dir") or ""), entry.get("data_files")
    default = bool(entry.get("default")) or entry["config_name"] == "default"
    if files is None:
        return DatasetConfig(folder, None, default)
    if isinstance(files, list) and any(isinstance(each, dict) for each in files):
        files = {each["split"]: each["path"] for each in files}
    splits = files if isinstance(files, dict) else {"train": files}
    patterns = {
        str(split): [
            _joined(folder, each) for each in ([globs] if isinstance(globs, str) else globs)
        ]
        for split, globs in splits.items()
    }
    return DatasetConfig(folder, patterns, default)


def _joined(*parts: str) -> str:
    """A path that cannot lead out of the data set."""
    return posixpath.normpath(posixpath.join("/", *parts)).strip("/")


def folder_of(globs: Collection[str]) -> str:
    """The deepest folder that all the globs spell out."""
    folders = [split_glob(f"/{glob}*")[0] for glob in globs]
    return posixpath.commonpath(folders).strip("/") if globs else ""


def asks_for_hidden(glob: str) -> bool:
    """Whether it spells out a name that listings pass over."""
    return any(map(is_ignored, glob.split("/")))


class Globs:
    """What the globs of one split match among some sorted paths. Dicts serve as ordered sets."""

    def __init__(self, globs: list[str], paths: Collection[str]) -> None:
        self.globs = globs
        self.unmatched: list[str] = []
        self.named: dict[str, None] = {}
        """The files that match, glob after glob."""
        self.reached: dict[str, None] = {}
        """Those, and the files within the folders that match."""
        self.passed_over: list[str] = []
        """Files that match, but that Datasets takes only by their own names."""
        for glob in globs:
            own = {glob: True} if glob in paths else _match(glob, paths)
            notes = _ONLY_BY_NAME - {posixpath.basename(glob)}
            for path in [path for path in own if path.rpartition("/")[2] in notes]:
                self.passed_over.append(path)
                del own[path]
            self.unmatched += [] if own else [glob]
            self.named |= {path: None for path, is_named in own.items() if is_named}
            self.reached |= dict.fromkeys(own)

    @cached_property
    def files(self) -> dict[str, None]:
        """The split's files: those that match, or else those within the folders that match.

        If only folders match, as `train/*` does in a tree of classes, Datasets finds no rows at
        all.
        """
        data = data_among(list(self.reached))
        if any(path in self.named and not is_metadata(path) for path in data or self.reached):
            return self.named
        return self.reached


def _match(glob: str, paths: Collection[str]) -> dict[str, bool]:
    """Map each path that the glob matches to True, and each within a matching folder to False."""
    parts, prefix = glob.split("/") if glob else [], posixpath.join(folder_of([glob]), "")
    parts += ["*"] * (parts[-1:] == ["**"])  # `a*/**` is what lies within, and not `a.csv`.
    hidden, spare = asks_for_hidden(glob), _hidden_names(parts)

    @cache
    def entered(folder: str) -> tuple[set[int], bool, int]:
        """Match a folder once for all of its files.

        It gives the places in the glob that a file's name may continue from, whether the folder or
        one above it has matched, and how many more hidden names the path may have.
        """
        names = folder.split("/") if folder else []
        places, matched = _advance(parts, {0}, None), not parts
        for name in names:
            places = _advance(parts, places, name)
            matched = matched or len(parts) in places
        ignored = not hidden and any(map(is_ignored, names))
        return places, matched, -1 if ignored else spare - _hidden_names([*names, ""])

    found = {}
    for path in (path for path in paths if path.startswith(prefix)):
        folder, _, name = path.rpartition("/")
        places, matched, left = entered(folder)
        if left >= name.startswith(".") and (hidden or not is_ignored(name)):
            named = len(parts) in _advance(parts, places, name)
            if named or matched:
                found[path] = named
    return found


def _advance(parts: list[str], places: set[int], name: str | None) -> set[int]:
    """The places in a glob that can be reached from `places` by matching one more name.

    A place counts the glob's parts that have been used. `**` takes any number of names, even none.
    """
    if name is not None:
        fitting = (at for at in places if at < len(parts) and fnmatchcase(name, parts[at]))
        places = {at + (parts[at] != "**") for at in fitting}
    for at, part in enumerate(parts):
        if part == "**" and at in places:
            places = places | {at + 1}
    return places


def _hidden_names(names: list[str]) -> int:
    """Count a path's hidden names. Datasets allows a path as many of them as its glob has."""
    special = sum(name.startswith("__") for name in names[:-1])
    return special + sum(name.startswith(".") for name in names)


def own_paths(split: str, globs: Mapping[str, Globs], root: str, *, quiet: bool) -> list[str]:
    """The files of one of a config's splits, without those that are plainly another's.

    The other splits need only have been matched against paths that include these.
    """
    own, problems = globs[split], []
    if not own.reached:
        raise NotFoundError(
            f"read: the README of {root} names {', '.join(own.globs) or 'nothing'}, which matches "
            "no file. If this is a partial copy, fetch the rest, or name its files with a glob."
        )
    if own.unmatched:
        problems.append(
            f"names {listed(own.unmatched, 3)}, which matches no file. If this is a partial copy, "
            "fetch the rest"
        )
    paths = dict(own.files)
    for name, other in globs.items():
        shared = [path for path in paths if path in other.files] if name != split else []
        theirs = _belonging_to_other(shared, split, own, name, other)
        if theirs and data_among([p for p in paths if p not in theirs and not is_metadata(p)]):
            paths = {path: None for path in paths if path not in theirs}
            if taken := [path for path in theirs if path in own.named and not is_metadata(path)]:
                problems.append(
                    f"puts {listed(taken, 3)} in both {split!r} and {name!r}. They are left out "
                    f"of {split!r}. A glob reads any files"
                )
        both = [path for path in shared if path in paths and not is_metadata(path)]
        smaller = len(other.files) < len(own.files)
        its = split_of_name(name)
        if both and split_of_name(split) == TRAIN != its and (its or smaller):
            problems.append(
                f"puts {listed(both, 3)} in both {split!r} and {name!r}, and they are read. To "
                "leave them out, name the other files with a glob"
            )
    for problem in () if quiet else problems:
        warn(f"read: the README of {root} {problem}.")
    return list(paths)


def _belonging_to_other(
    shared: list[str], split: str, own: Globs, name: str, other: Globs
) -> dict[str, None]:
    """Of the files that `split` shares with the split `name`, those that belong to the latter.

    Splits such as `all` or `train_small` are meant to overlap with others, so they keep their
    files.
    """
    mine, its = split_of_name(split), split_of_name(name)
    must_not_overlap = None not in (mine, its) and mine != its
    other_is_within = len(shared) == len(other.files) < len(own.files)
    own_is_within = len(own.files) == len(shared) < len(other.files)
    theirs: dict[str, None] = {}
    for path in shared:
        if path not in own.named:  # Only its folder matched.
            goes = path in other.named or (other_is_within and TRAIN == mine != its)
        else:
            marked = next(filter(None, map(split_of_name, path.split("/"))), None)
            is_the_others = other_is_within or (marked == its and not own_is_within)
            goes = must_not_overlap and path not in own.globs and is_the_others
        if goes:
            theirs[path] = None
    # A table of metadata stays with the split for as long as some of its folder does.
    kept = [path for path in own.files if path not in theirs] if theirs else []
    for table in list(filter(is_metadata, theirs)):
        if any(path.startswith(table[: table.rfind("/") + 1]) for path in kept):
            del theirs[table]
    return theirs
