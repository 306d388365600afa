"""What ranks ask of a server when they have an index."""

import random
import shutil
from itertools import islice

import pytest
from contract import plain
from data import ids
from format_files import people, save, shards, tar
from indexed_files import write

import feedline as fl


@pytest.fixture
def folder(server, tmp_path):
    return server.folder / tmp_path.name


def reader(server, folder, scheme, index):
    """Each call stands for a rank of its own, which shares nothing with the others."""
    location = f"s3://{folder.name}/data"
    if scheme == "hf":
        server.publish(f"owner/{folder.name}", folder / "data")
        location = f"hf://datasets/owner/{folder.name}"
    elif scheme == "http":
        names = sorted(path.name for path in (folder / "data").iterdir())
        location = [f"{server.url}/{folder.name}/data/{name}" for name in names]
    return lambda: fl.read(location, index=index, storage_options=server.options(scheme))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "s3", "hf"])
@pytest.mark.parametrize("kind", ["tar", "zipped", "parquet"])
def test_a_rank_lists_nothing(kind, scheme, server, folder, tmp_path):
    data = write(kind, folder, [9, 20, 1])
    read = reader(server, folder, scheme, tmp_path / "index")
    read()
    server.requests()
    assert list(map(plain, read().rows())) == list(map(plain, fl.read(data).rows()))
    asked = {(each.method, each.path.rpartition("/")[2]) for each in server.requests()}
    assert {name for _, name in asked} == {path.name for path in data.iterdir()}
    assert scheme == "hf" or {method for method, _ in asked} == {"GET"}


@pytest.mark.slow
def test_len_and_seek_read_no_footer_of_another_file(server, folder, tmp_path):
    shards(folder / "data", "parquet", [8] * 150)
    read = reader(server, folder, "s3", tmp_path / "index")
    read()
    server.requests()
    with fl.Loader(read(), 4, workers=0) as batches:
        assert len(batches) == 300
        batches.seek(201)
        assert batches.peek()["id"].tolist() == [804, 805, 806, 807]
    touched = {(each.path.rpartition("/")[2]) for each in server.requests()}
    assert touched == {"part-000.parquet", "part-100.parquet"}


@pytest.mark.slow
@pytest.mark.parametrize(("extension", "files"), [("tar", 2), ("jsonl", 1), ("jsonl.gz", 64)])
def test_each_of_eight_ranks_reads_at_most_a_fifth(extension, files, server, folder, tmp_path):
    draw, each = random.Random(0), 512 // files
    for number in range(files):
        rows = [(n, draw.randbytes(4000).hex()) for n in range(number * each, (number + 1) * each)]
        content = [{"id": n, "txt": text} for n, text in rows]
        if extension == "tar":
            content = tar([(f"{n}.{k}", v.encode()) for n, t in rows for k, v in _members(n, t)])
        save(folder / f"data/{number:02}.{extension}", content)
    read = reader(server, folder, "s3", tmp_path / "index")
    total, seen = sum(path.stat().st_size for path in (folder / "data").iterdir()), []
    for rank in range(8):
        pipeline = read().shuffle(128)
        server.requests()  # The sample is of a fixed size, which is large beside so little data.
        with fl.Loader(pipeline, 4, rank=rank, world_size=8, workers=rank % 2) as batches:
            own = [int(n) for b in batches for n in b["cls" if extension == "tar" else "id"]]
        assert len(own) == 64
        assert sum(request.size for request in server.requests()) <= total / 5
        seen += own
    assert sorted(seen) == list(range(512))


def _members(n, text):
    return [("cls", str(n)), ("txt", text)]


def test_the_hub_stays_at_the_commit_of_the_index(server, folder, tmp_path):
    shards(folder / "data", "jsonl", [3, 4])
    read = reader(server, folder, "hf", tmp_path / "index")
    read()
    shards(folder / "later", "jsonl", [1, 1, 1])
    server.publish(f"owner/{folder.name}", folder / "later")
    assert ids(read()) == list(range(7))


def test_a_split_on_the_hub_is_listed_once(server, folder, tmp_path):
    for name, first in (("train-0", 0), ("train-1", 2), ("test-0", 9)):
        save(folder / f"data/{name}.parquet", people(2, first))
    save(folder / "README.md", "About the data.")
    server.publish(f"owner/{folder.name}", folder)
    options = {"split": "train", "index": tmp_path / "i", "storage_options": server.options("hf")}
    for listings in (True, False):
        assert ids(fl.read(f"hf://datasets/owner/{folder.name}", **options)) == [0, 1, 2, 3]
        assert any(each.path.startswith("/api/") for each in server.requests()) == listings


def test_an_index_from_a_disk_serves_a_bucket_and_may_lie_in_it(server, folder, tmp_path):
    shards(tmp_path / "data", "jsonl", [3, 4])
    fl.read(tmp_path / "data", index=tmp_path / "data.index")
    read = reader(server, folder, "s3", f"s3://{folder.name}/data.index")
    shutil.copytree(tmp_path / "data", folder / "data")
    with pytest.raises(fl.NotFoundError, match="feedline index"):
        read()
    shutil.copy(tmp_path / "data.index", folder)
    assert ids(read()) == list(range(7))


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
@pytest.mark.parametrize("rows", [None, people(2, 4), people(5)], ids=["gone", "same", "grown"])
def test_a_changed_object_is_refused_by_name(extension, rows, server, folder, tmp_path):
    shards(folder / "data", extension, [2] * 6)
    read = reader(server, folder, "s3", tmp_path / "index")
    read()
    path = folder / f"data/part-002.{extension}"
    path.unlink()
    if rows:
        save(path, [row | {"score": 7.5} for row in rows])
    with pytest.raises(fl.FeedlineError, match=rf"{path.name}.*--update"):
        list(islice(read().rows(), 12))
