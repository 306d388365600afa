"""Batches on a real GPU, made while it is busy, so that a missing wait shows."""

import io
import time

import numpy as np
import pytest
import torch
from PIL import Image

import feedline as fl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

NUMBERS = fl.source([{"n": n} for n in range(200)])


def keep_busy():
    """Queues some milliseconds of work on the current stream."""
    work = torch.ones(4096, 4096, device="cuda")
    return (work @ work)[0, 0] / 4096


def photograph(seed, size=(320, 240)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def jpeg(image, **options):
    image.save(file := io.BytesIO(), "jpeg", quality=95, **options)
    return file.getvalue()


def pixels(files, decoder, batch_size, workers=None, **options):
    rows = fl.source([{"image": file} for file in files])
    rows = rows.decode_image("image", decoder=decoder, **options)
    loader = fl.Loader(rows, batch_size, device="cuda", workers=workers)
    return [image * keep_busy() for batch in loader for image in [batch["image"]]]


@pytest.mark.parametrize("workers", [0, 1, 8])
def test_jpegs_are_the_same_on_any_number_of_threads(workers):
    files = [jpeg(photograph(n, (1200 + n % 3 * 200, 900))) for n in range(48)] * 8
    options = {"size": 224, "crop": "random", "flip": True}
    wanted = torch.cat(pixels(files, "cpu", 16, **options))
    first, second = (torch.cat(pixels(files, "device", 16, workers, **options)) for _ in range(2))
    assert (first - wanted).abs().mean((1, 2, 3)).max() < 3
    assert torch.equal(first, second)


UNUSUAL = {
    "grey": lambda image: jpeg(image.convert("L")),
    "cmyk": lambda image: jpeg(image.convert("CMYK")),
    "progressive": lambda image: jpeg(image, progressive=True),
    "4:2:0": lambda image: jpeg(image, subsampling=2),
    "4:2:2": lambda image: jpeg(image, subsampling=1),
    "stored as RGB": lambda image: jpeg(image, keep_rgb=True),
    "restart markers": lambda image: jpeg(image, restart_marker_rows=1),
    "one pixel": lambda image: jpeg(image.resize((1, 1))),
    "odd sides": lambda image: jpeg(image.resize((333, 77))),
    "bytes after the end": lambda image: jpeg(image) + b"\0" * 99,
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_jpegs_have_nearly_the_pixels_of_the_cpu(kind):
    files = [jpeg(photograph(0)), UNUSUAL[kind](photograph(1)), jpeg(photograph(2))]
    (wanted,), (found,) = (pixels(files, decoder, 3, size=64) for decoder in ("cpu", "device"))
    assert (found - wanted).abs().mean((1, 2, 3)).max() < 3


def test_a_jpeg_that_is_cut_short_is_not_delivered():
    whole = jpeg(photograph(0))
    with pytest.raises(fl.DataError):
        pixels([whole, whole[: len(whole) // 2]], "device", 2, size=64)


def test_memory_limits_the_decoded_images_that_wait_on_the_gpu():
    file = jpeg(Image.new("RGB", (1000, 1000), "red"))  # 16 KB, and 3 MB when decoded.
    rows = fl.source([{"image": file}] * 2000).decode_image("image", decoder="device")
    before = torch.cuda.memory_allocated()
    with fl.Loader(rows, 2, device="cuda", memory="64MB", workers=2) as loader:
        batches = iter(loader)
        for _ in range(20):
            next(batches)
        time.sleep(2)
        assert torch.cuda.memory_allocated() - before < 128e6


def numbers(batches, name="x"):
    return [int(n) for batch in batches for n in batch[name]]


def test_a_stream_of_the_callers_waits_for_the_copies():
    rows = NUMBERS.map(lambda row: {"x": np.full(1 << 20, row["n"], np.int32)})
    with torch.cuda.stream(torch.cuda.Stream()):
        found = [batch["x"].min() * keep_busy() for batch in fl.Loader(rows, 1, device="cuda")]
        assert torch.stack(found).tolist() == list(range(200))


def test_a_stream_of_the_callers_waits_for_what_collate_computes():
    def collate(rows):
        return {"x": torch.tensor([row["n"] for row in rows], device="cuda") * keep_busy()}

    with torch.cuda.stream(torch.cuda.Stream()):
        assert numbers(fl.Loader(NUMBERS, 4, device="cuda", collate=collate)) == list(range(200))


@pytest.mark.parametrize("dtype", ["bool", "uint16", "uint64", "float16", "complex64"])
def test_every_type_of_number_reaches_the_gpu(dtype):
    values = np.arange(8).astype(dtype)
    (batch,) = fl.Loader(fl.source([{"x": x} for x in values[:, None]]), 8, device="cuda")
    np.testing.assert_array_equal(batch["x"].cpu().numpy(), values[:, None], strict=True)


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_loader_on_the_gpu_resumes(executor):
    rows = NUMBERS.shuffle().map(lambda row: {"x": row["n"]})
    first, second = (fl.Loader(rows, 8, device="cuda", executor=executor, workers=2) for _ in "ab")
    head = [next(iter(first))]
    second.load_state_dict(first.state_dict())
    first.close()
    assert numbers([*head, *second]) == numbers(fl.Loader(rows, 8))


def with_cupy(values):
    import cupy

    return cupy.asarray(values)


def with_torch(values):
    return torch.tensor(values, device="cuda") * keep_busy()


def on_a_side_stream(values):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        result = with_torch(values)
    torch.cuda.current_stream().wait_stream(stream)
    return result


STEPS = {
    "alone": lambda rows: rows,
    "shuffle": lambda rows: rows.shuffle(50),
    "filter": lambda rows: rows.filter(lambda row: row["x"] % 3),
    "map": lambda rows: rows.map(lambda row: {"x": row["x"] + 1}),
    "map_batches": lambda rows: rows.map_batches(lambda batch: {"x": batch["x"] + 1}),
}


@pytest.mark.parametrize("move", [with_cupy, with_torch, on_a_side_stream])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("options", [{}, {"device": "cuda"}, {"format": "torch"}], ids=str)
def test_columns_that_a_function_computes_on_the_gpu_arrive_whole(move, step, options):
    import cupy  # noqa: F401  With it, such columns stay on the GPU.

    def made(move):
        rows = NUMBERS.map_batches(lambda batch: {"x": move(batch["n"])}, batch_rows=32)
        return STEPS[step](rows)

    assert numbers(fl.Loader(made(move), 16, **options)) == numbers(fl.Loader(made(np.array), 16))


@pytest.mark.parametrize("device", [None, "cuda"])
def test_tensors_that_a_map_computes_on_the_gpu_are_stacked(device):
    rows = NUMBERS.map(lambda row: {"x": with_torch([row["n"]] * 2)})
    batches = list(fl.Loader(rows, 50, format="torch", device=device))
    assert torch.cat([batch["x"] for batch in batches]).tolist() == [[n, n] for n in range(200)]
