"""Pipelines whose caches the release named. Together they use every source, option and step.

A name hashes the bytecode of the functions and classes here, their names and their docstrings,
so they must not be edited. It also hashes the absolute paths and the times of files, so those lie
in the working folder, are reached through `HERE`, and have one fixed time.
"""

import collections
import contextlib
import datetime
import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import feedline as fl
from release import inputs, writers
from release.programs import STORED
from release.store import published

HERE = "/proc/self/cwd"
IDS = range(6)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }} {% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
)
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [
        {"id": 0, "content": "<end>", "special": True}
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    ],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {
        "type": "WordLevel",
        "vocab": {"<end>": 0, "?": 1, "a": 2, "b": 3, "user": 4, "assistant": 5},
        "unk_token": "?",
    },
}


def write_files():
    """Into the working folder."""
    members = [(f"{n}.bin", b"w" * n) for n in IDS]
    settings = {"eos_token": "<end>", "pad_token": "?", "chat_template": TEMPLATE}
    for name, data in {
        "a.txt": inputs.lines(IDS),
        "a.jsonl": inputs.jsonl(IDS),
        "b.data": inputs.jsonl(IDS),
        "a.json": inputs.json_array(IDS),
        "a.jsonl.gz": writers.gzipped(inputs.jsonl(IDS)),
        "a.jsonl.zst": writers.zstd(inputs.jsonl(IDS)),
        "a.csv": inputs.csv(IDS),
        "a.tsv": inputs.csv(IDS, delimiter="\t"),
        "prices.csv": b"A title\nid;price\n1;2,5\n2;3,5\n",
        "a.parquet": writers.parquet([IDS], writers.Text(3)),
        "a.arrow": inputs.arrow(IDS),
        "a.arrows": inputs.arrow(IDS, stream=True),
        "a.libsvm": inputs.libsvm(IDS),
        "ranked.libsvm": inputs.libsvm(IDS),
        "ranked.libsvm.query": b"2\n4\n",
        "a.tar": inputs.webdataset(IDS),
        "a.zip": writers.zipped(members),
        "tables.zip": writers.zipped([("a.csv", inputs.csv(IDS))]),
        "years/year=2020/a.jsonl": inputs.jsonl(IDS),
        "years/year=2021/a.jsonl": inputs.jsonl(IDS),
        "splits/train.jsonl": inputs.jsonl(IDS),
        "splits/test.jsonl": inputs.jsonl(IDS[:2]),
        "images/cat/0.ppm": writers.ppm(8, 6, 0),
        "images/dog/1.ppm": writers.ppm(6, 8, 1),
        "sounds/0.wav": writers.wav(range(800)),
        "media.csv": b"image,sound\nimages/cat/0.ppm,sounds/0.wav\n",
        "tokenizer.json": json.dumps(TOKENIZER).encode(),
        "model/tokenizer.json": json.dumps(TOKENIZER).encode(),
        "model/tokenizer_config.json": json.dumps(settings).encode(),
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)
        os.utime(name, (1_700_000_000, 1_700_000_000))


def read(name, **options):
    return fl.read(f"{HERE}/{name}", **options)


def table():
    return fl.source([{"id": n, "text": "a b " * n + "a"} for n in IDS])


def other():
    return fl.source([{"id": 10 + n, "text": "b"} for n in IDS])


def chats():
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    return fl.source([{"messages": messages, "tools": [{"name": "a"}]}])


def media(step, column, **options):
    """Without `folder`, a name hashes the folder in which the step was added."""
    source = read("media.csv")
    with contextlib.chdir("/"):
        return getattr(source, step)(column, **options)


def image(**options):
    return media("decode_image", "image", **options)


FACTOR = 3
Pair = collections.namedtuple("Pair", ["low", "high"])


def same(row):
    return row


def scaled(row, by=2, *, plus=0):
    return row | {"id": row["id"] * by * FACTOR + plus}


def with_helpers(row):
    import math

    return scaled(row) | {"text": json.dumps(math.floor(row["id"])), "in": row["id"] in {1, 2}}


def drawn(row, rng):
    return row | {"x": rng.random()}


def with_closure(value):
    return lambda row: row | {"x": str(value)[:1]}


@functools.cache
def remembered(n):
    return n


class Adder:
    def __init__(self, amount=1):
        self.amount = amount

    @property
    def twice(self):
        return 2 * self.amount

    def __call__(self, batch):
        return {"id": batch["id"] + self.twice}

    def add(self, row):
        return {"id": row["id"] + self.amount}


@dataclass
class Items:
    path: str = ""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index, "a"


class Stream:
    def __iter__(self):
        return generated()


def generated(count=3, path=""):
    for n in range(count):
        yield {"id": n}


def pandas_frame():
    import pandas as pd

    return pd.DataFrame({"id": np.arange(6), "x": np.arange(6) / 2})


def polars_frame():
    import polars as pl

    return pl.DataFrame({"id": list(IDS)})


def dask_frame():
    import dask.dataframe as dd

    return fl.source(dd.from_pandas(pandas_frame(), npartitions=2))


def torch_dataset():
    import torch

    return fl.source(torch.utils.data.TensorDataset(torch.arange(6)), columns=["id"])


def hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"id": list(IDS)})


def tokenizer_object():
    import tokenizers

    return tokenizers.Tokenizer.from_str(json.dumps(TOKENIZER))


def cars():
    return fl.source(
        [{"make": "Fiat", "age": 2.0, "size": 1}, {"make": "VW", "age": 6.0, "size": 2}]
    )


def predicted(name):
    return cars().map_batches(fl.trees.Model.load(STORED / name), rowwise=True)


# Each is named with and without `key`.
PIPELINES = {
    # Files.
    **{
        name: functools.partial(read, name)
        for name in [
            *("a.txt", "a.jsonl", "a.json", "a.jsonl.gz", "a.jsonl.zst", "a.csv", "a.tsv"),
            *("a.parquet", "a.arrow", "a.arrows", "a.libsvm", "ranked.libsvm", "a.tar", "a.zip"),
            *("tables.zip", "years", "images", "sounds", "years/*/*.jsonl"),
        ]
    },
    "list of files": lambda: fl.read([f"{HERE}/a.jsonl.gz", f"{HERE}/a.jsonl"]),
    "remote file": lambda: fl.read(published("a.jsonl", inputs.jsonl(IDS))),
    "remote file, kept": lambda: fl.read(
        published("a.jsonl", inputs.jsonl(IDS)),
        storage_options={"retries": 1},
        cache="downloads",
        max_cache_bytes=1 << 20,
    ),
    "format": lambda: read("b.data", format="jsonl"),
    "format files": lambda: read("years", format="files"),
    "columns": lambda: read("a.jsonl", columns=["id"]),
    "columns of a table": lambda: read("a.parquet", columns=["text", "id"]),
    "types": lambda: read("a.csv", types={"id": "float32"}),
    "types of a table": lambda: read("a.parquet", types={"id": pa.int32()}),
    "split of a folder": lambda: read("splits", split="test"),
    "skipping records": lambda: read("a.jsonl", on_error="skip", max_errors=3),
    "classes": lambda: read("images", classes=["dog", "cat"], columns=["label"]),
    "csv options": lambda: read(
        "prices.csv", encoding="cp1252", delimiter=";", decimal=",", header=2, multiline=False
    ),
    "header names": lambda: read("a.csv", header=["a", "b"]),
    "limits": lambda: read("a.jsonl", max_record_bytes=1000, max_depth=5),
    # Python objects.
    "dicts": table,
    "dicts, columns": lambda: fl.source([{"a": 1, "b": [1.5] * 20}], columns=["b"]),
    "tuples": lambda: fl.source([(1, "a"), (2, "b")], columns=["id", "text"]),
    "arrays": lambda: fl.source({"id": np.arange(6), "x": np.ones((6, 2)), "s": list("abcdef")}),
    "array": lambda: fl.source(np.arange(6).reshape(3, 2), columns=["a", "b"]),
    "arrow table": lambda: fl.source(pa.table({"id": IDS})),
    "pandas": lambda: fl.source(pandas_frame()),
    "polars": lambda: fl.source(polars_frame()),
    "map-style": lambda: fl.source(Items(), columns=["id", "text"]),
    "map-style with a file": lambda: fl.source(Items("a.txt"), columns=["id", "text"]),
    "torch dataset": torch_dataset,
    "hugging face": lambda: fl.source(hugging_face()),
    "hugging face iterable": lambda: fl.source(hugging_face().to_iterable_dataset()),
    "generator": lambda: fl.source(generated),
    "generator with a file": lambda: fl.source(functools.partial(generated, 4, Path("a.txt"))),
    "iterable": lambda: fl.source(Stream(), columns=["id"]),
    # Functions.
    "map": lambda: table().map(same),
    "map, lambda": lambda: table().map(lambda row: {"id": -row["id"]}),
    "map, globals": lambda: table().map(with_helpers),
    "map, partial": lambda: table().map(functools.partial(scaled, by=5, plus=1)),
    "map, method": lambda: table().map(Adder(4).add),
    "map, remembered": lambda: table().map(lambda row: {"id": remembered(row["id"])}),
    "map, closure": lambda: table().map(
        with_closure([{"a", "b"}, Pair(1, 2.5), b"c", None, datetime.date(2020, 1, 2), 1j])
    ),
    "map, closure of an array": lambda: table().map(with_closure(np.arange(3))),
    "map, rng": lambda: table().map(drawn, rng=True).map(drawn, rng=True),
    "map, skipping": lambda: table().map(same, on_error="skip", max_errors=2),
    "filter": lambda: table().map(same).filter(lambda row: row["id"] % 2),
    "filter, rng": lambda: table().filter(drawn, rng=True, on_error="skip"),
    "filter, expression": lambda: table().filter(pc.field("id") > 2),
    "flat_map": lambda: table().flat_map(lambda row: [row, row]),
    "map_batches": lambda: table().map_batches(same),
    "map_batches, options": lambda: table().map_batches(same, format="arrow", batch_rows=2),
    "map_batches, class": lambda: table().map_batches(Adder, rowwise=True),
    "map_batches, instance": lambda: table().map_batches(Adder(2), rowwise=True),
    "select": lambda: table().select("text"),
    "rename": lambda: table().rename({"id": "n"}),
    # Order.
    "shuffle": lambda: table().shuffle(),
    "shuffle, window": lambda: read("a.jsonl").shuffle(3),
    "take": lambda: table().take(2),
    "skip": lambda: table().skip(2),
    "repeat": lambda: table().repeat(2),
    "endless repeat": lambda: table().repeat().take(9),
    "split": lambda: table().split([0.9, 0.1])[0],
    "split by": lambda: table().split({"a": 0.2, "b": 0.8}, by="text")["b"],
    **{
        f"sample until {until}": lambda until=until: fl.sample(
            [table(), other()], [2, 1], until=until
        ).take(9)
        for until in ("shortest", "longest", "once", "never")
    },
    "sample by name": lambda: fl.sample(
        {"a": table(), "b": other(), "c": table()}, [0.5, 0.25, 0], into="source"
    ),
    "round_robin": lambda: fl.round_robin([table(), other()], until="once", into="source"),
    "concat": lambda: fl.concat([table(), read("a.jsonl")]),
    "concat by name": lambda: fl.concat({"a": table(), "b": other()}, into="source").shuffle(),
    "zip": lambda: fl.zip([table().select("id"), other().select("text")]),
    # Text.
    "tokenize bytes": lambda: table().tokenize("bytes"),
    "tokenize, options": lambda: table().tokenize("bytes", into="ids", eos=False, max_length=4),
    "tokenize, file": lambda: table().tokenize("tokenizer.json", eos="<end>"),
    "tokenize, folder": lambda: table().tokenize("model"),
    "tokenize, object": lambda: table().tokenize(tokenizer_object(), eos=0),
    "chat": lambda: chats().tokenize("model", column="messages", loss_on="assistant"),
    "chat, options": lambda: chats().tokenize(
        "bytes",
        column="messages",
        chat_template="{{ word }}{{ tools | length }}" + TEMPLATE,
        template_variables={"word": "a"},
        tools="tools",
    ),
    "pack": lambda: table().tokenize("bytes").pack(8),
    **{
        f"pack whole, {how}": lambda how=how: (
            table().tokenize("bytes").pack(32, mode="whole", too_long=how, pad_id=1)
        )
        for how in ("raise", "truncate", "split", "skip")
    },
    # Media.
    "read_bytes": lambda: media("read_bytes", "image"),
    "read_bytes, options": lambda: media(
        "read_bytes",
        "sound",
        into="bytes",
        folder=HERE,
        storage_options={"retries": 1},
        concurrency=2,
        max_file_bytes=9000,
        on_error="skip",
        max_errors=1,
    ),
    "decode_image": image,
    "decode_image, tree": lambda: read("images").decode_image("path", folder=HERE, into="image"),
    "decode_image, centre": lambda: image(
        size=(4, 2), crop="center", crop_fraction=0.9, interpolation="bicubic", gray=True
    ),
    "decode_image, random": lambda: image(
        size=4, crop="random", flip=True, scale=(0.5, 1), ratio=(1, 2), channels_first=True
    ),
    "decode_image, normalized": lambda: image(size=4, normalize="imagenet"),
    "decode_image, pil": lambda: image(format="pil", background=(0, 0, 0), max_pixels=100),
    "decode_image, device": lambda: image(size=4, decoder="device"),
    "decode_audio": lambda: media("decode_audio", "sound"),
    "decode_audio, options": lambda: media(
        "decode_audio",
        "sound",
        into="samples",
        sample_rate=4000,
        mono=False,
        max_duration=0.05,
        max_file_duration=10,
    ),
    # Tables.
    "loaded encoder": lambda: cars().map_batches(fl.Encoder.load(STORED / "encoder.json")),
    "fitted encoder": lambda: cars().map_batches(
        cars().fit(
            fl.Scale("age", method="minmax", fill=0, dtype="float64"),
            fl.Scale("size"),
            fl.Categories("make", max_values=1),
        )
    ),
    "tree model": lambda: predicted("model.json"),
    "binary tree model": lambda: predicted("model.ubj"),
    # A cache before the cache.
    "cache of a cache": lambda: table().map(same).cache("caches", workers=0).shuffle().take(9),
}

# Each is a pipeline and the arguments of `cache`.
CACHES = {
    **{name: (build, {}) for name, build in PIPELINES.items()},
    **{f"{name}, with a key": (build, {"key": "v1"}) for name, build in PIPELINES.items()},
    "dask, with a key": (dask_frame, {"key": "v1"}),
    "polars lazy, with a key": (lambda: fl.source(polars_frame().lazy()), {"key": "v1"}),
    "seed and part_bytes": (lambda: table().shuffle(), {"seed": 5, "part_bytes": 40}),
}

# The same for `write_parquet`.
OUTPUTS = {
    "plain": (lambda: read("a.jsonl").map(same), {}),
    "key": (lambda: read("a.jsonl").map(same), {"key": "v1", "seed": 5, "part_bytes": 4000}),
    "types": (table, {"types": {"id": "int32", "text": pa.string()}, "compression": "snappy"}),
}
