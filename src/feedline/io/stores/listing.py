"""Turns the locations that a user gave into ordered lists of files, with few requests."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import TypeAlias
from urllib.parse import unquote

from feedline.errors import ArgumentError, DeniedError, NotFoundError, listed, warn
from feedline.io.stores import local
from feedline.io.stores.client import Client, ObjectInfo
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File, together
from feedline.io.stores.patterns import (
    Listing,
    expand_numbers,
    is_ignored,
    matches,
    shared_folder,
    split_glob,
)
from feedline.io.stores.remote import RemoteStore
from feedline.io.stores.urls import is_url, is_web, on_hub, public

Location: TypeAlias = "str | os.PathLike[str] | Sequence[str | os.PathLike[str]]"

_MOST_NUMBERS = 1_000_000

_MANY = 16
"""If at least this many files of one folder are named, it is listed, to save a request each."""
_ENTRIES_A_FILE = 100
_SLOW_WITHOUT_RANGES = 32 << 20


def spelled_out(location: Location) -> list[str]:
    """Each location as a path or a URL, with ranges of numbers expanded."""
    items = location if isinstance(location, list | tuple) else [location]
    if not items:
        raise ArgumentError("read: the list of locations is empty.")
    texts = []
    for item in items:
        if not isinstance(item, str | os.PathLike) or not (text := os.fspath(item)):
            raise ArgumentError(
                f"read: a location must be a path, a glob or a URL, but one is {item!r:.80}. "
                "For data that is already in Python, use fl.source."
            )
        if text.startswith("file://"):
            text = unquote(text.removeprefix("file://").removeprefix("localhost"))
        if is_web(text) and "/resolve/" in text and ("*" in text or text.endswith("/")):
            text = _as_hub_path(text)
        if "{" not in text or os.path.exists(text):
            texts.append(text)
        elif 0 < len(numbered := list(islice(expand_numbers(text), _MOST_NUMBERS))) < _MOST_NUMBERS:
            texts += numbered
        else:
            raise ArgumentError(
                f"read: a range must ascend, and name fewer than {_MOST_NUMBERS:,} files, "
                f"but the location is {public(text)}."
            )
    return texts


def _as_hub_path(url: str) -> str:
    """A web server's folders cannot be listed, but those of a data set on the Hub can."""
    from feedline.io.stores import hub

    if (parts := hub.download_url(url)) is None or parts.dataset is None:
        return url
    return f"{hub.PREFIX}{parts.dataset}@{parts.revision}/{unquote(parts.inside)}"


def find(
    location: Location, context: StorageContext | None = None, revision: str | None = None
) -> list[Listing]:
    """Each location's files, sorted by path. A list of locations keeps its own order."""
    texts, context = spelled_out(location), context or StorageContext()
    remote = iter(_list_urls([text for text in texts if is_url(text)], context, revision))
    listings = []
    for text in texts:
        found = next(remote) if is_url(text) else local.find(text, context)
        if not found.files:
            problem = "matches no file" if found.how == "glob" else "holds no file"
            hint = f" Its folder holds {listed(found.unmatched, 3)}." if found.unmatched else ""
            raise NotFoundError(f"read: {public(text)} {problem}.{hint}")
        listings.append(found._replace(files=sorted(found.files, key=lambda file: file.path)))
    return listings


def with_relative_names(files: Sequence[File]) -> list[File]:
    """Name each file by its path from the deepest folder that holds them all.

    Since these are the files that a `read` has settled on, this is also where it raises for files
    that the Hub's offline cache lacks.
    """
    chosen: dict[Client, list[str]] = defaultdict(list)
    for file in files:
        if on_hub(file.path) and isinstance(file.store, RemoteStore):
            chosen[file.store.client].append(file.path)
    for client, paths in chosen.items():
        client.check_complete(paths)
    shared = len(shared_folder([file.path for file in files]))
    return [replace(file, name=file.path[shared:]) for file in files]


def _list_urls(urls: Sequence[str], context: StorageContext, revision: str | None) -> list[Listing]:
    places = [context.locate(url, revision) for url in urls]
    known = _from_listings(places)

    def one(index: int) -> Listing:
        client, path = places[index]
        store = RemoteStore(client, context)
        if path in known:
            return _single(store, known[path])
        return _list_url(store, path, folder=urls[index].endswith("/"))

    listings = together(one, range(len(urls)))
    for (client, path), found in zip(places, listings, strict=True):
        if not client.ranges and not context.cache and found.files[0].size > _SLOW_WITHOUT_RANGES:
            warn(
                f"read: the server of {path} ignores ranges, so each part of a file costs all the "
                "bytes before it. Pass cache=folder to download each file once."
            )
            break
    return listings


def files_under(store: RemoteStore, folder: str) -> list[File]:
    """Everything under a folder, even `_SUCCESS`. A folder that does not exist holds nothing."""
    entries = list(store.client.list(folder))
    # A folder may be listed as an empty object, even under a name such as `out.parquet`.
    folders = {folder, *(entry.path.rpartition("/")[0] for entry in entries)}
    return [store.file(e) for e in entries if not _is_marker(e) and e.path not in folders]


def _list_url(store: RemoteStore, path: str, *, folder: bool) -> Listing:
    client = store.client
    root, pattern = (path, "") if is_web(path) and "*" not in path else split_glob(path)
    if pattern or folder:
        files = files_under(store, root)
    else:
        try:
            entry = client.describe(path)
            if entry.size or not (files := _marked_folder(store, path)):
                return _single(store, entry)
        except (NotFoundError, DeniedError) as error:
            if is_web(path):
                raise
            # A policy may allow a prefix, but not its bare name.
            if not (files := files_under(store, root)) and isinstance(error, DeniedError):
                raise
    if literal := [file for file in files if file.path == path]:  # Such as `a[1].txt`.
        return Listing(literal, posixpath.dirname(path), "file")
    if pattern and any(file.path.startswith(f"{path}/") for file in files):
        files, root, pattern = [f for f in files if f.path.startswith(f"{path}/")], path, ""
    names = {file.path[len(root) + 1 :]: file for file in files}
    files = [file for name, file in names.items() if matches(pattern, name)]
    hidden = frozenset(filter(is_ignored, {name.partition("/")[0] for name in names}))
    unmatched = () if files else list(names)
    return Listing(files, root, "glob" if pattern else "folder", unmatched, hidden=hidden)


def _marked_folder(store: RemoteStore, path: str) -> list[File]:
    """The files under an empty object. Some stores describe a folder as one, whatever its name."""
    if is_web(path) or on_hub(path):
        return []
    try:
        return files_under(store, path)
    except DeniedError:
        return []


def _from_listings(places: Sequence[tuple[Client, str]]) -> dict[str, ObjectInfo]:
    """Describe many named files of one folder by listing that folder."""
    named: dict[tuple[Client, str], set[str]] = defaultdict(set)
    for client, path in places:
        named[client, posixpath.dirname(path)].add(path)
    known: dict[str, ObjectInfo] = {}
    for (client, folder), paths in named.items():
        if len(paths) >= _MANY and not is_web(folder):
            with suppress(DeniedError):  # It may be allowed to read, but not to list.
                entries = islice(client.list(folder), _ENTRIES_A_FILE * len(paths))
                known |= {entry.path: entry for entry in entries if entry.path in paths}
    return {path: entry for path, entry in known.items() if entry.size}


def _single(store: RemoteStore, entry: ObjectInfo) -> Listing:
    if _is_marker(entry) and not is_web(entry.path):
        raise NotFoundError(f"read: {entry.path} is a folder.")
    return Listing([store.file(entry)], posixpath.dirname(entry.path), "file")


def _is_marker(entry: ObjectInfo) -> bool:
    """Whether it is the empty object by which consoles and Hadoop stand for a folder."""
    name = entry.path.rpartition("/")[2]
    return not entry.size and ("." not in name or name.endswith("_$folder$"))
