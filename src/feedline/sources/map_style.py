"""Map-style datasets: anything with `__len__` and `__getitem__`."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from numbers import Number
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from feedline.data import column
from feedline.data.block import Block, Columns, Row, columns_of
from feedline.data.column import PLAIN, Column
from feedline.data.schema import ColumnNames, Projection
from feedline.data.transform import SLICE_BYTES, Identity, Outcome, Transform
from feedline.errors import ArgumentError, no_such_column
from feedline.order.hashing import derive
from feedline.order.indices import Indices
from feedline.order.spec import DATASET_SERIES, OrderSpec
from feedline.runtime import task
from feedline.runtime.gil import Turns
from feedline.runtime.task import UserCall, check_still_wanted, seed_global_generators, watched
from feedline.sources.indexed import Indexed
from feedline.sources.python import AS_IN_PYTHON, as_row, is_a

_INDEX = "\0index"
_LEAST_ROWS, _MOST_ROWS = 8, 4096
"""Of a slice, and so of a call of `__getitems__`."""
_STACKED_ROWS = 160
"""With more tensors alive at once, Python's collector starts to run, which takes longer."""
_SMALL_ROW_BYTES = 8 << 10


class MapStyle(Indexed):
    """Its rows are indices. Fetching is their first transform, so it is deferred as any other."""

    kind = "dataset"

    def __init__(self, dataset: Any, selected: ColumnNames, known: ColumnNames = None) -> None:
        super().__init__(len(dataset), selected or known)
        self._dataset, self.pending = dataset, (_GetItem(dataset, selected),)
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


class _Run(NamedTuple):
    columns: dict[str, Any]
    rows: int
    error: Exception | None = None
    """Of the row after these."""


class _GetItem(Transform):
    hidden = calls_user = True

    def __init__(self, dataset: Any, selected: ColumnNames) -> None:
        self.name = f"source({type(dataset).__name__})"
        self._dataset, self._selected = dataset, selected
        self._batched, self._stackable, self._turns = _fetches_batches(dataset), True, Turns()

    def identity(self) -> Identity:
        return Identity("source", {"obj": self._dataset, "selected": self._selected}, None)

    def apply(self, block: Block) -> Outcome:
        (outcome,) = self._slices(block, math.inf)
        return outcome

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        return self._slices(block, SLICE_BYTES)

    def _slices(self, block: Block, max_bytes: float) -> Iterator[Outcome]:
        start, size, small = 0, _LEAST_ROWS, False
        while start < len(block):
            stop = len(block) if max_bytes == math.inf else min(len(block), start + size)
            some = block.slice(start, stop)
            with (
                self._turns.taken(len(some)) as quick,
                watched(UserCall(self.label, some.origins.place)) as call,
            ):
                columns, rows, error = self._run(some, call, quick and small, max_bytes)
            made, errors = Block(columns, some.origins[:rows]), []
            if isinstance(error, _WrongItem):
                errors = [self.row_error(block, start + rows, str(error))]
            elif error is not None:
                reason = f"{type(error).__name__}: {error}"
                errors = [self.row_error(block, start + rows, reason, error)]
            row_bytes = max(1, made.nbytes) / max(1, rows)
            yield Outcome(made, np.arange(start, start + rows), errors)
            del made, columns  # They must be gone before the next are made.
            start, small = len(block) if errors else start + rows, row_bytes < _SMALL_ROW_BYTES
            size = max(_LEAST_ROWS, int(min(8 * size, _MOST_ROWS, max_bytes / row_bytes)))

    def _run(self, some: Block, call: UserCall, tiny: bool, room: float) -> _Run:
        indices: list[int] = column.cells(some.columns[_INDEX])
        if task.owns_generators:  # Seeding each row takes a call for each.
            seeds = some.origins.seeds(derive(DATASET_SERIES)).tolist()
            return self._copied(self._each(indices, call, seeds), room)
        check_still_wanted()
        if (items := self._together(indices, call)) is not None:
            if columns := self._stacked(items):
                return _Run(_compacted(columns), len(items))
            return self._copied(iter(items), math.inf)
        if tiny and self._stackable and (run := self._without_copies(indices, call)):
            return run
        return self._copied(self._each(indices, call, ()), room)

    def _each(self, indices: list[int], call: UserCall, seeds: Sequence[int]) -> Iterator[Any]:
        for call.row, index in enumerate(indices):
            check_still_wanted()
            if seeds:
                seed_global_generators(seeds[call.row])
            yield self._dataset[index]

    def _together(self, indices: list[int], call: UserCall) -> list[Any] | None:
        """The items by `__getitems__`. If that gives none, `__getitem__` finds the row at fault."""
        if not self._batched or len(indices) < _LEAST_ROWS:
            return None
        call.rows = len(indices)
        try:
            items = self._dataset.__getitems__(indices.copy())
        except Exception:
            return None
        finally:
            call.rows = 1
        # Some datasets give a batch that is collated already, as a dict or a sequence of columns.
        self._batched = type(items) is list and len(items) == len(indices)
        return items if self._batched else None

    def _copied(self, items: Iterator[Any], room: float) -> _Run:
        """Each item is copied before the next is asked for, since a dataset may reuse a buffer."""
        rows: list[Row] = []
        try:
            for item in items:
                rows.append(self._row(item))
                if len(rows) % _LEAST_ROWS == 0:
                    room -= column.rows_bytes(rows[-_LEAST_ROWS:])
                    if room <= 0:
                        break
        except Exception as error:
            check_still_wanted()
            return _Run(columns_of(rows), len(rows), error)
        return _Run(columns_of(rows), len(rows))

    def _without_copies(self, indices: list[int], call: UserCall) -> _Run | None:
        """For small tensors, where a copy of each would take longer than the dataset does.

        None if the dataset may have written over an item. From then on each is copied.
        """
        runs, get = [], self._dataset.__getitem__
        for call.row in range(0, len(indices), _STACKED_ROWS):
            check_still_wanted()
            try:
                items = [get(indices[call.row])]
                first = self._row(items[0])
                items += map(get, indices[call.row + 1 : call.row + _STACKED_ROWS])
            except Exception:
                return None
            runs.append(run := self._stacked(items) or {})
            del items
            if list(run) != list(runs[0]) or not (run and _begins_with(run, first)):
                self._stackable = False
                return None
        columns = {name: list(chain.from_iterable(run[name] for run in runs)) for name in runs[0]}
        return _Run(_compacted(columns), len(indices))

    def _stacked(self, items: list[Any]) -> dict[str, Any] | None:
        """None unless the items are alike, and hold plain values and distinct tensors."""
        names, kinds = self._selected or (), set(map(type, items))
        if kinds == {tuple} and names and set(map(len, items)) == {len(names)}:
            cells = list(zip(*items, strict=True))
        elif kinds == {dict} and len(set(map(id, items))) == len(items):
            keys, *others = set(map(tuple, items))
            if others or not set(names := names or keys) <= set(keys):
                return None
            cells = [tuple(map(itemgetter(name), items)) for name in names]
        else:
            return None
        columns = dict(zip(names, map(_owned, cells), strict=True))
        return None if any(cells is None for cells in columns.values()) else columns

    def _row(self, item: Any) -> Row:
        for name in (self._selected or ()) if isinstance(item, Mapping) else ():
            if name not in item:
                raise _WrongItem(no_such_column(name, list(item)))
        try:
            return as_row(item, self._selected)
        except ArgumentError as error:
            raise _WrongItem(str(error)) from None


def _compacted(columns: Mapping[str, list[Any]]) -> dict[str, Column]:
    return {name: column.compact(cells) for name, cells in columns.items()}


def _begins_with(columns: Mapping[str, list[Any]], row: Row) -> bool:
    def value(cell: Any) -> object:
        return np.asarray(cell).tobytes() if isinstance(cell, np.ndarray | Number) else cell

    return all(value(cells[0]) == value(row.get(name)) for name, cells in columns.items())


def _owned(cells: Sequence[Any]) -> list[Any] | None:
    """What `as_row` would make of each cell."""
    kinds, torch = set(map(type, cells)), sys.modules.get("torch")
    if kinds <= PLAIN:
        return list(cells)
    if torch is None or kinds != {torch.Tensor} or len(set(map(attrgetter("dtype"), cells))) > 1:
        return None
    try:
        if len(set(map(torch.Tensor.data_ptr, cells))) < len(cells):
            return None
        array = torch.stack(cells).numpy()
    except (RuntimeError, TypeError):  # They differ in shape, or NumPy cannot hold them.
        return None
    if array.ndim > 1:
        return list(map(np.ndarray.copy, array))  # A view would keep the other rows alive.
    return list(array.tolist() if array.dtype in AS_IN_PYTHON else array)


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
