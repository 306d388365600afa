"""TRL's SFTTrainer and DPOTrainer, for pipelines and Loaders."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from feedline.data.packed import IGNORED
from feedline.errors import ArgumentError, DataError, listed, require, warn
from feedline.loader.loader import Loader
from feedline.pipeline import Pipeline
from feedline.text.labels import LOSS_MASKS

require("trl", extra="trl", purpose=__name__)

import datasets  # noqa: E402
import torch  # noqa: E402
import trl  # noqa: E402
from torch.nn.functional import pad  # noqa: E402
from torch.nn.utils.rnn import pad_sequence  # noqa: E402

from feedline.integrations import causal  # noqa: E402
from feedline.integrations.accelerate import PreparedLoader  # noqa: E402
from feedline.integrations.inputs import Inputs, PaddingInputs, gather_rows  # noqa: E402
from feedline.integrations.internals import check_internals  # noqa: E402
from feedline.integrations.transformers import BaseTrainer  # noqa: E402

_PACK = 'Call pack(length, mode="whole") on it.'
_BYPASSED = {
    "chat_template_path": "Pass the template to tokenize, as chat_template.",
    "dataset_num_proc": "Set dataloader_num_workers.",
    "dataset_text_field": "Pass it to tokenize, as column.",
    "eos_token": "Pass it to tokenize, as eos.",
    "eval_packing": _PACK,
    "group_by_length": "Call batch_by_length on it.",
    "packing": _PACK,
    "packing_strategy": _PACK,
    "precompute_ref_batch_size": "Store ref_chosen_logps and ref_rejected_logps in its rows.",
    "shuffle_dataset": "Call shuffle on it.",
}
"""The settings that only shape a Dataset, each with what does the same for a pipeline."""
_SIDES = ("chosen", "rejected")
_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")


class _TrlTrainer(BaseTrainer):
    """TRL prepares only its own data sets. A pipeline has done that work itself."""

    def _stand_in(self, data: Any) -> Any:
        """TRL's constructors want a Dataset, and look at its first row."""
        self._placeholder = datasets.Dataset.from_dict({"input_ids": [[0]]})
        return self._placeholder if isinstance(data, Pipeline | Loader) else data

    def _is_ours(self, data: Any) -> bool:
        return isinstance(data, Pipeline | Loader) or data is self._placeholder

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset if self._is_ours(dataset) else super()._prepare_dataset(dataset, *args)

    def _read(self, *args: Any, **options: Any) -> Any:
        settings = self.args
        if settings.max_length is not None and settings.truncation_mode != "keep_start":
            raise ArgumentError(
                f"truncation_mode is {settings.truncation_mode!r}, but a pipeline's rows keep "
                "their start. Leave it out, and cut them with map."
            )
        for name, remedy in _BYPASSED.items():
            if _is_set(settings, name):
                warn(f"{name}={getattr(settings, name)!r} has no effect on a pipeline. {remedy}")
        if getattr(settings, "train_sampling_strategy", "random") not in ("random", "sequential"):
            warn("train_sampling_strategy has no effect on a pipeline. Call batch_by_length on it.")
        return super()._read(*args, **options)

    def _padded(self, inputs: Inputs) -> Inputs:
        """Pad the inputs to `pad_to_multiple_of`."""
        rows, width = inputs["input_ids"].shape
        if missing := -width % (self.args.pad_to_multiple_of or 1):
            for name, values in inputs.items():
                if name == "position_ids":  # The padding is a document of its own.
                    inputs[name] = torch.cat([values, torch.arange(missing).repeat(rows, 1)], 1)
                elif torch.is_tensor(values) and values.shape == (rows, width):
                    fill = IGNORED if name == "labels" else 0
                    inputs[name] = pad(values, (0, missing), value=fill)
        return inputs


class SFTTrainer(_TrlTrainer, trl.SFTTrainer):
    """TRL's `SFTTrainer`, which also takes a pipeline or a Loader for any data set.

    The rows must be tokenized already, and may be packed. If they have neither `labels` nor a
    mask, every token gets loss. Checkpoints, ranks and `valid` work as in feedline's `Trainer`
    for Transformers.

    Args:
        model: The model to train.
        args: The `SFTConfig`.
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

    _has_joined_rows = False

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        # `skip_prepare_dataset` would also leave a Dataset beside the pipeline unprepared.
        check_internals("trl", trl.SFTTrainer, "_prepare_dataset")
        if isinstance(train_dataset, Pipeline | Loader):
            _refuse_assistant_only_loss(args)
        data = self._stand_in(train_dataset)
        super().__init__(model, args, data_collator, data, *more, **options)
        given = inspect.signature(super().__init__).bind(
            model, args, data_collator, data, *more, **options
        )
        self._has_formatting_func = given.arguments.get("formatting_func") is not None
        self._take_over(data_collator, train_dataset)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, **options: Any
    ) -> Any:
        if isinstance(inputs, PaddingInputs):  # TRL's own metrics count all labels.
            for name in inputs.keys() & {"labels", "shift_labels"}:
                inputs[name] = torch.full_like(inputs[name], IGNORED)
        if isinstance(inputs, Inputs) and not return_outputs and self._wants_one_row(inputs):
            inputs = _in_one_row(inputs)
            self._isolation_unchecked |= not self._has_joined_rows
            self._has_joined_rows = True
        inputs["use_cache"] = False  # As TRL will, but the check of packed rows comes first.
        return super().compute_loss(model, inputs, return_outputs, **options)

    def _wants_one_row(self, inputs: Inputs) -> bool:
        """The kernels of linear attention and the like take packed documents in one row only."""
        kinds = getattr(self.model.config.get_text_config(), "layer_types", None) or ()
        unusual = not {"full_attention", "sliding_attention"}.issuperset(kinds)
        return bool(self.padding_free or (unusual and causal.VARLEN[0] in inputs))

    def _reject_skip_prepare_without_labels(self, sets: Mapping[str, Any], collator: Any) -> None:
        others = {name: data for name, data in sets.items() if not self._is_ours(data)}
        super()._reject_skip_prepare_without_labels(others, collator)

    def _read(self, *args: Any, **options: Any) -> Any:
        _refuse_assistant_only_loss(self.args)
        if self._has_formatting_func:
            warn("formatting_func has no effect on a pipeline. Call map on it, before tokenize.")
        return super()._read(*args, **options)

    def _columns(self) -> Collection[str] | None:
        if not self.args.remove_unused_columns:
            return None
        forward = type(causal.without_adapters(self.model)).forward
        return {*inspect.signature(forward).parameters, *LOSS_MASKS, "position_ids", "seq_lengths"}

    def _needs_varlen(self) -> bool:
        return True

    def _completed(self, inputs: Inputs) -> Inputs:
        ids: Any = inputs.get("input_ids")
        if not torch.is_tensor(ids):
            raise DataError(
                "SFTTrainer needs a list of token ids as input_ids in every row. Call tokenize on "
                "the pipeline."
            )
        if "seq_lengths" in inputs:
            raise DataError(
                "The rows have seq_lengths, so TRL has packed them. Pass its "
                "DataCollatorForLanguageModeling as data_collator, or pack them with pack."
            )
        real = inputs.pop("attention_mask", torch.ones_like(ids))
        inputs["labels"] = self._labels(inputs).masked_fill(real == 0, IGNORED)
        if "position_ids" in inputs:
            self._check_packed_length(ids.shape[1])
            return self._padded(inputs)  # A mask would turn off the one between documents.
        inputs["attention_mask"] = real
        for name, values in inputs.items():
            if torch.is_tensor(values) and values.shape == ids.shape:
                inputs[name] = values[:, : self.args.max_length]
        return self._padded(inputs)

    def _labels(self, inputs: Inputs) -> Any:
        masks = {name: inputs.pop(name) for name in LOSS_MASKS if name in inputs}
        only_completions = self.args.completion_only_loss
        if only_completions is False:
            masks.pop("completion_mask", None)
            if "labels" in inputs:
                warn(
                    "completion_only_loss=False has no effect on rows that have labels. To put "
                    "loss on prompts too, leave prompt and loss_on out of tokenize."
                )
        elif only_completions and "labels" not in inputs and not masks:
            raise ArgumentError(
                "completion_only_loss is True, but the rows have no labels and no "
                'completion_mask. Use tokenize(..., column="completion", prompt="prompt").'
            )
        if "labels" in inputs:
            return inputs["labels"]
        labels = inputs["input_ids"]
        for mask in masks.values():
            labels = labels.masked_fill(mask[:, : labels.shape[1]] == 0, IGNORED)
        if "position_ids" in inputs:
            labels = labels.masked_fill(inputs["position_ids"] == 0, IGNORED)
        return labels

    def _check_packed_length(self, length: int) -> None:
        if _is_set(self.args, "max_length") and length > (self.args.max_length or length):
            warn(
                f"max_length={self.args.max_length} has no effect on packed rows, which have "
                f"{length} tokens. Pass that length to pack."
            )


class DPOTrainer(_TrlTrainer, trl.DPOTrainer):
    """TRL's `DPOTrainer`, which also takes a pipeline or a Loader for any data set.

    The rows are pairs from `tokenize(column=("chosen", "rejected"))`, or have the `prompt_ids`,
    `chosen_ids` and `rejected_ids` that TRL prepares. Each valid pair of a step has equal weight,
    however the pairs fall among the ranks. Checkpoints work as in feedline's `Trainer` for
    Transformers.

    Args:
        model: The model to train.
        ref_model: The reference model, as for the base class.
        args: The `DPOConfig`.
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
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        check_internals("trl", trl.DPOTrainer, "_prepare_dataset", "_precompute_ref_logps")
        data = self._stand_in(train_dataset)
        super().__init__(model, ref_model, args, data_collator, data, *more, **options)
        self._take_over(data_collator, train_dataset)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        accelerator = self.accelerator
        if not isinstance(inputs, Inputs):
            return super().compute_loss(model, inputs, *args, **options)
        mine = 0 if isinstance(inputs, PaddingInputs) else len(inputs["input_ids"]) // 2
        counts = accelerator.gather(torch.tensor([mine], device=accelerator.device)).tolist()
        # TRL gathers its metrics pair by pair, which hangs if the ranks have unequal numbers.
        usual = accelerator.gather
        accelerator.gather = partial(_gather_pairs, counts=counts, gather=usual)
        try:
            result = super().compute_loss(model, inputs, *args, **options)
        finally:
            accelerator.gather = usual
        if not mine or not model.training or isinstance(result, tuple):
            return result
        return result * (mine * len(counts) / sum(counts))

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        output = super().evaluation_loop(dataloader, *args, **options)
        if not isinstance(dataloader, PreparedLoader):
            return output
        return output._replace(num_samples=output.num_samples // 2)  # A pair is two rows.

    def _precompute_ref_logps(self, dataset: Any, *args: Any) -> Any:
        return dataset if self._is_ours(dataset) else super()._precompute_ref_logps(dataset, *args)

    def _columns(self) -> Collection[str] | None:
        return None

    def _completed(self, inputs: Inputs) -> Inputs:
        """All the chosen sequences, and then all the rejected ones."""
        if {"input_ids", "completion_mask"} <= inputs.keys():  # A collator has done this.
            return Inputs.of(inputs, inputs.rows and len(inputs["input_ids"]))
        limit = self.args.max_length
        sequences = list(zip(*(_sequences(inputs, side, limit) for side in _SIDES), strict=True))
        kept = [row for row, pair in enumerate(sequences) if any(each[1].any() for each in pair)]
        if len(kept) < len(sequences):
            warn(
                f"Some pairs have no token with loss within max_length={limit}, and are left out "
                "of their batches, as TRL leaves them out. Filter them, or raise max_length."
            )
        rows = [sequences[row][side].T for side in (0, 1) for row in kept or [0]]
        ids, has_loss, real = pad_sequence(rows, batch_first=True).permute(2, 0, 1).contiguous()
        values = {"input_ids": ids, "attention_mask": real}
        values["completion_mask"] = has_loss if kept else real.clone()
        if self.args.precompute_ref_log_probs:
            if not inputs.keys() >= {*_REFERENCE}:
                raise ArgumentError(
                    "precompute_ref_log_probs is True, but TRL can add them only to a Dataset. "
                    f"Leave it out, or store {listed(_REFERENCE)} in the rows."
                )
            values |= {name: inputs[name][kept or [0]].float() for name in _REFERENCE}
        return self._padded(Inputs.of(values, inputs.rows and 2 * len(kept)))


def _is_set(settings: Any, name: str) -> bool:
    return bool(getattr(settings, name, None) != getattr(type(settings), name, None))


def _refuse_assistant_only_loss(settings: Any) -> None:
    if getattr(settings, "assistant_only_loss", False):
        raise ArgumentError(
            "assistant_only_loss is True, but a pipeline chooses the tokens that get loss itself. "
            'Leave it out, and pass loss_on="assistant" to tokenize.'
        )


def _in_one_row(inputs: Inputs) -> Inputs:
    """The rows end to end, without their padding."""
    ids, values = inputs["input_ids"], dict(inputs)
    real = values.pop("attention_mask", torch.ones_like(ids)).bool()
    values.setdefault("position_ids", real.cumsum(1) - 1)
    for name, each in values.items():
        if torch.is_tensor(each) and each.shape == ids.shape:
            values[name] = each[real][None]
    if "shift_labels" not in values:
        values["labels"] = values["labels"].masked_fill(values["position_ids"] == 0, IGNORED)
    return type(inputs)(values | causal.varlen(values["position_ids"]))


def _sequences(inputs: Inputs, side: str, limit: int | None) -> list[Any]:
    """For each pair, three rows: the ids of one side, whether each has loss, and ones."""
    answers = _unpadded(inputs, f"{side}_ids")
    if f"{side}_labels" in inputs:
        labels = _unpadded(inputs, f"{side}_labels")
        pairs = [
            (ids, each[: len(ids)] != IGNORED) for ids, each in zip(answers, labels, strict=True)
        ]
    else:
        pairs = [
            (torch.cat([prompt, answer]), torch.arange(-len(prompt), len(answer)) >= 0)
            for prompt, answer in zip(_unpadded(inputs, "prompt_ids"), answers, strict=True)
        ]
    return [torch.stack([ids, loss, torch.ones_like(ids)])[:, :limit] for ids, loss in pairs]


def _unpadded(inputs: Inputs, name: str) -> list[Any]:
    values: Any = inputs.get(name)
    if not torch.is_tensor(values):
        raise DataError(
            f"DPOTrainer needs a list of token ids as {name} in every row. Use tokenize(..., "
            'column=("chosen", "rejected")), or give prompt_ids, chosen_ids and rejected_ids.'
        )
    lengths = inputs.get(f"{name}_length", [None] * len(values))
    mask = inputs.get(f"{name}_attention_mask", inputs.get("attention_mask"))
    if f"{name}_length" not in inputs and mask is not None and mask.shape == values.shape:
        lengths = mask.sum(1)
    return [row[:length].long() for row, length in zip(values, lengths, strict=True)]


def _gather_pairs(tensor: Any, counts: list[int], gather: Callable[[Any], Any]) -> Any:
    """A tensor has a value for each pair, or is one value for the whole of a rank's batch."""
    if not any(counts):
        return gather(tensor)
    each = counts if tensor.ndim else [min(count, 1) for count in counts]
    return gather_rows(tensor.reshape(-1), each, gather)
