"""What a job of many ranks reads in a pass, as a multiple of its data, one rank at a time.

python benchmarks/ranks.py [job ...] [--ranks 8 64 248 1024]

The data grows with the job, through links, so that each rank has a share of about the same size.
A figure is the mean of several passes, and includes what was read ahead at their end.
"""

import argparse
import io
import math
import statistics
import tarfile
import warnings
from itertools import islice

import pyarrow.compute as pc
from corpus import SHARDS, built, resized, text_folder
from harness import DATA
from photographs import photographs

import feedline as fl

TEXT_FILES_A_RANK, TARS_A_RANK = 4.3, 8.3
"""So that files never divide evenly."""
LENGTH, TEXT_BATCH, IMAGE_BATCH, IMAGES_A_TAR = 2048, 64, 16, 32
TEXT_PASSES, IMAGE_PASSES = 3, 30


def tar_folder():
    def build(folder):
        paths = iter(sorted(photographs().iterdir())[::2])
        for shard in range(SHARDS):
            with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
                for number, path in enumerate(islice(paths, IMAGES_A_TAR)):
                    (member := tarfile.TarInfo(f"{number}.jpg")).size = path.stat().st_size
                    tar.addfile(member, io.BytesIO(path.read_bytes()))

    return built("tar-images", build)


def text(kind, ranks):
    """The folder, the pipeline, the rows of a batch and of a pass, and the passes to run."""
    original, files = text_folder(kind), round(TEXT_FILES_A_RANK * ranks)
    with fl.Loader(fl.read(original, columns=["text"]), 4096, format="arrow") as batches:
        tokens = sum(pc.sum(pc.binary_length(each["text"])).as_py() + len(each) for each in batches)
    folder = resized(original, files)
    packed = fl.read(folder, columns=["text"]).shuffle().tokenize("bytes").pack(LENGTH)
    endless = packed.select("input_ids").repeat()
    return folder, endless, TEXT_BATCH, tokens * files / SHARDS / LENGTH, TEXT_PASSES


def images(ranks, *, indexed):
    folder = resized(tar_folder(), files := round(TARS_A_RANK * ranks))
    source = fl.read(folder, index=DATA / f"{folder.name}.index" if indexed else None).shuffle()
    passes = 3 if indexed else IMAGE_PASSES  # Little is read ahead with an index.
    return folder, source.repeat(), IMAGE_BATCH, files * IMAGES_A_TAR, passes


JOBS = {
    "gzip": ("gzip text, packed, in lanes", lambda ranks: text("json.gz", ranks)),
    "parquet": ("Parquet text, packed, in lanes", lambda ranks: text("parquet", ranks)),
    "tar": ("Tar images, in lanes", lambda ranks: images(ranks, indexed=False)),
    "index": ("Tar images, with `index=`", lambda ranks: images(ranks, indexed=True)),
}


def multiple(name, ranks):
    """The mean of three ranks, and the most. Lanes are the next power of two."""
    folder, pipeline, batch_size, rows, passes = JOBS[name][1](ranks)
    lanes = 1 if name == "index" else 2 ** math.ceil(math.log2(ranks))
    share, found = sum(path.stat().st_size for path in folder.iterdir()) / ranks, []
    for rank in (0, ranks // 2, ranks - 1):
        where = {"rank": rank, "world_size": ranks, "lanes": lanes}
        with fl.Loader(pipeline, batch_size, format="arrow", **where) as loader:
            for _ in islice(loader, math.ceil(passes * rows / ranks / batch_size)):
                pass
            found.append(loader.stats().bytes_read / share / passes)
    return f"{statistics.mean(found):.2f} ({max(found):.2f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 248, 1024])
    given = parser.parse_args()
    warnings.simplefilter("ignore", fl.FeedlineWarning)
    print(f"| Job | {' | '.join(f'{ranks:,} ranks' for ranks in given.ranks)} |")
    print(f"|---|{'--:|' * len(given.ranks)}")
    for name in given.jobs or JOBS:
        figures = (multiple(name, ranks) for ranks in given.ranks)
        print(f"| {JOBS[name][0]} | {' | '.join(figures)} |", flush=True)
