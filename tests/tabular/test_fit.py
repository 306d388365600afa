import json
import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from clusters import dask_client, ray_cluster  # noqa: F401
from contract import ALONE, LARGE, TINY, check_contract, cut_by
from sklearn.preprocessing import MinMaxScaler, OrdinalEncoder, StandardScaler

import feedline as fl


def column(pipeline, name):
    return [row[name] for row in pipeline.rows()]


@pytest.mark.parametrize(
    ("method", "scaler"), [("standard", StandardScaler), ("minmax", MinMaxScaler)]
)
def test_scale_equals_scikit_learn(houses, stored, method, scaler):
    table = houses(40_000).drop_columns("city")
    table = table.append_column("far", pa.array(1e9 + table["area"].to_numpy()))
    table = table.append_column("constant", pa.repeat(0.1, len(table)))
    table = table.append_column("count", pa.array(np.arange(len(table)) % 7))
    data = stored(table[:30_001], table[30_001:])
    encoder = data.fit(fl.Scale(table.column_names, method=method, dtype="float64"))
    found = np.column_stack(list(encoder(table).values()))
    np.testing.assert_allclose(found, scaler().fit_transform(table.to_pandas()), atol=1e-6)


def test_categories_equal_scikit_learn_with_a_reserved_id_for_unseen_values(houses, stored):
    table = houses(1000).select(["city"]).append_column("zip", pa.array(np.arange(1000) % 13 * 7))
    encoder = stored(table[:10], table[10:]).fit(fl.Categories(["city", "zip"]))
    later = pa.table({"city": ["Pune", "Bonn", "Accra"], "zip": [7, 84, 5]})
    for name, size in {"city": 6, "zip": 14}.items():
        theirs = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=size - 1)
        theirs.fit(table.select([name]).to_pandas())
        assert encoder.categories[name] == theirs.categories_[0].tolist()
        assert encoder.sizes[name] == size
        expected = theirs.transform(later.select([name]).to_pandas()).ravel()
        assert encoder(later)[name].tolist() == expected.tolist()


@pytest.fixture(
    params=[
        "threads",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("processes", "ray", "dask")),
    ]
)
def executor(request):
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    if request.param == "dask":
        return request.getfixturevalue("dask_client").get_executor()
    return request.param


def test_the_result_is_the_same_to_the_last_bit_however_the_work_is_cut(houses, stored, executor):
    table, asked = houses(35_000), (fl.Scale(["area", "age"]), fl.Categories("city"))
    expected = fl.source(table).fit(*asked, workers=0)
    assert stored(table[:777], table[777:]).fit(*asked, executor=executor, workers=2) == expected


def test_fit_runs_the_pipeline_once():
    calls = []
    rows = fl.source([{"n": n} for n in range(50)]).map(lambda row: calls.append(1) or row)
    rows.fit(fl.Scale("n"))
    assert len(calls) == 50


def test_an_encoder_keeps_the_contract_and_other_columns():
    rows = [{"id": n, "x": [0, 4][n % 2], "c": "ab"[n % 2], "note": [n]} for n in range(14)]
    data = fl.source(rows)
    encoder = data.fit(fl.Scale("x"), fl.Categories("c"))
    expected = [row | {"x": row["x"] / 2 - 1, "c": row["id"] % 2} for row in rows]
    check_contract(data.shuffle().map_batches(encoder, rowwise=True), expected)


def test_batches_have_the_types_that_a_network_takes(houses):
    data = fl.source(houses(20))
    encoder = data.fit(fl.Scale("age", fill=0), fl.Categories("city"))
    batch = next(iter(fl.Loader(data.map_batches(encoder), 20, workers=0)))
    assert (batch["age"].dtype, batch["city"].dtype) == (np.float32, np.int64)
    assert np.isfinite(batch["age"]).all()


def test_missing_values_are_not_learned():
    data = fl.source([{"x": 1, "c": "a"}, {"x": None, "c": None}, {"x": 3, "c": np.nan}, {}])
    with cut_by(TINY):
        encoder = data.fit(fl.Scale("x"), fl.Categories("c"))
    assert encoder.scales == {"x": (2, 1)}
    np.testing.assert_equal(column(data.map_batches(encoder), "x"), [-1, np.nan, 1, np.nan])
    assert column(data.map_batches(encoder), "c") == [0, 1, 1, 1]


def test_rare_values_share_the_reserved_id():
    data = fl.source([{"c": c} for c in "dddaabbc"])
    assert data.fit(fl.Categories("c", min_count=2)).categories == {"c": ["a", "b", "d"]}
    assert data.fit(fl.Categories("c", max_values=2)).categories == {"c": ["a", "d"]}


def test_only_the_used_values_of_a_dictionary_count():
    values = pa.DictionaryArray.from_arrays([2, 0, None, 3], ["z", "unused", "a", None])
    data = fl.source(pa.table({"c": values}))
    assert column(data.map_batches(data.fit(fl.Categories("c"))), "c") == [0, 1, 2, 2]


def test_lists_are_scaled_by_position_and_numbered_by_item():
    rows = [
        {"v": [0, 10], "tags": ["b", "a"]},
        {"v": None, "tags": None},
        {"v": [2, 30], "tags": []},
    ]
    data = fl.source(rows)
    encoder = data.fit(fl.Scale("v", fill=0), fl.Categories("tags"))
    np.testing.assert_equal(column(data.map_batches(encoder), "v"), [[-1, -1], [0, 0], [1, 1]])
    assert column(data.map_batches(encoder), "tags") == [[1, 0], [], []]
    assert column(data.skip(1).take(1).map_batches(encoder), "tags") == [[]]
    np.testing.assert_equal(column(data.skip(1).take(1).map_batches(encoder), "v"), [[0, 0]])


def test_a_mix_of_sources_with_unlike_types_is_fitted():
    first = pa.table({"x": [Decimal(1)] * 300, "c": pa.array(["a"] * 300).dictionary_encode()})
    second = pa.table({"x": [3] * 300, "c": pa.array(["b"] * 300, pa.large_string())})
    mixed = fl.round_robin([fl.source(first), fl.source(second)])
    encoder = mixed.fit(fl.Scale("x"), fl.Categories("c"))
    assert (encoder.scales, encoder.categories) == ({"x": (2, 1)}, {"c": ["a", "b"]})


def test_an_encoder_is_saved_as_json_and_pickles(houses, tmp_path):
    encoder = fl.source(houses(99)).fit(fl.Scale(["area", "age"], fill=0), fl.Categories("city"))
    encoder.save(path := tmp_path / "new" / "encoder.json")
    assert json.loads(path.read_text())["columns"]["city"]["values"][0] == "Accra"
    assert fl.Encoder.load(path) == pickle.loads(pickle.dumps(encoder)) == encoder
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"feedline_encoder": 1, "col', "damaged"),
        ("[]", "holds no encoder"),
        ('{"feedline_encoder": 1, "columns": {"c": {"kind": "scale"}}}', "damaged"),
        ('{"feedline_encoder": 3}', "has format 3"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, text, message):
    (tmp_path / "encoder.json").write_text(text)
    with pytest.raises(fl.StateError, match=message):
        fl.Encoder.load(tmp_path / "encoder.json")


@pytest.mark.parametrize(
    ("cells", "encoder", "message"),
    [
        (["a", "b"], fl.Scale("x"), "row 0 .*: column 'x' holds .*string, not numbers"),
        ([1, 2, "three"], fl.Scale("x"), "row 2 .*: column 'x' holds"),
        ([1.0, np.inf], fl.Scale("x"), "row 1 .*: column 'x' holds a number that is infinite"),
        ([[1], [1, 2]], fl.Scale("x"), "column 'x' holds (lists of 1 and|values of the shape)"),
        ([None, None], fl.Scale("x"), "column 'x' has no number to learn from"),
        ([{"a": 1}], fl.Categories("x"), "column 'x' holds struct"),
    ],
)
def test_values_that_do_not_fit_are_named(cells, encoder, message):
    with pytest.raises(fl.DataError, match=message):
        fl.source([{"x": cell} for cell in cells]).fit(encoder)


def test_numbers_are_not_taken_for_unseen_strings():
    encoder = fl.source([{"zip": "10115"}]).fit(fl.Categories("zip"))
    with pytest.raises(fl.DataError, match="'zip' holds strings in one place"):
        encoder({"zip": [10115]})


def test_arguments_are_checked_before_any_row_is_read():
    data = fl.source([{"age": 1}])
    for attempt, message in [
        (data.fit, "needs a column"),
        (lambda: data.fit("age"), "takes fl.Scale"),
        (lambda: data.fit(fl.Scale("aeg")), "Did you mean 'age'"),
        (lambda: data.fit(fl.Scale("age"), fl.Categories("age")), "two encoders"),
        (lambda: data.repeat().fit(fl.Scale("age")), "never ends"),
        (lambda: fl.Scale("age", method="robust"), "method must be"),
        (lambda: fl.source([{"x": 1}]).map_batches(data.fit(fl.Scale("age"))), "no column 'age'"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            attempt()
    with pytest.raises(fl.DataError, match="no rows"):
        data.skip(1).fit(fl.Scale("age"))


def test_the_missing_values_of_pandas_are_missing_among_objects():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"x": pd.array([True, pd.NA, False], "boolean")})
    assert fl.source(frame).fit(fl.Categories("x"))(frame)["x"].tolist() == [1, 2, 0]


@pytest.mark.parametrize("cut", [ALONE, LARGE])
def test_numbers_that_share_no_type_are_categories_beside_each_other(cut):
    values = [-1, 0.5, 2**53, 2**53 + 1, 2**63 + 1]
    rows = fl.source([{"x": value, "xs": [value, None]} for value in values])
    with cut_by(cut):
        encoder = rows.fit(fl.Categories(["x", "xs"]))
        encoded = list(rows.map_batches(encoder).rows())
    assert encoder.categories == {"x": values, "xs": values}
    assert encoded == [{"x": n, "xs": [n, 5]} for n in range(5)]
