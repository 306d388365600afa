"""Lanes divide the shared work, and keep the stream the same on any number of ranks."""

from itertools import islice

import pytest
from contract import job, joined, loader
from data import documents, ids_of, numbers, small, stored

import feedline as fl


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dicts", "jsonl", "parquet"])
@pytest.mark.parametrize("lanes", [2, 6])
def test_any_chain_of_world_sizes_gives_one_stream(kind, lanes, tmp_path):
    source = small(stored(kind, documents(96), tmp_path, shards=[1] * 4)).shuffle(8)
    mix = fl.sample([source, fl.source(documents(30, 500))], [3, 1], until="never")
    pipeline = mix.tokenize("bytes").pack(7)
    rows = joined(islice(loader(pipeline, 1, lanes=lanes), 130))
    states, done = None, 0
    for world_size, batch_size in ((2, 3), (3, 1), (7, 2), (1, 5), (4, 2)):
        steps, states = job(pipeline, lanes, world_size, batch_size, 3, states)
        for step in steps:
            assert step == sorted(rows[done : (done := done + world_size * batch_size)])


@pytest.mark.parametrize("kind", ["dicts", "gzip", "parquet"])
@pytest.mark.parametrize("lanes", [2, 3, 8])
def test_lanes_share_out_each_pass(kind, lanes, tmp_path):
    pipeline = small(stored(kind, documents(120), tmp_path, shards=[1] * 4)).shuffle(8).repeat()
    seen = ids_of(islice(fl.Loader(pipeline, 120, lanes=lanes), 1))
    assert sorted(seen) == list(range(120))


@pytest.mark.parametrize("kind", ["gzip", "parquet"])
def test_a_rank_reads_and_runs_only_its_own_lanes(kind, tmp_path):
    source, tested = small(stored(kind, documents(1600), tmp_path, shards=[1] * 8)), []
    pipeline = source.filter(lambda row: not tested.append(row["id"])).repeat()
    one = fl.Loader(pipeline, 4, lanes=4, rank=1, world_size=4, workers=0)
    assert len(set(ids_of(islice(one, 5)))) == 20
    assert len(set(tested)) <= 400
    assert one.stats().work["read"].rows <= 400


def test_lanes_draw_their_mixes_apart():
    mix = fl.sample([small(numbers(400)), small(numbers(400, 1000))], [1, 1], until="never")
    batches = list(islice(fl.Loader(mix, 8, lanes=8, workers=0), 10))
    assert sum(len({n < 1000 for n in batch["id"]}) == 2 for batch in batches) >= 8


def test_a_state_is_keyed_by_lane_and_a_missing_lane_is_refused():
    pipeline = small(numbers(40)).shuffle().repeat()
    _, states = job(pipeline, 4, 2, 2, 3)
    lanes = [sorted(key for key in state if key.startswith("lane_")) for state in states]
    assert lanes == [["lane_0", "lane_2"], ["lane_1", "lane_3"]]
    assert all(states[0][key] == states[1][key] for key in states[0].keys() & states[1].keys())

    same_rank = loader(pipeline, 2, lanes=4, rank=1, world_size=2)
    same_rank.load_state_dict(states[1])
    assert same_rank.state_dict() == states[1]
    with pytest.raises(fl.StateError, match="needs the lanes 1, 3"):
        same_rank.load_state_dict(states[0])
    _, later = job(pipeline, 4, 2, 2, 4)
    with pytest.raises(fl.StateError, match="different steps"):
        same_rank.load_state_dict([states[0], later[1]])
    with pytest.raises(fl.StateError, match="Lane 3 of the state is damaged"):
        same_rank.load_state_dict(states[1] | {"lane_3": later[1]["lane_3"]})
    with pytest.raises(fl.StateError, match="Pass lanes=4"):
        loader(pipeline, 2, lanes=2).load_state_dict(states)


def test_new_weights_take_effect_in_every_lane_alike_on_any_world_size():
    def build(weights):
        return fl.sample(
            [small(numbers(400)), small(numbers(400, 1000))], weights, until="never"
        ).shuffle(16)

    before, states = job(build([9, 1]), 4, 2, 6, 2)
    after = [job(build([1, 9]), 4, ranks, 12 // ranks, 20, states)[0] for ranks in (1, 3, 4)]
    assert after[0] == after[1] == after[2]
    assert len(set(joined(before + after[0]))) == 12 * 22
    assert sum(len(row) == len("{'id': '1000'}") for row in joined(after[0][-10:])) > 90


def test_seek_and_epochs_of_fixed_length_work_with_lanes():
    one = fl.Loader(small(numbers(50)).shuffle().repeat(), 3, lanes=4, steps_per_epoch=5, workers=0)
    epochs = [ids_of(one) for _ in range(3)]
    one.set_epoch(1)
    one.seek(2)
    assert ids_of(one) == epochs[1][6:]


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (small(numbers(9)), "the pipeline ends"),
        (small(numbers(9)).take(5).repeat(), r"take\(5\) needs all rows"),
        (small(numbers(9)).repeat().skip(1), r"skip\(1\) needs all rows"),
        (fl.zip([small(numbers(9))]).repeat(), "zip needs all rows"),
    ],
)
def test_lanes_refuse_what_they_cannot_divide(pipeline, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.Loader(pipeline, 1, lanes=2)


def test_a_source_with_fewer_rows_than_lanes_is_an_error():
    with pytest.raises(fl.DataError, match="too few rows for lanes=4"):
        next(iter(fl.Loader(small(numbers(3)).repeat(), 4, lanes=4)))
