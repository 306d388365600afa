"""The fingerprint of format 2 hashes each argument that decides rows, and nothing else."""

import contextlib
import inspect
import os
import re
import shutil
import typing
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from release import inputs, named
from torchvision.transforms import v2

import feedline as fl
from feedline.cache.fingerprint import Hasher
from feedline.cache.writer import WriteJob
from feedline.ext import Decoder, Shard, Source
from feedline.pipeline import op_of
from feedline.runtime.run import RunOptions

ROWS = [{"id": n, "text": "a b", "other": "b", "input_ids": [1, 2]} for n in range(6)]
CHAT = {"column": "other", "chat_template": named.TEMPLATE}
CROP = {"size": 4, "crop": "random"}
BATCHED = {"batch_by", "batch_by_length"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("identity")):
        named.write_files()
        Path("keyed.json").write_text('{"a": [{"n": 1}], "b": [{"n": 2}]}')
        Path("frame.json").write_text('{"a": {"x": 1}, "b": {"x": 2}}')
        return Path.cwd()


@pytest.fixture(autouse=True)
def among_the_files(files):
    with contextlib.chdir(files):
        yield


def fingerprint(pipeline, key=None, seed=0):
    job = WriteJob("cache", op_of(pipeline, "test"), seed, key, 1, RunOptions())
    return job.fingerprints()[0]


def rows():
    return fl.source(ROWS)


def few():
    return fl.source([{"few": 1}] * 6)


def other_row(row, rng=None):
    return {"id": 0}


def model(name):
    return fl.trees.Model.load(named.STORED / name)


class Shards(Source):
    name, version = "shards", 1

    def __init__(self, rows):
        self.rows = rows

    def shards(self):
        return [Shard("all", self.rows)]

    def read(self, shard, start, stop, columns):
        return ROWS[start:stop]


class Length(Decoder):
    name, version = "length", 1

    def decode(self, data, rng):
        return len(data)


class LaterLength(Length):
    version = 2


def step(name):
    def build(**arguments):
        names = arguments.pop("names", ())
        made = getattr(rows(), name)(*names, **arguments)
        if name in BATCHED:  # Only a function can bring these to a cache.
            return rows().map(lambda row: made and row)
        return made[0] if name == "split" else made

    return build


def variants(**values):
    return [{name: value} for name, several in values.items() for value in several]


TOKENS = {"format": "tokens", "dtype": "uint8", "length": 4}
SCHEDULES = [
    fl.Schedule({0: [1, 1], key: [1, 2]}, ramp=ramp) for key in (2, 3) for ramp in (False, True)
]
SKIPS = [{"on_error": "skip"}, {"on_error": "skip", "max_errors": 1}]
FUNCTIONS = [*SKIPS, *variants(fn=[other_row], rng=[True])]
FILES = [*SKIPS, *variants(column=["other"], into=["x"], folder=["/a", "/b"], max_file_bytes=[9])]
FRAMING = [
    *variants(size=[4, (4, 5), (5, 4)], flip=[True], interpolation=["nearest"], max_pixels=[9]),
    *variants(channels_first=[True], normalize=[True, "imagenet"]),
    CROP,
    CROP | {"scale": (0.5, 1)},
    CROP | {"ratio": (0.5, 1)},
    CROP | {"crop": "center"},
    CROP | {"crop": "center", "crop_fraction": 0.5},
]
SEGMENTS = variants(offset=[1, "id"], duration=[1, "id"])
MIXES = variants(pipelines=[[few(), rows()], {"a": rows(), "b": few()}], into=["x", "y"])
UNTIL = variants(until=["shortest", "once"])

# For each function and step: arguments, and changes to them that each give other rows.
CHANGES = {
    "read": (
        {"location": "a.csv"},
        [
            *SKIPS,
            *variants(location=["a.tsv", "a.jsonl", "a.parquet", "years", ["a.csv", "a.csv"]]),
            *variants(format=["text"], columns=[["id"], ["id", "text"], ["text", "id"]]),
            *variants(types=[{"id": "int8"}, {"id": "float32"}], encoding=["cp1252"]),
            *variants(delimiter=[";"], header=[2, ["a", "b"]]),
            *variants(multiline=[False], max_record_bytes=[999], max_depth=[9]),
            {"delimiter": ";", "decimal": ","},
            *variants(quote=["'", False], escape=["\\"], first_row=[3], footer=[1], nulls=[["-"]]),
            {"pandas_index": "drop"},
            *({"location": "keyed.json", "field": key} for key in "ab"),
            *({"location": "frame.json", "orient": orient} for orient in ("columns", "index")),
            {"location": "a.jsonl", "index": "a.index"},
            {"location": "a.parquet", "columns": ["id"]},
            {"location": "a.parquet", "types": {"id": "int8"}},
            {"location": "splits", "split": "train"},
            {"location": "splits", "split": "test"},
            {"location": "images"},
            {"location": "images", "classes": ["dog", "cat"]},
            TOKENS | {"length": None, "eos": 10},
            *(TOKENS | each for each in [{}, *variants(dtype=["int8"], length=[5], eos=[10])]),
            *(TOKENS | each for each in variants(shift=[True], tail=["drop"])),
        ],
    ),
    "source": (
        {"obj": [{"a": 1}, {"b": 2}]},
        [
            *variants(columns=[["a"], ["a", "b"], ["b", "a"]]),
            *variants(obj=[[{"a": 1}], {"a": [1]}, {"a": np.ones(1)}, pa.table({"a": [1]})]),
            *variants(obj=[named.generated, named.Stream()]),
            *({"obj": [(n,)], "columns": [name]} for n in (1, 2) for name in "ab"),
            *({"obj": named.Items(), "columns": list(names)} for names in ("ab", "ba")),
            {"obj": named.generated, "columns": ["id"]},
            {"obj": named.Items(), "raw": True},
            {"obj": named.Items()},
            *({"obj": Shards(rows)} for rows in (1, 2)),
            *({"obj": Shards(1)} | each for each in SKIPS),
        ],
    ),
    "sample": (
        {"pipelines": [rows(), few()], "weights": [1, 1]},
        [
            *MIXES,
            *UNTIL,
            *variants(weights=[[1, 2], [2, 1], [1, 0], *SCHEDULES]),
            {"pipelines": [rows(), rows()], "unit": "tokens"},
        ],
    ),
    "round_robin": ({"pipelines": [rows(), few()]}, [*MIXES, *UNTIL]),
    "concat": ({"pipelines": [rows(), few()]}, MIXES),
    "zip": ({"pipelines": [rows(), few()]}, MIXES[:1]),
    "map": ({"fn": named.same}, [*FUNCTIONS, *variants(writes=["id", "text", ["id", "text"]])]),
    "flat_map": ({"fn": named.same}, FUNCTIONS),
    "filter": (
        {"fn": named.same},
        [*FUNCTIONS, *variants(fn=[pc.field("id") > 1, pc.field("id") > 2])],
    ),
    "map_batches": (
        {"fn": named.same},
        [
            *variants(fn=[other_row], format=["arrow"], batch_rows=[2], rowwise=[True]),
            *variants(fn=[rows().skip(n).fit(fl.Scale("id"), workers=0) for n in (0, 1)]),
        ],
    ),
    "select": ({"names": ["id", "text"]}, variants(names=[["id"], ["text", "id"]])),
    "drop": ({"names": ["id"]}, variants(names=[["text"], ["id", "text"]])),
    "rename": ({"mapping": {"id": "a"}}, variants(mapping=[{"id": "b"}, {"text": "a"}])),
    "take": ({"n": 1}, variants(n=[2])),
    "skip": ({"n": 1}, variants(n=[2])),
    "repeat": ({"times": 2}, variants(times=[3])),
    "shuffle": ({}, variants(window=[3, 5])),
    "resample": (
        {"balance": "text"},
        [
            *SKIPS,
            *variants(balance=["other"], weights=["id"], rows=[12], totals=[{"a b": 5}]),
            *variants(passes=[2], window=[3]),
        ],
    ),
    "split": ({"fractions": [0.5, 0.5]}, variants(fractions=[[0.4, 0.6]], by=["id", "text"])),
    "tokenize": (
        {"tokenizer": "bytes"},
        [
            {"tokenizer": "tokenizer.json", "eos": False},
            *variants(tokenizer=["model"], column=["other", ("text", "other")], into=["ids"]),
            *variants(prompt=["other"], bos=[7, 8], split_special_tokens=[True]),
            *SKIPS,
            *variants(eos=[False, True, 7], max_length=[9], chat_template=["{{ 1 }}", "{{ 2 }}"]),
            CHAT,
            CHAT | {"loss_on": "assistant"},
            CHAT | {"template_variables": {"a": 1}},
            CHAT | {"loss_on": "last"},
            CHAT | {"tools": "text"},
            CHAT | {"system": "text"},
        ],
    ),
    "pack": (
        {"length": 4},
        [
            *variants(length=[5], pad_id=[9], mode=["whole"], shift=[True], keep=[["id"]]),
            *({"mode": "whole", "too_long": how} for how in ("truncate", "split", "skip")),
        ],
    ),
    "batch_by_length": (
        {"column": "text", "max_total": 9},
        variants(column=["other"], max_total=[8], too_long=["skip"], window=[2]),
    ),
    "batch_by": (
        {"key": "text", "size": 2},
        [*SKIPS, *variants(key=["other"], size=[3, {"a b": 4}], last=["drop"], window=[9])],
    ),
    "read_bytes": ({"column": "text"}, FILES),
    "decode": ({"column": "text", "decoder": Length}, [*FILES, {"decoder": LaterLength}]),
    "decode_array": ({"column": "text"}, [*FILES, *variants(arrays=["a", "b", ["a", "b"]])]),
    "decode_image": (
        {"column": "text"},
        [
            *FILES,
            *FRAMING,
            *variants(size=["id"], short_side=[4, 5], gray=[True], raw=[True]),
            *variants(format=["pil", "jpeg"], decoder=["device"], background=[(0, 0, 0)]),
            {"format": "jpeg", "quality": 80},
            *variants(mask=["other", {"other": "ids"}], boxes=["other", "id"]),
            *({"mask": "id"} | each for each in [{}, {"mask_dtype": "uint8"}, {"mask_channel": 0}]),
            {"boxes": "other", "box_format": "yolo"},
            {"boxes": "other", "box_columns": ["id"]},
            {"boxes": "other", "annotated_on": "stored"},
        ],
    ),
    "decode_audio": (
        {"column": "text"},
        [
            *FILES,
            *SEGMENTS,
            *variants(sample_rate=[8000], mono=[False], max_duration=[1], max_file_duration=[1]),
            *variants(crop=[1, "id"], exact=[False]),
        ],
    ),
    "decode_video": (
        {"column": "text", "frames": 2},
        [
            *FILES,
            *FRAMING,
            *SEGMENTS,
            *variants(frames=[3], fps=[1, 2], clip=["start", "random"], allow_short=[False]),
            *variants(max_frames=[9], max_clip_bytes=[999]),
        ],
    ),
    "augment": (
        {"transform": v2.RandomHorizontalFlip(), "columns": "text"},
        [
            *SKIPS,
            *variants(columns=["other", {"text": "video"}, {"text": "image", "other": "mask"}]),
            *variants(into=["x", ["x", "y"]], channels_first=[False, True]),
            *variants(transform=[v2.RandomHorizontalFlip(0.2), v2.RandomVerticalFlip()]),
        ],
    ),
}
# The same for arguments that decide no row.
FETCHING = {"concurrency": 3, "storage_options": {"retries": 1}}
HARMLESS = {
    "read": {"storage_options": {"retries": 1}, "cache": "downloads", "max_cache_bytes": 1 << 20}
    | {"index_executor": "processes", "index_workers": 1},
    "shuffle": {"spill": "."},
    "read_bytes": FETCHING,
    "decode": FETCHING,
    "decode_image": FETCHING,
    "decode_audio": FETCHING,
    "decode_video": FETCHING,
    "decode_array": FETCHING,
}
ON_THE_HUB = {"config", "revision"}
NO_STEPS = {"rows", "head", "count", "fit", "write_parquet", "to_ray", "explain"}


def built(name, change=()):
    return (getattr(fl, name, None) or step(name))(**CHANGES[name][0] | dict(change))


def every_pipeline():
    return [built(name, each) for name, (_, changes) in CHANGES.items() for each in [{}, *changes]]


def test_the_tables_above_name_every_step_and_argument():
    public = {name: getattr(fl, name) for name in fl.__all__} | vars(fl.Pipeline)
    functions = {n: f for n, f in public.items() if inspect.isfunction(f) and n[0] != "_"}
    assert functions.keys() == {*CHANGES, *NO_STEPS, "cache", "with_order"}
    for name, (_, changes) in CHANGES.items():
        arguments = set(inspect.signature(functions[name]).parameters)
        for options in typing.get_args(functions[name].__annotations__.get("options")):
            arguments.update(options.__annotations__)
        tested = {"self", "options", *ON_THE_HUB, *HARMLESS.get(name, ())}.union(*changes)
        assert arguments - tested == set(), name


def test_each_argument_that_decides_rows_changes_the_fingerprint():
    seen = {}
    for name, (_, changes) in CHANGES.items():
        for change in [{}, *changes]:
            case = (name, change)
            assert seen.setdefault(fingerprint(built(name, change)), case) is case


@pytest.mark.parametrize("name", sorted(CHANGES.keys() - BATCHED))
def test_a_key_stands_for_code_and_for_no_other_argument(name):
    changes = [each for each in [{}, *CHANGES[name][1]] if each.get("fn") is not other_row]
    changes = [each for each in changes if "transform" not in each]  # A callable is code too.
    assert len({fingerprint(built(name, each), "v1") for each in changes}) == len(changes)


@pytest.mark.parametrize("name", HARMLESS)
def test_an_argument_that_decides_no_row_leaves_it_alone(name):
    assert fingerprint(built(name, HARMLESS[name])) == fingerprint(built(name))


def test_nor_does_the_way_in_which_the_same_rows_are_asked_for_count(tmp_path):
    image = partial(rows().decode_image, "text")
    used = fl.read("a.jsonl").shuffle().tokenize("model")
    list(used.rows(workers=0))
    for one, other in [
        (used, fl.read(Path("a.jsonl").absolute()).shuffle().tokenize("model")),
        (rows().tokenize("model"), rows().tokenize(shutil.copytree("model", tmp_path / "copy"))),
        (rows().shuffle(), rows().with_order(2).shuffle().with_order(2)),
        (image(size=4, background=[0, 0, 0]), image(size=(4, 4), background=(0, 0, 0))),
        (rows().take(2), rows().take(np.int64(2))),
        (fl.sample([rows(), few()], [1, 0]), fl.sample([rows(), few().take(1)], [1, 0])),
    ]:
        assert fingerprint(one) == fingerprint(other)


def test_the_seed_the_key_and_an_earlier_cache_count(tmp_path):
    cached = [rows().take(n).cache(tmp_path, workers=0) for n in (1, 2)]
    found = [fingerprint(rows(), key, seed) for key in (None, "v1", "v2") for seed in (0, 1)]
    assert len({*found, *map(fingerprint, cached)}) == 8


def test_a_config_or_a_revision_on_the_hub_counts(tmp_path, server):
    card = "---\nconfigs:\n- {config_name: a, data_dir: a}\n- {config_name: b, data_dir: b}\n---\n"
    (tmp_path / "README.md").write_text(card)
    for config in "ab":
        (tmp_path / config).mkdir()
        (tmp_path / config / "train.jsonl").write_bytes(inputs.jsonl(range(3)))
    for revision in ("main", "v2"):
        server.publish("acme/rows", tmp_path, revision=revision)
    read = partial(fl.read, "hf://datasets/acme/rows", storage_options=server.options("hf"))
    found = [fingerprint(read(config=c, revision=r)) for c in "aba" for r in ("main", "v2")]
    assert len(set(found)) == 4


def test_an_encoder_a_model_or_a_pipeline_that_a_function_uses_counts():
    encoders = [rows().skip(n).fit(fl.Scale("id"), workers=0) for n in (0, 1)]
    whole = model("model.json")
    models = [whole, fl.trees.Model(whole.booster[:1], whole.history, whole.layout)]
    values = [*encoders, *models, rows().take(1), rows().take(2), fl.read, fl.source]
    pipelines = [rows().map(named.with_closure(value)) for value in values]
    pipelines += [named.cars().map_batches(each) for each in models]
    assert len(set(map(fingerprint, pipelines))) == len(pipelines)


def test_a_generator_may_belong_to_an_object_that_holds_its_pipeline():
    class Data:
        def __init__(self):
            self.pipeline = fl.source(self.rows)

        def rows(self):
            yield {"id": 1}

    assert fingerprint(Data().pipeline) == fingerprint(Data().pipeline)


@pytest.mark.slow
def test_no_internal_name_and_no_display_text_enters_it(monkeypatch):
    """An object is hashed by its class and attributes only through `_parts`."""
    used = [fl.read, fl.DataError, model("model.json"), rows().fit(fl.Scale("id"), workers=0)]
    pipelines = [*every_pipeline(), rows().map(named.with_closure(used))]
    pipelines.append(named.cars().map_batches(used[2]))
    objects, texts = [], set()
    parts, digest = Hasher._parts, Hasher.digest
    monkeypatch.setattr(Hasher, "_parts", lambda s, v: objects.append(v) or parts(s, v))
    monkeypatch.setattr(
        Hasher, "digest", lambda s, v: (type(v) is str and texts.add(v)) or digest(s, v)
    )
    for pipeline in pipelines:
        fingerprint(pipeline)
    assert {"window", "crop_fraction", "layout"} <= texts
    assert [o for o in objects if str(getattr(o, "__module__", "")).startswith("feedline")] == []
    assert [text for text in texts if re.match(r"feedline\.|\w+\(", text)] == []


PINNED = {
    "dicts": (lambda: rows().select("id", "text").rename({"id": "n"}).shuffle(3).skip(1), None),
    "arrays": (lambda: fl.source({"x": np.arange(4, dtype="<i8")}).repeat(2).take(5), None),
    "files": (lambda: fl.concat([named.read("a.csv"), named.read("a.parquet")], into="x"), None),
    "mix": (lambda: fl.sample({"a": rows(), "b": few()}, [3, 1]).split([0.9, 0.1])[1], None),
    "text": (lambda: rows().tokenize("model").pack(8, mode="whole"), None),
    "media": (
        lambda: rows().decode_image("text", folder="/").decode_audio("other", folder="/"),
        None,
    ),
    "code": (lambda: fl.source(named.generated).map(named.same).map_batches(named.same), "v1"),
}
PINS = {
    "dicts": "34d18fe2049e11ae11e9366a3025c480",
    "arrays": "f79a1b34ead90a1261315839a92f1230",
    "files": "e904b19d1cc60e05bcd3a31ac7b47b8b",
    "mix": "32e2ab270debf26ec3b64ca2df43829e",
    "text": "27d91571fed5780f97d1ce9856d4c129",
    "media": "9e02d448f93dcf3ac8eae41ea3194c93",
    "code": "6180e945bafcfc21938636658b010c57",
}


@pytest.mark.skipif(not os.path.exists(named.HERE), reason="the paths need Linux")
def test_stored_rows_keep_their_fingerprints():
    """If this fails, users' caches would be built again. Mend the code, and not the pins."""
    found = {name: fingerprint(build().with_order(1), key) for name, (build, key) in PINNED.items()}
    assert found == PINS
