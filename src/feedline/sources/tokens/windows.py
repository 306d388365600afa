"""Token files as rows of one length, each of which is found by arithmetic and read by itself."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.origin import Origins
from feedline.data.packed import COLUMNS, IGNORED, PackedRows
from feedline.data.refs import LazyBlock
from feedline.data.schema import ColumnNames, Projection, Schema
from feedline.errors import check_columns
from feedline.io.formats.token_file import TokenFile, first_bad_id
from feedline.io.formats.token_index import EqualDocuments
from feedline.io.stores.file import File
from feedline.io.stores.ranges import read_ranges
from feedline.order.hashing import Hashes, derive
from feedline.order.indices import Indices, by_key
from feedline.order.spec import OrderSpec
from feedline.plan.logical import Size
from feedline.plan.physical import Scope
from feedline.sources.files import Files
from feedline.sources.random_access import RandomAccess
from feedline.sources.tokens.options import TOKENS, TokenOptions

_Ids = NDArray[np.int32]


class TokenWindows(RandomAccess, Files):
    """Windows of `length` tokens, none of which spans two files. An origin counts windows."""

    divisible = True

    def __init__(
        self, files: Sequence[TokenFile], options: TokenOptions, selected: ColumnNames
    ) -> None:
        super().__init__([each.file for each in files], TOKENS, selected, {})
        check_columns("read", selected or (), COLUMNS)
        assert options.length is not None
        self.token_files, self.options, self.length = files, options, options.length
        self._keep_files(range(len(files)))

    def _keep_files(self, indices: Sequence[int]) -> None:
        files = self.token_files = [self.token_files[index] for index in indices]
        self._numbers = np.array(list(map(self.file_number, range(len(files)))))
        self._names = np.array([derive(file.name) for file in self.files], np.uint64)
        self._offsets = np.array([each.offset for each in files], np.int64)
        self._types = list(dict.fromkeys(each.dtype for each in files))
        self._type_of = np.array([self._types.index(each.dtype) for each in files])
        self._has_loss = np.array([each.loss is not None for each in files])
        self._tokens = np.array([each.tokens for each in files], np.int64)
        widths = [
            each.index.length if isinstance(each.index, EqualDocuments) else 0 for each in files
        ]
        self._are_rows = np.equal(widths, self.length)
        """For each file, whether its windows are the rows of a 2-D array. Those do not continue."""
        whole, self._tails = np.divmod(self._tokens, self.length)
        padded = (self._tails > 0) * (self.options.tail == "pad")
        self._starts = np.append(0, np.cumsum(whole + padded))
        """The first row of each file, and last the number of rows."""
        self._at_tails = np.maximum(self._starts[1:] - 1, 0)[self._tails > 0]
        """The last row of each file whose tokens do not fill a whole number of windows."""

    @property
    def schema(self) -> Schema:
        names, has_ids = self.selected or COLUMNS, "input_ids" in (self.selected or COLUMNS)
        tokens = {"input_ids": self.options.pad_id} if has_ids else {}
        shifted = self.options.shift and "labels" in names
        return Schema(names, tokens, {}, shifted, self.length if has_ids else None)

    def arguments(self) -> dict[str, Any]:
        return self.options.arguments(self.token_files)

    def _signature_of(self, files: Sequence[File]) -> str:
        windows = f"windows of {self.length} {self._types[0].name}, tail {self.options.tail}"
        return f"{super()._signature_of(files)}, {windows}"

    def describe(self) -> str:
        rows = f"{self.count():,} windows of {self.length:,}{', shifted' * self.options.shift}"
        if (tails := np.count_nonzero(self._tails)) and self.options.tail == "pad":
            rows += f", {tails:,} of them padded"
        elif tails:
            rows += f", {self._tails.sum():,} tokens dropped"
        return f"{super().describe()[:-1]}, {rows})"

    def count(self) -> int:
        return int(self._starts[-1])

    def size(self, order: OrderSpec) -> Size:
        return Size(self.count(), self.length * order.token_bytes)

    def all_rows(self, scope: Scope, projection: Projection) -> LazyBlock:
        needed = self.needed(projection)
        names = [name for name in self.selected or COLUMNS if needed is None or name in needed]
        return _WindowRows(self, scope, names)

    def only(self, file: int) -> "TokenWindows":
        return TokenWindows([self.token_files[file]], self.options, self.selected)

    def find(self, index: Indices) -> tuple[Indices, Indices]:
        """Each row's file, and its number there."""
        file = np.searchsorted(self._starts, index, "right") - 1
        return file, index - self._starts[file]

    def origins_of(self, file: Indices, number: Indices, pass_seed: int) -> Origins:
        return Origins.across(self._numbers[file], self._names[file], number, pass_seed)

    def tails_at(self, index: Indices) -> int:
        """How many short windows are among these rows, or were dropped right after one."""
        low, high = (np.searchsorted(self._at_tails, index, side) for side in ("left", "right"))
        return int((high - low).sum())

    def rows(self, file: Indices, number: Indices, labelled: bool) -> PackedRows:
        """These windows. To shift their labels, one more token is read for each."""
        length, eos, shift = self.length, self.options.eos, self.options.shift and labelled
        first = number * length
        left = self._tokens[file] - first
        ids, following = self._ids(file, first, length + shift)
        for row in np.flatnonzero(left < length).tolist():
            ids[row, left[row] :] = self.options.pad_id
        labels, goes_on = None, (left > length) & (ids[:, -1] != eos) & ~self._are_rows[file]
        if labelled and self._has_loss[file].any():
            mask = self._loss_mask(file, first, length + shift) != 0
            labels, goes_on = np.where(mask[:, :length], ids, IGNORED), goes_on & mask[:, -1]
        filled = np.minimum(left, length)

        def starts() -> Indices:
            if eos is None:
                return first[:0]
            after = np.flatnonzero(ids == eos) + 1
            within: Indices = after[after % length < filled[(after - 1) // length]]
            return within % ids.size

        following = np.where(goes_on, following, IGNORED)
        return PackedRows(ids, labels, starts, filled, following if shift else None)

    def _ids(self, file: Indices, first: Indices, count: int) -> tuple[_Ids, _Ids]:
        """The windows' tokens, and the last of the `count` that are read for each."""
        ids, last = np.empty((len(file), self.length), np.int32), np.empty(len(file), np.int32)
        for kind, rows in by_key(self._type_of[file]):
            dtype, own = self._types[kind], file[rows]
            starts = self._offsets[own] + first[rows] * dtype.itemsize
            stored = read_ranges(self.files, own, starts, count * dtype.itemsize).view(dtype)
            if (place := first_bad_id(stored)) is not None:
                raise self.token_files[own[place // count]].bad_id(stored.flat[place])
            ids[rows if len(rows) < len(ids) else slice(None)] = stored[:, : self.length]
            last[rows] = stored[:, -1]
        return ids, last

    def _loss_mask(self, file: Indices, first: Indices, count: int) -> NDArray[np.uint8]:
        mask, rows = np.ones((len(file), count), np.uint8), np.flatnonzero(self._has_loss[file])
        files: list[Any] = [each.loss for each in self.token_files]
        mask[rows] = read_ranges(files, file[rows], first[rows], count)
        return mask


class _WindowRows(LazyBlock):
    """All rows of a pass."""

    def __init__(self, source: TokenWindows, scope: Scope, names: Sequence[str]) -> None:
        self._source, self._scope, self._names = source, scope, names
        self.row_bytes = source.size(scope.order).row_bytes * len(names)

    def keys(self, index: Indices) -> Hashes:
        return self._source.origins_of(*self._source.find(index), self._scope.pass_seed).keys

    def take(self, index: Indices) -> Block:
        source, metrics, start = self._source, self._scope.run.metrics, time.perf_counter()
        file, number = source.find(index)
        columns: dict[str, Any] = {}
        if self._names:
            columns = source.rows(file, number, "labels" in self._names).columns(self._names)
        block = Block(columns, source.origins_of(file, number, self._scope.pass_seed))
        event = "padded" if source.options.tail == "pad" else "dropped"
        metrics.count("read", event, source.tails_at(index))
        metrics.meter("read", len(block), block.nbytes, time.perf_counter() - start)
        return block
