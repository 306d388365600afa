"""A shuffle's window in memory, copied into parts so that it can be freed as it is used.

Shuffled rows point into every block of their window, so no block could be freed before the last
row, and the next window, which is read meanwhile, would double the memory. Each task would also
gather from hundreds of blocks. So the window is copied a run of blocks at a time, in the order in
which it was read, and each run is split among the parts of the output. No row changes its place.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from feedline.data.refs import InMemory, RowRefs
from feedline.order.indices import Indices, by_key
from feedline.runtime.gather import LONG_ROW_BYTES, gather
from feedline.runtime.pools import OrderedMap, Task, result_of
from feedline.runtime.run import Run

_PARTS, _MOST_RUNS, _LEADS = 8, 8, 32
_LEAST_RUN_CHUNKS = 16


def in_parts(run: Run, rows: RowRefs) -> Iterator[RowRefs]:
    """The same rows, in parts that share no block, if the window is large enough to need that.

    For memory to be freed, the caller must drop `rows`, and drop each part before it takes the
    next.
    """
    nbytes, lead = rows.nbytes, len(rows) // _LEADS
    runs = int(min(_MOST_RUNS, nbytes / (_LEAST_RUN_CHUNKS * run.sizes.chunk_bytes)))
    if runs < 2 or nbytes < LONG_ROW_BYTES * len(rows) or len(rows.blocks) < 2 * runs or not lead:
        yield rows
        return
    # The first batches do not wait for the copy. The rows after them are copied by themselves, so
    # that nothing downstream still points into the whole window when its runs are to be freed.
    yield rows[:lead]
    rows.prefetch()
    yield result_of(run.submit(partial(_copied, run, rows[lead : 2 * lead].pruned())))
    rows = rows[2 * lead :]

    part_of = np.arange(len(rows)) * _PARTS // len(rows)
    run_of = np.searchsorted(sorted(rows.blocks), rows.serial) * runs // len(rows.blocks)
    keys, places = zip(*by_key(run_of * _PARTS + part_of), strict=True)
    pieces = [rows[each].pruned() for each in reversed(places)]
    del rows

    def tasks() -> Iterator[Task[RowRefs]]:
        while pieces:
            yield Task(partial(_copied, run, pieces.pop()))

    with closing(OrderedMap(run.submit, tasks(), lambda n, _: n < 2 * run.workers.count)) as done:
        copies = list(done)
    parts = [
        _in_order([copies[n] for n in own], [places[n] for n in own])
        for _, own in reversed(by_key(np.array(keys) % _PARTS))
    ]
    del copies
    while parts:
        yield parts.pop()


def _copied(run: Run, rows: RowRefs) -> RowRefs:
    """The rows in blocks of their own. If some are spilled or made on demand, none is copied."""
    try:
        if any(ref.lazy.whole() is None for ref in rows.blocks.values()):
            return rows
    except Exception:  # It is raised again for the task that needs the rows.
        return rows
    groups, _ = gather(rows, lambda _: None, joined=True)
    copies = [RowRefs.of(run.budget.hold(b), np.arange(len(b)), chain) for chain, b, _ in groups]
    copied = replace(RowRefs.merge(copies, [each.places for each in groups]), slot=rows.slot)
    copied = copied.made_of(rows)
    # A digest sums the keys that are known, and must not show whether rows were copied.
    known = all(isinstance(ref.lazy, InMemory) for ref in rows.blocks.values())
    return copied if known or np.array_equal(copied.keys(), rows.keys()) else rows


def _in_order(parts: list[RowRefs], places: list[Indices]) -> RowRefs:
    return RowRefs.concat(parts)[np.argsort(np.concatenate(places))]
