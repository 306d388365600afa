"""The file formats, and the table that finds one by its name or by a file's extension."""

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


class FormatEntry(NamedTuple):
    make: Callable[[Options], Format]
    extensions: tuple[str, ...]


FORMATS = {
    "text": FormatEntry(Text, (".txt", ".text")),
    "json": FormatEntry(json_format, (".json", ".jsonl", ".ndjson")),
    "csv": FormatEntry(Csv, (".csv",)),
    "tsv": FormatEntry(partial(Csv, usual="\t"), (".tsv", ".tab")),
    "parquet": FormatEntry(Parquet, (".parquet", ".parq", ".pq")),
    "arrow": FormatEntry(Arrow, (".arrow", ".arrows", ".feather", ".ipc")),
    "libsvm": FormatEntry(LibSvm, (".libsvm", ".svm", ".svmlight")),
    "webdataset": FormatEntry(WebDataset, (".tar", ".tgz")),
    "zip": FormatEntry(ZipMembers, (".zip",)),
    # Arrays often lie beside the data, so their extensions count only where there is no other.
    "npy": FormatEntry(Npy, ()),
    "npz": FormatEntry(Npz, ()),
}
ALIASES = {"jsonl": "json", "txt": "text", "svmlight": "libsvm", "tar": "webdataset"}
_BY_EXTENSION = {ext: name for name, entry in FORMATS.items() for ext in entry.extensions}


def format_of(path: str) -> str | None:
    """The name of the format that a file's extension stands for."""
    return _BY_EXTENSION.get(posixpath.splitext(without_compression_suffix(path).lower())[1])


def array_format_of(path: str) -> str | None:
    """ "npy" or "npz" if the path has that extension, which `format_of` passes over."""
    extension = without_compression_suffix(path).rpartition(".")[2].lower()
    return extension if extension in ("npy", "npz") else None
