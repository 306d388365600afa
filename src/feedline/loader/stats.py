"""What a loader has delivered, what it left out or changed, and what holds it up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.data.totals import Total, Totals
from feedline.plan.logical import Op
from feedline.runtime.metrics import Work

_TOLERATED_WAIT, _TOLERATED_GIL = 0.05, 0.02
"""The shares of all time that the caller may wait, and that a step may hold the GIL."""
_IDLE_BELOW = 0.5
"""Workers count as idle if they were busy for less than this share of the caller's wait."""
_ERROR_EVENTS = ("skipped", "masked")
_MORE_CPUS = 'Give it more workers, or the CPUs of other machines with executor="ray".'
_REMEDIES = {
    "read": "Read fewer columns, or a format that decodes faster, as cache() writes one.",
    "gather": "Drop the columns that are not needed with select.",
    "arrange": "Use a smaller shuffle window, or fewer sources.",
    "spill": "Raise memory=, or use a smaller shuffle window.",
    "batch": "Use larger batches, fewer columns, or a cheaper collate.",
    "transform": "It runs on threads. Give it more workers, or do it on the GPU in your loop.",
}


class Diagnosis(NamedTuple):
    """The step that is the bottleneck, or None, and what to do about it."""

    step: str | None
    advice: str
    wants_lanes: bool = False


class Setup(NamedTuple):
    """How a loader runs, as far as that decides which remedy suits it."""

    op: Op
    world_size: int
    lanes: int
    threads: bool
    hold_gil: Sequence[str] = ()


def diagnose(setup: Setup, work: Mapping[str, Work], waited: float, elapsed: float) -> Diagnosis:
    found = _bottleneck(setup, work, waited, elapsed)
    costly = [s for s in setup.hold_gil if work.get(s, Work()).seconds > _TOLERATED_GIL * elapsed]
    advice = [
        f"{step} holds Python's GIL, so it slows the training loop down and gains nothing from "
        'more threads: pass executor="processes".'
        for step in costly
        if step != found.step or found.wants_lanes
    ]
    return found._replace(advice=" ".join([found.advice, *advice]))


def _bottleneck(setup: Setup, work: Mapping[str, Work], waited: float, elapsed: float) -> Diagnosis:
    if not work or waited <= _TOLERATED_WAIT * elapsed:
        return Diagnosis(None, "The loader keeps up.")
    if sum(each.seconds for each in work.values()) < _IDLE_BELOW * waited:
        advice = (
            "Raise memory= to read further ahead, or keep downloads with read(cache=...). If the "
            "files are on a fast disk, check whether other programs are taking the CPUs."
        )
        return Diagnosis("storage", f"The bottleneck is storage: the workers are idle. {advice}")

    op = setup.op
    step = max(work, key=lambda name: work[name].seconds)
    chains = [each.transforms for each in op.walk()]
    chains += op.properties.pending  # A source can bring a transform of its own.
    transform = next((each for chain in chains for each in chain if each.label == step), None)
    if transform is None:
        own = step in ("batch", "spill", "transform")
        shared = step == "arrange" or not (own or op.properties.counted)
    else:
        shared = not any(transform in chain for chain in op.properties.pending)

    wants_lanes = shared and setup.lanes < setup.world_size
    if wants_lanes:
        remedy = (
            f"Each of the {setup.world_size} ranks runs it for the rows of the others too. Run "
            "it once with cache(), or divide it with lanes= if the pipeline is endless."
        )
    elif transform is None:
        remedy = _REMEDIES.get(step, _MORE_CPUS)
    elif step in setup.hold_gil:
        remedy = 'It holds Python\'s GIL, so threads take turns: pass executor="processes".'
    elif setup.threads and transform.calls_user:
        remedy = 'Python code runs on one thread at a time: pass executor="processes".'
    else:
        remedy = _MORE_CPUS
    return Diagnosis(step, f"The bottleneck is {step}. {remedy}", wants_lanes)


@dataclass(frozen=True)
class Stats:
    """What a loader has done since it was made. `Loader.stats` returns it.

    Printed, it is a table of the pipeline's steps, followed by the bottleneck and a remedy. Those
    steps run ahead of the batches, and count all that they have seen, delivered or not.

    Example:
        >>> import feedline as fl
        >>> even = fl.source([{"n": n} for n in range(10)]).filter(lambda row: row["n"] % 2 == 0)
        >>> loader = fl.Loader(even, batch_size=2)
        >>> batches = list(loader)
        >>> stats = loader.stats()
        >>> stats.steps, stats.rows, stats.total("filtered")
        (3, 5, 5)
    """

    steps: int
    """The training steps that were delivered."""
    rows: int
    """The rows of those steps, on all ranks together."""
    events: Mapping[tuple[str, str], int]
    """Numbers of rows by `(step, event)`: a step of the pipeline, and what it did to them."""
    errors: Sequence[str]
    """The first hundred errors that `on_error` let pass, each with its file and line."""
    work: Mapping[str, Work]
    """For each step of the pipeline, its `rows`, `nbytes` and busy `seconds` on this rank."""
    mix: Mapping[str, int]
    """The rows that were drawn from each source of a mix."""
    waited: float
    """The seconds that the caller spent waiting for batches."""
    elapsed: float
    """The seconds from asking for the first batch to getting the latest."""
    diagnosis: Diagnosis
    """A record whose `advice` says what to do about the bottleneck."""
    bytes_read: int = 0
    """The bytes that this rank has read from files, as they are stored.

    Media files that worker processes fetch are left out.
    """
    requests: int = 0
    """This rank's requests to servers and reads of local files, counted as `bytes_read` is."""
    bytes_sent: int = 0
    """The bytes that went to workers in other processes."""
    bytes_received: int = 0
    """The bytes that came back from workers in other processes."""
    hold_gil: Sequence[str] = ()
    """The steps whose function was found to compute only while it holds Python's GIL."""
    sources: Totals = field(default_factory=dict)
    """For each source of the mix, the `rows`, `tokens` and whole `passes` that were delivered.

    Unlike the other counts, these start with the run, and carry on across resumes.
    """

    def total(self, event: str) -> int:
        """Return the rows to which something happened, summed over all steps of the pipeline.

        Args:
            event: What happened, such as `"filtered"` or `"truncated"`.
        """
        return sum(rows for (_, each), rows in self.events.items() if each == event)

    @property
    def skipped(self) -> int:
        """The bad rows that `on_error="skip"` left out."""
        return self.total("skipped")

    @property
    def masked(self) -> int:
        """The bad rows that `on_error="mask"` replaced, and marked as not `valid`."""
        return self.total("masked")

    @property
    def dropped(self) -> int:
        """The rows that were dropped, as by `last="drop"` or by `batch_by`."""
        return self.total("dropped")

    @property
    def repeated(self) -> int:
        """The rows that were repeated, by a mix or for a rank that a short last step left out."""
        return self.total("repeated")

    @property
    def bottleneck(self) -> str | None:
        """The step of the pipeline that holds training up, or None if the loader keeps up."""
        return self.diagnosis.step

    def as_dict(self) -> dict[str, float]:
        """Return the numbers as a flat dict, for loggers."""
        names = ("steps", "rows", "waited", "elapsed", "bytes_read", "requests")
        flat = {name: getattr(self, name) for name in names}
        if self.bytes_sent:
            flat |= {"bytes_sent": self.bytes_sent, "bytes_received": self.bytes_received}
        for step, work in self.work.items():
            flat |= {f"{step}/{name}": value for name, value in work._asdict().items()}
        flat |= {f"{step}/{event}": rows for (step, event), rows in self.events.items()}
        for name, total in self.sources.items():
            known = {key: value for key, value in total._asdict().items() if value is not None}
            flat |= {f"sources/{name}/{key}": value for key, value in known.items()}
        return flat | {f"mix/{name}": rows for name, rows in self.mix.items()}

    def __str__(self) -> str:
        table = [("step", "rows", "MB", "busy, s", "errors")]
        for step, (rows, nbytes, seconds) in self.work.items():
            row_errors = sum(self.events.get((step, event), 0) for event in _ERROR_EVENTS)
            figures = (f"{rows:,}", f"{nbytes / 1e6:,.1f}") if rows else ("", "")
            table.append((step, *figures, f"{seconds:,.2f}", f"{row_errors or ''}"))
        widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
        lines = [
            "  ".join([step.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip()
            for step, *rest in table
        ]
        lines.append(
            f"\n{self.steps:,} steps and {self.rows:,} rows in {self.elapsed:,.1f} s, "
            f"of which the caller waited {self.waited:,.1f} s."
        )
        if self.bytes_read:
            lines.append(f"Read: {self.bytes_read / 1e6:,.1f} MB in {self.requests:,} requests.")
        if self.bytes_sent:
            sent, received = self.bytes_sent / 1e6, self.bytes_received / 1e6
            lines.append(f"Workers: {sent:,.1f} MB sent, and {received:,.1f} MB received.")
        tokens = {name: total.tokens or 0 for name, total in self.sources.items()}
        if all(total.tokens is not None for total in self.sources.values()) and any(
            tokens.values()
        ):
            lines.append(f"Mix, by tokens: {_shares(tokens)}")
        elif any(self.mix.values()):
            lines.append(f"Mix: {_shares(self.mix)}")
        lines += [f"Delivered of {name}: {_in_words(each)}" for name, each in self.sources.items()]
        lines += [f"{step}: {rows:,} {event}" for (step, event), rows in self.events.items()]
        return "\n".join([*lines, *self.errors, self.diagnosis.advice])


def _shares(counts: Mapping[str, int]) -> str:
    whole = sum(counts.values())
    return ", ".join(f"{name} {count / whole:.1%}" for name, count in counts.items())


def _in_words(total: Total) -> str:
    tokens = "" if total.tokens is None else f"{total.tokens:,} tokens, "
    return f"{total.rows:,} rows, {tokens}{total.passes:,} whole pass{'es' * (total.passes != 1)}"
