"""From a block to batches that the user owns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.core import column
from feedline.core.block import Block, Row
from feedline.core.column import ABSENT, Column
from feedline.core.errors import ArgumentError, DataError, check_choice, check_columns, require
from feedline.core.node import Node
from feedline.loader.padding import Ragged, ragged
from feedline.steps.text.packed import IGNORED

_BESIDE_TOKENS = {"labels": IGNORED, "position_ids": 0, "token_type_ids": 0, "attention_mask": 0}


@dataclass(frozen=True)
class Batcher:
    """What a batch looks like depends on its own rows alone, never on the rest of the block."""

    form: str
    pad: Mapping[str, Any]
    tokens: Mapping[str, int]
    """The columns that hold token ids, each with its padding id."""
    collate: Callable[[list[Row]], Any] | None

    @classmethod
    def checked(
        cls,
        node: Node,
        form: str,
        pad: Mapping[str, Any] | None,
        collate: Callable[[list[Row]], Any] | None,
    ) -> "Batcher":
        check_choice("format", form, ("numpy", "torch", "arrow"))
        if pad is not None and not isinstance(pad, Mapping):
            raise ArgumentError(f"pad must be a dict from column to value, but it is {pad!r}.")
        check_columns("pad", pad or (), node.columns)
        if collate is not None and not callable(collate):
            raise ArgumentError(f"collate must be a function, but it is {collate!r}.")
        if pad and (collate is not None or form == "arrow"):
            raise ArgumentError('pad has no effect with collate or with format="arrow".')
        if form == "torch":
            torch_module()
        return cls(form, dict(pad or {}), node.token_columns, collate)

    def __call__(self, block: Block, edges: Sequence[int]) -> list[Any]:
        if self.collate is not None:
            rows = block.rows()
            return [_collated(self.collate, rows[start:stop]) for start, stop in pairwise(edges)]
        if self.form == "arrow":
            return [_arrow(block.slice(start, stop)) for start, stop in pairwise(edges)]

        batches: list[dict[str, Any]] = [{} for _ in edges[1:]]
        has_tokens = "input_ids" in block.columns or bool(self.tokens.keys() & block.columns.keys())
        for name, values in block.columns.items():
            is_ids = has_tokens and (name in self.tokens or name in ("input_ids", *_BESIDE_TOKENS))
            array = column.dense(values)
            for batch, (start, stop) in zip(batches, pairwise(edges), strict=True):
                if array is None:
                    self._add(batch, name, values[start:stop], is_ids, block)
                else:
                    wide = is_ids and array.dtype.kind in "iu"
                    batch[name] = np.array(array[start:stop], np.int64 if wide else None)
        return list(map(_tensors, batches)) if self.form == "torch" else batches

    def _add(
        self, batch: dict[str, Any], name: str, values: Column, is_ids: bool, block: Block
    ) -> None:
        if isinstance(values, list):
            if all(cell is ABSENT for cell in values):
                return
            values = [_untensored(cell) for cell in values]
        if (sequences := ragged(values)) is not None:
            self._add_padded(batch, name, sequences, is_ids, block)
            return
        if name in self.pad:
            values = _with_nulls_as(values, self.pad[name])
        array = column.to_numpy(values)
        plain = [] if array is not None else column.cells(values)
        batch[name] = [None if c is ABSENT else c for c in plain] if array is None else array

    def _add_padded(
        self, batch: dict[str, Any], name: str, sequences: Ragged, is_ids: bool, block: Block
    ) -> None:
        if is_ids and sequences.values.dtype.kind in "iu":
            sequences = Ragged(sequences.values.astype(np.int64), sequences.lengths)
        usual = IGNORED if name == "labels" else self.tokens.get(name, 0)
        batch[name] = sequences.padded(self.pad.get(name, usual))
        if not is_ids:
            extra, values = f"{name}_length", sequences.lengths
        elif name in _BESIDE_TOKENS and name not in self.tokens:
            return
        else:
            mask = sequences.mask()
            # A mask would turn off Transformers' isolation of packed documents.
            if "position_ids" in block.columns and mask.all():
                return
            alone = name == "input_ids" or len({"input_ids", *self.tokens} & {*block.columns}) == 1
            extra = "attention_mask" if alone else f"{name}_attention_mask"
            values = mask.astype(np.int64)
        if extra not in block.columns:
            batch[extra] = values


def _with_nulls_as(values: Column, fill: Any) -> Column:
    if isinstance(values, pa.Array) and column.is_number(values.type):
        return values.fill_null(fill)
    return [fill if cell is None or cell is ABSENT else cell for cell in column.cells(values)]


def _untensored(cell: Any) -> Any:
    """A tensor that a user's function gave, as an array."""
    return np.asarray(cell) if type(cell).__module__ == "torch" else cell


def _collated(collate: Callable[[list[Row]], Any], rows: list[Row]) -> Any:
    try:
        return collate(rows)
    except Exception as error:
        raise DataError(f"collate failed with {type(error).__name__}: {error}") from error


def _arrow(block: Block) -> dict[str, pa.Array]:
    batch = {}
    for name, values in block.present().items():
        try:
            # A copy, so that a batch that is kept does not keep its whole block.
            batch[name] = pa.concat_arrays([column.to_arrow(values)])
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise DataError(
                f'Column {name!r} fits no Arrow type ({error}). Pass format="numpy", which keeps '
                "such values in a list."
            ) from error
    return batch


def torch_module() -> Any:
    return require("torch", extra="torch", purpose='format="torch"')


def _tensors(batch: dict[str, Any]) -> dict[str, Any]:
    from_numpy = torch_module().from_numpy
    return {
        name: from_numpy(values) if isinstance(values, np.ndarray) else values
        for name, values in batch.items()
    }
