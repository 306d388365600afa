"""Works out which tokens get loss, from a row's labels and masks.

It also fills in `labels`, `position_ids` and masks for rows that lack them, where those rows are
mixed or batched with rows that have them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.block import Block
from feedline.data.column import NULLS, Column
from feedline.data.inference import REFUSALS
from feedline.data.packed import IGNORED, positions
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.tensors import is_tensor
from feedline.data.transform import Identity, Outcome, Transform
from feedline.errors import ArgumentError, DataError, listed
from feedline.order.indices import Indices, by_key, ramps
from feedline.plan.apply import Apply, apply
from feedline.plan.logical import Op

LOSS_MASKS = ("completion_mask", "loss_mask", "assistant_masks")
MASKS = ("attention_mask", *LOSS_MASKS)
FILLED = ("position_ids", "labels", *MASKS)
IDS = pa.large_list(pa.int32())
_FLAGS = pa.large_list(pa.bool_())


class TokenRowError(Exception):
    """A row's tokens, labels or masks are faulty. Its arguments are the row and the reason."""


class Sequences(NamedTuple):
    """The token ids of a block's rows, and what their other columns say about each token."""

    block: Block
    ids: pa.Array
    lengths: Indices

    @classmethod
    def of(cls, block: Block) -> "Sequences":
        ids = _lists(block, "input_ids", IDS, required=True)
        return cls(block, ids, np.diff(ids.offsets.to_numpy()))

    def beside(self, name: str) -> pa.Array:
        """Get a column that has an integer for each token. It is null where a row has none."""
        values = _lists(self.block, name, IDS)
        uneven = pc.not_equal(pc.list_value_length(values), self.lengths)
        if uneven.true_count:
            raise TokenRowError(uneven.index(True).as_py(), f"{name} and ids differ in length")
        return values

    def masked(self, names: Sequence[str]) -> Indices:
        """Find the tokens at which one of these masks is 0, as offsets into the block's tokens."""
        found = [self._zeros(name) for name in self.block.names if name in names]
        return np.concatenate([np.empty(0, np.int64), *found])

    def _zeros(self, name: str) -> Indices:
        """A mask without a 0 says nothing, so it may be of any length, as after adding an EOS."""
        mask = _lists(self.block, name, _FLAGS)
        zeros = np.flatnonzero(~mask.flatten().to_numpy(zero_copy_only=False))
        sizes = pc.list_value_length(mask).fill_null(0).to_numpy()
        rows = np.searchsorted(np.cumsum(sizes), zeros, "right")
        if len(uneven := rows[sizes[rows] != self.lengths[rows]]):
            row = int(uneven[0])
            raise TokenRowError(
                row,
                f"{name} has {sizes[row]:,} values, but there are {self.lengths[row]:,} ids. "
                "Make them equally long, or leave the mask out with select",
            )
        places: Indices = zeros + np.cumsum(self.lengths - sizes)[rows]
        return places

    def restarts(self) -> Indices:
        """Find the tokens within rows at which `position_ids` are 0 again, as in packed rows."""
        given = None
        if "position_ids" in self.block.names:
            with suppress(TokenRowError):  # Positions of another kind say nothing about documents.
                given = self.beside("position_ids")
            if given is None and len(self.block) > 1:
                rows = (Sequences.of(self.block.slice(n, n + 1)) for n in range(len(self.block)))
                starts = np.cumsum(self.lengths) - self.lengths
                return np.concatenate([r.restarts() + n for r, n in zip(rows, starts, strict=True)])
        if given is None:
            return np.empty(0, np.int64)
        within = ramps(self.lengths)
        own = pc.coalesce(given, as_lists(within.astype(np.int32), self.lengths))
        return np.flatnonzero((own.flatten().to_numpy() == 0) & (within > 0))

    def labels(self, masks: Sequence[str], at_restarts: int) -> pa.Array:
        """Return unshifted labels that obey the `masks`. A row is null if its labels are its ids.

        A token at which positions restart gets the label `at_restarts`.
        """
        labels, masked, restarts = self.beside("labels"), self.masked(masks), self.restarts()
        if not len(masked) and not len(restarts):
            return labels
        flat = np.array(pc.coalesce(labels, self.ids).flatten())
        flat[masked], flat[restarts] = IGNORED, at_restarts
        return as_lists(flat, self.lengths)

    def check_unshifted(self) -> None:
        """Refuse labels that are shifted already. Stored rows show that only by their values."""
        if (given := self.beside("labels")).null_count == len(given):
            return
        ids, labels = (
            each.flatten().to_numpy() for each in (self.ids, pc.coalesce(given, self.ids))
        )
        row = np.repeat(np.arange(len(given)), self.lengths)
        known = (labels != IGNORED) & (row == np.append(row[1:], -1))
        others = np.setdiff1d(
            row[known & (labels != ids)], row[known & (labels != np.roll(ids, -1))]
        )
        if len(others):
            raise TokenRowError(
                int(others[0]), "its labels are shifted already. Leave out shift=True"
            )


def as_lists(flat: NDArray[Any], lengths: Indices) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), flat)


def _lists(block: Block, name: str, kind: pa.DataType, *, required: bool = False) -> pa.Array:
    values = block.get(name)
    if isinstance(values, pa.Array) and is_tensor(values.type):
        values = column.cells(values)
    if not required and isinstance(values, list) and NULLS.issuperset(map(type, values)):
        return pa.nulls(len(block), kind)
    if (converted := _converted(values, kind, required)) is not None:
        return converted
    # Rows that share no type may yet each be such a list.
    each = [_converted(values[row : row + 1], kind, required) for row in range(len(block))]
    if bad := [row for row, cell in enumerate(each) if cell is None]:
        cell = block.slice(bad[0], bad[0] + 1).select([name]).rows()[0][name]
        items = "ids" if kind == IDS else "0 and 1"
        raise TokenRowError(bad[0], f"{name} must be a list of {items}, not {cell!r:.60}")
    return pa.concat_arrays(each)


def _converted(values: Column, kind: pa.DataType, required: bool) -> pa.Array | None:
    try:
        array = column.to_arrow(values)
        if array.type != pa.null() and not pa.types.is_nested(array.type):
            return None
        if array.type != pa.null() and column.is_text(array.type.value_type):
            return None
        array = array.cast(kind)
    except (AttributeError, *REFUSALS):
        return None
    return None if (required and array.null_count) or array.flatten().null_count else array


def filled_alike(step: str, sources: Mapping[str, Op]) -> dict[str, Op]:
    """Give each source of a mix the columns beside `input_ids` that any of them has."""
    schemas = {name: op.properties.schema for name, op in sources.items()}
    own = {name: _beside_ids(schema) for name, schema in schemas.items()}
    shifted = [name for name, schema in schemas.items() if schema.shifted]
    if shifted and (others := [n for n in own if "labels" in own[n] and n not in shifted]):
        raise ArgumentError(
            f"{step}: the labels of {listed(shifted)} are shifted, but those of {listed(others)} "
            "are not. Pass shift=True for all of them, or for none."
        )
    alike = dict(sources)
    for name, schema in schemas.items():
        lacking = [n for n in FILLED if n not in own[name] and any(n in o for o in own.values())]
        if lacking and (schema.names is None or "input_ids" in schema.names):
            fill = Fill(lacking, shift=bool(shifted), unshifted=not schema.shifted)
            alike[name] = apply(sources[name], fill)
    return alike


def _beside_ids(schema: Schema) -> set[str]:
    """Those of `FILLED` that the rows are known to have. A label of one number does not count."""
    known = schema.known
    kinds = {name: each.arrow for name, each in schema.types.items()}
    plain = {n for n, kind in kinds.items() if column.is_number(kind) or column.is_text(kind)}
    if "input_ids" not in kinds:  # What a source held before it was tokenized is not about tokens.
        plain = set(kinds)
    return known.intersection(FILLED) - plain if "input_ids" in known else set()


def unfilled(op: Op) -> Op:
    """Remove each `Fill` that only order operations follow, for a step that fills by itself."""
    if isinstance(op, Apply):
        return unfilled(op.input) if isinstance(op.chain[0], Fill) else op
    fills = any(isinstance(step, Fill) for each in op.walk() for step in each.transforms)
    return op.rewritten(unfilled) if fills and not op.transforms else op


class Fill(Transform):
    """Gives a row of tokens the columns `names` that it lacks, as `pack` would make them."""

    name = "fill"
    checked = True

    def __init__(self, names: Sequence[str], *, shift: bool, unshifted: bool = False) -> None:
        """`unshifted` says that the labels which rows already have are not shifted."""
        self._names, self._shift, self._clashes = tuple(names), shift, shift and unshifted
        self.reads, self.writes = frozenset(["input_ids", *FILLED]), frozenset(names)

    def bind(self, schema: Schema, ordinal: int) -> None:
        """Check nothing, since a row need have none of the columns that this step reads."""

    def identity(self) -> Identity:
        return Identity("fill", {"names": self._names, "shift": self._shift}, None)

    def describe(self) -> str:
        return f"fill({', '.join(self._names)})"

    def needs(self, projection: Projection) -> Projection:
        unused = projection is not None and projection.isdisjoint(self._names)
        return projection if unused else super().needs(projection)

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(dict.fromkeys([*known, *self._names]))

    def schema(self, before: Schema) -> Schema:
        return replace(super().schema(before), shifted=self._shift)

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        """Rows that lack the same columns go together, so that no cell changes its type."""
        has = np.array([has_cells(block, name) for name in ("input_ids", *self._names)])
        for _, rows in by_key((1 << np.arange(len(has))) @ has):
            yield self.run(block if len(rows) == len(block) else block.take(rows)).within(rows)

    def apply(self, block: Block) -> Outcome:
        first = block.slice(0, 1)
        if not has_cells(first, "input_ids")[0]:
            return Outcome(block)
        names = [name for name in self._names if not has_cells(first, name)[0]]
        if self._clashes and "labels" in self._names and "labels" not in names:
            problem = "its labels are not shifted, but those of the rows that it joins are"
            return self.stop_at(block, 0, f"{problem}. Pass shift=True for all, or for none")
        try:
            rows = Sequences.of(block)
            new = {name: as_lists(self._made(name, rows), rows.lengths) for name in names}
        except TokenRowError as error:
            return self.stop_at(block, *error.args)
        return Outcome(Block(block.columns_with(new), block.origins))

    def _made(self, name: str, rows: Sequences) -> NDArray[np.int32]:
        if name in MASKS:
            return np.ones(rows.lengths.sum(), np.int32)
        if name == "position_ids":
            return _positions(rows)
        labels = np.array(pc.coalesce(rows.labels(MASKS, IGNORED), rows.ids).flatten())
        labels[_positions(rows) == 0] = IGNORED
        return np.roll(labels, -1) if self._shift else labels


def filled(block: Block, names: Sequence[str], *, shift: bool) -> Block:
    """Apply `Fill` to the rows of one batch."""
    outcomes = list(Fill(names, shift=shift).run_in_slices(block))
    if errors := [error for each in outcomes for error in each.row_errors]:
        raise DataError(f"A row of this batch lacks one of {listed(names)}: {errors[0].reason}.")
    places = np.concatenate([each.parents for each in outcomes if each.parents is not None])
    return Block.merge([each.block for each in outcomes], places)


def partly_present(block: Block) -> list[str]:
    """List the columns with a value for each token that some of the rows have, and others lack."""
    names = [name for name in FILLED if name in block.names]
    partly = [n for n in names if 0 < has_cells(block, n).sum() < len(block)]
    if not partly or not has_cells(block, "input_ids").all():
        return []
    rows = block.select(["input_ids", *partly]).rows()
    return [
        name
        for name in partly
        if all(
            row[name] is None or np.shape(row[name]) == np.shape(row["input_ids"]) for row in rows
        )
    ]


def _positions(rows: Sequences) -> NDArray[np.int32]:
    """Number each row's tokens from 0. Padding gets the position 0, and is not counted."""
    real = np.ones(rows.lengths.sum(), bool)
    real[rows.masked(["attention_mask"])] = False
    before = np.append(0, np.cumsum(real))
    result = np.zeros(len(real), np.int32)
    result[real] = positions(before[np.cumsum(rows.lengths) - rows.lengths], int(before[-1]))
    return result


def has_cells(block: Block, name: str) -> NDArray[np.bool_]:
    """For each row, whether it has a value in the column."""
    values = block.get(name)
    if isinstance(values, list):
        return np.array([type(cell) not in NULLS for cell in values], bool)
    if isinstance(values, pa.Array) and values.null_count:
        return np.asarray(values.is_valid())
    return np.ones(len(block), bool)
