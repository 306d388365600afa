"""Files and folders as an extension sees them: the same on a disk, in a bucket and on the Hub."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from feedline.errors import ArgumentError, DataError, DeniedError, NotFoundError
from feedline.io.stores import file as stored
from feedline.io.stores.context import StorageContext
from feedline.io.stores.listing import files_under, find
from feedline.io.stores.local import LocalStore
from feedline.io.stores.patterns import matches
from feedline.io.stores.remote import RemoteStore
from feedline.io.stores.urls import is_url, is_web

_BUFFER_BYTES = 64 << 10
_FIRST_REQUEST_BYTES = 1 << 20
_WORTH_A_LISTING = 16


@dataclass(frozen=True, repr=False)
class File:
    """A file on a disk, in a bucket, on the Hub or on a web server.

    `Format.read` is given one, and a `Folder` finds others. Reads are retried after network errors,
    use the download cache of `fl.read`, and fail if the file has changed since it was listed.
    """

    _file: stored.File

    @property
    def path(self) -> str:
        """The file's absolute path or URL, with any secret removed."""
        return self._file.path

    @property
    def name(self) -> str:
        """The file's path within the data. It stays the same when the data moves."""
        return self._file.name

    @property
    def size(self) -> int:
        """The file's size in bytes."""
        return self._file.size

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Read a range of bytes, by default the whole file.

        Args:
            start: The offset of the first byte.
            stop: The offset after the last byte. None, or an offset beyond the end, is the file's
                end.
        """
        if start < 0:
            raise ValueError(f"start must be at least 0, but it is {start}")
        return self._file.read(start, self.size if stop is None else stop)

    def open(self) -> io.BufferedReader:
        """Open it as a binary file object that can seek. Sequential reads are fastest."""
        return io.BufferedReader(_Streaming(self._file), _BUFFER_BYTES)

    @contextmanager
    def open_arrow(self, ranges: Iterable[tuple[int, int]] = ()) -> Iterator[pa.NativeFile]:
        """Open it as a pyarrow file that can seek. Use the result in a `with` statement.

        Args:
            ranges: The `(start, stop)` byte ranges that are going to be read. For a remote file,
                they are fetched together.
        """
        store = self._file.store
        with store.table_source(self._file, list(ranges)) as source:
            yield source
        store.check_unchanged(self._file)

    def __repr__(self) -> str:
        return f"File({self.path!r})"

    def _identity(self) -> stored.File:
        return self._file


class _Streaming(stored.SeekableFile):
    """A file object in which reads that follow one another share one request."""

    def __init__(self, file: stored.File) -> None:
        super().__init__(file)
        self._stream: io.RawIOBase | None = None
        self._stream_at = 0

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._file.size:
            return 0
        if self._stream is None or self._stream_at != self._at:
            self._end_stream()
            stop = min(self._file.size, self._at + max(len(buffer), _FIRST_REQUEST_BYTES))
            self._stream = self._file.store.stream(self._file, self._at, stop)
        size = self._stream.readinto(buffer) or 0
        self._at = self._stream_at = self._at + size
        return size

    def readall(self) -> bytes:
        return self.read()

    def close(self) -> None:
        self._end_stream()
        super().close()

    def _end_stream(self) -> None:
        if self._stream is not None:
            self._stream.close()


class Folder:
    """The location that was given to `fl.read`, as the constructor of a `Source` receives it.

    It finds files on a disk, in a bucket, on the Hub or on a web server, with the `storage_options`
    and the download `cache` of that call. Names are relative to the folder, with `/` between their
    parts. feedline makes it for you, so its constructor is not public.
    """

    path: str
    """The folder's absolute path or URL, with any secret removed."""

    def __init__(self, location: str, context: StorageContext, revision: str | None) -> None:
        self._store: LocalStore | RemoteStore
        if is_url(location):
            client, path = context.locate(location, revision)
            self._store = RemoteStore(client, context)
        else:
            self._store, path = LocalStore(context), os.path.abspath(os.path.expanduser(location))
            if not os.path.isdir(path):
                raise NotFoundError(
                    f"read: {path} is no folder. This format takes no file and no glob."
                )
        self.path = path.rstrip("/")
        self._found: dict[str, stored.File] = {}
        """Every file that it has returned. A cache's fingerprint covers them."""

    def file(self, name: str) -> File:
        """Find one file, and raise `NotFoundError` if it does not exist.

        Args:
            name: The file's path within the folder.
        """
        if isinstance(self._store, RemoteStore):  # Unlike `beside`, this reports a refusal.
            path = self._path_of(name)
            store = RemoteStore(self._store.client.beside(path), self._store.context)
            return self._recorded(store.file(store.client.describe(path)))
        if not (found := self.files([name])):
            raise NotFoundError(f"read: {self._path_of(name)} does not exist.")
        return found[name]

    def files(self, names: Iterable[str]) -> dict[str, File]:
        """Find several files, with as few requests as possible.

        Args:
            names: The files' paths within the folder.

        Returns:
            A dict from name to file. Files that do not exist are left out.
        """
        store, paths = self._store, {self._path_of(name): name for name in names}
        found: list[stored.File | None] | None = None
        if (
            isinstance(store, RemoteStore)
            and len(paths) >= _WORTH_A_LISTING
            and self._can_be_listed
        ):
            with suppress(DeniedError):  # It may be allowed to read, but not to list.
                listed = {file.path: file for file in files_under(store, self.path)}
                found = list(map(listed.get, paths))
                store.client.check_complete(paths)
        if found is None:
            guesses = [stored.File(store, path, name, 0) for path, name in paths.items()]
            found = stored.for_each(lambda guess: guess.beside(""), guesses)
        return {paths[file.path]: self._recorded(file) for file in found if file}

    def glob(self, pattern: str) -> list[File]:
        """Find the files that match a pattern, sorted by name.

        Args:
            pattern: A glob within the folder. `**` stands for any number of subfolders.
        """
        if isinstance(self._store, RemoteStore):
            files = files_under(self._store, self.path) if self._can_be_listed else []
        else:
            files = []
            with suppress(NotFoundError):
                files = find(self.path, self._store.context)[0].files
        found = [file for file in files if matches(pattern, file.path[len(self.path) + 1 :])]
        if isinstance(self._store, RemoteStore):  # Offline, a listing names uncached files too.
            self._store.client.check_complete(file.path for file in found)
        return [self._recorded(file) for file in sorted(found, key=lambda file: file.path)]

    def storage_options(self) -> dict[str, str]:
        """Give the endpoint and the current credentials, for a library that reads a bucket itself.

        The options are those of Rust's `object_store`, on which Delta Lake and Lance are built. Ask
        again before later reads, because credentials expire. For a folder on a disk the dict is
        empty. Any place other than a disk, S3, Google Cloud Storage or Azure is refused, since such
        a library could not reach it with the options of `fl.read`.
        """
        if not is_url(self.path):
            return {}
        from feedline.io.stores.bucket import CLOUDS  # Reading from disk loads no network library.

        if self.path.partition(":")[0].lower() not in (*CLOUDS, "file"):
            raise ArgumentError(
                f"read: {self.path} has a format that is read from a disk, S3, Google Cloud "
                "Storage or Azure only. Copy the folder to one of those."
            )
        return self._store.context.object_store_options(self.path)

    def __repr__(self) -> str:
        return f"Folder({self.path!r})"

    def _identity(self) -> object:
        return self.path, [self._found[name] for name in sorted(self._found)]

    @property
    def _can_be_listed(self) -> bool:
        return not is_web(self.path)

    def _path_of(self, name: str) -> str:
        """Names often come from a file in the data, so they must not lead out of the folder."""
        if name.startswith("/") or ".." in name.split("/") or is_url(name):
            raise DataError(f"read: {self.path} names {name!r:.200}, which lies outside of it.")
        return f"{self.path}/{name}"

    def _recorded(self, file: stored.File) -> File:
        name = file.path[len(self.path) + 1 :]
        self._found[name] = replace(file, name=name)
        return File(self._found[name])
