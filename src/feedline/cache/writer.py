"""One pass over a pipeline, cut into parts that are written as they fill."""

import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.cache import format1
from feedline.cache.fingerprint import Hasher
from feedline.cache.journal import FORMAT, Journal, SavedPart
from feedline.data import column
from feedline.data.block import Block
from feedline.data.column import ABSENT, Column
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
from feedline.sources.objects.values import stored_bytes

PART_BYTES = 64 << 20
_MAX_WRITES = 4
_SCALAR = 8
_NUMBERS = frozenset([int, float, bool])

log = logging.getLogger(__name__)

WritePart: TypeAlias = Callable[[RowRefs, IO[bytes]], Any]
"""Writes rows that have nothing pending, and returns what their reader will need to know."""


class _PartRows(NamedTuple):
    rows: RowRefs
    nbytes: int
    after: Position
    last: bool


@dataclass(frozen=True)
class WriteJob:
    """The arguments that `cache` and `write_parquet` share. Making one checks them."""

    step: str
    op: Op
    seed: int
    key: str | None
    part_bytes: int
    options: RunOptions
    part_rows: int = sys.maxsize

    def __post_init__(self) -> None:
        check_whole_pass(self.step, self.op)
        check_int("seed", self.seed, least=0)
        check_int("part_bytes", self.part_bytes, least=1)
        if self.key is not None and not isinstance(self.key, str):
            raise ArgumentError(f'key must be a string such as "v1", but it is {self.key!r:.60}.')

    def fingerprints(self, *settings: object) -> list[str]:
        """The fingerprints that its rows may be stored under. New rows get the first.

        A pipeline that asks for no order also takes rows that were stored in an earlier one.
        """
        hasher, own = Hasher(keyed=self.key is not None), order_of(self.op).version
        orders = [own] if asked_order(self.op) else range(own, 0, -1)
        values = (FORMAT, self.op, self.key, int(self.seed), settings)
        return [hasher.fingerprint(*values, order) for order in orders]

    def format1_fingerprint(self, *settings: object) -> str | None:
        return format1.fingerprint(self.op, self.key, self.seed, *settings)

    def new_journal(self, folder: Path, fingerprint: str) -> Journal:
        steps = ", ".join(op.describe() for op in fuse_transforms(self.op).walk())
        return Journal(folder, fingerprint, order_of(self.op).version, steps)

    def order(self, journal: Journal) -> OrderSpec:
        return asked_order(self.op) or ORDERS[journal.order]

    def log_state(self, journal: Journal) -> None:
        if journal.complete:
            state = f"already holds all {journal.rows:,} rows"
        elif journal.parts:
            state = f"holds the first {journal.rows:,} rows, so writing resumes after them"
        else:
            state = "has no rows of this pipeline, so they are written now"
        log.info("%s: %s %s.", self.step, journal.folder, state)

    def finish(self, journal: Journal, suffix: str, write: WritePart) -> None:
        """Write the parts that the journal lacks. The caller holds the folder's lock."""
        written: dict[int, SavedPart] = {}

        def save(number: int, part: _PartRows) -> None:
            written[number] = _saved(journal.folder / f"part-{number:06d}{suffix}", part, write)

        def record() -> None:
            while part := written.pop(len(journal.parts), None):
                journal.add(part)

        journal.start()
        metrics = Metrics()
        try:
            with running(self.op, self.options, metrics) as run:
                for _ in run.each_in_context(self._saves(run, journal, save)):
                    record()
        finally:
            record()  # A run that stops early waits for the writes that have begun.
        if skipped := sum(n for (_, event), n in metrics.events().items() if event == "skipped"):
            # What reads the folder later has no stats of this run to show them in.
            first = "".join(f" The first: {reason}" for reason in metrics.errors()[:1])
            warn(f"{self.step}: {skipped:,} rows were skipped, and are not in the folder.{first}")

    def _saves(
        self, run: Run, journal: Journal, save: Callable[[int, _PartRows], None]
    ) -> Iterator[None]:
        """Run `save` for each part on the workers. Yields whenever the next in order is done."""

        def has_room(writes: int, nbytes: float) -> bool:
            """A write copies its rows, so it counts against the budget for tasks."""
            return (
                writes <= min(_MAX_WRITES, run.workers.tasks) and nbytes < run.budget.limits.tasks
            )

        def task(part: _PartRows | None) -> Task[None] | None:
            return part and Task(partial(save, next(numbers), part), part.rows.nbytes)

        plan = compile_plan(WithOrder(self.op, self.order(journal)))
        spans = plan.open(run, self.seed, journal.parts[-1].after if journal.parts else None)
        numbers = count(len(journal.parts))
        with counting(self.step, journal.rows) as advance:
            parts = _cut_into_parts(run, spans, self.part_bytes, self.part_rows, advance)
            yield from OrderedMap(run.submit, map(task, parts), has_room)


def _saved(path: Path, part: _PartRows, write: WritePart) -> SavedPart:
    if not len(part.rows):
        return SavedPart("", 0, 0, 0, None, None, True)
    details = write_atomically(path, partial(write, part.rows))
    size = path.stat().st_size
    return SavedPart(path.name, len(part.rows), part.nbytes, size, details, part.after, part.last)


def _cut_into_parts(
    run: Run, spans: Stream, part_bytes: int, part_rows: int, advance: Callable[[int], None]
) -> Iterator[_PartRows | None]:
    """Yield each part once a row has filled it, and None after each span to hand back control."""

    def measured(rows: RowRefs) -> tuple[RowRefs, Indices]:
        sizes = np.empty(len(rows), np.int64)
        for block, places in rows.taken():
            sizes[places] = row_sizes(block)
        return run.budget.held(rows), sizes

    def joined() -> RowRefs:
        rows = RowRefs.concat(held)
        held.clear()
        return rows

    held: list[RowRefs] = []
    nbytes, room = 0, part_rows
    for span, (rows, sizes) in evaluated(run, spans, measured):
        ends, start = np.cumsum(sizes), 0
        while start < len(ends):
            if nbytes >= part_bytes or not room:  # Only now is the position after the part known.
                yield _PartRows(joined(), nbytes, span.before(start), False)
                nbytes, room = 0, part_rows
            used = int(ends[start] - sizes[start])
            full = int(np.searchsorted(ends, used + part_bytes - nbytes)) + 1
            stop = min(len(ends), full, start + room)
            held.append(rows[start:stop])
            nbytes, room, start = nbytes + int(ends[stop - 1]) - used, room - (stop - start), stop
        advance(len(ends))
        yield None
    yield _PartRows(joined(), nbytes, None, True)


def row_sizes(block: Block) -> Indices:
    """The size of each row, by a measure that depends on its values alone.

    Parts are cut by it, and must not depend on how blocks were cut. So it gives the same for a
    list of objects as for the array that `column.compact` makes of them.
    """
    sizes = np.ones(len(block), np.int64)
    for start, some in block.narrow_slices():
        for values in some.columns.values():
            sizes[start : start + len(some)] += _of_column(values)
    return sizes


def _of_column(values: Column) -> Indices | int:
    if isinstance(values, list):
        return np.fromiter(map(_of_object, values), np.int64, len(values))
    if isinstance(values, np.ndarray):
        return _SCALAR if values.ndim == 1 else int(values[:1].nbytes)
    return _of_arrow(values)


def _of_object(cell: Any) -> int:
    if isinstance(cell, str):
        return len(cell) if cell.isascii() else len(cell.encode(errors="surrogatepass"))
    if type(cell) is list and cell and type(cell[0]) in _NUMBERS:
        return _SCALAR * len(cell)
    return 0 if cell is None or cell is ABSENT else stored_bytes(cell)


def _of_arrow(array: pa.Array) -> Indices:
    kind, types = array.type, pa.types
    sizes: Indices
    if column.is_text(kind) or types.is_binary(kind) or types.is_large_binary(kind):
        sizes = pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    elif column.is_list(kind) or types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        if column.is_number(kind.value_type):
            return lengths * max(1, kind.value_type.bit_width // 8)  # type: ignore[no-any-return]
        so_far = np.append(0, np.cumsum(_of_arrow(array.flatten())))
        sizes = np.diff(so_far[np.append(0, np.cumsum(lengths))])
    elif types.is_struct(kind):
        sizes = sum(map(_of_arrow, array.flatten()), np.zeros(len(array), np.int64))
    elif types.is_map(kind):
        return _of_arrow(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    elif isinstance(kind, pa.BaseExtensionType):
        return _of_arrow(array.storage)
    elif types.is_dictionary(kind):
        return _of_arrow(array.dictionary_decode())
    else:
        width = kind.byte_width if types.is_fixed_size_binary(kind) else _SCALAR
        sizes = array.is_valid().to_numpy(zero_copy_only=False) * width
    return sizes
