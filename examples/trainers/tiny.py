"""What the examples share: options, a little text, a tiny model, and a record of the steps."""

import argparse
import json
import os
import signal
import zlib
from pathlib import Path

import torch
from torch import nn

import feedline as fl

GLOBAL_BATCH = 12
"""Keep it when the number of processes changes, and each step has the same rows as before."""
SAVE_EVERY = 4


def parser(description):
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("folder", type=Path, help="for checkpoints; a run resumes from here")
    options.add_argument("--epochs", type=int, default=2)
    options.add_argument("--crash-after", type=int, metavar="STEPS", help="kill the last rank")
    return options


def text():
    """Some of Python's own source, as rows of 64 bytes."""
    lines = fl.read(json.scanner.__file__, format="text").repeat(3)
    return lines.shuffle().tokenize("bytes").pack(64)


class Model(nn.Module):
    """Predicts each byte from the one before."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(257, 32), nn.Tanh(), nn.Linear(32, 257))

    def forward(self, batch):
        logits = self.layers(batch["input_ids"][:, :-1]).transpose(1, 2)
        losses = nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
        return losses.mean()  # Over all places, so that ranks weigh the same.


def fingerprints(batch):
    return [zlib.crc32(bytes(str(row), "ascii")) for row in batch["input_ids"].tolist()]


class Record:
    """Appends each step's rows to `steps.jsonl`, so that runs can be compared, and can crash."""

    def __init__(self, options, rank, world_size):
        options.folder.mkdir(parents=True, exist_ok=True)
        self.path, self.rank, self.world_size = options.folder / "steps.jsonl", rank, world_size
        self.crash_after = options.crash_after if rank == world_size - 1 else None
        self.steps = set()

    def __call__(self, step, batch, loss):
        if step not in self.steps and len(self.steps) == self.crash_after:
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps.add(step)
        line = {"step": step, "rank": self.rank, "world_size": self.world_size}
        with self.path.open("a") as file:
            file.write(json.dumps(line | {"loss": loss.item(), "rows": fingerprints(batch)}) + "\n")
        if self.rank == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
