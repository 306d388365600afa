"""`pack`: documents into rows of one length."""

from bisect import bisect_left, insort
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.block import Block
from feedline.data.column import NULLS, Column
from feedline.data.inference import REFUSALS
from feedline.data.origin import Origins
from feedline.data.refs import Groups, LazyBlock, RowRefs
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.stream import Before, Position, Span, Stream, StreamReader, is_at, numbered
from feedline.data.transform import Identity, Outcome, Transform
from feedline.errors import check_choice, check_int
from feedline.ops.batch import lengths_of
from feedline.order.hashing import Hashes
from feedline.order.indices import Indices, inverse, ramps
from feedline.order.spec import OrderSpec
from feedline.plan.apply import apply
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.plan.physical import Operator, Scope
from feedline.runtime.gather import join
from feedline.runtime.run import Run

COLUMNS = ("input_ids", "position_ids", "labels")
IGNORED = -100
"""The label that PyTorch's cross-entropy leaves out."""
_IDS = pa.large_list(pa.int32())
_BRIDGE_DOCUMENTS = 32


def pack(op: Op, length: int, mode: str, too_long: str, pad_id: int | None) -> Op:
    length = check_int("length", length, least=1)
    check_choice("mode", mode, ("concat", "whole"))
    check_choice("too_long", too_long, ("raise", "truncate", "split", "skip"))
    pad = op.properties.schema.tokens.get("input_ids", 0) if pad_id is None else pad_id
    check_int("pad_id", pad, least=0)
    documents = apply(op, PrepareDocuments(length if mode == "whole" else None, too_long))
    return Pack(documents, length, mode, too_long, pad)


class Documents(NamedTuple):
    ids: NDArray[np.int32]
    labels: NDArray[np.int32] | None
    edges: Indices
    """Where each document starts, and last where they end."""
    origins: Origins

    @classmethod
    def of(cls, block: Block) -> "Documents":
        """From the output of `PrepareDocuments`, of which only some blocks may have had labels."""
        ids: Any = block.columns["input_ids"]
        labels: Any = block.columns["labels"]
        edges = ids.offsets.to_numpy()
        flat = ids.flatten().to_numpy()
        given = None
        if labels.null_count < len(labels):
            given = pc.coalesce(labels, ids).flatten().to_numpy()
        return cls(flat, given, edges - edges[0], block.origins)


class PrepareDocuments(Transform):
    """The part of packing that workers can do: dropping empty documents and cutting long ones."""

    name = "pack"
    one_to_one = False
    hidden = True
    reads: Projection = frozenset(["input_ids"])

    def __init__(self, longest: int | None, too_long: str) -> None:
        self._longest, self._too_long = longest, too_long

    def identity(self) -> Identity:
        return Identity("pack", {"longest": self._longest, "too_long": self._too_long}, None)

    def needs(self, projection: Projection) -> Projection:
        return frozenset(["input_ids", "labels"])

    def columns(self, known: ColumnNames) -> ColumnNames:
        return ("input_ids", "labels")

    def apply(self, block: Block) -> Outcome:
        lists = {"labels": pa.nulls(len(block), _IDS)}
        labels = block.get("labels")
        unlabelled = isinstance(labels, list) and NULLS.issuperset(map(type, labels))
        for name in ["input_ids"] if unlabelled else ["input_ids", "labels"]:
            values, required = block.get(name), name == "input_ids"
            if (converted := _as_ids(values, required)) is None:
                # Rows that share no type may yet each be a list of ids.
                each = [_as_ids(values[row : row + 1], required) for row in range(len(block))]
                if bad := [row for row, ids in enumerate(each) if ids is None]:
                    cell = block.slice(bad[0], bad[0] + 1).select([name]).rows()[0][name]
                    problem = f"{name} must be a list of ids, not {cell!r:.60}"
                    return self.stop_at(block, bad[0], problem)
                converted = pa.concat_arrays(each)
            lists[name] = converted
        lengths = np.diff(lists["input_ids"].offsets.to_numpy())
        uneven = pc.not_equal(pc.list_value_length(lists["labels"]), lengths)
        if uneven.true_count:
            return self.stop_at(
                block, uneven.index(True).as_py(), "labels and ids differ in length"
            )

        longest = self._longest or int(lengths.max()) + 1
        long = lengths > longest
        if long.any() and self._too_long == "raise":
            row = int(long.argmax())
            return self.stop_at(
                block,
                row,
                f"the document has {lengths[row]:,} tokens, but a row holds {longest:,}. "
                'Pass too_long="truncate", "split" or "skip"',
            )
        result = Block({name: lists[name] for name in ("input_ids", "labels")}, block.origins)
        if lengths.all() and not long.any():
            return Outcome(result)
        return self._cut(result, lengths, longest)

    def _cut(self, block: Block, lengths: Indices, longest: int) -> Outcome:
        long = lengths > longest
        many = -(-lengths // longest) if self._too_long == "split" else self._too_long != "skip"
        parts = np.where(long, many, lengths > 0).astype(np.int64)
        parents, child = np.repeat(np.arange(len(block)), parts), ramps(parts)
        sizes = np.minimum(lengths[parents] - child * longest, longest)
        columns = {}
        for name, lists in block.columns.items():
            values: Any = lists
            absent = values.is_null().to_numpy(zero_copy_only=False)[parents]
            kept = np.where(absent, 0, sizes)
            starts = values.offsets.to_numpy()[parents] + child * longest
            flat = values.values.take(np.repeat(starts, kept) + ramps(kept))
            edges = np.append(0, np.cumsum(kept))
            columns[name] = pa.LargeListArray.from_arrays(edges, flat, mask=pa.array(absent))
        # A first part keeps the document's origin, as it does in blocks that need no cutting.
        origins = block.origins[parents]
        later = np.flatnonzero(child)
        origins.words[later] = block.origins.children(parents[later], child[later]).words
        event = {"truncate": "truncated", "skip": "skipped"}.get(self._too_long, "split")
        events = {event: int(long.sum()), "empty": int((lengths == 0).sum())}
        return Outcome(Block(columns, origins), parents, events=events)


def _as_ids(values: column.Column, required: bool) -> pa.Array | None:
    try:
        array = column.to_arrow(values)
        if array.type != pa.null() and not pa.types.is_nested(array.type):
            return None
        if array.type != pa.null() and column.is_text(array.type.value_type):
            return None
        array = array.cast(_IDS)
    except (AttributeError, *REFUSALS):
        return None
    return None if (required and array.null_count) or array.flatten().null_count else array


@dataclass(frozen=True, eq=False)
class Pack(UnaryOp):
    """Its input's order is fixed: a later shuffle must not change which documents share a row."""

    length: int
    mode: str
    too_long: str
    pad_id: int
    projection: Projection = None

    def with_projection(self, projection: Projection) -> Self:
        return replace(self, projection=projection)

    def identity(self) -> Identity:
        arguments = {"length": self.length, "mode": self.mode, "pad_id": self.pad_id}
        how = f"whole, {self.too_long}" if self.mode == "whole" else self.mode
        return Identity("pack", arguments, f"pack({self.length}, {how})")

    def describe(self) -> str:
        return str(self.identity().signature)

    def analyze(self) -> Properties:
        below = self.input.properties
        return Properties(
            schema=Schema(COLUMNS, {"input_ids": self.pad_id}),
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
        return FitOperator(self) if self.mode == "whole" else CutOperator(self)


class CutOperator(Operator[Pack]):
    """A position is `[a document's position, its tokens that earlier rows hold]`."""

    def open(self, scope: Scope, position: Position) -> Stream:
        start, used = position or (None, 0)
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
            documents = Documents.of(scope.run.gather(span.rows))
            total = int(documents.edges[-1]) - used
            rows = -(-total // self.op.length) if ended else total // self.op.length
            if rows:
                yield self._rows(scope, documents, span.before, used, rows)
            if ended:
                return
            # Documents that reach into the next row stay with the reader.
            reached = used + rows * self.op.length
            done = int(np.searchsorted(documents.edges, reached, "right")) - 1
            reader.drop(done)
            waiting, used = len(span.rows) - done, reached - int(documents.edges[done])

    def _rows(
        self, scope: Scope, documents: Documents, before: Before, used: int, rows: int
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
        tokens = scope.run.budget.hold(Block(dict(columns), origins))
        filled = np.minimum(edges[-1] - begins, self.op.length)
        packed = _CutRows(tokens, edges[:-1], filled, self.op.projection)
        return Span(RowRefs.of(packed, np.arange(rows)), partial(_within, before, first, offsets))


def _within(before: Before, documents: Indices, offsets: Indices, row: int) -> Position:
    return [before(int(documents[row])), int(offsets[row])]


class _CutRows(LazyBlock):
    """Rows whose tokens are laid out. Their other columns are built for those that a rank takes."""

    def __init__(
        self, tokens: LazyBlock, starts: Indices, filled: Indices, projection: Projection
    ) -> None:
        self._tokens, self._starts, self._filled = tokens, starts, filled
        self._projection, self.row_bytes = projection, tokens.row_bytes

    def keys(self, index: Indices) -> Hashes | None:
        return self._tokens.keys(index)

    def take(self, index: Indices) -> Block:
        block = self._tokens.take(index)
        tokens: Any = block.columns
        starts = partial(self._starts_in, index, tokens["input_ids"].shape[1])
        return Block(_columns(tokens, starts, self._filled[index], self._projection), block.origins)

    def _starts_in(self, index: Indices, length: int) -> Indices:
        first, last = (np.searchsorted(self._starts, (index + i) * length) for i in (0, 1))
        starts: Indices = self._starts[np.repeat(first, last - first) + ramps(last - first)]
        starts %= length
        starts += np.repeat(np.arange(len(index)) * length, last - first)
        return starts


class FitOperator(Operator[Pack]):
    """A position is `[window's number, input position at its start, offset]`."""

    def open(self, scope: Scope, position: Position) -> Stream:
        number, start, offset = position or (0, None, 0)
        reader, order = StreamReader(self.input.open(scope, start)), scope.order
        while reader.available(1):
            span = reader.take(min(order.pack_window, order.first_pack_window << min(number, 16)))
            row_of = _best_fit(lengths_of(span.rows, "input_ids").astype(np.int64), self.op.length)
            edges = np.append(0, np.cumsum(np.bincount(row_of)))
            groups = Groups(span.rows[np.argsort(row_of, kind="stable")], edges)
            rows = RowRefs.of(_FittedRows(scope.run, self.op, groups), np.arange(len(edges) - 1))
            yield numbered(rows, number, span.before(0)).cut(offset)
            number, offset = number + 1, 0


class _FittedRows(LazyBlock):
    """Rows whose documents are chosen. Only those that a rank takes are laid out."""

    def __init__(self, run: Run, op: Pack, groups: Groups) -> None:
        self._run, self._op, self._groups, self.row_bytes = run, op, groups, groups.row_bytes

    def keys(self, index: Indices) -> Hashes | None:
        return self._groups.keys(index)

    def take(self, index: Indices) -> Block:
        op = self._op
        rows, members = self._groups.members(index)
        documents = Documents.of(join(rows))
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
        return Block(_columns(tokens, lambda: starts, filled, op.projection), origins)


def _columns(
    tokens: Mapping[str, NDArray[np.int32]],
    starts: Callable[[], Indices],
    filled: Indices,
    projection: Projection,
) -> dict[str, Column]:
    """`starts` gives where documents start in the rows laid end to end, if a column needs that.

    Each row has `filled` tokens, and then padding.
    """
    rows, length = tokens["input_ids"].shape
    names = [name for name in COLUMNS if projection is None or name in projection]
    arrays = {"input_ids": tokens["input_ids"]}
    if "position_ids" in names or "labels" in names:
        begins = np.arange(rows) * length
        restarts = np.unique(np.concatenate([begins, starts(), begins + filled % length]))
        positions = np.arange(rows * length, dtype=np.int32)
        positions -= np.repeat(restarts.astype(np.int32), np.diff(restarts, append=rows * length))
        labels = np.array(tokens.get("labels", tokens["input_ids"]))
        labels.reshape(-1)[restarts] = IGNORED
        short = np.flatnonzero(filled < length)
        labels[short] = np.where(np.arange(length) < filled[short, None], labels[short], IGNORED)
        arrays |= {"position_ids": positions, "labels": labels}
    return {n: pa.FixedSizeListArray.from_arrays(arrays[n].reshape(-1), length) for n in names}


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
