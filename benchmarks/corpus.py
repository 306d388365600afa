"""The data of the text and table benchmarks. It is built once, under `benchmarks/data`."""

import gzip
import json
import os
import random
import shutil
from pathlib import Path

from harness import DATA

DICTIONARIES = [Path(f"/usr/share/dictd/{name}.dict.dz") for name in ("gcide", "wn")]
DOCUMENT_CHARACTERS = 2048
TEXT_BYTES = 512_000_000
SHARDS = 16


def built(name, build):
    folder = DATA / name
    if not folder.exists():
        draft = DATA / f"{name}.{os.getpid()}"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        build(draft)
        draft.rename(folder)
    return folder


def documents():
    manuals = sorted(Path("/usr/share/doc").glob("linux-doc*/Documentation/**/*.rst.gz"))
    if not manuals or not all(path.exists() for path in DICTIONARIES):
        raise SystemExit("The text comes from Debian's dict-gcide, dict-wn and linux-doc packages.")
    texts = [gzip.decompress(path.read_bytes()) for path in (*DICTIONARIES, *manuals)]
    text = b"".join(texts).decode(errors="ignore")
    starts = range(0, len(text), DOCUMENT_CHARACTERS)
    return [text[start : start + DOCUMENT_CHARACTERS] for start in starts]


def text_folder(kind, nbytes=TEXT_BYTES, shards=SHARDS):
    """Text as "json.gz", "jsonl" or "parquet": the distinct documents, several times over."""

    def build(folder):
        import pyarrow as pa
        import pyarrow.parquet as pq
        from isal import igzip

        distinct, rng, texts = documents(), random.Random(0), []
        print(f"{sum(map(len, distinct)) / 1e6:.0f} MB of distinct text")
        while len(texts) < nbytes // DOCUMENT_CHARACTERS:
            texts += rng.sample(distinct, len(distinct))
        size = nbytes // DOCUMENT_CHARACTERS // shards
        for shard in range(shards):
            numbers = range(shard * size, (shard + 1) * size)
            rows = [{"text": texts[n], "url": f"https://example.org/{n}"} for n in numbers]
            path = folder / f"{shard:02}.{kind}"
            if kind == "parquet":
                pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=1000)
            else:
                lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
                path.write_bytes(igzip.compress(lines, 3) if kind == "json.gz" else lines)

    return built(f"text-{kind}" if nbytes == TEXT_BYTES else f"text-{kind}-{nbytes}", build)


def table_folder():
    """4 million rows of 40 floats, in 16 Parquet files."""

    def build(folder):
        import numpy as np
        import pyarrow as pa
        import pyarrow.parquet as pq

        rng = np.random.default_rng(0)
        for shard in range(SHARDS):
            table = pa.table({f"x{n}": rng.standard_normal(250_000, np.float32) for n in range(40)})
            pq.write_table(table, folder / f"{shard:02}.parquet", row_group_size=50_000)

    return built("table", build)


def resized(folder, files):
    """A folder of that many links to the files of `folder`, for less data or for more."""

    def build(links):
        sources = sorted(folder.iterdir())
        for number in range(files):
            source = sources[number % len(sources)]
            os.link(source, links / f"{number:04}-{source.name}")

    return built(f"{folder.name}-{files}", build)
