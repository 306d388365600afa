"""`peek --sheet` and `check`, for masks, boxes, lists of images and videos."""

import io
import json

import av
import numpy as np
import pytest
from commands import report, run
from format_files import save, tar
from media_files import encoded, flat
from PIL import Image

from feedline.media.image.contact_sheet import _colour

CELL, GAP = 192, 4


def clip(levels):
    with av.open(out := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream("ffv1", rate=10, width=16, height=16, pix_fmt="bgr0")
        for level in levels:
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), level, np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return out.getvalue()


def sheet(tmp_path, *arguments):
    """Its pixels, from the corner of the first image on."""
    run("peek", *arguments, "--sheet", tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as picture:
        return np.asarray(picture)[GAP:, GAP:]


def middles(pixels, count):
    return pixels[CELL // 2, CELL // 2 :: CELL, 0][:count].tolist()


def coco(folder, name="a.png"):
    box = {"id": 1, "image_id": 4, "category_id": 9, "bbox": [1, 2, 3, 4], "keypoints": [0] * 9}
    content = {
        "images": [{"id": 4, "file_name": name}],
        "annotations": [box],
        "categories": [{"id": 9, "name": "cat"}],
    }
    return save(folder / "a.json", json.dumps(content))


def drawn_on(pixels):
    """The left, top, right and bottom of all that is not black, in eighths of the image."""
    lines, columns = np.nonzero(pixels[:CELL, :CELL].any(axis=2))
    return [round(at * 8 / CELL, 1) for f in (min, max) for at in (f(columns), f(lines))]


def test_the_boxes_of_coco_are_drawn_with_their_names(tmp_path):
    save(tmp_path / "images/a.png", flat(0))
    where = (coco(tmp_path), "--format=coco", "--folder", tmp_path / "images")
    left, top, *ends = drawn_on(sheet(tmp_path, *where))
    assert (left, ends) == (1, [4, 6])
    assert 1 < top < 2  # The label lies above its box.
    assert drawn_on(sheet(tmp_path, *where, "--box-format=xywh"))[2:] == [5, 8]


@pytest.mark.parametrize("options", ["", ", channels_first=True", ", format='pil'"])
def test_boxes_are_shown_as_a_pipeline_has_placed_them(tmp_path, module, options):
    save(tmp_path / "a.png", flat(0))
    name = module(
        "rows = fl.source([{'x': 'a.png', 'at': [[0.5, 0.25, 0.5, 0.25]]}])"
        f".decode_image('x', size=32, boxes='at', box_format='yolo'{options})"
    )
    assert drawn_on(sheet(tmp_path, f"{name}:rows")) == [2, 1, 6, 3]


@pytest.mark.parametrize(
    "step",
    [
        "",
        ".decode_image('image')",
        ".decode_image('image', size=16, mask={'mask': 'target'}).select('target', 'image')",
        ".map(lambda row: row | {'mask': [row['mask']]}).decode_image('image', mask='mask')",
    ],
)
def test_a_mask_is_laid_over_its_image_in_a_colour_for_each_id(tmp_path, module, step):
    ids = np.zeros((8, 8), np.uint8)
    ids[:4, 4:], ids[4:, 4:] = 1, 2
    save(tmp_path / "m.png", encoded(Image.fromarray(ids), "PNG"))
    save(tmp_path / "a.png", flat(0))
    name = module(f"rows = fl.source([{{'mask': 'm.png', 'image': 'a.png'}}]){step}")
    quarters = sheet(tmp_path, f"{name}:rows")[48:CELL:96, 48:CELL:96]
    assert not quarters[:, 0].any()
    assert np.abs(quarters[:, 1] - 0.55 * np.array([_colour(1), _colour(2)])).max() <= 1


def test_a_stored_mask_may_be_missing_or_of_another_size(tmp_path):
    save(tmp_path / "a.png", flat(0))
    save(tmp_path / "m.png", encoded(Image.new("L", (3, 3), 1), "PNG"))
    pixels = sheet(tmp_path, save(tmp_path / "a.csv", "x,mask\na.png,\na.png,m.png\n"))
    assert middles(pixels, 2) == [0, round(0.55 * _colour(1)[0])]


def test_a_video_is_a_strip_from_its_first_frame_to_its_last(tmp_path, module):
    levels = list(range(10, 160, 10))
    save(tmp_path / "clips/run/a.mkv", clip(levels[:8]))
    assert middles(sheet(tmp_path, tmp_path / "clips"), 8) == levels[:8]
    shard = save(tmp_path / "a.tar", tar([("a.mkv", clip(levels))]))
    assert len(set(middles(sheet(tmp_path, shard), 8))) == 8
    name = module("rows = fl.read('a.tar').decode_video('mkv', channels_first=True)")
    assert middles(sheet(tmp_path, f"{name}:rows"), 8) == levels[::2]


def test_a_list_of_images_is_a_strip(tmp_path):
    for level in (10, 20, 30):
        save(tmp_path / f"{level}.png", flat(level))
    rows = [{"file_names": names} for names in ([], ["30.png", "10.png", "20.png"])]
    pixels = sheet(tmp_path, save(tmp_path / "a.jsonl", rows))
    assert middles(pixels, 3) == [255] * 3
    assert middles(pixels[CELL + 18 :], 3) == [30, 10, 20]


def test_columns_that_do_not_fit_are_named(tmp_path):
    row = {"x": "a.png", "boxes": [[1, 1, 2, 2]], "labels": [1, 2], "n": 1}
    save(tmp_path / "a.png", flat(0))
    peek = ("peek", save(tmp_path / "a.jsonl", [row]), "--sheet", tmp_path / "s.png")
    assert "one entry for each box" in run(*peek).stderr
    assert "no column 'box'" in run(*peek, "--boxes=box", status=2).stderr
    assert "N x 4" in run(*peek, "--boxes=n", status=2).stderr
    assert "two or three axes" in run(*peek, "--mask=n", status=2).stderr


def test_check_decodes_videos(tmp_path):
    save(tmp_path / "run/a.mkv", clip([1, 2]))
    save(tmp_path / "run/b.mp4", b"no video")
    assert report("check", tmp_path)["rows"] == 2
    found = report("check", tmp_path, "--video=path", status=1)
    assert (found["rows"], found["problems"][0]["file"]) == (1, f"{tmp_path}/run/b.mp4")


def test_check_lists_the_bad_records_of_coco_and_of_metadata(tmp_path):
    path = coco(tmp_path)
    path.write_text(path.read_text().replace('"category_id": 9', '"category_id": 8'))
    options = ("--format=coco", "--images=file_name", "--folder", tmp_path / "images")
    annotation, image = report("check", path, *options, status=1)["problems"]
    assert annotation["reason"].startswith("annotations[0], with the id 1: its category_id 8")
    assert (image["place"], f"{tmp_path}/images/a.png" in image["reason"]) == ("images[0]", True)

    save(tmp_path / "pets/a.png", flat(0))
    save(tmp_path / "pets/metadata.csv", "file_name\nb.png\na.png\n../a.png\n")
    found = report("check", tmp_path / "pets", "--format=metadata", status=1)
    assert (found["rows"], [problem["line"] for problem in found["problems"]]) == (1, [2, 4])


def test_peek_and_bench_take_the_batches_that_batch_by_makes(tmp_path):
    image, mask = (str(save(tmp_path / f"{n}.png", flat(n))) for n in (90, 1))
    rows = [{"image": image, "mask": mask if n else None, "key": 0} for n in range(12)]
    code = f"import feedline as fl\nbuckets = fl.source({rows}).batch_by('key', 4)"
    target = f"{save(tmp_path / 'buckets.py', code)}:buckets"
    pixels = sheet(tmp_path, target)
    assert pixels.shape[:2] == (2 * (CELL + GAP),) * 2
    assert middles(pixels, 2)[0] == 90 != middles(pixels, 2)[1]
    assert report("bench", target)["steps"] == 3
