"""Map-style datasets: anything with `__len__` and `__getitem__`."""

import math
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from itertools import chain
from operator import attrgetter, itemgetter, length_hint
from typing import Any

import numpy as np

from feedline.data import column
from feedline.data.block import Block, Columns, Row, columns_of
from feedline.data.column import PLAIN
from feedline.data.schema import ColumnNames, Projection
from feedline.data.transform import SLICE_BYTES, Identity, Outcome, Transform
from feedline.errors import ArgumentError, no_such_column
from feedline.order.hashing import derive
from feedline.order.indices import Indices
from feedline.order.spec import DATASET_SERIES, OrderSpec
from feedline.runtime import task
from feedline.runtime.gil import Turns
from feedline.runtime.task import UserCall, check_still_wanted, seed_global_generators, watched
from feedline.sources.objects.base import RandomAccessObject
from feedline.sources.objects.values import ITEM, as_row, fits_python_number, is_a, owned, raw_row

_INDEX = "\0index"
_ROWS_BETWEEN_CHECKS, _MOST_ROWS_A_SLICE = 16, 4096
_LEAST_TOGETHER, _MOST_TOGETHER = 8, 256
"""The least and the most rows in one call of `__getitems__`."""
_STACKED_ROWS = 160
"""With more tensors alive at once, Python's collector starts to run, which takes longer."""
_LARGEST_CELL_BYTES = 4 << 10
"""Larger tensors are not stacked."""


class MapStyle(RandomAccessObject):
    """The source itself gives only indices, and a transform fetches their items.

    So fetching is deferred as any transform is, and each rank fetches only its own rows.
    """

    kind = "dataset"

    def __init__(
        self, dataset: Any, selected: ColumnNames, known: ColumnNames = None, *, raw: bool = False
    ) -> None:
        super().__init__(len(dataset), (ITEM,) if raw else selected or known)
        self._dataset, self.pending = dataset, (_GetItem(dataset, selected, raw),)
        self.selected = selected
        self.data_lies = "here" if type(dataset) is list else "behind code"

    def content(self) -> object:
        return self._dataset

    def row_bytes(self, order: OrderSpec) -> int:
        return order.dataset_row_bytes

    def fetch(self, index: Indices, projection: Projection) -> Columns:
        return {_INDEX: index}


class _WrongItem(Exception):
    """The dataset has not failed, but what it gave is no row."""


class _GetItem(Transform):
    """Replaces indices by the dataset's items.

    An item is copied before the next is asked for, since a dataset may reuse a buffer.
    """

    hidden = calls_user = True

    def __init__(self, dataset: Any, selected: ColumnNames, raw: bool) -> None:
        self.name = f"source({type(dataset).__name__})"
        self._dataset, self._names, self._raw = dataset, selected or (), raw
        self._batched, self._turns = _fetches_batches(dataset), Turns()
        self._stacks: bool | None = False if raw else None
        """Whether all items so far have been rows of tensors in memory."""

    def identity(self) -> Identity:
        return Identity("source", {"obj": self._dataset, "selected": self._names}, None)

    def apply(self, block: Block) -> Outcome:
        with watched(UserCall(self.label, block.origins.place)) as call:
            return self._item_by_item(block, call, math.inf, together=False)

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        start, size = 0, _LEAST_TOGETHER
        while start < len(block):
            some = block.slice(start, min(len(block), start + size))
            with (
                self._turns.taken(len(some)),
                watched(UserCall(self.label, some.origins.place)) as call,
            ):
                outcome = self._by_stacking(some, call) or self._item_by_item(
                    some, call, SLICE_BYTES, together=self._batched
                )
            rows, nbytes = len(outcome.block), outcome.block.nbytes
            yield outcome.within(np.arange(start, start + len(some)))
            if outcome.row_errors:
                return
            del outcome  # It must be gone before the next is made.
            most = _MOST_TOGETHER if self._batched else _MOST_ROWS_A_SLICE
            size = max(_LEAST_TOGETHER, min(8 * size, most, SLICE_BYTES * rows // nbytes))
            start += rows

    def _by_stacking(self, block: Block, call: UserCall) -> Outcome | None:
        """The rows by way of `_stacked_cells`. None if the items turn out not to suit that."""
        if not self._stacks or self._batched or task.owns_generators:
            return None
        dataset, indices = self._dataset, column.cells(block.columns[_INDEX])
        runs, call.rows = [], min(_STACKED_ROWS, len(indices))
        for call.row in range(0, len(indices), _STACKED_ROWS):
            check_still_wanted()
            try:
                items = [dataset[index] for index in indices[call.row : call.row + _STACKED_ROWS]]
            except Exception:  # Fetching them singly finds the row at fault.
                items = []
            runs.append(_stacked_cells(items, self._names, len(dataset)) or {})
            del items
            if not runs[-1] or list(runs[-1]) != list(runs[0]):
                self._stacks, call.rows = False, 1
                return None
        columns = {name: list(chain.from_iterable(run[name] for run in runs)) for name in runs[0]}
        return Outcome(Block({n: column.compact(c) for n, c in columns.items()}, block.origins))

    def _item_by_item(
        self, block: Block, call: UserCall, room: float, *, together: bool
    ) -> Outcome:
        """The first rows of the block, until they fill `room` bytes or one of them fails."""
        cells: list[Any] = []
        width, errors = len(self._names) or 1, []
        try:
            self._fetch(block, call, cells, room, together)
        except _WrongItem as wrong:
            errors = [self.row_error(block, call.row, str(wrong))]
        except Exception as error:
            check_still_wanted()
            errors = [self.row_error(block, call.row, f"{type(error).__name__}: {error}", error)]
        rows = call.row if errors else len(cells) // width
        columns = {
            name: column.compact(cells[place : rows * width : width])
            for place, name in enumerate(self._names)
        }
        return Outcome(Block(columns or columns_of(cells), block.origins[:rows]), None, errors)

    def _fetch(
        self, block: Block, call: UserCall, cells: list[Any], room: float, together: bool
    ) -> None:
        """Add the rows to `cells`. Named values go in singly, which spares a dict for each row."""
        dataset, width = self._dataset, len(self._names)
        indices: list[int] = column.cells(block.columns[_INDEX])
        seeds = block.origins.seeds(derive(DATASET_SERIES)).tolist() if task.owns_generators else ()
        items = self._getitems(indices, call) if together and not seeds else ()
        stopped, measured = task.stopping.get() or threading.Event(), 0
        for row, index in enumerate(indices):
            call.row = row
            if stopped.is_set():
                raise CancelledError
            if seeds:
                seed_global_generators(seeds[row])
            item = items[row] if items else dataset[index]
            if self._stacks is None:
                self._stacks = bool(_stacked_cells([item], self._names, len(dataset)))
            if type(item) is tuple and len(item) == width > 0:
                cells += map(owned, item)
            elif width:
                cells += self._row(item).values()
            else:
                cells.append(self._row(item))
            if not (row + 1) % _ROWS_BETWEEN_CHECKS and not items:
                room, measured = room - column.nbytes(cells[measured:]), len(cells)
                if room <= 0:
                    return

    def _getitems(self, indices: list[int], call: UserCall) -> Sequence[Any]:
        """The items by `__getitems__`. If that gives none, `__getitem__` finds the row at fault."""
        if len(indices) < _LEAST_TOGETHER:
            return ()
        call.rows = len(indices)
        try:
            items = self._dataset.__getitems__(indices.copy())
        except Exception:
            return ()
        finally:
            call.rows = 1
        # Some datasets give a batch that is collated already, as a dict or a sequence of columns.
        if type(items) is list and len(items) == len(indices) and not _share_memory(items):
            return items
        self._batched = False
        return ()

    def _row(self, item: Any) -> Row:
        if self._raw:
            return raw_row(item)
        for name in self._names if isinstance(item, Mapping) else ():
            if name not in item:
                raise _WrongItem(no_such_column(name, list(item)))
        try:
            return as_row(item, self._names or None)
        except ArgumentError as error:
            raise _WrongItem(str(error)) from None


def _share_memory(items: list[Any]) -> bool:
    """Whether the first and the last item are in one buffer, which then holds only the last."""

    def places(value: Any) -> Iterator[int]:
        if isinstance(value, Mapping | list):
            yield id(value)
        if isinstance(value, Mapping | tuple):
            for inner in value.values() if isinstance(value, Mapping) else value:
                yield from places(inner)
        elif isinstance(value, np.ndarray):
            yield value.ctypes.data
        elif is_a(value, "torch", "Tensor") and not value.is_sparse and value.numel():
            yield value.data_ptr()

    return not set(places(items[0])).isdisjoint(places(items[-1]))


def _fetches_batches(dataset: Any) -> bool:
    """Whether `__getitems__` can be trusted to give what `__getitem__` gives for each index."""
    # A Hugging Face dataset formats and transforms the rows together, which may pad or retype them.
    if is_a(dataset, "datasets", "Dataset"):
        return False
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind):
            if not kind.__module__.startswith("torch."):
                return True
            # `Subset` and `StackDataset` pass the call on.
            inner = getattr(dataset, "datasets", None) or [dataset.dataset]
            return all(map(_fetches_batches, inner.values() if isinstance(inner, dict) else inner))
        if "__getitem__" in vars(kind):  # A subclass has changed the one and not the other.
            return False
    return False


def _stacked_cells(items: list[Any], names: Sequence[str], length: int) -> dict[str, Any] | None:
    """A fast path for items that are rows of tensors in memory, as in `self.x[i]`.

    It gives each column's cells as `as_row` would, or None if the items are of another kind.
    Copying a small tensor takes longer than such a dataset does, so many are stacked at once. That
    is safe only if each is a view of a tensor with room for all `length` rows of the dataset. A
    buffer that the dataset refills would have been overwritten by then, and nothing would show it.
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
    """Copies of tensors that are different rows of one large tensor. Otherwise None."""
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
    return list(array.tolist() if fits_python_number(first.dtype) else array)
