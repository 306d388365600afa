"""Token files: random windows with shifted labels, beside the loop that nanoGPT made usual.

python benchmarks/tokens.py [rate] [huge]

Both sides give int64 tensors from a file that is in the page cache. feedline also gives positions
that restart with each document, and sees each window once in an epoch.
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
SECONDS = 4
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


def loader(path, batch, length, **options):
    import feedline as fl

    windows = fl.read(path, format="tokens", dtype="uint16", length=length, eos=EOS, shift=True)
    return fl.Loader(windows.shuffle().repeat(), batch, **options)


def feedline(path, batch, length, workers=None):
    cached(path)
    for each in loader(path, batch, length, format="torch", workers=workers):
        yield each["labels"].numel()


def memmap_slices(path, batch, length):
    """It maps the file anew for each batch, as is usual, so that its memory does not grow."""
    import numpy as np
    import torch

    def stacked(ids, starts):
        return torch.stack([torch.from_numpy(ids[n : n + length].astype(np.int64)) for n in starts])

    cached(path)
    while True:
        ids = np.memmap(path, np.uint16, "r")
        starts = torch.randint(len(ids) - length, (batch,))
        _, labels = stacked(ids, starts), stacked(ids, starts + 1)
        yield labels.numel()


def from_huge_file(path):
    for each in loader(path, *SHAPES[0]):
        yield each["labels"].size


def rate():
    contenders = [feedline, variant(feedline, "feedline, no workers", workers=0), memmap_slices]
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
