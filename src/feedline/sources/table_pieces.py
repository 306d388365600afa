"""Reading one piece of a table file, in parts, and no further than anybody asks."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from feedline.core.block import Block
from feedline.core.errors import DataError, FeedlineError
from feedline.core.node import Scope
from feedline.core.order import Indices
from feedline.core.origin import Origins
from feedline.core.rows import Ready, Whole
from feedline.core.stacked import stacked
from feedline.formats.base import Layout, TableFormat
from feedline.formats.compression import codec_of
from feedline.sources.table_types import Shape
from feedline.storage.file import File


@contextmanager
def _blaming(file: File, problem: str) -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"read: {file.path}: {problem} ({str(error).strip()}).") from error


def read_layout(reader: TableFormat, kind: str, file: File) -> Layout:
    if not file.size:
        return Layout(pa.schema([]), [], [], 0, None)
    with _blaming(file, f"not a readable {kind} file"):
        try:
            layout = reader.layout(file)
        except ValueError as error:
            if codec := codec_of(file.read(0, 10)):
                raise DataError(
                    f"read: {file.path}: a {kind} file cannot be entered midway while it is "
                    f"inside {codec}. Decompress it first."
                ) from error
            raise
        if len(set(layout.schema.names)) < len(layout.schema):
            raise ValueError("two columns have the same name")
    return layout


class _Part(Whole):
    """The cargo of some consecutive rows."""

    def __init__(self, reader: "PieceReader") -> None:
        self._reader = reader
        self._requested = False
        self.ready: Ready | None = None

    def request(self, index: Indices) -> None:
        if not self._requested:
            self._requested = True
            self._reader.start_loading(self)

    def whole(self) -> Block:
        return (self.ready or self._reader.load(self)).block

    def take(self, index: Indices) -> Block:
        return (self.ready or self._reader.load(self)).take(index)


class PieceReader:
    """A piece decodes from its start only, so loading a part loads those before it.

    It holds its parts weakly. One that nothing points to any more belonged to other ranks or was
    skipped, and is passed over.
    """

    def __init__(
        self,
        scope: Scope,
        file: File,
        file_number: int,
        first_row: int,
        batches: Callable[[Collection[str], int], Iterator[pa.RecordBatch]],
        shape: Shape,
    ) -> None:
        self._runtime, self._salt = scope.runtime, scope.salt
        self._as_block = stacked if scope.scatter else Block
        self._file, self._file_number, self._first_row = file, file_number, first_row
        self._open, self._shape = batches, shape
        self._lock = threading.Lock()
        self._waiting: deque[tuple[weakref.ref[_Part], int, int]] = deque()
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._held: pa.RecordBatch | None = None
        self._row = self._stop = 0
        self._error: Exception | None = None

    def parts(
        self, layout: Layout, start: int, stop: int, size: int
    ) -> Iterator[tuple[_Part, int]]:
        """The rows `start:stop` of the piece, as parts of up to `size` rows, with their lengths."""
        stored = [name for name in self._shape.names if name in layout.schema.names]
        self._batches, self._stop = self._open(stored, size), stop
        while start < stop:
            end = min(stop, (start // size + 1) * size)
            part = _Part(self)
            self._waiting.append((weakref.ref(part), start, end))
            yield part, end - start
            start = end

    def start_loading(self, part: _Part) -> None:
        self._runtime.submit(self._preload, part, remote=self._file.store.remote)

    def _preload(self, part: _Part) -> None:
        self.load(part)

    def load(self, part: _Part) -> Ready:
        with self._lock:
            while part.ready is None:
                if self._error is not None:
                    raise self._error
                reference, start, stop = self._waiting.popleft()
                try:
                    if (waiting := reference()) is not None:
                        waiting.ready = Ready(self._block(start, stop))
                except Exception as error:
                    self._error = error
            return part.ready

    def _block(self, start: int, stop: int) -> Block:
        first = self._first_row + start
        origins = Origins.of(
            self._file_number, self._file.name, np.arange(first, first + stop - start), self._salt
        )
        if not self._shape.names:
            return Block({}, origins)
        with _blaming(self._file, f"the rows from {first} on cannot be read"):
            batch = self._decode(start, stop)

        def where(row: int) -> str:
            return f"{self._file.path}, row {first + row}"

        block = self._as_block(self._shape.conform(batch, where, stop - start), origins)
        self._runtime.meter("read", rows=len(block), nbytes=block.nbytes)
        return block

    def _decode(self, start: int, stop: int) -> pa.RecordBatch:
        """`_held` is a batch whose first row is `_row`."""
        slices = []
        while self._row < stop:
            batch = self._held if self._held is not None else next(self._batches, None)
            if batch is None:
                raise ValueError("it has fewer rows than its footer says")
            used = min(len(batch), stop - self._row)
            if (skipped := max(0, start - self._row)) < used:
                slices.append(batch.slice(skipped, used - skipped))
            self._held = batch.slice(used) if used < len(batch) else None
            self._row += used
        if stop == self._stop:
            self._batches, self._held = iter(()), None  # Closes the file.
        return slices[0] if len(slices) == 1 else pa.concat_batches(slices)
