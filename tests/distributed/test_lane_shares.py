"""Under `by_bytes`, each lane has its share of every source, and each rank its share of lanes."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from contract import TINY, cut_by, job, joined, loader
from data import KINDS, by_bytes, documents, ids_of, numbers, stored

import feedline as fl
from feedline.distributed.ranks import RankSlice, listed_lanes
from feedline.order.indices import inverse

UNTIL = ("shortest", "longest", "once", "never")


def by_lane(pipeline, lanes, turns, **options):
    """The ids that each lane gives."""
    with fl.Loader(pipeline, lanes, lanes=lanes, workers=0, **options) as each:
        return np.array(ids_of(islice(each, turns))).reshape(turns, lanes).T


def check_lanes(pipeline, lanes):
    """One stream however blocks are cut, through resumes on other world sizes."""
    one = loader(pipeline, 1, lanes=lanes)
    rows, states = zip(*((batch[0], one.state_dict()) for batch in islice(one, 48)), strict=True)
    with cut_by(TINY), loader(pipeline, 6, lanes=lanes, workers=2, memory=1000) as spilling:
        assert joined(islice(spilling, 4)) == list(rows[:24])
    saved, done = None, 0
    for world_size, batch_size in ((2, 3), (3, 1), (5, 2), (1, 5)):
        steps, saved = job(pipeline, lanes, world_size, batch_size, 2, saved)
        for step in steps:
            assert step == sorted(rows[done : (done := done + world_size * batch_size)])
        assert {key: value for state in saved for key, value in state.items()} == states[done - 1]
    return rows


def test_a_rank_runs_its_share_of_the_lanes_wherever_a_step_starts():
    draw = random.Random(0).randint
    cases = [(256, 248, 1), (256, 248, 8), (256, 8, 4), (8, 64, 3), (4096, 1000, 3)]
    for lanes, ranks, size in cases + [(draw(2, 70), draw(1, 40), draw(1, 9)) for _ in range(150)]:
        slots = 1 + inverse(listed_lanes(lanes, ranks * size)).astype(np.uint16)
        starts = np.arange(0, lanes, 1 + lanes // 100)
        steps = (starts[:, None] + np.arange(ranks * size)) % lanes
        for rank in {0, draw(0, ranks - 1), ranks - 1}:
            mine = RankSlice(size, rank, ranks, "keep", by_range=True)
            own, even = mine.lanes(lanes), not lanes % ranks or not ranks % lanes
            assert set(steps.flat[mine.of_whole(slots[steps])]) <= set(own)
            assert len(own) <= -(-lanes // ranks) + (not even)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gzip", "parquet"])
def test_any_chain_of_world_sizes_gives_one_stream(kind, tmp_path):
    source = stored(kind, documents(96), tmp_path).shuffle(8)
    mix = fl.sample([source, fl.source(documents(4, 500))], [3, 1], until="never")
    check_lanes(by_bytes(mix.tokenize("bytes").pack(7)), 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS[1:], "generator", "cache"])
@pytest.mark.parametrize(("rows", "lanes"), [(30, 7), (3, 4)])
@pytest.mark.parametrize("shuffled", [False, True])
def test_the_lanes_hold_each_row_of_a_pass_once(kind, rows, lanes, shuffled, tmp_path):
    if kind == "generator":
        source = fl.source(lambda: iter(documents(rows)))
    elif kind == "cache":
        source = fl.source(documents(rows)).cache(tmp_path)
    else:
        source = stored(kind, documents(rows), tmp_path)
    marked = fl.concat([source.shuffle() if shuffled else source, numbers(lanes, -lanes)])
    passes = [[], []]
    for ids in by_lane(by_bytes(marked.select("id").repeat()), lanes, 24 if rows > lanes else 8):
        for ours, part in zip(passes, np.split(ids, np.flatnonzero(ids < 0) + 1), strict=False):
            ours += part[:-1].tolist()
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(rows))
    assert passes[0] != passes[1] or rows < lanes


@pytest.mark.slow
def test_fifteen_compressed_files_on_eight_lanes_give_each_rank_about_an_eighth(tmp_path):
    pipeline = stored("gzip", documents(15_000, 10**5), tmp_path, [1] * 15).shuffle(100).repeat()
    for rank in range(8):
        with fl.Loader(pipeline, 375, lanes=8, rank=rank, world_size=8, workers=0) as each:
            assert len(list(islice(each, 100))) == 100
            passes = each.stats().bytes_read / sum(p.stat().st_size for p in tmp_path.iterdir())
        assert passes < 1.5 * 20 / 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gzip", "jsonl", "parquet"])
def test_an_epoch_of_rows_covers_files_of_very_different_sizes(kind, tmp_path):
    draw = random.Random(0)
    rows = [{"id": n, "text": draw.randbytes(40).hex()} for n in range(10**4, 10**4 + 5200 * 2)]
    source = stored(kind, rows, tmp_path, [10] * 4 + [1] * 12)
    seen = by_lane(source.shuffle(50).repeat(), 16, len(rows) // 16)
    assert len(np.unique(seen)) >= 0.95 * len(rows)


def test_a_lane_fetches_only_its_own_rows_and_they_are_drawn_from_all():
    fetched = []
    source = numbers(800).map(lambda row: fetched.append(row["id"]) or row)
    pipeline = source.filter(lambda row: True).shuffle().repeat()
    batch = next(iter(fl.Loader(pipeline, 50, lanes=8, rank=3, world_size=8, workers=0)))
    assert len(fetched) == 100
    assert len(set(batch["id"] // 100)) >= 7


@pytest.mark.slow
@pytest.mark.parametrize("until", UNTIL)
def test_a_mix_goes_on_past_empty_passes(until):
    rare = numbers(40, 100).filter(lambda row: row["id"] in (103, 131))
    mix = fl.sample([numbers(50).shuffle(), rare, numbers(2, 200)], [4, 1, 1], until=until)
    rows = check_lanes(by_bytes(mix if until == "never" else mix.repeat()), 5)
    assert all(any(f"'{n}'" in row for row in rows) for n in (103, 131, 200, 201))


def test_a_repeat_goes_on_past_empty_passes(tmp_path):
    source = stored("jsonl", documents(30), tmp_path).filter(lambda row: row["id"] < 8)
    check_lanes(by_bytes(fl.concat([source, numbers(1, 100)]).repeat(2).repeat()), 4)


@pytest.mark.parametrize("kind", ["dicts", "jsonl", "parquet"])
def test_a_hundred_rows_feed_256_lanes(kind, tmp_path):
    pipeline = stored(kind, documents(100), tmp_path).shuffle().repeat()
    for rank in (0, 255):
        with fl.Loader(pipeline, 4, lanes=256, rank=rank, world_size=256, workers=0) as each:
            assert len(set(ids_of(islice(each, 3)))) > 6


@pytest.mark.parametrize("until", [None, *UNTIL])
def test_a_pipeline_without_rows_is_still_an_error(until):
    nothing = numbers(20).filter(lambda row: False)
    mix = fl.round_robin([numbers(20), nothing], until=until) if until else nothing
    with pytest.raises(fl.DataError, match="has no rows"):
        next(iter(fl.Loader(mix if until == "never" else mix.repeat(), 4, lanes=4, workers=0)))


def test_a_pipeline_that_has_rows_only_when_undivided_is_an_error():
    def full_runs(batch):
        return {"id": batch["id"][: 4 * (len(batch["id"]) == 4)]}

    pipeline = numbers(4).map_batches(full_runs, batch_rows=4).repeat()
    with pytest.raises(fl.DataError, match="Use fewer lanes"):
        next(iter(fl.Loader(pipeline, 2, lanes=2, workers=0)))


def two_sources(weights):
    return fl.sample([numbers(10**4), numbers(10**4, 10**4)], weights, until="never")


def test_new_weights_arrive_within_a_step_and_lose_no_row():
    def ranks(weights, states=None):
        both = [
            fl.Loader(two_sources(weights), 16, lanes=8, rank=rank, world_size=2, workers=0)
            for rank in range(2)
        ]
        for each in both if states else ():
            each.load_state_dict(states)
        return both

    old = ranks([1, 1])
    seen = [n for each in old for n in ids_of(islice(each, 3))]
    new = ranks([0, 1], [each.state_dict() for each in old])
    steps = [[n for each in new for n in ids_of(islice(each, 1))] for _ in range(3)]
    assert sum(n < 10**4 for n in steps[0]) <= 8
    assert min(steps[1] + steps[2]) >= 10**4
    back = ranks([1, 0], [each.state_dict() for each in new])
    seen += [n for step in steps for n in step] + [n for e in back for n in ids_of(islice(e, 3))]
    assert len(set(seen)) == len(seen)
    assert all(n % 1250 == 0 or n - 1 in seen for n in seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    "after",
    [lambda mix: mix, lambda mix: mix.tokenize("bytes").pack(5), lambda mix: mix.shuffle(7)],
)
@pytest.mark.parametrize("until", UNTIL)
def test_new_weights_give_the_same_rows_from_any_later_state(after, until):
    def build(weights):
        sources = [fl.source(documents(50)).shuffle(), fl.source(documents(30, 100))]
        mix = fl.sample(sources, weights, until=until)
        return by_bytes(after(mix if until == "never" else mix.repeat()))

    _, saved = job(build([9, 1]), 4, 2, 3, 3)
    one = loader(build([1, 3]), 1, lanes=4)
    one.load_state_dict(saved)
    states = [one.state_dict()]
    rows = [states.append(one.state_dict()) or batch[0] for batch in islice(one, 36)]
    for done in (0, 1, 4, 18):
        steps, _ = job(build([1, 3]), 4, 2, 3, 3, [json.loads(json.dumps(states[done]))])
        assert steps == [sorted(rows[at : at + 6]) for at in range(done, done + 18, 6)]


def test_lanes_take_the_turns_of_a_round_robin_apart():
    mix = fl.round_robin([numbers(400, 1000 * n) for n in range(4)], until="never")
    sources = by_lane(mix, 16, 12) // 1000
    assert all(Counter(step) == dict.fromkeys(range(4), 4) for step in sources.T.tolist())
    assert (np.diff(sources) % 4 == 1).all()


@pytest.mark.slow
def test_a_rare_source_comes_evenly_and_not_in_all_lanes_at_once():
    rare = by_lane(by_bytes(two_sources([159, 1])), 32, 160) >= 10**4
    assert set(rare.reshape(32, 16, 10).sum(axis=(0, 2))) <= {1, 2, 3}
    assert rare.sum() == 32
