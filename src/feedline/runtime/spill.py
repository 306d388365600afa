"""Spill files: blocks that lie on local disk for as long as rows refer to them."""

import io
import logging
import mmap
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.data.block import Block
from feedline.data.refs import LazyBlock
from feedline.errors import warn
from feedline.order.hashing import Hashes
from feedline.order.indices import Indices

log = logging.getLogger(__name__)


class SpillReason(NamedTuple):
    """Why rows are spilled, for messages."""

    rows: str
    remedy: str


def announce(folder: str, reason: SpillReason) -> None:
    """Log that rows are spilled, and warn if the folder is itself in memory."""
    log.info("%s are spilled to %s.", reason.rows, folder)
    mounts = []
    with suppress(OSError):
        mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
    real = Path(folder).resolve()
    kinds = {point: kind for point, kind in mounts if real.is_relative_to(point)}
    if kinds and kinds[max(kinds, key=len)] in ("tmpfs", "ramfs"):
        warn(
            f"{reason.rows} are spilled to {folder}, which is itself in memory. "
            "Pass a folder on a disk as spill=, or set TMPDIR."
        )


class SpillFile:
    """A file without a name, which the system removes when it is closed or its process dies."""

    def __init__(self, folder: str) -> None:
        self._file = tempfile.TemporaryFile(buffering=0, prefix="feedline-", dir=folder)  # noqa: SIM115
        self._lock = threading.RLock()
        self.size = 0
        weakref.finalize(self, self._file.close).atexit = False

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def write(self, start: int, data: memoryview) -> None:
        with self._lock:
            self._file.seek(start)
            while len(data):
                data = data[self._file.write(data) :]

    def map(self, extents: list[tuple[int, int]]) -> list[memoryview]:
        """Map these ranges for one use. Pages that stay mapped count as the process's memory."""
        first = extents[0][0] - extents[0][0] % mmap.ALLOCATIONGRANULARITY
        length = extents[-1][1] - first
        with self._lock:
            mapped = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=first)
        return [memoryview(mapped)[start - first : stop - first] for start, stop in extents]


class Serialized(NamedTuple):
    buffers: list[memoryview]
    """The arrays' buffers as they lie in memory, and last the pickle that puts them together."""
    objects: list[str]
    """The columns of Python objects. Each is pickled by itself, so that it can be taken alone."""
    originals: "_Originals"


def serialized(block: Block) -> Serialized:
    originals = _Originals()

    def each_pickled(cells: list[Any]) -> pa.Array:
        return pa.array(list(map(originals.dumps, cells)), pa.large_binary())

    # A copy, because a slice would be pickled with all that it was cut from.
    stored, objects = block.take(np.arange(len(block))).with_objects(each_pickled)
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(stored, 5, buffer_callback=buffers.append)
    return Serialized([*(each.raw() for each in buffers), memoryview(pickled)], objects, originals)


class Spilled(LazyBlock):
    """A block in a spill file."""

    def __init__(
        self,
        block: Block,
        file: SpillFile,
        extents: list[tuple[int, int]],
        stored: Serialized,
        keys: Hashes | None,
    ) -> None:
        self.row_bytes, self._keys = block.nbytes / len(block), keys
        self._file, self._extents = file, extents
        self._objects, self._loads = stored.objects, stored.originals.loads

    def take(self, index: Indices) -> Block:
        *buffers, pickled = self._file.map(self._extents)
        block: Block = pickle.loads(pickled, buffers=buffers).take(index)
        mapped = weakref.ref(pickled.obj)
        del buffers, pickled
        if mapped() is not None:  # `take` shares a dictionary, and each mapping has a descriptor.
            block = pickle.loads(pickle.dumps(block, 5))
        if not self._objects:
            return block
        stored: Any = block.columns
        objects = {n: list(map(self._loads, stored[n].to_pylist())) for n in self._objects}
        return Block({**stored, **objects}, block.origins)

    def keys(self, index: Indices) -> Hashes | None:
        return None if self._keys is None else self._keys[index]


class _Originals:
    """Pickles the objects of one block so that the program cannot tell them from the originals.

    Classes and functions stay in memory. An object that is equal only to itself comes back as
    itself if anything still refers to it, and else as a copy.
    """

    def __init__(self) -> None:
        self._references: list[Callable[[], Any]] = []
        self._numbers: dict[int, int] = {}
        """Each object's index in `_references`, by its id. Python reuses an id once its object is
        gone."""

    def dumps(self, value: Any, *, copied: bool = False) -> bytes:
        file = io.BytesIO()
        _SpillPickler(file, self, value if copied else None).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        return _SpillUnpickler(io.BytesIO(data), self).load()

    def reduce(self, value: Any) -> Any:
        code = isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType)
        kind: Any = type(value)
        if not code and kind.__eq__ is not object.__eq__:
            return NotImplemented
        number = self._numbers.get(id(value))
        if number is not None and self._references[number]() is value:
            self._references[number] = lambda: value  # Rows share it, so it is not stored again.
            return _original, (number, b"")
        number = self._numbers[id(value)] = len(self._references)
        if code or not kind.__weakrefoffset__:
            self._references.append(lambda: value)
            return _original, (number, b"")
        self._references.append(weakref.ref(value))
        return _original, (number, self.dumps(value, copied=True))

    def original(self, number: int, copy: bytes) -> Any:
        value = self._references[number]()
        return self.loads(copy) if value is None else value


def _original(number: int, copy: bytes) -> Any:
    """In a pickle, it stands for `_Originals.original`."""


class _SpillPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, originals: _Originals, copied: object) -> None:
        super().__init__(file, 5)
        self._originals, self._copied = originals, copied

    def reducer_override(self, value: Any) -> Any:
        if value is self._copied or value is _original:
            return NotImplemented
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            return value.clone().__reduce_ex__(5)  # A view would take all of its storage along.
        return self._originals.reduce(value)


class _SpillUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, originals: _Originals) -> None:
        super().__init__(file)
        self._originals = originals

    def find_class(self, module: str, name: str) -> Any:
        own = (module, name) == (__name__, _original.__name__)
        return self._originals.original if own else super().find_class(module, name)
