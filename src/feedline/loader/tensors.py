"""Between torch's tensors and the NumPy arrays in which batches are made."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.data.column import PLAIN
from feedline.loader.device import torch_module
from feedline.loader.records import Records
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
