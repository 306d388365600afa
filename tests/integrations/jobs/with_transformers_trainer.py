"""What two ranks do for test_transformers.py, which runs the same on one."""

from itertools import islice
from unittest import mock

import accelerate
import torch
import transformers
from integrations.jobs import tiny
from integrations.jobs.diverging import by_rank, outcome
from torch.utils.data import DataLoader

import feedline as fl
from feedline.integrations.accelerate import prepare
from feedline.integrations.transformers import Seq2SeqTrainer, Trainer


def documents(count):
    """Of different lengths. Each starts with its number, and has a column that no model takes."""
    ids = [[n, *range(40, 42 + n % 5)] for n in range(count)]
    return fl.source([{"input_ids": each, "labels": each, "title": "x"} for each in ids])


class Recording(Trainer):
    def __init__(self, folder, train=None, *, model=None, more=None, **settings):
        args = tiny.arguments(transformers.TrainingArguments, folder, **settings)
        super().__init__(model or tiny.language_model(), args, train_dataset=train, **more or {})
        self.remove_callback(transformers.PrinterCallback)
        self.seen = []

    def training_step(self, model, inputs, *more):
        assert "valid" not in inputs
        self.seen.append(inputs["input_ids"][:, 0].tolist())
        return super().training_step(model, inputs, *more)

    def weights(self):
        return tiny.weights(self.model)


def training(folder):
    # The last step has one row, so one of two ranks has none.
    trainer = Recording(folder, documents(13), num_train_epochs=2, gradient_accumulation_steps=3)
    trainer.train()
    return {"seen": trainer.seen, "weights": trainer.weights()}


def evaluation(folder):
    def metrics(output):
        return {"firsts": output.label_ids[:, 0].tolist(), "predictions": len(output.predictions)}

    trainer = Recording(folder, more={"compute_metrics": metrics})
    return {str(count): trainer.evaluate(documents(count)) for count in (9, 11)}


def in_lanes(batch_size):
    return fl.Loader(documents(24).shuffle().repeat(), batch_size, lanes=2, format="torch")


def lanes(folder):
    trainer = Recording(folder, in_lanes(2), max_steps=4, save_strategy="steps", save_steps=2)
    trainer.train()
    return {"seen": trainer.seen, "checkpoint": str(folder / "checkpoint-2")}


def accelerating(folder):
    def start():
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        size = 4 // accelerator.num_processes
        return accelerator, prepare(accelerator, fl.Loader(documents(20), size, format="torch"))

    def steps(accelerator, batches):
        for batch in batches:
            with accelerator.accumulate():
                yield batch["input_ids"][:, 0].tolist(), accelerator.sync_gradients

    accelerator, loader = start()
    before = list(steps(accelerator, islice(loader, 2)))
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator, loader = start()
    accelerator.load_state(folder)
    loader.set_epoch(0)
    return [*before, *steps(accelerator, loader)]


def sharding_twice(_):
    accelerator = accelerate.Accelerator(
        cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(dispatch_batches=False)
    )
    loader = fl.Loader(documents(8).select("labels"), 2, format="torch")
    try:
        return len(list(accelerator.prepare(DataLoader(loader))))
    except fl.ArgumentError as error:
        return str(error)


def diverging(count):
    return by_rank(documents(count), lambda row: row["input_ids"][0])


def trainer_diverging(folder):
    trainer = Recording(folder, diverging(24), max_steps=4, save_strategy="steps", save_steps=2)
    return outcome(folder, trainer.train)


class Terminating(transformers.TrainerCallback):
    """Asks for the checkpoint of a SIGTERM once the third step's batches have been fetched."""

    def __init__(self, trainer):
        (self.saver,) = [c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager")]

    def on_step_begin(self, args, state, control, **_):
        self.saver.jit_manager.is_checkpoint_requested = state.global_step == 2


def terminated(folder):
    trainer = Recording(folder, documents(24), max_steps=5, enable_jit_checkpoint=True)
    trainer.add_callback(Terminating(trainer))
    trainer.train()
    return {"seen": trainer.seen, "checkpoint": str(folder / "checkpoint-2")}


@mock.patch("feedline.integrations.torch._WAIT_SECONDS", 0.5)
def accelerate_digests(folder):
    def saved(name, pipeline, steps, *, alone=False):
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(torch.nn.Linear(1, 1))
        samples = prepare(accelerator, fl.Loader(documents(12), 2, seed=1, format="torch"))
        train = prepare(accelerator, fl.Loader(pipeline, 2, format="torch"))
        list(islice(train, steps))
        if accelerator.is_main_process:
            list(islice(samples, 2))

        def save():
            if accelerator.is_main_process or not alone:
                accelerator.save_state(folder / name)

        accelerator.wait_for_everyone()
        return outcome(folder / name, save)

    return {
        "agreeing": saved("agreeing", documents(21), 2),
        "alone": saved("alone", documents(21), 2, alone=True),
        "in an epoch": saved("in", diverging(21), 2),
        "in unequal steps": saved("end", diverging(21), None),
    }


def masking(folder, collator_seed=None, **settings):
    """The collator and the model's dropout both draw from torch's global generator."""
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **tiny.SIZES))
    collator = transformers.DataCollatorForLanguageModeling(
        tiny.tokenizer(), mlm_probability=0.5, seed=collator_seed
    )
    rows = fl.source([{"input_ids": [n, *range(20, 40)]} for n in range(3, 19)])
    args = tiny.arguments(transformers.TrainingArguments, folder, **settings)
    return Trainer(model, args, collator, rows)


def masked(folder, killed=False):
    return tiny.killed_or_resumed(masking, folder, killed)


def translations(count):
    rows = [
        (f"w{3 + n} " + "w40 " * (n % 4), f"w{3 + n} " + "w41 " * (n % 3)) for n in range(count)
    ]
    pairs = fl.source([{"source": source, "target": target} for source, target in rows])
    words = tiny.tokenizer()
    return pairs.tokenize(words, column="source").tokenize(words, column="target", into="labels")


def translator():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=48, decoder_start_token_id=0, dropout_rate=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def translating(folder, data=None, kind=Seq2SeqTrainer, more=None, **settings):
    settings |= {"predict_with_generate": True, "generation_max_length": 6}
    args = tiny.arguments(transformers.Seq2SeqTrainingArguments, folder, **settings)
    data = translations(18).shuffle() if data is None else data
    return kind(translator(), args, train_dataset=data, **more or {})


def seq2seq(folder, killed=False):
    return tiny.killed_or_resumed(translating, folder, killed)


def generated(output):
    """Without the padding, whose width depends on the batches."""
    both = {"predictions": output.predictions, "labels": output.label_ids}
    return {name: [row[row > 0].tolist() for row in rows] for name, rows in both.items()}


def generation(folder):
    trainer = translating(folder, max_steps=20, more={"compute_metrics": generated})
    trainer.train()
    return trainer.evaluate(translations(9))


KILLED = [masked, seq2seq]
FUNCTIONS = [
    *KILLED,
    generation,
    training,
    evaluation,
    lanes,
    accelerating,
    sharding_twice,
    trainer_diverging,
    *([terminated] if hasattr(transformers.TrainingArguments, "enable_jit_checkpoint") else []),
    accelerate_digests,
]
