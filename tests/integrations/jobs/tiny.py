"""Tiny models and trainers that record what they train on."""

import tokenizers
import torch
import transformers
from integrations.jobs.killing import die

WORDS = ["<pad>", "</s>", "<mask>", *(f"w{n}" for n in range(3, 48))]
SIZES = {"vocab_size": 48, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


def tokenizer():
    """The word `w7` has the id 7."""
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>")
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def language_model(seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(num_hidden_layers=1, **SIZES, **settings)
    return transformers.LlamaForCausalLM(config)


def arguments(kind, folder, **settings):
    """Steps of four rows, on any number of ranks."""
    world_size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    usual = {
        "per_device_train_batch_size": 4 // world_size,
        "per_device_eval_batch_size": 4 // world_size,
        "save_strategy": "no",
        "optim": "sgd",
        "learning_rate": 0.5,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    return kind(str(folder), **usual | settings)


def in_order(trainer):
    """Keeps a trainer from shuffling a list. Transformers 4 has no setting for that."""
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(
        trainer.train_dataset
    )
    return trainer


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def recorded(trainer, resume=None, die_at=None):
    """Trains, and gives each batch as the model got it, and the weights in the end."""
    batches, step = [], trainer.training_step

    def training_step(model, inputs, *more):
        if trainer.state.global_step == die_at:
            die()
        batches.append({name: torch.as_tensor(each).tolist() for name, each in inputs.items()})
        return step(model, inputs, *more)

    trainer.training_step = training_step
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    return {"batches": batches, "weights": weights(trainer.model)}


def killed_or_resumed(make, folder, killed):
    """Seven steps. The run that is killed has saved the third, and has taken the fourth."""
    settings = {"max_steps": 7, "save_strategy": "steps", "save_steps": 3}
    if killed:
        recorded(make(folder, **settings), die_at=4)
    resumed = recorded(make(folder, **settings), resume=True)
    return {"whole": recorded(make(folder / "whole", max_steps=7)), "resumed": resumed}
