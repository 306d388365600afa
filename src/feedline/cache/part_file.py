"""One part of a cache: Arrow IPC streams end to end, uncompressed so that they can be mapped.

Rows whose columns have the same types form a segment, so that no value is retyped to suit its
neighbors. The first stream says for each row which segment holds it, and keeps the words of its
origin that key its random numbers. Each further stream is a segment.

Python objects are pickled, but held to a list of plain data types. So reading a cache runs no code
that came with it, and does not need the classes of the program that wrote it.
"""

import importlib
import io
import json
import pickle
import re
import zoneinfo
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.cache.journal import SavedPart
from feedline.data import column
from feedline.data.block import SPARSE, Block, Columns, filled_cells
from feedline.data.column import ABSENT, Column
from feedline.data.refs import RowRefs
from feedline.data.schema import Projection
from feedline.data.stored_array import StoredArray, StoredFile
from feedline.errors import DataError
from feedline.order.hashing import Hashes
from feedline.order.indices import Indices, by_key, is_run
from feedline.sources.objects.values import is_a

_STORED_AS = b"feedline"
_ALIGNMENT = 64
_FEW_ROWS = 8
_LARGE_ARRAY, _LARGE_BYTES = 32 << 10, 8 << 10
"""Cells of this size on average are read from the file, and not through its mapping."""
_SPARSITY = 64
"""A key is rare if fewer than one row in this many has it.

If a part has this many rare keys, they are not stored as columns.
"""
_PICKLE_PROTOCOL = 5
_NUMPY_CORE = "numpy.core." if np.__version__.startswith("1.") else "numpy._core."
"""NumPy 2 renamed it, and a cache may have been written under the other."""
_ALLOWED = {
    "builtins": {"complex", "range", "slice"},
    "collections": {"Counter", "OrderedDict", "deque"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "pandas._libs.tslibs.timedeltas": {"_timedelta_unpickle"},
    "pandas._libs.tslibs.timestamps": {"_unpickle_timestamp"},
    "pathlib": {"Path", "PosixPath", "PurePosixPath", "PureWindowsPath", "WindowsPath"},
    "uuid": {"UUID"},
    "zoneinfo": {"ZoneInfo"},
    "feedline": {"_image", "_tensor"},
}


def write_part(
    pass_seed: int, folders: Mapping[int, int], rows: RowRefs, file: IO[bytes]
) -> list[int]:
    """Write the rows, and return the offset at which each stream ends.

    `pass_seed` is that of the pass which made the rows. `folders` numbers the folder of each file.
    """
    layouts: list[object] = []
    segments: list[list[Block]] = []
    lengths: list[int] = []
    words = np.empty((len(rows), 4), np.uint64)
    segment, within = np.empty((2, len(rows)), np.int64)
    for block, places in rows.taken():
        if block.layout not in layouts:
            layouts.append(block.layout)
            segments.append([])
            lengths.append(0)
        number = layouts.index(block.layout)
        segments[number].append(block)
        words[places] = block.origins.words
        segment[places], within[places] = number, lengths[number] + np.arange(len(block))
        lengths[number] += len(block)

    numbers, _, keys, draws = words.T
    files, which = np.unique(numbers, return_inverse=True)
    folder = np.array([folders.get(number, 0) for number in files.tolist()], np.uint32)[which]
    index = {"key": keys, "draw": draws ^ np.uint64(pass_seed), "folder": folder}
    if len(segments) > 1 or not is_run(within):
        index |= {"segment": segment.astype(np.uint32), "within": within.astype(np.uint32)}
    stored = [_stored_columns(Block.concat(blocks)) for blocks in segments]
    _to_arrow_where_exact(stored)
    ends = []
    for batch in chain([pa.record_batch(index)], map(_encoded, stored)):
        with pa.ipc.new_stream(file, batch.schema) as writer:
            writer.write_batch(batch)
        file.write(bytes(-file.tell() % _ALIGNMENT))
        ends.append(file.tell())
    return ends


def _stored_columns(block: Block) -> dict[str, Column]:
    """Keys that few rows have stay with their rows, since a column has a cell for every row."""
    filled = filled_cells(block.columns_with({}))
    rare = {name for name, cells in filled.items() if len(cells) * _SPARSITY < len(block)}
    if len(rare) < _SPARSITY:
        stored = dict(block.columns)
    else:
        stored = {name: block.get(name) for name in block.names if name not in rare}
        stored |= block.only(rare).columns_with({})
    if block.uniform or (keys := block.row_keys()) == Block(stored, block.origins).row_keys():
        return stored
    # Rows have their keys in orders of their own, so each lists all of its keys.
    own = stored.pop(SPARSE, None) or [{}] * len(block)
    listed = [dict.fromkeys(names) | cells for names, cells in zip(keys, own, strict=True)]
    return {SPARSE: listed, **stored}


def _encoded(columns: Mapping[str, Column]) -> pa.RecordBatch:
    fields, arrays = [], []
    for name, values in columns.items():
        try:
            array, how = _encoded_column(values)
        except _UnsupportedError as error:
            where = "a row" if name == SPARSE else f"column {name!r}"
            raise DataError(
                f"cache: {where} holds a {error}, which a cache cannot store. Turn it "
                "into arrays or plain Python values first, or make it after the cache."
            ) from error
        fields.append(pa.field(name, array.type, metadata=how and {_STORED_AS: json.dumps(how)}))
        arrays.append(array)
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def _encoded_column(values: Column) -> tuple[pa.Array, Any]:
    """An Arrow array, and how to get the column back from it if that is not the column itself."""
    if isinstance(values, pa.Array):
        return values, None
    if isinstance(values, np.ndarray) and values.size and column.dense(values) is not None:
        flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        each_row = pa.binary(len(flat) // len(values))
        array = pa.Array.from_buffers(each_row, len(values), [None, pa.py_buffer(flat)])
        return array, [values.dtype.str, values.shape[1:]]
    if isinstance(values, list) and _differ_only_in_shape(values):
        shapes = column.to_arrow(np.array([cell.shape for cell in values], np.int64))
        data = pa.array([cell.tobytes() for cell in values], pa.large_binary())
        arrays = pa.StructArray.from_arrays([shapes, data], ["shape", "data"])
        return arrays, {"dtype": values[0].dtype.str}
    pickled = [None if cell is ABSENT else _pickled(cell) for cell in column.cells(values)]
    return pa.array(pickled, pa.large_binary()), "objects"


def _differ_only_in_shape(cells: list[Any]) -> bool:
    """Whether they are arrays as images are. Unlike pickles, those can be read in part."""
    if set(map(type, cells)) != {np.ndarray}:
        return False
    (dtype, ndim), *others = {(cell.dtype, cell.ndim) for cell in cells}
    return not others and ndim > 0 and dtype.kind in "biufc"


def _to_arrow_where_exact(segments: list[dict[str, Column]]) -> None:
    """Bytes and lists of integers, such as a function's token ids, are far faster read so.

    All rows of the part decide, since which of them share a segment depends on the blocks.
    """
    for name in segments[0]:
        columns = [segment.get(name, [ABSENT]) for segment in segments]
        objects = {n: values for n, values in enumerate(columns) if isinstance(values, list)}
        # Arrow arrays of other types may be objects where they have other neighbors.
        others = (values for values in columns if not isinstance(values, list))
        if not all(isinstance(each, pa.Array) and column.is_list(each.type) for each in others):
            continue
        if (array := _exactly_in_arrow(list(chain.from_iterable(objects.values())))) is not None:
            for number, cells in objects.items():
                segments[number][name], array = array[: len(cells)], array[len(cells) :]


def _exactly_in_arrow(cells: list[Any]) -> "pa.Array | None":
    kinds = set(map(type, cells))
    if kinds == {bytes}:
        return pa.array(cells, pa.large_binary())
    if kinds == {list} and set(map(type, chain.from_iterable(cells))) == {int}:
        try:
            return pa.array(cells, pa.large_list(pa.int64()))
        except OverflowError:
            pass
    return None


class _MappedFile:
    """A part's file, and the address to which it is mapped."""

    def __init__(self, path: Path, address: int) -> None:
        self._path, self._address = path, address

    @cached_property
    def file(self) -> StoredFile:
        return StoredFile(str(self._path))

    def offset_of(self, buffer: pa.Buffer) -> int:
        return int(buffer.address - self._address)


class _ArrayColumn:
    """A stored column of arrays that differ in shape."""

    def __init__(self, array: pa.StructArray, dtype: str, mapping: _MappedFile) -> None:
        shapes, data = array.flatten()
        _, starts, self._data = data.buffers()
        self._shapes = shapes.values.to_numpy().reshape(len(array), -1)
        self._starts, self._dtype = np.frombuffer(starts, np.int64), np.dtype(dtype)
        self.unmapped_bytes = self._data.size * (self._data.size >= _LARGE_ARRAY * len(array))
        self._file = mapping.file if self.unmapped_bytes else None
        self._offset = mapping.offset_of(self._data)

    def take(self, index: Indices, lazily: bool) -> Column:
        cells = [(self._starts.item(row), self._shapes[row].tolist()) for row in index.tolist()]
        if self._file is None:
            return [np.ndarray(shape, self._dtype, self._data, at).copy() for at, shape in cells]
        stored = [
            StoredArray(self._file, self._offset + at, tuple(shape), self._dtype)
            for at, shape in cells
        ]
        return stored if lazily else [each[:] for each in stored]


class _LongBytesColumn:
    """A stored column of long bytes, such as JPEGs."""

    def __init__(self, array: pa.LargeBinaryArray, mapping: _MappedFile) -> None:
        _, edges, data = array.buffers()
        self._edges, self.unmapped_bytes = np.frombuffer(edges, np.int64), data.size
        self._file, self._offset = mapping.file, mapping.offset_of(data)

    @staticmethod
    def fits(array: pa.Array) -> bool:
        is_bytes = array.type == pa.large_binary() and not array.null_count
        return bool(is_bytes and array.nbytes > _LARGE_BYTES * len(array))

    def take(self, index: Indices, lazily: bool) -> Column:
        spans = (self._edges[row : row + 2].tolist() for row in index.tolist())
        files = [self._file.read(self._offset + a, b - a).tobytes() for a, b in spans]
        return files if lazily else pa.array(files, pa.large_binary())


def _decoded(how: Any, array: pa.Array, index: Indices, lazily: bool) -> Column:
    if how is None:
        return _taken(array, index)
    if how == "objects":
        cells = _taken(array, index).to_pylist()
        return [ABSENT if cell is None else unpickled(cell) for cell in cells]
    raw = np.frombuffer(array.buffers()[1], np.uint8, len(array) * array.type.byte_width)
    return raw.view(how[0]).reshape(len(array), *how[1])[index]


def _taken(data: Any, index: Indices) -> Any:
    if len(index) == 1 or is_run(index):
        return data.slice(index.item(0), len(index))
    return column.arrow_take(data, index)


class _StoredSegment:
    """Reads rows of one segment. A shuffle asks for few at a time, so it prepares what it can."""

    def __init__(self, batch: pa.RecordBatch, projection: Projection, mapping: _MappedFile) -> None:
        if projection is not None:
            batch = batch.select([n for n in batch.schema.names if n in projection or n == SPARSE])
        self._batch, self.layout = batch, batch.schema.serialize().to_pybytes()
        self._readers: dict[str, Callable[[Indices, bool], Column]] = {}
        self.mapped_bytes = batch.get_total_buffer_size()
        fields, long = list(batch.schema), list(map(_LongBytesColumn.fits, batch.columns))
        if not any(long) and not any(field.metadata for field in fields):
            return
        self.layout += bytes(long)
        for field, array, is_long in zip(fields, batch.columns, long, strict=True):
            how = json.loads((field.metadata or {}).get(_STORED_AS, b"null"))
            cells: _ArrayColumn | _LongBytesColumn
            if isinstance(how, dict):
                cells = _ArrayColumn(array, how["dtype"], mapping)
            elif how is None and is_long:
                cells = _LongBytesColumn(array, mapping)
            else:
                self._readers[field.name] = partial(_decoded, how, array)
                continue
            self._readers[field.name] = cells.take
            self.mapped_bytes -= cells.unmapped_bytes

    def take(self, index: Indices, lazy: frozenset[str]) -> Columns:
        if self._readers or not self._batch.num_columns:
            return {name: read(index, name in lazy) for name, read in self._readers.items()}
        return _taken(self._batch, index)


class SegmentRows(NamedTuple):
    """Rows of one segment."""

    layout: bytes
    """It is equal for segments that have the same columns, of the same types."""
    data: Columns
    places: Indices


class PartFile:
    """Reads one part. The file stays mapped for as long as rows point to it."""

    def __init__(self, folder: Path, part: SavedPart, projection: Projection) -> None:
        self._path, self._part = folder / part.name, part
        try:
            address, (index, *segments) = self._map()
            self._words = {name: index[name].to_numpy() for name in index.schema.names}
            mapping = _MappedFile(self._path, address)
            self._segments = [_StoredSegment(batch, projection, mapping) for batch in segments]
        except (OSError, ValueError, StopIteration, pa.ArrowException) as error:
            raise self._damaged(error) from error
        self.mapped_bytes = index.nbytes + sum(each.mapped_bytes for each in self._segments)
        """The most that taking its rows brings into memory, for as long as it is mapped."""

    def words(self, index: Indices) -> tuple[Hashes, Hashes, Hashes]:
        """Each row's folder, its key, and the word that gives its draws with the pass's seed."""
        words = self._words
        return words["folder"][index], words["key"][index], words["draw"][index]

    def take(self, index: Indices, places: Indices, lazy: frozenset[str]) -> list[SegmentRows]:
        """Large arrays in the columns `lazy` come as `StoredArray`s."""
        numbers, within = self._words.get("segment"), index
        if numbers is not None:
            numbers, within = numbers[index], self._words["within"][index].astype(np.int64)
        if len(index) <= _FEW_ROWS:  # Arrow's `take` gives up the GIL, and a slice does not.
            each_row = enumerate([0] * len(index) if numbers is None else numbers.tolist())
            chosen: list[tuple[int, Any]] = [(number, slice(n, n + 1)) for n, number in each_row]
        else:
            chosen = [(0, slice(None))] if numbers is None else by_key(numbers.astype(np.int64))
        groups = [(self._segments[number], within[own], places[own]) for number, own in chosen]
        try:
            return [
                SegmentRows(each.layout, each.take(rows, lazy), own) for each, rows, own in groups
            ]
        except (pickle.UnpicklingError, EOFError, ValueError, TypeError) as error:
            raise self._damaged(error) from error

    def _map(self) -> tuple[int, list[pa.RecordBatch]]:
        with pa.memory_map(str(self._path)) as file:
            whole = file.read_buffer()
        if whole.size != self._part.size:
            raise ValueError(f"it has {whole.size:,} bytes, and had {self._part.size:,}")
        edges = pairwise([0, *self._part.details])
        batches = [pa.ipc.open_stream(whole[start:stop]).read_next_batch() for start, stop in edges]
        for batch in batches:
            batch.validate()
        return whole.address, batches

    def _damaged(self, error: Exception) -> DataError:
        return DataError(
            f"cache: {self._path} cannot be read ({str(error).strip()}). Delete that file and call "
            "cache again, which writes what is missing."
        )


class _UnsupportedError(Exception):
    """Its text is the name of the type."""


def _pickled(value: Any) -> bytes:
    sink = io.BytesIO()
    try:
        _Pickler(sink, _PICKLE_PROTOCOL).dump(value)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise _UnsupportedError(type(value).__name__) from error
    return sink.getvalue()


def unpickled(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def _is_allowed(module: str, name: str) -> bool:
    module = "feedline" if module.startswith("feedline.") else module.removesuffix("._local")
    return name in _ALLOWED.get(module.replace("numpy.core.", "numpy._core."), ())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, zoneinfo.ZoneInfo):
            return zoneinfo.ZoneInfo, (value.key,)
        if is_a(value, "torch", "Tensor"):
            torch = importlib.import_module("torch")
            flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return _tensor, (flat, str(value.dtype).removeprefix("torch."), tuple(value.shape))
        if is_a(value, "PIL", "Image"):
            palette = value.getpalette(None)
            palette = palette and (palette, value.palette.mode)
            return _image, (value.mode, value.size, value.tobytes(), palette)
        named = callable(value) and hasattr(value, "__qualname__")
        if named and not _is_allowed(str(value.__module__), value.__qualname__):
            raise _UnsupportedError(f"{value.__module__}.{value.__qualname__}")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _is_allowed(module, name):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no cache holds")
        module = re.sub(r"^numpy\._?core\.", _NUMPY_CORE, module)
        return super().find_class(__name__ if module.startswith("feedline") else module, name)


# Caches name these two functions, so they cannot be renamed. The module that they name is ignored.


def _tensor(flat: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    torch = importlib.import_module("torch")
    if not flat.size:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.from_numpy(flat).view(getattr(torch, dtype)).reshape(shape)


def _image(mode: str, size: tuple[int, int], pixels: bytes, palette: Any) -> Any:
    image = importlib.import_module("PIL.Image").frombytes(mode, size, pixels)
    if palette:
        image.putpalette(*palette)
    return image
