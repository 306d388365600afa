"""A quick way to the items of a dataset that are rows of tensors in memory, as in `self.x[i]`.

Copying a small tensor takes longer than such a dataset does, so many are stacked at once. That is
safe only because each lies in a tensor with room for the whole dataset: a buffer that the dataset
fills again and again would have been overwritten by then, and nothing would show it.
"""

import sys
from collections.abc import Sequence
from operator import attrgetter, itemgetter, length_hint
from typing import Any

import numpy as np

from feedline.data.column import PLAIN
from feedline.sources.objects.values import is_as_in_python

_LARGEST_CELL_BYTES = 4 << 10


def stacked_cells(items: list[Any], names: Sequence[str], length: int) -> dict[str, Any] | None:
    """For each column, the cells that `as_row` would give. None unless the items are of that kind.

    `length` is that of the dataset.
    """
    kinds = set(map(type, items))
    if kinds == {tuple} and names and set(map(len, items)) == {len(names)}:
        given = list(zip(*items, strict=True))
    elif kinds == {dict} and len(set(map(id, items))) == len(items):
        keys, *others = set(map(tuple, items))
        if others or not set(names := names or keys) <= set(keys):
            return None
        given = [tuple(map(itemgetter(name), items)) for name in names]
    else:
        return None
    plain = list(map(_are_small_values, given))
    columns = [list(c) if p else _copies(c, length) for c, p in zip(given, plain, strict=True)]
    return dict(zip(names, columns, strict=True)) if all(columns) and not all(plain) else None


def _are_small_values(cells: Sequence[Any]) -> bool:
    return PLAIN.issuperset(map(type, cells)) and max(map(length_hint, cells)) < _LARGEST_CELL_BYTES


def _copies(cells: Sequence[Any], length: int) -> list[Any] | None:
    torch = sys.modules.get("torch")
    if torch is None or set(map(type, cells)) != {torch.Tensor}:
        return None
    try:
        first, base = cells[0], cells[0]._base
        if base is None or not 0 < first.nbytes <= min(_LARGEST_CELL_BYTES, base.nbytes / length):
            return None
        addresses = set(map(torch.Tensor.data_ptr, cells))
        if not base.data_ptr() <= min(addresses) <= max(addresses) < base.data_ptr() + base.nbytes:
            return None
        if len(addresses) < len(cells) or len(set(map(attrgetter("dtype"), cells))) > 1:
            return None
        array = torch.stack(cells).numpy()
    except (RuntimeError, TypeError):  # They differ in shape, or NumPy cannot hold them.
        return None
    if array.ndim > 1:
        return list(map(np.ndarray.copy, array))  # A view would keep the other rows alive.
    return list(array.tolist() if is_as_in_python(first.dtype) else array)
