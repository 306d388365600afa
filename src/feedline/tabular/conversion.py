"""Converts any column to numbers or to categories, for encoders and for trees.

A cell's result never depends on the cells beside it. `Conversion` is the base of the transforms
that do this, and reports a cell that cannot be converted with its file and row.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from numbers import Real
from types import NoneType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from feedline.data import column
from feedline.data.block import Block, by_name
from feedline.data.column import Column
from feedline.data.inference import PANDAS_NULLS, REFUSALS, of_objects
from feedline.data.origin import Origins
from feedline.data.transform import Outcome, Transform
from feedline.errors import ArgumentError, DataError, no_such_column
from feedline.ops.map_batches import batch_columns
from feedline.order.indices import Indices
from feedline.sources.objects.frames import columns_of_arrays
from feedline.sources.objects.values import is_a

Category: TypeAlias = str | int | float | bool

_TYPES = {str: pa.large_string(), int: pa.int64(), float: pa.float64()}


class CellError(Exception):
    """A cell cannot be converted to what its column is used as. `row` is its place in the block."""

    def __init__(self, name: str, problem: str, row: int = 0) -> None:
        super().__init__(f"column {name!r} {problem}")
        self.row = row


@contextmanager
def as_data_error(operation: str) -> Iterator[None]:
    """Turn a `CellError` that no one row is to blame for into a `DataError`."""
    try:
        yield
    except CellError as error:
        raise DataError(f"{operation}: {error}.") from None


def names_of(argument: str, given: str | Iterable[str]) -> tuple[str, ...]:
    """Check an argument that is one column name or several, and return them as a tuple."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names: tuple[Any, ...] = tuple(given) if several else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"{argument} must be column names, but it is {given!r:.80}.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"{argument} names the column {twice[0]!r} twice.")
    return names


def checked_fill(fill: object) -> float | None:
    if fill is not None and not (isinstance(fill, Real) and math.isfinite(fill)):
        raise ArgumentError(f"fill must be a finite number or None, but it is {fill!r}.")
    return None if fill is None else float(fill)


def check_cells(name: str, wrong: NDArray[np.bool_], problem: str) -> None:
    """Raise a `CellError` for the first row that has a `wrong` cell."""
    if wrong.any():
        raise CellError(name, problem, int(wrong.reshape(len(wrong), -1).any(axis=1).argmax()))


def in_plain_type(values: Column) -> "pa.Array | list[Any]":
    """Convert to an Arrow array, unless the cells are objects of several classes."""
    if not isinstance(values, list):
        with suppress(*REFUSALS):
            return column.to_arrow(values)
        return column.cells(values)  # Complex numbers, say, which the caller refuses by row.
    kinds = set(map(type, values)) - {NoneType}
    if len(kinds) == 1 and (kind := _TYPES.get(kinds.pop())) is not None:
        with suppress(*REFUSALS):
            return pa.array(values, kind)
    return values


def plain_cell(cell: Any) -> Any:
    """Replace a NumPy scalar with Python's own, and any kind of missing value with None."""
    if isinstance(cell, np.generic | np.ndarray) and not cell.ndim and cell.dtype.kind not in "mM":
        cell = cell.item()
    if isinstance(cell, float | Decimal):
        return cell if cell == cell else None
    return None if type(cell).__name__ in PANDAS_NULLS else cell


def first_present(values: pa.Array) -> int:
    return int(values.is_valid().to_numpy(zero_copy_only=False).argmax())


def in_one_type(name: str, values: Column, *, exact: bool = False) -> pa.Array:
    """Convert to an Arrow array, or raise a `CellError` for the first cell that does not fit.

    True counts as 1 among numbers. Unless they must stay `exact`, numbers may become floats.
    """
    if not isinstance(values, list):
        return column.to_arrow(values)
    cells = column.absent_as_none(values)
    with suppress(*REFUSALS):
        return of_objects(cells, nan_is_null=True)
    cells = [_as_number(cell, exact) for cell in cells]
    with suppress(*REFUSALS):
        return of_objects(cells, nan_is_null=True)
    convert = _as_dictionary if exact else partial(of_objects, nan_is_null=True)
    with suppress(*REFUSALS):
        return convert(cells)
    fit, unfit = 0, len(cells)
    while unfit - fit > 1:  # Bisect for the first cell that makes the conversion fail.
        middle = (fit + unfit) // 2
        try:
            convert(cells[:middle])
            fit = middle
        except REFUSALS:
            unfit = middle
    problem = f"holds {values[fit]!r:.40}, which is not of one plain type with the values before it"
    raise CellError(name, f"{problem}. Convert the column with map", fit)


def _as_number(cell: Any, exact: bool) -> Any:
    if isinstance(cell, np.ndarray | np.number | np.bool_) and cell.dtype.kind in "biuf":
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        return [_as_number(item, exact) for item in cell]
    if isinstance(cell, bool):
        return int(cell)
    rounds = isinstance(cell, Decimal) or (type(cell) is int and cell.bit_length() <= 64)
    return float(cell) if rounds and not exact else cell


def _as_dictionary(cells: list[Any]) -> pa.Array:
    """Encode numbers that share no type, such as 2**53 + 1 and 0.5, as a dictionary of a union."""
    codes: dict[tuple[Any, int], int] = {}

    def code(cell: Any) -> Any:
        if isinstance(cell, list):
            return list(map(code, cell))
        if type(cell) not in (int, float) or cell != cell:
            return cell
        return codes.setdefault((cell, 0 if type(cell) is float else 1 + (cell < 0)), len(codes))

    array = of_objects(list(map(code, cells)), nan_is_null=True)
    if not codes:
        return array
    children = [
        pa.array([number if own == child else None for number, own in codes], kind)
        for child, kind in enumerate([pa.float64(), pa.uint64(), pa.int64()])
    ]
    numbers = pa.UnionArray.from_sparse(pa.array([own for _, own in codes], pa.int8()), children)
    if not is_sequence(array.type):
        return pa.DictionaryArray.from_arrays(array, numbers)
    flat = pa.DictionaryArray.from_arrays(array.values, numbers)
    return pa.ListArray.from_arrays(array.offsets, flat, mask=array.is_null())


def is_sequence(arrow_type: pa.DataType) -> bool:
    return column.is_list(arrow_type) or bool(pa.types.is_fixed_size_list(arrow_type))


def as_numbers(name: str, values: Column, dtype: DTypeLike) -> NDArray[Any]:
    """Convert to floats, with NaN for a missing value. Lists of one length give a second axis."""
    array = column.dense(values)
    if array is None:
        array = _floats_with_nan(name, in_one_type(name, values))
    if array.dtype.kind == "c":
        raise CellError(name, "holds complex numbers. Convert it with map_batches")
    with np.errstate(over="ignore"):
        array = array.astype(dtype, copy=False)
    problem = f"holds a number that is infinite as {array.dtype}. Replace it with map_batches"
    check_cells(name, np.isinf(array), problem)
    return array


def _floats_with_nan(name: str, array: pa.Array) -> NDArray[Any]:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = array.type
    if column.is_number(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        numbers: NDArray[Any] = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return numbers
    present = array.is_valid().to_numpy(zero_copy_only=False)
    first = int(present.argmax())
    if not is_sequence(kind):
        raise CellError(name, f"holds {kind}, not numbers. Convert it with map_batches", first)
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    width = int(lengths[first])
    check_cells(name, present & (lengths != width), f"holds lists of {width} and of other lengths")
    try:
        flat = _floats_with_nan(name, array.flatten())
    except CellError:
        raise CellError(name, f"holds {kind}, not numbers. Convert it with map", first) from None
    numbers = np.full((len(array), width, *flat.shape[1:]), np.nan)
    numbers[present] = flat.reshape(int(present.sum()), *numbers.shape[1:])
    return numbers


def as_categories(name: str, values: Column) -> pa.DictionaryArray:
    """Convert to a dictionary array that lists only the values that occur, in their order."""
    array = in_one_type(name, values, exact=True)
    kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    if pa.types.is_null(kind):
        return pa.nulls(len(array), pa.dictionary(pa.int32(), pa.large_string()))
    if not (column.is_text(kind) or column.is_number(kind) or pa.types.is_union(kind)):
        raise CellError(name, f"holds {kind}, not strings or numbers. Convert it with map_batches")
    if pa.types.is_dictionary(array.type):
        used = array.indices.dictionary_encode()
        distinct = array.dictionary.take(used.dictionary)
        if not distinct.null_count and not pa.types.is_floating(kind):
            return pa.DictionaryArray.from_arrays(used.indices, distinct)
        array = array.dictionary_decode()
    if pa.types.is_floating(kind):
        array = array.cast(pa.float64())
        array = pc.if_else(pc.is_nan(array), None, array)
    return array.dictionary_encode()


def per_row(categories: pa.DictionaryArray, codes: Sequence[int], missing: int) -> Indices:
    """Look up each row's code, given the code of each dictionary entry. A null gets `missing`."""
    table = np.array([*codes, missing], np.int64)
    rows: Indices = table[categories.indices.fill_null(len(codes)).to_numpy()]
    return rows


class Vocabulary:
    """A list of categories, in which each one's place is its code."""

    def __init__(self, values: Iterable[Category] = ()) -> None:
        self.values = list(values)
        self._codes = {value: code for code, value in enumerate(self.values)}

    def __len__(self) -> int:
        return len(self.values)

    def unknown(self, name: str, values: Iterable[Category]) -> list[Category]:
        """Sort those of `values` that have no code. A mix of strings and numbers is refused."""
        new = [value for value in values if value not in self._codes]
        examples = {isinstance(value, str): value for value in [*self.values[:1], *new]}
        if len(examples) > 1:
            raise CellError(
                name,
                f"holds strings in one place ({examples[True]!r:.40}) and numbers in another "
                f"({examples[False]!r}). Give it one type, as with read(types=...)",
            )
        return sorted(new)

    def encode(self, name: str, categories: pa.DictionaryArray, other: int) -> Indices:
        """Look up each row's code. A null, or a value that is not listed, gets `other`."""
        distinct = categories.dictionary.to_pylist()
        self.unknown(name, distinct[:1])  # A changed type would make every value look unseen.
        return per_row(categories, [self._codes.get(value, other) for value in distinct], other)


class Conversion(Transform):
    """A one-to-one transform that reports a `CellError` with the file and the row."""

    @abstractmethod
    def convert(self, block: Block) -> dict[str, Column]: ...

    def apply(self, block: Block) -> Outcome:
        try:
            return Outcome(Block(self.convert(block), block.origins))
        except CellError as error:
            return self.stop_at(block, error.row, str(error))

    def call(self, batch: Any) -> dict[str, Any]:
        """Convert a user's own batch. Columns that are not written come back untouched."""
        given = columns_in(batch)
        made = self.on_rows(given, slice(None)).only(self.writes).columns
        for name, values in made.items():
            given[name] = values.to_pylist() if isinstance(values, pa.Array) else values
        return {n: v for n, v in given.items() if n in made or n not in (self.writes or ())}

    def on_rows(self, given: Mapping[str, Any], rows: slice) -> Block:
        """Convert some rows of a user's own columns. The others are not copied."""
        start, stop, _ = rows.indices(self.count_rows(given))
        try:
            some = {n: _some_rows(given[n], rows) for n in self._needed_among(given)}
            data, _ = batch_columns(some)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"{self.name}: {error}.") from None
        outcome = self.apply(Block(data, Origins.of(0, "", np.arange(start, stop), 0)))
        for row_error in outcome.row_errors:
            raise DataError(f"{self.name}: row {start + row_error.row}: {row_error.reason}.")
        return outcome.block

    def count_rows(self, given: Mapping[str, Any]) -> int:
        """Count the rows of a user's own columns, and check that none that is needed is missing."""
        for name in sorted(set(self.reads or ()) - given.keys()):
            raise DataError(f"{self.name}: {no_such_column(name, list(map(str, given)))}")
        names = self._needed_among(given) or list(given)[:1]  # All that it reads may be optional.
        lengths = {name: _length(self.name, name, given[name]) for name in names}
        if len(set(lengths.values())) > 1:
            raise ArgumentError(f"{self.name}: the columns differ in length: {lengths}.")
        return max(lengths.values(), default=0)

    def _needed_among(self, given: Iterable[str]) -> list[str]:
        needed = self.needs(self.writes) or ()
        return [name for name in given if name in needed]


def columns_in(batch: Any) -> dict[str, Any]:
    """Take a dict, a data frame or an Arrow table apart into columns, without converting them."""
    if isinstance(batch, pa.Table | pa.RecordBatch):
        return by_name(batch)
    if is_a(batch, "polars", "DataFrame"):
        return dict(batch.to_dict())
    if not hasattr(batch, "keys"):
        raise ArgumentError(
            f"A batch must be a dict of columns or a table, but it is {batch!r:.60}."
        )
    return dict(batch)


def _length(operation: str, name: str, values: Any) -> int:
    if not isinstance(values, str | bytes | Mapping):
        with suppress(TypeError):
            return len(values)
    raise ArgumentError(
        f"{operation}: column {name!r} must have a value for each row, but is {values!r:.60}."
    )


def _some_rows(values: Any, rows: slice) -> Any:
    if rows != slice(None):
        values = values.iloc[rows] if hasattr(values, "iloc") else values[rows]
    # By way of NumPy, integers beside a null would become floats, and a mask would be lost.
    series = is_a(values, "pandas", "Series", "Index") or is_a(values, "polars", "Series")
    if series or isinstance(values, np.ma.MaskedArray):
        return columns_of_arrays({"": values})[""]
    return values
