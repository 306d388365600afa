"""A split or an expression filter reads the tested columns for all rows, the rest for a rank's."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from contract import check_contract
from data import as_table, by_bytes, untidy

import feedline as fl

TESTS = {
    "split": lambda rows: rows.split([0.8, 0.2])[0],
    "small part": lambda rows: rows.split([0.8, 0.2], by="id")[1],
    "filter": lambda rows: rows.filter(pc.field("n") < 50),
    "selective": lambda rows: rows.filter(pc.field("n") == 1),
}
PLACES = {
    "before": lambda rows, test, window: test(rows).shuffle(window),
    "after": lambda rows, test, window: test(rows.shuffle(window)),
}


def written(folder, table, group_rows):
    for number, start in enumerate(range(0, len(table), len(table) // 2)):
        part = table.slice(start, len(table) // 2)
        pq.write_table(part, folder / f"{number}.parquet", group_rows, compression="none")
    return fl.read(folder)


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("test", TESTS.values(), ids=TESTS)
def test_the_contract_holds(test, place, tmp_path):
    rows = [row | {"body": f"{row['id']:3000}"} for row in untidy(60)]
    source = written(tmp_path, as_table(rows), 7).rename({"body": "renamed"})
    check_contract(by_bytes(place(source, test, 9)), list(test(source).rows()), resumes=3)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    ids = np.arange(32_000)
    table = pa.table({"id": ids, "n": ids % 7 * 10 + 1, "text": [f"{n:1000}" for n in ids]})
    return written(tmp_path_factory.mktemp("documents"), table, 100)


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("test", TESTS.values(), ids=TESTS)
def test_a_rank_reads_an_eighth_and_the_tested_columns(test, place, documents):
    pipeline = by_bytes(place(documents, test, 16_000), strata=1024)
    with fl.Loader(pipeline, 128, rank=3, world_size=8) as loader:
        rows = [row for batch in loader for row in zip(batch["id"], batch["text"], strict=True)]
        assert loader.stats().work["read"].nbytes < 32e6 * 0.24
    assert rows
    assert all(number == int(text) for number, text in rows)


@pytest.mark.slow
def test_ranks_agree_with_each_other_and_with_one_that_reads_all(documents):
    pipeline = by_bytes(TESTS["selective"](documents).shuffle(500))
    alone = fl.Loader(pipeline, 32)
    ranks = [fl.Loader(pipeline, 8, rank=rank, world_size=4) for rank in range(4)]
    for _, whole, *parts in zip(range(20), alone, *ranks, strict=False):
        assert sorted(whole["id"]) == sorted(n for part in parts for n in part["id"])
    assert {rank.digest() for rank in ranks} == {alone.digest()}


def test_a_window_does_not_hold_the_rows_that_were_dropped(documents):
    pipeline = by_bytes(documents.filter(pc.field("id") * 1.0 / 100 == pc.field("id") / 100))
    with fl.Loader(pipeline.shuffle(), 4, rank=0, world_size=2, memory="16MB") as loader:
        assert sum(len(batch["id"]) for batch in loader) == 160
        assert "spill" not in loader.stats().work
