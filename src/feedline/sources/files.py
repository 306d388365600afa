"""What all sources of files have in common."""

import posixpath
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.origin import FILE_BITS
from feedline.data.schema import Projection
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, no_such_column
from feedline.io.stores.file import File, total_size
from feedline.order.hashing import derive
from feedline.order.indices import Indices
from feedline.plan.read import Source


class Files(Source):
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

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """Those of `read` that this kind of source adds to its `identity`."""

    @cached_property
    def sizes(self) -> Indices:
        return np.array([file.size for file in self.files], np.int64)

    @cached_property
    def stored_bytes(self) -> int:
        return total_size(self.files)

    def describe(self) -> str:
        plural = "s" * (len(self.files) != 1)
        return (
            f"read({len(self.files):,} {self.kind} file{plural}, {self.stored_bytes / 1e6:,.1f} MB)"
        )

    def identity(self) -> Identity:
        given = {"files": self.files, "format": self.kind, "columns": self.selected}
        arguments = {**given, "partitions": self.partitions, **self.arguments()}
        return Identity("read", arguments, self._signature)

    @cached_property
    def _signature(self) -> str:
        digest = derive(*(word for file in self.files for word in (file.name, file.size)))
        return f"read({len(self.files)} {self.kind}, {self.stored_bytes} bytes, {digest:016x})"

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [f"{path}, {within}" for path, within in self.whereabouts(file, offsets)]

    def whereabouts(self, file: int, offsets: Sequence[int]) -> list[tuple[str, str | None]]:
        """Each row's file, and its place there unless the row is the whole file."""
        return [(self.files[file].path, f"row {offset}") for offset in offsets]

    def needed(self, projection: Projection) -> Projection:
        """The columns to read, given those that later steps use."""
        if self.selected is None:
            return projection
        return (
            frozenset(self.selected)
            if projection is None
            else projection & frozenset(self.selected)
        )

    def constants(self, file: int, needed: Projection) -> dict[str, pa.Scalar]:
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
