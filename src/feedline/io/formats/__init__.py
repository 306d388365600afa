"""One file a format, and the table that finds a format by name or by extension."""

import posixpath
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from feedline.io.formats.arrow import Arrow
from feedline.io.formats.base import Format, Options
from feedline.io.formats.compression import without_compression_suffix
from feedline.io.formats.csv import Csv
from feedline.io.formats.json_layouts import json_format
from feedline.io.formats.libsvm import LibSvm
from feedline.io.formats.npy import Npy, Npz
from feedline.io.formats.parquet import Parquet
from feedline.io.formats.text import Text
from feedline.io.formats.webdataset import WebDataset
from feedline.io.formats.zip import ZipMembers


class Entry(NamedTuple):
    make: Callable[[Options], Format]
    extensions: tuple[str, ...]


FORMATS = {
    "text": Entry(Text, (".txt", ".text")),
    "json": Entry(json_format, (".json", ".jsonl", ".ndjson")),
    "csv": Entry(Csv, (".csv",)),
    "tsv": Entry(partial(Csv, usual="\t"), (".tsv", ".tab")),
    "parquet": Entry(Parquet, (".parquet", ".parq", ".pq")),
    "arrow": Entry(Arrow, (".arrow", ".arrows", ".feather", ".ipc")),
    "libsvm": Entry(LibSvm, (".libsvm", ".svm", ".svmlight")),
    "webdataset": Entry(WebDataset, (".tar", ".tgz")),
    "zip": Entry(ZipMembers, (".zip",)),
    # Arrays often lie beside the data, so their extensions count only where there is no other.
    "npy": Entry(Npy, ()),
    "npz": Entry(Npz, ()),
}
ALIASES = {"jsonl": "json", "txt": "text", "svmlight": "libsvm", "tar": "webdataset"}
_BY_EXTENSION = {ext: name for name, entry in FORMATS.items() for ext in entry.extensions}


def format_of(path: str) -> str | None:
    """The name of the format that a file's extension stands for."""
    return _BY_EXTENSION.get(posixpath.splitext(without_compression_suffix(path).lower())[1])


def array_format_of(path: str) -> str | None:
    """As `format_of`, for NumPy's files."""
    extension = without_compression_suffix(path).rpartition(".")[2].lower()
    return extension if extension in ("npy", "npz") else None
