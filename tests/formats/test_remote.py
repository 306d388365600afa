"""The formats that seek give the same rows from a server, in few requests."""

import zipfile

import pytest
from formats.files import ENCODERS, arrow, jsonl, parquet, people, save, tar, zipped
from servers import Server

import feedline as fl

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


@pytest.mark.parametrize("name", FILES)
def test_a_remote_file_takes_no_request_for_each_batch_or_member(server, name):
    path = save(server.folder / name, FILES[name])
    server.reset()
    rows = list(fl.read(f"{server.url}/{name}").rows())
    assert len(server.requests()) < 20
    assert rows == list(fl.read(path).rows())
    assert len(rows) >= 100
