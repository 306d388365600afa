"""`Pad`: which axes of a column are padded, with what, and how far."""

import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.column import Column
from feedline.data.inference import common_dtype, of_numbers
from feedline.errors import ArgumentError, DataError, check_int
from feedline.loader.ragged import full
from feedline.order.indices import Indices

_PerAxis: TypeAlias = int | tuple[int | None, ...] | None
_Cell: TypeAlias = NDArray[Any] | list[NDArray[Any]]
"""A list holds arrays that differ in shape, and that lie along the cell's first axis."""


@dataclass(frozen=True)
class Pad:
    """Says how a column's rows are brought to one shape, as in `Loader(pad={"boxes": Pad()})`.

    Padding goes at the end of an axis, and nothing is ever cut. The batch also gets
    `<column>_length`, which holds each row's true length, or a length for each axis if `axis` is a
    tuple.

    Args:
        value: The number to pad with.
        axis: The axis in which rows may differ, or a tuple of such axes. Count the axes of a row,
            and not those of the batch.
        length: Every batch is this long, and a longer row is an error. With None, a batch is as
            long as its longest row. For several axes, give one number for all, or a tuple with a
            number or None for each.
        multiple: The length of the longest row is rounded up to a multiple of this. For several
            axes, give it as you would `length`.

    Attributes:
        value: The number to pad with.
        axis: The axis or axes that are padded.
        length: The fixed length, if there is one.
        multiple: The number that lengths are rounded up to a multiple of, if there is one.

    Example:
        >>> import feedline as fl
        >>> rows = fl.source([{"boxes": [[0, 0, 4, 3], [1, 1, 2, 2]]}, {"boxes": []}])
        >>> (batch,) = fl.Loader(rows, 2, pad={"boxes": fl.Pad(-1, axis=0, length=3)})
        >>> batch["boxes"].shape, batch["boxes_length"]
        ((2, 3, 4), array([2, 0]))
    """

    value: float = 0
    _: KW_ONLY
    axis: int | tuple[int, ...] = -1
    length: _PerAxis = None
    multiple: _PerAxis = None

    def __post_init__(self) -> None:
        if not isinstance(self.value, numbers.Real | np.bool_):
            raise ArgumentError(f"Pad: value must be a number, but it is {self.value!r}.")
        for name in ("axis", "length", "multiple"):
            if isinstance(given := getattr(self, name), list):  # As from a YAML file.
                object.__setattr__(self, name, tuple(given))
        axes = _axes(self)
        integers = all(isinstance(a, numbers.Integral) and not isinstance(a, bool) for a in axes)
        if not axes or not integers or len(set(axes)) < len(axes):
            raise ArgumentError(
                "Pad: axis must be an integer, or a tuple of different ones, but it is "
                f"{self.axis!r}."
            )
        for length, multiple in zip(_each(self, "length"), _each(self, "multiple"), strict=True):
            if length and multiple and length % multiple:
                raise ArgumentError(
                    f"Pad: length is {length}, which is no multiple of {multiple}. Give only one "
                    "of length and multiple for an axis."
                )


def has_fixed_shape(pad: object) -> bool:
    return isinstance(pad, Pad) and all(_each(pad, "length"))


def _axes(pad: Pad) -> tuple[int, ...]:
    return pad.axis if isinstance(pad.axis, tuple) else (pad.axis,)


def _each(pad: Pad, name: str) -> list[int | None]:
    """`length` or `multiple`, for each axis."""
    given, count = getattr(pad, name), len(_axes(pad))
    each = given if isinstance(given, tuple) else (given,) * count
    if len(each) != count:
        raise ArgumentError(
            f"Pad: {name} is {given}, but axis is {pad.axis}. Give one number, or one for "
            "each axis."
        )
    return [None if n is None else check_int(f"Pad: {name}", n, least=1) for n in each]


class _RowArray(NamedTuple):
    """A row's array, or one in its list."""

    place: tuple[int, ...]
    """The row, and the index in the list."""
    array: NDArray[Any]
    shape: tuple[int, ...]
    """The array's shape, preceded by the length of its list if it is in one."""

    @property
    def region(self) -> tuple[int | slice, ...]:
        return (*self.place, *map(slice, self.array.shape))


class Padded:
    """The rows of a column in one batch, measured for a `Pad`. A missing row has length 0."""

    def __init__(self, name: str, pad: Pad, values: Column, planned: pa.DataType) -> None:
        """`planned` is the column's type at its source, for a batch in which no row shows one."""
        self._name, self._pad = name, pad
        cells = self._cells(values)
        self._rows = len(cells)
        parts = [part for row, cell in enumerate(cells) for part in _parts(row, cell)]
        self._parts = [part for part in parts if part.array.size]
        self.arrays = [part.array for part in self._parts]
        model = self._parts[0] if self._parts else self._blank(values, planned, parts)
        self._axes = self._within(len(model.shape))
        self.dtype = self._dtype(model)
        self._shapes = [(each.place, self._checked(each, model.shape)) for each in parts]
        self._extents = np.zeros((len(cells), len(model.shape)), np.int64)
        for (row, *_), shape in self._shapes:
            np.maximum(self._extents[row], shape, out=self._extents[row])
        self.shape = self._shape(model.shape)
        self._listed = _holds_lists(values)

    @property
    def lengths(self) -> Indices:
        return self._of_axes(self._extents, self._axes)

    @property
    def item_lengths(self) -> Indices | None:
        """Where cells are lists of arrays that may differ, the lengths of each. 0 on padding."""
        inner = [axis for axis in self._axes if axis]
        if not self._listed or not inner:
            return None
        extents = np.zeros((*self.shape[:2], len(self.shape) - 1), np.int64)
        for (row, *index), shape in self._shapes:
            extents[row, index or slice(shape[0])] = shape
        return self._of_axes(extents, inner)

    @property
    def lacks_width(self) -> bool:
        """Whether the rows are all empty lists, which do not tell how wide an item would be."""
        unknown = (not n for axis, n in enumerate(self.shape[1:]) if axis not in self._axes)
        return self._listed and not self._parts and any(unknown)

    def padded(self, fill: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
        result = full(self.shape, fill, dtype)
        for part in self._parts:
            result[part.region] = part.array
        return result

    def mask(self) -> NDArray[np.bool_]:
        """False on padding."""
        real = np.zeros(self.shape, bool)
        for part in self._parts:
            real[part.region] = True
        return real

    def _of_axes(self, extents: Indices, axes: list[int]) -> Indices:
        return extents.take(axes if isinstance(self._pad.axis, tuple) else axes[0], axis=-1)

    def _cells(self, values: Column) -> list[_Cell | None]:
        cells: list[Any]
        if (array := column.dense(values)) is not None:
            cells = list(array)
        elif isinstance(values, pa.Array) and _is_nested(values.type):
            cells = [cell.values if cell.is_valid else None for cell in values]
        else:
            cells = column.absent_as_none(column.cells(values, self._name))
        return [None if cell is None else self._cell(row, cell) for row, cell in enumerate(cells)]

    def _cell(self, row: int, cell: Any) -> _Cell:
        if (array := _as_array(cell)) is not None:
            return array
        items: Sequence[Any] = cell if isinstance(cell, list | tuple) else ()
        if isinstance(cell, pa.Array) and _is_nested(cell.type):
            items = [item.values for item in cell]
        arrays = [array for array in map(_as_array, items) if array is not None and array.ndim]
        if not arrays or len(arrays) < len(items):
            shown = cell.to_pylist() if isinstance(cell, pa.Array) else cell
            raise self._error(
                f"takes arrays of numbers, or lists of them, but row {row} of the batch holds "
                f"{shown!r:.60}. Leave the column out of pad, or convert it with map."
            )
        return arrays

    def _blank(self, values: Column, planned: pa.DataType, parts: list[_RowArray]) -> _RowArray:
        """In a batch without a number, whatever tells most about the shape and the type."""
        if given := [part for part in parts if part.array is not _EMPTY_LIST]:
            return max(given, key=lambda part: (len(part.shape), sum(part.shape)))
        kind = values.type if isinstance(values, pa.Array) and _is_nested(values.type) else planned
        array = _as_array(pa.array([], kind.value_type)) if _is_nested(kind) else None
        if array is None or array is _EMPTY_LIST:
            axes = _axes(self._pad)
            ndim = max(0, max(axes) + 1) + max(0, -min(axes))
            array = np.empty((0,) * ndim, np.asarray(self._pad.value).dtype)
        return _RowArray((0,), array, array.shape)

    def _within(self, ndim: int) -> list[int]:
        axes = _axes(self._pad)
        found = [axis % ndim for axis in axes if -ndim <= axis < ndim]
        if len(set(found)) < len(axes):
            raise self._error(
                f"has axis={self._pad.axis}, but a row has {ndim} {'axis' if ndim == 1 else 'axes'}"
                ". Name each at most once, and do not count the batch's. To fill in missing "
                "numbers, give a plain value in place of a Pad."
            )
        return found

    def _dtype(self, model: _RowArray) -> np.dtype[Any]:
        if (dtype := common_dtype(self.arrays or [model.array])) is None:
            dtypes = " and ".join(sorted({str(array.dtype) for array in self.arrays}))
            raise self._error(f"got {dtypes}, and no type holds them all. Convert them with map.")
        return dtype

    def _checked(self, part: _RowArray, model: tuple[int, ...]) -> tuple[int, ...]:
        """The part's shape, with all its axes: an empty list shows only the first."""
        shape = part.shape
        if not part.array.size:
            shape += (0,) * (len(model) - len(shape))
            if len(shape) == len(model) and not all(shape[axis] for axis in self._axes):
                return shape
        if len(shape) != len(model):
            remedy = "Give them equally many axes with map."
        else:
            differing = {axis for axis, n in enumerate(shape) if n != model[axis]}
            if differing.issubset(self._axes):
                return shape
            wanted = sorted(differing.union(() if self._pad.axis == -1 else self._axes))
            remedy = f"Pass axis={wanted[0] if len(wanted) == 1 else tuple(wanted)}."
        raise self._error(
            f"has axis={self._pad.axis}, but the batch has rows of the shapes {model} and "
            f"{part.shape}. {remedy}"
        )

    def _shape(self, model: tuple[int, ...]) -> tuple[int, ...]:
        shape, pad = list(model), self._pad
        limits = zip(self._axes, _each(pad, "length"), _each(pad, "multiple"), strict=True)
        for axis, length, multiple in limits:
            row = int(self._extents[:, axis].argmax())
            longest = int(self._extents[row, axis])
            if length and longest > length:
                raise self._error(
                    f"has length={pad.length}, but row {row} of the batch is {longest} long on "
                    f"axis {axis}. Raise length, or crop or filter such rows in the pipeline."
                )
            shape[axis] = length or longest + -longest % (multiple or 1)
        return (self._rows, *shape)

    def _error(self, problem: str) -> DataError:
        return DataError(f"pad[{self._name!r}] {problem}")


_EMPTY_LIST = np.empty(0)
"""Stands for `[]`, which has no type."""


def _parts(row: int, cell: _Cell | None) -> list[_RowArray]:
    if isinstance(cell, list):
        return [_RowArray((row, n), item, (len(cell), *item.shape)) for n, item in enumerate(cell)]
    return [] if cell is None else [_RowArray((row,), cell, cell.shape)]


def _is_nested(arrow_type: pa.DataType) -> bool:
    return column.is_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type)


def _holds_lists(values: Column) -> bool:
    if isinstance(values, list):
        return not any(isinstance(cell, np.ndarray) for cell in values)
    return isinstance(values, pa.Array) and column.is_list(values.type)


def _as_array(cell: Any) -> NDArray[Any] | None:
    """None unless it holds numbers in a rectangle. A missing float is NaN."""
    if isinstance(cell, pa.Array):
        return _of_arrow(cell)
    if isinstance(cell, list | tuple):
        if not cell:
            return _EMPTY_LIST
        gaps = any(item is None for item in cell)
        array = column.to_numpy(list(cell)) if gaps else of_numbers(cell)
    else:
        array = np.asarray(cell)
    return array if array is not None and array.dtype.kind in "biufc" else None


def _of_arrow(items: pa.Array) -> NDArray[Any] | None:
    if pa.types.is_null(items.type) and not len(items):
        return _EMPTY_LIST
    if not column.is_list(items.type):
        return column.to_numpy(items)
    width, *others = items.value_lengths().unique().to_pylist() or [0]
    flat = None if others or width is None else _of_arrow(items.flatten())
    return None if flat is None else flat.reshape(len(items), width, *flat.shape[1:])
