import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from contract import TINY, cut_by
from data import by_bytes, ids_of, in_order, stored, untidy

import feedline as fl

SHAPES = [[4, 6], [5, 5], [6, 4], [2, 9]]
ROWS = [row | {"shape": SHAPES[(row["id"] ** 2 % 13) % 4]} for row in untidy(70)]
SIZES = {(4, 6): 3, (5, 5): 4, (6, 4): 2, (2, 9): 5}


def groups(pipeline, state=None, limit=None, **options):
    """Each batch's ids, and the state after it."""
    loader = fl.Loader(pipeline, None, collate=lambda rows: [row["id"] for row in rows], **options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return [(batch, loader.state_dict()) for batch in islice(loader, limit)]


@pytest.mark.parametrize(
    "kind",
    [
        "dicts",
        pytest.param("jsonl", marks=pytest.mark.slow),
        pytest.param("parquet", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("options", [{}, {"window": 9}, {"window": 9, "last": "drop"}], ids=str)
def test_it_keeps_the_contract(kind, options, tmp_path):
    rows = by_bytes(stored(kind, ROWS, tmp_path), bucket_read_rows=7).shuffle(16)
    pipeline = rows.batch_by("shape", SIZES, **options)
    steps = groups(pipeline, workers=0)
    batches = [batch for batch, _ in steps]
    for batch in batches:
        (shape,) = {tuple(ROWS[n]["shape"]) for n in batch}
        assert len(batch) == SIZES[shape] or (len(batch) < SIZES[shape] and "last" not in options)
    seen = sorted(n for batch in batches for n in batch)
    assert seen == (sorted(set(seen)) if "last" in options else list(range(70)))
    with cut_by(TINY):
        assert groups(pipeline, workers=3, memory=1000) == steps
    for done, (_, state) in enumerate(steps[:-1], 1):
        assert groups(pipeline, state, workers=0) == steps[done:]
    ranks = [groups(pipeline, rank=rank, world_size=3, last="drop") for rank in range(3)]
    for step, shares in enumerate(zip(*ranks, strict=True)):
        assert sorted(batch for batch, _ in shares) == sorted(batches[3 * step : 3 * step + 3])
        assert all(state == shares[0][1] for _, state in shares)
    assert [batch for batch, _ in groups(pipeline, steps[-1][1])] != batches


def test_only_the_last_batch_of_a_bucket_is_short():
    keys = np.random.default_rng(0).zipf(1.5, 30_000) % 40
    rows = fl.source({"id": np.arange(len(keys)), "key": keys}).shuffle().batch_by("key", 32)
    steps = groups(rows)
    short = Counter(keys[batch[0]] for batch, _ in steps if len(batch) < 32)
    assert set(short.values()) == {1}
    assert max(len(json.dumps(state)) for _, state in steps) < 1500


def test_a_rare_key_waits_no_longer_than_the_window_in_an_endless_stream():
    rows = fl.source([{"id": n, "key": n == 0} for n in range(100)]).repeat()
    batches = [batch for batch, _ in groups(rows.batch_by("key", 4, window=10), limit=4)]
    assert batches == [[1, 2, 3, 4], [5, 6, 7, 8], [0], [9, 10, 11, 12]]


def test_dropped_rows_are_counted():
    rows = fl.source([{"id": n, "key": n % 2} for n in range(11)])
    loader = fl.Loader(rows.batch_by("key", 4, last="drop"), None)
    assert (len(ids_of(loader)), loader.stats().dropped) == (8, 3)


def test_dropping_every_row_gets_a_warning():
    with pytest.warns(fl.FeedlineWarning, match="no bucket got full.*all 70 rows"):
        assert not groups(fl.source(ROWS).batch_by("shape", 70, last="drop"))


def test_a_map_that_names_what_it_writes_waits_for_the_rank_s_own_rows():
    calls = []
    rows = fl.source(ROWS).map(lambda row: {"call": calls.append(row["id"])}, writes="call")
    for grouped in (rows.batch_by("shape", 4), rows.batch_by_length("id", max_total=200)):
        calls.clear()
        own = [n for batch, _ in groups(grouped, rank=0, world_size=3, last="drop") for n in batch]
        assert sorted(calls) == sorted(own)


def test_a_change_of_weights_before_it_loses_no_row_that_was_waiting():
    def mixed(weights):
        parts = [fl.source([{"id": n, "key": n % 7} for n in range(s, s + 90)]) for s in (0, 90)]
        mix = fl.sample(parts, weights, until="once")
        return in_order(mix, round_rows=10, bucket_read_rows=3).batch_by("key", 4)

    before = groups(mixed([1, 1]), limit=9)
    after = groups(mixed([1, 9]), before[-1][1])
    assert sorted(n for batch, _ in before + after for n in batch) == list(range(180))


@pytest.mark.parametrize(("cell", "message"), [(None, "is empty"), ("x", "holds 'x', but size")])
def test_a_row_without_a_bucket_is_named_or_skipped(cell, message):
    rows = fl.source([{"id": n, "key": key} for n, key in enumerate(["a", cell, "a"])])
    with pytest.raises(fl.DataError, match=f"batch_by: .*row 1.*{message}"):
        groups(rows.batch_by("key", {"a": 2}))
    assert groups(rows.batch_by("key", {"a": 2}, on_error="skip"))[0][0] == [0, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": ["shape", "id"], "size": 2}, "a column name must be a string"),
        ({"size": 0}, "size, unless"),
        ({"size": {}}, "size, unless"),
        ({"size": {"a": 0}}, r"size\['a'\]"),
        ({"size": 8, "window": 4}, "window must be an integer of at least 8"),
        ({"size": 8, "last": "pad"}, "last must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.source(ROWS).batch_by(**{"key": "shape"} | arguments)


@pytest.mark.parametrize("size", [3, 40])
def test_a_resume_with_another_size_keeps_to_it_and_loses_no_row(size):
    rows = fl.source([{"id": n, "key": n % 3} for n in range(200)]).shuffle()
    before = groups(rows.batch_by("key", 16), limit=2)
    after = groups(rows.batch_by("key", size), before[-1][1])
    assert sorted(n for batch, _ in before + after for n in batch) == list(range(200))
    assert {len(batch) for batch, _ in after[:-3]} == {size}
    for done, (_, state) in enumerate(after[:-1][:8], 1):
        assert groups(rows.batch_by("key", size), state) == after[done:]
