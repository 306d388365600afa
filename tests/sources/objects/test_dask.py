# ruff: noqa: F811
"""Dask's frames, which stand here for all that come in partitions, and its executor."""

import os
from itertools import islice

import dask.dataframe as dd
import pandas as pd
import pytest
from clusters import dask_client  # noqa: F401
from contract import check_contract, joined, loader

import feedline as fl

ROWS = [{"n": n, "word": f"w{n}"} for n in range(18)]


def frame_of(make, partitions):
    return dd.from_map(make, range(partitions), meta={"n": "int64"})


@pytest.mark.slow
@pytest.mark.parametrize("after", [lambda rows: rows, lambda rows: rows.shuffle(5)])
def test_a_dask_frame_keeps_the_contract_with_an_empty_partition_in_it(after):
    frame = dd.from_pandas(pd.DataFrame(ROWS), npartitions=6)
    source = fl.source(frame[(frame.n < 3) | (frame.n > 6)])
    check_contract(after(source), ROWS[:3] + ROWS[7:], resumes=3)


def test_only_the_partitions_in_hand_are_computed_even_on_resuming():
    computed = []

    def make(number):
        computed.append(number)
        return pd.DataFrame({"n": range(100 * number, 100 * number + 100)})

    source = fl.source(frame_of(make, 50))
    assert not computed
    first = fl.Loader(source, 2050, workers=0)
    next(iter(first))
    assert max(computed) < 25
    computed.clear()
    resumed = fl.Loader(source, 10, workers=0)
    resumed.load_state_dict(first.state_dict())
    assert next(iter(resumed))["n"][0] == 2050
    assert computed == [20, 21]


def test_a_shuffle_draws_on_several_partitions_and_on_all_of_each():
    frame = dd.from_pandas(pd.DataFrame({"n": range(8000)}), npartitions=8)
    rows = [row["n"] for row in islice(fl.source(frame).shuffle(64).rows(), 64)]
    assert len({n // 1000 for n in rows}) == 4
    assert max(n % 1000 for n in rows) > 800


def test_a_lane_computes_only_its_own_partitions():
    computed = set()

    def make(number):
        computed.add(number)
        return pd.DataFrame({"n": [number] * 1000})

    endless = fl.source(frame_of(make, 64)).repeat()
    batches = fl.Loader(endless, 1000, rank=1, world_size=2, lanes=2, workers=0)
    assert [batch["n"][0] for batch in islice(batches, 2)] == [1, 3]
    assert {number % 2 for number in computed} == {1}


def test_a_partition_that_comes_out_in_another_order_is_refused_on_resuming():
    frame = pd.DataFrame(ROWS)
    first = loader(fl.source(dd.from_pandas(frame, npartitions=1)), 4)
    next(iter(first))
    resumed = loader(fl.source(dd.from_pandas(frame[::-1], npartitions=1, sort=False)), 4)
    resumed.load_state_dict(first.state_dict())
    with pytest.raises(fl.StateError, match="partition 0 of the Dask frame has other rows"):
        joined(resumed)


def test_columns_are_checked_and_a_named_index_is_one():
    frame = dd.from_pandas(pd.DataFrame(ROWS).set_index("n"), npartitions=2)
    assert list(fl.source(frame).rows()) == ROWS
    assert next(fl.source(frame, columns=["n"]).rows()) == {"n": 0}
    with pytest.raises(fl.ArgumentError, match="Did you mean 'word'"):
        fl.source(frame, columns=["words"])


def test_a_partition_that_fails_is_named():
    source = fl.source(frame_of(lambda number: pd.DataFrame({"n": [1 // (number - 2)]}), 4))
    with pytest.raises(fl.DataError, match=r"partition 2 .*ZeroDivisionError"):
        list(source.rows())


def test_a_frame_is_cached_only_under_a_key(tmp_path):
    source = fl.source(dd.from_pandas(pd.DataFrame(ROWS), npartitions=2))
    with pytest.raises(fl.ArgumentError, match="known to its engine alone"):
        source.cache(tmp_path)
    assert list(source.cache(tmp_path, key="v1").rows()) == ROWS


@pytest.mark.slow
@pytest.mark.parametrize("pure", [False, True])
def test_dasks_executor_gives_the_stream_that_threads_give(dask_client, tmp_path, pure):
    documents = (
        fl.source(ROWS).shuffle().map(lambda row, rng: {"text": str(rng.random())}, rng=True)
    )
    packed = documents.tokenize("bytes").pack(16)
    expected = list(packed.rows())
    with dask_client.get_executor(pure=pure) as executor:
        assert list(packed.rows(executor=executor)) == expected
        assert packed.count(executor=executor) == len(expected)
        assert list(packed.cache(tmp_path / "cache", executor=executor).rows()) == expected
        pids = packed.map(lambda row: {"pid": os.getpid()})
        files = pids.write_parquet(tmp_path / "out", executor=executor)
    assert os.getpid() not in {row["pid"] for row in fl.read(files).rows()}
