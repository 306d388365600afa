"""Transformers' Trainer, for pipelines and Loaders."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from feedline.data.block import Row
from feedline.distributed.steps import VALID
from feedline.errors import ArgumentError, DataError, LengthError, StateError, require
from feedline.integrations.torch import CheckpointGuard, Snapshot, check_world_size, gathered
from feedline.loader.loader import Loader
from feedline.pipeline import Pipeline, op_of
from feedline.text.pack import IGNORED

require("transformers", extra="transformers", purpose=__name__)
require("accelerate", extra="transformers", purpose=__name__)

import torch  # noqa: E402
import transformers  # noqa: E402
from accelerate.utils import recursively_apply  # noqa: E402

from feedline.integrations.accelerate import PreparedLoader  # noqa: E402


class Trainer(transformers.Trainer):
    """Takes a pipeline or a Loader wherever `transformers.Trainer` takes a data set.

    Rows are sharded once. Checkpoints hold the position, so a resume replays nothing and works on
    any number of processes. Saving raises if the processes no longer agree on the stream. Rows that
    are not `valid` count in no loss and no metric.

    A pipeline gets a Loader from the training arguments and `data_collator`. Pass a Loader to
    choose its options yourself.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        ours = isinstance(train_dataset, Pipeline | Loader)
        # The base class would refuse a pipeline for having no length.
        others = None if ours else train_dataset
        super().__init__(model, args, data_collator, others, *more, **options)
        self.train_dataset, self._given_collator = train_dataset, data_collator
        self.train_loader: Loader | None = None
        """The Loader that training reads, once it has begun. It has the `stats()`."""
        self._averages_tokens = False
        self._before_step: dict[int, Snapshot] = {}
        if ours:
            self.add_callback(FeedlinePosition())

    def get_train_dataloader(self) -> Any:
        data, args = self.train_dataset, self.args
        if not isinstance(data, Pipeline | Loader):
            return super().get_train_dataloader()
        options: dict[str, Any] = {"last": "drop" if args.dataloader_drop_last else "pad"}
        if isinstance(data, Pipeline) and args.max_steps <= 0:
            op = op_of(data, "Trainer")
            if not op.properties.endless and op.count() is None:
                options["steps_per_epoch"] = "count"
        self.train_loader = loader = self._loader(data, args.train_batch_size, **options)
        if args.max_steps <= 0 and not _has_length(loader):
            raise ArgumentError(
                "The schedule needs a number of steps, but the training data has no length. Set "
                "max_steps, or pass a Loader with steps_per_epoch."
            )
        self._guard, self._before_step = CheckpointGuard(args.world_size), {}
        return _TrainingBatches(loader, self._adapter())

    def get_batch_samples(self, *args: Any, **options: Any) -> Any:
        # A checkpoint on SIGTERM may come after a step's batches are fetched, but before the step.
        if self.train_loader is not None and self.args.enable_jit_checkpoint:
            self._before_step = {self.state.global_step: Snapshot.of(self.train_loader)}
        return super().get_batch_samples(*args, **options)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _TrainingBatches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if isinstance(data, Pipeline | Loader):
            return self._evaluation_batches(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Pipeline | Loader):
            return self._evaluation_batches(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _EvaluationBatches):
            return super().evaluation_loop(dataloader, *args, **options)
        usual, self.gather_function = self.gather_function, dataloader.gather  # type: ignore[has-type]
        try:
            output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.gather_function = usual
        return output._replace(num_samples=dataloader.rows)

    def prediction_step(self, *args: Any, **options: Any) -> Any:
        loss, *rest = super().prediction_step(*args, **options)
        if loss is not None and self._averages_tokens:
            # Each rank has its part of a mean over tokens, which must not be weighted by its rows.
            loss = self.accelerator.reduce(loss, "mean")
        return loss, *rest

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        result = super().compute_loss(model, inputs, *args, **options)
        if not isinstance(inputs, _PaddingInputs):
            return result
        return (result[0] * 0, *result[1:]) if isinstance(result, tuple) else result * 0

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        count = super()._get_num_items_in_batch(list(map(_as_counted, batch_samples)), device)
        self._averages_tokens = count is not None and self.args.average_tokens_across_devices
        return count

    def _save_checkpoint(self, *args: Any, **options: Any) -> None:
        # No callback is told of a save beforehand, and all ranks must take part in this.
        if (loader := self.train_loader) is not None:
            step = self.state.global_step
            state, digest = self._before_step.get(step) or Snapshot.of(loader)
            self._guard.check(f"step {step}", digest)
            saved = {"loader": gathered(loader, state)}
            self.state.stateful_callbacks[FeedlinePosition.__name__] = saved
        super()._save_checkpoint(*args, **options)

    def _evaluation_batches(self, data: Pipeline | Loader) -> "_EvaluationBatches":
        loader = self._loader(data, self.args.eval_batch_size, last="pad")
        if op_of(loader.pipeline, "Trainer").properties.endless and not _has_length(loader):
            raise ArgumentError("The data to evaluate on never ends. Limit it with take.")
        return _EvaluationBatches(loader, self._adapter(), self.accelerator)

    def _loader(self, data: Pipeline | Loader, batch_size: int, **options: Any) -> Loader:
        args, collator = self.args, self._given_collator
        peers = self.get_tp_size() * self.get_cp_size()
        if isinstance(data, Loader):
            check_world_size(data, args.world_size // peers, "Trainer")
            if collator is not None:
                raise ArgumentError(
                    "data_collator has no effect on a Loader, which makes its own batches. Pass "
                    "the pipeline, or give the Loader the collator as collate."
                )
            return data
        return Loader(
            data,
            batch_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
            rank=args.process_index // peers,
            world_size=args.world_size // peers,
            format="torch",
            collate=None if collator is None else partial(self._adapter().collate, collator),
            workers=args.dataloader_num_workers or None,
            **options,
        )

    def _adapter(self) -> "_InputAdapter":
        self._set_signature_columns_if_needed()
        return _InputAdapter(self._signature_columns if self.args.remove_unused_columns else None)


class FeedlinePosition(transformers.TrainerCallback):
    """Restores the position. Its name is its key in `trainer_state.json`, and so must stay.

    It holds nothing, since Trainer may replace it with a new one when it resumes.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        batches = context["train_dataloader"]
        if not state.global_step or args.ignore_data_skip:
            return
        if (saved := state.stateful_callbacks.get(type(self).__name__)) is None:
            raise StateError(
                "The checkpoint holds no position in the data: feedline's Trainer did not save "
                "it. Set ignore_data_skip=True to go on from the start of the data."
            )
        batches.loader.load_state_dict(saved["loader"])


def _as_counted(inputs: Any) -> Any:
    if not isinstance(inputs, _PaddingInputs):
        return inputs
    names = inputs.keys() & {"labels", "shift_labels"}
    return {name: inputs[name].new_full(inputs[name].shape, IGNORED) for name in names}


class _Inputs(dict[str, Any]):
    """The valid rows of a batch."""

    rows = 0


class _PaddingInputs(_Inputs):
    """A batch with no valid row. Its rank must still run the model, to keep step with the others.

    The difference is in the type because Trainer copies a batch, and keeps only its type.
    """


@dataclass(frozen=True)
class _InputAdapter:
    columns: Collection[str] | None
    """Those that the model takes. None for all."""

    def __call__(self, batch: Any) -> _Inputs:
        if isinstance(batch, _Inputs):
            return batch
        if not isinstance(batch, Mapping):
            raise DataError(f"Trainer needs batches that are dicts, but one is {batch!r:.60}.")
        values = {name: _tensor(each) for name, each in self._model_columns(batch).items()}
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

    def collate(self, collator: Callable[[list[Row]], Any], rows: list[Row]) -> _Inputs:
        kept = [row for row in rows if row.get(VALID, True)]
        return _inputs(collator([self._model_columns(row) for row in kept or rows[:1]]), len(kept))

    def _model_columns(self, values: Mapping[str, Any]) -> dict[str, Any]:
        names = (name for name in values if self.columns is None or name in self.columns)
        return {name: values[name] for name in names if name != VALID}


def _inputs(values: Mapping[str, Any], rows: int) -> _Inputs:
    inputs = _Inputs(values) if rows else _PaddingInputs(values)
    inputs.rows = rows
    return inputs


def _tensor(values: Any) -> Any:
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def _taken(values: Any, rows: list[int], among: int) -> Any:
    if torch.is_tensor(values) and values.shape[:1] == (among,):
        return values[rows]
    is_column = isinstance(values, list) and len(values) == among
    return [values[row] for row in rows] if is_column else values


class _TrainingBatches:
    """Each of Trainer's epochs goes on where the last one stopped, so no row is lost or repeated.

    There is no `set_epoch`: after a resume, Trainer would call it with an epoch that is past.
    """

    def __init__(self, loader: Loader, adapter: _InputAdapter) -> None:
        self.loader, self._adapter = loader, adapter

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[_Inputs]:
        self.loader.load_state_dict(self.loader.state_dict())
        return map(self._adapter, self.loader)


class _EvaluationBatches(PreparedLoader):
    """Always the first epoch, so that evaluations can be compared."""

    def __init__(self, loader: Loader, adapter: _InputAdapter, accelerator: Any) -> None:
        super().__init__(loader, accelerator.device)
        self._adapter, self._accelerator = adapter, accelerator
        self._counts: list[int] = []
        self.rows = 0
        """The valid rows so far, on all ranks together."""

    def __iter__(self) -> Iterator[_Inputs]:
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

    def _converted(self, batch: Any) -> _Inputs:
        inputs = self._adapter(batch)
        mine = torch.tensor([[self.loader.rank, inputs.rows]], device=self._device)
        pairs = self._accelerator.gather(mine).tolist()
        ranks = [rank for rank, _ in pairs]
        # Tensor-parallel peers have the same rows, which count once.
        self._counts = [n if ranks.index(rank) == at else 0 for at, (rank, n) in enumerate(pairs)]
        self.rows += sum(self._counts)
        return inputs


def _has_length(loader: Loader) -> bool:
    try:
        len(loader)
    except LengthError:
        return False
    return True
