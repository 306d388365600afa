"""Prepares documents for `pack`: checks them, takes out padding, and cuts or drops long ones."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.origin import Origins
from feedline.data.packed import RESTART
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.transform import Identity, Outcome, Transform
from feedline.errors import check_columns
from feedline.order.indices import Indices, ramps
from feedline.text.kept import KeptCell, as_cells
from feedline.text.labels import LOSS_MASKS, MASKS, Sequences, TokenRowError, as_lists, has_cells

_LISTS = ("input_ids", "labels")
_MASKS_AND_POSITIONS = (*MASKS, "position_ids")


class FlatDocuments(NamedTuple):
    """The tokens and labels of a block's documents, laid end to end."""

    ids: NDArray[np.int32]
    labels: NDArray[np.int32] | None
    edges: Indices
    """The offset at which each document starts, and then the one at which the last ends."""
    origins: Origins

    @classmethod
    def of(cls, block: Block) -> "FlatDocuments":
        """Flatten the output of `PrepareDocuments`. A row without labels gets its ids as such."""
        ids: Any = block.columns["input_ids"]
        labels: Any = block.columns["labels"]
        edges = ids.offsets.to_numpy()
        flat = ids.flatten().to_numpy()
        given = None
        if labels.null_count < len(labels):
            given = pc.coalesce(labels, ids).flatten().to_numpy()
        return cls(flat, given, edges - edges[0], block.origins)


class PrepareDocuments(Transform):
    """The part of packing that workers can do: obeying masks, and dropping or cutting documents."""

    name = "pack"
    one_to_one = False
    hidden = True
    reads: Projection = frozenset(["input_ids"])

    def __init__(
        self, longest: int | None, too_long: str, shift: bool, keep: Sequence[str]
    ) -> None:
        self._longest, self._too_long = longest, too_long
        self._shift, self._keep = shift, tuple(keep)
        self._masks: list[str] = []

    def bind(self, schema: Schema, ordinal: int) -> None:
        super().bind(schema, ordinal)
        check_columns(self.name, self._keep, schema.names)
        self._masks = [name for name in _MASKS_AND_POSITIONS if name in schema.known]

    def keeping(self, names: Sequence[str]) -> Self:
        """Return the same step, for a plan that uses only these of the kept columns."""
        narrowed = copy.copy(self)
        narrowed._keep = tuple(names)
        return narrowed

    def identity(self) -> Identity:
        # Caches from before these columns were obeyed must not be found.
        masks = {"masks": self._masks} if self._masks else {}
        arguments = {"longest": self._longest, "too_long": self._too_long, **masks}
        return Identity("pack", arguments, None)

    def needs(self, projection: Projection) -> Projection:
        kept = [name for name in self._keep if projection is None or name in projection]
        return frozenset([*_LISTS, *_MASKS_AND_POSITIONS, *kept])

    def columns(self, known: ColumnNames) -> ColumnNames:
        return (*_LISTS, *self._keep)

    def apply(self, block: Block) -> Outcome:
        try:
            rows = Sequences.of(block)
            if self._shift:
                rows.check_unshifted()
            columns = {"input_ids": rows.ids, "labels": rows.labels(LOSS_MASKS, RESTART)}
            columns |= {name: _kept(rows, name) for name in self._keep}
            padding = rows.masked(["attention_mask"])
        except TokenRowError as error:
            return self.stop_at(block, *error.args)
        lengths = rows.lengths
        if len(padding):
            columns, lengths = _unpadded(columns, lengths, padding)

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
        result = Block(columns, block.origins)
        if lengths.all() and not long.any():
            return Outcome(result)
        return self._cut(result, lengths, longest)

    def _cut(self, block: Block, lengths: Indices, longest: int) -> Outcome:
        long = lengths > longest
        many = -(-lengths // longest) if self._too_long == "split" else self._too_long != "skip"
        parts = np.where(long, many, lengths > 0).astype(np.int64)
        parents, child = np.repeat(np.arange(len(block)), parts), ramps(parts)
        sizes = np.minimum(lengths[parents] - child * longest, longest)
        columns = {
            name: _parts(values, parents, child * longest, sizes)
            for name, values in block.columns.items()
        }
        # A first part keeps the document's origin, as it does in blocks that need no cutting.
        origins = block.origins[parents]
        later = np.flatnonzero(child)
        origins.words[later] = block.origins.children(parents[later], child[later]).words
        event = {"truncate": "truncated", "skip": "skipped"}.get(self._too_long, "split")
        events = {event: int(long.sum()), "empty": int((lengths == 0).sum())}
        return Outcome(Block(columns, origins), parents, events=events)


def _kept(rows: Sequences, name: str) -> list[KeptCell | None]:
    cells = as_cells(rows.block.get(name))
    for row, (cell, length) in enumerate(zip(cells, rows.lengths.tolist(), strict=True)):
        if cell is None and not has_cells(rows.block, name)[row]:
            raise TokenRowError(
                row, f"keep names {name!r}, but the row has no value there. Give it one"
            )
        if cell is None or (cell.ndim and len(cell) != length):
            shown = rows.block.slice(row, row + 1).select([name]).rows()[0][name]
            raise TokenRowError(
                row,
                f"to be kept, {name!r} must be a number, a string, or a list with one for each of "
                f"the {length:,} ids, not {shown!r:.60}",
            )
    return cells


def _unpadded(
    columns: dict[str, Any], lengths: Indices, padding: Indices
) -> tuple[dict[str, Column], Indices]:
    """Take the tokens at `padding` out of all columns. Return those and the new lengths."""
    ends = np.cumsum(lengths)
    real = np.ones(ends[-1], bool)
    real[padding] = False
    lengths = lengths - np.diff(np.searchsorted(padding, ends), prepend=0)

    def without(values: Any) -> Column:
        if isinstance(values, list):
            each = zip(values, np.split(real, ends[:-1]), strict=True)
            return [cell[own] if cell.ndim else cell for cell, own in each]
        if values.null_count == len(values):
            return values
        flat = pc.coalesce(values, columns["input_ids"]).flatten().to_numpy()
        return as_lists(flat[real], lengths)

    return {name: without(values) for name, values in columns.items()}, lengths


def _parts(values: Any, parents: Indices, starts: Indices, sizes: Indices) -> Column:
    """Cut `sizes` tokens, from `starts` on, out of each of the rows `parents`."""
    if isinstance(values, list):
        each = zip(map(values.__getitem__, parents), starts, starts + sizes, strict=True)
        return [cell[start:stop] if cell.ndim else cell for cell, start, stop in each]
    absent = values.is_null().to_numpy(zero_copy_only=False)[parents]
    sizes = np.where(absent, 0, sizes)
    starts = values.offsets.to_numpy()[parents] + starts
    flat = values.values.take(np.repeat(starts, sizes) + ramps(sizes))
    edges = np.append(0, np.cumsum(sizes))
    return pa.LargeListArray.from_arrays(edges, flat, mask=pa.array(absent))
