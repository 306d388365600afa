"""A block: named columns of equal length, and the origin of each row."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any, Generic, TypeAlias, TypeVar

import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.column import ABSENT, Column
from feedline.data.origin import Origins
from feedline.order.indices import Indices

Row: TypeAlias = dict[str, Any]
Columns: TypeAlias = "pa.RecordBatch | dict[str, Column]"
T = TypeVar("T")


class CachedProperty(Generic[T]):
    """`cached_property` without the lock, which in Python 3.11 all instances of a class share."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._make.__name__] = self._make(instance)
        return value


class Block:
    """Rows in columnar form. A block is never changed once it is made.

    Columns that arrive as a record batch stay in it, so that moving the rows of a wide table is
    one call into Arrow and not one a column.
    """

    def __init__(self, data: Columns, origins: Origins) -> None:
        self._data = data
        self.origins = origins

    def __len__(self) -> int:
        return len(self.origins)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self._data, self.origins)

    @CachedProperty
    def columns(self) -> Mapping[str, Column]:
        return by_name(self._data)

    @property
    def width(self) -> int:
        return len(self._data) if isinstance(self._data, dict) else int(self._data.num_columns)

    @property
    def layout(self) -> object:
        """Equal for blocks that can be joined without changing a value or its type."""
        if isinstance(self._data, dict):
            return [(name, column.kind(values)) for name, values in self._data.items()]
        return (self._data.schema,)

    @CachedProperty
    def nbytes(self) -> int:
        size: int = self.origins.words.nbytes
        if isinstance(self._data, dict):
            return size + sum(map(column.nbytes, self._data.values()))
        return size + int(self._data.nbytes)

    def as_new_arrays(self) -> dict[str, NDArray[Any]] | None:
        """A copy of all columns as numbers, if the block has a quick way to make one."""
        return None

    def with_objects(self, change: Callable[[list[Any]], Column]) -> tuple["Block", list[str]]:
        """With `change` applied to each column of Python objects; and the names of those."""
        data = self.__dict__.get("_data")  # A subclass may make it on demand.
        columns = data if isinstance(data, dict) else {}
        changed = {name: change(v) for name, v in columns.items() if isinstance(v, list)}
        return Block(columns | changed, self.origins) if changed else self, list(changed)

    def take(self, index: Indices) -> "Block":
        if isinstance(self._data, dict):
            data = {name: column.take(values, index) for name, values in self._data.items()}
        elif self._data.num_columns:
            data = column.arrow_take(self._data, index)
        else:
            data = {}
        return Block(data, self.origins[index])

    def slice(self, start: int, stop: int) -> "Block":
        if stop - start == len(self):
            return self
        if isinstance(self._data, dict):
            data = {name: values[start:stop] for name, values in self._data.items()}
        else:
            data = self._data.slice(start, stop - start)
        return Block(data, self.origins[start:stop])

    def only(self, names: Collection[str] | None) -> "Block":
        """Without the columns that are not in `names`. None keeps all."""
        if names is None or all(name in names for name in self.columns):
            return self
        kept = [name for name in self.columns if name in names]
        if isinstance(self._data, dict) or not kept:
            return Block({name: self.columns[name] for name in kept}, self.origins)
        return Block(self._data.select(kept), self.origins)

    def select(self, names: Sequence[str]) -> "Block":
        """Exactly the columns `names`, with None where a row lacks one."""
        if not isinstance(self._data, dict) and all(name in self.columns for name in names):
            return Block(self._data.select(list(names)), self.origins)
        data = {name: self.columns.get(name, [None] * len(self)) for name in names}
        for name, values in data.items():
            if isinstance(values, list):
                data[name] = [None if cell is ABSENT else cell for cell in values]
        return Block(data, self.origins)

    def first_without(self, name: str) -> int | None:
        """The first row that lacks the column, if any does."""
        values = self.columns.get(name, [ABSENT])
        if not isinstance(values, list):
            return None
        return next((row for row, cell in enumerate(values) if cell is ABSENT), None)

    def present(self) -> dict[str, Column]:
        """The columns that at least one row has."""
        return {
            name: values
            for name, values in self.columns.items()
            if not isinstance(values, list) or any(cell is not ABSENT for cell in values)
        }

    def rows(self) -> list[Row]:
        """A new dict for each row."""
        rows: list[Row] = [{} for _ in range(len(self))]
        for name, values in self.columns.items():
            for row, cell in zip(rows, column.cells(values, name), strict=True):
                if cell is not ABSENT:
                    row[name] = cell
        return rows

    @staticmethod
    def concat(blocks: Sequence["Block"]) -> "Block":
        """Join blocks by column name. A block that lacks a column has absent cells there."""
        return blocks[0] if len(blocks) == 1 else blocks[0]._joined(blocks)

    def _joined(self, blocks: Sequence["Block"]) -> "Block":
        origins = Origins.concat([block.origins for block in blocks])
        if not isinstance(self._data, dict) and all(b.layout == self.layout for b in blocks):
            return Block(pa.concat_batches([block._data for block in blocks]), origins)
        data = {
            name: column.concat(
                [b.columns[name] if name in b.columns else [ABSENT] * len(b) for b in blocks]
            )
            for name in dict.fromkeys(chain.from_iterable(block.columns for block in blocks))
        }
        return Block(data, origins)


def by_name(data: "Columns | pa.Table") -> dict[str, Any]:
    if isinstance(data, dict):
        return data
    return dict(zip(data.schema.names, data.columns, strict=True))


def columns_of(
    rows: Sequence[Mapping[str, Any]], projection: Collection[str] | None = None
) -> dict[str, Column]:
    """Turn rows into columns, all or the projected ones, keeping every value as it is."""
    names = [
        n for n in dict.fromkeys(chain.from_iterable(rows)) if projection is None or n in projection
    ]
    return {name: column.compact([row.get(name, ABSENT) for row in rows]) for name in names}
