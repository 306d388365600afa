"""One budget for all that a run holds, in measured bytes, and the spill files for the excess.

The order decides which rows must be at hand: a shuffle's window, a round of a mix, a row group for
each interleave slot. All of those are references to lazy blocks, so one rule bounds them all: a
block that does not fit the budget is written to local disk, and its rows are taken from there.
"""

import logging
import mmap
import pickle
import re
import tempfile
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.data.block import Block
from feedline.data.refs import InMemory, LazyBlock, RowRefs
from feedline.errors import StorageError, check_int, warn
from feedline.order.hashing import Hashes
from feedline.order.indices import Indices
from feedline.runtime.metrics import Metrics

_TASK_BYTES = 64 << 20
_BLOCK_BYTES = _READER_BYTES = 512 << 20
"""One shuffled source stays within these under the default window, and so never spills."""
_LEAST_FILE_BYTES = 32 << 20
_FILES = 16
"""A spill file takes about this fraction of all that is spilled, so few are open at a time."""
_ALIGNMENT = 64
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([KMGT])(i?)B", re.IGNORECASE)

log = logging.getLogger(__name__)


class Limits(NamedTuple):
    """The parts of the budget, in bytes."""

    tasks: float
    """For tasks under way, and for finished batches."""
    blocks: float
    """For rows that have been read, and that a window, a round or a task still refers to."""
    readers: float
    """For the pages of table files that are open."""

    @classmethod
    def of(cls, memory: int | None, tasks: int) -> "Limits":
        if memory is None:
            return cls(_TASK_BYTES * max(2, tasks), _BLOCK_BYTES, _READER_BYTES)
        return cls(0.4 * memory, 0.4 * memory, 0.2 * memory)


def checked_memory(memory: int | str | None) -> int | None:
    if isinstance(memory, str) and (size := _SIZE.fullmatch(memory)):
        unit = (1024 if size[3] else 1000) ** ("KMGT".index(size[2].upper()) + 1)
        memory = int(float(size[1]) * unit)
    if memory is None:
        return None
    return check_int('memory, unless it is a size such as "512MB",', memory, least=1)


class _Account:
    """Bytes in use. They are given back when their owner is collected."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._used = 0
        self._freed: deque[int] = deque()  # The collector may run anywhere, so it takes no lock.

    def charge(self, owner: object, nbytes: int, limit: float, *, first_free: bool = False) -> bool:
        with self._lock:
            while self._freed:
                self._used -= self._freed.popleft()
            if self._used + nbytes > limit and (self._used or not first_free):
                return False
            self._used += nbytes
        weakref.finalize(owner, self._freed.append, nbytes).atexit = False
        return True

    @property
    def used(self) -> int:
        with self._lock:
            return self._used - sum(self._freed.copy())


class Budget:
    def __init__(self, limits: Limits, folder: str | None, metrics: Metrics) -> None:
        self.limits, self._folder, self._metrics = limits, folder, metrics
        self._blocks, self._readers, self._spilled = _Account(), _Account(), _Account()
        self._file: weakref.ref[_SpillFile] | None = None
        self._all: weakref.WeakSet[_Held | _SpillFile] = weakref.WeakSet()
        self._lock = threading.RLock()  # The collector may close a loader at any point.

    def close(self) -> None:
        """Free all at once. Errors of cancelled tasks refer to rows until the collector comes."""
        with self._lock:
            for each in list(self._all):
                each.close()

    def hold(self, block: Block) -> LazyBlock:
        """The block, for as long as rows refer to it: in memory if it fits, and else on disk."""
        held = _Held(block)
        if not len(block) or self._blocks.charge(held, block.nbytes, self.limits.blocks):
            with self._lock:
                self._all.add(held)
            return held
        start = time.thread_time()
        try:
            stored = _serialized(block)
        except Exception as error:
            warn(f"Rows that exceed memory= stay in memory, since they cannot be pickled: {error}")
            return held
        spilled = self._spill(block, *stored)
        self._metrics.meter("spill", len(block), block.nbytes, time.thread_time() - start)
        return spilled

    def held(self, rows: RowRefs) -> RowRefs:
        """`hold`, for the rows that a task has made."""
        return rows.with_blocks(lambda ref: ref._replace(lazy=self.hold(_whole(ref.lazy))))

    def admits(self, reader: object, nbytes: int) -> bool:
        """Whether a file may stay open, with this much in its buffers, until `reader` is gone."""
        return self._readers.charge(reader, nbytes, self.limits.readers, first_free=True)

    def _spill(self, block: Block, buffers: list[memoryview], objects: list[str]) -> LazyBlock:
        sizes = [len(buffer) + -len(buffer) % _ALIGNMENT for buffer in buffers]
        folder = self._folder or tempfile.gettempdir()
        try:
            file, start = self._allocate(folder, sum(sizes))
            extents = []
            for buffer, size in zip(buffers, sizes, strict=True):
                file.write(start, buffer)
                extents.append((start, start + len(buffer)))
                start += size
        except OSError as error:
            raise StorageError(
                f"Rows that exceed memory= cannot be spilled to {folder}: {error.strerror}. "
                f"{self._spilled.used / 1e6:,.0f} MB are there now. Make room, pass another folder "
                "as spill= or TMPDIR, or raise memory=. The loader's state is still good."
            ) from error
        spilled = _Spilled(block, file, extents, objects)
        self._spilled.charge(spilled, sum(sizes), np.inf)
        return spilled

    def _allocate(self, folder: str, nbytes: int) -> "tuple[_SpillFile, int]":
        """Files are only appended to. Each is gone once none of its blocks is referred to."""
        with self._lock:
            if self._file is None:
                _announce(folder)
            file = self._file() if self._file else None
            if file is None or file.size > max(_LEAST_FILE_BYTES, self._spilled.used // _FILES):
                file = _SpillFile(folder)
                self._file = weakref.ref(file)
                self._all.add(file)
            file.size += nbytes
            return file, file.size - nbytes


class _Held(InMemory):
    def close(self) -> None:
        vars(self).pop("block", None)


def _whole(lazy: LazyBlock) -> Block:
    block = lazy.whole()
    assert block is not None
    return block


def _announce(folder: str) -> None:
    log.info("The rows at hand exceed the memory budget, and are spilled to %s.", folder)
    mounts = []
    with suppress(OSError):
        mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
    real = Path(folder).resolve()
    kinds = {point: kind for point, kind in mounts if real.is_relative_to(point)}
    if kinds and kinds[max(kinds, key=len)] in ("tmpfs", "ramfs"):
        warn(
            f"Rows that exceed memory= are spilled to {folder}, which is itself in memory. "
            "Pass a folder on a disk as spill=, or set TMPDIR."
        )


class _SpillFile:
    """It has no name, so the system removes it when it is closed or its process dies."""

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
        """Mapped for one use only, since pages that stay mapped count as the process's memory."""
        first = extents[0][0] - extents[0][0] % mmap.ALLOCATIONGRANULARITY
        length = extents[-1][1] - first
        with self._lock:
            mapped = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=first)
        return [memoryview(mapped)[start - first : stop - first] for start, stop in extents]


class _Spilled(LazyBlock):
    def __init__(
        self, block: Block, file: _SpillFile, extents: list[tuple[int, int]], objects: list[str]
    ) -> None:
        self.row_bytes, self._keys = block.nbytes / len(block), block.origins.keys.copy()
        self._file, self._extents, self._objects = file, extents, objects

    def take(self, index: Indices) -> Block:
        *buffers, pickled = self._file.map(self._extents)
        block: Block = pickle.loads(pickled, buffers=buffers).take(index)
        if not self._objects:
            return block
        stored: Any = block.columns
        objects = {n: list(map(pickle.loads, stored[n].to_pylist())) for n in self._objects}
        return Block({**stored, **objects}, block.origins)

    def keys(self, index: Indices) -> Hashes:
        return self._keys[index]


def _serialized(block: Block) -> tuple[list[memoryview], list[str]]:
    """The arrays' buffers as they lie in memory, and last the pickle that puts them together.

    Each Python object is pickled by itself, so that a row can be taken without the others.
    """
    import cloudpickle

    def each_pickled(cells: list[Any]) -> pa.Array:
        return pa.array(list(map(cloudpickle.dumps, cells)), pa.large_binary())

    # A copy, because a slice would be pickled with all that it was cut from.
    stored, objects = block.take(np.arange(len(block))).with_objects(each_pickled)
    buffers: list[pickle.PickleBuffer] = []
    pickled = cloudpickle.dumps(stored, 5, buffers.append)
    return [*(buffer.raw() for buffer in buffers), memoryview(pickled)], objects
