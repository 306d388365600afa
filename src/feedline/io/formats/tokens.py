"""Reads token files as a row for each document, found by an index or else by an EOS token."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data.schema import ColumnNames, Projection
from feedline.errors import DataError, check_columns
from feedline.io.formats.base import (
    Chunk,
    Fragment,
    Options,
    Parsed,
    StreamedFormat,
    TableFormat,
    TableLayout,
)
from feedline.io.formats.token_file import TokenFile, first_bad_id
from feedline.io.stores.file import File
from feedline.order.indices import Indices
from feedline.order.spec import OrderSpec

_TYPES = {
    "input_ids": pa.large_list(pa.int32()),
    "loss_mask": pa.large_list(pa.bool_()),
    "length": pa.int64(),
}
_LEAST_SEARCH = 4096
"""The tokens that are read at first to find where a document ends."""


class _TokenDocuments:
    """Rows have `input_ids`, `loss_mask` if any of the files has one, and if asked `length`."""

    def __init__(self, options: Options, files: Sequence[TokenFile], selected: ColumnNames) -> None:
        self.options = options
        self._files = {each.file.path: each for each in files}
        stored = ("input_ids", "loss_mask")[: 1 + any(each.loss for each in files)]
        check_columns("read", selected or (), [*stored, "length"])
        self.names = selected or stored

    def _batch(
        self, file: TokenFile, ids: NDArray[Any] | None, edges: Indices, names: Collection[str]
    ) -> pa.RecordBatch:
        """The documents between `edges`. `ids` are their tokens, if those have been read."""
        start, stop = int(edges[0]), int(edges[-1])
        flat: dict[str, NDArray[Any]] = {}
        if "input_ids" in names:
            ids = file.read(start, stop) if ids is None else ids
            if (place := first_bad_id(ids)) is not None:
                raise file.bad_id(ids[place])
            flat["input_ids"] = ids.astype(np.int32)
        if "loss_mask" in names:
            flat["loss_mask"] = file.loss_mask(start, stop)
        lists = {n: pa.LargeListArray.from_arrays(edges - start, each) for n, each in flat.items()}
        columns = lists | {"length": pa.array(np.diff(edges))}
        return pa.record_batch({name: columns[name] for name in names})


class IndexedDocuments(_TokenDocuments, TableFormat):
    """A fragment is a number of documents, so that finding one takes no reading of the index."""

    def layout(self, file: File, order: OrderSpec) -> TableLayout:
        tokens = self._files[file.path]
        assert tokens.index is not None
        index = tokens.index.loaded()
        row_bytes = max(1.0, tokens.tokens * order.token_bytes / max(1, index.documents))
        each = max(1, int(order.text_fragment_bytes / row_bytes))
        rows = np.diff([*range(0, index.documents, each), index.documents]).tolist()
        least = [max(1, int(order.least_fragment_bytes / row_bytes))] * len(rows)
        schema = pa.schema({name: _TYPES[name] for name in self.names})
        nbytes = [int(count * row_bytes) for count in rows]
        return TableLayout(schema, rows, nbytes, 0, (index, each), least)

    def layout_key(self, order: OrderSpec) -> Hashable:
        return order.token_bytes, order.text_fragment_bytes, order.least_fragment_bytes

    def projected_bytes(self, layout: TableLayout, fragment: int, columns: Collection[str]) -> int:
        """Lengths come from the index alone."""
        return 8 * layout.rows[fragment] if set(columns) <= {"length"} else layout.nbytes[fragment]

    def batches(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: int
    ) -> Iterator[pa.RecordBatch]:
        yield self.part(file, layout, fragment, columns, range(layout.rows[fragment]))

    def part(
        self, file: File, layout: TableLayout, fragment: int, columns: Collection[str], rows: range
    ) -> pa.RecordBatch:
        index, each = layout.details
        edges = index.edges(fragment * each + rows.start, fragment * each + rows.stop)
        return self._batch(self._files[file.path], None, edges, columns)


class DelimitedDocuments(_TokenDocuments, StreamedFormat):
    """A document ends with its EOS. What follows a file's last EOS is a document too."""

    same_columns = True

    def __init__(
        self, options: Options, files: Sequence[TokenFile], selected: ColumnNames, eos: int
    ) -> None:
        super().__init__(options, files, selected)
        self._eos = eos

    def chunks(
        self, fragment: Fragment, sizes: Iterator[int], projection: Projection
    ) -> Iterator[Chunk]:
        file = self._files[fragment.file.path]
        width = file.dtype.itemsize
        names = [name for name in self.names if projection is None or name in projection]
        ends = (fragment.resume or fragment.start, fragment.stop or file.file.size)
        at, stop = (min(max(0, -((file.offset - byte) // width)), file.tokens) for byte in ends)
        # The token before a fragment tells whether it starts within a document of the one before.
        within = bool(at and not fragment.resume)
        at -= within
        while at + within < stop:
            wanted = min(max(1, next(sizes) // width), stop - at)
            ids, edges = self._whole_documents(file, at, wanted, stop, skip=within)
            if len(edges) > 1:
                batch = self._batch(file, ids[edges[0] - at : edges[-1] - at], edges, names)
                yield partial(Parsed, batch if names else {}, file.byte(edges[:-1]))
            at, within = int(edges[-1]), False

    def describe(self, file: File, offsets: Sequence[int]) -> list[str]:
        own = self._files[file.path]
        return [f"token {(offset - own.offset) // own.dtype.itemsize}" for offset in offsets]

    def _whole_documents(
        self, file: TokenFile, at: int, wanted: int, stop: int, *, skip: bool
    ) -> tuple[NDArray[Any], Indices]:
        """Tokens from `at` on, and the edges of the documents that start in the first `wanted`.

        With `skip`, the first document starts after the first EOS.
        """
        parts, end = [file.read(at, at + wanted)], at + wanted
        found = np.flatnonzero(parts[0] == self._eos) + at + 1
        if skip and not len(found) and end == stop:
            return parts[0], np.array([stop])
        edges = found if skip else np.append(at, found)
        begun = int(edges[-1]) if len(edges) else at
        while end < file.tokens and (not len(edges) or edges[-1] < at + wanted):
            if (end - begun) * file.dtype.itemsize > self.options.max_record_bytes:
                raise DataError(
                    f"read: {file.file.path} has no token {self._eos} in the {end - begun:,} from "
                    f"token {begun:,} on. Check eos and dtype, or raise max_record_bytes."
                )
            parts.append(file.read(end, end + max(_LEAST_SEARCH, end - begun)))
            edges = np.append(edges, np.flatnonzero(parts[-1] == self._eos)[:1] + end + 1)
            end += len(parts[-1])
        if not len(edges) or edges[-1] < at + wanted:
            edges = np.append(edges, file.tokens)
        return np.concatenate(parts), edges
