"""From what the user wrote to an ordered list of files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from feedline.core.errors import ArgumentError, NotFoundError
from feedline.storage import local
from feedline.storage.file import File
from feedline.storage.patterns import Found

Location: TypeAlias = "str | os.PathLike[str] | Sequence[str | os.PathLike[str]]"


def find(location: Location) -> list[Found]:
    """Each location's files, sorted by path. A list of locations keeps its own order."""
    items = location if isinstance(location, list | tuple) else [location]
    if not items:
        raise ArgumentError("read: the list of locations is empty.")
    listings = []
    for item in items:
        if not isinstance(item, str | os.PathLike) or not os.fspath(item):
            raise ArgumentError(
                f"read: a location must be a path, a glob or a URL, but one is {item!r:.80}. "
                "For data that is already in Python, use fl.source."
            )
        found = local.find(os.fspath(item))
        if not found.files:
            problem = "matches no file" if found.how == "glob" else "holds no file"
            raise NotFoundError(f"read: {item} {problem}.")
        listings.append(found._replace(files=sorted(found.files, key=lambda file: file.path)))
    return listings


def with_relative_names(files: Sequence[File]) -> list[File]:
    """Name each file from the deepest folder that holds them all, however they were found."""
    shared = os.path.commonprefix([file.path for file in files]).rfind("/") + 1
    return [replace(file, name=file.path[shared:]) for file in files]
