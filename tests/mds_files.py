"""Samples in every encoding of MDS. Run as a script, Mosaic's own writer makes `readers/mds/`.

`mosaicml-streaming` needs an environment of its own, so its files are kept, and `write` makes
further ones. A test shows that the two give the same bytes.
"""

import json
import shutil
import struct
from decimal import Decimal
from io import BytesIO
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import Image

MOSAIC = Path(__file__).parent / "readers/mds"
CODECS = ["zstd:7", "gz", "bz2", "br", "snappy"]
NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", "float32", "float64"]
SIMPLE = {"id": "int", "text": "str", "tokens": "ndarray:uint16:3"}


def simple(n):
    return {"id": n, "text": "é" * (n % 7), "tokens": np.arange(n, n + 3, dtype=np.uint16)}


def picture(n, mode="RGB"):
    pixels = (np.arange(3 * (n + 2) * 3) * 7 % 256).astype(np.uint8).reshape(3, n + 2, 3)
    return Image.fromarray(pixels).convert(mode)


def encoded(image, format):
    image.save(buffer := BytesIO(), format)
    return buffer.getvalue()


def every_encoding(n):
    """By encoding, which is also the column's name."""
    return {
        **{name: np.dtype(name).type(n + 1) for name in NUMBERS},
        "int": -(2**62) - n,
        "bytes": b"\0\xff" * n,
        "str": "naïve\n" * n,
        "str_int": 10**30 * n,
        "str_float": [0.1, float("inf"), -0.0][n],
        "str_decimal": Decimal("1.10") * n,
        "json": [{"a": [1, None], "b": 2**70}, float("nan"), "x"][n],
        "pkl": {"n": n},
        "ndarray": [np.ones((2, 1), np.float16), np.arange(300), np.zeros((1, 2, 3), np.uint8)][n],
        "ndarray:int32": np.arange(n + 1, dtype=np.int32),
        "ndarray:float32:2,3": np.full((2, 3), n, np.float32),
        "pil": picture(n, ["RGB", "L", "1"][n]),
        "jpeg": picture(n),
        "png": picture(n),
        "list[pil]": [picture(each) for each in range(n)],
        "list[jpeg]": [picture(each) for each in range(n)],
        "list[png]": [picture(each) for each in range(n)],
        "jpeg_array": [encoded(picture(n), "JPEG")] * (n + 1),
    }


def write(folder, shards):
    """Lists of `simple` samples, a shard each."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "column_encodings": list(SIMPLE.values()),
        "column_names": list(SIMPLE),
        "column_sizes": [8, None, 6],
        "compression": None,
        "format": "mds",
        "hashes": [],
        "size_limit": 600,
        "version": 2,
    }
    entries, config = [], json.dumps(settings, sort_keys=True).encode()
    for number, rows in enumerate(shards):
        samples = [
            struct.pack("<Iq", len(text), row["id"]) + text + row["tokens"].tobytes()
            for row in rows
            for text in [row["text"].encode()]
        ]
        offsets = accumulate(map(len, samples), initial=4 * (len(rows) + 2) + len(config))
        data = struct.pack(f"<{len(rows) + 2}I", len(rows), *offsets) + config + b"".join(samples)
        (folder / (name := f"shard.{number:05}.mds")).write_bytes(data)
        raw = {"basename": name, "bytes": len(data), "hashes": {}}
        entries.append(settings | {"raw_data": raw, "samples": len(rows), "zip_data": None})
    index = json.dumps({"shards": entries, "version": 2}, sort_keys=True)
    (folder / "index.json").write_text(index)
    return folder


if __name__ == "__main__":
    from streaming import MDSWriter

    def with_mosaic(name, columns, rows, **options):
        with MDSWriter(out=str(MOSAIC / name), columns=columns, **options) as writer:
            for row in rows:
                writer.write(row)

    shutil.rmtree(MOSAIC, ignore_errors=True)
    with_mosaic("encodings", {n: n for n in every_encoding(0)}, map(every_encoding, range(3)))
    with_mosaic("plain", SIMPLE, map(simple, range(30)), size_limit=600)
    for codec in CODECS:
        rows = map(simple, range(20))
        with_mosaic(codec.partition(":")[0], SIMPLE, rows, size_limit=600, compression=codec)
