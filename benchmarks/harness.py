"""Runs feedline and its peers in turn, each in a fresh process, and prints medians and ratios.

A contender is a module-level generator function that yields the size of each batch that it gets.
It does its imports itself, because peers run in an environment of their own.
"""

import compileall
import importlib
import inspect
import io
import json
import os
import resource
import statistics
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("FEEDLINE_BENCH_DATA", ROOT / "benchmarks/data"))
PEERS = Path(os.environ.get("FEEDLINE_BENCH_PEERS", ROOT / ".venv-peers")) / "bin/python"
ROUNDS = int(os.environ.get("FEEDLINE_BENCH_ROUNDS", "3"))
RELEASE = "4d3a595"
_MARK = "result: "

sys.path.append(str(ROOT / "tests"))


class Result(NamedTuple):
    amount: int
    rate: float
    """A second, from the first batch on: start-up, where peers are slowest, is left out."""
    first: float
    """Seconds until the first batch, imports included."""
    seconds: float
    peak_mb: float
    """Of the main process. Peers that start workers use more."""
    cpu_seconds: float
    """Of the main process, over the same time as `rate`."""


def peer(function):
    """Marks a contender that runs in the peers' environment."""
    function.python = PEERS
    return function


def variant(function, name, commit=None, **options):
    """The contender with keyword arguments, or on feedline as it was at `commit`."""
    inner, given = getattr(function, "func", function), getattr(function, "keywords", {})
    changed = partial(inner, **given | options)
    vars(changed).update(vars(function), __name__=name)
    changed.commit = commit or getattr(function, "commit", None)
    return changed


def released(function):
    return variant(function, f"feedline {RELEASE}", RELEASE)


@cache
def source_at(commit):
    """The folder to import that commit's feedline from. None stands for this checkout."""
    source = ROOT / "src"
    if commit and not (source := DATA / f"feedline-{commit}/src").exists():
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "src"])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source.parent, filter="data")
    compileall.compile_dir(source, quiet=1)  # Else PYTHONDONTWRITEBYTECODE would slow one side.
    return source


def command(contender, *args, seconds=None):
    """What runs a contender, and its environment. `args` go through JSON."""
    from offline import stay_local

    stay_local()
    function, options = getattr(contender, "func", contender), getattr(contender, "keywords", {})
    job = [inspect.getfile(function), function.__name__, args, options, seconds]
    python, variables = getattr(contender, "python", sys.executable), dict(os.environ)
    variables["PYTHONPATH"] = str(source_at(getattr(contender, "commit", None)))
    return [python, __file__, json.dumps(job, default=str)], variables


def measure(function, *args, seconds=None):
    """One run, cut off `seconds` after its first batch."""
    arguments, variables = command(function, *args, seconds=seconds)
    done = subprocess.run(arguments, capture_output=True, text=True, env=variables)
    lines = [line for line in done.stdout.splitlines() if line.startswith(_MARK)]
    if not lines:
        raise RuntimeError(f"{function.__name__} failed:\n{done.stderr[-4000:]}")
    return Result(*json.loads(lines[-1].removeprefix(_MARK)))


def check_amounts(contenders, *args, tolerance=0.0):
    """Run each contender to its end, on data that is small enough for that."""
    with ThreadPoolExecutor(2) as pool:  # Nothing is timed here.
        amounts = dict(pool.map(lambda f: (f.__name__, measure(f, *args).amount), contenders))
    if max(amounts.values()) > min(amounts.values()) * (1 + tolerance):
        raise RuntimeError(f"The contenders deliver different amounts: {amounts}")
    print(f"Amounts delivered: {amounts}")


def compare(title, unit, contenders, *args, seconds=None, rounds=ROUNDS):
    """Print a table, with the first contender's ratio to each. Returns the medians by name."""
    runs = {each: [] for each in contenders}
    for _ in range(rounds):
        for each in contenders:
            runs[each].append(measure(each, *args, seconds=seconds))
    medians = {
        each.__name__: Result(*map(statistics.median, zip(*results, strict=True)))
        for each, results in runs.items()
    }
    ours = next(iter(medians.values()))
    print(f"\n{title} (median of {rounds})\n")
    print(f"| | {unit} a second | ratio | first batch, s | total, s | peak MB | {unit} |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (amount, rate, first, total, peak, _) in medians.items():
        ratio = ours.rate / rate if rate else 0
        figures = f"{rate:,.0f} | {ratio:.2f} | {first:.2f} | {total:.1f} | {peak:,.0f}"
        print(f"| {name} | {figures} | {amount:,.0f} |", flush=True)
    return medians


def _peak_mb():
    # On Linux, `ru_maxrss` starts from the peak of the process that launched this one.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _run(path, name, args, options, seconds):
    sys.path.insert(0, str(Path(path).parent))
    batches = getattr(importlib.import_module(Path(path).stem), name)(*args, **options)
    start = time.perf_counter()
    head = next(batches)
    first, rest = (now := time.perf_counter()), 0
    cpu = time.process_time()
    for size in batches:
        rest, now = rest + size, time.perf_counter()
        if seconds and now - first > seconds:
            break
    rate = rest / (now - first) if rest else 0
    result = [int(head + rest), float(rate), first - start, now - start, _peak_mb()]
    result.append(time.process_time() - cpu)
    print(_MARK + json.dumps(result), flush=True)
    batches.close()


if __name__ == "__main__":
    _run(*json.loads(sys.argv[1]))
