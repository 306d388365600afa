"""How a worker process returns a result: as a pickle, with its large arrays in shared memory.

The memory is a file without a name, which the caller owns and a worker opens through `/proc`. So
nothing is left of it when both are gone, however they end, and a small `/dev/shm` does not limit
it. Where a worker cannot open it, the arrays travel in the pickle.
"""

import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block

_LEAST_SHARED_BYTES = 16 << 10
_MOST_KEPT_BYTES = 64 << 20
"""A segment is reused, which saves its page faults, unless it has grown larger than this."""
_NBYTES = attrgetter("nbytes")


class SharedSegment(NamedTuple):
    pid: int
    descriptor: int
    inode: int


class PackedResult(NamedTuple):
    pickled: bytes
    sizes: list[int]
    """The sizes of the buffers that lie end to end in the segment."""

    @property
    def nbytes(self) -> int:
        return len(self.pickled) + sum(self.sizes)


class Segments:
    """A pool of shared memory, which lends one segment to each call that is under way."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled and hasattr(os, "memfd_create")
        self._idle: list[io.FileIO] = []

    @contextmanager
    def borrow(self) -> Iterator[SharedSegment | None]:
        if (file := self._take()) is None:
            yield None
            return
        try:
            yield SharedSegment(os.getpid(), file.fileno(), os.fstat(file.fileno()).st_ino)
        except BaseException:
            file.close()  # A worker may still be writing to it.
            raise
        self._idle.append(file)
        if not self._enabled or os.fstat(file.fileno()).st_size > _MOST_KEPT_BYTES:
            self._discard_idle()

    def close(self) -> None:
        self._enabled = False
        self._discard_idle()

    def _take(self) -> io.FileIO | None:
        with suppress(IndexError):
            return self._idle.pop()
        with suppress(OSError):  # A sandbox may forbid it.
            return io.FileIO(os.memfd_create("feedline"), "r+") if self._enabled else None
        return None

    def _discard_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def packed(result: object, segment: SharedSegment | None) -> PackedResult:
    if segment is not None:
        with suppress(OSError), open(f"/proc/{segment.pid}/fd/{segment.descriptor}", "r+b") as file:
            # A caller that has given up may have another file under that number by now.
            if os.fstat(file.fileno()).st_ino == segment.inode:
                return _packed(result, file)
    return _packed(result, None)


def _packed(result: object, file: io.BufferedIOBase | None) -> PackedResult:
    sizes = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        if file is None or buffer.raw().nbytes < _LEAST_SHARED_BYTES:
            return True
        sizes.append(file.write(buffer.raw()))
        return False

    _pickler()(pickled := io.BytesIO(), 5, stays_in_band).dump(result)
    return PackedResult(pickled.getvalue(), sizes)


def unpacked(answer: PackedResult, segment: SharedSegment | None) -> Any:
    """The result. Each array gets memory of its own, so that keeping one row keeps no other."""
    buffers = [np.empty(size, np.uint8) for size in answer.sizes]
    if segment is not None and buffers:
        with open(segment.descriptor, "rb", closefd=False) as file:
            file.seek(0)
            for buffer in buffers:
                file.readinto(buffer.data)
    return pickle.loads(answer.pickled, buffers=buffers)


@cache
def _pickler() -> Any:
    import cloudpickle

    class ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if type(value) is Block:
                return value.with_objects(_end_to_end)[0].__reduce__()
            # Torch would copy a tensor's whole storage into the pickle.
            if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
                with suppress(RuntimeError, TypeError):  # NumPy cannot hold every tensor.
                    array = value.numpy()
                    axes = np.argsort(array.strides, kind="stable")[::-1]
                    in_order = np.asarray(array.transpose(axes), order="C")
                    return _tensor, (torch.from_numpy, in_order, axes.tolist())
            return super().reducer_override(value)

    return ResultPickler


class _EndToEnd(list[NDArray[Any]]):
    """Small arrays that are pickled as one, since each would take several microseconds."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _apart, (np.concatenate(self), [0, *accumulate(map(len, self))])


def _end_to_end(cells: list[Any]) -> list[Any]:
    if set(map(type, cells)) != {np.ndarray} or max(map(_NBYTES, cells)) >= _LEAST_SHARED_BYTES:
        return cells
    (dtype, ndim, _, in_order), *others = {
        (cell.dtype, cell.ndim, cell.shape[1:], cell.flags.c_contiguous) for cell in cells
    }
    plain = dtype.kind in "biufc" and dtype.isnative
    return _EndToEnd(cells) if plain and ndim and in_order and not others else cells


def _apart(joined: NDArray[Any], edges: list[int]) -> list[NDArray[Any]]:
    return [joined[start:stop].copy() for start, stop in pairwise(edges)]


def _tensor(from_numpy: Callable[[Any], Any], array: NDArray[Any], axes: list[int]) -> Any:
    """Rebuild a tensor with its layout in memory. `axes` are listed from outermost to innermost."""
    return from_numpy(array.transpose(np.argsort(axes).tolist()) if axes else array)
