"""Training on a real Ray cluster and in a real Spark session, through the same tests."""

# ruff: noqa: F811
import os
import re
import runpy
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from clusters import ray_cluster, spark  # noqa: F401

import feedline as fl

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas"),
]
ONE_THREAD = {"nthread": 1}


@pytest.fixture(params=["ray", "spark"])
def cluster(request, own_threads):
    """The arguments for two workers."""
    started = request.getfixturevalue("ray_cluster" if request.param == "ray" else "spark")
    yield {"executor": "ray" if request.param == "ray" else started, "workers": 2}
    assert not own_threads()


@pytest.fixture
def on_ray(ray_cluster):
    """For what does not depend on who starts the workers."""
    return {"executor": "ray", "workers": 2}


def after_round(act):
    """A callback that workers can load, since they cannot import this file."""

    class AfterRound(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            act(xgboost.collective.get_rank(), model.num_boosted_rounds())

    return [AfterRound()]


def last(model, name="valid"):
    (scores,) = model.history[name].values()
    return scores[-1]


def test_two_workers_each_read_half_and_reach_the_metric_of_one(
    cluster, houses, stored, predictions, tmp_path
):
    def note(batch):
        with open(tmp_path / str(os.getpid()), "a") as log:
            log.write("." * len(batch["area"]))
        return batch

    # Sorted, so that the workers see different categories.
    table, valid = houses(20_000).sort_by("city"), stored(houses(10_000, 1))
    options = {"label": "price", "evals": {"valid": valid}, "rounds": 15}
    alone = fl.trees.train({}, fl.source(table), **options)
    data = stored(table[:3000], table[3000:]).map_batches(note, rowwise=True)
    model = fl.trees.train(ONE_THREAD, data, **options, **cluster)

    assert [path.stat().st_size for path in tmp_path.iterdir()] == [10_000, 10_000]
    assert model.categories == alone.categories
    assert last(model) == pytest.approx(last(alone), rel=0.01)
    errors = predictions(valid, model) - [row["price"] for row in valid.rows()]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(last(model))


def test_ndcg_on_the_public_set_is_within_a_percent_of_plain_xgboosts(cluster, lambdarank):
    train, test, params, expected = lambdarank

    def count_queries(guess, built):
        return "queries", 2 * (len(built.get_uint_info("group_ptr")) - 1)  # XGBoost takes the mean.

    evals = {"train": train, "test": test}
    options = {"label": "label", "group": "qid", "rounds": 20, "metric": count_queries}
    model = fl.trees.train(params, train, evals=evals, **options, **cluster)
    assert model.history["train"]["queries"][-1] == 201
    assert model.history["test"]["ndcg"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("shuffled", [False, True])
def test_every_query_is_whole_on_one_worker(on_ray, searches, stored, tmp_path, shuffled):
    table = searches(90)
    number = table["query"].to_numpy()
    table = table.set_column(0, "query", pa.array([f"query {each}" for each in number]))
    table = table.set_column(3, "grade", pa.array(number))
    assert number[len(number) // 2 - 1] == number[len(number) // 2], "no query lies on the cut"
    data = stored(table).shuffle() if shuffled else stored(table)

    def make(share):
        place = {"rank": share.rank, "world_size": share.world_size}
        built = fl.trees.matrix(data, label="grade", group="query", batch_rows=100, **place)
        groups = np.split(built.get_label(), built.get_uint_info("group_ptr")[1:-1])
        np.savez(tmp_path / str(share.rank), *groups)
        return built

    fl.trees.train({"objective": "rank:pairwise", **ONE_THREAD}, make, rounds=1, **on_ray)
    held = []
    for rank in range(2):
        with np.load(tmp_path / f"{rank}.npz") as groups:
            held.append([group.tolist() for group in groups.values()])
    expected = [[query] * size for query, size in enumerate(np.bincount(number))]
    assert sorted(held[0] + held[1]) == expected
    assert all(35 < len(groups) < 55 for groups in held)


@pytest.mark.parametrize(
    ("params", "options"),
    [
        ({}, {"weight": "w"}),
        ({"objective": "multi:softprob"}, {}),
        ({"objective": "rank:ndcg"}, {"group": "q", "weight": "w"}),
        ({}, {"external_memory": True, "features": ["c", "indices", "values"]}),
    ],
    ids=["regression", "classes", "ranking", "sparse and external"],
)
def test_a_worker_may_have_no_training_and_no_validation_rows(on_ray, params, options, tmp_path):
    rows = [
        {"c": "ab"[n % 2], "indices": [1], "values": [n], "q": n // 8, "w": 1, "y": n % 2}
        for n in range(40)
    ]
    few = fl.source([{"y": -1}] * 40 + rows).filter(lambda row: row["y"] >= 0)
    options = {"features": ["c"], "label": "y", "rounds": 3, "scratch": tmp_path} | options
    options["evals"] = {"valid": fl.source(rows[1:2])}
    model = fl.trees.train(params | ONE_THREAD, few, **options, **on_ray)
    assert not list(tmp_path.iterdir())
    alone = fl.trees.train(params, few, **options)
    assert last(model) == pytest.approx(last(alone), rel=0.01)
    first, second = (row["prediction"] for row in few.take(2).map_batches(model).rows())
    assert np.ravel(first)[-1] < np.ravel(second)[-1]


def test_each_worker_may_bring_its_own_matrix_and_the_first_an_empty_one(cluster):
    def make(share):
        x = np.linspace(0, 1, 100 * share.rank)
        names = ["x"] if share.rank else None
        return xgboost.QuantileDMatrix(x[:, None], 5 * x, feature_names=names)

    model = fl.trees.train(ONE_THREAD, make, rounds=20, **cluster)
    assert model({"x": [0.2, 0.8]})["prediction"] == pytest.approx([1, 4], abs=0.1)


def test_after_a_lost_worker_training_goes_on_from_the_last_checkpoint(cluster, houses, tmp_path):
    def die_once(rank, rounds):
        with open(tmp_path / f"rounds-{rank}", "a") as log:
            log.write(f"{rounds} ")
        if (rank, rounds) == (1, 5) and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)

    data, path = fl.source(houses(2000)), tmp_path / "run.json"
    options = {"label": "price", "evals": {"valid": data}, "rounds": 8, "checkpoint_every": 3}
    whole = fl.trees.train(ONE_THREAD, data, **options, **cluster)
    options |= {"callbacks": after_round(die_once), "checkpoint": path}
    with pytest.warns(fl.FeedlineWarning, match="was lost. Starting again from round 3"):
        model = fl.trees.train(ONE_THREAD, data, **options, **cluster)
    assert (tmp_path / "rounds-1").read_text() == "1 2 3 4 5 4 5 6 7 8 "
    assert (model.history, model.booster.get_dump()) == (whole.history, whole.booster.get_dump())
    assert fl.trees.Model.load(path).rounds == 8


def test_a_frozen_worker_is_an_error_and_no_hang(on_ray, houses, tmp_path):
    def freeze(rank, rounds):
        if rank == 0:
            (tmp_path / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)

    options = {"label": "price", "callbacks": after_round(freeze), "max_restarts": 0, "timeout": 5}
    try:
        with pytest.raises(fl.WorkerError, match="worker 0 gave no sign of life for 5 s, and max"):
            fl.trees.train(ONE_THREAD, fl.source(houses(50)), **options, **on_ray)
    finally:
        with suppress(ProcessLookupError):
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


def test_an_error_on_one_worker_reaches_the_caller_as_it_is(cluster, houses, stored, tmp_path):
    table = houses(100)
    gap = table.set_column(3, "price", pa.array([*range(99), None]))
    with pytest.raises(fl.DataError, match=r"row 99: column 'price' is the label, but is null"):
        fl.trees.train(ONE_THREAD, stored(gap), label="price", scratch=tmp_path, **cluster)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stage", ["starting", "reading"])
def test_a_worker_that_lags_behind_a_failure_leaves_no_folder(spark, houses, tmp_path, stage):
    scratch = tmp_path / "scratch"

    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def lag():
        """The first worker to come here goes on only when the run has been given up."""
        with suppress(FileExistsError):
            (tmp_path / str(os.getpid())).touch()
            (tmp_path / "lagging").mkdir()
            wait_for((tmp_path / "failed").exists)
            wait_for(lambda: not any(scratch.iterdir()))
            time.sleep(0.3)
            (tmp_path / "lagging" / str(os.getpid())).touch()

    def fail_unless_lagging(batch):
        lag()
        if not (tmp_path / "lagging" / str(os.getpid())).exists():
            (tmp_path / "failed").touch()
            raise ValueError("no such house")
        return batch

    class LagsWhenUnpickled(xgboost.callback.TrainingCallback):
        def __reduce__(self):
            return lag, ()

    data = fl.source(houses(2)).map_batches(fail_unless_lagging, rowwise=True)
    options = {"label": "price", "evals": {"valid": fl.source(houses(2))}, "scratch": scratch}
    options["callbacks"] = [LagsWhenUnpickled()] if stage == "starting" else []
    with pytest.raises(fl.DataError, match="no such house"):
        fl.trees.train(ONE_THREAD, data, executor=spark, workers=2, **options)
    pids = [int(path.name) for path in tmp_path.glob("[0-9]*")]
    assert len(pids) == 2
    wait_for(lambda: not any(map(psutil.pid_exists, pids)))
    assert not list(scratch.iterdir())


def test_a_failure_within_the_collective_keeps_its_cause(on_ray, houses):
    def make(share):
        return xgboost.QuantileDMatrix(np.ones((2, 1)), [0, 1 / share.rank])

    with pytest.raises(fl.DataError, match="the function raised ZeroDivisionError") as caught:
        fl.trees.train(ONE_THREAD, make, **on_ray)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert "On worker 0" in caught.value.__notes__[0]


def test_more_workers_than_fit_is_an_error_and_no_hang(cluster, houses):
    options = cluster | {"workers": 50, "timeout": 2}
    with pytest.raises(fl.FeedlineError, match=r"no room for 50 workers|runs 2 tasks at a time"):
        fl.trees.train({}, fl.source(houses(50)), label="price", **options)


def test_what_cannot_be_sent_is_refused(on_ray, houses, plain):
    with pytest.raises(fl.ArgumentError, match="a DMatrix cannot be shared out"):
        fl.trees.train({}, plain(houses(5), "price"), **on_ray)
    lock = threading.Lock()
    with pytest.raises(fl.WorkerError, match="cannot be sent to the workers"):
        fl.trees.train({}, lambda share: lock, **on_ray)


def test_spark_frames_are_trained_on_directly(spark, houses, capsys):
    tables = houses(20_000), houses(10_000, 1), houses(100, 2)
    train, valid = (spark.createDataFrame(table) for table in tables[:2])
    evals = {"files": fl.source(tables[2]), "valid": valid.select(*reversed(valid.columns))}
    options = {"label": "price", "rounds": 15, "evals": evals}
    model = fl.trees.train({}, train, workers=2, progress=True, **options)
    assert "15/15" in capsys.readouterr().err
    evals["valid"] = fl.source(tables[1])
    alone = fl.trees.train({}, fl.source(tables[0]), **options)
    assert (model.features, model.categories) == (alone.features, alone.categories)
    assert last(model) == pytest.approx(last(alone), rel=0.01)

    with pytest.raises(fl.DataError, match=r"evals\['v'\]: column 'age' is absent here"):
        fl.trees.train({}, train, label="price", evals={"v": valid.drop("age")})
    with pytest.raises(fl.ArgumentError, match="no column 'cost'"):
        fl.trees.train({}, train, label="cost")


def test_a_spark_frame_is_shuffled_only_if_it_must_be(spark, houses, tmp_path):
    for rows in (100, 300):
        pq.write_table(houses(rows), tmp_path / f"{rows}.parquet")
    files = spark.read.parquet(str(tmp_path))

    def held(frame):
        def most(guess, built):
            rows = np.array([built.num_row()])
            return "most", xgboost.collective.allreduce(rows, xgboost.collective.Op.MAX)[0]

        options = {"label": "price", "evals": {"all": frame}, "metric": most, "rounds": 1}
        return fl.trees.train({}, frame, workers=2, **options).history["all"]["most"][0]

    assert held(files) == 300
    assert held(files.union(files).coalesce(2)) == pytest.approx(400, abs=2)


def test_a_spark_frame_of_vectors_is_ranked_with_whole_queries(spark, searches):
    from pyspark.ml.feature import VectorAssembler

    def count_queries(guess, built):
        return "queries", 2 * (len(built.get_uint_info("group_ptr")) - 1)

    frame = spark.createDataFrame(searches(60)).repartition(3)
    frame = VectorAssembler(inputCols=["match", "noise"], outputCol="v.1").transform(frame)
    options = {"label": "grade", "group": "query", "features": ["v.1"], "metric": count_queries}
    model = fl.trees.train({}, frame, evals={"all": frame}, rounds=5, workers=2, **options)
    assert model.history["all"]["queries"][-1] == 60
    low, high = model({"v.1": [[-2, 0], [2, 0]]})["prediction"]
    assert low < high


def test_a_spark_task_may_get_no_row_of_a_frame(spark, searches):
    table = searches(1).drop_columns("noise")  # One query lies on one task.
    options = {"label": "grade", "group": "query", "rounds": 3}
    frame = spark.createDataFrame(table)
    model = fl.trees.train(ONE_THREAD, frame, **options, evals={"valid": frame}, workers=2)
    rows = fl.source(table)
    alone = fl.trees.train({}, rows, **options, evals={"valid": rows})
    assert last(model) == pytest.approx(last(alone), rel=0.01)


def test_the_example_runs_on_ray(ray_cluster, tmp_path, capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples/trees.py"))["main"](tmp_path, "ray")
    assert float(re.search(r"RMSE (\S+)", capsys.readouterr().out)[1]) < 2
