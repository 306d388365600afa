"""The files that URLs name, found with as few requests as the service allows."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from feedline.errors import DeniedError, NotFoundError, warn
from feedline.io.stores.access import Access
from feedline.io.stores.file import File, together
from feedline.io.stores.patterns import Found, matches, split_glob
from feedline.io.stores.remote import Remote
from feedline.io.stores.secrets import is_web
from feedline.io.stores.service import Entry, Service

_MANY = 16
"""So many files named in one folder are looked for in its listing, and not one by one."""
_ENTRIES_A_FILE = 100
_SLOW_WITHOUT_RANGES = 32 << 20


def find(urls: Sequence[str], access: Access, revision: str | None) -> list[Found]:
    places = [access.locate(url, revision) for url in urls]
    known = _from_listings(places)

    def one(index: int) -> Found:
        service, path = places[index]
        store = Remote(service, access)
        if path in known:
            return _single(store, known[path])
        return _find(store, path, folder=urls[index].endswith("/"))

    listings = together(one, range(len(urls)))
    for (service, path), found in zip(places, listings, strict=True):
        if not service.ranges and not access.cache and found.files[0].size > _SLOW_WITHOUT_RANGES:
            warn(
                f"read: the server of {path} ignores ranges, so each part of a file costs all the "
                "bytes before it. Pass cache=folder to download each file once."
            )
            break
    return listings


def files_under(store: Remote, folder: str) -> list[File]:
    """Everything under a folder, clutter too. A folder that does not exist holds nothing."""
    entries = list(store.service.list(folder))
    folders = {entry.path.rpartition("/")[0] for entry in entries}
    return [store.file(e) for e in entries if not _is_marker(e) and e.path not in folders]


def _find(store: Remote, path: str, *, folder: bool) -> Found:
    service = store.service
    root, pattern = (path, "") if is_web(path) and "*" not in path else split_glob(path)
    if pattern or folder:
        files = files_under(store, root)
    else:
        try:
            return _single(store, service.describe(path))
        except (NotFoundError, DeniedError) as error:
            if is_web(path):
                raise
            # A policy may allow a prefix, but not its bare name.
            if not (files := files_under(store, root)) and isinstance(error, DeniedError):
                raise
    if literal := [file for file in files if file.path == path]:  # Such as `a[1].txt`.
        return Found(literal, posixpath.dirname(path), "file")
    if pattern and any(file.path.startswith(f"{path}/") for file in files):
        files, root, pattern = [f for f in files if f.path.startswith(f"{path}/")], path, ""
    names = {file.path[len(root) + 1 :]: file for file in files}
    files = [file for name, file in names.items() if matches(pattern, name)]
    return Found(files, root, "glob" if pattern else "folder", () if files else list(names))


def _from_listings(places: Sequence[tuple[Service, str]]) -> dict[str, Entry]:
    named: dict[tuple[Service, str], set[str]] = defaultdict(set)
    for service, path in places:
        named[service, posixpath.dirname(path)].add(path)
    known: dict[str, Entry] = {}
    for (service, folder), paths in named.items():
        if len(paths) >= _MANY:
            with suppress(DeniedError):  # It may be allowed to read, but not to list.
                entries = islice(service.list(folder), _ENTRIES_A_FILE * len(paths))
                known |= {entry.path: entry for entry in entries if entry.path in paths}
    return {path: entry for path, entry in known.items() if not _is_marker(entry)}


def _single(store: Remote, entry: Entry) -> Found:
    if _is_marker(entry) and not is_web(entry.path):
        raise NotFoundError(f"read: {entry.path} is a folder.")
    return Found([store.file(entry)], posixpath.dirname(entry.path), "file")


def _is_marker(entry: Entry) -> bool:
    """Whether it is the empty object by which consoles and Hadoop stand for a folder."""
    name = entry.path.rpartition("/")[2]
    return not entry.size and ("." not in name or name.endswith("_$folder$"))
