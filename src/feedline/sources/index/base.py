"""The base class of sources with an index, which finds their fragments from its counts."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import inf

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.schema import Projection
from feedline.data.transform import Identity
from feedline.errors import DataError
from feedline.io.stores.checksums import checksum
from feedline.io.stores.file import File
from feedline.order.hashing import derive
from feedline.order.indices import Indices, by_key
from feedline.order.spec import OrderSpec
from feedline.plan.physical import Scope
from feedline.runtime.gather import join
from feedline.sources.counted import CutToWindow, Fragments
from feedline.sources.index.file import Index


class FilesWithIndex(CutToWindow):
    """A fragment is a run of the index's entries, which may span several files.

    So a window of very many small files costs no more to lay out than one of a few large files.
    """

    divisible = False
    _index: Index

    @abstractmethod
    def reader_blocks(
        self, scope: Scope, needed: Projection, file: int, entries: range, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        """`blocks`, for entries that one reader reads. `rows` count from the first of them."""

    @abstractmethod
    def reader_starts(self, entries: range) -> Sequence[int]:
        """Which of the entries after the first need a new reader."""

    def enterable(self) -> NDArray[np.bool_] | bool:
        """For each entry, whether it can be read without those before it."""
        return True

    def count(self) -> int:
        return self._index.rows

    def shuffled_bytes(self) -> float:
        return inf

    def identity(self) -> Identity:
        plain, (entries, content) = super().identity(), self._digests
        return plain._replace(
            arguments={**plain.arguments, "index": (entries, content)},
            signature=f"{plain.signature} indexed {entries:016x}",
        )

    def all_fragments(self, order: OrderSpec) -> Fragments:
        return self.fragments_for(order, 0)

    def fragments_for(self, order: OrderSpec, window_rows: float) -> Fragments:
        nbytes = window_rows * self.size(order).row_bytes / order.window_fragments
        return self.joined(int(min(nbytes, order.most_fragment_bytes)))

    def joined(self, nbytes: int) -> Fragments:
        """Join the entries into fragments of about `nbytes`."""
        index, counts = self._index, self._index.counts
        nbytes = max(nbytes, index.spacing)
        large = counts.nbytes > nbytes / 2
        further = np.diff(index.first_bytes[:-1] // nbytes, prepend=-1) > 0
        firsts = np.flatnonzero((further | large | np.roll(large, 1)) & self.enterable())
        file = index.first_entries.searchsorted(firsts, "right") - 1
        rows = np.diff(index.first_rows[firsts], append=index.rows)
        number, resident = firsts - index.first_entries[file], counts.resident.max(initial=0)
        return Fragments(file, number, np.zeros_like(rows), rows, int(resident))

    def blocks(
        self, scope: Scope, needed: Projection, file: int, number: int, rows: range
    ) -> Iterator[tuple[LazyBlock, int]]:
        index = self._index
        start = int(index.first_rows[index.first_entries[file] + number]) + rows.start
        stop = start + len(rows)
        first, last = (index.first_rows.searchsorted([start, stop - 1], "right") - 1).tolist()
        readers = [first, *self.reader_starts(range(first, last + 1)), last + 1]
        bounds = index.first_rows[readers]

        def own(reader: int) -> Iterator[tuple[LazyBlock, int]]:
            entries, (low, high) = range(*readers[reader : reader + 2]), bounds[reader : reader + 2]
            its = int(index.first_entries.searchsorted(entries.start, "right")) - 1
            wanted = range(max(0, start - low), min(stop, high) - low)
            return self.reader_blocks(scope, needed, its, entries, wanted)

        if len(readers) == 2:
            return own(0)
        nbytes = index.first_bytes[last + 1] - index.first_bytes[first]
        several = ChainedBlocks(
            own, np.maximum(0, bounds - start), nbytes / (bounds[-1] - bounds[0])
        )
        return iter([(several, len(rows))])

    @cached_property
    def _digests(self) -> tuple[int, int]:
        """A digest of the counts that positions rely on, and one of the files' checksums."""
        counts = self._index.counts
        entries, rows, content = (
            checksum(each.astype("<u4").data)
            for each in (counts.entries, counts.rows, counts.checksums)
        )
        return derive(self._index.spacing, entries, rows), content


class ChainedBlocks(LazyBlock):
    """The rows of several readers, which start at `bounds`. A reader is made when it is needed."""

    unrequested = True

    def __init__(
        self,
        blocks: Callable[[int], Iterator[tuple[LazyBlock, int]]],
        bounds: Indices,
        row_bytes: float,
    ) -> None:
        self._blocks, self._bounds, self.row_bytes = blocks, bounds, float(row_bytes)
        self._made: dict[int, RowRefs] = {}
        self._lock = threading.Lock()

    def take(self, index: Indices) -> Block:
        return join(self._rows(index))

    def take_apart(self, index: Indices) -> Sequence[tuple[Block, Indices | slice]]:
        return list(self._rows(index).taken())

    def prefetch(self, index: Indices) -> None:
        self._rows(index).prefetch()

    def _rows(self, index: Indices) -> RowRefs:
        groups = by_key(self._bounds.searchsorted(index, "right") - 1)
        with self._lock:
            for n in {n for n, _ in groups} - self._made.keys():
                refs = [RowRefs.of(lazy, np.arange(length)) for lazy, length in self._blocks(n)]
                self._made[n] = RowRefs.concat(refs)
        parts = [self._made[n][index[places] - self._bounds[n]] for n, places in groups]
        if len(parts) == 1:
            return parts[0]
        return RowRefs.merge(parts, [places for _, places in groups])


def outdated(file: File, how: str) -> DataError:
    """The error for a file that has "more", "fewer" or "other" rows than its index says."""
    return DataError(
        f"read: {file.path} has {how} rows than its index says. "
        "Run `feedline index --update`, after which saved states may not resume."
    )
