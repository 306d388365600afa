"""`Log1p`, `Hash` and `Stack`: alone, after one another, and around what `fit` learns."""

import json
import math
import pickle
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from contract import ALONE, LARGE, check_batches, check_contract, cut_by
from data import stored as stored_as
from data import untidy
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import StandardScaler
from sklearn.utils import murmurhash3_32

import feedline as fl

ALL = 2**32


def hashed(values, buckets=ALL, **options):
    ids = fl.Hash("x", buckets, **options)({"x": values})["x"]
    return ids if isinstance(ids, list) else ids.tolist()


def reference(text, buckets=ALL):
    return murmurhash3_32(text, positive=True) % buckets


def cells(values, encoder, name="x"):
    """The results of a pipeline, which must be the same for a row alone and among the others."""
    pipeline, found = fl.source([{"x": value} for value in values]).map_batches(encoder), []
    for cut in (ALONE, LARGE):
        with cut_by(cut):
            found.append([row[name] for row in pipeline.rows(workers=0)])
    np.testing.assert_equal(*found)
    return found[0]


def test_the_hash_never_changes():
    """Embeddings that users have trained depend on these numbers."""
    pinned = [
        ("", 0),
        ("hello", 613153351),
        ("68fd1e64", 3244443809),
        ("Zürich", 694770001),
        (7, 602572328),
        (-1, 1908024458),
        (2**64 - 1, 3738185611),
        (0.5, 2058320797),
    ]
    assert hashed([value for value, _ in pinned]) == [number for _, number in pinned]
    assert hashed(["68fd1e64", None], 1000) == [809, 1000]


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([1, 7, 1 << 20, 39_884_406, ALL - 1, ALL]))
def test_the_hash_is_murmurhash3_at_any_length_and_offset(seed, buckets):
    draw = random.Random(seed)
    shortest = draw.choice([0, 9])
    lengths = [
        shortest + draw.choice([0, 1, 2, 3, 4, 8, 13, 700]) for _ in range(draw.randint(1, 99))
    ]
    values = list(map(draw.randbytes, lengths))
    array = pa.array([b"cut", *values], draw.choice([pa.binary(), pa.large_binary()]))[1:]
    assert hashed(array, buckets) == [reference(value, buckets) for value in values]


INTEGERS = [pa.int8(), pa.uint16(), pa.int32(), pa.int64(), pa.uint64()]
SEVENS = {
    **{str(kind): pa.array([7, None, 0], kind) for kind in INTEGERS},
    **{str(kind): pa.array(["7", None, "0"], kind) for kind in (pa.string(), pa.string_view())},
    "bytes": pa.array([b"7", None, b"0"], pa.binary(1)),
    "floats": pa.array([7.0, None, -0.0]),
    "halves": np.array([7, np.nan, 0], np.float16),
    "decimals": pa.array([Decimal(7), None, Decimal(0)], pa.decimal128(38, 0)),
    "cents": pa.array([Decimal("7.00"), None, Decimal("0.00")]),
    "dictionary": pa.DictionaryArray.from_arrays([2, 1, 0], ["0", None, "7", "unused"]),
    "chunks": pa.chunked_array([[7], [None, 0]]),
    "objects": [np.uint8(7), pd.NA, False],
    "mixed": ["7", math.nan, Decimal("-0.0")],
    "masked": np.ma.array([7, 5, 0], mask=[0, 1, 0]),
    "categorical": pd.Series([7, None, 0], dtype="category"),
}


@pytest.mark.parametrize("kind", SEVENS)
def test_a_value_has_one_id_in_every_type(kind):
    assert hashed(SEVENS[kind], 1000) == [reference("7", 1000), 1000, reference("0", 1000)]


def test_numbers_that_share_no_type_keep_every_digit():
    values = [-1, 2**64 - 1, 2**53 + 1, -(2**63), 10**30, 0.1, 1e-7, Decimal("0.10"), True, 120]
    texts = [*map(str, values[:5]), "0.1", "0.0000001", "0.1", "1", "120"]
    assert cells(values, fl.Hash("x", ALL)) == list(map(reference, texts))
    large = [2**62 + 1, None]
    for frame in (pd.DataFrame({"x": pd.array(large, "Int64")}), pl.DataFrame({"x": large})):
        assert fl.Hash("x", ALL)(frame)["x"].tolist() == [reference(str(large[0])), ALL]


@pytest.mark.parametrize("values", [np.float32([2**24]), np.float64([2**53]), [2.0**60, "a"]])
def test_ids_that_may_have_lost_digits_as_floats_draw_a_warning(values):
    with pytest.warns(fl.FeedlineWarning, match="'x' holds float.* have lost digits"):
        assert hashed(values)[0] == reference(str(int(values[0])))


@pytest.mark.parametrize("buckets", [1000, 1024])
@pytest.mark.parametrize("stride", [1, 1000, 1 << 32])
def test_regular_ids_are_spread_as_by_chance(buckets, stride):
    counts = np.bincount(hashed(np.arange(40_000) * stride, buckets), minlength=buckets)
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(chi_square - buckets) < 4 * math.sqrt(2 * buckets)


def test_lists_give_lists_of_ids_and_a_missing_list_an_empty_one():
    a, seven = reference("a", 50), reference("7", 50)
    values, expected = [None, ["a", None], [], [7.0]], [[], [a, 50], [], [seven]]
    assert cells(values, fl.Hash("x", 50, lists=True)) == expected
    assert hashed(pa.array([["b"], *values[:3], ["7"]])[1:], 50, lists=True) == expected
    assert hashed(np.full((2, 2), 7), 50, lists=True) == [[seven] * 2] * 2


def test_each_column_may_have_its_own_number_of_buckets():
    encoder = fl.Hash(["a", "b"], {"b": np.int64(5), "a": 900})
    assert encoder.sizes == {"a": 901, "b": 6}
    assert encoder({"a": ["z"], "b": ["z"]}) == {"a": reference("z", 900), "b": reference("z", 5)}


def test_log1p_of_numbers_that_share_no_type():
    values = [0, True, 1e-20, 2**64 + 1, Decimal("2.5"), None, math.nan]
    logs = [math.log1p(value) for value in values[:5]]
    found = cells(values, fl.Log1p("x", dtype="float64"))
    np.testing.assert_allclose(found, [*logs, np.nan, np.nan], rtol=1e-15)
    assert cells(values, fl.Log1p("x", fill=-1)) == np.float32([*logs, -1, -1]).tolist()


@pytest.mark.parametrize(("negative", "sign"), [("zero", 0), ("signed", -1)])
def test_negative_numbers_count_as_zero_or_keep_their_sign(negative, sign):
    values = np.array([-128, -1, 0, 127], np.int8)
    found = fl.Log1p("x", negative=negative)({"x": values})["x"]
    expected = [sign * math.log(129), sign * math.log(2), 0, math.log(128)]
    assert found.tobytes() == (np.float32(expected) + 0).tobytes()
    assert values.tolist() == [-128, -1, 0, 127]


def test_stack_puts_its_matrix_in_place_of_the_columns_in_the_order_given():
    table = pa.table({"a": [1, None], "id": [5, 6], "b": [0.1, 2], "c": [True, None]})
    encoder = fl.Stack(["b", "a", "c"], into="x", dtype="float32")
    batch = next(iter(fl.Loader(fl.source(table).map_batches(encoder), 2, workers=0)))
    for found in (batch, encoder(table)):
        assert (list(found), found["x"].dtype) == (["id", "x"], np.float32)
        np.testing.assert_equal(found["x"], np.float32([[0.1, 1, 1], [2, np.nan, np.nan]]))
    assert encoder(table[:0])["x"].shape == (0, 3)
    with pytest.raises(fl.ArgumentError, match="no column 'a'"):
        fl.source(table).map_batches(encoder).select("a")


def test_stacked_integers_keep_every_digit():
    values = [2**63 - 1, -(2**63), 3.0, Decimal(2**53 + 1), None]
    encoder = fl.Stack("x", into="x", dtype="int64", fill=2**62 + 1)
    assert np.concatenate(cells(values, encoder)).tolist() == [*values[:4], 2**62 + 1]


def stack(dtype):
    return fl.Stack("x", into="y", dtype=dtype)


@pytest.mark.parametrize(
    ("encoder", "bad", "message"),
    [
        (fl.Log1p("x"), -1, 'holds -1, which is negative. Pass negative="zero"'),
        (fl.Log1p("x"), math.inf, "holds a number that is infinite"),
        (fl.Log1p("x"), 10**400, "holds a number that is infinite"),
        (fl.Log1p("x"), "1", "holds .*, but Log1p takes one number a row"),
        (stack("float32"), [1], "holds .*, but Stack takes one number a row"),
        (stack("float32"), 2**24 + 1, "holds 16777217, which float32 would round"),
        (stack("float64"), 2**63 - 1, "holds 9223372036854775807, which float64 would round"),
        (stack("float32"), 1e300, "holds a number that is infinite as float32"),
        (stack("int32"), 2**31, "holds 2147483648, which int32 cannot hold"),
        (stack("int64"), 2**63, "holds 9223372036854775808, which int64 cannot hold"),
        (stack("int64"), 2.0**63, "holds 9.2.*, which int64 cannot hold"),
        (stack("int64"), 0.5, "holds 0.5, which int64 cannot hold"),
        (stack("int64"), None, "is null or NaN here, .* Pass fill"),
        (fl.Hash("x", 9), ["a"], "holds .*, not strings or numbers. Pass lists=True"),
        (fl.Hash("x", 9), {"a": 1}, "holds .*, not strings or numbers. Convert"),
    ],
)
def test_a_value_that_does_not_fit_is_named_with_its_row(encoder, bad, message):
    for cut in (ALONE, LARGE):
        rows = fl.source([{"x": 1}, {"x": 2}, {"x": bad}, {"x": 0.0}]).map_batches(encoder)
        with cut_by(cut), pytest.raises(fl.DataError, match=f"row 2 .*column 'x' {message}"):
            list(rows.rows(workers=0))


def test_a_bad_item_of_a_list_is_named_with_its_row():
    for bad in ("a", [{}]):
        with pytest.raises(fl.DataError, match="row 2: column 'x' holds"):
            hashed([["a", "b"], None, bad], lists=True)


STEPS = [
    fl.Log1p("x", negative="signed"),
    fl.Hash(["word", "flag"], 1 << 30),
    fl.Hash("seq", 99, lists=True),
    fl.Stack(["x", "n"], into="dense", dtype="float64"),
    fl.Stack(["word", "flag"], into="ids", dtype="int32"),
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dicts", "jsonl", "parquet"])
def test_the_encoders_keep_the_contract_on_untidy_rows(kind, tmp_path):
    data = one_by_one = stored_as(kind, untidy(20), tmp_path)
    for step in STEPS:
        one_by_one = one_by_one.map_batches(step)
    together = data.map_batches(data.fit(*STEPS))
    check_contract(together.shuffle(8), list(one_by_one.rows(workers=0)), resumes=1)
    check_batches(together, 3)


def test_fit_learns_from_what_the_encoders_before_it_give(tmp_path):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 1000, (2, 200))
    data = fl.source({"a": a, "b": b, "item": a % 7, "city": ["x", "y"] * 100})
    encoder = data.fit(
        fl.Log1p(["a", "b"]),
        fl.Stack(["a", "b"], into="dense", dtype="float32"),
        fl.Scale("dense"),
        fl.Categories("city"),
        fl.Hash("item", 50),
        fl.Stack(["city", "item"], into="ids", dtype="int64"),
    )
    encoder.save(path := tmp_path / "encoder.json")
    assert json.loads(path.read_text())["feedline_encoder"] == 2
    loaded = fl.Encoder.load(path)
    assert loaded == pickle.loads(pickle.dumps(encoder)) == encoder
    assert loaded.sizes == {"city": 3, "item": 51}
    batch = next(iter(fl.Loader(data.map_batches(loaded), 200, workers=0)))
    expected = StandardScaler().fit_transform(np.log1p(np.stack([a, b], 1)))
    np.testing.assert_allclose(batch["dense"], expected, atol=1e-5)
    assert batch["ids"].tolist() == [[n % 2, reference(str(a[n] % 7), 50)] for n in range(200)]


def test_fit_reads_no_row_where_there_is_nothing_to_learn():
    endless = fl.source([{"x": 1}]).map(lambda row: 1 / 0).repeat()
    assert endless.fit(fl.Hash("x", 9)) == fl.Hash("x", 9) != fl.Hash("x", 8)


def test_what_an_earlier_release_can_read_is_still_saved_as_format_1(tmp_path):
    encoder = fl.source([{"x": 1, "c": "a"}]).fit(fl.Scale("x"), fl.Categories("c"))
    encoder.save(tmp_path / "encoder.json")
    saved = json.loads((tmp_path / "encoder.json").read_text())
    assert (saved["feedline_encoder"], list(saved["columns"])) == (1, ["x", "c"])


@pytest.mark.parametrize(
    "step",
    [
        {"columns": {"x": {"kind": "hash", "buckets": 0, "lists": False}}},
        {"columns": {"x": {"kind": "log1p", "negative": "?", "fill": None, "dtype": "float32"}}},
        {"stack": {"columns": [], "into": "y", "dtype": "int64", "fill": None}},
    ],
)
def test_a_damaged_step_is_refused(tmp_path, step):
    (tmp_path / "encoder.json").write_text(json.dumps({"feedline_encoder": 2, "steps": [step]}))
    with pytest.raises(fl.StateError, match="is damaged"):
        fl.Encoder.load(tmp_path / "encoder.json")


def test_a_cache_is_found_by_the_encoders_arguments(tmp_path):
    for buckets in (1000, 999, 1000):
        hashing = fl.source([{"x": "a"}]).map_batches(fl.Hash("x", buckets))
        assert list(hashing.cache(tmp_path, workers=0).rows()) == [{"x": reference("a", buckets)}]
    assert len({part.parent for part in tmp_path.rglob("part-*")}) == 2


def test_arguments_are_checked_before_any_row_is_read():
    data = fl.source([{"x": 1, "z": 2}])
    for attempt, message in [
        (lambda: fl.Log1p([]), "at least one column"),
        (lambda: fl.Log1p("x", negative="clip"), "negative must be"),
        (lambda: fl.Log1p("x", fill=math.nan), "fill must be a finite number"),
        (lambda: fl.Hash("x", 1e6), "buckets must be an integer"),
        (lambda: fl.Hash("x", ALL + 1), "at most 2"),
        (lambda: fl.Hash(["x", "z"], {"x": 5}), "for each of the columns 'x', 'z'"),
        (lambda: fl.Stack({"x", "z"}, into="y", dtype="int64"), "set's order"),
        (lambda: fl.Stack("x", into="y", dtype="int32", fill=0.5), "that int32 holds"),
        (lambda: data.map_batches(fl.Hash("xx", 5)), r"map_batches\(Hash\).* Did you mean 'x'"),
        (lambda: data.fit(fl.Log1p("y")), "no column 'y'"),
        (lambda: data.fit(stack("int64"), fl.Scale("x")), "moved it into 'y'"),
        (lambda: data.fit(fl.Scale("x"), stack("float32"), fl.Scale("y")), "Call fit twice"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            attempt()
