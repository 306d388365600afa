"""Token files as rows of one length, each of which is found by arithmetic and read by itself."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.origin import Origin, Origins
from feedline.data.packed import COLUMNS, IGNORED, PackedRows
from feedline.data.refs import LazyBlock
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.data.stream import Position, Stream
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, check_columns
from feedline.io.formats.token_file import TokenFile, first_bad_id
from feedline.io.stores.file import File
from feedline.io.stores.ranges import read_ranges
from feedline.order.hashing import Hashes, derive
from feedline.order.indices import Indices, by_key
from feedline.order.spec import OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.plan.read import Window
from feedline.sources.files import Files
from feedline.sources.indexed import by_index
from feedline.sources.tokens.options import TOKENS, TokenOptions

_Ids = NDArray[np.int32]


class Windows(Files):
    """No window spans two files. A position is `[row]`, and an origin counts windows."""

    counted = scatters = True

    def __init__(
        self, files: Sequence[TokenFile], options: TokenOptions, selected: ColumnNames
    ) -> None:
        super().__init__([each.file for each in files], TOKENS, selected, {})
        check_columns("read", selected or (), COLUMNS)
        assert options.length is not None
        self.token_files, self.options, self.length = files, options, options.length
        self.names = np.array([derive(each.file.name) for each in files], np.uint64)
        self.tokens = np.array([each.tokens for each in files], np.int64)
        whole, self.tails = np.divmod(self.tokens, self.length)
        self.starts = np.append(0, np.cumsum(whole + (self.tails > 0) * (options.tail == "pad")))
        """The first row of each file, and last the number of rows."""
        self._at_tails = np.maximum(self.starts[1:] - 1, 0)[self.tails > 0]
        self._offsets = np.array([each.offset for each in files], np.int64)
        self._types = list(dict.fromkeys(each.dtype for each in files))
        self._type_of = np.array([self._types.index(each.dtype) for each in files])
        self._has_loss = np.array([each.loss is not None for each in files])
        if self.tokens.any() and not self.count():
            raise ArgumentError(
                f'read: length is {self.length:,} and tail is "drop", but the longest file has '
                f'{self.tokens.max():,} tokens. Pass tail="pad".'
            )

    @property
    def schema(self) -> Schema:
        names, has_ids = self.selected or COLUMNS, "input_ids" in (self.selected or COLUMNS)
        tokens = {"input_ids": self.options.pad_id} if has_ids else {}
        shifted = self.options.shift and "labels" in names
        return Schema(names, tokens, {}, shifted, self.length if has_ids else None)

    def arguments(self) -> dict[str, Any]:
        return self.options.arguments(self.token_files)

    def identity(self) -> Identity:
        identity, rows = super().identity(), f"{self.count()} windows of {self.length}"
        return identity._replace(signature=f"{identity.signature}, {rows}")

    def describe(self) -> str:
        rows = f"{self.count():,} windows of {self.length:,}{', shifted' * self.options.shift}"
        if (tails := np.count_nonzero(self.tails)) and self.options.tail == "pad":
            rows += f", {tails:,} of them padded"
        elif tails:
            rows += f", {self.tails.sum():,} tokens dropped"
        return f"{super().describe()[:-1]}, {rows})"

    def count(self) -> int:
        return int(self.starts[-1])

    def size(self, order: OrderSpec) -> Size:
        return Size(self.count(), self.length * order.token_bytes)

    def shuffled_bytes(self) -> float:
        return 0

    def reach(self, order: OrderSpec, window: Window) -> float:
        return math.inf

    def open(self, scope: Scope, projection: Projection, position: Position) -> Stream:
        needed = self.needed(projection)
        names = [name for name in self.selected or COLUMNS if needed is None or name in needed]
        return by_index(_Unread(self, scope, names), self.count(), scope, position)

    def locate(self, scope: Scope, row: int) -> Position:
        return [row]

    def origins(self, file: int, offsets: Sequence[int]) -> list[Origin]:
        return [Origin(self.files[file].path, offset) for offset in offsets]

    def find(self, index: Indices) -> tuple[Indices, Indices]:
        """Each row's file, and its number there."""
        file = np.searchsorted(self.starts, index, "right") - 1
        return file, index - self.starts[file]

    def tails_at(self, index: Indices) -> int:
        """How many short windows are among these rows, or were dropped right after one."""
        low, high = (np.searchsorted(self._at_tails, index, side) for side in ("left", "right"))
        return int((high - low).sum())

    def rows(self, file: Indices, number: Indices, labelled: bool) -> PackedRows:
        """These windows. To shift their labels, one more token is read for each."""
        length, eos, shift = self.length, self.options.eos, self.options.shift and labelled
        first = number * length
        left = self.tokens[file] - first
        ids, following = self._ids(file, first, length + shift)
        for row in np.flatnonzero(left < length).tolist():
            ids[row, left[row] :] = self.options.pad_id
        labels, goes_on = None, (left > length) & (ids[:, -1] != eos)
        if labelled and self._has_loss[file].any():
            mask = self._loss_mask(file, first, length + shift) != 0
            labels, goes_on = np.where(mask[:, :length], ids, IGNORED), goes_on & mask[:, -1]
        filled = np.minimum(left, length)

        def starts() -> Indices:
            if eos is None:
                return first[:0]
            after = np.flatnonzero(ids == eos) + 1
            return after[after % length < filled[(after - 1) // length]] % ids.size

        following = np.where(goes_on, following, IGNORED)
        return PackedRows(ids, labels, starts, filled, following if shift else None)

    def _ids(self, file: Indices, first: Indices, count: int) -> tuple[_Ids, _Ids]:
        """The windows' tokens, and the last of the `count` that are read for each."""
        ids, last = np.empty((len(file), self.length), np.int32), np.empty(len(file), np.int32)
        for kind, rows in by_key(self._type_of[file]):
            dtype, own = self._types[kind], file[rows]
            starts = self._offsets[own] + first[rows] * dtype.itemsize
            stored = _read([self.files[n] for n in own.tolist()], starts, count, dtype)
            if (place := first_bad_id(stored)) is not None:
                raise self.token_files[own[place // count]].bad_id(stored.flat[place])
            ids[rows if len(rows) < len(ids) else slice(None)] = stored[:, : self.length]
            last[rows] = stored[:, -1]
        return ids, last

    def _loss_mask(self, file: Indices, first: Indices, count: int) -> NDArray[np.uint8]:
        mask, rows = np.ones((len(file), count), np.uint8), np.flatnonzero(self._has_loss[file])
        files: list[Any] = [self.token_files[n].loss for n in file[rows].tolist()]
        mask[rows] = _read(files, first[rows], count, mask.dtype)
        return mask


def _read(files: list[File], starts: Indices, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`count` values from each start on. Beyond a file's end they are 0."""
    size = count * dtype.itemsize
    parts = read_ranges(files, starts.tolist(), size)
    data = b"".join([part.ljust(size, b"\0") for part in parts])
    return np.frombuffer(data, dtype).reshape(-1, count)


class _Unread(LazyBlock):
    """All rows of a pass."""

    def __init__(self, source: Windows, scope: Scope, names: Sequence[str]) -> None:
        self._source, self._scope, self._names = source, scope, names
        self.row_bytes = source.size(scope.order).row_bytes * len(names)

    def keys(self, index: Indices) -> Hashes:
        return self._origins(*self._source.find(index)).keys

    def take(self, index: Indices) -> Block:
        source, metrics, start = self._source, self._scope.run.metrics, time.perf_counter()
        file, number = source.find(index)
        columns: dict[str, Any] = {}
        if self._names:
            columns = source.rows(file, number, "labels" in self._names).columns(self._names)
        block = Block(columns, self._origins(file, number))
        event = "padded" if source.options.tail == "pad" else "dropped"
        metrics.count("read", event, source.tails_at(index))
        metrics.meter("read", len(block), block.nbytes, time.perf_counter() - start)
        return block

    def _origins(self, file: Indices, number: Indices) -> Origins:
        source, pass_seed = self._source, self._scope.pass_seed
        return Origins.across(source.first_file + file, source.names[file], number, pass_seed)
