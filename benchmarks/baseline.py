"""This checkout beside an earlier commit, on feedline's own side of each benchmark.

python benchmarks/baseline.py COMMIT [JOB ...]

The two run in turn. A job is chosen by any part of its name.
"""

import statistics
import subprocess
import sys

import audio
import images
import remote
import scale
import tables
import text
import trees
from corpus import table_folder, text_folder
from harness import DATA, ROOT, ROUNDS, measure, variant
from photographs import photographs, write_table


def jobs(server):
    """By name, a function that builds the data, and gives the contender and its arguments."""

    def photos(name, place):
        locations = list(map(place, sorted(photographs().iterdir())))
        return images.feedline, write_table(name, locations, 4096)

    def clips(kind):
        return audio.feedline, write_table("clips.csv", audio.recordings(kind), 2048)

    def served(contender, kind):
        return contender, remote.places_of(server, text_folder(kind))

    return {
        "text, JSON Lines": lambda: (text.feedline, text_folder("jsonl")),
        "text, json.gz": lambda: (text.feedline, text_folder("json.gz")),
        "text, Parquet": lambda: (text.feedline, text_folder("parquet")),
        "tables": lambda: (tables.feedline, table_folder()),
        "images, disk": lambda: photos("images.csv", str),
        "images, HTTP": lambda: photos("urls.csv", lambda p: f"{server.url}/{p.relative_to(DATA)}"),
        **{f"audio, {kind}": lambda kind=kind: clips(kind) for kind in audio.KINDS},
        "remote JSON Lines, S3": lambda: served(remote.s3, "jsonl"),
        "remote json.gz, S3": lambda: served(remote.s3, "json.gz"),
        "remote Parquet, S3": lambda: served(remote.s3, "parquet"),
        "remote JSON Lines, Hub": lambda: served(remote.hub, "jsonl"),
        "remote json.gz, Hub": lambda: served(remote.hub, "json.gz"),
        "remote Parquet, Hub": lambda: served(remote.hub, "parquet"),
        "trees, matrix": lambda: (trees.feedline, trees.make_table()),
        "start of 100,000 Parquet files": lambda: (first_batch, scale.many_files("parquet")),
        "start of 100,000 JSON Lines files": lambda: (first_batch, scale.many_files("jsonl")),
    }


def first_batch(folder):
    yield 0
    yield len(next(iter(scale.loader(folder, 517, 1)))["input_ids"])


def compare(name, job, commit):
    """The ratios are medians over pairs of runs, since the machine's speed drifts."""
    ours, *args = job
    theirs, pairs = variant(ours, commit, commit), []
    for number in range(ROUNDS):
        results = {each: measure(each, *args) for each in (ours, theirs)[:: (-1) ** number]}
        pairs.append((results[ours], results[theirs]))
    assert all(now.amount == then.amount for now, then in pairs)
    rate, cpu, peak = (
        statistics.median(getattr(now, field) / getattr(then, field) for now, then in pairs)
        for field in ("rate", "cpu_seconds", "peak_mb")
    )
    print(f"| {name} | {rate:.2f} | {cpu:.2f} | {peak:.2f} |", flush=True)


def main(commit, *chosen):
    from servers import Server

    DATA.mkdir(parents=True, exist_ok=True)
    named = ["git", "-C", ROOT, "rev-parse", "--short", commit]  # A branch would move on.
    commit = subprocess.check_output(named, text=True).strip()
    with Server(DATA, latency=remote.LATENCY) as server:
        print(f"As multiples of {commit} (medians of {ROUNDS})\n")
        print("| Job | Rate | CPU time | Peak memory |\n|---|--:|--:|--:|")
        for name, build in jobs(server).items():
            if not chosen or any(word in name for word in chosen):
                compare(name, build(), commit)


if __name__ == "__main__":
    main(*sys.argv[1:])
