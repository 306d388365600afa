"""What a loader has delivered, and every row that it did not deliver as it was stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Counts since the loader was made. Shared steps run ahead, and count what they have seen."""

    steps: int
    rows: int
    """Of the stream, on all ranks together."""
    events: Mapping[tuple[str, str], int]
    """Rows, by step of the pipeline and by what happened to them."""
    errors: Sequence[str]
    """The first hundred faults that `on_error` forgave, each with its file and line."""

    def total(self, event: str) -> int:
        """The rows that were, say, "filtered" or "truncated", over all steps."""
        return sum(rows for (_, each), rows in self.events.items() if each == event)

    @property
    def skipped(self) -> int:
        return self.total("skipped")

    @property
    def masked(self) -> int:
        return self.total("masked")

    @property
    def dropped(self) -> int:
        return self.total("dropped")

    @property
    def repeated(self) -> int:
        return self.total("repeated")

    def as_dict(self) -> dict[str, int]:
        """Flat, for loggers."""
        events = {f"{step}/{event}": rows for (step, event), rows in self.events.items()}
        return {"steps": self.steps, "rows": self.rows, **events}

    def __str__(self) -> str:
        lines = [f"{step}: {rows:,} {event}" for (step, event), rows in self.events.items()]
        return "\n".join([f"{self.steps:,} steps, {self.rows:,} rows", *lines, *self.errors])
