"""Zip archives, whose members are streamed and never extracted.

An archive of data files is read as a folder, through the store `Zipped`. An archive of media is the
table `ZipMembers`, with a row for each member: its `path`, `folder` and `bytes`.
"""

import bz2
import io
import re
import struct
import zipfile
import zlib
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from feedline.errors import DataError
from feedline.io.formats.base import TableFormat, TableLayout
from feedline.io.formats.cursor import ByteCursor
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import ChunkStream, File, SeekableFile
from feedline.io.stores.patterns import is_ignored_member
from feedline.io.stores.remote import PrefetchedFile
from feedline.order.spec import OrderSpec

_SCHEMA = pa.schema(
    {"path": pa.large_string(), "folder": pa.large_string(), "bytes": pa.large_binary()}
)
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END = struct.Struct("<10xHIIH")
_END64 = struct.Struct("<32xQQQ20x")
"""The zip64 end record, with the locator that follows it."""
_MOST_TAIL_BYTES = _END64.size + _END.size + (1 << 16)
_RATIOS = {zipfile.ZIP_STORED: (1, 1), zipfile.ZIP_DEFLATED: (0, 1032)}
"""The least and the most bytes that a stored one can stand for."""
_HEADER_SLACK = 1 << 10
_STEP_BYTES = 256 << 10
_MOST_INFLATED_TABLE = 128 << 20
_ENCRYPTED, _UTF8_NAME = 1, 1 << 11


class ZipMember(NamedTuple):
    name: str
    offset: int
    stored: int
    size: int
    method: int
    crc: int

    @property
    def stop(self) -> int:
        """About where it ends. Only its own header tells exactly."""
        return self.offset + len(self.name) + self.stored + _HEADER_SLACK


@lru_cache(maxsize=1)  # Choosing the format and laying the archive out both need it.
def list_members(archive: File) -> list[ZipMember]:
    """The files in the archive, in the order in which they are stored."""
    try:
        with zipfile.ZipFile(file := _WithTail(archive)) as opened:
            entries = sorted(opened.infolist(), key=lambda entry: entry.header_offset)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise DataError(
            f"read: {archive.path}: it is cut short, or is no zip archive ({error})."
        ) from error
    if any(entry.flag_bits & _ENCRYPTED for entry in entries):
        raise DataError(f"read: {archive.path} is encrypted. Unzip it, and read the folder.")
    if problem := _problem(archive, entries, file.tail):
        raise DataError(
            f"read: {archive.path}: it is cut short or damaged: {problem}. Fetch the archive again."
        )
    return [
        ZipMember(name, e.header_offset, e.compress_size, e.file_size, e.compress_type, e.CRC)
        for e in entries
        if not (name := _name(e)).endswith("/") and not is_ignored_member(name)
    ]


class _WithTail(SeekableFile):
    """The end of an archive is read in several small pieces, for which one request will do."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._tail_at = max(0, file.size - _MOST_TAIL_BYTES)
        self.tail = file.read(self._tail_at, file.size)

    def _between(self, start: int, stop: int) -> bytes:
        if start < self._tail_at:
            return super()._between(start, stop)
        return self.tail[start - self._tail_at : stop - self._tail_at]


def _problem(archive: File, entries: list[zipfile.ZipInfo], tail: bytes) -> str | None:
    """Find damage that `zipfile` overlooks in a directory, and that loses or invents members."""
    at = tail.rfind(b"PK\x05\x06", 0, len(tail) - _END.size + 4)
    count, size, offset, _ = _END.unpack_from(tail, at)
    if at >= _END64.size and tail.startswith(b"PK\x06\x06", at - _END64.size):
        count, size, offset = _END64.unpack_from(tail, at := at - _END64.size)
    # Writers that lack zip64 let counts and offsets wrap around, or stop counting.
    if (len(entries) - count) % (1 << 16) and not count == 0xFFFF < len(entries):
        return f"its directory lists {len(entries):,} of {count:,} members"
    directory = archive.size - len(tail) + at - size
    # Only a program that extracts the archive may come before it. Otherwise this is the directory
    # of a member that is itself an archive, or of the last of several that were joined.
    if (directory - offset) % (1 << 32) and archive.read(0, 4) == b"PK\x03\x04":
        return f"its directory is at byte {directory:,}, and should be at {offset:,}"
    for entry in entries:
        stored, size, name = entry.compress_size, entry.file_size, entry.orig_filename
        if "\0" in name or (not name and size):
            return f"a member has the name {name!r:.80}"
        if name.endswith("/"):
            continue
        if entry.header_offset < 0 or entry.header_offset + stored > archive.size:
            return f"{name!r:.80} does not lie within it"
        least, most = _RATIOS.get(entry.compress_type, (0, size))
        # An empty member is never read, so its checksum is compared here.
        if not least * stored <= size <= most * stored or (not size and entry.CRC):
            return f"{name!r:.80} is said to hold {size:,} bytes in {stored:,}"
    return None


def _name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename.replace("\\", "/")
    try:  # macOS writes UTF-8 without saying so.
        return name if entry.flag_bits & _UTF8_NAME else name.encode("cp437").decode()
    except UnicodeError:
        return name


def _content(archive: File, member: ZipMember, stream: ByteCursor) -> Generator[bytes]:
    """Yield a member's bytes, never more than stated, from a stream that stands at its header."""
    where = f"read: {archive.path}/{member.name}"
    left, size, crc = member.stored, 0, 0
    inflater = _inflater(member, where)
    name, extra = _header_rest(stream.read(_LOCAL_HEADER.size), where)
    _check_name(stream.read(name + extra)[:name], member, where)
    while size <= member.size:
        hungry = inflater is None or inflater.needs_input
        data = stream.read(min(left, _STEP_BYTES)) if hungry else b""
        if (hungry and not data) or (inflater is not None and inflater.eof):
            break
        left -= len(data)
        try:
            data = data if inflater is None else inflater.decompress(data, _STEP_BYTES)
        except Exception as error:  # Each codec has error classes of its own.
            raise DataError(
                f"{where}: it is damaged ({error}). Fetch the archive again."
            ) from error
        size, crc = size + len(data), zlib.crc32(data, crc)
        if size < member.size or (size, crc) == (member.size, member.crc):
            yield data
    if (size, crc) != (member.size, member.crc):
        raise DataError(f"{where}: its size or checksum is wrong. Fetch the archive again.")


def _header_rest(header: bytes, where: str) -> tuple[int, int]:
    """The lengths of the name and of the extra fields, which follow it."""
    magic, name, extra = _LOCAL_HEADER.unpack_from(header.ljust(_LOCAL_HEADER.size))
    if magic != b"PK\x03\x04":
        raise DataError(f"{where}: its header is damaged. Fetch the archive again.")
    return name, extra


def _check_name(own: bytes, member: ZipMember, where: str) -> None:
    """Compare the directory's name with that in the member's header, as no checksum covers it."""
    if own.replace(b"\\", b"/") == member.name.encode():
        return
    # One that is not ASCII may be in another encoding there, or have stand-ins for some letters.
    if member.name.isascii() or not re.search(rb"[?_#\x80-\xff]", own):
        raise DataError(
            f"{where}: it is damaged, as its own header calls it "
            f"{own.decode(errors='replace')!r:.80}. Fetch the archive again."
        )


def _inflater(member: ZipMember, where: str) -> Any:
    from isal import igzip_lib

    if member.method == zipfile.ZIP_STORED:
        return None
    if member.method == zipfile.ZIP_DEFLATED:
        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_DEFLATE)
    if member.method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor()
    raise DataError(
        f"{where}: it is compressed by zip method {member.method}, which is neither deflate nor "
        "bzip2. Unzip the archive, and read the folder."
    )


@dataclass(frozen=True)
class Zipped:
    """The store of one member."""

    archive: File
    member: ZipMember

    @property
    def remote(self) -> bool:
        return self.archive.store.remote

    @property
    def context(self) -> StorageContext:
        return self.archive.store.context

    @property
    def compressed(self) -> bool:
        """Whether it can be entered at its start only."""
        return self.member.method != zipfile.ZIP_STORED

    def as_file(self) -> File:
        archive, member = self.archive, self.member
        name = member.name.rpartition("/")[2]
        return File(self, f"{archive.path}/{member.name}", name, member.size, archive.version)

    def beside(self, file: File, suffix: str) -> File | None:
        name = self.member.name + suffix
        found = (member for member in list_members(self.archive) if member.name == name)
        return next((Zipped(self.archive, member).as_file() for member in found), None)

    def read(self, file: File, start: int, stop: int) -> bytes:
        if self.compressed:
            return _inflated(file)[start:stop]
        first = self.first_byte(file)
        return self.archive.read(first + start, first + stop)

    def stream(self, file: File, start: int, stop: int) -> io.RawIOBase:
        member = self.member
        if start and not self.compressed:
            first = self.first_byte(file)
            source = self.archive.stream(first + start, first + stop)
            steps = range(start, member.size, _STEP_BYTES)
            return ChunkStream(source.read(min(_STEP_BYTES, member.size - at)) for at in steps)
        cursor = ByteCursor.at(
            self.archive, member.offset, member.stop - max(0, member.stored - stop)
        )
        return ChunkStream(_content(self.archive, member, cursor), start)

    def table_source(
        self, file: File, ranges: list[tuple[int, int]], *, at_once: bool = False
    ) -> pa.NativeFile:
        if self.compressed:
            return pa.BufferReader(_inflated(file))
        if at_once and self.remote:
            return pa.PythonFile(PrefetchedFile(file, ranges, at_once=True), "r")
        return pa.PythonFile(SeekableFile(file), "r")

    def check_unchanged(self, file: File) -> None:
        self.archive.store.check_unchanged(self.archive)

    def first_byte(self, file: File) -> int:
        """Where the member's content starts in the archive."""
        member, where = self.member, f"read: {file.path}"
        end = member.offset + _LOCAL_HEADER.size
        header = self.archive.read(member.offset, end + len(member.name.encode()) + 1)
        name, extra = _header_rest(header, where)
        _check_name(header[_LOCAL_HEADER.size :][:name], member, where)
        return end + name + extra


@lru_cache(maxsize=2)
def _inflated(file: File) -> bytes:
    """A whole compressed member. Tables are read from their end, which it allows in memory only."""
    if file.size > _MOST_INFLATED_TABLE:
        raise DataError(
            f"read: {file.path}: a table of over {_MOST_INFLATED_TABLE >> 20} MiB cannot be read "
            "while it is compressed. Unzip the archive, or write it with zip -0."
        )
    return file.stream().read()


class ZipMembers(TableFormat):
    """A table with a row for each member. A fragment is a run of members."""

    def layout(self, file: File, order: OrderSpec) -> TableLayout:
        fragments: list[list[ZipMember]] = []
        nbytes: list[int] = []
        for member in list_members(file):
            if not fragments or nbytes[-1] >= order.zip_fragment_bytes:
                fragments.append([])
                nbytes.append(0)
            fragments[-1].append(member)
            nbytes[-1] += member.size + order.zip_row_overhead
        return TableLayout(
            _SCHEMA, list(map(len, fragments)), nbytes, max(nbytes, default=0), fragments
        )

    def batches(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        members: list[ZipMember] = layout.details[fragment]
        cells: dict[str, list[str] | list[bytes]] = {
            "path": [member.name for member in members],
            "folder": [member.name.rpartition("/")[0].rpartition("/")[2] for member in members],
        }
        if "bytes" in columns:
            cells["bytes"] = list(self._contents(file, members))
        yield pa.record_batch(
            {name: pa.array(cells[name], _SCHEMA.field(name).type) for name in columns}
        )

    def _contents(self, file: File, members: list[ZipMember]) -> Iterator[bytes]:
        limit = self.options.max_record_bytes
        stream = ByteCursor.at(file, members[0].offset, members[-1].stop)
        for member in members:
            if member.size > limit:
                raise DataError(
                    f"read: {file.path}/{member.name}: it has {member.size:,} bytes, which is over "
                    f"max_record_bytes={limit:,}. Raise that limit, if it is meant to be so large."
                )
            stream.skip_to(member.offset, members[-1].stop)
            yield b"".join(_content(file, member, stream))
