import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost

import feedline as fl

CITIES = np.array(["Oslo", "Lima", "Kyiv", "Accra", "Pune"])


@pytest.fixture(scope="session")
def houses():
    """Makes a table in which two numbers, one of them with gaps, and a category set the price."""

    def make(rows, seed=0):
        rng = np.random.default_rng(seed)
        area, age = rng.normal(size=(2, rows))
        city, unknown = rng.integers(len(CITIES), size=rows), rng.random(rows) < 0.1
        price = 3 * area + np.where(unknown, 2, -age) + 2 * (city % 3) + rng.normal(size=rows)
        age = pa.array(age, mask=unknown)
        return pa.table({"area": area, "age": age, "city": CITIES[city], "price": price})

    return make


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


@pytest.fixture
def stored(tmp_path_factory):
    """Writes each table to a Parquet file, and gives the pipeline that reads them."""

    def write(*tables):
        folder = tmp_path_factory.mktemp("tables")
        for index, table in enumerate(tables):
            pq.write_table(table, folder / f"part-{index}.parquet", row_group_size=300)
        return fl.read(folder)

    return write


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


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's threads spin while they wait, which is slow where other tests run as well."""
    with xgboost.config_context(nthread=1):
        yield
