"""Collation: turning a block of rows into batches, which share no memory with the pipeline."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Block
from feedline.data.inference import REFUSALS
from feedline.data.origin import Origins
from feedline.distributed.steps import VALID
from feedline.errors import ArgumentError, DataError, check_columns, no_such_column, warn
from feedline.loader.columns import ColumnCollator
from feedline.loader.device import Device, torch_module
from feedline.loader.padding import Pad
from feedline.loader.tensors import as_tensors, records_in
from feedline.loader.transform import BatchFunction, Collated, check_transform
from feedline.loader.varlen import varlen_batch
from feedline.media.image.options import Normalize
from feedline.plan.logical import Op
from feedline.runtime.task import UserCall, watched
from feedline.sources.objects.values import ITEM, owned
from feedline.text.labels import FILLED, filled, has_cells, partly_present
from feedline.text.tokenize import tokenize_steps


@dataclass(frozen=True)
class Collator:
    """Makes batches as the Loader's arguments ask, and brings them to the device.

    What a batch looks like depends on its own rows alone, never on the rest of the block.
    """

    format: str
    columns: ColumnCollator
    collate: Callable[[list[Any]], Any] | None
    device: Device | None
    varlen: bool = False
    shifted: bool = False
    mixed: bool = False
    """Rows come from several pipelines, which may differ in columns that the plan does not know."""
    raw: bool = False
    """Rows may hold the items of a dataset, which are then collated as by a DataLoader."""
    transform: BatchFunction | None = None
    _labelled: set[bool] = field(default_factory=set)
    """Whether the batches delivered so far had labels."""

    @classmethod
    def checked(
        cls,
        op: Op,
        format: str,
        pad: Mapping[str, Any] | None,
        collate: Callable[[list[Any]], Any] | None,
        device: Any = None,
        normalize: Mapping[str, Normalize] | None = None,
        varlen: bool = False,
        transform: BatchFunction | None = None,
    ) -> "Collator":
        if pad is not None and not isinstance(pad, Mapping):
            raise ArgumentError(f"pad must be a dict from column to value, but it is {pad!r}.")
        check_columns("pad", pad or (), op.columns)
        if collate is not None and not callable(collate):
            raise ArgumentError(f"collate must be a function, but it is {collate!r}.")
        if pad and (collate is not None or format == "arrow"):
            raise ArgumentError('pad has no effect with collate or with format="arrow".')
        if transform is not None:
            check_transform(transform)
        raw = op.columns is None or ITEM in op.columns
        if collate is None and (pad or varlen or format in ("arrow", "jax")):
            if op.columns == (ITEM,):
                named = "pad" if pad else "varlen" if varlen else f"format={format!r}"
                raise ArgumentError(
                    f"{named} works on columns, but the source has raw=True. Give it columns=[...] "
                    "in place of that, or pass collate."
                )
            raw = False
        pads = {name: value for name, value in (pad or {}).items() if isinstance(value, Pad)}
        if varlen:
            _check_varlen(op, format, collate, pads)
        target = None
        if device is not None or normalize is not None:
            if format == "arrow":
                raise ArgumentError('device and normalize give tensors, but format is "arrow".')
            format, target = "torch", Device.checked(device, normalize)
            check_columns("normalize", normalize or (), None if collate or raw else op.columns)
        if format == "torch":
            torch_module()
        schema = op.properties.schema
        mixed = any(len(each.branches) > 1 for each in op.walk())
        seq2seq = any("labels" in step.ids for step in tokenize_steps(op))
        columns = ColumnCollator(
            fills={name: value for name, value in (pad or {}).items() if name not in pads},
            pads=pads,
            tokens=schema.tokens,
            types=schema.types,
            seq2seq=seq2seq and "labels" in schema.tokens,
            for_torch=format == "torch",
            has_device=target is not None,
            has_transform=transform is not None,
            unpadded=schema.unpadded,
            decoded=schema.decoded,
        )
        return cls(format, columns, collate, target, varlen, schema.shifted, mixed, raw, transform)

    def here(self) -> "Collator":
        """A collator for this process, and for the GPU that the calling thread has chosen."""
        return self if self.device is None else replace(self, device=self.device.here())

    def __call__(self, block: Block, edges: Sequence[int]) -> Iterable[Any]:
        """The batches between consecutive `edges` of a block. It runs on a worker thread.

        Each batch must then go through `deliver`. If there is a `transform`, it must go through
        that and `send` first.
        """
        batches = self._on_host(block, edges)
        if self.transform is not None:
            return map(Collated, batches, (block.origins[a:b] for a, b in pairwise(edges)))
        return batches if self.device is None else map(self.send, batches)

    def send(self, batch: Any) -> Any:
        if self.device is None:
            return batch
        # Sending rebuilds each list, which would lose the keys that `transform` set on `Records`.
        return self.device.send(batch), [records.collated for records in records_in(batch)]

    def deliver(self, batch: Any) -> Any:
        """Finish a batch. It runs on the user's thread."""
        if self.device is not None:
            sent, by_key = batch
            batch = self.device.receive(sent)
            for collated, records in zip(by_key, records_in(batch), strict=False):
                records.move(collated, self.device.target)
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
        if self.raw and ITEM in block.names:
            return (self._of_items(block.slice(start, stop)) for start, stop in pairwise(edges))
        return self._of_rows(block, edges)

    def _of_items(self, block: Block) -> Any:
        """Collate a raw dataset's items, unless a step has made other columns of them."""
        if block.present().keys() - {VALID} != {ITEM} or block.first_without(ITEM) is not None:
            (batch,) = self._of_rows(block, [0, len(block)])
            return batch
        items = owned(column.cells(block.get(ITEM)), keep_tensors=True)
        collate = self.collate or torch_module().utils.data.default_collate
        batch = _collated(collate, items, block.origins)
        if VALID not in block.names:
            return batch
        valid = np.array(column.cells(block.get(VALID)))
        if self.collate is None or self.format == "torch":
            valid = torch_module().from_numpy(valid)
        if not isinstance(batch, MutableMapping):
            return batch, valid
        batch[VALID] = valid
        return batch

    def _of_rows(self, block: Block, edges: Sequence[int]) -> Iterable[Any]:
        if (collate := self.collate) is not None:
            rows = block.with_objects(partial(owned, keep_tensors=True))[0].rows()
            return (_collated(collate, rows[a:b], block.origins[a:b]) for a, b in pairwise(edges))
        if self.format == "arrow":
            return [_arrow(block.slice(start, stop)) for start, stop in pairwise(edges)]

        columns = self.columns
        if self.varlen:
            each = (block.slice(start, stop) for start, stop in pairwise(edges))
            batches = [varlen_batch(some, columns.alone, shifted=self.shifted) for some in each]
        else:
            batches = columns.batches(block, edges)
        for batch in batches if columns.fills else ():
            columns.fill_nan(batch)
        return list(map(as_tensors, batches)) if self.format == "torch" else batches


def _collated(collate: Callable[[list[Any]], Any], rows: list[Any], origins: Origins) -> Any:
    try:
        with watched(UserCall("collate", origins.place, len(rows))):
            return collate(rows)
    except Exception as error:
        raise DataError(f"collate failed with {type(error).__name__}: {error}") from error


def _check_varlen(op: Op, format: str, collate: object, pads: Mapping[str, Pad]) -> None:
    if (pad := pads.get("input_ids")) and (pad.length or pad.multiple):
        raise ArgumentError(
            f"varlen takes the padding out, but pad['input_ids'] is {pad}. For batches of one "
            "shape, use pack."
        )
    if collate is not None or format == "arrow":
        raise ArgumentError('varlen has no effect with collate or with format="arrow".')
    if op.columns is not None and "input_ids" not in op.columns:
        problem = no_such_column("input_ids", op.columns)
        raise ArgumentError(f"varlen is for rows of one sequence of tokens, but {problem}")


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
