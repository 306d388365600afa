"""Decoding the samples of an MDS shard into columns.

Numbers, text and arrays of one shape are cut out for all samples at once.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.errors import FeedlineError, require
from feedline.ext import BadRow, Columns

_ARRAY_TYPES = {
    bits + kind: np.dtype(f"<{letter}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for kind, letter in enumerate("uif" if bits > 8 else "ui")
}
"""The types of arrays, by the byte that stands for each in a sample."""
_NUMBERS = {dtype.name: dtype for dtype in _ARRAY_TYPES.values()} | {"int": np.dtype("<i8")}
_DAMAGE = (ValueError, LookupError, ArithmeticError, RecursionError, struct.error)


class _ColumnBytes(NamedTuple):
    """One column's cells in `data`: cell `first` of the `offsets`, and every `step`th after it."""

    data: Any
    offsets: NDArray[np.int64]
    first: int
    step: int

    @property
    def starts(self) -> NDArray[np.int64]:
        return self.offsets[self.first : -1 : self.step]

    def each(self) -> Iterator[memoryview]:
        stops = self.offsets[self.first + 1 :: self.step].tolist()
        return map(
            memoryview(self.data).cast("B").__getitem__, map(slice, self.starts.tolist(), stops)
        )

    def joined(self) -> pa.Array:
        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        count = len(self.offsets) - 1
        cells = pa.Array.from_buffers(pa.large_binary(), count, buffers)
        return cells.take(np.arange(self.first, count, self.step))


class MdsColumn(NamedTuple):
    name: str
    size: int | None
    """The size of each value, or None if it varies."""
    decode: Callable[[_ColumnBytes], Any]


def column_of(name: str, encoding: str, size: int | None) -> MdsColumn:
    """A column as the index describes it, checked, and with the function that decodes it."""
    kind, *arguments = encoding.split(":")
    fixed = None
    decode: Callable[[_ColumnBytes], Any]
    if not isinstance(name, str):
        raise ValueError(f"a column's name is {name!r:.40}")
    if encoding in _NUMBERS or (kind == "ndarray" and len(arguments) == 2):
        shape = tuple(map(int, arguments[1].split(","))) if arguments else ()
        dtype = _number_type(arguments[0] if arguments else kind)
        fixed, decode = dtype.itemsize * math.prod(shape), partial(_numbers, dtype, shape)
        if min(shape, default=1) < 1:
            raise ValueError(f"column {name!r} has the shape {shape}")
    elif kind == "ndarray" and len(arguments) < 2:
        decode = partial(_each, partial(_array, _number_type(*arguments) if arguments else None))
    elif encoding in _DECODERS:
        decode = _DECODERS[encoding]
    else:
        raise ValueError(f"column {name!r} has the unknown encoding {encoding!r:.60}")
    if (size or None) != fixed:
        raise ValueError(f"column {name!r} is {encoding}, but has the size {size!r:.40}")
    return MdsColumn(name, fixed, decode)


def samples(
    data: Any, edges: NDArray[np.int64], columns: Sequence[MdsColumn], wanted: Sequence[str] | None
) -> Iterator[Columns | BadRow]:
    """Decode the samples between the `edges`. If one is damaged, bisection finds it."""
    try:
        offsets = _offsets(data, edges, columns)
        found = {
            column.name: _decoded(column, _ColumnBytes(data, offsets, number, len(columns) + 1))
            for number, column in enumerate(columns, 1)
            if wanted is None or column.name in wanted
        }
    except _DAMAGE as error:
        if len(edges) == 2:
            yield BadRow(str(error))
        else:
            yield from samples(data, edges[: len(edges) // 2 + 1], columns, wanted)
            yield from samples(data, edges[len(edges) // 2 :], columns, wanted)
    else:
        yield Columns(found)


def _offsets(
    data: Any, edges: NDArray[np.int64], columns: Sequence[MdsColumn]
) -> NDArray[np.int64]:
    """For each sample, where its sizes start and then each of its values; and last their end."""
    varying = [number for number, column in enumerate(columns, 1) if column.size is None]
    lengths, head = edges[1:] - edges[:-1], 4 * len(varying)
    if lengths.min() < head:
        raise ValueError("the sample is too short for its sizes")
    steps = np.empty(1 + len(lengths) * (len(columns) + 1), np.int64)
    steps[0], sizes = edges[0], steps[1:].reshape(len(lengths), -1)
    sizes[:] = [head, *(column.size or 0 for column in columns)]
    if varying:
        heads = np.frombuffer(data, np.uint8)[edges[:-1, None] + np.arange(head)]
        sizes[:, varying] = heads.view("<u4")
    offsets = steps.cumsum()
    if (offsets[:: len(columns) + 1] != edges).any():
        raise ValueError("the sizes of the sample's values do not add up to its own")
    return offsets


def _decoded(column: MdsColumn, values: _ColumnBytes) -> Any:
    try:
        return column.decode(values)
    except FeedlineError:
        raise
    except _DAMAGE as error:
        raise ValueError(f"column {column.name!r} cannot be decoded ({error})") from error


def _number_type(name: str) -> np.dtype[Any]:
    if name not in _NUMBERS:
        raise ValueError(f"arrays cannot have the type {name!r:.40}")
    return _NUMBERS[name]


def _numbers(dtype: np.dtype[Any], shape: tuple[int, ...], values: _ColumnBytes) -> NDArray[Any]:
    size = dtype.itemsize * math.prod(shape)
    from_each_byte = np.ndarray(len(values.data) - size + 1, f"V{size}", values.data, strides=1)
    numbers: NDArray[Any] = from_each_byte[values.starts].view(dtype).reshape(-1, *shape)
    return numbers


def _each(decode: Callable[[memoryview], Any], values: _ColumnBytes) -> list[Any]:
    return list(map(decode, values.each()))


def _array(dtype: np.dtype[Any] | None, data: memoryview) -> NDArray[Any]:
    """Decode an `ndarray` of any shape.

    It has a byte for its type unless the index states that, a byte with `4 * axes + k`, the length
    of each axis in `2**k` bytes, and then the values.
    """
    at = int(dtype is None)
    axes, width = divmod(data[at], 4)
    shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, at + 1)
    kind = _ARRAY_TYPES[data[0]] if dtype is None else dtype
    # NumPy's own copy gives up the GIL, and getting that back takes far longer than the copy.
    return np.frombuffer(bytearray(data[at + 1 + (axes << width) :]), kind).reshape(shape)


def _pixels(data: memoryview) -> Any:
    width, height, length = struct.unpack_from("<3I", data)
    end = 12 + length
    if width * height > 8 * len(data):
        raise ValueError(f"{len(data):,} bytes cannot be {width:,} by {height:,} pixels")
    image = require("PIL.Image", extra="images", purpose='The "pil" encoding of MDS')
    return image.frombytes(str(data[12:end], "ascii"), (width, height), bytes(data[end:]))


def _listed(skipped: int, decode: Callable[[memoryview], Any], data: memoryview) -> list[Any]:
    """Decode a list. After `skipped` bytes it has a count, that many sizes, and the items."""
    (count,) = struct.unpack_from("<I", data, skipped)
    sizes = np.frombuffer(data, "<u4", count, skipped + 4).tolist()
    edges = list(accumulate(sizes, initial=skipped + 4 + 4 * count))
    if edges[-1] != len(data):
        raise ValueError("the sizes of its items do not add up to its own")
    return [decode(data[start:stop]) for start, stop in pairwise(edges)]


def _text(values: _ColumnBytes) -> pa.Array:
    return values.joined().cast(pa.large_string())


def _from_text(convert: Callable[[str], Any], values: _ColumnBytes) -> list[Any]:
    return list(map(convert, _text(values).to_pylist()))


_DECODERS: dict[str, Callable[[_ColumnBytes], Any]] = {
    # Images are left to `decode_image`. A pickle is never loaded, since that runs its code.
    # Unlike values in an Arrow array, `bytes` are not copied again on their way to a batch.
    **dict.fromkeys(["bytes", "jpeg", "png", "pkl"], partial(_each, bytes)),
    "str": _text,
    "str_int": partial(_from_text, int),
    "str_float": partial(_from_text, float),
    "str_decimal": partial(_from_text, Decimal),
    "json": partial(_from_text, json.loads),
    "pil": partial(_each, _pixels),
    "list[pil]": partial(_each, partial(_listed, 4, _pixels)),
    **dict.fromkeys(["list[jpeg]", "list[png]"], partial(_each, partial(_listed, 4, bytes))),
    **dict.fromkeys(["jpeg_array", "jpegarray"], partial(_each, partial(_listed, 0, bytes))),
}
