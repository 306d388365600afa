"""Generator functions and other iterables, which are resumed by replay."""

import itertools
import sqlite3
import threading
from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from contract import check_contract

import feedline as fl

ROWS = [{"n": n} for n in range(17)]


def numbers(count=17):
    for n in range(count):
        yield {"n": n}


def test_a_generator_function_keeps_the_contract():
    check_contract(fl.source(numbers), ROWS, resumes=3)
    check_contract(fl.source(partial(numbers, 70)).shuffle(8), list(numbers(70)), resumes=3)


def test_a_generator_may_yield_tables_among_its_rows():
    def tables():
        yield ROWS[0]
        yield pa.Table.from_pylist(ROWS[1:6])
        yield pd.DataFrame({"n": []})
        yield pd.DataFrame(ROWS[6:15])
        yield from ROWS[15:]

    assert list(fl.source(tables).rows()) == ROWS
    check_contract(fl.source(tables), ROWS, resumes=4)


def test_the_first_window_of_a_shuffle_is_a_full_one():
    first = itertools.islice(fl.source(partial(numbers, 5000)).shuffle().rows(), 50)
    assert max(row["n"] for row in first) > 4000


def test_a_row_or_a_buffer_that_is_filled_again_gives_distinct_rows():
    def thrifty():
        row = {"x": np.zeros(2)}
        for n in range(20):
            row["x"][:] = n
            yield row

    assert [row["x"][0] for row in fl.source(thrifty).rows()] == list(range(20))


def test_tuples_and_bare_values_are_named_by_columns():
    def pairs():
        yield 1, "a"

    assert list(fl.source(pairs, columns=["x", "y"]).rows()) == [{"x": 1, "y": "a"}]
    assert list(fl.source(lambda: ["a"], columns=["text"]).rows()) == [{"text": "a"}]
    with pytest.raises(fl.DataError, match=r"row 0: .* 2 values must be named. Pass columns"):
        list(fl.source(pairs).rows())
    with pytest.raises(fl.DataError, match="columns has 3 names, but the item has 2 values"):
        list(fl.source(pairs, columns=["x", "y", "z"]).rows())


def test_a_misspelt_column_is_refused_at_once():
    with pytest.raises(fl.ArgumentError, match="no column 'm'"):
        fl.source(numbers, columns=["m"])


def test_a_failure_comes_after_the_rows_before_it_and_is_the_cause():
    def failing():
        yield from numbers(9)
        raise KeyError("gone")

    seen = []
    with pytest.raises(fl.DataError, match=r"source\(failing\): row 9: KeyError") as raised:
        seen.extend(fl.source(failing).rows())
    assert seen == ROWS[: len(seen)]
    assert len(seen) >= 8
    assert isinstance(raised.value.__cause__, KeyError)


def test_the_generator_stays_on_one_thread_as_sqlite_demands():
    def query():
        with closing(sqlite3.connect(":memory:")) as database:
            for n in range(3000):
                yield database.execute("select ?", [n]).fetchone()

    assert fl.source(query, columns=["n"]).shuffle(10).count(workers=3) == 3000


def test_an_endless_generator_is_read_no_further_than_needed_and_is_closed():
    closed = threading.Event()

    def endless():
        try:
            yield from ({"n": n} for n in itertools.count())
        finally:
            closed.set()

    assert list(fl.source(endless).take(17).rows()) == ROWS
    assert closed.wait(30)


def test_what_can_be_read_only_once_never_passes_for_an_empty_epoch():
    with pytest.raises(fl.ArgumentError, match=r"fl.source\(rows\), not fl.source\(rows\(\)\)"):
        fl.source(numbers())
    once = numbers()
    with pytest.raises(fl.ArgumentError, match="one and the same iterator"):
        fl.source(lambda: once, columns=["n"])
    loader = fl.Loader(fl.source(lambda: map(dict, once)), 17)
    assert len(list(loader)) == 1
    with pytest.raises(fl.DataError, match="had more rows before than now"):
        list(loader)


def test_resuming_beyond_the_end_of_a_generator_that_shrank_is_an_error():
    loader = fl.Loader(fl.source(numbers), 10)
    next(iter(loader))
    resumed = fl.Loader(fl.source(partial(numbers, 5)), 10)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(fl.DataError, match="had more rows before than now"):
        list(resumed)


def test_functions_that_cannot_be_called_for_rows_are_refused():
    async def later():
        yield {}

    for function, message in [(later, "async"), (lambda n: [], "partial"), (dict, "an instance")]:
        with pytest.raises(fl.ArgumentError, match=message):
            fl.source(function)
