"""The members of a tar stream, in the ustar, GNU and pax dialects.

Python's `tarfile` keeps every header that it has seen, cannot begin at a member, and takes an
archive that is cut short at a header for a whole one.
"""

from collections.abc import Iterator
from typing import NamedTuple

from feedline.errors import DataError
from feedline.io.formats.cursor import Cursor

_BLOCK = 512
_END = bytes(_BLOCK)
_MOST_EXTENSION_BYTES = 1 << 20
_LONG_NAME, _PAX, _FOLDER = b"L", b"x", b"5"
_EXTENSIONS = b"LKxg"
_FILES = b"07\0"


class Member(NamedTuple):
    name: str
    offset: int
    """Of its first header, where reading can begin."""
    size: int
    is_file: bool
    """Links, devices and sparse files have no content that can be read as it is."""


def members(stream: Cursor) -> Iterator[Member]:
    """All but folders. After each, the stream stands at its content, which may be left unread."""
    offset, extended, closed = stream.offset, dict[bytes, bytes](), True
    while header := stream.read(_BLOCK):
        if closed := _END.startswith(header):  # Archives that were joined with `cat` go on.
            offset = stream.offset
            continue
        start, kind = stream.offset, header[156:157]
        try:
            size = _size(header)
            if kind not in _EXTENSIONS:
                size = _whole(extended.get(b"size"), 10) or size
            elif size > _MOST_EXTENSION_BYTES:
                raise ValueError
            elif kind == _LONG_NAME:
                extended[b"path"] = content(stream, size).rstrip(b"\0")
            elif kind == _PAX:
                extended.update(_pax_records(content(stream, size)))
        except ValueError as error:
            if len(header) < _BLOCK and start > _BLOCK:
                break
            problem = f"there is no tar header at byte {start - len(header):,}"
            raise _damaged(stream, problem) from error
        stop = start + -(-size // _BLOCK) * _BLOCK
        if kind not in _EXTENSIONS:
            name = (extended.get(b"path") or _name(header)).decode(errors="backslashreplace")
            if kind != _FOLDER and not name.endswith("/"):
                yield Member(name, offset, size, kind in _FILES and not _is_sparse(extended))
            offset, extended = stop, {}
        while stream.offset < stop:
            content(stream, min(stop - stream.offset, 1 << 20))
    if not closed:
        raise _damaged(stream, "the archive is cut short")


def content(stream: Cursor, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise _damaged(stream, "the archive is cut short")
    return data


def _damaged(stream: Cursor, problem: str) -> DataError:
    return DataError(f"read: {stream.file.path}: {problem}. Fetch or write the file again.")


def _size(header: bytes) -> int:
    """Raises ValueError unless the header is whole and its checksum holds."""
    stated = header[148:156]
    if len(header) < _BLOCK or _whole(stated, 8) != sum(header) - sum(stated) + sum(b" " * 8):
        raise ValueError
    if header[124] == 0x80:  # How GNU tar writes 8 GiB and more.
        return int.from_bytes(header[125:136])
    return _whole(header[124:136], 8)


def _whole(digits: bytes | None, base: int) -> int:
    number = int((digits or b"").partition(b"\0")[0].strip() or b"0", base)
    if number < 0:
        raise ValueError
    return number


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each is `length key=value` and a line feed, where the length counts all of that."""
    at = 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at)
        end = at + _whole(data[at:space], 10)
        if end <= space:
            raise ValueError
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        yield key, value
        at = end


def _is_sparse(extended: dict[bytes, bytes]) -> bool:
    return any(key.startswith(b"GNU.sparse") for key in extended)
