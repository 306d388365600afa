"""`pack`: documents into rows of one length."""

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from feedline.core.errors import check_choice, check_int
from feedline.core.node import Node, Scope, Size, Step
from feedline.core.order import Indices, inverse, ramps
from feedline.core.rows import Rows
from feedline.core.stream import Before, Position, Reader, Span, Stream, is_at, numbered
from feedline.core.transform import Known
from feedline.steps.apply import apply
from feedline.steps.text.documents import Documents, Prepare
from feedline.steps.text.packed import COLUMNS, Packed

# These shape the order.
WINDOW_DOCUMENTS = 4096
_FIRST_WINDOW = 512
_BYTES_A_TOKEN = 4

_BRIDGE_DOCUMENTS = 32


def pack(node: Node, length: int, mode: str, too_long: str, pad_id: int | None) -> Node:
    length = check_int("length", length, least=1)
    check_choice("mode", mode, ("concat", "whole"))
    check_choice("too_long", too_long, ("raise", "truncate", "split", "skip"))
    pad = node.token_columns.get("input_ids", 0) if pad_id is None else pad_id
    check_int("pad_id", pad, least=0)
    if mode == "concat":
        return CutStream(apply(node, Prepare(None, too_long)), length, pad, mode)
    return FitWhole(apply(node, Prepare(length, too_long)), length, pad, f"{mode}, {too_long}")


class Pack(Step):
    counted = False

    def __init__(self, source: Node, length: int, pad: int, how: str) -> None:
        super().__init__(source)
        self.length, self.pad, self._how = length, pad, how

    def describe(self) -> str:
        return f"pack({self.length}, {self._how})"

    def count(self) -> None:
        return None

    @property
    def size(self) -> Size:
        rows, row_bytes = self.input.size
        packed_bytes = self.length * _BYTES_A_TOKEN
        return Size(rows * row_bytes / packed_bytes, packed_bytes)

    @property
    def columns(self) -> Known:
        return COLUMNS

    @property
    def token_columns(self) -> Mapping[str, int]:
        return {"input_ids": self.pad}

    @property
    def fixed_rows(self) -> bool:
        return self.fixed_order

    def reader(self, scope: Scope, start: Position) -> Reader:
        # A later shuffle must not change which documents share a row.
        return Reader(self.input.open(replace(scope, scatter=False), start))


class CutStream(Pack):
    """A position is `[a document's position, its tokens that earlier rows hold]`."""

    def open(self, scope: Scope, position: Position) -> Stream:
        start, used = position or (None, 0)
        reader, waiting = self.reader(scope, start), 0
        if used and not is_at(reader.peek(), start):
            used = 0
        while True:
            ended = reader.available(waiting + 1) == waiting
            if ended and not waiting:
                return
            # Only a few documents are copied to bridge two spans. The rest are used in place.
            bridge = min(reader.fill(0), 2 * waiting + _BRIDGE_DOCUMENTS)
            span = reader.look(reader.in_first_span if reader.in_first_span > waiting else bridge)
            documents = Documents.of(scope.runtime.gather(span.rows))
            total = int(documents.edges[-1]) - used
            rows = -(-total // self.length) if ended else total // self.length
            if rows:
                yield self._rows(scope, documents, span.before, used, rows)
            if ended:
                return
            # Documents that reach into the next row stay with the reader.
            reached = used + rows * self.length
            done = int(np.searchsorted(documents.edges, reached, "right")) - 1
            reader.drop(done)
            waiting, used = len(span.rows) - done, reached - int(documents.edges[done])

    def _rows(
        self, scope: Scope, documents: Documents, before: Before, used: int, rows: int
    ) -> Span:
        def laid_out(flat: NDArray[np.int32]) -> NDArray[np.int32]:
            flat = flat[used : used + rows * self.length]
            if missing := rows * self.length - len(flat):
                flat = np.pad(flat, (0, missing), constant_values=self.pad)
            return flat.reshape(rows, self.length)

        edges = documents.edges - used
        begins = np.arange(rows) * self.length
        first = np.searchsorted(edges, begins, "right") - 1
        beyond = np.searchsorted(edges[:-1], begins + self.length)
        offsets = begins - edges[first]
        origins = scope.runtime.combine(
            documents.origins.children(first, offsets),
            lambda row: documents.origins[first[row] : beyond[row]],
        )
        labels = None if documents.labels is None else laid_out(documents.labels)
        filled = np.minimum(edges[-1] - begins, self.length)
        cargo = Packed(laid_out(documents.ids), labels, edges[:-1], filled, origins, scope.wanted)
        return Span(Rows.of(cargo, np.arange(rows)), partial(_within, before, first, offsets))


def _within(before: Before, documents: Indices, offsets: Indices, row: int) -> Position:
    return [before(int(documents[row])), int(offsets[row])]


class FitWhole(Pack):
    """A position is `[window's number, input position at its start, offset]`."""

    windowed = True

    def open(self, scope: Scope, position: Position) -> Stream:
        number, start, offset = position or (0, None, 0)
        reader = self.reader(scope, start)
        while reader.available(1):
            span = reader.take(min(WINDOW_DOCUMENTS, _FIRST_WINDOW << min(number, 16)))
            rows = self._rows(scope, Documents.of(scope.runtime.gather(span.rows)))
            yield numbered(rows, number, span.before(0)).cut(offset)
            number, offset = number + 1, 0

    def _rows(self, scope: Scope, documents: Documents) -> Rows:
        lengths = np.diff(documents.edges)
        row_of = _best_fit(lengths, self.length)
        order = np.argsort(row_of, kind="stable")
        members = np.bincount(row_of)
        first = np.cumsum(members) - members
        ahead = np.cumsum(lengths[order]) - lengths[order]
        starts = row_of[order] * self.length + ahead - np.repeat(ahead[first], members)
        places = np.repeat(starts[inverse(order)], lengths) + ramps(lengths)

        def laid_out(flat: NDArray[np.int32]) -> NDArray[np.int32]:
            rows = np.full((len(members), self.length), self.pad, np.int32)
            rows.reshape(-1)[places] = flat
            return rows

        origins = scope.runtime.combine(
            documents.origins[order[first]],
            lambda row: documents.origins[order[first[row] : first[row] + members[row]]],
        )
        labels = None if documents.labels is None else laid_out(documents.labels)
        filled = np.add.reduceat(lengths[order], first)
        cargo = Packed(laid_out(documents.ids), labels, starts, filled, origins, scope.wanted)
        return Rows.of(cargo, np.arange(len(members)))


def _best_fit(lengths: Indices, room: int) -> Indices:
    """Each document's row. The longest goes first, into the fullest row that still takes it.

    Rows are numbered by their earliest document, so that they do not come sorted by length.
    """
    row_of = np.empty(len(lengths), np.int64)
    spaces: list[tuple[int, int]] = []
    order = np.argsort(-lengths, kind="stable")
    for document, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect_left(spaces, (length, 0))
        space, row = spaces.pop(at) if at < len(spaces) else (room, document)
        row_of[document] = row
        if space > length:
            insort(spaces, (space - length, row))
    _, earliest, rows = np.unique(row_of, return_index=True, return_inverse=True)
    return inverse(np.argsort(earliest))[rows]
