"""Which split each file is in, judged by the names of its folders or by its own name.

Hugging Face Datasets puts a file in every split that its path mentions, so it trains on
`val/bullet_train/1.jpg`. Here one name on each path decides, which is called the path's *marker*.
It is the name whose siblings are most clearly named after splits (see `split_words.py`), and of
equally clear ones the outermost. Where a path mentions only one split the two rules agree, and
saved states rely on that.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from feedline.errors import listed, warn
from feedline.sources.discovery.split_words import (
    ANY_SPELLING,
    SPLIT_OF_WORD,
    TRAIN,
    USUAL_SPELLING,
    Clarity,
    are_splits,
    clarity_of,
    count_mentioning,
    is_word_alone,
    mentioned_splits,
    paired,
    spelled_as,
    split_of_name,
    splits_of_siblings,
    with_digits_zeroed,
)

_HUB_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
"""How Datasets names the files that it uploads. The split may have any name."""
_ALL_ARE_READ = "and all are read. Name the folder or the files of one, or choose one with split=."

Splits: TypeAlias = dict[str, dict[str, str]]
"""For each split, its paths, and for each of those the path of its marker, or "" if it has none."""
_Siblings: TypeAlias = dict[str, list[str]]
"""Names, grouped by the folder that holds them. A folder is written as "" or "a/b/"."""


class _Marker(NamedTuple):
    """A folder or a file whose name stands for splits."""

    clarity: Clarity = Clarity.NONE
    path: str = ""
    splits: Sequence[str] = ()


_NO_MARKER = _Marker()


def splits_by_name(paths: Sequence[str]) -> Splits:
    """Divide relative paths into splits. If no name mentions a split, all are in "train".

    Names such as `data/x-00000-of-00002` decide first, then folders' names, then files' names.

    >>> splits_by_name(["train/cat/1.jpg", "val/bullet_train/1.jpg"])
    {'train': {'train/cat/1.jpg': 'train'}, 'validation': {'val/bullet_train/1.jpg': 'val'}}
    >>> list(splits_by_name(["my_train.csv", "dev.csv", "contest.csv"]))
    ['train', 'validation']
    """
    if shards := _hub_shards(paths):
        return _grouped(shards)
    folders, files = _siblings(paths)
    by_folder = _folder_markers(folders)
    if by_folder and not _files_are_clearer(by_folder, files):
        markers = map(by_folder.get, map(_parent, paths))
    else:
        markers = map(_markers(files).get, paths)
    found = (
        (split, path, marker.path)
        for path, marker in zip(paths, markers, strict=True)
        if marker
        for split in marker.splits
    )
    return _grouped(found) or {TRAIN: dict.fromkeys(paths, "")}


def _markers(groups: _Siblings) -> dict[str, _Marker]:
    """The names that stand for splits, by their paths."""
    clarities = {folder: clarity for folder in groups if (clarity := clarity_of(groups[folder]))}
    zeroed = {folder: with_digits_zeroed(groups[folder]) for folder in clarities}
    # An unusual spelling, as in a class called `Train`, is often chance. It counts only for a name
    # that is part of a clear division somewhere.
    divisions = (folder for folder in clarities if clarities[folder] == Clarity.DIVISION)
    any_spelling = {name for folder in divisions for name in zeroed[folder]}
    markers = {}
    for folder, clarity in clarities.items():
        splits_of = splits_of_siblings(set(zeroed[folder]), any_spelling)
        for name, key in zip(groups[folder], zeroed[folder], strict=True):
            if splits := splits_of.get(key):
                markers[folder + name] = _Marker(clarity, folder + name, splits)
    return markers


def _folder_markers(folders: _Siblings) -> dict[str, _Marker]:
    """For each folder that is in a split, the marker that puts it there: itself, or one above."""
    candidates, deciding = _markers(folders), {"": _NO_MARKER}
    # A name that proves to be no split in one place is none in any folder at the same depth.
    ruled_out = {_depth_and_name(_NO_MARKER.path)}
    for parent, names in folders.items():
        outer = deciding[parent]
        for name in names:
            own = candidates.get(parent + name, _NO_MARKER)
            deciding[f"{parent}{name}/"] = own if own.clarity > outer.clarity else outer
            if own.clarity == Clarity.DIVISION > outer.clarity:
                # In `training_data/{train,val}`, the folder that holds splits is none itself.
                ruled_out.add(_depth_and_name(outer.path))
            elif outer.clarity >= Clarity.EXACT and _depth_and_name(outer.path)[1] != name:
                # `val/bullet_train` is a class, and so `holdout/bullet_train` is one too.
                ruled_out.add(_depth_and_name(parent + name))
    return {
        folder: marker
        for folder, marker in deciding.items()
        if _depth_and_name(marker.path) not in ruled_out
    }


def _files_are_clearer(by_folder: dict[str, _Marker], files: _Siblings) -> bool:
    """Whether the files' names should decide, although some folders mention splits."""
    markers = by_folder.values()
    depth = min(marker.path.count("/") for marker in markers)
    if not any(USUAL_SPELLING.search(marker.path) for marker in markers):
        # Datasets overlooks such folders, as `Train`, and goes by a `train.csv` beside them.
        outer = (name for folder in files if folder.count("/") <= depth for name in files[folder])
        return any(map(USUAL_SPELLING.search, outer))
    if any(marker.clarity != Clarity.MENTION for marker in markers):
        return False
    # A pair of files counts for more than a mention, as in `bullet_train/{train,val}_1.jpg`.
    near = (folder for folder in files if folder in by_folder or folder.count("/") < depth)
    return any(paired(count_mentioning(files[folder])) for folder in near)


def paths_of(asked: str, splits: Splits) -> dict[str, str] | None:
    """The paths of the split that the user asked for, in any spelling. None if there is none.

    If there are both `val/` and `dev/`, then "dev" means only the one, and "validation" both.
    """
    if asked in splits:
        return splits[asked]
    name, word = spelled_as(asked, splits), asked.lower()
    paths = splits.get(name or SPLIT_OF_WORD.get(word, ""), {})
    with_that_word = {
        marker
        for marker in set(paths.values())
        if word in ANY_SPELLING.findall(marker.rpartition("/")[2].lower())
    }
    chosen = {path: marker for path, marker in paths.items() if marker in with_that_word}
    return chosen or (paths if name else None)


def doubtful_names(paths: Mapping[str, str], splits: Splits) -> list[str]:
    """The names on the `paths` of one of the `splits` that may well stand for another split."""
    is_train, markers = paths is splits.get(TRAIN), set(paths.values())
    splits_marked = Counter(marker for each in splits.values() for marker in set(each.values()))

    # A marker is in two splits, as `test_tube_train.csv`. But if all of the training split is
    # called `train_val`, that is surely meant.
    shared = [marker for marker in markers if splits_marked[marker] > 1]
    if shared and (len(markers) > 1 or not is_train):
        return sorted(shared)
    if not (folders := markers - paths.keys()):
        return []

    # The split is divided again, as in `train/{train,val}.csv`. If there are several splits, only
    # the names right within a marker count: those in `{train,val}/cat/` say nothing.
    near = {path[: path.find("/", len(marker) + 1) + 1 or None] for path, marker in paths.items()}
    folder_groups, file_groups = _siblings(near if len(splits) > 1 else paths)
    groups = [*folder_groups.values(), *file_groups.values()]
    for names in groups:
        if are_splits(names) or paired(filter(is_word_alone, count_mentioning(names))):
            return sorted(filter(ANY_SPELLING.search, names))

    # Training data lies under the name of another split.
    if not is_train:
        return []
    suspects: set[str] = set()
    if not paired(_depth_and_name(marker)[1] for marker in splits_marked):
        suspects.update(name for marker in folders for name in marker.split("/")[:-1])
    if folders == {""}:  # Nothing was marked, and so everything is taken for training data.
        mostly = (names for names in groups if 2 * count_mentioning(names).total() >= len(names))
        suspects.update(*mostly)
    return sorted(name for name in suspects if split_of_name(name) not in (None, TRAIN))


def warn_of_several_splits(root: str, splits: Collection[str]) -> None:
    """For a folder that is read whole. It does nothing if there is only one split."""
    if len(splits) > 1:
        warn(
            f"read: by their names, the files in {root} are of the splits {listed(splits)}, "
            f"{_ALL_ARE_READ}"
        )


def warn_if_surely_divided(root: str, paths: Iterable[str]) -> None:
    """The same warning for media files, whose names often mention a split by chance."""
    folders, files = _siblings(paths)
    if names := next(filter(are_splits, [*folders.values(), *files.values()]), None):
        markers = list(filter(ANY_SPELLING.search, names))
        warn(
            f"read: names such as {listed(markers, 3)} divide the files in {root} into splits, "
            f"{_ALL_ARE_READ}"
        )


def splits_by_any_mention(paths: Sequence[str]) -> dict[str, list[str]]:
    """The splits as Datasets finds them, and as release 0.1.0 did. Old states follow these."""
    found = _hub_shards(paths)
    if not found:
        parents = list(map(_parent, paths))
        splits_of = {folder: mentioned_splits(folder, USUAL_SPELLING) for folder in set(parents)}
        pairs = zip(paths, parents, strict=True)
        found = [(split, path, path) for path, folder in pairs for split in splits_of[folder]]
    if not found:
        found = [(s, path, path) for path in paths for s in mentioned_splits(path, USUAL_SPELLING)]
    return {split: list(own) for split, own in _grouped(found).items()} or {TRAIN: list(paths)}


def split_folder(path: str) -> str:
    """A path as far as its first folder that Datasets takes for a split. Empty if there is none."""
    word = USUAL_SPELLING.search(_parent(path))
    return path[: path.index("/", word.end())] if word else ""


def _hub_shards(paths: Iterable[str]) -> list[tuple[str, str, str]]:
    """The split, the path and the marker of each file that is named as Datasets names them."""
    return [(shard[1], path, path) for path in paths if (shard := _HUB_SHARD.fullmatch(path))]


def _grouped(found: Iterable[tuple[str, str, str]]) -> Splits:
    """Group triples of split, path and marker, with the usual splits first."""
    splits: Splits = {split: {} for split in SPLIT_OF_WORD.values()}
    for split, path, marker in found:
        splits.setdefault(split, {})[path] = marker
    return {split: paths for split, paths in splits.items() if paths}


def _siblings(paths: Iterable[str]) -> tuple[_Siblings, _Siblings]:
    """The names of all folders on the paths, with parents before children, and those of files."""
    folders, files, seen = defaultdict(list), defaultdict(list), {""}
    for path in paths:
        start = path.rfind("/") + 1
        files[path[:start]].append(path[start:])
    for folder in files:
        parent = ""
        for name in folder.split("/")[:-1]:
            child = f"{parent}{name}/"
            if child not in seen:
                seen.add(child)
                folders[parent].append(name)
            parent = child
    return folders, files


def _parent(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _depth_and_name(path: str) -> tuple[int, str]:
    return path.count("/"), path.rpartition("/")[2]
