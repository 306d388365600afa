"""Files on disk: listing and reading data, and reading and writing small files whole."""

import glob
import io
import operator
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

import pyarrow as pa

from feedline.errors import ArgumentError, DataError, NotFoundError
from feedline.io.stores.client import ChangedError
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File
from feedline.io.stores.patterns import OUTPUT_PLAN, Listing, is_ignored, split_glob
from feedline.runtime.metrics import count_read
from feedline.runtime.task import files_in_use

T = TypeVar("T")
LocalPath: TypeAlias = str | os.PathLike[str]

UNFINISHED = ".unfinished"


class FileChangedError(ChangedError, DataError):
    """A local file changed. Callers catch it both as a `StorageError` and as a `DataError`."""


@dataclass(frozen=True, eq=False)
class LocalStore:
    """The local disk. No descriptor stays open between reads, so there is no limit on files."""

    context: StorageContext

    remote = False

    def beside(self, file: File, suffix: str) -> File | None:
        return _file(self, file.path + suffix) if os.path.isfile(file.path + suffix) else None

    def read(self, file: File, start: int, stop: int) -> bytes:
        try:
            with open(file.path, "rb") as handle:
                handle.seek(start)
                data = handle.read(stop - start)
                count_read(len(data))
                # Afterwards, so that a write during the read shows too.
                self._compare(file, os.fstat(handle.fileno()))
                return data
        except OSError as error:
            raise DataError(f"read: {file.path}: {error.strerror}.") from error

    def read_into(self, file: File, starts: list[int], buffers: Iterable[Any]) -> None:
        """Fill each buffer with the bytes at the matching one of `starts`, as far as the file goes.

        Mapping the file was up to a fifth faster, but all of it came to count as the process's
        memory, and a disk's error would be a crash.
        """
        try:
            with open(file.path, "rb", buffering=0) as handle:
                sizes = list(map(os.preadv, repeat(handle.fileno()), zip(buffers), starts))
                count_read(sum(sizes), requests=len(sizes))
                self._compare(file, os.fstat(handle.fileno()))
        except OSError as error:
            raise DataError(f"read: {file.path}: {error.strerror}.") from error

    def stream(self, file: File, start: int, stop: int) -> io.RawIOBase:
        return _Stream(file, start)

    def table_source(
        self, file: File, ranges: list[tuple[int, int]], *, at_once: bool = False
    ) -> pa.NativeFile:
        self.check_unchanged(file)
        count_read(sum(stop - start for start, stop in ranges))
        return pa.OSFile(file.path)

    def check_unchanged(self, file: File) -> None:
        with suppress(FileNotFoundError):  # What is open of a deleted file is still that file.
            self._compare(file, os.stat(file.path))

    def _compare(self, file: File, status: os.stat_result) -> None:
        """Raise if the file's size differs from its listing, or if it changed during this run."""
        if status.st_size != file.size:
            raise FileChangedError(
                f"read: {file.path} had {file.size:,} bytes when it was listed, and now has "
                f"{status.st_size:,}. Build the pipeline again once the file is complete."
            )
        if (in_use := files_in_use.get()) is None:
            return
        now, versions = _version(status), in_use.versions.setdefault(self, {})
        if file.path not in versions:
            first = in_use.firsts.setdefault(self, file.path)
            # A change before the run began mixes nothing, and another machine may have a copy.
            earlier = status.st_ctime_ns < in_use.since_ns
            versions.setdefault(file.path, now if earlier else file.version or now)
            if earlier and now != file.version and first in versions:
                # The files of a folder that takes another's place keep their old times.
                with suppress(FileNotFoundError):
                    _check_version(first, versions[first], _version(os.stat(first)))
        _check_version(file.path, versions[file.path], now)


class _Stream(io.RawIOBase):
    def __init__(self, file: File, start: int) -> None:
        self._file, self._at = file, start

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._at, self._at + len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def _version(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns} {status.st_ino} {status.st_ctime_ns}"


def _check_version(path: str, before: str, now: str) -> None:
    """Refuse a new modification time, or another file that has the same one.

    Inode and change time prove nothing alone: mounted buckets number their inodes anew, and
    `chmod` and `ln` move the change time.
    """
    mtime, inode, ctime = map(operator.ne, before.split(), now.split())
    if mtime or (inode and ctime):
        raise FileChangedError(
            f"read: {path} changed while it was in use: it was written, replaced or touched, so "
            "old and new rows might mix. Start again once nothing writes to it. If its content "
            "is the same, resume from the last state."
        )


def find(location: str, context: StorageContext | None = None) -> Listing:
    """The files that a path, a folder or a glob names."""
    store = LocalStore(context or StorageContext())
    path = os.path.abspath(os.path.expanduser(location))
    if os.path.isfile(path):
        return Listing([_file(store, path)], os.path.dirname(path), "file")
    if os.path.isdir(path):
        if os.path.exists(f"{path}/{OUTPUT_PLAN}") and not os.path.exists(f"{path}/_SUCCESS"):
            raise DataError(
                f"read: {path} is the output of a write_parquet that has not finished. "
                "Run it again, or read the finished parts with a glob."
            )
        return Listing([_file(store, each) for each in _walk(path, ())], path, "folder")
    root, pattern = split_glob(path)
    if not pattern:
        problem = f"read: {location} does not exist (as an absolute path: {path})."
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location) and not os.path.isdir(
            os.path.dirname(path)
        ):
            problem += f' For a data set on the Hub, write "hf://datasets/{location}".'
        raise NotFoundError(problem)
    # A pattern that spells out an underscore or a dot asks for such names.
    explicit = any(part.startswith(("_", ".")) for part in pattern.split("/"))
    paths: dict[str, None] = {}
    for match in glob.glob(pattern, root_dir=root, recursive=True):
        if explicit or not any(map(is_ignored, match.split("/"))):
            full = os.path.join(root, match).rstrip("/")
            paths.update(dict.fromkeys(_walk(full, ()) if os.path.isdir(full) else [full]))
    unmatched = () if paths else sorted(glob.glob("*", root_dir=root))
    return Listing([_file(store, each) for each in paths], root, "glob", unmatched)


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link back to a parent.
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise DataError(f"read: cannot list {folder}: {error.strerror}.") from error
    for entry in entries:
        if not is_ignored(entry.name):
            yield from _walk(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def _file(store: LocalStore, path: str) -> File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise NotFoundError(f"read: {path}: {error.strerror}.") from error
    return File(store, path, os.path.basename(path), status.st_size, _version(status))


def local_path(argument: str, path: object) -> Path:
    """Check that an argument is a path on disk and no URL."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)):
        raise ArgumentError(f"{argument} must be a path, but it is {path!r:.60}.")
    if "://" in text:
        raise ArgumentError(
            f"{argument} must be on a local or a mounted file system, but it is a "
            f"{text.partition('://')[0]} URL. Use a disk, and copy to or from there."
        )
    return Path(text).expanduser()


def read_whole(operation: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise NotFoundError(f"{operation}: {path} cannot be read ({error.strerror}).") from error


def write_whole(operation: str, path: Path, content: bytes | bytearray) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, lambda file: file.write(content))
    except OSError as error:
        raise ArgumentError(f"{operation}: {path} cannot be written ({error.strerror}).") from error


def write_atomically(path: Path, write: Callable[[IO[bytes]], T]) -> T:
    """Write a file so that a reader finds it whole or as it was, even after a kill or power cut."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{UNFINISHED}")
    try:
        with open(draft, "wb") as file:
            result = write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return result
