"""Memory, threads, children and descriptors stay flat, and a program can always end."""

import gc
import os
import signal
import sys
import time

import numpy as np
import psutil
import pyarrow as pa
import pytest
from data import documents, ids_of, numbers, stored
from interpreter import start

import feedline as fl
from feedline.runtime.workers import default_workers


@pytest.mark.slow
def test_memory_is_flat_over_many_shards_with_a_slow_consumer(tmp_path):
    for shard in range(200):
        (tmp_path / f"{shard}.txt").write_text(("x" * 999 + "\n") * 500)
    loader = fl.Loader(fl.read(tmp_path).shuffle(1000), 500, memory="4MB", format="arrow")
    gc.collect()
    base, held = pa.total_allocated_bytes(), []
    for step, _ in enumerate(loader):
        time.sleep(0.3 if step == 20 else 0)
        held.append(pa.total_allocated_bytes() - base)
    assert len(held) == 200
    assert max(held) < 25e6  # The data has 100 MB.


@pytest.mark.slow
def test_a_kept_batch_pins_neither_a_descriptor_nor_its_block(tmp_path):
    """In a process of its own, where nothing else opens a descriptor meanwhile."""
    stored("parquet", documents(100), tmp_path)
    process = start(
        "import itertools, psutil\n"
        f"pipeline = fl.read({str(tmp_path)!r}).select('id').repeat()\n"
        "before = psutil.Process().num_fds()\n"
        "with fl.Loader(pipeline, 1) as loader:\n"
        "    kept = [batch['id'] for batch in itertools.islice(loader, 5000)]\n"
        "assert len(kept) == 5000\n"
        "assert psutil.Process().num_fds() <= before\n"
        "assert all(array.base is None for array in kept)\n"
    )
    _, errors = process.communicate()
    assert process.returncode == 0, errors


@pytest.mark.slow
def test_breaking_off_with_full_queues_leaves_no_thread(own_threads):
    for _ in range(100):
        for _ in fl.Loader(numbers(20).filter(bool).shuffle().repeat(), 4, memory=2000):
            break
    for thread in own_threads():
        thread.join(10)
    assert not own_threads()


def test_a_closed_loader_goes_on_from_its_position():
    loader = fl.Loader(numbers(8), 2)
    batches = iter(loader)
    next(batches)
    loader.close()
    assert ids_of(batches) == [2, 3, 4, 5, 6, 7]


# Such a join hangs on Python 3.13, and raises on later ones. This shows it on the earlier ones too.
REFUSE_JOINS_AT_EXIT = """
import sys, threading
def join(thread, timeout=None, join=threading.Thread.join, exiting=sys.is_finalizing):
    assert not exiting(), f"{thread.name} is joined as the interpreter exits"
    join(thread, timeout)
threading.Thread.join = join
"""


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_program_that_keeps_an_iterator_ends_quietly(executor, tmp_path):
    stored("parquet", documents(500), tmp_path)
    pipeline = f"fl.read({str(tmp_path)!r}).map(dict).shuffle(9).repeat()"
    program = (
        f"rows = {pipeline}.rows(executor={executor!r}, workers=1); next(rows)\n"
        f"batches = iter(fl.Loader({pipeline}, 2, executor={executor!r}, workers=1)); next(batches)"
    )
    # In a namespace of its own, or `threading` would keep the program's iterators alive.
    process = start(f"exec({REFUSE_JOINS_AT_EXIT!r}, {{}})\n{program}")
    assert process.communicate(timeout=120) == ("", "")
    assert process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_or_interrupted_run_leaves_no_child(how):
    process = start(
        "import signal, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # Background jobs ignore it.
        "pipeline = fl.source([{'n': 1}]).repeat().map(lambda row: time.sleep(0.05) or row)\n"
        "for _ in fl.Loader(pipeline, 1, executor='processes', workers=2): print(flush=True)"
    )
    process.stdout.readline()
    children = psutil.Process(process.pid).children(recursive=True)
    assert children
    process.send_signal(how)
    _, errors = process.communicate(timeout=120)  # The children hold the pipes open.
    assert how == signal.SIGKILL or errors.endswith("KeyboardInterrupt\n")
    _, alive = psutil.wait_procs(children, timeout=2)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)


@pytest.mark.slow
def test_processes_seed_the_global_generators_for_each_row():
    noisy = numbers(6).map(lambda _: {"x": np.random.random()})  # noqa: NPY002
    first, second = (list(noisy.rows(executor="processes", workers=n)) for n in (1, 2))
    assert first == second
    assert len({row["x"] for row in first}) == 6


@pytest.mark.slow
def test_a_worker_that_grows_is_not_restarted():
    def grow(row):
        if row["id"] == 2:  # After loky has measured the worker, as importing torch would.
            sys.ballast = b"x" * (400 << 20)
        time.sleep(0.15)  # It measures once a second.
        return {"process": os.getpid()}

    batches = fl.Loader(numbers(20).map(grow), 1, executor="processes", workers=1)
    assert len({int(batch["process"][0]) for batch in batches}) == 1


@pytest.mark.parametrize(
    ("allowed", "quota", "ranks", "workers"),
    [
        (64, 64, 1, 16),
        (64, 64, 8, 8),
        (64, 6, 2, 3),
        (4, 64, 1, 4),
        (2, 64, 8, 1),
    ],
)
def test_default_workers_respect_affinity_quotas_and_other_ranks(
    allowed, quota, ranks, workers, monkeypatch
):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", str(quota))  # loky takes it as it does a cgroup's.
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert default_workers() == workers
