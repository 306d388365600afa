import datetime
import gc
import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from contract import TINY, cut_by
from scipy import sparse
from servers import Server

import feedline as fl
from feedline.trees.matrices import scratch

NAN = np.nan


def cells(built):
    """The matrix's binned values, with NaN where one is missing."""
    stored = built.get_data().tocoo()
    table = np.full(stored.shape, NAN)
    table[stored.row, stored.col] = stored.data
    return table


def same(ours, theirs):
    np.testing.assert_equal(ours.get_quantile_cut(), theirs.get_quantile_cut())
    np.testing.assert_equal(cells(ours), cells(theirs))
    np.testing.assert_equal(ours.get_label(), theirs.get_label())


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return fl.read(path)


@pytest.mark.slow
def test_importing_feedline_does_not_load_xgboost():
    code = "import sys, feedline; assert not {'xgboost', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("batch_rows", [None, 257])
@pytest.mark.parametrize("room", [0, 10_000, scratch.MEMORY_BYTES])
def test_the_matrix_equals_plain_xgboosts(houses, stored, plain, monkeypatch, batch_rows, room):
    monkeypatch.setattr(scratch, "MEMORY_BYTES", room)
    table = houses(2000)
    built = fl.trees.matrix(stored(table[:700], table[700:]), label="price", batch_rows=batch_rows)
    assert type(built) is xgboost.QuantileDMatrix
    assert built.feature_names == ["area", "age", "city"]
    same(built, plain(table, "price"))


def test_upstream_steps_run_once_for_all_of_xgboosts_passes(houses):
    calls = []
    data = fl.source(houses(100)).shuffle().map(lambda row: calls.append(1) or row)
    assert fl.trees.matrix(data, label="price", batch_rows=7).num_row() == len(calls) == 100


def test_remote_rows_are_fetched_once_for_all_of_xgboosts_passes(houses, tmp_path):
    pq.write_table(houses(3000), tmp_path / "houses.parquet", row_group_size=1000)
    with Server(tmp_path) as server:
        data = fl.read(f"{server.url}/houses.parquet")
        server.requests()
        assert fl.trees.matrix(data, label="price", batch_rows=100).num_row() == 3000
        starts = [request.start for request in server.requests()]
    assert len(starts) == len(set(starts)) == 3


def test_columns_that_are_no_features_are_not_even_read(houses, stored):
    table = houses(50).append_column("when", pa.repeat(datetime.date(2020, 1, 1), 50))
    built = fl.trees.matrix(stored(table), label="price", features=["city", "area"])
    assert built.feature_names == ["city", "area"]


def test_zero_stays_zero_and_null_and_nan_are_missing():
    table = pa.table({"f": [0, None, NAN, 1], "i": [0, None, 2, 0], "y": [1, 2, 3, 4]})
    built = fl.trees.matrix(fl.source(table), label="y")
    assert np.isnan(cells(built)).tolist() == [[0, 0], [1, 1], [1, 0], [0, 0]]


def test_a_number_that_stands_for_missing_leaves_category_codes_alone():
    table = pa.table({"x": [0, 5], "c": ["a", "b"], "y": [0, 1]})
    built = fl.trees.matrix(fl.source(table), label="y", missing=0)
    assert np.isnan(cells(built)).tolist() == [[1, 0], [0, 0]]


def test_weights_and_base_margins_reach_xgboost():
    table = pa.table({"x": [1, 2, 3], "y": [4, 5, 6], "w": [1, 0, 2], "m": [0.5, 0, -1]})
    built = fl.trees.matrix(fl.source(table), label="y", weight="w", base_margin="m", batch_rows=2)
    assert built.feature_names == ["x"]
    assert built.get_weight().tolist() == [1, 0, 2]
    assert built.get_base_margin().tolist() == [0.5, 0, -1]


def test_every_kind_of_number_is_a_feature():
    columns = {
        "half": np.array([1, 2], np.float16),
        "flag": [True, None],
        "money": [Decimal("1.5"), None],
        "huge": np.array([2**63 + 1, 0], np.uint64),
        "pair": [[1.0, 2.0], None],
        "price[<eur]": [1, 2],
        "nothing": [None, None],
    }
    built = fl.trees.matrix(fl.source(pa.table(columns | {"y": [0, 1]})), label="y")
    assert built.feature_names == [*list(columns)[:4], "pair_0", "pair_1", "price(_eur)", "nothing"]
    assert np.isnan(cells(built)[1]).tolist() == [0, 1, 1, 0, 1, 1, 0, 1]


def test_files_with_different_dictionaries_and_column_orders_get_one_vocabulary(stored):
    def table(dictionary):
        values = pa.DictionaryArray.from_arrays([0, 1, 2], dictionary)
        return pa.table({"c": values, "y": ["abcd".index(value) for value in dictionary]})

    data = stored(
        table(["c", "b", "a"]), table(["a", "c", "b"]).select(["y", "c"]), table(list("dab"))
    )
    built = fl.trees.matrix(data, label="y", batch_rows=3)
    assert cells(built).ravel().tolist() == built.get_label().tolist()


def test_integers_are_categories_when_they_are_named_so():
    data = fl.source([{"zip": code, "y": 0} for code in (2**60 + 1, 2**60, None, -3)])
    built = fl.trees.matrix(data, label="y", categorical="zip")
    np.testing.assert_equal(cells(built).ravel(), [2, 1, NAN, 0])


def test_an_evaluation_set_is_matched_by_name_and_its_unseen_values_are_missing():
    train = fl.source([{"c": c, "x": 1, "y": 0} for c in "abc"])
    valid = fl.source([{"y": 0, "x": 1, "c": c} for c in "cza"])
    ref = fl.trees.matrix(train, label="y", max_bin=16)
    np.testing.assert_equal(cells(fl.trees.matrix(valid, label="y", ref=ref))[:, 0], [2, NAN, 0])


def test_a_column_that_starts_late_or_with_nulls_is_a_feature(tmp_path):
    rows = [{"y": 0, "c": None}] * 40 + [{"y": 1, "c": "a", "late": 2}] * 40
    with cut_by(TINY):
        built = fl.trees.matrix(json_lines(tmp_path / "a.jsonl", rows), label="y")
    assert (built.feature_names, built.feature_types) == (["c", "late"], ["c", "q"])
    assert np.isnan(cells(built)).tolist() == [[True, True]] * 40 + [[False, False]] * 40


def test_a_mix_of_sources_with_unlike_columns_is_one_matrix():
    first = pa.table({"c": pa.array(["a"] * 300).dictionary_encode(), "v": [[1, 2]] * 300})
    second = pa.table({"c": pa.array(["b"] * 300, pa.large_string()), "x": [1] * 300})
    parts = [fl.source(t.append_column("y", pa.repeat(0, 300))) for t in (first, second)]
    built = fl.trees.matrix(fl.round_robin(parts), label="y")
    assert built.feature_names == ["c", "v_0", "v_1", "x"]
    assert np.isnan(cells(built)).tolist() == [[0, 0, 0, 1], [0, 1, 1, 0]] * 300


def test_libsvm_input_stays_sparse_and_keeps_its_zeros(tmp_path):
    (tmp_path / "a.libsvm").write_text("1 qid:1 0:0 900:2\n0 qid:1\n2 qid:2 3:1.5 900:1\n")
    built = fl.trees.matrix(fl.read(tmp_path / "a.libsvm"), label="label", batch_rows=2)
    theirs = sparse.csr_matrix(([0, 2, 1.5, 1], [0, 900, 3, 900], [0, 2, 2, 4]))
    assert built.num_nonmissing() == 4
    same(built, xgboost.QuantileDMatrix(theirs, [1, 0, 2]))


def test_sparse_features_go_beside_dense_ones_in_any_order_of_index():
    rows = [{"at": [2, 0], "n": [7, 8], "x": 0, "c": "b", "y": 0}, {"x": None, "c": "a", "y": 1}]
    options = {"label": "y", "sparse": ("at", "n")}
    built = fl.trees.matrix(fl.source(rows), **options)
    assert np.isnan(cells(built)).tolist() == [[0, 0, 0, 1, 0], [1, 0, 1, 1, 1]]
    wider = fl.source([rows[0] | {"at": [1, 50]}])
    assert fl.trees.matrix(wider, ref=built, **options).num_col() == 5


def test_external_memory_gives_the_same_model_and_removes_its_pages(houses, stored, tmp_path):
    data, options = stored(houses(3000)), {"label": "price", "batch_rows": 1000}
    paged = fl.trees.matrix(data, external_memory=True, scratch=tmp_path / "pages", **options)
    whole = fl.trees.matrix(data, **options)
    assert type(paged) is xgboost.ExtMemQuantileDMatrix
    assert list((tmp_path / "pages").iterdir())
    found, expected = (xgboost.train({}, each, 5).predict(whole) for each in (paged, whole))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    del paged
    gc.collect()
    assert not list((tmp_path / "pages").iterdir())


def test_ranks_share_the_rows_out(houses, stored):
    data = stored(houses(1001))
    shares = [fl.trees.matrix(data, label="price", rank=r, world_size=3) for r in range(3)]
    labels = np.concatenate([share.get_label() for share in shares])
    assert labels.tolist() == fl.trees.matrix(data, label="price").get_label().tolist()


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        ({"x": 1, "y": None}, {}, "line 3: column 'y' is the label, but is null"),
        ({"x": 1}, {}, "line 3: column 'y' is the label"),
        ({"x": {"a": 1}, "y": 1}, {}, "column 'x' holds"),
        ({"x": "one", "y": 1}, {}, "column 'x' holds"),
        ({"x": 1e300, "y": 1}, {}, "line 3: column 'x' holds a number that is infinite as float32"),
        (
            {"x": -1, "z": 1, "y": 1},
            {"weight": "x"},
            "line 3: column 'x' is the weight, but is neg",
        ),
        (
            {"x": None, "z": 1, "y": 1},
            {"group": "x"},
            "line 3: column 'x' is the group, but is null",
        ),
        ({"y": 1, "indices": [1], "values": []}, {}, "line 3: column 'indices' differs in length"),
        ({"y": 1, "indices": [-1], "values": [1]}, {}, "line 3: column 'indices' holds an index"),
        ({"y": 1, "indices": [1, 1], "values": [1, 1]}, {}, "line 3: .* holds an index twice"),
        ({"x": 1, "y": 1}, {"features": ["x", "z"]}, "'z'"),
    ],
)
def test_a_bad_cell_is_named_by_column_and_line(tmp_path, last, options, message):
    data = json_lines(tmp_path / "a.jsonl", [{"x": 1, "y": 1}, {"x": 2, "y": 0}, last])
    with pytest.raises(fl.FeedlineError, match=message):
        fl.trees.matrix(data, label="y", **options)


def test_a_feature_that_is_neither_number_nor_category_is_named(stored):
    data = stored(pa.table({"when": [datetime.datetime(2020, 1, 1)], "y": [1]}))
    with pytest.raises(fl.DataError, match=r"part-0.parquet, row 0: column 'when' holds timestamp"):
        fl.trees.matrix(data, label="y")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"x": 1, "y": 1}, "'c' is a feature of the training data, but no row has it"),
        ({"x": 1, "c": "a", "extra": 1, "y": 1}, "'extra' is no feature of the training data"),
        ({"x": "1", "c": "a", "y": 1}, "'x' holds numbers in one place and categories in another"),
        ({"x": 1, "c": 1, "y": 1}, "'c' holds strings in one place"),
    ],
)
def test_an_evaluation_set_with_other_columns_is_refused_by_name(row, message):
    ref = fl.trees.matrix(fl.source([{"x": 1, "c": "a", "y": 1}]), label="y")
    with pytest.raises(fl.DataError, match=message):
        fl.trees.matrix(fl.source([row]), label="y", ref=ref)


def test_an_id_among_the_features_draws_a_warning():
    data = fl.source([{"id": f"row {n}", "y": n} for n in range(1100)])
    with pytest.warns(fl.FeedlineWarning, match="'id' has 1100 categories in 1100 rows"):
        fl.trees.matrix(data, label="y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "prize"}, "no column 'prize'.*Did you mean 'price'"),
        ({"label": None}, "label must be a column name"),
        ({"features": ["area", "price"]}, "'price' cannot be both a feature and label"),
        ({"features": []}, "features is empty"),
        ({"features": ["age", "age"]}, "'age' twice"),
        ({"categorical": ["town"]}, "no column 'town'"),
        ({"device": "tpu"}, "device must be one of 'cpu', 'cuda'"),
        ({"rank": 1}, "rank must be below world_size"),
        ({"external_memory": "folder"}, "Name its folder with scratch"),
        ({"scratch": __file__}, "which is no folder"),
        ({"ref": "train"}, "ref must come from fl.trees"),
    ],
)
def test_arguments_are_checked_before_any_row_is_read(houses, options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.trees.matrix(fl.source(houses(3)), **{"label": "price"} | options)


def test_a_pipeline_without_rows_features_or_an_end_is_refused(houses):
    data = fl.source(houses(3))
    refusals = {"no rows": data.skip(3), "no feature": data.select("price"), "never": data.repeat()}
    for message, pipeline in refusals.items():
        with pytest.raises(fl.FeedlineError, match=message):
            fl.trees.matrix(pipeline, label="price")
