"""What pandas, Polars, Spark, Ray and Datasets write by default reads back as they read it."""

import datetime as dt
import math
import warnings
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clusters import ray_cluster, spark  # noqa: F401
from format_files import read

import feedline as fl
from feedline.sources.tables.schemas import undecoded_columns

KOLKATA = ZoneInfo("Asia/Kolkata")
AWKWARD = {
    "id": [0, 1, 2],
    "big": [2**63 - 1, None, -(2**53) - 1],
    "float": [math.nan, None, -math.inf],
    "flag": [True, None, False],
    "text": ["", None, "NA\0é" * 9],
    "bytes": [b"\xff\0", None, b""],
    "decimal": [Decimal("12345678901234567890.12"), None, Decimal("-0.01")],
    "date": [dt.date(1, 1, 1), None, dt.date(1582, 10, 10)],
    "time": [dt.datetime(1500, 3, 1, 1, 2, 3, 4), None, dt.datetime(9999, 12, 30)],
    "zoned": [dt.datetime(2020, 1, 1, tzinfo=KOLKATA), None, dt.datetime(1, 2, 1, tzinfo=dt.UTC)],
    "duration": [dt.timedelta(microseconds=-1), None, dt.timedelta(days=400)],
    "lists": [[[1, None], []], None, [None]],
    "struct": [{"a": [2**53 + 1], "b": "x" * 20}, None, {"a": None, "b": None}],
    "nothing": [None, None, None],
}
ODD_FOLDERS = ["a/b=c %41", "é+x:y", None]


def plain(value, *, nan="nan"):
    """Comparable with ==, and yet an integer is no float, and an array is no list."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item, nan=nan) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, nan=nan) for item in value]
    if isinstance(value, float | np.float16):
        return nan if value != value else (float, value)
    return None if value is pd.NaT or value is pd.NA else value


def assert_reads_as(location, rows, tmp_path, *, nan="nan", **options):
    """Also after a shuffle, and from a cache."""
    source, expected = fl.read(location, **options), plain(sorted(rows, key=by_id), nan=nan)
    for pipeline in (source, source.shuffle(), source.cache(tmp_path / "cache", workers=0)):
        assert plain(sorted(pipeline.rows(workers=0), key=by_id), nan=nan) == expected
    assert source.count() == len(rows)


def by_id(row):
    return row["id"]


@pytest.mark.parametrize("extension", ["parquet", "feather"])
def test_pandas(tmp_path, extension):
    nanoseconds = pd.Series([1, None, 2**60 + 1], dtype="Int64")
    frame = pd.DataFrame({name: pd.Series(v, dtype=object) for name, v in AWKWARD.items()})
    frame = frame.drop(columns=["lists", "struct", "zoned"]).assign(
        id=range(3),
        big=pd.array(AWKWARD["big"], "Int64"),
        unsigned=pd.array([2**64 - 1, None, 0], "UInt64"),
        half=np.float16([0.5, np.nan, 65504]),
        category=pd.Categorical(["b", None, "a"], ordered=True),
        zoned=pd.to_datetime(nanoseconds, utc=True).dt.tz_convert("Asia/Kolkata"),
        short=pd.to_timedelta(nanoseconds),
        struct=[{"a": 0.5, "b": "x"}, None, {"a": None, "b": None}],
    )
    getattr(frame, f"to_{extension}")(path := tmp_path / f"a.{extension}")
    theirs = getattr(pd, f"read_{extension}")(path).astype(object).to_dict("records")
    assert_reads_as(path, theirs, tmp_path, nan=None)  # pandas stores NaN as null.
    assert read(path)[2]["zoned"].value == 2**60 + 1


def test_a_folder_that_pandas_has_partitioned(tmp_path):
    days = [dt.date(2020, 1, n + 1) for n in range(3)]
    frame = pd.DataFrame({"id": range(3), "text": ODD_FOLDERS, "n": [-1, 0, 7], "day": days})
    frame = frame.assign(empty="", half=[0.5, 2.0, 1e20], flag=[True, False, True])
    frame.to_parquet(tmp_path / "a", partition_cols=list(frame.columns[1:]))
    types = {"day": "date", "half": float, "flag": bool}
    assert_reads_as(tmp_path / "a", frame.to_dict("records"), tmp_path, nan=None, types=types)


@pytest.mark.parametrize("extension", ["parquet", "feather"])
def test_a_named_range_is_read_though_pandas_stores_only_its_ends(tmp_path, extension):
    frames = [pd.DataFrame({"x": range(5)}, pd.RangeIndex(20, 10, -2, name="id"))]
    frames.append(pd.DataFrame({"x": range(3)}, pd.Index([7, 1, 9], name="id")))
    for number, frame in enumerate(frames):
        options = {"row_group_size" if extension == "parquet" else "chunksize": 2}
        getattr(frame, f"to_{extension}")(tmp_path / f"{number}.{extension}", **options)
    first = tmp_path / f"0.{extension}"
    assert read(first)[0] == {"x": 0}
    assert read(first, columns=["id"]) == [{"id": n} for n in frames[0].index]
    assert read(first, columns=["x", "id"], types={"id": str})[4] == {"x": 4, "id": "12"}
    rows = pd.concat(frames).reset_index().to_dict("records")
    assert_reads_as(tmp_path / f"*.{extension}", rows, tmp_path)


@pytest.mark.parametrize(
    "note",
    [
        "{",
        "[]",
        '{"index_columns": [{"name": "id", "start": 0, "stop": 9, "step": 1}]}',
        '{"index_columns": [{"name": "id", "start": 0, "stop": 2, "step": 0}, 3, null]}',
    ],
)
def test_a_note_of_pandas_that_does_not_fit_is_ignored(tmp_path, note):
    pq.write_table(pa.table({"x": [1, 2]}, metadata={"pandas": note}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [{"x": 1}, {"x": 2}]
    with pytest.raises(fl.ArgumentError, match="'id'"):
        fl.read(tmp_path / "a.parquet", columns=["id"])


def test_periods_of_pandas_draw_a_warning(tmp_path):
    frame = pd.DataFrame({"id": [0], "month": [pd.Period("1970-03", "M")]})
    frame.to_parquet(path := tmp_path / "a.parquet")
    with pytest.warns(fl.FeedlineWarning, match="'month' holds periods of pandas"):
        assert read(path) == [{"id": 0, "month": 2}]
    assert read(path, types={"month": int}) == [{"id": 0, "month": 2}]
    assert read(path, columns=["id"]) == [{"id": 0}]


@pytest.mark.parametrize("extension", ["parquet", "ipc"])
def test_polars(tmp_path, extension):
    import polars as pl

    frame = pl.DataFrame(AWKWARD).with_columns(
        unsigned=pl.Series([2**64 - 1, None, 0], dtype=pl.UInt64),
        enum=pl.Series(["a", None, "b"], dtype=pl.Enum(["b", "a"])),
        categories=pl.Series([["a"], None, []], dtype=pl.List(pl.Categorical)),
        matrix=pl.Series([[[1, 2]], None, [[3, 4]]], dtype=pl.Array(pl.Int8, (1, 2))),
        clock=pl.Series([dt.time(1, 2, 3), None, dt.time()]),
    )
    (tmp_path / "a").mkdir()
    for number, part in enumerate([frame[:0], frame[:1], frame[1:]]):
        name = f"a/{number}.{'arrow' if extension == 'ipc' else extension}"
        getattr(part, f"write_{extension}")(tmp_path / name)
    theirs = getattr(pl, f"read_{extension}")(tmp_path / "a/*")
    assert_reads_as(tmp_path / "a", theirs.to_dicts(), tmp_path)


def test_a_folder_that_polars_has_partitioned(tmp_path):
    import polars as pl

    frame = pl.DataFrame({"id": range(3), "text": ODD_FOLDERS, "half": [0.5, None, 2.0]})
    frame.write_parquet(tmp_path / "a", partition_by=["text", "half"])
    assert_reads_as(tmp_path / "a", pl.read_parquet(tmp_path / "a").to_dicts(), tmp_path)


@pytest.mark.slow
def test_datasets(tmp_path):
    import datasets

    cubes = np.arange(12, dtype=np.uint8).reshape(3, 1, 2, 2)
    strips = [np.full((n, 2), 0.5, np.float32) for n in (1, 3, 2)]
    data = datasets.Dataset.from_dict(AWKWARD)
    extra = {
        "cube": (list(cubes), datasets.Array3D((1, 2, 2), "uint8")),
        "strip": (strips, datasets.Array2D((None, 2), "float32")),
        "gaps": ([[[2**53 + 1]], None, [[0]]], datasets.Array2D((1, 1), "int64")),
        "frames": ([[[[1, 2]]], [], None], datasets.List(datasets.Array2D((1, 2), "int8"))),
        "label": ([1, None, 0], datasets.ClassLabel(names=["a", "b"])),
    }
    features = datasets.Features({**data.features, **{n: each[1] for n, each in extra.items()}})
    values = AWKWARD | {name: each[0] for name, each in extra.items()}
    data = datasets.Dataset.from_dict(values, features=features)
    data = data.add_column("unsigned", pa.array([2**64 - 1, None, 0], pa.uint64()))
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved", num_shards=2)
    theirs = list(datasets.load_from_disk(tmp_path / "saved"))
    for location in (tmp_path / "a.parquet", tmp_path / "saved"):
        assert_reads_as(location, theirs, tmp_path)
        batch = fl.Loader(fl.read(location, columns=["cube", "strip"]), 3).peek()
        assert plain(batch["cube"]) == plain(cubes)
        assert (batch["strip"].shape, batch["strip"].dtype) == ((3, 3, 2), np.float32)
        assert batch["strip_length"].tolist() == [1, 3, 2]


@pytest.mark.slow
def test_spark(tmp_path, spark):  # noqa: F811
    from pyspark.ml.linalg import Vectors, VectorUDT
    from pyspark.sql.types import StructType

    schema = StructType.fromDDL(
        "id int, big long, float double, flag boolean, text string, bytes binary, "
        "decimal decimal(22, 2), date date, time timestamp_ntz, zoned timestamp, "
        "duration interval day to second, lists array<array<long>>, "
        "struct struct<a: array<long>, b: string>, nothing string, map map<string, int>, "
        "folder string, day date"
    ).add("vector", VectorUDT())
    columns = AWKWARD | {
        "map": [{"a": 1, "b": None}, None, {}],
        "folder": ODD_FOLDERS,
        "day": [dt.date(2020, 1, 2), None, dt.date(2020, 1, 2)],
        "vector": [Vectors.dense([1, 0, 3]), None, Vectors.sparse(3, [1], [2])],
    }
    frame = spark.createDataFrame(list(zip(*columns.values(), strict=True)), schema)
    frame.write.partitionBy("folder", "day").parquet(str(tmp_path / "a"))
    assert (tmp_path / "a/_SUCCESS").exists()
    assert any((tmp_path / "a").rglob(".*.crc"))

    with pytest.warns(fl.FeedlineWarning, match="'duration' holds Spark's intervals"):
        fl.read(tmp_path / "a")
    theirs = [row.asDict(True) for row in spark.read.parquet(str(tmp_path / "a")).collect()]
    for row in theirs:
        # INT96 states no zone. It holds UTC, which Spark turns into the local time.
        row["zoned"] = row["zoned"] and AWKWARD["zoned"][row["id"]].astimezone(dt.UTC)
        row["zoned"] = row["zoned"] and row["zoned"].replace(tzinfo=None)
        row["map"] = None if row["map"] is None else list(row["map"].items())
        del row["vector"]
    types = {"duration": "duration[us]", "day": "date"}
    assert_reads_as(tmp_path / "a", theirs, tmp_path, columns=list(theirs[0]), types=types)

    vectors = fl.read(tmp_path / "a", columns=["id", "vector"])
    batch = fl.Loader(vectors, 3, pad={"vector": 0}).peek()
    assert batch["vector"][batch["id"].argsort()].tolist() == [[1, 0, 3], [0, 0, 0], [0, 2, 0]]
    assert fl.trees.matrix(vectors, label="id").num_nonmissing() == 6
    assert len(read(vectors.write_parquet(tmp_path / "copy"))) == 3

    frame.select("id").limit(0).write.parquet(str(tmp_path / "none"))
    assert read(tmp_path / "none") == []


@pytest.mark.slow
def test_ray(tmp_path, ray_cluster):  # noqa: F811
    import ray

    rows = [
        dict(zip(AWKWARD, values, strict=True)) for values in zip(*AWKWARD.values(), strict=True)
    ]
    for n, row in enumerate(rows):
        row["cube"] = np.arange(24, dtype=np.float32).reshape(2, 3, 4) + n
        row["mask"] = np.eye(3, dtype=bool)[n:]
        row["embedding"] = np.arange(3, dtype=np.int16) + n
        row["tokens"] = np.arange(n + 1)
        row["words"] = np.array([["a", "éé"]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Ray's own, of what it will change.
        ray.data.from_items(rows, override_num_blocks=1).write_parquet(tmp_path / "a")
    # `read_parquet` is this, in tasks that take seconds to start.
    theirs = pq.read_table(tmp_path / "a").to_pylist()
    assert plain(theirs[2]["mask"]) == plain(rows[2]["mask"])
    with pytest.warns(fl.FeedlineWarning, match="Ray has pickled"):  # It does so with early times.
        assert_reads_as(tmp_path / "a", theirs, tmp_path)
    batch = fl.Loader(fl.read(tmp_path / "a", columns=["cube", "embedding"]), 3).peek()
    assert plain(batch["cube"]) == plain(np.stack([row["cube"] for row in rows]))
    assert plain(batch["embedding"]) == plain(np.stack([row["embedding"] for row in rows]))


@pytest.mark.slow
def test_objects_that_ray_has_pickled_draw_a_warning(tmp_path, ray_cluster):  # noqa: F811
    import ray

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (table,) = ray.get(ray.data.from_items([{"x": Fraction(1, 3)}]).to_arrow_refs())
    pq.write_table(pa.table({"id": [0]}), tmp_path / "0.parquet")
    pq.write_table(table, tmp_path / "1.parquet")
    with pytest.warns(fl.FeedlineWarning, match="'x' holds objects .* it unpickles them"):
        assert read(tmp_path)[1]["x"] == Fraction(1, 3)
    (stored,) = table["x"].combine_chunks().storage.to_pylist()
    assert read(tmp_path, types={"x": bytes})[1]["x"] == stored


def test_without_ray_its_pickled_objects_are_bytes():
    marks = {"ARROW:extension:name": "ray.data.arrow_pickled_object"}
    schema = pa.schema([pa.field("x", pa.large_binary(), metadata=marks)])
    assert "Ray has pickled, as bytes" in dict(undecoded_columns(schema))["x"]
