# ruff: noqa: F811
"""Spark's frames, from a real session."""

import datetime
import pickle
from itertools import islice

import pytest
from clusters import spark  # noqa: F401
from contract import check_ranks, joined, loader, plain

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::pyspark")]


@pytest.fixture
def frame(spark):
    columns = ["id as `a.n`", "array(id, 1) as pair", "nullif(concat('w', id), 'w0') as word"]
    rows = spark.range(0, 12, numPartitions=3).where("id < 4 or id >= 8")
    return rows.selectExpr(*columns, "date'2024-01-02' as day")


ROWS = [
    {"a.n": n, "pair": [n, 1], "word": f"w{n}" if n else None, "day": datetime.date(2024, 1, 2)}
    for n in (0, 1, 2, 3, 8, 9, 10, 11)
]


def test_a_spark_frame_is_read_in_order_and_resumed_on_other_ranks(frame):
    source = fl.source(frame)
    assert list(source.rows()) == ROWS
    with loader(source, 5) as first:
        assert joined(islice(first, 1)) == list(map(plain, ROWS[:5]))
        check_ranks(source, list(map(plain, ROWS[5:])), 2, 1, state=first.state_dict())


def test_each_partition_is_a_job_of_its_own(spark, frame):
    spark.sparkContext.setJobGroup("feedline", "")
    source = fl.source(frame, columns=["a.n"])
    assert list(source.rows(workers=0)) == [{"a.n": row["a.n"]} for row in ROWS]
    tracker = spark.sparkContext.statusTracker()
    jobs = map(tracker.getJobInfo, tracker.getJobIdsForGroup("feedline"))
    assert [tracker.getStageInfo(job.stageIds[0]).numTasks for job in jobs] == [1, 1, 1]


def test_a_shuffled_frame_can_be_saved_but_not_pickled(frame, tmp_path):
    shuffled = fl.source(frame).shuffle(3)
    saved = fl.read(shuffled.write_parquet(tmp_path))
    assert sorted(saved.rows(), key=lambda row: row["a.n"]) == ROWS
    with pytest.raises(fl.ArgumentError, match="write_parquet"):
        pickle.dumps(shuffled)
