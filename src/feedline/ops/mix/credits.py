"""Quotas for a mix whose weights follow a timetable, or count tokens.

A round has one set of weights, and ends where the timetable changes them. Each row is due at a time
that follows from its source's share and from the sizes of the rows before it, and rows are counted
off in order of time. If a source is short of its share when a round ends, it gets a credit, which
makes its next row due sooner. So no remainder is lost, however short the rounds are.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline.ops.mix.inputs import MixInput
from feedline.ops.mix.quotas import Quotas
from feedline.order.indices import Indices


@dataclass(frozen=True)
class CreditQuotas:
    """Works out the rounds for one set of weights, and updates the sources' credits."""

    quotas: Quotas
    inputs: Mapping[str, MixInput]
    in_tokens: bool

    def counts(self, most: int, room: float, until: str, wanted: set[str]) -> list[int]:
        """Each source's quota, in a round of up to `most` rows that all start within `room`.

        `wanted` names the sources that have a weight in this round, or in a later one.
        """
        inputs = [self.inputs[name] for name in self.quotas.names]
        ahead = [2 + each.quota + each.quota // 4 for each in inputs]
        while True:
            pairs = list(zip(inputs, ahead, strict=True))
            sizes = [each.sizes(rows, in_tokens=self.in_tokens) for each, rows in pairs]
            times = self._times(sizes)
            order = np.argsort(times, kind="stable")[:most]
            order = order[times[order] < self._end(sizes, until, wanted)]
            order = order[: rows_within(np.concatenate(sizes)[order], room)]
            counts: list[int] = np.bincount(_owners(sizes)[order], minlength=len(inputs)).tolist()
            # A source that gave all that was looked at may have more that is due.
            spent = [n for n, count in enumerate(counts) if count == len(sizes[n])]
            if not (spent := [n for n in spent if inputs[n].has(counts[n] + 1)]):
                return counts
            for n in spent:
                ahead[n] *= 2

    def owners(self, counts: Sequence[int]) -> tuple[Indices, Indices]:
        """For a round with these quotas, the source and the size of each row, in order of time."""
        each = zip(self.quotas.names, counts, strict=True)
        sizes = [self.inputs[name].sizes(rows, in_tokens=self.in_tokens) for name, rows in each]
        order = np.argsort(self._times(sizes), kind="stable")
        return _owners(sizes)[order], np.concatenate(sizes)[order]

    def settle(self, given: Sequence[int]) -> None:
        """Update the credits after a round. A source that has run out leaves its share to all."""
        each = zip(self.quotas.names, self.quotas.weights, given, strict=True)
        going = [
            (self.inputs[name], share, units)
            for name, share, units in each
            if name in self.inputs and self.inputs[name].has(1)
        ]
        all_shares, all_units = sum(each[1] for each in going), sum(each[2] for each in going)
        for source, share, units in going:
            source.credit += all_units * share / all_shares - units

    def _times(self, sizes: Sequence[Indices]) -> NDArray[np.float64]:
        each = zip(self.quotas.names, self.quotas.weights, self.quotas.phases, sizes, strict=True)
        return np.concatenate(
            [
                (np.cumsum(own) - (1 - phase) * own - self.inputs[name].credit) / share
                for name, share, phase, own in each
            ]
        )

    def _end(self, sizes: Sequence[Indices], until: str, wanted: set[str]) -> float:
        """The time at which the mix ends, if the rows in sight show it."""
        if until not in ("shortest", "longest"):
            return math.inf
        ends: list[float] = []
        for name, share, own in zip(self.quotas.names, self.quotas.weights, sizes, strict=True):
            left = _left(source := self.inputs[name])
            if 0 <= left <= len(own):
                ends.append((own[: int(left)].sum() - source.credit) / share)
            else:
                ends.append(math.copysign(math.inf, left))
        if until == "shortest":
            return min(ends)
        later = wanted.difference(self.quotas.names)
        return math.inf if any(_left(self.inputs[name]) > 0 for name in later) else max(ends)


def rows_within(sizes: Indices, room: float) -> int:
    """How many rows that lie end to end start before `room`."""
    return int(np.searchsorted(np.cumsum(sizes) - sizes, room))


def _owners(sizes: Sequence[Indices]) -> Indices:
    """The source of each row, when the rows are listed source by source."""
    return np.repeat(np.arange(len(sizes)), list(map(len, sizes)))


def _left(source: MixInput) -> float:
    """The rows that a source must still give to have been seen whole."""
    return math.inf if source.length is None else source.length - source.taken
