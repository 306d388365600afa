"""MDS shards from Mosaic's own writer, beside Mosaic Streaming: one shuffled epoch, as tensors.

python benchmarks/mds.py [tokens] [tokens-zstd] [text] [files] [table] [s3]

Mosaic Streaming pins its own NumPy and Transformers, so it has an environment of its own.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import DATA, PEERS, compare, variant

MOSAIC = Path(f"{PEERS.parents[1]}-mosaic/bin/python")
SECONDS = 6
TABLE = {f"f{n}": "float32" for n in range(13)} | {f"c{n}": "int" for n in range(26)}
JOBS = {
    # The columns, the rows, the compression and the batch size.
    "tokens": ({"tokens": "ndarray:int32"}, 120_000, None, 16),
    "tokens-zstd": ({"tokens": "ndarray:int32"}, 120_000, "zstd", 16),
    "text": ({"id": "int", "text": "str"}, 400_000, None, 64),
    "files": ({"file": "bytes", "label": "int"}, 10_000, None, 64),
    "table": (TABLE, 300_000, None, 1024),
}


def write(name):
    """It runs in Mosaic's environment."""
    import numpy as np
    from streaming import MDSWriter

    columns, rows, compression, _ = JOBS[name]
    rng = np.random.default_rng(0)
    letters = rng.integers(97, 123, 1 << 20, np.uint8).tobytes().decode()
    values = {
        "ndarray:int32": lambda: (rng.zipf(1.2, 2048) % 50257).astype(np.int32),
        "str": lambda: letters[(at := rng.integers(1 << 19)) : at + rng.integers(100, 4000)],
        "bytes": lambda: rng.bytes(rng.integers(20_000, 200_000)),
        "int": lambda: int(rng.integers(1000)),
        "float32": rng.random,
    }
    draft = DATA / f"mds/{name}.unfinished"
    with MDSWriter(out=str(draft), columns=columns, compression=compression, exist_ok=True) as out:
        for _ in range(rows):
            out.write({column: values[encoding]() for column, encoding in columns.items()})
    draft.rename(DATA / f"mds/{name}")


def shards(name):
    if not (folder := DATA / f"mds/{name}").exists():
        from offline import stay_local

        stay_local()
        code = f"import mds; mds.write({name!r})"
        subprocess.run([MOSAIC, "-c", code], cwd=Path(__file__).parent, check=True)
    for file in folder.iterdir():  # Into the page cache.
        file.read_bytes()
    return folder


def rows_of(batch):
    return len(next(iter(batch.values())))


def feedline(location, batch_size, copied):
    import feedline as fl

    rows = fl.read(location, format="mds").shuffle()
    yield from map(rows_of, fl.Loader(rows, batch_size, format="torch"))


def mosaic(location, batch_size, copied, workers=0):
    """It reads plain shards on a disk in place. Others it must copy, and inflate, to a folder."""
    from streaming import StreamingDataset
    from streaming.base.util import clean_stale_shared_memory
    from torch.utils.data import DataLoader

    clean_stale_shared_memory()
    with tempfile.TemporaryDirectory(dir=DATA) as scratch:
        place = {"remote": location, "local": scratch} if copied else {"local": location}
        dataset = StreamingDataset(**place, shuffle=True, batch_size=batch_size)
        yield from map(rows_of, DataLoader(dataset, batch_size, num_workers=workers))


mosaic.python = MOSAIC


def run(title, location, batch_size, copied, workers=(0, 2)):
    peers = [variant(mosaic, f"Mosaic Streaming, {n} workers", workers=n) for n in workers]
    compare(title, "rows", [feedline, *peers], location, batch_size, copied, seconds=SECONDS)


def from_a_bucket():
    from servers import Server

    with Server(shards("tokens").parents[1]) as server:
        server.set(latency=0.02)
        os.environ["AWS_ENDPOINT_URL"] = os.environ["S3_ENDPOINT_URL"] = server.url
        # With workers, Mosaic Streaming stalls or gets garbled shards from this server.
        run("tokens, in a bucket 20 ms away", "s3://mds/tokens", JOBS["tokens"][3], True, [0])


if __name__ == "__main__":
    for job in sys.argv[1:] or [*JOBS, "s3"]:
        if job == "s3":
            from_a_bucket()
        else:
            run(job, shards(job), JOBS[job][3], JOBS[job][2] is not None)
