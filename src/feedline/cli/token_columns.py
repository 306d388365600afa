"""A block's columns of ids, each with its labels, its padding and the starts of its documents."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.packed import IGNORED
from feedline.data.schema import Schema
from feedline.order.indices import Indices
from feedline.text.labels import LOSS_MASKS, MASKS

Flags = NDArray[np.bool_]

_LISTS = pa.large_list(pa.int64())
_USUAL_IDS = ("input_ids", "chosen_ids", "rejected_ids")


class Lists(NamedTuple):
    """A column of lists, end to end. A row without a list has length 0."""

    values: Indices
    lengths: Indices
    present: Flags

    @classmethod
    def of(cls, lists: pa.Array) -> "Lists":
        return cls(
            lists.flatten().fill_null(IGNORED).to_numpy(),
            lists.value_lengths().fill_null(0).to_numpy(),
            lists.is_valid().to_numpy(zero_copy_only=False),
        )

    @property
    def edges(self) -> Indices:
        return np.append(0, np.cumsum(self.lengths))

    def flagged(self, flags: Flags) -> Indices:
        """For each row, its values that are flagged."""
        counts, filled = np.zeros(len(self.lengths), np.int64), self.lengths > 0
        counts[filled] = np.add.reduceat(flags, self.edges[:-1][filled], dtype=np.int64)
        return counts

    def along(self, ids: "Lists", default: int) -> Indices:
        """A value for each of `ids`: `default` in the rows whose lengths differ."""
        fits = self.lengths == ids.lengths
        if fits.all():
            return self.values
        values = np.full(len(ids.values), default)
        values[np.repeat(fits, ids.lengths)] = self.values[np.repeat(fits, self.lengths)]
        return values


class TokenColumn(NamedTuple):
    name: str
    ids: Lists
    padding: Flags
    """For each id."""
    starts: Flags | None
    """For each id, whether a document starts there. None unless the rows are packed."""
    labels: Lists | None
    """A target has lengths of its own."""
    labels_name: str

    @property
    def lengths(self) -> Indices:
        """Without padding."""
        return self.ids.lengths - self.ids.flagged(self.padding)


def token_lists(block: Block, schema: Schema) -> dict[str, pa.Array]:
    """The columns that `token_columns` reads, in one type. A cell is null unless it has ids."""
    ids = _id_names(block.names, schema)
    wanted = {*ids, *(_labels_name(name, ids) for name in ids), "position_ids", *MASKS}
    return {name: _as_lists(block.get(name)) for name in block.names if ids and name in wanted}


def token_columns(lists: Mapping[str, pa.Array], schema: Schema) -> list[TokenColumn]:
    found = {name: Lists.of(each) for name, each in lists.items() if each.null_count < len(each)}
    names = _id_names(found, schema)
    return [
        _token_column(name, _labels_name(name, names), found, schema.tokens.get(name))
        for name in names
    ]


def _id_names(names: Collection[str], schema: Schema) -> list[str]:
    ids = [name for name in names if name in _USUAL_IDS or name in schema.tokens]
    labels = {_labels_name(name, ids) for name in ids if name != "labels"}
    return [name for name in ids if name not in labels]


def _labels_name(name: str, ids: Collection[str]) -> str:
    alone = {*ids} <= {name, "labels"} and name not in _USUAL_IDS
    return "labels" if name == "input_ids" or alone else f"{name.removesuffix('_ids')}_labels"


def _as_lists(values: Column) -> pa.Array:
    if not isinstance(values, list):
        try:
            return column.to_arrow(values).cast(_LISTS)
        except pa.ArrowException:
            return pa.nulls(len(values), _LISTS)
    return pa.array(list(map(_as_ids, values)), _LISTS)


def _as_ids(cell: Any) -> Indices | None:
    try:
        ids = np.asarray(cell)
    except (TypeError, ValueError):
        return None
    whole = ids.dtype.kind in "biu" or (ids.dtype.kind == "f" and (ids == ids.round()).all())
    return ids.astype(np.int64) if ids.ndim == 1 and whole else None


def _token_column(
    name: str, labels_name: str, found: Mapping[str, Lists], pad: int | None
) -> TokenColumn:
    ids, labels = found[name], found.get(labels_name)
    padding, starts = np.zeros(len(ids.values), bool), None
    beside = found if labels_name == "labels" else {}
    if "attention_mask" in beside:
        padding = beside["attention_mask"].along(ids, 1) == 0
    masks = [beside[mask].along(ids, 1) != 0 for mask in LOSS_MASKS if mask in beside]
    if masks and labels is None:
        learnt = np.all([*masks, ~padding], axis=0)
        labels = ids._replace(values=np.where(learnt, ids.values, IGNORED))
    if "position_ids" in beside:
        starts = beside["position_ids"].along(ids, 1) == 0
        starts[ids.edges[:-1][ids.lengths > 0]] = True
        if labels is not None:
            padding |= _packed_padding(ids, starts, labels.along(ids, 0), pad)
    return TokenColumn(name, ids, padding, starts, labels, labels_name)


def _packed_padding(ids: Lists, starts: Flags, labels: Indices, pad: int | None) -> Flags:
    """`pack` ends a short row with a further document of padding ids, which has no labels.

    Where the plan does not know that id, one token alone may as well be a document's first.
    """
    padding = np.zeros(len(starts), bool)
    ends = ids.edges[1:][ids.lengths > 0]
    firsts = np.flatnonzero(starts)
    begins = firsts[np.searchsorted(firsts, ends) - 1]
    likely = (labels[ends - 1] == IGNORED) & (ends - begins < ids.lengths[ids.lengths > 0])
    likely &= ends - begins > 1 if pad is None else ids.values[begins] == pad
    for last in map(slice, begins[likely], ends[likely]):
        padding[last] = np.ptp(ids.values[last]) == 0 and (labels[last] == IGNORED).all()
    return padding
