"""One budget bounds what a run holds. The rest goes to disk, and the rows stay the same."""

import gc
import gzip
import json
import logging
import os
import resource
import threading
import tracemalloc
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import joined, loader
from data import ids_of, numbers

import feedline as fl

KB, MB = 1000, 1000**2


def lines(path, *runs):
    """A JSON Lines source of runs of `(rows, bytes a row)`."""
    sizes = [nbytes for rows, nbytes in runs for _ in range(rows)]
    rows = ({"id": n, "text": "x" * nbytes} for n, nbytes in enumerate(sizes))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return fl.read(path)


def table(path):
    texts = [f"{n:05}" * 4000 for n in range(400)]
    pq.write_table(pa.table({"text": texts}), path, row_group_size=25, use_dictionary=False)
    return fl.read(path)


def spill_files():
    paths = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # A worker may have closed it since.
            paths.append(os.readlink(f"/proc/self/fd/{name}"))
    return [path for path in paths if "/spill/" in path]


@pytest.fixture
def spill(tmp_path):
    (folder := tmp_path / "spill").mkdir()
    return folder


@pytest.fixture
def window(tmp_path):
    """A shuffle that holds 8 MB of rows."""
    return lines(tmp_path / "window.jsonl", (2000, 4 * KB)).shuffle()


@contextmanager
def arrow_peak():
    """Gives a function that tells the most that Arrow has held since."""
    gc.collect()
    usual = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(usual)
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    try:
        yield pool.max_memory
    finally:
        pa.set_memory_pool(usual)


POOLS = []
"""A buffer must not outlive its pool."""

LARGE = {
    "long rows after short ones": lambda folder: fl.concat(
        [lines(folder / "a.jsonl", (20_000, 9)), lines(folder / "b.jsonl", (400, 200 * KB))]
    ),
    "a mix of long rows": lambda folder: fl.sample(
        [lines(folder / "a.jsonl", (400, 200 * KB)), numbers(50)], [0.9, 0.1], until="once"
    ),
    "a shuffle whose first rows are short": lambda folder: lines(
        folder / "a.jsonl", (5000, 9), (800, 100 * KB)
    ).shuffle(),
    "a mix of ten shuffled tables": lambda folder: fl.sample(
        [table(folder / "a.parquet").shuffle(), *(fl.read(folder).shuffle() for _ in range(9))],
        [1] * 10,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", LARGE)
def test_what_is_held_follows_the_budget_and_not_the_data(case, tmp_path):
    pipeline = LARGE[case](tmp_path)
    with arrow_peak() as peak, fl.Loader(pipeline, 8, memory="8MB", workers=2) as batches:
        delivered = sum(len(text or "") for batch in batches for text in batch.get("text", ()))
    assert delivered >= 80 * MB
    assert peak() < 24 * MB


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "at_once"), [("1MB", range(1, 5)), (None, range(8, 17))])
def test_remote_row_groups_are_read_as_many_at_once_as_fit(memory, at_once, server):
    table(server.folder / "table.parquet")
    pipeline = fl.read(f"{server.url}/table.parquet").shuffle()
    server.set(latency=0.05)
    server.requests()
    assert sum(fl.Loader(pipeline, 100, memory=memory, workers=2, collate=len)) == 400
    assert max(request.waiting for request in server.requests()) in at_once


@pytest.mark.slow
def test_tiny_remote_reads_do_not_each_take_a_thread(server):
    pq.write_table(pa.table({"id": range(400)}), server.folder / "tiny.parquet", row_group_size=1)
    pipeline = fl.read(f"{server.url}/tiny.parquet").shuffle()
    server.set(latency=0.5)
    server.requests()
    assert sum(fl.Loader(pipeline, 400, workers=2, collate=len)) == 400
    # The task that needs the rows may be reading one of them itself.
    assert 16 < max(request.waiting for request in server.requests()) <= 128 + 2


@pytest.mark.slow
def test_a_map_whose_rows_grow_is_cut_into_smaller_tasks():
    class Large:
        alive = most = 0

        def __init__(self):
            Large.alive += 1
            Large.most = max(Large.most, Large.alive)

        def __del__(self):
            Large.alive -= 1

    def grow(row):
        large = row["id"] >= 20_000
        return {"data": bytes(100 * KB if large else 9), "mark": Large() if large else None}

    batches = fl.Loader(numbers(22_000).map(grow), 4, memory="8MB", workers=2, collate=len)
    assert sum(batches) == 22_000
    assert Large.most < 200  # 20 MB, of 200.


@pytest.mark.parametrize("workers", [0, 2])
def test_spilled_rows_of_every_kind_come_back_as_they_were(workers, spill):
    def widen(row):
        n = row["id"]
        cells = {"array": np.full((2, 3), n, np.int16), "set": {n}, "mixed": (n, 0.5, None)[n % 3]}
        return [row | cells | ({"rare": [{"a": n}]} if n % 7 == 0 else {})]

    pipeline = numbers(300, text="é").flat_map(widen).shuffle()
    small = loader(pipeline, 7, memory=100, spill=spill, workers=workers)
    assert joined(small) == joined(loader(pipeline, 7))
    assert small.stats().work["spill"].rows >= 300


def test_spilled_objects_keep_their_identity_and_their_class():
    class Box:
        def __init__(self, n):
            self.n = n

    marks = [object(), Box(-1)]

    def widen(row):
        return [row | {"mark": marks[row["id"] % 2], "box": Box(row["id"])}]

    batches = fl.Loader(numbers(200).flat_map(widen).shuffle(), 200, memory=100, collate=list)
    compared = batches.pipeline.map(lambda row: {"same": row["mark"] is marks[row["id"] % 2]})
    (rows,) = fl.Loader(compared, 200, memory=100)
    assert rows["same"].all()
    (rows,) = batches
    assert all(type(row["box"]) is Box and row["box"].n == row["id"] for row in rows)
    assert batches.stats().work["spill"].rows >= 200


def test_a_spilled_tensor_takes_only_its_own_part_of_a_storage():
    import torch

    whole = torch.arange(400_000).reshape(100, -1)
    pipeline = numbers(100).flat_map(lambda row: [{"x": whole[row["id"]]}]).shuffle()
    before = psutil.Process().io_counters().write_chars
    (rows,) = fl.Loader(pipeline, 100, memory=100, collate=list)
    assert psutil.Process().io_counters().write_chars - before < 3 * whole.nbytes
    assert sorted(int(row["x"][0]) for row in rows) == whole[:, 0].tolist()


def test_spilled_dictionaries_hold_no_descriptor(tmp_path):
    languages = pa.array(["en", "de"] * 1000).dictionary_encode()
    pq.write_table(pa.table({"lang": languages}), tmp_path / "a.parquet", row_group_size=10)
    before = psutil.Process().num_fds()
    pipeline = fl.read(tmp_path).shuffle()
    (batch,) = fl.Loader(pipeline, 2000, memory=100, collate=lambda _: psutil.Process().num_fds())
    assert batch < before + 10


def test_batches_that_are_larger_than_their_rows_count_towards_the_budget():
    made = []
    batches = fl.Loader(
        numbers(4000), 4, memory="8MB", workers=2, collate=lambda _: made.append(1) or bytes(MB)
    )
    assert max(len(made) - done for done, _ in enumerate(islice(batches, 300))) < 20


def test_nothing_is_spilled_while_it_fits(window):
    batches = fl.Loader(window, 100)
    assert len(ids_of(batches)) == 2000
    assert "spill" not in batches.stats().work


def test_spill_files_have_no_name_and_go_with_the_loader(window, spill, caplog):
    caplog.set_level(logging.INFO, "feedline")
    with fl.Loader(window, 10, memory="1MB", spill=spill) as batches:
        next(iterator := iter(batches))
        assert spill_files()
        assert not list(spill.iterdir())  # So a process that is killed leaves nothing either.
    assert not spill_files()
    assert f"spilled to {spill}" in caplog.text
    assert len(ids_of(iterator)) == 1990


def test_a_full_spill_disk_is_named_and_the_state_goes_on(tmp_path, spill):
    pipeline = lines(tmp_path / "a.jsonl", (3000, 9), (1000, 4 * KB)).take(4000).shuffle(1000)
    batches, seen = fl.Loader(pipeline, 10, memory="1MB", spill=spill), []
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 * MB, limits[1]))
    try:
        with pytest.raises(fl.StorageError, match=f"cannot be spilled to {spill}: File too large"):
            seen.extend(n for batch in batches for n in batch["id"].tolist())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(seen) >= 2000

    resumed = fl.Loader(pipeline, 10)
    resumed.load_state_dict(batches.state_dict())
    assert seen + ids_of(resumed) == ids_of(fl.Loader(pipeline, 10))


def test_a_spill_folder_in_memory_draws_a_warning(window):
    with pytest.warns(fl.FeedlineWarning, match="/dev/shm, which is itself in memory"):
        assert len(ids_of(fl.Loader(window, 100, memory="1MB", spill="/dev/shm"))) == 2000


def test_rows_that_cannot_be_pickled_stay_in_memory_with_a_warning():
    pipeline = numbers(20).flat_map(lambda row: [row | {"lock": threading.Lock()}]).shuffle()
    with pytest.warns(fl.FeedlineWarning, match="cannot be pickled"):
        assert sum(fl.Loader(pipeline, 4, memory=10, collate=len)) == 20


def test_a_spill_folder_must_exist(tmp_path):
    with pytest.raises(fl.ArgumentError, match="spill must be a local folder that exists"):
        fl.Loader(numbers(4), 2, spill=tmp_path / "absent")


@pytest.mark.parametrize("kind", ["jsonl", "txt"])
def test_slots_that_wait_keep_no_chunk_that_has_been_parsed(tmp_path, kind):
    for number in range(8):
        text = (json.dumps({"text": "a" * KB}) + "\n") * 8000
        (tmp_path / f"{number}.{kind}.gz").write_bytes(gzip.compress(text.encode(), 1))
    batches = iter(fl.Loader(fl.read(tmp_path).shuffle(20_000), 1, workers=0))
    tracemalloc.start()
    try:
        next(batches)
        traces = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*records.py")]
        )
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in traces.traces) < 500 * KB
