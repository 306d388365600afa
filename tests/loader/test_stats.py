"""`stats` says where the time went. Sleeps stand for work, so nothing here depends on speed."""

import hashlib
import time
import warnings
from itertools import islice

import pytest
from data import numbers

import feedline as fl
from feedline.loader.stats import Setup, diagnose
from feedline.runtime.metrics import Work
from feedline.runtime.processes import RemoteCaller, seconds_queued, start_processes


def slow(row):
    time.sleep(0.02)
    return row


def test_the_table_names_the_slow_step_and_a_remedy():
    mix = fl.sample({"a": numbers(30), "b": numbers(10)}, [3, 1])
    loader = fl.Loader(mix.filter(lambda row: row["id"] % 2).map(slow), 5, workers=1)
    list(loader)
    stats = loader.stats()
    assert stats.work["map(slow)"].rows == 20
    assert stats.work["map(slow)"].seconds >= 0.4
    assert stats.bottleneck == "map(slow)"
    for expected in ('executor="processes"', "Mix: a 75.0%, b 25.0%", "20 filtered"):
        assert expected in str(stats)
    flat = stats.as_dict()
    assert (flat["map(slow)/rows"], flat["mix/b"], flat["steps"]) == (20, 10, 4)
    assert {type(value) for value in flat.values()} <= {int, float}


@pytest.mark.parametrize(
    ("busy", "waited", "step"), [(50, 1, None), (1, 50, "storage"), (90, 50, "read")]
)
def test_the_verdict_follows_from_waiting_and_work(busy, waited, step):
    setting = Setup(numbers(1)._op, world_size=1, lanes=1, threads=True)
    assert diagnose(setting, {"read": Work(1, 1, busy)}, waited, 100).step == step


@pytest.mark.slow
def test_the_loader_says_once_when_shared_work_is_the_limit(monkeypatch):
    monkeypatch.setattr("feedline.loader.iteration._ADVISE_AFTER_SECONDS", 0.3)
    loader = fl.Loader(numbers(99).filter(slow).repeat(), 1, rank=0, world_size=8, workers=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(islice(loader, 6))
    (warning,) = caught
    assert "filter(slow)" in str(warning.message)
    assert "lanes=" in str(warning.message)


@pytest.mark.slow
def test_waiting_for_a_worker_process_is_not_work():
    caller = RemoteCaller(seed_globals=False, shared_memory=False)
    with start_processes(1) as workers:
        start, before = time.perf_counter(), seconds_queued.get()
        workers.submit(time.sleep, 0.3)
        asked = time.perf_counter()
        caller.call(workers, lambda _, seconds: time.sleep(seconds), (), (0.2,))
        queued, now = seconds_queued.get() - before, time.perf_counter()
    assert 0.3 - (asked - start) <= queued <= now - asked - 0.2


def in_python(row):
    return row | {"sum": sum(n * n for n in range(20_000))}


def in_native_code(row):
    return row | {"key": hashlib.pbkdf2_hmac("sha256", b"", b"", 20_000)}


@pytest.mark.parametrize("function", [in_python, in_native_code, slow])
def test_a_function_that_holds_the_gil_is_named_even_while_the_loader_keeps_up(function):
    step = f"map({function.__name__})"
    with fl.Loader(numbers(50).repeat().map(function), 2, workers=1) as loader:
        batches = iter(loader)
        while loader._context.metrics.gil._wanted(step):
            next(batches)
        stats = loader.stats()
    assert stats.hold_gil == ([step] if function is in_python else [])
    assert ("holds Python's GIL" in str(stats)) == (function is in_python)
    keeping_up = diagnose(Setup(None, 1, 1, True, stats.hold_gil), stats.work, 0, stats.elapsed)
    assert ('pass executor="processes"' in keeping_up.advice) == (function is in_python)
