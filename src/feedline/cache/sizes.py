"""The size of each row, by a measure that depends on its values alone.

Parts are cut by it, so they are the same however the blocks fell. It must therefore agree between
a list of objects and the Arrow array that `column.compact` makes of it.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data import column
from feedline.data.block import Block
from feedline.data.column import ABSENT, Column
from feedline.order.indices import Indices
from feedline.sources.python import stored_bytes

_SCALAR = 8
_NUMBERS = frozenset([int, float, bool])


def row_sizes(block: Block) -> Indices:
    sizes = np.ones(len(block), np.int64)
    for values in block.columns.values():
        sizes += _sizes(values)
    return sizes


def _sizes(values: Column) -> Indices | int:
    if isinstance(values, list):
        return np.fromiter(map(_of_object, values), np.int64, len(values))
    if isinstance(values, np.ndarray):
        return _SCALAR if values.ndim == 1 else int(values[:1].nbytes)
    return _of_arrow(values)


def _of_object(cell: Any) -> int:
    if isinstance(cell, str):
        return len(cell) if cell.isascii() else len(cell.encode(errors="surrogatepass"))
    if type(cell) is list and cell and type(cell[0]) in _NUMBERS:
        return _SCALAR * len(cell)
    return 0 if cell is None or cell is ABSENT else stored_bytes(cell)


def _of_arrow(array: pa.Array) -> Indices:
    kind, types = array.type, pa.types
    sizes: Indices
    if column.is_text(kind) or types.is_binary(kind) or types.is_large_binary(kind):
        sizes = pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    elif column.is_list(kind) or types.is_fixed_size_list(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        if column.is_number(kind.value_type):
            return lengths * max(1, kind.value_type.bit_width // 8)  # type: ignore[no-any-return]
        so_far = np.append(0, np.cumsum(_of_arrow(array.flatten())))
        sizes = np.diff(so_far[np.append(0, np.cumsum(lengths))])
    elif types.is_struct(kind):
        sizes = sum(map(_of_arrow, array.flatten()), np.zeros(len(array), np.int64))
    elif types.is_map(kind):
        return _of_arrow(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    elif isinstance(kind, pa.BaseExtensionType):
        return _of_arrow(array.storage)
    elif types.is_dictionary(kind):
        return _of_arrow(array.dictionary_decode())
    else:
        width = kind.byte_width if types.is_fixed_size_binary(kind) else _SCALAR
        sizes = array.is_valid().to_numpy(zero_copy_only=False) * width
    return sizes
