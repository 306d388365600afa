"""The first stage of every media step: gets the bytes of the file that a cell names or holds.

No other part of a media step knows of stores, or waits for one.
"""

import os
import posixpath
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, unquote, urlsplit

import numpy as np

from feedline.data import column as columns
from feedline.data.block import Block
from feedline.data.origin import FILE_BITS
from feedline.data.stored_array import StoredArray
from feedline.errors import ArgumentError, BadFile, check_int
from feedline.io.stores.context import StorageContext
from feedline.io.stores.fetch import Address, ParallelReader
from feedline.io.stores.ranged import RangedFile
from feedline.io.stores.urls import is_url, is_web, public
from feedline.media.options import MediaOptions
from feedline.plan.logical import Op
from feedline.plan.read import folders_of, sources_of
from feedline.runtime.task import take_a_core
from feedline.sources.files import Files
from feedline.sources.objects.values import is_a


class MediaFile(NamedTuple):
    """One file of a cell, with the name under which errors mention it."""

    content: Any
    """An `Address` until it is fetched, and then bytes or a `RangedFile`. An image may be an array
    or a PIL image from the start. An exception says why there is no content, and only a `BadFile`
    is the file's own fault."""
    name: str

    def blame(self, problem: Exception) -> str:
        """Word the problem so that it names the file, without any secret in its URL."""
        name = public(self.name) if is_url(self.name) else self.name
        return f"{name}: {problem}" if name and name not in str(problem) else str(problem)


FileCell: TypeAlias = MediaFile | list[MediaFile]


class Fetch:
    """Finds and fetches files. By default, a row's file is reached as its table was."""

    def __init__(
        self, op: Op, options: MediaOptions, whole_bytes: int | None, takes_pixels: bool
    ) -> None:
        if (concurrency := options["concurrency"]) is not None:
            check_int("concurrency", concurrency, least=1)
        max_file_bytes = check_int("max_file_bytes", options["max_file_bytes"], least=1)
        self._takes_pixels = takes_pixels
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
        """The folders, which decide the rows. File numbers vary by process, and keys expire."""
        return self._folder, list(self._folders.values())

    def cells(self, block: Block, column: str) -> list[FileCell]:
        """Work out what each row names or holds. Nothing is fetched yet."""
        values = block.get_with_nulls(column)
        if self._takes_pixels and (array := columns.dense(values)) is not None:
            values = array  # Or else Arrow's pixels would become Python's numbers, one by one.
        files = block.origins.places()[0].tolist()
        return [
            [self._resolve(each, file) for each in value]
            if _is_list(value)
            else self._resolve(value, file)
            for value, file in zip(columns.cells(values, column), files, strict=True)
        ]

    def read(
        self, files: Sequence[MediaFile], wanted: Callable[[int, RangedFile], range] | None
    ) -> Generator[MediaFile]:
        """Yield the files with their contents. The I/O pool fetches ahead until this is closed.

        Of a long remote file, only the bytes are fetched that `wanted` gives for its place in
        `files`.
        """
        addresses = [
            content if wanted is None else content._replace(wanted=partial(wanted, place))
            for place, (content, _) in enumerate(files)
            if isinstance(content, Address)
        ]
        with closing(self._reader.read(addresses)) as contents:
            for content, name in files:
                file = MediaFile(next(contents) if isinstance(content, Address) else content, name)
                take_a_core()
                yield file
                del file  # It must be gone before the next is read.

    def _folder_of(self, file: int) -> str:
        """A source whose files all lie in one folder lists that folder only for its first file."""
        first = file >> FILE_BITS << FILE_BITS
        return self._folders.get(file) or self._folders.get(first, self._folder)

    def _resolve(self, value: Any, file: int) -> MediaFile:
        """Work out which file a value stands for. Its row came from the source file `file`.

        The value is a path, a URL, bytes, the Hub's `{bytes, path}`, or for some steps an image's
        pixels.
        """
        if not isinstance(value, str | bytes | dict | None):
            take_a_core()  # Converting it may run the user's code.
        if self._takes_pixels and type(value) in (np.ndarray, StoredArray):
            return MediaFile(value, "")
        name = ""
        if isinstance(value, Mapping) and ("bytes" in value or "path" in value):
            if value.get("bytes") is None:
                value = value.get("path")
            else:
                value, name = value["bytes"], str(value.get("path") or "")
        if isinstance(value, os.PathLike):
            value = os.fsdecode(value)
        if isinstance(value, str) and value:
            location = _absolute(value, self._folder_of(file))
            context = self._contexts.get(file >> FILE_BITS, self._context)
            return MediaFile(Address(location, context), location)
        if isinstance(value, bytes | bytearray | memoryview):
            return MediaFile(bytes(value), name)
        # An empty cell is "" in a CSV file, and NaN in pandas.
        if value is None or isinstance(value, str) or (isinstance(value, float) and value != value):
            return MediaFile(BadFile("the cell is empty"), "")
        if self._takes_pixels and (pixels := _as_pixels(value)) is not None:
            return MediaFile(pixels, name)
        kinds = "a path, a URL, bytes or {bytes, path}" + ", or pixels" * self._takes_pixels
        return MediaFile(BadFile(f"the cell must hold {kinds}, not {value!r:.60}"), name)


def may_name_files(op: Op, column: str) -> bool:
    """Whether the column may need fetching. It does not if a cache holds it decoded already."""
    steps = (step for each in op.walk() for step in each.transforms if not step.drops_only)
    if any(step.writes is None or column in step.writes for step in steps):
        return True
    return not all(column in source.schema.decoded for source in sources_of(op))


def _is_list(value: Any) -> bool:
    """Whether the value is a list of files or images. Lists of numbers are one image's pixels."""
    if isinstance(value, np.ndarray):  # pandas holds a list as an array.
        return value.ndim == 1 and value.dtype.kind in "OU"
    if not isinstance(value, list | tuple):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return not isinstance(value, int | float)


def _as_pixels(value: Any) -> Any:
    if is_a(value, "PIL", "Image"):
        return value
    if isinstance(value, list | tuple) or hasattr(value, "__array__"):
        with suppress(RuntimeError, TypeError, ValueError):  # Uneven lists, or a tensor on a GPU.
            return np.asarray(value)
    return None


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
