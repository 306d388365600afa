"""`decoder="device"`, on the CPU and on a GPU if there is one, which is kept busy meanwhile."""

import io
import sys
import time

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.loader import device_jpeg
from feedline.media.image.geometry import PendingJpeg

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("simplejpeg")
pytest.importorskip("cykooz_resizer")

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding and encoding:DeprecationWarning")


@pytest.fixture
def without(monkeypatch):
    """Hides modules from the decoder."""
    device_jpeg._decoder.cache_clear()
    yield lambda module: monkeypatch.setitem(sys.modules, module, None)
    device_jpeg._decoder.cache_clear()


@pytest.fixture(params=["torchcodec", "torchvision"])
def library(request, without):
    pytest.importorskip(request.param)
    if request.param == "torchvision":
        without("torchcodec.decoders")
    assert device_jpeg._decoder()[0].__module__.startswith(request.param)


def photograph(seed, size=(160, 120)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="jpeg", **options):
    image.save(file := io.BytesIO(), kind, quality=95, **options)
    return file.getvalue()


def pixels(files, decoder, device, batch_size, workers=None, **options):
    """Each is read only after other work, so that memory which is reused too early shows."""

    def one():
        side = 4096 if device == "cuda" else 1
        work = torch.ones(side, side, device=device)
        return (work @ work)[0, 0] / side

    rows = fl.source([{"image": file} for file in files])
    rows = rows.decode_image("image", decoder=decoder, **options)
    batches = []
    for batch in fl.Loader(rows, batch_size, device=device, workers=workers):
        assert (batch["image"].dtype, batch["image"].device.type) == (torch.uint8, device)
        assert batch["image"].is_contiguous()
        batches.append(one() * batch["image"])
    return torch.cat(batches)


def check_close(found, wanted):
    assert (found - wanted).abs().mean((1, 2, 3)).max() < 3


@pytest.mark.usefixtures("library")
def test_jpegs_are_the_same_on_any_number_of_threads_and_in_any_calls(device, monkeypatch):
    scale, repeats = (8, 32) if device == "cuda" else (1, 1)
    files = [encoded(photograph(n, (scale * (150 + n), scale * 120))) for n in range(12)] * repeats
    options = {"size": 64, "crop": "random", "flip": True}
    alone = pixels(files, "device", device, 4, 0, **options)
    check_close(alone, pixels(files, "cpu", device, 4, **options))
    assert torch.equal(pixels(files, "device", device, 4, 8, **options), alone)
    monkeypatch.setattr(device_jpeg, "_CALL_BYTES", 120_000 * scale**2)
    assert torch.equal(pixels(files, "device", device, 4, 8, **options), alone)


UNUSUAL = {
    "grey": lambda image: encoded(image.convert("L")),
    "cmyk": lambda image: encoded(image.convert("CMYK")),
    "png": lambda image: encoded(image, "png"),
    "progressive": lambda image: encoded(image, progressive=True),
    "4:4:4": lambda image: encoded(image, subsampling=0),
    "4:2:2": lambda image: encoded(image, subsampling=1),
    "stored as RGB": lambda image: encoded(image, keep_rgb=True),
    "restart markers": lambda image: encoded(image, restart_marker_rows=1),
    "one pixel": lambda image: encoded(image.resize((1, 1))),
    "odd sides": lambda image: encoded(image.resize((333, 77))),
    "bytes after the end": lambda image: encoded(image) + b"\0" * 99,
}


@pytest.mark.usefixtures("library")
@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_files_have_nearly_the_pixels_of_the_cpu(device, kind):
    files = [encoded(photograph(0)), UNUSUAL[kind](photograph(1)), encoded(photograph(2))]
    check_close(*(pixels(files, decoder, device, 3, size=64) for decoder in ("device", "cpu")))


@pytest.mark.parametrize("size", [None, (16, 24)])
def test_a_jpeg_is_cropped_resized_and_flipped_as_pillow_does_it(device, size):
    image, box = photograph(0, (80, 60)), (10, 5, 70, 50)
    whole = torch.tensor(np.array(image), device=device).movedim(-1, 0)
    wanted = image.crop(box)
    wanted = wanted.resize(size[::-1], Image.Resampling.BILINEAR) if size else wanted
    found = device_jpeg.finished(whole, PendingJpeg(b"", box, size, flip=True)).cpu().numpy()
    assert found.dtype == np.uint8
    np.testing.assert_allclose(found.astype(int), np.array(wanted)[:, ::-1], atol=1)


def test_a_jpeg_that_is_cut_short_is_not_delivered(device):
    whole = encoded(photograph(0))
    with pytest.raises(fl.DataError):
        pixels([whole, whole[: len(whole) // 2]], "device", device, 2, size=64)


def test_memory_limits_the_decoded_images_that_wait(device, monkeypatch):
    def counted(whole, jpeg):
        decoded.append(whole.nbytes)
        return finished(whole, jpeg)

    decoded, finished = [], device_jpeg.finished
    monkeypatch.setattr(device_jpeg, "finished", counted)
    file = encoded(Image.new("RGB", (500, 500), "red"))  # 5 KB, and 750 KB when decoded.
    rows = fl.source([{"image": file}] * 2000).decode_image("image", decoder="device")
    (row,) = rows.take(1).rows()
    assert row["image"].nbytes > 750_000
    with fl.Loader(rows, 2, device=device, memory="16MB", workers=2) as loader:
        batches = iter(loader)
        taken = sum(next(batches)["image"].nbytes for _ in range(20))
        time.sleep(0.5)
        assert sum(decoded) - taken < 32e6


def test_jpegs_that_are_left_to_the_device_need_one_and_a_decoder(without):
    rows = fl.source([{"image": encoded(photograph(0))}]).decode_image("image", decoder="device")
    with pytest.raises(fl.ArgumentError, match="the Loader has no device"):
        list(fl.Loader(rows, 1))
    without("torchcodec.decoders")
    without("torchvision.io")
    with pytest.raises(ImportError, match=r"needs torchcodec 0\.16 or later"):
        list(fl.Loader(rows, 1, device="cpu"))
