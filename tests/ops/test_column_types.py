"""What the plan knows of a column's type and place, through the steps before a vectorised one."""

from operator import methodcaller

import numpy as np
import pyarrow.compute as pc
import pytest
from contract import ALONE, LARGE, check_batches, cut_by, plain
from data import stored

import feedline as fl

CUTS = (ALONE, LARGE)
SOME = [{"id": n, "x": 3 if n else 3.5, **({"k": 1.5} if n % 2 else {})} for n in range(4)]
ORDERS = [{"a": 1, "b": 2, "c": 3}, {"c": 3, "a": 1, "b": 2}, {"a": 1, "c": 3}] * 2
BEFORE = {
    "take": methodcaller("take", 4),
    "skip": methodcaller("skip", 0),
    "expression": lambda p: p.filter(pc.field("x") > 0),
    "function": lambda p: p.filter(bool),
    "concat": lambda p: fl.concat([p, fl.source([{"x": 1}]).map(dict).take(0)]),
    "zip": lambda p: fl.zip([p, p.map(lambda _: {"one": 1})]),
}


def rowwise(pipeline, function, form="numpy"):
    """The rows, which must be the same alone and together."""
    answers = []
    for cut in CUTS:
        with cut_by(cut):
            answers.append(
                [*pipeline.map_batches(function, rowwise=True, format=form).rows(workers=0)]
            )
    assert plain(answers[0]) == plain(answers[1])
    return answers[0]


def same(batch):
    return batch


def order(batch):
    return {"order": ["".join(batch)] * len(batch["a"])}


def test_a_function_gets_columns_in_the_order_of_the_first_rows(tmp_path):
    source = stored("jsonl", ORDERS, tmp_path, shards=[1])
    assert rowwise(source, order) == [{"order": "abc"}] * 6
    assert [*source.map_batches(order, batch_rows=2).rows()] == [{"order": "abc"}] * 6
    assert rowwise(source.map(dict), order) == [{"order": "".join(row)} for row in ORDERS]


def test_pipelines_that_are_joined_keep_the_order_of_their_columns():
    both = fl.concat([fl.source([{"t": 1, "a": 2}]), fl.source([{"s": 1, "a": 2}])])
    assert rowwise(both, order) == [{"order": "ta"}, {"order": "sa"}]


@pytest.mark.parametrize("form", ["numpy", "arrow"])
def test_rows_and_batches_have_one_order_of_keys_under_any_cut(form, tmp_path):
    source = stored("jsonl", ORDERS, tmp_path, shards=[1])
    check_batches(source, 2, format=form)
    pairs = fl.zip([source, fl.source([{"d": 4}] * 6)])
    check_batches(pairs, 2, format=form)
    assert plain([*pairs.rows()]) == plain([row | {"d": 4} for row in ORDERS])


@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
def test_floats_and_optional_keys_outlast_other_steps(before):
    source = before(fl.source(SOME))
    halves = rowwise(source, lambda t: {"x": pc.divide(t["x"], 2), "k": t["k"]}, "arrow")
    assert halves == [{"x": row["x"] / 2, "k": row.get("k")} for row in SOME]


def test_a_null_has_the_type_that_its_column_had_before_a_map():
    rows = [{**dict.fromkeys("abcd", 0.5), "s": "x", "n": 1}, dict.fromkeys("abcdsn")]
    source = fl.source(rows).map(dict)
    assert rowwise(source, lambda b: {"a": np.nan_to_num(b["a"])}) == [{"a": 0.5}, {"a": 0}]
    summed = rowwise(source, lambda b: {"s": b["s"], "n": b["n"] * 2, "t": sum(map(b.get, "abcd"))})
    assert plain(summed) == plain(
        [{"s": "x", "n": 2, "t": 2.0}, {"s": None, "n": None, "t": np.nan}]
    )


def test_a_map_may_change_a_columns_type():
    source = fl.source([{"x": 1.5, "s": "2"}, {"x": 1, "s": None}])
    source = source.map(lambda row: {"x": int(row["x"]), "s": row["s"] and float(row["s"])})
    with pytest.warns(fl.FeedlineWarning, match="'s' has None among floats"):
        doubled = rowwise(source, lambda b: {"x": b["x"], "s": b["s"] * 2})
    assert plain(doubled) == plain([{"x": 1, "s": 4.0}, {"x": 1, "s": np.nan}])


def test_a_guess_leaves_a_null_that_is_handed_back_as_it_was():
    source = fl.source([{"id": 0}]).map(lambda _: dict.fromkeys("abcds"))
    (row,) = rowwise(source, lambda b: {"s": b["s"], "t": sum(map(b.get, "abcd"))})
    assert plain(row) == plain({"s": None, "t": np.nan})


def test_a_column_that_a_map_removed_is_not_made_up():
    source = fl.source(SOME).map(lambda row: {"id": row["id"]})
    with pytest.raises(fl.DataError, match="KeyError: 'x'"):
        rowwise(source, lambda b: {"x": b["x"]})
    with pytest.raises(fl.DataError, match="no column 'k'"):
        source.filter(pc.field("k") > 0).count()


def test_sequences_of_equal_length_keep_their_mask_and_length():
    rows = [
        {"input_ids": np.arange(1 + n // 2), "v": np.ones(1 + n // 2), "w": np.ones(2)}
        for n in range(4)
    ]
    for batch in fl.Loader(fl.source(rows).map_batches(same, rowwise=True), 2, workers=0):
        assert [*batch] == ["input_ids", "attention_mask", "v", "v_length", "w"]


def test_arrays_that_a_function_computes_from_those_of_a_map_gain_no_length():
    arrays = fl.source([{"id": 0}, {"id": 1}]).map(lambda _: {"v": np.ones(2), "w": np.ones(2)})
    (batch,) = fl.Loader(arrays.map_batches(lambda b: b | {"w": b["w"] * 2}, rowwise=True), 2)
    assert [*batch] == ["v", "v_length", "w"]


@pytest.mark.parametrize("kind", ["table", "parquet"])
def test_integers_beside_a_null_keep_their_width(kind, tmp_path):
    def fill(batch):
        batch["n"][np.equal(batch["n"], None)] = 2**31 if batch["n"].dtype == object else 0
        return batch

    source = stored(kind, [{"n": n} for n in (1, 2, None, 4)], tmp_path, shards=[1])
    for function in (same, fill):
        pipeline = source.map_batches(function, rowwise=True)
        check_batches(pipeline, 1)
        assert fl.Loader(pipeline, 2, workers=0).peek()["n"].dtype == np.int32


def test_a_row_after_the_sample_may_lack_a_key_or_all():
    source = fl.source([{"k": 1.5}] * 1024 + [{"id": 1}, {}]).skip(1023)
    doubled = rowwise(source, lambda b: {"k": b["k"] * 2})
    assert plain(doubled) == plain([{"k": 3.0}, {"k": np.nan}, {"k": np.nan}])
    assert rowwise(source.map(dict), same) == [{"k": 1.5}, {"id": 1}, {}]


def test_an_empty_list_or_dict_is_taken_alone():
    rows = [{"v": ["x"], "m": {"a": 1, "b": 1}}, {"v": [], "m": {}}, {"v": [], "m": {"b": 2}}]
    source = fl.source(rows).map(lambda row: row | {"new": row["v"]})

    def read(table):
        joined = {name: pc.binary_join(table[name], "") for name in ("v", "new")}
        return joined | {"a": pc.struct_field(table["m"], "a")}

    empty = {"v": "", "new": "", "a": None}
    assert rowwise(source, read, "arrow") == [{"v": "x", "new": "x", "a": 1}, empty, empty]
    assert source.filter(pc.struct_field(pc.field("m"), "a").is_null()).count() == 2


def test_a_misspelt_nested_field_after_a_map_is_pointed_out():
    source = fl.source([{"meta": {"lang": "en"}}]).map(dict)
    for path, message in [(("meta", "lnag"), "mean 'lang'"), (("mtea", "lang"), "mean 'meta'")]:
        with pytest.raises(fl.DataError, match=message):
            source.filter(pc.field(*path) == "en").count()
    with pytest.warns(fl.FeedlineWarning, match="no 'meta.topic'"):
        assert not [*source.filter(pc.field("meta", "topic") == "en").rows(workers=0)]
