"""The user's own Python: a dataset, functions on processes and `augment`, beside a DataLoader.

python benchmarks/user_code.py [dataset] [python] [torchvision] [augment]

Rates are those of a second epoch, so that workers have started. A DataLoader keeps its workers.
"""

import os
import sys

from harness import compare, peer, released, variant
from photographs import photographs
from tables import second_epoch

WORKERS = len(os.sched_getaffinity(0))
SIZE = 224
AUGMENTED = 512
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def tensors():
    import torch

    class Tensors(torch.utils.data.Dataset):
        x, y = torch.randn(400_000, 32), torch.arange(400_000)

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return self.x[index], self.y[index]

    return Tensors()


@peer
def feedline_dataset():
    import feedline as fl

    rows = fl.source(tensors(), columns=["x", "y"]).shuffle()
    yield from second_epoch(fl.Loader(rows, 256, format="torch").__iter__, "y")


@peer
def dataloader_dataset(workers):
    from torch.utils.data import DataLoader

    loader = DataLoader(tensors(), 256, True, num_workers=workers, persistent_workers=workers > 0)
    yield from second_epoch(loader.__iter__, 1)


def in_python(row):
    """About half a millisecond of plain Python, as in cleaning a text or building a graph."""
    import numpy as np

    values = [(row["n"] * i) % 251 for i in range(8000)]
    return {"x": np.array(values[:512], np.float32), "n": row["n"]}


class Augment:
    def __init__(self):
        import torch
        from torchvision.transforms import v2

        self.steps = v2.Compose(
            [
                v2.RandomResizedCrop(SIZE, antialias=True),
                v2.RandomHorizontalFlip(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(MEAN, STD),
            ]
        )

    def __call__(self, row):
        from torchvision.io import decode_image

        return {"x": self.steps(decode_image(row["path"], "RGB")), "n": row["n"]}


def photograph_rows(count):
    files = sorted(map(str, photographs().iterdir()))
    return [{"n": n, "path": files[n % len(files)]} for n in range(count)]


def job(name):
    if name == "python":
        return [{"n": n} for n in range(20_000)], in_python
    return photograph_rows(4096), Augment()


@peer
def feedline_map(name):
    import feedline as fl

    rows, function = job(name)
    options = {"format": "torch", "executor": "processes", "workers": WORKERS}
    with fl.Loader(fl.source(rows).shuffle().map(function), 64, **options) as loader:
        yield from second_epoch(loader.__iter__, "n")


@peer
def dataloader_map(name):
    yield from under_a_dataloader(*job(name))


def under_a_dataloader(rows, function):
    from torch.utils.data import DataLoader, Dataset

    class Mapped(Dataset):
        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            return function(rows[index])

    loader = DataLoader(Mapped(), 64, True, num_workers=WORKERS, persistent_workers=True)
    yield from second_epoch(loader.__iter__, "n")


def recipe(library):
    """The same work in each library: a crop, a flip, a change of colour, and normalised floats."""
    if library == "albumentations":
        import albumentations as A

        crop = [A.RandomResizedCrop((SIZE, SIZE)), A.HorizontalFlip()]
        return A.Compose([*crop, A.ColorJitter(0.4, 0.4, 0.4, 0, p=1), A.Normalize()])
    import torch
    from torchvision.transforms import v2

    crop = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return v2.Compose([*crop, v2.ColorJitter(0.4, 0.4, 0.4), *floats])


def feedline_augment(library, executor="threads"):
    import feedline as fl

    images = fl.source(photograph_rows(AUGMENTED)).shuffle().decode_image("path", into="x")
    options = {"format": "torch", "executor": executor, "workers": WORKERS}
    with fl.Loader(images.augment(recipe(library), "x"), 64, **options) as loader:
        yield from second_epoch(loader.__iter__, "n")


def dataloader_augment(library):
    import cv2
    from torchvision.io import decode_image

    cv2.setNumThreads(0)  # As albumentations advises under a DataLoader.
    transform = recipe(library)

    def augmented(row):
        if library == "albumentations":
            image = transform(image=cv2.imread(row["path"], cv2.IMREAD_COLOR_RGB))["image"]
        else:
            image = transform(decode_image(row["path"], "RGB"))
        return {"x": image, "n": row["n"]}

    yield from under_a_dataloader(photograph_rows(AUGMENTED), augmented)


def main(jobs):
    if "dataset" in jobs:
        peers = [variant(dataloader_dataset, f"DataLoader, {n} workers", workers=n) for n in (0, 2)]
        ours = [feedline_dataset, released(feedline_dataset)]
        compare("A dataset of small tensors", "rows", [*ours, *peers])
    for name in (name for name in ("python", "torchvision") if name in jobs):
        photographs()  # Cuts them, if need be.
        contenders = [feedline_map, dataloader_map]
        compare(f"map, {name}, {WORKERS} processes", "rows", contenders, name)
    for library in ("torchvision", "albumentations") if "augment" in jobs else ():
        photographs()
        processes = variant(feedline_augment, "feedline, processes", executor="processes")
        contenders = [feedline_augment, processes, dataloader_augment]
        compare(f"augment, {library}, {WORKERS} workers", "images", contenders, library)


if __name__ == "__main__":
    main(sys.argv[1:] or ["dataset", "python", "torchvision", "augment"])
