"""WebDataset: neighbouring members of a tar shard that share a key make a row.

A key ends at the first dot of the member's own name, and the rest names its column. Text, class
numbers, JSON and NumPy arrays are decoded. All else stays bytes, and nothing is ever unpickled.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.data.block import columns_of
from feedline.data.column import is_text
from feedline.data.schema import Projection
from feedline.errors import DataError
from feedline.io.formats import tar
from feedline.io.formats.base import Chunk, Fragment, Options, Parsed, StreamedFormat
from feedline.io.formats.clutter import is_clutter_member
from feedline.io.formats.compression import open_inflated
from feedline.io.formats.cursor import Cursor
from feedline.io.formats.json import parse_value
from feedline.io.stores.file import File

KEY = "__key__"
_GLANCE = 8 << 10
"""Enough of a shard to tell whether it is compressed."""


class _Sample(NamedTuple):
    offset: int
    key: str
    members: dict[str, bytes | None]
    """None stands for content that nobody wants."""
    row_errors: list[str]


class WebDataset(StreamedFormat):
    splittable = False

    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        samples: list[_Sample] = []
        size = next(sizes)
        for sample, end in self._samples(_open(fragment.file, fragment.resume or 0), projection):
            samples.append(sample)
            if end - samples[0].offset >= size:
                yield partial(_parse, samples, projection, self.options)
                samples, size = [], next(sizes)
        yield partial(_parse, samples, projection, self.options)

    def describe(self, file: File, offsets: Sequence[int]) -> list[str]:
        stream, names = _open(file, offsets[0]), {}
        for offset in dict.fromkeys(offsets):
            stream.skip_to(offset, offset + _GLANCE)
            names[offset] = next(tar.members(stream)).name
        return [f"sample {_split(names[offset])[0]!r}" for offset in offsets]

    def _samples(self, stream: Cursor, projection: Projection) -> Iterator[tuple[_Sample, int]]:
        """Each sample, and the offset at which it ends."""
        sample, limit = None, self.options.max_record_bytes
        size = 0
        for member in tar.members(stream):
            if is_clutter_member(member.name):
                continue
            key, column = _split(member.name)
            if sample is None or key != sample.key:
                if sample is not None:
                    yield sample, member.offset
                sample, size = _Sample(member.offset, key, {}, []), 0
            if (size := size + len(member.name) + member.size) > limit:
                raise DataError(
                    f"read: {stream.file.path}, sample {key!r}: it is larger than "
                    f"max_record_bytes={limit:,}. Raise that limit, if it is meant to be."
                )
            if not sample.row_errors and (problem := _problem(member, column, sample)):
                sample.row_errors.append(f"the member {member.name!r} {problem}")
            # What can be malformed is always read, so that the same rows are left out.
            needed = projection is None or column in projection or _decoder(column, self.options)
            sample.members[column] = tar.content(stream, member.size) if needed else None
        if sample is not None:
            yield sample, stream.offset


def _open(file: File, offset: int) -> Cursor:
    raw, compressed = open_inflated(file, _GLANCE if offset else None)
    stream = Cursor(file, b"", not compressed, raw)
    stream.skip_to(offset)
    return stream


def _split(name: str) -> tuple[str, str]:
    """The key and the column."""
    name = name.removeprefix("./")
    dot = name.find(".", name.rfind("/") + 1)
    return (name, "") if dot < 0 else (name[:dot], name[dot + 1 :].lower())


def _problem(member: tar.Member, column: str, sample: _Sample) -> str | None:
    if not member.is_file:
        return "is a link or a special file. Write the shard with tar -h --hard-dereference"
    if column in ("", KEY):
        return "has no extension to name its column"
    return "occurs twice" if column in sample.members else None


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _array(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _decoder(column: str, options: Options) -> Callable[[bytes], Any] | None:
    declared = options.types.get(column)
    if declared in (pa.binary(), pa.large_binary()):
        return None
    extension = column.rpartition(".")[2]
    if extension == "json" and not (declared and is_text(declared)):
        return partial(parse_value, max_depth=options.max_depth)
    if extension == "npy":
        return _array
    if declared or extension in ("txt", "text"):
        return _text
    return int if extension in ("cls", "cls2") else None


def _parse(samples: list[_Sample], projection: Projection, options: Options) -> Parsed:
    rows, offsets, bad = [], [], []
    for sample in samples:
        row: dict[str, Any] = {KEY: sample.key, **sample.members}
        row_errors = list(sample.row_errors)
        for column, data in sample.members.items():
            if data is not None and (decode := _decoder(column, options)):
                try:
                    row[column] = decode(data)
                except (ValueError, MemoryError, SyntaxError, TypeError) as error:
                    row_errors.append(
                        f"its {column} cannot be decoded: {error}. To keep it as it is, pass "
                        f"types={{{column!r}: bytes}}"
                    )
        if row_errors:
            bad.append((sample.offset, row_errors[0]))
        else:
            rows.append(row)
            offsets.append(sample.offset)
    return Parsed(columns_of(rows, projection), np.array(offsets, np.int64), bad)
