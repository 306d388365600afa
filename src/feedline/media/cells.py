"""What a cell of a media column stands for: the bytes of a file, or the place of one."""

import os
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from feedline.data.origin import FILE_BITS
from feedline.errors import ArgumentError
from feedline.io.stores.context import StorageContext
from feedline.io.stores.fetch import Address, BadFile
from feedline.io.stores.urls import is_url, is_web, public
from feedline.plan.logical import Op
from feedline.plan.read import folders_of, sources_of
from feedline.sources.files import Files


class Cell(NamedTuple):
    content: Address | bytes | BadFile
    name: str = ""

    def blame(self, problem: object) -> str:
        name = public(self.name) if is_url(self.name) else self.name
        return f"{name}: {problem}" if name and name not in str(problem) else str(problem)


class Cells:
    """Unless the step says otherwise, a row's file is found and reached as its table was."""

    def __init__(self, op: Op, folder: Any, storage_options: Mapping[str, Any] | None) -> None:
        if folder is not None and not isinstance(folder, str | os.PathLike):
            raise ArgumentError(f"folder must be a path or a URL, but it is {folder!r:.60}.")
        self._folder = _absolute(os.fspath(folder or ""), os.getcwd())
        self._folders = folders_of(op) if folder is None else {}
        self._context = StorageContext(storage_options)
        self._contexts = {
            source.first_file >> FILE_BITS: source.files[0].store.context
            for source in sources_of(op)
            if isinstance(source, Files) and storage_options is None
        }

    def identity(self) -> object:
        """What decides the rows. File numbers differ from process to process, and keys expire."""
        return self._folder, list(self._folders.values())

    def understand(self, value: Any, file: int) -> Cell:
        """A path, a URL, bytes, or the Hub's `{bytes, path}`, in a row from the `file`."""
        name = ""
        if isinstance(value, Mapping) and ("bytes" in value or "path" in value):
            if value.get("bytes") is None:
                value = value.get("path")
            else:
                value, name = value["bytes"], str(value.get("path") or "")
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        if isinstance(value, str) and value:
            location = _absolute(value, self._folders.get(file, self._folder))
            context = self._contexts.get(file >> FILE_BITS, self._context)
            return Cell(Address(location, context), location)
        if isinstance(value, bytes | bytearray | memoryview):
            return Cell(bytes(value), name)
        # An empty cell is "" in a CSV file, and NaN in pandas.
        if value is None or isinstance(value, str) or (isinstance(value, float) and value != value):
            return Cell(BadFile("the cell is empty"))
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
    host, _, inside = rest.partition("/")
    # A bucket has no folders, so it would take ".." for part of the name.
    if not is_web(folder):
        return f"{scheme}://{host}{posixpath.normpath(posixpath.join('/', inside, path))}"
    joined = posixpath.normpath(posixpath.join("/", unquote(inside), path))
    return f"{scheme}://{host}{quote(joined, errors='surrogatepass')}"
