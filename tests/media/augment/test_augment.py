import pickle
import random
import threading

import albumentations as A
import numpy as np
import pyarrow as pa
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from contract import check_batches, check_contract, plain
from media_files import encoded, picture
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline as fl
from feedline.cache.fingerprint import Hasher

TORCHVISION = v2.Compose([v2.RandomResizedCrop(8), v2.ColorJitter(0.4, 0.4), v2.RandomErasing()])
ALBUMENTATIONS = A.Compose([A.RandomResizedCrop((8, 8)), A.GaussNoise(), A.HorizontalFlip()])
RANDOM = pytest.mark.parametrize("transform", [TORCHVISION, ALBUMENTATIONS], ids=["v2", "A"])
FLIPS = pytest.mark.parametrize(
    "flip", [v2.RandomHorizontalFlip(1), A.HorizontalFlip(p=1)], ids=["v2", "A"]
)
LEFT_HALF = {
    "v2": v2.Compose([v2.Pad([12, 0, 0, 0]), v2.CenterCrop(12), v2.SanitizeBoundingBoxes()]),
    "v2 without labels": v2.Compose(
        [v2.Pad([12, 0, 0, 0]), v2.CenterCrop(12), v2.SanitizeBoundingBoxes(labels_getter=None)]
    ),
    "A": A.Crop(0, 0, 12, 12),
    "A with its own fields": A.Compose(
        [A.Crop(0, 0, 12, 12)], A.BboxParams("pascal_voc", label_fields=["class_ids"])
    ),
}
"""Of an image of 12 x 24."""


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def images(count=12):
    return fl.source([{"n": n, "image": noise(12, 16, 3, seed=n)} for n in range(count)])


def augmented(transform, row, columns=None, **options):
    (result,) = fl.source([row]).augment(transform, columns or list(row), **options).rows()
    return result


def last(image, transform):
    """With its channels last, whichever library made it."""
    return np.moveaxis(image, -3, -1) if isinstance(transform, v2.Transform) else image


def pixels(pipeline, **options):
    with fl.Loader(pipeline, 4, **options) as loader:
        return [batch["image"].tobytes() for batch in loader]


@pytest.mark.slow
@RANDOM
@pytest.mark.filterwarnings("ignore:RandomErasing.. is currently passing through")
@pytest.mark.parametrize("on_error", ["skip", "mask"])
def test_contract_on_untidy_rows(transform, on_error):
    def row(n):
        boxes = [[1, 1, 9, 9], [0, 2, 5, 11]][: n % 3]
        image = None if n == 4 else noise(12 + n, 16, 3, seed=n)
        labels = {} if n == 2 else {"labels": ["cat", "dog"][: n % 3]}
        return {"image": image, "boxes": [[1, 1, None, 9]] if n == 7 else boxes, **labels}

    columns = ["image", "boxes", "labels"]
    rows = fl.source([{"n": n} for n in range(8)]).map(lambda each: row(each["n"]))
    pipeline = rows.augment(transform, columns, on_error=on_error)
    assert pipeline.count() == (5 if on_error == "skip" else 8)
    check_contract(pipeline.shuffle(), resumes=2)


@RANDOM
def test_a_batch_depends_on_its_rows_alone(transform):
    check_batches(images().augment(transform, "image"), 4)


@pytest.mark.slow
def test_another_process_gives_the_same_pixels_and_the_same_fingerprint(monkeypatch):
    def fingerprint(row):
        first = A.Compose([A.OneOf([A.Rotate(), A.GaussNoise()])], A.BboxParams("pascal_voc"))
        second = v2.Compose([v2.RandomPhotometricDistort(), v2.SanitizeBoundingBoxes()])
        roles = ["image", "mask", "boxes", "labels"]
        rows = fl.source([dict.fromkeys(roles, 0)]).augment(first, roles).augment(second, roles)
        return row | {"fingerprint": Hasher(keyed=False).fingerprint(rows._op)}

    monkeypatch.setenv("PYTHONHASHSEED", "7")  # Albumentations keeps some names in sets.
    views = images(4).augment(TORCHVISION, "image", into="view").augment(ALBUMENTATIONS, "image")
    pipeline = views.map(fingerprint)
    on_threads = list(map(plain, pipeline.rows(workers=2)))
    assert list(map(plain, pipeline.rows(executor="processes", workers=1))) == on_threads


@RANDOM
def test_rows_epochs_and_seeds_differ(transform):
    pipeline = fl.source([{"image": noise(12, 16, 3)}] * 8).augment(transform, "image")
    loader = fl.Loader(pipeline, 1)
    runs = [loader, loader, fl.Loader(pipeline, 1, seed=1)]
    assert len({batch["image"].tobytes() for run in runs for batch in run}) == 24


@RANDOM
def test_a_trainer_that_draws_meanwhile_changes_nothing_and_is_not_changed(transform):
    def train():
        while not done.wait(0.0002):
            drawn.append((torch.rand(1).item(), random.random(), np.random.rand()))  # noqa: NPY002

    def seed():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)  # noqa: NPY002

    pipeline, threads = images(24).augment(transform, "image"), torch.get_num_threads()
    expected, drawn, done = pixels(pipeline, workers=0), [], threading.Event()
    seed()
    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        assert pixels(pipeline, workers=3) == expected
    finally:
        done.set()
        trainer.join()
    seed()
    assert drawn
    assert drawn == [(torch.rand(1).item(), random.random(), np.random.rand()) for _ in drawn]  # noqa: NPY002
    assert torch.get_num_threads() == threads


def test_the_parts_of_an_albumentations_transform_draw_apart():
    both = A.Compose([A.HorizontalFlip(), A.VerticalFlip()], seed=1)
    rows = fl.source([{"image": noise(6, 6, 3)}] * 40).augment(both, "image").rows()
    assert len({row["image"].tobytes() for row in rows}) == 4


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_transform_that_cannot_be_seeded_gets_a_warning(draw):
    pipeline = images().augment(v2.Lambda(lambda image: image * draw()), "image")
    with pytest.warns(fl.FeedlineWarning, match='executor="processes"'):
        pixels(pipeline, workers=0)


def jittered(image):
    return image * torch.rand(1)


@pytest.mark.filterwarnings("ignore:.torch.jit.script. is deprecated")
def test_torchscript_gets_that_warning_too():
    pipeline = images().augment(torch.jit.script(jittered), "image")
    with pytest.warns(fl.FeedlineWarning, match="TorchScript"):
        pixels(pipeline, workers=0)


def test_albumentations_behind_a_wrapper_gets_a_warning():
    def wrapper(image):
        return ALBUMENTATIONS(image=np.array(image))["image"]

    with pytest.warns(fl.FeedlineWarning, match="an augment of its own"):
        images().augment(v2.Compose([v2.ToPILImage(), v2.Lambda(wrapper)]), "image")


@FLIPS
@pytest.mark.parametrize(
    "form",
    [
        lambda image: image,
        lambda image: image.transpose(2, 0, 1).copy(),
        lambda image: torch.from_numpy(image).permute(2, 0, 1),
        lambda image: tv_tensors.Image(image.transpose(2, 0, 1)),
    ],
)
def test_the_layout_that_comes_out_is_the_librarys(flip, form):
    image = noise(12, 16, 3)
    result = augmented(flip, {"image": form(image)})["image"]
    assert type(result) is np.ndarray
    assert result.flags.c_contiguous
    assert np.array_equal(last(result, flip), image[:, ::-1])


def test_pil_images_and_conversions():
    image = noise(12, 16, 3)
    row, planes = {"image": Image.fromarray(image)}, image.transpose(2, 0, 1)
    flipped = augmented(v2.RandomHorizontalFlip(1), row)["image"]
    assert flipped == Image.fromarray(image[:, ::-1])
    assert np.array_equal(augmented(A.NoOp(), row)["image"], image)
    assert np.array_equal(augmented(ToTensorV2(), row)["image"], planes)
    classic = v1.Compose([v1.RandomCrop((12, 16)), v1.ToTensor()])
    for given in (row, {"image": image}):
        assert np.allclose(augmented(classic, given)["image"], planes / 255)
    assert augmented(v2.ToDtype(torch.bfloat16), {"image": image})["image"].dtype == torch.bfloat16


def test_one_channel_stays():
    assert augmented(A.Resize(6, 7), {"image": noise(12, 16, 1)})["image"].shape == (6, 7, 1)
    assert augmented(v2.Resize((6, 7)), {"image": noise(12, 16)})["image"].shape == (1, 6, 7)


@FLIPS
@pytest.mark.parametrize("shape", [(3, 16, 3), (12, 16, 13)])
def test_a_shape_that_does_not_show_its_channels_must_be_told(flip, shape):
    image = noise(*shape)
    with pytest.raises(fl.DataError, match="Pass channels_first=True or False"):
        augmented(flip, {"image": image}, on_error="skip")
    for first in (False, True):
        given = image.transpose(2, 0, 1) if first else image
        result = augmented(flip, {"image": given}, channels_first=first)["image"]
        assert np.array_equal(last(result, flip), image[:, ::-1])


@pytest.mark.parametrize("first", [False, True])
def test_the_decoders_layout_is_known_whatever_the_shape(first):
    image = noise(3, 2, 3)
    files = fl.source([{"image": encoded(Image.fromarray(image), "PNG")}])
    decoded = files.decode_image("image", channels_first=first).shuffle()
    (row,) = decoded.augment(A.HorizontalFlip(p=1), "image").rows()
    assert np.array_equal(row["image"], image[:, ::-1])


@FLIPS
def test_all_columns_get_one_call(flip):
    row = {
        "photo": noise(12, 16, 3),
        "other": noise(12, 16, 3, seed=1),
        "regions": noise(12, 16),
        "xyxy": [[1, 2, 5, 6]],
        "joints": [[[2, 3, 1], [4, 5, 0]]],
        "names": ["cat"],
    }
    roles = dict(zip(row, ["image", "image", "mask", "boxes", "keypoints", "labels"], strict=True))
    result = augmented(flip, row | {"n": 7}, roles)
    for name in ("photo", "other"):
        assert np.array_equal(last(result[name], flip), row[name][:, ::-1])
    assert np.array_equal(result["regions"], row["regions"][:, ::-1])
    assert result["xyxy"].dtype == result["joints"].dtype == np.float32
    assert np.allclose(result["xyxy"], [[11, 2, 15, 6]])
    assert result["joints"].tolist() == [[[13, 3, 1], [11, 5, 0]]]
    assert (result["names"], result["n"]) == (["cat"], 7)


@pytest.mark.parametrize("resize", [v2.Resize((24, 32)), A.Resize(24, 32)], ids=["v2", "A"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int64, bool])
@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_a_mask_keeps_its_ids_type_and_axes(resize, dtype, channels):
    mask = (noise(12, 16, *channels).astype(np.int64) % 3 * 30_000).astype(dtype)
    result = augmented(resize, {"image": noise(12, 16, 3), "mask": mask})["mask"]
    assert result.dtype == dtype
    assert np.array_equal(result, mask.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("crop", LEFT_HALF.values(), ids=LEFT_HALF)
@pytest.mark.parametrize("left", [[1, 0, 1], [0], [], [1, 0] * 6])
def test_boxes_that_are_removed_take_their_labels_and_masks_with_them(crop, left):
    count, kept = len(left), np.flatnonzero(left)
    row = {
        "image": noise(12, 24, 3),
        "mask": noise(12, 24),
        "boxes": [[2, 2, 8, 8] if each else [15, 2, 20, 8] for each in left],
        "labels": np.arange(count) + 2**60,
        "names": [f"name {n}" for n in range(count)],
        "masks": noise(count, 12, 24),
        "keypoints": noise(count, 2, 3) % 10,
    }
    result = augmented(crop, row, {name: name for name in row} | {"names": "labels"})
    assert result["boxes"].round().tolist() == [[2, 2, 8, 8]] * len(kept)
    assert result["boxes"].shape == (len(kept), 4)
    assert result["labels"].tolist() == (kept + 2**60).tolist()
    assert result["names"] == [f"name {n}" for n in kept]
    assert np.array_equal(result["masks"], row["masks"][kept, :, :12])
    assert np.array_equal(result["keypoints"], row["keypoints"][kept])
    assert np.array_equal(result["mask"], row["mask"][:, :12])


@pytest.mark.parametrize("channels", [(), (8,)])
def test_a_mask_with_as_many_rows_as_there_are_boxes_keeps_them(channels):
    row = {"image": noise(16, 12, 3), "mask": noise(16, 12, *channels)}
    row["boxes"] = [[1, 1, 9, 9]] * 7 + [[0, 0, 0, 0]]
    result = augmented(v2.Compose([v2.Resize((8, 6)), v2.SanitizeBoundingBoxes()]), row)
    assert (result["mask"].shape, result["boxes"].shape) == ((8, 6, *channels), (7, 4))


def test_an_object_whose_keypoints_are_removed_loses_its_mask():
    crop = v2.Compose([v2.Pad([12, 0, 0, 0]), v2.CenterCrop(12), v2.SanitizeKeyPoints()])
    row = {"image": noise(12, 24, 3), "keypoints": [[[20, 3]], [[4, 5]]], "masks": noise(2, 12, 24)}
    assert np.array_equal(augmented(crop, row)["masks"], row["masks"][1:, :, :12])


@pytest.mark.parametrize("stored", [list, pa.Table.from_pylist])
def test_entries_that_stay_when_their_boxes_go_get_a_warning(stored):
    def row(n):
        boxes = [[2, 2, 8, 8], [15, 2, 20, 8]][:n]
        return {"image": encoded(picture(24, 12)), "boxes": boxes, "area": [1.0] * n, "hw": [1, 2]}

    scenes = fl.source(stored([row(n % 3) for n in range(1, 64)])).decode_image("image")
    with pytest.warns(fl.FeedlineWarning, match="not their entries in 'area'"):
        list(scenes.augment(LEFT_HALF["A"], ["image", "boxes"]).rows(workers=0))
    roles = {"image": "image", "boxes": "boxes", "area": "labels"}
    assert len(list(scenes.augment(LEFT_HALF["A"], roles).rows(workers=0))) == 63


@pytest.mark.parametrize("library", [v2, v1, A], ids=["v2", "v1", "A"])
def test_a_mask_that_stays_when_its_image_moves_gets_a_warning(library):
    crop = library.RandomResizedCrop((4, 4))
    files = fl.source([{"image": b"", "ids": b""}]).decode_image("image", mask="ids")
    for pipeline, name in [(files, "ids"), (fl.source([{"image": 0, "boxes": 0}]), "boxes")]:
        with pytest.warns(fl.FeedlineWarning, match=f"'{name}' is not in columns"):
            pipeline.augment(crop, "image")
        pipeline.select("image").augment(crop, "image")
        pipeline.augment(crop, "image", into="view")
        pipeline.augment(library.ColorJitter(0.4), "image")


def test_boxes_that_are_known_to_be_in_another_format_are_refused():
    row = {"image": encoded(picture(24, 12)), "boxes": [[1, 1, 5, 5]]}
    decoded = fl.source([row]).decode_image("image", boxes="boxes", box_format="xywh")
    with pytest.raises(fl.ArgumentError, match='box_format="xywh"'):
        decoded.augment(TORCHVISION, ["image", "boxes"])
    boxes = tv_tensors.BoundingBoxes(row["boxes"], format="XYWH", canvas_size=(12, 24))
    mapped = decoded.map(lambda each: each | {"boxes": boxes})
    with pytest.raises(fl.DataError, match="its format is XYWH"):
        mapped.augment(A.NoOp(), ["image", "boxes"], on_error="skip").count()


@FLIPS
def test_what_comes_out_is_not_padded_as_a_recording_is(flip):
    def row(width):
        return {"image": noise(6, width), "mask": noise(6, width), "keypoints": np.ones((3, 2))}

    (batch,) = fl.Loader(fl.source([row(8), row(9)]).augment(flip, list(row(8))), 2)
    assert list(batch) == ["image", "mask", "keypoints"]
    assert [mask.shape for mask in batch["mask"]] == [(6, 8), (6, 9)]


@pytest.mark.parametrize("crop", [LEFT_HALF["v2"], LEFT_HALF["A"]], ids=["v2", "A"])
def test_labels_from_a_table_keep_their_type_when_none_is_left(crop):
    labels = pa.array([[5], []], pa.list_(pa.int32()))
    table = pa.table({"boxes": [[[15.0, 2, 20, 8]], []], "labels": labels})
    files = pa.array([encoded(picture(24, 12))] * 2)
    rows = fl.source(table.append_column("image", files)).decode_image("image")
    for row in rows.augment(crop, ["image", "boxes", "labels"]).rows():
        assert (row["labels"].dtype, row["labels"].shape) == (np.int32, (0,))


@pytest.mark.parametrize(
    "crop",
    [
        v2.Compose([v2.Pad([12, 0, 0, 0]), v2.CenterCrop(12), v2.SanitizeKeyPoints()]),
        A.Compose([A.Crop(0, 0, 12, 12)], keypoint_params=A.KeypointParams("xy")),
    ],
    ids=["v2", "A"],
)
def test_keypoints_that_are_removed_take_their_labels_with_them(crop):
    row = {"image": noise(12, 24, 3), "keypoints": [[20, 3, 1], [4, 5, 2]], "labels": ["a", "b"]}
    result = augmented(crop, row)
    assert (result["keypoints"].tolist(), result["labels"]) == ([[4, 5, 2]], ["b"])
    row = {"image": row["image"], "boxes": [[1, 1, 9, 9]], "keypoints": [[[20, 3], [4, 5]]]}
    with pytest.raises(fl.DataError, match="the transform removed"):
        augmented(crop, row)


@pytest.mark.parametrize("crop", [v2.RandomCrop(6), A.RandomCrop(6, 6)], ids=["v2", "A"])
def test_all_frames_of_a_video_get_one_crop(crop):
    frames = noise(1, 12, 16, 3).repeat(5, 0)
    result = augmented(crop, {"video": frames, "mask": frames[..., 0]})
    video = last(result["video"], crop)
    assert video.shape == (5, 6, 6, 3)
    assert (video == video[0]).all()
    assert np.array_equal(result["mask"], video[..., 0])


@RANDOM
def test_each_image_of_a_list_gets_its_own_draws(transform):
    first, second = augmented(transform, {"images": [noise(12, 16, 3)] * 2})["images"]
    assert first.shape == second.shape
    assert not np.array_equal(first, second)
    assert augmented(transform, {"images": []})["images"] == []


def test_two_views_cost_one_decode_and_a_transform_in_place_spoils_neither():
    image, decoded = noise(12, 16, 3), []

    def decode(row):
        decoded.append(row)
        return {"image": image}

    erase = v2.RandomErasing(p=1, value="random", inplace=True)
    pipeline = fl.source([{"n": 0}]).map(decode).augment(erase, "image", into=["a", "b"])
    (row,) = pipeline.rows()
    assert len(decoded) == 1
    assert np.array_equal(row["image"], noise(12, 16, 3))
    assert np.array_equal(image, noise(12, 16, 3))
    assert not np.array_equal(row["a"], row["b"])


def test_each_view_has_a_name_for_each_column():
    image = noise(12, 16, 3)
    row = {"image": image, "mask": image[..., 0]}
    result = augmented(A.RandomCrop(6, 6), row, into=["a", "a_mask", "b", "b_mask"])
    assert all(np.array_equal(result[name][..., 0], result[f"{name}_mask"]) for name in "ab")


def test_a_rank_augments_its_own_rows_only():
    calls = []
    counted = images().augment(lambda image: calls.append(1) or image, "image")
    pipeline = counted.filter(pa.compute.field("n") >= 4).shuffle()
    assert len(pixels(pipeline, rank=1, world_size=2, workers=0)) == 1
    assert len(calls) == 4


@pytest.mark.parametrize(
    "make",
    [
        lambda n: v2.Compose([v2.Resize(6 + n), v2.RandomHorizontalFlip()]),
        lambda n: v2.Lambda(lambda image: image + n),
        lambda n: A.Compose([A.OneOf([A.Resize(6 + n, 6)], p=1), A.HorizontalFlip()]),
        lambda n: A.Compose([A.NoOp()], A.BboxParams("pascal_voc", min_area=n * 50)),
    ],
)
def test_a_cache_tells_transforms_apart_and_finds_its_own_again(tmp_path, make):
    rows = fl.source([{"image": noise(12, 16, 3), "boxes": [[1, 1, 5, 5]]}])
    for n in (0, 1, 0, 1):
        pipeline = rows.augment(make(n), ["image", "boxes"])
        assert list(map(plain, pipeline.cache(tmp_path).rows())) == [*map(plain, pipeline.rows())]
    assert len(list(tmp_path.iterdir())) == 2


def test_the_users_transform_is_left_as_it_was():
    transform = LEFT_HALF["A with its own fields"]
    before = pickle.dumps(transform)
    augmented(transform, {"image": noise(12, 24, 3), "boxes": [[1, 1, 5, 5]]})
    assert pickle.dumps(transform) == before


@pytest.mark.parametrize(
    ("transform", "columns", "options", "message"),
    [
        ("flip", "image", {}, "augment takes a function"),
        (TORCHVISION, "imge", {}, "Did you mean 'image'"),
        (TORCHVISION, 3, {}, "columns must be a name"),
        (TORCHVISION, {"image": "photo"}, {}, "maps each column to its role"),
        (TORCHVISION, {"image": "mask"}, {}, "must include an image or a video"),
        (TORCHVISION, {"image": "image", "n": "labels"}, {}, "labels belong to boxes"),
        (TORCHVISION, {"image": "image", "n": "metadata"}, {}, "is for albumentations"),
        (TORCHVISION, "image", {"into": "n"}, "there is such a column"),
        (TORCHVISION, ["image", "boxes"], {"into": "a"}, "2 different names for each view"),
        (TORCHVISION, "image", {"channels_first": "yes"}, "must be a bool"),
        (TORCHVISION, "image", {"max_errors": 3}, 'Pass on_error="skip" as well'),
        (v2.Compose([v2.MixUp()]), "image", {}, r"Call it in Loader\(transform=\)"),
        (v1.Compose([v1.RandomCrop(3)]), ["image", "boxes"], {}, "takes only an image"),
        (A.Compose([A.NoOp()], A.BboxParams("coco")), ["image", "boxes"], {}, "pascal_voc"),
        (v2.SanitizeBoundingBoxes(), "image", {}, "columns has no boxes"),
        (A.Mosaic(), ["image", "boxes"], {}, "Mosaic brings in"),
    ],
)
def test_arguments_are_checked_when_the_pipeline_is_built(transform, columns, options, message):
    rows = fl.source(pa.table({"image": [b""], "boxes": [0], "n": [0]}))
    with pytest.raises(fl.ArgumentError, match=message):
        rows.augment(transform, columns, **options)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"image": "cat.jpg"}, "Decode it first"),
        ({"image": noise(12)}, "which is no image's"),
        ({"regions": noise(12, 16)}, "may be an image or a mask"),
        ({"mask": noise(6, 8)}, "does not fit a mask for an image of 12 x 16"),
        ({"mask": np.full((12, 16), 2**40)}, "do not fit int32"),
        ({"boxes": [[9, 9, 2, 2]]}, "must hold rows of x1, y1, x2, y2"),
        ({"boxes": None}, "is null"),
        ({"boxes": [[1, 1, 2, 2]], "labels": [1, 2]}, "'boxes' has 1 rows, but 'labels' has 2"),
        ({"boxes": [[1, 1, 2, 2]], "labels": 3}, "Leave a label of the whole image out"),
    ],
)
def test_a_bad_cell_is_named(cells, message):
    with pytest.raises(fl.DataError, match=message):
        augmented(TORCHVISION, {"image": noise(12, 16, 3)} | cells)


def test_a_column_that_a_function_did_not_make_is_named():
    with pytest.raises(fl.DataError, match="there is no column 'photo'"):
        list(images().map(dict).augment(TORCHVISION, "photo").rows())
