"""Tables into XGBoost: python benchmarks/trees.py [matrix] [external] [spark]

matrix    Parquet, 4M rows x 40 floats, to a QuantileDMatrix, beside Polars, pandas and an iterator.
external  Training on that table twice over, in a process that is killed if it passes a memory cap.
spark     Training on a Spark DataFrame with two tasks, beside xgboost.spark.

All run in the development environment, so that XGBoost imports the same libraries for each.
"""

import os
import sys
import threading
import time
from pathlib import Path

from harness import DATA, compare

FILES, FILE_ROWS, COLUMNS = 8, 500_000, 40
CAP_MB = 900
ROUNDS = 10


def make_table():
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    (folder := DATA / "trees").mkdir(parents=True, exist_ok=True)
    paths = [folder / f"part-{index}.parquet" for index in range(FILES)]
    for seed, path in enumerate(paths):
        if not path.exists():
            values = np.random.default_rng(seed).standard_normal((COLUMNS, FILE_ROWS), np.float32)
            columns = {f"f{index}": column for index, column in enumerate(values)}
            columns["y"] = values[0] * values[1] + np.abs(values[2])
            draft = path.with_suffix(".draft")
            pq.write_table(pa.table(columns), draft, row_group_size=125_000, use_dictionary=False)
            draft.rename(path)
    return paths


def feedline(paths):
    import feedline as fl

    build = fl.trees.matrix
    yield 0
    yield build(fl.read(paths), label="y").num_row()


def polars(paths):
    import polars
    import xgboost

    yield 0
    frame = polars.read_parquet(paths)
    yield xgboost.QuantileDMatrix(frame.drop("y"), frame["y"]).num_row()


def pandas(paths):
    import pandas
    import xgboost

    yield 0
    frame = pandas.read_parquet(paths)
    yield xgboost.QuantileDMatrix(frame.drop(columns="y"), frame["y"]).num_row()


def bare_iterator(paths):
    """Reads the files again for each of XGBoost's passes, and checks nothing."""
    import numpy as np
    import pyarrow.parquet as pq
    import xgboost

    class Files(xgboost.DataIter):
        batches = None

        def reset(self):
            self.batches = None

        def next(self, input_data):
            self.batches = self.batches or (
                b for p in paths for b in pq.ParquetFile(p).iter_batches()
            )
            if (batch := next(self.batches, None)) is not None:
                *features, label = (column.to_numpy() for column in batch.columns)
                input_data(data=np.stack(features).T, label=label)
            return batch is not None

    yield 0
    yield xgboost.QuantileDMatrix(Files()).num_row()


def feedline_capped(paths):
    import psutil

    import feedline as fl

    def enforce():
        while psutil.Process().memory_info().rss < CAP_MB * 1e6:
            time.sleep(0.02)
        print(f"The process passed {CAP_MB} MB.", file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=enforce, daemon=True).start()
    data, train = fl.read(paths).repeat(2), fl.trees.train
    yield 0
    train(
        {}, data, label="y", rounds=ROUNDS, external_memory=True, scratch=Path(paths[0]).parents[1]
    )
    yield data.count()


def on_spark(paths, fit):
    """The first fit, on a few rows, starts the JVM's compiler and the Python workers."""
    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    builder = SparkSession.builder.master("local[2]").config("spark.driver.host", "127.0.0.1")
    spark = builder.config("spark.ui.enabled", "false").getOrCreate()
    frame = spark.read.parquet(*paths)
    fit(frame.limit(20_000))
    rows = frame.count()
    yield 0
    fit(frame)
    yield rows
    spark.stop()


def feedline_on_spark(paths):
    import feedline as fl

    yield from on_spark(
        paths, lambda df: fl.trees.train({}, df, label="y", rounds=ROUNDS, workers=2)
    )


def xgboost_spark(paths):
    from pyspark.ml.feature import VectorAssembler
    from xgboost.spark import SparkXGBRegressor

    def fit(frame):
        names = [f"f{index}" for index in range(COLUMNS)]
        vectors = VectorAssembler(inputCols=names, outputCol="features").transform(frame)
        SparkXGBRegressor(label_col="y", n_estimators=ROUNDS, num_workers=2).fit(vectors)

    yield from on_spark(paths, fit)


def main(parts):
    paths = make_table()
    if "matrix" in parts:
        contenders = [feedline, polars, pandas, bare_iterator]
        found = compare("Parquet to a QuantileDMatrix", "rows", contenders, paths)
        ours, theirs = found["feedline"], found["polars"]
        time_ratio, memory_ratio = theirs.rate / ours.rate, ours.peak_mb / theirs.peak_mb
        print(f"\nAgainst Polars: {time_ratio:.2f} of the time, {memory_ratio:.2f} of the memory")
    if "external" in parts:
        size = 2 * FILES * FILE_ROWS * (COLUMNS + 1) * 4 / 1e6
        title = f"{ROUNDS} rounds on {size:,.0f} MB of floats, under a cap of {CAP_MB} MB"
        compare(title, "rows", [feedline_capped], paths, rounds=1)
    if "spark" in parts:
        title = f"{ROUNDS} rounds on a Spark DataFrame, two tasks"
        compare(title, "rows", [feedline_on_spark, xgboost_spark], paths[:2])


if __name__ == "__main__":
    main(sys.argv[1:] or ["matrix", "external", "spark"])
