"""What two ranks do for test_trl.py, which runs the same on one."""

import trl
from integrations.jobs import tiny

import feedline as fl
from feedline.integrations.trl import DPOTrainer, SFTTrainer


def words(first, count):
    return "".join(f" w{3 + (first + 7 * n) % 45}" for n in range(count))


def completions(count):
    return [
        {"prompt": words(n, 1 + n % 3), "completion": words(2 * n, 1 + n % 4)} for n in range(count)
    ]


def pairs(count):
    return [
        {
            "prompt": words(n, 1 + n % 5),
            "chosen": words(2 * n, 1 + n % 4),
            "rejected": words(3 * n + 1, 3 - n % 3),
        }
        for n in range(count)
    ]


def tokenised(rows):
    column = "completion" if "completion" in rows[0] else ("chosen", "rejected")
    return fl.source(rows).tokenize(tiny.tokenizer(), column=column, prompt="prompt")


def sft(folder, data, kind=SFTTrainer, model=None, more=None, **settings):
    args = tiny.arguments(trl.SFTConfig, folder, **settings)
    more = {"train_dataset": data, "processing_class": tiny.tokenizer(), **(more or {})}
    return tiny.in_order(kind(model or tiny.language_model(), args, **more))


def dpo(folder, data, kind=DPOTrainer, more=None, **settings):
    args = tiny.arguments(trl.DPOConfig, folder, **settings)
    more = {"train_dataset": data, "processing_class": tiny.tokenizer(), **(more or {})}
    return tiny.in_order(kind(tiny.language_model(), tiny.language_model(seed=1), args, **more))


def sft_resumed(folder, killed=False):
    def make(folder, **settings):
        packed = tokenised(completions(90)).shuffle().pack(16, mode="whole")
        return sft(folder, packed, gradient_accumulation_steps=2, **settings)

    return tiny.killed_or_resumed(make, folder, killed)


def dpo_resumed(folder, killed=False):
    def make(folder, **settings):
        return dpo(folder, tokenised(pairs(17)).shuffle(), **settings)

    return tiny.killed_or_resumed(make, folder, killed)


def uneven(folder):
    """The last step has one row or three, so two ranks have none and one, or one and two."""
    results = {}
    for make, rows in ((sft, completions), (dpo, pairs)):
        for count in (5, 7):
            data = tokenised(rows(count))
            trainer = make(folder, data, num_train_epochs=1)
            weights = tiny.recorded(trainer)["weights"]
            results[f"{make.__name__} {count}"] = weights, trainer.evaluate(data)
    return results


KILLED = [sft_resumed, dpo_resumed]
FUNCTIONS = [*KILLED, uneven]
