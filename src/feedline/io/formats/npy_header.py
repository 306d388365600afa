"""The header of a `.npy` file, which NumPy's own functions parse."""

import io
import math
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAGIC = np.lib.format.MAGIC_PREFIX
_MOST_BYTES = 256 << 10
"""NumPy's default is too little for a structured type of a few hundred fields."""


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    size: int
    """The length of the header itself, and so the offset of the first value."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, file_size: int) -> None:
        """Raises ValueError unless plain values fill the rest of a file of this size."""
        if self.dtype.hasobject:
            raise ValueError(
                "it holds pickled objects, which are never loaded. Save numbers or strings"
            )
        if (stored := file_size - self.size) != self.nbytes:
            why = "It is cut short" if stored < self.nbytes else "Save one array to a file"
            raise ValueError(
                f"its header states {self.nbytes:,} bytes of values, but {stored:,} follow. {why}"
            )

    def stored(self, data: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        """A view of some of the values' bytes."""
        return np.ndarray(shape, self.dtype, data, order="F" if self.fortran else "C")


def native(array: NDArray[Any]) -> NDArray[Any]:
    """The array in C order and in this machine's byte order, as Arrow and PyTorch need."""
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def read_header(stream: IO[bytes] | io.BufferedIOBase) -> NpyHeader:
    """Read a header and leave the stream at the first value. Raises ValueError if it is damaged."""
    start = stream.read(len(MAGIC) + 2)
    if start[:-2] != MAGIC:
        raise ValueError("it does not start as a .npy file does")
    if (version := start[-2]) not in (1, 2, 3):
        raise ValueError(f"it has the unknown version {version}")
    width = 2 if version == 1 else 4
    if (length := int.from_bytes(stream.read(width), "little")) > _MOST_BYTES:
        raise ValueError(f"its header has {length:,} bytes")
    if len(text := stream.read(length)) < length:
        raise ValueError("it is cut short")
    if version == 3:  # Version 2 in UTF-8, for which NumPy has no public function.
        text = text.decode().encode("ascii", "backslashreplace")
    framed = io.BytesIO(len(text).to_bytes(4, "little") + text)
    try:
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(framed, len(text))
    except (TokenError, SyntaxError, TypeError, IndexError, RecursionError, MemoryError) as error:
        raise ValueError("its header is damaged") from error
    if min(shape, default=0) < 0 or dtype.subdtype:
        raise ValueError("its header is damaged")
    return NpyHeader(shape, fortran, dtype, len(start) + width + length)
