"""A block: named columns of equal length, and the origin of each row."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat, starmap
from typing import Any, Generic, TypeAlias, TypeVar

import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column, old_arrow
from feedline.data.column import ABSENT, Column
from feedline.data.origin import Origins
from feedline.order.indices import Indices, inverse

Row: TypeAlias = dict[str, Any]
Columns: TypeAlias = "pa.RecordBatch | dict[str, Column]"
T = TypeVar("T")

SPARSE = "\0sparse"
"""The name of a hidden column, for blocks whose rows differ in their keys.

It holds a dict for each row, with the keys that are not columns of their own. So a block is never
larger than its rows, and each row keeps the order of its keys. A column that is added later takes
the place of such a key.
"""
_SLICE_ROWS = 64


class CachedProperty(Generic[T]):
    """`functools.cached_property` without its lock, which in Python 3.11 all instances share."""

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
    def names(self) -> list[str]:
        return names_in(self._data)

    @property
    def _sparse(self) -> list[Row]:
        return _sparse_of(self.__dict__.get("_data"))  # A subclass may make `_data` on demand.

    @property
    def uniform(self) -> bool:
        """Whether every row has every column."""
        data = self.__dict__.get("_data")
        return not self._sparse and not (
            isinstance(data, dict) and any(map(_has_absent, data.values()))
        )

    @property
    def width(self) -> int:
        """The number of columns, as a measure of what it costs to take rows from the block."""
        return len(self._data) if isinstance(self._data, dict) else int(self._data.num_columns)

    @CachedProperty
    def layout(self) -> object:
        """A value that is equal for blocks that can be joined without changing a cell or a type."""
        if isinstance(self._data, dict):
            return [(name, column.kind(values)) for name, values in self._data.items()]
        return (self._data.schema,)

    @CachedProperty
    def nbytes(self) -> int:
        size: int = self.origins.words.nbytes
        if isinstance(self._data, dict):
            return size + sum(map(column.nbytes, self._data.values()))
        return size + old_arrow.nbytes(self._data)

    def as_new_arrays(self) -> dict[str, NDArray[Any]] | None:
        """A copy of all columns as numbers, if the block has a quick way to make one."""
        return None

    def with_objects(self, change: Callable[[list[Any]], Column]) -> tuple["Block", list[str]]:
        """The block with `change` applied to each column of Python objects, and their names."""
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

    def narrow_slices(self) -> Iterator[tuple[int, "Block"]]:
        """The block in slices, each with its first row's number.

        If rows have many different keys, slices are short, so that making a column of every key
        does not give mostly absent cells. Otherwise the one slice is the whole block.
        """
        keys = list(chain.from_iterable(self._sparse))
        wide = len(set(keys)) * len(self) > _SLICE_ROWS * (len(keys) + len(self))
        size = _SLICE_ROWS if wide else max(1, len(self))
        for start in range(0, len(self), size):
            yield start, self.slice(start, min(start + size, len(self)))

    def get(self, name: str) -> Column:
        """One column, with absent cells where rows lack it."""
        return column_in(self._data if self._sparse else self.columns, name, len(self))

    def get_with_nulls(self, name: str) -> Column:
        """One column, with None where rows lack it."""
        return self.select([name]).columns[name]

    def only(self, names: Collection[str] | None) -> "Block":
        """The block without the columns that are not in `names`. None keeps all."""
        if names is None:
            return self
        if sparse := self._sparse:
            data = {n: values for n, values in self._data.items() if n in names or n == SPARSE}
            data[SPARSE] = [{n: cell for n, cell in row.items() if n in names} for row in sparse]
            if not any(data[SPARSE]):
                del data[SPARSE]
            return Block(data, self.origins)
        kept = [name for name in self.columns if name in names]
        if len(kept) == len(self.columns):
            return self
        if isinstance(self._data, dict) or not kept:
            return Block({name: self.columns[name] for name in kept}, self.origins)
        return Block(self._data.select(kept), self.origins)

    def select(self, names: Sequence[str]) -> "Block":
        """Exactly the columns `names`, with None where a row lacks one."""
        if not isinstance(self._data, dict) and all(name in self.columns for name in names):
            return Block(self._data.select(list(names)), self.origins)
        data = {name: self.get(name) for name in names}
        for name, values in data.items():
            if isinstance(values, list):
                data[name] = column.absent_as_none(values)
        return Block(data, self.origins)

    def columns_with(self, new: Mapping[str, Column]) -> dict[str, Column]:
        """The data for a block in which `new` columns are added, or replace those of their name."""
        return {**(self._data if self._sparse else self.columns), **new}

    def renamed(self, names: Mapping[str, str | None]) -> "Block":
        """The block with new names for some columns. A new name of None drops the column."""

        def rename(cells: Mapping[str, T]) -> dict[str, T]:
            return {new: v for old, v in cells.items() if (new := names.get(old, old)) is not None}

        if not self._sparse:
            return Block(rename(self.columns), self.origins)
        return Block(rename(self._data) | {SPARSE: list(map(rename, self._sparse))}, self.origins)

    def first_without(self, name: str) -> int | None:
        """The first row that lacks the column, if any does."""
        values = self.get(name)
        if not isinstance(values, list):
            return None
        return next((row for row, cell in enumerate(values) if cell is ABSENT), None)

    def row_keys(self) -> list[tuple[str, ...]]:
        """Each row's keys, in its own order."""
        if self.uniform:
            return [tuple(self.columns)] * len(self)

        def keys(name: str, values: Column) -> Iterable[tuple[str, ...]]:
            if name == SPARSE:
                return map(tuple, values)
            if _has_absent(values):
                return [() if cell is ABSENT else (name,) for cell in values]
            return repeat((name,), len(self))

        each = list(zip(*starmap(keys, self._data.items()), strict=True))
        joined = {parts: tuple(dict.fromkeys(chain.from_iterable(parts))) for parts in set(each)}
        return list(map(joined.__getitem__, each))

    def present(self) -> dict[str, Column]:
        """The columns that at least one row has, in the order in which the rows first name them."""
        if self._sparse:
            names = list(chain.from_iterable(dict.fromkeys(self.row_keys())))
        else:
            first = {name: _first_filled(values) for name, values in self.columns.items()}
            names = sorted((name for name in first if first[name] >= 0), key=first.__getitem__)
        return {name: self.columns[name] for name in names}

    def rows(self) -> list[Row]:
        """A new dict for each row."""
        rows: list[Row] = [{} for _ in range(len(self))]
        for name, values in (self._data if self._sparse else self.columns).items():
            if name == SPARSE:
                for row, others in zip(rows, values, strict=True):
                    row.update(others)
                continue
            for row, cell in zip(rows, column.cells(values, name), strict=True):
                if cell is not ABSENT:
                    row[name] = cell
        return rows

    @staticmethod
    def concat(blocks: Sequence["Block"]) -> "Block":
        """Join blocks by column name. A block that lacks a column has absent cells there."""
        return blocks[0] if len(blocks) == 1 else blocks[0]._joined(blocks)

    @staticmethod
    def merge(blocks: list["Block"], places: Indices) -> "Block":
        """`concat`, with row `i` moved to `places[i]`. It empties `blocks`, to free them early."""
        return type(blocks[0])._merged(blocks, places)

    @classmethod
    def _merged(cls, blocks: list["Block"], places: Indices) -> "Block":
        joined = Block.concat(blocks)
        blocks.clear()
        return joined.take(inverse(places))

    def _joined(self, blocks: Sequence["Block"]) -> "Block":
        origins = Origins.concat([block.origins for block in blocks])
        if not isinstance(self._data, dict) and all(b.layout == self.layout for b in blocks):
            return Block(column.arrow_concat([block._data for block in blocks]), origins)
        each = [block._data for block in blocks]
        if not (alike := all(b._sparse and list(b._data) == list(self._data) for b in blocks)):
            each = [block.columns for block in blocks]
        data = {
            name: column.concat(
                [column_in(own, name, len(b)) for own, b in zip(each, blocks, strict=True)]
            )
            for name in merged_order(each)
        }
        if not alike and any(
            b._sparse or [name for name in data if name in b.columns] != list(b.columns)
            for b in blocks
        ):
            data = with_row_keys(data, [keys for block in blocks for keys in block.row_keys()])
        return Block(data, origins)


def merged_order(orders: Iterable[Iterable[str]]) -> list[str]:
    """The names of several lists in one order. A new name goes before its successor in its list."""
    merged: list[str] = []
    for order in dict.fromkeys(map(tuple, orders)):
        seen, new = set(merged), []
        for name in order:
            if name not in seen:
                new.append(name)
            elif new:
                at = merged.index(name)
                merged[at:at], new = new, []
        merged += new
    return merged


def with_row_keys(data: Mapping[str, Column], keys: Sequence[tuple[str, ...]]) -> dict[str, Column]:
    """The columns, with a record of the keys that each row has, and of their order."""
    places = {each: dict.fromkeys(each) for each in set(keys)}
    return {SPARSE: list(map(places.__getitem__, keys)), **data}


def _first_filled(values: Column) -> int:
    """The first row whose cell is not absent, or -1."""
    cells = values if isinstance(values, list) else [None]
    return next((row for row, cell in enumerate(cells) if cell is not ABSENT), -1)


def _has_absent(values: Column) -> bool:
    return isinstance(values, list) and type(ABSENT) in map(type, values)


def _sparse_of(data: object) -> list[Row]:
    sparse = data.get(SPARSE) if isinstance(data, dict) else None
    return sparse if isinstance(sparse, list) else []  # A spill file holds it pickled.


def column_in(data: Mapping[str, Column], name: str, rows: int) -> Column:
    """One column of a block's data, with absent cells where rows lack it."""
    if name in data:
        return data[name]
    sparse = _sparse_of(data)
    return column.compact([row.get(name, ABSENT) for row in sparse]) if sparse else [ABSENT] * rows


def by_name(data: "Columns | pa.Table") -> dict[str, Any]:
    """All columns, with absent cells where rows lack one."""
    if not isinstance(data, dict):
        return dict(zip(data.schema.names, data.columns, strict=True))
    if not (sparse := _sparse_of(data)):
        return data
    return {name: column_in(data, name, len(sparse)) for name in names_in(data)}


def names_in(data: Columns) -> list[str]:
    if not isinstance(data, dict):
        return list(data.schema.names)
    names = (chain.from_iterable(data[n]) if n == SPARSE else [n] for n in data)
    return list(dict.fromkeys(chain.from_iterable(names)))


def filled_cells(data: Columns) -> dict[str, Column]:
    """The columns, in which a sparse one has only the cells of the rows that have it."""
    others = defaultdict(list)
    for name, cell in chain.from_iterable(map(dict.items, _sparse_of(data))):
        others[name].append(cell)
    return {**others, **{n: v for n, v in data.items() if n != SPARSE}} if others else by_name(data)


def columns_of(
    rows: Sequence[Mapping[str, Any]], projection: Collection[str] | None = None
) -> dict[str, Column]:
    """Turn rows into columns, all or the projected ones, keeping every value as it is."""
    keys = set(map(tuple, rows))
    if projection is not None:
        keys = {tuple(name for name in names if name in projection) for names in keys}
    shared = min(keys, key=len, default=())
    for names in keys:
        while names[: len(shared)] != shared:
            shared = shared[:-1]
    data = {name: column.compact([row[name] for row in rows]) for name in shared}
    if len(keys) > 1:
        others = {name for names in keys for name in names[len(shared) :]}
        data[SPARSE] = [{n: cell for n, cell in row.items() if n in others} for row in rows]
    return data
