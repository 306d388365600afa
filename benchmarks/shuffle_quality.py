"""Distinct classes in a batch, and in a rank's batches, when the data is sorted by class.

Each figure is a share of what a perfect shuffle gives. The data has 1,000 classes of 400 rows, of
about 1 KB each, so that the default window holds an eighth of it.
"""

import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from corpus import built

import feedline as fl

CLASSES, ROWS, FILES = 1000, 400_000, 64
BATCH, WORLD_SIZE = 256, 8
FILLING = "x" * 960


def write(folder):
    for kind in ("jsonl", "gzip", "one-gzip", "parquet", "tar"):
        (folder / kind).mkdir()
    for file, labels in enumerate(np.split(np.arange(ROWS) * CLASSES // ROWS, FILES)):
        rows = [{"label": label, "text": FILLING} for label in labels.tolist()]
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        (folder / f"jsonl/{file:02}.jsonl").write_bytes(lines)
        # Stored without compression, as data that inflates a hundredfold would mislead the plan.
        (folder / f"gzip/{file:02}.jsonl.gz").write_bytes(stored := gzip.compress(lines, 0))
        with open(folder / "one-gzip/all.jsonl.gz", "ab") as joined:
            joined.write(stored)
        table = pa.Table.from_pylist(rows)
        path = folder / f"parquet/{file:02}.parquet"
        pq.write_table(table, path, row_group_size=1000, use_dictionary=False)
        with tarfile.open(folder / f"tar/{file:02}.tar", "w") as tar:
            for number, label in enumerate(labels):
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(data := str(label).encode())
                tar.addfile(member, io.BytesIO(data))


def variety(batches):
    """In a batch, and in 10 batches in a row."""
    steps = np.array([batch for batch in batches if len(batch) == BATCH])
    tens = steps[: len(steps) // 10 * 10].reshape(-1, 10 * BATCH)
    return np.array([np.mean([len(set(row)) for row in each]) for each in (steps, tens)])


def delivered(pipeline, world_size):
    loader = fl.Loader(pipeline.shuffle().select("label"), BATCH, rank=0, world_size=world_size)
    return [batch["label"] for batch in loader]


if __name__ == "__main__":
    folder = built("sorted", write)
    labels = np.arange(ROWS) * CLASSES // ROWS
    perfect = variety(
        np.random.default_rng(0).permutation(labels)[: 1500 * BATCH].reshape(-1, BATCH)
    )
    sources = {
        "A table or list in memory": fl.source(
            pa.table({"label": labels, "text": [FILLING] * ROWS})
        ),
        "Parquet, 64 files": fl.read(folder / "parquet"),
        "JSON Lines, 64 files": fl.read(folder / "jsonl"),
        "WebDataset, 64 shards": fl.read(folder / "tar").rename({"cls": "label"}),
        "gzip, 64 files": fl.read(folder / "gzip"),
        "gzip, one file": fl.read(folder / "one-gzip"),
    }
    print(
        "| Source | A batch | 10 batches | A batch, one of 8 ranks | 10 batches, one of 8 ranks |"
    )
    print("|---|--:|--:|--:|--:|")
    for name, source in sources.items():
        shares = [s for size in (1, WORLD_SIZE) for s in variety(delivered(source, size)) / perfect]
        print(f"| {name} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)
