"""How many rows each source of a mix has given by any point.

Row `k` of a source with weight `w` is due at the time `(k + 1/2) / w`, and rows are counted off in
order of time. So quotas are exact, remainders carry over, a tiny weight gets its turn, and any
point can be found without visiting those before it.

If all lanes used those same times, they would all draw on the same source in the same step, and a
rare source would come in bursts. So each lane has, for each source, its own phase in place of 1/2.
"""

import heapq
import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from feedline.errors import ArgumentError
from feedline.order.indices import Indices, ramps

Weights: TypeAlias = Mapping[str, float]
Caps: TypeAlias = Sequence[int | None]
"""For each source, the most rows that it gives. None if there is no end, or none in sight."""


def checked_weights(weights: Weights) -> dict[str, float]:
    """Check the weights, and return those that are not 0."""
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ArgumentError(
                f"A weight must be finite and at least 0, but that of {name!r} is {weight!r}."
            )
    if not any(weights.values()):
        raise ArgumentError("All weights are 0. Give at least one pipeline a positive weight.")
    return {name: float(weight) for name, weight in weights.items() if weight}


class Quotas:
    def __init__(self, weights: Weights, lane: int | None = None) -> None:
        exact = [Fraction(repr(weight)) for weight in weights.values()]
        total = sum(exact)
        self.names = list(weights)
        self._shares = [weight / total for weight in exact]
        self.weights = [float(share) for share in self._shares]
        """The weights as shares that add up to 1."""
        self.phases = [0.5] * len(exact) if lane is None else _phases(lane, len(exact))

    def caps(self, until: str, lengths: Caps) -> Caps:
        """The rows that each source gives under `until`, as far as the known `lengths` tell."""
        if until == "once":
            return lengths
        times = [n / share for n, share in zip(lengths, self._shares, strict=True) if n is not None]
        if until == "shortest" and times:
            end = min(times)
            return [math.ceil(end * share) for share in self._shares]
        if until == "longest" and len(times) == len(lengths):
            end = max(times)
            return [math.ceil(end * share) for share in self._shares]
        return [None] * len(lengths)

    def counts(self, rows: int, limits: Caps) -> list[int]:
        """Each source's part of the first `rows` rows."""
        weights, phases = self.weights, self.phases
        caps = [math.inf if limit is None else limit for limit in limits]
        # Start from a time that is safely too early, and count off the few rows that remain.
        spare, going = float(rows - len(caps)), list(range(len(caps)))
        going.sort(key=lambda source: caps[source] / weights[source], reverse=True)
        time, totals = math.inf, list(accumulate(weights[source] for source in going))
        while going:
            time = spare / totals[len(going) - 1]
            if caps[going[-1]] > time * weights[going[-1]]:
                break
            spare -= caps[going.pop()]
        unended = set(going)
        counts = [
            int(max(0, time * weights[source] - 1) if source in unended else caps[source])
            for source in range(len(caps))
        ]
        counts = [int(min(count, cap)) for count, cap in zip(counts, caps, strict=True)]
        due = [((n + phases[i]) / weights[i], i) for i, n in enumerate(counts) if n < caps[i]]
        heapq.heapify(due)
        for _ in range(rows - sum(counts)):
            if not due:
                break
            source = heapq.heappop(due)[1]
            counts[source] += 1
            if counts[source] < caps[source]:
                heapq.heappush(due, ((counts[source] + phases[source]) / weights[source], source))
        return counts

    def in_turn(self, taken: Indices, quotas: Indices) -> Indices:
        """The indices that sort the next rows by time, when they are listed source by source."""
        numbers = ramps(quotas) + np.repeat(taken, quotas)
        times = (numbers + np.repeat(self.phases, quotas)) / np.repeat(self.weights, quotas)
        return np.argsort(times, kind="stable")


def _phases(lane: int, sources: int) -> list[float]:
    """A lane's phase for each source. Reversing the lane's bits spreads any run of lanes evenly."""
    start = sum((lane >> bit & 1) / (2 << bit) for bit in range(lane.bit_length()))
    return [(start + (source + 0.5) / sources) % 1 for source in range(sources)]
