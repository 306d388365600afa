"""Weights that a resume has changed, and the rounds that must still follow the old ones.

A window that was in hand when the state was saved is rebuilt from its start. So a mix that feeds
it keeps its old weights up to the last round that the window touches.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Weights: TypeAlias = Mapping[str, float]


def alike(first: Weights, second: Weights) -> bool:
    """The order in which sources are listed shapes a round, so it counts."""
    return list(first.items()) == list(second.items())


@dataclass(frozen=True)
class Eras:
    spells: dict[str, list[list[Any]]] = field(default_factory=dict)
    """For one pass of one mix, `[last round, weights]` for each spell of former weights."""
    former: Mapping[object, Weights] = field(default_factory=dict)
    """While the windows in hand are being rebuilt: the weights of each mix that has changed."""

    def weights(self, mix: object, key: str, number: int) -> Weights | None:
        """The weights of a round, or None for the mix's own."""
        spells = self.spells.get(key, [])
        found: Weights | None = next((w for last, w in spells if number <= last), None)
        if found is None and mix in self.former:
            found = self.former[mix]
            kept = spells[:-1] if spells and alike(spells[-1][1], found) else spells
            self.spells[key] = [*kept, [number, found]]
        return found
