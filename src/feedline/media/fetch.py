"""The first stage of every media step: from a cell that names or holds a file to its bytes.

It is all that media knows of stores, and all that waits.
"""

import os
import posixpath
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from feedline.data import column as columns
from feedline.data.block import Block
from feedline.data.origin import FILE_BITS
from feedline.errors import ArgumentError, BadFile, check_int
from feedline.io.stores.context import StorageContext
from feedline.io.stores.fetch import Address, Fetched, ParallelReader
from feedline.io.stores.ranged import RangedFile
from feedline.io.stores.urls import is_url, is_web, public
from feedline.media.options import MediaOptions
from feedline.plan.logical import Op
from feedline.plan.read import folders_of, sources_of
from feedline.sources.files import Files


class MediaFile(NamedTuple):
    content: Fetched
    """Or why there is none. Only a `BadFile` is the file's own fault."""
    name: str

    def blame(self, problem: Exception) -> str:
        name = public(self.name) if is_url(self.name) else self.name
        return f"{name}: {problem}" if name and name not in str(problem) else str(problem)


class Fetch:
    """Unless the options say otherwise, a row's file is found and reached as its table was."""

    def __init__(
        self, op: Op, column: str, options: MediaOptions, whole_bytes: int | None = None
    ) -> None:
        if (concurrency := options["concurrency"]) is not None:
            check_int("concurrency", concurrency, least=1)
        max_file_bytes = check_int("max_file_bytes", options["max_file_bytes"], least=1)
        self._column = column
        self._reader = ParallelReader(concurrency, max_file_bytes, whole_bytes)

        folder, storage_options = options["folder"], options["storage_options"]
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

    def files(
        self, block: Block, wanted: Callable[[int, RangedFile], range] | None = None
    ) -> Generator[MediaFile]:
        """Each row's file. Later ones come in on the I/O pool, until the generator is closed.

        Of a long remote file, that is the bytes that `wanted` gives for the row's number.
        """
        values = columns.cells(block.select([self._column]).columns[self._column])
        cells = [
            self._resolve(value, block.origins.place(row)[0]) for row, value in enumerate(values)
        ]
        addresses = [
            content if wanted is None else content._replace(wanted=partial(wanted, row))
            for row, (content, _) in enumerate(cells)
            if isinstance(content, Address)
        ]
        with closing(self._reader.read(addresses)) as contents:
            for content, name in cells:
                yield MediaFile(next(contents) if isinstance(content, Address) else content, name)

    def _resolve(self, value: Any, file: int) -> tuple[Address | bytes | BadFile, str]:
        """What a cell in a row from the `file` stands for, and its name.

        A cell is a path, a URL, bytes, or the Hub's `{bytes, path}`.
        """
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
            return Address(location, self._contexts.get(file >> FILE_BITS, self._context)), location
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value), name
        # An empty cell is "" in a CSV file, and NaN in pandas.
        if value is None or isinstance(value, str) or (isinstance(value, float) and value != value):
            return BadFile("the cell is empty"), ""
        problem = f"the cell must hold a path, a URL, bytes or {{bytes, path}}, not {value!r:.60}"
        return BadFile(problem), name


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
