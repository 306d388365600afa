"""The rules of listing that hold in every store."""

import re
from typing import Literal, NamedTuple

from feedline.storage.file import File

_WILDCARD = re.compile(r"[*?\[]")


class Found(NamedTuple):
    """What one location names."""

    files: list[File]
    root: str
    """The folder that the location spells out."""
    how: Literal["file", "folder", "glob"]


def is_clutter(name: str) -> bool:
    """Whether a name is one that tools leave beside data, such as `_SUCCESS` or `.DS_Store`."""
    if name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini"):
        return True
    # Markers and logs of Spark and Delta Lake. `_col=1` and `_train.csv` are data.
    return name.startswith("_") and "=" not in name and "." not in name


def split_glob(path: str) -> tuple[str, str]:
    """The folder before the first wildcard, and the pattern within it, which may be empty."""
    wildcard = _WILDCARD.search(path)
    if wildcard is None:
        return path, ""
    cut = path.rfind("/", 0, wildcard.start())
    return path[:cut] or "/", path[cut + 1 :]
