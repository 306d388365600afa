import io
import pickle
import warnings

import numpy as np
import pyarrow as pa
import pytest
import torch
from contract import check_batches
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import tv_tensors

import feedline as fl
from feedline.loader.jax_arrays import _check_not_padded


def batch_of(rows, **options):
    pipeline = rows if isinstance(rows, fl.Pipeline) else fl.source(rows)
    (batch,) = fl.Loader(pipeline, 100, workers=0, **options)
    return batch


def padded(cells, pad, **options):
    return batch_of([{"x": cell} for cell in cells], pad={"x": pad}, **options)


def mapped(cells):
    """A source would make arrays of the tensors."""
    numbers = fl.source({"n": np.arange(len(cells))})
    return numbers.map(lambda row: {"x": cells[row["n"]]})


def numbered(*shape, dtype=np.float32):
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


BOXES = [numbered(2, 4), numbered(0, 4), None, numbered(1, 4)]


def as_lists(cells):
    return [None if cell is None else cell.tolist() for cell in cells]


def as_table(cells, kind):
    return fl.source(pa.table({"x": pa.array(as_lists(cells), kind)}))


HELD = {
    "arrays": mapped,
    "tensors": lambda cells: mapped([c if c is None else torch.from_numpy(c) for c in cells]),
    "lists": lambda cells: mapped(as_lists(cells)),
    "lists of arrays": lambda cells: mapped([c if c is None else list(c) for c in cells]),
    "arrow": lambda cells: as_table(cells, pa.list_(pa.list_(pa.float32()))),
    "arrow of a fixed width": lambda cells: as_table(cells, pa.list_(pa.list_(pa.float32(), 4))),
}


@pytest.mark.parametrize("held", HELD)
def test_boxes_are_padded_however_they_are_held(held):
    batch = batch_of(HELD[held](BOXES), pad={"x": fl.Pad(-1, axis=0)})
    none = [-1] * 4
    assert list(batch) == ["x", "x_length"]
    assert batch["x"].tolist() == [BOXES[0].tolist(), [none] * 2, [none] * 2, [[1, 2, 3, 4], none]]
    assert batch["x"].dtype == (np.float64 if held == "lists" else np.float32)
    assert batch["x_length"].tolist() == [2, 0, 0, 1]


@pytest.mark.parametrize("held", ["arrays", "tensors", "arrow of a fixed width"])
@pytest.mark.parametrize("length", [None, 3])
def test_a_batch_without_a_box_keeps_its_shape_and_type(held, length):
    batch = batch_of(HELD[held](BOXES[1:3]), pad={"x": fl.Pad(axis=0, length=length)})
    assert (batch["x"].shape, batch["x"].dtype) == ((2, length or 0, 4), np.float32)
    assert batch["x_length"].tolist() == [0, 0]


def test_empty_lists_take_the_type_that_the_source_has():
    rows = fl.source([{"labels": [0.5], "x": [[1, 2]]}, {"labels": [], "x": []}]).skip(1)
    batch = batch_of(rows, pad={"labels": fl.Pad(-1, length=2)})
    assert (batch["labels"].tolist(), batch["labels"].dtype) == ([[-1, -1]], np.float64)
    with pytest.warns(fl.FeedlineWarning, match="does not tell how wide"):
        assert batch_of(rows, pad={"x": fl.Pad(axis=0)})["x"].shape == (1, 0, 0)


@pytest.mark.slow
@given(st.data())
def test_each_row_is_padded_as_numpy_pads_it(data):
    ndim = data.draw(st.integers(1, 4))
    axes = data.draw(st.lists(st.integers(0, ndim - 1), min_size=1, unique=True))
    sizes = [st.integers(0, 4) if axis in axes else st.just(2) for axis in range(ndim)]
    shapes = np.array(data.draw(st.lists(st.tuples(*sizes), min_size=1, max_size=4)))
    length, multiple = data.draw(st.sampled_from([(None, None), (4, None), (None, 3), (6, 3)]))
    named = tuple(axis - ndim * data.draw(st.booleans()) for axis in axes)
    cells = [numbered(*shape, dtype=np.int16) for shape in shapes]
    batch = padded(cells, fl.Pad(-7, axis=named, length=length, multiple=multiple))
    wanted = shapes.max(axis=0)
    wanted[axes] = length or -(-wanted[axes] // (multiple or 1)) * (multiple or 1)
    widths = [[(0, more) for more in wanted - cell.shape] for cell in cells]
    rows = [np.pad(c, w, constant_values=-7) for c, w in zip(cells, widths, strict=True)]
    np.testing.assert_array_equal(batch["x"], np.stack(rows), strict=True)
    assert batch["x_length"].tolist() == shapes[:, axes].tolist()


def test_rows_that_are_equally_long_still_get_their_length():
    batch = batch_of({"x": np.ones((2, 3), np.float32)}, pad={"x": fl.Pad(length=5)})
    assert batch["x"].tolist() == [[1, 1, 1, 0, 0]] * 2
    assert batch["x_length"].tolist() == [3, 3]


def test_each_axis_may_have_a_length_or_a_multiple_of_its_own():
    pad = fl.Pad(255, axis=[0, 1], length=(4, None), multiple=(None, 8))
    batch = padded([np.ones((2, 9), bool), np.ones((3, 1), bool)], pad)
    assert (batch["x"].shape, batch["x"].dtype) == ((2, 4, 16), np.uint8)
    assert (batch["x"] == 255).sum() == 2 * 4 * 16 - 21


def test_lists_of_images_come_with_the_size_of_each():
    small, large = numbered(1, 2, 3, dtype=np.uint8), numbered(3, 1, 3, dtype=np.uint8)
    assert padded([[small] * 2, []], fl.Pad(axis=0))["x"].shape == (2, 2, 1, 2, 3)
    batch = padded([[small, large], [], [large]], fl.Pad(axis=(0, 1, 2)))
    assert batch["x"].shape == (3, 2, 3, 2, 3)
    assert batch["x_length"].tolist() == [[2, 3, 2], [0, 0, 0], [1, 3, 1]]
    assert batch["x_item_length"].tolist() == [[[1, 2], [3, 1]], [[0, 0]] * 2, [[3, 1], [0, 0]]]
    np.testing.assert_array_equal(batch["x"][0, 0, :1], small)
    np.testing.assert_array_equal(batch["x"][0, 1, :, :1], large)
    assert batch["x"].sum() == small.sum() + 2 * large.sum()


@pytest.mark.parametrize("stored", [list, pa.Table.from_pylist])
def test_lists_of_lists_of_several_lengths(stored):
    rows = stored([{"x": [[1], [], [2, 3]]}, {"x": [[4]]}])
    batch = batch_of(rows, pad={"x": fl.Pad(axis=(0, 1))})
    assert batch["x"].tolist() == [[[1, 0], [0, 0], [2, 3]], [[4, 0], [0, 0], [0, 0]]]
    assert batch["x_item_length"].tolist() == [[[1], [0], [2]], [[1], [0], [0]]]


@pytest.mark.parametrize("stored", [list, pa.Table.from_pylist])
def test_a_pad_fills_in_no_missing_number(stored):
    batch = batch_of(stored([{"x": [1.0, None]}, {"x": []}]), pad={"x": fl.Pad(9)})
    np.testing.assert_array_equal(batch["x"], [[1, np.nan], [9, 9]])


@pytest.mark.parametrize("stored", [list, pa.Table.from_pylist])
def test_labels_and_masks_follow_the_pad_of_the_tokens(stored):
    rows = [
        {"input_ids": [5, 6, 7][:n], "labels": [5, 6, 7][:n], "loss_mask": [True] * n}
        for n in (3, 1)
    ]
    batch = batch_of(stored(rows), pad={"input_ids": fl.Pad(9, multiple=4)})
    assert batch["input_ids"].tolist() == [[5, 6, 7, 9], [5, 9, 9, 9]]
    assert batch["labels"].tolist() == [[5, 6, 7, -100], [5, -100, -100, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 0, 0, 0]]
    assert batch["loss_mask"].tolist() == batch["attention_mask"].tolist()
    with pytest.warns(fl.FeedlineWarning, match="takes for a token"):
        batch_of(stored(rows), pad={"labels": fl.Pad(length=4)})


def test_packed_rows_that_are_padded_get_a_mask():
    packed = fl.source([{"text": "abc"}]).tokenize("bytes").pack(4)
    assert "attention_mask" not in batch_of(packed, pad={"input_ids": fl.Pad(length=4)})
    batch = batch_of(packed, pad={"input_ids": fl.Pad(length=6)})
    assert {values.shape for values in batch.values()} == {(1, 6)}
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1, 0, 0]]


def test_a_batch_depends_on_its_own_rows_alone():
    rows = [{"x": numbered(n % 3, 4), "y": [n] * (n % 4) if n % 5 else None} for n in range(40)]
    pad = {"x": fl.Pad(axis=0, multiple=2), "y": fl.Pad(-1, length=3)}
    check_batches(fl.source(rows).shuffle(), 2, pad=pickle.loads(pickle.dumps(pad)))


def test_a_row_that_is_too_long_stops_the_run_at_its_batch():
    rows = fl.source([{"x": np.ones(n)} for n in (1, 2, 3, 4)])
    batches = iter(fl.Loader(rows, 2, pad={"x": fl.Pad(length=3)}))
    assert next(batches)["x_length"].tolist() == [1, 2]
    with pytest.raises(fl.DataError, match="length=3, but row 1 of the batch is 4 long"):
        next(batches)


@pytest.mark.parametrize(
    ("cells", "pad", "message"),
    [
        (BOXES, fl.Pad(), r"shapes \(2, 4\) and \(0, 4\). Pass axis=0"),
        ([numbered(1, 2), numbered(2, 3)], fl.Pad(axis=0), r"Pass axis=\(0, 1\)"),
        ([[[1], [2, 3]]], fl.Pad(axis=0), r"Pass axis=\(0, 1\)"),
        ([[[], [2, 3]]], fl.Pad(axis=0), r"Pass axis=\(0, 1\)"),
        ([numbered(2), numbered(2, 2)], fl.Pad(), "equally many axes"),
        ([numbered(2)], fl.Pad(axis=1), "a row has 1 axis"),
        ([numbered(2)], fl.Pad(axis=(0, -1)), "at most once"),
        ([1, 2], fl.Pad(), "give a plain value"),
        ([["cat"]], fl.Pad(), r"holds \['cat'\]"),
        ([[1, None]], fl.Pad(), r"holds \[1, None\]"),
        ([[{"a": 1}]], fl.Pad(), "takes arrays of numbers"),
        ([[True], [2]], fl.Pad(), "bool and int64"),
        ([[2**62 + 1], []], fl.Pad(0.5), "no type holds both"),
    ],
)
def test_rows_that_do_not_fit_are_refused(cells, pad, message):
    with pytest.raises(fl.DataError, match=message):
        padded(cells, pad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": "0"}, "value must be a number"),
        ({"axis": ()}, "axis must be"),
        ({"axis": (0, 0)}, "axis must be"),
        ({"axis": 0.5}, "axis must be"),
        ({"length": 0}, "length must be an integer of at least 1"),
        ({"multiple": 1.5}, "multiple must be an integer"),
        ({"length": (1, 2)}, "one for each axis"),
        ({"length": 10, "multiple": 4}, "no multiple of 4"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.Pad(**options)


def test_varlen_refuses_a_fixed_length():
    with pytest.raises(fl.ArgumentError, match="varlen takes the padding out"):
        batch_of([{"input_ids": [1]}], varlen=True, pad={"input_ids": fl.Pad(length=4)})


@pytest.mark.parametrize(("form", "kind"), [("numpy", np.ndarray), ("torch", torch.Tensor)])
def test_without_a_pad_boxes_stay_a_list_with_one_warning(form, kind):
    rows = fl.source([{"x": numbered(n % 3, 4)} for n in range(30)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = list(fl.Loader(rows, 3, format=form, workers=2))
    (warning,) = caught
    assert "fl.Pad(axis=0)" in str(warning.message)
    assert {type(cell) for batch in batches for cell in batch["x"]} == {kind}
    assert [cell.tolist() for cell in batches[0]["x"]] == as_lists(numbered(n, 4) for n in range(3))


@pytest.mark.parametrize(
    "rows", [[{"x": numbered(2, 4)}] * 2, {"x": np.stack([numbered(2, 4)] * 2)}]
)
def test_none_keeps_a_list_even_of_equal_shapes(rows):
    batch = batch_of(rows, pad={"x": None}, format="torch")
    assert (list(batch), type(batch["x"])) == (["x"], list)
    torch.testing.assert_close(batch["x"], [torch.from_numpy(numbered(2, 4))] * 2)


def test_none_is_no_padding_id():
    with pytest.raises(fl.ArgumentError, match="must be a number"):
        batch_of([{"input_ids": [1]}], pad={"input_ids": None})


@pytest.mark.parametrize("executor", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_tensor_subclasses_and_bfloat16_are_stacked(executor):
    def with_tensors(row):
        image = torch.full((3, 2, 2), row["n"], dtype=torch.uint8)
        return {
            "image": tv_tensors.Image(image),
            "weight": torch.nn.Parameter(image / 2),
            "half": image.bfloat16() / 3,
            "score": torch.tensor(row["n"] / 3, dtype=torch.bfloat16),
        }

    rows = fl.source({"n": np.arange(4)}).map(with_tensors)
    with fl.Loader(rows, 4, format="torch", executor=executor, workers=1) as loader:
        (batch,) = loader
    wanted = torch.utils.data.default_collate([with_tensors({"n": n}) for n in range(4)])
    torch.testing.assert_close(batch, wanted, rtol=0, atol=0)
    assert {type(values) for values in batch.values()} == {torch.Tensor}


def test_bfloat16_stays_a_tensor_among_numpy_arrays_and_is_padded():
    cells = [torch.full((n, 2), 1 / 3, dtype=torch.bfloat16) for n in (2, 1)]
    batch = batch_of(mapped(cells), pad={"x": fl.Pad(-1, axis=0)})
    wanted = torch.nn.utils.rnn.pad_sequence(cells, batch_first=True, padding_value=-1)
    torch.testing.assert_close(batch["x"], wanted, rtol=0, atol=0)
    assert batch_of(mapped([cell.T for cell in cells]))["x_length"].tolist() == [2, 1]


def test_torchvisions_masks_are_not_taken_for_recordings():
    narrow, wide = (tv_tensors.Mask(torch.ones(2, n)) for n in (1, 3))
    assert list(batch_of(mapped([wide, wide]))) == ["x"]
    assert [mask.shape for mask in batch_of(mapped([narrow, wide]))["x"]] == [(2, 1), (2, 3)]


def test_a_list_of_torchvisions_tensors_is_the_batchs_own():
    masks = [tv_tensors.Mask(torch.zeros(2, n)) for n in (1, 3)]
    for mask in batch_of(mapped(masks))["x"]:
        mask += 1
    assert not any(mask.any() for mask in masks)


@pytest.mark.parametrize("rows", [1, 2])
def test_equally_many_boxes_do_not_get_their_width_as_a_length(rows):
    batch = batch_of([{"gt_boxes": np.ones((3, 4)), "boxed_sound": np.ones((2, 9))}] * rows)
    assert list(batch) == ["gt_boxes", "boxed_sound", "boxed_sound_length"]


def png(height, width, mode="RGB"):
    Image.new(mode, (width, height)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_decoded_masks_boxes_and_lists_of_images_are_padded_only_when_asked(tmp_path):
    rows = [{"x": png(4, n), "mask": png(4, n, "L"), "boxes": [[0, 0, 1, 1]]} for n in (4, 5)]
    decoded = fl.source(rows).decode_image("x", mask="mask", boxes="boxes")
    batch = batch_of(decoded)
    assert list(batch) == ["x", "mask", "boxes"]
    assert [mask.shape for mask in batch["mask"]] == [(4, 4), (4, 5)]
    assert list(batch_of(decoded.cache(tmp_path, key="v1"))) == ["x", "mask", "boxes"]
    assert list(batch_of(decoded.rename({"mask": "ids", "boxes": "at"}))) == ["x", "ids", "at"]
    chats = fl.source([{"x": [png(4, 4)] * n} for n in (2, 0)]).decode_image("x")
    for same in (chats, chats.cache(tmp_path, key="v1")):
        lists = batch_of(same.rename({"x": "images"}), format="torch")["images"]
        assert [list(map(type, each)) for each in lists] == [[torch.Tensor] * 2, []]
    assert batch_of(chats, pad={"x": fl.Pad(axis=0)})["x"].shape == (2, 2, 4, 4, 3)


def test_labels_are_padded_also_in_a_batch_that_has_lost_all_its_boxes():
    row = {"x": png(4, 12), "boxes": [[0, 0, 1, 1]], "labels": [7]}
    cropped = fl.source([row]).map(dict)
    cropped = cropped.decode_image("x", size=4, crop="center", boxes="boxes", box_columns="labels")
    batch = batch_of(cropped, pad={"labels": -1, "boxes": fl.Pad(axis=0)})
    assert (batch["labels"].shape, batch["labels_length"].tolist()) == ((1, 0), [0])


def test_sharding_takes_rows_of_several_lengths_only_in_a_fixed_shape():
    rows = [{"input_ids": [1] * n, "x": np.ones((n, 3))} for n in (1, 2)]
    pad = {"input_ids": fl.Pad(length=4), "x": fl.Pad(axis=(0, 1), length=4)}
    batch = batch_of(rows, pad=pad)
    _check_not_padded(batch, fixed=pad)
    for name in pad:
        with pytest.raises(fl.DataError, match="rows of several lengths"):
            _check_not_padded(batch, fixed=[name])


def test_boxes_that_stay_a_list_keep_their_class():
    cells = [
        tv_tensors.BoundingBoxes(numbered(n, 4), format="XYXY", canvas_size=(9, 9)) for n in (1, 2)
    ]
    batch = batch_of(mapped(cells), format="torch", pad={"x": None})
    assert [boxes.canvas_size for boxes in batch["x"]] == [(9, 9)] * 2
