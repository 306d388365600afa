"""A tiny GPT that trains on a changing mix of prose and code, on CPUs or GPUs.

    torchrun --standalone --nproc-per-node 2 examples/tiny_gpt.py runs/gpt

Kill it at any time, and start it again: it goes on from its last checkpoint, with the losses that
it would have had. The number of processes may change. To see what the model gets:

    feedline peek examples/tiny_gpt.py:corpus
"""

import argparse
import os
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import feedline as fl

VOCABULARY = 257  # The bytes, and the end of a document.
LENGTH, GLOBAL_BATCH = 128, 12
WIDTH, HEADS, LAYERS = 64, 4, 2


def corpus(prose=None, code=None):
    """Rows of `LENGTH` tokens. By default, the texts are Python's reference and its library."""
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    sources = {
        "prose": fl.read(prose) if prose else paragraphs(topics.values()),
        "code": fl.read(code) if code else paragraphs(path.read_text("utf-8") for path in library),
    }
    documents = {name: texts.shuffle().tokenize("bytes") for name, texts in sources.items()}
    # Over the first 200,000 tokens, the share of code rises from a tenth to a half.
    weights = fl.Schedule(
        {0: {"prose": 0.9, "code": 0.1}, 200_000: {"prose": 0.5, "code": 0.5}}, ramp=True
    )
    return fl.sample(documents, weights, unit="tokens", until="never").pack(LENGTH, shift=True)


def paragraphs(texts):
    return fl.source([{"text": part} for text in texts for part in text.split("\n\n") if part])


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_key_value = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, visible):
        heads = self.query_key_value(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, attn_mask=visible[:, None])
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, input_ids, position_ids):
        # Positions restart with each document. A token sees the earlier tokens of its own only.
        document = (position_ids == 0).cumsum(1)
        visible = (document[:, :, None] == document[:, None, :]).tril()
        x = self.tokens(input_ids) + self.positions(position_ids)
        for layer in self.layers:
            x = layer(x, visible)
        return self.head(x)


def train_step(model, optimizer, batch):
    """Returns the mean loss of a token, over all ranks."""
    logits = model(batch["input_ids"], batch["position_ids"])
    labels = batch["labels"]  # Already the next tokens, and -100 where there is none.
    loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    # Ranks have different numbers of labels, and each label should weigh the same.
    totals = torch.stack([loss.detach(), (labels != -100).sum()])
    dist.all_reduce(totals)
    (loss * dist.get_world_size() / totals[1]).backward()
    optimizer.step()
    optimizer.zero_grad()
    return (totals[0] / totals[1]).item()


def main(options, device):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(GPT().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    batch_size, spare = divmod(GLOBAL_BATCH, dist.get_world_size())
    if spare:
        raise SystemExit(f"The number of processes must divide GLOBAL_BATCH, {GLOBAL_BATCH}.")
    loader = fl.Loader(corpus(options.prose, options.code), batch_size, device=device)

    parts, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if (checkpoint := options.folder / "checkpoint.pt").exists():
        saved = torch.load(checkpoint, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["step"]

    for step, batch in zip(range(done + 1, options.steps + 1), loader, strict=False):
        loss = train_step(model, optimizer, batch)
        if loader.rank != 0:  # All ranks hold the same state, the loader's too.
            continue
        if step % options.save_every == 0 or step == options.steps:
            states = {name: part.state_dict() for name, part in parts.items()}
            options.folder.mkdir(parents=True, exist_ok=True)
            torch.save(states | {"step": step}, unfinished := checkpoint.with_suffix(".tmp"))
            unfinished.replace(checkpoint)  # So that a kill never leaves half of one.
        print(f"step {step}: loss {loss:.5f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the checkpoint; a run resumes from here")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--prose", metavar="LOCATION", help="your files, with a column 'text'")
    parser.add_argument("--code", metavar="LOCATION", help="likewise")
    options = parser.parse_args()

    if on_gpus := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    main(options, "cuda" if on_gpus else "cpu")
    dist.destroy_process_group()
