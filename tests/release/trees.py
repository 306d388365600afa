"""What checkpoints of tree training say of their runs."""

import json
import shutil
from pathlib import Path

import feedline as fl
from release import named, programs

CHECKPOINT = Path("checkpoint.json")


def released_cache():
    folder = shutil.copytree(programs.STORED / "cache", "stored-cache", dirs_exist_ok=True)
    return programs.cache(folder, programs.Work())


# A cache that is built anew has a new name, and so makes another run.
PIPELINES = {name: build for name, build in named.PIPELINES.items() if "cache" not in name}
PIPELINES["a cache"] = released_cache


def train(pipeline):
    rows = pipeline.map(lambda row: {"x": 1.0, "y": 1.0})
    params = {"nthread": 1, "max_depth": 1}
    return fl.trees.train(params, rows, label="y", rounds=1, checkpoint=CHECKPOINT)


def identity(build):
    CHECKPOINT.unlink(missing_ok=True)
    train(build())
    attribute = json.loads(CHECKPOINT.read_text())["learner"]["attributes"]["feedline"]
    return json.loads(attribute)["origin"]
