"""What pandas, Polars, Spark, Ray and Datasets write as CSV and JSON, with their defaults.

Where a writer's own reader loses something that is in the file, such as the zeros of 007 or the
last digits of a long integer, the expected value is the one that was written.
"""

import datetime
import json
import math
import warnings
from contextlib import contextmanager
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from clusters import ray_cluster, spark  # noqa: F401
from format_files import read

import feedline as fl

MOMENT = datetime.datetime(2024, 1, 2, 3, 4, 5, 678000, datetime.UTC)
PLAIN = pa.table(
    {
        "id": range(8),
        "text": ['say "hi"', "a\\b\\", 'x,\\"y\nz', "", None, "é日本😀", "NA", "a;b\tc\r\nd"],
        "real": [1.5, math.nan, math.inf, -math.inf, None, 1e20, 1e-7, 0.25],
        "big": [2**63 - 1, -(2**63), 2**53 + 1, 0, 1, 2, 3, 4],
        "code": ["007", "010", "+49", "1", "2", "3", "4", "5"],
        "flag": [True, False, None, True, True, False, False, True],
    }
)
TYPED = pa.table(
    {
        "day": [MOMENT.date()] * 7 + [None],
        "moment": pa.array([MOMENT] * 7 + [None], pa.timestamp("ms", "Europe/Berlin")),
        "price": pa.array([Decimal("12345678901234567.10")] * 7 + [None], pa.decimal128(20, 2)),
    }
)
NESTED = pa.table(
    {
        "ids": [[1, 2], [], None, [3, None]] * 2,
        "meta": [{"lang": 'e"n', "tags": ["a"]}, None] * 4,
    }
)
TYPES = {field.name: field.type for field in TYPED.schema}


def beside(*tables):
    return pa.table({name: table[name] for table in tables for name in table.column_names})


FLAT, DEEP = beside(PLAIN, TYPED), beside(PLAIN, NESTED)


def same(rows, expected):
    """As text, so that NaN equals itself and 1 differs from 1.0. Parts may come in any order."""
    rows = sorted(rows, key=lambda row: row["id"])
    assert [repr(sorted(row.items())) for row in rows] == [
        repr(sorted(row.items())) for row in expected
    ]


def changed(table, **changes):
    """Its rows, after what a writer does to the cells of some columns."""
    return [
        {name: changes[name](cell) if name in changes else cell for name, cell in row.items()}
        for row in table.to_pylist()
    ]


def no_nan(cell):
    return None if cell is None or math.isnan(cell) else cell


def finite(cell):
    return cell if cell is not None and math.isfinite(cell) else None


def no_empty(cell):
    return cell or None


@contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def frame(table):
    return pd.DataFrame(table.to_pylist())


def test_pandas_csv(tmp_path):
    FLAT.to_pandas().to_csv(path := tmp_path / "a.csv")
    with pytest.warns(fl.FeedlineWarning, match='pandas_index="drop"'):
        rows = read(path, types=TYPES)
    assert [row["column_1"] for row in rows] == pd.read_csv(path)["Unnamed: 0"].tolist()
    rows = read(path, types=TYPES, pandas_index="drop", nulls=[""])
    same(rows, changed(FLAT, text=no_empty, real=no_nan))


def test_pandas_csv_with_two_levels_of_index_and_of_columns(tmp_path):
    levels = pd.MultiIndex.from_tuples([("a", "x"), ("b", "y")])
    pd.DataFrame([[1, 2], [3, 5]], index=levels, columns=levels).to_csv(path := tmp_path / "a.csv")
    with pytest.warns(fl.FeedlineWarning, match="first_row=3"):
        fl.read(path)
    assert read(path, first_row=3, pandas_index="drop") == [{"a": 1, "b": 2}, {"a": 3, "b": 5}]


@pytest.mark.parametrize("orient", [None, "index", "split", "table"])
def test_pandas_json(tmp_path, orient):
    shuffled = frame(DEEP).iloc[::-1]
    shuffled.to_json(path := tmp_path / "a.json", orient=orient)
    orient = orient or "columns"
    with pytest.warns(fl.FeedlineWarning, match=f'Pass orient="{orient}" to'):
        assert len(read(path)) == 1
    rows = read(path, orient=orient)
    same(rows, changed(DEEP, real=finite))
    back = pd.read_json(path, orient=orient)
    assert [list(row) for row in rows] == [list(back.columns)] * len(back)
    assert [row["index"] for row in read(path, orient=orient, pandas_index="keep")] == [*back.index]


def test_pandas_json_without_an_index(tmp_path):
    expected, path = changed(DEEP, real=finite), tmp_path / "a.json"
    for lines in (False, True):
        frame(DEEP).to_json(path, orient="records", lines=lines)
        same(read(path), expected)
    frame(DEEP).to_json(path, orient="values")
    rows = read(path, orient="values")
    same([dict(zip(DEEP.column_names, row.values(), strict=True)) for row in rows], expected)


def test_pandas_json_has_times_in_milliseconds(tmp_path):
    with quietly():
        TYPED.to_pandas().to_json(path := tmp_path / "a.json")
    rows = read(path, orient="columns", types=TYPES | {"day": pa.date64()})
    assert rows == TYPED.to_pylist()


def test_polars_csv(tmp_path):
    pl.from_arrow(FLAT).write_csv(path := tmp_path / "a.csv")
    same(read(path, types=TYPES, nulls=[""]), FLAT.to_pylist())
    same(read(path, columns=PLAIN.column_names), changed(PLAIN, text=lambda cell: cell or ""))


@pytest.mark.parametrize("names", [["n"], ["a"], ["n", "a"]])
def test_polars_csv_with_rows_of_nulls(tmp_path, names):
    pl.DataFrame({"n": [1, None, 3], "a": ["", None, " "]})[names].write_csv(tmp_path / "a.csv")
    assert read(tmp_path, nulls=[""]) == pl.read_csv(tmp_path / "a.csv").to_dicts()


@pytest.mark.parametrize("write", ["write_json", "write_ndjson"])
def test_polars_json(tmp_path, write):
    table = beside(DEEP, TYPED)
    getattr(pl.from_arrow(table), write)(path := tmp_path / "a.json")
    same(read(path, types=TYPES), changed(table, real=finite))


def test_datasets(tmp_path):
    import datasets

    with quietly():
        datasets.Dataset(FLAT).to_csv(tmp_path / "a.csv")
        datasets.Dataset(DEEP).to_json(tmp_path / "a.json")
    rows = read(tmp_path / "a.csv", types=TYPES, nulls=[""])
    same(rows, changed(FLAT, text=no_empty, real=no_nan))
    rows = read(tmp_path / "a.json")
    assert rows == list(map(json.loads, (tmp_path / "a.json").read_text().splitlines()))
    assert rows == changed(DEEP, real=finite)


@pytest.mark.slow
def test_field_is_that_of_datasets(tmp_path):
    import datasets

    path, rows = tmp_path / "a.json", DEEP.drop_columns("real").to_pylist()
    path.write_text(json.dumps({"version": "1", "data": rows}))
    with quietly():
        theirs = datasets.Dataset.from_json(str(path), field="data", cache_dir=str(tmp_path))
    assert read(path, field="data") == rows
    assert [row["text"] for row in rows] == list(theirs["text"])


def in_spark(spark, table):  # noqa: F811
    with quietly():
        return spark.createDataFrame(table).coalesce(1)


@pytest.mark.slow
def test_spark_csv(tmp_path, spark):  # noqa: F811
    flat, folder = in_spark(spark, FLAT), tmp_path / "plain"
    flat.write.csv(str(folder))
    flat.limit(0).write.csv(str(folder), mode="append")
    assert {"_SUCCESS", "._SUCCESS.crc"} <= {file.name for file in folder.iterdir()}
    assert min(file.stat().st_size for file in folder.glob("part-*")) == 0
    with pytest.warns(fl.FeedlineWarning) as caught:
        fl.read(folder, on_error="skip")
    for remedy in ("header=False", 'escape="\\\\"'):
        assert any(remedy in str(each.message) for each in caught)

    options = {"escape": "\\", "nulls": [""]}
    same(read(folder, header=FLAT.column_names, types=TYPES, **options), FLAT.to_pylist())
    theirs = spark.read.csv(str(folder), multiLine=True).collect()
    text = {f"column_{n + 1}": str for n in range(FLAT.num_columns)}
    rows = read(folder, header=False, types=text, **options)
    assert [tuple(map(no_empty, row.values())) for row in rows] == list(map(tuple, theirs))

    folder = tmp_path / "by flag"
    flat.write.partitionBy("flag").csv(str(folder), header=True)
    flag = {True: "true", False: "false"}.get
    same(read(folder, types=TYPES, **options), changed(FLAT, flag=flag))


@pytest.mark.slow
def test_spark_json(tmp_path, spark):  # noqa: F811
    """It leaves out nulls, and writes NaN and infinities as strings."""
    table = beside(DEEP, TYPED.drop_columns("price"))
    in_spark(spark, table).write.partitionBy("code").json(str(folder := tmp_path / "parts"))
    types = {"real": float, "day": "date", "moment": TYPES["moment"]}
    same(read(folder, columns=table.column_names, types=types), table.to_pylist())


@pytest.mark.slow
def test_ray(tmp_path, ray_cluster):  # noqa: F811
    import ray

    with quietly():
        halves = [FLAT.slice(0, 3), FLAT.slice(3, 0), FLAT.slice(3)]
        ray.data.from_arrow(halves).write_csv(str(tmp_path / "csv"))
        ray.data.from_arrow(DEEP).write_json(str(tmp_path / "json"))
    same(read(tmp_path / "csv", types=TYPES, nulls=[""]), FLAT.to_pylist())
    assert read(tmp_path / "json") == changed(DEEP, real=finite)
