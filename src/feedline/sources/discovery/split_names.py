"""Which split a file is in, by the names of its folders or by its own.

Datasets puts a file in every split that its path mentions, so that `val/bullet_train/1.jpg` is
trained on. Here one name decides: the plainest, and of equally plain ones the outermost. Where a
path mentions one split the two agree, and saved states rely on it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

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
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_NONE, _MENTION, _EXACT, _DIVISION = range(4)
"""Ranks: `{cat,dog}`, `{bullet_train,cat}`, `{train,extra}`, `{train,val}`."""

Splits: TypeAlias = dict[str, dict[str, str]]
"""For each split its paths, each with the folder or file whose name put it there, if one did."""
_Names: TypeAlias = dict[str, list[str]]
"""Names that lie side by side, by their folder, such as "" or "a/b/"."""


class _Mark(NamedTuple):
    rank: int = _NONE
    path: str = ""
    splits: Sequence[str] = ()


def splits_by_name(paths: Sequence[str]) -> Splits:
    """By names such as `data/x-00000-of-00002`, else by folders' names, else by files' names.

    >>> splits_by_name(["train/cat/1.jpg", "val/bullet_train/1.jpg"])
    {'train': {'train/cat/1.jpg': 'train'}, 'validation': {'val/bullet_train/1.jpg': 'val'}}
    >>> list(splits_by_name(["my_train.csv", "dev.csv", "contest.csv"]))
    ['train', 'validation']
    """
    if shards := _in_order((shard[1], p, p) for p in paths if (shard := _SHARD.fullmatch(p))):
        return shards
    folders, files = _side_by_side(paths)
    by_folder = _deciding_folders(folders)
    if by_folder and not _files_decide(by_folder, files):
        marks = (by_folder.get(path[: path.rfind("/") + 1]) for path in paths)
    else:
        by_file = _marks(files)
        marks = (by_file.get(path) for path in paths)
    pairs = zip(paths, marks, strict=True)
    found = ((split, path, mark.path) for path, mark in pairs if mark for split in mark.splits)
    return _in_order(found) or {TRAIN: dict.fromkeys(paths, "")}


def _deciding_folders(folders: _Names) -> dict[str, _Mark]:
    """For each folder that is in a split, the mark that puts it there."""
    marks, deciding, void = _marks(folders), {"": _Mark()}, {_place("")}
    for at, names in folders.items():
        for name in names:
            outer, own = deciding[at], marks.get(at + name, _Mark())
            deciding[f"{at}{name}/"] = own if own.rank > outer.rank else outer
            if own.rank == _DIVISION > outer.rank:
                void.add(_place(outer.path))  # A folder that holds splits is none itself.
            elif outer.rank >= _EXACT and _place(outer.path)[1] != name:
                void.add(_place(at + name))  # A class of `val/` is one in `holdout/` too.
    return {at: mark for at, mark in deciding.items() if _place(mark.path) not in void}


def _files_decide(by_folder: dict[str, _Mark], files: _Names) -> bool:
    """Whether the files' names are plainer than the folders'."""
    depth = min(mark.path.count("/") for mark in by_folder.values())
    if not any(_USUAL.search(mark.path) for mark in by_folder.values()):
        outer = (name for at, names in files.items() if at.count("/") <= depth for name in names)
        return any(map(_USUAL.search, outer))
    near = (names for at, names in files.items() if at in by_folder or at.count("/") < depth)
    weak = all(mark.rank == _MENTION for mark in by_folder.values())
    return weak and any(_pairs(_mentioning(names)) for names in near)


def _marks(groups: _Names) -> dict[str, _Mark]:
    """By path."""
    ranks = {at: rank for at, names in groups.items() if (rank := _rank(names))}
    shapes = {at: _shapes(groups[at]) for at in ranks}
    # Other spellings, as in a class `Train`, are often chance. They count where they divide.
    dividing = {name for at in ranks if ranks[at] == _DIVISION for name in shapes[at]}
    marks = {}
    for at, rank in ranks.items():
        splits = _splits_of(set(shapes[at]), dividing)
        for name, shape in zip(groups[at], shapes[at], strict=True):
            if own := splits.get(shape):
                marks[at + name] = _Mark(rank, at + name, own)
    return marks


def _splits_of(names: Collection[str], any_spelling: Collection[str]) -> dict[str, list[str]]:
    """Of names that lie side by side."""
    usual = {name: _mentioned(name, _USUAL) for name in filter(_ANY.search, names)}
    taken = {role_of(name) for name in usual if _USUAL.findall(name) == _ANY.findall(name)}
    exact, paired = {role_of(name) for name in usual if _is_exact(name)}, _pairs(usual)
    found = {}
    for name, splits in usual.items():
        if not splits and name in any_spelling:
            splits = [split for split in _mentioned(name, _ANY) if split not in taken]
        if splits and name in paired:
            splits = [paired[name]]
        elif len(splits) > 1 and TRAIN in splits:
            # Beside `train` and `val`, `train_val` is their union.
            splits = [split for split in splits if split not in exact]
        found[name] = splits
    return found


def _rank(names: Collection[str]) -> int:
    """How plainly names that lie side by side are those of splits."""
    if not (marked := _mentioning(names)):
        return _NONE
    mostly, paired = 2 * marked.total() >= len(names), _pairs(marked)
    several = len({_mentioned(name, _ANY)[0] for name in marked}) > 1
    if (paired and mostly) or (several and marked.total() == len(names)):
        return _DIVISION
    return _EXACT if paired or (mostly and any(map(_is_exact, marked))) else _MENTION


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


def are_splits(names: Collection[str]) -> bool:
    """Whether names that lie side by side are splits, as `{bullet_train,test_tube}` need not be."""
    if _rank(names) != _DIVISION:
        return False
    return any(map(_is_exact, marked := _mentioning(names))) or bool(_pairs(marked))


def divided_into(paths: Iterable[str]) -> list[str]:
    """The names by which the files plainly fall into several splits, or nothing."""
    groups = (names for kind in _side_by_side(paths) for names in kind.values())
    return list(filter(_ANY.search, next(filter(are_splits, groups), ())))


def in_doubt(own: Mapping[str, str], splits: Splits) -> list[str]:
    """The names on the paths of one split that may well stand for another."""
    marks = set(own.values())
    every = Counter(mark for each in splits.values() for mark in set(each.values()))
    shared = [mark for mark in marks if every[mark] > 1]
    if shared and (len(marks) > 1 or own is not splits.get(TRAIN)):  # `{train_val,test}` is plain.
        return sorted(shared)
    if not (folders := marks - own.keys()):
        return []
    # In `{train,val}/cat/`, the files' names say nothing. Right within `train/`, they may.
    near = {path[: path.find("/", len(mark) + 1) + 1 or None] for path, mark in own.items()}
    paired = _pairs(_place(mark)[1] for mark in every)
    outer = {name for mark in folders if not paired for name in mark.split("/")[:-1]}
    for kind in _side_by_side(near if len(splits) > 1 else own):
        for names in kind.values():
            marked = _mentioning(names)
            if are_splits(names) or _pairs(filter(_is_exact, marked)):
                return sorted(filter(_ANY.search, names))
            if folders == {""} and 2 * marked.total() >= len(names):
                outer.update(names)
    return sorted(n for n in outer if own is splits.get(TRAIN) and role_of(n) not in (None, TRAIN))


def _side_by_side(paths: Iterable[str]) -> tuple[_Names, _Names]:
    """The names of folders, outermost first, and those of files."""
    folders, files, seen = defaultdict(list), defaultdict(list), {""}
    for path in paths:
        start = path.rfind("/") + 1
        files[path[:start]].append(path[start:])
    for folder in files:
        at = ""
        for name in folder.split("/")[:-1]:
            if f"{at}{name}/" not in seen:
                folders[at].append(name)
            seen.add(at := f"{at}{name}/")
    return folders, files


def _in_order(found: Iterable[tuple[str, str, str]]) -> Splits:
    splits: Splits = {split: {} for split in _SPLIT_OF.values()}
    for split, path, mark in found:
        splits.setdefault(split, {})[path] = mark
    return {split: own for split, own in splits.items() if own}


def _place(path: str) -> tuple[int, str]:
    return path.count("/"), path.rpartition("/")[2]


def _is_exact(name: str) -> bool:
    return name.partition(".")[0].rpartition("=")[2].lower() in _SPLIT_OF


def _shapes(names: Iterable[str]) -> list[str]:
    """With every digit a 0. No rule tells digits apart, and numbered files are then few names."""
    text = "/".join(names).encode(errors="surrogatepass").translate(_ZEROS)
    return text.decode(errors="surrogatepass").split("/")


def _mentioning(names: Iterable[str]) -> Counter[str]:
    """The shapes that mention a split."""
    return Counter({name: n for name, n in Counter(_shapes(names)).items() if _ANY.search(name)})


def _mentioned(name: str, spelling: re.Pattern[str]) -> list[str]:
    return list(dict.fromkeys(_SPLIT_OF[word.lower()] for word in spelling.findall(name)))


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
