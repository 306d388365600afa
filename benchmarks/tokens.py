"""Token files: random windows with shifted labels, beside the loop that nanoGPT made usual.

python benchmarks/tokens.py [rate] [huge]

Both sides give ids and labels as int64 tensors, from a file that is in the page cache. feedline
runs again with all that it can give: positions, and labels that end with each document.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from harness import DATA, ROUNDS, compare, measure, variant

TOKENS, EOS = 500_000_000, 50256
DOCUMENT_TOKENS = 1100
"""About the mean of OpenWebText."""
SHAPES = ((12, 1024), (8, 2048), (64, 1024))
"""The first is nanoGPT's own."""
SECONDS = 3
HUGE_BYTES = 100 * 10**9


def token_file():
    import numpy as np

    if not (path := DATA / "tokens/train.bin").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        ids = rng.integers(0, EOS, TOKENS, np.uint16)
        ids[rng.integers(0, TOKENS, TOKENS // DOCUMENT_TOKENS)] = EOS
        ids.tofile(draft := path.with_suffix(".unfinished"))
        draft.rename(path)
    return path


def cached(path):
    with open(path, "rb") as file:
        while file.read(1 << 24):
            pass


def loader(path, batch, length, documents=True, **options):
    import feedline as fl

    more = {"eos": EOS} if documents else {"columns": ["input_ids", "labels"]}
    windows = fl.read(path, format="tokens", dtype="uint16", length=length, shift=True, **more)
    return fl.Loader(windows.shuffle().repeat(), batch, **options)


def feedline(path, batch, length, documents=False, workers=None):
    cached(path)
    for each in loader(path, batch, length, documents, format="torch", workers=workers):
        yield each["labels"].numel()


def memmap_slices(path, batch, length):
    """It maps the file anew for each batch, as is usual, so that its memory does not grow."""
    import numpy as np
    import torch

    def stacked(slices):
        return torch.stack([torch.from_numpy(each.astype(np.int64)) for each in slices])

    cached(path)
    while True:
        ids = np.memmap(path, np.uint16, "r")
        starts = torch.randint(len(ids) - length, (batch,))
        stacked(ids[start : start + length] for start in starts)
        labels = stacked(ids[start + 1 : start + 1 + length] for start in starts)
        yield labels.numel()


def from_huge_file(path):
    for each in loader(path, *SHAPES[0]):
        yield each["labels"].size


def rate():
    alone = variant(feedline, "feedline, no workers", workers=0)
    whole = variant(feedline, "feedline, with positions", documents=True)
    contenders = [feedline, alone, whole, memmap_slices]
    for batch, length in SHAPES:
        title = f"Batches of {batch} windows of {length:,}"
        compare(title, "tokens", contenders, token_file(), batch, length, seconds=SECONDS)


def huge():
    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        with open(path := Path(folder, "sparse.bin"), "wb") as file:
            file.truncate(HUGE_BYTES)
        runs = [measure(from_huge_file, path, seconds=SECONDS) for _ in range(ROUNDS)]
    first, peak = (statistics.median(getattr(r, n) for r in runs) for n in ("first", "peak_mb"))
    print(
        f"\nA sparse file of {HUGE_BYTES / 1e9:.0f} GB: the first batch after {first:.2f} s with "
        f"imports, and at most {peak:.0f} MB in the {SECONDS} s after it."
    )


if __name__ == "__main__":
    for job in sys.argv[1:] or ["rate", "huge"]:
        {"rate": rate, "huge": huge}[job]()
