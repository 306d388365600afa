"""JSON Lines, one large array of objects, or indented objects one after another.

The content decides which, not the extension.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from feedline.data.block import Columns
from feedline.data.column import cells
from feedline.data.schema import Projection
from feedline.errors import DataError, warn
from feedline.io.formats.base import Chunk, Fragment, Parsed
from feedline.io.formats.compression import without_compression_suffix
from feedline.io.formats.encoding import TextStream
from feedline.io.formats.json_parsing import Lines, parse_joined, parse_records, structure
from feedline.io.formats.records import TextFormat, TextHead
from feedline.io.stores.file import File
from feedline.order.indices import Indices

_INDENTED = re.compile(rb"\s*\{[ \t]*\r?\n")
_ARRAY = re.compile(rb"\s*\[")
_USUAL_FIELDS = ("data", "rows", "records", "examples", "instances", "train")
_CHATS = ("messages", "conversations", "conversation")


class Json(TextFormat):
    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        head, chunks = self.cut(fragment, sizes)
        if head.by_line:
            yield from starmap(partial(Lines, projection, self.options.max_depth), chunks)
            return
        parse = partial(parse_records, projection, self.options.max_depth)
        array, end = head.details, fragment.resume or head.first
        closed = not array or fragment.start > 0
        for offset, data in chunks:
            ends, end = _ends(data, in_array=array), offset + len(data)
            if not array:
                starts = np.append(0, ends)
                yield partial(parse, offset, data, starts, np.append(ends, len(data)))
            elif len(ends):
                yield partial(parse, offset, data, np.append(0, ends[:-1]), ends - 1)
                if data.endswith(b"]"):
                    self.check_after_array(fragment, end, chunks)
                    return
        if not closed and not (fragment.exact and fragment.stop is not None):
            raise self._broken(fragment, end, "the file ends before its array is closed")

    @staticmethod
    def parse_all(chunks: Sequence[Chunk]) -> list[Parsed]:
        lines = [chunk for chunk in chunks if isinstance(chunk, Lines)]
        joined = parse_joined(lines) if 1 < len(lines) == len(chunks) else None
        return joined or [chunk() for chunk in chunks]

    def check_after_array(
        self, fragment: Fragment, offset: int, chunks: Iterator[tuple[int, bytes]]
    ) -> None:
        """Raise if anything follows the array. `chunks` start at `offset`, after its bracket."""
        for start, data in chunks:
            if data.strip():
                raise self._broken(fragment, start, "something follows the array's closing bracket")

    def review_single_rows(self, files: Sequence[File], rows: Sequence[Columns]) -> None:
        for file, data in zip(files, rows, strict=True):
            by_line = without_compression_suffix(file.path).lower().endswith((".jsonl", ".ndjson"))
            if self.options.added() or by_line:
                return
            row = {name: cells(column)[0] for name, column in dict(data).items()}
            options = _table_options(row, alone=len(files) == 1)
            # An array holds rows, however few.
            if options and not self._heads.get(file, self._fetch_head).details:
                warn(
                    f"read: {file.path} is read as one row, but seems to hold a table. Pass "
                    f'{options} to read its rows, or orient="records" to confirm the one row.'
                )
                return

    def read_head(self, text: TextStream) -> TextHead:
        """The head's `details` say whether the file is one array."""
        if array := _ARRAY.match(text.head, text.first):
            return TextHead(text.direct, array.end(), False, True)
        return TextHead(text.direct, text.first, not _INDENTED.match(text.head, text.first), False)

    def after_last_record(self, data: bytes, head: TextHead) -> int:
        if head.by_line:
            return super().after_last_record(data, head)
        return int(_ends(data, in_array=head.details)[-1:].sum())

    def _broken(self, fragment: Fragment, offset: int, problem: str) -> DataError:
        where = f"{fragment.file.path}, {self.describe(fragment.file, [offset])[0]}"
        return DataError(f"read: {where}: {problem}. Expected one array of objects, or one a line.")


def _table_options(row: Mapping[str, Any], *, alone: bool) -> str | None:
    """The options of `read` for the table that a file's only row seems to hold, if it does.

    Unless the file is `alone`, one row a file is likely to be meant, so it takes more to doubt it.
    """
    if "images" in row and row.keys() & {"annotations", "categories"}:  # COCO has its own warning.
        return None
    match row:
        case {"columns": list(), "data": [list(), *_]}:
            return 'orient="split"'
        case {"schema": {"fields": list()}, "data": list()}:
            return 'orient="table"'
    values = list(row.values())
    if values and all(type(value) is dict and value.keys() == values[0].keys() for value in values):
        if values[0] and all(map(str.isdecimal, values[0])):
            return 'orient="columns"'
        if values[0] and all(map(str.isdecimal, row)):
            return 'orient="index"'
        if alone and len(values) > 1 and len(values[0]) > 1:
            return 'orient="columns" if its keys are columns, or orient="index" if they are rows,'
    tables = {
        key: len(value)
        for key, value in row.items()
        if type(value) is list and value and all(type(item) is dict for item in value)
        if key in _USUAL_FIELDS or (alone and len(value) > 1 and key not in _CHATS)
    }
    if tables:
        return f'field="{max(tables, key=tables.__getitem__)}"'
    lengths = {len(value) if type(value) is list else 0 for value in values}
    is_table = alone and len(values) > 1 and len(lengths) == 1 and min(lengths) > 1
    return 'orient="columns"' if is_table else None


def _ends(data: bytes, *, in_array: bool) -> Indices:
    """Where each whole value ends, after its comma or the closing bracket if it is in an array."""
    places, codes, depth = structure(data)
    comma = codes == ord(",")
    if not in_array:
        ends: Indices = places[(depth == 0) & ~comma] + 1
        return ends
    closing = np.flatnonzero(depth < 0)[:1]
    inside = slice(closing[0] if len(closing) else None)
    return np.append(places[inside][(comma & (depth == 0))[inside]], places[closing]) + 1
