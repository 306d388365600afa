"""A Loader's batches as the inputs of a Transformers model."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from feedline.data.block import Row
from feedline.distributed.steps import VALID
from feedline.errors import DataError, LengthError
from feedline.integrations.accelerate import PreparedLoader
from feedline.loader.loader import Loader


class Inputs(dict[str, Any]):
    """The valid rows of a batch."""

    rows = 0


class Filler(Inputs):
    """A batch with no valid row. Its rank must still run the model, to keep step with the others.

    The difference is in the type because Trainer copies a batch, and keeps only its type.
    """


@dataclass(frozen=True)
class Adapter:
    columns: Collection[str] | None
    """Those that the model takes. None for all."""

    def __call__(self, batch: Any) -> Inputs:
        if isinstance(batch, Inputs):
            return batch
        if not isinstance(batch, Mapping):
            raise DataError(f"Trainer needs batches that are dicts, but one is {batch!r:.60}.")
        values = {name: _tensor(each) for name, each in self._wanted(batch).items()}
        if "label" in values and "labels" not in values:  # As Trainer's own collators do.
            values["labels"] = values.pop("label")
        if VALID not in batch:
            sizes = (len(x) for x in values.values() if torch.is_tensor(x) and x.ndim)
            return _inputs(values, next(sizes, 1))
        valid = torch.as_tensor(batch[VALID])
        kept = valid.nonzero().flatten().tolist()
        if len(kept) < len(valid):
            values = {name: _taken(x, kept or [0], len(valid)) for name, x in values.items()}
        return _inputs(values, len(kept))

    def collate(self, collator: Callable[[list[Row]], Any], rows: list[Row]) -> Inputs:
        kept = [row for row in rows if row.get(VALID, True)]
        return _inputs(collator([self._wanted(row) for row in kept or rows[:1]]), len(kept))

    def _wanted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        names = (name for name in values if self.columns is None or name in self.columns)
        return {name: values[name] for name in names if name != VALID}


def _inputs(values: Mapping[str, Any], rows: int) -> Inputs:
    inputs = Inputs(values) if rows else Filler(values)
    inputs.rows = rows
    return inputs


def _tensor(values: Any) -> Any:
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def _taken(values: Any, rows: list[int], among: int) -> Any:
    if torch.is_tensor(values) and values.shape[:1] == (among,):
        return values[rows]
    is_column = isinstance(values, list) and len(values) == among
    return [values[row] for row in rows] if is_column else values


class TrainingBatches:
    """Each of Trainer's epochs goes on where the last one stopped, so no row is lost or repeated.

    There is no `set_epoch`: after a resume, Trainer would call it with an epoch that is past.
    """

    def __init__(self, loader: Loader, adapter: Adapter) -> None:
        self.loader, self._adapter = loader, adapter

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Inputs]:
        self.loader.load_state_dict(self.loader.state_dict())
        return map(self._adapter, self.loader)


class EvaluationBatches(PreparedLoader):
    """Always the first epoch, so that evaluations can be compared."""

    def __init__(self, loader: Loader, adapter: Adapter, accelerator: Any) -> None:
        super().__init__(loader, accelerator.device)
        self._adapter, self._accelerator = adapter, accelerator
        self._counts: list[int] = []
        self.rows = 0
        """The valid rows so far, on all ranks together."""

    def __iter__(self) -> Iterator[Inputs]:
        self.loader.set_epoch(0)
        self.rows = 0
        return super().__iter__()

    def gather(self, values: Any) -> Any:
        """The valid rows of this step from all ranks, which may each have a different number.

        A loss comes repeated to the nominal batch size, and is cut or repeated to fit.
        """
        width = max(1, *self._counts)

        def of_all(tensor: Any) -> Any:
            mine = tensor[torch.arange(width) % len(tensor)]
            parts = self._accelerator.gather(mine).split(width)
            return torch.cat([part[:n] for part, n in zip(parts, self._counts, strict=True)])

        return recursively_apply(of_all, values)

    def _converted(self, batch: Any) -> Inputs:
        inputs = self._adapter(batch)
        mine = torch.tensor([[self.loader.rank, inputs.rows]], device=self._device)
        pairs = self._accelerator.gather(mine).tolist()
        ranks = [rank for rank, _ in pairs]
        # Tensor-parallel peers have the same rows, which count once.
        self._counts = [n if ranks.index(rank) == at else 0 for at, (rank, n) in enumerate(pairs)]
        self.rows += sum(self._counts)
        return inputs


def has_length(loader: Loader) -> bool:
    try:
        len(loader)
    except LengthError:
        return False
    return True
