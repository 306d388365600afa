"""The keyword arguments that all media steps take, with their defaults."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, TypedDict, TypeVar, cast

from feedline.data.transform import OnError
from feedline.errors import ArgumentError, listed


class MediaOptions(TypedDict, total=False):
    """The keyword arguments that every media step takes."""

    folder: str | os.PathLike[str] | None
    """The folder or URL at which relative paths start. None stands for the folder of the table that
    the row came from, or for the working folder if it came from no file."""
    storage_options: Mapping[str, Any] | None
    """Credentials and other settings for fetching the files, as for `fl.read`. None stands for
    those that the table was read with."""
    concurrency: int | None
    """How many files each task fetches at once. None stands for 64 URLs, or for 1 file on a
    disk."""
    max_file_bytes: int
    """A larger file makes its row bad, and is not fetched. Where a step seeks within a file, only
    the bytes that it reads count."""
    on_error: OnError
    """What becomes of a bad row. `"raise"` stops the run, and `"skip"` leaves the row out. `"mask"`
    fills its place in the batch from a good row, and marks that as False in the column `valid`.
    With several ranks, prefer `"mask"`, since `"skip"` makes every rank decode every file. A
    network failure that outlasts its retries always raises."""
    max_errors: int | None
    """The most rows that `on_error` may skip or mask. None is no limit."""


MEDIA: MediaOptions = {
    "folder": None,
    "storage_options": None,
    "concurrency": None,
    "max_file_bytes": 1_000_000_000,
    "on_error": "raise",
    "max_errors": None,
}

T = TypeVar("T", bound=MediaOptions)


def with_defaults(step: str, given: T, defaults: T) -> T:
    """Fill in the defaults of the options that were not given, and refuse an unknown option."""
    for name in given.keys() - defaults.keys():
        close = get_close_matches(name, list(defaults), n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The options are {listed(defaults)}."
        raise ArgumentError(f"{step} has no argument {name!r}. {hint}")
    return cast(T, {**defaults, **given})
