"""The record of a folder's finished parts, which is all that a rerun trusts.

It is a file of JSON lines: a header, and then a line for each part, added once the part is safely
on disk. A line that a kill or a full disk cut short is as good as none.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from feedline.data.stream import Position
from feedline.errors import ArgumentError, DataError, FeedlineError, unknown_format
from feedline.io.stores.local import UNFINISHED, local_path, write_atomically
from feedline.io.stores.patterns import OUTPUT_PLAN

FORMAT = 2
"""Format 1 has another fingerprint, and no order, which was 1. A resumed folder keeps both."""
JOURNAL, LOCK = OUTPUT_PLAN, "_feedline-lock"


class SavedPart(NamedTuple):
    """One finished part."""

    name: str
    """Empty for the only entry of a pipeline that has no rows."""
    rows: int
    nbytes: int
    """The size of its rows, by a measure that depends on their values alone."""
    size: int
    """The size of its file."""
    details: Any
    """What the part's reader needs to know."""
    after: Position
    """Where the pipeline goes on."""
    last: bool


@dataclass
class Journal:
    folder: Path
    fingerprint: str
    order: int
    """The version of the order that the rows are in, and that the positions belong to."""
    pipeline: str
    """The steps in words, for a person who wonders what the folder holds."""
    parts: list[SavedPart] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return bool(self.parts) and self.parts[-1].last

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @classmethod
    def read(cls, folder: Path) -> "Journal | None":
        """The parts up to the first whose file is missing or has another size."""
        try:
            lines = list(_entries((folder / JOURNAL).read_bytes()))
        except FileNotFoundError:
            return None
        if not lines:
            return None
        header: dict[str, Any] = {"fingerprint": "", "order": 1, "pipeline": "", **lines[0]}
        if (found := header.get("format")) not in (1, FORMAT):
            raise DataError(unknown_format(folder, found, FORMAT))
        journal = cls(folder, header["fingerprint"], header["order"], header["pipeline"])
        for line in lines[1:]:
            if line.keys() != set(SavedPart._fields) or not _is_intact(folder, SavedPart(**line)):
                break
            journal.parts.append(SavedPart(**line))
        return journal

    def start(self) -> None:
        """Make the folder hold just what this journal lists. The caller holds the lock."""
        header = {"format": FORMAT, "fingerprint": self.fingerprint, "order": self.order}
        header["pipeline"] = self.pipeline
        text = b"".join(map(_line, [header, *(part._asdict() for part in self.parts)]))
        write_atomically(self.folder / JOURNAL, lambda file: file.write(text))
        kept = {part.name for part in self.parts}
        for pattern in ("part-" + "[0-9]" * 6 + ".*", f".*{UNFINISHED}"):
            for path in list(self.folder.glob(pattern)):
                if path.name not in kept:
                    path.unlink()

    def add(self, part: SavedPart) -> None:
        with open(self.folder / JOURNAL, "ab") as file:
            file.write(_line(part._asdict()))
        self.parts.append(part)


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def _entries(text: bytes) -> Iterator[dict[str, Any]]:
    for line in text.split(b"\n")[:-1]:
        try:
            entry = json.loads(line)
        except ValueError:
            return
        if not isinstance(entry, dict):
            return
        yield entry


def _is_intact(folder: Path, part: SavedPart) -> bool:
    try:
        return not part.name or (folder / part.name).stat().st_size == part.size
    except FileNotFoundError:
        return False


def local_folder(step: str, folder: object) -> Path:
    path = local_path(f"{step}: folder", folder).absolute()
    if path.is_file():
        raise ArgumentError(f"{step}: folder is {path}, which is a file. Give a folder.")
    return path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for whoever else writes the folder. The system frees the lock of a killed process."""
    from filelock import FileLock

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        yield


@contextmanager
def reporting_disk_errors(step: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except OSError as error:
        raise DataError(
            f"{step}: cannot write to {folder}: {error.strerror or error}. Mend that and run "
            "again: finished parts are kept."
        ) from error
