"""One pass over a pipeline, cut into parts that are written as they fill."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from feedline.cache import format1
from feedline.cache.fingerprint import Hasher
from feedline.cache.journal import FORMAT, Journal, Saved
from feedline.cache.sizes import row_sizes
from feedline.data.refs import RowRefs
from feedline.data.stream import Position, Stream
from feedline.errors import ArgumentError, check_int, warn
from feedline.io.stores.local import write_atomically
from feedline.order.indices import Indices
from feedline.order.spec import ORDERS, OrderSpec
from feedline.plan.apply import check_whole_pass
from feedline.plan.logical import Op
from feedline.plan.passes import WithOrder, asked_order, compile_plan, fuse_transforms, order_of
from feedline.runtime.metrics import Metrics
from feedline.runtime.pools import OrderedMap, Task
from feedline.runtime.progress import counting
from feedline.runtime.run import Run, RunOptions
from feedline.scan import evaluated, running

PART_BYTES = 64 << 20
_MOST_WRITES = 4

Writer = Callable[[RowRefs, IO[bytes]], Any]
"""Writes rows that have nothing pending, and returns what their reader will need to know."""


class _Cut(NamedTuple):
    rows: RowRefs
    nbytes: int
    after: Position
    last: bool


@dataclass(frozen=True)
class Job:
    """The arguments that `cache` and `write_parquet` share. Making one checks them."""

    step: str
    op: Op
    seed: int
    key: str | None
    part_bytes: int
    options: RunOptions

    def __post_init__(self) -> None:
        check_whole_pass(self.step, self.op)
        check_int("seed", self.seed, least=0)
        check_int("part_bytes", self.part_bytes, least=1)
        if self.key is not None and not isinstance(self.key, str):
            raise ArgumentError(f'key must be a string such as "v1", but it is {self.key!r:.60}.')

    def fingerprints(self, *settings: object) -> list[str]:
        """Those that its rows may be stored under. The first is for new rows.

        A pipeline that asks for no order takes that of the rows which an earlier default stored.
        """
        hasher, own = Hasher(keyed=self.key is not None), order_of(self.op).version
        orders = [own] if asked_order(self.op) else range(own, 0, -1)
        values = (FORMAT, self.op, self.key, self.seed, settings)
        return [hasher.fingerprint(*values, order) for order in orders]

    def format1_fingerprint(self, *settings: object) -> str | None:
        return format1.fingerprint(self.op, self.key, self.seed, *settings)

    def new_journal(self, folder: Path, fingerprint: str) -> Journal:
        steps = ", ".join(op.describe() for op in fuse_transforms(self.op).walk())
        return Journal(folder, fingerprint, order_of(self.op).version, steps)

    def order(self, journal: Journal) -> OrderSpec:
        return asked_order(self.op) or ORDERS[journal.order]

    def finish(self, journal: Journal, suffix: str, write: Writer) -> None:
        """Write the parts that the journal lacks. The caller holds the folder's lock."""
        journal.start()
        metrics = Metrics()
        with running(self.op, self.options, metrics) as run:
            self._write_parts(run, journal, suffix, write)
        if skipped := sum(n for (_, event), n in metrics.events().items() if event == "skipped"):
            # What reads the folder later has no stats of this run to show them in.
            first = "".join(f" The first: {reason}" for reason in metrics.errors()[:1])
            warn(f"{self.step}: {skipped:,} rows were skipped, and are not in the folder.{first}")

    def _write_parts(self, run: Run, journal: Journal, suffix: str, write: Writer) -> None:
        def save(number: int, cut: _Cut) -> Saved:
            if not len(cut.rows):
                return Saved("", 0, 0, 0, None, None, True)
            path = journal.folder / f"part-{number:06d}{suffix}"
            details = write_atomically(path, partial(write, cut.rows))
            size = path.stat().st_size
            return Saved(path.name, len(cut.rows), cut.nbytes, size, details, cut.after, cut.last)

        position = journal.parts[-1].after if journal.parts else None
        spans, numbers = (
            compile_plan(WithOrder(self.op, self.order(journal))).open(run, self.seed, position),
            count(len(journal.parts)),
        )
        at_once = min(_MOST_WRITES, run.workers.tasks)
        with counting(self.step, sum(part.rows for part in journal.parts)) as advance:
            cuts = _cuts(run, spans, self.part_bytes, advance)
            tasks = (cut and Task(partial(save, next(numbers), cut)) for cut in cuts)
            for part in OrderedMap(run.submit, tasks, lambda writing, _: writing <= at_once):
                journal.add(part)


def _cuts(
    run: Run, spans: Stream, part_bytes: int, advance: Callable[[int], None]
) -> Iterator[_Cut | None]:
    """A part ends with the row that fills it. None says that work goes on."""
    held: list[RowRefs] = []
    nbytes = 0
    for span, sizes in evaluated(run, spans, _sizes):
        ends, start = np.cumsum(sizes), 0
        while start < len(ends):
            if nbytes >= part_bytes:  # Only now is the position after the part known.
                yield _Cut(RowRefs.concat(held), nbytes, span.before(start), False)
                held, nbytes = [], 0
            used = int(ends[start] - sizes[start])
            stop = min(len(ends), int(np.searchsorted(ends, used + part_bytes - nbytes)) + 1)
            held.append(span.rows[start:stop])
            nbytes, start = nbytes + int(ends[stop - 1]) - used, stop
        advance(len(ends))
        yield None
    yield _Cut(RowRefs.concat(held), nbytes, None, True)


def _sizes(rows: RowRefs) -> Indices:
    sizes = np.empty(len(rows), np.int64)
    for block, places in rows.taken():
        sizes[places] = row_sizes(block)
    return sizes
