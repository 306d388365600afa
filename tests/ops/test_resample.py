import json
from collections import Counter
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import check_contract, job
from data import by_bytes, ids, ids_of, small, stored, untidy

import feedline as fl

ROWS = [
    row | {"kind": "abc"[min(row["id"] // 5, 2)], "w": [0, 0.5, 1, 6.25][row["id"] % 4]}
    for row in untidy(45)
]
WAYS = {
    "weights": {"weights": "w"},
    "balance": {"balance": "kind", "window": 8},
    "both, in passes": {"weights": "w", "balance": "kind", "passes": 2, "rows": 30, "window": 8},
    "stated totals": {"balance": "kind", "totals": {"a": 5, "b": 5, "c": 35}, "window": 8},
}


def long_tail(classes, most):
    return np.repeat(np.arange(classes), np.maximum(1, most // np.arange(1, classes + 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "order"), [("dicts", small), ("jsonl", by_bytes), ("parquet", by_bytes)]
)
@pytest.mark.parametrize("way", WAYS)
def test_it_keeps_the_contract(way, kind, order, tmp_path):
    drawn = order(stored(kind, ROWS, tmp_path)).resample(**WAYS[way])
    check_contract(drawn.map(lambda row, rng: row | {"r": rng.random()}, rng=True), resumes=4)


def test_each_row_comes_as_often_as_its_weight_says_in_an_epoch_of_exact_length():
    weights = np.random.default_rng(0).lognormal(0, 2, 300) * (np.arange(300) % 7 > 0)
    due = 300 * weights / weights.sum()
    drawn = fl.source({"id": np.arange(300), "w": weights}).resample(weights="w")
    counts = np.array([np.bincount(ids(drawn, seed), minlength=300) for seed in range(100)])
    assert len(fl.Loader(drawn, 10)) == 30
    assert (counts.sum(axis=1) == 300).all()
    assert np.abs(counts - due).max() < 2
    assert np.abs(counts.mean(axis=0) - due).max() < 0.25
    assert not counts[:, ::7].any()


def test_equal_weights_give_each_row_once():
    drawn = fl.source({"id": np.arange(999), "w": np.full(999, 0.1)}).resample(weights="w")
    assert sorted(ids(drawn)) == list(range(999))


@pytest.mark.parametrize("sort", [True, False])
def test_a_thousand_classes_get_equal_shares_all_through_the_epoch(sort, tmp_path):
    labels = long_tail(1000, 8000)
    labels = labels if sort else np.random.default_rng(0).permutation(labels)
    table = pa.table({"id": np.arange(len(labels)), "label": [f"n{n}" for n in labels]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=5000)
    drawn = fl.read(tmp_path / "a.parquet").resample(balance="label")
    got = labels[ids_of(fl.Loader(drawn, 4096))]
    counts, share = np.bincount(got), len(labels) / 1000
    assert len(got) == len(labels)
    assert np.abs(counts - share).max() < (2 if sort else 4 * share**0.5)
    assert min(len(set(batch)) for batch in got[:51200].reshape(-1, 256)) > 205


def test_each_copy_has_random_numbers_of_its_own_and_work_is_done_on_one_rank():
    calls = []

    def noise(row, rng):
        calls.append(row["id"])
        return {"noise": rng.random()}

    drawn = fl.source(ROWS).map(noise, rng=True, writes="noise").resample(balance="kind")
    assert not calls
    batches = [list(fl.Loader(drawn, 5, rank=r, world_size=3, collate=list)) for r in range(3)]
    rows = [row for rank in batches for batch in rank for row in batch]
    assert len({row["id"] for row in rows}) < len({row["noise"] for row in rows}) == 45
    assert len(calls) == 45


def test_a_rank_reads_the_other_columns_of_its_own_rows_only(tmp_path):
    draw = np.random.default_rng(0)
    table = pa.table({"w": draw.random(4000), "data": [draw.bytes(2000) for _ in range(4000)]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=25, write_statistics=False)
    drawn = by_bytes(fl.read(tmp_path / "a.parquet"), strata=64).resample(weights="w")
    loader = fl.Loader(drawn, 50, rank=1, world_size=4)
    assert len(list(loader)) == 20
    assert loader.stats().bytes_read < 0.35 * table.nbytes


def test_copies_stay_in_one_part_of_a_split():
    parts = fl.source(ROWS).resample(balance="kind").split([0.5, 0.5])
    one, other = ({n for seed in range(3) for n in ids(part, seed)} for part in parts)
    assert one
    assert other
    assert not one & other


def test_equal_values_are_one_class_whatever_their_type():
    labels = [1, 1.0, np.int8(1), np.array(1), "1", "1", "1", "1", 2]
    drawn = fl.source([{"id": n, "label": v} for n, v in enumerate(labels)])
    counts = Counter(n // 4 for n in ids(drawn.resample(balance="label", rows=30)))
    assert counts == {0: 10, 1: 10, 2: 10}


@pytest.mark.parametrize(
    ("argument", "cell"),
    [
        *(("weights", cell) for cell in (None, -1, float("nan"), float("inf"), "2", [1])),
        *(("balance", cell) for cell in (None, "", float("nan"), pd.NA, [1, 2])),
    ],
)
def test_a_bad_cell_is_named_or_skipped(argument, cell):
    rows = fl.source([{"id": 0, "v": 1}, {"id": 1, "v": cell}, {"id": 2, "v": 1}])
    with pytest.raises(fl.DataError, match=r"resample: .*row 1.*column 'v' must hold"):
        rows.resample(**{argument: "v"})
    loader = fl.Loader(rows.resample(**{argument: "v"}, on_error="skip"), 2)
    assert (len(loader), sorted(ids_of(loader)), loader.stats().skipped) == (1, [0, 2], 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs the name of a column"),
        ({"weights": [1, 2]}, "a column name must be a string"),
        ({"balance": "knd"}, "Did you mean 'kind'"),
        ({"balance": "kind", "totals": 3}, "a dict from class to number"),
        ({"weights": "w", "totals": -1}, "at least 0"),
        ({"weights": "w", "passes": 0}, "passes must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.source(ROWS).select("id", "kind", "w").resample(**arguments)


def test_data_that_cannot_be_drawn_from_is_refused():
    with pytest.raises(fl.DataError, match="sum above 0"):
        fl.source({"w": [0, 0]}).resample(weights="w")
    with pytest.raises(fl.ArgumentError, match="Put repeat after"):
        fl.source(ROWS).repeat().resample(weights="w")
    with pytest.raises(fl.DataError, match="the class 'c' has no total"):
        ids(fl.source(ROWS).resample(balance="kind", totals={"a": 5, "b": 5}))


def test_the_length_is_promised_only_where_every_pass_has_the_same_rows():
    rows, limit = fl.source(ROWS), [45]
    for unsteady in (
        rows.shuffle().take(20),
        rows.filter(lambda _, rng: rng.random() < 0.5, rng=True),
    ):
        with pytest.raises(fl.LengthError):
            len(fl.Loader(unsteady.resample(weights="w"), 1))
    drawn = rows.filter(lambda row: row["id"] < limit[0]).resample(weights="w")
    assert len(fl.Loader(drawn, 1)) == 45
    limit[0] = 20
    with pytest.raises(fl.DataError, match="its input is not what it was"):
        ids(drawn)


def test_a_state_does_not_fit_other_weights():
    first, other = (
        fl.Loader(fl.source(ROWS).map(lambda r, p=p: {"w": r["w"] ** p}).resample(weights="w"), 4)
        for p in (1, 2)
    )
    next(iter(first))
    with pytest.raises(fl.StateError, match="resample"):
        other.load_state_dict(json.loads(json.dumps(first.state_dict())))


def test_copies_that_crowd_a_window_get_a_warning_whose_advice_spreads_them():
    rows = fl.source({"id": np.arange(2000), "label": np.arange(2000) >= 1990})
    with pytest.warns(fl.FeedlineWarning, match="up to 100 times.*passes=7"):
        rows.resample(balance="label", window=200)
    rare = np.array(ids(rows.resample(balance="label", window=200, passes=7))) >= 1990
    assert all(0.2 < part.mean() < 0.8 for part in np.array_split(rare, 5))


@pytest.mark.slow
def test_lanes_draw_by_the_same_weights():
    drawn = fl.source(ROWS).resample(balance="kind").repeat()
    assert job(drawn, 4, 2, 6, 5)[0] == job(drawn, 4, 4, 3, 5)[0]
    batches = islice(fl.Loader(drawn.select("kind"), 100, lanes=4), 12)
    counts = Counter(kind for batch in batches for kind in batch["kind"])
    assert all(340 < counts[kind] < 460 for kind in "abc")


@pytest.mark.parametrize(
    "cells",
    [np.zeros((9, 1)), [np.zeros(n + 1) for n in range(9)], [[0] for _ in range(9)]],
    ids=["one array", "arrays", "lists"],
)
def test_a_change_in_place_reaches_no_other_copy(cells):
    def raised(row):
        row["x"][0] += 1
        return {"x": row["x"][0]}

    drawn = fl.source({"rare": np.arange(9) < 1, "x": cells}).resample(balance="rare")
    assert [row["x"] for row in drawn.map(raised).rows(workers=0)] == [1] * 9


def test_random_steps_that_cannot_wait_for_the_copies_get_a_warning():
    def noise(row, rng):
        return row | {"noise": rng.random()}

    for options in ({}, {"writes": "noise", "on_error": "skip"}):
        with pytest.warns(fl.FeedlineWarning, match=r"map\(noise\).*put resample first"):
            fl.source(ROWS).map(noise, rng=True, **options).resample(balance="kind")


@pytest.mark.parametrize("total", [10, 10_000])
def test_totals_that_are_far_off_get_a_warning(total):
    drawn = fl.source(ROWS).resample(weights="id", totals=total)
    with pytest.warns(fl.FeedlineWarning, match="not about 45. totals must say"):
        ids(drawn)
