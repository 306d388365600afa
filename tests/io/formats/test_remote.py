"""The formats that seek give the same rows from a server, in few requests."""

import json
import zipfile

import pytest
from format_files import ENCODERS, arrow, jsonl, parquet, people, save, tar, zipped
from servers import Server
from typer.testing import CliRunner

import feedline as fl
from feedline.cli import app

FILES = {
    "a.arrow": arrow(people(400)),
    "a.arrows": ENCODERS["arrows"](people(400)),
    "a.tar": tar((f"{n}.bin", bytes(1000)) for n in range(100)),
    "media.zip": zipped({f"{n}.jpg": bytes([n]) * 1000 for n in range(100)}),
    "lines.zip": zipped({"a.jsonl": jsonl(people(400))}),
    "table.zip": zipped({"a.parquet": parquet(people(400), 200)}),
    "stored.zip": zipped({"a.parquet": parquet(people(400), 400)}, zipfile.ZIP_STORED),
}


@pytest.fixture(scope="module")
def server(scratch):
    with Server(scratch) as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_remote_file_takes_no_request_for_each_batch_or_member(server, name):
    path = save(server.folder / name, FILES[name])
    server.reset()
    rows = list(fl.read(f"{server.url}/{name}").rows())
    assert len(server.requests()) < 20
    assert rows == list(fl.read(path).rows())
    assert len(rows) >= 100


def test_the_command_line_reads_the_hub(server, tmp_path):
    save(tmp_path / "data/train-00000-of-00001.parquet", people(5))
    save(tmp_path / "data/test-00000-of-00001.parquet", people(2, 5))
    server.publish("someone/people", tmp_path)
    where = ["hf://datasets/someone/people", f"--storage-option=endpoint={server.url}", "--json"]
    peeked, checked = (
        json.loads(CliRunner().invoke(app, [command, *where]).stdout)
        for command in ("peek", "check")
    )
    assert (peeked["splits"], peeked["first_rows"]) == ({"default": ["train", "test"]}, people(5))
    assert (checked["ok"], checked["rows"]) == (True, 7)
