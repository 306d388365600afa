"""How much of this machine one loader may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

_MOST_WORKERS = 16
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)


def default_workers(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """This rank's part of the CPUs that affinity and container quotas leave it."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    quota = min(_quotas(cgroups), default=machine)
    ranks = local_ranks()
    # A launcher that pins each rank to CPUs of its own has already divided the machine.
    pinned = allowed * ranks <= machine and "LOCAL_WORLD_SIZE" not in os.environ
    own = min(allowed if pinned else allowed / ranks, quota / ranks)
    return max(1, min(_MOST_WORKERS, math.ceil(own)))


def warm_allocator() -> None:
    """Spare blocks of a few MB the page faults of being given back and got again, task after task.

    glibc keeps free memory up to twice the largest block ever freed. This one is never touched.
    """
    pa.allocate_buffer(16 << 20, pa.system_memory_pool())


def local_ranks() -> int:
    for name in _LOCAL_RANKS:
        if (value := os.environ.get(name, "")).isdigit():
            return max(1, int(value))
    return 1


def _quotas(cgroups: Path) -> Iterator[float]:
    """The CPU limits, in CPUs, of this process's control group and of those above it."""
    lines = _words(Path("/proc/self/cgroup"))
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), "."))
    limits = [_words(cgroups / group / "cpu.max") for group in (own, *own.parents)]
    limits.append(
        _words(cgroups / "cpu/cpu.cfs_quota_us") + _words(cgroups / "cpu/cpu.cfs_period_us")
    )
    for limit in limits:
        if len(limit) == 2 and limit[0].isdigit():
            yield int(limit[0]) / int(limit[1])


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
