"""Positions in rows, a batch size that changes, and finding what a step was made of."""

import json
from itertools import islice

import pytest
from data import KINDS, by_bytes, documents, ids, ids_of, numbers, small, stored

import feedline as fl


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["dicts", "jsonl"])
def test_the_batch_size_may_change_within_a_loop(kind, workers, tmp_path):
    pipeline = stored(kind, documents(100), tmp_path).shuffle(16)
    ranks = [fl.Loader(pipeline, 1, rank=r, world_size=2, workers=workers) for r in range(2)]
    wanted, sizes = ids(pipeline), []
    for batches in zip(*ranks, strict=True):
        done = 2 * sum(sizes)
        assert sorted(ids_of(batches)) == sorted(wanted[done : done + 2 * ranks[0].batch_size])
        sizes.append(len(batches[0]["id"]))
        for loader in ranks:
            loader.batch_size = min(2 * loader.batch_size, 16)
    assert sizes == [1, 2, 4, 8, 16, 16, 3]
    assert (ranks[0].epoch, ranks[0].row, ranks[0].stats().rows) == (1, 0, 100)
    with pytest.raises(fl.ArgumentError, match="at least 1, but it is 0"):
        ranks[0].batch_size = 0


def test_with_lanes_it_may_change_while_each_rank_keeps_its_lanes():
    pipeline = numbers(500).shuffle().repeat()
    wanted = ids_of(islice(fl.Loader(pipeline, 1, lanes=4), 12))
    ranks = [fl.Loader(pipeline, 2, rank=rank, world_size=2, lanes=4) for rank in range(2)]
    seen = ids_of(next(iter(loader)) for loader in ranks)
    for loader in ranks:
        with pytest.raises(fl.ArgumentError, match="a multiple of lanes=4"):
            loader.batch_size = 1
        loader.batch_size = 4
    assert sorted(seen + ids_of(next(iter(loader)) for loader in ranks)) == sorted(wanted)


@pytest.mark.parametrize("kind", ["dicts", "jsonl"])
def test_a_row_stays_where_it_is_when_the_batch_size_changes(kind, tmp_path):
    pipeline = stored(kind, documents(60), tmp_path, shards=[1]).shuffle(16)
    loader, wanted = fl.Loader(pipeline, 3), ids(pipeline)
    list(islice(loader, 5))
    assert loader.row == 15
    loader.batch_size = 4
    assert [origin.row for (origin,) in loader.origin(row=7)] == wanted[7:11]
    loader.seek(row=41)
    assert ids_of(loader) == wanted[41:]
    with pytest.raises(fl.ArgumentError, match="row is 60, but the epoch ends before that"):
        loader.seek(row=60)
    for arguments in ({}, {"step": 1, "row": 1}):
        with pytest.raises(fl.ArgumentError, match="either step or row"):
            loader.origin(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("after", [lambda mix: mix, lambda mix: mix.shuffle(7)])
def test_origins_reach_back_to_the_resume_that_changed_the_mix(after, lanes):
    seen, loader = [], None
    for weights in ([1, 1], [1, 3], [1, 3], [1, 3]):
        mix = fl.sample([numbers(99), numbers(99, 100)], weights, until="never")
        earlier, loader = loader, fl.Loader(small(after(mix)), 2, lanes=lanes)
        if earlier:
            loader.load_state_dict(json.loads(json.dumps(earlier.state_dict())))
        seen += islice(loader, 5)
    loader.seek(30)
    for step in range(5, 20):
        assert [origin.row for (origin,) in loader.origin(step)] == list(seen[step]["id"] % 100)
    with pytest.raises(fl.ArgumentError, match="before the resume that changed the mix"):
        loader.origin(4)


def shares(pipeline, step, batch_size, **options):
    options |= {"world_size": 3, "workers": 0}
    ranks = [fl.Loader(pipeline, batch_size, rank=rank, **options) for rank in range(3)]
    return ranks, [next(islice(loader, step, None)) for loader in ranks]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lanes"), [*((kind, 1) for kind in KINDS), ("jsonl", 3)])
def test_one_call_gives_the_text_behind_every_ranks_packed_batch(kind, lanes, tmp_path):
    sources = [stored(kind, documents(400, n), tmp_path / str(n)).shuffle(20) for n in (0, 500)]
    mix = fl.sample(
        [each.tokenize("bytes") for each in sources], [1, 2], until="never", unit="tokens"
    )
    ranks, batches = shares(by_bytes(mix.pack(24)), 4, 2, lanes=lanes)
    found = ranks[1].source_rows(4)
    assert found == ranks[0].source_rows(row=24)
    for rank, batch in enumerate(batches):
        origins = ranks[rank].origin(4)
        for row, tokens in enumerate(batch["input_ids"]):
            own = [each for each in found if (each.rank, each.batch_row) == (rank, row)]
            assert [each.origin for each in own] == origins[row]
            text = "".join(each.values["text"] + chr(256) for each in own)
            assert "".join(map(chr, tokens)) in text


def test_source_rows_are_from_before_all_steps_in_a_short_step_and_in_groups():
    changed = numbers(16, text="x").shuffle().map(lambda row: {"id": row["id"] + 100, "n": 1})
    for pipeline, step, size in (
        (changed, 2, 2),
        (changed.batch_by_length("n", max_total=2), 1, None),
    ):
        ranks, batches = shares(pipeline, step, size)
        ranks[0].set_epoch(0)
        found = [(row.rank, row.batch_row, row.values) for row in ranks[0].source_rows(step)]
        assert found == [
            (rank, row, {"id": n - 100, "text": "x"})
            for rank, batch in enumerate(batches)
            for row, n in enumerate(batch["id"])
        ]


@pytest.mark.slow
def test_after_a_change_other_ranks_lanes_need_their_states():
    def ranks(weights):
        mix = fl.sample([numbers(99), numbers(99, 100)], weights, until="never")
        return [fl.Loader(mix, 2, rank=rank, world_size=2, lanes=2) for rank in range(2)]

    def run(loaders, before):
        for loader in loaders if before else ():
            loader.load_state_dict([each.state_dict() for each in before])
        return [list(islice(loader, 4)) for loader in loaders]

    first, second, alone = ranks([1, 1]), ranks([1, 3]), ranks([1, 3])[0]
    run(first, None)
    batches = [steps[2] for steps in run(second, first)]
    alone.load_state_dict(second[0].state_dict())
    with pytest.raises(fl.ArgumentError, match="Load the list of all ranks' states"):
        alone.source_rows(6)
    alone.load_state_dict([each.state_dict() for each in second])
    assert [row.values["id"] for row in alone.source_rows(6)] == ids_of(batches)
