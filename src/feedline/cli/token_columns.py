"""Finds a block's columns of ids, each with its labels, its padding and its documents' starts."""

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

OTHER_TOKENS = -1
"""In place of a shift, this says that the labels are other tokens than the ids: a target, or the
tokens that were masked out of the input."""
_LISTS = pa.large_list(pa.int64())
_USUAL_IDS = ("input_ids", "chosen_ids", "rejected_ids")


class FlatLists(NamedTuple):
    """A column of lists, laid end to end. A row without a list has length 0."""

    values: Indices
    lengths: Indices
    present: Flags

    @classmethod
    def of(cls, lists: pa.Array) -> "FlatLists":
        return cls(
            lists.flatten().fill_null(IGNORED).to_numpy(),
            lists.value_lengths().fill_null(0).to_numpy(),
            lists.is_valid().to_numpy(zero_copy_only=False),
        )

    @property
    def edges(self) -> Indices:
        return np.append(0, np.cumsum(self.lengths))

    def flagged(self, flags: Flags) -> Indices:
        """Count each row's values that are flagged."""
        counts, filled = np.zeros(len(self.lengths), np.int64), self.lengths > 0
        counts[filled] = np.add.reduceat(flags, self.edges[:-1][filled], dtype=np.int64)
        return counts

    def along(self, ids: "FlatLists", default: int) -> Indices:
        """Return a value for each of `ids`, with `default` in the rows whose lengths differ."""
        fits = self.lengths == ids.lengths
        if fits.all():
            return self.values
        values = np.full(len(ids.values), default)
        values[np.repeat(fits, ids.lengths)] = self.values[np.repeat(fits, self.lengths)]
        return values


class TokenColumn(NamedTuple):
    name: str
    ids: FlatLists
    padding: Flags
    """For each id, whether it is padding."""
    starts: Flags | None
    """For each id, whether a document starts there. None unless the rows are packed."""
    labels: FlatLists | None
    labels_name: str

    @property
    def lengths(self) -> Indices:
        """The length of each row without its padding."""
        return self.ids.lengths - self.ids.flagged(self.padding)

    def shifts(self, expected: int) -> Indices:
        """For each row, how far ahead the tokens lie that its labels name: 0, 1 or `OTHER_TOKENS`.

        The plan only says what is `expected`, since it cannot see into a `map` or a file.
        """
        ids, shifts = self.ids, np.full(len(self.ids.lengths), expected, np.int64)
        if self.labels is None:
            return shifts
        labels = self.labels.along(ids, IGNORED)

        def compared(shift: int) -> tuple[Flags, Flags]:
            given = labels != IGNORED
            if shift:  # The last label names a token of another row.
                given[ids.edges[1:][ids.lengths > 0] - 1] = False
            return given, ids.flagged(given & (labels != np.roll(ids.values, -shift))) > 0

        if (unexpected := compared(expected)[1]).any():
            given, differs = compared(1 - expected)
            fits = ~differs & (ids.flagged(given) > 0)
            shifts[unexpected] = np.where(fits, 1 - expected, OTHER_TOKENS)[unexpected]
        shifts[self.labels.present & (self.labels.lengths != ids.lengths)] = OTHER_TOKENS
        return shifts


def token_lists(block: Block, schema: Schema) -> dict[str, pa.Array]:
    """Convert the columns that `token_columns` reads to one type. A cell without ids is null."""
    labels = _labels_of_ids(block.names, schema)
    wanted = {*labels, *labels.values(), "position_ids", *MASKS} if labels else set()
    return {name: _as_lists(block.get(name)) for name in block.names if name in wanted}


def token_columns(lists: Mapping[str, pa.Array], schema: Schema) -> list[TokenColumn]:
    found = {
        name: FlatLists.of(each) for name, each in lists.items() if each.null_count < len(each)
    }
    return [
        _token_column(name, labels, found, schema.tokens.get(name))
        for name, labels in _labels_of_ids(found, schema).items()
    ]


def _labels_of_ids(names: Collection[str], schema: Schema) -> dict[str, str]:
    """For each column of ids, the name that its labels have if there are any."""
    labels = [name for name in names if name == "labels" or schema.tokens.get(name) == IGNORED]
    tokens = [name for name in names if name in _USUAL_IDS or name in schema.tokens]
    ids = [name for name in tokens if name not in labels] or tokens
    if len(ids) == len(labels) == 1 and ids != labels:
        return {ids[0]: labels[0]}
    return {n: "labels" if n == "input_ids" else f"{n.removesuffix('_ids')}_labels" for n in ids}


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
    name: str, labels_name: str, found: Mapping[str, FlatLists], pad: int | None
) -> TokenColumn:
    ids, labels = found[name], found.get(labels_name)
    padding, starts = np.zeros(len(ids.values), bool), None
    beside = found if name == "input_ids" or labels_name == "labels" else {}
    if "attention_mask" in beside:
        padding = beside["attention_mask"].along(ids, 1) == 0
    masks = [beside[mask].along(ids, 1) != 0 for mask in LOSS_MASKS if mask in beside]
    if masks and labels is None:
        has_loss = np.all([*masks, ~padding], axis=0)
        labels = ids._replace(values=np.where(has_loss, ids.values, IGNORED))
    if "position_ids" in beside:
        starts = beside["position_ids"].along(ids, 1) == 0
        starts[ids.edges[:-1][ids.lengths > 0]] = True
        if labels is not None:
            padding |= _packed_padding(ids, starts, labels.along(ids, 0), pad)
    return TokenColumn(name, ids, padding, starts, labels, labels_name)


def _packed_padding(ids: FlatLists, starts: Flags, labels: Indices, pad: int | None) -> Flags:
    """Find the padding that `pack` adds: a last document of padding ids, without labels.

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
