"""From a Loader's batch to the inputs of a Transformers model."""

import copy
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from feedline.data.block import Row
from feedline.distributed.steps import VALID
from feedline.errors import DataError
from feedline.loader.loader import Loader
from feedline.order.hashing import derive

_GENERATORS: list[tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]] = [
    (random.getstate, random.setstate, random.seed),
    (np.random.get_state, np.random.set_state, np.random.seed),
    (torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed),
]
"""How to save, restore and seed each global one. `torch.manual_seed` would seed the GPUs too."""


class Inputs(dict[str, Any]):
    """The valid rows of a batch."""

    rows = 0

    @staticmethod
    def of(values: Mapping[str, Any], rows: int) -> "Inputs":
        inputs = Inputs(values) if rows else PaddingInputs(values)
        inputs.rows = rows
        return inputs


class PaddingInputs(Inputs):
    """A batch with no valid row. Its rank must still run the model, to keep step with the others.

    The difference is in the type because Trainer copies a batch, and keeps only its type.
    """


def valid_inputs(batch: Any, columns: Collection[str] | None) -> Inputs:
    """The batch's valid rows, as tensors. `columns` are those to keep, or None for all."""
    if not isinstance(batch, Mapping):
        raise DataError(f"Trainer needs batches that are dicts, but one is {batch!r:.60}.")
    values = {name: _tensor(each) for name, each in _selected(batch, columns).items()}
    if "label" in values and "labels" not in values:  # As Trainer's own collators do.
        values["labels"] = values.pop("label")
    if VALID not in batch:
        sizes = (len(x) for x in values.values() if torch.is_tensor(x) and x.ndim)
        return Inputs.of(values, next(sizes, 1))
    valid = torch.as_tensor(batch[VALID])
    kept = valid.nonzero().flatten().tolist()
    if len(kept) < len(valid):
        values = {name: _taken(x, kept or [0], len(valid)) for name, x in values.items()}
    joined = "cu_seq_lens_q" in batch and len(batch["input_ids"]) < len(valid)  # By `varlen`.
    return Inputs.of(values, min(len(kept), 1) if joined else len(kept))


def gather_rows(tensor: Any, counts: Sequence[int], gather: Callable[[Any], Any]) -> Any:
    """The first `counts[rank]` rows of each rank's tensor, by a `gather` that needs equal sizes."""
    width = max(1, *counts)
    parts = gather(tensor[torch.arange(width) % len(tensor)]).split(width)
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


class SeededCollator:
    """Runs a `data_collator` so that its random numbers follow from the place in the stream.

    A collator draws from the global generators, as dropout does. All threads share those, so only
    the trainer's thread can seed them and put them back. With `ahead`, a collator that draws
    nothing for its first batch runs on the workers from then on.
    """

    def __init__(
        self, collator: Callable[[list[Row]], Any], columns: Collection[str] | None, ahead: bool
    ) -> None:
        self._seed = ""
        if isinstance(collator, transformers.DataCollatorForLanguageModeling):
            # With a seed it keeps a generator of its own, which a resume would start again.
            self._seed, collator = str(collator.seed), copy.copy(collator)
            collator.seed = collator.generator = None  # type: ignore[attr-defined]
        self._collator, self._columns = collator, columns
        self._undecided, self._on_workers = ahead, False

    def start(self, rows: list[Row]) -> Inputs | list[Row]:
        """Runs on a worker thread. Each result must go through `finish`."""
        return self._collated(rows) if self._on_workers else rows

    def finish(self, batch: Inputs | list[Row], loader: Loader) -> Inputs:
        """Runs on the trainer's thread, for the batch that `loader` has just given."""
        if isinstance(batch, Inputs):
            return batch
        saved = [save() for save, _, _ in _GENERATORS]
        key = derive(loader.digest(), loader.rank, self._seed)
        try:
            for number, (_, _, seed) in enumerate(_GENERATORS):
                seed(derive(key, number) >> 32)  # NumPy's takes 32 bits.
            before = _generator_states() if self._undecided else None
            inputs = self._collated(batch)
            if self._undecided:
                self._undecided, self._on_workers = False, _generator_states() == before
            return inputs
        finally:
            for state, (_, restore, _) in zip(saved, _GENERATORS, strict=True):
                restore(state)

    def _collated(self, rows: list[Row]) -> Inputs:
        kept = [row for row in rows if row.get(VALID, True)]
        selected = [_selected(row, self._columns) for row in kept or rows[:1]]
        return Inputs.of(self._collator(selected), len(kept))


def _generator_states() -> tuple[Any, ...]:
    python, (_, key, *numpy), pytorch = (save() for save, _, _ in _GENERATORS)
    return python, key.tolist(), numpy, pytorch.tolist()


def _selected(values: Mapping[str, Any], columns: Collection[str] | None) -> dict[str, Any]:
    names = (name for name in values if columns is None or name in columns)
    return {name: values[name] for name in names if name != VALID}


def _tensor(values: Any) -> Any:
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def _taken(values: Any, rows: list[int], among: int) -> Any:
    if torch.is_tensor(values) and values.shape[:1] == (among,):
        return values[rows]
    is_column = isinstance(values, list) and len(values) == among
    return [values[row] for row in rows] if is_column else values
