import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost
from contract import TINY, cut_by
from release import programs
from sklearn.datasets import load_svmlight_file

import feedline as fl
from feedline.trees import prediction


@pytest.fixture(scope="module")
def model(houses):
    return fl.trees.train({}, fl.source(houses(400)), label="price", rounds=5)


def theirs(model, table, **options):
    """XGBoost's own prediction, from a matrix that is laid out here."""
    columns = []
    for name in model.features:
        values = table[name].to_pylist()
        if known := model.categories.get(name):
            values = [known.index(value) if value in known else None for value in values]
        columns.append(np.array(values, float))
    matrix = xgboost.DMatrix(np.stack(columns, 1))
    return model.booster.predict(matrix, validate_features=False, **options)


def batch(table, **options):
    return next(iter(fl.Loader(fl.source(table), len(table), workers=0, **options)))


IN_HAND = {
    "pipeline": fl.source,
    "table": lambda table: pa.concat_tables([table[:9], table[9:]]),
    "record batch": lambda table: table.to_batches()[0],
    "pandas": lambda table: table.to_pandas().set_axis(np.arange(len(table))[::-1] / 2),
    "pandas with its own codes": lambda table: table.to_pandas().astype({"city": "category"}),
    "pandas with an index": lambda table: table.to_pandas().set_index("area"),
    "polars": pl.from_arrow,
    "lists": lambda table: table.to_pydict(),
    "arrays": lambda table: {name: table[name].to_numpy() for name in table.column_names},
    "rows": lambda table: table.to_pylist(),
    "numpy batch": batch,
    "torch batch": lambda table: batch(table, format="torch"),
}


@pytest.mark.parametrize("kind", IN_HAND)
def test_predict_equals_xgboost_whatever_holds_the_rows(model, houses, kind, monkeypatch):
    table = houses(40, 1).select(["price", "age", "area"])
    table = table.append_column("city", [["Pune", "Zug", None, "Kyiv"] * 10])
    monkeypatch.setattr(prediction, "_SLICE_VALUES", 32 * 7)
    found = model.predict(IN_HAND[kind](table))
    assert found.dtype == np.float32
    np.testing.assert_equal(found, theirs(model, table))


def test_a_pipeline_is_predicted_in_the_order_of_its_rows(model, houses, stored):
    data = stored(houses(30, 1), houses(25, 2)).shuffle()
    expected = theirs(model, pa.Table.from_pylist(list(data.rows(seed=3))))
    with cut_by(TINY):
        np.testing.assert_equal(model.predict(data, seed=3, workers=3), expected)


def test_the_features_of_a_frame_are_never_whole_in_memory(monkeypatch):
    frame = pd.DataFrame(np.random.default_rng(0).random((40_000, 33))).rename(columns={0: "y"})
    model = fl.trees.train({"max_depth": 1}, fl.source(frame[:99]), label="y", rounds=1)
    monkeypatch.setattr(prediction, "_SLICE_VALUES", 32 * 2000)
    tracemalloc.start()
    try:
        assert model.predict(frame).shape == (40_000,)
        assert tracemalloc.get_traced_memory()[1] < 40_000 * 32 * 4 / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rows", [0, 1, 20])
def test_several_classes_give_probabilities_or_the_class_itself(houses, rows):
    data, table = fl.source(houses(300)), houses(20, 1)
    soft = fl.trees.train({}, data, label="city", rounds=2)
    hard = fl.trees.train({"objective": "multi:softmax"}, data, label="city", rounds=2)
    for given in (table[:rows], fl.source(table).take(rows)):
        assert soft.predict(given).shape == (rows, 5)
        np.testing.assert_equal(soft.predict(given), theirs(soft, table)[:rows])
        picks = theirs(hard, table)[:rows].astype(int)
        assert hard.predict(given).tolist() == [hard.classes[pick] for pick in picks]


def test_after_early_stopping_the_best_round_predicts(houses, plain, tmp_path):
    train, valid = (houses(200, seed).drop_columns("city") for seed in (0, 1))
    matrix = plain(train, "price")
    evals = [(held_out := plain(valid, "price", ref=matrix), "valid")]
    booster = xgboost.train({}, matrix, 99, evals=evals, early_stopping_rounds=3, verbose_eval=0)
    best = booster.best_iteration + 1
    expected = booster.predict(held_out, iteration_range=(0, best))

    options = {"label": "price", "evals": {"valid": fl.source(valid)}, "early_stopping": 3}
    np.testing.assert_equal(
        fl.trees.train({}, fl.source(train), **options).predict(valid), expected
    )

    booster.save_model(tmp_path / "theirs.json")
    loaded = fl.trees.Model.load(tmp_path / "theirs.json")
    np.testing.assert_equal(loaded.predict(valid, rounds=best), expected)
    with pytest.warns(fl.FeedlineWarning, match=f"Pass rounds={best}, or rounds={best + 3}"):
        np.testing.assert_equal(loaded.predict(valid), booster.predict(held_out))


def test_a_ranker_scores_the_public_sparse_set_as_xgboost_does(lambdarank, samples):
    _, test, params, _ = lambdarank
    model = fl.trees.train(params, test, label="label", group="qid", rounds=3)
    path = str(samples / "ltr-lambdarank/rank.test")
    features, _ = load_svmlight_file(path, n_features=301, zero_based=True)
    np.testing.assert_equal(model.predict(test), model.booster.predict(xgboost.DMatrix(features)))


def test_the_padding_of_a_sparse_batch_is_no_value(tmp_path):
    (tmp_path / "a.libsvm").write_text("1 0:0 9:2\n5 9:2\n3\n7 0:1\n" * 10)
    data = fl.read(tmp_path / "a.libsvm")
    model = fl.trees.train({}, data, label="label", rounds=30)
    padded = next(iter(fl.Loader(data, 4, workers=0)))
    for found in (model.predict(padded), model(padded)["prediction"]):
        assert found == pytest.approx([1, 5, 3, 7], abs=0.01)


def test_rows_that_have_only_optional_features_are_counted():
    data = fl.source([{"y": 0}, {"x": 1, "y": 9}] * 20).map(dict)
    model = fl.trees.train({}, data, label="y", rounds=30)
    assert model.predict({"id": [1, 2]}) == pytest.approx([0, 0], abs=0.01)


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_a_model_of_the_release_predicts(name):
    model = fl.trees.Model.load(Path(programs.STORED, name))
    np.testing.assert_equal(
        model.predict(programs.NEW_CARS), theirs(model, pa.table(programs.NEW_CARS))
    )


def test_what_cannot_be_predicted_is_named(model, houses, monkeypatch):
    table = houses(20)
    data, lacking = fl.source(table), table.rename_columns(["area", "aeg", "city", "price"])
    infinite = table.set_column(0, "area", [[0.0] * 17 + [np.inf] * 3])
    monkeypatch.setattr(prediction, "_SLICE_VALUES", 32 * 7)
    for given, options, error, message in [
        (fl.source(lacking), {}, fl.ArgumentError, "predict: there is no column 'age'.* 'aeg'"),
        (fl.source(lacking).map(dict), {}, fl.DataError, "no column 'age'"),
        (lacking[:0].to_pandas(), {}, fl.DataError, "predict: there is no column 'age'"),
        (infinite, {}, fl.DataError, "row 17: column 'area' holds a number that is infinite"),
        (table.to_pydict() | {"age": [1]}, {}, fl.ArgumentError, "differ in length"),
        (table.to_pylist()[0], {}, fl.ArgumentError, "must have a value for each row"),
        (np.zeros((2, 3)), {}, fl.ArgumentError, "matched by name"),
        (data.repeat(), {}, fl.ArgumentError, "never ends"),
        (data, {"rounds": 6}, fl.ArgumentError, "has only 5"),
    ]:
        with pytest.raises(error, match=message):
            model.predict(given, **options)
