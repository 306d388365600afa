"""Finding the files of a config and a split: on the Hub, in a clone, or after `save_to_disk`.

The same rules run on the same relative paths wherever the files lie. That is why a clone gives the
stream that the Hub gives, and resumes from its states.
"""

import glob
import posixpath
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import orjson

from feedline.errors import ArgumentError, DataError, NotFoundError, listed, warn
from feedline.io.formats import format_of
from feedline.io.formats.listing import matching, within_zip
from feedline.io.stores import local
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File
from feedline.io.stores.listing import Location, files_under, find, spelled_out
from feedline.io.stores.patterns import ClassFolders, Listing, Split, matches, shared_folder
from feedline.io.stores.remote import RemoteStore
from feedline.io.stores.urls import is_web, on_hub, public
from feedline.sources.discovery.data_files import data_among
from feedline.sources.discovery.dataset_card import (
    DatasetConfig,
    Globs,
    asks_for_hidden,
    configs_in,
    folder_of,
    own_paths,
)
from feedline.sources.discovery.split_names import (
    Splits,
    doubtful_names,
    paths_of,
    split_folder,
    splits_by_any_mention,
    splits_by_name,
    warn_of_several_splits,
)
from feedline.sources.discovery.split_words import TRAIN, spelled_as
from feedline.sources.media_files.metadata import is_metadata
from feedline.sources.media_files.tree import hint_at_videos, is_media, is_video

_DEFAULT = "default"
_DECLARING = ("README.md", "dataset_dict.json", "state.json")
"""The files in which a folder may declare configs or splits."""
_ONCE_DATA = ("config.json", "dataset_dict.json")
"""Release 0.1.0 read these as rows if a README's glob matched them."""
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_BYTES = range(120, 200)


class _SplitFiles(NamedTuple):
    """One split. Its paths are from the data set's root."""

    files: dict[str, File]
    folder: str
    """The folder that holds its classes, if it has any."""
    is_in_another: Callable[[str], bool]
    """Whether another split has a path."""
    released: Collection[str]
    """What release 0.1.0 took for this split."""
    tables: Collection[File] = ()
    """The files of metadata that lie above the split, and are in no split themselves."""


class _Dataset:
    """A folder that has been listed, or a Hub repository, which is listed only as far as needed."""

    def __init__(self, root: str, source: Listing | RemoteStore) -> None:
        self._root, self._source = root.rstrip("/"), source

    @cached_property
    def _listed(self) -> dict[str, dict[str, File]]:
        return {"": self._by_path(self._source.files)} if isinstance(self._source, Listing) else {}

    @property
    def declared(self) -> bool:
        """Whether it is a repository or declares its splits, and so is more than a folder."""
        if isinstance(self._source, RemoteStore):
            return True
        # Most folders have none of these, and their paths then need no sorting.
        hinted = any(file.path.endswith(_DECLARING) for file in self._source.files)
        return hinted and bool(self._card or self._saved)

    @cached_property
    def configs(self) -> dict[str, DatasetConfig]:
        return self._card or {_DEFAULT: DatasetConfig("", None, default=True)}

    def default_listing(self) -> Listing:
        """Without `config` and `split`: a data set's only split, or all of a plain folder."""
        if self.declared:
            return self.choose(None, None)
        assert isinstance(self._source, Listing)
        return self._source

    def choose(self, config: str | None, split: str | None) -> Listing:
        defaults = [name for name, each in self.configs.items() if each.default]
        chosen = self.configs[self._pick("config", config, self.configs, defaults)]
        if chosen.patterns is not None:
            return self._by_patterns(chosen.patterns, split)
        return self._by_names(chosen, split)

    def splits(self, config: DatasetConfig) -> Splits:
        """The splits of a config that has no globs. Paths are relative to its folder."""
        if self._saved and not self._card:
            return {split: dict.fromkeys(paths, "") for split, paths in self._saved.items()}
        return splits_by_name(self._data_in(config.folder))

    def _data_in(self, folder: str) -> list[str]:
        prefix = posixpath.join(folder, "")
        if not (paths := data_among([path[len(prefix) :] for path in self._under(folder)])):
            raise NotFoundError(
                f"read: {self._root}/{prefix} holds no file in a known format. "
                "Name the files with a glob, and pass format=."
            )
        return paths

    def _by_names(self, config: DatasetConfig, split: str | None) -> Listing:
        """Choose a split by the names of files and folders, or by what `save_to_disk` wrote."""
        prefix = posixpath.join(config.folder, "")
        files = {path[len(prefix) :]: file for path, file in self._under(config.folder).items()}
        data = [] if self._saved else self._data_in(config.folder)
        splits = splits_by_name(data) if data else self.splits(config)
        released = splits_by_any_mention(data) if data else self._saved
        # Datasets does not know `Train` or `split=train`, so getting all of those may be meant.
        if whole := split is None and len(splits) > 1 and released == {TRAIN: data}:
            warn_of_several_splits(self._root, splits)
            splits = {TRAIN: dict.fromkeys(data, "")}
        name, markers = self._pick_named(split, splits)
        assigned = {path for paths in splits.values() for path in paths}
        if data:
            self._warn_of_the_rest(prefix, list(files), assigned, markers, None if split else name)
        if data and not whole and (doubts := doubtful_names(markers, splits)):
            warn(
                f"read: {listed(doubts, 3)} in {self._root} are named like splits other than "
                f"{name!r}, and are read as part of it. To leave them out, or to confirm them, "
                "name the files with a glob or a list."
            )

        def chosen(markers: Mapping[str, str], name: str) -> _SplitFiles:
            tables = [path for path in data if path not in assigned and is_metadata(path)]
            above = [t for t in tables if any(p.startswith(t[: t.rfind("/") + 1]) for p in markers)]
            return _SplitFiles(
                {prefix + path: files[path] for path in markers},
                prefix + _folder_of_classes(markers),
                lambda path: path.startswith(prefix) and path[len(prefix) :] in assigned,
                [prefix + path for path in released.get(name, markers)],
                [files[table] for table in above],
            )

        def train() -> Listing | None:
            own = paths_of(TRAIN, splits)
            return self._listing(chosen(own, TRAIN)) if own and own != markers else None

        return self._listing(chosen(markers, name), train)

    def _pick_named(self, split: str | None, splits: Splits) -> tuple[str, dict[str, str]]:
        """The name and the paths of the split that was asked for, or else of the only one."""
        if split and (paths := paths_of(split, splits)) is not None:
            return split, paths
        names = [marker for own in splits.values() if (marker := next(iter(own.values()), ""))]
        why = f" They go by names such as {listed(names, 3)}. A glob or a list reads any files."
        name = self._pick("split", split, splits, why=why if names else "")
        return name, splits[name]

    def _warn_of_the_rest(
        self,
        prefix: str,
        paths: list[str],
        assigned: Collection[str],
        own: Collection[str],
        only: str | None,
    ) -> None:
        """Warn of data files that are in no split.

        If no split was asked for, `only` names the one that there is, and such files are an error.
        """
        rest = [path for path in paths if path not in assigned]
        videos = list(filter(is_video, rest))
        if len(videos) > len(assigned) > 0 and all(map(is_media, assigned)):
            warn(
                f"read: {self._root} has images or sounds, such as {prefix + min(assigned)!r}, so "
                f"its {len(videos):,} videos are left out.{hint_at_videos(videos)}"
            )
        kind = format_of(next(iter(own)))  # Files of other kinds, such as a logo, are not missed.
        data = set(data_among(paths)) if rest else set()
        if left := [prefix + path for path in rest if path in data and format_of(path) == kind]:
            problem = f"read: by their names, {listed(left, 3)} in {self._root} are in no split"
            if only is not None:
                raise ArgumentError(f"{problem}. Pass split={only!r}, or name files with a glob.")
            warn(f"{problem}, and are left out. A glob reads any files.")

    def _by_patterns(self, patterns: dict[str, list[str]], split: str | None) -> Listing:
        """Choose a split by the README's globs."""

        def chosen(name: str, *, quiet: bool) -> _SplitFiles:
            files = self._reachable(patterns[name])
            own = Globs(patterns[name], files)
            globs = {name: own}
            for other in (other for other in patterns if other != name):
                # Another split's own folder is listed only if the two overlap.
                if Globs(patterns[other], own.reached).reached:
                    globs[other] = Globs(patterns[other], self._reachable(patterns[other]))
            paths = own_paths(name, globs, self._root, quiet=quiet)
            if not quiet:
                self._warn_of_subfolders(own)
            others = [each for other in patterns if other != name for each in patterns[other]]
            return _SplitFiles(
                {path: files[path] for path in paths},
                folder_of([each for each in own.globs if not is_metadata(each)]),
                lambda path: bool(Globs(others, [path]).reached),
                [*own.reached, *(p for p in own.passed_over if p.endswith(_ONCE_DATA))],
            )

        def train() -> Listing | None:
            if (other := spelled_as(TRAIN, patterns)) in (None, name):
                return None
            try:
                return self._listing(chosen(str(other), quiet=True))
            except NotFoundError:  # A partial copy.
                return None

        name = self._pick("split", split and (spelled_as(split, patterns) or split), patterns)
        return self._listing(chosen(name, quiet=False), train)

    def _warn_of_subfolders(self, own: Globs) -> None:
        within = [path for path in own.reached if path not in own.files]
        declared = [config.patterns or {} for config in self.configs.values()]
        others = [g for each in declared for gs in each.values() for g in gs if g not in own.globs]
        claimed = Globs(others, within).reached if within else {}
        if left := [path for path in data_among(within) if path not in claimed]:
            warn(
                f"read: {listed(left, 3)} in {self._root} are left out, because a * in its README "
                "does not reach into folders. Write ** there, or name the files with a glob."
            )

    def _reachable(self, globs: list[str]) -> dict[str, File]:
        """The files in the globs' folder, with the hidden ones that they spell out."""
        files, hidden = self._under(folder_of(globs)), list(filter(asks_for_hidden, globs))
        if not hidden:
            return files
        source = self._source
        store = source.files[0].store if isinstance(source, Listing) else source
        found: list[File] = []
        if isinstance(store, RemoteStore):
            found = files_under(store, f"{self._root}/{folder_of(hidden)}".rstrip("/"))
        for each in hidden if isinstance(store, local.LocalStore) else ():
            # The wildcard makes a glob of a plain name too, which then may be missing.
            found += local.find(f"{glob.escape(self._root)}/{each}*", store.context).files
        files |= {file.path[len(self._root) + 1 :]: file for file in found}
        return dict(sorted(files.items()))

    def _listing(
        self, chosen: _SplitFiles, train: Callable[[], Listing | None] = lambda: None
    ) -> Listing:
        """The split as a listing, whose root is the split's own folder if it has one."""
        if not (files := list(chosen.files.values())):
            raise NotFoundError(f"read: that split of {self._root} has no file.")
        refuse_pointer(files[0])
        root = split_folder(shared_folder([file.path for file in files])[len(self._root) :])
        depth = len(chosen.folder.rstrip("/").split("/")) if chosen.folder else 0
        has_classes = any(path.count("/") > depth for path in chosen.files)
        level = max(0, depth - root.count("/")) if has_classes else 0

        def is_elsewhere(path: str) -> bool:
            inside = path.removeprefix(f"{self._root}/")
            return inside != path and inside not in chosen.files and chosen.is_in_another(inside)

        split = Split(train, is_elsewhere, list(chosen.tables), self._correction(chosen))
        return Listing(files, self._root + root, "glob", split=split, classes=ClassFolders(level))

    def _correction(self, chosen: _SplitFiles) -> str:
        """If release 0.1.0 chose other files: what to tell someone who resumes its state."""
        gone = [path for path in chosen.released if path not in chosen.files]
        new = sorted(chosen.files.keys() - chosen.released)
        if not gone and not new:
            return ""
        faults = [f"took in {listed(gone, 3)}"] * bool(gone)
        faults += [f"left out {listed(new, 3)}"] * bool(new)
        return (
            f"Release 0.1.0 chose the wrong files for this split of {self._root}: it "
            f"{' and '.join(faults)}. To go on with the right ones, resume without the loader's "
            "state, which starts the data again. To finish with the former ones, give read a list "
            "of them, and no split or config."
        )

    def _pick(
        self,
        what: str,
        given: str | None,
        known: Collection[str],
        defaults: Collection[str] = (),
        why: str = "",
    ) -> str:
        """The config or split that was `given`, or else the only default, or else the only one."""
        if given is not None and given not in known:
            hint = " For a part of a split, use take or skip." if "[" in given else why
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

    @cached_property
    def _card(self) -> dict[str, DatasetConfig]:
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
        """The files under a folder, sorted by their paths from the root."""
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
        if isinstance(place, _Dataset):
            listings.append(place.choose(config, split) if asked else place.default_listing())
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
    if others or not isinstance(place, _Dataset) or not place.declared:
        return {}
    configs = sorted(place.configs.items(), key=lambda item: not item[1].default)
    return {name: list(config.patterns or place.splits(config)) for name, config in configs}


def _places(
    location: Location, context: StorageContext, revision: str | None
) -> list[_Dataset | Listing]:
    """For each location, the data set that it may be, or else the files that it names."""
    texts = spelled_out(location)
    if revision is not None and not any(map(on_hub, texts)):
        raise ArgumentError(
            f"read: revision is for hf://datasets/ locations, but got {public(texts[0])}. In a "
            'clone, check that revision out. For a table, pass format="delta" or format="lance".'
        )
    special = {t: _repository(t, context, revision) or _zipped(t, context, revision) for t in texts}
    rest = [text for text in texts if not special[text]]
    found = iter(find(rest, context, revision) if rest else ())
    places = [special[text] or next(found) for text in texts]
    return [
        _Dataset(p.root, p) if isinstance(p, Listing) and p.how == "folder" else p for p in places
    ]


def _repository(text: str, context: StorageContext, revision: str | None) -> _Dataset | None:
    if not on_hub(text):
        return None
    client, path = context.locate(text, revision)
    whole = path.count("/") == 4  # hf://datasets/owner/name, and nothing within it.
    return _Dataset(path, RemoteStore(client, context)) if whole else None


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


def _folder_of_classes(markers: Mapping[str, str]) -> str:
    """The folder whose subfolders are a split's classes, given the marker of each of its paths.

    That is `train`, or the first of `train1` and `train2`. For `a/cat/train` and `a/dog/train` it
    is `a`.
    """
    folders = {marker for path, marker in markers.items() if marker != path}
    if len({posixpath.dirname(folder) for folder in folders}) == 1:
        return min(folders)
    return shared_folder(list(folders)) if folders else ""


def refuse_pointer(file: File) -> None:
    """Refuse the small text file that a clone without Git LFS has in place of the data."""
    if file.size in _LFS_POINTER_BYTES and file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise DataError(
            f"read: {file.path} is a Git LFS pointer, not the data. Run `git lfs pull`."
        )
