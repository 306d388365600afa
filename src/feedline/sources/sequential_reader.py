"""Lazy blocks for a fragment that can be decoded only from its start, such as a row group."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Generic, TypeVar

from feedline.data.block import Block
from feedline.data.refs import LazyBlock
from feedline.io.stores.file import File
from feedline.order.indices import Indices
from feedline.plan.physical import Scope
from feedline.runtime.task import check_still_wanted

T = TypeVar("T")

_COPIES = 6
"""About how often a remote fragment is in memory while it is read: as it was fetched, joined,
decompressed, decoded and spilled."""


class UnreadRows(LazyBlock):
    """Some consecutive rows of a fragment."""

    def __init__(self, reader: "SequentialReader[Any]", start: int, row_bytes: float) -> None:
        self._reader, self.start, self.row_bytes = reader, start, row_bytes
        self.unrequested = True
        self.loaded: LazyBlock | None = None

    def prefetch(self, index: Indices) -> None:
        if self.unrequested:
            self.unrequested = False
            self.preload(partial(self._reader.load_ahead, self))

    def preload(self, work: Callable[[], object]) -> None:
        self._reader.preload(work)

    def only(self, columns: frozenset[str], rows: int) -> LazyBlock | None:
        return self._reader.only(self.start, columns, rows)

    def whole(self) -> Block | None:
        return (self.loaded or self._reader.load(self)).whole()

    def take(self, index: Indices) -> Block:
        return (self.loaded or self._reader.load(self)).take(index)


class SequentialReader(ABC, Generic[T]):
    """Cuts a fragment into lazy blocks. Loading one of them first loads those before it.

    The reader holds its blocks weakly. A block that nothing points to any more belonged to other
    ranks or was skipped, and is passed over. If the budget has no room for one more open file, the
    reader goes on to the fragment's end at once, and the blocks spill to disk.
    """

    def __init__(self, scope: Scope, file: File, open_file: T) -> None:
        """The budget counts the reader's buffers for as long as the object `open_file` lives."""
        self._run, self._file, self._open_file = scope.run, file, open_file
        self._io_bound = file.store.remote
        """Whether its bytes come from elsewhere. The budget limits how many are on their way."""
        self._lock = threading.Lock()
        self._waiting: deque[tuple[weakref.ref[UnreadRows], int, int]] = deque()
        self._row = self._stop = self._resident = self._block_bytes = 0
        self._error: Exception | None = None

    @abstractmethod
    def _block(self, start: int, stop: int) -> Block:
        """These rows of the fragment, which come after those of any earlier call."""

    def blocks(
        self, start: int, stop: int, size: int, row_bytes: float, resident: int
    ) -> Iterator[tuple[LazyBlock, int]]:
        """The rows `start:stop`, as blocks of up to `size` rows, with their lengths.

        `resident` is what the file holds while it is open.
        """
        self._stop, self._resident = stop, resident
        self._block_bytes = int(min(size, stop - start) * row_bytes)
        edges = [start, *range((start // size + 1) * size, stop, size), stop]
        coming = deque(UnreadRows(self, first, row_bytes) for first in edges[:-1])
        self._waiting.extend(zip(map(weakref.ref, coming), edges, edges[1:], strict=False))
        for first, beyond in pairwise(edges):
            yield coming.popleft(), beyond - first

    def only(self, start: int, columns: frozenset[str], rows: int) -> LazyBlock | None:
        """`LazyBlock.only`, for the block that begins at `start`."""
        return None

    def preload(self, work: Callable[[], object]) -> None:
        def preload() -> None:
            work()  # Its result must not stay with the task.

        nbytes = _COPIES * max(self._resident, self._block_bytes)
        self._run.preload(preload, nbytes, io_bound=self._io_bound)

    def load_ahead(self, block: UnreadRows) -> None:
        """`load`, for a block that nothing waits for yet."""
        self.load(block)

    def load(self, block: UnreadRows) -> LazyBlock:
        with self._lock:
            while block.loaded is None:
                if self._error is not None:
                    raise self._error
                self._load_next()
            resident, self._resident = self._resident, 0
            open_file = self._open_file
            if resident and self._waiting and not self._run.budget.admits(open_file, resident):
                while self._waiting and self._error is None:
                    check_still_wanted()
                    self._load_next()
            return block.loaded

    def _load_next(self) -> None:
        reference, start, stop = self._waiting.popleft()
        try:
            if (waiting := reference()) is not None:
                waiting.loaded = self._run.budget.hold(self._block(start, stop))
                waiting.row_bytes = waiting.loaded.row_bytes
        except Exception as error:
            self._error = error
