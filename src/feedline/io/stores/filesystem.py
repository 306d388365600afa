"""The client for any other scheme, such as `sftp://`, which goes through fsspec."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any
from urllib.parse import unquote, urlsplit

from feedline.errors import (
    ArgumentError,
    DeniedError,
    FeedlineError,
    NotFoundError,
    StorageError,
    require,
)
from feedline.io.stores.client import Body, Client, ObjectInfo, TransientError
from feedline.io.stores.urls import public, scrubbed

_BLOCK_BYTES = 4 << 20
_VERSIONS = ("etag", "ETag", "mtime", "LastModified", "last_modified", "modify", "created")


class FsspecClient(Client):
    """Checks only a file's size while reading, since fsspec has no common field for a version."""

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._root, self._public_root = root, public(root)

    def open(self, path: str, start: int, stop: int | None) -> Body:
        size = self.stat(path).size
        blocks = self._blocks(path, start, size if stop is None else stop)
        return Body(chain([next(blocks, b"")], blocks), start, size)

    def stat(self, path: str) -> ObjectInfo:
        with self._at(path) as (system, inside):
            system.invalidate_cache(inside)
            info = system.info(inside)
        if info["type"] == "directory":
            raise NotFoundError(f"read: {path} is a folder.")
        return _entry(path, info)

    def list(self, folder: str) -> Iterator[ObjectInfo]:
        def attempt() -> list[ObjectInfo]:
            with self._at(folder) as (system, inside):
                system.invalidate_cache()
                found = system.find(inside, detail=True)
            skip = len(inside.strip("/"))
            names = {name: name.lstrip("/")[skip:].lstrip("/") for name in found}
            return [_entry(f"{folder}/{names[name]}", found[name]) for name in found if names[name]]

        return iter(self.backoff(folder).run(attempt))

    def _blocks(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        for at in range(start, stop, _BLOCK_BYTES):
            end = min(stop, at + _BLOCK_BYTES)
            with self._at(path) as (system, inside):
                data = system.cat_file(inside, start=at, end=end)
            yield data[at:end] if len(data) > end - at else data  # Some ignore the range.
            if len(data) < end - at:
                return

    @contextmanager
    def _at(self, path: str) -> Iterator[tuple[Any, str]]:
        """The file system, which fsspec keeps for each process, and its name for the path."""
        scheme = path.partition(":")[0]
        fsspec = require("fsspec", extra="cloud", purpose=f"Reading {scheme}://")
        try:
            fsspec.get_filesystem_class(scheme)
        except (ValueError, ImportError) as error:
            raise ArgumentError(f"read: {path}: fsspec says: {error}.") from error
        try:
            yield fsspec.url_to_fs(self._root + path[len(self._public_root) :], **self.options)
        except FeedlineError:
            raise
        except Exception as error:
            raise self._explain(path, error) from None

    def _explain(self, path: str, error: Exception) -> Exception:
        password = unquote(urlsplit(self._root).password or "")
        reason = scrubbed(error, self.options | {"password in the URL": password})
        if isinstance(error, FileNotFoundError):
            return NotFoundError(f"read: {path} does not exist.")
        if isinstance(error, PermissionError):
            return DeniedError(f"read: {path}: access is denied ({reason}).")
        if isinstance(error, OSError | EOFError):
            return TransientError(reason, unreachable=True)
        return StorageError(f"read: {path}: {type(error).__name__}: {reason}.")


def _entry(path: str, info: Mapping[str, Any]) -> ObjectInfo:
    return ObjectInfo(
        path, info["size"], next((str(info[key]) for key in _VERSIONS if key in info), "")
    )
