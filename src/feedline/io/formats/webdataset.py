"""WebDataset: neighboring members of a tar shard that share a key make a row.

A key ends at the first dot of the member's own name, and the rest names its column. Text, class
numbers, JSON and NumPy arrays are decoded. All else stays bytes, and nothing is ever unpickled.

Tar is parsed here, in the ustar, GNU and pax dialects. Python's `tarfile` keeps every header that
it has seen, cannot begin at a member, and takes an archive that is cut short for a whole one.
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
from feedline.errors import DataError, warn
from feedline.io.formats.base import Chunk, Fragment, Options, Parsed, StreamedFormat
from feedline.io.formats.compression import codec_of, is_sequential, open_inflated
from feedline.io.formats.cursor import ByteCursor, PerFile
from feedline.io.formats.json_parsing import parse_value
from feedline.io.formats.npy_header import read_header
from feedline.io.stores.file import File
from feedline.io.stores.patterns import is_ignored_member
from feedline.runtime.task import check_still_wanted

KEY = "__key__"
_PEEK_BYTES = 8 << 10
"""Enough of a shard to tell whether it is compressed."""
_BLOCK = 512
_END = bytes(_BLOCK)
_END_BYTES, _RECORD = 2 * _BLOCK, 20 * _BLOCK
"""An archive ends in two blocks of zeros. Most writers then fill up a record of twenty."""
_MOST_EXTENSION_BYTES = 1 << 20
_LONG_NAME, _PAX, _FOLDER, _SPARSE = b"L", b"x", b"5", b"S"
_EXTENSIONS = b"LKxg"
_FILES = b"07\0"
_WITHOUT_CONTENT = b"123456"
"""Links, devices and folders. Some writers state a size for them all the same."""


class _TarMember(NamedTuple):
    name: str
    offset: int
    """The offset of its first header, where reading can begin."""
    size: int
    is_file: bool
    """False for links, devices and sparse files, whose content cannot be read as it is."""


def _tar_members(stream: ByteCursor) -> Iterator[_TarMember]:
    """Yield each member but folders, with the stream at its content, which may be left unread."""
    offset, extended, closed, zeros = stream.offset, dict[bytes, bytes](), True, 0
    while header := stream.read(_BLOCK):
        if closed := _END.startswith(header):  # Archives that were joined with `cat` go on.
            if extended:
                raise _headless(stream, offset)
            offset, zeros = stream.offset, zeros + len(header)
            check_still_wanted()
            continue
        start, kind = stream.offset, header[156:157]
        try:
            size = _size(header)
            if kind in _WITHOUT_CONTENT:
                size = 0
            elif kind not in _EXTENSIONS:
                size = _integer(extended.get(b"size"), 10) or size
            elif size > _MOST_EXTENSION_BYTES:
                raise ValueError
            elif kind in (_LONG_NAME, _PAX):
                text = _content(stream, size)
                more = dict(_pax_records(text)) if kind == _PAX else {b"path": _long_name(text)}
                if b"path" in more and extended.get(b"path", more[b"path"]) != more[b"path"]:
                    raise _headless(stream, offset)
                extended |= more
        except ValueError as error:
            if len(header) < _BLOCK and start > _BLOCK:
                break
            problem = f"there is no tar header at byte {start - len(header):,}"
            raise _damaged(stream, problem) from error
        if zeros:
            _check_join(stream.file, offset, zeros)
            zeros = 0
        if kind == _SPARSE and header[482]:  # Further blocks list its holes.
            while _content(stream, _BLOCK)[504]:
                pass
            start = stream.offset
        stop = start + -(-size // _BLOCK) * _BLOCK
        if kind not in _EXTENSIONS:
            path = extended.get(b"GNU.sparse.name") or extended.get(b"path") or _name(header)
            name = path.decode(errors="backslashreplace")
            if kind != _FOLDER and not name.endswith("/"):
                yield _TarMember(name, offset, size, kind in _FILES and not _is_sparse(extended))
            offset, extended = stop, {}
        while stream.offset < stop:
            _content(stream, min(stop - stream.offset, 1 << 20))
    if not closed and stream.offset != stream.end:
        raise _damaged(stream, "the archive is cut short")
    _check_end(stream.file, stream.offset, zeros)


def _check_join(file: File, stop: int, zeros: int) -> None:
    """Warn if the zeros before a member are not as many as end an archive that it was joined to."""
    padded = _END_BYTES < zeros < _END_BYTES + _RECORD and not stop % _RECORD
    if zeros != _END_BYTES and not padded:
        _warn_of_zeros(file, stop, zeros, "archives were joined there")


def _check_end(file: File, stop: int, zeros: int) -> None:
    """Warn of too many zeros at the end, as in a preallocated download that never finished."""
    # `tar -A` pads twice, and `tar -b` may have been given a power of two for larger records.
    padding = max(2 * _RECORD, stop & -stop)
    if zeros >= _END_BYTES + padding or (zeros == stop and stop % _BLOCK):
        _warn_of_zeros(file, stop, zeros, "it was padded on purpose")


def _warn_of_zeros(file: File, stop: int, zeros: int, excuse: str) -> None:
    warn(
        f"read: {file.path} has {zeros:,} zeros from byte {stop - zeros:,} on, where a tar header "
        f"should be. Unless {excuse}, samples are lost or damaged. Fetch or write the file again."
    )


def _content(stream: ByteCursor, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise _damaged(stream, "the archive is cut short")
    return data


def _damaged(stream: ByteCursor, problem: str) -> DataError:
    return DataError(f"read: {stream.file.path}: {problem}. Fetch or write the file again.")


def _headless(stream: ByteCursor, offset: int) -> DataError:
    return _damaged(stream, f"the member at byte {offset:,} has lost its header")


def _size(header: bytes) -> int:
    """The size that a header states. Raises ValueError if it is cut short or its checksum fails."""
    stated = header[148:156]
    if len(header) < _BLOCK or _integer(stated, 8) != sum(header) - sum(stated) + sum(b" " * 8):
        raise ValueError
    if header[124] == 0x80:  # How GNU tar writes 8 GiB and more.
        return int.from_bytes(header[125:136])
    return _integer(header[124:136], 8)


def _integer(digits: bytes | None, base: int) -> int:
    number = int((digits or b"").partition(b"\0")[0].strip() or b"0", base)
    if number < 0:
        raise ValueError
    return number


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _long_name(data: bytes) -> bytes:
    if not (name := data.rstrip(b"\0")) or b"\0" in name:
        raise ValueError
    return name


def _pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each is `length key=value` and a line feed, where the length counts all of that."""
    at = 0
    if data and not (data := data.rstrip(b"\0")):
        raise ValueError
    while at < len(data):
        space = data.index(b" ", at)
        end = at + _integer(data[at:space], 10)
        key, equals, value = data[space + 1 : end - 1].partition(b"=")
        if not equals or data[end - 1 : end] != b"\n" or (key == b"path" and b"\0" in value):
            raise ValueError
        yield key, value
        at = end


def _is_sparse(extended: dict[bytes, bytes]) -> bool:
    return any(key.startswith(b"GNU.sparse") for key in extended)


class _TarSample(NamedTuple):
    offset: int
    key: str
    members: dict[str, bytes | None]
    """None stands for content that no step needs."""
    row_errors: list[str]


class WebDataset(StreamedFormat):
    splittable = False

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._direct = PerFile[bool]()

    def head(self, file: File) -> bool | None:
        return (not is_sequential(file) and self._direct.get(file, _is_direct)) or None

    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        samples: list[_TarSample] = []
        size = next(sizes)
        for sample, end in self._samples(self._enter(fragment), projection):
            samples.append(sample)
            if end - samples[0].offset >= size:
                yield partial(_parse, samples, projection, self.options)
                samples, size = [], next(sizes)
        yield partial(_parse, samples, projection, self.options)

    def describe(self, file: File, offsets: Sequence[int]) -> list[str]:
        stream, names = _open(file, offsets[0]), {}
        for offset in dict.fromkeys(offsets):
            stream.skip_to(offset, offset + _PEEK_BYTES)
            names[offset] = next(_tar_members(stream)).name
        return [f"sample {_split(names[offset])[0]!r}" for offset in offsets]

    def _enter(self, fragment: Fragment) -> ByteCursor:
        file, offset = fragment.file, fragment.resume or 0
        stop = fragment.stop if fragment.exact else None
        if (offset or stop) and (fragment.head or self.head(file)):
            stream = ByteCursor.by_ranges(file, offset, stop)
        else:
            stream = _open(file, offset)
        stream.end = stop
        return stream

    def _samples(
        self, stream: ByteCursor, projection: Projection
    ) -> Iterator[tuple[_TarSample, int]]:
        """Each sample, and the offset at which it ends."""
        sample, limit = None, self.options.max_record_bytes
        size = 0
        for member in _tar_members(stream):
            if is_ignored_member(member.name):
                continue
            key, column = _split(member.name)
            if sample is None or key != sample.key:
                if sample is not None:
                    yield sample, member.offset
                sample, size = _TarSample(member.offset, key, {}, []), 0
            if (size := size + len(member.name) + member.size) > limit:
                raise DataError(
                    f"read: {stream.file.path}, sample {key!r}: it is larger than "
                    f"max_record_bytes={limit:,}. Raise that limit, if it is meant to be."
                )
            if not sample.row_errors and (problem := _problem(member, column, sample)):
                sample.row_errors.append(f"the member {member.name!r} {problem}")
            # What can be malformed is always read, so that the same rows are left out.
            needed = projection is None or column in projection or _decoder(column, self.options)
            sample.members[column] = _content(stream, member.size) if needed else None
        if sample is not None:
            yield sample, stream.offset


def _open(file: File, offset: int) -> ByteCursor:
    raw, compressed = open_inflated(file, _PEEK_BYTES if offset else None)
    stream = ByteCursor(file, b"", not compressed, raw)
    stream.skip_to(offset)
    return stream


def _is_direct(file: File) -> bool:
    return codec_of(file.read(0, _BLOCK)) is None


def _split(name: str) -> tuple[str, str]:
    """The key and the column."""
    name = name.removeprefix("./")
    dot = name.find(".", name.rfind("/") + 1)
    return (name, "") if dot < 0 else (name[:dot], name[dot + 1 :].lower())


def _problem(member: _TarMember, column: str, sample: _TarSample) -> str | None:
    if not member.is_file:
        return "is a link or a special file. Write the shard with tar -h --hard-dereference"
    if column in ("", KEY):
        return "has no extension to name its column"
    return "occurs twice" if column in sample.members else None


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _array(data: bytes) -> Any:
    """Decode a `.npy` member. NumPy's `read_array` would allocate whatever the header states."""
    header = read_header(io.BytesIO(data))
    header.check(min(len(data), header.size + header.nbytes))
    return header.stored(memoryview(data)[header.size :], header.shape).copy("K")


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


def _parse(samples: list[_TarSample], projection: Projection, options: Options) -> Parsed:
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
