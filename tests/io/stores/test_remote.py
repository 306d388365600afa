"""What is asked of a store: no more than is needed, and early enough to hide its latency."""

import threading
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import joined, loader, stream
from data import in_order

import feedline as fl
from feedline.io.stores import remote
from feedline.io.stores.context import StorageContext
from feedline.runtime import pools, prefetch
from feedline.sources.tables import reader
from feedline.sources.tables.reader import FragmentReader

FOOTER = 64 << 10


@pytest.fixture
def wide(tmp_path):
    """8 row groups of 10 columns, with about 80 KB in each chunk."""
    rng = np.random.default_rng(0)
    table = pa.table({f"x{n}": rng.random(80_000) for n in range(10)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=10_000, use_dictionary=False)
    return table


def column(pipeline, name, **options):
    with fl.Loader(pipeline, 5000, **options) as batches:
        return np.concatenate([batch[name] for batch in batches])


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_parquet_fetches_only_the_columns_that_are_used(server, at, wide, scheme):
    pipeline = fl.read(**at(scheme, "a.parquet")).select("x2", "x3", "x7")
    assert sum(request.size for request in server.requests()) <= FOOTER + 1
    assert np.array_equal(column(pipeline, "x7"), wide["x7"])
    requests = server.requests()
    assert len(requests) == 8 * 2  # Neighbours come in one request.
    assert sum(request.size for request in requests) < 1.01 * 3 * 8 * 80_000


def test_parquet_fetches_only_the_row_groups_that_are_left(server, at, wide):
    batches = fl.Loader(fl.read(**at("s3", "a.parquet"), columns=["x0"]), 10_000, workers=0)
    server.requests()
    batches.seek(6)
    assert np.array_equal(np.concatenate([batch["x0"] for batch in batches]), wide["x0"][60_000:])
    assert len(server.requests()) == 2


def test_large_column_chunks_come_once_as_streams_or_blocks(tmp_path, server, at, monkeypatch):
    monkeypatch.setattr(remote, "_SMALL", 300_000)
    monkeypatch.setattr(reader, "_BLOCKS_IN_ONE_GO", 1)  # As for a row group of hundreds of MB.
    rng = np.random.default_rng(0)
    table = pa.table({f"x{n}": rng.random(150_000) for n in range(6)} | {"n": [1] * 150_000})
    pq.write_table(table, tmp_path / "a.parquet", data_page_size=50_000, use_dictionary=["n"])
    pipeline = fl.read(**at("http", "a.parquet"))
    server.requests()
    with fl.Loader(pipeline, 150_000) as batches:
        (batch,) = batches
    assert all(np.array_equal(batch[name], table[name]) for name in table.column_names)
    sizes = [request.size for request in server.requests()]
    assert sum(size > 1_000_000 for size in sizes) == 4
    assert sum(sizes) < (tmp_path / "a.parquet").stat().st_size


@pytest.mark.parametrize("name", ["a.parquet", "a.zip"])
def test_small_row_groups_are_fetched_whole_and_decoded_by_the_workers(
    tmp_path, server, at, wide, monkeypatch, name
):
    def noting(threads, function):
        def call(*args):
            threads.append(threading.current_thread().name)
            return function(*args)

        return call

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a.parquet", "a.parquet")
    pipeline, decoders = fl.read(**at("s3", name), columns=["x0"]), []
    monkeypatch.setattr(remote, "_SMALL", 10_000)
    monkeypatch.setattr(reader, "_WAIT_FOR_A_WORKER", 60)
    monkeypatch.setattr(FragmentReader, "_decode", noting(decoders, FragmentReader._decode))
    server.requests()
    assert np.array_equal(column(pipeline, "x0", workers=2), wide["x0"])
    assert sum(request.size > 1000 for request in server.requests()) == 8
    assert decoders == ["feedline-work"] * 8


def test_row_groups_are_asked_for_ahead_while_the_worker_gathers(tmp_path, server, at, monkeypatch):
    table = pa.table({"x": np.arange(40_000)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1000)
    pipeline, fetchers = fl.read(**at("s3", "a.parquet")).shuffle(), []
    fetch = remote.PrefetchedFile.__init__

    def noted(*args, **options):
        fetchers.append(threading.current_thread().name)
        fetch(*args, **options)

    monkeypatch.setattr(remote.PrefetchedFile, "__init__", noted)
    monkeypatch.setattr(prefetch, "_MOST_PRELOADS", 4)
    monkeypatch.setattr(reader, "_WAIT_FOR_A_WORKER", 60)
    server.set(latency=0.02)
    assert np.array_equal(np.sort(column(pipeline, "x", workers=1)), table["x"])
    assert fetchers[:40].count("feedline-io") > 20


def test_a_worker_that_fetches_and_io_threads_that_need_it_do_not_wait_for_each_other(
    server, at, wide, monkeypatch
):
    pipeline = fl.read(**at("s3", "a.parquet"), columns=["x0", "x5"]).shuffle()
    monkeypatch.setattr(pools, "_IO_THREADS", 2)
    monkeypatch.setattr(reader, "_WAIT_FOR_A_WORKER", 0.01)
    server.set(latency=0.02)
    assert np.array_equal(np.sort(column(pipeline, "x0", workers=1)), np.sort(wide["x0"]))


@pytest.mark.slow
def test_the_next_small_files_are_asked_for_together_and_once(tmp_path, server, at):
    for number in range(120):
        (tmp_path / f"{number:03}.txt").write_text(f"{number}\n")
    pipeline = fl.read(**at("s3"))
    server.requests()
    server.set(latency=0.1)
    with loader(pipeline, 7, workers=2) as batches:
        assert joined(batches) == stream(fl.read(tmp_path))[0]
    requests = server.requests()
    assert len(requests) == 120
    assert 8 <= max(request.waiting for request in requests) <= 64


def test_the_next_row_groups_are_asked_for_together(server, at, wide):
    pipeline = fl.read(**at("s3", "a.parquet"), columns=["x0"])
    server.set(latency=0.1)
    assert np.array_equal(column(pipeline, "x0", workers=2), wide["x0"])
    assert max(request.waiting for request in server.requests()) > 1


@pytest.mark.slow
def test_more_interleave_slots_than_fetching_threads_never_wait_for_each_other(
    tmp_path, server, at
):
    for number in range(200):
        (tmp_path / f"{number:03}.txt").write_text(f"{number}\n" * 40)
    server.set(latency=0.01)
    mix = fl.round_robin([fl.read(**at("s3")).shuffle(window=100) for _ in range(2)])
    with loader(mix, 4000, workers=2) as batches:
        assert len(joined(batches)) == 2 * 200 * 40


def test_resuming_late_in_a_file_fetches_its_head_and_its_rest(tmp_path, server, at):
    (tmp_path / "a.txt").write_text("".join(f"{number:0999}\n" for number in range(10_000)))
    local = loader(in_order(fl.read(tmp_path), text_fragment_bytes=1 << 20), 9500)
    next(iter(local))
    resumed = loader(in_order(fl.read(**at("http", "a.txt")), text_fragment_bytes=1 << 20), 100)
    resumed.load_state_dict(local.state_dict())
    resumed.peek()  # Whether a file can be divided is found out once, by `read` in the usual order.
    server.requests()
    assert len(joined(resumed)) == 500
    assert sum(request.size for request in server.requests()) < 600_000


@pytest.mark.parametrize("scheme", ["http", "s3", "gs", "az"])
@pytest.mark.parametrize("data", [b"", b"abc"])
def test_a_whole_object_costs_one_request(tmp_path, server, at, scheme, data):
    (tmp_path / "a.jpg").write_bytes(data)
    url, options = at(scheme, "a.jpg").values()
    sizes = []
    assert StorageContext(options).get(url, sizes.append) == data
    assert (sizes, len(server.requests())) == ([len(data)], 1)


def test_an_object_of_unknown_size_reports_its_bytes_as_they_arrive(tmp_path, server, at):
    (tmp_path / "a.jpg").write_bytes(bytes(3_000_000))
    server.set(lengths=False)
    sizes = []
    assert len(StorageContext().get(at("http", "a.jpg")["location"], sizes.append)) == 3_000_000
    assert (sizes[0], sizes[-1], len(sizes) > 3) == (None, 3_000_000, True)
