"""A block as it waits for XGBoost's passes."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.data.stacked import side_by_side


class Prepared(NamedTuple):
    """Columns that have been through `Prepare`, without their origins.

    Features that are single numbers may lie side by side in `table`. If those turn out to be all
    the features, XGBoost reads it as it is, and no pass copies a value.
    """

    rows: int
    rest: Mapping[str, Any]
    names: tuple[str, ...] = ()
    table: Any = None

    @classmethod
    def packed(cls, rows: int, columns: Mapping[str, Any], others: Collection[str]) -> "Prepared":
        numbers = {
            name: values
            for name, values in columns.items()
            if name not in others and isinstance(values, np.ndarray) and values.ndim == 1
        }
        if not numbers:
            return cls(rows, columns)
        rest = {name: values for name, values in columns.items() if name not in numbers}
        # Row by row, which XGBoost bins about 15% faster than column by column.
        side_by_side(list(numbers.values()), table := np.empty((rows, len(numbers)), np.float32))
        return cls(rows, rest, tuple(numbers), table)

    def slice(self, start: int, stop: int) -> "Prepared":
        rest = {name: values[start:stop] for name, values in self.rest.items()}
        return Prepared(
            stop - start, rest, self.names, self.table[start:stop] if self.names else None
        )
