"""Small data sets whose rows can be told apart."""

import gzip
import json
import random
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from feedline.order.spec import ORDER_1, ORDER_2

KINDS = ("dicts", "table", "jsonl", "gzip", "parquet")


def in_order(pipeline, **constants):
    """The pipeline in an order that differs from the first by these constants."""
    return pipeline.with_order(replace(ORDER_1, **constants))


def small(pipeline):
    """The pipeline in an order where a few dozen rows span many rounds, windows and fragments."""
    windows = {"first_window": 2, "first_pack_window": 3, "first_length_window": 4}
    return in_order(pipeline, round_rows=10, pack_window=11, text_fragment_bytes=400, **windows)


def by_bytes(pipeline, **constants):
    """The pipeline in the order of large data, with fragments so small that a few rows fill one."""
    sizes = {"small_bytes": None, "least_fragment_bytes": 150, "strata": 8, "round_rows": 10}
    return pipeline.with_order(replace(ORDER_2, **sizes | constants))


def documents(count, first=0):
    return [
        {"id": n, "text": f"{n}:" + "abcdefg"[n % 7] * (n % 11)}
        for n in range(first, first + count)
    ]


ODD_VALUES = {
    "x": [3, 3, 4, -7, 3.5, 2**53 + 1, None],
    "n": [1, 2, 60, 60, None],
    "word": ["a", "bb", "", "ccc", None],
    "meta": [{"lang": "en"}, {"lang": "de", "k": 1}, {"k": 0.5}, {"lang": None}, {}, None],
    "seq": [[1, 2], [3], [], [0.5, 1], [2**53 + 1], None],
    "flag": [True, False, 1, None],
}


def untidy(count, first=0, seed=0):
    """`documents` with nulls first, integers among floats, absent keys, and empty and huge text."""
    draw, rows = random.Random(f"{seed} {first}"), documents(count, first)
    rows[0] |= dict.fromkeys(ODD_VALUES)
    for row in rows[1:]:
        odd = {name: draw.choice(values) for name, values in ODD_VALUES.items()}
        row |= {name: value for name, value in odd.items() if draw.random() < 0.8}
        row["text"] *= draw.choices([1, 0, 60], [14, 1, 1])[0]
    return rows


def as_table(rows):
    """A table has one type a column, so the odd values that do not fit it become nulls."""
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        kind = {"x": pa.float32(), "n": pa.int32(), "seq": pa.list_(pa.int64())}.get(name)
        cells = [row.get(name) for row in rows]
        unfit = {"x": [2**53 + 1], "seq": [[0.5, 1]]}.get(name, [])
        cells = [None if cell in unfit else cell for cell in cells]
        columns[name] = pa.array([c and bool(c) for c in cells] if name == "flag" else cells, kind)
    return pa.table(columns)


def stored(kind, rows, folder, shards=(3, 11, 1)):
    """A source of `rows`, in files whose sizes are in the proportion `shards`."""
    if kind == "dicts":
        return fl.source(rows)
    if kind == "table":
        return fl.source(as_table(rows))
    folder.mkdir(parents=True, exist_ok=True)
    edges = [len(rows) * sum(shards[:n]) // sum(shards) for n in range(len(shards) + 1)]
    for number in range(len(shards)):
        part = rows[edges[number] : edges[number + 1]]
        lines = "".join(json.dumps(row) + "\n" for row in part).encode()
        if kind == "parquet":
            table = as_table(rows)[edges[number] : edges[number + 1]]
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
