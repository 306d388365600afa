"""Mosaic's MDS: `index.json`, and shards that start with the offset of each sample.

A shard is a u32 count, count + 1 u32 offsets, a copy of its settings, and the samples. A sample is
a u32 size for each column that has no fixed one, and then the values. All are little-endian.
"""

import json
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.ext import File, Folder, Rows, Shard, Source
from feedline.readers.mds_samples import MdsColumn, column_of, samples

_INDEX = "index.json"
_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}
_BATCH_BYTES = 1 << 20
_PAGE_BYTES, _KEPT_PAGES = 4096, 4096
_MOST_SNAPPY_RATIO = 32


class _IndexEntry(NamedTuple):
    """What the index says of a shard. Names start from the folder that is read."""

    samples: int
    columns: tuple[MdsColumn, ...]
    raw: tuple[str, int]
    """The name and the size of the uncompressed file."""
    zipped: tuple[str, int] | None
    """The same for the compressed file, if there is one."""
    codec: str | None


class _StoredShard(NamedTuple):
    entry: _IndexEntry
    file: File
    codec: str | None


class Mds(Source):
    """A folder of MDS shards. An uncompressed shard can be entered at any sample."""

    name, version = "mds", 1
    extensions = (".mds", *(f".mds.{suffix}" for suffix in _CODECS))

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._entries = [entry for index in _indexes(folder) for entry in _entries(index)]
        names = {tuple(column.name for column in entry.columns) for entry in self._entries}
        self.columns = names.pop() if len(names) == 1 else None
        if all(entry.codec != "snappy" for entry in self._entries):
            self.buffer_bytes = 2 * _BATCH_BYTES

    def shards(self) -> Iterator[Shard]:
        """A compressed shard may be there only as its raw file, as in Mosaic's cache.

        It still gets no `starts`, so that the order is the same either way.
        """
        entries = self._entries
        found = self._folder.files((entry.zipped or entry.raw)[0] for entry in entries)
        found |= self._folder.files(
            e.raw[0] for e in entries if e.zipped and e.zipped[0] not in found
        )
        for entry in entries:
            is_zipped = entry.zipped is not None and entry.zipped[0] in found
            name, size = entry.zipped if entry.zipped and is_zipped else entry.raw
            if name not in found:
                self._folder.file((entry.zipped or entry.raw)[0])  # Raises, and says why.
            if found[name].size != size:
                raise ValueError(
                    f"{name} has {found[name].size:,} bytes, but {_INDEX} says {size:,}. Fetch or "
                    "write it again"
                )
            stored = _StoredShard(entry, found[name], entry.codec if is_zipped else None)
            if not entry.samples:  # It would never be read, and so never be checked.
                try:
                    with _bytes_of(stored.file, stored.codec, entry.raw[1]) as read:
                        _offsets(read, entry, 0, 0)
                except (ValueError, OSError) as error:
                    raise ValueError(f"{name}: {error}") from error
            starts = () if entry.zipped else range(entry.samples)
            yield Shard(entry.raw[0], entry.samples, entry.raw[1], starts, stored)

    def read(self, shard: Shard, start: int, stop: int | None, columns: list[str] | None) -> Rows:
        entry, file, codec = shard.details
        with _bytes_of(file, codec, entry.raw[1]) as read:
            read_offsets = read if codec else partial(self._read_offsets, file)
            offsets = _offsets(read_offsets, entry, start, entry.samples if stop is None else stop)
            first = 0
            while first < len(offsets) - 1:
                last = max(
                    first + 1, offsets.searchsorted(offsets[first] + _BATCH_BYTES, "right") - 1
                )
                edges = offsets[first : last + 1]
                data = read(int(edges[0]), int(edges[-1]))
                yield from samples(data, edges - edges[0], entry.columns, columns)
                first = int(last)

    def _read_offsets(self, file: File, start: int, stop: int) -> bytes:
        """Pages of offsets are kept, or each small read of a shuffle would need two requests."""
        first = start - start % _PAGE_BYTES
        if stop > first + _PAGE_BYTES:
            return file.read(start, stop)
        return self._pages(file, first, first + _PAGE_BYTES)[start - first : stop - first]

    @cached_property
    def _pages(self) -> Callable[[File, int, int], bytes]:
        return lru_cache(_KEPT_PAGES)(File.read)


def _indexes(folder: Folder) -> list[File]:
    """The folder's `index.json`, or else the outermost ones that parallel writers left below it."""
    found = (
        [*folder.files([_INDEX]).values()] or folder.glob(f"**/{_INDEX}") or [folder.file(_INDEX)]
    )
    folders = [index.name.removesuffix(_INDEX) for index in found]
    merged = set(folders)

    def is_outermost(name: str) -> bool:
        return not any(name[: at + 1] in merged for at in range(len(name) - 1) if name[at] == "/")

    return [index for index, name in zip(found, folders, strict=True) if is_outermost(name)]


def _entries(index: File) -> list[_IndexEntry]:
    try:
        content = json.loads(index.read())
        if content["version"] != 2:
            raise ValueError(f"its version is {content['version']!r}, and not 2")
        return [_entry(shard, posixpath.dirname(index.name)) for shard in content["shards"]]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{index.name} is no index of MDS shards: {problem}") from error


def _entry(shard: dict[str, Any], folder: str) -> _IndexEntry:
    def stored(data: dict[str, Any]) -> tuple[str, int]:
        return posixpath.join(folder, data["basename"]), _u32(data["bytes"], "a shard's size")

    if shard["format"] != "mds":
        raise ValueError(f"its shards are {shard['format']!r}. Read those files with a glob")
    described = (shard[f"column_{key}"] for key in ("names", "encodings", "sizes"))
    columns = tuple(column_of(*each) for each in zip(*described, strict=True))
    if not columns or len({column.name for column in columns}) < len(columns):
        raise ValueError(f"the columns must differ, but are {shard['column_names']!r:.200}")
    count, raw = _u32(shard["samples"], "a shard's number of samples"), stored(shard["raw_data"])
    if 4 * (count + 2) > raw[1]:
        raise ValueError(f"{count:,} samples do not fit the {raw[1]:,} bytes of {raw[0]}")
    if not (compression := shard["compression"]):
        return _IndexEntry(count, columns, raw, None, None)
    if (codec := _CODECS.get(compression.partition(":")[0])) is None:
        raise ValueError(f"the compression {compression!r} is none of {', '.join(_CODECS)}")
    return _IndexEntry(count, columns, raw, stored(shard["zip_data"]), codec)


def _u32(value: object, what: str) -> int:
    if type(value) is not int or not 0 <= value < 1 << 32:
        raise ValueError(f"{what} is {value!r:.40}")
    return value


def _offsets(
    read: Callable[[int, int], Any], entry: _IndexEntry, start: int, stop: int
) -> NDArray[np.int64]:
    """The offsets of the samples `start:stop`, and last that of their end."""
    words = np.frombuffer(read(4 * (start + 1) if start else 0, 4 * (stop + 2)), "<u4")
    if not start and words[0] != entry.samples:
        raise ValueError(f"it has {words[0]:,} samples, but {_INDEX} says {entry.samples:,}")
    offsets, size = words[not start :].astype(np.int64), entry.raw[1]
    within = offsets[0] >= 4 * (entry.samples + 2) and offsets[-1] <= size
    if not within or (np.diff(offsets) < 0).any() or (stop == entry.samples and offsets[-1] < size):
        raise ValueError("the offsets of its samples are damaged. Fetch or write it again")
    return offsets


@contextmanager
def _bytes_of(file: File, codec: str | None, size: int) -> Iterator[Callable[[int, int], Any]]:
    """A function that gives a range of the raw shard. Each range lies after the one before."""
    if codec is None:
        yield file.read
    elif codec == "snappy":  # One block, which cannot be streamed.
        if size > _MOST_SNAPPY_RATIO * file.size:
            raise ValueError(f"{file.name} cannot hold the {size:,} bytes that {_INDEX} says")
        whole = pa.decompress(file.read(), size, codec)
        yield lambda start, stop: whole[start:stop]
    else:
        with file.open() as raw, pa.input_stream(raw, compression=codec) as stream:
            yield _InflatedShard(stream, size).read


class _InflatedShard:
    """Reads ascending ranges of a decompressed stream, and checks its length."""

    def __init__(self, stream: pa.NativeFile, size: int) -> None:
        self._stream, self._size, self._at = stream, size, 0

    def read(self, start: int, stop: int) -> pa.Buffer:
        while self._at < start:
            self._next(min(start - self._at, _BATCH_BYTES))
        data = self._next(stop - start)
        # A codec checks its checksum only when it is asked for more.
        if stop == self._size and self._stream.read(1):
            raise ValueError(f"it inflates to more than the {stop:,} bytes that {_INDEX} says")
        return data

    def _next(self, size: int) -> pa.Buffer:
        data = self._stream.read_buffer(size)
        self._at += len(data)
        if len(data) < size:
            raise ValueError(f"it inflates to {self._at:,} bytes, but {_INDEX} says {self._size:,}")
        return data
