"""Masks and boxes that follow their image, and `raw`."""

import io
import struct
import zlib
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from contract import check_contract
from media_files import encoded, picture
from PIL import Image

import feedline as fl

WIDTH, HEIGHT = 60, 40
BOX = [12, 8, 36, 20]
IDS = np.array([[0, 1, 2], [3, 2, 1]], np.uint8)
STORING = {
    2: Image.FLIP_LEFT_RIGHT,
    3: Image.ROTATE_180,
    4: Image.FLIP_TOP_BOTTOM,
    5: Image.TRANSPOSE,
    6: Image.ROTATE_90,
    7: Image.TRANSVERSE,
    8: Image.ROTATE_270,
}


def decoded(*rows, seed=0, **options):
    return list(fl.source(list(rows)).decode_image("x", **options).rows(seed, workers=0))


def one(row, **options):
    return decoded(row, **options)[0]


def file_of(array, kind="PNG", **options):
    return encoded(Image.fromarray(array), kind, **options)


def mask_of(file, **options):
    return one({"x": np.zeros((2, 3, 3), np.uint8), "m": file}, mask="m", **options)["m"]


def scene():
    """A white box on black, whose id is 7."""
    ids = np.zeros((HEIGHT, WIDTH), np.uint8)
    ids[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 7
    return {"x": file_of((ids > 0) * np.uint8(255)), "m": file_of(ids), "b": [BOX]}


def extent(inside):
    rows, columns = np.nonzero(inside)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def with_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return image


def png(values, bits):
    """Of the depths that Pillow cannot write."""

    def chunk(name, data):
        checksum = struct.pack(">I", zlib.crc32(name + data))
        return struct.pack(">I", len(data)) + name + data + checksum

    digits = values.reshape(len(values), -1, 1) >> np.arange(bits)[::-1] & 1
    lines = np.packbits(digits.reshape(len(values), -1), axis=1)
    colour = {(): 0, (2,): 4, (3,): 2}[values.shape[2:]]
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], bits, colour, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + line.tobytes() for line in lines))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")
    )


def tiff(values, tags=()):
    """Compressed, in the byte order of `values`, and with a plane for each channel."""
    order, planes = values.dtype.str[0].replace("|", "<"), np.atleast_3d(values).transpose(2, 0, 1)
    strips = [zlib.compress(plane.tobytes()) for plane in planes]
    count, sizes = len(strips), list(map(len, strips))
    fields = {256: [values.shape[1]], 257: [len(values)], 258: [8 * values.itemsize] * count}
    fields |= {259: [8], 262: [1], 273: 8 + np.cumsum([0, *sizes[:-1]]), 277: [count], 279: sizes}
    fields |= {284: [2], 339: ["_uif".index(values.dtype.kind)] * count, **dict(tags)}
    body, entries = b"".join(strips), b""
    for tag, numbers in sorted(fields.items()):
        packed = np.array(numbers, f"{order}u2").tobytes()
        if len(packed) > 4:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(numbers), packed)
    head = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(fields)) + entries + bytes(4)


def turned(file, tag, kind="PNG", tagged=True):
    """The file as a camera that was held so would have stored it."""
    exif = Image.Exif()
    if tagged:
        exif[0x0112] = tag
    return encoded(Image.open(io.BytesIO(file)).transpose(STORING[tag]), kind, exif=exif)


WIDE = IDS.astype(np.int64) * 20_001
PANOPTIC = IDS.astype(np.int64) * 5_000_003
MASKS = {
    "gray": (file_of(IDS * 85), IDS * 85),
    "palette": (encoded(with_palette(IDS * 85), "PNG"), IDS * 85),
    "palette with a clear id": (encoded(with_palette(IDS), "PNG", transparency=1), IDS),
    "palette of 2 bits": (encoded(with_palette(IDS), "PNG", bits=2), IDS),
    "GIF": (encoded(with_palette(IDS), "GIF", optimize=False), IDS),
    "1 bit": (file_of(IDS > 1), IDS > 1),
    "2 bits": (png(IDS, 2), IDS),
    "4 bits": (png(IDS * 5, 4), IDS * 5),
    "16 bits": (file_of(WIDE.astype(np.uint16)), WIDE),
    "big-endian TIFF": (file_of(WIDE.astype(">u2"), "TIFF"), WIDE),
    "negative": (file_of(-WIDE.astype(np.int32), "TIFF"), -WIDE),
    "PGM up to 3": (b"P5 3 2 3\n" + IDS.tobytes(), IDS),
    "PGM up to 61,000": (b"P5 3 2 61000\n" + WIDE.astype(">u2").tobytes(), WIDE),
    "gray and alpha": (file_of(np.dstack([IDS, IDS * 0])), IDS),
    "panoptic": (file_of((PANOPTIC[..., None] >> [0, 8, 16]).astype(np.uint8)), PANOPTIC),
    "PIL image": (with_palette(IDS), IDS),
    "array": (PANOPTIC, PANOPTIC),
    "lists": (IDS.tolist(), IDS),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_keeps_its_stored_ids_in_one_type(kind):
    file, ids = MASKS[kind]
    mask = mask_of(file)
    assert (mask.dtype, mask.tolist()) == (np.int64, ids.tolist())


@pytest.mark.parametrize("kind", MASKS)
def test_a_prepared_jpeg_has_a_mask_that_loses_nothing(kind):
    file, ids = MASKS[kind]
    stored = mask_of(file, format="jpeg")
    assert isinstance(stored, bytes)
    assert mask_of(stored).tolist() == ids.tolist()


def test_mask_dtype_refuses_what_it_cannot_hold():
    assert mask_of(MASKS["palette"][0], mask_dtype="uint8").dtype == np.uint8
    with pytest.raises(fl.DataError, match="column 'm': the mask holds 20001, which mask_dtype"):
        mask_of(MASKS["16 bits"][0], mask_dtype=np.uint8)
    depth = file_of(IDS / np.float32(4), "TIFF")
    assert mask_of(depth, mask_dtype="float32").tolist() == (IDS / 4).tolist()
    with pytest.raises(fl.DataError, match=r"holds 0\.25"):
        mask_of(depth)
    with pytest.raises(fl.DataError, match=r"holds 80000\.0"):
        mask_of(IDS * 80_000.0, mask_dtype="float16")


def test_masks_that_are_likely_to_be_misread_warn():
    gray = file_of(np.dstack([IDS] * 3))
    with pytest.warns(fl.FeedlineWarning, match="mask_channel=0"):
        mask_of(gray)
    assert mask_of(gray, mask_channel=0).tolist() == IDS.tolist()
    with pytest.warns(fl.FeedlineWarning, match="a mask is a JPEG"):
        mask_of(file_of(IDS, "JPEG"))


@pytest.mark.parametrize("size", [(7, 11), (13, 20), (40, 60), (97, 131)])
def test_a_mask_takes_the_id_under_each_pixels_centre(size):
    ids = np.arange(HEIGHT * WIDTH, dtype=np.uint16).reshape(HEIGHT, WIDTH)
    mask = one(scene() | {"m": file_of(ids)}, mask="m", size=size)["m"]
    rows, columns = ((np.arange(n) + 0.5) * m // n for n, m in zip(size, ids.shape, strict=True))
    assert mask.tolist() == (rows[:, None] * WIDTH + columns).tolist()


@pytest.mark.parametrize("as_jpeg", [False, True])
def test_image_masks_and_boxes_get_one_crop_and_flip(as_jpeg):
    row = scene() | {"n": scene()["m"]}
    if as_jpeg:
        row["x"] = encoded(Image.open(io.BytesIO(row["x"])), quality=100)
    framing = {"size": (48, 64), "crop": "random", "flip": True, "scale": (0.6, 1)}
    rows = decoded(*[row] * 30, mask=["m", "n"], boxes="b", **framing)
    for each, alone in zip(rows, decoded(*[row] * 30, **framing), strict=True):
        assert np.array_equal(each["x"], alone["x"])
        assert np.array_equal(each["m"], each["n"])
        assert (each["b"].dtype, each["b"].shape) == (np.float32, (1, 4))
        assert np.abs(each["b"][0] - extent(each["m"] == 7)).max() <= 0.501
        assert np.abs(each["b"][0] - extent(each["x"][..., 0] > 127)).max() <= 0.6
    assert len({each["b"].tobytes() for each in rows}) > 25


def test_a_mask_of_another_size_or_a_missing_one_is_a_bad_row():
    rows = [scene() | {"m": file_of(IDS)}, scene() | {"m": "gone.png"}, scene() | {"m": None}]
    problems = ["is 3 x 2, but its image is 60 x 40", "gone.png: no such", "column 'm': the cell"]
    for row, problem in zip(rows, problems, strict=True):
        with pytest.raises(fl.DataError, match=problem):
            one(row, mask="m", size=8)
    (good,) = decoded(*rows, scene(), mask="m", on_error="skip")
    assert extent(good["m"]) == BOX


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF"])
@pytest.mark.parametrize("tag", STORING)
def test_exif_turns_annotations_only_if_they_were_drawn_on_the_stored_pixels(tag, kind):
    options = {"mask": "m", "boxes": "b", "size": (20, 30)}
    image, halved = turned(scene()["x"], tag, kind), [edge / 2 for edge in BOX]
    untagged = turned(scene()["m"], tag, tagged=False)
    tagged = turned(scene()["m"], tag, "TIFF" if kind == "TIFF" else "PNG")
    stored_box = [extent(np.asarray(Image.open(io.BytesIO(untagged))))]
    for on, mask, box in [
        ("upright", scene()["m"], [BOX]),
        ("upright", tagged, [BOX]),
        ("stored", untagged, stored_box),
        ("stored", tagged, stored_box),
    ]:
        row = one({"x": image, "m": mask, "b": box}, annotated_on=on, **options)
        assert row["b"].tolist() == [halved]
        assert extent(row["m"]) == extent(row["x"][..., 0] > 127) == halved


def test_exif_warns_where_annotations_could_lie_either_way():
    row = scene() | {"x": turned(scene()["x"], 3)}
    for option in ({"mask": "m"}, {"boxes": "b"}):
        with pytest.warns(fl.FeedlineWarning, match="annotated_on"):
            one(row, **option)
    assert extent(one(row | {"m": turned(row["m"], 3)}, mask="m")["m"]) == BOX
    sideways = {"x": turned(scene()["x"], 6), "m": turned(scene()["m"], 6, tagged=False)}
    with pytest.raises(fl.DataError, match='pass annotated_on="stored"'):
        one(sideways, mask="m")


CENTRE = {"size": 20, "crop": "center"}  # From x = 10 to 50, halved.
THREE = [[0, 0, 8, 8], [-5, 10, 30, 99], [50, 0, 60, 40]]


def test_boxes_are_clipped_and_none_is_dropped_unless_its_entries_can_go_too():
    row = scene() | {"b": THREE, "label": ["a", "b", "c"], "points": np.arange(6).reshape(3, 2)}
    kept = one(row, boxes="b", **CENTRE)
    assert kept["b"].tolist() == [[0, 0, 0, 4], [0, 5, 10, 20], [20, 0, 20, 20]]
    assert kept["label"] == ["a", "b", "c"]
    pipeline = fl.source([row]).decode_image(
        "x", boxes="b", box_columns=["label", "points"], **CENTRE
    )
    loader = fl.Loader(pipeline, 1, collate=list)
    ((left,),) = loader
    assert (left["b"].tolist(), left["label"]) == ([[0, 5, 10, 20]], ["b"])
    assert left["points"].tolist() == [[2, 3]]
    assert loader.stats().total("lost boxes") == 1


def test_a_column_that_keeps_the_entries_of_dropped_boxes_draws_a_warning():
    rows = [
        scene() | {"b": THREE[:n], "label": [1] * n, "crowd": [0] * n, "tags": ["a", "b", "c"]}
        for n in (3, 2)
    ]
    cropped = partial(fl.source(rows).decode_image, "x", boxes="b", **CENTRE)
    with pytest.warns(fl.FeedlineWarning, match="not their entries in 'crowd'. Add them"):
        list(fl.Loader(cropped(box_columns="label"), 2, collate=list, workers=0))
    (batch,) = fl.Loader(cropped(box_columns=["label", "crowd"]), 2, collate=list, workers=0)
    assert [row["crowd"] for row in batch] == [[0], [0]]


def test_masks_of_instances_are_stacked_and_dropped_with_their_boxes():
    planes = np.arange(1, 4, dtype=np.uint8)[:, None, None] * np.ones((HEIGHT, WIDTH), np.uint8)
    rows = [scene() | {"b": THREE, "m": m} for m in (planes, list(map(file_of, planes)))]
    rows.append(scene() | {"b": [], "m": []})
    *two, empty = decoded(*rows, mask="m", boxes="b", box_columns="m", **CENTRE)
    assert [row["m"].tolist() for row in two] == [[[[2] * 20] * 20]] * 2
    assert empty["m"].shape == (0, 20, 20)


def test_masks_of_instances_that_outlast_their_boxes_draw_a_warning():
    row = scene() | {"b": THREE, "label": [1, 2, 3], "m": np.ones((3, HEIGHT, WIDTH), bool)}
    with pytest.warns(fl.FeedlineWarning, match="not their entries in 'm'. Add them"):
        one(row, mask="m", boxes="b", box_columns="label", **CENTRE)


def test_there_may_be_as_many_instances_as_pixels_on_a_side():
    planes = np.arange(6**3).reshape(6, 6, 6)
    row = {"x": np.zeros((6, 6), np.uint8), "m": planes}
    assert one(row, mask="m")["m"].tolist() == planes.tolist()
    assert one(row, mask="m", mask_channel=1)["m"].tolist() == planes[..., 1].tolist()
    with pytest.raises(fl.DataError, match=r"an array of \(2, 5, 6\), but its image is 6 x 6"):
        one(row | {"m": planes[:2, :5]}, mask="m")


def test_a_row_without_boxes_has_an_empty_array_and_labels_of_their_own_type():
    table = pa.table(
        {
            "x": [scene()["x"]] * 3,
            "b": [[], None, [THREE[0]]],
            "label": pa.array([[], None, [5]], pa.list_(pa.int16())),
        }
    )
    pipeline = fl.source(table).decode_image("x", boxes="b", box_columns="label", **CENTRE)
    assert [(row["b"].shape, row["b"].dtype) for row in pipeline.rows()] == [((0, 4), "f4")] * 3
    (batch,) = fl.Loader(pipeline.select("label"), 3)
    assert (batch["label"].shape, batch["label"].dtype) == ((3, 0), np.int16)


@pytest.mark.parametrize(
    ("box_format", "given", "expected"),
    [
        ("xyxy", [0, 8, 36, 20], [0, 4, 13, 10]),
        ("xywh", [0, 8, 36, 12], [0, 4, 13, 6]),
        ("cxcywh", [18, 14, 36, 12], [6.5, 7, 13, 6]),
        ("yolo", [0.3, 0.35, 0.6, 0.3], [0.325, 0.35, 0.65, 0.3]),
    ],
)
def test_boxes_come_out_in_the_format_that_they_went_in(box_format, given, expected):
    boxes = one(scene() | {"b": given}, boxes="b", box_format=box_format, **CENTRE)["b"]
    assert boxes.dtype == np.float32
    np.testing.assert_allclose(boxes, [expected], atol=1e-5)


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        ({"b": [[30, 10, 5, 5]]}, 'pass box_format="xywh"'),
        ({"b": [[1, 2, 3, 4, 5]]}, "column 'b': boxes must be N x 4"),
        ({"b": [[1, 2, 3, float("nan")]]}, "finite"),
        ({"b": "[[1, 2, 3, 4]]"}, "N x 4"),
        ({"label": [1, 2]}, "column 'label': it has 2 entries, but there are 1 boxes"),
        ({"label": "a"}, "must be a list"),
        ({"x": []}, "go with one image"),
    ],
)
def test_untidy_boxes_make_a_bad_row(cells, problem):
    with pytest.raises(fl.DataError, match=problem):
        one(scene() | {"label": [1]} | cells, boxes="b", box_columns="label")


def test_fractions_are_not_taken_for_pixels_in_silence_nor_the_reverse():
    with pytest.warns(fl.FeedlineWarning, match="yolo"):
        one(scene() | {"b": [[0.1, 0.1, 0.5, 0.5]]}, boxes="b")
    with pytest.raises(fl.DataError, match="fractions"):
        one(scene(), boxes="b", box_format="yolo")


def test_each_view_needs_boxes_of_its_own():
    source = fl.source([scene()])
    with pytest.raises(fl.ArgumentError, match="already follows the view 'a'"):
        source.decode_image("x", into="a", boxes="b").decode_image("x", boxes="b")
    first = source.decode_image("x", into="a", size=(20, 30), boxes={"b": "a_b"}, mask={"m": "a_m"})
    (row,) = first.decode_image("x", boxes="b", mask="m").rows()
    assert row["a_b"].tolist() == [extent(row["a_m"])] == [[6, 4, 18, 10]]
    assert row["b"].tolist() == [extent(row["m"])] == [BOX]


def test_boxes_and_masks_follow_a_jpeg_that_is_left_to_the_device():
    row = scene() | {"x": encoded(picture(WIDTH, HEIGHT))}
    options = {"mask": "m", "boxes": "b", "size": 16, "crop": "random", "flip": True}
    here, there = one(row, **options), one(row, decoder="device", **options)
    assert there["x"].size == (16, 16)
    assert (there["b"].tolist(), there["m"].tolist()) == (here["b"].tolist(), here["m"].tolist())


@pytest.mark.parametrize(
    ("values", "file"),
    [
        (IDS, encoded(with_palette(IDS), "PNG")),
        (WIDE.astype(np.uint16), file_of(WIDE.astype(np.uint16))),
        (IDS * np.float32(-1.5), file_of(IDS * np.float32(-1.5), "TIFF")),
        (np.dstack([IDS] * 4), file_of(np.dstack([IDS] * 4))),
        (colour := np.dstack([WIDE, WIDE // 3, IDS]).astype(np.uint16), png(colour, 16)),
        (np.dstack([WIDE] * 7), np.dstack([WIDE] * 7)),
    ],
    ids=["palette", "16 bits", "floats", "RGBA", "16-bit colour", "seven bands"],
)
def test_raw_keeps_values_type_and_channels(values, file):
    values = np.atleast_3d(values)
    image = one({"x": file}, raw=True)["x"]
    assert (image.dtype, image.tolist()) == (values.dtype, values.tolist())
    doubled = one({"x": file}, raw=True, size=(4, 6), channels_first=True)["x"]
    assert doubled.tolist() == values.repeat(2, 0).repeat(2, 1).transpose(2, 0, 1).tolist()


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", ">u2", "<u4", ">i4", "<f4", ">f4"])
def test_raw_keeps_the_sign_and_the_byte_order_of_a_compressed_tiff(dtype):
    values = (IDS * -21.5).astype(int).astype(dtype)
    image = one({"x": tiff(values)}, raw=True)["x"]
    assert (image.dtype.name, image[..., 0].tolist()) == (values.dtype.name, values.tolist())


@pytest.mark.parametrize(
    ("bands", "tags"),
    [(2, {338: [0]}), (4, {262: [2], 338: [0]}), (4, {262: [2], 338: [1]})],
    ids=["two bands", "near infrared", "premultiplied"],
)
def test_raw_neither_drops_nor_rescales_the_bands_of_a_tiff(bands, tags):
    with pytest.raises(fl.DataError, match="cannot be read exactly"):
        one({"x": tiff(np.dstack([IDS] * bands), tags)}, raw=True)


def test_raw_warns_of_an_array_whose_channels_seem_to_come_first():
    with pytest.warns(fl.FeedlineWarning, match="transpose it"):
        one({"x": np.zeros((1, HEIGHT, WIDTH), np.float32)}, raw=True, size=8)


def test_raw_refuses_values_that_it_cannot_keep():
    with pytest.raises(fl.DataError, match="cannot be read exactly"):
        one({"x": png(np.dstack([WIDE, WIDE]), 16)}, raw=True)
    with pytest.raises(fl.DataError, match="cannot make gray"):
        one({"x": encoded(picture())}, raw=True, gray=True)


@pytest.mark.parametrize("kind", ["palette", "16 bits"])
def test_nearest_warns_that_it_does_not_keep_ids(kind):
    file, ids = MASKS[kind]
    options = {"gray": True, "size": (2, 3), "interpolation": "nearest"}
    with pytest.warns(fl.FeedlineWarning, match="raw=True"):
        one({"x": file}, **options)
    assert one({"x": file}, raw=True, **options)["x"][..., 0].tolist() == ids.tolist()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"mask": "mm"}, "Did you mean 'm'"),
        ({"mask": 3}, "mask must name"),
        ({"mask": "x"}, "twice"),
        ({"mask": {"m": "b"}}, "there is such a column"),
        ({"mask": "m", "boxes": "m"}, "named in boxes"),
        ({"mask": "m", "boxes": "b", "box_columns": {"m": "new"}}, "same new name"),
        ({"mask": "m", "mask_dtype": "text"}, "mask_dtype must be"),
        ({"box_columns": "m"}, "box_columns is for boxes"),
        ({"boxes": ["b", "m"], "box_columns": "x"}, "one column of boxes"),
        ({"boxes": "b", "box_format": "coco"}, "xywh"),
        ({"boxes": "b", "annotated_on": "left"}, "upright"),
        ({"raw": True, "interpolation": "bilinear"}, "raw=True"),
        ({"raw": True, "normalize": True}, "raw=True"),
    ],
)
def test_arguments_are_checked_when_the_pipeline_is_built(options, problem):
    with pytest.raises(fl.ArgumentError, match=problem):
        fl.source(pa.Table.from_pylist([scene()])).decode_image("x", **options)


@pytest.mark.slow
@pytest.mark.parametrize("on_error", ["mask", "skip"])
def test_the_contract_holds(on_error, monkeypatch):
    monkeypatch.setattr("feedline.media.step.DECODED_SLICE_BYTES", 500)
    rows = [scene() | {"b": THREE[: n % 4], "label": [n] * (n % 4)} for n in range(10)]
    rows[3]["m"], rows[6]["label"] = file_of(IDS), []
    options = {"size": 6, "crop": "random", "flip": True, "on_error": on_error}
    images = fl.source(rows).shuffle()
    check_contract(images.decode_image("x", mask="m", boxes="b", box_columns="label", **options))
