"""From what the user wrote to an ordered list of files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeAlias
from urllib.parse import unquote

from feedline.errors import ArgumentError, NotFoundError, listed
from feedline.io.stores import local, remote_listing
from feedline.io.stores.access import Access, is_url
from feedline.io.stores.file import File
from feedline.io.stores.patterns import Found, expand_numbers, shared_folder
from feedline.io.stores.secrets import public

Location: TypeAlias = "str | os.PathLike[str] | Sequence[str | os.PathLike[str]]"

_MOST_NUMBERS = 1_000_000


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


def find(
    location: Location, access: Access | None = None, revision: str | None = None
) -> list[Found]:
    """Each location's files, sorted by path. A list of locations keeps its own order."""
    texts, access = spelled_out(location), access or Access()
    remote = iter(remote_listing.find([text for text in texts if is_url(text)], access, revision))
    listings = []
    for text in texts:
        found = next(remote) if is_url(text) else local.find(text, access)
        if not found.files:
            problem = "matches no file" if found.how == "glob" else "holds no file"
            hint = f" Its folder holds {listed(found.unmatched, 3)}." if found.unmatched else ""
            raise NotFoundError(f"read: {public(text)} {problem}.{hint}")
        listings.append(found._replace(files=sorted(found.files, key=lambda file: file.path)))
    return listings


def with_relative_names(files: Sequence[File]) -> list[File]:
    """Name each file from the deepest folder that holds them all, however they were found."""
    shared = len(shared_folder([file.path for file in files]))
    return [replace(file, name=file.path[shared:]) for file in files]
