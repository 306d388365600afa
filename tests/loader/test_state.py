"""What a state accepts and refuses, and what resuming costs."""

import json
import shutil
from itertools import islice, permutations

import pytest
from data import KINDS, documents, ids, ids_of, numbers, stored

import feedline as fl


def state_after(pipeline, steps, batch_size=2, **options):
    loader = fl.Loader(pipeline, batch_size, **options)
    list(islice(loader, steps))
    return loader.state_dict()


def test_moved_data_resumes_and_changed_data_is_refused_by_name(tmp_path):
    def loader(folder):
        return fl.Loader(fl.round_robin({"web": fl.read(folder).shuffle(8), "n": numbers(30)}), 2)

    stored("jsonl", documents(30), tmp_path / "old")
    first = loader(tmp_path / "old")
    batches = iter(first)
    next(batches)
    state, rest = first.state_dict(), ids_of(batches)
    moved = loader(shutil.move(tmp_path / "old", tmp_path / "new"))
    moved.load_state_dict(state)
    assert ids_of(moved) == rest

    with open(tmp_path / "new/1.jsonl", "a") as file:
        file.write('{"id": 99}\n')
    with pytest.raises(fl.StateError, match="The source 'web' has changed"):
        loader(tmp_path / "new").load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: json.dumps(state), "Expected what Loader.state_dict"),
        (lambda state: [], "Expected what Loader.state_dict"),
        (lambda state: state | {"format": 3}, "has format 3"),
        (lambda state: state | {"position": state["position"][:-3]}, "damaged"),
        (lambda state: dict(list(state.items())[:5]), "incomplete: it lacks 'earlier_rows'"),
    ],
)
def test_a_damaged_state_is_refused(change, message):
    pipeline = numbers(20).shuffle()
    with pytest.raises(fl.StateError, match=message):
        fl.Loader(pipeline, 2).load_state_dict(change(state_after(pipeline, 3)))


def test_a_seed_can_be_assigned_until_the_loader_has_begun():
    pipeline = numbers(20).shuffle()
    loader = fl.Loader(pipeline, 2)
    assert (len(loader), loader.state_dict()["seed"]) == (10, "0")
    loader.seed = 5
    assert ids_of(loader) == ids_of(fl.Loader(pipeline, 2, seed=5))
    with pytest.warns(fl.FeedlineWarning, match="keeps seed=5"):
        loader.seed = 6
    assert (loader.seed, loader.state_dict()["seed"]) == (5, "5")


def test_assigning_the_same_seed_keeps_the_order_of_a_loaded_state():
    loader = fl.Loader(numbers(20).shuffle(), 2)
    saved = fl.Loader(numbers(20).shuffle().with_order(1), 2).state_dict()
    loader.load_state_dict(saved)
    loader.seed = 0
    assert loader.state_dict() == saved


def test_another_seed_or_pipeline_is_refused_but_another_map_is_not():
    state = state_after(numbers(20).shuffle(), 3, seed=5)
    with pytest.raises(fl.StateError, match="Pass seed=5"):
        fl.Loader(numbers(20).shuffle(), 2).load_state_dict(state)
    with pytest.raises(fl.StateError, match="pipeline or its data has changed"):
        fl.Loader(numbers(20), 2, seed=5).load_state_dict(state)
    mapped = fl.Loader(numbers(20).map(dict).shuffle(), 2, seed=5)
    mapped.load_state_dict(state)
    assert len(ids_of(mapped)) == 14


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_resuming_late_costs_no_more_than_resuming_early(kind, tmp_path):
    calls = []
    source = stored(kind, documents(4000), tmp_path, shards=[1] * 2).shuffle(50)
    pipeline = source.filter(lambda _: not calls.append(1))

    def cost(steps):
        loader = fl.Loader(pipeline, 40, workers=0, memory=20_000)
        loader.load_state_dict(state_after(pipeline, steps, 40))
        calls.clear()
        next(iter(loader))
        return len(calls), loader.stats().work["read"].rows

    early, late = cost(10), cost(90)
    assert late[0] <= max(100, early[0])
    assert late[1] <= early[1] + 50


@pytest.mark.slow
def test_a_state_stays_small_whatever_the_number_of_files(tmp_path):
    source = stored("jsonl", documents(3000), tmp_path, shards=[1] * 300).shuffle(100)
    mix = fl.sample(dict.fromkeys("abc", source), [1, 2, 3], until="never")
    assert len(json.dumps(state_after(mix.tokenize("bytes").pack(64), 5))) < 4000


@pytest.mark.slow
def test_eight_ranks_of_a_counted_shuffled_pipeline_read_the_data_about_once(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for file in range(16):
        table = pa.table({"id": range(4000 * file, 4000 * file + 3777), "x": ["x" * 20] * 3777})
        pq.write_table(table, tmp_path / f"{file:02}.parquet", row_group_size=500)
    pipeline, read = fl.read(tmp_path).shuffle(5000), 0
    for rank in range(8):
        loader = fl.Loader(pipeline, 100, rank=rank, world_size=8)
        list(loader)
        read += loader.stats().work["read"].rows
    assert 1 <= read / pipeline.count() <= 1.25


def test_the_parts_of_a_split_refuse_each_others_state():
    train, test = numbers(100).split([0.5, 0.5])
    with pytest.raises(fl.StateError, match="pipeline or its data has changed"):
        fl.Loader(test, 2).load_state_dict(state_after(train, 3))
    resumed = fl.Loader(numbers(100).split([0.5, 0.5])[0], 2)
    resumed.load_state_dict(state_after(train, 3))
    assert ids_of(resumed) == ids(train)[6:]


@pytest.mark.parametrize(("before", "after"), list(permutations([["web"], ["web", "web/extra"]])))
def test_a_source_whose_name_extends_anothers_may_come_and_go(before, after):
    def mix(names):
        sources = {name: numbers(3000, 10_000 * n) for n, name in enumerate(["code", *names])}
        return fl.round_robin(sources, until="once")

    first = fl.Loader(mix(before), 2)
    seen = ids_of(islice(first, 5))
    resumed = fl.Loader(mix(after), 2)
    resumed.load_state_dict(first.state_dict())
    seen += ids_of(resumed)
    assert sorted(n for n in seen if n < 20_000) == [*range(3000), *range(10_000, 13_000)]
    assert (22_999 in seen) == ("web/extra" in after)


def digests(pipeline, rank, steps, **options):
    loader = fl.Loader(pipeline, 2, rank=rank, world_size=2, last="pad", **options)
    return [loader.digest(), *(loader.digest() for _ in islice(loader, steps))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lanes", [1, 2])
def test_ranks_that_agree_have_one_digest_which_changes_at_each_step(kind, lanes, tmp_path):
    pipeline = stored(kind, documents(60), tmp_path).shuffle(9).repeat()
    first, second = (digests(pipeline, rank, 20, lanes=lanes, workers=rank) for rank in range(2))
    assert first == second
    assert len(set(first)) == 21


@pytest.mark.parametrize("after", [lambda p: p, lambda p: p.shuffle(), lambda p: p.shuffle(8)])
def test_ranks_whose_filters_keep_other_rows_have_other_digests(after):
    first, second = (
        digests(after(numbers(60).filter(lambda row, rank=rank: row["id"] % 3 != rank)), rank, 5)
        for rank in range(2)
    )
    assert first[-1] != second[-1]


def test_ranks_that_have_come_together_again_still_have_other_digests():
    first, second = (
        digests(numbers(60).filter(lambda row, rank=rank: row["id"] != 5 + rank), rank, 15)
        for rank in range(2)
    )
    assert [a == b for a, b in zip(first, second, strict=True)] == [True] * 2 + [False] * 14


def test_a_digest_covers_the_seed_and_the_files_and_survives_a_resume(tmp_path):
    pipeline = stored("jsonl", documents(30), tmp_path / "a").shuffle()
    other = stored("jsonl", documents(31), tmp_path / "b").shuffle()
    starts = {fl.Loader(p, 2, seed=s).digest() for p in (pipeline, other) for s in (0, 1)}
    assert len(starts) == 4
    resumed = fl.Loader(pipeline, 4)
    resumed.load_state_dict(state_after(pipeline, 3, 4))
    assert resumed.digest() == digests(pipeline, 1, 3)[-1]
