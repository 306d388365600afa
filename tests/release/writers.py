"""Writers whose bytes depend on no library's version, since the sizes of files shape the order."""

import io
import struct
import tarfile
import zipfile
import zlib
from typing import NamedTuple

import numpy as np


def gzipped(data):
    """A gzip stream of stored blocks."""
    parts, view = [b"\x1f\x8b\x08\0\0\0\0\0\0\xff"], memoryview(data)
    for at in range(0, len(data), 0xFFFF):
        block, last = view[at : at + 0xFFFF], at + 0xFFFF >= len(data)
        parts += [struct.pack("<BHH", last, len(block), len(block) ^ 0xFFFF), block]
    return b"".join([*parts, struct.pack("<II", zlib.crc32(data), len(data))])


def zstd(data):
    """A Zstandard frame of raw blocks."""
    parts = [b"\x28\xb5\x2f\xfd\0\x38"]
    for at in range(0, len(data), 1 << 16):
        block, last = data[at : at + (1 << 16)], at + (1 << 16) >= len(data)
        parts += [(len(block) << 3 | last).to_bytes(3, "little"), block]
    return b"".join(parts)


def tarred(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return sink.getvalue()


def zipped(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, data in members:
            archive.writestr(zipfile.ZipInfo(name), data)
    return sink.getvalue()


def ppm(width, height, blue):
    """An image in which red is the column and green the row."""
    pixels = bytes(value for y in range(height) for x in range(width) for value in (x, y, blue))
    return b"P6 %d %d 255\n" % (width, height) + pixels


def wav(samples, rate=8000):
    data = np.asarray(samples, "<i2").tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
    body = b"WAVE" + form + struct.pack("<4sI", b"data", len(data)) + data
    return struct.pack("<4sI", b"RIFF", len(body)) + body


class Text(NamedTuple):
    """A Parquet column in which every row has the same string."""

    length: int
    dictionary: bool = False
    bounds: bool = True
    """Whether the statistics of a dictionary have a minimum and a maximum."""


def parquet(groups, text=None):
    """A file without compression. Each of the `groups` is a range, for the column `id`."""
    body, described = [b"PAR1"], []
    at = 4
    for ids in groups:
        chunks, start = [], at
        for pages, details in _columns(ids, text):
            size = sum(map(len, pages))
            details |= {4: 0, 5: _Long(len(ids)), 6: _Long(size), 7: _Long(size), 9: _Long(at)}
            if len(pages) > 1:
                details |= {9: _Long(at + len(pages[0])), 11: _Long(at)}
            chunks.append({2: _Long(0), 3: details})
            body += pages
            at += size
        described.append({1: chunks, 2: _Long(at - start), 3: _Long(len(ids))})
    fields = [{1: 2, 3: 0, 4: b"id"}, *([{1: 6, 3: 0, 4: b"text", 6: 0}] if text else [])]
    schema = [{4: b"schema", 5: len(fields)}, *fields]
    rows, orders = _Long(sum(map(len, groups))), [{1: {}}] * len(fields)
    footer = _thrift({1: 1, 2: schema, 3: rows, 4: described, 6: b"by hand", 7: orders})
    return b"".join([*body, footer, struct.pack("<I", len(footer)), b"PAR1"])


def _columns(ids, text):
    numbers = np.arange(ids.start, ids.stop, dtype="<i8").tobytes()
    yield [_data_page(numbers, len(ids), 0)], {1: 2, 2: [0], 3: [b"id"]}
    if text is None:
        return
    value = b"x" * text.length
    cell = struct.pack("<I", text.length) + value
    if not text.dictionary:
        yield [_data_page(cell * len(ids), len(ids), 0)], {1: 6, 2: [0], 3: [b"text"]}
        return
    dictionary = _thrift({1: 2, 2: len(cell), 3: len(cell), 7: {1: 1, 2: 0}}) + cell
    run = _data_page(b"\1" + _varint(len(ids) << 1) + b"\0", len(ids), 8)
    statistics = {3: _Long(0)} | ({5: value, 6: value} if text.bounds else {})
    yield [dictionary, run], {1: 6, 2: [0, 8], 3: [b"text"], 12: statistics}


def _data_page(data, rows, encoding):
    return _thrift({1: 0, 2: len(data), 3: len(data), 5: {1: rows, 2: encoding, 3: 3, 4: 3}}) + data


class _Long(int):
    pass


_THRIFT_TYPES = {int: 5, _Long: 6, bytes: 8, list: 9, dict: 12}


def _thrift(value):
    """Thrift's compact protocol. A struct is a dict by field number."""
    if isinstance(value, int):
        return _varint(value << 1)
    if isinstance(value, bytes):
        return _varint(len(value)) + value
    if isinstance(value, list):
        kind, size = _THRIFT_TYPES[type(value[0])], len(value)
        head = bytes([size << 4 | kind]) if size < 15 else bytes([0xF0 | kind]) + _varint(size)
        return head + b"".join(map(_thrift, value))
    parts, last = [], 0
    for number, field in sorted(value.items()):
        parts += [bytes([number - last << 4 | _THRIFT_TYPES[type(field)]]), _thrift(field)]
        last = number
    return b"".join([*parts, b"\0"])


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
