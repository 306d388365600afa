"""What a run has done and what became of its rows, for stats, error messages and warnings."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from feedline.data.origin import FILE_BITS, Origin, Origins
from feedline.data.stream import Stream
from feedline.data.transform import RowError
from feedline.errors import warn
from feedline.runtime.gil import GilProbe

T = TypeVar("T")

_JOINED = (1 << 64) - 1
"""The file number of a row that was made from several. Its offset says where those are listed."""
_KEPT_ERRORS = 100
_SKIPPED_BEFORE_WARNING = 1000
"""The warning does not wait for the end of the pass beyond this, as the pass may be endless."""


class Work(NamedTuple):
    rows: int = 0
    nbytes: int = 0
    seconds: float = 0


class Traffic:
    """The bytes read from files as they are stored, and the requests or reads that fetched them."""

    def __init__(self) -> None:
        self.nbytes = self.requests = 0
        self.sent = self.received = 0
        """The bytes that went to workers in other processes, and that came back."""
        self._lock = threading.Lock()

    def add(self, nbytes: int, requests: int) -> None:
        with self._lock:
            self.nbytes += nbytes
            self.requests += requests

    def transfer(self, sent: int, received: int) -> None:
        with self._lock:
            self.sent += sent
            self.received += received


traffic: ContextVar[Traffic | None] = ContextVar("traffic", default=None)
"""The `Traffic` of the run that the calling thread works for."""


def count_read(nbytes: int = 0, *, requests: int = 1) -> None:
    if (counts := traffic.get()) is not None:
        counts.add(nbytes, requests)


def count_transfer(sent: int, received: int) -> None:
    if (counts := traffic.get()) is not None:
        counts.transfer(sent, received)


class HasOrigins(Protocol):
    """The methods of a source that say where rows lie. Each scans a file at most once."""

    @property
    def first_file(self) -> int: ...

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        """The public origins of the rows at ascending `offsets`."""

    def places(self, file: int, offsets: Sequence[int]) -> list[str]:
        """The places of the rows at ascending `offsets`, in words."""


class OriginIndex:
    """Turns the numbers in `Origins` back into files and rows."""

    def __init__(self) -> None:
        self._sources: dict[int, HasOrigins] = {}
        self._members: list[Origins] = []
        self._lock = threading.Lock()

    def register(self, source: HasOrigins) -> None:
        self._sources[source.first_file] = source

    def joined(self, first: Origins, members: Callable[[int], Origins]) -> Origins:
        """Origins for rows that are each made from several. `members(i)` has those of row `i`."""
        found = list(map(members, range(len(first))))
        with self._lock:
            self._members += found
            stop = len(self._members)
        return first.relocated(_JOINED, np.arange(stop - len(first), stop))

    def origins(self, origins: Origins) -> list[list[Origin]]:
        rows = [self.leaves(origins.place(row)) for row in range(len(origins))]
        found = self.of_places(place for row in rows for place in row)
        return [[found[place] for place in row] for row in rows]

    def of_places(self, places: Iterable[tuple[int, int]]) -> dict[tuple[int, int], Origin]:
        return self._by_file(places, lambda each: each.origins)

    def places(self, places: Iterable[tuple[int, int]]) -> list[str]:
        firsts = [self.leaves(place)[0] for place in places]
        return list(map(self._by_file(firsts, lambda each: each.places).__getitem__, firsts))

    def leaves(self, place: tuple[int, int]) -> list[tuple[int, int]]:
        """The places of all source rows that a row was made from."""
        if place[0] != _JOINED:
            return [place]
        members = self._members[place[1]]
        return [leaf for row in range(len(members)) for leaf in self.leaves(members.place(row))]

    def _by_file(
        self,
        places: Iterable[tuple[int, int]],
        method: Callable[[HasOrigins], Callable[[int, Sequence[int]], list[T]]],
    ) -> dict[tuple[int, int], T]:
        found: dict[tuple[int, int], T] = {}
        for file, group in groupby(sorted(set(places)), itemgetter(0)):
            index, within = file % (1 << FILE_BITS), list(group)
            answers = method(self._sources[file - index])(index, [offset for _, offset in within])
            found.update(zip(within, answers, strict=True))
        return found


class Metrics:
    """Counts by step, and the log of the row errors that `on_error` let pass."""

    def __init__(self) -> None:
        self.origins, self.traffic = OriginIndex(), Traffic()
        self.gil = GilProbe()
        self._lock = threading.Lock()
        self._events: Counter[tuple[str, str]] = Counter()
        self._work: dict[str, Work] = {}
        self._errors: list[RowError] = []
        self._listed: dict[str, set[Hashable]] = {}
        """For each step, the `RowError.identity` of those errors, so that each is listed once."""
        self._messages: list[str] = []

    def count(self, step: str, event: str, rows: int) -> None:
        if rows:
            with self._lock:
                self._events[step, event] += rows

    def meter(self, step: str, rows: int = 0, nbytes: int = 0, seconds: float = 0) -> None:
        with self._lock:
            so_far = self._work.get(step, Work())
            self._work[step] = Work(so_far[0] + rows, so_far[1] + nbytes, so_far[2] + seconds)

    def log_error(self, error: RowError) -> None:
        self.count(error.step, "masked" if error.policy.on_error == "mask" else "skipped", 1)
        listed = self._listed.setdefault(error.step, set())
        if error.identity not in listed and (len(self._errors) < _KEPT_ERRORS or not listed):
            listed.add(error.identity)
            self._errors.append(replace(error, cause=None))  # Its traceback holds blocks.

    def events(self) -> dict[tuple[str, str], int]:
        with self._lock:
            return {key: rows for key, rows in self._events.items() if key[1] != "drawn"}

    def drawn(self) -> dict[str, int]:
        with self._lock:
            return {name: rows for (name, event), rows in self._events.items() if event == "drawn"}

    def work(self) -> dict[str, Work]:
        with self._lock:
            return dict(self._work)

    def errors(self) -> list[str]:
        """Messages for the first errors, and for each step's first.

        They are made only on request, since finding a line's number takes a scan of the file.
        """
        self._messages += self.messages(self._errors[len(self._messages) :])
        return list(self._messages)

    def first_error(self, steps: Collection[str]) -> str | None:
        """The message of the first error that was logged for one of these steps."""
        return next(iter(self.messages([e for e in self._errors if e.step in steps][:1])), None)

    def messages(self, errors: Sequence[RowError]) -> list[str]:
        places = self.origins.places(error.place for error in errors)
        return [
            f"{error.step}: {place}: {error.reason.rstrip('.')}."
            for error, place in zip(errors, places, strict=True)
        ]


def warning_if_all_skipped(spans: Stream, metrics: Metrics, steps: Collection[str]) -> Stream:
    """The same stream, with a warning if `steps` skip every row, which would else go unnoticed."""

    def skipped_so_far() -> int:
        events = metrics.events()
        return sum(events.get((step, "skipped"), 0) for step in steps)

    def first() -> str:
        error = metrics.first_error(steps)
        return f"The first error was: {error}" if error else "They are too long."

    earlier = skipped_so_far()
    for span in spans:
        yield span
        if len(span.rows):
            break
        if (skipped := skipped_so_far() - earlier) >= _SKIPPED_BEFORE_WARNING:
            warn(f"No row has come yet, and {skipped:,} were skipped. {first()}")
            break
    else:
        if skipped := skipped_so_far() - earlier:
            warn(f"No row is left, and {skipped:,} were skipped. {first()}")
        return
    del span  # Its rows must not stay for the whole pass.
    yield from spans
