"""Keeping the workers busy: cutting a stream into tasks, and reading chunks ahead of their use.

How much goes into a task follows from sizes and timings, and so differs from run to run. That is
safe because neither rows nor positions depend on where blocks are cut.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from feedline.data.stream import Span, StreamReader
from feedline.runtime.evaluate import Cost, TaskTooLarge, task_cost
from feedline.runtime.pools import Submit, Task, TaskQueue
from feedline.runtime.task import check_still_wanted

T = TypeVar("T")

_LARGEST_EXEMPT_TASK = 256 << 20
_FILLING_TOLERATED = 3
_LEAST_PRELOADS = 2
_MOST_PRELOADS = 128
"""Each takes a thread. A window of tiny records would else take more threads with each burst."""
_LEAST_RESULT_BYTES = 64 << 10


class HasBytes(Protocol):
    @property
    def nbytes(self) -> int: ...


S = TypeVar("S", bound=HasBytes)
MakeTask: TypeAlias = Callable[[Span, Span | None], Callable[[], S]]
"""Makes a task from a span, and from the row that follows it, which is None at the end."""


@dataclass(frozen=True)
class TaskSizes:
    """How finely work is cut. Tests vary it, to show that rows never depend on it."""

    task_bytes: int = 8 << 20
    max_bytes: float = 32 << 20
    """A task that grows past this is cut up and run again."""
    max_media_bytes: float = math.inf
    """A further limit, for a task that fetches files."""
    bytes_an_array: int = 64 << 10
    """A task may exceed `task_bytes` to have this much for each array that it gathers from."""
    task_rows: int = 1 << 17
    task_seconds: float = 0.1
    first_task_rows: int = 1
    growth: int = 4
    """A task has at most this many times the rows of the one before it."""
    remembered: bool = True
    """Whether a stream's tasks start at the size that the same work reached earlier in the run."""
    chunk_bytes: int = 1 << 20
    first_chunk_bytes: int = 64 << 10


class InFlight(NamedTuple):
    """How much work may be under way."""

    tasks: int
    nbytes: float
    exempt: int
    """This many tasks may run even beyond `nbytes`, unless they are huge."""

    def admits(self, tasks: int, nbytes: float) -> bool:
        exempt = tasks <= self.exempt and nbytes <= tasks * _LARGEST_EXEMPT_TASK
        return tasks <= self.tasks and (nbytes <= self.nbytes or exempt)


@dataclass
class TaskEstimate:
    """The size of the next task, as learnt from those before it."""

    rows: int
    row_bytes: float = 0
    """The bytes that a row takes while its task runs. It is 0 until a task has been measured."""

    def update(self, rows: int, cost: Cost, kept: int, sizes: TaskSizes, limit: InFlight) -> None:
        """Learn from a task of `rows` rows, whose result takes `kept` bytes."""
        self.row_bytes = max(max(cost.nbytes, kept) / rows, self.row_bytes / 2, 1.0)
        # One slow task may only have waited for its input, so tasks shrink by half at most.
        in_time = max(rows / 2, rows * sizes.task_seconds / max(cost.seconds, 1e-6))
        # Each block and each column costs a task the same however few rows it gives.
        worthwhile = max(sizes.task_bytes, cost.gathered * sizes.bytes_an_array)
        running = min(worthwhile * rows / max(cost.nbytes, 1), sizes.max_bytes / 2 / self.row_bytes)
        waiting = max(limit.nbytes / limit.tasks, _LEAST_RESULT_BYTES) * rows / max(kept, 1)
        self.rows = int(min(sizes.growth * rows, in_time, running, waiting, sizes.task_rows))


class _Attempt(NamedTuple, Generic[S]):
    rows: int
    cost: Cost
    result: S | None
    rerun: tuple[Span, Span | None] | None
    """After `TaskTooLarge`, the arguments to make smaller tasks from. There is no result then."""


@dataclass(frozen=True)
class SpanMap(Generic[S]):
    """The implementation of `Run.map_spans`. Tasks start small, so the first batch comes early."""

    submit: Submit[Any]
    make_task: MakeTask[S]
    sizes: TaskSizes
    limit: InFlight
    unit: int
    spare: int

    def results(
        self, reader: StreamReader, estimate: TaskEstimate, beyond: Span | None = None
    ) -> Iterator[S]:
        """The results in order. If the reader has part of a stream, `beyond` is the next row."""
        queue: TaskQueue[_Attempt[S]] = TaskQueue(self.submit)
        more = True
        while True:
            while more and (not queue or self._has_room(queue, estimate)):
                more = self._start(queue, reader, estimate, beyond)
                if queue.ready:  # Cutting the next task may take long, and must not hold it back.
                    break
            if not queue:
                break
            rows, cost, result, rerun = queue.get()
            if rerun is None:
                assert result is not None
                estimate.update(rows, cost, result.nbytes, self.sizes, self.limit)
                yield result
            else:
                estimate.rows = self.unit
                yield from self.results(StreamReader(iter(rerun[:1])), TaskEstimate(1), rerun[1])
        if reader.error is not None:
            raise reader.error

    def _has_room(self, queue: TaskQueue[Any], estimate: TaskEstimate) -> bool:
        # Until a result has been measured, nothing is known of its size.
        measured = estimate.row_bytes > 0 or self.limit.exempt > 1
        nbytes = queue.nbytes + self.unit * estimate.row_bytes
        return measured and self.limit.admits(len(queue) + 1, nbytes)

    def _start(
        self,
        queue: TaskQueue[_Attempt[S]],
        reader: StreamReader,
        estimate: TaskEstimate,
        beyond: Span | None,
    ) -> bool:
        """Start a task for the next rows. It returns False if there are none."""
        sizes, unit, spare = self.sizes, self.unit, self.spare
        rows, asked = max(unit, estimate.rows // unit * unit), time.perf_counter()
        fit, nbytes = reader.fitting(rows, sizes.max_bytes)
        if fit < rows:
            rows, nbytes = max(unit, fit // unit * unit), sizes.max_bytes
        if (held := reader.fill(rows + spare)) < rows + spare:
            rows = held if reader.error is None else max(0, held - spare) // unit * unit
        if not rows:
            return False
        span, filling = reader.take(rows), time.perf_counter() - asked
        follows = reader.look(1) if held > rows else beyond
        cost = Cost(sizes.max_bytes, sizes.max_media_bytes) if rows >= 2 * unit else Cost()
        work = partial(_attempt, self.make_task(span, follows), span, follows, cost, filling)
        queue.put(Task(work, max(nbytes, rows * estimate.row_bytes)))
        return True


def _attempt(
    work: Callable[[], S], span: Span, follows: Span | None, cost: Cost, filling: float
) -> _Attempt[S]:
    """Run a task. `filling` is how long its rows took to arrive.

    That time counts too, so that slow rows make small tasks: finished results wait behind them.
    """
    token = task_cost.set(cost)
    try:
        return _Attempt(len(span.rows), cost, work(), None)
    except TaskTooLarge:
        return _Attempt(len(span.rows), cost, None, (span, follows))
    finally:
        task_cost.reset(token)
        cost.seconds = max(cost.seconds, filling / _FILLING_TOLERATED)


class Preloads:
    """Runs reads ahead of their use, in order, and only as many at once as fit in `max_bytes`.

    The I/O pool alone would start them all. A task that needs a read sooner does it by itself.
    """

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._waiting: deque[Task[Any]] = deque()
        self._running: list[float] = []
        self._lock = threading.Lock()

    def put(self, task: Task[Any], submit: Submit[None]) -> None:
        self._waiting.append(task)
        if admitted := self._admit():
            submit(partial(self._work, admitted))

    def _work(self, task: Task[Any] | None) -> None:
        while task:
            check_still_wanted()
            with suppress(Exception):  # It is raised again for the task that needs the rows.
                task.work()
            task = self._admit(task)

    def _admit(self, done: Task[Any] | None = None) -> Task[Any] | None:
        with self._lock:
            if done:
                self._running.remove(done.nbytes)
            if not self._waiting or len(self._running) >= _MOST_PRELOADS:
                return None
            nbytes = sum(self._running) + self._waiting[0].nbytes
            if len(self._running) >= _LEAST_PRELOADS and nbytes > self._max_bytes:
                return None
            self._running.append(self._waiting[0].nbytes)
            return self._waiting.popleft()


def chunk_sizes(sizes: TaskSizes, most: float) -> Iterator[int]:
    """The sizes of chunks to read. They start small, and double up to a limit."""
    size = sizes.first_chunk_bytes
    while True:
        yield size
        size = int(min(2 * size, sizes.chunk_bytes, max(size, most)))


def read_ahead(
    submit: Submit[Any], chunks: Iterator[Any], parse: Callable[[Any], T], depth: int
) -> Iterator[T]:
    """Read chunks one after another, and parse up to `depth` at once, ahead of their use.

    Reading starts at once, so that many interleave slots wait for their first chunks together.
    """
    lock, numbers = threading.Lock(), count()
    read: dict[int, Any] = {}

    def task(number: int) -> T | None:
        with lock:  # Tasks may get it in any order, so each reads as far as its own chunk.
            while number not in read:
                turn = next(numbers)
                try:
                    read[turn] = next(chunks, None)
                except Exception as error:
                    read[turn] = error
            chunk = read.pop(number)
        if isinstance(chunk, Exception):
            raise chunk
        return None if chunk is None else parse(chunk)

    def results() -> Iterator[T]:
        while (result := queue.get()) is not None:
            queue.put(next(tasks))
            yield result

    queue: TaskQueue[T | None] = TaskQueue(submit)
    tasks = (Task(partial(task, number)) for number in count())
    for _ in range(depth):
        queue.put(next(tasks))
    return results()
