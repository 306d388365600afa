"""What sources and steps may ask of the engine. They never start a thread themselves."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from feedline.core.block import Block
from feedline.core.errors import FeedlineError
from feedline.core.order import Indices
from feedline.core.origin import Origin, Origins
from feedline.core.rows import Rows
from feedline.core.stream import Before, Reader, Span
from feedline.core.transform import Chain, Fault

T = TypeVar("T")


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


S = TypeVar("S", bound=Sized)
Plan: TypeAlias = Callable[[Span, Before | None], Callable[[], S]]
"""Makes a task of a span. It is also given the positions that follow, unless the span is last."""


class Places(Protocol):
    """Puts the origins of one source into words."""

    @property
    def first_file(self) -> int: ...

    def origin(self, file: int, offset: int) -> Origin: ...

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        """How a person finds the rows at ascending `offsets`. It scans the file at most once."""


@dataclass(frozen=True)
class Evaluated:
    """Rows that have been through their transforms."""

    rows: Rows
    parents: Indices
    """For each row, its place among the rows that went in. Ascending."""
    faults: list[Fault]
    """In order of place."""
    tally: dict[tuple[str, str], int]
    nbytes: int


class Runtime(Protocol):
    workers: int
    chunk_bytes: int
    """About how much to decode at a time."""

    def submit(self, work: Callable[..., T], *args: Any, remote: bool = False) -> Future[T]:
        """Run `work` on a thread of this process. `remote` work mostly waits for a network."""

    def evaluate(self, rows: Rows, chain: Chain = (), *, defer: bool = False) -> Evaluated:
        """Pass rows through their pending transforms and then `chain`. For use within work.

        With `defer`, the transforms that can wait stay pending.
        """

    def gather(self, rows: Rows) -> Block:
        """Evaluate rows into a single block. Raises if one fails. For use within work."""

    def ahead(
        self,
        reader: Reader,
        plan: Plan[S],
        *,
        share: float,
        unit: int = 1,
        spare: int = 0,
    ) -> Iterator[S]:
        """Cut the reader's rows into spans, and run the task of each, several at a time.

        Results come in order. Spans are multiples of `unit` rows, but for the last, and at least
        `spare` rows follow all others. `share` is the caller's part of the memory.
        """

    def read_ahead(
        self,
        chunks: Callable[[Iterator[int]], Iterator[Callable[[], T]]],
        *,
        share: float,
        remote: bool,
    ) -> Iterator[T]:
        """Run `chunks(sizes)` in the background, and the parsing that it yields on the workers."""

    def register(self, source: Places) -> int:
        """Make a source known, so that its origins can be worded. Returns its `first_file`."""

    def settle(self, result: Evaluated) -> tuple[int, FeedlineError | None]:
        """Count what happened. Returns how many of the rows are good, and the error after them."""

    def report(self, fault: Fault) -> FeedlineError | None:
        """Count a fault. Returns the error to raise, unless its policy forgives it."""

    def count(self, step: str, event: str, rows: int) -> None: ...

    def meter(self, step: str, *, rows: int = 0, nbytes: int = 0, seconds: float = 0) -> None:
        """Add to the work that `stats` shows for a step."""

    def combine(self, first: Origins, members: Callable[[int], Origins]) -> Origins:
        """Origins for rows that each join several: `members(i)` are the ones in row `i`."""
