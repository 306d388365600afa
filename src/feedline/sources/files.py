"""The base class of all sources that read files: their signature, columns and origins."""

import copy
import posixpath
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.block import Columns
from feedline.data.origin import FILE_BITS, Origin
from feedline.data.schema import ColumnType, Projection, sampled_types
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, no_such_column
from feedline.io.stores.file import File, total_size
from feedline.io.stores.listing import with_relative_names
from feedline.order.hashing import derive
from feedline.order.indices import Indices
from feedline.plan.added_files import Runs
from feedline.plan.read import RowSource


class Files(RowSource):
    """A source over a fixed list of files, all in the format `kind`."""

    divisible = False
    """Whether `part` works, so that a state resumes after files were added. Such a class implements
    `_keep_files`, and numbers its origins with `file_number`."""
    _part_of: "tuple[Files, Sequence[int]] | None" = None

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

    def file_number(self, file: int) -> int:
        """The number that a file has in origins. A part keeps the numbers of the whole source."""
        return self.first_file + (self._part_of[1][file] if self._part_of else file)

    @property
    def whole(self) -> "Files":
        return self._part_of[0] if self._part_of else self

    def added_since(self, signature: str) -> Runs | None:
        """Find the files that were added after a state with this signature was saved.

        A signature holds only a count, a size and a digest, so this tries the likely candidates:
        the newest files on a disk, and each run of neighbors that has the right size.
        """
        saved = re.fullmatch(r"read\((\d+) \w+, (\d+) bytes, .*", signature)
        if not self.divisible or not saved or (added := len(self.files) - int(saved[1])) <= 0:
            return None
        edges = np.append(0, np.cumsum(self.sizes))
        starts = np.flatnonzero(edges[added:] - edges[:-added] == edges[-1] - int(saved[2]))
        by_age = sorted(range(len(self.files)), key=lambda index: self.files[index].version)
        # With files of one size every run fits, and the last is the likeliest.
        runs = ([[start, start + added]] for start in reversed(starts.tolist()))
        for each in chain([_as_runs(sorted(by_age[-added:]))], runs):
            if self._signature_of(self._outside(each)[1]) == signature:
                return each
        return None

    def part(self, runs: Runs, *, inside: bool) -> "Files":
        if inside:
            indices = _in_runs(runs)
            files = [self.files[index] for index in indices]
        else:
            indices, files = self._outside(runs)
        part = copy.copy(self)
        part.first_file, part.files = self.first_file, files
        part._part_of = self.whole, [self.file_number(index) - self.first_file for index in indices]
        part.partitions = {
            name: [each[i] for i in indices] for name, each in self.partitions.items()
        }
        for name in ("sizes", "stored_bytes", "_signature"):
            vars(part).pop(name, None)
        part._keep_files(indices)
        return part

    def _keep_files(self, indices: Sequence[int]) -> None:
        """Called on a copy that has only these files, to renew what was derived from them all."""
        raise AssertionError(f"{self.describe()} is not divisible")

    def _outside(self, runs: Runs) -> tuple[list[int], list[File]]:
        """The files outside the runs, with the names that they would have without the others."""
        inside = set(_in_runs(runs))
        indices = [index for index in range(len(self.files)) if index not in inside]
        return indices, with_relative_names([self.files[index] for index in indices])

    def folders(self) -> dict[int, str]:
        paths = enumerate((file.path for file in self.files), self.first_file)
        return {number: posixpath.dirname(path) for number, path in paths}

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """The arguments of `read` that this kind of source adds to its `identity`."""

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
        return self._signature_of(self.files)

    def _signature_of(self, files: Sequence[File]) -> str:
        digest = derive(*(word for file in files for word in (file.name, file.size)))
        return f"read({len(files)} {self.kind}, {total_size(files)} bytes, {digest:016x})"

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return [Origin(self.files[file].path, offset) for offset in offsets]

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [", ".join(filter(None, place)) for place in self.whereabouts(file, offsets)]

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

    def selected_among(self, needed: Projection) -> tuple[str, ...]:
        """The needed ones of the `columns` argument. Every row gets them, if only as None."""
        return tuple(name for name in self.selected or () if needed is None or name in needed)

    def _column_types(
        self, sample: Sequence[tuple[Columns, int]], declared: Mapping[str, pa.DataType]
    ) -> dict[str, ColumnType]:
        """The types of the selected columns. A declared type overrides the sample's."""
        types = sampled_types(sample)
        for name, type in declared.items():
            types[name] = ColumnType(type, name not in types or types[name].nullable)
        return {name: types[name] for name in self.selected or types if name in types}

    def constants(self, file: int, needed: Projection) -> dict[str, pa.Scalar]:
        """The needed columns that the file's folders give."""
        return {
            name: values[file]
            for name, values in self.partitions.items()
            if needed is None or name in needed
        }


def _in_runs(runs: Runs) -> list[int]:
    return [index for run in runs for index in range(*run)]


def _as_runs(indices: Sequence[int]) -> Runs:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [[int(run[0]), int(run[-1]) + 1] for run in runs]


def unknown_column(name: str, known: Sequence[str], *, certain: bool) -> ArgumentError:
    """The error for a wrong name. Unless it is `certain`, only a sample's columns are `known`."""
    later = f" If it only appears further on, declare it with types={{{name!r}: ...}}."
    return ArgumentError(f"read: {no_such_column(name, known)}{'' if certain else later}")


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`, evenly spaced from the first to the last."""
    return sorted({index * (count - 1) // (most - 1) for index in range(most)})
