"""Readers that are not feedline's. Each raises if a file's structure shows damage.

They say what a damaged file now holds, where no checksum covers the damaged bytes.
"""

import csv
import gzip
import io
import json
import struct
import tarfile
from itertools import groupby, pairwise

import av
import numpy as np
import soundfile
from PIL import Image, ImageOps


def _documents(ids, edges):
    assert (edges[0], edges[-1]) == (0, len(ids))
    assert list(edges) == sorted(edges)
    return [{"input_ids": ids[start:stop]} for start, stop in pairwise(edges)]


def megatron(folder):
    index, ids = (folder / "a.idx").read_bytes(), (folder / "a.bin").read_bytes()
    _, _, code, sequences, starts = struct.unpack_from("<9sQBQQ", index)
    ids = np.frombuffer(ids, {3: "<i2", 4: "<i4", 8: "<u2"}[code])
    edges = np.append(0, np.cumsum(np.frombuffer(index, "<i4", sequences, 34)))
    assert (np.frombuffer(index, "<i8", sequences, 34 + 4 * sequences) == edges[:-1] * 2).all()
    return _documents(ids, edges[np.frombuffer(index, "<i8", starts, 34 + 12 * sequences)])


def datatrove(folder):
    ends = np.frombuffer((folder / "a.ds.index").read_bytes(), "<i8")
    return _documents(np.fromfile(folder / "a.ds", "<u2"), [0, *ends])


def olmo(folder):
    with gzip.open(folder / "a.csv.gz", "rt") as lines:
        starts, ends = np.array([line[:2] for line in csv.reader(lines)], int).T
    assert (starts[1:] == ends[:-1]).all()
    return _documents(np.fromfile(folder / "a.npy", "<u4"), [starts[0], *ends])


def llmc(folder):
    data = (folder / "a.bin").read_bytes()
    ids = np.frombuffer(data, "<u2", offset=1024)
    assert struct.unpack_from("<3i", data) == (20240520, 1, len(ids))
    return _documents(ids, sorted({0, *(np.flatnonzero(ids == 7) + 1), len(ids)}))


def npy(folder):
    return [{"array": row} for row in np.load(folder / "a.npy")]


def npy_tokens(folder):
    return [{"input_ids": row} for row in np.load(folder / "a.npy")]


def tar(folder):
    """Zeros between members are sound where they are what a writer ends an archive with."""
    (path,) = folder.iterdir()
    data, members, start = path.read_bytes(), [], 0
    assert data, "it is empty"
    while data[start:].strip(b"\0"):
        with tarfile.open(fileobj=io.BytesIO(data[start:]), mode="r:") as archive:
            members += [(m.name, archive.extractfile(m).read()) for m in archive if not m.isdir()]
            end = start + archive.offset
        start = len(data) - len(data[end:].lstrip(b"\0"))
        padded = -(-(end + 1024) // tarfile.RECORDSIZE) * tarfile.RECORDSIZE
        ended = 0 < start - end < 1024 + 2 * tarfile.RECORDSIZE and start == len(data)
        assert ended or start in (end + 1024, padded), f"there is no header at {end}"
    if not all(name.isprintable() for name, _ in members):
        return None  # Noise in a long name, which readers end at different places.
    named = [(*_key_and_column(name), content) for name, content in members]
    return [
        {"__key__": key} | {column: content for _, column, content in sample}
        for key, sample in groupby(named, lambda member: member[0])
    ]


def _key_and_column(name):
    folder, slash, own = name.removeprefix("./").rpartition("/")
    stem, _, column = own.partition(".")
    return folder + slash + stem, column.lower()


def mds(folder):
    return [
        _mds_sample(shard["column_names"], sample)
        for shard in json.loads((folder / "index.json").read_bytes())["shards"]
        for sample in _mds_samples((folder / shard["raw_data"]["basename"]).read_bytes())
    ]


def _mds_samples(data):
    offsets = np.frombuffer(data, "<u4", int.from_bytes(data[:4], "little") + 1, 4)
    return [data[start:stop] for start, stop in pairwise(offsets)]


def _mds_sample(names, data):
    _, number, text, *ids = struct.unpack(f"<Iq{int.from_bytes(data[:4], 'little')}s3H", data)
    return dict(zip(names, (number, text.decode(), ids), strict=True))


def jpeg(folder):
    with Image.open(folder / "a.jpg") as image:
        return [{"x": np.asarray(ImageOps.exif_transpose(image).convert("RGB"))}]


def wav(folder):
    try:
        samples, _ = soundfile.read(folder / "a.wav", dtype="float32", always_2d=True)
    except soundfile.LibsndfileError:  # FFmpeg knows more kinds of sample.
        av.open(folder / "a.wav").close()
        return None
    # A size of 0 is what a writer to a pipe leaves, and libsndfile believes it.
    return [{"x": samples.T}] if len(samples) else None


def unchecked(folder):
    """For a format in which damaged bytes are merely other values."""
