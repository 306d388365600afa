"""Untidy data in every format, in files that are large enough to have several entry points."""

import json
import random
import tarfile
from pathlib import Path

import pyarrow as pa
from data import as_table, untidy
from format_files import delimited, jsonl, people, save, tar, zipped

import feedline as fl

SIZES = (9, 0, 40, 1, 2)


def padded(rows):
    """Entry points are at least 4 kB apart, and these rows put one after every dozen or so."""
    return [row | {"pad": f"{row['id']}é" * (row["id"] * 37 % 170)} for row in rows]


def samples(rows, dialect=tarfile.PAX_FORMAT):
    """Long names take pax or GNU headers, and some samples span several entry points."""
    members = []
    for row in rows:
        n = row["id"]
        key = f"{'ü' * 120 * (n % 3 == 0)}/{n}".lstrip("/")
        members += [(f"{key}.json", json.dumps(row).encode()), (f"{key}.cls", b"%d" % n)]
        members += [(f"{key}.bin", random.Random(n).randbytes(13_000))] * (n % 8 == 3)
    return tar(members, dialect)


def _lines(rows):
    return "".join(f"{row['id']} {row['pad']}\n" + "\n" * (row["id"] % 9 == 0) for row in rows)


def _libsvm(rows):
    return "".join(
        f"{n} {' '.join(f'{k}:{n}.5' for k in range(1, n * 7 % 60 + 2))}\n"
        for n in (row["id"] for row in rows)
    )


def _from_windows(rows):
    """A byte-order mark, blank lines, and no break after the last."""
    return b"\xef\xbb\xbf" + jsonl(rows).replace(b"\n", b"\r\n\r\n")[:-4]


def _csv(encoding):
    return lambda rows: delimited(rows).decode().encode(encoding) if rows else b""


def _table(rows):
    """Parquet cannot hold the struct without fields that a few rows may give."""
    if len(rows) < 5:
        rows = [row | {"meta": {"lang": "en"}} for row in rows]
    return as_table(rows) if rows else b""


# The extension, where the rows come from, and what is saved of them.
KINDS = {
    "jsonl": ("jsonl", untidy, list),
    "crlf": ("jsonl", untidy, _from_windows),
    "array": ("array.json", untidy, list),
    "indented": ("indented.json", untidy, list),
    "gzip": ("jsonl.gz", untidy, list),
    "zstd": ("csv.zst", people, _csv("utf-8")),
    "text": ("txt", people, _lines),
    "csv": ("csv", people, _csv("utf-8-sig")),
    "utf-16": ("csv", people, _csv("utf-16")),
    "libsvm": ("libsvm", people, _libsvm),
    "tar": ("tar", people, samples),
    "tar.gz": ("tar.gz", people, lambda rows: samples(rows, tarfile.GNU_FORMAT)),
    "zipped": ("zip", untidy, lambda r: zipped({"a.jsonl": jsonl(r[:3]), "b.jsonl": jsonl(r[3:])})),
    "stored": ("zip", untidy, lambda rows: zipped({"in/a.jsonl": jsonl(rows)}, 0)),
    "zip": ("zip", people, lambda r: zipped({f"{x['id']}.jpg": x["pad"] for x in r})),
    "parquet": ("parquet", untidy, _table),
    "arrow": ("arrow", untidy, _table),
    "arrows": ("arrows", untidy, _table),
}


def write(kind, folder, sizes=SIZES):
    """Files of `sizes` rows in `folder/data`, which is returned."""
    first = 0
    for number, size in enumerate(sizes):
        if kind == "tree":
            for n in range(first, first + size):
                save(folder / f"data/{number}/{n}.jpg", b"%d" % n)
        else:
            extension, make, encode = KINDS[kind]
            rows = padded(make(size, first)) if size else []
            save(folder / f"data/{number}.{extension}", encode(rows))
        first += size
    return folder / "data"


def indexed(location, **options):
    """With an index beside the location."""
    return fl.read(location, index=Path(location).parent / "data.index", **options)


def one_batch(path, rows, **columns):
    """An Arrow file with a single large batch."""
    table = pa.table({"id": range(rows), "text": [f"{n:0100}" for n in range(rows)], **columns})
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
