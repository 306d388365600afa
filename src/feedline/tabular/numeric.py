"""The arithmetic of `Log1p` and `Stack`, which take one number from each row of a column."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.column import Column
from feedline.data.stacked import side_by_side
from feedline.errors import ArgumentError, check_choice
from feedline.tabular.conversion import (
    CellError,
    check_cells,
    checked_fill,
    first_present,
    in_plain_type,
    names_of,
    plain_cell,
)

_INFINITE = "holds a number that is infinite. Replace it with map_batches"


@dataclass(frozen=True)
class Logarithm:
    """The rule of `Log1p`: `log(1 + value)`, worked out in 64 bits."""

    negative: str
    fill: float | None
    dtype: str

    def __post_init__(self) -> None:
        check_choice("negative", self.negative, ("raise", "zero", "signed"))
        check_choice("dtype", self.dtype, ("float32", "float64"))
        _check_fill(self.fill, self.dtype)

    def encode(self, name: str, values: Column) -> Column:
        numbers, missing = _single_numbers(name, values, "Log1p")
        given = numbers.astype(np.float64)
        if self.negative == "raise" and (below := given < 0).any():
            row = int(below.argmax())
            remedy = 'Pass negative="zero" or negative="signed" to Log1p'
            raise CellError(name, f"holds {numbers[row]}, which is negative. {remedy}", row)
        if self.negative == "signed":
            logs = np.copysign(np.log1p(np.abs(given)), given)
        else:
            logs = np.log1p(np.maximum(given, 0, out=given), out=given)
        logs += 0.0  # Makes 0.0 of -0.0, for which `maximum` may give either.
        result: NDArray[Any] = logs.astype(self.dtype, copy=False)
        if missing is not None:
            np.putmask(result, missing, np.nan if self.fill is None else self.fill)
        return result


@dataclass(frozen=True)
class Stacking:
    """The step of `Stack`: the `columns` side by side as a matrix. No integer is rounded."""

    columns: tuple[str, ...]
    into: str
    dtype: str
    fill: float | None

    def __post_init__(self) -> None:
        if not names_of("columns", self.columns):
            raise ValueError("there is no column to stack")
        if not isinstance(self.into, str):
            raise ArgumentError(f"into must be a column name, but it is {self.into!r:.60}.")
        check_choice("dtype", self.dtype, ("float32", "float64", "int32", "int64"))
        _check_fill(self.fill, self.dtype)

    def stack(self, given: Mapping[str, Column]) -> NDArray[Any]:
        columns = [self._converted(name, given[name]) for name in self.columns]
        side_by_side(columns, matrix := np.empty((len(columns[0]), len(columns)), self.dtype))
        return matrix

    def _converted(self, name: str, values: Column) -> NDArray[Any]:
        whole = self.dtype.startswith("int")
        numbers, missing = _single_numbers(name, values, "Stack", keep_decimals=whole)
        if not len(numbers):
            return np.empty(0, self.dtype)
        if numbers.dtype != self.dtype:
            numbers = (_as_integers if whole else _as_floats)(name, numbers, self.dtype)
        if missing is None:
            return numbers
        if whole and self.fill is None:
            problem = f"is null or NaN here, which {self.dtype} cannot hold. Pass fill to Stack"
            raise CellError(name, problem, int(missing.argmax()))
        fill = np.array(np.nan if self.fill is None else self.fill, self.dtype)
        return np.where(missing, fill, numbers)


def _check_fill(fill: Any, dtype: str) -> None:
    if checked_fill(fill) is None:
        return
    if dtype.startswith("int"):
        fits = fill == int(fill) and np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
    else:
        fits = abs(fill) <= float(np.finfo(dtype).max)
    if not fits:
        raise ArgumentError(f"fill must be a number that {dtype} holds, but it is {fill!r}.")


def _as_integers(name: str, numbers: NDArray[Any], dtype: str) -> NDArray[Any]:
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if numbers.dtype.kind == "f":
        wide = numbers.astype(np.float64)
        fits = bool(((wide == np.floor(wide)) & (wide >= low) & (wide < high + 1.0)).all())
    else:
        fits = numbers.dtype != object and low <= int(numbers.min()) and int(numbers.max()) <= high
    for row, cell in enumerate(() if fits else numbers.tolist()):
        if cell != int(cell) or not low <= cell <= high:
            remedy = "Give Stack another dtype, or for ids put Hash before it"
            raise CellError(name, f"holds {cell}, which {dtype} cannot hold. {remedy}", row)
    return numbers.astype(dtype)


def _as_floats(name: str, numbers: NDArray[Any], dtype: str) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        floats = numbers.astype(dtype)
    problem = f'holds a number that is infinite as {dtype}. Pass dtype="float64" to Stack'
    check_cells(name, np.isinf(floats), problem)
    if numbers.dtype.kind != "f":
        large = np.flatnonzero(np.abs(floats) >= 2.0 ** (np.finfo(dtype).nmant + 1))
        pairs = zip(large.tolist(), numbers[large].tolist(), floats[large].tolist(), strict=True)
        for row, cell, rounded in pairs:
            if isinstance(cell, int) and cell != rounded:
                remedy = "Give Stack a dtype that holds it, or put Log1p or Scale before it"
                raise CellError(name, f"holds {cell}, which {dtype} would round. {remedy}", row)
    return floats


def _single_numbers(
    name: str, values: Column, step: str, *, keep_decimals: bool = False
) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """Return finite numbers, with 0 for a missing one, and a mask of the missing ones or None.

    Numbers that share no type stay Python's objects. Decimals become floats, unless they are kept.
    """
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        return _finite(name, values)
    values = in_plain_type(values)
    if isinstance(values, list):
        return _of_objects(name, values, step, keep_decimals)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.null_count == len(values):
        return np.zeros(len(values)), np.ones(len(values), bool)
    if pa.types.is_decimal(values.type):
        if keep_decimals:
            return _of_objects(name, values.to_pylist(), step, keep_decimals)
        values = values.cast(pa.string()).cast(pa.float64())  # Rounds as Python does.
    if not column.is_number(values.type):
        raise _not_a_number(name, values.type, step, first_present(values))
    if not values.null_count or pa.types.is_floating(values.type):
        return _finite(name, values.to_numpy(zero_copy_only=False))
    zero = False if pa.types.is_boolean(values.type) else 0
    filled, missing = values.fill_null(zero), values.is_null()
    return filled.to_numpy(zero_copy_only=False), missing.to_numpy(zero_copy_only=False)


def _finite(name: str, array: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array, None
    check_cells(name, np.isinf(array), _INFINITE)
    missing = np.isnan(array)
    return np.where(missing, array.dtype.type(0), array), missing


def _of_objects(
    name: str, cells: list[Any], step: str, keep_decimals: bool
) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    array, missing = np.zeros(len(cells), object), np.zeros(len(cells), bool)
    for row, cell in enumerate(map(plain_cell, cells)):
        if cell is None:
            missing[row] = True
        elif not isinstance(cell, int | float | Decimal):
            raise _not_a_number(name, f"{cell!r:.40}", step, row)
        elif math.isinf(Decimal(cell)):  # As a float, an integer of 400 digits is.
            raise CellError(name, _INFINITE, row)
        else:
            array[row] = float(cell) if isinstance(cell, Decimal) and not keep_decimals else cell
    return array, missing if missing.any() else None


def _not_a_number(name: str, what: object, step: str, row: int) -> CellError:
    remedy = "Convert it with map_batches, or if it comes from Stack, put that last"
    return CellError(name, f"holds {what}, but {step} takes one number a row. {remedy}", row)
