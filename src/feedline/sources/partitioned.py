"""Frames that another engine computes, a partition at a time."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from feedline.core.block import Block
from feedline.core.errors import DataError, StateError, check_columns
from feedline.core.node import Scope, Size
from feedline.core.order import derive, permutation
from feedline.core.origin import Origin, Origins
from feedline.core.rows import Ready, Rows
from feedline.core.stream import Position, Stream, numbered
from feedline.core.transform import Known
from feedline.sources.frames import frame_columns
from feedline.sources.in_python import InPython
from feedline.sources.strands import ENDED, interleave
from feedline.sources.values import SAMPLED_ROWS, stored_bytes

_STRANDS = 4
"""It shapes the order. A shuffle holds this many partitions, so that its windows span several."""
_SPAN_ROWS = 1 << 14
_CHECKED_ROWS = 16

_Coming: TypeAlias = Future[Block] | None


class Partitioned(InPython):
    """A position is `[turn, check, row]`, for each strand if a shuffle follows.

    Engines do not promise to compute the same partition twice. `check` is a digest of the one in
    hand, so that a resume notices.
    """

    counted = False
    data_lies = "in an engine"

    def __init__(
        self,
        name: str,
        partitions: int,
        compute: Callable[[int], Any],
        names: Sequence[str],
        selected: Known,
    ) -> None:
        check_columns("source", selected or (), names)
        self._name, self._compute, self._names = name, compute, selected or tuple(names)
        self._partitions = partitions

    def open(self, scope: Scope, position: Position) -> Stream:
        hand = slice(scope.hand[0], None, scope.hand[1])
        if not scope.scatter:
            return self._strand(scope, range(self._partitions)[hand], position)
        order = permutation(derive(scope.salt, "pieces"), self._partitions)[hand].tolist()
        turn, positions = position or (0, [None] * max(1, min(_STRANDS, len(order))))
        strands = [
            iter(()) if start == ENDED else self._strand(scope, order[i :: len(positions)], start)
            for i, start in enumerate(positions)
        ]
        return interleave(strands, turn, _SPAN_ROWS)

    def _strand(self, scope: Scope, partitions: Sequence[int], position: Position) -> Stream:
        # Not a generator itself, so that every strand is computing before any is waited for.
        first = self._start(scope, partitions, position[0] if position else 0)
        return self._spans(scope, partitions, position, first)

    def _spans(
        self, scope: Scope, partitions: Sequence[int], position: Position, coming: _Coming
    ) -> Stream:
        turn, expected, row = position or (0, None, 0)
        while coming is not None:
            block, number = coming.result(), partitions[turn]
            coming, check = self._start(scope, partitions, turn + 1), _check(block)
            if expected not in (None, check):
                raise StateError(
                    f"source: partition {number} of the {self._name} has other rows, or another "
                    "order, than when the state was saved. Sort within its partitions, or save "
                    "the frame as Parquet and use fl.read."
                )
            cargo, key = Ready(block.only(scope.wanted)), derive(scope.salt, "rows", number)
            order = permutation(key, len(block)) if scope.scatter else np.arange(len(block))
            for at in range(row, len(block), _SPAN_ROWS):
                yield numbered(Rows.of(cargo, order[at : at + _SPAN_ROWS]), turn, check, first=at)
            turn, expected, row = turn + 1, None, 0

    def _start(self, scope: Scope, partitions: Sequence[int], turn: int) -> _Coming:
        runtime = scope.runtime

        def load() -> Block:
            start = time.perf_counter()
            block = self._block(partitions[turn], runtime.register(self), scope.salt)
            seconds = time.perf_counter() - start
            runtime.meter(self.describe(), rows=len(block), nbytes=block.nbytes, seconds=seconds)
            return block

        return runtime.submit(load, remote=True) if turn < len(partitions) else None

    def _block(self, number: int, file: int = 0, salt: int = 0) -> Block:
        try:
            data, rows = frame_columns(self._compute(number))
        except Exception as error:
            raise DataError(
                f"source: partition {number} of the {self._name} cannot be computed "
                f"({type(error).__name__}: {str(error).strip():.2000})."
            ) from error
        origins = Origins.of(file + number, _partition(number), np.arange(rows), salt)
        return Block(data, origins).select(self._names)

    def count(self) -> None:
        return None

    @property
    def pieces(self) -> int:
        return self._partitions

    @cached_property
    def size(self) -> Size:
        """From the first partition that has rows."""
        block = next(filter(len, map(self._block, range(self._partitions))), None)
        if block is None:
            return Size(0, 1)
        sample = block.slice(0, min(len(block), SAMPLED_ROWS)).rows()
        return Size(len(block) * self._partitions, max(1, stored_bytes(sample) // len(sample)))

    @property
    def columns(self) -> Known:
        return self._names

    def describe(self) -> str:
        return f"source({self._name}, {self._partitions} partitions)"

    def origin(self, file: int, offset: int) -> Origin:
        return Origin(_partition(file), offset)

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        return [f"partition {file} of the {self._name}, row {offset}" for offset in offsets]


def _partition(number: int) -> str:
    return f"<partition {number}>"


def _check(block: Block) -> int:
    """A digest of the length, and of the text and the integers in a few rows.

    Floats are left out: a sum that an engine adds up in another order differs in its last digit.
    """
    spread = np.linspace(0, len(block) - 1, min(len(block), _CHECKED_ROWS)).astype(np.int64)
    cells = [cell for row in block.take(spread).rows() for cell in row.values()]
    return derive(len(block), *(cell for cell in cells if type(cell) in (str, int))) >> 32
