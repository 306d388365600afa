"""Smaller copies of photographs in a cache, to batches of 64 random resized crops of 224 x 224.

python benchmarks/prepared.py [--folder JPEGS] [--rows 8192]

The DataLoader works on the originals. Runs are timed as in images.py, and without making the cache.
"""

import argparse
import shutil
import time
from pathlib import Path

from harness import DATA, compare
from images import BATCH, SIZE, feedline, torchvision
from photographs import photographs, write_table

SHORT_SIDE = 256
CACHES = DATA / "prepared"


def prepared(table, form):
    import feedline as fl

    smaller = fl.read(table).decode_image("path", short_side=SHORT_SIDE, format=form)
    return smaller.cache(CACHES / form, key="photographs")


def _crops(table, form):
    import feedline as fl

    images = prepared(table, form).shuffle()
    images = images.decode_image("path", size=SIZE, crop="random", flip=True)
    for part in (CACHES / form).glob("*/part-*"):  # Into the page cache, where the originals are.
        with part.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass
    yield 0
    for batch in fl.Loader(images, BATCH):
        assert batch["path"].shape[1:] == (SIZE, SIZE, 3)
        yield len(batch["label"])


def prepared_pixels(table):
    yield from _crops(table, "numpy")


def prepared_jpeg(table):
    yield from _crops(table, "jpeg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="JPEG files of about 500 x 375 and 110 KB")
    parser.add_argument("--rows", type=int, default=8192, help="the images in each run")
    arguments = parser.parse_args()
    folder = (arguments.folder or photographs()).resolve()
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    table = write_table("prepared.csv", files, arguments.rows)
    print(f"Originals: {sum(f.stat().st_size for f in files) / len(files):,.0f} bytes an image")

    shutil.rmtree(CACHES, ignore_errors=True)
    try:
        for form in ("jpeg", "numpy"):
            start = time.perf_counter()
            prepared(table, form)
            seconds = time.perf_counter() - start
            each = sum(f.stat().st_size for f in (CACHES / form).rglob("*")) / arguments.rows
            print(f"format={form!r}: {each:,.0f} bytes an image, prepared in {seconds:.1f} s")
        contenders = [prepared_pixels, prepared_jpeg, feedline, torchvision]
        results = compare("Prepared images", "images", contenders, table)
    finally:
        shutil.rmtree(CACHES, ignore_errors=True)
    assert all(result.amount == arguments.rows for result in results.values())
    for name in ("prepared_pixels", "prepared_jpeg"):
        print(f"{name}: {results[name].rate / results['torchvision'].rate:.2f} times torchvision")


if __name__ == "__main__":
    main()
