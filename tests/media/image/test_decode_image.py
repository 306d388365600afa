import io
import struct
import zlib

import numpy as np
import pytest
from contract import check_contract
from hypothesis import given, settings
from hypothesis import strategies as st
from media_files import encoded, flat, picture
from PIL import Image, ImageOps

import feedline as fl
from feedline.media.image import jpeg
from feedline.media.image.geometry import Box, PendingJpeg


def decoded(*files, seed=0, **options):
    pipeline = fl.source([{"x": file} for file in files]).decode_image("x", **options)
    return [row["x"] for row in pipeline.rows(seed, workers=0)]


def one(file, **options):
    return decoded(file, **options)[0]


def by_pillow(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")


def distance(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.asarray(ours, float) - np.asarray(theirs, float))


def with_orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_each_format_gives_pillows_pixels(kind):
    file = encoded(picture(), kind)
    image = one(file)
    assert image.dtype == np.uint8
    assert distance(image, by_pillow(file)).max() <= (1 if kind == "JPEG" else 0)


def test_the_decoder_is_chosen_from_the_bytes_and_not_the_name(tmp_path):
    (tmp_path / "a.JPEG").write_bytes(encoded(picture(), "PNG"))
    assert distance(one(tmp_path / "a.JPEG"), picture()).max() == 0


def test_cmyk_gray_palette_and_rgba_make_one_rgb_batch():
    red = Image.new("RGB", (20, 10), (200, 30, 40))
    files = [
        encoded(red.convert("CMYK")),
        encoded(red.quantize(), "PNG"),
        encoded(red.convert("RGBA"), "PNG"),
        encoded(red.convert("L")),
    ]
    pipeline = fl.source([{"x": file} for file in files]).decode_image("x", size=(6, 12))
    (batch,) = fl.Loader(pipeline, 4)
    assert batch["x"].shape == (4, 6, 12, 3)
    colours = [(200, 30, 40)] * 3 + [(82, 82, 82)]
    assert distance(batch["x"][:, 3, 3], colours).max() <= 2


def test_transparent_pixels_show_the_background_which_is_white_by_default():
    file = encoded(Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "PNG")
    assert one(file)[0, 0].tolist() == [255, 204, 204]
    assert one(file, background=(0, 0, 0))[0, 0].tolist() == [51, 0, 0]


def test_sixteen_bit_and_float_images_are_scaled_and_not_clipped():
    wide = encoded(Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16)), "PNG")
    floats = encoded(Image.fromarray(np.array([[0, 0.5, 1]], np.float32)), "TIFF")
    assert one(wide)[0, :, 0].tolist() == one(floats)[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_stand_upright(kind, orientation):
    file = encoded(picture(), kind, exif=with_orientation(orientation))
    assert distance(one(file), by_pillow(file)).max() <= 1


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_crop_is_taken_from_the_upright_image(orientation):
    file = encoded(picture(), exif=with_orientation(orientation))
    options = {"size": (20, 30), "crop": "random", "flip": True, "scale": (0.1, 0.4)}
    ours = decoded(*[file] * 4, **options)
    assert distance(ours, decoded(*[encoded(by_pillow(file), "PNG")] * 4, **options)).max() <= 2


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize(
    "exif", [b"", b"junk", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\xff\xff\x01"]
)
def test_damaged_exif_never_costs_the_image(exif, mode):
    image = picture().convert(mode)
    assert distance(one(encoded(image, exif=b"Exif\0\0" + exif)), one(encoded(image))).max() == 0


@pytest.mark.parametrize("size", [(24, 40), (64, 96), (150, 100)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_resizing_is_within_two_levels_of_pillows_even_on_noise(size, interpolation):
    noise = Image.fromarray(np.random.default_rng(0).integers(64, 192, (64, 96, 3), np.uint8))
    theirs = noise.resize(size[::-1], Image.Resampling[interpolation.upper()])
    ours = one(encoded(noise, "PNG"), size=size, interpolation=interpolation)
    assert distance(ours, theirs).max() <= 2


def test_nearest_keeps_the_values_of_a_mask():
    mask = Image.fromarray(np.random.default_rng(0).choice(np.uint8([0, 9, 200]), (64, 64)))
    small = one(encoded(mask, "PNG"), size=10, interpolation="nearest", gray=True)
    assert set(np.unique(small)) == {0, 9, 200}


@pytest.mark.parametrize("side", [32, 64, 128])
def test_a_jpeg_that_is_decoded_at_reduced_size_stays_close_to_pillows(side):
    file = encoded(picture(643, 481), quality=92)
    theirs = by_pillow(file).crop((81, 0, 562, 481)).resize((side, side), Image.BILINEAR)
    assert distance(one(file, size=side, crop="center"), theirs).mean() < 1


@settings(max_examples=60)
@given(
    st.integers(1, 200),
    st.sampled_from([None, (8, 8), (20, 20)]),
    st.sampled_from([{"subsampling": 0}, {"subsampling": 2}, {"progressive": True}])
    | st.just({"restart_marker_rows": 1}),
)
def test_stopping_a_jpeg_early_changes_no_pixel(bottom, size, options):
    file = encoded(picture(150, 200), **options)
    header, box = jpeg.header_of(file), Box(0, 0, 150, bottom)
    part, within = jpeg.decode(file, header, box, size, "RGB")
    whole, _ = jpeg.decode(file, header._replace(height_at=None), box, size, "RGB") or (0, 0)
    rows = int(np.ceil(within.bottom))
    assert np.array_equal(part[:rows], whole[:rows])
    assert len(part) <= rows + 2 or "subsampling" not in options


def test_a_jpeg_with_stray_or_trailing_bytes_is_read():
    file = encoded(picture())
    tables = file.index(b"\xff\xdb")
    odd = [file[:tables] + b"\0\0" + file[tables:], file[:-2] + b"\1" * 40 + file[-2:], file + b"x"]
    assert distance(decoded(*odd), [one(file)] * 3).max() <= 1


def test_a_centre_crop_keeps_the_aspect_and_crop_fraction_narrows_it():
    image = picture(96, 64)
    file = encoded(image, "PNG")
    assert distance(one(file, size=64, crop="center"), image.crop((16, 0, 80, 64))).max() == 0
    narrow = one(file, size=32, crop="center", crop_fraction=0.5)
    assert distance(narrow, image.crop((32, 16, 64, 48))).max() == 0


def test_random_crops_cover_the_stated_range_of_areas_and_shapes():
    files = [encoded(picture(300, 300))] * 1000
    jobs = decoded(*files, size=8, crop="random", flip=True, decoder="device")
    left, top, right, bottom = np.array([job.box for job in jobs]).T
    area, ratio = (right - left) * (bottom - top) / 300**2, (right - left) / (bottom - top)
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 300, 300)
    assert 0.075 < area.min() < 0.1
    assert area.max() > 0.95
    assert 0.74 < ratio.min() < 0.77
    assert 1.3 < ratio.max() < 1.35
    assert 450 < sum(job.flip for job in jobs) < 550


def test_a_sliver_of_an_image_still_gets_a_random_crop():
    files = [flat(7, size=size) for size in ((1, 1), (500, 1), (1, 500))]
    assert (np.array(decoded(*files, size=4, crop="random")) == 7).all()


def test_augmentation_differs_by_row_seed_and_epoch_and_is_repeatable():
    rows = fl.source([{"x": encoded(picture())}] * 4).decode_image("x", size=8, crop="random")

    def crops(seed):
        loader = fl.Loader(rows, 4, seed=seed)
        return [image.tobytes() for _ in range(2) for batch in loader for image in batch["x"]]

    assert crops(0) == crops(0)
    assert len({*crops(0), *crops(1)}) == 16


def test_the_device_is_told_the_crop_and_flip_that_the_cpu_would_make():
    file = encoded(picture())
    options = {"size": (20, 24), "crop": "random", "flip": True, "scale": (0.1, 0.4)}
    jobs = decoded(*[file] * 6, decoder="device", **options)
    for job, ours in zip(jobs, decoded(*[file] * 6, **options), strict=True):
        theirs = by_pillow(job.data).crop(job.box).resize(job.size[::-1], Image.BILINEAR)
        assert distance(ours, ImageOps.mirror(theirs) if job.flip else theirs).max() <= 2


def test_only_plain_jpegs_are_left_to_the_device():
    odd = [
        encoded(picture().convert("CMYK")),
        encoded(picture(), exif=with_orientation(6)),
        flat(1),
    ]
    cells = decoded(encoded(picture()), *odd, size=8, decoder="device")
    assert [type(cell) for cell in cells] == [PendingJpeg, np.ndarray, np.ndarray, np.ndarray]


@pytest.mark.parametrize("size", [None, 16])
@pytest.mark.parametrize("channels_first", [False, True])
def test_normalising_gives_floats_in_either_order_of_axes(size, channels_first):
    file, options = encoded(picture()), {"size": size, "flip": True}
    unit = np.array(decoded(*[file] * 4, **options)) / 255
    for normalize, expected in [
        (True, unit),
        ((0.5, 0.25), (unit - 0.5) / 0.25),
        ("imagenet", (unit - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
    ]:
        ours = decoded(*[file] * 4, normalize=normalize, channels_first=channels_first, **options)
        assert ours[0].dtype == np.float32
        expected = expected.transpose(0, 3, 1, 2) if channels_first else expected
        assert distance(ours, expected).max() < 1e-6


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_gray_has_one_channel(kind):
    file = encoded(picture(), kind)
    theirs = by_pillow(file).convert("L").resize((20, 10), Image.BILINEAR)
    assert distance(one(file, gray=True, size=(10, 20))[..., 0], theirs).mean() < 1.5
    assert one(file, gray=True, channels_first=True).shape == (1, 64, 96)


def test_pil_images_go_to_the_users_own_transform():
    images = fl.source([{"x": encoded(picture(), "PNG")}]).decode_image("x", format="pil")
    (batch,) = fl.Loader(images.map(lambda row: {"x": np.asarray(row["x"].rotate(180))}), 1)
    assert distance(batch["x"][0], picture().rotate(180)).max() == 0


def test_images_of_different_sizes_stay_a_list():
    rows = [{"x": flat(1, size=(4, 3))}, {"x": flat(2, size=(5, 6))}]
    (batch,) = fl.Loader(fl.source(rows).decode_image("x"), 2)
    assert [image.shape for image in batch["x"]] == [(3, 4, 3), (6, 5, 3)]


def claiming_to_be_huge(kind):
    file = bytearray(flat(0, kind))
    if kind == "JPEG":
        struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, 60000, 60000)
    else:
        struct.pack_into(">II", file, 16, 60000, 60000)
        struct.pack_into(">I", file, 29, zlib.crc32(file[12:29]))
    return bytes(file)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_huge_image_is_refused_from_its_header_and_the_limit_can_be_moved(kind):
    with pytest.raises(fl.DataError, match="60,000 x 60,000 pixels, more than max_pixels=80,000"):
        one(claiming_to_be_huge(kind))
    assert one(flat(0, kind), max_pixels=64).shape == (8, 8, 3)
    with pytest.raises(fl.DataError, match="max_pixels=63"):
        one(flat(0, kind), max_pixels=63)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_file_that_is_cut_short_is_bad_wherever_the_crop_falls(kind):
    file = encoded(picture(), kind)
    rows = [{"x": file[: len(file) * 3 // 4]}] * 20
    options = {"size": 8, "crop": "random", "scale": (0.01, 0.02), "on_error": "skip"}
    assert fl.source([*rows, {"x": file}]).decode_image("x", **options).count() == 1


def test_a_jpeg_with_a_hole_in_it_is_bad():
    file = encoded(picture(200, 200))
    with pytest.raises(fl.DataError, match="damaged JPEG"):
        one(file[:1000] + file[-1000:])


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP"]), st.floats(0, 1), st.binary(max_size=6)
)
def test_any_damage_gives_an_image_or_a_bad_row(kind, where, junk):
    file = encoded(picture(32, 32), kind)
    at = int(where**3 * len(file))
    damaged = file[:at] + junk + file[at + len(junk) :]
    options = {"size": 8, "crop": "random", "on_error": "skip", "max_pixels": 10**6}
    first, again = (np.array(decoded(damaged, file, **options)) for _ in range(2))
    assert first.shape in ((1, 8, 8, 3), (2, 8, 8, 3))
    assert np.array_equal(first, again)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size"),
        ({"size": (1, 2, 3)}, "size"),
        ({"crop": "center"}, "needs a size"),
        ({"size": 8, "crop": "middle"}, "crop must be one of"),
        ({"size": 8, "scale": (0.5, 1)}, "scale is for crop='random'"),
        ({"size": 8, "crop": "random", "scale": (0.5, 2)}, "low <= high <= 1"),
        ({"size": 8, "crop": "random", "ratio": 1}, "two numbers"),
        ({"size": 8, "crop": "center", "crop_fraction": 0}, "crop_fraction"),
        ({"flip": 0.5}, "flip must be True or False"),
        ({"normalize": (0, 0)}, "std above 0"),
        ({"normalize": "imagenet", "gray": True}, "for color"),
        ({"format": "pil", "channels_first": True}, "for arrays"),
        ({"decoder": "device", "normalize": True}, "to the Loader"),
        ({"background": "white"}, "background"),
        ({"grey": True}, "Did you mean 'gray'"),
    ],
)
def test_arguments_are_checked_when_the_pipeline_is_built(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.source([{"x": "a.jpg"}]).decode_image("x", **options)


@pytest.mark.slow
def test_the_contract_holds_for_augmented_images():
    rows = [{"n": n, "x": encoded(picture(40, 30, n), ("JPEG", "PNG")[n % 2])} for n in range(13)]
    images = fl.source(rows).decode_image("x", size=8, crop="random", flip=True)
    check_contract(images.shuffle(), processes=True)


def test_the_public_photograph_stands_upright_under_every_tag(samples):
    for path in (samples / "exif-orientation").glob("*.jpg"):
        theirs = by_pillow(path.read_bytes()).resize((180, 120), Image.BILINEAR)
        assert distance(one(path, size=(120, 180)), theirs).mean() < 1, path


def test_the_public_samples_look_as_pillow_shows_them_on_white(samples):
    paths = [*(samples / "pngsuite").iterdir(), *(samples / "pillow").iterdir()]
    for path, ours in zip(paths, decoded(*paths), strict=True):
        with Image.open(path) as image:
            if image.mode.startswith("I"):
                levels = np.asarray(image)
                theirs = np.where(levels == image.info.get("transparency"), 255, levels // 256)
                theirs = np.dstack([theirs] * 3)
            else:
                theirs, top = Image.new("RGB", image.size, "white"), image.convert("RGBA")
                theirs.paste(top, mask=top)
        assert distance(ours, theirs).max() <= 1, path


@pytest.mark.parametrize("kind", ["AVIF", "JPEG2000"])
def test_rarer_image_formats_decode(kind):
    (row,) = fl.source([{"x": flat(100, kind)}]).decode_image("x").rows()
    assert row["x"].shape == (8, 8, 3)
    assert np.abs(row["x"].astype(int) - 100).max() <= 2
