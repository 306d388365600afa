"""One part of a cache: Arrow IPC streams end to end, uncompressed so that they can be mapped.

Rows whose columns have the same types form a segment, so that no value is retyped to suit its
neighbours. The first stream says for each row which segment holds it, and keeps the words of its
origin that key its random numbers. Each further stream is a segment.

Python objects are pickled, but held to a list of plain data types. So reading a cache runs no code
that came with it, and does not need the classes of the program that wrote it.
"""

import importlib
import io
import json
import pickle
import threading
import zoneinfo
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from feedline.cache.journal import Part
from feedline.data import column
from feedline.data.block import SPARSE, Block, Columns, filled_cells
from feedline.data.column import ABSENT, Column
from feedline.data.origin import Origins
from feedline.data.refs import RowRefs
from feedline.data.schema import Projection
from feedline.errors import DataError
from feedline.order.hashing import Hashes
from feedline.order.indices import Indices, is_run
from feedline.runtime.metrics import count_read
from feedline.sources.python import is_a

_STORED_AS = b"feedline"
_ALIGNMENT = 64
_SPARSITY = 64
"""A key is rare if fewer than one row in this many has it. This many rare keys are no columns."""
_PICKLE_PROTOCOL = 5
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
    """Returns where each stream ends.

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
        return dict(block.columns)
    columns = {name: block.get(name) for name in block.names if name not in rare}
    return columns | block.only(rare).columns_with({})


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
        kind = pa.binary(len(flat) // len(values))
        array = pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(flat)])
        return array, [values.dtype.str, values.shape[1:]]
    pickled = [None if cell is ABSENT else _pickled(cell) for cell in column.cells(values)]
    return pa.array(pickled, pa.large_binary()), "objects"


def _to_arrow_where_exact(segments: list[dict[str, Column]]) -> None:
    """Bytes and lists of integers, such as a function's token ids, are far faster read so.

    All rows of the part decide, since which of them share a segment depends on the blocks.
    """
    for name in segments[0]:
        columns = [segment.get(name, [ABSENT]) for segment in segments]
        objects = {n: values for n, values in enumerate(columns) if isinstance(values, list)}
        # Arrow arrays of other types may be objects where they have other neighbours.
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


def _decoded(field: pa.Field, array: pa.Array) -> Column:
    how = json.loads((field.metadata or {}).get(_STORED_AS, b"null"))
    if how is None:
        return array
    if how == "objects":
        return [ABSENT if cell is None else unpickled(cell) for cell in array.to_pylist()]
    width = field.type.byte_width
    raw = np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)
    return raw.view(how[0]).reshape(len(array), *how[1]).copy()


class PartFile:
    """Mapped when first needed, and for as long as rows point to it. It holds no descriptor."""

    def __init__(self, folder: Path, part: Part) -> None:
        self._path, self._part = folder / part.name, part
        self._lock = threading.Lock()
        self._mapped: Sequence[pa.RecordBatch] = ()

    def segments(self, index: Indices) -> Indices:
        if len(self._part.details) == 2:
            return np.zeros(len(index), np.int64)
        return self._word("segment", index).astype(np.int64)

    def origins(self, index: Indices, first_file: int, first_row: int, pass_seed: int) -> Origins:
        """A row is filed under its place in the cache, and keeps its key."""
        files = self._word("folder", index) + np.uint64(first_file)
        offsets = (index + first_row).astype(np.uint64)
        draws = self._word("draw", index) ^ np.uint64(pass_seed)
        return Origins(np.stack([files, offsets, self._word("key", index), draws], axis=1))

    def take(self, segment: int, index: Indices, projection: Projection) -> Columns:
        batches = self._batches()
        if "within" in batches[0].schema.names:
            index = self._word("within", index).astype(np.int64)
        batch = batches[1 + segment]
        if projection is not None:
            batch = batch.select([n for n in batch.schema.names if n in projection or n == SPARSE])
        if not batch.num_columns:
            return {}
        batch = batch.slice(index[0], len(index)) if is_run(index) else batch.take(index)
        count_read(batch.nbytes, requests=0)
        if not any(field.metadata for field in batch.schema):
            return batch
        try:
            return {
                f.name: _decoded(f, a) for f, a in zip(batch.schema, batch.columns, strict=True)
            }
        except (pickle.UnpicklingError, EOFError, ValueError) as error:
            raise self._damaged(error) from error

    def _word(self, name: str, index: Indices) -> Hashes:
        words: Hashes = self._batches()[0][name].to_numpy()[index]
        return words

    def _batches(self) -> Sequence[pa.RecordBatch]:
        with self._lock:
            if not self._mapped:
                try:
                    self._mapped = self._map()
                except (OSError, ValueError, StopIteration, pa.ArrowException) as error:
                    raise self._damaged(error) from error
            return self._mapped

    def _map(self) -> list[pa.RecordBatch]:
        with pa.memory_map(str(self._path)) as file:
            whole = file.read_buffer()
        if whole.size != self._part.size:
            raise ValueError(f"it has {whole.size:,} bytes, and had {self._part.size:,}")
        edges = pairwise([0, *self._part.details])
        batches = [pa.ipc.open_stream(whole[start:stop]).read_next_batch() for start, stop in edges]
        for batch in batches:
            batch.validate()
        return batches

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
    return name in _ALLOWED.get(module, ())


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
