"""The rate of the text, table and image jobs on 1 worker thread, on 2, and so on."""

import os

import images
import tables
import text
from corpus import resized, table_folder, text_folder
from harness import compare, variant
from overhead import photos

SECONDS = 8


def main():
    cores = len(os.sched_getaffinity(0))
    jobs = {
        "Text, gzip": ("tokens", text.feedline, resized(text_folder("json.gz"), 640)),
        "Text, Parquet": ("tokens", text.feedline, resized(text_folder("parquet"), 640)),
        "Tables": ("rows", tables.feedline, table_folder()),
        "Images": ("images", images.feedline, photos(200_000)),
    }
    for name, (unit, contender, data) in jobs.items():
        counts = [n for n in (1, 2, 4, 8, 16) if n <= cores]
        contenders = [variant(contender, f"{n} workers", workers=n) for n in counts]
        compare(name, unit, contenders, data, seconds=SECONDS)


if __name__ == "__main__":
    main()
