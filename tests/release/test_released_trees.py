"""Tree training takes the release's checkpoints for its own, whatever the pipeline."""

import contextlib
import json
import sys
from pathlib import Path

import pytest

import feedline as fl
from release import named, programs, trees
from release.runs import in_released_order, recorded

RUNS, EXPECTED = recorded("tree_runs"), recorded("stored")


@pytest.fixture(scope="module", autouse=True)
def among_the_files(tmp_path_factory):
    if not Path(named.HERE).exists():
        pytest.skip("the paths need Linux")
    with contextlib.chdir(tmp_path_factory.mktemp("trees")):
        named.write_files()
        yield


def plant(identity):
    """The stored checkpoint, as if that run had written it. A new run would have one feature."""
    model = json.loads((programs.STORED / "checkpoint.json").read_text())
    attributes = model["learner"]["attributes"]
    attributes["feedline"] = json.dumps(json.loads(attributes["feedline"]) | {"origin": identity})
    trees.CHECKPOINT.write_text(json.dumps(model))


@pytest.mark.parametrize("name", trees.PIPELINES)
def test_training_goes_on_from_a_released_checkpoint(name):
    if name == "a cache" and sys.version_info[:2] != (3, 11):
        pytest.skip("the release's fingerprints hash Python 3.11's bytecode")
    plant(RUNS[name])
    assert trees.train(trees.PIPELINES[name]()).features == EXPECTED["model"]["features"]


def test_asking_for_the_released_order_keeps_the_checkpoint():
    plant(RUNS["take"])
    pipeline = in_released_order(trees.PIPELINES["take"]())
    assert trees.train(pipeline).features == EXPECTED["model"]["features"]


def test_the_checkpoint_of_another_pipeline_is_refused():
    plant(RUNS["take"])
    with pytest.raises(fl.StateError, match="not this run's checkpoint"):
        trees.train(named.table())
