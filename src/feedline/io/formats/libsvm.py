"""LibSVM and SVMlight: `label[:weight] [qid:n] index:value ... [# comment]`, a row a line.

Rows stay sparse, in the columns `label`, `indices` and `values`, with `weight` and `qid` where the
data has them. Indices are kept as written: whether they count from 0 or 1 cannot be told.
"""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.schema import ColumnNames, Projection
from feedline.errors import DataError
from feedline.io.formats.base import Chunk, Fragment, Options, Parsed
from feedline.io.formats.encoding import open_text
from feedline.io.formats.records import TextFormat, TextHead, line_bounds, slices
from feedline.io.formats.types import cast
from feedline.io.stores.file import File, for_each
from feedline.order.indices import Indices

_SAMPLE_BYTES = 64 << 10
_COMMENT = re.compile(rb"#[^\n]*")
_OPTIONAL = {
    "weight": re.compile(rb"^[ \t]*[^\s:]+:", re.MULTILINE),
    "qid": re.compile(rb"\sqid:"),
}
_SPACE, _COLON = b" :"
QUERY_SUFFIXES = (".query", ".group")
"""What LightGBM and XGBoost add to a file's name for the file of its query sizes."""


class _QueryFile(NamedTuple):
    """The file beside a LibSVM file that gives the number of rows in each query, one a line."""

    file: File
    first: int = 0
    """The id of the first query. Ids count on from file to file, so that no two queries merge."""

    def ends(self) -> Indices:
        """0, and then the row at which each query ends."""
        text, data = open_text(self.file, None), b""
        text.skip_to(text.first)
        while more := text.read(1 << 20):
            data += more
        sizes = [0]
        for number, line in enumerate(map(bytes.strip, data.splitlines()), 1):
            if line.isdigit() and len(line) < 12:
                sizes.append(int(line))
            elif line:
                raise DataError(
                    f"read: {self.file.path}, line {number}: a query's size must be a whole "
                    f"number, but it is {line[:40].decode(errors='replace')!r}."
                )
        return np.cumsum(sizes)

    def mismatch(self, data: File, ends: Indices, found: str) -> DataError:
        return DataError(
            f"read: the queries in {self.file.path} add up to {ends[-1]:,} rows, but {data.path} "
            f"has {found}. Write the two files again, or remove the first."
        )


def _find_queries(sample: Sequence[File], files: Sequence[File]) -> dict[str, _QueryFile]:
    """For the path of each file, its queries. Empty if the `sample` shows that there are none."""
    if not any(for_each(_beside, sample)):
        return {}
    found, first = {}, 0
    for file, counted in zip(files, for_each(_counted, files), strict=True):
        found[file.path] = _QueryFile(counted[0], first)
        first += counted[1]
    return found


def _beside(file: File) -> File | None:
    return next(filter(None, map(file.beside, QUERY_SUFFIXES)), None)


def _counted(file: File) -> tuple[File, int]:
    if (sizes := _beside(file)) is None:
        raise DataError(
            f"read: {file.path}{QUERY_SUFFIXES[0]} does not exist, but other files have their "
            "queries beside them. Add it, or read the files apart."
        )
    return sizes, len(_QueryFile(sizes).ends()) - 1


class LibSvm(TextFormat):
    same_columns = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._optional = frozenset(_OPTIONAL.keys() & options.types.keys())
        self._queries: dict[str, _QueryFile] = {}

    def learn(self, sample: Sequence[File], files: Sequence[File], selected: ColumnNames) -> None:
        seen = set()
        for file in sample:
            _, data = next(self._cut(Fragment(file), repeat(_SAMPLE_BYTES)), (0, b""))
            seen |= {name for name, mark in _OPTIONAL.items() if mark.search(data)}
        self._optional |= seen
        if "qid" not in seen:
            self._queries = _find_queries(sample, files)
            self.splittable = not self._queries  # A row's query follows from its number.

    def companions(self) -> Sequence[File]:
        return [queries.file for queries in self._queries.values()]

    def head(self, file: File) -> TextHead | None:
        return None if self._queries else super().head(file)

    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        if (queries := self._queries.get(fragment.file.path)) is None:
            for offset, data in self._cut(fragment, sizes):
                yield partial(_parse, offset, data, self._optional, None)
            return
        ends, row = queries.ends(), 0
        stop = fragment.stop if fragment.exact else None
        for offset, data in self._cut(Fragment.between(fragment.file, 0, stop), sizes):
            starts = _row_starts(data)
            first, row = row, row + len(starts)
            if row > ends[-1]:
                raise queries.mismatch(fragment.file, ends, "more")
            if len(rest := starts[offset + starts >= (fragment.resume or 0)]):
                ids = np.searchsorted(ends, np.arange(first, row), "right")[-len(rest) :]
                ids += queries.first - 1
                yield partial(_parse, offset + int(rest[0]), data[rest[0] :], self._optional, ids)
        if row < ends[-1] and stop is None:
            raise queries.mismatch(fragment.file, ends, f"{row:,}")

    def _cut(self, fragment: Fragment, sizes: Iterator[int]) -> Iterator[tuple[int, bytes]]:
        for offset, data in self.cut(fragment, sizes)[1]:
            # Comments become spaces, so that offsets hold.
            yield offset, _COMMENT.sub(lambda comment: b" " * len(comment[0]), data)


def _row_starts(data: bytes) -> Indices:
    """Where the lines start that are not blank."""
    starts = line_bounds(data)[:-1]
    filled: Indices = starts[np.maximum.reduceat(np.frombuffer(data, np.uint8), starts) > _SPACE]
    return filled


class _Words:
    """The words of a chunk, each cut at its colon, and the rows that they make invalid."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        codes = np.frombuffer(data, np.uint8)
        edges = np.flatnonzero(np.diff(codes > _SPACE, prepend=False, append=False))
        self.starts, self.ends = edges[::2].copy(), edges[1::2].copy()
        colons = np.flatnonzero(codes == _COLON)
        self.colons = self.ends.copy()
        self.colons[np.searchsorted(self.starts, colons, "right") - 1] = colons
        self.row_starts = _row_starts(data)
        self.firsts = np.searchsorted(self.starts, self.row_starts)
        """The first word of each row."""
        self.invalid: dict[int, str] = {}

    def paired(self, words: Indices) -> Indices:
        return words[self.colons[words] < self.ends[words]]

    def named_qid(self, words: Indices) -> Indices:
        names = slices(self._data, self.starts[words], self.colons[words], pa.large_binary())
        return np.compress(pc.equal(names, b"qid"), words)

    def before_colon(self, words: Indices, to: pa.DataType, expected: str) -> pa.Array:
        return self._numbers(words, self.starts[words], self.colons[words], to, expected)

    def after_colon(self, words: Indices, to: pa.DataType, expected: str) -> pa.Array:
        ends = self.ends[words]
        return self._numbers(words, np.minimum(self.colons[words] + 1, ends), ends, to, expected)

    def _numbers(
        self, words: Indices, starts: Indices, ends: Indices, to: pa.DataType, expected: str
    ) -> pa.Array:
        numbers, refused = cast("", slices(self._data, starts, ends, pa.large_binary()), to)
        self.refuse(words[list(refused)], f"is not {expected}")
        return numbers.fill_null(0) if refused else numbers

    def rows_of(self, words: Indices) -> Indices:
        return np.searchsorted(self.firsts, words, "right") - 1

    def refuse(self, words: Indices, problem: str) -> None:
        for word, row in zip(words.tolist(), self.rows_of(words).tolist(), strict=True):
            text = self._data[self.starts[word] : self.ends[word]][:60].decode(errors="replace")
            self.invalid.setdefault(row, f"{text!r} {problem}")


def _parse(offset: int, data: bytes, optional: frozenset[str], queries: Indices | None) -> Parsed:
    words = _Words(data)
    labels, rows = words.firsts, len(words.firsts)
    is_feature = np.ones(len(words.starts), bool)
    is_feature[labels] = False
    seconds = labels[labels + 1 < len(is_feature)] + 1
    qids = words.named_qid(seconds[is_feature[seconds]])
    is_feature[qids] = False

    columns = {"label": words.before_colon(labels, pa.float64(), "a label, which is one number")}
    for name, found, to, expected in (
        ("weight", words.paired(labels), pa.float64(), "label:weight"),
        ("qid", qids, pa.int64(), "qid: and an integer"),
    ):
        if name in optional:
            place = np.full(rows, -1)
            place[words.rows_of(found)] = np.arange(len(found))
            numbers = words.after_colon(found, to, expected)
            columns[name] = numbers.take(pa.array(place, mask=place < 0))
        else:
            remedy = f"To allow that, pass types={{{name!r}: {str(to)!r}}}"
            words.refuse(found, f"gives a {name}, but the first rows have none. {remedy}")
    if queries is not None:
        columns["qid"] = pa.array(queries)

    features = np.flatnonzero(is_feature)
    bounds = np.append(np.searchsorted(features, labels), len(features))
    for name, flat in zip(("indices", "values"), _features(words, features, bounds), strict=True):
        columns[name] = pa.LargeListArray.from_arrays(bounds, flat)
    return Parsed(columns, offset + words.row_starts).without(words.invalid)


def _features(words: _Words, features: Indices, bounds: Indices) -> tuple[pa.Array, pa.Array]:
    """The indices and values of all rows, each row's in ascending order of index."""
    indices = words.before_colon(features, pa.int32(), "index:value")
    values = words.after_colon(features, pa.float32(), "index:value")
    numbers = indices.to_numpy()
    words.refuse(features[numbers < 0], "has a negative index")
    keys = (np.repeat(np.arange(len(bounds) - 1), np.diff(bounds)) << 33) + numbers
    if (np.diff(keys) > 0).all():
        return indices, values
    order = np.argsort(keys, kind="stable")
    words.refuse(features[order[1:][np.diff(keys[order]) == 0]], "repeats an index")
    return indices.take(order), values.take(order)
