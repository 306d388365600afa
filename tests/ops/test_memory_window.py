"""A window of long rows is copied into parts, which changes its memory and nothing else."""

from itertools import islice

import pytest
from contract import check_contract, cut_by, joined, loader
from data import by_bytes, documents, stored, untidy

import feedline as fl
from feedline.runtime.prefetch import TaskSizes

SMALL = TaskSizes(task_rows=4, chunk_bytes=2000, first_chunk_bytes=2000)


def long(rows):
    return [row | {"text": row["text"] + "." * 2000} for row in rows]


def run(pipeline, state=None, steps=None, **options):
    with cut_by(SMALL), loader(pipeline, 7, **options) as each:
        if state:
            each.load_state_dict(state)
        return [(batch, each.state_dict(), each.digest()) for batch in islice(each, steps)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "gzip", "parquet"])
def test_rows_states_and_digests_are_those_of_a_window_that_is_not_copied(kind, tmp_path):
    rows = stored(kind, long(untidy(330)), tmp_path / "a")
    others = stored("jsonl", long(documents(60)), tmp_path / "b").map(lambda row: row | {"b": 1})
    for pipeline in (rows, fl.sample([rows, others], [4, 1])):
        shuffled = by_bytes(pipeline.shuffle(150))
        wanted = run(shuffled, steps=50)
        rest = len(wanted) - 4
        for memory in (None, "200KB"):
            assert run(shuffled, steps=50, workers=2, memory=memory) == wanted
            assert run(shuffled, wanted[3][1], rest, workers=2, memory=memory) == wanted[4:]


@pytest.mark.slow
def test_it_keeps_the_contract_before_a_shared_step(tmp_path):
    rows = stored("parquet", long(documents(70)), tmp_path).shuffle(40)
    check_contract(by_bytes(rows.filter(lambda row: row["id"] % 5)), resumes=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "gzip"])
def test_little_more_than_one_window_is_held_while_the_next_is_read(kind, tmp_path):
    window, most = 800, 0
    rows = by_bytes(stored(kind, long(documents(4 * window)), tmp_path).shuffle(window))
    with cut_by(SMALL), fl.Loader(rows, 4, workers=1) as each:
        for _ in islice(each, 3 * window // 4):
            budget = each._context._running.queue._run.budget
            most = max(most, budget.limits.blocks - budget.spare)
    assert window * 1000 < most < 1.6 * window * 2100


def test_a_damaged_row_group_fails_at_the_same_row_with_and_without_the_copy(tmp_path):
    stored("parquet", long(documents(300)), tmp_path, shards=(1,))
    content = bytearray((tmp_path / "0.parquet").read_bytes())
    content[4:40] = b"\xff" * 36
    (tmp_path / "0.parquet").write_bytes(content)
    rows, given = by_bytes(fl.read(tmp_path).shuffle(300)), []
    for workers in (0, 2):
        given.append([])
        with cut_by(SMALL), pytest.raises(fl.DataError, match="cannot be read"):
            given[-1].extend(loader(rows, 4, workers=workers))
    assert joined(given[0]) == joined(given[1])
