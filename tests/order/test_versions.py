"""A run has one order, which `with_order` may name anywhere in the pipeline."""

import pickle
from itertools import islice

import pytest
from data import documents, ids, ids_of, in_order, numbers, stored

import feedline as fl


def test_naming_the_order_changes_neither_the_rows_nor_the_state():
    plain = numbers(50).shuffle(9).filter(bool).filter(bool)
    for named in (
        plain.with_order(2),
        numbers(50).with_order(2).shuffle(9).filter(bool).filter(bool),
        numbers(50).shuffle(9).filter(bool).with_order(2).filter(bool),
    ):
        assert ids(named) == ids(plain)
        first, second = fl.Loader(named, 4), fl.Loader(plain, 4)
        next(iter(first)), next(iter(second))
        assert first.state_dict() == second.state_dict()


def test_the_last_word_holds_for_the_whole_pipeline():
    other = in_order(numbers(50), version=7, shuffle_key="other").shuffle()
    assert ids(other) != ids(numbers(50).shuffle())
    assert ids(other.with_order(1)) == ids(numbers(50).shuffle())


def test_pipelines_of_two_orders_cannot_be_joined():
    joined = fl.concat([in_order(numbers(5), version=7), numbers(5).with_order(1)])
    with pytest.raises(fl.ArgumentError, match="have the orders 1, 7"):
        ids(joined)


def test_a_state_of_another_order_is_refused():
    state = fl.Loader(in_order(numbers(5), version=7), 2).state_dict()
    with pytest.raises(fl.StateError, match="saved in order 7, but this pipeline has order 2"):
        fl.Loader(numbers(5), 2).load_state_dict(state)


@pytest.mark.parametrize("version", [0, 99, "1", True])
def test_an_unknown_order_is_refused(version):
    with pytest.raises(fl.ArgumentError, match="with_order takes one of 1"):
        numbers(5).with_order(version)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Just over 48 MiB, with the 64 bytes that a row counts for besides its own."""
    path = tmp_path_factory.mktemp("large") / "a.jsonl"
    path.write_text("".join(f'{{"id": {n:6}, "text": "{"x" * 4000}"}}\n' for n in range(12_500)))
    return fl.read(path).select("id")


def first_ids(pipeline, **options):
    with fl.Loader(pipeline, 40, **options) as loader:
        return ids_of(islice(loader, 3))


def test_only_large_shuffles_shuffled_concats_and_lanes_differ_from_order_1(large, tmp_path):
    small = stored("jsonl", documents(900), tmp_path)
    joined = fl.concat([small, numbers(900, 1000)])
    same = [large, large.split([0.5, 0.5])[1], large.take(9000).shuffle(), joined]
    same += [small.shuffle(50), fl.sample([small.shuffle(), large], [1, 1]).select("id")]
    for pipeline in same:
        assert first_ids(pipeline) == first_ids(pipeline.with_order(1))
    for pipeline, lanes in ((large.shuffle(), 1), (joined.shuffle(50), 1), (small.repeat(), 4)):
        assert first_ids(pipeline, lanes=lanes) != first_ids(pipeline.with_order(1), lanes=lanes)


def test_a_run_keeps_the_order_that_it_began_in(large):
    earlier = fl.Loader(large.shuffle().with_order(1), 40)
    next(batches := iter(earlier))
    resumed = fl.Loader(large.shuffle(), 40)
    resumed.load_state_dict(earlier.state_dict())
    copy = pickle.loads(pickle.dumps(resumed))
    assert ids_of(islice(resumed, 3)) == ids_of(islice(copy, 3)) == ids_of(islice(batches, 3))
    assert resumed.state_dict() == earlier.state_dict()


def test_a_small_run_that_gains_a_large_source_loses_no_row(large, tmp_path):
    small = stored("jsonl", documents(900, 20_000), tmp_path).select("id").shuffle(50)
    before = fl.Loader(fl.sample({"small": small}, [1], until="once"), 40)
    seen = ids_of(islice(before, 3))
    after = fl.Loader(
        fl.sample({"small": small, "large": large.shuffle()}, [1, 1], until="once"), 400
    )
    after.load_state_dict(before.state_dict())
    assert sorted(seen + ids_of(after)) == [*range(12_500), *range(20_000, 20_900)]
