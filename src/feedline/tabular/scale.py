"""`Scale`: learns the range of a column of numbers, and then shifts and divides them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.data.column import Column, is_list
from feedline.errors import check_choice
from feedline.tabular.conversion import CellError, as_numbers, checked_fill, names_of

_RUN_VALUES = 1 << 14
_EPSILON = np.finfo(np.float64).eps


class Scale:
    """Asks `Pipeline.fit` to learn how to scale columns of numbers.

    Each value becomes `(value - center) / spread`, and `Encoder.scales` has those two numbers.
    Missing values, null or NaN, do not enter the statistics. A column of lists that have one length
    is scaled position by position. What is learned is the same to the last bit under any executor
    and any number of workers.

    Args:
        columns: The name of a column, or several names.
        method: `"standard"` gives mean 0 and variance 1, as scikit-learn's `StandardScaler` does.
            `"minmax"` gives the range 0 to 1, as its `MinMaxScaler` does.
        fill: The number that a missing value comes out as. None stands for NaN.
        dtype: The type of the result, `"float32"` or `"float64"`.

    Example:
        >>> import feedline as fl
        >>> cars = fl.source([{"age": 2}, {"age": 6}, {"age": None}])
        >>> encoder = cars.fit(fl.Scale("age", fill=0))
        >>> [row["age"] for row in cars.map_batches(encoder).rows()]
        [-1.0, 1.0, 0.0]
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        *,
        method: Literal["standard", "minmax"] = "standard",
        fill: float | None = None,
        dtype: Literal["float32", "float64"] = "float32",
    ) -> None:
        check_choice("method", method, ("standard", "minmax"))
        check_choice("dtype", dtype, ("float32", "float64"))
        self.columns = names_of("columns", columns)
        self.method, self.dtype = method, dtype
        self.fill = checked_fill(fill)


class Moments:
    """The count, mean, variance and range of a column, over all blocks of a `fit`.

    Sums go over runs of a fixed number of rows, so that not even the last bit of the result depends
    on where blocks were cut.
    """

    def __init__(self, name: str, scale: Scale) -> None:
        self._name, self._scale = name, scale
        self._shape: tuple[int, ...] | None = None
        self._held: list[NDArray[np.float64]] = []
        self._held_values = 0
        self._count: Any = 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0
        self._low: Any = np.nan
        self._high: Any = np.nan

    @staticmethod
    def prepare(name: str, values: Column) -> NDArray[np.float64]:
        """Convert a block's column to what `add` takes. Workers do this part."""
        return _numbers(name, values)

    def add(self, values: NDArray[np.float64]) -> None:
        values = values[~np.isnan(values).all(axis=tuple(range(1, values.ndim)))]
        if not len(values):
            return
        self._shape = values.shape[1:] if self._shape is None else self._shape
        _check_shape(self._name, values, self._shape)
        self._held.append(values)
        self._held_values += values.size
        if self._held_values >= _RUN_VALUES:
            held, run = np.concatenate(self._held), -(-_RUN_VALUES // values[0].size)
            whole = len(held) // run * run
            for start in range(0, whole, run):
                self._merge(held[start : start + run])
            self._held, self._held_values = [held[whole:].copy()], held[whole:].size

    def _merge(self, run: NDArray[np.float64]) -> None:
        """Add a run by Chan's update, which stays precise when the mean dwarfs the spread."""
        count = (~np.isnan(run)).sum(axis=0)
        mean = np.nansum(run, axis=0) / np.maximum(count, 1)
        gap, part = mean - self._mean, count / np.maximum(self._count + count, 1)
        self._squares += np.nansum((run - mean) ** 2, axis=0) + gap**2 * self._count * part
        self._mean += gap * part
        self._count += count
        self._low = np.fmin(self._low, np.fmin.reduce(run, axis=0))
        self._high = np.fmax(self._high, np.fmax.reduce(run, axis=0))

    def finish(self) -> "Scaling":
        if self._held_values:
            self._merge(np.concatenate(self._held))
        if not np.all(self._count):
            raise CellError(self._name, "has no number to learn from. Leave it out of Scale")
        # As in scikit-learn, a column that is constant except for rounding is not divided.
        if self._scale.method == "standard":
            variance, noise = self._squares / self._count, self._count * _EPSILON
            center, spread = self._mean, np.sqrt(variance)
            constant = variance <= noise * variance + (noise * center) ** 2
        else:
            center, spread = self._low, self._high - self._low
            constant = spread < 10 * _EPSILON
        spread = np.where(constant, 1.0, spread)
        return Scaling(center.tolist(), spread.tolist(), self._scale.fill, self._scale.dtype)


@dataclass(frozen=True)
class Scaling:
    """The fitted rule: `(value - center) / spread`. For a column of lists, both are lists."""

    center: Any
    spread: Any
    fill: float | None
    dtype: str

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, ("float32", "float64"))
        if np.array(self.center, float).shape != np.array(self.spread, float).shape:
            raise ValueError("center and spread differ in shape")

    def encode(self, name: str, values: Column) -> Column:
        array, shape = _numbers(name, values), np.shape(self.center)
        if array.shape[1:] != shape and np.isnan(array).all():
            array = np.full((len(array), *shape), np.nan)  # Nulls alone do not show their shape.
        _check_shape(name, array, shape)
        scaled: NDArray[Any] = ((array - self.center) / self.spread).astype(self.dtype)
        if self.fill is not None:
            scaled[np.isnan(scaled)] = self.fill
        return scaled


def _numbers(name: str, values: Column) -> NDArray[Any]:
    """Convert to floats. An empty list counts as missing, whatever lists lie beside it."""
    if isinstance(values, list):
        values = [None if isinstance(cell, list | tuple) and not cell else cell for cell in values]
    elif isinstance(values, pa.Array) and is_list(values.type):
        values = pc.if_else(pc.equal(pc.list_value_length(values), 0), None, values)
    return as_numbers(name, values, np.float64)


def _check_shape(name: str, values: NDArray[Any], shape: tuple[int, ...]) -> None:
    if values.shape[1:] != shape:
        raise CellError(name, f"holds values of the shape {shape}, and also of {values.shape[1:]}")
