"""A large array that stays in its file until a step reads the rows that it needs."""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError


@dataclass(slots=True)
class StoredArray:
    """Only a step that `consumes` its column meets one.

    It is read and not mapped. A mapping's page faults cost more than the copy, and its pages
    count as the process's memory.
    """

    path: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        """A run of rows along the first axis, in an array of its own."""
        start, stop, _ = rows.indices(self.shape[0])
        array = np.empty((stop - start, *self.shape[1:]), self.dtype)
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                _fill(array, descriptor, self.offset + start * array.strides[0])
            finally:
                os.close(descriptor)
        except OSError as error:
            raise DataError(f"{self.path} cannot be read ({error.strerror or error})") from error
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine may lack the file."""
        return np.asarray, (self[:],)


def _fill(array: NDArray[Any], descriptor: int, offset: int) -> None:
    """One call reads at most 2 GB."""
    done = os.preadv(descriptor, [array.data], offset) if array.size else 0
    while done < array.nbytes:
        rest = array.reshape(-1).view(np.uint8)[done:]
        if not (more := os.preadv(descriptor, [rest.data], offset + done)):
            raise OSError("it ends early")
        done += more
