import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import xgboost
from contract import TINY, check_contract, cut_by

import feedline as fl


@pytest.fixture
def model(houses):
    data = fl.source(houses(400))
    return fl.trees.train({}, data, label="price", rounds=5, evals={"train": data})


def test_prediction_keeps_the_contract_and_every_other_column(model, houses):
    table = houses(15, 1).append_column("id", pa.array([None, *range(14)]))
    values = model(table)["prediction"].tolist()
    expected = [row | {"prediction": v} for row, v in zip(table.to_pylist(), values, strict=True)]
    check_contract(fl.source(table).shuffle().map_batches(model, rowwise=True), expected, resumes=3)


@pytest.mark.slow
def test_a_model_predicts_in_other_processes(model, houses):
    data = fl.source(houses(30, 1)).map_batches(model, rowwise=True)
    assert list(data.rows(executor="processes", workers=1)) == list(data.rows())


def test_features_are_matched_by_name_in_any_kind_of_batch(model, houses):
    table = houses(30, 1)
    expected = model(table)["prediction"]
    backwards = table.select(["city", "age", "area"])
    for batch in (backwards, backwards.to_pydict(), backwards.to_pandas()):
        np.testing.assert_equal(model(batch)["prediction"], expected)
    assert len(model(table[:0])["prediction"]) == 0


def test_an_unseen_value_is_missing_in_evaluation_and_in_prediction(houses, predictions):
    valid = houses(100, 1).set_column(2, "city", pa.repeat("Zug", 100))
    evals = {"valid": fl.source(valid)}
    model = fl.trees.train({}, fl.source(houses(400)), label="price", rounds=5, evals=evals)
    found = predictions(evals["valid"], model)
    np.testing.assert_equal(found, model(valid.set_column(2, "city", pa.nulls(100)))["prediction"])
    error = np.sqrt(np.mean((found - valid["price"].to_numpy()) ** 2))
    assert model.history["valid"]["rmse"][-1] == pytest.approx(error)


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_a_model_is_saved_with_its_vocabulary_in_a_file_that_xgboost_reads(
    model, houses, tmp_path, name
):
    model.save(tmp_path / name)
    table = houses(30, 1).sort_by([("city", "descending")])[:10]
    for loaded in (fl.trees.Model.load(tmp_path / name), pickle.loads(pickle.dumps(model))):
        assert loaded.categories == {"city": ["Accra", "Kyiv", "Lima", "Oslo", "Pune"]}
        assert (loaded.features, loaded.history) == (["area", "age", "city"], model.history)
        np.testing.assert_equal(loaded(table)["prediction"], model(table)["prediction"])
    assert xgboost.Booster(model_file=tmp_path / name).get_dump() == model.booster.get_dump()


def test_a_damaged_or_newer_file_is_refused(model, tmp_path):
    model.save(path := tmp_path / "model.json")
    content = path.read_bytes()
    newer = content.replace(rb"\"format\": 1", rb"\"format\": 3")
    damaged = [b"", content[:1000], b'{"a": 1}']
    for bad, message in [*((each, "holds no model") for each in damaged), (newer, "has format 3")]:
        path.write_bytes(bad)
        with pytest.raises(fl.StateError, match=message):
            fl.trees.Model.load(path)
    with pytest.raises(fl.NotFoundError):
        fl.trees.Model.load(tmp_path / "absent.json")


def test_only_a_model_of_sparse_vectors_needs_format_2(model, tmp_path):
    def row(n):
        return {"x": {"type": 0, "size": 5000, "indices": [4998 + n], "values": [1.0]}, "y": n}

    table = pa.Table.from_pylist([row(0), row(1)] * 10)
    wide = fl.trees.train({}, fl.source(table), label="y", rounds=20)
    for number, each in enumerate((model, wide), 1):
        each.save(path := tmp_path / "model.json")
        saved = json.loads(path.read_text())["learner"]["attributes"]["feedline"]
        assert json.loads(saved)["format"] == number
    assert fl.trees.Model.load(path).predict(table[:2]) == pytest.approx([0, 1], abs=0.01)


def test_a_missing_feature_is_an_error_as_early_as_it_can_be_known(model, houses):
    data = fl.source(houses(3)).select("area", "city")
    with pytest.raises(fl.ArgumentError, match="no column 'age'"):
        data.map_batches(model)
    with pytest.raises(fl.DataError, match="no column 'age'"):
        list(data.map(dict).map_batches(model).rows())
    with pytest.raises(fl.DataError, match="no column 'age'"):
        model({"area": [1], "city": ["Oslo"]})
    with pytest.raises(fl.DataError, match="'area' holds numbers in one place and categories"):
        model({"area": ["big"], "age": [1], "city": ["Oslo"]})


def test_a_key_that_some_training_rows_lacked_may_be_absent(tmp_path, predictions):
    rows = [{"x": 1, "y": 0}, {"x": 1, "rare": 1, "y": 10}] * 20
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = fl.read(tmp_path / "a.jsonl")
    model = fl.trees.train({}, data, label="y", rounds=20, evals={"first": data.take(1)})
    with cut_by(TINY):
        assert predictions(data, model) == pytest.approx([0, 10] * 20, abs=0.1)
    assert model({"x": [1]})["prediction"] == pytest.approx([0], abs=0.1)


def test_the_base_margin_and_the_missing_number_hold_in_prediction_too():
    rows = [
        {"x": x, "m": 100 * (n % 2), "y": 100 * (n % 2) + y}
        for n in range(40)
        for x, y in [(-1, 9), (0, 1), (1, 2)]
    ]
    model = fl.trees.train({}, fl.source(rows), label="y", base_margin="m", missing=-1, rounds=30)
    found = model({"x": [-1, None, 0, 1], "m": [0, 0, 0, 1000]})["prediction"]
    assert found == pytest.approx([9, 9, 1, 1002], abs=0.01)


def test_sparse_rows_are_predicted_as_the_matrix_is(tmp_path, predictions):
    (tmp_path / "a.libsvm").write_text("1 0:0 9:2\n5\n2 3:1.5 9:1\n7 0:1\n" * 10)
    data = fl.read(tmp_path / "a.libsvm")
    model = fl.trees.train({}, data, label="label", rounds=30)
    assert predictions(data, model) == pytest.approx([1, 5, 2, 7] * 10, abs=0.01)
    found = model({"indices": [[0, 500], None], "values": [[1, 1], None]})["prediction"]
    assert found == pytest.approx([7, 5], abs=0.01)
