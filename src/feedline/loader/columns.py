"""A batch as a dict of arrays: each column stacked or padded, with its lengths or its mask."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column, tensors
from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.inference import BOOLEANS
from feedline.data.packed import IGNORED
from feedline.data.schema import UNKNOWN, ColumnType
from feedline.data.spark_vectors import VectorError, Vectors, are_vectors
from feedline.errors import ArgumentError, DataError, warn
from feedline.loader.device import has_jpegs, torch_module
from feedline.loader.padding import Pad, Padded
from feedline.loader.ragged import Ragged, ragged, widened
from feedline.loader.tensors import as_arrays, has_subclass, says_more_than_an_array
from feedline.loader.varlen import BatchDict
from feedline.sources.objects.values import owned
from feedline.text.labels import LOSS_MASKS

_BESIDE_TOKENS = ("labels", "position_ids", "token_type_ids", "attention_mask")
_SHORT_COPY = 64 << 10
_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class ColumnCollator:
    fills: Mapping[str, Any]
    """The plain values of `pad`. None keeps a column of arrays a list."""
    pads: Mapping[str, Pad]
    tokens: Mapping[str, int]
    """The columns that hold token ids, each with its padding id. That of labels is `IGNORED`."""
    types: Mapping[str, ColumnType]
    seq2seq: bool
    """`labels` are the ids of a text of their own, and so get a mask as other ids do."""
    for_torch: bool
    has_device: bool
    has_transform: bool
    unpadded: Collection[str]
    decoded: Collection[str]
    _warned: dict[str, object] = field(default_factory=dict)

    @property
    def _ids(self) -> set[str]:
        """The columns that get a mask: those of tokens, but not of labels."""
        ids = {name for name, pad in self.tokens.items() if pad != IGNORED}
        return ids | ({"input_ids", "labels"} if self.seq2seq else {"input_ids"})

    def batches(self, block: Block, edges: Sequence[int]) -> list[BatchDict]:
        if block.uniform:
            return self._in_one_copy(block, edges) or self._by_column(block, edges)
        # Which columns there are decides masks and lengths, so each batch must tell.
        return [self.alone(block.slice(start, stop)) for start, stop in pairwise(edges)]

    def alone(self, block: Block) -> BatchDict:
        """The whole block as one batch, with only the columns that its rows have."""
        return self._by_column(Block(block.present(), block.origins), [0, len(block)])[0]

    def fill_nan(self, batch: BatchDict) -> None:
        """Treat NaN as missing, since that is what a null becomes in `map_batches`."""
        for name, fill in self.fills.items():
            values = batch.get(name)
            floats = isinstance(values, np.ndarray) and values.dtype.kind == "f"
            if floats and isinstance(fill, numbers.Real):
                batch[name][np.isnan(batch[name])] = fill

    def _in_one_copy(self, block: Block, edges: Sequence[int]) -> list[BatchDict]:
        """The fast path for a wide table of plain numbers. Other blocks give no batches."""
        batches = []
        for start, stop in pairwise(edges):
            batch = block.slice(start, stop).as_new_arrays()
            if batch is None or not batch.keys().isdisjoint(
                ["input_ids", *self.tokens, *self.pads]
            ):
                return []
            batches.append(batch)
        return batches

    def _by_column(self, block: Block, edges: Sequence[int]) -> list[BatchDict]:
        batches: list[BatchDict] = [{} for _ in edges[1:]]
        has_tokens = "input_ids" in block.columns or bool(self.tokens.keys() & block.columns.keys())
        for name, values in block.columns.items():
            is_ids = has_tokens and (name in self.tokens or name in ("input_ids", *_BESIDE_TOKENS))
            array = None if name in self.pads else column.dense(values)
            all_fit = is_ids and array is not None and _fit_ids([array])
            listed = array is not None and array.ndim > 1 and self._stays_a_list(name, is_ids)
            for batch, (start, stop) in zip(batches, pairwise(edges), strict=True):
                if array is None:
                    self._add(batch, name, is_ids, block, slice(start, stop))
                elif listed:
                    batch[name] = list(map(np.array, array[start:stop]))
                elif all_fit or (is_ids and _fit_ids([array[start:stop]])):
                    batch[name] = array[start:stop].astype(np.int64)
                else:
                    batch[name] = _copied(array[start:stop])
        if "input_ids" in self.pads and "input_ids" in block.columns:
            for batch, (start, stop) in zip(batches, pairwise(edges), strict=True):
                self._follow_tokens(batch, block.columns["input_ids"][start:stop])
        return batches

    def _stays_a_list(self, name: str, is_ids: bool) -> bool:
        # Among ids, None is the padding id of a tokenizer that has none, and so a mistake.
        return self.fills.get(name, 0) is None and not is_ids

    def _add(self, batch: BatchDict, name: str, is_ids: bool, block: Block, rows: slice) -> None:
        given = values = self._with_shapes(name, block.columns[name][rows])
        tensor_type, pad = None, self.pads.get(name)
        is_sequence = name not in self.unpadded
        if isinstance(values, list) and set(map(type, values)) != {np.ndarray}:
            self._check_decoded(name, values)
            # torchvision's masks and boxes come in classes of their own.
            if has_subclass(values) or (name in self.decoded and _are_lists_of_arrays(values)):
                is_sequence = False
            values, tensor_type = as_arrays(values, nested=pad is not None)
        sequences: Ragged | Padded | None
        if pad is None:
            sequences = ragged(values) if is_sequence and not _are_boxes(name, values) else None
        else:
            sequences = Padded(name, pad, values, self.types.get(name, UNKNOWN).arrow)
        if self._stays_a_list(name, is_ids) and (sequences is not None or _has_arrays(values)):
            batch[name] = _listed(name, given, values)
            return
        if sequences is not None:
            self._add_padded(batch, name, sequences, is_ids, block, rows)
        else:
            self._add_stacked(batch, name, given, values, is_ids)
        if tensor_type is not None and isinstance(batch[name], np.ndarray):
            self.fill_nan(batch)
            batch[name] = torch_module().from_numpy(batch[name]).to(tensor_type)

    def _with_shapes(self, name: str, values: Column) -> Column:
        """Turn Arrow's tensors into NumPy arrays.

        Spark's vectors become a matrix only if `pad` names them, since that may be huge.
        """
        listed = name in self.pads or self.fills.get(name, 0) is None
        if isinstance(values, pa.Array) and tensors.is_tensor(values.type):
            array = None if listed else column.dense(values)
            return column.cells(values, name) if array is None else array
        if not are_vectors(values):
            return values
        if name not in self.pads and self.fills.get(name) is None:
            if not listed:
                self._warn_once(
                    f"Column {name!r} holds Spark's vectors, so in a batch it is a list of dicts. "
                    f"Pass pad={{{name!r}: 0}} for a matrix, or None in place of 0 to keep that."
                )
            return values
        try:
            return Vectors.of(values).dense(np.float64)
        except VectorError as error:
            raise DataError(f"Column {name!r} {error}.") from None

    def _check_decoded(self, name: str, cells: list[Any]) -> None:
        if not self.has_device and has_jpegs(cells):
            raise ArgumentError(
                f'Column {name!r} comes from decoder="device", but the Loader has no device. '
                'Pass device="cuda".'
            )
        if (self.has_transform or name in self.pads) and has_jpegs(cells):
            raise ArgumentError(
                f'Column {name!r} comes from decoder="device", so it has no pixels yet when '
                f'{"transform" if self.has_transform else "Pad"} runs. Pass decoder="cpu".'
            )

    def _add_stacked(
        self, batch: BatchDict, name: str, given: Column, values: Column, is_ids: bool
    ) -> None:
        if name in self.fills and column.dense(values) is None:
            values = _with_nulls_as(values, self.fills[name])
        if (array := column.to_numpy(values)) is not None:
            batch[name] = array.astype(np.int64) if is_ids and _fit_ids([array]) else array
            return
        batch[name] = _listed(name, given, values)
        if _differ_in_first_axis(values):
            self._warn_once(
                f"The arrays of column {name!r} differ in their first axis, so in such a batch it "
                f"is a list. Pass pad={{{name!r}: fl.Pad(axis=0)}} to pad them, or "
                f"pad={{{name!r}: None}} to get a list in every batch."
            )
        elif self.for_torch:
            _say_why_no_tensor(name, batch[name])

    def _fill(self, name: str) -> Any:
        if name in self.pads:
            return self.pads[name].value
        fill = self.fills.get(name, IGNORED if name == "labels" else self.tokens.get(name, 0))
        if not isinstance(fill, numbers.Real | np.bool_):
            raise ArgumentError(f"pad[{name!r}] must be a number or a Pad, but it is {fill!r}.")
        return fill

    def _add_padded(
        self,
        batch: BatchDict,
        name: str,
        sequences: Ragged | Padded,
        is_ids: bool,
        block: Block,
        rows: slice,
    ) -> None:
        fill = self._fill(name)
        wide = is_ids and sequences.dtype.kind in "iu" and _fit_ids(sequences.arrays)
        dtype = widened(np.dtype(np.int64) if wide else sequences.dtype, fill, sequences.arrays)
        if dtype is None:
            raise DataError(
                f"pad[{name!r}] is {fill!r}, but no type holds both that and the large integers "
                "of the column. Choose a value that their own type holds."
            )
        batch[name] = sequences.padded(fill, dtype)
        lengths = {f"{name}_length": sequences.lengths}
        if isinstance(sequences, Padded):
            self._check_pad(name, sequences, is_ids)
            if (of_items := sequences.item_lengths) is not None:
                lengths[f"{name}_item_length"] = of_items
        if name in self._ids and is_ids:
            self._add_mask(batch, name, sequences.mask(), block)
        for extra, values in () if is_ids else lengths.items():
            if extra in block.columns:
                _check_lengths(name, extra, column.cells(block.columns[extra][rows]), values)
            else:
                batch[extra] = values

    def _add_mask(self, batch: BatchDict, name: str, real: NDArray[np.bool_], block: Block) -> None:
        # A mask would turn off Transformers' isolation of packed documents.
        if "position_ids" in block.columns and real.all():
            return
        alone = name == "input_ids" or len(self._ids & {*block.columns}) == 1
        extra = "attention_mask" if alone else f"{name}_attention_mask"
        if extra not in block.columns:
            batch[extra] = real.astype(np.int64)

    def _follow_tokens(self, batch: BatchDict, ids: Column) -> None:
        """Pad the columns that have a value for each token as far as `input_ids` was padded."""
        if batch["input_ids"].ndim != 2:
            return
        if isinstance(ids, pa.Array) and tensors.is_tensor(ids.type):
            ids = tensors.arrays(ids)
        cells = [cell.values for cell in ids] if isinstance(ids, pa.Array) else ids
        longest = max((len(cell) for cell in cells if type(cell) not in column.NULLS), default=0)
        more = batch["input_ids"].shape[1] - longest
        for name in batch.keys() & {*_BESIDE_TOKENS, *LOSS_MASKS} - {*self.pads, *self._ids}:
            values, fill = batch[name], self._fill(name)
            if more and isinstance(values, np.ndarray) and values.shape[1:] == (longest,):
                wide = values.astype(widened(values.dtype, fill, [values]))
                batch[name] = np.pad(wide, [(0, 0), (0, more)], constant_values=fill)

    def _check_pad(self, name: str, sequences: Padded, is_ids: bool) -> None:
        if is_ids and name == "labels" and self.pads[name].value == 0:
            self._warn_once(
                "pad['labels'] pads with 0, which a loss takes for a token. Pass "
                f"fl.Pad({IGNORED}, ...) to have it ignored."
            )
        if sequences.lacks_width:
            self._warn_once(
                f"All rows of a batch have an empty list as {name!r}, which does not tell how wide "
                "an item is, so that axis is 0 long. Make the cells arrays with map, as by "
                "np.reshape(boxes, (-1, 4))."
            )

    def _warn_once(self, message: str) -> None:
        mine = object()
        if self._warned.setdefault(message, mine) is mine:  # One call, since workers race.
            warn(message)


def _fit_ids(arrays: Sequence[NDArray[Any]]) -> bool:
    """Whether they are integers that fit `int64`, the type in which batches hold ids."""
    return all(
        each.dtype.kind in "iu" and (each.dtype != np.uint64 or each.max(initial=0) < 2**63)
        for each in arrays
        if each.size or len(arrays) == 1
    )


def _check_lengths(name: str, extra: str, own: list[Any], lengths: NDArray[Any]) -> None:
    """The data may have the column that padding adds, if it says the same."""
    for given, length in zip(own, lengths.tolist(), strict=True):
        if given != length if type(given) is int else not np.array_equal(given, length):
            raise DataError(
                f"Padding {name!r} adds the column {extra!r}, but the data has one that "
                f"holds {given!r:.40} where the length is {length}. Rename it."
            )


def _copied(array: NDArray[Any]) -> NDArray[Any]:
    """NumPy gives up the GIL for each copy, which costs more than a short copy does."""
    if array.nbytes > _SHORT_COPY or array.ndim > 1 or not array.flags.c_contiguous:
        return np.array(array, order="C")
    copy = np.empty(len(array), array.dtype)
    copy.view(np.uint8).data[:] = array.view(np.uint8).data
    return copy


def _listed(name: str, given: Column, values: Column) -> list[Any]:
    """The column as a list of copies. `values` are the `given` cells after conversion."""
    cells = (
        column.absent_as_none(values) if isinstance(values, list) else column.cells(values, name)
    )
    if isinstance(given, list) and given is not values:
        pairs = zip(given, cells, strict=True)
        cells = [own.clone() if says_more_than_an_array(own) else cell for own, cell in pairs]
    copies: list[Any] = owned(cells, keep_tensors=True)
    return copies


def _has_arrays(values: Column) -> bool:
    return isinstance(values, list) and any(isinstance(cell, np.ndarray) for cell in values)


def _are_boxes(name: str, values: Column) -> bool:
    """Boxes are not padded on their last axis, or equal counts would give them the length 4."""
    if "box" not in name or not isinstance(values, list):
        return False
    arrays = [cell for cell in values if isinstance(cell, np.ndarray)]
    return bool(arrays) and all(array.shape[1:] == (4,) for array in arrays)


def _are_lists_of_arrays(cells: list[Any]) -> bool:
    lists = [cell for cell in cells if type(cell) is list]
    return bool(lists) and all(isinstance(cell[0], np.ndarray) for cell in lists if cell)


def _differ_in_first_axis(values: Column) -> bool:
    """Whether arrays differ in that axis alone, as boxes do. Images are meant to be a list."""
    if not isinstance(values, list) or not isinstance(values[0], np.ndarray | NoneType):
        return False
    arrays = [c for c in values if isinstance(c, np.ndarray) and c.dtype.kind in "biufc" and c.ndim]
    rest = {array.shape[1:] for array in arrays if array.shape != (0,)}
    if len(rest) != 1 or len(set(map(len, arrays))) == 1:
        return False
    (shape,) = rest
    return bool(shape) and not (len(shape) == 2 and shape[-1] in _CHANNELS)


def _with_nulls_as(values: Column, fill: Any) -> Column:
    if isinstance(values, pa.Array) and column.is_number(values.type):
        with suppress(pa.ArrowException, OverflowError):
            scalar = pa.scalar(fill, values.type)
            if pa.types.is_floating(values.type) or scalar.as_py() == fill:
                return values.fill_null(scalar)
    cells = column.absent_as_none(column.cells(values))
    given = set(map(type, cells)) - {NoneType}
    values = [fill if cell is None else cell for cell in cells]
    # A flag and a number share no array, unless the user has put one among the others.
    flags = {kind in BOOLEANS for kind in given}
    if flags == {not isinstance(fill, BOOLEANS)} and isinstance(fill, numbers.Real | np.bool_):
        mixed = any(cell is None for cell in cells)
        return [int(cell) if mixed and type(cell) in BOOLEANS else cell for cell in values]
    return values


def _say_why_no_tensor(name: str, cells: list[Any]) -> None:
    kinds = set(map(type, cells))
    if kinds in ({int, NoneType}, {bool, NoneType}):
        warn(
            f"Column {name!r} has a missing number, so in that batch it is a list and no "
            f"tensor. Pass pad={{{name!r}: value}} to fill it in."
        )
    elif kinds - {NoneType} and kinds <= {int, float, bool, NoneType}:
        warn(
            f"No one type holds the numbers of column {name!r} exactly, so in that batch it is a "
            "list and no tensor. Give it one, as with read(types=...)."
        )
