"""Late materialization: a filter reads the columns that it tests, and leaves the others unread.

Every rank must run a filter for all rows. This way, it reads the other columns only for its own.
"""

import threading
from typing import NamedTuple

from feedline.data.block import Block
from feedline.data.refs import BlockRef, LazyBlock, RowRefs
from feedline.data.transform import Chain, split_chain
from feedline.order.indices import Indices, by_key
from feedline.plan.logical import Op
from feedline.runtime.run import Run


def tested_columns(op: Op) -> frozenset[str] | None:
    """The columns that a shared step tests, or None if it must do more than test columns."""
    chains = (split_chain(each + op.transforms)[0] for each in op.branches[""].properties.pending)
    steps = [step for chain in chains for step in chain]
    if not all(step.drops_only and step.reads is not None for step in steps):
        return None
    if any(step.hidden and not step.reads_narrowly for step in steps):
        return None
    return frozenset(name for step in steps for name in step.reads or ())


class Narrowed(NamedTuple):
    """Two views of the same rows: one to run the tests on, and one to hand on afterwards."""

    tested: RowRefs
    """The rows in only the tested columns, with the tests pending."""
    whole: RowRefs
    """The rows in all columns, with those transforms pending that can wait."""

    @classmethod
    def of(cls, rows: RowRefs, chain: Chain, columns: frozenset[str]) -> "Narrowed | None":
        """None unless every one of the rows is unread, and cheaper to read in these columns."""
        if not rows.slot.all():
            return None
        tested, whole = {}, {}
        for serial, places in by_key(rows.serial):
            lazy, pending = rows.blocks[serial]
            if (narrow := lazy.only(columns, len(places))) is None:
                return None
            now, later = split_chain(pending + chain)
            tested[serial], whole[serial] = BlockRef(narrow, now), BlockRef(lazy, later)
        return cls(*(RowRefs(each, rows.serial, rows.index, rows.slot) for each in (tested, whole)))


def compacted(run: Run, rows: RowRefs) -> RowRefs:
    """The same rows, in blocks that free all other rows as soon as they have been read."""
    return rows.wrapped(lambda lazy, places: _Selected(run, lazy, rows.index[places]))


class _Selected(LazyBlock):
    def __init__(self, run: Run, lazy: LazyBlock, index: Indices) -> None:
        self._run, self._lazy, self.row_bytes = run, lazy, lazy.row_bytes
        self._index: Indices | None = index
        self._lock, self.unrequested = threading.Lock(), True

    def take(self, index: Indices) -> Block:
        return self._load().take(index)

    def whole(self) -> Block | None:
        return self._load().whole()

    def prefetch(self, index: Indices) -> None:
        if self.unrequested:
            self.unrequested = False
            self._lazy.preload(self._load)

    def _load(self) -> LazyBlock:
        with self._lock:
            if self._index is not None:
                self._lazy = self._run.budget.hold(self._lazy.take(self._index))
                self._index = None
            return self._lazy
