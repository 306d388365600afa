"""Cells as keys for classes and buckets. Equal values are one key, whatever type holds them."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Block
from feedline.data.refs import RowRefs
from feedline.order.indices import Indices


class Keys(NamedTuple):
    distinct: list[Hashable]
    """The keys, in the order in which they first occur. None stands for an empty cell."""
    codes: Indices
    """Each row's index into `distinct`."""


def keys_in(block: Block, name: str) -> Keys:
    values = block.get_with_nulls(name)
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biu":
        values = pa.array(values)
    if isinstance(values, pa.Array) and _is_plain(values.type):
        encoded = values.dictionary_encode(null_encoding="encode")
        cells, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    else:
        cells, codes = column.cells(values), np.arange(len(block))
    places: dict[Hashable, int] = {}
    renumbered = np.array([places.setdefault(as_key(cell), len(places)) for cell in cells], int)
    return Keys(list(places), renumbered[codes])


def as_key(cell: Any) -> Hashable:
    """A hashable key. Containers become tuples, and empty cells such as "" and NaN become None."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        return tuple(map(as_key, cell))
    if isinstance(cell, Mapping):
        return tuple((name, as_key(cell[name])) for name in sorted(cell))
    # Compared with anything, the NA of pandas gives itself.
    is_value = isinstance(cell, Hashable) and (cell == cell) is True and cell != ""
    return cell if is_value else None


def _is_plain(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string()))


def take_columns(rows: RowRefs, names: frozenset[str]) -> Iterator[tuple[Block, Indices]]:
    """Only these columns of the rows, a block at a time, with the places of its rows."""
    for ref, places in rows.by_block():
        index = rows.index[places]
        lazy, first = ref.lazy.only(names, len(index)) or ref.lazy, int(index.min())
        run = lazy.take(np.arange(first, index.max() + 1))
        yield run.select(sorted(names)).take(index - first), places
