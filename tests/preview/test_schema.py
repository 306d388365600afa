"""`Pipeline.schema`."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from data import documents
from format_files import save
from media_files import write_table

import feedline as fl

TABLE = pa.table({"id": pa.array([1, 2], pa.int8()), "text": ["a", "bc"], "x": [0.5, None]})


def notes(pipeline):
    found = {key.decode(): json.loads(value) for key, value in pipeline.schema.metadata.items()}
    return found["sampled"], found["unknown"], found["all_columns"]


def test_stated_types_follow_the_steps_without_a_request(server):
    pq.write_table(TABLE, server.folder / "typed.parquet")
    source = fl.read(f"{server.url}/typed.parquet")
    pipeline = source.filter(pc.field("id") > 1).rename({"id": "n"}).drop("x").shuffle().repeat()
    server.requests()
    assert source.schema == fl.source(TABLE).schema == TABLE.schema
    assert pipeline.schema == pa.schema({"n": pa.int8(), "text": pa.string()})
    assert notes(source) == notes(pipeline) == notes(fl.source(TABLE)) == ([], [], True)
    assert server.requests() == []


def test_types_from_a_sample_say_so(tmp_path):
    path = save(tmp_path / "a.csv", [{"n": 1, "zip": 123}])
    pipeline = fl.read(path, types={"zip": "string"})
    assert pipeline.schema.field("n").type == pa.int64()
    assert notes(pipeline) == (["n"], [], True)
    long = fl.read(save(tmp_path / "a.jsonl", [{"text": "word " * 200}] * 4000))
    assert notes(long) == (["text"], [], False)
    assert long.tokenize("bytes").schema.names == ["input_ids"]
    both = fl.concat([fl.source(TABLE), fl.source(documents(2))])
    assert notes(both) == (["id", "text"], [], True)


def test_after_a_function_a_few_rows_are_run_once(own_threads):
    calls = []

    def function(row):
        calls.append(row["id"])
        return {"id": str(row["id"]), "late": row["id"] or None, "none": None, "any": object()}

    counting = fl.source(lambda: ({"id": n} for n in itertools.count()))
    pipeline = counting.skip(10**9).shuffle().map(function)
    types = {"id": pa.large_string(), "late": pa.int64(), "none": pa.null(), "any": pa.null()}
    assert pipeline.schema == pa.schema(types)
    assert notes(pipeline) == (["id", "late"], ["none", "any"], False)
    assert sorted(calls) == list(range(16))
    assert not own_threads()
    doubled = fl.source(TABLE).map(lambda row: {"x": [row["id"]]}, writes="x")
    assert doubled.schema.types == [pa.int8(), pa.string(), pa.list_(pa.int64())]
    assert notes(doubled) == (["x"], [], False)


def test_decoded_and_packed_columns(tmp_path):
    table = fl.read(write_table(tmp_path, 3))
    decoded = table.decode_image("image", size=4, normalize=True).decode_audio("clip")
    assert decoded.schema == pa.schema(
        {
            "n": pa.int64(),
            "image": pa.fixed_shape_tensor(pa.float32(), [4, 4, 3]),
            "clip": pa.list_(pa.float32()),
            "clip_sample_rate": pa.int64(),
        }
    )
    packed = fl.source(documents(9)).tokenize("bytes").pack(8).schema
    assert packed.names == ["input_ids", "position_ids", "labels"]
    assert packed.field("labels").type.list_size == 8
    arrays = fl.source({"x": np.zeros((3, 2), np.float16), "z": np.zeros(3, complex)})
    assert arrays.schema.types == [pa.list_(pa.float16(), 2), pa.null()]


def test_without_rows_the_types_are_unknown():
    pipeline = fl.source(TABLE).tokenize("bytes").take(0)
    assert notes(pipeline) == ([], ["input_ids"], True)
    assert notes(fl.source([])) == ([], [], False)


def test_a_function_that_fails_is_reported():
    with pytest.raises(fl.DataError, match="KeyError"):
        fl.source(TABLE).map(lambda row: row["nothing"]).schema  # noqa: B018
