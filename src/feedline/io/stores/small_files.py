"""Local files that are read and written whole, such as a model."""

import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeAlias, TypeVar

from feedline.errors import ArgumentError, NotFoundError

LocalPath: TypeAlias = str | os.PathLike[str]


T = TypeVar("T")

UNFINISHED = ".unfinished"


def local_path(argument: str, path: object) -> Path:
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
    """A reader finds the old content or the new, even after a kill or a power cut."""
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
