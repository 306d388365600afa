"""Small data sets whose rows can be told apart."""

import gzip
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from feedline.order.spec import ORDER_1

KINDS = ("dicts", "table", "jsonl", "gzip", "parquet")


def in_order(pipeline, **constants):
    """The pipeline in an order that differs from the first by these constants."""
    return pipeline.with_order(replace(ORDER_1, **constants))


def small(pipeline):
    """The pipeline in an order where a few dozen rows span many rounds, windows and fragments."""
    windows = {"first_window": 2, "first_pack_window": 3, "first_length_window": 4}
    return in_order(pipeline, round_rows=10, pack_window=11, text_fragment_bytes=400, **windows)


def documents(count, first=0):
    return [
        {"id": n, "text": f"{n}:" + "abcdefg"[n % 7] * (n % 11)}
        for n in range(first, first + count)
    ]


def stored(kind, rows, folder, shards=(3, 11, 1)):
    """A source of `rows`, in files whose sizes are in the proportion `shards`."""
    if kind == "dicts":
        return fl.source(rows)
    if kind == "table":
        return fl.source(pa.Table.from_pylist(rows))
    folder.mkdir(parents=True, exist_ok=True)
    edges = [len(rows) * sum(shards[:n]) // sum(shards) for n in range(len(shards) + 1)]
    for number in range(len(shards)):
        part = rows[edges[number] : edges[number + 1]]
        lines = "".join(json.dumps(row) + "\n" for row in part).encode()
        if kind == "parquet":
            table = pa.Table.from_pylist(part, pa.Table.from_pylist(rows).schema)
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=5)
        elif kind == "gzip":
            (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines, mtime=0))
        else:
            (folder / f"{number}.jsonl").write_bytes(lines)
    return fl.read(folder)


def numbers(count, first=0, **constants):
    return fl.source([{"id": n, **constants} for n in range(first, first + count)])


def ids(pipeline, seed=0):
    return [row["id"] for row in pipeline.rows(seed, workers=0)]


def ids_of(batches):
    return [int(n) for batch in batches for n in batch["id"]]
