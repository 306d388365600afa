"""One budget for all that a run holds, in measured bytes.

The order decides which rows must be at hand: a shuffle's window, a round of a mix, a row group for
each interleave slot. All of those are references to lazy blocks, so one rule bounds them all: a
block that does not fit the budget is written to local disk, and its rows are taken from there.
"""

import math
import os
import re
import tempfile
import threading
import time
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

from feedline.data.block import Block
from feedline.data.refs import InMemory, LazyBlock, RowRefs
from feedline.errors import ArgumentError, StorageError, check_int, warn
from feedline.order.hashing import Hashes
from feedline.runtime.metrics import Metrics
from feedline.runtime.spill import Spilled, SpillFile, SpillReason, announce, serialized

_TASK_BYTES = 64 << 20
_BLOCK_BYTES, _READER_BYTES = 640 << 20, 512 << 20
"""One shuffled source stays within these limits under the default window, and so never spills."""
_LEAST_FILE_BYTES = 32 << 20
_FILES = 16
"""A spill file grows to all spilled bytes divided by this, so that few are open at a time."""
_ALIGNMENT = 64
_OVER_BUDGET = SpillReason("Rows that exceed memory=", "raise memory=")
_WINDOW = SpillReason("The rows of a shuffle's window", "start again with a smaller window")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([KMGT])(i?)B", re.IGNORECASE)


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
    if memory is None:
        return None
    nbytes = parse_size(memory) if isinstance(memory, str) else None
    name = 'memory, unless it is a size such as "512MB",'
    return check_int(name, memory if nbytes is None else nbytes, least=1)


def parse_size(text: str) -> int | None:
    """The bytes of a size such as "512MB" or "2GiB". None if the text is no size."""
    if not (size := _SIZE.fullmatch(text)):
        return None
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2].upper()) + 1))


def as_size(nbytes: float) -> str:
    """The size in a form that `parse_size` reads, to three digits."""
    power = min(4, max(1, int(math.log10(max(1, nbytes * 1.001))) // 3))
    return f"{float(f'{nbytes / 1000**power:.3g}'):g}{'KMGT'[power - 1]}B"


def checked_folder(spill: str | os.PathLike[str] | None) -> str | None:
    if spill is not None and not (isinstance(spill, str | os.PathLike) and os.path.isdir(spill)):
        raise ArgumentError(f"spill must be a local folder that exists, but it is {spill!r}.")
    return None if spill is None else os.path.abspath(spill)


class _Account:
    """A count of bytes in use. Each charge is given back when its owner is garbage collected."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._used = 0
        self._freed: deque[int] = deque()  # The collector may run anywhere, so it takes no lock.

    def charge(self, owner: object, nbytes: int, limit: float, *, first_free: bool = False) -> bool:
        """Count the bytes if they fit. With `first_free`, an empty account takes any number."""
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
    """Decides which blocks of a run stay in memory, and writes the others to spill files."""

    def __init__(self, limits: Limits, folder: str | None, metrics: Metrics) -> None:
        self.limits, self.folder, self._metrics = limits, folder, metrics
        self._blocks, self._readers, self._spilled = _Account(), _Account(), _Account()
        self._files: dict[str, weakref.ref[SpillFile]] = {}
        self._all: weakref.WeakSet[_Held | SpillFile] = weakref.WeakSet()
        self._lock = threading.RLock()  # The collector may close a loader at any point.

    def close(self) -> None:
        """Free all blocks now, or the errors of cancelled tasks could keep them alive."""
        with self._lock:
            for each in list(self._all):
                each.close()

    @property
    def spare(self) -> float:
        """How many more bytes of blocks fit into memory."""
        return self.limits.blocks - self._blocks.used

    def hold(self, block: Block) -> LazyBlock:
        """Keep a block while rows refer to it: in memory if it fits, and otherwise on disk."""
        held = _Held(block)
        if not len(block) or self._blocks.charge(held, block.nbytes, self.limits.blocks):
            with self._lock:
                self._all.add(held)
            return held
        return self._spill(block, self.folder, _OVER_BUDGET, block.origins.keys.copy()) or held

    def store(self, folder: str | None, block: Block) -> LazyBlock:
        """Write a block to disk whatever room there is, for a shuffle's window on disk."""
        return self._spill(block, folder or self.folder, _WINDOW, None) or _Held(block)

    def held(self, rows: RowRefs) -> RowRefs:
        """`hold` each block of the rows that a task has made."""
        return rows.with_blocks(lambda ref: ref._replace(lazy=self.hold(_whole(ref.lazy))))

    def admits(self, reader: object, nbytes: int) -> bool:
        """Whether a file may stay open with `nbytes` of buffers, for as long as `reader` lives."""
        return self._readers.charge(reader, nbytes, self.limits.readers, first_free=True)

    def _spill(
        self, block: Block, folder: str | None, reason: SpillReason, keys: Hashes | None
    ) -> LazyBlock | None:
        began, folder = time.thread_time(), folder or tempfile.gettempdir()
        try:
            stored = serialized(block)
        except Exception as error:
            warn(f"{reason.rows} stay in memory, since they cannot be pickled: {error}")
            return None
        buffers = stored.buffers
        sizes = [len(buffer) + -len(buffer) % _ALIGNMENT for buffer in buffers]
        try:
            file, start = self._allocate(folder, reason, sum(sizes))
            extents = []
            for buffer, size in zip(buffers, sizes, strict=True):
                file.write(start, buffer)
                extents.append((start, start + len(buffer)))
                start += size
        except OSError as error:
            raise StorageError(
                f"{reason.rows} cannot be spilled to {folder}: {error.strerror}. "
                f"{self._spilled.used / 1e6:,.0f} MB are there now. Make room, pass another folder "
                f"as spill= or TMPDIR, or {reason.remedy}. The loader's state is still good."
            ) from error
        spilled = Spilled(block, file, extents, stored, keys)
        self._spilled.charge(spilled, sum(sizes), np.inf)
        self._metrics.meter("spill", len(block), block.nbytes, time.thread_time() - began)
        return spilled

    def _allocate(self, folder: str, reason: SpillReason, nbytes: int) -> "tuple[SpillFile, int]":
        """A file and an offset to write at. A file is deleted once none of its blocks is in use."""
        with self._lock:
            if folder not in self._files:
                announce(folder, reason)
            file = self._files[folder]() if folder in self._files else None
            if file is None or file.size > max(_LEAST_FILE_BYTES, self._spilled.used // _FILES):
                file = SpillFile(folder)
                self._files[folder] = weakref.ref(file)
                self._all.add(file)
            file.size += nbytes
            return file, file.size - nbytes


class _Held(InMemory):
    """A block in memory that `Budget.close` can free."""

    def close(self) -> None:
        vars(self).pop("block", None)


def _whole(lazy: LazyBlock) -> Block:
    block = lazy.whole()
    assert block is not None
    return block
