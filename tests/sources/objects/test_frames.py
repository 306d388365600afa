"""Tables and arrays that are already in Python."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from contract import check_contract

import feedline as fl
from feedline.sources.objects import frames

COLUMNS = {"n": list(range(14)), "word": [f"w{n}" for n in range(14)]}
ROWS = pa.table(COLUMNS).to_pylist()


def in_chunks(table, rows=4):
    return pa.RecordBatchReader.from_batches(table.schema, table.to_batches(rows))


TABLES = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "stream": lambda: in_chunks(pa.table(COLUMNS)),
    "lists": lambda: COLUMNS,
    "arrays": lambda: {name: np.array(values) for name, values in COLUMNS.items()},
    "series": lambda: {"n": pd.Series(COLUMNS["n"]), "word": pl.Series(COLUMNS["word"])},
    "records": lambda: np.rec.fromarrays(COLUMNS.values(), names=list(COLUMNS)),
}


@pytest.mark.parametrize("kind", ["pandas", "stream", "arrays"])
def test_a_table_keeps_the_contract(kind):
    check_contract(fl.source(TABLES[kind]()).shuffle(5), ROWS, resumes=3)


@pytest.mark.parametrize("kind", TABLES)
def test_the_same_table_gives_the_same_stream_in_any_library(kind):
    source = fl.source(TABLES[kind]())
    assert list(source.rows()) == ROWS
    assert list(source.shuffle().rows(3)) == list(fl.source(ROWS).shuffle().rows(3))
    assert len(fl.Loader(source, 4)) == 4


@pytest.mark.parametrize("kind", TABLES)
def test_columns_chooses_and_a_wrong_name_is_refused_at_once(kind):
    assert next(fl.source(TABLES[kind](), columns=["word"]).rows()) == {"word": "w0"}
    with pytest.raises(fl.ArgumentError, match="Did you mean 'word'"):
        fl.source(TABLES[kind](), columns=["wrod"])


def test_a_pandas_index_is_a_column_only_if_it_has_a_name():
    frame = pd.DataFrame(COLUMNS)
    assert next(fl.source(frame[frame.n.isin([1, 2, 7])]).rows()) == ROWS[1]
    assert list(fl.source(frame.set_index("word")).rows()) == ROWS
    assert list(fl.source(pd.DataFrame([[1, 2]])).rows()) == [{"0": 1, "1": 2}]


def test_pandas_values_keep_their_types():
    day = datetime.datetime(2024, 1, 2)
    frame = pd.DataFrame(
        {
            "mixed": pd.Series([1, 2.5], dtype=object),
            "nested": [{"a": 1}, {"b": "x"}],
            "nullable": pd.array([2**60 + 1, None], dtype="Int64"),
            "kind": pd.Categorical(["b", "a"]),
            "day": [day, pd.NaT],
            "small": np.array([0.5, np.nan], np.float32),
            "picture": [np.zeros((2, 2), np.uint8), np.ones((2, 2), np.uint8)],
        }
    )
    batch = next(iter(fl.Loader(fl.source(frame), 2)))
    assert (batch["small"].dtype, batch["picture"].dtype) == (np.float32, np.uint8)
    first, second = fl.source(frame).rows()
    assert np.isnan(second["small"])
    assert repr([first["mixed"], second["mixed"]]) == "[1, 2.5]"
    for name, values in {
        "nested": [{"a": 1}, {"b": "x"}],
        "nullable": [2**60 + 1, None],
        "kind": ["b", "a"],
        "day": [day, None],
    }.items():
        assert [first[name], second[name]] == values


def test_polars_categories_and_nested_strings_can_be_shuffled():
    rows = [{"kind": f"k{n % 3}", "tags": [f"t{n}"], "meta": {"name": str(n)}} for n in range(9)]
    frame = pl.DataFrame(rows).with_columns(pl.col("kind").cast(pl.Categorical))

    class OnlyAStream:
        def __arrow_c_stream__(self, requested_schema=None):
            return frame.__arrow_c_stream__()

    for table in (frame, OnlyAStream()):
        assert sorted(fl.source(table).shuffle().rows(), key=lambda row: row["tags"]) == rows


def test_a_lazy_frame_is_streamed():
    query = pl.LazyFrame(COLUMNS).filter(pl.col("n") > 3)
    check_contract(fl.source(query).shuffle(4), ROWS[4:], resumes=2)


@pytest.mark.slow
def test_a_long_stream_is_kept_on_disk_and_not_in_memory(monkeypatch):
    monkeypatch.setattr(frames, "_STREAM_MEMORY", 1 << 20)
    schema = pa.schema({"n": pa.int64()})
    starts = range(0, 1 << 21, 1 << 15)
    batches = (pa.record_batch([pa.array(range(n, n + (1 << 15)))], schema=schema) for n in starts)
    before = pa.total_allocated_bytes()
    source = fl.source(pa.RecordBatchReader.from_batches(schema, batches))
    assert pa.total_allocated_bytes() - before < 1 << 20
    for _ in range(2):
        loader = fl.Loader(source, 1 << 18)
        assert np.array_equal(np.concatenate([b["n"] for b in loader]), np.arange(1 << 21))


def test_a_stream_that_breaks_off_is_an_error():
    def batches():
        yield pa.record_batch({"n": [1]})
        raise RuntimeError("the server went away")

    reader = pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches())
    with pytest.raises(fl.DataError, match="the server went away"):
        fl.source(reader)


def test_arrays_keep_their_shapes_and_types_even_from_a_memory_map(tmp_path):
    pictures = np.arange(48, dtype=np.uint8).reshape(4, 2, 2, 3)
    np.save(tmp_path / "x.npy", pictures)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(pictures)
    for values in (np.load(tmp_path / "x.npy", mmap_mode="r"), tensors):
        batch = next(iter(fl.Loader(fl.source({"x": values, "y": np.arange(4.0, dtype=">f4")}), 4)))
        assert (type(batch["x"]), batch["x"].dtype, batch["y"].dtype) == (np.ndarray, "u1", "f4")
        assert np.array_equal(batch["x"], pictures)


def test_a_bare_array_is_named_by_columns():
    array = np.arange(6).reshape(3, 2)
    assert next(fl.source(array, columns=["a", "b"]).rows()) == {"a": 0, "b": 1}
    assert next(fl.source(array, columns=["x"]).rows())["x"].tolist() == [0, 1]


def test_a_function_that_changes_its_row_leaves_the_source_as_it_was():
    def spoil(row):
        row["x"] += 1
        row["tags"].append("spoilt")
        return row

    data = {"x": np.zeros((3, 2)), "tags": [[], [], []]}
    assert len(list(fl.source(data).map(spoil).rows())) == 3
    assert not data["x"].any()
    assert data["tags"] == [[], [], []]


@pytest.mark.parametrize("table", [pd.DataFrame({"n": []}), pl.DataFrame({"n": []}), {"n": []}])
def test_an_empty_table_has_no_rows(table):
    assert list(fl.source(table).shuffle().rows()) == []


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": [1], "b": [1, 2]}, "equally long"),
        ({"a": 1, "b": "text"}, "put it in a list"),
        ({1: [1]}, "must be a string"),
        ({}, "no columns"),
        ({1, 2}, "order differs"),
        ("train.csv", "use fl.read"),
        (np.zeros((3, 2)), "needs one name"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "same name"),
        (fl.source(ROWS), "needs no fl.source"),
        (7, "got int"),
    ],
)
def test_what_is_no_table_is_refused_with_a_remedy(data, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.source(data)


@pytest.mark.slow
def test_telling_the_libraries_apart_imports_none_of_them():
    script = """
import sys, feedline as fl
def rows():
    yield {"n": 1}
fl.source(rows), fl.source(range(3), columns=["n"])
print(sorted({"dask", "datasets", "polars", "pyspark", "ray", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
