"""Choosing a config and a split: on the Hub, in a copy of a repository, or after `save_to_disk`.

The same rules run on the same relative paths wherever the files lie, and that is why a clone
gives the Hub's stream and takes its checkpoints.
"""

import posixpath
from collections.abc import Collection
from functools import cached_property

import orjson

from feedline.errors import ArgumentError, DataError, NotFoundError, listed, warn
from feedline.io.formats import format_of
from feedline.io.stores.file import File
from feedline.io.stores.patterns import Found, is_about_the_data, matches, shared_folder, split_glob
from feedline.io.stores.remote import Remote
from feedline.io.stores.remote_listing import files_under
from feedline.sources.hub_splits import Config, configs_in, split_folder, splits_by_name
from feedline.sources.tree import is_media

_DEFAULT = "default"
_NOT_DATA = ("config.json", "dataset_dict.json", "dummy_data.zip")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_BYTES = range(120, 200)


class DataSet:
    """A folder that has been listed, or a repository, of which only what is needed is listed."""

    def __init__(self, root: str, source: Found | Remote) -> None:
        self._root, self._source = root.rstrip("/"), source
        self._listed: dict[str, dict[str, File]] = {}
        if isinstance(source, Found):
            self._listed[""] = self._by_path(source.files)

    @property
    def declared(self) -> bool:
        """Whether it is a data set, and not just a folder."""
        return isinstance(self._source, Remote) or bool(self._card or self._saved)

    @cached_property
    def configs(self) -> dict[str, Config]:
        return self._card or {_DEFAULT: Config("", None, default=True)}

    def unasked(self) -> Found:
        if self.declared:
            return self.choose(None, None)
        assert isinstance(self._source, Found)
        return self._source

    def choose(self, config: str | None, split: str | None) -> Found:
        defaults = [name for name, each in self.configs.items() if each.default]
        chosen = self.configs[self._pick("config", config, self.configs, defaults)]
        if chosen.patterns is not None:
            globs = chosen.patterns[self._pick("split", split, chosen.patterns)]
            return self._found(self._matching(globs))
        splits = self.splits(chosen)
        name = self._pick("split", split, splits)
        assigned = {path for paths in splits.values() for path in paths}
        files = self._under(chosen.folder)
        kind = format_of(splits[name][0]) if splits[name] else None  # A logo is not left out.
        left = [p for p in files if p not in assigned and _is_data(p) and format_of(p) == kind]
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
        paths = [path[len(prefix) :] for path in self._under(config.folder) if _is_data(path)]
        if not paths:
            raise NotFoundError(
                f"read: {self._root}/{prefix} holds no file in a known format. "
                "Name the files with a glob, and pass format=."
            )
        return {split: [prefix + p for p in own] for split, own in splits_by_name(paths).items()}

    def _found(self, files: list[File]) -> Found:
        """Rooted at the split's own folder, if it has one, so that `train/cat/1.jpg` is a cat."""
        if not files:
            raise NotFoundError(f"read: that split of {self._root} has no file.")
        shared = shared_folder([file.path for file in files])[len(self._root) :]
        _refuse_pointer(files[0])
        return Found(files, self._root + split_folder(shared), "glob")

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
        if isinstance(self._source, Found):
            readme = self._listed[""].get("README.md")
            return configs_in(readme.read(0, readme.size), path) if readme else {}
        try:
            return configs_in(self._source.access.get(path), path)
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
            assert isinstance(self._source, Remote)
            files = files_under(self._source, f"{self._root}/{folder}".rstrip("/"))
            self._listed[above := prefix] = self._by_path(files)
        return {path: f for path, f in self._listed[above].items() if path.startswith(prefix)}

    def _by_path(self, files: list[File]) -> dict[str, File]:
        paths = {file.path[len(self._root) + 1 :]: file for file in files}
        return {path: paths[path] for path in sorted(paths) if matches("", path)}


def _is_data(path: str) -> bool:
    name = posixpath.basename(path)
    known = format_of(name) is not None or is_media(name)
    return known and name not in _NOT_DATA and not is_about_the_data(name)


def _refuse_pointer(file: File) -> None:
    if file.size in _LFS_POINTER_BYTES and file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise DataError(
            f"read: {file.path} is a Git LFS pointer, not the data. Run `git lfs pull`."
        )
