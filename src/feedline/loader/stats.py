"""What a loader has delivered, what that cost, and every row that it left out or changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from feedline.engine.ledger import Work
from feedline.loader.diagnosis import Diagnosis

_FAULTS = ("skipped", "masked")


@dataclass(frozen=True)
class Stats:
    """Counts since the loader was made. Steps run ahead, and count what they have seen."""

    steps: int
    rows: int
    """Of the stream, on all ranks together."""
    events: Mapping[tuple[str, str], int]
    """Rows, by step of the pipeline and by what happened to them."""
    errors: Sequence[str]
    """The first hundred faults that `on_error` forgave, each with its file and line."""
    work: Mapping[str, Work]
    """For each step, the rows and bytes that it gave on this rank, and its busy seconds."""
    mix: Mapping[str, int]
    """The rows that mixes drew from each source."""
    waited: float
    """The seconds that the caller spent waiting for batches."""
    elapsed: float
    """The seconds from asking for the first batch to getting the latest."""
    diagnosis: Diagnosis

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

    @property
    def bottleneck(self) -> str | None:
        """The step that holds training up, or None if the loader keeps up."""
        return self.diagnosis.step

    def as_dict(self) -> dict[str, float]:
        """Flat, for loggers."""
        flat = {name: getattr(self, name) for name in ("steps", "rows", "waited", "elapsed")}
        for step, work in self.work.items():
            flat |= {f"{step}/{name}": value for name, value in work._asdict().items()}
        flat |= {f"{step}/{event}": rows for (step, event), rows in self.events.items()}
        return flat | {f"mix/{name}": rows for name, rows in self.mix.items()}

    def __str__(self) -> str:
        table = [("step", "rows", "MB", "busy, s", "errors")]
        for step, (rows, nbytes, seconds) in self.work.items():
            faults = sum(self.events.get((step, event), 0) for event in _FAULTS)
            figures = (f"{rows:,}", f"{nbytes / 1e6:,.1f}") if rows else ("", "")
            table.append((step, *figures, f"{seconds:,.2f}", f"{faults or ''}"))
        widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
        lines = [
            "  ".join([step.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
            for step, *rest in table
        ]
        lines.append(
            f"\n{self.steps:,} steps and {self.rows:,} rows in {self.elapsed:,.1f} s, "
            f"of which the caller waited {self.waited:,.1f} s."
        )
        if drawn := sum(self.mix.values()):
            lines.append("Mix: " + ", ".join(f"{k} {v / drawn:.1%}" for k, v in self.mix.items()))
        lines += [f"{step}: {rows:,} {event}" for (step, event), rows in self.events.items()]
        return "\n".join([*lines, *self.errors, self.diagnosis.advice])
