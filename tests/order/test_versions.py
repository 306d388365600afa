"""A run has one order, which `with_order` may name anywhere in the pipeline."""

import pytest
from data import ids, in_order, numbers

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
