"""COCO annotations as a row for each image. pycocotools is the oracle."""

import json
import random

import numpy as np
import pytest
from contract import check_batches, check_contract, plain
from format_files import read, save
from media_files import flat
from pycocotools.coco import COCO

import feedline as fl
from feedline.io.formats import json_members

CATEGORIES = [{"id": 90, "name": "zèbre"}, {"id": 3, "name": "car"}, {"id": 17, "name": "cat"}]
USUAL = ["image_id", "width", "labels", "category_ids", "annotation_ids", "iscrowd"]
RUNS = {"counts": [3, 4, 5], "size": [3, 4]}


def instances(count=12):
    """Ids have gaps, every fourth image has no annotation, and annotations come in any order."""
    draw = random.Random(count)
    images = [
        {"file_name": f'{n}é"].png', "height": 8, "width": 8 + n, "id": 1000 - 7 * n, "license": 1}
        for n in range(count)
    ]
    annotations = [
        {
            "segmentation": RUNS if k == 2 else [[draw.random() for _ in range(6 + 2 * n)]],
            "area": draw.random(),
            "iscrowd": int(k == 2),
            "image_id": image["id"],
            "bbox": [round(draw.random() * 4, 2) for _ in range(4)],
            "category_id": draw.choice([90, 17]),
            "id": 900_100_000_000 + 10 * n + k,
        }
        for n, image in enumerate(images)
        for k in range(n % 4)
    ]
    draw.shuffle(annotations)
    info = {"year": 2017, "note": "}]"}
    return {"info": info, "annotations": annotations, "images": images, "categories": CATEGORIES}


def written(path, content, **options):
    return save(path, json.dumps(content, **options))


def coco(path, **options):
    return read(path, format="coco", **options)


def by_pycocotools(path):
    oracle = COCO(path)
    ids = sorted(oracle.getCatIds())
    for image in oracle.dataset["images"]:
        own = oracle.loadAnns(oracle.getAnnIds([image["id"]]))
        boxes = np.array([each["bbox"] for each in own]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        kinds = [each["category_id"] for each in own]
        yield {
            "image_id": image["id"],
            **{key: image[key] for key in ("file_name", "width", "height")},
            "boxes": boxes.astype(np.float32),
            "labels": np.array(list(map(ids.index, kinds)), np.int64),
            "category_ids": np.array(kinds, np.int64),
            "category_names": [each["name"] for each in oracle.loadCats(kinds)],
            "annotation_ids": np.array([each["id"] for each in own], np.int64),
            "area": np.array([each["area"] for each in own], np.float32),
            "iscrowd": np.array([each["iscrowd"] for each in own], np.int64),
            "segmentation": [each["segmentation"] for each in own],
            "license": 1,
        }


def test_the_contract_holds_and_the_rows_are_those_of_pycocotools(tmp_path):
    path = written(tmp_path / "a.json", instances())
    pipeline = fl.read(path, format="coco")
    assert list(map(plain, pipeline.rows())) == list(map(plain, by_pycocotools(path)))
    assert len(fl.Loader(pipeline, 1)) == 12
    check_contract(pipeline.shuffle(), list(by_pycocotools(path)), resumes=4)
    check_batches(pipeline, 3, pad={"boxes": fl.Pad(axis=0)})


@pytest.mark.parametrize(
    ("name", "encoding", "options"),
    [
        ("a.json", "utf-8", {"ensure_ascii": False, "indent": 2}),
        ("a.json", "utf-8-sig", {"ensure_ascii": False, "separators": ",:"}),
        ("a.json", "utf-16", {"ensure_ascii": False}),
        ("a.json.gz", "utf-8", {"sort_keys": True}),
    ],
)
def test_rows_depend_neither_on_spelling_nor_on_where_reads_end(
    tmp_path, monkeypatch, name, encoding, options
):
    content = instances(40) | {"licenses": ["é" * 3000], "version": 1.5e10}
    expected = list(map(plain, by_pycocotools(written(tmp_path / "plain.json", content))))
    path = save(tmp_path / name, json.dumps(content, **options).encode(encoding))
    for size in (1, 1500, 1 << 20):
        monkeypatch.setattr(json_members, "_READ_BYTES", size)
        assert list(map(plain, coco(path))) == expected


def test_images_are_found_beside_the_file_or_in_a_folder_also_in_a_bucket(server):
    content, root = instances(4), server.folder / "bucket/coco"
    written(root / "train/_annotations.coco.json", content)
    written(root / "valid/_annotations.coco.json", instances(2))
    for level, image in enumerate(content["images"]):
        save(root / "train" / image["file_name"], flat(level))
        save(root.parent / "other" / image["file_name"], flat(10 + level))
    options = {"format": "coco", "storage_options": server.options("s3")}
    pipeline = fl.read("s3://bucket/coco", split="train", **options)
    for first, folder in ((0, None), (10, "s3://bucket/other")):
        rows = pipeline.decode_image("file_name", into="image", folder=folder).rows()
        assert [(row["image"][0, 0, 0], len(row["boxes"])) for row in rows] == [
            (first + n, n) for n in range(4)
        ]
    with pytest.warns(fl.FeedlineWarning, match="splits 'train', 'validation', and all are read"):
        assert fl.read("s3://bucket/coco", **options).count() == 6


def test_captions_keypoints_and_bare_images(tmp_path):
    images = [{"id": "b", "file_name": "b.jpg"}, {"id": "a", "file_name": "a.jpg", "labels": 5}]
    captions = [{"image_id": "a", "id": n, "caption": text} for n, text in enumerate(["x", "é"])]
    rows = coco(written(tmp_path / "c.json", {"images": images, "annotations": captions}))
    assert [(row["captions"], row["width"]) for row in rows] == [([], None), (["x", "é"], None)]
    assert "boxes" not in rows[0]

    box = {"image_id": "a", "category_id": 3, "bbox": [1, 2, 3, 4]}
    people = [box | {"keypoints": [1, 2, 2, 3, 4, 1], "num_keypoints": 2}, box | {"width": 3}]
    content = {"images": images, "annotations": people, "categories": CATEGORIES}
    none, two = coco(written(tmp_path / "k.json", content))
    assert none["keypoints"].shape == (0, 2, 3)
    assert two["keypoints"].tolist() == [[[1, 2, 2], [3, 4, 1]], [[0, 0, 0]] * 2]
    assert (two["area"].tolist(), two["iscrowd"].tolist()) == ([12, 12], [0, 0])
    assert (two["num_keypoints"], two["annotation_width"]) == ([2, None], [None, 3])
    assert two["image_labels"] == 5

    path = written(tmp_path / "i.json", {"images": images[:1], "categories": CATEGORIES})
    assert coco(path) == [{"image_id": "b", "file_name": "b.jpg", "width": None, "height": None}]
    assert coco(written(path, content | {"annotations": []}))[0]["boxes"].shape == (0, 4)
    with pytest.raises(fl.ArgumentError, match="Name files of one kind"):
        fl.read([tmp_path / "c.json", tmp_path / "k.json"], format="coco")


def test_ids_may_be_written_with_a_point_or_be_very_large(tmp_path):
    path = written(tmp_path / "a.json", instances())
    expected = list(map(plain, coco(path, columns=USUAL)))
    written(path, json.loads(path.read_text(), parse_int=float))
    assert list(map(plain, coco(path, columns=USUAL))) == expected

    images = [{"id": 2**70 + n, "file_name": "a.jpg"} for n in range(2)]
    captions = [{"image_id": 2**70 + 1, "caption": "x"}]
    rows = coco(written(path, {"images": images, "annotations": captions}))
    assert [(row["image_id"] - 2**70, row["captions"]) for row in rows] == [(0, []), (1, ["x"])]


def labels(*paths, **options):
    rows = coco(paths, **options)
    return {p for row in rows for p in zip(row["category_names"], row["labels"], strict=True)}


def test_labels_agree_between_files(tmp_path):
    train, held_out = written(tmp_path / "a.json", instances()), instances(5)
    other = written(tmp_path / "b.json", held_out | {"categories": CATEGORIES[::-1]})
    assert labels(train) == labels(other) == labels(train, other) == {("cat", 1), ("zèbre", 2)}

    swapped = [{"id": 17, "name": "zèbre"}, {"id": 90, "name": "cat"}]
    written(other, held_out | {"categories": swapped})
    with pytest.raises(fl.ArgumentError, match=r"different ids\. Pass classes="):
        labels(train, other)
    assert labels(train, other, classes=["zèbre", "dog", "cat"]) == {("zèbre", 0), ("cat", 2)}
    with pytest.raises(fl.ArgumentError, match="classes lacks 'zèbre'"):
        labels(train, classes=["cat"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 5}, "image_id 5 is not among the images"),
        ({"image_id": "993"}, "image_id '993' is not among the images"),
        ({"category_id": 4}, "category_id 4 is not among the categories"),
        ({"bbox": []}, "bbox must be x, y, width and height"),
        ({"bbox": [1, 1, -1, 1]}, "bbox must be"),
        ({"bbox": [1, 1, "1", 1]}, "bbox must be"),
        ({"bbox": [float("nan"), 1, 1, 1]}, "bbox must be"),
        ({"bbox": ...}, "has no bbox"),
        ({"iscrowd": "no"}, "iscrowd must be 0 or 1"),
    ],
)
def test_a_bad_annotation_is_an_error_or_is_counted(tmp_path, change, message):
    content = instances()
    changed = (content["annotations"][2] | change).items()
    content["annotations"][2] = {key: value for key, value in changed if value is not ...}
    path = written(tmp_path / "a.json", content)
    with pytest.raises(fl.DataError, match=rf"a\.json: annotations\[2\].*{message}.*on_error"):
        fl.read(path, format="coco")
    with pytest.raises(fl.DataError, match="max_errors=0"):
        fl.read(path, format="coco", on_error="skip", max_errors=0)
    with fl.Loader(fl.read(path, format="coco", on_error="skip"), 99, collate=list) as loader:
        (rows,) = loader
        assert (len(rows), sum(len(row["boxes"]) for row in rows)) == (12, 17)
        (error,) = loader.stats().errors
        assert message in error


def test_doubled_ids_are_never_silent(tmp_path):
    content = instances()
    content["annotations"][0]["id"] = content["annotations"][1]["id"]
    with pytest.warns(fl.FeedlineWarning, match="several annotations have the ids"):
        rows = coco(written(tmp_path / "a.json", content))
    assert sum(len(row["boxes"]) for row in rows) == 18

    content = instances()
    content["images"][0]["id"] = content["images"][2]["id"]
    with pytest.raises(fl.DataError, match=r"2 images have that id\. There are 4 bad records"):
        coco(path := written(tmp_path / "a.json", content))
    assert len(coco(path, on_error="skip")) == 10

    content = instances() | {"categories": [*CATEGORIES, {"id": 3, "name": "bus"}]}
    with pytest.raises(fl.DataError, match="'car' and 'bus' both have the id 3"):
        coco(written(path, content), on_error="skip")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(instances())[:-300], "not one valid JSON object"),
        (json.dumps(instances())[:-1], "cut short"),
        (json.dumps(instances()) * 2, "something follows"),
        ('{"images": [\n{"id": 1,}]}', "line 2"),
        ('{"images": [], "images": []}', "twice"),
        ('{"images": {}}', r"'\[' was expected"),
        ('[{"image_id": 1}]', "'{' was expected"),
        ('{"rows": []}', "no COCO file.*'rows'"),
        ("", "cut short"),
    ],
    ids=range(9),
)
def test_a_damaged_file_is_an_error(tmp_path, text, message):
    with pytest.raises(fl.DataError, match=message):
        coco(save(tmp_path / "a.json", text), on_error="skip")


def test_a_plain_read_keeps_its_one_row_and_names_the_format(tmp_path):
    path = written(tmp_path / "a.json", instances())
    with pytest.warns(fl.FeedlineWarning, match='format="coco"'):
        assert read(path) == read(path, format="json") == [instances()]
    with pytest.raises(fl.DataError, match='format="coco"'):
        fl.read(path, max_record_bytes=1000)
    assert len(coco(path, max_record_bytes=1000)) == 12


def test_columns_origins_and_a_cache(tmp_path):
    path = written(tmp_path / "a.json", instances())
    assert coco(path, columns=["license", "image_id"])[1] == {"license": 1, "image_id": 993}
    loader = fl.Loader(fl.read(path, format="coco", columns=["width"]).shuffle(), 12)
    assert [origin.row + 8 for (origin,) in loader.origin(0)] == loader.peek()["width"].tolist()
    for classes, label in ((None, 2), (["zèbre", "cat"], 0)):
        cached = fl.read(path, format="coco", classes=classes).cache(tmp_path / "cache")
        assert label in np.concatenate([row["labels"] for row in cached.rows()])
    with pytest.raises(fl.ArgumentError, match="counted without it"):
        fl.read(path, format="coco", index=tmp_path / "index")
