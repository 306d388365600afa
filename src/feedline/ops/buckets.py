"""`batch_by`: rows that have the same key fill a bucket, which becomes one batch."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.data.block import Block
from feedline.data.refs import Groups, RowRefs
from feedline.data.stream import Before, Position, Span, Stream, StreamReader
from feedline.data.transform import SKIP_REMEDY, ErrorPolicy, Identity, Outcome, Transform
from feedline.errors import check_choice, check_columns, check_int, listed, warn
from feedline.ops.batch import Grouping
from feedline.ops.keys import as_key, keys_in, take_columns
from feedline.order.spec import OrderSpec
from feedline.plan.apply import apply
from feedline.plan.logical import Op, Size
from feedline.plan.physical import Operator, Scope


def batch_by(
    op: Op,
    key: str,
    size: int | Mapping[Any, int],
    last: str,
    window: int | None,
    on_error: Any,
    max_errors: int | None,
) -> Op:
    check_columns("batch_by", [key], op.columns)
    sizes: int | dict[Hashable, int]
    if isinstance(size, Mapping) and size:
        sizes = {as_key(k): check_int(f"size[{k!r}]", n, least=1) for k, n in size.items()}
    else:
        sizes = check_int("size, unless it has a number for each key,", size, least=1)
    check_choice("last", last, ("keep", "drop"))
    if window is not None:
        window = check_int("window", window, least=_largest(sizes))
    policy = ErrorPolicy.checked(on_error, max_errors, ("raise", "skip"), SKIP_REMEDY)
    return ByKey(apply(op, _CheckKeys(key, sizes, policy)), key, sizes, last, window)


def _largest(sizes: int | Mapping[Hashable, int]) -> int:
    return sizes if isinstance(sizes, int) else max(sizes.values())


class _CheckKeys(Transform):
    """Checks each row's key. It needs only one column, so decoding can wait until after it."""

    name = "batch_by"
    one_to_one = False
    drops_only = hidden = True

    def __init__(self, key: str, sizes: int | Mapping[Hashable, int], policy: ErrorPolicy) -> None:
        self._key, self.policy = key, policy
        self._known = None if isinstance(sizes, int) else sizes.keys() | set()
        self.reads, self.writes = frozenset([key]), frozenset()

    def identity(self) -> Identity:
        return Identity("batch_by", {"key": self._key, **self.policy.arguments}, None)

    def apply(self, block: Block) -> Outcome:
        distinct, codes = keys_in(block, self._key)
        problems = list(map(self._problem, distinct))
        bad = np.array(list(map(bool, problems)))[codes]
        return self.without(block, bad, lambda row: problems[codes[row]])

    def _problem(self, key: Hashable) -> str:
        if key is None:
            return f"column {self._key!r} is empty"
        if self._known is None or key in self._known:
            return ""
        known = listed(sorted(self._known, key=repr))
        return f"column {self._key!r} holds {key!r:.60}, but size has only {known}"


@dataclass(frozen=True, eq=False)
class ByKey(Grouping):
    key: str
    sizes: int | Mapping[Hashable, int]
    last: str
    window: int | None

    def identity(self) -> Identity:
        sizes = self.sizes if isinstance(self.sizes, int) else sorted(self.sizes.items(), key=repr)
        arguments = {"key": self.key, "size": sizes, "last": self.last, "window": self.window}
        return Identity("batch_by", arguments, f"batch_by({self.key})")

    def describe(self) -> str:
        size = self.sizes if isinstance(self.sizes, int) else f"up to {_largest(self.sizes)}"
        return f"batch_by({self.key}, {size})"

    def size(self, order: OrderSpec) -> Size:
        rows, row_bytes = self.input.size(order)
        return Size(rows, row_bytes * _largest(self.sizes))

    def size_of(self, key: Hashable) -> int:
        return self.sizes if isinstance(self.sizes, int) else self.sizes[key]

    def lower(self) -> "ByKeyOperator":
        return ByKeyOperator(self)


class _ClosedBucket(NamedTuple):
    """A bucket, and the state at the time it closed. Rows are numbered from the stream's start."""

    key: Hashable
    rows: list[int]
    read: int
    """The number of rows that had been read."""
    firsts: list[int]
    """The first row of each bucket that was open, this one included."""


class _Buckets:
    """The open buckets. One closes when it is full, or `window` rows after its first row."""

    def __init__(self, size_of: Callable[[Hashable], int], window: int) -> None:
        self._size_of, self._window = size_of, window
        self._open: dict[Hashable, list[int]] = {}  # The oldest is first.
        self.read = 0

    @property
    def oldest(self) -> int:
        """The first row that is in no batch yet."""
        return next(iter(self._open.values()))[0] if self._open else self.read

    def restore(self, keys: list[Hashable], firsts: list[int]) -> Iterator[_ClosedBucket]:
        """Rebuild the buckets at a saved position, from the keys of the rows since the oldest.

        An open bucket holds every row of its key since its first, so the `firsts` are enough.
        """
        starts = set(firsts)
        for row, key in enumerate(keys):
            if row in starts or key in self._open:
                self._open.setdefault(key, []).append(row)
        self.read = len(keys)
        # One is full at most, unless the sizes are smaller than those that were saved with.
        while full := [key for key, rows in self._open.items() if len(rows) >= self._size_of(key)]:
            yield self._close(full[0])
        yield from self._overdue()

    def add(self, keys: list[Hashable]) -> Iterator[_ClosedBucket]:
        for key in keys:
            (rows := self._open.setdefault(key, [])).append(self.read)
            self.read += 1
            if len(rows) >= self._size_of(key):
                yield self._close(key)
            yield from self._overdue()

    def finish(self) -> Iterator[_ClosedBucket]:
        return map(self._close, list(self._open))

    def _overdue(self) -> Iterator[_ClosedBucket]:
        while self.read - self.oldest >= self._window:
            yield self._close(next(iter(self._open)))

    def _close(self, key: Hashable) -> _ClosedBucket:
        firsts = [rows[0] for rows in self._open.values()]
        rows, size = self._open.pop(key), self._size_of(key)
        if rest := rows[size:]:
            self._open = dict(sorted([*self._open.items(), (key, rest)], key=lambda each: each[1]))
        return _ClosedBucket(key, rows[:size], self.read, firsts)


class ByKeyOperator(Operator[ByKey]):
    """A position is `[input position, rows read since, each open bucket's first row]`.

    The input position is that of the oldest row that is still in a bucket.
    """

    input_at, offset_at = 0, 1

    def open(self, scope: Scope, position: Position) -> Stream:
        start, read, firsts = position or (None, 0, [])
        reader = StreamReader(self.input.open(scope, start))
        buckets, passed = _Buckets(self.op.size_of, self._window(scope)), 0
        wanted, ended = read or scope.order.bucket_read_rows, False
        none_yet = position is None and scope.lanes == 1
        while not ended:
            seen = buckets.read - passed
            held = reader.look(seen + wanted)
            keys, ended = self._keys(held.rows[seen:]), len(held.rows) == seen
            closed = list(buckets.restore(keys, firsts) if firsts else buckets.add(keys))
            closed += buckets.finish() if ended else ()
            if closed := self._kept(scope, closed):
                none_yet = False
                yield _batches(held, passed, closed)
            reader.drop(buckets.oldest - passed)
            passed, wanted, firsts = buckets.oldest, scope.order.bucket_read_rows, []
        if none_yet and buckets.read:
            warn(
                f'{self.op.describe()}: no bucket got full, so last="drop" left out all '
                f'{buckets.read:,} rows. Pass a smaller size, a larger window, or last="keep".'
            )

    def _window(self, scope: Scope) -> int:
        order = scope.order
        affordable = int(order.window_bytes * scope.share / self.op.input.size(order).row_bytes)
        least = order.bucket_window_batches * _largest(self.op.sizes)
        return self.op.window or max(least, min(affordable, order.bucket_window))

    def _keys(self, rows: RowRefs) -> list[Hashable]:
        keys: list[Hashable] = [None] * len(rows)
        for block, places in take_columns(rows, frozenset([self.op.key])):
            distinct, codes = keys_in(block, self.op.key)
            for place, code in zip(places.tolist(), codes.tolist(), strict=True):
                keys[place] = distinct[code]
        return keys

    def _kept(self, scope: Scope, closed: list[_ClosedBucket]) -> list[_ClosedBucket]:
        if self.op.last == "keep":
            return closed
        full = [each for each in closed if len(each.rows) >= self.op.size_of(each.key)]
        dropped = sum(len(each.rows) for each in closed) - sum(len(each.rows) for each in full)
        scope.run.metrics.count("batch_by", "dropped", dropped)
        return full


def _batches(held: Span, passed: int, closed: list[_ClosedBucket]) -> Span:
    """The closed buckets as groups. `held` has their rows, and starts at row number `passed`."""
    members = held.rows[np.concatenate([each.rows for each in closed]) - passed].pruned()
    groups = Groups(members, np.cumsum([0, *(len(each.rows) for each in closed)]))
    before = partial(_before, held.before, passed, closed)
    return Span(RowRefs.of(groups, np.arange(len(closed))), before)


def _before(inner: Before, passed: int, closed: list[_ClosedBucket], batch: int) -> Position:
    _, _, read, firsts = closed[batch]
    oldest = firsts[0]
    return [inner(oldest - passed), read - oldest, [row - oldest for row in firsts]]
