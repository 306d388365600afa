"""Which split a file is in, by the names of its folders or by its own.

A name marks a split if it holds one of the words that Datasets knows. Datasets puts a file in
every split that its path mentions, so that `val/bullet_train/1.jpg` is trained on. Here the
outermost mark decides. Elsewhere the two agree, and where they do, saved states rely on it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

TRAIN = "train"
_SPLIT_OF = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_WORD = f"({'|'.join(_SPLIT_OF)})(?![^-._ 0-9/])"
_USUAL = re.compile(f"(?<![^-._ 0-9/]){_WORD}")
"""The spellings that Datasets knows."""
_ANY = re.compile(f"(?<![^-._ 0-9/=]){_WORD}", re.IGNORECASE | re.ASCII)
"""Also `Train` and `split=train`."""
_BREAKS = re.compile(r"[-._ 0-9]+")
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")

Splits: TypeAlias = dict[str, dict[str, str]]
"""For each split its paths, each with the folder or file whose name put it there, if one did."""
_Marks: TypeAlias = dict[str, list[str]]
"""The splits that some names or paths mark."""


@dataclass
class _Folder:
    folders: "dict[str, _Folder]" = field(default_factory=dict)
    files: list[str] = field(default_factory=list)


def splits_by_name(paths: Sequence[str]) -> Splits:
    """By names such as `data/x-00000-of-00002`, else by folders' names, else by files' names.

    >>> splits_by_name(["train/cat/1.jpg", "val/bullet_train/1.jpg"])
    {'train': {'train/cat/1.jpg': 'train'}, 'validation': {'val/bullet_train/1.jpg': 'val'}}
    >>> list(splits_by_name(["my_train.csv", "dev.csv", "contest.csv"]))
    ['train', 'validation']
    """
    if shards := _in_order((shard[1], p, p) for p in paths if (shard := _SHARD.fullmatch(p))):
        return shards
    top = _tree(paths)
    folders = dict(_marked_folders(top, "", {}))
    if folders and not _files_decide(top, folders):
        marks = {inner: mark for mark in folders for inner, _ in _walk(_at(top, mark), f"{mark}/")}
        pairs = ((path, marks.get(path[: path.rfind("/") + 1])) for path in paths)
        splits = _in_order((s, path, mark) for path, mark in pairs if mark for s in folders[mark])
    else:
        files = {at + n: s for at, each in _walk(top) for n, s in _marks(each.files).items()}
        splits = _in_order((split, path, path) for path in paths for split in files.get(path, ()))
    if len(splits) > 1 or any(_USUAL.search(m) for own in splits.values() for m in own.values()):
        return splits
    # One name in another spelling, such as a class `Train`, divides nothing.
    own = next(iter(splits.values()), {})
    return {TRAIN: own if len(own) == len(paths) else dict.fromkeys(paths, "")}


def splits_by_any_mention(paths: Sequence[str]) -> dict[str, list[str]]:
    """What Datasets makes of the names, and what release 0.1.0 made of them."""
    found = [(shard[1], p, p) for p in paths if (shard := _SHARD.fullmatch(p))]
    if not found:
        parents = [path[: path.rfind("/") + 1] for path in paths]
        marks = {folder: _mentioned(folder, _USUAL) for folder in set(parents)}
        found = [(s, p, p) for p, folder in zip(paths, parents, strict=True) for s in marks[folder]]
    found = found or [(split, path, path) for path in paths for split in _mentioned(path, _USUAL)]
    return {split: list(own) for split, own in _in_order(found).items()} or {TRAIN: list(paths)}


def split_folder(path: str) -> str:
    """A path as far as its first folder that Datasets takes for a split. Empty if there is none."""
    word = _USUAL.search(path[: path.rfind("/") + 1])
    return path[: path.index("/", word.end())] if word else ""


def role_of(name: str) -> str | None:
    """The one usual split that a name marks, as `test_hard` marks "test"."""
    splits = _mentioned(name, _ANY)
    return splits[0] if len(splits) == 1 else None


def spelled_as(asked: str, known: Collection[str]) -> str | None:
    """The one known split that a name stands for, as `val` may for `validation`.

    >>> spelled_as("val", ["train", "dev"]), spelled_as("eval", ["validation", "test"])
    ('dev', None)
    """
    if asked in known:
        return asked
    word = asked.lower()
    # To most people `eval` is the validation split, but to Datasets it is the test split.
    roles = {"validation", "test"} if word.startswith("eval") else {_SPLIT_OF.get(word)} - {None}
    same = [name for name in known if name.lower() == word]
    same = same or [name for name in known if _SPLIT_OF.get(name.lower()) in roles]
    return same[0] if len(same) == 1 else None


def paths_of(asked: str, splits: Splits) -> dict[str, str] | None:
    """Those of a split in any spelling. Of `val/` and `dev/`, "dev" is the one and not both."""
    if asked in splits:
        return splits[asked]
    name, word = spelled_as(asked, splits), asked.lower()
    own = splits.get(name or _SPLIT_OF.get(word, ""), {})
    marks = {m for m in set(own.values()) if word in _ANY.findall(m.rpartition("/")[2].lower())}
    return {path: mark for path, mark in own.items() if mark in marks} or (own if name else None)


def divided_into(paths: Sequence[str]) -> list[str]:
    """The names by which the files plainly fall into several splits, or nothing."""
    return _division(_tree(paths), exact=False)


def are_splits(names: Collection[str]) -> bool:
    """Whether names that lie side by side are plainly those of several splits."""
    marked = sum(_ANY.search(name) is not None for name in names)
    whole = marked == len(names) and any(map(_is_exact, names)) and _divides(names)
    return whole or (2 * marked >= len(names) and bool(_pairs(names)))


def _tree(paths: Iterable[str]) -> _Folder:
    top, by_folder = _Folder(), defaultdict(list)
    for path in paths:
        folder, _, name = path.rpartition("/")
        by_folder[folder].append(name)
    for folder, names in by_folder.items():
        _at(top, folder).files += names
    return top


def _at(folder: _Folder, path: str) -> _Folder:
    for name in path.split("/") if path else ():
        folder = folder.folders.setdefault(name, _Folder())
    return folder


def _walk(folder: _Folder, prefix: str = "") -> Iterator[tuple[str, _Folder]]:
    yield prefix, folder
    for name, inner in folder.folders.items():
        yield from _walk(inner, f"{prefix}{name}/")


def _in_order(found: Iterable[tuple[str, str, str]]) -> Splits:
    splits: Splits = {split: {} for split in _SPLIT_OF.values()}
    for split, path, mark in found:
        splits.setdefault(split, {})[path] = mark
    return {split: own for split, own in splits.items() if own}


def _marked_folders(
    folder: _Folder, prefix: str, classes: _Marks
) -> Iterator[tuple[str, list[str]]]:
    """The outermost ones. `classes` has what the splits further out hold, and which of them do."""
    # `holdout/{bullet_train,cat}` beside `train/{bullet_train,cat}` holds classes too.
    known = {name for name in folder.folders if name in classes}
    if len(known) == 1:
        known = {name for name in known if set(classes[name]) - {role_of(name)}}
    marks = _marks([name for name in folder.folders if name not in known], folders=True)
    if marks and not _divides(folder.folders):
        # `training_data/{train,val}` holds splits and is none. So does `bullet_train/{train,val}`.
        alike = {name for name, inner in folder.folders.items() if _holds_splits(inner)}
        marks = {
            name: splits
            for name, splits in marks.items()
            if not _division(folder.folders[name], exact=name in _SPLIT_OF)
            and (name not in alike or alike <= marks.keys() or _is_exact(name))
        }
    classes = dict(classes) if marks else classes
    for name, splits in marks.items():
        within = {each for _, inner in _walk(folder.folders[name]) for each in inner.folders}
        classes |= {each: classes.get(each, []) + splits for each in within}
    for name, inner in folder.folders.items():
        if name in marks:
            yield prefix + name, marks[name]
        else:
            yield from _marked_folders(inner, f"{prefix}{name}/", classes)


def _holds_splits(folder: _Folder) -> bool:
    return bool(folder.folders) and all(map(_is_exact, folder.folders))


def _files_decide(top: _Folder, folders: _Marks) -> bool:
    """Whether the names of files that lie further out count for more than these folders'."""
    depth = min(path.count("/") for path in folders)
    outer = [(at.count("/"), each.files) for at, each in _walk(top) if at.count("/") <= depth]
    if not any(_USUAL.search(at) for at, _ in _walk(top)):
        return any(_USUAL.search(name) for _, names in outer for name in names)
    parents = {path.rpartition("/")[0] for path in folders}
    beside = [list(_at(top, parent).folders) for parent in parents]
    if any(_divides(names) or all(map(_is_exact, names)) for names in beside):
        return False
    return any(_divides(names) for level, names in outer if level < depth)


def _division(folder: _Folder, *, exact: bool) -> list[str]:
    """The splits' names, if this folder is divided into some, or all of its subfolders are."""
    names = list(folder.folders) or folder.files
    marked = [name for name in names if (_is_exact(name) if exact else _ANY.search(name))]
    if 2 * len(marked) >= len(names) and are_splits(marked if exact else names):
        return marked
    found: list[str] = []
    for inner in folder.folders.values():
        if not (found := _division(inner, exact=exact)):
            break
    return found


def _divides(names: Collection[str]) -> bool:
    """Whether names that lie side by side tell several splits apart, and not by chance."""
    if _pairs(names):
        return True
    return all(map(_ANY.search, names)) and len({_mentioned(n, _ANY)[0] for n in names}) > 1


def _pairs(names: Iterable[str]) -> dict[str, str]:
    """Names that differ from another only by a split and numbers, as `x_train` and `x_val2` do.

    Each has the split of its first such word.
    """
    words, splits = [], defaultdict(set)
    for name in names:
        for word in _ANY.finditer(name):
            rest = _BREAKS.sub("", f"{name[: word.start()]}/{name[word.end() :]}").lower()
            splits[rest].add(split := _SPLIT_OF[word[0].lower()])
            words.append((name, rest, split))
    return {name: split for name, rest, split in reversed(words) if len(splits[rest]) > 1}


def _is_exact(name: str) -> bool:
    return name.partition(".")[0].rpartition("=")[2].lower() in _SPLIT_OF


def _mentioned(name: str, spelling: re.Pattern[str]) -> list[str]:
    return list(dict.fromkeys(_SPLIT_OF[word.lower()] for word in spelling.findall(name)))


def _marks(names: Collection[str], *, folders: bool = False) -> _Marks:
    """Of names that lie side by side."""
    found = {name: _mentioned(name, _ANY) for name in names if _ANY.search(name)}
    usual = {name: _mentioned(name, _USUAL) for name in found}
    plain = {name: splits[0] for name, splits in found.items() if len(splits) == 1}
    taken = set(plain.values())
    usual_ones = {plain[name] for name in plain if _USUAL.findall(name) == _ANY.findall(name)}
    pairs = _pairs(found) if len(plain) < len(found) else {}
    # Other spellings are more often chance, so they only supply a split that is lacking.
    trusted = _divides(names) or (folders and len(names) == 1 and all(map(_is_exact, names)))
    marks: _Marks = {}
    for name, splits in found.items():
        if usual[name]:
            splits = [split for split in splits if split in usual[name] or split in taken]
        elif not trusted or usual_ones.issuperset(splits):
            continue
        if name in pairs and name not in plain:
            marks[name] = [pairs[name]]
        elif own := splits if len(splits) == 1 else _among(name, splits, plain):
            marks[name] = own
    return marks


def _among(name: str, splits: list[str], plain: Mapping[str, str]) -> list[str]:
    """For a name that mentions several splits, by the names beside it that mention one."""
    words = _words(name)
    first, last, taken = _SPLIT_OF.get(words[0]), _SPLIT_OF.get(words[-1]), set(plain.values())
    # Beside `train` and `val`, `train_val` is their union. Beside `cat_val`, its place tells.
    if plain and not any(map(_is_exact, plain)) and not set(words) <= _SPLIT_OF.keys():
        model = _words(next(iter(plain)))
        if last and model[-1] in _SPLIT_OF and not taken.isdisjoint([TRAIN, last]):
            return [last]
        may_be_held_out = first == TRAIN and (last or "validation" in set(splits) - taken)
        if first and model[0] in _SPLIT_OF and not may_be_held_out:
            return [first]
    free = [split for split in splits if split not in taken]
    return [TRAIN] if TRAIN in free else free


def _words(name: str) -> list[str]:
    return list(filter(None, _BREAKS.split(name.partition(".")[0].lower()))) or [""]
