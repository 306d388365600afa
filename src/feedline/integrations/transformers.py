"""Transformers' Trainer and Seq2SeqTrainer, for pipelines and Loaders."""

import json
from collections.abc import Callable, Collection, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias

from feedline.data.packed import IGNORED
from feedline.errors import ArgumentError, LengthError, StateError, require
from feedline.integrations.internals import check_internals
from feedline.integrations.torch import CheckpointGuard, Snapshot, check_world_size, gathered
from feedline.loader.loader import Loader
from feedline.pipeline import Pipeline, op_of
from feedline.sources.objects.values import ITEM

require("transformers", extra="transformers", purpose=__name__)
require("accelerate", extra="transformers", purpose=__name__)

import torch  # noqa: E402
import transformers  # noqa: E402
from accelerate.utils import recursively_apply  # noqa: E402
from transformers.trainer_utils import get_last_checkpoint  # noqa: E402

from feedline.integrations import causal  # noqa: E402
from feedline.integrations.accelerate import PreparedLoader  # noqa: E402
from feedline.integrations.inputs import (  # noqa: E402
    Inputs,
    PaddingInputs,
    SeededCollator,
    gather_rows,
    valid_inputs,
)

_Adapter: TypeAlias = Callable[[Any], Inputs]
_INTERNALS = ("_save_checkpoint", "_get_num_items_in_batch", "_set_signature_columns_if_needed")
"""No callback runs before a save, and no public method counts tokens or names the kept columns."""


class BaseTrainer(transformers.Trainer):
    """What the trainers share. It comes before a library's own trainer in a list of bases."""

    train_loader: Loader | None = None
    """The Loader that training reads, once it has begun. It has the `stats()`."""
    strict = True
    """For `Loader.load_state_dict`, when training resumes."""
    _position: Any = None
    """The Loader's state in the checkpoint that `train` is resuming from."""
    _averages_tokens = False
    _isolation_unchecked = False

    def _take_over(self, data_collator: Any, train_dataset: Any) -> None:
        """Finish a constructor, in which the library's own was not shown the pipeline."""
        check_internals("transformers", transformers.Trainer, *_INTERNALS)
        check_internals("transformers", self, "_signature_columns", "gather_function")
        if isinstance(train_dataset, Pipeline | Loader):
            self.train_dataset = train_dataset
        self._given_collator, self._first_collator = data_collator, self.data_collator
        self._before_step: dict[int, Snapshot] = {}
        self.add_callback(FeedlinePosition())

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        # Trainer plans its epochs by the Loader's length before any callback runs. That length is
        # known only from the state, which may be of an earlier version of a table.
        folder = resume_from_checkpoint
        folder = get_last_checkpoint(self.args.output_dir) if folder is True else folder
        path = Path(folder or "", "trainer_state.json")
        if folder and not self.args.ignore_data_skip and path.is_file():
            callbacks = json.loads(path.read_bytes()).get("stateful_callbacks") or {}
            self._position = callbacks.get(FeedlinePosition.__name__, {}).get("loader")
        try:
            return super().train(resume_from_checkpoint, *args, **options)
        finally:
            self._position = None

    def get_train_dataloader(self) -> Any:
        data, args = self.train_dataset, self.args
        if not isinstance(data, Pipeline | Loader):
            self.train_loader = None
            return super().get_train_dataloader()
        options: dict[str, Any] = {"last": "drop" if args.dataloader_drop_last else "pad"}
        if isinstance(data, Pipeline) and args.max_steps <= 0:
            op = op_of(data, "Trainer")
            if not op.properties.endless and op.count() is None:
                # No step is short then, so there is nothing to pad.
                last = "drop" if args.dataloader_drop_last else "keep"
                options = {"steps_per_epoch": "count", "last": last}
        loader, adapter = self._read(data, args.train_batch_size, **options)
        self.train_loader = loader
        if self._position is not None:
            loader.load_state_dict(self._position, strict=self.strict)
        if args.max_steps <= 0 and not _has_length(loader):
            raise ArgumentError(
                "The schedule needs a number of steps, but the training data has no length. Set "
                "max_steps, or pass a Loader with steps_per_epoch."
            )
        self._guard, self._before_step = CheckpointGuard(args.world_size), {}
        return _TrainingBatches(loader, adapter)

    def get_batch_samples(self, *args: Any, **options: Any) -> Any:
        # A checkpoint on SIGTERM may come after a step's batches are fetched, but before the step.
        if self.train_loader is not None and getattr(self.args, "enable_jit_checkpoint", False):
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
        self._averages_tokens = False  # Not every trainer counts tokens in this step.
        loss, *rest = super().prediction_step(*args, **options)
        if loss is not None and self._averages_tokens:
            # Each rank has its part of a mean over tokens, which must not be weighted by its rows.
            loss = self.accelerator.reduce(loss, "mean")
        return loss, *rest

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if self._isolation_unchecked:
            self._isolation_unchecked = False
            causal.warn_if_documents_mix(self, model, inputs)
        shifted = isinstance(inputs, Inputs) and "shift_labels" in inputs
        if shifted and causal.is_language_model(self.model) and not self.compute_loss_func:
            # Label smoothing and some models know only `labels`, which they shift.
            inputs = type(inputs)(inputs, labels=causal.unshifted(inputs["shift_labels"]))
        result = super().compute_loss(model, inputs, *args, **options)
        if not isinstance(inputs, PaddingInputs):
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
        loader, adapter = self._read(data, self.args.eval_batch_size, last="pad")
        if op_of(loader.pipeline, "Trainer").properties.endless and not _has_length(loader):
            raise ArgumentError("The data to evaluate on never ends. Limit it with take.")
        return _EvaluationBatches(loader, adapter, self.accelerator)

    def _read(
        self, data: Pipeline | Loader, batch_size: int, **options: Any
    ) -> tuple[Loader, _Adapter]:
        """The Loader, and what makes the model's inputs from the batch that it has just given."""
        args, peers = self.args, self.get_tp_size() * causal.context_parallel_size(self)
        if isinstance(data, Loader):
            check_world_size(data, args.world_size // peers, "Trainer")
            if self._given_collator is not None:
                raise ArgumentError(
                    "data_collator has no effect on a Loader, which makes its own batches. Pass "
                    "the pipeline, or give the Loader the collator as collate."
                )
            return data, self._adapter(data, None)
        if op_of(data, "Trainer").columns == (ITEM,):  # A dataset's items are its rows here.
            data = data.map(itemgetter(ITEM))
        collator = None
        if self._given_collator is not None or self.data_collator is not self._first_collator:
            ahead = args.dataloader_num_workers > 0
            collator = SeededCollator(self.data_collator, self._columns(), ahead)
        loader = Loader(
            data,
            batch_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
            rank=args.process_index // peers,
            world_size=args.world_size // peers,
            format="torch",
            collate=None if collator is None else collator.start,
            workers=args.dataloader_num_workers or None,
            **options,
        )
        return loader, self._adapter(loader, collator)

    def _adapter(self, loader: Loader, collator: SeededCollator | None) -> _Adapter:
        op, columns = op_of(loader.pipeline, "Trainer"), self._columns()
        is_causal = causal.is_language_model(self.model)
        packed, shifted = is_causal and causal.is_packed(op), op.properties.schema.shifted
        if is_causal and shifted and collator is not None:
            raise ArgumentError(
                "The pipeline has shift=True, but data_collator may replace or move its labels. "
                "Packed rows need no collator. Leave out one of the two."
            )
        # Before version 5, Trainer leaves the cache on, which turns off the mask between documents.
        has_cache = is_causal and not hasattr(self.args, "use_cache")
        checked = False

        def adapted(batch: Any) -> Inputs:
            nonlocal checked
            if collator is None:
                inputs = valid_inputs(batch, columns)
            else:
                batch = inputs = collator.finish(batch, loader)
            inputs = self._completed(inputs)
            if is_causal and shifted and "labels" in inputs:
                inputs["shift_labels"] = inputs["labels"]
            asked = is_causal and causal.VARLEN[0] in batch
            wanted = asked or causal.VARLEN[0] in inputs or (packed and self._needs_varlen())
            if wanted and "position_ids" in inputs:
                inputs |= causal.varlen(inputs["position_ids"])  # Rows may have been dropped.
            if has_cache and (packed or "position_ids" in inputs):
                inputs.setdefault("use_cache", False)
            if (packed or asked) and not checked:
                self._isolation_unchecked = checked = True
            return inputs

        return adapted

    def _columns(self) -> Collection[str] | None:
        """The columns that reach the model, or None for all."""
        self._set_signature_columns_if_needed()
        return self._signature_columns if self.args.remove_unused_columns else None

    def _completed(self, inputs: Inputs) -> Inputs:
        """Does what the trainer's default collator would, beyond padding."""
        return inputs

    def _needs_varlen(self) -> bool:
        """From positions alone, flash attention finds documents only in a batch of one row."""
        check_internals("transformers", self.model.config, "_attn_implementation")
        return "flash" in self.model.config._attn_implementation


class Trainer(BaseTrainer):
    """Transformers' `Trainer`, which also takes a pipeline or a Loader for any data set.

    Rows are sharded once. Checkpoints hold the position, so a resume replays nothing and works on
    any number of processes. Saving raises `DataError` if the processes disagree on the stream.
    Rows that are not `valid` count in no loss and no metric.

    A pipeline gets a Loader that is made from the training arguments. Pass a Loader to choose its
    options yourself.

    Args:
        model: The model to train.
        args: The `TrainingArguments`.
        data_collator: Makes a batch from a list of rows. With None, a pipeline's rows are padded
            by its Loader. A Loader makes its own batches, and takes none.
        train_dataset: A pipeline, a Loader, or anything that the base class takes.
        *more: Further arguments of the base class.
        **options: Further arguments of the base class. `eval_dataset` may also be a pipeline or a
            Loader.

    Attributes:
        train_loader: The Loader that training reads, once it has begun. It has the `stats()`.
        strict: As for `Loader.load_state_dict`, when training resumes. Set it before `train`.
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
        # The base class would refuse a pipeline for having no length.
        others = None if isinstance(train_dataset, Pipeline | Loader) else train_dataset
        super().__init__(model, args, data_collator, others, *more, **options)
        self._take_over(data_collator, train_dataset)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """Transformers' `Seq2SeqTrainer`, which also takes a pipeline or a Loader for any data set.

    It has the guarantees of `Trainer`, and can evaluate by generation.

    Args:
        model: The model to train.
        args: The `Seq2SeqTrainingArguments`.
        data_collator: As for `Trainer`. Rows need no `DataCollatorForSeq2Seq`.
        train_dataset: A pipeline, a Loader, or anything that the base class takes.
        *more: Further arguments of the base class.
        **options: Further arguments of the base class, as for `Trainer`.
    """

    def _completed(self, inputs: Inputs) -> Inputs:
        inputs.pop("labels_attention_mask", None)
        # Label smoothing hides the labels from the model, which would else make these itself.
        prepare = getattr(self.model, "prepare_decoder_input_ids_from_labels", None)
        if prepare and inputs.get("labels") is not None and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = prepare(labels=inputs["labels"])
        return inputs


class FeedlinePosition(transformers.TrainerCallback):
    """Refuses a checkpoint without a position.

    Its name is its key in `trainer_state.json`, and so must stay. It holds nothing, since Trainer
    may replace it with a new one when it resumes.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        batches = context["train_dataloader"]
        if not isinstance(batches, _TrainingBatches):
            return
        if not state.global_step or args.ignore_data_skip:
            return
        if type(self).__name__ not in state.stateful_callbacks:
            raise StateError(
                "The checkpoint holds no position in the data: feedline's Trainer did not save "
                "it. Set ignore_data_skip=True to go on from the start of the data."
            )


def _as_counted(inputs: Any) -> Any:
    """The inputs as the count of tokens should see them: a padding batch has no labels."""
    if not isinstance(inputs, PaddingInputs):
        return inputs
    names = inputs.keys() & {"labels", "shift_labels"}
    return {name: inputs[name].new_full(inputs[name].shape, IGNORED) for name in names}


class _TrainingBatches:
    """Each of Trainer's epochs goes on where the last one stopped, so no row is lost or repeated.

    There is no `set_epoch`: after a resume, Trainer would call it with an epoch that is past.
    """

    def __init__(self, loader: Loader, adapter: _Adapter) -> None:
        self.loader, self._adapter = loader, adapter

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Inputs]:
        # A new iterator starts at the position last set, so set it to where the loader is.
        self.loader.load_state_dict(self.loader.state_dict())
        return map(self._adapter, self.loader)


class _EvaluationBatches(PreparedLoader):
    """Always the first epoch, so that evaluations can be compared."""

    def __init__(self, loader: Loader, adapter: _Adapter, accelerator: Any) -> None:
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
        return recursively_apply(gather_rows, values, self._counts, self._accelerator.gather)

    def _converted(self, batch: Any) -> Inputs:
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


def _skip_first_batches(usual: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    is_ours = isinstance(dataloader, _TrainingBatches)
    return dataloader if is_ours else usual(dataloader, num_batches)


if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    # Versions without that hook call this function on a resume. Other loaders still reach it.
    check_internals("transformers", transformers.trainer, "skip_first_batches")
    transformers.trainer.skip_first_batches = partial(
        _skip_first_batches, transformers.trainer.skip_first_batches
    )
