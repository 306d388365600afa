"""Cutting a text file into chunks of whole records."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.errors import DataError
from feedline.io.formats.base import Chunk, Fragment, Options, Parsed, StreamedFormat
from feedline.io.formats.compression import is_sequential, without_compression_suffix
from feedline.io.formats.cursor import ByteCursor, PerFile
from feedline.io.formats.encoding import HEAD_BYTES, TextStream, open_text
from feedline.io.stores.file import File
from feedline.order.indices import Indices

_SCAN_BYTES = 4 << 20
_LEAST_SLACK, _MOST_SLACK, _SLACKS_A_FRAGMENT = 4 << 10, 64 << 10, 16


class TextHead(NamedTuple):
    """What the start of a file says about all of it."""

    direct: bool
    """Whether it is stored as plain UTF-8, so that it can be entered at any record."""
    first: int
    """The offset of its first record."""
    by_line: bool = True
    """Whether every line break ends a record."""
    details: Any = None
    """Whatever else the format needs. It must be hashable."""


class TextFormat(StreamedFormat):
    """A format whose records a person finds by line number."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._heads = PerFile[TextHead]()

    def read_head(self, text: TextStream) -> TextHead:
        return TextHead(text.direct, text.first)

    def after_last_record(self, data: bytes, head: TextHead) -> int:
        """Where the last whole record ends, in data that starts with one. 0 if none is whole."""
        return data.rfind(b"\n") + 1

    def can_split(self, file: File) -> bool:
        head = self._heads.get(file, self._fetch_head)
        return head.direct and head.by_line

    def head(self, file: File) -> TextHead | None:
        head = self._heads.get(file, self._fetch_head)
        return head if head.direct else None

    def head_from_json(self, head: Any) -> TextHead:
        return TextHead(*head)

    def cut(
        self, fragment: Fragment, sizes: Iterator[int]
    ) -> tuple[TextHead, Iterator[tuple[int, bytes]]]:
        """The file's head, and the offsets and bytes of the fragment's chunks of whole records.

        Unless the file can be entered at any line, its first fragment is all of it.
        """
        file, text = fragment.file, None
        if fragment.head is not None:
            head = self.head_from_json(fragment.head)
        elif fragment.start or fragment.resume or fragment.stop is not None:
            head = self._heads.get(file, self._fetch_head)
        else:
            head = self.read_head(text := open_text(file, self.options.encoding))
        if not (fragment.exact or (head.direct and head.by_line)):
            if fragment.start:
                return head, iter(())
            fragment = fragment._replace(stop=None)
        return head, self._chunks(fragment, head, sizes, text)

    def _fetch_head(self, file: File) -> TextHead:
        return _shared(self.read_head(open_text(file, self.options.encoding, HEAD_BYTES)))

    def _chunks(
        self, fragment: Fragment, head: TextHead, sizes: Iterator[int], text: ByteCursor | None
    ) -> Iterator[tuple[int, bytes]]:
        file, start, stop, resume, _, exact, _ = fragment
        # A fragment's first line starts after the first line break at or after the byte before it.
        partial_line = resume is None and start > head.first
        offset, held = start - 1 if partial_line else resume or head.first, b""
        if stop is not None and offset >= stop:
            return
        slack = _slack(fragment)
        if text is None:
            text = self._enter(file, head, offset, None if stop is None else stop + slack)
        text.skip_to(offset)
        text.end = stop if exact else None
        while stop is None or offset < stop:
            size = next(sizes)
            # A short last chunk costs nearly as much to parse as a full one.
            if stop is not None and 0 < stop - text.offset <= size + size // 4:
                size = stop + slack - text.offset
            room = self.options.max_record_bytes + 1 - len(held)
            if room <= 0:
                raise too_long(file, offset, self.options)
            before = len(held)
            held += text.read(min(max(size, before), room))
            ended = len(held) == before
            begin = 0
            if partial_line:
                begin = held.find(b"\n") + 1
                partial_line, begin = not begin, begin or len(held)
            if stop is not None and offset + begin >= stop:
                return
            last = 0 if stop is None or exact else held.find(b"\n", stop - offset - 1) + 1
            end = last or (len(held) if ended else max(begin, self.after_last_record(held, head)))
            # Every interleave slot waits at this yield, so nothing here may keep the chunk.
            chunk, held = [held[begin:end]], held[end:]
            if chunk[0]:
                yield offset + begin, chunk.pop()
            offset += end
            if ended:
                return

    def _enter(self, file: File, head: TextHead, offset: int, stop: int | None) -> ByteCursor:
        """A cursor at or before `offset`, for a caller that expects to read up to `stop`."""
        if not head.direct or is_sequential(file):
            return open_text(file, self.options.encoding)
        return ByteCursor.by_ranges(file, offset, stop)

    def describe(self, file: File, offsets: Sequence[int]) -> list[str]:
        return [f"line {line}" for line in lines_at(file, offsets, self.options)]


def to_parse(
    parse: Callable[[int, bytes], Parsed], chunks: Iterator[tuple[int, bytes]]
) -> Iterator[Chunk]:
    """Bind `parse` to each chunk. A generator would keep each chunk alive until the next."""
    return starmap(partial(partial, parse), chunks)


@lru_cache(64)
def _shared(head: TextHead) -> TextHead:
    """One copy for all the files that have this head, since a header may name many columns."""
    return head


def _slack(fragment: Fragment) -> int:
    if fragment.exact or fragment.stop is None:
        return 0
    usual = (fragment.stop - fragment.start) // _SLACKS_A_FRAGMENT
    return min(max(usual, _LEAST_SLACK), _MOST_SLACK) if fragment.slack is None else fragment.slack


def lines_at(file: File, offsets: Sequence[int], options: Options) -> Iterator[int]:
    """The numbers, from 1, of the lines that hold the ascending `offsets`."""
    text = open_text(file, options.encoding, offsets[-1])
    line = 1
    for offset in offsets:
        while data := text.read(min(_SCAN_BYTES, offset - text.offset)):
            line += data.count(b"\n")
        yield line


def too_long(file: File, offset: int, options: Options) -> DataError:
    is_json = without_compression_suffix(file.path).lower().endswith(".json")
    hint = ' For COCO annotations, pass format="coco"; for rows under a key, field=.' * is_json
    return DataError(
        f"read: {file.path}, line {next(lines_at(file, [offset], options))}: a record is longer "
        f"than max_record_bytes={options.max_record_bytes:,}. Raise that limit, unless the file "
        f"is in another format or has a quote that is never closed.{hint}"
    )


def line_bounds(data: bytes) -> Indices:
    """Where each line starts, and last where the data ends."""
    # `find` is no faster even on long lines, and would hold the GIL.
    return bounds_from(np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1, len(data))


def bounds_from(ends: Indices, size: int) -> Indices:
    """Add the start, and an end for a last record that lacks its line break."""
    unfinished = size > (ends[-1] if len(ends) else 0)
    return np.concatenate([[0], ends, np.full(int(unfinished), size)])


def slices(data: bytes, starts: Indices, ends: Indices, large: pa.DataType) -> pa.Array:
    """Cut ascending, separate ranges out of the data, as an array of the string type `large`."""
    # An array of the parts and the gaps in turn shares the bytes; then take every other.
    edges = np.full(2 * len(starts) + 1, len(data))
    edges[:-1:2], edges[1::2] = starts, ends
    both = pa.Array.from_buffers(large, len(edges) - 1, [None, *map(pa.py_buffer, (edges, data))])
    return both.take(np.arange(0, len(both), 2))


def arrow_source(data: bytes, prefix: bytes = b"") -> pa.NativeFile:
    """A copy that Arrow owns, since the threads of its readers may outlive Python."""
    buffer = pa.allocate_buffer(len(prefix) + len(data))
    parts = [np.frombuffer(each, np.uint8) for each in (prefix, data)]
    np.concatenate(parts, out=np.frombuffer(buffer, np.uint8))  # NumPy gives up the GIL.
    return pa.BufferReader(buffer)


def undecodable(data: bytes, bounds: Indices) -> list[int]:
    """The records that are not UTF-8."""
    if _is_utf8(data):
        return []
    edges = bounds.tolist()
    return [i for i in range(len(edges) - 1) if not _is_utf8(data[edges[i] : edges[i + 1]])]


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False
