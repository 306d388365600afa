"""The three base classes of extensions, and the values that their methods give."""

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
    """Several rows at once, as columns. A `read` method may yield it.

    Args:
        arrays: A dict from each column's name to a NumPy array, an Arrow array or a list. All must
            be equally long. They are not copied, so do not change them afterwards.
    """

    arrays: Mapping[str, Any]


@dataclass(frozen=True)
class BadRow:
    """What a `read` method yields in place of one row that cannot be read.

    It stops the run, or with `on_error="skip"` is counted and left out.

    Args:
        reason: What is wrong with the row. feedline adds the file and the row's number.
    """

    reason: str


Rows: TypeAlias = "Iterable[Mapping[str, Any] | pa.RecordBatch | pa.Table | Columns | BadRow]"
"""What a `read` method yields, in any mixture: a dict for one row, a pyarrow `RecordBatch` or
`Table`, `Columns`, or a `BadRow`. Batches and columns are much faster than dicts."""


@dataclass(frozen=True)
class Shard:
    """A part of a `Source` that can be read by itself.

    Args:
        name: A name that is unique within the source, and stays the same when the data moves. It
            seeds the random numbers of the shard's rows, and decides their parts of a `split`.
        rows: The number of rows, or None if it is not known. If every shard states it, `len` is
            exact, and after a shuffle each rank reads only its share.
        nbytes: The approximate size in bytes, or 0 if it is not known. It balances shards of
            different sizes.
        starts: The rows at which reading can begin without passing over earlier rows, in
            ascending order. `range(rows)` says that any row will do, which gives the best shuffle.
        details: Anything else that your `read` method needs. feedline does not look at it.
    """

    name: str
    rows: int | None = None
    nbytes: int = 0
    starts: Sequence[int] = ()
    details: Any = None


class Extension(ABC):
    """What every kind of extension has: a name and a version, which saved states record.

    An extension must be picklable, and safe to call from several threads at once. Keep a client or
    a connection in a `functools.cached_property`, whose value is not pickled.
    """

    name: str
    """The name by which `format=` or `decode` takes it: letters, digits, `_` and `-`."""
    version: int
    """Increase it when the same data would give other rows. Older states are then refused, and
    older caches are not used."""

    def __init_subclass__(cls) -> None:
        # In Python 3.11 a `cached_property` holds a lock, so a class that is defined in a script or
        # a notebook could not be pickled.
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
    """The base class for a kind of file that is read from its start.

    Pass an instance, or the class, as the `format` of `fl.read`. If your format can count its rows
    and seek, write a `Source` instead, so that each rank reads only its share.

    A subclass sets `name` and `version`, which saved states record. It must be picklable, and safe
    to call from several threads at once.

    Example:
        >>> import feedline as fl, pathlib, tempfile
        >>> from feedline import ext
        >>> class Words(ext.Format):
        ...     name, version = "words", 1
        ...     def read(self, file):
        ...         return ({"word": word} for word in file.read().decode().split())
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "note").write_text("two words")
        ...     list(fl.read(folder, format=Words()).rows())
        [{'word': 'two'}, {'word': 'words'}]
    """

    extensions: Sequence[str] = ()
    """The endings of its files' names, such as `".rec"`. In a folder, only such files are read. If
    there are no endings, all files are."""

    @abstractmethod
    def read(self, file: File) -> Rows:
        """Yield all rows of a file, in the same order every time.

        To refuse the whole file, raise an exception. It becomes a `DataError` that names the file.

        Args:
            file: The file to read.
        """


class Source(Extension):
    """The base class for data that comes in shards, such as a database, an API or a table.

    Pass an instance to `fl.source`. If the constructor takes a `Folder`, you can also pass the
    class as the `format` of `fl.read`.

    A subclass sets `name` and `version`, which saved states record. It must be picklable, and safe
    to call from several threads at once. Keep a client in a `functools.cached_property`, whose
    value is not pickled.

    Example:
        >>> import feedline as fl, numpy as np
        >>> from feedline import ext
        >>> class Squares(ext.Source):
        ...     name, version = "squares", 1
        ...     def shards(self):
        ...         return [ext.Shard("all", rows=1000, starts=range(1000))]
        ...     def read(self, shard, start, stop, columns):
        ...         yield ext.Columns({"square": np.arange(start, stop) ** 2})
        >>> next(fl.source(Squares()).skip(12).rows())
        {'square': 144}
    """

    columns: Sequence[str] | None = None
    """The names of the columns, if all rows have the same ones. Only then is `read` told which
    columns are needed."""
    remote: bool = False
    """Whether reading mostly waits for a network. If so, many shards are read at once."""
    buffer_bytes: int | None = None
    """About how many bytes one call of `read` holds at a time. None assumes that it holds all rows
    up to the next of the shard's `starts`. With a small value, a shuffle reads more shards at once.
    """
    revision: int | str | None = None
    """For data that has versions, the one that this source reads. States record it."""
    extensions: Sequence[str] = ()
    """The endings of the files in its folder, such as `".lance"`. They let `fl.read` choose a
    registered source without `format`."""

    @abstractmethod
    def shards(self) -> Iterable[Shard]:
        """Give the shards, in the same order on every machine.

        It is called once, when the pipeline is built.
        """

    @abstractmethod
    def read(self, shard: Shard, start: int, stop: int | None, columns: list[str] | None) -> Rows:
        """Yield exactly the rows `start:stop` of a shard, the same ones every time.

        To refuse the whole shard, raise an exception. It becomes a `DataError` that names the
        shard.

        Args:
            shard: One of those that `shards` gave.
            start: The first row. It may be any row, and not only one of the shard's `starts`.
            stop: The row after the last. It is None if the shard does not state its `rows`.
            columns: The columns that are needed. Others may be left out. It is None if the source
                does not state its `columns`.
        """

    def at(self, revision: int | str) -> Self:
        """Give a source of the same data at another revision.

        A resume calls it with the revision that its state was saved at. If your data has no
        revisions, leave this method out, and `fl.read` then refuses the argument `revision`.

        Args:
            revision: The `revision` of an earlier source, or the one that was given to `fl.read`.
        """
        raise NotImplementedError


class Decoder(Extension):
    """The base class for a kind of media file, of which each row has one.

    Pass an instance to `Pipeline.decode`, which fetches the files.

    A subclass sets `name` and `version`, which saved states record. It must be picklable, and safe
    to call from several threads at once.

    Example:
        >>> import feedline as fl, numpy as np
        >>> from feedline import ext
        >>> class Points(ext.Decoder):
        ...     name, version = "points", 1
        ...     def decode(self, data, rng):
        ...         return np.frombuffer(data, np.uint8).reshape(-1, 3)
        >>> next(fl.source([{"cloud": b"abcdef"}]).decode("cloud", Points()).rows())["cloud"].shape
        (2, 3)
    """

    @abstractmethod
    def decode(self, data: bytes, rng: np.random.Generator) -> Any:
        """Turn the bytes of one file into the value of a cell.

        If it raises an exception, the row is a bad one, and `on_error` decides what becomes of it.

        Args:
            data: The whole file.
            rng: The generator to take random numbers from. It is seeded by the row, the run's seed
                and the epoch.
        """
