"""The keyword arguments that all media steps take, with their defaults."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, TypedDict, TypeVar, cast

from feedline.data.transform import OnError
from feedline.errors import ArgumentError, listed


class MediaOptions(TypedDict, total=False):
    """What every media step takes."""

    folder: str | os.PathLike[str] | None
    """Where relative paths start. By default the table's folder, or else the working one."""
    storage_options: Mapping[str, Any] | None
    """By default those that the table was read with."""
    concurrency: int | None
    """Files in flight for each task. By default 64 for URLs, and 1 for a disk."""
    max_file_bytes: int
    """A larger file is a bad one, and is not fetched. With seeking, only what is read counts."""
    on_error: OnError
    max_errors: int | None


MEDIA: MediaOptions = {
    "folder": None,
    "storage_options": None,
    "concurrency": None,
    "max_file_bytes": 1_000_000_000,
    "on_error": "raise",
    "max_errors": None,
}

T = TypeVar("T", bound=MediaOptions)


def completed(step: str, given: T, defaults: T) -> T:
    """The options with every default filled in. An unknown one is refused."""
    for name in given.keys() - defaults.keys():
        close = get_close_matches(name, list(defaults), n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The options are {listed(defaults)}."
        raise ArgumentError(f"{step} has no argument {name!r}. {hint}")
    return cast(T, {**defaults, **given})
