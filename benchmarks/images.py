"""Photographs named in a table, to batches of 64 random resized crops of 224 x 224.

python benchmarks/images.py [disk | http] [--folder JPEGS] [--rows 8192]

Each run is timed from the end of its set-up to its last batch. Timing from the first batch would
credit a DataLoader with all that its other workers had made by then.
"""

import argparse
import os
import random
from pathlib import Path
from urllib.parse import quote

from harness import compare, peer, released
from photographs import Getter, photographs, read_table, write_table

SIZE, BATCH, LATENCY = 224, 64, 0.03


def feedline(table, workers=None):
    import feedline as fl

    images = fl.read(table).shuffle().decode_image("path", size=SIZE, crop="random", flip=True)
    yield 0
    for batch in fl.Loader(images, BATCH, workers=workers):
        assert batch["path"].shape[1:] == (SIZE, SIZE, 3)
        yield len(batch["label"])


def _dataloader(table, workers):
    import torch
    from torchvision.io import ImageReadMode, decode_jpeg
    from torchvision.transforms import v2

    rows, get = read_table(table), Getter()
    augment = v2.Compose([v2.RandomResizedCrop(SIZE, antialias=True), v2.RandomHorizontalFlip()])

    class Photographs(torch.utils.data.Dataset):
        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            path, label = rows[index]
            data = torch.frombuffer(bytearray(get(path)), dtype=torch.uint8)
            return augment(decode_jpeg(data, ImageReadMode.RGB)), label

    loader = torch.utils.data.DataLoader(Photographs(), BATCH, shuffle=True, num_workers=workers)
    yield 0
    for images, labels in loader:
        assert images.shape[1:] == (3, SIZE, SIZE)
        yield len(labels)


@peer
def torchvision(table):
    yield from _dataloader(table, len(os.sched_getaffinity(0)))


@peer
def torchvision_16_workers(table):
    yield from _dataloader(table, 16)


@peer
def torchvision_32_workers(table):
    yield from _dataloader(table, 32)


@peer
def daft(table):
    """It has no random crop, so it gets its boxes from the table, and does not flip."""
    import daft
    from daft.functions import crop, decode_image, download, resize

    daft.set_execution_config(default_morsel_size=BATCH)  # Or else it fetches all files first.
    rows = read_table(table)
    random.shuffle(rows)
    paths, labels = map(list, zip(*rows, strict=True))
    sides = [random.randint(120, 375) for _ in rows]
    boxes = [[random.randint(0, 500 - s), random.randint(0, 375 - s), s, s] for s in sides]
    frame = daft.from_pydict({"path": paths, "label": labels, "box": boxes}).into_batches(BATCH)
    image = decode_image(download(frame["path"], max_connections=64), mode="RGB")
    frame = frame.select(resize(crop(image, frame["box"]), SIZE, SIZE), "label")
    yield 0
    yield from map(len, frame.iter_partitions())


def main():
    from servers import Server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=["disk", "http"])
    parser.add_argument("--folder", type=Path, help="JPEG files of about 500 x 375 and 110 KB")
    parser.add_argument("--rows", type=int, default=8192, help="the images in each run")
    arguments = parser.parse_args()
    folder = (arguments.folder or photographs()).resolve()
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    print(f"{len(files):,} files of {sum(f.stat().st_size for f in files) / len(files):,.0f} bytes")

    def run(title, contenders, locations):
        table = write_table("images.csv", locations, arguments.rows)
        results = compare(title, "images", contenders, table)
        assert all(result.amount == arguments.rows for result in results.values())

    if arguments.job != "http":
        run("Images from disk", [feedline, released(feedline), torchvision, daft], files)
    if arguments.job != "disk":
        with Server(folder, latency=LATENCY) as server:
            urls = [f"{server.url}/{quote(str(file.relative_to(folder)))}" for file in files]
            peers = [daft, torchvision_16_workers, torchvision_32_workers]
            contenders = [feedline, released(feedline), *peers]
            run("Images over HTTP, 30 ms a request", contenders, urls)


if __name__ == "__main__":
    main()
