"""How the files that cells name are found and fetched."""

import os
import tarfile
import threading
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from media_files import flat, levels, write_table
from servers import Server

import feedline as fl
from feedline.runtime import workers
from feedline.runtime.task import computing


def test_a_cell_may_hold_any_way_of_naming_or_holding_a_file(server, monkeypatch):
    path = server.folder / "a b.bin"
    path.write_bytes(b"abc")
    monkeypatch.chdir(server.folder)
    monkeypatch.setenv("HOME", str(server.folder))
    cells = [str(path), path, "a b.bin", "~/a b.bin", path.as_uri(), f"{server.url}/a%20b.bin?v=1"]
    cells += [b"abc", bytearray(b"abc"), {"bytes": b"abc", "path": "gone"}]
    cells += [{"bytes": None, "path": "a b.bin"}]
    rows = fl.source([{"x": cell} for cell in cells]).read_bytes("x").rows()
    assert list(rows) == [{"x": b"abc"}] * len(cells)


def test_the_hubs_image_columns_are_decoded(tmp_path):
    (tmp_path / "2.png").write_bytes(flat(2))
    cells = [{"bytes": flat(1), "path": "1.png"}, {"bytes": None, "path": "2.png"}]
    pq.write_table(pa.table({"image": cells}), tmp_path / "data.parquet")
    assert levels(fl.read(tmp_path / "data.parquet").decode_image("image")) == [1, 2]


def test_tar_members_are_decoded(tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for n in (3, 4):
            (tmp_path / "member").write_bytes(flat(n))
            shard.add(tmp_path / "member", f"{n}.png")
    assert levels(fl.read(tmp_path / "shard.tar").decode_image("png", into="image")) == [3, 4]


def test_a_relative_path_starts_at_its_own_tables_folder(tmp_path):
    tables = [write_table(tmp_path / name, 3, first) for name, first in (("a", 0), ("b", 10))]
    for both in (fl.read(tables), fl.round_robin([fl.read(table) for table in tables])):
        rows = list(both.shuffle().decode_image("image").rows())
        assert sorted(row["n"] for row in rows) == [0, 1, 2, 10, 11, 12]
        assert all(row["image"][0, 0, 0] == row["n"] for row in rows)
    assert levels(fl.read(tables[0]).decode_image("image", folder=tmp_path / "b")) == [10, 11, 12]


@pytest.mark.parametrize("scheme", ["http", "s3", "gs", "az"])
def test_files_beside_a_remote_table_are_reached_as_the_table_was(server, scheme):
    write_table(server.folder / "bucket", 5)
    root = f"{server.url}/bucket" if scheme == "http" else f"{scheme}://bucket"
    table = fl.read(f"{root}/table.csv", storage_options=server.options(scheme))
    assert levels(table.decode_image("image")) == [0, 1, 2, 3, 4]


def test_a_step_takes_storage_options_of_its_own(server):
    write_table(server.folder / "bucket", 5)
    rows = fl.source([{"image": "../media/4 #.png"}])
    options = {"folder": "s3://bucket/tables", "storage_options": server.options("s3")}
    assert levels(rows.decode_image("image", **options)) == [4]


def test_whatever_names_no_file_is_a_bad_row(tmp_path, server):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "large").write_bytes(bytes(11))
    (server.folder / "large").write_bytes(bytes(11))
    reasons = [
        *((empty, "the cell is empty") for empty in (None, "", float("nan"), {"path": None})),
        (7, "must hold a path"),
        ("gone", "gone: no such file"),
        ("a\0b", "not a valid path"),
        (".", "not a regular file"),
        ("pipe", "not a regular file"),
        ("large", "11 bytes, more than max_file_bytes=10"),
        (f"{server.url}/large", "11 bytes, more than max_file_bytes=10"),
        (f"{server.url}/gone?token=secret", "/gone: no such file"),
    ]
    rows = fl.source([{"x": cell} for cell, _ in reasons])
    loader = fl.Loader(rows.read_bytes("x", folder=tmp_path, max_file_bytes=10, on_error="skip"), 1)
    with pytest.warns(fl.FeedlineWarning, match="No row is left, and 12 were skipped"):
        assert not list(loader)
    for error, (_, reason) in zip(loader.stats().errors, reasons, strict=True):
        assert reason in error
        assert "secret" not in error


def test_a_server_that_falters_costs_no_row(server):
    write_table(server.folder / "falters", 6)
    server.inject("/2", status=502)
    server.inject("/4", cut=20)
    table = fl.read(f"{server.url}/falters/table.csv")
    assert levels(table.decode_image("image", on_error="skip")) == list(range(6))


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{}, {"status": 429}, {"cut": 3}, {"lengths": False}])
def test_many_plain_urls_of_one_server_arrive_whole_whatever_goes_wrong(tmp_path, fault):
    contents = [b"file %d" % n for n in range(20)] + [b""]
    for n, content in enumerate(contents):
        (tmp_path / f"{n}.bin").write_bytes(content)
    with Server(tmp_path) as server:  # Of its own, since a failure is remembered for a while.
        if fault:
            server.set(**fault) if "lengths" in fault else server.inject("/7.bin", **fault)
        rows = fl.source([{"x": f"{server.url}/{n}.bin"} for n in range(22)])
        (batch,) = fl.Loader(rows.read_bytes("x", on_error="mask"), 22)
    assert batch["x"][:21] == contents
    assert batch["valid"].tolist() == [True] * 21 + [False]


def test_headers_go_with_every_request(server):
    (server.folder / "small").write_bytes(b"x")
    rows = fl.source([{"x": f"{server.url}/small"}] * 20)
    list(fl.Loader(rows.read_bytes("x", storage_options={"headers": {"x-key": "k"}}), 20))
    assert [request.headers.get("x-key") for request in server.requests()] == ["k"] * 20


@pytest.mark.parametrize("on_error", ["mask", "skip"])
def test_no_policy_hides_a_file_that_the_server_withholds(server, on_error):
    write_table(server.folder / "withheld", 3)
    server.inject("1.wav", status=403, times=99)
    clips = fl.read(f"{server.url}/withheld/table.csv").read_bytes("clip", on_error=on_error)
    with pytest.raises(fl.DataError, match=r"line 3: .*1\.wav.* on_error covers only"):
        list(fl.Loader(clips, 3))


@pytest.mark.slow
@pytest.mark.parametrize(("concurrency", "least", "most"), [(None, 33, 64), (3, 2, 3)])
def test_fetching_has_a_concurrency_of_its_own(server, concurrency, least, most):
    (server.folder / "small").write_bytes(b"x")
    server.set(latency=0.5 if concurrency is None else 0.02)
    rows = fl.source([{"x": f"{server.url}/small"}] * 80).read_bytes("x", concurrency=concurrency)
    list(fl.Loader(rows, 80, workers=0))
    assert least <= max(request.waiting for request in server.requests()) <= most


@pytest.mark.slow
@pytest.mark.parametrize(("concurrency", "also_before"), [(1, False), (2, False), (2, True)])
def test_tasks_overlap_their_waits_but_only_workers_of_them_compute(
    server, concurrency, also_before
):
    (server.folder / "small").write_bytes(b"x")
    server.set(latency=0.05)
    inside, most = set(), []

    def count(row):
        inside.add(threading.get_ident())
        time.sleep(0.02)
        most.append(len(inside))
        inside.remove(threading.get_ident())
        return row

    rows = fl.source([{"x": f"{server.url}/small"}] * 24)
    rows = (rows.map(count) if also_before else rows).read_bytes("x", concurrency=concurrency)
    assert len(list(fl.Loader(rows.map(count), 2, workers=1))) == 12
    assert max(request.waiting for request in server.requests()) > concurrency
    assert max(most) == 1


def test_a_task_sends_its_requests_while_all_cores_are_taken(server, monkeypatch):
    (server.folder / "small").write_bytes(b"x")
    rows = fl.source([{"x": f"{server.url}/small"}] * 4).read_bytes("x")
    taken, asked, found = threading.Semaphore(0), [], []
    monkeypatch.setattr(workers, "computing", lambda _, **how: computing(taken, **how))
    reading = threading.Thread(target=lambda: found.extend(fl.Loader(rows, 4, workers=1)))
    reading.start()
    deadline = time.monotonic() + 20
    while len(asked) < 4 and time.monotonic() < deadline:
        asked += server.requests()
    before = len(found)
    taken.release()
    reading.join()
    assert (len(asked), before, len(found)) == (4, 0, 1)


def test_no_fetching_thread_outlives_a_loader_that_is_left_early(server, own_threads):
    (server.folder / "small").write_bytes(b"x")
    rows = fl.source([{"x": f"{server.url}/small"}] * 2000).read_bytes("x")
    with fl.Loader(rows, 40) as loader:
        next(iter(loader))
        assert any(thread.name == "feedline-io" for thread in own_threads())
    assert not own_threads()
