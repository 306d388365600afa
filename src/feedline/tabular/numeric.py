"""The arithmetic of `Log1p` and `Stack`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.column import Column
from feedline.data.stacked import side_by_side
from feedline.errors import ArgumentError, check_choice
from feedline.tabular.conversion import CellError, check_cells, names_of
from feedline.tabular.scalars import checked_fill, single_numbers


@dataclass(frozen=True)
class Logarithm:
    """Gives `log(1 + value)`, worked out in 64 bits."""

    negative: str
    fill: float | None
    dtype: str

    def __post_init__(self) -> None:
        check_choice("negative", self.negative, ("raise", "zero", "signed"))
        check_choice("dtype", self.dtype, ("float32", "float64"))
        _check_fill(self.fill, self.dtype)

    def encode(self, name: str, values: Column) -> Column:
        numbers, missing = single_numbers(name, values, "Log1p")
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
    """Gives one row of numbers for each row of `columns`. No integer is rounded."""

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
        numbers, missing = single_numbers(name, values, "Stack", keep_decimals=whole)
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
