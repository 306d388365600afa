"""What a loader costs the program around it.

python benchmarks/overhead.py [gil] [loop] [start]

`gil` attaches py-spy to a child process, which Linux may allow only to root.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import images
import tables
import text
from corpus import resized, table_folder, text_folder
from harness import PEERS, ROUNDS, command, compare, measure, released, variant
from photographs import photographs, write_table
from user_code import in_python

SAMPLES_A_SECOND, SET_UP_SECONDS, SAMPLED_SECONDS = 100, 4, 8
OPERATIONS, WARM_UP_SECONDS = 60_000, 5
TURNS, FED_STEPS, CATCH_UP_STEPS = 12, 8, 4


def photos(rows):
    return write_table(f"images-{rows}.csv", sorted(photographs().iterdir()), rows)


def gil_share(contender, *args):
    """The seconds for which some thread holds the GIL, over the process's CPU seconds."""
    import psutil

    arguments, variables = command(contender, *args)
    with (
        subprocess.Popen(arguments, env=variables, stdout=subprocess.DEVNULL) as child,
        tempfile.TemporaryDirectory() as folder,
    ):
        time.sleep(SET_UP_SECONDS)
        process, samples = psutil.Process(child.pid), Path(folder, "samples")
        before, began = sum(process.cpu_times()[:2]), time.perf_counter()
        options = f"--gil --nonblocking -f raw -r {SAMPLES_A_SECOND} -d {SAMPLED_SECONDS}".split()
        spy = [PEERS.with_name("py-spy"), "record", *options, "-o", samples, "-p", str(child.pid)]
        report = subprocess.run(spy, check=True, capture_output=True, text=True).stdout
        cores = (sum(process.cpu_times()[:2]) - before) / (time.perf_counter() - began)
        assert child.poll() is None, "The job ended while it was sampled."
        child.kill()
        held = sum(int(line.split()[-1]) for line in samples.read_text().splitlines())
    unreadable = int(report.split("Errors:")[1].split()[0])  # Stacks that changed meanwhile.
    return (held + unreadable) / SAMPLES_A_SECOND / SAMPLED_SECONDS / cores


def gil():
    jobs = {
        "Text, gzip": (text.feedline, resized(text_folder("json.gz"), 160)),
        "Text, Parquet": (text.feedline, resized(text_folder("parquet"), 160)),
        "Tables": (tables.feedline, resized(table_folder(), 160)),
        "Images": (images.feedline, photos(40_000)),
    }
    print(f"\nShare of CPU time that holds the GIL (median of {ROUNDS})\n")
    print("| Job | feedline | The release |\n|---|--:|--:|")
    for name, (contender, data) in jobs.items():
        both = [variant(each, name, workers=1) for each in (contender, released(contender))]
        rounds = [[gil_share(each, data) for each in both] for _ in range(ROUNDS)]
        shares = [f"{statistics.median(each):.1%}" for each in zip(*rounds, strict=True)]
        print(f"| {name} | {' | '.join(shares)} |", flush=True)


def batches_of(job, data):
    from itertools import repeat

    import torch

    import feedline as fl

    if job == "text":
        return text.loader(data, workers=1, batch=32)
    if job.startswith("images"):
        rows = fl.read(data).shuffle().decode_image("path", size=224, crop="random", flip=True)
        return fl.Loader(rows, 32, workers=1, executor=job.split()[-1])
    numbers = [{"n": n} for n in range(100_000)]
    if job in ("threads", "processes"):
        return fl.Loader(fl.source(numbers).map(in_python), 32, workers=1, executor=job)
    if job == "DataLoader":
        collate = torch.utils.data.default_collate
        return torch.utils.data.DataLoader(
            numbers, 32, num_workers=1, collate_fn=lambda rows: collate([*map(in_python, rows)])
        )
    return repeat(None)


def slowdown(job, data):
    """Yields, in millionths, the time of a step with a loader over that of a step without.

    The machine's speed drifts, so short runs with and without the loader take turns. A loader works
    ahead in bursts, so each of its runs ends with steps that take no batch, while it catches up.
    """
    import torch

    torch.set_num_threads(1)
    x = torch.ones(4)

    def seconds(batches, steps):
        began = time.perf_counter()
        for _ in range(steps):
            next(batches)
            for _ in range(OPERATIONS):
                x + x
        return time.perf_counter() - began

    nothing, batches = batches_of("nothing", data), iter(batches_of(job, data))
    seconds(batches, int(WARM_UP_SECONDS / seconds(nothing, 1)))  # Its queue fills.
    seconds(nothing, CATCH_UP_STEPS)
    steps, fed, unfed = FED_STEPS + CATCH_UP_STEPS, 0, 0
    for _ in range(TURNS):
        fed += seconds(batches, FED_STEPS) + seconds(nothing, CATCH_UP_STEPS)
        unfed += seconds(nothing, steps)
    yield round(1e6 * (1 + (fed / unfed - 1) * steps / FED_STEPS))


def loop():
    jobs = {
        "Text, 32 rows of 2,048 a step": ("text", resized(text_folder("json.gz"), 64)),
        "Images, 32 a step": ("images on threads", photos(40_000)),
        "The same, decoded on a process": ("images on processes", photos(40_000)),
        "A Python map of 32 rows, on a thread": ("threads", None),
        "The same on a process": ("processes", None),
        "The same in a DataLoader's worker": ("DataLoader", None),
        "No loader": ("nothing", None),
    }
    print(f"\nA loop of {OPERATIONS:,} tiny operations a step (median of {ROUNDS})\n")
    print("| Fed by one worker | Slower by | Least | Most |\n|---|--:|--:|--:|")
    for name, job in jobs.items():
        runs = [measure(slowdown, *job).amount / 1e6 - 1 for _ in range(ROUNDS)]
        figures = (f"{pick(runs):.1%}" for pick in (statistics.median, min, max))
        print(f"| {name} | {' | '.join(figures)} |", flush=True)


def first_batch(folder):
    yield len(next(iter(text.loader(folder))))


def start():
    for kind in ("jsonl", "json.gz", "parquet"):
        compare(
            f"Start, {kind}", "batches", [first_batch, released(first_batch)], text_folder(kind)
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["gil", "loop", "start"]:
        {"gil": gil, "loop": loop, "start": start}[name]()
