"""Cutting a text file into chunks of whole records."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from feedline.errors import DataError
from feedline.io.formats.base import Fragment, Options, StreamedFormat
from feedline.io.formats.encoding import HEAD_BYTES, TextStream, open_text
from feedline.io.stores.file import File
from feedline.order.indices import Indices

_SCAN_BYTES = 4 << 20
_LONG_LINE = 512
_SLACK = 64 << 10
"""How far past a fragment's end to read at first, for the record that straddles it."""


class TextFormat(StreamedFormat):
    """A format whose records a person finds by line number."""

    def open(self, fragment: Fragment) -> TextStream:
        skips = fragment.start or fragment.resume
        stop = HEAD_BYTES if skips else None if fragment.stop is None else fragment.stop + _SLACK
        return open_text(fragment.file, self.options.encoding, stop)

    def can_split(self, file: File) -> bool:
        text = open_text(file, self.options.encoding, HEAD_BYTES)
        return text.direct and self.has_a_record_a_line(text)

    def has_a_record_a_line(self, text: TextStream) -> bool:
        return True

    def describe(self, file: File, offsets: Sequence[int]) -> list[str]:
        return [f"line {line}" for line in lines_at(file, offsets, self.options)]


def lines_at(file: File, offsets: Sequence[int], options: Options) -> Iterator[int]:
    """The numbers, from 1, of the lines that hold the ascending `offsets`."""
    text = open_text(file, options.encoding, offsets[-1])
    line = 1
    for offset in offsets:
        while data := text.read(min(_SCAN_BYTES, offset - text.offset)):
            line += data.count(b"\n")
        yield line


def too_long(file: File, offset: int, options: Options) -> DataError:
    return DataError(
        f"read: {file.path}, line {next(lines_at(file, [offset], options))}: a record is longer "
        f"than max_record_bytes={options.max_record_bytes:,}. Raise that limit, unless the file "
        "is in another format or has a quote that is never closed."
    )


def after_last_line(data: bytes) -> int:
    return data.rfind(b"\n") + 1


def cut(
    text: TextStream,
    fragment: Fragment,
    sizes: Iterator[int],
    options: Options,
    *,
    first: int,
    boundary: Callable[[bytes], int] = after_last_line,
    by_line: bool = True,
) -> Iterator[tuple[int, bytes]]:
    """The offsets and bytes of chunks that end where `boundary` says a record ends.

    `first` is the offset of the file's first record. Unless every line break ends a record
    (`by_line`) and the file can be entered midway, its first fragment is all of it.
    """
    divided = by_line and text.direct
    if fragment.start and not divided:
        return
    stop = fragment.stop if divided else None
    hint = None if stop is None else stop + _SLACK
    # A fragment's first line starts after the first line break at or after the byte before it.
    partial_line = fragment.resume is None and fragment.start > first
    text.skip_to(fragment.start - 1 if partial_line else fragment.resume or first, hint)

    offset, held = text.offset, b""
    while stop is None or offset < stop:
        size = next(sizes) if stop is None else min(next(sizes), stop - offset + _SLACK)
        room = options.max_record_bytes + 1 - len(held)
        if room <= 0:
            raise too_long(fragment.file, offset, options)
        before = len(held)
        held += text.read(min(max(size, before), room))
        ended = len(held) == before
        if partial_line:
            end = held.find(b"\n") + 1
            partial_line, end = not end, end or len(held)
            held = held[end:]
        else:
            end = len(held) if ended else boundary(held)
            if stop is not None and offset + end > stop:
                end = held.find(b"\n", stop - offset - 1) + 1 or end
            # Every interleave slot waits at this yield, so it must not hold a second copy.
            chunk, held = held[:end], held[end:]
            if chunk:
                yield offset, chunk
        offset += end
        if ended:
            return


def line_bounds(data: bytes) -> Indices:
    """Where each line starts, and last where the data ends."""
    # `find` passes over a long line many times faster than NumPy, which is better at short ones.
    found: list[int] = []
    at = 0
    while len(found) * _LONG_LINE <= at + 16 * _LONG_LINE and (end := data.find(b"\n", at) + 1):
        found.append(at := end)
    rest = np.flatnonzero(np.frombuffer(data, np.uint8)[at:] == ord("\n")) + at + 1
    return bounds_from(np.append(np.array(found, np.int64), rest), len(data))


def bounds_from(ends: Indices, size: int) -> Indices:
    """Add the start, and an end for a last record that lacks its line break."""
    unfinished = size > (ends[-1] if len(ends) else 0)
    return np.concatenate([[0], ends, np.full(int(unfinished), size)])


def slices(data: bytes, starts: Indices, ends: Indices, large: pa.DataType) -> pa.Array:
    """Parts of the data, which ascend and do not overlap, as `large` strings or binaries."""
    # An array of the parts and the gaps in turn shares the bytes; then take every other.
    edges = np.full(2 * len(starts) + 1, len(data))
    edges[:-1:2], edges[1::2] = starts, ends
    both = pa.Array.from_buffers(large, len(edges) - 1, [None, *map(pa.py_buffer, (edges, data))])
    return both.take(np.arange(0, len(both), 2))


def arrow_source(data: bytes, prefix: bytes = b"") -> pa.NativeFile:
    """A copy that Arrow owns, since the threads of its readers may outlive Python."""
    buffer = pa.allocate_buffer(len(prefix) + len(data))
    view = memoryview(buffer).cast("B")
    view[: len(prefix)], view[len(prefix) :] = prefix, data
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
