"""`feedline bench`: times a pipeline, and says what holds it back.

Ranks send no messages, so one rank's run also shows what a whole job would get, and what would
divide its work better.
"""

import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.filesize import decimal as in_units

from feedline.cli.arguments import load_target, option
from feedline.cli.output import Json, Output
from feedline.distributed.lanes import MOST_LANES, check_lanes
from feedline.errors import ArgumentError, listed
from feedline.loader.loader import Loader
from feedline.loader.stats import Stats
from feedline.ops.slice import Repeat
from feedline.pipeline import op_of
from feedline.plan.logical import Op
from feedline.plan.passes import order_of
from feedline.plan.read import sources_of
from feedline.preview.cells import plural
from feedline.runtime.metrics import Traffic, traffic
from feedline.sources.files import Files

_BATCH_SIZE = 32
_setting = partial(option, rich_help_panel="The loader for a Pipeline")


def bench(
    target: Annotated[
        str,
        typer.Argument(
            metavar="MODULE:NAME",
            help="A Pipeline, a Loader, or a function without arguments that returns either, as "
            "package.module:name or path/to/file.py:name. The module is imported, so keep its "
            'training loop under if __name__ == "__main__".',
        ),
    ],
    seconds: Annotated[
        float, option("Stop after this many seconds, counted from the first batch.", min=0)
    ] = 10,
    steps: Annotated[int | None, option("Stop after this many batches.", min=1)] = None,
    step_seconds: Annotated[
        float,
        option("Pause this long after each batch, to see whether a trainer would wait.", min=0),
    ] = 0,
    batch_size: Annotated[
        int | None, _setting("The number of rows in a batch.", show_default=str(_BATCH_SIZE))
    ] = None,
    workers: Annotated[
        int | None,
        _setting(
            "How many workers run the steps. With --world-size, give the CPUs of one rank.",
            show_default="the CPUs",
        ),
    ] = None,
    executor: Annotated[
        str | None,
        _setting("Where the steps run: threads, processes or ray.", show_default="threads"),
    ] = None,
    memory: Annotated[
        str | None, _setting("The budget for all of the loader's buffers, such as 512MB.")
    ] = None,
    world_size: Annotated[
        int | None,
        _setting(
            "Do the work of one rank in a job of this many ranks. Then also print what the rank "
            "read and used, the rate of the whole job, and what would divide the work."
        ),
    ] = None,
    rank: Annotated[
        int | None, _setting("With --world-size, the rank whose work to do.", show_default="0")
    ] = None,
    lanes: Annotated[
        int | None,
        _setting("The number of lanes that divide the shared work among ranks.", show_default="1"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Time a pipeline, and find its bottleneck.

    It takes batches until the time is up, the epoch ends or you press Ctrl-C.

    Then it prints the rate, counted from the first batch, and the table of loader.stats().
    """
    settings = {
        "batch_size": batch_size,
        "workers": workers,
        "executor": executor,
        "memory": memory,
        "world_size": world_size,
        "rank": rank,
        "lanes": lanes,
    }
    with (
        Output(as_json).reporting_errors() as output,
        _Usage.measured() as usage,
        _loader(target, settings) as loader,
    ):
        throughput = _Throughput()
        with output.live(throughput), suppress(KeyboardInterrupt):
            for batch in islice(loader, steps):
                throughput.count(batch)
                if throughput.seconds >= seconds:
                    break
                if step_seconds:
                    time.sleep(step_seconds)
        figures, stats = throughput.figures(), loader.stats()
        job = _job_report(loader, stats, usage, figures["steps_per_second"])
        if as_json:
            output.json({**figures, **job._asdict(), "stats": stats.as_dict()})
            return
        output.line(throughput, "bold")
        for line in str(stats).splitlines():
            output.line(line)
        for line in job.lines() if job.world_size > 1 else ():
            output.line(line)


def _loader(target: str, settings: Mapping[str, Any]) -> Loader:
    found = load_target(target)
    given = {name: value for name, value in settings.items() if value is not None}
    if not isinstance(found, Loader):
        if "rank" in given and "world_size" not in given:
            raise ArgumentError("--rank needs --world-size.")
        if "world_size" in given:
            given.setdefault("rank", 0)
        usual = None if op_of(found, "bench").properties.grouped else _BATCH_SIZE
        return Loader(found, **{"batch_size": usual, **given})
    if given:
        raise ArgumentError(
            f"{target} is a Loader, which has its own {listed(given)}. Set it there."
        )
    return found


class _Throughput:
    """Counts batches. Rates count from the first one, so that starting up does not lower them."""

    def __init__(self) -> None:
        self._start = self._first = self._last = time.perf_counter()
        self._steps = self._rows = self._bytes = 0

    @property
    def seconds(self) -> float:
        return self._last - self._first

    def count(self, batch: Any) -> None:
        self._last = time.perf_counter()
        self._steps += 1
        if self._steps == 1:
            self._first = self._last
        elif isinstance(batch, Mapping):
            self._rows += len(next(iter(batch.values()), ()))
            self._bytes += sum(getattr(column, "nbytes", 0) for column in batch.values())

    def figures(self) -> dict[str, float]:
        seconds = self.seconds or math.inf
        return {
            "steps": self._steps,
            "first_batch_seconds": self._first - self._start,
            "seconds": self.seconds,
            "steps_per_second": max(0, self._steps - 1) / seconds,
            "rows_per_second": self._rows / seconds,
            "array_bytes_per_second": self._bytes / seconds,
        }

    def __str__(self) -> str:
        if not self._steps:
            return "No batch yet."
        now = self.figures()
        rates = [f"{now['steps_per_second']:,.1f} steps/s"]
        if self._rows:
            rates.append(f"{now['rows_per_second']:,.0f} rows/s")
        if self._bytes:
            rates.append(f"{in_units(int(now['array_bytes_per_second']))}/s of arrays")
        first = f"The first batch took {now['first_batch_seconds']:.2f} s."
        return f"{plural(self._steps, 'step')} in {self.seconds:.1f} s: {', '.join(rates)}. {first}"


@dataclass(frozen=True)
class _Usage:
    """What this process and its workers have used since the pipeline began to be built."""

    building: Traffic
    """The traffic of listings, footers and samples, which no loader counts."""
    cpu_before: float

    @classmethod
    @contextmanager
    def measured(cls) -> Iterator["_Usage"]:
        token = traffic.set(building := Traffic())
        try:
            yield cls(building, time.process_time())
        finally:
            traffic.reset(token)

    def cpu_and_memory(self) -> tuple[float, int]:
        """Return CPU seconds, and bytes: this process's peak plus what its workers hold now."""
        import psutil

        this = psutil.Process()
        cpu = time.process_time() - self.cpu_before
        memory = getattr(this.memory_info(), "peak_wset", 0) or _peak_memory()
        for child in this.children(recursive=True):
            with suppress(psutil.Error):
                cpu, memory = cpu + sum(child.cpu_times()[:2]), memory + child.memory_info().rss
        return cpu, memory


def _peak_memory() -> int:
    import resource

    # On Linux, `ru_maxrss` starts from the peak of the process that launched this one.
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10


class _JobReport(NamedTuple):
    rank: int
    world_size: int
    lanes: int
    bytes_read: int
    requests: int
    cpu_seconds: float
    peak_memory_bytes: int
    job_rows_per_second: float
    recommended_lanes: int
    recommendation: str

    def lines(self) -> list[str]:
        return [
            "",
            f"Rank {self.rank:,} of {self.world_size:,}, start-up included: "
            f"{in_units(self.bytes_read)} read in {plural(self.requests, 'request')}, "
            f"{self.cpu_seconds:,.1f} s of CPU, {in_units(self.peak_memory_bytes)} of memory.",
            f"With such a machine for each rank, the job gets {self.job_rows_per_second:,.0f} "
            "rows/s.",
            self.recommendation,
        ]


def _job_report(loader: Loader, stats: Stats, usage: _Usage, steps_per_second: float) -> _JobReport:
    return _JobReport(
        loader.rank,
        loader.world_size,
        loader.lanes,
        usage.building.nbytes + stats.bytes_read,
        usage.building.requests + stats.requests,
        *usage.cpu_and_memory(),
        steps_per_second * stats.rows / max(1, stats.steps),
        *_recommended(op_of(loader.pipeline, "bench"), loader.world_size, loader.lanes),
    )


def _recommended(op: Op, ranks: int, lanes: int) -> tuple[int, str]:
    """Return the lanes to use, and advice on how each rank does no more than its share of work."""
    best = min(ranks, MOST_LANES)
    if not lanes % ranks or lanes == best:
        return lanes, "The work is divided as far as lanes can divide it."
    if lanes > 1:
        most = (-(-lanes // ranks) + bool(ranks % lanes)) * ranks / lanes
        return (
            best,
            f"A rank does up to {most:.1f} times its share. A new run may use lanes={best}.",
        )

    sources, slots = sources_of(op), order_of(op).max_slots
    if op.properties.counted:
        if ranks <= slots or not any(each.shards_by_bytes for each in sources):
            return 1, "The pipeline is counted, so ranks divide its rows without lanes."
        problem = f"Files are read at up to {slots} places, so ranks share what they read."
    else:
        problem = f"Each of the {ranks:,} ranks does the shared work for all of them."
    if op.properties.endless and _takes_lanes(op):
        return best, f"{problem} Use lanes={best}."
    remedy = "Run it once with cache()"
    if not op.properties.counted and _counted_with_index(op):
        remedy = "Pass index= to read"
    if not op.properties.endless and _takes_lanes(Repeat(op, None)):
        remedy += f", or add repeat() and use lanes={best}"
    return 1, f"{problem} {remedy}."


def _takes_lanes(op: Op) -> bool:
    try:
        check_lanes(op, 2)
    except ArgumentError:
        return False
    return True


def _counted_with_index(op: Op) -> bool:
    """Whether only its files keep the pipeline from being counted."""
    steps = (transform for each in op.walk() for transform in each.transforms)
    files = all(each.counted or isinstance(each, Files) for each in sources_of(op))
    return files and all(step.one_to_one for step in steps) and not op.properties.grouped
