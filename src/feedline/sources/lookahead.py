"""Opening a strand's next pieces while the present one is read, which hides a store's latency."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Generic, TypeAlias, TypeVar

from feedline.core.runtime import Runtime

T = TypeVar("T")
Read: TypeAlias = Callable[[Iterator[int]], Iterator[T]]
"""Given the sizes of chunks, those of one piece. It does nothing until the first is asked for."""

_MOST_PIECES = 48
_MOST_BYTES = 32 << 20
_FIRST_CHUNK_BYTES = 64 << 10


def opened_ahead(
    runtime: Runtime, pieces: Iterator[tuple[int, Read[T]]], sizes: Iterator[int], share: float
) -> Iterator[T]:
    """The chunks of one piece after another. `pieces` gives each one's stored bytes and reader.

    A waiting piece holds one small chunk, and the rest of its answer waits in the socket. Its
    error, if any, waits for its turn. `share` is this strand's part of the whole pipeline.
    """
    waiting: deque[_Opened[T]] = deque()

    def top_up() -> None:
        while runtime.workers and not (waiting and _enough(waiting, share)):
            if (piece := next(pieces, None)) is None:
                return
            waiting.append(_Opened(runtime, *piece, sizes))

    try:
        while True:
            if waiting:
                chunks = waiting.popleft().chunks()
            elif piece := next(pieces, None):
                chunks = piece[1](sizes)
            else:
                return
            # Only then look ahead, so that the first batch does not queue behind later pieces.
            yield from islice(chunks, 1)
            top_up()
            yield from chunks
    finally:  # An error that is kept keeps this frame, and must not keep its connections.
        waiting.clear()
        chunks = iter(())


class _Opened(Generic[T]):
    def __init__(self, runtime: Runtime, nbytes: int, read: Read[T], sizes: Iterator[int]) -> None:
        self.nbytes = nbytes
        self._sizes = _Sizes(sizes)
        self._chunks = read(self._sizes)
        self._first: Future[list[T]] = runtime.submit(list, islice(self._chunks, 1), remote=True)

    def chunks(self) -> Iterator[T]:
        # Work that has not begun is taken back, since every thread may be waiting as this one is.
        first = [] if self._first.cancel() else self._first.result()
        self._sizes.its_turn = True
        yield from first
        yield from self._chunks


class _Sizes(Iterator[int]):
    """The strand's sizes are one generator, which only the piece whose turn it is may advance."""

    def __init__(self, sizes: Iterator[int]) -> None:
        self._sizes = sizes
        self.its_turn = False

    def __next__(self) -> int:
        return next(self._sizes) if self.its_turn else _FIRST_CHUNK_BYTES


def _enough(waiting: "deque[_Opened[T]]", share: float) -> bool:
    nbytes = sum(each.nbytes for each in waiting)
    return len(waiting) >= _MOST_PIECES * share or nbytes >= _MOST_BYTES * share
