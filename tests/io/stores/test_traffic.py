"""A loader's stats count the stored bytes that it reads, and its requests."""

import random

import pytest
from data import documents, stored

import feedline as fl


def stats_of(pipeline, **options):
    with fl.Loader(pipeline, 50, collate=list, **options) as loader:
        list(loader)
        return loader.stats()


@pytest.mark.parametrize("kind", ["gzip", "parquet"])
def test_local_files_are_counted_as_they_are_stored(kind, tmp_path):
    draw = random.Random(0).randbytes
    source = stored(kind, [{"text": draw(5000).hex()} for _ in range(60)], tmp_path)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    stats_of(source)  # The source keeps its footers.
    stats = stats_of(source, workers=2)
    assert stats.bytes_read == pytest.approx(size, rel=0.05)
    assert f"in {stats.requests:,} requests" in str(stats)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_the_requests_are_those_that_the_server_saw(kind, workers, tmp_path, server, at):
    stored(kind, documents(60), tmp_path / "data")
    source = fl.read(**at("s3", "data"))
    server.requests()
    stats = stats_of(source, workers=workers)
    seen = server.requests()
    assert (stats.requests, stats.bytes_read) == (len(seen), sum(each.size for each in seen))


@pytest.mark.parametrize("remote", [False, True])
def test_media_files_are_counted(remote, tmp_path, server, at):
    names = [f"{number}.bin" for number in range(20)]
    for name in names:
        (tmp_path / name).write_bytes(bytes(100))
    paths = [at("http", name)["location"] if remote else str(tmp_path / name) for name in names]
    stats = stats_of(fl.source([{"path": path} for path in paths]).read_bytes("path"))
    assert (stats.bytes_read, stats.requests) == (2000, 20)
