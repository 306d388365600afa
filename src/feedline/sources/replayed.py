"""Sources that can only be read from their start: generator functions and iterable datasets."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from feedline.core.block import Block, Columns, Row, by_name, columns_of
from feedline.core.errors import ArgumentError, DataError, FeedlineError, check_columns
from feedline.core.node import Scope, Size
from feedline.core.origin import Origins
from feedline.core.process import check_still_wanted
from feedline.core.rows import Rows
from feedline.core.stream import Position, Stream, numbered
from feedline.core.transform import Known
from feedline.sources.frames import frame_columns, is_frame
from feedline.sources.in_python import NAME, InPython, Whereabouts
from feedline.sources.values import SAMPLED_ROWS, as_row, stored_bytes

_MOST_ROWS = 4096
_PATIENCE = 0.05
"""The seconds for which a slow iterator's rows are held back to make a larger block."""
_SAME_ROWS = "Each time that it is started, it must give the same rows from the beginning."


class _Run(NamedTuple):
    """Consecutive rows."""

    data: Columns
    first: int
    rows: int


class Replayed(InPython):
    """A position is `[row]`, and is reached by reading the rows before it again.

    The iterator stays on one thread, as a database cursor inside it may have to.
    """

    counted = False
    scatters = False
    data_lies: ClassVar[Whereabouts] = "behind code"

    def __init__(self, start: Callable[[], Iterable[Any]], name: str, selected: Known) -> None:
        self._start, self._name, self._selected = start, name, selected
        self._had_rows = False

    def identity(self) -> object:
        return self._start, self._selected, self.first_rows

    def open(self, scope: Scope, position: Position) -> Stream:
        runtime = scope.runtime
        file, skip = runtime.register(self), position[0] if position else 0
        most, end, start = [1], 0, time.perf_counter()
        for data, first, rows in self._runs(self._selected, skip, most):
            end = first + rows
            if end <= skip:
                check_still_wanted()  # A replay may be long.
                continue
            self._had_rows = True
            origins = Origins.of(file, NAME, np.arange(first, end), scope.salt)
            block = Block(data, origins).slice(max(0, skip - first), rows)
            most[0] = max(1, min(2 * rows, _MOST_ROWS, rows * runtime.chunk_bytes // block.nbytes))
            block = block.select(self._selected) if self._selected else block
            seconds = time.perf_counter() - start
            runtime.meter(self.describe(), rows=len(block), nbytes=block.nbytes, seconds=seconds)
            yield numbered(Rows.ready(block.only(scope.wanted)), first=max(first, skip))
            start = time.perf_counter()
        if end <= skip and (position or self._had_rows):
            raise DataError(f"source: {self._name} had more rows before than now. {_SAME_ROWS}")

    def _runs(self, names: Known, skip: int, most: list[int]) -> Iterator[_Run]:
        """Runs of up to `most[0]` items, or a table each. Items before `skip` have no data."""
        rows: list[Row] = []
        done, deadline = 0, 0.0
        try:
            for item in self._start():
                if type(item) is not dict and is_frame(item):
                    if rows:
                        yield _Run(columns_of(rows), done - len(rows), len(rows))
                    rows, (data, length) = [], frame_columns(item)
                    if length:
                        yield _Run(data, done, length)
                    done += length
                    continue
                if done >= skip:
                    rows.append(as_row(item, names))
                done += 1
                if len(rows) >= most[0] or time.monotonic() > deadline:
                    yield _Run(columns_of(rows), done - len(rows), len(rows))
                    rows, deadline = [], time.monotonic() + _PATIENCE
        except Exception as error:
            if rows:
                yield _Run(columns_of(rows), done - len(rows), len(rows))
            own = isinstance(error, FeedlineError)
            reason = f"{error}" if own else f"{type(error).__name__}: {error}"
            raise DataError(f"source({self._name}): row {done}: {reason.rstrip('.')}.") from error
        if rows:
            yield _Run(columns_of(rows), done - len(rows), len(rows))

    @cached_property
    def first_rows(self) -> list[Row]:
        """A sample, read only when a shuffle, a cache or `columns` needs it."""
        self._check_restarts()
        rows: list[Row] = []
        with closing(self._runs(self._selected, 0, [1])) as runs:  # type: ignore[type-var]
            for data, _, length in runs:
                block = Block(data, Origins.of(0, NAME, np.arange(length), 0))
                rows += block.slice(0, min(length, SAMPLED_ROWS - len(rows))).rows()
                if len(rows) == SAMPLED_ROWS:
                    break
        self._had_rows |= bool(rows)
        return rows

    def _check_restarts(self) -> None:
        try:
            first, second = self._start(), self._start()
        except Exception:
            return  # Reading fails in the same way, and says where.
        if first is second and isinstance(first, Iterator):
            raise ArgumentError(
                f"source: {self._name} gives one and the same iterator. {_SAME_ROWS}"
            )

    def check_names(self) -> None:
        """Refuse a name in `columns` that none of the first dicts or tables has."""
        names: dict[str, None] = {}
        self._check_restarts()
        try:
            with closing(self._runs(None, 0, [1])) as runs:  # type: ignore[type-var]
                for data, first, _ in runs:
                    names |= dict.fromkeys(by_name(data))
                    if first >= _MOST_ROWS or names.keys() >= set(self._selected or ()):
                        break
        except DataError:
            return  # They are tuples, or the failure will be met again in its turn.
        check_columns("source", self._selected or (), names or None)

    def count(self) -> None:
        return None

    @property
    def size(self) -> Size:
        rows = self.first_rows
        # A power of two, so that ranks agree even if the iterator augments its rows at random.
        row_bytes = 1 << (stored_bytes(rows) // max(1, len(rows))).bit_length()
        return Size(len(rows) if len(rows) < SAMPLED_ROWS else math.inf, row_bytes)

    @property
    def columns(self) -> Known:
        return self._selected

    def describe(self) -> str:
        return f"source({self._name})"
