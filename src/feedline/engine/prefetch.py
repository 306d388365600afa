"""Keeping the workers busy, in order, within a number of bytes.

How much goes into a task follows from sizes and timings, and so differs from run to run. That is
safe because neither rows nor positions depend on where blocks are cut.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from feedline.core.runtime import Plan, Runtime, S
from feedline.core.stream import Before, Reader, Span
from feedline.engine.fusion import Cost, Overflow, task_cost

T = TypeVar("T")

_REASONABLE = 256 << 20
_FILLING_TOLERATED = 3


@dataclass(frozen=True)
class Grain:
    """How finely work is cut. Tests vary it to show that it never matters."""

    task_bytes: int = 4 << 20
    most_bytes: int = 32 << 20
    bytes_an_array: int = 24 << 10
    task_rows: int = 1 << 17
    task_seconds: float = 0.1
    first_task_rows: int = 1
    chunk_bytes: int = 1 << 20
    first_chunk_bytes: int = 64 << 10
    by_span: bool = False
    """A task takes the rows at hand and waits for no more, since those may be far larger."""


class Room(NamedTuple):
    """How much work may be under way."""

    tasks: int
    nbytes: float
    always: int
    """This many tasks may exceed the bytes, as long as each is of a reasonable size."""

    def admits(self, tasks: int, nbytes: float) -> bool:
        fits = nbytes <= self.nbytes or (tasks <= self.always and nbytes <= tasks * _REASONABLE)
        return tasks == 1 or (fits and tasks <= self.tasks)


class _TooLarge(NamedTuple):
    """What a task gives in place of a result after an `Overflow`."""

    span: Span
    follows: Before | None


def ahead(
    submit: Callable[[Callable[[], Any]], Future[Any]],
    reader: Reader,
    plan: Plan[S],
    grain: Grain,
    room: Room,
    *,
    unit: int,
    spare: int,
    beyond: Before | None = None,
) -> Iterator[S]:
    """See `Runtime.ahead`. Tasks start small, so that the first batch comes early.

    `beyond` gives the positions after the reader's end, if it holds only a part of a stream.
    """
    rows, row_bytes = grain.first_task_rows, 0.0
    running: deque[tuple[int, Cost, Future[S | _TooLarge]]] = deque()
    more = True

    def start() -> bool:
        wanted = max(unit, rows // unit * unit)
        asked = time.perf_counter()
        if grain.by_span:
            wanted = max(unit, min(wanted, reader.fill(unit + spare) - spare) // unit * unit)
        held = reader.fill(wanted + spare)
        if held < wanted + spare:
            wanted = held if reader.error is None else max(0, held - spare) // unit * unit
        if not wanted:
            return False
        span, filling = reader.take(wanted), time.perf_counter() - asked
        follows = reader.peek() if held > wanted else beyond
        cost = Cost(most_bytes=grain.most_bytes if wanted >= 2 * unit else math.inf)
        task = partial(_attempt, plan(span, follows), cost, filling, _TooLarge(span, follows))
        running.append((wanted, cost, submit(task)))
        return True

    while True:
        while more and room.admits(
            len(running) + 1, (sum(task[0] for task in running) + unit) * row_bytes
        ):
            more = start()
            if more and running[0][-1].done():
                break
        if not running:
            break
        size, cost, future = running.popleft()
        if isinstance(result := future.result(), _TooLarge):
            again, rows, fine = Reader(iter([result.span])), unit, replace(grain, first_task_rows=1)
            yield from ahead(
                submit, again, plan, fine, room, unit=unit, spare=spare, beyond=result.follows
            )
            continue
        row_bytes = max(result.nbytes / size, row_bytes / 2, 1.0)
        # One slow task may only have waited for its input, so tasks shrink by half at most.
        in_time = max(size / 2, size * grain.task_seconds / max(cost.seconds, 1e-6))
        # Each part and each column costs a task the same however few rows it gives.
        worthwhile = max(grain.task_bytes, cost.gathered * grain.bytes_an_array)
        task_bytes = min(worthwhile, room.nbytes / room.tasks)
        rows = int(min(4 * size, in_time, task_bytes / row_bytes, grain.task_rows))
        yield result
    if reader.error is not None:
        raise reader.error


def _attempt(
    work: Callable[[], T], cost: Cost, filling: float, too_large: _TooLarge
) -> T | _TooLarge:
    """Rows that are slow to come make tasks small too, since finished ones wait behind them."""
    token = task_cost.set(cost)
    try:
        return work()
    except Overflow:
        return too_large
    finally:
        task_cost.reset(token)
        cost.seconds = max(cost.seconds, filling / _FILLING_TOLERATED)


def chunk_sizes(grain: Grain, most: float) -> Iterator[int]:
    """Sizes that double from a small first one."""
    size = grain.first_chunk_bytes
    while True:
        yield size
        size = min(2 * size, grain.chunk_bytes, max(size, int(most)))


class ReadAhead(Generic[T]):
    """Reads chunks one after another, and parses several at once, ahead of their use.

    Reading starts at once, so that many strands wait for their first chunks together.
    """

    def __init__(
        self,
        runtime: Runtime,
        chunks: Iterator[Callable[[], T]],
        parse: Callable[[Callable[[], T]], T],
        *,
        depth: int,
        remote: bool,
    ) -> None:
        self._runtime, self._chunks, self._parse, self._remote = runtime, chunks, parse, remote
        self._reading = threading.Lock()
        self._pulled = self._delivered = 0
        self._running: deque[Future[tuple[int, T | Exception | None]]] = deque()
        self._arrived: dict[int, T | Exception | None] = {}
        for _ in range(depth):
            self._start()

    def __iter__(self) -> "ReadAhead[T]":
        return self

    def __next__(self) -> T:
        while self._delivered not in self._arrived:
            number, outcome = self._running.popleft().result()
            self._arrived[number] = outcome
        result = self._arrived[self._delivered]
        if result is None:
            raise StopIteration
        if isinstance(result, Exception):
            raise result
        del self._arrived[self._delivered]
        self._delivered += 1
        self._start()
        return result

    def _start(self) -> None:
        self._running.append(self._runtime.submit(self._pull, remote=self._remote))

    def _pull(self) -> tuple[int, T | Exception | None]:
        # Tasks may get the lock in any order, so a chunk's number is drawn under it.
        try:
            with self._reading:
                number, self._pulled = self._pulled, self._pulled + 1
                chunk = next(self._chunks, None)
            return number, None if chunk is None else self._parse(chunk)
        except Exception as error:
            return number, error
