"""Gathering long rows, such as documents, that a shuffle has spread over many parts.

Taking from each part, joining, and putting the rows in order copies them three times, and gives up
the GIL for each part. A view of each row, and one join of the views, copies them once.
"""

from itertools import repeat

import numpy as np
import pyarrow as pa

from feedline.core.block import Block
from feedline.core.order import Indices
from feedline.core.origin import Origins
from feedline.core.rows import Rows, Whole
from feedline.core.transform import Chain

_LEAST_PARTS = 4
_LEAST_CELL_BYTES = 512
_INLINE_BYTES = 12
"""A view holds a string of up to this length in itself."""
_STRINGS = {
    pa.string().id: (np.int32, pa.large_string()),
    pa.binary().id: (np.int32, pa.large_binary()),
    pa.large_string().id: (np.int64, pa.large_string()),
    pa.large_binary().id: (np.int64, pa.large_binary()),
}
"""Each type's offsets, and its counterpart with large ones."""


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

    columns = {
        name: _gathered([block.columns[name] for block in blocks], which, rows.index)
        for name in model.columns
    }
    starts = np.cumsum([0, *map(len, blocks)])
    origins = Origins.concat([block.origins for block in blocks])[starts[which] + rows.index]
    return first.pending, Block(columns, origins)


def _gathered(arrays: list[pa.Array], which: Indices, index: Indices) -> pa.Array:
    """For each `i`, the cell `index[i]` of the array `which[i]`."""
    if arrays[0].type.id in _STRINGS and (strings := _by_views(arrays, which, index)) is not None:
        return strings
    owners = map(arrays.__getitem__, which.tolist())
    return pa.concat_arrays(list(map(pa.Array.slice, owners, index.tolist(), repeat(1))))


def _by_views(arrays: list[pa.Array], which: Indices, index: Indices) -> pa.Array | None:
    """Arrow's string views can point into many buffers, and NumPy writes them with no loop."""
    _, offsets, texts = zip(*(array.buffers() for array in arrays), strict=True)
    if any(a.null_count for a in arrays) or not all(t and t.size < 1 << 31 for t in texts):
        return None
    width, large = _STRINGS[arrays[0].type.id]
    edges = [
        np.frombuffer(each, width, a.offset + len(a) + 1)[a.offset :]
        for each, a in zip(offsets, arrays, strict=True)
    ]
    at = np.cumsum([0, *map(len, edges)])[which] + index
    starts, stops = np.concatenate(edges)[[at, at + 1]]
    # The second word would be the first four bytes, which only comparisons look at.
    views = np.stack([stops - starts, 0 * at, which, starts], axis=1).astype(np.int32)
    for row in np.flatnonzero(views[:, 0] <= _INLINE_BYTES).tolist():
        text = texts[which[row]][int(starts[row]) : int(stops[row])].to_pybytes()
        views[row, 1:] = np.frombuffer(text.ljust(_INLINE_BYTES, b"\0"), np.int32)
    spread = pa.Array.from_buffers(pa.binary_view(), len(at), [None, pa.py_buffer(views), *texts])
    return spread.cast(pa.large_binary()).view(large).cast(arrays[0].type)


def _is_long(block: Block) -> bool:
    if not block.width or block.nbytes < _LEAST_CELL_BYTES * block.width * len(block):
        return False
    return all(
        isinstance(values, pa.Array) and not pa.types.is_dictionary(values.type)
        for values in block.columns.values()
    )
