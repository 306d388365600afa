"""From listings to the `FileList` of an index, and back without listing anything.

A file's path is kept relative to its location, so that the data may move, or be a copy.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, repeat
from typing import NamedTuple

from feedline.errors import ArgumentError, listed
from feedline.io.formats.zip import ZipMember, Zipped
from feedline.io.stores.checksums import Checked, Checksums
from feedline.io.stores.client import Client
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File, Store
from feedline.io.stores.local import LocalStore
from feedline.io.stores.patterns import ClassFolders, Listing, shared_folder, split_glob
from feedline.io.stores.remote import RemoteStore
from feedline.io.stores.urls import is_url, is_web, on_hub, public
from feedline.order.hashing import derive
from feedline.sources.index.file import FileList

_UP = "../"


class _Location(NamedTuple):
    store: Store
    base: str
    """The location as far as its first wildcard."""
    pattern: str


class Locations:
    """The locations of a `read`. On the Hub, they are at the commits that `pinned` names."""

    def __init__(
        self,
        texts: Sequence[str],
        context: StorageContext,
        revision: str | None,
        pinned: FileList | None = None,
    ) -> None:
        self._context, self._revision = context, revision
        self._commits = dict(pinned.commits) if pinned else {}
        self._pinned = bool(self._commits)
        self._local, self._stores = LocalStore(context), dict[object, Store]()
        self._places = list(map(self._place, texts))

    @property
    def digest(self) -> int:
        """A folder may be renamed, so its name counts only where it tells locations apart."""
        named = len(self._places) > 1
        return derive(*(p.pattern or p.base.rpartition("/")[2] * named for p in self._places))

    def file_list(self, listings: Sequence[Listing], earlier: FileList | None) -> FileList:
        """Files that were in an `earlier` list keep their names, and so their rows' origins."""
        pairs = list(zip(self._places, listings, strict=True))
        files = [(file, place.base) for place, found in pairs for file in found.files]
        root, kept = shared_folder([file.path for file, _ in files]), {}
        if earlier is not None:
            kept = dict(zip(self._paths(earlier), earlier.names, strict=True))
            roots = (path[: -len(name)] for path, name in kept.items() if path.endswith(name))
            root = next(roots, root)
        return FileList(
            self.digest,
            self._site,
            self._commits,
            [_relative(f"{found.root}/", f"{place.base}/") for place, found in pairs],
            [len(found.files) for found in listings],
            [file.path[len(base) :] for file, base in files],
            [kept.get(file.path) or _relative(file.path, root) for file, _ in files],
            [file.size for file, _ in files],
            [file.version * file.store.remote for file, _ in files],
            [
                [number, len(store.member.name) + 1, store.archive.size, *store.member]
                for number, (file, _) in enumerate(files)
                if isinstance(store := file.store, Zipped)
            ],
            [found.classes and list(found.classes) for found in listings],
        )

    def listings(self, pinned: FileList, checksums: Checksums) -> list[Listing]:
        """The index's files at these locations. Reading one compares it with its checksums."""
        checked = {store: Checked(store, checksums) for store in {p.store for p in self._places}}
        own = list(zip(self._places, pinned.counts, strict=True))
        stores = [store for place, count in own for store in repeat(checked[place.store], count)]
        versions = pinned.versions if pinned.site == self._site else repeat("")
        files = list(map(File, stores, self._paths(pinned), pinned.names, pinned.sizes, versions))
        for number, inside, size, *entry in pinned.zipped:
            file = files[number]
            archive = replace(file, store=stores[number].store, path=file.path[:-inside], size=size)
            member = Zipped(replace(archive, name=""), ZipMember(*entry))
            files[number] = replace(file, store=Checked(member, checksums))
        spans = pairwise([0, *accumulate(pinned.counts)])
        roots = map(_absolute, pinned.roots, (f"{place.base}/" for place in self._places))
        classes = pinned.classes or [None] * len(self._places)
        return [
            Listing(files[start:stop], root[:-1], "file", classes=own and ClassFolders(*own))
            for (start, stop), root, own in zip(spans, roots, classes, strict=True)
        ]

    @property
    def _site(self) -> int:
        return derive(*(place.base for place in self._places if place.store.remote))

    def _paths(self, pinned: FileList) -> list[str]:
        own = zip(self._places, pinned.counts, strict=True)
        bases = (base for place, count in own for base in repeat(place.base, count))
        return list(map(str.__add__, bases, pinned.paths))

    def _place(self, text: str) -> _Location:
        if not is_url(text):
            return _Location(self._local, *split_glob(os.path.abspath(os.path.expanduser(text))))
        client, path = self._on_hub(text) if on_hub(text) else self._context.locate(text)
        if client not in self._stores:
            self._stores[client] = RemoteStore(client, self._context)
        return _Location(self._stores[client], *((path, "") if is_web(path) else split_glob(path)))

    def _on_hub(self, text: str) -> tuple[Client, str]:
        from feedline.io.stores import hub

        repo, revision, inside = hub.parse(public(text), self._revision)
        revision = revision or "main"
        own = {key: commit for key, commit in self._commits.items() if key.startswith(f"{repo}@")}
        if self._pinned and own:
            if revision not in own.values() and f"{repo}@{revision}" not in own:
                raise ArgumentError(
                    f"read: the revision is {revision!r}, but the index is of {listed(own)}. "
                    "Ask for that revision, or give index= another path."
                )
            commit = own.get(f"{repo}@{revision}", revision)
            return self._context.locate(f"{hub.PREFIX}{repo}/{inside}", commit)
        client, path = self._context.locate(text, self._revision)
        self._commits[f"{repo}@{revision}"] = path.split("/")[4].partition("@")[2]
        return client, path


def _relative(path: str, folder: str) -> str:
    """`folder` ends with a slash. Unlike `relpath`, this takes URLs, and any two of them."""
    if path.startswith(folder):
        return path[len(folder) :]
    shared = len(shared_folder([path, folder]))
    return _UP * folder.count("/", shared) + path[shared:]


def _absolute(path: str, folder: str) -> str:
    while path.startswith(_UP):
        path, folder = path[len(_UP) :], folder[: folder.rfind("/", 0, -1) + 1]
    return folder + path
