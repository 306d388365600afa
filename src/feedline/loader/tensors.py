"""Batches of torch's tensors.

Batches are made in NumPy, so tensors among the cells become arrays first, and the finished columns
become tensors. A column of dicts becomes `Records`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from operator import methodcaller
from typing import Any

import numpy as np

from feedline.data.column import PLAIN
from feedline.errors import DataError
from feedline.loader.device import torch_module
from feedline.sources.objects.values import tensor_class


def as_arrays(cells: list[Any], *, nested: bool) -> tuple[list[Any], Any]:
    """The cells with arrays for their tensors, and the torch type to give the batch, if any.

    NumPy has no bfloat16 and no float8, so those are collated as float32, which holds them exactly.
    With `nested`, a cell may also be a list of tensors.
    """
    tensor = tensor_class()
    if not nested and not any(issubclass(kind, tensor) for kind in set(map(type, cells))):
        return cells, None
    dtypes = set()

    def converted(cell: Any) -> Any:
        if nested and isinstance(cell, list | tuple) and cell and isinstance(cell[0], tensor):
            return list(map(converted, cell))
        if not isinstance(cell, tensor) or not (nested or cell.is_cpu):
            return cell
        with suppress(RuntimeError, TypeError):  # Such as a sparse one.
            array = (cell.float() if _numpy_lacks(cell.dtype) else cell).numpy(force=True)
            dtypes.add(cell.dtype)
            return array if array.ndim else array[()]
        return cell

    arrays = list(map(converted, cells))
    return arrays, dtypes.pop() if len(dtypes) == 1 and _numpy_lacks(*dtypes) else None


def _numpy_lacks(dtype: Any) -> bool:
    return bool(dtype.is_floating_point and dtype.itemsize <= 2 and str(dtype) != "torch.float16")


def says_more_than_an_array(cell: Any) -> bool:
    """Whether it is a tensor whose class or type would be lost, as torchvision's boxes would."""
    tensor = tensor_class()
    return isinstance(cell, tensor) and (type(cell) is not tensor or _numpy_lacks(cell.dtype))


def has_subclass(cells: list[Any]) -> bool:
    tensor = tensor_class()
    return any(kind is not tensor and issubclass(kind, tensor) for kind in set(map(type, cells)))


def as_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    from_numpy = torch_module().from_numpy
    for name, values in batch.items():
        if isinstance(values, np.ndarray):
            batch[name] = from_numpy(values)
        elif isinstance(values, list) and not PLAIN.issuperset(kinds := set(map(type, values))):
            dicts = all(issubclass(kind, Mapping) for kind in kinds)
            batch[name] = Records(values) if dicts else _each_as_tensor(values, from_numpy)
    return batch


def _each_as_tensor(cells: list[Any], from_numpy: Callable[[Any], Any]) -> list[Any]:
    """A cell may be a list of arrays in its turn."""
    for index, cell in enumerate(cells):
        if type(cell) is np.ndarray and cell.dtype.kind in "biufc" and cell.dtype.isnative:
            cells[index] = from_numpy(cell)
        elif type(cell) is list and cell and type(cell[0]) is np.ndarray:
            _each_as_tensor(cell, from_numpy)
    return cells


class Records(list[Any]):
    """A list of the rows' dicts that can also be indexed by key, as a Hugging Face dataset can.

    `records[0]` is a row's dict, and iterating gives those, as programs since 0.1.0 expect.
    `records["label"]` is what PyTorch's DataLoader would give. It is collated when first asked for,
    so that a key whose rows differ in shape, as boxes do, is in nobody's way.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        super().__init__(rows)
        self.collated: dict[str, Any] = {}
        self._moves: list[Callable[[Any], Any]] = []

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self.collated:
            self.collated[key] = _moved(_collated(key, [row[key] for row in self]), self._moves)
        return self.collated[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str):
            self.collated[key] = value
        else:
            super().__setitem__(key, value)

    def __contains__(self, key: object) -> bool:
        return key in self.keys() if isinstance(key, str) else super().__contains__(key)

    def keys(self) -> Any:
        return dict.fromkeys([*(key for row in self for key in row), *self.collated]).keys()

    def values(self) -> Iterator[Any]:
        return map(self.__getitem__, self.keys())

    def items(self) -> Iterator[tuple[str, Any]]:
        return zip(self.keys(), self.values(), strict=True)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.keys() else default

    def to(self, *args: Any, **options: Any) -> "Records":
        """As `Tensor.to`. Lightning and Accelerate move a batch by this method."""
        moved = Records(_moved(row, [methodcaller("to", *args, **options)]) for row in self)
        moved._moves = self._moves
        moved.move(self.collated, *args, **options)
        return moved

    def move(self, collated: dict[str, Any], *args: Any, **options: Any) -> None:
        """Take over what has been collated. That and all further keys go through `to`."""
        move = methodcaller("to", *args, **options)
        self.collated, self._moves = _moved(collated, [move]), [*self._moves, move]


def records_in(value: Any) -> Iterator[Records]:
    """All `Records` in any nest of dicts, lists and tuples, such as `transform` may return."""
    if isinstance(value, Records):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        if not PLAIN.issuperset(map(type, items)):
            yield from chain.from_iterable(map(records_in, items))


def _collated(key: str, cells: list[Any]) -> Any:
    try:
        return torch_module().utils.data.default_collate(cells)
    except (KeyError, RuntimeError, TypeError) as error:
        raise DataError(
            f"The rows' values of {key!r} cannot be collated ({type(error).__name__}: {error}). "
            "Loop over the rows' dicts, or make it a column with map and pad that with fl.Pad."
        ) from error


def _moved(value: Any, moves: list[Callable[[Any], Any]]) -> Any:
    if hasattr(value, "to"):
        for move in moves:
            value = move(value)
    elif moves and isinstance(value, Mapping):
        return {key: _moved(item, moves) for key, item in value.items()}
    elif moves and isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(_moved(item, moves) for item in value)
    return value
