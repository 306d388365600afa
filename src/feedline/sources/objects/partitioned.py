"""The source for a frame that Dask, Modin or Spark computes one partition at a time."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from feedline.data.block import Block
from feedline.data.origin import Origin, Origins
from feedline.data.refs import LazyBlock, RowRefs
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.stream import Position, Stream, numbered
from feedline.errors import DataError, StateError, check_columns
from feedline.ops.interleave import ENDED, interleave
from feedline.order.hashing import derive, permutation
from feedline.order.spec import PARTITION_FILE, OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.plan.read import Window
from feedline.runtime.pools import result_of
from feedline.runtime.task import UserCall, watched
from feedline.sources.objects.base import PythonSource
from feedline.sources.objects.frames import frame_columns
from feedline.sources.objects.values import mean_bytes

_SPAN_ROWS = 1 << 14
_SPAN_BYTES = 4 << 20
_CHECKED_ROWS = 16

_Computing: TypeAlias = Future[tuple[LazyBlock, int, int]] | None
"""A partition on its way, with its number of rows and its digest. None after the last one."""


class Partitioned(PythonSource):
    """A position is `[turn, digest, row]`, for each interleave slot if a shuffle follows.

    Engines do not promise to compute the same partition twice. So a position holds a digest of the
    current partition, by which a resume notices a difference.
    """

    kind = "partitions"
    counted = False
    scatters = True
    data_lies = "in an engine"

    def __init__(
        self,
        name: str,
        partitions: int,
        compute: Callable[[int], Any],
        names: Sequence[str],
        selected: ColumnNames,
    ) -> None:
        check_columns("source", selected or (), names)
        self._name, self._compute, self._names = name, compute, selected or tuple(names)
        self._partitions = partitions
        self._sizes: dict[int, Size] = {}

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        slot = partial(self._slot, scope, projection)
        shard = slice(scope.shard[0], None, scope.shard[1])
        if not scope.scatter:
            return slot(range(self._partitions)[shard], position)
        key = derive(scope.pass_seed, scope.order.fragments_key)
        order = permutation(key, self._partitions)[shard].tolist()
        count = max(1, min(scope.order.partition_slots, len(order)))
        turn, starts = position or (0, [None] * count)
        slots = [
            iter(()) if start == ENDED else slot(order[i :: len(starts)], start)
            for i, start in enumerate(starts)
        ]
        return interleave(slots, turn, _SPAN_BYTES)

    def _slot(
        self, scope: Scope, projection: Projection, partitions: Sequence[int], position: Position
    ) -> Stream:
        # Not a generator itself, so that every slot is computing before any is waited for.
        start = partial(self._start, scope, projection, partitions)
        return self._spans(
            scope, partitions, position, start, start(position[0] if position else 0)
        )

    def _spans(
        self,
        scope: Scope,
        partitions: Sequence[int],
        position: Position,
        start: Callable[[int], _Computing],
        computing: _Computing,
    ) -> Stream:
        turn, expected, row = position or (0, None, 0)
        while computing is not None:
            (lazy, rows, digest), number = result_of(computing), partitions[turn]
            computing = start(turn + 1)
            if expected not in (None, digest):
                raise StateError(
                    f"source: partition {number} of the {self._name} has other rows, or another "
                    "order, than when the state was saved. Sort within its partitions, or save "
                    "the frame as Parquet and use fl.read."
                )
            key = derive(scope.pass_seed, scope.order.rows_key, number)
            order = permutation(key, rows) if scope.scatter else np.arange(rows)
            for at in range(row, rows, _SPAN_ROWS):
                yield numbered(
                    RowRefs.of(lazy, order[at : at + _SPAN_ROWS]), turn, digest, first=at
                )
            turn, expected, row = turn + 1, None, 0

    def _start(
        self, scope: Scope, projection: Projection, partitions: Sequence[int], turn: int
    ) -> _Computing:
        run = scope.run

        def load() -> tuple[LazyBlock, int, int]:
            start = time.perf_counter()
            number = partitions[turn]
            with watched(UserCall(self.describe(), lambda _: (self.first_file + number, 0))):
                block = self._block(number, scope.pass_seed)
            run.metrics.meter(
                self.describe(), len(block), block.nbytes, time.perf_counter() - start
            )
            return run.budget.hold(block.only(projection)), len(block), _digest(block)

        return run.submit(load, io_bound=True) if turn < len(partitions) else None

    def _block(self, number: int, pass_seed: int = 0) -> Block:
        try:
            data, rows = frame_columns(self._compute(number))
        except Exception as error:
            raise DataError(
                f"source: partition {number} of the {self._name} cannot be computed "
                f"({type(error).__name__}: {str(error).strip():.2000})."
            ) from error
        origins = Origins.of(
            self.first_file + number, PARTITION_FILE.format(number), np.arange(rows), pass_seed
        )
        return Block(data, origins).select(self._names)

    def count(self) -> None:
        return None

    def reach(self, order: OrderSpec, window: Window) -> float:
        return window.reach(self._partitions, order.partition_slots)

    def shuffle_advice(self) -> str:
        return "give the frame smaller partitions"

    def fragments(self, order: OrderSpec) -> int:
        return self._partitions

    def size(self, order: OrderSpec) -> Size:
        """Estimated from the first partition that has rows."""
        if (most := order.sample_rows) not in self._sizes:
            with watched(UserCall(self.describe())):
                block = next(filter(len, map(self._block, range(self._partitions))), None)
            sample = block.slice(0, min(len(block), most)).rows() if block else []
            self._sizes[most] = Size(len(block or ()) * self._partitions, mean_bytes(sample))
        return self._sizes[most]

    @property
    def schema(self) -> Schema:
        return Schema(self._names)

    def content(self) -> object:
        return self._compute

    def signature(self) -> str:
        return f"source({self._name}, {self._partitions} partitions)"

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return [Origin(PARTITION_FILE.format(file), offset) for offset in offsets]

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [f"partition {file} of the {self._name}, row {offset}" for offset in offsets]


def _digest(block: Block) -> int:
    """A digest of the length, and of the text and the integers in a few rows.

    Floats are left out: a sum that an engine adds up in another order differs in its last digit.
    """
    spread = np.linspace(0, len(block) - 1, min(len(block), _CHECKED_ROWS)).astype(np.int64)
    cells = [cell for row in block.take(spread).rows() for cell in row.values()]
    return derive(len(block), *(cell for cell in cells if type(cell) in (str, int))) >> 32
