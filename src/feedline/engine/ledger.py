"""The account of what became of rows, and the wording of their faults."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from feedline.core.errors import DataError
from feedline.core.origin import FILE_BITS, Origin, Origins
from feedline.core.runtime import Places
from feedline.core.transform import Fault

JOINED = (1 << 64) - 1
"""The file number of a traced row that joins several. Its offset is an index into `members`."""
_KEPT_FAULTS = 100
_EVENTS = {"skip": "skipped", "mask": "masked"}


class Work(NamedTuple):
    rows: int = 0
    nbytes: int = 0
    seconds: float = 0


class Ledger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tally: Counter[tuple[str, str]] = Counter()
        self._work: dict[str, Work] = {}
        self._forgiven: list[Fault] = []
        self._worded: list[str] = []
        self._sources: dict[int, Places] = {}
        self.members: list[Origins] = []

    def register(self, source: Places) -> int:
        self._sources[source.first_file] = source
        return source.first_file

    def count(self, step: str, event: str, rows: int) -> None:
        if rows:
            with self._lock:
                self._tally[step, event] += rows

    def meter(self, step: str, rows: int, nbytes: int, seconds: float) -> None:
        with self._lock:
            so_far = self._work.get(step, Work())
            self._work[step] = Work(so_far[0] + rows, so_far[1] + nbytes, so_far[2] + seconds)

    def tally(self) -> dict[tuple[str, str], int]:
        with self._lock:
            return {key: rows for key, rows in self._tally.items() if key[1] != "drawn"}

    def drawn(self) -> dict[str, int]:
        with self._lock:
            return {name: rows for (name, event), rows in self._tally.items() if event == "drawn"}

    def work(self) -> dict[str, Work]:
        with self._lock:
            return dict(self._work)

    def report(self, fault: Fault, errors: Counter[str]) -> DataError | None:
        """`errors` counts the faults so far in this run, by account."""
        policy = fault.policy
        errors[policy.account] += 1
        if policy.on_error == "raise":
            advice = policy.remedy
        elif policy.max_errors is not None and errors[policy.account] > policy.max_errors:
            advice = f"That is more bad rows than max_errors={policy.max_errors} allows."
        else:
            self.count(fault.step, _EVENTS[policy.on_error], 1)
            if len(self._forgiven) < _KEPT_FAULTS:
                self._forgiven.append(replace(fault, cause=None))  # Its traceback holds blocks.
            return None
        error = DataError(f"{self._word([fault])[0]} {advice}".rstrip())
        error.__cause__ = fault.cause
        return error

    def forgiven(self) -> list[str]:
        """The first faults that a policy forgave. Finding a line's number takes a scan, once."""
        self._worded += self._word(self._forgiven[len(self._worded) :])
        return list(self._worded)

    def origins(self, origins: Origins, row: int) -> list[Origin]:
        file, offset = origins.place(row)
        if file != JOINED:
            source, file = self._source(file)
            return [source.origin(file, offset)]
        members = self.members[offset]
        return [each for member in range(len(members)) for each in self.origins(members, member)]

    def _word(self, faults: Sequence[Fault]) -> list[str]:
        places = [self._first_place(fault) for fault in faults]
        words: dict[tuple[int, int], str] = {}
        for file, group in groupby(sorted(set(places)), itemgetter(0)):
            (source, index), offsets = self._source(file), [offset for _, offset in group]
            for offset, where in zip(offsets, source.places(index, offsets), strict=True):
                words[file, offset] = where
        return [
            f"{fault.step}: {words[place]}: {fault.reason.rstrip('.')}."
            for fault, place in zip(faults, places, strict=True)
        ]

    def _first_place(self, fault: Fault) -> tuple[int, int]:
        file, offset = fault.place
        while file == JOINED:
            file, offset = self.members[offset].place(0)
        return file, offset

    def _source(self, file: int) -> tuple[Places, int]:
        index = file % (1 << FILE_BITS)
        return self._sources[file - index], index
