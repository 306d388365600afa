"""The two kinds of format: streamed ones, whose rows are found by reading, and tables, which
state how many rows they hold."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from feedline.core.block import Columns
from feedline.core.column import take
from feedline.core.order import Indices
from feedline.core.transform import Known, Names
from feedline.storage.file import File


@dataclass(frozen=True)
class Options:
    """The arguments of `read` that concern the content of files."""

    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | tuple[str, ...] | None = None
    multiline: bool = True
    max_record_bytes: int = 256 << 20
    max_depth: int = 128


class Piece(NamedTuple):
    """The records of a file that start within `start:stop`. Cuts depend on the file alone."""

    file: File
    start: int = 0
    stop: int | None = None
    resume: int | None = None
    """The offset of the record to begin with, if not the first."""


class Parsed(NamedTuple):
    data: Columns
    offsets: Indices
    """Where each row starts in the file, once that is decompressed and recoded."""
    bad: Sequence[tuple[int, str]] = ()
    """The offset of each record that gave no row, and the reason."""

    def without(self, misfits: Mapping[int, str]) -> "Parsed":
        """With the rows `misfits` moved among the bad records."""
        if not misfits:
            return self
        good = np.delete(np.arange(len(self.offsets)), list(misfits))
        bad = [*self.bad, *((int(self.offsets[row]), why) for row, why in misfits.items())]
        if isinstance(self.data, dict):
            data = {name: take(values, good) for name, values in self.data.items()}
        else:
            data = self.data.take(good)
        return Parsed(data, self.offsets[good], bad)


Chunk: TypeAlias = Callable[[], Parsed]
"""Whole records, read but not yet parsed. It is picklable, so any worker can call it."""


class StreamedFormat(ABC):
    splittable = True
    """Whether an uncompressed file can be entered at any byte."""
    same_columns = False
    """Whether all rows of a file have the columns that its first rows have."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def learn(self, sample: Sequence[File], files: Sequence[File], selected: Known) -> None:  # noqa: B027
        """Settle, from a `sample`, whatever must hold for all `files`. Called once, first."""

    def companions(self) -> Sequence[File]:
        """Files beside the data that `learn` found, and that the rows depend on."""
        return ()

    def can_split(self, file: File) -> bool:
        """Whether the content of this file allows what `splittable` says of the format."""
        return self.splittable

    @abstractmethod
    def chunks(self, piece: Piece, sizes: Iterator[int], wanted: Names) -> Iterator[Chunk]:
        """The piece in chunks of about `sizes` bytes. Only the `wanted` columns are needed."""

    @abstractmethod
    def describe(self, file: File, offsets: Sequence[int]) -> list[str]:
        """How a person finds the records at ascending `offsets`, such as "line 7"."""


class Layout(NamedTuple):
    """What a table file says about itself."""

    schema: pa.Schema
    rows: list[int]
    """For each piece."""
    nbytes: list[int]
    """For each piece, decoded."""
    resident: int
    """The most bytes that reading one piece holds at a time."""
    details: Any


class TableFormat(ABC):
    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def layout(self, file: File) -> Layout: ...

    @abstractmethod
    def batches(
        self, file: File, layout: Layout, piece: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        """The piece's `columns`, about `rows` rows at a time where the format leaves a choice."""


Format: TypeAlias = StreamedFormat | TableFormat
