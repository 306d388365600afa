"""Configs and splits: on the Hub, in a copy of a repository, or after `save_to_disk`.

The same rules run on the same relative paths wherever the files lie, and that is why a clone
gives the Hub's stream and takes its checkpoints.
"""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import orjson

from feedline.errors import ArgumentError, DataError, NotFoundError, listed, warn
from feedline.io.formats import array_format_of, format_of
from feedline.io.formats.listing import matching, within_zip
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File
from feedline.io.stores.listing import Location, files_under, find, spelled_out
from feedline.io.stores.patterns import (
    Listing,
    is_about_the_data,
    matches,
    shared_folder,
    split_glob,
)
from feedline.io.stores.remote import RemoteStore
from feedline.io.stores.urls import is_web, on_hub, public
from feedline.sources.tree import hint_at_videos, is_media, is_video

_DEFAULT = "default"
_NOT_DATA = ("config.json", "dataset_dict.json", "dummy_data.zip")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_BYTES = range(120, 200)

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


class HubDataset:
    """A folder that has been listed, or a repository, of which only what is needed is listed."""

    def __init__(self, root: str, source: Listing | RemoteStore) -> None:
        self._root, self._source = root.rstrip("/"), source
        self._listed: dict[str, dict[str, File]] = {}
        if isinstance(source, Listing):
            self._listed[""] = self._by_path(source.files)

    @property
    def declared(self) -> bool:
        """Whether it is a data set, and not just a folder."""
        return isinstance(self._source, RemoteStore) or bool(self._card or self._saved)

    @cached_property
    def configs(self) -> dict[str, Config]:
        return self._card or {_DEFAULT: Config("", None, default=True)}

    def unasked(self) -> Listing:
        if self.declared:
            return self.choose(None, None)
        assert isinstance(self._source, Listing)
        return self._source

    def choose(self, config: str | None, split: str | None) -> Listing:
        defaults = [name for name, each in self.configs.items() if each.default]
        chosen = self.configs[self._pick("config", config, self.configs, defaults)]
        if chosen.patterns is not None:
            globs = chosen.patterns[self._pick("split", split, chosen.patterns)]
            return self._found(self._matching(globs))
        splits, files = self.splits(chosen), self._under(chosen.folder)
        assigned = {path for paths in splits.values() for path in paths}
        videos = [path for path in files if is_video(path) and path not in assigned]
        if len(videos) > len(assigned) > 0 and all(map(is_media, assigned)):
            warn(
                f"read: {self._root} has images or sounds, such as {min(assigned)!r}, so its "
                f"{len(videos):,} videos are left out.{hint_at_videos(videos)}"
            )
        name = self._pick("split", split, splits)
        kind = format_of(splits[name][0]) if splits[name] else None  # A logo is not left out.
        left = [p for p in _data_among(list(files)) if p not in assigned and format_of(p) == kind]
        if left and not self._saved:
            problem = f"read: by their names, {listed(left, 3)} in {self._root} are in no split"
            if split is None:
                raise ArgumentError(f"{problem}. Pass split={name!r}, or name files with a glob.")
            warn(f"{problem}, and are left out. A glob reads any files.")
        return self._found([files[path] for path in splits[name]])

    def splits(self, config: Config) -> dict[str, list[str]]:
        """For a config without patterns, the paths in each split."""
        if self._saved and not self._card:
            return self._saved
        prefix = posixpath.join(config.folder, "")
        inside = [path[len(prefix) :] for path in self._under(config.folder)]
        if not (paths := _data_among(inside)):
            raise NotFoundError(
                f"read: {self._root}/{prefix} holds no file in a known format. "
                "Name the files with a glob, and pass format=."
            )
        return {split: [prefix + p for p in own] for split, own in splits_by_name(paths).items()}

    def _found(self, files: list[File]) -> Listing:
        """Rooted at the split's own folder, if it has one, so that `train/cat/1.jpg` is a cat."""
        if not files:
            raise NotFoundError(f"read: that split of {self._root} has no file.")
        shared = shared_folder([file.path for file in files])[len(self._root) :]
        refuse_pointer(files[0])
        return Listing(files, self._root + split_folder(shared), "glob")

    def _pick(
        self, what: str, given: str | None, known: Collection[str], defaults: Collection[str] = ()
    ) -> str:
        if given is not None and given not in known:
            hint = " For a part of a split, use take or skip." if "[" in given else ""
            raise ArgumentError(
                f"read: {self._root} has no {what} {given!r}. "
                f"Its {what}s are {listed(known, 400)}.{hint}"
            )
        candidates = [given] if given is not None else defaults or known
        if len(candidates) != 1:
            raise ArgumentError(
                f"read: {self._root} has the {what}s {listed(known)}. Choose one with {what}=."
            )
        return next(iter(candidates))

    def _matching(self, globs: list[str]) -> list[File]:
        """In the order of the patterns, and for each in the order of the paths."""
        folders = [split_glob(f"/{glob}*")[0] for glob in globs]
        files = self._under(posixpath.commonpath(folders).strip("/") if globs else "")
        chosen: dict[str, File] = {}
        for glob in globs:
            if not (found := {path: files[path] for path in files if matches(glob, path)}):
                raise NotFoundError(
                    f"read: the README of {self._root} names {glob}, which matches no file. "
                    "If this is a partial copy, fetch the rest, or name its files with a glob."
                )
            chosen |= found
        return list(chosen.values())

    @cached_property
    def _card(self) -> dict[str, Config]:
        path = f"{self._root}/README.md"
        if isinstance(self._source, Listing):
            readme = self._listed[""].get("README.md")
            return configs_in(readme.read(0, readme.size), path) if readme else {}
        try:
            return configs_in(self._source.context.get(path), path)
        except NotFoundError:
            return {}

    @cached_property
    def _saved(self) -> dict[str, list[str]]:
        """The splits that `save_to_disk` wrote, each with its files in their order."""
        files = {} if self._card else self._under("")

        def shards(folder: str) -> tuple[str, list[str]]:
            state = orjson.loads(files[f"{folder}state.json"].stream().read())
            paths = [folder + each["filename"] for each in state["_data_files"]]
            if missing := [path for path in paths if path not in files]:
                raise KeyError(missing[0])
            return state.get("_split") or "train", paths

        try:
            if "dataset_dict.json" in files:
                names = orjson.loads(files["dataset_dict.json"].stream().read())["splits"]
                return {name: shards(f"{name}/")[1] for name in names}
            return dict([shards("")]) if {"state.json", "dataset_info.json"} <= files.keys() else {}
        except (KeyError, TypeError, ValueError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise DataError(
                f"read: {self._root} was written by save_to_disk, but {problem}. Save it again."
            ) from error

    def _under(self, folder: str) -> dict[str, File]:
        """By path from the root, sorted."""
        prefix = posixpath.join(folder, "")
        if (above := next((f for f in self._listed if prefix.startswith(f)), None)) is None:
            assert isinstance(self._source, RemoteStore)
            files = files_under(self._source, f"{self._root}/{folder}".rstrip("/"))
            self._listed[above := prefix] = self._by_path(files)
        return {path: f for path, f in self._listed[above].items() if path.startswith(prefix)}

    def _by_path(self, files: list[File]) -> dict[str, File]:
        paths = {file.path[len(self._root) + 1 :]: file for file in files}
        return {path: paths[path] for path in sorted(paths) if matches("", path)}


def find_data(
    location: Location,
    context: StorageContext,
    config: str | None,
    split: str | None,
    revision: str | None,
) -> list[Listing]:
    """The files that the arguments of `read` name. An ordinary folder gives all that it holds."""
    for name, value in (("config", config), ("split", split), ("revision", revision)):
        if value is not None and not (isinstance(value, str) and value):
            raise ArgumentError(f"{name} must be a name, but it is {value!r}.")
    listings = []
    for place in _places(location, context, revision):
        asked = config is not None or split is not None
        if isinstance(place, HubDataset):
            listings.append(place.choose(config, split) if asked else place.unasked())
        elif asked:
            raise ArgumentError(
                "read: config and split choose among the files of a folder, but the location is "
                f"a {place.how} in {place.root}. Name the folder, or leave them out."
            )
        else:
            listings.append(place)
    return listings


def splits_of(
    location: Location,
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, list[str]]:
    """Each config's splits, the default config first. Empty if the location declares none."""
    place, *others = _places(location, StorageContext(storage_options), revision)
    if others or not isinstance(place, HubDataset) or not place.declared:
        return {}
    configs = sorted(place.configs.items(), key=lambda item: not item[1].default)
    return {name: list(config.patterns or place.splits(config)) for name, config in configs}


def _places(
    location: Location, context: StorageContext, revision: str | None
) -> list[HubDataset | Listing]:
    texts = spelled_out(location)
    if revision is not None and not any(map(on_hub, texts)):
        raise ArgumentError(
            f"read: revision is for hf://datasets/ locations, but got {public(texts[0])}. In a "
            "clone, check that revision out."
        )
    special = {t: _repository(t, context, revision) or _zipped(t, context, revision) for t in texts}
    rest = [text for text in texts if not special[text]]
    found = iter(find(rest, context, revision) if rest else ())
    places = [special[text] or next(found) for text in texts]
    return [
        HubDataset(p.root, p) if isinstance(p, Listing) and p.how == "folder" else p for p in places
    ]


def _repository(text: str, context: StorageContext, revision: str | None) -> HubDataset | None:
    if not on_hub(text):
        return None
    client, path = context.locate(text, revision)
    whole = path.count("/") == 4  # hf://datasets/owner/name, and nothing within it.
    return HubDataset(path, RemoteStore(client, context)) if whole else None


def _zipped(text: str, context: StorageContext, revision: str | None) -> Listing | None:
    """What `data.zip/train.csv` names, unless `data.zip` is a folder."""
    path, mark, query = text.partition("?") if is_web(text) else (text, "", "")
    if inside := within_zip(path):
        try:
            (archive,) = find(inside[0] + mark + query, context, revision)
        except NotFoundError:
            return None
        if archive.how == "file":
            return matching(archive, inside[1])
    return None


def _data_among(paths: list[str]) -> list[str]:
    """As in any folder, videos and arrays count only where there is no other data."""
    return list(filter(_is_data, paths)) or [p for p in paths if is_video(p) or array_format_of(p)]


def _is_data(path: str) -> bool:
    name = posixpath.basename(path)
    known = format_of(name) is not None or is_media(name)
    return known and name not in _NOT_DATA and not is_about_the_data(name)


def refuse_pointer(file: File) -> None:
    if file.size in _LFS_POINTER_BYTES and file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise DataError(
            f"read: {file.path} is a Git LFS pointer, not the data. Run `git lfs pull`."
        )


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
