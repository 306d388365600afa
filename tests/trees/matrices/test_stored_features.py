"""The index that pandas stores is no feature, and Spark's vectors are."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline.trees.matrices import columns

FRAME = pd.DataFrame({"noise": np.random.default_rng(0).random(40), "y": [0] * 20 + [1] * 20})
SHUFFLED = FRAME.sample(frac=1, random_state=0)


def stored(tmp_path, frame, extension="parquet", **options):
    getattr(frame, f"to_{extension}")(path := tmp_path / f"a.{extension}")
    return fl.read(path, **options)


def trained(rows, **options):
    return fl.trees.train({"nthread": 1, "eta": 1}, rows, label="y", rounds=2, **options)


def predictions(model, rows):
    return [row["prediction"] for row in rows.map_batches(model).rows()]


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["parquet", "feather"])
@pytest.mark.parametrize(
    "index",
    [
        SHUFFLED.index,
        pd.MultiIndex.from_arrays([SHUFFLED.index, list("ab") * 20]),
        SHUFFLED.index.rename("noise"),
        pd.RangeIndex(40, name="id"),
    ],
    ids=["unnamed", "two levels", "named as a column is", "a named range"],
)
def test_the_features_are_the_columns_that_pandas_reads_back(tmp_path, index, extension):
    rows = stored(tmp_path, SHUFFLED.set_axis(index), extension)
    model = trained(rows.map(lambda row: row), evals={"own": rows})
    assert model.features == ["noise"]
    assert predictions(model, rows) == predictions(trained(fl.source(SHUFFLED)), rows)


def test_an_index_stays_no_feature_in_a_table_in_memory():
    assert trained(fl.source(pa.Table.from_pandas(SHUFFLED))).features == ["noise"]


@pytest.mark.parametrize("extension", ["parquet", "feather"])
def test_a_named_index_may_be_meant_and_draws_a_warning(tmp_path, extension):
    index = pd.MultiIndex.from_arrays([SHUFFLED.index, range(40)], names=["id", None])
    rows = stored(tmp_path, SHUFFLED.set_axis(index), extension)
    with pytest.warns(fl.FeedlineWarning, match="'key' is the index of a pandas frame"):
        assert trained(rows.shuffle().rename({"id": "key"})).features == ["noise", "key"]
    assert trained(rows, features=["id"]).features == ["id"]
    assert trained(rows.select("noise", "y")).features == ["noise"]


def test_the_caller_is_warned_of_a_named_index_before_any_worker_starts(tmp_path):
    rows = stored(tmp_path, SHUFFLED.rename_axis("id"))
    with pytest.raises(fl.FeedlineWarning, match="'id' is the index"):  # Warnings are errors.
        trained(rows, executor="ray", workers=2)
    with pytest.warns(fl.FeedlineWarning, match="'id' is the index"):
        assert fl.trees.matrix(rows, label="y").num_col() == 2


def test_a_model_that_was_trained_on_the_index_still_gets_it(tmp_path, monkeypatch):
    rows = stored(tmp_path, SHUFFLED)
    with monkeypatch.context() as earlier:
        earlier.setattr(columns, "is_unnamed_index", lambda name: False)
        trained(fl.source(pa.Table.from_pandas(SHUFFLED))).save(tmp_path / "model.json")
    model = fl.trees.Model.load(tmp_path / "model.json")
    assert model.features == ["noise", "__index_level_0__"]
    assert [each > 0.5 for each in predictions(model, rows)] == list(SHUFFLED["y"] == 1)
    assert trained(rows, start_from=model, evals={"own": rows}).features == model.features


def vector(values, sparse):
    if not sparse:
        return {"type": 1, "size": None, "indices": None, "values": values.tolist()}
    places = np.flatnonzero(values)
    stated = {"indices": places.tolist(), "values": values[places].tolist()}
    return {"type": 0, "size": len(values), **stated}


def vector_rows(size):
    draw = np.random.default_rng(size)
    table = np.zeros((40, size))
    table[:, -3:] = draw.integers(0, 3, (40, 3))
    labels = (table[:, -1] > 0).astype(int).tolist()
    rows = [{"x": vector(v, n % 4), "n": 1.0, "y": labels[n]} for n, v in enumerate(table)]
    return table, rows


@pytest.mark.parametrize("size", [3, 2000], ids=["dense", "sparse"])
def test_spark_vectors_are_features_however_each_row_is_stored(tmp_path, size):
    table, rows = vector_rows(size)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=7)
    from_file = fl.read(tmp_path / "a.parquet")
    arrays = fl.source({"x": table, "n": np.ones(40), "y": [row["y"] for row in rows]})
    model = trained(from_file, evals={"dicts": fl.source(rows)})
    assert model.booster.num_features() == size + 1
    model.save(tmp_path / "model.json")
    found = predictions(fl.trees.Model.load(tmp_path / "model.json"), from_file)
    assert [each > 0.5 for each in found] == [row["y"] == 1 for row in rows]
    assert predictions(model, arrays) == predictions(model, from_file) == found
    of_arrays = trained(arrays)
    assert predictions(of_arrays, from_file) == predictions(of_arrays, arrays)


def test_long_vectors_stay_sparse_beside_other_sparse_features():
    table, rows = vector_rows(2000)
    rows = [{**row, "z": row["x"], "indices": [1], "values": [5.0]} for row in rows]
    rows[0]["x"] = None
    built = fl.trees.matrix(fl.source(rows), label="y")
    assert built.num_col() == 1 + 2000 + 2000 + 2
    assert built.num_nonmissing() == 80 + np.count_nonzero(table) + np.count_nonzero(table[1:])


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 2000])
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"size": 7}, "of other sizes"),
        ({"indices": [2, 1], "values": [1.0, 1.0]}, "do not ascend"),
        ({"indices": [5000], "values": [1.0]}, "do not ascend within its size"),
        ({"indices": [1], "values": []}, "neither a dense nor a sparse"),
        ({"type": 2}, "neither a dense nor a sparse"),
        ({"indices": [1], "values": [1e300]}, "infinite"),
        ({"values": ["one"]}, "other values"),
    ],
)
def test_a_damaged_vector_is_refused(size, change, problem):
    _, rows = vector_rows(size)
    rows[5]["x"] |= {"indices": [], "values": []} | change
    with pytest.raises(fl.DataError, match=f"column 'x'.*{problem}"):
        fl.trees.matrix(fl.source(rows), label="y")


def test_a_batch_of_vectors_is_a_matrix_on_request(tmp_path):
    table, rows = vector_rows(5)
    rows[1]["x"], table[1] = None, -1
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for source in (fl.read(tmp_path / "a.parquet"), fl.source(rows)):
        assert np.array_equal(fl.Loader(source, 40, pad={"x": -1}).peek()["x"], table)
        assert fl.Loader(source, 40, pad={"x": None}).peek()["x"] == [row["x"] for row in rows]
        with pytest.warns(fl.FeedlineWarning, match=r"Pass pad=\{'x': 0\} for a matrix"):
            assert fl.Loader(source, 1).peek()["x"] == [rows[0]["x"]]
