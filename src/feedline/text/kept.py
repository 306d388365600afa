"""Lays out the columns of `pack(keep=)` beside the packed tokens.

A column is held as one array for each document, and then as one for each packed row. So a row's
type comes from its own documents alone.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.block import Block
from feedline.data.column import Column
from feedline.errors import DataError
from feedline.order.indices import Indices, by_key

KeptCell = NDArray[Any]
"""A document's numbers, or its strings as objects. With no axis, it is one value for all tokens."""


def as_cells(values: Column) -> list[KeptCell | None]:
    """Convert each row's cell to an array, or to None if it holds neither numbers nor strings."""
    if (array := column.dense(values)) is not None:
        return [array[row, ...] for row in range(len(array))]
    lists = isinstance(values, pa.Array) and column.is_list(values.type) and not values.null_count
    arrow: Any = values
    if lists and (flat := column.dense(arrow.flatten())) is not None:
        return list(np.split(flat, np.cumsum(arrow.value_lengths().to_numpy())[:-1]))
    return list(map(_as_cell, column.cells(values)))


def _as_cell(value: Any) -> KeptCell | None:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):  # Such as lists of unequal lists.
        return None
    if array.dtype.kind in "biuf":
        return array
    array = np.asarray(value, object)
    return array if array.ndim < 2 and all(isinstance(item, str) for item in array.flat) else None


class TokenRuns(NamedTuple):
    """The runs of tokens that make up some packed rows, in order. Each lies within one document."""

    row: Indices
    document: Indices
    start: Indices
    """Where the run starts within its document."""
    size: Indices


def with_kept(
    packed: Block, documents: Block, runs: TokenRuns, length: int, pads: Mapping[str, int]
) -> list[tuple[Block, Indices]]:
    """Add the kept columns to packed rows. `pads` has the padding value of each.

    Rows whose types differ come in separate blocks, each with the places of its rows in `packed`.
    """
    columns = {name: list(_rows(documents, name, runs, length, pads[name])) for name in pads}
    types = [[(row.dtype, row.shape) for row in rows] for rows in columns.values()]
    numbers: dict[object, int] = {}
    kinds = [numbers.setdefault(each, len(numbers)) for each in zip(*types, strict=True)]
    blocks = []
    for _, places in by_key(np.array(kinds)):
        some = packed if len(places) == len(packed) else packed.take(places)
        new = {name: _stacked([rows[row] for row in places]) for name, rows in columns.items()}
        blocks.append((Block(some.columns_with(new), some.origins), places))
    return blocks


def _rows(
    documents: Block, name: str, runs: TokenRuns, length: int, pad: int
) -> Iterator[KeptCell]:
    cells: Any = documents.columns[name]
    each = list(zip(*(part.tolist() for part in runs[1:]), strict=True))
    for _, places in by_key(runs.row):
        parts = [
            cells[n][start : start + size] if cells[n].ndim else np.broadcast_to(cells[n], size)
            for n, start, size in map(each.__getitem__, places.tolist())
        ]
        if len({(part.dtype == object, part.shape[1:]) for part in parts}) > 1:
            raise DataError(
                f"pack: documents that share a row differ in what {name!r} holds, as numbers and "
                "strings do. Give it one type and shape, or leave it out of keep."
            )
        tokens = np.concatenate(parts)
        row = np.empty((length, *tokens.shape[1:]), _holding(tokens.dtype, pad))
        row[: len(tokens)], row[len(tokens) :] = tokens, None if row.dtype == object else pad
        yield row


def _holding(dtype: np.dtype[Any], pad: int) -> np.dtype[Any]:
    """Widen the type as far as it takes to hold `pad`."""
    return np.result_type(dtype, np.min_scalar_type(pad)) if pad else dtype


def _stacked(rows: list[KeptCell]) -> pa.Array:
    array = np.stack(rows)
    if array.dtype != object:
        return column.to_arrow(array)
    strings = pa.array(array.reshape(-1), pa.large_string())
    return pa.FixedSizeListArray.from_arrays(strings, array.shape[1])
