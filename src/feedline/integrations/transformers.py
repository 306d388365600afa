"""Transformers' Trainer, for pipelines and Loaders."""

from functools import partial
from typing import Any

from feedline.errors import ArgumentError, StateError, require
from feedline.integrations.torch import CheckpointGuard, Snapshot, check_world_size, gathered
from feedline.loader.loader import Loader
from feedline.pipeline import Pipeline, op_of
from feedline.text.pack import IGNORED

require("transformers", extra="transformers", purpose=__name__)
require("accelerate", extra="transformers", purpose=__name__)

import transformers  # noqa: E402

from feedline.integrations.transformers_batches import (  # noqa: E402
    Adapter,
    EvaluationBatches,
    Filler,
    TrainingBatches,
    has_length,
)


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
        if args.max_steps <= 0 and not has_length(loader):
            raise ArgumentError(
                "The schedule needs a number of steps, but the training data has no length. Set "
                "max_steps, or pass a Loader with steps_per_epoch."
            )
        self._guard, self._before_step = CheckpointGuard(args.world_size), {}
        return TrainingBatches(loader, self._adapter())

    def get_batch_samples(self, *args: Any, **options: Any) -> Any:
        # A checkpoint on SIGTERM may come after a step's batches are fetched, but before the step.
        if self.train_loader is not None and self.args.enable_jit_checkpoint:
            self._before_step = {self.state.global_step: Snapshot.of(self.train_loader)}
        return super().get_batch_samples(*args, **options)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainingBatches):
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
        if not isinstance(dataloader, EvaluationBatches):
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
        if not isinstance(inputs, Filler):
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

    def _evaluation_batches(self, data: Pipeline | Loader) -> EvaluationBatches:
        loader = self._loader(data, self.args.eval_batch_size, last="pad")
        if op_of(loader.pipeline, "Trainer").properties.endless and not has_length(loader):
            raise ArgumentError("The data to evaluate on never ends. Limit it with take.")
        return EvaluationBatches(loader, self._adapter(), self.accelerator)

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

    def _adapter(self) -> Adapter:
        self._set_signature_columns_if_needed()
        return Adapter(self._signature_columns if self.args.remove_unused_columns else None)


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
    if not isinstance(inputs, Filler):
        return inputs
    names = inputs.keys() & {"labels", "shift_labels"}
    return {name: inputs[name].new_full(inputs[name].shape, IGNORED) for name in names}
