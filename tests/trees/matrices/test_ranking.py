import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl


def groups(built):
    """The labels of each of the matrix's queries."""
    edges = built.get_uint_info("group_ptr")[1:-1]
    return [part.tolist() for part in np.split(built.get_label(), edges)]


IDS = {
    "small": lambda n: n,
    "equal in their low 32 bits": lambda n: n << 32,
    "equal as floats": lambda n: 2**62 + n,
    "unsigned": lambda n: 2**64 - 1 - n,
    "strings": lambda n: f"query {n}",
}


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 7), min_size=1, max_size=40),
    st.sampled_from(list(IDS)),
    st.integers(1, 9),
)
def test_every_query_is_whole_in_any_order_and_with_any_ids(queries, kind, batch_rows):
    rows = [{"q": IDS[kind](q), "x": 0, "y": index} for index, q in enumerate(queries)]
    built = fl.trees.matrix(fl.source(rows), label="y", group="q", batch_rows=batch_rows, workers=0)
    expected = [[i for i, q in enumerate(queries) if q == each] for each in dict.fromkeys(queries)]
    assert groups(built) == expected


@pytest.mark.parametrize("external_memory", [False, True])
def test_queries_across_files_rank_as_in_plain_xgboost(
    searches, stored, plain, predictions, external_memory
):
    table = searches(150)
    query = table["query"].to_numpy()
    cut = np.flatnonzero(query[1:] == query[:-1])[500] + 1
    data, options = stored(table[:cut], table[cut:]), {"external_memory": external_memory}
    model = fl.trees.train(
        {}, data, label="grade", group="query", rounds=8, batch_rows=400, **options
    )
    theirs = plain(table.drop_columns("query"), "grade", qid=query.max() - query)
    expected = xgboost.train({"objective": "rank:ndcg"}, theirs, 8).predict(theirs)
    np.testing.assert_allclose(predictions(data, model), expected, atol=1e-6)


def test_shuffled_rows_make_the_same_queries(searches, stored):
    table = searches(80)
    table = table.set_column(3, "grade", table["query"])
    built = fl.trees.matrix(stored(table).shuffle(), label="grade", group="query", batch_rows=50)
    counts = pc.value_counts(table["query"]).to_pylist()
    assert sorted(groups(built)) == sorted([each["values"]] * each["counts"] for each in counts)


def test_a_query_has_one_weight():
    rows = [{"q": q, "x": 0, "y": 1, "w": {"a": 2, "b": 3, "c": 4}[q]} for q in "abacb"]
    options = {"label": "y", "group": "q", "weight": "w", "batch_rows": 2}
    assert fl.trees.matrix(fl.source(rows), **options).get_weight().tolist() == [2, 3, 4]
    with pytest.raises(fl.DataError, match="'w' differs within the query 'b'"):
        fl.trees.matrix(fl.source([*rows, rows[1] | {"w": 9}]), **options)


def test_ids_that_are_strings_in_one_file_and_numbers_in_another_are_refused():
    parts = [fl.source(pa.table({"q": [q], "x": [0], "y": [1]})) for q in (7, "7")]
    with pytest.raises(fl.DataError, match="'q' holds strings in one place"):
        fl.trees.matrix(fl.concat(parts), label="y", group="q")


def test_a_ranking_objective_needs_a_group(searches):
    with pytest.raises(fl.ArgumentError, match="all rows would be one query"):
        fl.trees.train({"objective": "rank:ndcg"}, fl.source(searches(3)), label="grade")


@pytest.mark.slow
def test_ndcg_on_the_public_set_equals_plain_xgboosts(lambdarank):
    train, test, params, expected = lambdarank
    options = {"label": "label", "group": "qid", "batch_rows": 500}
    assert len(groups(fl.trees.matrix(train, **options))) == 201
    model = fl.trees.train(params, train, evals={"test": test}, rounds=20, **options)
    np.testing.assert_allclose(model.history["test"]["ndcg"], expected, rtol=1e-6)
