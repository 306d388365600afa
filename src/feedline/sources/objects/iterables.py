"""Sources that can only be read from their start: generator functions and iterable datasets."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from feedline.data import column
from feedline.data.block import Block, Columns, Row, columns_of, names_in
from feedline.data.origin import Origins
from feedline.data.refs import RowRefs
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.stream import Position, Stream, numbered
from feedline.errors import ArgumentError, DataError, FeedlineError, check_columns
from feedline.order.spec import ORDER_1, PYTHON_FILE, OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.runtime.task import UserCall, check_still_wanted, watched
from feedline.sources.objects.base import DataLocation, PythonSource
from feedline.sources.objects.frames import frame_columns, is_frame
from feedline.sources.objects.values import ITEM, as_row, raw_row, stored_bytes

_MOST_ROWS = 4096
_SAMPLE_ROWS = ORDER_1.sample_rows
_ROWS_BETWEEN_CHECKS = 8
_MOST_WAIT_SECONDS = 0.05
"""How long the rows of a slow iterator are held back to make a larger block."""
_SAME_ROWS = "Each time that it is started, it must give the same rows from the beginning."


class _Items(NamedTuple):
    """Consecutive rows, with the number of the first and their count."""

    data: Columns
    first: int
    rows: int


class Replayed(PythonSource):
    """An iterable, or a function that returns one. A position is `[row]`.

    A resume reaches its position by reading the rows before it again. The iterator stays on one
    thread, as a database cursor inside it may have to.
    """

    kind = "iterable"
    counted = False
    scatters = False
    data_lies: DataLocation = "behind code"

    def __init__(
        self,
        given: Iterable[Any] | Callable[[], Iterable[Any]],
        name: str,
        selected: ColumnNames,
        *,
        raw: bool = False,
    ) -> None:
        self._given, self._name, self.selected, self._raw = given, name, selected, raw
        self._had_rows = False

    def content(self) -> object:
        return self._given, self.first_rows

    def _start(self) -> Iterable[Any]:
        given = self._given
        return _iterate(given) if isinstance(given, Iterable) else given()

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        run, skip = scope.run, position[0] if position else 0
        end, start = 0, time.perf_counter()
        call = UserCall(self.describe(), lambda row: (self.first_file, row))
        items = self._items(self.selected, skip, run.sizes.chunk_bytes, call)
        while True:
            with watched(call):
                call.seen = (call.row, time.monotonic())
                if (found := next(items, None)) is None:
                    break
            data, first, rows = found
            if (end := first + rows) <= skip:
                check_still_wanted()  # A replay may be long.
                continue
            self._had_rows = True
            origins = Origins.of(
                self.first_file, PYTHON_FILE, np.arange(first, end), scope.pass_seed
            )
            block = Block(data, origins).slice(max(0, skip - first), rows)
            block = block.select(self.selected) if self.selected else block
            run.metrics.meter(
                self.describe(), len(block), block.nbytes, time.perf_counter() - start
            )
            held = run.budget.hold(block.only(projection))
            yield numbered(RowRefs.of(held, np.arange(len(block))), first=max(first, skip))
            start = time.perf_counter()
        if end <= skip and (position or self._had_rows):
            raise DataError(f"source: {self._name} had more rows before than now. {_SAME_ROWS}")

    def _items(
        self, names: ColumnNames, skip: int = 0, nbytes: int = 0, call: UserCall | None = None
    ) -> Generator[_Items, None, None]:
        """Runs of items of about `nbytes`, or a table each. Items before `skip` have no data."""
        rows: list[Row] = []
        done, deadline, room, call = 0, 0.0, nbytes, call or UserCall("")
        try:
            for item in self._start():
                if type(item) is not dict and not self._raw and is_frame(item):
                    if rows:
                        yield _Items(columns_of(rows), done - len(rows), len(rows))
                    rows, (data, length) = [], frame_columns(item)
                    if length:
                        yield _Items(data, done, length)
                    call.row = done = done + length
                    continue
                if done >= skip:
                    rows.append(raw_row(item) if self._raw else as_row(item, names))
                    if not len(rows) % _ROWS_BETWEEN_CHECKS:
                        room -= column.rows_bytes(rows[-_ROWS_BETWEEN_CHECKS:])
                call.row = done = done + 1
                if room <= 0 or len(rows) >= _MOST_ROWS or time.monotonic() > deadline:
                    yield _Items(columns_of(rows), done - len(rows), len(rows))
                    rows, room, deadline = [], nbytes, time.monotonic() + _MOST_WAIT_SECONDS
        except Exception as error:
            if rows:
                yield _Items(columns_of(rows), done - len(rows), len(rows))
            own = isinstance(error, FeedlineError)
            reason = f"{error}" if own else f"{type(error).__name__}: {error}"
            raise DataError(f"source({self._name}): row {done}: {reason.rstrip('.')}.") from error
        if rows:
            yield _Items(columns_of(rows), done - len(rows), len(rows))

    @cached_property
    def first_rows(self) -> list[Row]:
        """A sample, read only when a shuffle, a cache or `columns` needs it."""
        self._check_restarts()
        rows: list[Row] = []
        call = UserCall(self.describe())
        with watched(call), closing(self._items(self.selected, call=call)) as runs:
            for data, _, length in runs:
                block = Block(data, Origins.of(0, PYTHON_FILE, np.arange(length), 0))
                rows += block.slice(0, min(length, _SAMPLE_ROWS - len(rows))).rows()
                if len(rows) == _SAMPLE_ROWS:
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
            with closing(self._items(None)) as runs:
                for data, first, _ in runs:
                    names |= dict.fromkeys(names_in(data))
                    if first >= _MOST_ROWS or names.keys() >= set(self.selected or ()):
                        break
        except DataError:
            return  # They are tuples, or the failure will be met again in its turn.
        check_columns("source", self.selected or (), names or None)

    def count(self) -> None:
        return None

    def shuffled_bytes(self) -> float:
        return 0

    def size(self, order: OrderSpec) -> Size:
        rows = self.first_rows
        # A power of two, so that ranks agree even if the iterator augments its rows at random.
        row_bytes = 1 << (stored_bytes(rows) // max(1, len(rows))).bit_length()
        return Size(len(rows) if len(rows) < _SAMPLE_ROWS else math.inf, row_bytes)

    @property
    def schema(self) -> Schema:
        return Schema((ITEM,) if self._raw else self.selected)

    def signature(self) -> str:
        return f"source({self._name})"


def _iterate(iterable: Iterable[Any]) -> Iterator[Any]:
    yield from iterable
