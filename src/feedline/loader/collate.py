"""From a block to batches that the user owns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa

from feedline.data import column
from feedline.data.block import Block, Row
from feedline.data.inference import REFUSALS
from feedline.errors import ArgumentError, DataError, check_columns, no_such_column, warn
from feedline.loader.columns import ColumnCollator
from feedline.loader.device import Device, torch_module
from feedline.loader.padding import Pad
from feedline.loader.tensors import as_tensors
from feedline.loader.varlen import varlen_batch
from feedline.media.image.options import Normalize
from feedline.plan.logical import Op
from feedline.runtime.task import UserCall, watched
from feedline.sources.python import owned
from feedline.text.labels import FILLED, filled, has_cells, partly_present
from feedline.text.tokenize import tokenize_steps


@dataclass(frozen=True)
class Collator:
    """What a batch looks like depends on its own rows alone, never on the rest of the block."""

    form: str
    columns: ColumnCollator
    collate: Callable[[list[Row]], Any] | None
    device: Device | None
    varlen: bool = False
    shifted: bool = False
    mixed: bool = False
    """Rows come from several pipelines, which may differ in columns that the plan does not know."""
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
        pads = {name: value for name, value in (pad or {}).items() if isinstance(value, Pad)}
        if varlen:
            _check_varlen(op, form, collate, pads)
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
        seq2seq = any("labels" in step.ids for step in tokenize_steps(op))
        columns = ColumnCollator(
            fills={name: value for name, value in (pad or {}).items() if name not in pads},
            pads=pads,
            tokens=schema.tokens,
            types=schema.types,
            seq2seq=seq2seq and "labels" in schema.tokens,
            for_torch=form == "torch",
            has_device=target is not None,
        )
        return cls(form, columns, collate, target, varlen, schema.shifted, mixed)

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

        columns = self.columns
        if self.varlen:
            each = (block.slice(start, stop) for start, stop in pairwise(edges))
            batches = [varlen_batch(some, columns.alone, shifted=self.shifted) for some in each]
        else:
            batches = columns.batches(block, edges)
        for batch in batches if columns.fills else ():
            columns.fill_nan(batch)
        return list(map(as_tensors, batches)) if self.form == "torch" else batches

    def _collated(self, rows: list[Row], block: Block, start: int, stop: int) -> Any:
        assert self.collate is not None
        try:
            with watched(UserCall("collate", block.origins[start:stop].place, stop - start)):
                return self.collate(rows[start:stop])
        except Exception as error:
            raise DataError(f"collate failed with {type(error).__name__}: {error}") from error


def _check_varlen(op: Op, form: str, collate: object, pads: Mapping[str, Pad]) -> None:
    if (pad := pads.get("input_ids")) and (pad.length or pad.multiple):
        raise ArgumentError(
            f"varlen takes the padding out, but pad['input_ids'] is {pad}. For batches of one "
            "shape, use pack."
        )
    if collate is not None or form == "arrow":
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
