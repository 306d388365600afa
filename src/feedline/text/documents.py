"""Documents as `pack` needs them: checked, and as flat arrays of ids."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.block import Block
from feedline.data.origin import Origins
from feedline.data.schema import ColumnNames, Projection
from feedline.data.transform import Identity, Outcome, Transform
from feedline.order.indices import Indices, ramps

IGNORED = -100
"""The label that PyTorch's cross-entropy leaves out."""
_IDS = pa.large_list(pa.int32())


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
        names = ["input_ids", "labels"] if "labels" in block.columns else ["input_ids"]
        for name, values in block.select(names).columns.items():
            required = name == "input_ids"
            if (converted := _as_ids(values, required)) is None:
                row = next(r for r in range(len(block)) if not _as_ids(values[r : r + 1], required))
                cell = column.cells(values[row : row + 1])[0]
                return self.stop_at(block, row, f"{name} must be a list of ids, not {cell!r:.60}")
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
    except (pa.ArrowException, AttributeError, OverflowError, TypeError):
        return None
    return None if (required and array.null_count) or array.flatten().null_count else array
