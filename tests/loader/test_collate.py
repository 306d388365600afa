import datetime
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from contract import LARGE, cut_by

import feedline as fl


def batch_of(rows, **options):
    pipeline = rows if isinstance(rows, fl.Pipeline) else fl.source(rows)
    (batch,) = fl.Loader(pipeline, 100, workers=0, **options)
    return batch


def lists(batch):
    return {name: np.asarray(values).tolist() for name, values in batch.items()}


@pytest.fixture(params=[list, pa.Table.from_pylist], ids=["objects", "arrow"])
def stored(request):
    """A batch must not show how its rows were held."""
    return request.param


def test_numbers_keep_their_type_and_other_values_stay_lists():
    day = datetime.date(2020, 1, 2)
    table = pa.table({"f": pa.array([0.5], pa.float32()), "u": pa.array([3], pa.uint8())})
    for name, value in {"flag": True, "word": "a", "raw": b"a", "day": day}.items():
        table = table.append_column(name, pa.array([value]))
    batch = batch_of(table)
    assert [batch[name].dtype for name in ("f", "u", "flag")] == [np.float32, np.uint8, np.bool_]
    assert [batch[name] for name in ("word", "raw", "day")] == [["a"], [b"a"], [day]]


def test_a_missing_float_is_nan_and_a_missing_integer_needs_a_value(stored):
    rows = stored([{"x": 1.5, "n": 1}, {"x": None, "n": None}])
    batch = batch_of(rows)
    np.testing.assert_array_equal(batch["x"], [1.5, np.nan])
    assert batch["n"] == [1, None]
    assert lists(batch_of(rows, pad={"x": 0, "n": -1})) == {"x": [1.5, 0], "n": [1, -1]}
    assert batch_of(rows, pad={"n": 0.5})["n"].tolist() == [1, 0.5]


def test_tokens_are_padded_as_int64_with_a_mask_and_ignored_labels(stored):
    rows = [{"input_ids": [5, 6], "labels": [5, 6]}, {"input_ids": [7], "labels": [7]}]
    batch = batch_of(stored(rows), pad={"input_ids": 9})
    assert lists(batch) == {
        "input_ids": [[5, 6], [7, 9]],
        "attention_mask": [[1, 1], [1, 0]],
        "labels": [[5, 6], [7, -100]],
    }
    assert {values.dtype for values in batch.values()} == {np.dtype(np.int64)}


def test_each_tokenised_column_gets_its_tokenizers_padding_and_its_own_mask():
    pairs = fl.source([{"q": "a", "d": "bc"}, {"q": "", "d": "d"}])
    for name in "qd":
        pairs = pairs.tokenize("bytes", column=name, into=name, eos=False)
    assert lists(batch_of(pairs)) == {
        "q": [[97], [256]],
        "q_attention_mask": [[1], [0]],
        "d": [[98, 99], [100, 256]],
        "d_attention_mask": [[1, 1], [1, 0]],
    }


def test_a_mask_in_the_data_is_padded_and_not_replaced(stored):
    rows = [
        {"input_ids": [5, 6], "attention_mask": [0, 1]},
        {"input_ids": [7], "attention_mask": [1]},
    ]
    assert batch_of(stored(rows))["attention_mask"].tolist() == [[0, 1], [1, 0]]


def test_packed_rows_get_no_mask():
    packed = fl.source([{"text": "abc"}]).tokenize("bytes").pack(3)
    for pipeline in (packed, packed.map(dict)):
        batch = batch_of(pipeline)
        assert list(batch) == ["input_ids", "position_ids", "labels"]
        assert {values.dtype for values in batch.values()} == {np.dtype(np.int64)}


@pytest.mark.parametrize("length", [2, 300])
def test_other_sequences_are_padded_and_get_a_length(stored, length):
    batch = batch_of(stored([{"x": [0.5] * length}, {"x": None}, {"x": []}, {"x": [2.0]}]))
    zeros = [0.0] * length
    assert lists(batch) == {
        "x": [[0.5] * length, zeros, zeros, [2.0, *zeros[1:]]],
        "x_length": [length, 0, 0, 1],
    }


def test_sequences_of_equal_vectors_are_padded_and_others_stay_lists(stored):
    boxes = batch_of(stored([{"x": [[1, 2], [3, 4]]}, {"x": [[5, 6]]}]))
    assert lists(boxes) == {"x": [[[1, 2], [3, 4]], [[5, 6], [0, 0]]], "x_length": [2, 1]}
    for cells in ([[[1], [2, 3]]], [["a"], []], [[1, None]], [[{"a": 1}]]):
        assert batch_of(stored([{"x": cell} for cell in cells])) == {"x": cells}


def test_recordings_are_padded_along_time_and_images_are_not_padded():
    rows = [
        {"sound": np.ones((2, n), np.float32), "image": np.ones((n, 2, 3), np.uint8)}
        for n in (3, 1)
    ]
    batch = batch_of(rows)
    assert batch["sound"].dtype == np.float32
    assert batch["sound"].tolist() == [[[1, 1, 1]] * 2, [[1, 0, 0]] * 2]
    assert batch["sound_length"].tolist() == [3, 1]
    assert [image.shape for image in batch["image"]] == [(3, 2, 3), (1, 2, 3)]
    assert batch_of(rows[:1] * 2)["image"].shape == (2, 3, 2, 3)


@pytest.mark.parametrize("fill", [-1, 1000, 0.25, np.nan])
def test_a_column_is_widened_for_padding_that_it_cannot_hold(fill):
    rows = [{"x": np.array(cell, np.uint8)} for cell in ([255, 1], [2])]
    np.testing.assert_array_equal(batch_of(rows, pad={"x": fill})["x"], [[255, 1], [2, fill]])


def test_arrow_batches_keep_nulls_and_ragged_lists(stored):
    rows = [{"x": [1, 2], "s": "a"}, {"x": None, "s": None}]
    assert pa.table(batch_of(stored(rows), format="arrow")).to_pylist() == rows


def test_an_arrow_batch_does_not_keep_its_block_alive():
    loader = fl.Loader(fl.source(pa.table({"n": np.arange(100_000)})), 4, format="arrow")
    assert next(iter(loader))["n"].get_total_buffer_size() < 100


def test_collate_gets_the_rows_and_its_exception_is_the_cause(stored):
    rows = [{"x": [1, 2], "s": "a"}, {"x": [3], "s": "b"}]
    assert batch_of(stored(rows), collate=tuple) == tuple(rows)
    with pytest.raises(fl.DataError, match="collate failed with KeyError") as caught:
        batch_of(rows, collate=lambda rows: rows[0]["y"])
    assert isinstance(caught.value.__cause__, KeyError)


def scribble(value):
    if isinstance(value, np.ndarray):
        value[...] = 0
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            scribble(item)
        value.clear()


@pytest.mark.parametrize("collate", [None, list])
def test_changing_a_batch_changes_no_other_batch_and_no_later_epoch(collate):
    rows = [
        {"n": n, "v": np.ones(2), "tags": ["a"], "meta": {"k": [n]}, "image": np.ones((n, 1, 3))}
        for n in range(1, 5)
    ]
    loader = fl.Loader(fl.source(rows), 2, collate=collate)
    wanted = [repr(batch) for batch in loader]
    for _ in range(2):
        for batch, text in zip(loader, wanted, strict=True):
            assert repr(batch) == text
            scribble(batch)


def test_arrays_own_their_memory():
    batch = batch_of(pa.table({"n": np.arange(4), "x": [[1.0], [], [2.0], []]}))
    assert all(values.flags.owndata and values.flags.writeable for values in batch.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "pandas"}, "format must be one of"),
        ({"pad": 0}, "pad must be a dict"),
        ({"pad": {"y": 0}}, "no column 'y'"),
        ({"pad": {"x": "zero"}}, "must be a number"),
        ({"pad": {"x": 0}, "collate": list}, "pad has no effect"),
        ({"collate": "stack"}, "collate must be a function"),
        ({"format": "arrow", "device": "cpu"}, "give tensors"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        batch_of(pa.table({"x": [[1], []]}), **options)


def test_values_that_fit_no_arrow_type_are_named():
    with pytest.raises(fl.DataError, match="'x' fits no Arrow type"):
        batch_of([{"x": 1}, {"x": "a"}], format="arrow")


def first_length(rows):
    return len(rows[0]["x"]) + rows[0]["x"][0]


@pytest.mark.parametrize("options", [{"collate": first_length}, {"format": "arrow"}, {}])
def test_the_batches_before_one_that_cannot_be_collated_are_delivered(options):
    rows = [{"x": [1], "x_length": 1}] * 6 + [{"x": [None], "x_length": 1}, {"x": [{}, 1]}]
    if not options:
        rows[6:] = [{"x": [1], "x_length": 2}] * 2
    with cut_by(LARGE):
        loader = fl.Loader(fl.source(rows), 2, **options)
        batches = iter(loader)
        assert len(list(islice(batches, 3))) == 3
        state = loader.state_dict()
        with pytest.raises(fl.DataError):
            next(batches)
    assert loader.state_dict() == state
