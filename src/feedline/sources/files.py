"""What all sources of files have in common."""

import posixpath
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from feedline.core.errors import ArgumentError, no_such_column
from feedline.core.node import Node
from feedline.core.order import derive
from feedline.core.origin import FILE_BITS
from feedline.core.transform import Chain, Names
from feedline.storage.file import File, total_size


class Files(Node):
    def __init__(
        self,
        files: Sequence[File],
        kind: str,
        selected: tuple[str, ...] | None,
        partitions: Mapping[str, Sequence[Any]],
    ) -> None:
        self.files = files
        self.kind = kind
        self.selected = selected
        """The `columns` argument."""
        self.partitions = partitions
        """The columns that `key=value` folders give, with a value for each file."""
        self.remote = any(file.store.remote for file in files)

    @cached_property
    def first_file(self) -> int:
        """The same files get the same numbers, so that what is cached of them stays valid."""
        return derive(self.kind, *(file.path for file in self.files)) >> FILE_BITS + 1 << FILE_BITS

    def folders(self) -> dict[int, str]:
        paths = enumerate((file.path for file in self.files), self.first_file)
        return {number: posixpath.dirname(path) for number, path in paths}

    def companions(self) -> Sequence[File]:
        """Other files that the rows depend on."""
        return ()

    @cached_property
    def stored_bytes(self) -> int:
        return total_size(self.files)

    @property
    def pending(self) -> list[Chain]:
        return [()]

    def describe(self) -> str:
        plural = "s" * (len(self.files) != 1)
        return (
            f"read({len(self.files):,} {self.kind} file{plural}, {self.stored_bytes / 1e6:,.1f} MB)"
        )

    def signature(self) -> str:
        return self._signature

    @cached_property
    def _signature(self) -> str:
        digest = derive(*(word for file in self.files for word in (file.name, file.size)))
        return f"read({len(self.files)} {self.kind}, {self.stored_bytes} bytes, {digest:016x})"

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [f"{path}, {within}" for path, within in self.whereabouts(file, offsets)]

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        """Each row's file, and its place there unless the row is the whole file."""
        return [(self.files[file].path, f"row {offset}") for offset in offsets]

    def needed(self, wanted: Names) -> Names:
        """The columns to read, given those that later steps want."""
        if self.selected is None:
            return wanted
        return frozenset(self.selected) if wanted is None else wanted & frozenset(self.selected)

    def constants(self, file: int, needed: Names) -> dict[str, pa.Scalar]:
        """The needed columns that the file's folders give."""
        return {
            name: values[file]
            for name, values in self.partitions.items()
            if needed is None or name in needed
        }


def unknown_column(name: str, known: Sequence[str], *, certain: bool) -> ArgumentError:
    """Unless it is `certain`, the `known` columns are those of a sample."""
    later = f" If it only appears further on, declare it with types={{{name!r}: ...}}."
    return ArgumentError(f"read: {no_such_column(name, known)}{'' if certain else later}")


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`, evenly spaced from the first to the last."""
    return sorted({index * (count - 1) // (most - 1) for index in range(most)})
