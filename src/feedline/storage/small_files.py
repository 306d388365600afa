"""Local files that are read and written whole, such as a model."""

import os
import uuid
from pathlib import Path
from typing import TypeAlias

from feedline.core.errors import ArgumentError, NotFoundError

LocalPath: TypeAlias = str | os.PathLike[str]


def local_path(argument: str, path: LocalPath) -> Path:
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise ArgumentError(f"{argument} must be a local path, but it is {path!r:.80}.")
    return Path(path).expanduser()


def read_whole(operation: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise NotFoundError(f"{operation}: {path} cannot be read ({error.strerror}).") from error


def write_whole(operation: str, path: Path, content: bytes | bytearray) -> None:
    """A reader finds the old content or the new, whenever the writer is killed."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise ArgumentError(f"{operation}: {path} cannot be written ({error.strerror}).") from error
    finally:
        if draft.exists():
            draft.unlink()
