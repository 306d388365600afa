"""The jobs of the soak test: the data of each, and its pipeline over that data on a server."""

import gzip
import io
import json
import tarfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from video_files import filmed

import feedline as fl

GPT2, GPT2_EOS = "openai-community/gpt2", 50256
PARAGRAPHS = [part for text in topics.values() for part in text.split("\n\n")]
LARGE_ROWS, LARGE_ROW_BYTES = 5000, 128 << 10
SAMPLES = 500


class Places(NamedTuple):
    """The data lies in the bucket `data`, which is also served over plain HTTP at `url`."""

    url: str
    s3: dict
    scratch: Path
    cache: Path | None = None

    def read(self, name, **options):
        return fl.read(f"s3://data/{name}", storage_options=self.s3, **options)


class Job(NamedTuple):
    name: str
    write: Callable
    pipeline: Callable
    share: float
    """Of all kills."""
    options: dict
    """For its Loader."""
    epoch_rows: int = 0
    """If it has epochs, its rows have an `id`, from 0 to this."""
    from_release: bool = False


def documents(rng, count):
    """Real text. Each document is unique, and a few are empty or very long."""
    sizes = rng.choices([0, 1, 3, 60], [1, 60, 38, 1], k=count)
    return [" ".join(f"{rng.random()} {p}" for p in rng.sample(PARAGRAPHS, n)) for n in sizes]


def write_gzip(folder, rng, files):
    folder.mkdir()
    for number in range(files):
        texts = documents(rng, rng.randrange(20, 200))
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


def jpeg(rng):
    size, file = (rng.randrange(32, 96), rng.randrange(32, 96)), io.BytesIO()
    Image.frombytes("RGB", size, rng.randbytes(size[0] * size[1] * 3)).save(file, "JPEG")
    return file.getvalue()


def write_pretraining(folder, rng):
    write_gzip(folder / "web", rng, 21)
    (folder / "books").mkdir()
    (folder / "code").mkdir()
    for number in range(3):
        table = pa.table({"text": documents(rng, 400)})
        pq.write_table(table, folder / f"books/{number}.parquet", row_group_size=50)
        programs = (rng.choices(range(GPT2_EOS), k=rng.randrange(1, 400)) for _ in range(300))
        ids = np.concatenate([[*program, GPT2_EOS] for program in programs])
        ids.astype(np.uint16).tofile(folder / f"code/{number}.bin")


def pretraining(places):
    """GPT-2 on gzip and Parquet, and token files, mixed by tokens on a schedule, in lanes."""
    sources = {
        "web": places.read("web", cache=places.cache).shuffle().tokenize(GPT2),
        "books": places.read("books", cache=places.cache).shuffle().tokenize(GPT2),
        "code": places.read("code/*.bin", format="tokens", dtype="uint16", eos=GPT2_EOS).shuffle(),
    }
    early, late = {"web": 8, "books": 0, "code": 2}, {"web": 3, "books": 4, "code": 3}
    points = {point * 250_000: late if point % 2 else early for point in range(40)}
    mix = fl.sample(sources, fl.Schedule(points, ramp=True), unit="tokens", until="never")
    return mix.pack(128, shift=True)


def write_large(folder, rng):
    (folder / "large").mkdir()
    for number, ids in enumerate(np.array_split(range(LARGE_ROWS), 10)):
        blobs = [rng.randbytes(LARGE_ROW_BYTES) for _ in ids]
        table = pa.table({"id": ids, "blob": blobs})
        pq.write_table(table, folder / f"large/{number}.parquet", row_group_size=40)


def window_on_disk(places):
    """650 MB of Parquet, through a shuffle window of 280 MB on disk."""
    return places.read("large").shuffle("280MB")


def write_media(folder, rng):
    (folder / "shards").mkdir()
    (folder / "videos").mkdir()
    for number in range(20):
        (folder / f"videos/{number}.mp4").write_bytes(filmed(40, first=40 * number))
    for number, ids in enumerate(np.array_split(range(SAMPLES), 7)):
        with tarfile.open(folder / f"shards/{number}.tar", "w") as shard:
            for each in ids:
                for kind, data in {"jpg": jpeg(rng), "cls": b"%d" % each}.items():
                    member = tarfile.TarInfo(f"{each}.{kind}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))


def media(places):
    """Images from tar shards with an index, each with a video from a URL, in epochs."""

    def with_video(row):
        return {"id": row["cls"], "jpg": row["jpg"], "mp4": f"{videos}/{row['cls'] % 20}.mp4"}

    videos = f"{places.url}/data/videos"
    rows = places.read("shards", index=places.scratch / "shards.index").shuffle(200).map(with_video)
    rows = rows.decode_image("jpg", size=32, crop="random", flip=True)
    return rows.decode_video("mp4", frames=3, fps=5, clip="random", size=16, crop="random")


def write_released(folder, rng):
    write_gzip(folder / "news", rng, 6)
    write_gzip(folder / "forums", rng, 6)
    for number in range(300):
        (folder / f"{number}.jpg").write_bytes(jpeg(rng))
    (folder / "images.csv").write_text("path\n" + "".join(f"{n}.jpg\n" for n in range(300)))


def released(places):
    """Text and images. A shuffled `concat` has other rows in order 1 than in a fresh run."""
    parts = [places.read(name, cache=places.cache) for name in ("news", "forums")]
    text = fl.concat(parts).shuffle(500).tokenize(GPT2).pack(128)
    images = fl.read(f"{places.url}/data/images.csv").shuffle()
    images = images.decode_image("path", size=32, crop="random", flip=True)
    return fl.sample({"text": text, "images": images}, [3, 1], until="never")


JOBS = {
    job.name: job
    for job in [
        Job("pretraining", write_pretraining, pretraining, 0.35, {"lanes": 8, "memory": "4MB"}),
        Job("media", write_media, media, 0.35, {"last": "pad"}, SAMPLES),
        Job("released", write_released, released, 0.2, {"memory": "4MB"}, from_release=True),
        Job("window", write_large, window_on_disk, 0.1, {"last": "pad"}, LARGE_ROWS),
    ]
}
