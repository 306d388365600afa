"""Chat fine-tuning with Transformers' Trainer. Crash on two processes, and resume on one:

torchrun --standalone --nproc-per-node 2 with_transformers.py runs/transformers --crash-after 6
python with_transformers.py runs/transformers
"""

import os

import tiny
import transformers

import feedline as fl
from feedline.integrations.transformers import Trainer

ACCUMULATION = 2
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}\n{% endfor %}"


def chats():
    """With a real model, give `tokenize` its name, and leave the template out."""
    sums = [
        [{"role": "user", "content": f"{a} + {b}?"}, {"role": "assistant", "content": f"{a + b}"}]
        for a in range(19)
        for b in range(19)
    ]
    rows = fl.source([{"messages": messages} for messages in sums]).shuffle()
    tokens = rows.tokenize("bytes", column="messages", chat_template=TEMPLATE, loss_on="assistant")
    return tokens.pack(64, mode="whole")


def main(options):
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    args = transformers.TrainingArguments(
        options.folder,
        per_device_train_batch_size=tiny.GLOBAL_BATCH // ACCUMULATION // world_size,
        gradient_accumulation_steps=ACCUMULATION,
        num_train_epochs=options.epochs,  # The rows are counted once, for the schedule.
        learning_rate=0.01,
        save_steps=tiny.SAVE_EVERY,
        use_cpu=True,
        disable_tqdm=True,
    )
    record = tiny.Record(options, args.process_index, world_size)

    class RecordingTrainer(Trainer):
        def training_step(self, model, inputs, *more):
            loss = super().training_step(model, inputs, *more)
            record(self.state.global_step, inputs, loss)
            return loss

    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=257, num_hidden_layers=1, **sizes)
    trainer = RecordingTrainer(transformers.LlamaForCausalLM(config), args, train_dataset=chats())
    trainer.train(resume_from_checkpoint=any(options.folder.glob("checkpoint-*")))


if __name__ == "__main__":
    main(tiny.parser(__doc__).parse_args())
