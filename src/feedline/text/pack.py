"""`pack`: joins documents into rows of one length.

With `mode="concat"` the stream of tokens is cut wherever a row is full. With `mode="whole"` the
documents of a window are fitted into rows. In both, only the rows that a rank takes are built in
full.
"""

from abc import abstractmethod
from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.packed import COLUMNS, IGNORED, PackedRows
from feedline.data.refs import Groups, LazyBlock, RowRefs
from feedline.data.schema import Projection, Schema
from feedline.data.stream import Before, Position, Span, Stream, StreamReader, is_at, numbered
from feedline.data.totals import (
    DocumentTotals,
    TokenCounter,
    Totals,
    has_totals,
    restored,
    stored,
    with_passes,
)
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, check_bool, check_choice, check_int, listed
from feedline.ops.batch import lengths_of
from feedline.ops.mix.sample import main_mix
from feedline.order.hashing import Hashes
from feedline.order.indices import Indices, inverse, ramps
from feedline.order.spec import OrderSpec
from feedline.plan.apply import apply
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.plan.physical import Operator, Scope
from feedline.runtime.gather import join
from feedline.runtime.run import Run
from feedline.text.documents import FlatDocuments, PrepareDocuments
from feedline.text.kept import TokenRuns, with_kept
from feedline.text.labels import MASKS, unfilled

_BRIDGE_DOCUMENTS = 32
"""How many further documents are copied at a time to finish a row that spans two blocks."""


def pack(
    op: Op,
    length: int,
    mode: str,
    too_long: str,
    pad_id: int | None,
    shift: bool,
    keep: Sequence[str],
) -> Op:
    length, schema = check_int("length", length, least=1), op.properties.schema
    check_choice("mode", mode, ("concat", "whole"))
    check_choice("too_long", too_long, ("raise", "truncate", "split", "skip"))
    check_bool("shift", shift)
    pad = schema.tokens.get("input_ids", 0) if pad_id is None else pad_id
    check_int("pad_id", pad, least=0)
    if schema.shifted:
        raise ArgumentError(
            "pack: the labels of these rows are shifted already, by shift=True. Pass that only to "
            "the last step that packs them."
        )
    if not isinstance(keep, list | tuple):
        raise ArgumentError(f"keep must be a list of column names, but it is {keep!r}.")
    if made := [name for name in keep if name in COLUMNS]:
        raise ArgumentError(f"pack makes {listed(made)} itself. To keep a copy, rename it first.")
    prepare = PrepareDocuments(length if mode == "whole" else None, too_long, shift, keep)
    documents = apply(op if set(keep) & set(MASKS) else unfilled(op), prepare)
    return Pack(documents, length, mode, too_long, pad, shift, tuple(dict.fromkeys(keep)))


@dataclass(frozen=True, eq=False)
class Pack(UnaryOp):
    """The operation. A later shuffle must not change which documents share a row."""

    length: int
    mode: str
    too_long: str
    pad_id: int
    shift: bool
    keep: tuple[str, ...]
    projection: Projection = None

    def with_projection(self, projection: Projection) -> Self:
        projected = replace(self, projection=projection)
        if not self.keep:
            return projected
        documents: Any = self.input
        chain = (*documents.chain[:-1], documents.chain[-1].keeping(list(projected.kept)))
        return replace(projected, input=replace(documents, chain=chain))

    @property
    def kept(self) -> Mapping[str, int]:
        """The kept columns that later steps use, each with the number that pads it."""
        tokens, used = self.input.properties.schema.tokens, self.projection
        return {name: tokens.get(name, 0) for name in self.keep if used is None or name in used}

    def identity(self) -> Identity:
        arguments: dict[str, Any] = {
            "length": self.length,
            "mode": self.mode,
            "pad_id": self.pad_id,
        }
        arguments |= {"shift": True} if self.shift else {}
        arguments |= {"keep": self.keep} if self.keep else {}
        how = f"whole, {self.too_long}" if self.mode == "whole" else self.mode
        return Identity("pack", arguments, f"pack({self.length}, {how})")

    def describe(self) -> str:
        more = ", shifted" * self.shift + "".join(f", keep {name}" for name in self.keep)
        return f"{str(self.identity().signature)[:-1]}{more})"

    def analyze(self) -> Properties:
        below = self.input.properties
        tokens = {name: pad for name, pad in below.schema.tokens.items() if name in self.keep}
        tokens["input_ids"] = self.pad_id
        return Properties(
            schema=Schema((*COLUMNS, *self.keep), tokens, {}, self.shift, self.length),
            pending=((),),
            endless=below.endless,
            counted=False,
            grouped=False,
            fixed_order=below.fixed_order,
            fixed_rows=below.fixed_order,
            scatters=below.scatters,
            windowed=self.mode == "whole",
            input_order="fixed",
        )

    def count(self) -> None:
        return None

    def size(self, order: OrderSpec) -> Size:
        rows, row_bytes = self.input.size(order)
        packed_bytes = self.length * order.token_bytes
        return Size(rows * row_bytes / packed_bytes, packed_bytes)

    def lower(self) -> Operator["Pack"]:
        return WholePackOperator(self) if self.mode == "whole" else ConcatPackOperator(self)


class _PackOperator(Operator[Pack]):
    """The base of both modes. After a mix, a position ends with each source's tokens so far."""

    def totals(self, position: Position) -> Totals:
        below = super().totals(position)
        return with_passes(restored(position[-1]), below) if has_totals(position) else below

    def open(self, scope: Scope, position: Position) -> Stream:
        mix, totals = main_mix(self.op), None
        if mix and scope.totals is not None and (position is None or has_totals(position)):
            totals = restored(position[-1]) if position else {}
        counter = TokenCounter(list(mix.sources) if mix else [], totals)
        yield from self._packed(replace(scope, tagged=totals is not None), position, counter)
        if counter.totals is not None:
            scope.leave(with_passes(counter.totals, scope.totals or {}))

    @abstractmethod
    def _packed(self, scope: Scope, position: Position, counter: TokenCounter) -> Stream: ...


def _with_totals(span: Span, totals: DocumentTotals | None, tokens: Indices) -> Span:
    """Append the totals of a mix to the span's positions. Each row starts at one of `tokens`."""
    if totals is None:
        return span
    before = span.before
    return Span(span.rows, lambda row: [*before(row), stored(totals.before(int(tokens[row])))])


class ConcatPackOperator(_PackOperator):
    """Cuts the stream of tokens into rows.

    A position is `[a document's position, its tokens that earlier rows hold]`.
    """

    input_at = 0

    def _packed(self, scope: Scope, position: Position, counter: TokenCounter) -> Stream:
        start, used, *_ = position or (None, 0)
        reader, waiting = StreamReader(self.input.open(scope, start)), 0
        if used and not is_at(reader.peek(), start):
            used = 0
        while True:
            ended = reader.available(waiting + 1) == waiting
            if ended and not waiting:
                return
            # Only a few documents are copied to bridge two spans. The rest are used in place.
            bridge = min(reader.fill(0), 2 * waiting + _BRIDGE_DOCUMENTS)
            wanted = reader.in_first_span if reader.in_first_span > waiting else bridge
            fit, _ = reader.fitting(wanted, scope.run.sizes.max_bytes)
            span = reader.look(max(fit, min(wanted, waiting + 1)))
            block = scope.run.gather(span.rows)
            documents = FlatDocuments.of(block)
            # A resume with other filters may have put a shorter document in the place.
            used = used if used < documents.edges[1] else 0
            total = int(documents.edges[-1]) - used
            rows = -(-total // self.op.length) if ended else total // self.op.length
            reached = used + rows * self.op.length
            if rows:
                made = self._rows(scope, block, documents, span.before, used, rows)
                totals = counter.count(span.rows, documents.edges, used, reached)
                yield _with_totals(made, totals, np.arange(used, reached, self.op.length))
            if ended:
                return
            # Documents that reach into the next row stay with the reader.
            done = int(np.searchsorted(documents.edges, reached, "right")) - 1
            reader.drop(done)
            waiting, used = len(span.rows) - done, reached - int(documents.edges[done])

    def _rows(
        self,
        scope: Scope,
        block: Block,
        documents: FlatDocuments,
        before: Before,
        used: int,
        rows: int,
    ) -> Span:
        def laid_out(flat: NDArray[np.int32]) -> NDArray[np.int32]:
            flat = flat[used : used + rows * self.op.length]
            if missing := rows * self.op.length - len(flat):
                flat = np.pad(flat, (0, missing), constant_values=self.op.pad_id)
            return flat.reshape(rows, self.op.length)

        edges = documents.edges - used
        begins = np.arange(rows) * self.op.length
        first = np.searchsorted(edges, begins, "right") - 1
        beyond = np.searchsorted(edges[:-1], begins + self.op.length)
        offsets = begins - edges[first]
        origins = scope.run.combine(
            documents.origins.children(first, offsets),
            lambda row: documents.origins[first[row] : beyond[row]],
        )
        columns = {"input_ids": laid_out(documents.ids)}
        if documents.labels is not None:
            columns["labels"] = laid_out(documents.labels)
        if self.op.shift:
            labels = documents.ids if documents.labels is None else documents.labels
            ends = begins + self.op.length
            following = labels.take(used + ends, mode="clip")
            columns["following"] = np.where(edges[beyond] > ends, following, IGNORED)
        hold = scope.run.budget.hold
        kept = hold(block.only(self.op.kept)) if self.op.kept else None
        packed = _ConcatRows(self.op, hold(Block(dict(columns), origins)), edges, kept)
        return Span(RowRefs.of(packed, np.arange(rows)), partial(_within, before, first, offsets))


def _within(before: Before, documents: Indices, offsets: Indices, row: int) -> Position:
    return [before(int(documents[row])), int(offsets[row])]


class _PackedLazyBlock(LazyBlock):
    """Packed rows, which differ in type only where the values of a kept column do."""

    @abstractmethod
    def take_apart(self, index: Indices) -> Sequence[tuple[Block, Any]]: ...

    def take(self, index: Indices) -> Block:
        blocks, places = zip(*self.take_apart(index), strict=True)
        return blocks[0] if len(blocks) == 1 else Block.merge([*blocks], np.concatenate(places))


class _ConcatRows(_PackedLazyBlock):
    """Rows whose tokens are laid out. Their other columns are built only when a rank takes them."""

    def __init__(self, op: Pack, tokens: LazyBlock, edges: Indices, kept: LazyBlock | None) -> None:
        """`edges` are the documents' offsets from the first row's start. `kept` has a row each."""
        self._op, self._tokens, self._edges, self._kept = op, tokens, edges, kept
        self.row_bytes = tokens.row_bytes * (1 + len(op.kept))

    def keys(self, index: Indices) -> Hashes | None:
        return self._tokens.keys(index)

    def take_apart(self, index: Indices) -> Sequence[tuple[Block, Any]]:
        op, block = self._op, self._tokens.take(index)
        tokens: Any = block.columns
        rows = PackedRows(
            tokens["input_ids"],
            tokens.get("labels"),
            partial(self._starts_in, index),
            np.minimum(self._edges[-1] - index * op.length, op.length),
            tokens.get("following"),
        )
        packed = Block(rows.columns(op.projection), block.origins)
        if self._kept is None:
            return [(packed, slice(None))]
        runs = self._runs(index)
        documents = self._kept.take(runs.document)
        runs = runs._replace(document=np.arange(len(documents)))
        return with_kept(packed, documents, runs, op.length, op.kept)

    def _starts_in(self, index: Indices) -> Indices:
        """Find where documents start in these rows, as offsets into them laid end to end."""
        known, length = self._edges[:-1], self._op.length
        first, last = (np.searchsorted(known, (index + i) * length) for i in (0, 1))
        starts: Indices = known[np.repeat(first, last - first) + ramps(last - first)]
        starts %= length
        starts += np.repeat(np.arange(len(index)) * length, last - first)
        return starts

    def _runs(self, index: Indices) -> TokenRuns:
        edges, begins, length = self._edges, index * self._op.length, self._op.length
        first = np.searchsorted(edges, begins, "right") - 1
        counts = np.searchsorted(edges[:-1], begins + length) - first
        row = np.repeat(np.arange(len(index)), counts)
        document = first[row] + ramps(counts)
        start = np.maximum(edges[document], begins[row])
        stop = np.minimum(edges[document + 1], begins[row] + length)
        return TokenRuns(row, document, start - edges[document], stop - start)


class WholePackOperator(_PackOperator):
    """Fits the whole documents of each window into rows.

    A position is `[window's number, input position at its start, offset]`.
    """

    input_at, offset_at = 1, 2

    def _packed(self, scope: Scope, position: Position, counter: TokenCounter) -> Stream:
        number, start, offset, *_ = position or (0, None, 0)
        reader, order = StreamReader(self.input.open(scope, start)), scope.order
        while reader.available(1):
            span = reader.take(min(order.pack_window, order.first_pack_window << min(number, 16)))
            lengths = lengths_of(span.rows, "input_ids").astype(np.int64)
            row_of = _best_fit(lengths, self.op.length)
            edges = np.append(0, np.cumsum(np.bincount(row_of)))
            by_row = np.argsort(row_of, kind="stable")
            groups = Groups(span.rows[by_row], edges)
            rows = RowRefs.of(_WholeRows(scope.run, self.op, groups), np.arange(len(edges) - 1))
            tokens = np.append(0, np.cumsum(lengths[by_row]))
            skipped = int(tokens[edges[min(offset, len(rows))]])
            totals = counter.count(groups.rows, tokens, skipped, int(tokens[-1]))
            made = numbered(rows, number, span.before(0))
            yield _with_totals(made, totals, tokens[edges]).cut(offset)
            number, offset = number + 1, 0


class _WholeRows(_PackedLazyBlock):
    """Rows whose documents are chosen. Only those that a rank takes are laid out."""

    def __init__(self, run: Run, op: Pack, groups: Groups) -> None:
        self._run, self._op, self._groups, self.row_bytes = run, op, groups, groups.row_bytes

    def keys(self, index: Indices) -> Hashes | None:
        return self._groups.keys(index)

    def take_apart(self, index: Indices) -> Sequence[tuple[Block, Any]]:
        op = self._op
        rows, members = self._groups.members(index)
        documents = FlatDocuments.of(block := join(rows))
        lengths, ahead = np.diff(documents.edges), documents.edges[:-1]
        first = np.cumsum(members) - members
        starts = ahead + np.repeat(np.arange(len(index)) * op.length - ahead[first], members)
        filled = np.add.reduceat(lengths, first)
        real = np.arange(op.length) < filled[:, None]

        tokens = {}
        for name, flat in (("input_ids", documents.ids), ("labels", documents.labels)):
            if flat is not None:
                tokens[name] = np.full(real.shape, op.pad_id, np.int32)
                tokens[name][real] = flat
        origins = self._run.combine(
            documents.origins[first],
            lambda row: documents.origins[first[row] : first[row] + members[row]],
        )
        following = np.full(len(index), IGNORED) if op.shift else None
        laid_out = PackedRows(
            tokens["input_ids"], tokens.get("labels"), lambda: starts, filled, following
        )
        packed = Block(laid_out.columns(op.projection), origins)
        if not op.kept:
            return [(packed, slice(None))]
        row = np.repeat(np.arange(len(index)), members)
        runs = TokenRuns(row, np.arange(len(lengths)), 0 * lengths, lengths)
        return with_kept(packed, block, runs, op.length, op.kept)


def _best_fit(lengths: Indices, room: int) -> Indices:
    """Choose a row for each document: the longest first, into the fullest row that takes it.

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
