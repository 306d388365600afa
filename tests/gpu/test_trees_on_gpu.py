"""Trees on a real GPU. They need CuPy, and an XGBoost that is built with CUDA."""

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl

xgboost = pytest.importorskip("xgboost")
NO_GPU = pytest.importorskip("feedline.trees.cuda")._problem("0")
pytestmark = [
    pytest.mark.skipif(bool(NO_GPU), reason=str(NO_GPU)),
    pytest.mark.filterwarnings("ignore:(?s).*overhead of iterating through external memory"),
]

ROWS, NAMES = 4000, ["a", "b", "kind", "query", "w", "margin", "y"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    a, b, kind = rng.integers(0, 50, ROWS), rng.integers(0, 50, ROWS), rng.integers(0, 5, ROWS)
    columns = {"a": a, "b": b, "kind": kind, "query": np.arange(ROWS) // 10}
    columns |= {"w": 1.0 + columns["query"] % 3, "margin": rng.normal(size=ROWS) / 10}
    return pa.table(columns | {"y": (a // 25 + b // 25 + (kind == 2)).astype(float)})


def moved(pipeline, move, names):
    return pipeline.map_batches(lambda b: b | {n: move(b[n]) for n in names}, batch_rows=500)


def with_cupy(values):
    import cupy

    return cupy.asarray(values)


def with_torch(values):
    import torch

    return torch.tensor(values, device="cuda")


def predicted(model, data):
    rows = data.map_batches(model, rowwise=True).select("prediction").rows()
    return np.array([row["prediction"] for row in rows])


PLACES = {
    "host": lambda data: data,
    "cupy": lambda data: moved(data, with_cupy, NAMES),
    "torch": lambda data: moved(data, with_torch, NAMES),
    "both": lambda data: moved(data, with_cupy, ["a", "y"]),
    "labels": lambda data: moved(data, with_cupy, ["y", "w"]),
}
OPTIONS = {
    "plain": {},
    "weights": {"weight": "w", "base_margin": "margin"},
    "categories": {"categorical": ["kind"]},
    "missing": {"missing": 7},
    "ranking": {"group": "query", "weight": "w", "batch_rows": 700},
    "external": {"external_memory": True, "batch_rows": 700},
    "external ranking": {"external_memory": True, "group": "query", "batch_rows": 700},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("case", OPTIONS)
def test_the_gpu_learns_what_the_cpu_does(table, place, case):
    data = fl.source(table)
    options = {"label": "y", "features": ["a", "b", "kind"], "rounds": 8} | OPTIONS[case]
    there = PLACES[place](data)
    wanted = fl.trees.train({}, data, evals={"all": data.take(2000)}, **options)
    found = fl.trees.train({"device": "cuda"}, there, evals={"all": there.take(2000)}, **options)
    for rows in (data, there):
        np.testing.assert_allclose(predicted(found, rows), predicted(wanted, data), atol=0.05)
    for metric, values in wanted.history["all"].items():
        assert found.history["all"][metric] == pytest.approx(values, abs=0.01)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float64"])
def test_columns_on_the_gpu_may_have_any_type(table, dtype):
    def model(move):
        data = moved(fl.source(table), lambda values: move(values.astype(dtype)), ["a", "y"])
        return fl.trees.train({}, data, label="y", features=["a", "b"], rounds=3, device="cuda")

    data = fl.source(table)
    np.testing.assert_allclose(predicted(model(with_cupy), data), predicted(model(np.array), data))


def test_the_data_chooses_the_gpu_and_queries_stay_whole(table):
    data = moved(fl.source(table).shuffle(), with_cupy, ["query", "a", "y"])
    built = fl.trees.matrix(data, label="y", group="query", batch_rows=300)
    assert (built.device, len(built.get_uint_info("group_ptr"))) == ("cuda", ROWS // 10 + 1)


def test_the_model_is_that_of_plain_xgboost_on_the_gpu(table):
    features = np.stack([table["a"], table["b"]], 1).astype(np.float32)
    theirs = xgboost.QuantileDMatrix(with_cupy(features), table["y"].to_numpy())
    wanted = xgboost.train({"device": "cuda"}, theirs, 5).predict(theirs)
    data = fl.source(table)
    model = fl.trees.train({"device": "cuda"}, data, label="y", features=["a", "b"], rounds=5)
    np.testing.assert_allclose(predicted(model, data), wanted, atol=1e-4)


def test_cudf_columns_may_have_nulls_and_strings(table):
    cudf = pytest.importorskip("cudf")
    n, a, b = np.arange(ROWS), table["a"].to_numpy(), table["b"].to_numpy()
    text = pa.array(table["kind"].to_numpy().astype(str).tolist(), mask=n % 11 == 0)
    columns = {"a": pa.array(a / 2, mask=n % 5 == 0), "b": pa.array(b, mask=n == 700)}
    untidy = pa.table(columns | {"text": text, "codes": text.dictionary_encode(), "y": table["y"]})
    there = fl.source(pa.table({"n": n})).map_batches(
        lambda batch: cudf.DataFrame.from_arrow(untidy.take(batch["n"])), batch_rows=500
    )
    data = fl.source(untidy)
    wanted, found = (fl.trees.train({}, each, label="y", rounds=8) for each in (data, there))
    np.testing.assert_allclose(predicted(found, there), predicted(wanted, data), atol=0.05)


def test_a_query_may_span_cudf_blocks_with_nulls_and_without(table):
    cudf = pytest.importorskip("cudf")
    n = np.arange(ROWS)
    untidy = table.select(["query", "y"]).append_column(
        "a", pa.array(table["a"].to_numpy(), mask=n == 700)
    )
    there = fl.source(pa.table({"n": n})).map_batches(
        lambda batch: cudf.DataFrame.from_arrow(untidy.take(batch["n"])), batch_rows=512
    )
    data, options = fl.source(untidy), {"label": "y", "group": "query", "batch_rows": 128}
    wanted, found = (fl.trees.train({}, each, rounds=8, **options) for each in (data, there))
    np.testing.assert_allclose(found.predict(data), wanted.predict(data), atol=0.05)


@pytest.mark.parametrize("place", ["cupy", "torch", "cudf"])
@pytest.mark.parametrize("features", [["a", "b", "kind"], ["kind"]])
def test_predict_takes_columns_on_the_gpu_and_gives_numpy(table, place, features):
    margin = "margin" if len(features) > 1 else None  # Categories alone end up on the host.
    options = {"label": "y", "categorical": ["kind"], "base_margin": margin, "rounds": 4}
    model = fl.trees.train({}, fl.source(table), features=features, **options)
    if place == "cudf":
        given = pytest.importorskip("cudf").DataFrame.from_arrow(table)
    else:
        move = with_cupy if place == "cupy" else with_torch
        given = {name: move(table[name].to_numpy()) for name in NAMES}
    found = model.predict(given)
    assert type(found) is np.ndarray
    np.testing.assert_allclose(found, model.predict(table), atol=1e-5)


def sparse_rows(table):
    return fl.source(
        [
            {"indices": [row["kind"], 5, 6], "values": [1, row["a"], row["b"]], "y": row["y"]}
            for row in table.to_pylist()
        ]
    )


@pytest.mark.parametrize("external", [False, True])
def test_sparse_features_train_on_the_gpu(table, external):
    data = sparse_rows(table)
    options = {"label": "y", "rounds": 8, "external_memory": external, "batch_rows": 700}
    wanted, found = (
        fl.trees.train({"device": device}, data, evals={"all": data.take(2000)}, **options)
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(predicted(found, data), predicted(wanted, data), atol=0.05)


@pytest.mark.parametrize("rows", [fl.source, sparse_rows])
def test_the_pages_of_external_memory_lie_in_scratch(table, tmp_path, rows):
    options = {"external_memory": True, "scratch": tmp_path, "batch_rows": 700, "device": "cuda"}
    built = fl.trees.matrix(rows(table), label="y", **options)
    booster = xgboost.train({"device": "cuda"}, built, 2)
    assert booster.num_boosted_rounds() == 2
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) > ROWS


def test_a_checkpoint_from_the_gpu_goes_on_there_and_predicts_anywhere(table, tmp_path):
    data, options = fl.source(table), {"label": "y", "device": "cuda"}
    whole = fl.trees.train({}, data, rounds=6, **options)
    first = fl.trees.train({}, data, rounds=3, checkpoint=tmp_path / "model.json", **options)
    loaded = fl.trees.Model.load(tmp_path / "model.json")
    np.testing.assert_allclose(predicted(loaded, data), predicted(first, data), atol=1e-6)
    continued = fl.trees.train({}, data, rounds=3, start_from=loaded, **options)
    np.testing.assert_allclose(predicted(continued, data), predicted(whole, data), atol=1e-4)
