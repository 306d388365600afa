"""Copying the rows of a task out of the blocks that they point into."""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline.data.block import Block
from feedline.data.old_arrow import HAS_VIEWS
from feedline.data.origin import Origins
from feedline.data.refs import RowRefs
from feedline.data.transform import Chain
from feedline.order.indices import Indices, inverse, is_run

_FEW_BLOCKS = 3
_RECENT_GROUPS = 64
LONG_ROW_BYTES = 512
_INLINE_BYTES = 12
"""An Arrow string view stores strings of up to this length inline."""
_STRINGS = {
    pa.string().id: (np.int32, pa.large_string()),
    pa.binary().id: (np.int32, pa.large_binary()),
    pa.large_string().id: (np.int64, pa.large_string()),
    pa.large_binary().id: (np.int64, pa.large_binary()),
}
"""For each string type, the dtype of its offsets and its counterpart with 64-bit offsets."""


class Gathered(NamedTuple):
    pending: Chain
    block: Block
    places: Indices
    """The places of the block's rows among those that were asked for. They ascend."""


class _Group(NamedTuple):
    """Rows that share their pending transforms and their column types."""

    pending: Chain
    layout: object
    blocks: list[Block]
    places: list[Indices]

    @property
    def computes(self) -> bool:
        return not all(transform.keeps_data for transform in self.pending)

    def joined(self) -> Gathered:
        """The rows as one block, in the order of the stream."""
        places = np.concatenate(self.places)
        if len(self.places) == 1 or is_run(places):
            return Gathered(self.pending, Block.concat(self.blocks), places)
        if places.max() == len(places) - 1:
            return Gathered(self.pending, Block.merge(self.blocks, places), np.arange(len(places)))
        order = np.argsort(places)
        return Gathered(self.pending, Block.merge(self.blocks, inverse(order)), places[order])

    def in_runs(self) -> list[Gathered]:
        """Like `joined`, but a few blocks of consecutive rows stay apart, to save a copy."""
        if len(self.blocks) <= _FEW_BLOCKS and all(map(is_run, self.places)):
            return list(map(Gathered, repeat(self.pending), self.blocks, self.places))
        return [self.joined()]


def gather(
    rows: RowRefs, check_size: Callable[[int], None], *, joined: bool
) -> tuple[list[Gathered], int]:
    """The rows' data, in a block for each set of column types and pending transforms.

    It also returns the number of arrays that it took from. Unless `joined` is set, rows with
    nothing to compute may stay in several blocks. `check_size` is told the bytes so far, and may
    raise.
    """
    if long := _gather_long(rows):
        return [long], 0
    groups: list[_Group] = []
    arrays = nbytes = 0
    for ref, places in rows.by_block():
        lazy = ref.lazy.uncopied(ref.pending[0].consumes) if ref.pending else ref.lazy
        for block, own in lazy.take_apart(rows.index.take(places)):
            arrays += block.width
            if ref.lazy.row_bytes >= LONG_ROW_BYTES:  # Short rows were counted well enough.
                check_size(nbytes := nbytes + block.nbytes)
            _add(groups, ref.pending, block, places[own])
    each = ([g.joined()] if joined or g.computes else g.in_runs() for g in groups)
    return [gathered for some in each for gathered in some], arrays


def join(rows: RowRefs) -> Block:
    """Rows that have nothing pending, as one block whatever their column types."""
    group = _Group((), None, [], [])
    for block, places in rows.taken():
        group.blocks.append(block)
        group.places.append(places)
    del block
    return group.joined().block


def joined_by_layout(blocks: Iterable[tuple[Block, Indices]]) -> list[tuple[Block, Indices]]:
    """Blocks with their rows' places, joined where that changes no type."""
    groups: list[_Group] = []
    for block, places in blocks:
        _add(groups, (), block, places)
    return [(Block.concat(group.blocks), np.concatenate(group.places)) for group in groups]


def _add(groups: list[_Group], pending: Chain, block: Block, places: Indices) -> None:
    """Add a block to its group. Only recent groups are searched, as each block may have its own."""
    key = (pending, block.layout)
    group = next((group for group in groups[-_RECENT_GROUPS:] if group[:2] == key), None)
    if group is None:
        groups.append(group := _Group(*key, [], []))
    group.blocks.append(block)
    group.places.append(places)


def _gather_long(rows: RowRefs) -> Gathered | None:
    """Gather long rows, such as documents, that a shuffle has spread over many blocks.

    The usual way takes from each block, joins the results and puts the rows in order. That copies
    them three times, and gives up the GIL for each block. Joining a view of each row copies them
    once. It returns None for rows that this does not suit.
    """
    if len(rows.blocks) <= _FEW_BLOCKS or not len(rows):
        return None
    first = rows.blocks[int(rows.serial[0])]
    if (model := first.lazy.whole()) is None or not _is_long(model):
        return None
    serials, which = np.unique(rows.serial, return_inverse=True)
    refs = [rows.blocks[serial] for serial in serials.tolist()]
    if len(refs) <= _FEW_BLOCKS or any(ref.pending != first.pending for ref in refs):
        return None
    blocks = [block for ref in refs if (block := ref.lazy.whole()) is not None]
    if len(blocks) < len(refs) or any(block.layout != model.layout for block in blocks):
        return None

    columns = {
        name: _gathered([block.columns[name] for block in blocks], which, rows.index)
        for name in model.columns
    }
    starts = np.cumsum([0, *map(len, blocks)])
    origins = Origins.concat([block.origins for block in blocks])[starts[which] + rows.index]
    return Gathered(first.pending, Block(columns, origins), np.arange(len(rows)))


def _gathered(arrays: list[pa.Array], which: Indices, index: Indices) -> pa.Array:
    """For each `i`, the cell `index[i]` of the array `which[i]`."""
    by_views = HAS_VIEWS and arrays[0].type.id in _STRINGS
    if by_views and (strings := _by_views(arrays, which, index)) is not None:
        return strings
    owners = map(arrays.__getitem__, which.tolist())
    return pa.concat_arrays(list(map(pa.Array.slice, owners, index.tolist(), repeat(1))))


def _by_views(arrays: list[pa.Array], which: Indices, index: Indices) -> pa.Array | None:
    """`_gathered` for strings, by Arrow views, which NumPy can write without a Python loop."""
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
    if not block.width or block.nbytes < LONG_ROW_BYTES * block.width * len(block):
        return False
    return all(
        isinstance(values, pa.Array) and not pa.types.is_dictionary(values.type)
        for values in block.columns.values()
    )
