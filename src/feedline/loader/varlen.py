"""The inputs of variable-length attention, by the names and in the types of Transformers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.block import Block
from feedline.data.packed import IGNORED
from feedline.distributed.steps import VALID
from feedline.errors import DataError, no_such_column
from feedline.text.labels import LOSS_MASKS, Sequences, TokenRowError, filled, has_cells

BatchDict = dict[str, Any]


def varlen_inputs(position_ids: NDArray[Any]) -> BatchDict:
    """The rows count as laid end to end. A sequence starts with each row, and at each position 0.

    >>> inputs = varlen_inputs(np.array([[0, 1, 0], [0, 1, 2]]))
    >>> inputs["cu_seq_lens_q"].tolist(), inputs["max_length_q"], inputs["seq_idx"].tolist()
    ([0, 2, 3, 6], 3, [[0, 0, 1], [2, 2, 2]])
    """
    first = position_ids == 0
    first[:, :1] = True
    edges = np.append(np.flatnonzero(first), first.size).astype(np.int32)
    lengths = np.diff(edges)
    longest = int(lengths.max(initial=0))
    return {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": np.repeat(np.arange(len(lengths), dtype=np.int32), lengths).reshape(first.shape),
    }


def varlen_batch(block: Block, padded: Callable[[Block], BatchDict], *, shifted: bool) -> BatchDict:
    """Packed rows keep their shape. Documents lose their padding, and become one long row."""
    if not has_cells(block, "input_ids").all():
        raise DataError(f"varlen: {no_such_column('input_ids', block.present())}")
    batch = padded(block) if "position_ids" in block.names else None
    if batch is None or "attention_mask" in batch or not has_cells(block, "position_ids").all():
        batch = _flattened(block, padded, shifted)
    if not shifted and "labels" in batch:  # As `pack` has it.
        for name in batch.keys() & {"position_ids", *LOSS_MASKS}:
            if np.shape(batch[name]) == np.shape(batch["labels"]):
                batch["labels"][batch[name] == 0] = IGNORED
    return batch | varlen_inputs(batch["position_ids"])


def _flattened(block: Block, padded: Callable[[Block], BatchDict], shifted: bool) -> BatchDict:
    try:
        rows = Sequences.of(block)
        rows.beside("labels")
        padding = rows.masked(["attention_mask"])
    except TokenRowError as error:
        raise DataError(
            f"varlen joins the rows of a batch end to end, but in one of them {error.args[1]}."
        ) from error
    batch = padded(filled(block, ["position_ids", "labels"], shift=shifted))
    batch.pop("attention_mask", None)
    real = np.arange(batch["input_ids"].shape[1]) < rows.lengths[:, None]
    real.reshape(-1)[np.flatnonzero(real)[padding]] = False
    if not shifted:  # No document's first token follows from the document before it.
        batch["labels"][real & (real.cumsum(axis=1) == 1)] = IGNORED
    if VALID in batch:
        batch["labels"][~batch[VALID]] = IGNORED
    for name, values in list(batch.items()):
        as_long = np.array_equal(batch.get(f"{name}_length", rows.lengths), rows.lengths)
        if as_long and getattr(values, "shape", ())[:2] == real.shape:
            batch[name] = values[real][None]
    return batch
