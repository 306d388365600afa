"""Large cells that stay in their file until a step reads them, or the part that it needs.

They are read and not mapped. A mapping's page faults cost more than the copy, and its pages count
as the process's memory.
"""

import math
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import DataError

_SPARE_DESCRIPTORS = threading.Semaphore(128)


class StoredFile:
    """A local file that stays open while it is in use, unless too many others already do.

    Opening and closing for each read gives up the GIL twice more.
    """

    def __init__(self, path: str) -> None:
        self._path, self._descriptor = path, None
        if _SPARE_DESCRIPTORS.acquire(blocking=False):
            weakref.finalize(self, _SPARE_DESCRIPTORS.release)
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        data, done = np.empty(size, np.uint8), 0
        try:
            descriptor = self._descriptor
            if descriptor is None:
                descriptor = os.open(self._path, os.O_RDONLY)
            try:
                while done < size:  # One call reads at most 2 GB.
                    if not (more := os.preadv(descriptor, [data.data[done:]], offset + done)):
                        raise OSError("it ends early")
                    done += more
            finally:
                if self._descriptor is None:
                    os.close(descriptor)
        except OSError as error:
            raise DataError(f"{self._path} cannot be read ({error.strerror or error})") from error
        return data


@dataclass(slots=True)
class StoredArray:
    """An array in a file. Only a step that names its column in `Transform.consumes` gets one."""

    file: StoredFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        """A run of rows along the first axis, in an array of its own."""
        start, stop, _ = rows.indices(self.shape[0])
        each = math.prod(self.shape[1:]) * self.dtype.itemsize
        data = self.file.read(self.offset + start * each, (stop - start) * each)
        return np.ndarray((stop - start, *self.shape[1:]), self.dtype, data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as its values, since another machine may lack the file."""
        return np.asarray, (self[:],)
