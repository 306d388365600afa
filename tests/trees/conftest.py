import numpy as np
import pyarrow as pa
import pytest
import xgboost
from table_fixtures import houses, stored  # noqa: F401
from threadpoolctl import threadpool_limits

import feedline as fl


@pytest.fixture(scope="session")
def searches():
    """Makes a table of queries with 1 to 19 rows each, grouped, whose ids descend."""

    def make(queries, seed=0):
        rng = np.random.default_rng(seed)
        query = np.repeat(np.arange(queries)[::-1], rng.integers(1, 20, queries))
        match, noise = rng.normal(size=(2, len(query)))
        grade = np.clip(np.round(match + noise / 2 + 1), 0, 4)
        return pa.table({"query": query, "match": match, "noise": noise, "grade": grade})

    return make


@pytest.fixture(scope="session")
def plain():
    """Plain XGBoost's matrix of a table in memory, by way of pandas."""

    def make(table, label, **options):
        frame = table.to_pandas()
        labels = frame.pop(label)
        text = [name for name in frame if frame[name].dtype.kind not in "biuf"]
        frame = frame.astype(dict.fromkeys(text, "category"))
        return xgboost.QuantileDMatrix(frame, labels, enable_categorical=True, **options)

    return make


@pytest.fixture(scope="session")
def predictions():
    def predict(pipeline, model):
        rows = pipeline.map_batches(model, rowwise=True).select("prediction").rows()
        return np.array([row["prediction"] for row in rows])

    return predict


@pytest.fixture(scope="session")
def lambdarank(samples):
    """The public ranking set as pipelines, and the NDCG history that plain XGBoost gets on it."""
    from sklearn.datasets import load_svmlight_file

    paths = [samples / "ltr-lambdarank" / name for name in ("rank.train", "rank.test")]
    matrices = []
    for path in paths:
        features, labels = load_svmlight_file(str(path), n_features=301, zero_based=True)
        sizes, ref = np.loadtxt(f"{path}.query", int), next(iter(matrices), None)
        matrices.append(xgboost.QuantileDMatrix(features, labels, group=sizes, ref=ref))
    params, history = {"objective": "rank:ndcg", "eval_metric": "ndcg", "nthread": 1}, {}
    evals = [(matrices[1], "test")]
    xgboost.train(params, matrices[0], 20, evals=evals, evals_result=history, verbose_eval=False)
    return *(fl.read(path, format="libsvm") for path in paths), params, history["test"]["ndcg"]


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """OpenMP's threads spin while they wait, which is slow where other tests run as well.

    XGBoost does not put OpenMP's thread count back, and torch shares it.
    """
    with threadpool_limits(1, "openmp"), xgboost.config_context(nthread=1):
        yield
