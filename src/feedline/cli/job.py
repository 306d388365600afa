"""What one rank's run of `feedline bench` says about the whole job, and what would divide it."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal as in_units

from feedline.cli.output import counted
from feedline.distributed.lanes import MOST_LANES, check_lanes
from feedline.errors import ArgumentError
from feedline.loader.loader import Loader
from feedline.loader.stats import Stats
from feedline.ops.slice import Repeat
from feedline.pipeline import op_of
from feedline.plan.logical import Op
from feedline.plan.passes import order_of
from feedline.plan.read import sources_of
from feedline.runtime.metrics import Traffic, traffic
from feedline.sources.files import Files


@dataclass(frozen=True)
class Usage:
    """What this process and its workers have used since the pipeline began to be built."""

    building: Traffic
    """The listings, footers and samples, which no loader counts."""
    cpu_before: float

    @classmethod
    @contextmanager
    def measured(cls) -> Iterator["Usage"]:
        token = traffic.set(building := Traffic())
        try:
            yield cls(building, time.process_time())
        finally:
            traffic.reset(token)

    def cpu_and_memory(self) -> tuple[float, int]:
        """Seconds, and bytes: this process's peak, and what its workers hold now."""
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


class JobReport(NamedTuple):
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
            f"{in_units(self.bytes_read)} read in {counted(self.requests, 'request')}, "
            f"{self.cpu_seconds:,.1f} s of CPU, {in_units(self.peak_memory_bytes)} of memory.",
            f"With such a machine for each rank, the job gets {self.job_rows_per_second:,.0f} "
            "rows/s.",
            self.recommendation,
        ]


def job_report(loader: Loader, stats: Stats, usage: Usage, steps_per_second: float) -> JobReport:
    return JobReport(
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
    """The lanes to use, and in words how each rank gets no more than its share of the work."""
    best = min(ranks, MOST_LANES)
    if not lanes % ranks or lanes == best:
        return lanes, "The work is divided as far as lanes can divide it."
    if lanes > 1:
        most = (-(-lanes // ranks) + bool(ranks % lanes)) * ranks / lanes
        return best, f"A rank does up to {most:.1f} times its share. Use lanes={best}."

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
