"""Weights that change as a mix goes on."""

import json
import math
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from feedline.errors import ArgumentError, check_int, listed
from feedline.ops.mix.quotas import Quotas, Weights, checked_weights

GivenWeights: TypeAlias = Sequence[float] | Mapping[str, float]

_RAMP_STEPS = 256
"""A ramp is this many steps, each of which has the shares of its middle."""


@dataclass(frozen=True)
class Schedule:
    """Weights for `sample` that change as the mix goes on.

    The keys count the mix's own output: rows, or tokens if `sample` has `unit="tokens"`. New
    weights hold from exactly the row that a key names, or from the first document that starts at or
    after that token, on any number of ranks. A source is not read while its weight is 0.

    A mix that ends starts its schedule again with each pass, so give `sample` `until="never"`. A
    resume may bring another schedule, whose keys still count from the start of the run.

    Args:
        weights: A dict from a row or token of the mix to the weights that hold from there on. It
            must have the key 0. Each value is a list or a dict of weights, as `sample` takes them.
        ramp: Move the shares in a straight line from each key to the next, instead of changing them
            at once.

    Example:
        >>> import feedline as fl
        >>> a, b = fl.source([{"x": "a"}]), fl.source([{"x": "b"}])
        >>> mix = fl.sample([a, b], fl.Schedule({0: [1, 0], 3: [0, 1]}), until="never")
        >>> "".join(row["x"] for row in mix.take(5).rows())
        'aaabb'
    """

    weights: Mapping[int, GivenWeights]
    """The weights by the row or token from which they hold, in ascending order of keys."""
    _: KW_ONLY
    ramp: bool = False
    """Whether the shares move in a straight line between keys."""

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Mapping) or 0 not in self.weights:
            raise ArgumentError(
                "Schedule takes a dict from a row to the weights from there on, with the key 0 "
                f"for the start, but got {self.weights!r:.80}."
            )
        by_key = {_key(key): weights for key, weights in self.weights.items()}
        object.__setattr__(self, "weights", dict(sorted(by_key.items())))


def _key(key: Any) -> int:
    """A key may be a whole float, since numbers of tokens are often written as in 2e12."""
    whole = isinstance(key, float) and key.is_integer()
    return check_int("A key of a Schedule", int(key) if whole else key, least=0)


class Timetable(NamedTuple):
    """A `Schedule` whose weights have been checked and named. States hold it in this form."""

    keys: Sequence[int]
    weights: Sequence[Weights]
    """For each key, the weights that are not 0."""
    ramp: bool

    def at(self, time: int) -> tuple[Weights, float]:
        """The weights at a row or token, and the row or token at which they end."""
        index = bisect_right(self.keys, time) - 1
        if index + 1 == len(self.keys):
            return self.weights[index], math.inf
        (start, stop), (first, last) = self.keys[index : index + 2], self.weights[index : index + 2]
        if not self.ramp or first == last:
            return first, stop
        span = stop - start
        steps = min(_RAMP_STEPS, span)
        step = (time - start) * steps // span
        low, high = (-(-n * span // steps) for n in (step, step + 1))
        part = (low + high) / (2 * span)
        return _blend([(first, 1 - part), (last, part)]), start + high

    def names_from(self, time: int) -> set[str]:
        """The sources that have a weight at that point, or later."""
        return set(chain(*self.weights[bisect_right(self.keys, time) - 1 :]))

    def mean(self) -> Weights:
        return _blend([(weights, 1 / len(self.keys)) for weights in self.weights])

    def describe(self) -> str:
        each = zip(self.keys, map(described, self.weights), strict=True)
        phases = "; ".join(f"at {key:,} {shares}" for key, shares in each)
        if self.ramp:
            return f"ramp {phases}"
        return phases if len(self.keys) > 1 else phases.removeprefix("at 0 ")


Rule: TypeAlias = Weights | Timetable
"""What decides a mix's quotas: plain weights, which count rows and never change, or a timetable."""


def rule_of(given: GivenWeights | Schedule, names: Collection[str], *, timed: bool) -> Rule:
    """Check the user's weights. With `timed`, they become a timetable even if they never change."""
    schedule = given if isinstance(given, Schedule) else Schedule({0: given})
    weights = [checked_weights(_by_name(each, names)) for each in schedule.weights.values()]
    if len(weights) == 1 and not timed:
        return weights[0]
    return Timetable(list(schedule.weights), weights, bool(schedule.ramp))


def restored_rule(stored: Any) -> Rule:
    return stored if isinstance(stored, Mapping) else Timetable(*stored)


def alike(first: Rule, second: Rule) -> bool:
    """Whether two rules are equal, also in the order of their sources, which shapes a round."""
    return first is second or json.dumps(first) == json.dumps(second)


def names_in(rule: Rule) -> set[str]:
    return rule.names_from(0) if isinstance(rule, Timetable) else set(rule)


def described(rule: Rule) -> str:
    if isinstance(rule, Timetable):
        return rule.describe()
    return ", ".join(f"{name} {share:.6g}" for name, share in _blend([(rule, 1)]).items())


def _by_name(weights: GivenWeights, names: Collection[str]) -> Weights:
    if not isinstance(weights, Mapping):
        if isinstance(weights, str) or not hasattr(weights, "__len__"):
            raise ArgumentError(f"weights must be a list or a dict, but it is {weights!r}.")
        if len(weights) != len(names):
            raise ArgumentError(
                f"weights has {len(weights)} entries, but there are {len(names)} pipelines. "
                "Give one weight per pipeline."
            )
        return dict(zip(names, weights, strict=True))
    if weights.keys() != set(names):
        raise ArgumentError(
            f"weights has the names {listed(weights)}, but the pipelines are {listed(names)}. "
            "Give one weight per pipeline."
        )
    return {name: weights[name] for name in names}


def _blend(parts: Sequence[tuple[Weights, float]]) -> Weights:
    """The weighted sum of several sets of weights, each of which is first scaled to add up to 1."""
    blend: dict[str, float] = {}
    for weights, part in parts:
        for name, share in zip(weights, Quotas(weights).weights, strict=True):
            blend[name] = blend.get(name, 0) + part * share
    return blend
