"""How a data set in the Hub's layout assigns files to splits, by its README or by their names."""

import posixpath
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.errors import DataError

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(\r?\n|\Z)", re.DOTALL)
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_BREAK = r"[-._ 0-9]"
_IN_A_FOLDER = rf"(^|/|{_BREAK})(WORDS)({_BREAK}[^/]*)?/"
_IN_THE_NAME = rf"(^|/|{_BREAK})(WORDS){_BREAK}[^/]*$"


class Config(NamedTuple):
    folder: str
    patterns: dict[str, list[str]] | None
    """For each split, globs from the data set's root. None leaves it to the files' names."""
    default: bool = False


def configs_in(readme: bytes, path: str) -> dict[str, Config]:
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


def _config(entry: dict[str, Any]) -> Config:
    folder, files = _joined(entry.get("data_dir") or ""), entry.get("data_files")
    default = bool(entry.get("default")) or entry["config_name"] == "default"
    if files is None:
        return Config(folder, None, default)
    if isinstance(files, list) and any(isinstance(each, dict) for each in files):
        files = {each["split"]: each["path"] for each in files}
    splits = files if isinstance(files, dict) else {"train": files}
    patterns = {
        str(split): [
            _joined(folder, each) for each in ([globs] if isinstance(globs, str) else globs)
        ]
        for split, globs in splits.items()
    }
    return Config(folder, patterns, default)


def _joined(*parts: str) -> str:
    """A path that cannot lead out of the data set."""
    return posixpath.normpath(posixpath.join("/", *parts)).strip("/")


def splits_by_name(paths: Sequence[str]) -> dict[str, list[str]]:
    """The Hub's default rules: `data/x-00000-of-00002`, else folders' names, else files' names.

    >>> splits_by_name(["my_train.csv", "dev.csv", "contest.csv"])
    {'train': ['my_train.csv'], 'validation': ['dev.csv']}
    """
    splits: dict[str, list[str]] = {split: [] for split in _WORDS}
    for path in paths:
        if shard := _SHARD.fullmatch(path):
            splits.setdefault(shard[1], []).append(path)
    for rule in (_IN_A_FOLDER, _IN_THE_NAME):
        if not any(splits.values()):
            for split, words in _WORDS.items():
                splits[split] = list(filter(re.compile(rule.replace("WORDS", words)).search, paths))
    return {split: found for split, found in splits.items() if found} or {"train": list(paths)}


def split_folder(path: str) -> str:
    """A path as far as its first folder that is named for a split. Empty if there is none."""
    named = re.search(_IN_A_FOLDER.replace("WORDS", "|".join(_WORDS.values())), path)
    return path[: named.end() - 1] if named else ""
