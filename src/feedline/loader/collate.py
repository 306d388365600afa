"""From a block to batches that the user owns."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, product
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.data import column
from feedline.data.block import Block, Row
from feedline.data.column import Column
from feedline.data.inference import BOOLEANS, REFUSALS
from feedline.data.packed import IGNORED
from feedline.errors import (
    ArgumentError,
    DataError,
    check_columns,
    no_such_column,
    warn,
)
from feedline.loader.device import Device, check_needs_no_device, torch_module
from feedline.loader.padding import Ragged, mask, ragged, widened
from feedline.loader.varlen import varlen_batch
from feedline.media.image.options import Normalize
from feedline.plan.logical import Op
from feedline.runtime.task import UserCall, watched
from feedline.sources.python import owned
from feedline.text.labels import FILLED, filled, has_cells, partly_present
from feedline.text.tokenize import tokenize_steps

_BESIDE_TOKENS = ("labels", "position_ids", "token_type_ids", "attention_mask")
_SHORT_COPY = 64 << 10


@dataclass(frozen=True)
class Collator:
    """What a batch looks like depends on its own rows alone, never on the rest of the block."""

    form: str
    pad: Mapping[str, Any]
    tokens: Mapping[str, int]
    """The columns that hold token ids, each with its padding id. That of labels is `IGNORED`."""
    collate: Callable[[list[Row]], Any] | None
    device: Device | None
    varlen: bool = False
    shifted: bool = False
    mixed: bool = False
    """Rows come from several pipelines, which may differ in columns that the plan does not know."""
    seq2seq: bool = False
    """`labels` are the ids of a text of their own, and so get a mask as other ids do."""
    _labelled: set[bool] = field(default_factory=set)
    """Whether the batches delivered so far had labels."""

    @classmethod
    def checked(
        cls,
        op: Op,
        form: str,
        pad: Mapping[str, Any] | None,
        collate: Callable[[list[Row]], Any] | None,
        device: Any = None,
        normalize: Mapping[str, Normalize] | None = None,
        varlen: bool = False,
    ) -> "Collator":
        if pad is not None and not isinstance(pad, Mapping):
            raise ArgumentError(f"pad must be a dict from column to value, but it is {pad!r}.")
        check_columns("pad", pad or (), op.columns)
        if collate is not None and not callable(collate):
            raise ArgumentError(f"collate must be a function, but it is {collate!r}.")
        if pad and (collate is not None or form == "arrow"):
            raise ArgumentError('pad has no effect with collate or with format="arrow".')
        if varlen:
            _check_varlen(op, form, collate)
        target = None
        if device is not None or normalize is not None:
            if form == "arrow":
                raise ArgumentError('device and normalize give tensors, but format is "arrow".')
            form, target = "torch", Device.checked(device, normalize)
            check_columns("normalize", normalize or (), None if collate else op.columns)
        if form == "torch":
            torch_module()
        schema = op.properties.schema
        mixed = any(len(each.branches) > 1 for each in op.walk())
        fills = dict(pad or {})
        seq2seq = any("labels" in step.ids for step in tokenize_steps(op))
        flags = (varlen, schema.shifted, mixed, seq2seq and "labels" in schema.tokens)
        return cls(form, fills, schema.tokens, collate, target, *flags)

    @property
    def _ids(self) -> set[str]:
        """The columns that get a mask: those of tokens, but not of labels."""
        ids = {name for name, pad in self.tokens.items() if pad != IGNORED}
        return ids | ({"input_ids", "labels"} if self.seq2seq else {"input_ids"})

    def here(self) -> "Collator":
        """For use in this process, and with the GPU that the calling thread has chosen."""
        return self if self.device is None else replace(self, device=self.device.here())

    def __call__(self, block: Block, edges: Sequence[int]) -> Iterable[Any]:
        """Runs on a worker thread. Each result must go through `deliver`."""
        batches = self._on_host(block, edges)
        return batches if self.device is None else map(self.device.send, batches)

    def deliver(self, batch: Any) -> Any:
        """Runs on the user's thread."""
        batch = batch if self.device is None else self.device.receive(batch)
        if self.mixed and isinstance(batch, dict) and "input_ids" in batch:
            self._check_labelled("labels" in batch)
        return batch

    def _check_labelled(self, labelled: bool) -> None:
        """A mix fills in labels only if the plan knows of them, or another row has some."""
        if self._labelled == {not labelled}:
            warn(
                "Some batches of this mix have labels and others have none, since only a function "
                "makes them. Have every source make labels, or pack the rows."
            )
        self._labelled.add(labelled)

    def _on_host(self, block: Block, edges: Sequence[int]) -> Iterable[Any]:
        names = set(block.names).intersection(FILLED) if self.mixed else ()
        if all(has_cells(block, name).all() for name in names):
            return self._batches(block, edges)
        each = (self._filled(block.slice(start, stop)) for start, stop in pairwise(edges))
        return (batch for some in each for batch in self._batches(some, [0, len(some)]))

    def _filled(self, block: Block) -> Block:
        names = partly_present(block)
        return filled(block, names, shift=self.shifted) if names else block

    def _batches(self, block: Block, edges: Sequence[int]) -> Iterable[Any]:
        if self.collate is not None:
            rows = block.with_objects(partial(owned, keep_tensors=True))[0].rows()
            return (self._collated(rows, block, *each) for each in pairwise(edges))
        if self.form == "arrow":
            return [_arrow(block.slice(start, stop)) for start, stop in pairwise(edges)]

        if self.varlen:
            each = (block.slice(start, stop) for start, stop in pairwise(edges))
            batches = [varlen_batch(some, self._alone, shifted=self.shifted) for some in each]
        elif block.uniform:
            batches = self._in_one_copy(block, edges) or self._by_column(block, edges)
        else:  # Which columns there are decides masks and lengths, so each batch must tell.
            batches = [self._alone(block.slice(start, stop)) for start, stop in pairwise(edges)]
        for batch, (name, fill) in product(batches, self.pad.items()):
            _fill_nan(batch.get(name), fill)
        return list(map(_tensors, batches)) if self.form == "torch" else batches

    def _alone(self, block: Block) -> dict[str, Any]:
        return self._by_column(Block(block.present(), block.origins), [0, len(block)])[0]

    def _collated(self, rows: list[Row], block: Block, start: int, stop: int) -> Any:
        assert self.collate is not None
        try:
            with watched(UserCall("collate", block.origins[start:stop].place, stop - start)):
                return self.collate(rows[start:stop])
        except Exception as error:
            raise DataError(f"collate failed with {type(error).__name__}: {error}") from error

    def _in_one_copy(self, block: Block, edges: Sequence[int]) -> list[dict[str, Any]]:
        """Empty unless the block is a wide table of plain numbers."""
        batches = []
        for start, stop in pairwise(edges):
            batch = block.slice(start, stop).as_new_arrays()
            if batch is None or not batch.keys().isdisjoint(["input_ids", *self.tokens]):
                return []
            batches.append(batch)
        return batches

    def _by_column(self, block: Block, edges: Sequence[int]) -> list[dict[str, Any]]:
        batches: list[dict[str, Any]] = [{} for _ in edges[1:]]
        has_tokens = "input_ids" in block.columns or bool(self.tokens.keys() & block.columns.keys())
        for name, values in block.columns.items():
            is_ids = has_tokens and (name in self.tokens or name in ("input_ids", *_BESIDE_TOKENS))
            array = column.dense(values)
            all_fit = is_ids and array is not None and _fit_ids([array])
            for batch, (start, stop) in zip(batches, pairwise(edges), strict=True):
                if array is None:
                    self._add(batch, name, is_ids, block, slice(start, stop))
                elif all_fit or (is_ids and _fit_ids([array[start:stop]])):
                    batch[name] = array[start:stop].astype(np.int64)
                else:
                    batch[name] = _copied(array[start:stop])
        return batches

    def _add(
        self, batch: dict[str, Any], name: str, is_ids: bool, block: Block, rows: slice
    ) -> None:
        values = block.columns[name][rows]
        if isinstance(values, list) and set(map(type, values)) != {np.ndarray}:
            if self.device is None:
                check_needs_no_device(name, values)
            values = [_untensored(cell) for cell in values]
        if (sequences := ragged(values)) is not None:
            if not is_ids and (own := block.columns.get(f"{name}_length")) is not None:
                _check_lengths(name, column.cells(own[rows]), sequences.lengths.tolist())
            self._add_padded(batch, name, sequences, is_ids, block)
            return
        if name in self.pad and column.dense(values) is None:
            values = _with_nulls_as(values, self.pad[name])
        if (array := column.to_numpy(values)) is not None:
            batch[name] = array.astype(np.int64) if is_ids and _fit_ids([array]) else array
        elif isinstance(values, list):
            batch[name] = owned(column.absent_as_none(values), keep_tensors=True)
        else:
            batch[name] = owned(column.cells(values, name))
        if self.form == "torch" and array is None:
            _say_why_no_tensor(name, batch[name])

    def _add_padded(
        self, batch: dict[str, Any], name: str, sequences: Ragged, is_ids: bool, block: Block
    ) -> None:
        fill = self.pad.get(name, IGNORED if name == "labels" else self.tokens.get(name, 0))
        if not isinstance(fill, numbers.Real | np.bool_):
            raise ArgumentError(f"pad[{name!r}] must be a number, but it is {fill!r}.")
        wide = is_ids and sequences.dtype.kind in "iu" and _fit_ids(sequences.arrays)
        dtype = widened(np.dtype(np.int64) if wide else sequences.dtype, fill, sequences)
        if dtype is None:
            raise DataError(
                f"pad[{name!r}] is {fill!r}, but no type holds both that and the large integers "
                "of the column. Choose a value that their own type holds."
            )
        batch[name] = sequences.padded(fill, dtype)
        if not is_ids:
            extra, values = f"{name}_length", sequences.lengths
        elif name not in self._ids:
            return
        else:
            real = mask(sequences.lengths)
            # A mask would turn off Transformers' isolation of packed documents.
            if "position_ids" in block.columns and real.all():
                return
            alone = name == "input_ids" or len(self._ids & {*block.columns}) == 1
            extra = "attention_mask" if alone else f"{name}_attention_mask"
            values = real.astype(np.int64)
        if extra not in block.columns:
            batch[extra] = values


def _check_varlen(op: Op, form: str, collate: object) -> None:
    if collate is not None or form == "arrow":
        raise ArgumentError('varlen has no effect with collate or with format="arrow".')
    if op.columns is not None and "input_ids" not in op.columns:
        problem = no_such_column("input_ids", op.columns)
        raise ArgumentError(f"varlen is for rows of one sequence of tokens, but {problem}")


def _fit_ids(arrays: Sequence[NDArray[Any]]) -> bool:
    """Whether they are integers that `int64` holds, as ids are given."""
    return all(
        each.dtype.kind in "iu" and (each.dtype != np.uint64 or each.max(initial=0) < 2**63)
        for each in arrays
        if each.size or len(arrays) == 1
    )


def _check_lengths(name: str, own: list[Any], lengths: list[int]) -> None:
    """The data may have the column that padding adds, if it says the same."""
    for given, length in zip(own, lengths, strict=True):
        if given != length:
            raise DataError(
                f"Padding {name!r} adds the column '{name}_length', but the data has one that "
                f"holds {given!r:.40} where the length is {length}. Rename it."
            )


def _copied(array: NDArray[Any]) -> NDArray[Any]:
    """NumPy gives up the GIL for each copy, which costs more than a short copy does."""
    if array.nbytes > _SHORT_COPY or array.ndim > 1 or not array.flags.c_contiguous:
        return np.array(array)
    copy = np.empty(len(array), array.dtype)
    copy.view(np.uint8).data[:] = array.view(np.uint8).data
    return copy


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


def _fill_nan(values: Any, fill: Any) -> None:
    """To NumPy, and so after `map_batches`, a missing float is NaN."""
    floats = isinstance(values, np.ndarray) and values.dtype.kind == "f"
    if floats and isinstance(fill, numbers.Real):
        values[np.isnan(values)] = fill


def _untensored(cell: Any) -> Any:
    """A tensor that a user's function gave, as an array."""
    if type(cell).__module__ == "torch":
        with suppress(
            AttributeError, TypeError
        ):  # NumPy has no bfloat16, and cannot read a GPU's memory.
            return cell.detach().numpy() if cell.ndim else cell.detach().numpy()[()]
    return cell


def _arrow(block: Block) -> dict[str, pa.Array]:
    batch = {}
    for name, values in block.present().items():
        try:
            # A copy, so that a batch that is kept does not keep its whole block.
            batch[name] = pa.concat_arrays([column.to_arrow(values)])
        except REFUSALS as error:
            raise DataError(
                f'Column {name!r} fits no Arrow type ({error}). Pass format="numpy", which keeps '
                "such values in a list."
            ) from error
    return batch


def _tensors(batch: dict[str, Any]) -> dict[str, Any]:
    from_numpy = torch_module().from_numpy
    return {
        name: from_numpy(values) if isinstance(values, np.ndarray) else values
        for name, values in batch.items()
    }
