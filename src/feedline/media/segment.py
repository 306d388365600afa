"""The part of a sound or a video that a row means: its `offset` and its `duration`."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from feedline.errors import ArgumentError, BadFile


@dataclass(frozen=True)
class TimeSegment:
    """Each field is seconds, the name of a column, or None for the start and for all the rest."""

    offset: float | str | None
    duration: float | str | None

    @classmethod
    def checked(cls, offset: Any, duration: Any) -> "TimeSegment":
        return cls(checked_seconds("offset", offset), checked_seconds("duration", duration))

    @property
    def columns(self) -> list[str]:
        return [each for each in (self.offset, self.duration) if isinstance(each, str)]

    def of(self, cells: Mapping[str, Any]) -> tuple[float, float | None]:
        """Look up a row's offset and duration. An empty cell counts as None."""
        offset = seconds_in("offset", self.offset, cells) or 0.0
        return offset, seconds_in("duration", self.duration, cells)


def _rule(name: str) -> str:
    return "a number of seconds, 0 or more" if name == "offset" else "a number of seconds above 0"


def _is_seconds(name: str, value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        return False
    return 0 < float(value) < math.inf or (value == 0 and name == "offset")


def checked_seconds(name: str, value: Any) -> float | str | None:
    if value is None or isinstance(value, str):
        return value
    if not _is_seconds(name, value):
        raise ArgumentError(
            f"{name} must be {_rule(name)}, or the name of a column, but it is {value!r}."
        )
    return float(value)


def seconds_in(name: str, given: float | str | None, cells: Mapping[str, Any]) -> float | None:
    """Resolve an argument that is seconds or the name of a column, for a row with these `cells`."""
    if not isinstance(given, str):
        return given
    # An empty cell is NaN in pandas.
    if (value := cells.get(given)) is None or (isinstance(value, float) and value != value):
        return None
    if not _is_seconds(name, value):
        raise BadFile(f"its {name}, in {given!r}, must be {_rule(name)}, but it is {value!r:.60}")
    return float(value)
