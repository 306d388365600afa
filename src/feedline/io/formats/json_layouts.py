"""JSON files that are one value with the rows inside: under a `field`, or in an `orient`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline.data.block import columns_of
from feedline.data.schema import Projection
from feedline.errors import DataError, listed
from feedline.io.formats.base import Chunk, Fragment, Options, Parsed, StreamedFormat
from feedline.io.formats.cursor import PerFile
from feedline.io.formats.encoding import TextStream, open_text
from feedline.io.formats.json import Json
from feedline.io.formats.json_members import JsonMembers
from feedline.io.formats.json_parsing import parse_value
from feedline.io.formats.records import TextHead
from feedline.io.stores.file import File
from feedline.order.indices import Indices

Row = dict[str, Any]

_UNNAMED_INDEX = re.compile(r"index|level_\d+")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
_EXPECTED = {
    "columns": "an object with an object for each column, or with lists of one length",
    "index": "an object with an object for each row",
    "split": 'an object with distinct "columns", and a list as long for each row in "data"',
    "table": 'an object with a "schema", and an object for each row in "data"',
    "values": "a list with a list for each row",
}


def json_format(options: Options) -> StreamedFormat:
    if options.orient not in (None, "records"):
        return JsonFrame(options)
    return Json(options) if options.field is None else JsonField(options)


class JsonField(Json):
    """The array under one key, which is streamed as a file of one array is."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._starts = PerFile[int]()

    def read_head(self, text: TextStream) -> TextHead:
        if not text.head[text.first :].strip() and not text.look_further():
            return TextHead(text.direct, text.first)
        return TextHead(text.direct, self._starts.get(text.file, self._find_array), False, True)

    def check_after_array(
        self, fragment: Fragment, offset: int, chunks: Iterator[tuple[int, bytes]]
    ) -> None:
        """Check the rest of the object. If more objects follow it, their rows would be lost."""
        text = open_text(fragment.file, self.options.encoding)
        text.skip_to(offset)
        if any(
            key == self.options.field for key in JsonMembers(text, self.options, None).further()
        ):
            raise DataError(
                f"read: {fragment.file.path} has the key {self.options.field!r} twice. "
                "Join the two lists."
            )

    def _find_array(self, file: File) -> int:
        members = JsonMembers(open_text(file, self.options.encoding), self.options, None)
        keys = []
        for key in members:
            if key != self.options.field:
                keys.append(key)
            elif (start := members.array_start()) is not None:
                return start
            else:
                raise DataError(
                    f"read: {file.path}: field={key!r} must hold an array of objects, but holds no "
                    'array. If it has an entry for each column, pass orient="columns" too; if one '
                    'for each row, orient="index".'
                )
        raise _no_such_field(file, self.options, keys)


class JsonFrame(StreamedFormat):
    """Reads one of pandas' orients by parsing the whole file.

    A row's cells may lie all over the file, so its offset is made up: rows are spread evenly.
    """

    splittable = False

    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        rows, offsets = self._load(fragment.file)
        start = int(offsets.searchsorted(fragment.resume or 0))
        stop = len(rows) if fragment.stop is None else int(offsets.searchsorted(fragment.stop))
        while start < stop:
            end = min(stop, int(offsets.searchsorted(offsets[start] + next(sizes))))
            yield partial(_parsed, rows[start:end], offsets[start:end], projection)
            start = end

    def describe(self, file: File, offsets: Sequence[int]) -> list[str]:
        return [f"row {row}" for row in self._load(file)[1].searchsorted(offsets).tolist()]

    def _load(self, file: File) -> tuple[list[Row], Indices]:
        options, limit = self.options, self.options.max_record_bytes
        text = open_text(file, options.encoding)
        data = b"".join(iter(lambda: text.read(min(1 << 20, limit + 1 - text.offset)), b""))
        if len(data) > limit:
            raise DataError(
                f'read: {file.path}: orient="{options.orient}" is parsed whole, but the file is '
                f"longer than max_record_bytes={limit:,}. Raise that limit, or write the file with "
                'orient="records", lines=True, which is streamed.'
            )
        if not data[text.first :].strip():
            return [], np.empty(0, np.int64)
        try:
            value = parse_value(data, options.max_depth)
        except ValueError as error:
            raise DataError(
                f'read: {file.path}: {error}. With orient="{options.orient}", a file is one value.'
            ) from error
        if options.field is not None:
            if not isinstance(value, dict) or options.field not in value:
                raise _no_such_field(file, options, [*value] if isinstance(value, dict) else [])
            value = value[options.field]
        rows = _rows(value, str(options.orient), keep_index=options.pandas_index == "keep")
        if rows is None:
            raise DataError(
                f'read: {file.path}: orient="{options.orient}" stands for '
                f"{_EXPECTED[str(options.orient)]}, but this is {json.dumps(value):.80}. Pass the "
                "orient that the file was written with."
            )
        return rows, np.arange(len(rows)) * len(data) // max(1, len(rows))


def _no_such_field(file: File, options: Options, keys: Sequence[str]) -> DataError:
    return DataError(
        f"read: {file.path}: field={options.field!r}, but the keys are {listed(keys) or 'none'}."
    )


def _parsed(rows: list[Row], offsets: Indices, projection: Projection) -> Parsed:
    return Parsed(columns_of(rows, projection), offsets)


def _rows(value: Any, orient: str, *, keep_index: bool) -> list[Row] | None:
    """The rows of a parsed file, or None if it is not in that orient."""
    labels: Any
    match orient, value:
        case "columns", dict() if _all(value.values(), dict):
            labels = list(dict.fromkeys(chain.from_iterable(value.values())))
            rows = [{name: cells.get(label) for name, cells in value.items()} for label in labels]
            labels = _numbered(labels)
        case "columns", dict() if _all(value.values(), list) and _one_length(*value.values()):
            rows = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
            labels = range(len(rows))
        case "index", dict() if _all(value.values(), dict):
            rows, labels = list(value.values()), _numbered(list(value))
        case "split", {"columns": list(columns), "data": list(data)} if _all(data, list):
            names, labels = list(map(str, columns)), value.get("index", range(len(data)))
            if not (_one_length(names, set(names), *data) and isinstance(labels, list | range)):
                return None
            rows = [dict(zip(names, row, strict=True)) for row in data]
        case "table", {"schema": dict(schema), "data": list(data)} if _all(data, dict):
            keys = schema.get("primaryKey")
            names = list(map(str, keys)) if isinstance(keys, list) and not keep_index else []
            index = {name for name in names if _UNNAMED_INDEX.fullmatch(name)}
            return [{name: cell for name, cell in row.items() if name not in index} for row in data]
        case "values", list() if _all(value, list):
            return [{f"column_{n}": cell for n, cell in enumerate(row, 1)} for row in value]
        case _:
            return None
    if len(labels) != len(rows):
        return None
    return _with_index(rows, labels) if keep_index else rows


def _all(values: Any, kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)


def _one_length(*values: Any) -> bool:
    return len(set(map(len, values))) < 2


def _numbered(labels: list[str]) -> Sequence[int | str]:
    """The labels as integers if all look like one, since JSON's keys are always strings."""
    return list(map(int, labels)) if all(map(_INTEGER.fullmatch, labels)) else labels


def _with_index(rows: Sequence[Mapping[str, Any]], labels: Sequence[Any]) -> list[Row]:
    """The rows with their labels as a column, under the name that `reset_index` gives it."""
    name = "level_0" if any("index" in row for row in rows) else "index"
    return [{name: label, **row} for label, row in zip(labels, rows, strict=True)]
