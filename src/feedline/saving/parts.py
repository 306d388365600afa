"""One pass over a pipeline, cut into parts that are written as they fill."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from feedline.core.errors import ArgumentError, check_int, warn
from feedline.core.node import Node, Scope
from feedline.core.order import Indices
from feedline.core.progress import counting
from feedline.core.rows import Rows
from feedline.core.stream import Position, Stream
from feedline.engine.ledger import Ledger
from feedline.engine.scan import evaluated, running
from feedline.engine.workers import ExecutorChoice, check_workers
from feedline.saving.journal import Journal, Saved
from feedline.saving.sizes import row_sizes
from feedline.steps.apply import check_whole_pass
from feedline.storage.small_files import write_atomically

PART_BYTES = 64 << 20
_MOST_WRITES = 4

Writer = Callable[[Rows, IO[bytes]], Any]
"""Writes rows that have nothing pending, and returns what their reader will need to know."""


class _Cut(NamedTuple):
    rows: Rows
    nbytes: int
    after: Position
    last: bool


@dataclass(frozen=True)
class Job:
    """The arguments that `cache` and `write_parquet` share. Making one checks them."""

    step: str
    node: Node
    seed: int
    key: str | None
    part_bytes: int
    executor: ExecutorChoice
    workers: int | None

    def __post_init__(self) -> None:
        check_whole_pass(self.step, self.node)
        check_int("seed", self.seed, least=0)
        check_int("part_bytes", self.part_bytes, least=1)
        check_workers(self.executor, self.workers)
        if self.key is not None and not isinstance(self.key, str):
            raise ArgumentError(f'key must be a string such as "v1", but it is {self.key!r:.60}.')

    def describe(self) -> str:
        return ", ".join(node.describe() for node in self.node.walk())

    def finish(self, journal: Journal, suffix: str, write: Writer) -> None:
        """Write the parts that the journal lacks. The caller holds the folder's lock."""
        journal.start()
        ledger = Ledger()
        with running(self.node, self.seed, self.executor, self.workers, ledger) as scope:
            self._write_parts(scope, journal, suffix, write)
        if skipped := sum(n for (_, event), n in ledger.tally().items() if event == "skipped"):
            # What reads the folder later has no stats of this run to show them in.
            first = "".join(f" The first: {reason}" for reason in ledger.forgiven()[:1])
            warn(f"{self.step}: {skipped:,} rows were skipped, and are not in the folder.{first}")

    def _write_parts(self, scope: Scope, journal: Journal, suffix: str, write: Writer) -> None:
        def save(number: int, cut: _Cut) -> Saved:
            if not len(cut.rows):
                return Saved("", 0, 0, 0, None, None, True)
            path = journal.folder / f"part-{number:06d}{suffix}"
            details = write_atomically(path, partial(write, cut.rows))
            size = path.stat().st_size
            return Saved(path.name, len(cut.rows), cut.nbytes, size, details, cut.after, cut.last)

        writing: deque[Future[Saved]] = deque()

        def record(leave: int) -> None:
            while writing and (len(writing) > leave or writing[0].done()):
                # A part that failed stays first in line, so none after it is ever recorded.
                journal.add(writing[0].result())
                writing.popleft()

        position = journal.parts[-1].after if journal.parts else None
        spans = self.node.open(scope, position)
        with counting(self.step, sum(part.rows for part in journal.parts)) as advance:
            try:
                for cut in _cuts(scope, spans, self.part_bytes, advance):
                    if cut is not None:
                        number = len(journal.parts) + len(writing)
                        writing.append(scope.runtime.submit(save, number, cut))
                    record(min(_MOST_WRITES, scope.runtime.workers))
            finally:
                record(0)


def _cuts(
    scope: Scope, spans: Stream, part_bytes: int, advance: Callable[[int], None]
) -> Iterator[_Cut | None]:
    """A part ends with the row that fills it. None says that work goes on."""
    held: list[Rows] = []
    nbytes = 0
    for span, sizes in evaluated(scope, spans, _sizes):
        ends, start = np.cumsum(sizes), 0
        while start < len(ends):
            if nbytes >= part_bytes:  # Only now is the position after the part known.
                yield _Cut(Rows.concat(held), nbytes, span.before(start), False)
                held, nbytes = [], 0
            used = int(ends[start] - sizes[start])
            stop = min(len(ends), int(np.searchsorted(ends, used + part_bytes - nbytes)) + 1)
            held.append(span.rows[start:stop])
            nbytes, start = nbytes + int(ends[stop - 1]) - used, stop
        advance(len(ends))
        yield None
    yield _Cut(Rows.concat(held), nbytes, None, True)


def _sizes(rows: Rows) -> Indices:
    sizes = np.empty(len(rows), np.int64)
    for part, places in rows.by_part():
        sizes[places] = row_sizes(part.cargo.take(rows.index[places]))
    return sizes
