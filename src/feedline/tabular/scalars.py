"""Columns of single values, where each cell keeps its own value whatever lies beside it."""

import math
import numbers
from contextlib import suppress
from decimal import Decimal
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.column import Column
from feedline.data.inference import PANDAS_NULLS, REFUSALS
from feedline.errors import ArgumentError
from feedline.tabular.conversion import CellError, check_cells

_TYPES = {str: pa.large_string(), int: pa.int64(), float: pa.float64()}
_INFINITE = "holds a number that is infinite. Replace it with map_batches"


def checked_fill(fill: object) -> float | None:
    if fill is not None and not (isinstance(fill, numbers.Real) and math.isfinite(fill)):
        raise ArgumentError(f"fill must be a finite number or None, but it is {fill!r}.")
    return None if fill is None else float(fill)


def in_plain_type(values: Column) -> "pa.Array | list[Any]":
    """As an Arrow array, unless the cells are objects of several classes."""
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
    """Python's own scalar for NumPy's, and None for every spelling of a missing value."""
    if isinstance(cell, np.generic | np.ndarray) and not cell.ndim and cell.dtype.kind not in "mM":
        cell = cell.item()
    if isinstance(cell, float | Decimal):
        return cell if cell == cell else None
    return None if type(cell).__name__ in PANDAS_NULLS else cell


def first_present(values: pa.Array) -> int:
    return int(values.is_valid().to_numpy(zero_copy_only=False).argmax())


def single_numbers(
    name: str, values: Column, step: str, *, keep_decimals: bool = False
) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """Finite numbers, with 0 for a missing one; and which are missing, if any is.

    Those that share no type are Python's objects. Decimals become floats, unless they are kept.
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
