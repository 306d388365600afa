"""Jobs that are killed again and again must deliver the rows that an unbroken run does.

The ranks are real processes, and read from a server that fails 5% of requests. Each attempt has
another number of ranks than the one before, and a random batch size. It is killed at a random
moment, and the next resumes from a step that all ranks had passed. Some further attempts end by
Ctrl-C, some cannot write their download cache, and some are first offered a truncated state.

python benchmarks/soak.py [--kills 1000] [--seed 0] [JOB ...]
"""

import argparse
import faulthandler
import hashlib
import multiprocessing
import os
import pickle
import random
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import psutil
import pytest
from offline import stay_local
from servers import Server
from soak_jobs import JOBS, Places

import feedline as fl

WORLD_SIZES, BATCH_SIZES, MOST_STEPS = range(1, 8), range(1, 7), 24
UNBROKEN_BATCH, LEAST_UNBROKEN_ROWS, LEAST_UNBROKEN_EPOCHS = 50, 50_000, 30
SILENCE = 300
"""The seconds after which a rank counts as hung."""

# Ranks are forked from a process that has only done the imports, which would take most of the time.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["soak", "gigatoken", "huggingface_hub", "pandas", "tokenizers"])


class Usage(NamedTuple):
    memory_mb: float
    threads: int
    descriptors: int
    spill_files: int
    spill_mb: float


class Report(NamedTuple):
    """What a rank says after each step."""

    rows: list
    state: dict
    usage: Usage


def usage(spill):
    sizes = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if descriptor.readlink().is_relative_to(spill):  # Spill files have no names.
                sizes.append(descriptor.stat().st_blocks * 512)
    me = psutil.Process()
    memory = me.memory_info().rss / 1e6
    return Usage(memory, me.num_threads(), me.num_fds(), len(sizes), sum(sizes) / 1e6)


def fingerprints(rows):
    """Each row as its id, if it has one, and a hash of all its columns. Padding is left out."""

    def hashed(row):
        cells = [np.asarray(row[name]).tobytes() for name in sorted(row)]
        return int(row.get("id", -1)), hashlib.md5(pickle.dumps(cells)).hexdigest()

    return [hashed(row) for row in rows if row.get("valid", True)]


def reports(job, places, batch_size, state=None, **options):
    """One rank's, without end."""
    loader = fl.Loader(
        job.pipeline(places), batch_size, collate=fingerprints, **job.options | options
    )
    if state is not None:
        loader.load_state_dict(state)
    while True:
        for rows in loader:
            yield Report(rows, loader.state_dict(), usage(places.scratch / "spill"))


def run_rank(pipe, name, places, batch_size, state, rank, world_size, full_disk):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    faulthandler.register(signal.SIGUSR1)
    options = {"rank": rank, "world_size": world_size, "spill": places.scratch / "spill"}
    if full_disk:  # Writes fail once a file has 1,000 bytes.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        warnings.filterwarnings("ignore", ".*the cache .* cannot be written")
        options["memory"] = None  # Rows that cannot be spilled would stop the job.
    try:
        for report in reports(JOBS[name], places, batch_size, state, **options):
            pipe.send(report)
            # As a trainer's ranks do, it waits for the others. A plain `recv` would miss a Ctrl-C
            # that comes just before it blocks.
            while not pipe.poll(0.5):
                pass
            pipe.recv()
    except KeyboardInterrupt:
        sys.exit(0)
    except fl.StateError as error:
        pipe.send(error)


class Attempt(ExitStack):
    """The ranks of a job, from their start until they are killed."""

    def __init__(self, job, places, world_size, batch_size, state=None, full_disk=False):
        super().__init__()
        self.lanes, self.pipes, self.processes = "lanes" in job.options, [], []
        for rank in range(world_size):
            ours, theirs = CONTEXT.Pipe()
            arguments = (theirs, job.name, places, batch_size, state, rank, world_size, full_disk)
            process = CONTEXT.Process(target=run_rank, args=arguments)
            process.start()
            theirs.close()
            self.pipes.append(self.enter_context(ours))
            self.processes.append(process)
            self.callback(process.join)
        for process in self.processes:
            self.callback(process.kill)

    def step(self):
        """The rows of all ranks, the job's state after them, and the first rank's usage."""
        assert all(pipe.poll(SILENCE) for pipe in self.pipes), "a rank hangs"
        shares = [pipe.recv() for pipe in self.pipes]
        if isinstance(shares[0], Exception):
            raise shares[0]
        for pipe in self.pipes:
            pipe.send(None)
        states = [share.state for share in shares]
        assert self.lanes or all(state == states[0] for state in states), "the states differ"
        rows = [row for share in shares for row in share.rows]
        return Report(rows, states if self.lanes else states[0], shares[0].usage)

    def interrupt(self):
        for process in self.processes:
            os.kill(process.pid, signal.SIGINT)
        for process in self.processes:
            process.join(60)
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)  # It prints where its threads are.
                process.join(5)
            assert process.exitcode == 0, f"Ctrl-C left the exit code {process.exitcode}"


def check_flat(title, usages):
    """The first quarter is left out, since buffers fill in it."""
    quarter, changes = len(usages) // 4, []
    for name, values in zip(Usage._fields, zip(*usages, strict=True), strict=True):
        early, late = (statistics.median(values[at:][:quarter]) for at in (quarter, -quarter))
        changes.append(f"{name} {early:.0f} to {late:.0f}")
        assert late <= 1.15 * early + 4, f"{title}: {changes[-1]}"
    print(f"  {title}, second quarter to last: {', '.join(changes)}", flush=True)


def unbroken_run(job, places, rows):
    run, count = [], 0
    with Attempt(job, places, 1, UNBROKEN_BATCH) as attempt:
        while count < max(rows, LEAST_UNBROKEN_ROWS, LEAST_UNBROKEN_EPOCHS * job.epoch_rows):
            run.append(attempt.step())
            count += len(run[-1].rows)
    check_flat(f"Unbroken run of {count:,} rows", [report.usage for report in run])
    stream = [row for report in run for row in report.rows]
    for epoch in range(count // job.epoch_rows if job.epoch_rows else 0):
        ids = sorted(each for each, _ in stream[epoch * job.epoch_rows :][: job.epoch_rows])
        assert ids == list(range(job.epoch_rows)), f"epoch {epoch} lacks or repeats a row"
    return stream


def record(name, places, rows, path):
    """Runs on the released version. It saves that version's rows, and its state after a step."""
    run = reports(JOBS[name], places, UNBROKEN_BATCH)
    run = [next(run) for _ in range(rows // UNBROKEN_BATCH + 1)]
    path.write_bytes(pickle.dumps(([row for report in run for row in report.rows], run[0].state)))


def released_run(job, places, rows):
    path = places.scratch / "released.pickle"
    program = "import pickle, sys, soak; soak.record(*pickle.load(sys.stdin.buffer))"
    folders = [harness.source_at(harness.RELEASE), Path(__file__).parent]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    arguments = pickle.dumps((job.name, places, rows, path))
    subprocess.run([sys.executable, "-c", program], input=arguments, env=variables, check=True)
    stream, state = pickle.loads(path.read_bytes())
    assert state["format"] == 1
    return stream, state


class Plan(NamedTuple):
    """Of one attempt."""

    world_size: int
    batch_size: int
    steps: int
    saved: int
    """The next attempt resumes after this many of the steps."""
    interrupted: bool


def plans(kills, rng):
    world_size, number = None, 0
    while kills:
        number += 1
        world_size = rng.choice([size for size in WORLD_SIZES if size != world_size])
        interrupted = number % 21 == 0
        steps = 0 if number % 10 == 0 and not interrupted else rng.randint(1, MOST_STEPS)
        yield Plan(world_size, rng.choice(BATCH_SIZES), steps, rng.randint(0, steps), interrupted)
        kills -= not interrupted


def check_truncated_state(job, places, state):
    first = state[0] if isinstance(state, list) else state
    first = first | {"position": first["position"][:-9] + "]"}
    damaged = [first, *state[1:]] if isinstance(state, list) else first
    with (
        Attempt(job, places, 1, 1, damaged) as attempt,
        pytest.raises(fl.StateError, match="damaged"),
    ):
        attempt.step()


def soak(job, places, kills, rng):
    attempts = list(plans(kills, rng))
    rows = sum(plan.world_size * plan.batch_size * plan.saved for plan in attempts)
    rows += UNBROKEN_BATCH + max(WORLD_SIZES) * max(BATCH_SIZES) * MOST_STEPS
    if job.from_release:
        (stream, state), done = released_run(job, places, rows), UNBROKEN_BATCH
    else:
        stream, state, done = unbroken_run(job, places, rows), None, 0
    usages, start_up = [], 0
    for number, plan in enumerate(attempts, 1):
        if state and number % 25 == 5:
            check_truncated_state(job, places, state)
        full_disk = number % 7 == 3 and job.name != "window"
        cached = places._replace(cache=places.scratch / f"cache-{number if full_disk else 0}")
        began, run = time.monotonic(), []
        with Attempt(job, cached, plan.world_size, plan.batch_size, state, full_disk) as attempt:
            for _ in range(plan.steps):
                run.append(attempt.step())
                start_up = time.monotonic() - began if len(run) == 1 else start_up
            # Without a step, the kill comes while the ranks list, download or refill windows.
            time.sleep(rng.uniform(0, 0.02 if run else start_up))
            if plan.interrupted:
                attempt.interrupt()
        row = done
        for step, report in enumerate(run, 1):
            size = plan.world_size * plan.batch_size
            if job.epoch_rows:
                size = min(size, job.epoch_rows - row % job.epoch_rows)
            expected = Counter(stream[row : row + size])
            assert Counter(report.rows) == expected, f"attempt {number}, row {row}: {plan}"
            row += size
            if step == plan.saved:
                done, state = row, report.state
        assert not any((places.scratch / "spill").iterdir()), "a spill file was left behind"
        usages += [report.usage for report in run[-1:] if plan.world_size == 1]
    if len(usages) >= 12:
        check_flat("Attempts on one rank", usages)
    print(f"  Every row matched, through {kills} kills and {done:,} rows.", flush=True)


def main(names, kills, seed):
    jobs = [JOBS[name] for name in names or JOBS]
    for job in jobs:
        print(f"{job.name}: {job.pipeline.__doc__}", flush=True)
        share = job.share / sum(each.share for each in jobs)
        with tempfile.TemporaryDirectory() as folder:
            scratch, rng = Path(folder).resolve(), random.Random(f"{seed} {job.name}")
            for name in ("served/data", "spill"):
                (scratch / name).mkdir(parents=True)
            job.write(scratch / "served/data", rng)
            with Server(scratch / "served", failing=0.05) as server:
                places = Places(server.url, server.options("s3"), scratch)
                soak(job, places, round(kills * share), rng)
                print(f"  The server had {len(server.requests()):,} requests.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    stay_local()
    # The ranks find the tokenizer on disk, and the process that they are forked from finds these.
    fl.source([{"text": ""}]).tokenize("openai-community/gpt2")
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONPATH=os.pathsep.join(paths))
    main(options.jobs, options.kills, options.seed)
