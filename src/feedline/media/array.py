"""`decode_array`: reads one `.npy` or `.npz` file for each row. Nothing is ever unpickled."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from lzma import LZMAError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.column import Column
from feedline.errors import ArgumentError, BadFile, check_columns, listed
from feedline.io.formats.npy_header import native, read_header
from feedline.media.options import MEDIA, MediaOptions, with_defaults
from feedline.media.rows import MediaRow
from feedline.media.step import Arrays, MediaStep
from feedline.plan.logical import Op

_ZIP = b"PK"
_DAMAGE = (ValueError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error, LZMAError)


class DecodeArray(MediaStep[Any]):
    step = "decode_array"
    takes_pixels = True  # A tar shard has decoded its `.npy` members already.

    def __init__(
        self,
        op: Op,
        column: str,
        into: str | None,
        arrays: str | Sequence[str] | None,
        options: MediaOptions,
    ) -> None:
        options = with_defaults(self.step, options, MEDIA)
        self._one = arrays if isinstance(arrays, str) else None
        self._several = [] if arrays is None or self._one is not None else _names(op, arrays, into)
        super().__init__(op, column, self._several[0] if self._several else into, options)
        for name in self._several[1:]:
            self.also_write(name)
        self._most_bytes = options["max_file_bytes"]
        self.arguments["arrays"] = self._several or self._one

    def decode(self, data: Any, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        wanted = self._several if self._one is None else [self._one]
        try:
            if not (isinstance(data, bytes) and data.startswith(_ZIP)):
                if wanted:
                    raise ValueError("it is no .npz file, which alone has named arrays")
                array = _npy(data) if isinstance(data, bytes) else _plain(data)
                return array, array.nbytes
            arrays = _npz(data, wanted, self._most_bytes)
        except _DAMAGE as error:
            raise BadFile(str(error) or "it is cut short") from error
        nbytes = sum(array.nbytes for array in arrays.values())
        return arrays if self._one is None else arrays[self._one], nbytes

    def collect(self, results: list[Any]) -> tuple[dict[str, Column], dict[str, int]]:
        if not self._several:
            return super().collect(results)
        return {name: [arrays[name] for arrays in results] for name in self._several}, {}


def _names(op: Op, arrays: object, into: str | None) -> list[str]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise ArgumentError(f"arrays must be a name or a list of names, but it is {arrays!r:.60}.")
    check_columns("decode_array", arrays, None)
    if into is not None:
        raise ArgumentError("into has no effect with a list of arrays, which name their columns.")
    if taken := [name for name in arrays if name in (op.columns or ())]:
        raise ArgumentError(
            f"arrays has {listed(taken)}, but there is such a column. Rename that, or take the "
            f"array by itself, with arrays={taken[0]!r} and into=."
        )
    return list(dict.fromkeys(arrays))


def _npy(data: bytes) -> Any:
    header = read_header(io.BytesIO(data))
    header.check(len(data))
    return _plain(header.stored(memoryview(data)[header.size :], header.shape))


def _plain(stored: Any) -> Any:
    """Make a writable array in native byte order. One without axes becomes a number."""
    array = native(np.asarray(stored))
    return (array if array.flags.writeable else array.copy())[()]


def _npz(data: bytes, wanted: Sequence[str], most_bytes: int) -> dict[str, NDArray[Any]]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
        if missing := [name for name in wanted if name not in members]:
            raise ValueError(f"it has no array {missing[0]!r}, but {listed(members) or 'none'}")
        names = wanted or list(members)
        if (size := sum(members[name].file_size for name in names)) > most_bytes:
            raise ValueError(f"it inflates to {size:,} bytes, over max_file_bytes={most_bytes:,}")
        arrays = {}
        for name in names:
            try:
                with archive.open(members[name]) as member:
                    arrays[name] = _npy(member.read(members[name].file_size))
            except ValueError as error:
                raise ValueError(f"array {name!r}: {error}") from error
        return arrays
