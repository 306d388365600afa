"""Gathering long rows, such as documents, that a shuffle has spread over many parts.

Taking from each part, joining, and putting the rows in order copies them three times, and gives up
the GIL for each part. A view of each row, and one join of the views, copies them once.
"""

from itertools import repeat

import numpy as np
import pyarrow as pa

from feedline.core.block import Block
from feedline.core.origin import Origins
from feedline.core.rows import Rows, Whole
from feedline.core.transform import Chain

_LEAST_PARTS = 4
_LEAST_CELL_BYTES = 512


def gather_long(rows: Rows) -> tuple[Chain, Block] | None:
    """The rows as one block, with what they have pending. None if they are not of that kind."""
    if len(rows.parts) < _LEAST_PARTS or not len(rows):
        return None
    first = rows.parts[int(rows.serial[0])]
    if not isinstance(first.cargo, Whole) or not _is_long(model := first.cargo.whole()):
        return None
    serials, which = np.unique(rows.serial, return_inverse=True)
    parts = [rows.parts[serial] for serial in serials.tolist()]
    if len(parts) < _LEAST_PARTS or any(part.pending != first.pending for part in parts):
        return None
    blocks = [part.cargo.whole() for part in parts if isinstance(part.cargo, Whole)]
    if len(blocks) < len(parts) or any(block.layout != model.layout for block in blocks):
        return None

    owners, index = which.tolist(), rows.index.tolist()
    columns = {}
    for name in model.columns:
        arrays = map([block.columns[name] for block in blocks].__getitem__, owners)
        columns[name] = pa.concat_arrays(list(map(pa.Array.slice, arrays, index, repeat(1))))
    starts = np.cumsum([0, *map(len, blocks)])
    origins = Origins.concat([block.origins for block in blocks])[starts[which] + rows.index]
    return first.pending, Block(columns, origins)


def _is_long(block: Block) -> bool:
    if not block.width or block.nbytes < _LEAST_CELL_BYTES * block.width * len(block):
        return False
    return all(
        isinstance(values, pa.Array) and not pa.types.is_dictionary(values.type)
        for values in block.columns.values()
    )
