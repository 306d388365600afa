"""What two ranks do for test_torchtitan.py, in torchtitan's own environment.

Its trainer is written for GPUs. Here it gets a device without memory figures, plain attention in
place of the CUDA kernel, and the only reduction that Gloo has.
"""

import shutil
import time
from contextlib import closing
from dataclasses import replace
from itertools import islice, pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import torch
from integrations.jobs.diverging import by_rank, outcome
from integrations.jobs.killing import die
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.tools import utils

import feedline as fl


class Cpu:
    def __getattr__(self, name):
        answers = {
            "get_device_name": "cpu",
            "get_device_properties": SimpleNamespace(total_memory=1),
            "memory_stats": {},
            "device_count": 1,
            "current_device": 0,
        }
        return lambda *_: answers.get(name)


def attend(q, k, v, edges, *_, scale=None, enable_gqa=False, **__):
    parts = (
        (x[start:stop].transpose(0, 1) for x in (q, k, v))
        for start, stop in pairwise(edges.tolist())
        if start < stop
    )
    options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    each = [torch.nn.functional.scaled_dot_product_attention(*part, **options) for part in parts]
    return torch.cat(each, 1).transpose(0, 1)


utils.device_type, utils.device_module = "cpu", Cpu()  # Its other modules copy these on import.

from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.components.validator import Validator  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel  # noqa: E402

from feedline.integrations.torchtitan import DataLoader  # noqa: E402

attention._varlen_attn = attend
LENGTH = 16


def documents(count=90):
    return fl.source(
        [{"input_ids": list(range(10 * n + 1, 10 * n + 3 + n % 7))} for n in range(count)]
    )


def packed(source):
    return source.shuffle().pack(LENGTH, mode="whole", shift=True)


def configured(folder, pipeline, tensor_parallel=1, **options):
    """Five steps of two microbatches, of four rows over all ranks. Every other step is saved."""
    parallelism = ParallelismConfig(tensor_parallel_degree=tensor_parallel)
    config = llama3_debugmodel(LENGTH, parallelism=parallelism)
    config.model.layers, config.model.local_compile_regions = config.model.layers[:1], []
    config.dump_folder, config.debug.seed = str(folder), 0
    config.loss, config.activation_remat = config.loss.loss_fn, None
    assets = folder.with_name(f"tokenizer-{torch.distributed.get_rank()}")
    assets.mkdir(exist_ok=True)
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(assets / "tokenizer.json"))
    config.hf_assets_path = str(assets)
    config.training = replace(
        config.training,
        steps=5,
        num_tokens_per_microbatch_per_dp_rank=2 * tensor_parallel * LENGTH,
        num_tokens_per_train_step=8 * LENGTH,
        disable_cuda_graphs=True,
        mixed_precision_param="float32",
    )
    config.checkpointer = CheckpointManager.Config(interval=2)
    config.dataloader = DataLoader.Config(pipeline=pipeline, max_num_documents=32, options=options)
    return config


def trained(config, die_at=None):
    _clear_sharding_prop_cache()  # It holds the meshes of the last trainer.
    trainer, batches = config.build(), []
    engine, usual = trainer.engine, trainer.engine.forward_backward
    (model,) = engine.model_parts
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)

    def forward_backward(microbatch_groups, **more):
        if engine.num_completed_steps == die_at:
            die()
        batches.extend(each.input.view(-1, LENGTH).tolist() for (each,) in microbatch_groups)
        return usual(microbatch_groups=microbatch_groups, **more)

    engine.forward_backward = forward_backward
    with closing(trainer), mock.patch("torchtitan.trainer.time", wraps=time) as clock:
        clock.sleep = lambda _: None  # It would wait two seconds at the end.
        trainer.train()
    sums = [each.full_tensor().sum().item() for each in model.parameters()]
    return {"batches": batches, "weights": sums}


def killed_or_resumed(folder, killed, pipeline, **options):
    """The run that is killed has saved two steps, and has fetched the batches of the fourth."""
    if killed:
        trained(configured(folder, pipeline, **options), die_at=3)
    copy = folder.with_suffix(".copy")
    if not torch.distributed.get_rank():
        shutil.copytree(folder, copy)
    torch.distributed.barrier()
    return {
        "whole": trained(configured(folder.with_suffix(".whole"), pipeline, **options)),
        "resumed": trained(configured(folder, pipeline, **options)),
        "tensor-parallel": trained(configured(copy, pipeline, tensor_parallel=2, **options)),
    }


def plain(folder, killed=False):
    return killed_or_resumed(folder, killed, packed(documents()), seed=3)


def lanes(folder, killed=False):
    return killed_or_resumed(folder, killed, packed(documents().repeat()), lanes=4)


def diverging(folder):
    pipeline = packed(by_rank(documents(), lambda row: row["input_ids"][0]))
    return outcome(folder / "checkpoint", lambda: trained(configured(folder, pipeline)))


def validating(folder):
    config, seen = configured(folder, packed(documents())), []
    held_out = packed(documents(9)).map(lambda row: seen.append(row["input_ids"]) or row)
    loader = DataLoader.Config(pipeline=held_out)
    config.validator = Validator.Config(freq=2, steps=2, dataloader=loader)
    return trained(config) | {"validated": len(seen)}


def built(pipeline, length=8, tokens=16, **settings):
    return DataLoader.Config(pipeline=pipeline, **settings).build(
        dp_world_size=2,
        dp_rank=torch.distributed.get_rank(),
        tokenizer=None,
        max_context_length=length,
        num_tokens_per_microbatch=tokens,
    )


def one_pass(_):
    rows = fl.source([{"input_ids": ids} for ids in ([1, 2, 3, 4], [5, 6, 7], [8] * 8, [9] * 7)])
    pipeline = rows.pack(8, mode="whole", shift=True)
    loader, later = built(pipeline, repeat=False), built(pipeline, repeat=False)
    (batch,) = loader
    later.load_state_dict(loader.state_dict())
    tensors = batch.as_input_dict() | {"with loss": batch.loss_token_counts}
    return {name: each.tolist() for name, each in tensors.items()} | {"later": len(list(later))}


def longer_rows(_):
    """What comes of a checkpoint once `pack` has a greater length."""
    before = built(documents().pack(8, shift=True))
    list(islice(before, 3))
    state, longer = before.state_dict(), documents().pack(16, shift=True)
    with pytest.raises(fl.StateError):
        built(longer, 16).load_state_dict(state)
    with pytest.warns(fl.FeedlineWarning):
        (after := built(longer, 16, strict=False)).load_state_dict(state)
    return next(iter(after)).input.tolist(), next(iter(before)).input.tolist()


def refusals(_):
    rows = documents().pack(8, shift=True)
    cases = {
        "shift=True": lambda: built(documents().pack(8)),
        "multiple of max_context_length": lambda: built(rows, tokens=12),
        "Pass that length to pack": lambda: built(rows, length=16),
        "max_num_documents is 1": lambda: built(rows, max_num_documents=1),
        "never ends": lambda: built(rows.repeat(), repeat=False),
    }
    messages = dict.fromkeys(cases, "")
    for wanted, make in cases.items():
        try:
            next(iter(make()))
        except fl.FeedlineError as error:
            messages[wanted] = str(error)
    return messages


KILLED = [plain, lanes]
FUNCTIONS = [*KILLED, diverging, validating, one_pass, longer_rows, refusals]
