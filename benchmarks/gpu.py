"""Batches and trees on a GPU: python benchmarks/gpu.py [--device cuda] [--seconds 2] [JOB ...]

copies     Batches of raw images to the device, beside a DataLoader with pinned memory.
decoder    decoder="device" beside "cpu", on 1 to 16 threads.
normalize  Normalising on the device, beside doing it in decode_image.
trees      A matrix and 20 rounds of XGBoost, beside the CPU and plain XGBoost.

It makes its own data and runs in one process, so it needs no network and no other environment. A
job whose library is missing says so, and the others run. With `--device cpu` it only shows that
the script works.
"""

import argparse
import io
import os
import time
from functools import cache

import numpy as np
import pyarrow as pa
import torch

import feedline as fl

BATCH, SIZE = 64, 224
THREADS = (1, 2, 4, 8, 16)
CPUS = len(os.sched_getaffinity(0))
ROUNDS, FEATURES = 20, 40


def wait_for(device):
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)


def rate(batches, device, seconds):
    """Images a second, and the CPU that each takes in this process.

    The first quarter is not timed: it starts the workers, and uses up what they have made ahead.
    """

    def consume(duration):
        count, end = 0, time.perf_counter() + duration
        while not count or time.perf_counter() < end:
            images = next(batches)
            images[:, 0].max()  # Something must read the batch, for its copy to be waited for.
            count += len(images)
        wait_for(device)
        return count

    next(batches)
    consume(seconds / 4)
    start, cpu = time.perf_counter(), time.process_time()
    count = consume(seconds * 3 / 4)
    elapsed, cpu = time.perf_counter() - start, time.process_time() - cpu
    return f"{count / elapsed:,.0f}", f"{cpu / count * 1e6:,.0f}"


def loader_rate(pipeline, device, seconds, **options):
    with fl.Loader(pipeline.repeat(), BATCH, device=device, **options) as loader:
        return rate((batch["image"] for batch in loader), device, seconds)


def table(title, heads, rows):
    print(f"\n{title}\n\n| {' | '.join(heads)} |\n|---|{'--:|' * (len(heads) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def copies(device, seconds):
    images = np.random.default_rng(0).integers(0, 256, (16 * BATCH, SIZE, SIZE, 3), np.uint8)

    def rows():
        ours = fl.source([{"image": image} for image in images]).shuffle()
        for workers in THREADS:
            yield (
                f"feedline, {workers} threads",
                *loader_rate(ours, device, seconds, workers=workers),
            )
        tensors, workers = torch.from_numpy(images), min(CPUS, 8)
        theirs = torch.utils.data.DataLoader(
            tensors,
            BATCH,
            sampler=torch.utils.data.RandomSampler(tensors, replacement=True, num_samples=1 << 30),
            num_workers=workers,
            pin_memory=device != "cpu",
            multiprocessing_context="fork",
        )
        moved = (batch.to(device, non_blocking=True) for batch in theirs)
        yield f"DataLoader, {workers} processes", rate(moved, device, seconds)[0], ""

    table(f"Copies of {SIZE} x {SIZE} x 3 bytes", ["", "images a second", "CPU, µs"], rows())


@cache
def jpegs():
    """Like ImageNet's in their sides and bytes: 500 x 375, and about 100 KB."""
    from PIL import Image

    rng, files = np.random.default_rng(0), []
    for _ in range(BATCH):
        coarse = Image.fromarray(rng.integers(30, 226, (24, 32, 3), np.uint8))
        smooth = np.asarray(coarse.resize((500, 375), Image.Resampling.BICUBIC))
        grainy = (smooth + rng.normal(0, 9, (375, 500, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(file := io.BytesIO(), "jpeg", quality=93)
        files.append(file.getvalue())
    return fl.source([{"image": file} for file in files * 16]).shuffle()


def crops(**options):
    return jpegs().decode_image("image", size=SIZE, crop="random", flip=True, **options)


def decoder(device, seconds):
    pipelines = [crops(decoder=name) for name in ("cpu", "device")]

    def row(workers):
        cpu, there = (loader_rate(each, device, seconds, workers=workers) for each in pipelines)
        return workers, *cpu, *there

    heads = ["threads", '"cpu", images a second', "CPU, µs", '"device", images a second', "CPU, µs"]
    table("JPEG files to random crops on the device, by decoder", heads, map(row, THREADS))


def normalize(device, seconds):
    there = {"normalize": {"image": "imagenet"}}
    ways = {
        "on the device": (crops(), there),
        "on the device, channels first": (crops(channels_first=True), there),
        "in decode_image": (crops(channels_first=True, normalize="imagenet"), {}),
    }
    rows = ((name, *loader_rate(p, device, seconds, **more)) for name, (p, more) in ways.items())
    table("Normalised floats on the device", ["", "images a second", "CPU, µs"], rows)


def trees(device, seconds):
    import xgboost

    count = int(500_000 * seconds) if device != "cpu" else 20_000
    values = np.random.default_rng(0).standard_normal((FEATURES, count), np.float32)
    label = values[0] * values[1] + np.abs(values[2])
    data = fl.source(pa.table({f"f{n}": each for n, each in enumerate(values)} | {"y": label}))

    def plain():
        features = np.ascontiguousarray(values.T)
        if device != "cpu":
            import cupy

            features = cupy.asarray(features)
        xgboost.train({"device": device}, xgboost.QuantileDMatrix(features, label), ROUNDS)

    def ours(device, rounds=ROUNDS, **options):
        fl.trees.train({"device": device}, data, label="y", rounds=rounds, **options)

    def timed(train):
        start = time.perf_counter()
        train()
        return f"{time.perf_counter() - start:.2f}"

    ours(device, rounds=1)  # It loads the libraries, and compiles CuPy's kernels.
    ways = {
        f"feedline, {device}": lambda: ours(device),
        f"feedline, {device}, external memory": lambda: ours(device, external_memory=True),
        "feedline, cpu": lambda: ours("cpu"),
        f"XGBoost on one array, {device}": plain,
    }
    title = f"{ROUNDS} rounds on {count:,} rows of {FEATURES} floats, from a table in memory"
    table(title, ["", "seconds"], ((name, timed(train)) for name, train in ways.items()))


JOBS = {job.__name__: job for job in (copies, decoder, normalize, trees)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()!r}")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the script without one, pass --device cpu")
    name = "no GPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{name}, {CPUS} CPUs, torch {torch.__version__}")
    for job in options.jobs or JOBS:
        try:
            JOBS[job](options.device, options.seconds)
        except ImportError as error:
            print(f"\nNot run: {job}. {error}")


if __name__ == "__main__":
    main()
