"""Distinct classes in a batch, and in ten batches, when the data is sorted by class.

python benchmarks/shuffle_quality.py [format ...] [--megabytes 2000] [--settings default ...]

The data has 1,000 classes, and rows of 1 KB that compress about as text does. Batches have 256
rows. Each figure is a share of what a perfect shuffle gives, over the first 1,000 batches.
"""

import argparse
import tarfile
import warnings
from functools import cache, partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from corpus import built
from harness import DATA
from isal import igzip

import feedline as fl

CLASSES, ROW_BYTES, FILES = 1000, 1000, 64
BATCH, BATCHES, WORLD_SIZE = 256, 1000, 8
WORDS, WORD_BYTES = 1000, 8
TAR_BLOCK = 512


@cache
def texts(count):
    """All files have the same texts, which no codec sees across."""
    rng = np.random.default_rng(0)
    words = rng.integers(ord("a"), ord("z") + 1, (WORDS, WORD_BYTES), np.uint8)
    words[:, -1] = ord(" ")
    ranks = (WORDS ** rng.random((count, ROW_BYTES // WORD_BYTES - 3))).astype(int)  # Zipf's law.
    letters = words[ranks].reshape(count, -1)
    return pa.array(letters.view(f"S{letters.shape[1]}").ravel()).cast(pa.string())


def lines(table, before, between, after):
    parts = (before, table["label"].cast(pa.string()), between, table["text"], after)
    joined = pc.binary_join_element_wise(*parts, "").combine_chunks()
    return joined.buffers()[2][: pc.sum(pc.binary_length(joined)).as_py()].to_pybytes()


def jsonl(table):
    return lines(table, '{"label": ', ', "text": "', '"}\n')


def gzip(table):
    return igzip.compress(jsonl(table), 2)


def parquet(table, group_rows=None):
    pq.write_table(table, out := pa.BufferOutputStream(), group_rows, use_dictionary=["label"])
    return out.getvalue()


def arrow(table):
    with pa.ipc.new_file(out := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)  # As Hugging Face Datasets writes them.
    return out.getvalue()


def tar(table):
    """A row is one member, `000000.cls`, padded with spaces to make 1 KB with its header."""
    (member := tarfile.TarInfo("000000.cls")).size = TAR_BLOCK
    blank = member.tobuf(tarfile.USTAR_FORMAT) + b" " * TAR_BLOCK
    rows = np.tile(np.frombuffer(blank, np.uint8), (len(table), 1))
    rows[:, :6] = digits(np.arange(len(table)), 10)
    rows[:, 148:154] = digits(int(blank[148:154], 8) + (rows[:, :6] - ord("0")).sum(1, int), 8)
    rows[:, TAR_BLOCK : TAR_BLOCK + 6] = digits(table["label"].to_numpy(), 10)
    return rows.tobytes() + bytes(2 * TAR_BLOCK)


def digits(numbers, base):
    return numbers[:, None] // base ** np.arange(5, -1, -1) % base + ord("0")


def labels_of(megabytes):
    rows = megabytes * 1_000_000 // ROW_BYTES // FILES * FILES
    return np.arange(rows) * CLASSES // rows


def folder(megabytes, extension, encode, *, variant="", one_file=False):
    def write(folder):
        for file, labels in enumerate(np.split(labels_of(megabytes), FILES)):
            with open(folder / f"{0 if one_file else file:02}.{extension}", "ab") as out:
                out.write(encode(pa.table({"label": labels, "text": texts(len(labels))})))

    return built(f"sorted-{megabytes}-{extension}{variant}", write)


def sources(megabytes):
    """By name: a title, and a function that builds the data if need be, and opens it."""
    files = partial(folder, megabytes)

    def reading(*format, multiline=True, index=None, **how):
        options = {"index": DATA / f"sorted-{megabytes}-{index}"} if index else {}
        return lambda: fl.read(files(*format, **how), multiline=multiline, **options)

    json_lines = reading("jsonl", jsonl)
    return {
        "jsonl": ("JSON Lines", json_lines),
        "text": ("Text", reading("txt", lambda table: lines(table, "", " ", "\n"))),
        "csv": (
            "CSV, `multiline=False`",
            reading("csv", lambda t: b"label,text\n" + lines(t, "", ",", "\n"), multiline=False),
        ),
        "arrow": ("Arrow", reading("arrow", arrow)),
        "cache": ("A cache", lambda: json_lines().cache(DATA / f"sorted-{megabytes}-cache")),
        "indexed-tar": ("Tar with `index=`", reading("tar", tar, index="tar.index")),
        "parquet": (
            "Parquet, row groups of 1 MB",
            reading("parquet", partial(parquet, group_rows=1000)),
        ),
        "large-groups": (
            f"Parquet, row groups of {megabytes / FILES:.0f} MB",
            reading("parquet", parquet, variant="-large"),
        ),
        "tar": ("Tar", reading("tar", tar)),
        "gzip": ("gzip", reading("jsonl.gz", gzip)),
        "one-gzip": ("gzip, one file", reading("jsonl.gz", gzip, variant="-one", one_file=True)),
    }


def delivered(pipeline, name, world_size):
    """The labels of rank 0's first whole batches, over the same part of the epoch for any ranks."""
    column = "text" if name == "text" else "cls" if name.endswith("tar") else "label"
    options = {"rank": 0, "world_size": world_size, "last": "drop", "format": "arrow"}
    with fl.Loader(pipeline.select(column), BATCH, **options) as loader:
        cells = [batch[column] for batch in islice(loader, BATCHES // world_size)]
    if name == "text":
        cells = [pc.list_element(pc.split_pattern(c, " ", max_splits=1), 0) for c in cells]
    return np.array([each.cast(pa.int64()) for each in cells])


def variety(batches):
    """In a batch, and in ten batches in a row."""
    tens = batches[: len(batches) // 10 * 10].reshape(-1, 10 * BATCH)
    return np.array([np.mean([len(set(row)) for row in each.tolist()]) for each in (batches, tens)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help=", ".join(sources(0)))
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--settings", nargs="+", choices=["default", "order-1", "disk"])
    given = parser.parse_args()
    window = f"{given.megabytes * 3 // 2}MB"
    settings = {
        "default": ("`shuffle()`", lambda source: source.shuffle()),
        "order-1": ("`shuffle().with_order(1)`", lambda source: source.shuffle().with_order(1)),
        "disk": (f'`shuffle("{window}")`', lambda source: source.shuffle(window)),
    }
    if unknown := set(given.formats) - (every := sources(given.megabytes)).keys():
        parser.error(f"there is no format {unknown.pop()}")
    shuffled = np.random.default_rng(0).permutation(labels_of(given.megabytes))
    perfect = variety(shuffled[: min(BATCHES, len(shuffled) // BATCH) * BATCH].reshape(-1, BATCH))
    warnings.filterwarnings("ignore", ".*mixes little")

    for setting in given.settings or settings:
        title, shuffle = settings[setting]
        print(f"\n{title} of {given.megabytes:,} MB in {FILES} files: a batch / ten batches\n")
        print(f"| Source | All batches | The first ten | One of {WORLD_SIZE} ranks |")
        print("|---|--:|--:|--:|")
        for name in given.formats or every:
            title, source = every[name]
            pipeline = shuffle(source())
            alone = delivered(pipeline, name, 1)
            runs = (alone, alone[:10], delivered(pipeline, name, WORLD_SIZE))
            shares = ("{:.0%} / {:.0%}".format(*variety(run) / perfect) for run in runs)
            print(f"| {title} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()
