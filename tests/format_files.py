"""Writes files with writers that are not feedline's, and reads them back."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import warnings
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
from contract import LARGE, TINY, cut_by, joined
from data import in_order

import feedline as fl

WORDS = ["plain", "a, b", 'say "hi"', "two\nlines", "café", "日本語", "", " padded ", "back\\"]

COMPRESSORS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}


def people(count, first=0):
    return [
        {"id": n, "text": f"{WORDS[n % len(WORDS)]}{n}", "score": n / 4}
        for n in range(first, first + count)
    ]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def delimited(rows, delimiter=",", **options):
    out = io.StringIO(newline="")
    names = list(rows[0]) if rows else []
    writer = csv.DictWriter(out, names, delimiter=delimiter, **options)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode()


def parquet(rows, group_rows=4):
    out = io.BytesIO()
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    pq.write_table(table, out, row_group_size=group_rows)
    return out.getvalue()


def arrow(rows, new=pa.ipc.new_file, **options):
    out = io.BytesIO()
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    with new(out, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=4)
    return out.getvalue()


def tar(members, dialect=tarfile.PAX_FORMAT):
    """`members` are pairs of name and content, or ready-made headers."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=dialect) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                header = tarfile.TarInfo(member[0])
                header.size = len(member[1])
                archive.addfile(header, io.BytesIO(member[1]))
    return out.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


ENCODERS = {
    "jsonl": jsonl,
    "array.json": lambda rows: json.dumps(rows, indent=1).encode(),
    "indented.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    "csv": delimited,
    "tsv": lambda rows: delimited(rows, "\t"),
    "parquet": parquet,
    "arrow": arrow,
    "arrows": lambda rows: arrow(rows, pa.ipc.new_stream),
    "feather": lambda rows: arrow(rows, compression="zstd"),
}


def save(path, content):
    """Bytes and text are saved as they are, rows as the name says. It also says what compresses."""
    name, _, suffix = path.name.lower().rpartition(".")
    compress = COMPRESSORS.get(suffix)
    if isinstance(content, str):
        content = content.encode()
    elif not isinstance(content, bytes):
        name = name if compress else path.name.lower()
        content = next(make for end, make in ENCODERS.items() if name.endswith(end))(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compress(content) if compress else content)
    return path


def shards(folder, extension, sizes):
    """Files of `sizes` rows. Returns all the rows."""
    rows = []
    for number, size in enumerate(sizes):
        save(folder / f"part-{number:03}.{extension}", people(size, len(rows)))
        rows += people(size, len(rows))
    return rows


def outcome(path, constants=(), **options):
    """The rows and the errors of a file, which must not depend on how it is cut into chunks."""
    results = []
    for chosen in (TINY, LARGE):
        pipeline = in_order(fl.read(path, on_error="skip", **options), **dict(constants))
        loader = fl.Loader(pipeline, 1000, collate=list, workers=0)
        with cut_by(chosen), loader, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No row is left")  # All rows of a file may be bad.
            results.append((joined(loader), list(loader.stats().errors)))
    assert repr(sorted_keys(results[0][0])) == repr(sorted_keys(results[1][0]))
    assert results[0][1] == results[1][1]
    return results[0]


def sorted_keys(rows):
    return [dict(sorted(row.items())) for row in rows]


def read(path, **options):
    return list(fl.read(path, **options).rows(workers=0))
