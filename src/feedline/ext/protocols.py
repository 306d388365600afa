"""The three classes to inherit from, and what their methods give."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa

from feedline.data.block import CachedProperty
from feedline.ext.files import File


@dataclass(frozen=True)
class Columns:
    """Several rows, as NumPy arrays, Arrow arrays or lists of equal length. They are not copied."""

    arrays: Mapping[str, Any]


@dataclass(frozen=True)
class BadRow:
    """Stands in for one row that cannot be read. `on_error` decides what becomes of it."""

    reason: str


Rows: TypeAlias = "Iterable[Mapping[str, Any] | pa.RecordBatch | pa.Table | Columns | BadRow]"
"""What `read` yields, in any mixture. A dict is one row."""


@dataclass(frozen=True)
class Shard:
    """A part of a `Source` that can be read by itself."""

    name: str
    """Unique, and the same wherever the data lies. It seeds its rows' splits and random numbers."""
    rows: int | None = None
    """If every shard states it, `len` is exact and each rank reads only its share."""
    nbytes: int = 0
    """About its size, if that is known. It balances shards of different sizes."""
    starts: Sequence[int] = ()
    """The rows at which reading can begin without passing over earlier ones, in ascending order.
    `range(rows)` says that all are, which gives the best shuffle."""
    details: Any = None
    """Whatever else `read` needs."""


class Extension(ABC):
    """It must be picklable, and safe to call from several threads at once.

    The value of a `functools.cached_property` is not pickled, so that is the place for a client.
    """

    name: str
    """As `format=` or `decode` takes it: letters, digits, `_` and `-`."""
    version: int
    """Raise it when the same data would give other rows. Older states are then refused, and older
    caches are not used."""

    def __init_subclass__(cls) -> None:
        # In Python 3.11 it holds a lock, so a class from a script or a notebook could not travel.
        for name, value in list(vars(cls).items()):
            if isinstance(value, cached_property):
                setattr(cls, name, CachedProperty(value.func))

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), CachedProperty)
        }


class Format(Extension):
    """A kind of file that is read from its start.

    >>> import feedline as fl, pathlib, tempfile
    >>> class Words(Format):
    ...     name, version = "words", 1
    ...     def read(self, file):
    ...         return ({"word": word} for word in file.read().decode().split())
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "note").write_text("two words")
    ...     list(fl.read(folder, format=Words()).rows())
    [{'word': 'two'}, {'word': 'words'}]
    """

    extensions: Sequence[str] = ()
    """Such as ".rec". They choose among a folder's files. Without them, all files are read."""

    @abstractmethod
    def read(self, file: File) -> Rows:
        """All rows of the file, in the same order every time. To refuse the file, raise."""


class Source(Extension):
    """Rows in shards, which `fl.source` takes.

    If its constructor takes a `Folder`, it can also be registered as a `format` of `fl.read`.

    >>> import feedline as fl
    >>> class Squares(Source):
    ...     name, version = "squares", 1
    ...     def shards(self):
    ...         return [Shard("all", rows=1000, starts=range(1000))]
    ...     def read(self, shard, start, stop, columns):
    ...         yield Columns({"square": np.arange(start, stop) ** 2})
    >>> next(fl.source(Squares()).skip(12).rows())
    {'square': 144}
    """

    columns: Sequence[str] | None = None
    """Their names, if all rows have the same. Only then is `read` told which are needed."""
    remote: bool = False
    """Reading mostly waits for a network, so many shards should be read at once."""
    buffer_bytes: int | None = None
    """About what one `read` holds at a time. By default, all rows up to the next of `starts`."""
    revision: int | str | None = None
    """Of data that has versions: the one that this source reads. States keep it."""
    extensions: Sequence[str] = ()
    """Of the files in its folder, such as ".lance". They let `fl.read` do without `format`."""

    @abstractmethod
    def shards(self) -> Iterable[Shard]:
        """In the same order on every machine. It is called once, as the pipeline is built."""

    @abstractmethod
    def read(self, shard: Shard, start: int, stop: int | None, columns: list[str] | None) -> Rows:
        """Exactly the rows `start:stop` of the shard, the same every time.

        `start` may be any row. `stop` is None only if the shard does not state its rows. The rows
        need only have the `columns`, unless that is None. To refuse the shard, raise.
        """

    def at(self, revision: int | str) -> Self:
        """The same data at another `revision`. A resume asks for the one that its state has.

        A source that has no revisions leaves this out, and `read` then refuses `revision`.
        """
        raise NotImplementedError


class Decoder(Extension):
    """A kind of media file, for `Pipeline.decode`.

    >>> import feedline as fl
    >>> class Points(Decoder):
    ...     name, version = "points", 1
    ...     def decode(self, data, rng):
    ...         return np.frombuffer(data, np.uint8).reshape(-1, 3)
    >>> next(fl.source([{"cloud": b"abcdef"}]).decode("cloud", Points()).rows())["cloud"].shape
    (2, 3)
    """

    @abstractmethod
    def decode(self, data: bytes, rng: np.random.Generator) -> Any:
        """The cell that a file's bytes become. If it raises, `on_error` decides on the row.

        `rng` follows from the row, the seed and the epoch.
        """
