"""With `HF_HUB_OFFLINE`, every way to read a snapshot checks that it is whole."""

import pytest
from huggingface_hub import constants

import feedline as fl
from feedline import ext

REPO, COMMIT = "hf://datasets/acme/notes", "a" * 40
NAMES = [f"part-{n:05}-of-00020.txt" for n in range(20)]


class Globbed(ext.Source):
    name, version = "notes", 1

    def __init__(self, folder):
        self.files = folder.glob("*.txt")

    def shards(self):
        return [ext.Shard(file.name, 1, details=file) for file in self.files]

    def read(self, shard, start, stop, columns):
        yield {"text": shard.details.read().decode()}


class Named(Globbed):
    def __init__(self, folder):
        self.files = list(folder.files(NAMES).values())


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    repo = tmp_path / "hub/datasets--acme--notes"
    (folder := repo / "snapshots" / COMMIT).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(COMMIT)
    for name in NAMES:
        (folder / name).write_text(name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


@pytest.mark.parametrize("way", ["files", "index", "glob", "names"])
def test_a_snapshot_that_may_lack_files_warns_and_one_that_does_is_refused(snapshot, tmp_path, way):
    def read(index):
        formats = {"glob": Globbed, "names": Named}
        index = tmp_path / index if way == "index" else None
        return fl.read(REPO, format=formats.get(way), index=index)

    with pytest.warns(fl.FeedlineWarning, match="does not record what files"):
        assert [row["text"] for row in read("first").rows()] == NAMES
    (snapshot / NAMES[1]).unlink()
    with pytest.raises(fl.StorageError, match=f"lacks '{NAMES[1]}'"):
        read("second")
