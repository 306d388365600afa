"""The golden pipelines. Many of their numbers lie just beside a threshold of the release."""

import random
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import feedline as fl
from release.inputs import noise, text
from release.runs import Case


def numbers(rows, first=0):
    return fl.source({"id": np.arange(first, first + rows)})


def columns(rows):
    return {"id": list(range(rows)), "text": [text(37 * n) for n in range(rows)]}


def dicts(rows):
    return [{"id": n, "text": text(37 * n)} for n in range(rows)]


def crowded(pipeline, *sources):
    """The pipeline within mixes of so many `sources`, which divide the default window.

    So a few thousand rows fill several windows, whose size shows the estimate of a row's bytes.
    """
    for count in sources or (8, 8, 4):
        others = [numbers(1, -1)] * (count - 1)
        pipeline = fl.sample([pipeline, *others], [1] + [1e-9] * (count - 1), until="once")
    return pipeline


def ids(pipeline):
    return pipeline.select("id")


def id_of_line(row):
    return {"id": int(row["text"].partition(" ")[0])}


def id_of_path(row):
    return {"id": int(row["path"].rpartition("/")[2].partition(".")[0])}


def read(inputs, name, **options):
    """With the column `id`, whatever the format."""
    pipeline = inputs.read(name, **options)
    if name.endswith(("text", "large gzip")) and name != "many large gzip":
        return pipeline.map(id_of_line)
    if name.startswith(("zip", "images")):
        return pipeline.select("path").map(id_of_path)
    if name.endswith("libsvm"):
        return pipeline.select("label").map(lambda row: {"id": int(row["label"])})
    if name == "webdataset":
        return pipeline.select("cls").map(lambda row: {"id": int(row["cls"])})
    return ids(pipeline)


def draw(row, rng):
    """NumPy promises the raw stream of a bit generator, and no more."""
    return row | {f"draw {len(row)}": int(rng.bit_generator.random_raw()) >> 1}


def draw_globally(row):
    return row | {f"draw {len(row)}": random.getrandbits(60)}


def draw_for_batch(batch):
    return batch | {"batch": np.full(len(batch["id"]), random.getrandbits(60))}


def coin(row, rng):
    return int(rng.bit_generator.random_raw()) % 3 > 0


def children(row):
    return [{"id": 10 * row["id"] + n} for n in range(row["id"] % 4)]


def backwards(batch):
    return {"id": batch["id"][::-1][1:]}


def corners(row):
    """Red is the column and green the row, so these are the crop's box and its flip."""
    return {"box": [*row["path"][0, 0].tolist(), *row["path"][-1, -1].tolist()]}


class Items:
    def __init__(self, rows, random=False):
        self.rows, self.random = rows, random

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return draw_globally({"id": index}) if self.random else {"id": index}


def generated(rows):
    yield from dicts(rows)


def torch_dataset():
    import torch

    return fl.source(torch.utils.data.TensorDataset(torch.arange(900)), columns=["id"])


def torch_iterable():
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return generated(1200)

    return fl.source(Stream())


def pandas_frame(rows=1200):
    import pandas as pd

    return pd.DataFrame(columns(rows))


def polars_frame():
    import polars as pl

    return pl.DataFrame(columns(1200))


@cache
def hugging_face():
    import datasets

    return datasets.Dataset.from_dict(columns(1200))


@cache
def dask_frame():
    import dask.dataframe as dd

    return fl.source(dd.from_pandas(pandas_frame(), npartitions=6))


def modin_frame():
    """Stands in for Modin, which needs a cluster and an older pandas."""
    import pandas as pd

    class DataFrame:
        __module__ = "modin.pandas.dataframe"

        def __init__(self, frame):
            self.index, self.columns, self.to_pandas = frame.index, frame.columns, frame.copy
            self.iloc = self.modin = self

        def __len__(self):
            return len(self.index)

        def __getitem__(self, rows):
            return DataFrame(self.to_pandas().iloc[rows])

    return DataFrame(pd.DataFrame({"id": np.arange(70_000)}))


def cached(inputs, pipeline, **options):
    return pipeline.cache(inputs.root / "caches", workers=0, **options)


@cache
def documents(rows):
    lengths = np.array([1 + noise(n) % 24 for n in range(rows)])
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    tokens = pa.ListArray.from_arrays(offsets, np.repeat(np.arange(1, rows + 1), lengths))
    return fl.source(pa.table({"input_ids": tokens}))


def lengths(rows):
    return fl.source({"id": np.arange(rows), "length": 1 + noise(np.arange(rows)) % 50})


def parts(inputs):
    return {
        "web": read(inputs, "2 jsonl").shuffle(200),
        "books": numbers(700, 100_000).shuffle(),
        "code": numbers(90, 200_000).shuffle(),
    }


def counted_parts():
    return [numbers(1500).shuffle(400), numbers(700, 10_000).shuffle(), numbers(90, 20_000)]


def crops(inputs, **options):
    images = inputs.read("images", columns=["path"]).shuffle()
    return images.decode_image("path", interpolation="nearest", **options).map(corners)


def endless(build, steps=24, **options):
    return Case(build, **{"steps": steps, "epochs": 1, "saves": ((0, 9),)} | options)


def once(build, **options):
    """One state, for a case that is there for its rows."""
    return Case(build, **{"saves": ((0, 3),), "follow": 4} | options)


def draws(build):
    """Shows the origins of the first rows, which key their random numbers."""
    return Case(lambda i: build(i).take(20).map(draw, rng=True), 20, epochs=1, saves=())


def estimate(build, *sources, **options):
    """Shows how large the release takes the rows of a source to be."""
    options = {"epochs": 1, "batch": 100, "saves": ()} | options
    return Case(lambda i: crowded(build(i).shuffle(), *sources), **options)


BOTH = ((0, 7), (1, 3))
CASES = {}

# Sources in Python.
for name, build in {
    "dicts": lambda _: ids(fl.source(dicts(1200))),
    "arrays": lambda _: ids(fl.source(columns(1200) | {"x": np.zeros((1200, 3), np.float32)})),
    "arrow table": lambda _: ids(fl.source(pa.table(columns(1200)))),
    "pandas": lambda _: ids(fl.source(pandas_frame())),
    "polars": lambda _: ids(fl.source(polars_frame())),
    "polars lazy": lambda _: ids(fl.source(polars_frame().lazy())),
    "map-style": lambda _: fl.source(Items(900)),
    "torch dataset": lambda _: torch_dataset(),
    "torch iterable": lambda _: ids(torch_iterable()),
    "hugging face": lambda _: ids(fl.source(hugging_face())),
    "hugging face iterable": lambda _: ids(fl.source(hugging_face().to_iterable_dataset(3))),
    "generator": lambda _: ids(fl.source(partial(generated, 1200))),
    "dask": lambda _: ids(dask_frame()),
    "cache": lambda i: ids(cached(i, fl.source(dicts(1200)), part_bytes=100_000)),
}.items():
    CASES[f"{name}, window"] = once(lambda i, b=build: b(i).shuffle(300))
    CASES[f"{name}, draws"] = draws(build)
    CASES[f"{name}, estimate"] = estimate(build)

# Formats.
for name in [
    *("long jsonl", "json array", "indented json", "long gzip", "zstd", "text", "csv"),
    *("multiline csv", "tsv", "libsvm", "webdataset", "zip", "arrow file", "arrow stream"),
    "3 row groups",
]:
    build = partial(read, name=name)
    CASES[f"{name}, in order"] = once(
        lambda i, b=build: b(i).map(draw, rng=True), batch=5, steps=6, follow=2, epochs=1
    )
    CASES[f"{name}, window"] = once(lambda i, b=build: b(i).shuffle(200), steps=7)
    CASES[f"{name}, estimate"] = estimate(build)

for name in ["prompt of 63", "prompt of 64", "prompt 4 times", "prompt 5 times"]:
    CASES[f"{name}, estimate"] = estimate(partial(read, name=name), 8, 8, 8, 2)
for name in ["prompt without bounds", "many parquet"]:
    CASES[f"{name}, estimate"] = estimate(partial(read, name=name))

CASES |= {
    # Files, pieces and strands.
    "files in order": Case(lambda i: read(i, "jsonl")),
    "sorting of paths": once(lambda i: read(i, "nested")),
    "list of locations": once(lambda i: ids(fl.read(sorted(i.folder("jsonl").iterdir())[::-1]))),
    "stray files": once(lambda i: read(i, "jsonl and strays")),
    "jsonl whole": Case(lambda i: read(i, "jsonl").shuffle()),
    "jsonl window": Case(lambda i: read(i, "jsonl").shuffle(500), later_steps=None, saves=BOTH),
    "growing windows": Case(lambda i: read(i, "long jsonl").shuffle(2500), 200),
    "a strand has ended": Case(lambda i: read(i, "uneven").shuffle(100)),
    "48 strands": once(lambda i: read(i, "70 text").shuffle(100)),
    "6 strands in a mix": once(lambda i: crowded(read(i, "17 text").shuffle(300), 8)),
    "16 compressed strands": once(lambda i: read(i, "gzip").shuffle(300)),
    "gzip seems not to fit": once(lambda i: read(i, "gzip").shuffle(4809)),
    "gzip seems to fit": once(lambda i: read(i, "gzip").shuffle(4810)),
    "all rows surveyed": once(lambda i: read(i, "two of 63 kB").shuffle(1000)),
    "not all rows surveyed": once(lambda i: read(i, "two of 68 kB").shuffle(1000)),
    "single-line csv": once(lambda i: read(i, "csv", multiline=False).shuffle(500)),
    "parquet in order": Case(lambda i: read(i, "parquet"), 200),
    "parquet whole": Case(lambda i: read(i, "parquet").shuffle(), 200),
    "parquet window": Case(lambda i: read(i, "parquet").shuffle(1500), 200, saves=BOTH),
    "small parquet": once(lambda i: read(i, "small parquet").shuffle(100)),
    "18 row groups": once(lambda i: read(i, "18 row groups").shuffle(200), steps=8),
    "110 row groups": once(lambda i: read(i, "110 row groups").shuffle(500), steps=8),
    "300 row groups": once(lambda i: read(i, "300 row groups").shuffle(500), steps=8),
    "128 tables": once(lambda i: read(i, "many parquet", files=128).shuffle(300), steps=4),
    "129 tables": once(lambda i: read(i, "many parquet", files=129).shuffle(300), steps=4),
    "270 tables": once(lambda i: read(i, "many parquet").shuffle(300), saves=((0, 20),)),
    "row groups of 2 MB": once(lambda i: read(i, "row groups of 2 MB").shuffle(300), steps=5),
    "row groups of 8 MB": once(
        lambda i: crowded(read(i, "row groups of 8 MB").shuffle(300), 16), steps=5
    ),
    # Trees of images.
    "tree in order": once(lambda i: i.read("images").select("label", "folder"), batch=16),
    "tree whole": Case(lambda i: read(i, "images").shuffle().map(draw, rng=True), 16),
    "tree window": Case(lambda i: read(i, "images").shuffle(40), 16),
    "tree with strays": once(lambda i: read(i, "images and strays"), batch=16),
    "tree, estimate": estimate(lambda i: read(i, "images"), 8, 8, 8, 8, 2),
    "tree split": once(lambda i: read(i, "images").split([0.7, 0.3])[0], batch=16),
    "random crops": once(lambda i: crops(i, size=32, crop="random", flip=True), batch=16),
    "flips": once(lambda i: crops(i, flip=True), batch=16, steps=5),
    "crops after a draw": once(
        lambda i: (
            i.read("images")
            .filter(coin, rng=True)
            .decode_image("path", size=32, crop="random", interpolation="nearest")
            .map(corners)
        ),
        batch=16,
    ),
    # Shuffles.
    "whole": Case(lambda _: numbers(2500).shuffle()),
    "4096 rows": once(lambda _: numbers(4096).shuffle(500), batch=500),
    "4097 rows": once(lambda _: numbers(4097).shuffle(500), batch=500),
    "40000 rows": Case(lambda _: numbers(40_000).shuffle(9000), 3000),
    "two shuffles": Case(lambda _: numbers(2500).shuffle(700).shuffle(300)),
    "seed 0": once(lambda _: numbers(500).shuffle(), options={"seed": 0}),
    "huge seed": once(lambda _: numbers(500).shuffle(), options={"seed": 2**70 + 1}),
    "threads": once(lambda i: read(i, "jsonl").shuffle(500), options={"workers": 2}),
    "map-style, default window": once(lambda _: fl.source(Items(2000)).shuffle()),
    "generator, large window": once(
        lambda _: ids(fl.source(partial(generated, 2500))).shuffle(2000)
    ),
    "short generator": once(lambda _: ids(fl.source(partial(generated, 63))).shuffle(63), batch=8),
    "64 rows are sampled": estimate(
        lambda _: ids(
            fl.source(
                pa.table(
                    {"id": range(900), "text": ["w" * 9000 * (n in (63, 64)) for n in range(900)]}
                )
            )
        ),
        8,
        8,
        8,
    ),
    "modin": once(lambda _: fl.source(modin_frame()).shuffle(100), steps=4),
    "dask in order": once(lambda _: ids(dask_frame()), epochs=1),
    "cache in order": Case(lambda i: cached(i, read(i, "jsonl"), part_bytes=5000)),
    "cache in pieces": Case(lambda i: cached(i, numbers(13_000)).shuffle(3000), 1000),
    "cache keeps draws": once(
        lambda i: (
            cached(i, numbers(600).map(draw, rng=True).shuffle().split([0.8, 0.2])[0], seed=3)
            .shuffle(100)
            .map(draw, rng=True)
            .split([0.8, 0.2])[0]
        )
    ),
    # Take, skip, repeat and split.
    "take": Case(lambda i: read(i, "jsonl").shuffle(500).take(900)),
    "take, then shuffle": Case(lambda i: read(i, "jsonl").take(900).shuffle(200)),
    "skip": Case(lambda i: read(i, "jsonl").shuffle(500).skip(900)),
    "skip by arithmetic": Case(lambda i: read(i, "parquet").shuffle(1500).skip(3700)),
    "skip, then shuffle": Case(lambda _: numbers(1500).skip(600).shuffle(200)),
    "repeat": Case(lambda _: numbers(50).shuffle().repeat(3).map(draw, rng=True), 10),
    "repeat, then shuffle": Case(lambda i: read(i, "2 jsonl").repeat(2).shuffle(900)),
    "endless repeat": endless(lambda _: numbers(300).shuffle(100).repeat()),
    "endless, then shuffle": endless(lambda _: numbers(300).repeat().shuffle(), 80),
    "split of files": Case(lambda i: read(i, "jsonl").split([0.6, 0.4])[0].shuffle(300)),
    "split of a table": once(lambda i: read(i, "parquet").split({"a": 0.9, "b": 0.1})["b"]),
    "split twice": once(lambda _: numbers(2000).split([0.3, 0.4, 0.3])[1].split([0.5, 0.5])[1]),
    "split by integers": once(lambda _: numbers(1000, -500).split([0.5, 0.5], by="id")[0]),
    "split by text": once(lambda _: ids(fl.source(dicts(900)).split([0.5, 0.5], by="text")[1])),
    "split by floats": once(
        lambda _: ids(
            fl.source({"id": np.arange(900), "x": np.arange(900) / 2}).split([0.5, 0.5], by="x")[0]
        )
    ),
    "split of children": once(lambda _: numbers(600).flat_map(children).split([0.5, 0.5])[0]),
    # Functions.
    "draws": Case(lambda _: numbers(100).map(draw, rng=True).map(dict).map(draw, rng=True), 10),
    "filter": Case(lambda i: read(i, "2 jsonl").filter(lambda row: row["id"] % 5).shuffle(200)),
    "random filter": Case(lambda _: numbers(200).shuffle().filter(coin, rng=True), 10),
    "expression": Case(lambda i: read(i, "parquet").filter(pc.field("id") > 3000).shuffle(500)),
    "flat_map": Case(lambda _: numbers(100).shuffle().flat_map(children).map(draw, rng=True), 10),
    "runs": Case(lambda _: numbers(2500).shuffle().map_batches(backwards), 200),
    "short runs": Case(
        lambda _: (
            numbers(140).map_batches(backwards, batch_rows=25).shuffle(40).map(draw, rng=True)
        ),
        10,
    ),
    "rowwise": once(
        lambda _: numbers(700).map_batches(lambda batch: batch, rowwise=True).shuffle(200)
    ),
    "global generators": Case(
        lambda _: (
            fl.source(Items(40, random=True))
            .map(draw_globally)
            .map_batches(draw_for_batch, batch_rows=16)
            .map(draw_globally)
        ),
        batch=8,
        saves=(),
        options={"executor": "processes", "workers": 1},
    ),
    # Packing and grouping.
    "pack": Case(lambda _: documents(3000).shuffle(500).pack(64)),
    "pack whole": Case(lambda _: documents(13_000).pack(64, mode="whole"), 200, follow=4),
    "pack, estimate": Case(
        lambda _: (
            crowded(documents(6000).pack(32).shuffle().select("input_ids"), 8, 8, 4)
            .filter(lambda row: row.get("input_ids") is not None)
            .select("input_ids")
        ),
        200,
        epochs=1,
        saves=(),
    ),
    "pack, then draw": once(lambda _: documents(900).pack(32).map(draw, rng=True)),
    "tokenize and pack": Case(
        lambda i: i.read("2 jsonl").shuffle(200).tokenize("bytes").pack(256).shuffle(100), 32
    ),
    "by length": Case(
        lambda _: lengths(25_000).batch_by_length("length", max_total=8000), None, follow=20
    ),
    "by length, window": Case(
        lambda _: (
            lengths(900)
            .shuffle()
            .batch_by_length("length", max_total=45, too_long="skip", window=100)
        ),
        None,
        steps=60,
    ),
    "by length, then shuffle": Case(
        lambda _: (
            fl.source(Items(3000))
            .map(lambda row: row | {"length": 1 + row["id"] % 9})
            .batch_by_length("length", max_total=100)
            .shuffle()
        ),
        None,
        saves=((0, 60),),
        follow=20,
    ),
    # Mixes.
    "sample by position": Case(lambda _: fl.sample(counted_parts(), [0.1, 0.2, 1 / 3]).take(3000)),
    "quotas": endless(
        lambda _: fl.sample(
            [numbers(9000, 10_000 * n) for n in range(5)], [0.61, 0.23, 0.11, 0.047, 0.003]
        ).take(8000),
        batch=500,
    ),
    "sample with a weight of 0": once(lambda i: fl.sample(parts(i), [2, 0, 1])),
    "sample, then shuffle": Case(lambda i: fl.sample(parts(i), [5, 4, 1]).shuffle(400)),
    "sample, then draw": once(
        lambda i: fl.sample(parts(i), [5, 4, 1]).map(draw, rng=True), batch=16, steps=8
    ),
    "sample, estimate": estimate(
        lambda i: fl.sample([read(i, "jsonl"), numbers(900)], [3, 1], until="once")
    ),
    "nested mixes": Case(
        lambda i: fl.sample(
            [fl.round_robin(counted_parts(), until="shortest"), read(i, "2 jsonl").shuffle(90)],
            [1, 2],
            until="shortest",
        )
    ),
    "concat": Case(lambda i: fl.concat(parts(i), into="source")),
    "concat, then shuffle": Case(
        lambda i: fl.concat([read(i, "2 jsonl"), numbers(900), read(i, "small parquet")]).shuffle(
            400
        )
    ),
    "concat, estimate": estimate(lambda i: fl.concat([read(i, "jsonl"), numbers(900)])),
    "zip of pipelines": Case(
        lambda _: fl.zip([numbers(900).shuffle(200), numbers(900).shuffle().rename({"id": "b"})])
    ),
    "zip, then shuffle": Case(
        lambda i: fl.zip([read(i, "small parquet"), numbers(500).rename({"id": "b"})]).shuffle(90)
    ),
    # Epochs of a fixed length.
    "steps_per_epoch": Case(
        lambda i: read(i, "2 jsonl").shuffle(200),
        later_steps=None,
        epochs=3,
        options={"steps_per_epoch": 8},
    ),
    "steps_per_epoch, endless": Case(
        lambda i: fl.sample(parts(i), [5, 4, 1], until="never"), options={"steps_per_epoch": 12}
    ),
    "steps_per_epoch, counted": Case(
        lambda _: numbers(150).shuffle().filter(coin, rng=True),
        10,
        options={"steps_per_epoch": "count"},
    ),
}

for too_long in ("truncate", "split", "skip"):
    CASES[f"pack whole, {too_long}"] = once(
        lambda _, how=too_long: documents(900).shuffle().pack(16, mode="whole", too_long=how)
    )

for until in ("shortest", "longest", "once", "never"):
    for name, build in {
        "sample": lambda i, u=until: fl.sample(parts(i), [5, 4, 1], until=u, into="source"),
        "counted sample": lambda _, u=until: fl.sample(counted_parts(), [5, 4, 1], until=u),
        "round_robin": lambda i, u=until: fl.round_robin(parts(i), until=u),
    }.items():
        case = {
            "never": endless(build, 12, batch=200),
            "shortest": Case(build, 32, later_steps=None, epochs=3, saves=BOTH),
        }
        CASES[f"{name} until {until}"] = case.get(until, Case(build, 200, saves=((0, 6),)))

# Ranks.
for world in (2, 3, 8):
    for name, build in {
        "list": lambda _: numbers(1001).shuffle(),
        "parquet": lambda i: read(i, "parquet").shuffle(1500).take(1001),
        "cache": lambda i: cached(i, numbers(1001)).shuffle(300),
    }.items():
        CASES[f"{name} on {world} ranks"] = once(build, batch=120 // world, world=world, epochs=1)
CASES |= {
    "mix on 3 ranks, then 2": Case(
        lambda i: fl.sample([read(i, "3 row groups").shuffle(300), numbers(500)], [3, 1]),
        batch=100,
        world=3,
        resumed_world=2,
        saves=((1, 3),),
    ),
    "groups on 3 ranks": once(
        lambda _: lengths(500).shuffle().batch_by_length("length", max_total=300),
        batch=None,
        world=3,
    ),
}
for last in ("keep", "drop", "pad"):
    CASES[f"last step, {last}"] = once(
        lambda _: numbers(82).shuffle(), batch=5, world=4, options={"last": last}
    )

# Lanes.
for name, build, lanes, world, resumed_world in [
    ("15 files", lambda i: read(i, "15 text").shuffle(100).repeat(), 4, 1, 2),
    ("17 files", lambda i: read(i, "17 text").shuffle(100).repeat(), 4, 4, 2),
    ("files in order", lambda i: read(i, "17 text").repeat(), 2, 2, 1),
    ("parquet", lambda i: read(i, "parquet").shuffle(300).repeat(), 8, 3, 2),
    ("129 tables", lambda i: read(i, "many parquet", files=129).shuffle(100).repeat(), 2, 1, 1),
    ("default window", lambda _: fl.source(Items(3000)).shuffle().repeat(), 12, 1, 1),
    ("cache", lambda i: cached(i, numbers(1001)).shuffle(100).repeat(), 3, 3, 1),
    ("dask", lambda _: ids(dask_frame()).shuffle(100).repeat(), 2, 1, 1),
    ("mix", lambda i: fl.sample(parts(i), [5, 4, 1], until="never"), 2, 2, 2),
    ("pack", lambda _: documents(900).shuffle().repeat().pack(32), 6, 2, 3),
]:
    CASES[f"{lanes} lanes, {name}"] = endless(
        build,
        14 if name in ("default window", "parquet", "cache") else 5,
        batch=120 // world,
        saves=((0, 3),),
        follow=2,
        world=world,
        resumed_world=resumed_world,
        options={"lanes": lanes},
    )


# Other weights and other sources at a resume.
def weighted(then, until="never", **weights):
    def build(inputs):
        sources = parts(inputs) | {"news": numbers(400, 300_000).shuffle()}
        chosen = {name: sources[name] for name in weights}
        return then(fl.sample(chosen, list(weights.values()), until=until))

    return build


for name, then, options in [
    ("a mix", lambda mix: mix, {}),
    ("a window", lambda mix: mix.shuffle(1500), {}),
    ("runs", lambda mix: mix.map_batches(backwards, batch_rows=700), {}),
    ("lanes", lambda mix: mix.shuffle(700), {"batch": 125, "world": 2, "options": {"lanes": 2}}),
]:
    shape = {"batch": 250, "steps": 12, "follow": 10, "saves": ((0, 1),)} | options
    first = endless(weighted(then, web=5, books=4, code=1), **shape | {"saves": ((0, 11),)})
    first = replace(first, steps=11)
    second = endless(weighted(then, web=1, books=2, code=6), after=first, **shape)
    CASES[f"other weights in {name}"] = second
    if name == "a window":
        CASES[f"other weights twice in {name}"] = endless(
            weighted(then, web=3, books=0, code=1), after=replace(second, steps=1), **shape
        )
    if name in ("a mix", "a window"):
        CASES[f"a new source in {name}"] = endless(
            weighted(then, web=5, news=3, books=4, code=1), after=first, **shape
        )
    if name == "a mix":
        CASES["a source removed"] = endless(weighted(then, web=5, code=1), after=first, **shape)

# How far a filter reads past the window in hand decides the round in which new weights begin.
for window in (600, 915):

    def filtered(weights, _, window=window):
        mix = fl.sample([numbers(5000), numbers(5000, 10_000)], weights, until="never")
        return mix.filter(pc.field("id") >= 0).shuffle(window)

    first = endless(partial(filtered, [5, 1]), 5, batch=250, saves=((0, 5),))
    CASES[f"other weights in a filter and a window of {window}"] = endless(
        partial(filtered, [1, 5]), 10, batch=250, saves=((0, 1),), after=first
    )

for until in ("shortest", "longest", "once"):
    first = Case(
        weighted(lambda mix: mix, until, web=5, books=4), 100, 4, epochs=1, saves=((0, 4),)
    )
    CASES[f"other weights until {until}"] = Case(
        weighted(lambda mix: mix, until, web=1, books=3), 100, saves=((0, 2),), after=first
    )


def one_prompt(inputs):
    """Rows of 40 kB that take little room, so that a cache's pieces are bounded by their bytes."""
    prompt = pa.DictionaryArray.from_arrays(np.zeros(16_384, np.int32), ["w" * 40_000])
    table = pa.table({"id": np.arange(16_384), "prompt": prompt})
    return ids(cached(inputs, fl.source(table)))


def large(name, **options):
    return Case(lambda i: read(i, name).shuffle(), **{"batch": 1000} | LONG | options)


LONG = {"saves": ((0, 20),), "follow": 4, "later_steps": 2}
LARGE = {
    "jsonl": large("large jsonl", saves=((0, 16),), follow=2),
    "gzip": large("many large gzip", saves=((0, 16),), follow=2),
    "narrow parquet": large("narrow parquet", batch=50_000, follow=1),
    "parquet of long strings": large("parquet of long strings"),
    "parquet on 4 ranks": large("parquet of long strings", batch=250, world=4, epochs=1),
    "mix": Case(
        lambda i: fl.sample(
            [read(i, "large jsonl").shuffle(), read(i, "parquet of long strings").shuffle()], [2, 1]
        ),
        1000,
        steps=25,
        epochs=1,
        saves=((0, 12),),
        follow=2,
    ),
    "shuffled mix": Case(
        lambda i: fl.sample(
            [read(i, "large arrow file"), read(i, "parquet of long strings")], [1, 2]
        ).shuffle(),
        1000,
        steps=30,
        epochs=1,
        **LONG,
    ),
    "shuffled concat": Case(
        lambda i: fl.concat(
            [read(i, "parquet of long strings"), read(i, "large arrow file")]
        ).shuffle(),
        1000,
        **LONG,
    ),
    "lanes": endless(
        lambda i: read(i, "parquet of long strings").shuffle().repeat(),
        40,
        batch=500,
        world=2,
        options={"lanes": 4},
        **LONG,
    ),
    "list": Case(lambda _: numbers(800_000).shuffle(), 2000, 4, saves=((0, 2),)),
    "cache": once(lambda i: one_prompt(i).shuffle(), batch=1000),
    "pieces of single-line csv": once(
        lambda i: read(i, "large csv", multiline=False).shuffle(60), batch=30, steps=4
    ),
}
for name in ("text", "csv", "libsvm", "json array", "gzip", "arrow file", "arrow stream"):
    LARGE[f"pieces of {name}"] = once(
        lambda i, n=name: read(i, f"large {n}").shuffle(60), batch=30, steps=4
    )

SHARES = {
    "stretches": lambda _: numbers(1000).shuffle(),
    "11 pieces": lambda i: read(i, "13 text", files=11),
    "13 pieces": lambda i: read(i, "13 text"),
    "stripes": lambda i: read(i, "jsonl"),
    "runs": lambda _: numbers(1000).map_batches(backwards, batch_rows=70),
}
