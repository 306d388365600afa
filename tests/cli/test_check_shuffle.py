"""`check --shuffle` agrees with what the batches really hold."""

import gzip
import re
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import report, run

import feedline as fl

ROWS, CLASSES = 40_000, 200


def sorted_by_class(folder, kind, files=4):
    folder.mkdir()
    for number, part in enumerate(np.split(np.arange(ROWS) * CLASSES // ROWS, files)):
        lines = "".join(f'{{"label": {label:3}}}\n' for label in part).encode()
        if kind == "parquet":
            pq.write_table(pa.table({"label": part}), folder / f"{number}.parquet", 500)
        else:
            data = gzip.compress(lines) if kind == "jsonl.gz" else lines
            (folder / f"{number}.{kind}").write_bytes(data)
    return folder


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet"])
def test_a_whole_shuffle_mixes_well(kind, tmp_path):
    found = report("check", sorted_by_class(tmp_path / "data", kind), "--shuffle")
    assert (found["ok"], found["rows"], found["remedy"]) == (True, ROWS, None)
    assert found["shuffles"] == ["shuffle(): whole"]
    assert min(found["origins"]["later"].values()) > 0.95


@pytest.mark.parametrize("kind", ["jsonl.gz", "parquet"])
def test_a_weak_shuffle_is_measured_and_its_remedy_works(kind, tmp_path):
    folder = sorted_by_class(tmp_path / "data", kind)
    options = ("check", folder, "--shuffle", "--column", "label")
    found = report(*options, "--window", 500, status=1)
    batches = islice(fl.Loader(fl.read(folder).shuffle(500), 256, last="drop"), 10, None)
    perfect = CLASSES * (1 - (1 - 1 / CLASSES) ** 256)
    real = np.mean([len(set(batch["label"])) for batch in batches]) / perfect
    assert found["column"]["classes"] == CLASSES
    assert found["column"]["later"]["batch"] == pytest.approx(real, abs=0.01)
    assert found["origins"]["later"]["batch"] < 0.5
    (window,) = re.findall(r'shuffle\("(.*?)"\)', found["remedy"])
    assert min(report(*options, "--window", window)["column"]["later"].values()) > 0.95


def test_it_draws_the_file_of_each_row(tmp_path):
    folder = sorted_by_class(tmp_path / "data", "jsonl.gz", files=2)
    text = run("check", folder, "--shuffle", "--window", 100, status=1).stdout
    assert "its file: a 0.jsonl.gz, b 1.jsonl.gz" in text
    assert set(re.search(r"batch 0 +(\w+)", text)[1]) == {"a", "b"}
    assert "The shuffle is weak." in text


@pytest.mark.slow
def test_it_takes_a_pipeline_or_a_loader(tmp_path, module):
    folder = sorted_by_class(tmp_path / "data", "jsonl")
    name = module(
        f"plain = fl.read({str(folder)!r}, index='data.index')\n"
        "loader = fl.Loader(plain.shuffle().repeat(), 64, seed=3)\n"
    )
    assert report("check", f"{name}:plain", "--shuffle", status=1)["remedy"] == "Add shuffle()."
    found = report("check", f"{name}:loader", "--shuffle", "--world-size", 2, "--seconds", 0.1)
    assert (found["batch_size"], found["seed"], found["world_size"]) == (64, 3, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--window", "5"], "--window is for --shuffle"),
        (["--shuffle", "--images", "x"], "decodes nothing"),
        (["--shuffle", "--column", "labl"], "labl"),
        (["--shuffle", "--column", "a", "--column", "b"], "give it once"),
        (["--shuffle", "--window", "many"], "a size such as"),
    ],
)
def test_a_mistake_is_named(options, message, tmp_path):
    folder = sorted_by_class(tmp_path / "data", "jsonl")
    assert message in report("check", folder, *options, status=2)["error"]
