"""What is fuzzed. To add a format, write its files into a folder, and say how they are read."""

import gzip
import io
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
from format_files import COMPRESSORS, jsonl, people, tar
from fuzz import references
from fuzz.damage import binary, digits
from fuzz.sparse import sparse_tar
from media_files import babble, encoded, picture, recorded
from PIL import Image

import feedline as fl
from feedline.media.audio.ogg import _checksum


def plain(row):
    """Equal for equal rows, whether they hold lists or arrays."""
    return repr({k: v.tolist() if hasattr(v, "tolist") else v for k, v in sorted(row.items())})


@dataclass(frozen=True)
class Target:
    write: Callable
    """Puts sound files into a folder. Each case damages one of them."""
    read: Callable
    """From the folder, and perhaps `on_error`, to a pipeline."""
    reference: Callable | None = None
    """From the folder to the rows that its damaged files hold. Without it, only the written rows
    are right, as where checksums cover all."""
    fields: tuple = ()
    """Each finds numbers in a file, which are given absurd values."""
    seal: Callable = bytes
    """Mends the checksums over such a value, as a faulty writer would have made them."""
    skips: bool = True
    tolerance: float | None = None
    """For one row of media in the column `x`: by how much its values may differ on average."""

    def same(self, rows, others):
        if self.tolerance is None or len(rows) != 1 or len(others) != 1:
            return list(map(plain, rows)) == list(map(plain, others))
        one, other = (np.nan_to_num(each[0]["x"]).astype(float) for each in (rows, others))
        return one.shape == other.shape and np.abs(one - other).mean() <= self.tolerance

    def same_in_any_order(self, rows, others):
        return self.same(rows, others) or Counter(map(plain, rows)) == Counter(map(plain, others))


def saved(name, content):
    return lambda folder: (folder / name).write_bytes(content())


def named(name, **options):
    return lambda folder, **more: fl.read(folder / name, **options, **more)


# Tokens

DOCUMENTS = [[*range(1000 + 50 * n, 1000 + 50 * n + n * 7 % 11), 7] for n in range(40)]
IDS = np.concatenate(DOCUMENTS)
DATATROVE_FIELDS = binary(rb"\A.\0{7}", "<40Q"), digits(rb"[|\n](\d+)")


def megatron(folder):
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile

    _write_documents(MegatronTokenizedFile(str(folder), "a", token_size=2))


def datatrove(folder):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    options = {"tokenizer_name_or_path": "gpt2", "save_final_metadata": True}
    _write_documents(TokenizedFile(str(folder), "a.ds", **options), None)


def _write_documents(file, *arguments):
    for ids in DOCUMENTS:
        file.write(ids, *arguments)
    file.close()


def llmc():
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(IDS)
    return header.tobytes() + IDS.astype("<u2").tobytes()


def olmo(folder):
    IDS.astype("<u4").tofile(folder / "a.npy")
    ends = np.cumsum(list(map(len, DOCUMENTS)))
    lines = [f"{b - len(ids)},{b},id,c.gz,1\n" for ids, b in zip(DOCUMENTS, ends, strict=True)]
    # Not deflated, so that its numbers can be found.
    (folder / "a.csv.gz").write_bytes(gzip.compress("".join(lines).encode(), 0, mtime=0))


def sealed_gzip(data):
    return data[:-8] + zlib.crc32(data[15:-8]).to_bytes(4, "little") + data[-4:]


def tokens(write, reference, fields, seal=bytes, **options):
    read = partial(fl.read, format="tokens", **options)
    return Target(write, read, reference, fields, seal, skips=False)


# Archives


def members(stem="s"):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 511, 512, 700, 1024, 3000, 40] * 2
    return [
        (f"{stem}/{n:02}.{column}", rng.bytes(size if column == "jpg" else 5))
        for n, size in enumerate(sizes)
        for column in ("id", "jpg")
    ]


def sealed_tar(data):
    blocks = [data[at : at + 512] for at in range(0, len(data), 512)]
    return b"".join(
        b"%b%06o\0 %b" % (block[:148], sum(block[:148] + b" " * 8 + block[156:]), block[156:])
        if block[257:262] == b"ustar"
        else block
        for block in blocks
    )


TAR_FIELDS = digits(rb"(\d{11})\0(?=.{121}ustar)", 8), digits(rb"(\d+) (?:path|size|mtime)=")


def shard(dialect, stem):
    write = saved("a.tar", lambda: tar(members(stem), dialect))
    return Target(write, named("a.tar"), references.tar, TAR_FIELDS, sealed_tar)


def decoded_members():
    cells = {"npy": npy(ARRAYS["x"][:2]), "json": b'{"a": [1, 2.5]}', "cls": b"3", "txt": b"a"}
    return tar([(f"{n}.{name}", data) for n in range(2) for name, data in cells.items()])


def sparse_shard(dialect):
    """Its member with holes is a bad row."""
    write = saved("a.tar", lambda: sparse_tar(dialect))
    read = named("a.tar", on_error="skip")
    return Target(write, read, references.unchecked, TAR_FIELDS, sealed_tar, skips=False)


def checked_zstd(data):
    """With a checksum, as the command writes it."""
    zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


def compressed_shard(suffix):
    compress = checked_zstd if suffix == "zst" else COMPRESSORS[suffix]
    write = saved(f"a.tar.{suffix}", lambda: compress(tar(members())))
    return Target(write, named(f"a.tar.{suffix}"), fields=(binary(rb"\A|.{8}\Z", "<4H"),))


class Pipe(io.BytesIO):
    """To this, `zipfile` writes sizes after the data, in descriptors."""

    def seek(self, *place):
        raise OSError


def archive(contents, method, out=io.BytesIO, zip64=False):
    """With `zip64`, all sizes and offsets are stored as those over 4 GiB are."""
    limit, zipfile.ZIP64_LIMIT = zipfile.ZIP64_LIMIT, -1 if zip64 else zipfile.ZIP64_LIMIT
    try:
        with zipfile.ZipFile(buffer := out(), "w") as file:
            for name, content in contents:
                file.writestr(zipfile.ZipInfo(name), content, method)
    finally:
        zipfile.ZIP64_LIMIT = limit
    return buffer.getvalue()


ZIP_FIELDS = (
    binary(rb"PK\x03\x04", "<6x2H4x3I2H"),
    binary(rb"PK\x01\x02", "<6x3H4x3I4H6xI"),
    binary(rb"PK\x05\x06", "<4x4H2IH"),
    binary(rb"PK\x06\x06", "<4xQ4x2I4Q"),
    binary(rb"PK\x06\x07", "<4xIQI"),
    binary(rb"\x01\0\x18\0", "<2H3Q"),
)
PICTURES = [(name, 3 * content[:200]) for name, content in members() if "jpg" in name][:6]
TABLES = [(f"{n}.jsonl", jsonl(people(6, 6 * n))) for n in range(3)]
ARRAYS = {"x": np.arange(120, dtype="i4").reshape(20, 6), "y": np.arange(20.0)}
NPY_FIELDS = binary(rb"\x93NUMPY", "<6x2BH"), digits(rb"(?:\(|, |<[a-zA-Z])(\d+)(?=[,)'])")


def zipped(contents, *how, **options):
    write = saved("a.zip", lambda: archive(contents, *how, **options))
    return Target(write, named("a.zip"), fields=ZIP_FIELDS)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npz(method):
    arrays = [(f"{name}.npy", npy(array)) for name, array in ARRAYS.items()]
    return saved("a.npz", lambda: archive(arrays, method))


def mosaic(name, reference):
    """A folder that Mosaic's writer made."""
    source = Path(__file__).parents[1] / "readers/mds" / name
    write = partial(shutil.copytree, source, dirs_exist_ok=True)
    fields = (
        binary(rb"\A.\0\0\0", "<6I"),
        binary(rb"(?<=2\}).", "<I"),
        digits(rb'(?:": |[\[,])(\d+)'),
    )
    return Target(write, partial(fl.read, format="mds"), reference, fields)


# Media


def decoded(name, step, **options):
    def read(folder, **more):
        return getattr(fl.source([{"x": str(folder / name)}]), step)("x", **options, **more)

    return read


JPEG_FIELDS = (
    binary(rb"\xff[\xc4\xda\xdb\xdd\xe0\xe1]", ">x1BH2B"),
    binary(rb"\xff[\xc0\xc2]", ">x1BHB2H10B"),
    binary(rb"MM\0\*", ">4xI3HIH"),
)


def jpeg(reference=references.jpeg, turn=1, writing=(), **options):
    (exif := Image.Exif())[0x0112] = turn
    write = saved("a.jpg", lambda: encoded(picture(), exif=exif, **dict(writing)))
    read = decoded("a.jpg", "decode_image", **options)
    return Target(write, read, reference, JPEG_FIELDS, tolerance=1)


SOUND_FIELDS = {
    "wav": (binary(rb"RIFF|data", "<4xI"), binary(rb"fmt ", "<4xI2H2I2H")),
    "flac": (binary(rb"fLaC", ">4x2B3H6B2HI"), binary(rb"\xff\xf8", ">2x4B")),
    "ogg": (binary(rb"OggS", "<4x2BQ2I4x3B"), binary(rb"\x01vorbis", "<7xIB4I2B")),
    "mp3": (binary(rb"Xing|Info", ">4x3I"), binary(rb"\xff\xf3", ">x3B")),
}


def sealed_ogg(data):
    pages = [b"OggS" + page for page in data.split(b"OggS")[1:]]
    return b"".join(p[:22] + _checksum(p[:22] + bytes(4) + p[26:]) + p[26:] for p in pages)


def sound(kind, seconds, reference=None, subtype=None, **options):
    write = saved(f"a.{kind}", lambda: recorded(babble(seconds), 16000, kind.upper(), subtype))
    read = decoded(f"a.{kind}", "decode_audio", mono=False, **options)
    return Target(write, read, reference, SOUND_FIELDS[kind], tolerance=1e-6)


TARGETS = {
    "megatron": tokens(
        megatron,
        references.megatron,
        (binary(rb"MMIDIDX", "<9xQB2Q40I81Q"),),
    ),
    "datatrove": tokens(datatrove, references.datatrove, DATATROVE_FIELDS),
    "olmo": tokens(
        olmo, references.olmo, (digits(rb"(\d+),(?=\d+,id|id)"),), sealed_gzip, dtype="uint32"
    ),
    "windows": tokens(datatrove, references.unchecked, DATATROVE_FIELDS, length=16, shift=True),
    "llm.c": tokens(saved("a.bin", llmc), references.llmc, (binary(rb"\A", "<3I"),), eos=7),
    "npy-tokens": tokens(
        saved("a.npy", lambda: npy(ARRAYS["x"])), references.npy_tokens, NPY_FIELDS
    ),
    "tar-ustar": shard(tarfile.USTAR_FORMAT, "s"),
    "tar-gnu": shard(tarfile.GNU_FORMAT, "long" * 30),
    "tar-pax": shard(tarfile.PAX_FORMAT, "läng" * 30),
    "tar-sparse-gnu": sparse_shard("gnu"),
    "tar-sparse-pax": sparse_shard("pax"),
    "tar-decoded": Target(
        saved("a.tar", decoded_members), named("a.tar"), references.unchecked, NPY_FIELDS
    ),
    **{f"tar.{suffix}": compressed_shard(suffix) for suffix in COMPRESSORS},
    "zip-stored": zipped(PICTURES, zipfile.ZIP_STORED),
    "zip-descriptors": zipped(PICTURES, zipfile.ZIP_DEFLATED, Pipe),
    "zip64": zipped(PICTURES, zipfile.ZIP_BZIP2, zip64=True),
    "zip-of-zips": zipped([(f"{n}.docx", archive(PICTURES[:2], 0)) for n in range(3)], 0),
    "zip-json": zipped(TABLES, zipfile.ZIP_DEFLATED, zip64=True),
    "zip-json-stored": zipped(TABLES, zipfile.ZIP_STORED, zip64=True),
    "npy": Target(
        saved("a.npy", lambda: npy(ARRAYS["x"])), named("a.npy"), references.npy, NPY_FIELDS
    ),
    "npz": Target(npz(zipfile.ZIP_DEFLATED), named("a.npz"), fields=ZIP_FIELDS),
    "npz-stored": Target(npz(zipfile.ZIP_STORED), named("a.npz"), fields=ZIP_FIELDS + NPY_FIELDS),
    "npz-cell": Target(
        npz(zipfile.ZIP_DEFLATED), decoded("a.npz", "decode_array", arrays=["y"]), fields=ZIP_FIELDS
    ),
    "mds": mosaic("plain", references.mds),
    "mds-encodings": mosaic("encodings", references.unchecked),
    "mds-gzip": mosaic("gz", references.unchecked),
    "mds-snappy": mosaic("snappy", references.unchecked),
    "jpeg": jpeg(turn=6),
    "jpeg-progressive": jpeg(writing={"progressive": True}),
    "jpeg-restarts": jpeg(writing={"restart_marker_rows": 1}),
    "jpeg-crop": jpeg(references.unchecked, size=(8, 24), crop="center"),
    "wav": sound("wav", 0.05, references.wav, "PCM_24"),
    "wav-segment": sound("wav", 0.2, references.unchecked, "ULAW", offset=0.1, sample_rate=8000),
    "flac": sound("flac", 1),
    "flac-segment": sound("flac", 6, offset=4, duration=1),
    "ogg": sound("ogg", 3),
    "ogg-segment": sound("ogg", 4, offset=2.5, duration=0.5),
    "opus-segment": sound("ogg", 6, subtype="OPUS", offset=4, duration=0.5, exact=False),
    "opus": sound("ogg", 2, subtype="OPUS"),
    "ogg-miswritten": replace(sound("ogg", 3, references.unchecked, crop=1), seal=sealed_ogg),
    "mp3": sound("mp3", 1, references.unchecked),
    "mp3-segment": sound("mp3", 4, references.unchecked, offset=3, duration=0.5),
}
