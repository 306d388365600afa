"""Values keep their meaning on the way through functions and into batches."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl

INSTANTS = [1_700_000_000_123_456_789, 1_700_000_000_123_456_790]


@pytest.mark.parametrize("step", ["map", "map_batches"])
@pytest.mark.parametrize(
    "values",
    [
        pa.array(INSTANTS, pa.timestamp("ns")),
        pa.array(INSTANTS, pa.timestamp("ns", "UTC")),
        pa.array(INSTANTS, pa.duration("ns")),
        pa.array([1, 2**63 + 1], pa.uint64()),
    ],
    ids=lambda values: str(values.type),
)
def test_a_function_that_changes_nothing_loses_no_digit(tmp_path, step, values):
    same = getattr(fl.source(pa.table({"x": values})), step)(lambda given: given)
    assert fl.Loader(same, 2, format="arrow").peek()["x"] == values
    (part,) = same.write_parquet(tmp_path / "out", types={"x": values.type})
    assert pq.read_table(part)["x"].combine_chunks() == values


def test_numpy_times_from_a_function_stay_times():
    times = fl.source({"n": [0, 1]}).map_batches(lambda _: {"t": np.array(INSTANTS, "M8[ns]")})
    assert fl.Loader(times, 2, format="arrow").peek()["t"] == pa.array(INSTANTS, pa.timestamp("ns"))


def test_a_time_beyond_pythons_names_its_column():
    table = fl.source({"t": pa.array([0] * 64 + [1_700_000_000_000], pa.timestamp("s"))})
    for batches in (table.rows(), fl.Loader(table, 65), table.map(lambda row: row).rows()):
        with pytest.raises(fl.DataError, match=r"Column 't' holds a timestamp\[s\] that Python"):
            list(batches)


def test_pad_fills_a_missing_float_whether_it_is_null_or_nan():
    table = fl.source(pa.table({"x": pa.array([1, None, np.nan], pa.float32())}))
    for pipeline in (table, table.map_batches(lambda batch: batch)):
        assert fl.Loader(pipeline, 3, pad={"x": -1}).peek()["x"].tolist() == [1, -1, -1]


def test_a_missing_integer_that_keeps_a_column_from_being_a_tensor_is_pointed_out():
    table = fl.source({"age": [30, None]})
    with pytest.warns(fl.FeedlineWarning, match="pad={'age': value}"):
        assert fl.Loader(table, 2, format="torch", workers=0).peek() == {"age": [30, None]}


def test_a_column_of_lengths_in_the_data_must_agree_with_the_padding():
    def batch(lengths):
        return fl.Loader(fl.source({"x": [[1.0], [2.0, 3.0]], "x_length": lengths}), 2).peek()

    assert batch([1, 2])["x_length"].tolist() == [1, 2]
    with pytest.raises(fl.DataError, match=r"holds 0\.3 where the length is 1\. Rename"):
        batch([0.3, 0.7])


def test_the_order_of_a_splits_names_moves_no_row():
    numbers = fl.source({"n": range(200)})
    first, second = (
        numbers.split({"val": 0.1, "train": 0.9}),
        numbers.split({"train": 0.9, "val": 0.1}),
    )
    assert list(first) == ["val", "train"]
    assert list(first["val"].rows()) == list(second["val"].rows()) != []


BIG = 2**53 + 1
INEXACT = [
    [BIG, 0.5],
    [0.5, None, BIG],
    [True, 2],
    [1.5, True],
    [2**63, -1],
    [np.uint64(2**63 + 1), np.int64(-1)],
    [np.float32(1), np.int64(BIG)],
    [[BIG], [0.5, 1.5]],
    [[BIG, 0.5]],
    [[1.5, True], []],
    [[[2]], [[True]]],
    [[2**63 + 1], [-1]],
    [np.array([BIG]), np.array([0.5])],
    [np.array([2]), np.array([True, False])],
    [np.full((1, 1, 1), BIG), np.full((1, 1, 1), 0.5)],
    [{"a": 1.5}, {"a": True}],
    ["a", b"b"],
    [datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 3)],
    [datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)],
]


def batch_of(cells, **options):
    return fl.Loader(fl.source([{"x": cell} for cell in cells]), 9, workers=0, **options).peek()


@pytest.mark.parametrize("cells", INEXACT, ids=repr)
def test_values_that_share_no_type_are_never_changed(cells):
    assert repr(batch_of(cells)) == repr({"x": cells})
    with pytest.raises(fl.DataError, match="'x' fits no Arrow type"):
        batch_of(cells, format="arrow")


def test_numbers_that_share_no_type_are_no_tensor_and_that_is_pointed_out():
    with pytest.warns(fl.FeedlineWarning, match="No one type holds the numbers of column 'x'"):
        assert batch_of([BIG, 0.5], format="torch") == {"x": [BIG, 0.5]}


def test_values_that_do_share_a_type_get_it():
    assert batch_of([2**60, 0.5])["x"].tolist() == [2**60, 0.5]
    assert batch_of([[1], [0.5]])["x"].dtype == np.float64
    assert batch_of([True, None], pad={"x": -1})["x"].tolist() == [1, -1]
    for cells in ([[1], [2**63 + 1]], [{"a": 2**63 + 1}, None], [BIG, None]):
        assert batch_of(cells, format="arrow")["x"].to_pylist() == cells


def test_padding_costs_no_digit():
    assert batch_of([BIG, None], pad={"x": 0.5})["x"] == [BIG, 0.5]
    with pytest.raises(fl.DataError, match="no type holds both"):
        batch_of([[BIG], []], pad={"x": np.nan})


@pytest.mark.parametrize("kind", [pa.list_(pa.uint64()), pa.list_(pa.uint64(), 1)])
def test_ids_that_int64_cannot_hold_stay_unsigned(kind):
    table = fl.source({"input_ids": pa.array([[2**63 + 1]], kind)})
    assert fl.Loader(table, 1).peek()["input_ids"].tolist() == [[2**63 + 1]]


def test_an_image_is_not_made_a_list_to_find_its_type():
    class Image(np.ndarray):
        def tolist(self):
            raise AssertionError

    assert batch_of([np.ones((4, 4, 3), np.uint8).view(Image)])["x"].shape == (1, 4, 4, 3)


def test_numpy_flags_are_filled_as_pythons_are():
    assert batch_of([np.True_, None], pad={"x": -1})["x"].tolist() == [1, -1]
    assert batch_of([np.True_, None], pad={"x": False})["x"].dtype == bool


def test_arrays_without_axes_are_padded_beside_plain_numbers():
    assert batch_of([[np.array(1.5), 2.5], [1]])["x"].tolist() == [[1.5, 2.5], [1, 0]]


def test_string_views_from_a_function_can_be_shuffled():
    def as_views(table):
        return {"x": pa.array(table["x"].to_pylist(), pa.string_view())}

    views = fl.source({"x": list("abcd")}).map_batches(as_views, format="arrow")
    assert sorted(row["x"] for row in views.shuffle().rows()) == list("abcd")


@pytest.mark.parametrize("form", ["numpy", "arrow"])
def test_files_may_have_more_categories_between_them_than_their_indices_hold(tmp_path, form):
    words = [str(n) for n in range(200)]
    for n, own in enumerate([words[:100], words[100:]]):
        cells = pa.array(own, pa.dictionary(pa.int8(), pa.string()))
        pq.write_table(pa.table({"x": cells}), tmp_path / f"{n}.parquet")
    (batch,) = fl.Loader(fl.read(tmp_path).shuffle(), 200, format=form)
    assert sorted(map(str, batch["x"])) == sorted(words)
