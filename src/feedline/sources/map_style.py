"""Map-style datasets: anything with `__len__` and `__getitem__`."""

from collections.abc import Mapping
from typing import Any

from feedline.core import column
from feedline.core.block import Block, Columns, Row, columns_of
from feedline.core.errors import ArgumentError, no_such_column
from feedline.core.order import Indices, derive
from feedline.core.process import seed_global_generators
from feedline.core.transform import Chain, Known, Names, Outcome, Transform
from feedline.sources.indexed import Indexed
from feedline.sources.values import as_row

_INDEX = "\0index"
_ROW_BYTES = 64 << 10
"""It shapes the order, so it cannot be measured: an item may be cropped at random."""


class MapStyle(Indexed):
    """Its rows are indices. Fetching is their first transform, so it is deferred as any other."""

    data_lies = "behind code"

    def __init__(self, dataset: Any, selected: Known, known: Known = None) -> None:
        super().__init__(len(dataset), selected or known, _ROW_BYTES)
        self._get = _GetItem(dataset, selected)

    def fetch(self, index: Indices, wanted: Names) -> Columns:
        return {_INDEX: index}

    @property
    def pending(self) -> list[Chain]:
        return [(self._get,)]


class _GetItem(Transform):
    hidden = True

    def __init__(self, dataset: Any, selected: Known) -> None:
        self.name = f"source({type(dataset).__name__})"
        self._dataset, self._selected = dataset, selected

    def apply(self, block: Block) -> Outcome:
        seeds = block.origins.seeds(derive("source")).tolist()
        rows: list[Row] = []
        faults = []
        for index, seed in zip(column.cells(block.columns[_INDEX]), seeds, strict=True):
            seed_global_generators(seed)
            try:
                rows.append(self._row(self._dataset[index]))
            except ArgumentError as error:
                faults.append(self.fault(block, len(rows), str(error)))
                break
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                faults.append(self.fault(block, len(rows), reason, error))
                break
        return Outcome(Block(columns_of(rows), block.origins[: len(rows)]), None, faults)

    def _row(self, item: Any) -> Row:
        for name in (self._selected or ()) if isinstance(item, Mapping) else ():
            if name not in item:
                raise ArgumentError(no_such_column(name, list(item)))
        return as_row(item, self._selected)
