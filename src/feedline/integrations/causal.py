"""What Transformers' causal language models need of packed rows and of shifted labels."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from accelerate.utils import is_peft_model, send_to_device
from transformers.integrations import is_fsdp_managed_module

from feedline.data.packed import IGNORED
from feedline.errors import warn
from feedline.loader.varlen import varlen_inputs
from feedline.plan.logical import Op
from feedline.text.pack import Pack

VARLEN = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_PROBE_LENGTH = 4


def without_adapters(model: Any) -> Any:
    return model.get_base_model() if is_peft_model(model) else model


def is_language_model(model: Any) -> bool:
    """Whether it is a causal one of Transformers', which shifts its labels itself."""
    model = without_adapters(model)
    known = isinstance(model, transformers.PreTrainedModel)
    return known and model.can_generate() and not model.config.is_encoder_decoder


def context_parallel_size(trainer: Any) -> int:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)  # From Accelerate 1.10.
    return 1 if parallelism is None else int(parallelism.cp_size)


def is_packed(op: Op) -> bool:
    if op.columns is not None and "position_ids" in op.columns:
        return True
    return any(isinstance(each, Pack) for each in op.walk())


def unshifted(labels: Any) -> Any:
    return torch.nn.functional.pad(labels[..., :-1], (1, 0), value=IGNORED)


def varlen(positions: Any) -> dict[str, Any]:
    found = varlen_inputs(positions.cpu().numpy())
    return {
        name: each if isinstance(each, int) else torch.from_numpy(each).to(positions.device)
        for name, each in found.items()
    }


def warn_if_documents_mix(trainer: Any, wrapped: Any, inputs: Mapping[str, Any]) -> None:
    """Warn if the documents of a packed row can see each other in this model.

    It is called for the first batch, and on all ranks, since it may run the model.
    """
    model = without_adapters(trainer.model)
    if "position_ids" not in inspect.signature(model.base_model.forward).parameters:
        reason = "It takes no position_ids."
    elif "position_ids" not in inputs:
        reason = "The batch has lost its position_ids, as it does in most collators."
    elif context_parallel_size(trainer) > 1:
        reason = "Context parallelism drops the mask between them."
    else:
        # Only the whole model gathers sharded weights. Its body spares the user's hooks a call.
        sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        module = wrapped if sharded or is_fsdp_managed_module(model) else model.base_model
        if _keeps_apart(module, model, inputs, trainer.accelerator):
            return
        reason = "Some of its layers do not restart at position 0."
        if "attention_mask" in inputs:
            reason = "An attention_mask, which collators add, turns off the mask between them."
        elif inputs.get("use_cache", getattr(model.config, "use_cache", False)):
            reason = "use_cache=True turns off the mask between them."
    warn(
        f"The rows are packed, but in {type(model).__name__} a document sees those before it in "
        f"its row. {reason} With any model, batch_by_length in place of pack keeps them apart."
    )


def _keeps_apart(module: Any, model: Any, like: Mapping[str, Any], accelerator: Any) -> bool:
    """Whether one document gives the same output after two different ones.

    That depends on the model's code, its kind of attention and the kernels that are installed, and
    nothing declares it.
    """
    rows, device = min(2, len(like["position_ids"])), like["position_ids"].device
    size = model.config.get_text_config().vocab_size
    tokens = torch.linspace(size // 4, size - size // 4, 3 * _PROBE_LENGTH).long()
    ids = tokens.view(3, -1)[[0, 2, 1, 2]].flatten().repeat(rows, 1)
    probe = {"input_ids": ids, "position_ids": torch.arange(_PROBE_LENGTH).repeat(rows, 4)}
    if "attention_mask" in like:
        probe["attention_mask"] = torch.ones_like(ids)
    if VARLEN[0] in like:
        probe |= varlen(probe["position_ids"])
    if "use_cache" in like:
        probe["use_cache"] = like["use_cache"]

    training = module.training
    try:
        with torch.no_grad(), accelerator.autocast():
            output = module.eval()(**send_to_device(probe, device))[0]
    finally:
        module.train(training)
        # An autocast around this call would reuse the weights that were cast without a gradient.
        torch.clear_autocast_cache()
    _, one, _, other = output[-1].float().chunk(4)
    dtype = model.dtype if accelerator.mixed_precision == "no" else torch.bfloat16
    return bool((one - other).norm() <= max(1e-5, 4 * torch.finfo(dtype).eps) * one.norm())
