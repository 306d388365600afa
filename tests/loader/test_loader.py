"""Ranks, the last step, epochs, and moving about in the stream."""

import copy
import logging
import pickle
from itertools import islice

import numpy as np
import psutil
import pytest
from data import documents, ids, ids_of, numbers, stored

import feedline as fl


def ranks(pipeline, batch_size, world_size, **options):
    return [
        fl.Loader(pipeline, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "steps",
    [
        lambda p: p,
        lambda p: p.filter(lambda row: row["id"] > 3),
        lambda p: p.tokenize("bytes").pack(8),
    ],
)
def test_uneven_shards_give_equal_steps(kind, steps, tmp_path):
    pipeline = steps(stored(kind, documents(14), tmp_path, shards=(3, 11)))
    first, second = (list(each) for each in ranks(pipeline, 2, 2, last="pad"))
    assert len(first) == len(second) == -(-pipeline.count() // 4)


def test_one_file_feeds_four_ranks(tmp_path):
    pipeline = stored("gzip", documents(16), tmp_path, shards=[1])
    shares = [ids_of(each) for each in ranks(pipeline, 2, 4)]
    assert shares[1] == [2, 3, 10, 11]
    assert sorted(n for share in shares for n in share) == list(range(16))


def test_padding_the_last_step_counts_each_row_once():
    loaders = ranks(numbers(11), 2, 4, last="pad")
    batches = [batch for each in loaders for batch in each]
    assert [len(batch["id"]) for batch in batches] == [2] * 8
    assert sorted(n for batch in batches for n in batch["id"][batch["valid"]]) == list(range(11))
    assert sum(each.stats().total("padded") for each in loaders) == 5


def test_keeping_the_last_step_repeats_a_row_only_for_a_rank_that_would_get_none():
    loaders = ranks(numbers(8), 2, 3)
    assert [ids_of(each) for each in loaders[:2]] == [[0, 1, 6], [2, 3, 7]]
    with pytest.warns(fl.FeedlineWarning, match="rank 2 repeats one"):
        assert ids_of(loaders[2]) == [4, 5, 6]
    assert loaders[2].stats().repeated == 1


@pytest.mark.parametrize(("rows", "steps"), [(3, 0), (4, 1), (11, 2), (12, 3)])
def test_dropping_the_last_step_is_counted(rows, steps):
    loader = fl.Loader(numbers(rows), 2, rank=1, world_size=2, last="drop")
    assert len(list(loader)) == len(loader) == steps
    assert loader.stats().dropped == rows % 4
    assert loader.epoch == 1


def test_augmentation_is_distinct_over_rows_ranks_epochs_and_repeats_yet_repeatable():
    noisy = numbers(12).map(lambda _, rng: {"x": rng.random()}, rng=True).repeat(2)

    def draws(**options):
        loaders = ranks(noisy, 3, 2, **options)
        return [x for each in loaders for _ in range(2) for batch in each for x in batch["x"]]

    assert len(set(draws())) == 48
    assert draws(workers=1) == draws(workers=3)
    assert not set(draws(seed=1)) & set(draws())


def test_a_select_changes_no_random_number():
    def draws(pipeline):
        return list(pipeline.map(lambda _, rng: {"x": rng.random()}, rng=True).rows())

    assert draws(numbers(5, other=1)) == draws(numbers(5, other=1).select("id"))


def test_each_epoch_has_a_new_order_and_ends_with_its_last_batch():
    loader = fl.Loader(numbers(20).shuffle(), 5)
    first = ids_of(islice(loader, len(loader)))
    assert loader.epoch == 1
    second = ids_of(loader)
    assert first == ids(numbers(20).shuffle()) != second
    assert sorted(second) == list(range(20))


@pytest.mark.parametrize("done", [0, 3, 4, 6, 8])
def test_a_state_from_any_moment_goes_on_as_the_unbroken_run(done):
    def batches(loader):
        while True:
            yield from (batch["id"].tolist() for batch in loader)

    unbroken, resumed = (fl.Loader(numbers(20).shuffle(), 5) for _ in range(2))
    stream = batches(unbroken)
    list(islice(stream, done))
    state = unbroken.state_dict()
    saved = copy.deepcopy(state)
    rest = list(islice(stream, 9))
    assert state == saved
    resumed.load_state_dict(state)
    resumed.set_epoch(done // 4)
    assert list(islice(batches(resumed), 9)) == rest


def test_iter_starts_nothing_and_captures_no_state():
    calls = []
    pipeline = numbers(8).map(lambda row: calls.append(1) or row)
    loader, other = fl.Loader(pipeline, 2), fl.Loader(pipeline, 2)
    iterator = iter(loader)
    other.seek(3)
    loader.load_state_dict(other.state_dict())
    assert not calls
    assert ids_of(iterator) == [6, 7]


def test_restarting_a_shuffled_epoch_again_and_again_draws_a_warning():
    loader = fl.Loader(numbers(20).shuffle(), 5)
    assert len({tuple(next(iter(loader))["id"]) for _ in range(3)}) == 1
    with pytest.warns(fl.FeedlineWarning, match="keeps being started again"):
        next(iter(loader))


def test_an_endless_stream_carries_on_with_each_iter():
    loader = fl.Loader(numbers(5).repeat(), 3)
    assert ids_of(next(iter(loader)) for _ in range(3)) == [0, 1, 2, 3, 4, 0, 1, 2, 3]
    loader.set_epoch(4)
    assert ids_of([loader.peek()]) == [4, 0, 1]


def test_epochs_of_a_fixed_length_carry_on_through_the_stream():
    loader = fl.Loader(numbers(7).filter(lambda _: True), 2, steps_per_epoch=2)
    assert len(loader) == 2
    assert [ids_of(loader) for _ in range(3)] == [[0, 1, 2, 3], [4, 5, 6, 0], [1, 2, 3, 4]]
    loader.set_epoch(1)
    assert ids_of(loader) == [4, 5, 6, 0]


def test_the_next_epoch_of_a_fixed_length_counts_from_a_loaded_state():
    first, second = (fl.Loader(numbers(999), size, steps_per_epoch=10) for size in (2, 4))
    for _ in range(3):
        list(first)
    second.load_state_dict(first.state_dict())
    next(iter(second))
    second.set_epoch(4)
    assert ids_of(second) == list(range(100, 140))


def test_starting_again_an_epoch_that_a_loaded_state_has_finished_draws_a_warning():
    first, second = (fl.Loader(numbers(4), 2) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    with pytest.warns(fl.FeedlineWarning, match="has finished epoch 0"):
        second.set_epoch(0)


def test_padding_warns_if_a_fixed_length_leaves_nothing_to_pad():
    with pytest.warns(fl.FeedlineWarning, match='last="pad" pads nothing'):
        fl.Loader(numbers(10), 4, last="pad", steps_per_epoch="count")


def test_a_length_needs_a_counted_pipeline_or_a_counting_pass():
    odd = numbers(21).filter(lambda row: row["id"] % 2)
    with pytest.raises(TypeError, match='steps_per_epoch to a number, or "count"'):
        len(fl.Loader(odd, 4))
    assert len(fl.Loader(odd, 4, steps_per_epoch="count")) == 3


def test_peek_moves_nothing():
    loader = fl.Loader(numbers(9).shuffle(), 3)
    iterator = iter(loader)
    next(iterator)
    state, ahead = loader.state_dict(), loader.peek()
    assert (loader.state_dict(), loader.stats().steps) == (state, 1)
    assert np.array_equal(next(iterator)["id"], ahead["id"])


@pytest.mark.parametrize("kind", ["jsonl", "gzip", "parquet"])
def test_origin_names_each_rows_file_and_row(kind, tmp_path):
    loader = fl.Loader(stored(kind, documents(30), tmp_path, shards=(1, 1, 1)).shuffle(8), 4)
    found = [int(file.rsplit("/")[-1][0]) * 10 + row for ((file, row),) in loader.origin(2)]
    assert found == list(loader)[2]["id"].tolist()
    with pytest.raises(fl.ArgumentError, match="the epoch ends before that"):
        loader.seek(8)


def test_origin_parses_a_file_once_however_many_rows_it_names(tmp_path):
    loader = fl.Loader(stored("jsonl", documents(100_000), tmp_path, [1]), 8, workers=0)
    loader.seek(12_000)
    before = psutil.Process().io_counters().read_chars
    assert [row.row for (row,) in loader.origin(12_000)] == list(range(96_000, 96_008))
    read = psutil.Process().io_counters().read_chars - before
    assert read < 1.5 * (tmp_path / "0.jsonl").stat().st_size


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(fl.FeedlineWarning) as caught:
        numbers(4).shuffle(42)
    assert caught[0].filename == __file__


def test_epochs_and_resumes_are_logged(caplog):
    caplog.set_level(logging.INFO, "feedline")
    list(loader := fl.Loader(numbers(4), 2))
    loader.load_state_dict(loader.state_dict())
    assert caplog.messages == ["Epoch 0 has ended.", "Resuming in epoch 1, after 0 rows."]


def test_a_packed_row_has_the_origins_of_all_its_documents():
    pipeline = fl.source([{"input_ids": [1] * n} for n in (3, 2, 6, 1)]).pack(4)
    origins = fl.Loader(pipeline, 3).origin(0)
    assert [[origin.row for origin in row] for row in origins] == [[0, 1], [1, 2], [2, 3]]


def test_a_copy_goes_on_by_itself_and_takes_no_batch_from_the_original():
    loader = fl.Loader(numbers(50).repeat(), 2)
    next(batches := iter(loader))
    assert ids_of(islice(copy.copy(loader), 2)) == ids_of(islice(batches, 2)) == [2, 3, 4, 5]


def test_a_loader_pickles_with_its_position():
    loader = fl.Loader(numbers(6).map(lambda row: row).repeat(), 2)
    next(iter(loader))
    assert ids_of(islice(pickle.loads(pickle.dumps(loader)), 2)) == [2, 3, 4, 5]


def test_a_newer_iterator_takes_over():
    loader = fl.Loader(numbers(9), 2)
    older, newer = iter(loader), iter(loader)
    next(older), next(newer)
    with pytest.raises(fl.ArgumentError, match="newer iterator"):
        next(older)


def test_deferred_work_runs_once_in_the_whole_job():
    calls = []
    costly = numbers(60).map(lambda row: calls.append(row["id"]) or row)
    for loader in ranks(fl.round_robin([costly.shuffle(16)]), 5, 3):
        list(loader)
    assert sorted(calls) == list(range(60))


def test_explain_shows_where_shared_work_ends():
    pipeline = numbers(9, text="a").tokenize("bytes").pack(4).shuffle().select("input_ids")
    lines = [line.split(None, 1) for line in pipeline.explain().splitlines()[:5]]
    assert [who for who, _ in lines] == ["shared"] * 4 + ["own"]
    assert lines[1][1] == "tokenize(bytes; back end: built in)"
