"""The two kinds of format, and the values that they exchange with sources.

The rows of a `StreamedFormat` are found by reading it. A `TableFormat` states how many it holds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from feedline.data.block import Columns
from feedline.data.column import take
from feedline.data.schema import ColumnNames, Projection
from feedline.io.stores.file import File
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec

_ADDED = ("quote", "escape", "first_row", "footer", "nulls", "pandas_index", "field", "orient")
"""Options that release 0.1.0 lacked. They are in no fingerprint or state unless they are given."""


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
    quote: str | Literal[False] | None = None
    escape: str | None = None
    first_row: int | None = None
    footer: int | None = None
    nulls: tuple[str, ...] | None = None
    pandas_index: str | None = None
    field: str | None = None
    orient: str | None = None

    def __post_init__(self) -> None:
        # Fingerprints are taken of `vars(options)`. The class still supplies these defaults.
        for name in _ADDED:
            if getattr(self, name) is None:
                object.__delattr__(self, name)

    def added(self) -> dict[str, Any]:
        """The options in `_ADDED` that were given."""
        return {name: value for name, value in vars(self).items() if name in _ADDED}

    def signature(self) -> str:
        """The added options that change the rows, as text for a state's signature.

        A default or `pandas_index` is left out, so that a run can follow a warning's advice to pass
        one, and still resume.
        """
        usual = {"quote": '"', "escape": '"', "footer": 0, "nulls": (), "orient": "records"}
        given = self.added() | ({"header": False} if self.header is False else {})
        given.pop("pandas_index", None)
        return "".join(
            f", {name}={int(value) if isinstance(value, np.integer) else value!r}"
            for name, value in given.items()
            if value != usual.get(name)
        )


class Fragment(NamedTuple):
    """The records of a file that start within `start:stop`. Cuts depend on the file alone."""

    file: File
    start: int = 0
    stop: int | None = None
    resume: int | None = None
    """The offset of the record to begin with, if not the first."""
    slack: int | None = None
    """How far past `stop` to read at first, for the record that straddles it. It changes no row.
    The default is a small part of the fragment."""
    exact: bool = False
    """Whether `stop` is known to be a record's offset. Then even a file that cannot be split ends
    there, and nothing past it is read."""
    head: Any = None
    """`StreamedFormat.head` of the file, if it is known. That saves reading the file's start."""

    @classmethod
    def between(cls, file: File, first: int, stop: int | None, head: Any = None) -> "Fragment":
        """The records from offset `first` up to offset `stop`, or with None to the file's end."""
        return cls(file, 0, stop, first, exact=True, head=head)


class Parsed(NamedTuple):
    """The rows of one chunk."""

    data: Columns
    offsets: Indices
    """Where each row starts in the file, once that is decompressed and recoded."""
    bad: Sequence[tuple[int, str]] = ()
    """The offset of each record that gave no row, and the reason."""

    def without(self, invalid: Mapping[int, str]) -> "Parsed":
        """With the rows `invalid` moved among the bad records."""
        if not invalid:
            return self
        good = np.delete(np.arange(len(self.offsets)), list(invalid))
        bad = [*self.bad, *((int(self.offsets[row]), why) for row, why in invalid.items())]
        return self.take(good)._replace(bad=bad)

    def take(self, rows: Indices) -> "Parsed":
        if isinstance(self.data, dict):
            data = {name: take(values, rows) for name, values in self.data.items()}
        else:
            data = self.data.take(rows)
        return Parsed(data, self.offsets[rows], self.bad)


Chunk: TypeAlias = Callable[[], Parsed]
"""Whole records, read but not yet parsed. It is picklable, so any worker can call it."""


class StreamedFormat(ABC):
    """A format whose rows are found by reading, such as JSON Lines."""

    splittable = True
    """Whether an uncompressed file can be entered at any byte."""
    same_columns = False
    """Whether all rows of a file have the columns that its first rows have."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def learn(self, sample: Sequence[File], files: Sequence[File], selected: ColumnNames) -> None:  # noqa: B027
        """Look at a `sample` to settle what must hold for all `files`. It is called once, first."""

    def review_single_rows(self, files: Sequence[File], rows: Sequence[Columns]) -> None:  # noqa: B027
        """Warn if it is suspect that each of the sampled `files` gave only one row."""

    def companions(self) -> Sequence[File]:
        """Files beside the data that `learn` found, and that the rows depend on."""
        return ()

    def can_split(self, file: File) -> bool:
        """Whether the content of this file allows what `splittable` says of the format."""
        return self.splittable

    def head(self, file: File) -> Any:
        """What must be known of a file's start to enter it at a record. An index stores it as JSON.

        It is None if the file can only be read from its start.
        """
        return None

    @abstractmethod
    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        """The fragment in chunks of about `sizes` bytes. Only the projected columns are needed."""

    @staticmethod
    def parse_all(chunks: Sequence[Chunk]) -> list[Parsed]:
        """The result of each chunk. They have one projection, but may come from several files."""
        return [chunk() for chunk in chunks]

    @abstractmethod
    def describe(self, file: File, offsets: Sequence[int]) -> list[str]:
        """How a person finds the records at ascending `offsets`, such as "line 7"."""


FETCHED = pa.record_batch({})
"""A batch without rows. It says that a remote fragment is in memory, and only needs decoding."""


class TableLayout(NamedTuple):
    """What a table file says about itself."""

    schema: pa.Schema
    rows: list[int]
    """The number of rows in each fragment."""
    nbytes: list[int]
    """The size of each fragment once it is decoded."""
    resident: int
    """The most bytes that reading one fragment holds at a time."""
    details: Any
    """Whatever else the format needs to read the file."""
    least_rows: Sequence[int] = ()
    """For each fragment, the fewest rows that are worth reading as a `part`. 0 if it has none."""


class TableFormat(ABC):
    """A format that states how many rows each of its fragments has, such as Parquet."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def select(self, selected: ColumnNames) -> None:  # noqa: B027
        """Take note of `columns` before any layout, if a file's rows depend on which are chosen."""

    @abstractmethod
    def layout(self, file: File, order: OrderSpec) -> TableLayout | Callable[[], TableLayout]:
        """Read the file's layout.

        If that takes much memory, return a function that does it. Few of those run at a time.
        """

    def layout_key(self, order: OrderSpec) -> Hashable:
        """A key that is equal for orders with the same `layout`, so that a footer is read once."""
        return order

    def nullable(self, layout: TableLayout) -> Collection[str]:
        """The columns in which the file's first rows often have a null, if it says."""
        return ()

    def projected_bytes(self, layout: TableLayout, fragment: int, columns: Collection[str]) -> int:
        """About what these columns of the fragment decode to. It errs on the high side."""
        return layout.nbytes[fragment]

    @abstractmethod
    def batches(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        """The fragment's `columns`, about `rows` rows at a time if the format has a choice.

        `FETCHED` may come first.
        """

    def part(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: range
    ) -> pa.RecordBatch:
        """Some rows of a fragment that has `least_rows`, without reading the others."""
        raise AssertionError("its fragments are read from their start")

    def columns(self, batch: pa.RecordBatch) -> Columns:
        """The columns for a block, from a batch that already has the source's types."""
        return batch


def without_columns(rows: int) -> pa.RecordBatch:
    """A batch that has only a length, for a read that needs none of a file's columns."""
    return pa.record_batch({"": pa.nulls(rows)}).select([])


Format: TypeAlias = StreamedFormat | TableFormat
