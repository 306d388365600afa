"""A table of 100,000 rows that names 11 GB of photographs behind a link of 30 ms a request.

    python benchmarks/media_table.py [--rows 100000]

feedline goes through the whole table, which shows its peak memory. The other contender gives each
core a partition of the table and reads that partition's files one after another. It would take
half an hour, so it is timed on its first 20 seconds, and it is excused from decoding.
"""

import argparse
import os

from harness import compare
from photographs import Getter, photographs, read_table, write_table

LATENCY = 0.03


def feedline(table):
    import feedline as fl

    images = fl.read(table).shuffle().decode_image("path", size=224, crop="random", flip=True)
    for batch in fl.Loader(images, 64):
        yield len(batch["label"])


def feedline_bytes_only(table):
    import feedline as fl

    for batch in fl.Loader(fl.read(table).shuffle().read_bytes("path"), 64):
        yield len(batch["label"])


def partition_by_partition(table):
    import threading
    import time
    from queue import SimpleQueue

    def read(partition):
        get = Getter()
        for path, _ in partition:
            if time.perf_counter() > deadline:
                break
            assert get(path)
            arrivals.put(1)
        arrivals.put(None)

    rows, cores = read_table(table), len(os.sched_getaffinity(0))
    arrivals, deadline = SimpleQueue(), time.perf_counter() + 20
    for core in range(cores):
        threading.Thread(target=read, args=[rows[core::cores]], daemon=True).start()
    for _ in range(cores):
        yield from iter(arrivals.get, None)


def main():
    from servers import Server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    files = sorted(photographs().iterdir())
    total = sum(file.stat().st_size for file in files) / len(files) * rows
    with Server(photographs(), latency=LATENCY) as server:
        table = write_table("media.csv", [f"{server.url}/{file.name}" for file in files], rows)
        title = f"{rows:,} rows that name {total / 1e9:.1f} GB over HTTP, 30 ms a request"
        contenders = [feedline, feedline_bytes_only, partition_by_partition]
        compare(title, "files", contenders, table, rounds=1)


if __name__ == "__main__":
    main()
