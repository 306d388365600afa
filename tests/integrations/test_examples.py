"""Each example runs on two processes, is killed mid-epoch, and resumes on another number."""

# ruff: noqa: F811
import importlib
import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from clusters import ray_cluster  # noqa: F401

import feedline as fl

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples/trainers"


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("tiny")


def torchrun(processes, *, forks=True):
    """Its ranks are forks of it, which have its imports, or else new interpreters as is usual."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    start = ["--start-method=fork", "--run-path"] if forks else []
    return "-m", "torch.distributed.run", *rendezvous, *start, f"--nproc-per-node={processes}"


def recorded(folder):
    """The lines of each step since the last call."""
    steps = defaultdict(list)
    for line in map(json.loads, (folder / "steps.jsonl").read_text().splitlines()):
        steps[line["step"]].append(line)
    (folder / "steps.jsonl").unlink()
    return steps


def unbroken(pipeline, **options):
    """The global batches of two epochs."""
    loader = fl.Loader(pipeline, 12, format="torch", **options)
    return [batch for _ in range(2) for batch in loader]


def check_rows(tiny, batches, crashed, resumed, saved_at, world_size):
    """Returns the steps that shaped the final model."""
    assert saved_at < max(crashed) < len(batches) // 2 + saved_at
    assert saved_at % (len(batches) // 2), "the checkpoint is not in mid-epoch"
    assert sorted(resumed) == list(range(saved_at, len(batches)))
    steps = [(crashed if step < saved_at else resumed)[step] for step in range(len(batches))]
    for step, (lines, batch) in enumerate(zip(steps, batches, strict=True)):
        assert {line["rank"] for line in lines} == set(range(2 if step < saved_at else world_size))
        # A step that was run again, after a recovery, is there twice.
        shares = {tuple(line["rows"]) for line in lines}
        assert sorted(row for share in shares for row in share) == sorted(tiny.fingerprints(batch))
    return steps


def test_pytorch_sees_the_same_rows_and_has_the_same_losses(launch, tiny, tmp_path):
    script = EXAMPLES / "with_pytorch.py"
    launch(*torchrun(2, forks=False), script, tmp_path, "--crash-after=6", crashes=True)
    crashed = recorded(tmp_path)
    launch(*torchrun(3), script, tmp_path)
    batches = unbroken(tiny.text(), last="drop")
    steps = check_rows(tiny, batches, crashed, recorded(tmp_path), saved_at=4, world_size=3)

    model = tiny.Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for lines, batch in zip(steps, batches, strict=True):
        loss = model(batch)
        assert sum(line["loss"] for line in lines) / len(lines) == pytest.approx(loss.item(), 1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_lightning_sees_the_same_rows(launch, tiny, tmp_path):
    script = EXAMPLES / "with_lightning.py"
    launch(script, tmp_path, "--devices=2", "--crash-after=6", crashes=True)
    crashed = recorded(tmp_path)
    launch(script, tmp_path, "--devices=1")
    batches = unbroken(tiny.text(), last="drop")
    check_rows(tiny, batches, crashed, recorded(tmp_path), saved_at=4, world_size=1)


def test_transformers_sees_the_same_rows(launch, tiny, tmp_path):
    script = EXAMPLES / "with_transformers.py"
    launch(*torchrun(2), script, tmp_path, "--crash-after=6", crashes=True)
    crashed = recorded(tmp_path)
    launch(script, tmp_path)
    chats = importlib.import_module("with_transformers").chats()
    # An epoch is the counted number of batches, each half of a step, and the stream carries on.
    halves = fl.Loader(chats, 6, seed=42, format="torch", steps_per_epoch="count")
    epochs = [[batch["input_ids"] for batch in halves] for _ in range(2)]
    pairs = [epoch[at : at + 2] for epoch in epochs for at in range(0, len(epoch), 2)]
    batches = [{"input_ids": torch.cat(pair)} for pair in pairs]
    check_rows(tiny, batches, crashed, recorded(tmp_path), saved_at=4, world_size=1)


def test_ray_train_recovers_by_itself_and_sees_the_same_rows(launch, tiny, tmp_path, ray_cluster):
    script = EXAMPLES / "with_ray.py"
    # By default, Ray Train takes up a report or a failure only every two seconds.
    cluster = {"RAY_ADDRESS": ray_cluster.address, "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1"}
    failures = ["--retries=1", "--crash-after=5"]
    launch(script, tmp_path, "--workers=2", *failures, crashes=True, **cluster)
    crashed = recorded(tmp_path)
    assert (len(crashed[3]), len(crashed[4])) == (2, 4), "the retry did not start at the checkpoint"
    launch(script, tmp_path, "--workers=1", **cluster)
    batches = unbroken(tiny.text(), last="drop")
    check_rows(tiny, batches, crashed, recorded(tmp_path), saved_at=8, world_size=1)


def test_the_gpt_learns_and_resumes_to_the_losses_of_an_unbroken_run(launch, tmp_path):
    def gpt_losses(*arguments, until=None):
        """The loss of each step that the tiny GPT prints, on two processes."""
        script = EXAMPLES.parent / "tiny_gpt.py"
        output = launch(*torchrun(2), script, *arguments, until=until, CUDA_VISIBLE_DEVICES="")
        return {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss (\S+)\n", output)}

    killed = gpt_losses(tmp_path / "killed", "--steps=9999", "--save-every=20", until="step 25:")
    saved_at = torch.load(tmp_path / "killed/checkpoint.pt")["step"]
    steps = f"--steps={saved_at + 30}"
    resumed = gpt_losses(tmp_path / "killed", steps)
    unbroken = gpt_losses(tmp_path / "unbroken", steps)

    assert list(resumed) == list(range(saved_at + 1, saved_at + 31))
    assert killed.items() <= unbroken.items()
    assert resumed.items() <= unbroken.items()
    assert unbroken[1] > 5
    assert max(list(unbroken.values())[-10:]) < 3.5


def test_the_gpt_sees_neither_later_tokens_nor_other_documents(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES.parent)
    gpt = importlib.import_module("tiny_gpt")
    with fl.Loader(gpt.corpus(), 16, format="torch") as loader:
        batch = next(iter(loader))
    model, ids, positions = gpt.GPT(), batch["input_ids"], batch["position_ids"]
    other = ids.clone()
    other[:, 5] = (ids[:, 5] + 1) % gpt.VOCABULARY
    changed = (model(ids, positions) != model(other, positions)).any(2)

    places = torch.arange(gpt.LENGTH)
    same_document = places - positions == (5 - positions[:, 5:6])
    assert not same_document.all()
    assert torch.equal(changed, same_document & (places >= 5))
