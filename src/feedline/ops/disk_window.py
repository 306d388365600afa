"""A shuffle's window on local disk: an external shuffle in two passes, with only long reads.

The window is taken in parts that fit in memory. Each is permuted and written out as a run. Then
each part of the output takes the next rows of every run, and is permuted again.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.data.block import Block
from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.stream import Span, StreamReader, numbered
from feedline.order.hashing import derive, permutation
from feedline.runtime.evaluate import check_task_size, task_cost
from feedline.runtime.gather import gather
from feedline.runtime.run import Run

_NUMBERS = np.arange(1 << 17)


class DiskWindow:
    """A window of the reader's next `rows` rows, or as many as it has, which is at least one."""

    def __init__(
        self,
        run: Run,
        reader: StreamReader,
        key: int,
        rows: int,
        part_rows: int,
        keep: Callable[[Block], LazyBlock] | None,
    ) -> None:
        """`keep` writes a block to disk. With None, rows get the same order but are not written."""
        self._run, self._reader, self._key, self._keep = run, reader, key, keep
        self._missing, self._part_rows = rows, part_rows
        self._runs: list[tuple[int, StreamReader]] = []
        self.start = reader.look(1).before(0)

    def grow(self) -> bool:
        """Write one more run. It returns False if the window is already complete."""
        if not self._missing or not self._reader.available(1):
            return False
        rows = self._reader.take(min(self._missing, self._part_rows)).rows
        rows = rows[permutation(derive(self._key, len(self._runs)), len(rows))]
        if not self._runs and not self._reader.fill(1):  # All of it is in memory already.
            self._keep = None
        pieces = _copied(self._run, rows, self._keep) if self._keep else [rows]
        self._runs.append((len(rows), StreamReader(_draining(pieces))))
        self._missing -= len(rows)
        return True

    def parts(self, offset: int) -> Iterator[RowRefs]:
        """The window's rows from `offset` on."""
        while self.grow():
            pass
        count = len(self._runs)
        for part in range(count):
            rows = RowRefs.concat(
                [
                    reader.take(size * (part + 1) // count - size * part // count).rows
                    for size, reader in self._runs
                ]
            )
            if offset < len(rows):
                if self._keep:
                    rows = RowRefs.concat(_copied(self._run, rows, self._run.budget.hold))
                yield rows[permutation(derive(self._key, count + part), len(rows))[offset:]]
            offset = max(0, offset - len(rows))


def _draining(pieces: list[RowRefs]) -> Iterator[Span]:
    """The pieces as a stream, which lets go of each one as it is taken."""
    pieces.reverse()
    while pieces:
        yield numbered(pieces.pop())


class _Copy(NamedTuple):
    rows: RowRefs
    nbytes: int = 0
    """It is 0, since the copied rows are on disk or are already counted by the budget."""


def _copied(run: Run, rows: RowRefs, keep: Callable[[Block], LazyBlock]) -> list[RowRefs]:
    """The same rows, copied in order into new blocks. Their pending transforms stay pending."""

    def copy(rows: RowRefs) -> _Copy:
        groups, arrays = gather(rows, check_task_size, joined=True)
        if cost := task_cost.get():
            cost.nbytes, cost.gathered = sum(each.block.nbytes for each in groups), arrays
        copies = [RowRefs.of(keep(b), np.arange(len(b)), pending) for pending, b, _ in groups]
        if len(copies) > 1:
            return _Copy(RowRefs.merge(copies, [each.places for each in groups]).made_of(rows))
        return _Copy(_compact(copies[0]).made_of(rows))

    def make_task(span: Span, _: Span | None) -> Callable[[], _Copy]:
        span.rows.prefetch()
        return partial(copy, span.rows)

    copies = run.map_spans(iter([numbered(rows)]), make_task, share=1 / 4, work=keep)
    return [each.rows for each in copies]


def _compact(rows: RowRefs) -> RowRefs:
    """The same references to a whole block, in arrays that take no memory for each row."""
    size = len(rows)
    serial, slot = np.broadcast_to(rows.serial[0], size), np.broadcast_to(np.uint16(0), size)
    index = _NUMBERS[:size] if size <= len(_NUMBERS) else rows.index
    return RowRefs(rows.blocks, serial, index, slot)
