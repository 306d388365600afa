"""What a cell of a media column stands for: the bytes of a file, or the place of one."""

import os
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from feedline.storage.access import is_url
from feedline.storage.fetch import BadFile
from feedline.storage.secrets import public


class Cell(NamedTuple):
    content: bytes | BadFile | None
    """None if it must be fetched."""
    location: str
    """An absolute path or a URL. Beside bytes it is only their name, and may be empty."""

    def blame(self, problem: object) -> str:
        name = public(self.location) if is_url(self.location) else self.location
        return f"{name}: {problem}" if name else str(problem)


def understood(value: Any, folder: str) -> Cell:
    """A path, a URL, bytes, or the Hub's `{bytes, path}`. A relative path starts at `folder`."""
    name = ""
    if isinstance(value, Mapping) and ("bytes" in value or "path" in value):
        if value.get("bytes") is None:
            value = value.get("path")
        else:
            value, name = value["bytes"], str(value.get("path") or "")
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, str) and value:
        return Cell(None, _absolute(value, folder))
    if isinstance(value, bytes | bytearray | memoryview):
        return Cell(bytes(value), name)
    # An empty cell is "" in a CSV file, and NaN in pandas.
    if value is None or isinstance(value, str) or (isinstance(value, float) and value != value):
        return Cell(BadFile("the cell is empty"), name)
    problem = f"the cell must hold a path, a URL, bytes or {{bytes, path}}, not {value!r:.60}"
    return Cell(BadFile(problem), name)


def _absolute(path: str, folder: str) -> str:
    if path.startswith("file://"):
        return unquote(urlsplit(path).path)
    if is_url(path):
        return path
    path = os.path.expanduser(path)
    if os.path.isabs(path) or not is_url(folder):
        return os.path.join(folder, path)
    scheme, _, rest = folder.partition("://")
    if scheme in ("http", "https"):
        path = quote(path)
    # A bucket has no folders, so it would take ".." for part of the name.
    return f"{scheme}://{posixpath.normpath(f'{rest}/{path}')}"
