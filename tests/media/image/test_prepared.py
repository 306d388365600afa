"""Sizes from a column, smaller copies for a cache, and images that are pixels already."""

import io

import numpy as np
import pyarrow as pa
import pytest
from contract import check_contract
from media_files import encoded, picture
from PIL import Image

import feedline as fl
from feedline.pipeline import op_of
from feedline.plan.logical import is_io_bound

RANDOM = {"size": (20, 24), "crop": "random", "flip": True}


def decoded(*cells, **options):
    pipeline = fl.source([{"x": cell} for cell in cells]).decode_image("x", **options)
    return [row["x"] for row in pipeline.rows(workers=0)]


def in_buckets(sizes, **options):
    rows = [{"x": encoded(picture(), "PNG"), "size": size, "b": [0, 0, 96, 64]} for size in sizes]
    return fl.source(rows).decode_image("x", size="size", **options)


def test_a_column_gives_each_row_its_size():
    rows = list(in_buckets([(8, 24), [24.0, 8.0], np.array([5, 6]), 7], crop="center").rows())
    for row, size in zip(rows, [(8, 24), (24, 8), (5, 6), 7], strict=True):
        (expected,) = decoded(encoded(picture(), "PNG"), size=size, crop="center")
        assert np.array_equal(row["x"], expected)


def test_a_random_crop_has_the_shape_of_its_bucket():
    square = {"x": encoded(picture(200, 200)), "size": (10, 40), "b": [99, 99, 101, 101]}
    options = {"crop": "random", "scale": (0.2, 0.25), "ratio": (1, 1), "boxes": "b"}
    rows = fl.source([square] * 40).decode_image("x", size="size", **options).rows()
    sides = np.array([row["b"][0, 2:] - row["b"][0, :2] for row in rows])
    assert np.isclose(*sides[sides.min(axis=1) > 0].T, rtol=0.03).sum() >= 5


@pytest.mark.parametrize("size", [None, (0, 4), (4, 4, 3), (4.5, 4), "44", (10**5, 10**5)])
def test_a_cell_that_is_no_size_makes_a_bad_row(size):
    with pytest.raises(fl.DataError, match=r"must hold a side or \(height, width\)|max_pixels"):
        list(in_buckets([size]).rows())


def test_the_contract_holds_with_sizes_from_a_column():
    sizes = [(2, 6), (6, 2), None, (4, 4)] * 2
    check_contract(in_buckets(sizes, crop="random", boxes="b", on_error="mask").shuffle())


@pytest.mark.parametrize(
    ("sides", "shape"),
    [((96, 64), (32, 48)), ((50, 99), (63, 32)), ((32, 90), (90, 32)), ((200, 9), (9, 200))],
)
def test_short_side_keeps_the_shape_and_never_enlarges(sides, shape):
    (image,) = decoded(encoded(picture(*sides), "PNG"), short_side=32)
    expected = picture(*sides).resize(shape[::-1], Image.BILINEAR)
    assert np.abs(image - np.asarray(expected, int)).max() <= 2


def test_a_jpeg_copy_is_upright_and_quality_sets_its_size():
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encoded(picture(192, 128), exif=exif)
    (pixels,) = decoded(file, short_side=64)
    (copy,), (rough,) = (decoded(file, short_side=64, format="jpeg", quality=q) for q in (95, 20))
    opened = Image.open(io.BytesIO(copy))
    assert (opened.format, opened.size, dict(opened.getexif())) == ("JPEG", (64, 96), {})
    assert np.abs(np.asarray(opened, int) - pixels).mean() < 3
    assert len(rough) < len(copy) / 2
    (gray,) = decoded(file, short_side=64, format="jpeg", gray=True)
    assert Image.open(io.BytesIO(gray)).mode == "L"


@pytest.mark.parametrize("mode", ["RGB", "L", "LA", "RGBA", "I;16", "F", "1"])
@pytest.mark.parametrize("gray", [False, True])
def test_arrays_and_pil_images_are_cropped_as_their_files_are(mode, gray):
    levels = np.asarray(picture().convert("L"))
    wide = {"I;16": levels * np.uint16(257), "F": levels / np.float32(255)}
    image = Image.fromarray(wide[mode]) if mode in wide else picture().convert(mode)
    if mode.endswith("A"):
        image.putalpha(picture(seed=1).convert("L"))
    file = encoded(image, "TIFF")
    expected = decoded(*[file] * 4, gray=gray, **RANDOM)
    for cell in (np.asarray(image), image, Image.open(io.BytesIO(file))):
        assert np.array_equal(decoded(*[cell] * 4, gray=gray, **RANDOM), expected)


def test_pixels_may_be_a_view_or_lie_in_a_table():
    pixels = np.asarray(picture(12, 8))
    expected = decoded(pixels, **RANDOM)
    for cell in (np.asfortranarray(pixels), pixels[::-1].copy()[::-1], pixels.tolist()):
        assert np.array_equal(decoded(cell, **RANDOM), expected)
    fixed = pa.list_(pa.list_(pa.list_(pa.uint8(), 3), 12), 8)
    for table in ({"x": pixels[None]}, pa.table({"x": pa.array([pixels.tolist()], fixed)})):
        (row,) = fl.source(table).decode_image("x").rows()
        assert np.array_equal(row["x"], pixels)
        assert not np.shares_memory(row["x"], pixels)


@pytest.mark.parametrize(
    ("array", "problem"),
    [
        (np.zeros((3, 8, 8), np.uint8), "transpose"),
        (np.zeros(12, np.uint8), "height x width"),
        (np.zeros((0, 8, 3), np.uint8), "8 x 0 pixels"),
        (np.full((8, 8, 3), 200.0), "must hold 0 to 1"),
        (np.full((8, 8, 3), 300), "must hold 0 to 255"),
        ([[1, 2], [3]], "the cell must hold"),
    ],
)
def test_an_array_that_is_no_image_makes_a_bad_row(array, problem):
    with pytest.raises(fl.DataError, match=problem):
        decoded(array)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["numpy", "jpeg"])
def test_prepared_images_get_new_crops_in_each_epoch_and_their_annotations_follow(tmp_path, form):
    rows = []
    for n in range(6):
        ids = np.zeros((48 + 8 * n, 64), np.uint8)
        ids[12:36, 16:48] = 9
        image, mask = (encoded(Image.fromarray(each), "PNG") for each in (ids * 28, ids))
        rows.append({"x": image, "m": mask, "b": [[16, 12, 48, 36]]})
    annotated = {"mask": "m", "boxes": "b"}
    smaller = fl.source(rows).decode_image("x", short_side=32, format=form, **annotated)
    crops = smaller.cache(tmp_path, key="v1").shuffle().decode_image("x", **RANDOM, **annotated)
    loader = fl.Loader(crops, 6, collate=list)
    seen = [row for _ in range(2) for batch in loader for row in batch]
    assert len({row["x"].tobytes() for row in seen}) == 12
    for row in seen:
        left, top, right, bottom = row["b"][0]
        assert (row["m"] == 9).mean() == pytest.approx(
            (right - left) * (bottom - top) / 480, abs=0.2
        )
        assert ((row["x"][..., 0] > 126) == (row["m"] == 9)).mean() > 0.9
    check_contract(crops, resumes=4)


def test_only_a_step_that_may_fetch_gets_more_tasks_than_cpus(tmp_path):
    rows = fl.source([{"x": encoded(picture()), "m": "mask.png"}])
    cached = rows.decode_image("x").cache(tmp_path, key="v1").shuffle()
    steps = [cached.decode_image("x"), cached.decode_image("x", mask="m")]
    steps += [cached.map(dict).decode_image("x"), rows.decode_image("x")]
    assert [is_io_bound(op_of(each, "test")) for each in steps] == [False, True, True, True]


def test_each_new_option_makes_a_cache_of_its_own(tmp_path):
    rows = fl.source([{"x": encoded(picture())}])
    each = [{}, {"raw": True}, {"short_side": 8}, {"short_side": 9}, {"format": "jpeg"}]
    each += [{"format": "jpeg", "quality": 50}]
    for options in [*each, {"raw": False, "mask": None}, {"format": "jpeg", "quality": 90}]:
        rows.decode_image("x", **options).cache(tmp_path, key="v1")
    assert len(list(tmp_path.iterdir())) == len(each)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"short_side": 0}, "short_side"),
        ({"short_side": 256, "size": 224}, "crop_fraction=0.875"),
        ({"quality": 80}, 'quality is for format="jpeg"'),
        ({"format": "jpeg", "quality": 101}, "from 1 to 100"),
        ({"format": "jpeg", "normalize": True}, "are for arrays"),
        ({"size": "bucket"}, "no column 'bucket'"),
    ],
)
def test_arguments_are_checked_when_the_pipeline_is_built(options, problem):
    with pytest.raises(fl.ArgumentError, match=problem):
        fl.source({"x": [b""]}).decode_image("x", **options)
