"""`Categories`: counts the values of a column, and then replaces each with an id."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.column import Column
from feedline.errors import check_int
from feedline.tabular.conversion import (
    Category,
    Vocabulary,
    as_categories,
    in_one_type,
    is_sequence,
    names_of,
)


class Categories:
    """Asks `Pipeline.fit` to give each distinct value of a column an id.

    Ids count from 0 in the sorted order of the values, as those of scikit-learn's `OrdinalEncoder`
    do. The id after the last is reserved for nulls, for values that `fit` did not see, and for rare
    values. A column of lists gives lists of ids. Fitting holds every distinct value in memory.

    Args:
        columns: The name of a column of strings or numbers, or several names.
        min_count: A value that occurs fewer times than this is rare, and gets the reserved id.
        max_values: Only this many of the most frequent values get an id of their own. None is no
            limit.

    Example:
        >>> import feedline as fl
        >>> encoder = fl.source([{"make": "Fiat"}, {"make": "Audi"}]).fit(fl.Categories("make"))
        >>> encoder({"make": ["Audi", "Fiat", "Kia", None]})["make"].tolist()
        [0, 1, 2, 2]
    """

    def __init__(
        self, columns: str | Iterable[str], *, min_count: int = 1, max_values: int | None = None
    ) -> None:
        self.columns = names_of("columns", columns)
        self.min_count = check_int("min_count", min_count, least=1)
        self.max_values = max_values
        if max_values is not None:
            check_int("max_values", max_values, least=1)


class ValueCounts:
    """Counts how often each value occurs in a column, over all blocks of a `fit`."""

    def __init__(self, name: str, categories: Categories) -> None:
        self._name, self._options = name, categories
        self._counts: Counter[Category] = Counter()
        self._kinds: set[type] = set()
        self._lists = False

    @staticmethod
    def prepare(name: str, values: Column) -> pa.Array:
        """Convert a block's column to what `add` takes. Workers do this part."""
        array = in_one_type(name, values, exact=True)
        if not is_sequence(array.type):
            return as_categories(name, array)
        return _relisted(array, as_categories(name, array.flatten()))

    def add(self, values: pa.Array) -> None:
        flat = values.flatten() if is_sequence(values.type) else values
        self._lists |= flat is not values
        counts = np.bincount(flat.indices.drop_null().to_numpy(), minlength=len(flat.dictionary))
        for value, count in zip(flat.dictionary.to_pylist(), counts.tolist(), strict=True):
            self._counts[value] += count
            self._kinds.add(type(value))

    def finish(self) -> "Numbering":
        counts, options = self._counts, self._options
        values = Vocabulary().unknown(self._name, counts)
        values = [value for value in values if counts[value] >= options.min_count]
        if options.max_values is not None:  # The sort is stable, so the smaller value wins a tie.
            values = sorted(sorted(values, key=lambda value: -counts[value])[: options.max_values])
        # Whether 1 came first as True, 1 or 1.0 depends on the rows that shared its block.
        widest = next((kind for kind in (float, int) if kind in self._kinds), None)
        values = [widest(v) if widest and widest(v) == v else v for v in values]
        return Numbering(values, self._lists)


@dataclass(frozen=True)
class Numbering:
    """The fitted rule: a value's id is its place in `values`, and any other gets `len(values)`."""

    values: list[Category]
    lists: bool

    def __post_init__(self) -> None:
        if not isinstance(self.values, list) or len(set(self.values)) < len(self.values):
            raise ValueError("the values are not a list of distinct categories")

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.values)

    def encode(self, name: str, values: Column) -> Column:
        array = in_one_type(name, values, exact=True)
        if self.lists and not array.is_null(nan_is_null=True).false_count:
            array = pa.nulls(len(array), pa.list_(pa.null()))
        flat = array.flatten() if is_sequence(array.type) else array
        ids = self._vocabulary.encode(name, as_categories(name, flat), len(self.values))
        return ids if flat is array else _relisted(array, pa.array(ids))


def _relisted(lists: pa.Array, flat: pa.Array) -> pa.Array:
    """Cut `flat` into lists as long as those of `lists`. A null list becomes an empty one."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), flat)
