"""Where the documents of a token file start, as its writer has recorded that.

An index may be far larger than memory. Its size and its end are checked at once, and the rest as
it is read.
"""

import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from feedline.errors import DataError
from feedline.io.stores.file import File
from feedline.order.indices import Indices

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class DocumentIndex(ABC):
    file: File | None
    documents: int

    @abstractmethod
    def edges(self, first: int, stop: int) -> Indices:
        """The token at which each of these documents starts, and last the one after them."""

    def loaded(self) -> "DocumentIndex":
        """The index, ready for use. That may take as long as reading it whole."""
        return self


def _damaged(index: File, data: File, problem: str) -> DataError:
    return DataError(f"read: {index.path} is damaged, or is not that of {data.path}: {problem}.")


def _entries(file: File, offset: int, dtype: str, first: int, stop: int) -> Indices:
    width = np.dtype(dtype).itemsize
    data = file.read(offset + first * width, offset + stop * width)
    return np.frombuffer(data, dtype).astype(np.int64)


def _ascend(values: Indices, most: int) -> bool:
    return bool(values[0] >= 0 and values[-1] <= most and (values[1:] >= values[:-1]).all())


@dataclass(frozen=True)
class MegatronIndex(DocumentIndex):
    """Megatron's `.idx`: each sequence's length and offset, and each document's first sequence."""

    file: File
    data: File
    dtype: np.dtype[Any]
    sequences: int
    documents: int

    @classmethod
    def of(cls, file: File, data: File) -> "MegatronIndex":
        head = file.read(0, _MEGATRON_HEADER.size)
        if head.startswith(b"TNTIDX"):
            raise DataError(
                f"read: {file.path} is in Megatron's older layout, TNTIDX. Write the data again, "
                "with --dataset-impl mmap."
            )
        if len(head) < _MEGATRON_HEADER.size or not head.startswith(b"MMIDIDX\0\0"):
            raise _damaged(file, data, "it does not start with Megatron's header, MMIDIDX")
        _, version, code, sequences, starts = _MEGATRON_HEADER.unpack(head)
        if version != 1:
            raise DataError(f"read: {file.path} has version {version}, but only 1 is known.")
        if code not in _MEGATRON_TYPES:
            raise DataError(f"read: {file.path} has the type {code}, which is no known integer.")
        size = _MEGATRON_HEADER.size + 12 * sequences + 8 * starts
        if not starts or file.size not in (size, size + sequences):  # A mode for each, if any.
            raise _damaged(file, data, f"it should have {size:,} bytes, but has {file.size:,}")
        index = cls(file, data, np.dtype(_MEGATRON_TYPES[code]), sequences, starts - 1)
        index._check_ends()
        return index

    def edges(self, first: int, stop: int) -> Indices:
        starts = self._starts(first, stop + 1)
        if not _ascend(starts, self.sequences):
            raise _damaged(self.file, self.data, f"from document {first} on, it is out of order")
        edges: Indices = self._offsets(int(starts[0]), int(starts[-1]))[starts - starts[0]]
        return edges // self.dtype.itemsize

    def _check_ends(self) -> None:
        first, last = (int(self._starts(n, n + 1)[0]) for n in (0, self.documents))
        if (first, last) != (0, self.sequences):
            problem = f"its documents have the sequences {first} to {last} of {self.sequences}"
            raise _damaged(self.file, self.data, problem)
        if self._offsets(0, 0)[0] != 0:
            raise _damaged(self.file, self.data, "its first sequence is not at the start")
        self._offsets(max(0, last - 1), last)

    def _starts(self, first: int, stop: int) -> Indices:
        return _entries(self.file, _MEGATRON_HEADER.size + 12 * self.sequences, "<i8", first, stop)

    def _offsets(self, first: int, last: int) -> Indices:
        """The byte offsets of the sequences `first` to `last`, which may be one past the end."""
        at, count, width = _MEGATRON_HEADER.size, self.sequences, self.dtype.itemsize
        offsets = _entries(self.file, at + 4 * count, "<i8", first, min(last + 1, count))
        offsets = np.append(offsets, self.data.size) if last == count else offsets
        sizes = _entries(self.file, at, "<i4", first, last) * width
        fits = _ascend(offsets, self.data.size) and not offsets[0] % width
        if not fits or (np.diff(offsets) != sizes).any():
            problem = f"from sequence {first} on, it does not fit {self.data.size:,} bytes"
            raise _damaged(self.file, self.data, problem)
        return offsets


@dataclass(frozen=True)
class EndsIndex(DocumentIndex):
    """datatrove's `.ds.index`, which lists where each document ends."""

    file: File
    data: File
    tokens: int
    documents: int

    @classmethod
    def of(cls, file: File, data: File, tokens: int) -> "EndsIndex":
        documents, rest = divmod(file.size, 8)
        end = int(_entries(file, 0, "<i8", documents - 1, documents)[0]) if documents else 0
        if rest or end != tokens:
            raise _damaged(file, data, f"it ends at token {end:,}, but there are {tokens:,}")
        return cls(file, data, tokens, documents)

    def edges(self, first: int, stop: int) -> Indices:
        edges = _entries(self.file, 0, "<i8", max(0, first - 1), stop)
        if not _ascend(edges := edges if first else np.append(0, edges), self.tokens):
            raise _damaged(self.file, self.data, f"from document {first} on, it is out of order")
        return edges


@dataclass(frozen=True)
class EqualDocuments(DocumentIndex):
    """The index of a two-dimensional array, each of whose rows is a document."""

    documents: int
    length: int
    file = None

    def edges(self, first: int, stop: int) -> Indices:
        return np.arange(first, stop + 1) * self.length


@dataclass(frozen=True)
class SpansIndex(DocumentIndex):
    """OLMo's `.csv.gz`, each of whose lines starts with a document's start and end."""

    file: File
    data: File
    tokens: int

    def edges(self, first: int, stop: int) -> Indices:
        return self.loaded().edges(first, stop)

    def loaded(self) -> DocumentIndex:
        names = ["f0", "f1"]
        try:
            with pa.CompressedInputStream(pa.PythonFile(self.file.stream(), "r"), "gzip") as text:
                table = csv.read_csv(
                    text,
                    csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
                    csv.ParseOptions(newlines_in_values=True),
                    csv.ConvertOptions(
                        column_types=dict.fromkeys(names, pa.int64()),
                        include_columns=names,
                        null_values=[],
                    ),
                )
        except (pa.ArrowException, OSError) as error:
            raise _damaged(self.file, self.data, str(error).strip()) from error
        starts, ends = (table[name].to_numpy() for name in names)
        edges = np.append(0, ends)
        if (starts != edges[:-1]).any() or edges[-1] != self.tokens or (ends < starts).any():
            problem = f"its documents do not lie end to end over {self.tokens:,} tokens"
            raise _damaged(self.file, self.data, problem)
        return _Edges(edges)


class _Edges(DocumentIndex):
    def __init__(self, edges: Indices) -> None:
        self._edges, self.documents, self.file = edges, len(edges) - 1, None

    def edges(self, first: int, stop: int) -> Indices:
        return self._edges[first : stop + 1]
