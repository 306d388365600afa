"""What an index holds, and how it is stored.

The first line names the kind of file and its format. The rest is one zlib stream, whose checksum
shows any damage: a line of JSON, and then the arrays, each in the narrowest type that holds it.

An *entry point* is a place in a file at which reading can start, and an *entry* is the rows from
one entry point to the next. In a table, an entry is a row group or a record batch.
"""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DataError, unknown_format
from feedline.order.indices import Indices
from feedline.order.spec import ORDER_2

FORMAT = 1
LAYOUT_ORDER = ORDER_2
"""The order whose constants cut tables into the fragments that an index counts."""
MAGIC = b"feedline index "
_FIRST_LINE = re.compile(MAGIC + rb"(\d{1,9})\n")


class FileList(NamedTuple):
    """The files, location after location. Paths are relative to their location."""

    locations: int
    """A hash of what the locations say that stays the same when the data moves."""
    site: int
    """A hash of where they were. Elsewhere, the `versions` mean nothing."""
    commits: dict[str, str]
    """The commit that each `owner/name@revision` on the Hub stood for."""
    roots: list[str]
    counts: list[int]
    """For each location, how many files it has. `roots` has its folder."""
    paths: list[str]
    """For each file, as are `names`, `sizes` and `versions`."""
    names: list[str]
    sizes: list[int]
    versions: list[str]
    zipped: list[list[Any]]
    """For each member of a zip archive: its number, the archive, and its entry there."""
    classes: Sequence[Any] = ()
    """For each location that is a split, its `ClassFolders`."""


class IndexCounts(NamedTuple):
    """What a pass over the files found."""

    head: Indices
    """For each file, an index into `Index.heads`. 0 if it is read from its start only."""
    resident: Indices
    """For each file, the most that reading one fragment holds."""
    total: Indices
    """For each file, its rows."""
    entries: Indices
    """For each file, how many of `rows`, `nbytes` and `least_rows` are its own."""
    rows: Indices
    nbytes: Indices
    """For each entry, its decoded size. In a file of records, these add up to the offsets."""
    least_rows: Indices
    """As in `TableLayout`."""
    ranges: Indices
    """For each file, how many of `lengths` and `checksums` are its own. They end where it does."""
    lengths: Indices
    checksums: Indices
    bad: Indices
    """For each file, how many of `bad_offset` and `bad_row` are its own."""
    bad_offset: Indices
    bad_row: Indices
    """The number of rows of its file that come before it."""


@dataclass(frozen=True)
class Index:
    """The contents of an index file. The names of its fields are keys in the stored JSON."""

    kind: str
    arguments: dict[str, Any]
    """The arguments of `read` that decide which rows exist."""
    files: FileList
    spacing: int
    """About how many bytes lie between entry points."""
    heads: list[Any]
    """What the starts of files say, once each: `StreamedFormat.head`, or a table's schema."""
    columns: dict[str, tuple[float, bool]]
    """For each column of the first table with rows: its part of the bytes, and if it has nulls."""
    reasons: list[str]
    """What is wrong with each of the first bad records."""
    counts: IndexCounts

    @cached_property
    def first_entries(self) -> Indices:
        """The first entry of each file, and last the number of entries."""
        return edges(self.counts.entries)

    @cached_property
    def first_bytes(self) -> Indices:
        """The first byte of each entry, counted through all files."""
        return edges(self.counts.nbytes)

    @cached_property
    def first_rows(self) -> Indices:
        """The first row of each entry, counted through all files."""
        return edges(self.counts.rows)

    @cached_property
    def rows(self) -> int:
        return len(self.files.paths) if self.kind == "files" else int(self.counts.total.sum())

    def to_bytes(self) -> bytes:
        narrow = [np.min_scalar_type(each.max(initial=0)).newbyteorder("<") for each in self.counts]
        arrays = dict(zip(IndexCounts._fields, map(np.asarray, self.counts, narrow), strict=True))
        header = {name: getattr(self, name) for name in self.__dataclass_fields__}
        header["files"] = self.files._asdict()
        header["counts"] = {name: (each.dtype.str, len(each)) for name, each in arrays.items()}
        body = [json.dumps(header).encode(), b"\n", *(each.tobytes() for each in arrays.values())]
        return b"%b%d\n%b" % (MAGIC, FORMAT, zlib.compress(b"".join(body)))

    @classmethod
    def from_bytes(cls, content: bytes, path: str) -> "Index":
        if not (first := _FIRST_LINE.match(content)):
            raise DataError(
                f"read: {path} is cut short, or is no index. Give index= a path of its own, "
                "where one is built if there is none."
            )
        if int(first[1]) != FORMAT:
            raise DataError(unknown_format(f"read: the index {path}", int(first[1]), FORMAT))
        try:
            body = zlib.decompress(content[first.end() :])
            header, arrays = json.loads(body[: (at := body.index(b"\n") + 1)]), {}
            for name, (kind, count) in header["counts"].items():
                # There may be tens of millions of row groups, so theirs stay narrow.
                wide = kind if name in ("rows", "nbytes", "least_rows") else np.int64
                arrays[name] = np.frombuffer(body, kind, count, at).astype(wide)
                at += count * np.dtype(kind).itemsize
            parts = {"files": FileList(**header["files"]), "counts": IndexCounts(**arrays)}
            return cls(**header | parts)
        except (zlib.error, ValueError, TypeError, KeyError) as error:
            raise DataError(
                f"read: the index {path} is damaged or cut short. Copy it again, or delete it, "
                "and it is built anew."
            ) from error


def edges(lengths: Indices) -> Indices:
    """Where each starts when they are laid end to end, and last their sum."""
    return np.append(0, np.cumsum(lengths, dtype=np.int64))
