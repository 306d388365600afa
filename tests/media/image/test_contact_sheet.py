import pytest
from media_files import flat
from PIL import Image

import feedline as fl
from feedline.media.image.contact_sheet import contact_sheet, is_images


@pytest.mark.parametrize(
    "options",
    [{}, {"size": 8}, {"size": 8, "channels_first": True}, {"gray": True}, {"format": "pil"}],
)
def test_a_sheet_shows_each_image_in_order(tmp_path, options):
    rows = [{"n": n, "x": flat(50 * n, size=(8, 8 + n))} for n in range(4)]
    (batch,) = fl.Loader(fl.source(rows).decode_image("x", **options), 4)
    assert [name for name, column in batch.items() if is_images(column)] == ["x"]
    contact_sheet(batch["x"], tmp_path / "sheet.png", captions=batch["n"])
    with Image.open(tmp_path / "sheet.png") as sheet:
        middles = [(x * sheet.width // 4, y * sheet.height // 4) for y in (1, 3) for x in (1, 3)]
        assert [sheet.getpixel(middle)[0] for middle in middles] == [0, 50, 100, 150]


def test_normalised_images_are_shown_at_full_range(tmp_path):
    rows = fl.source([{"x": flat(90)}]).decode_image("x", normalize="imagenet")
    contact_sheet(fl.Loader(rows, 1).peek()["x"], tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.getpixel((100, 100))[::2] == (0, 255)


def test_anything_else_is_refused(tmp_path):
    with pytest.raises(fl.ArgumentError, match="column of images"):
        contact_sheet(["a.png"], tmp_path / "sheet.png")
