"""A function that hangs is named, and neither it nor Ctrl-C costs a batch or the program."""

import signal
import sys
import threading
import time
import warnings

import pytest
from data import documents, ids_of, numbers, stored
from interpreter import start

import feedline as fl
from feedline.runtime import run, task


@pytest.fixture
def release():
    """What the hanging functions wait for."""
    yield (event := threading.Event())
    event.set()


def hang_at(row_id, release):
    def hang(row):
        if row["id"] == row_id:
            release.wait(60)
        return row

    return hang


@pytest.mark.parametrize("step", ["map", "filter"])
def test_a_function_that_hangs_is_named_with_its_row(step, release, tmp_path, monkeypatch):
    pipeline = getattr(stored("jsonl", documents(30), tmp_path, [1]), step)(hang_at(17, release))
    said = []
    monkeypatch.setattr(
        warnings, "showwarning", lambda text, *_: release.set() or said.append(text)
    )
    warnings.simplefilter("always")
    assert ids_of(fl.Loader(pipeline, 2, warn_after=0.2)) == list(range(30))
    assert f"{step}(hang) has been at work on {tmp_path}/0.jsonl, line 18 for" in str(said[0])


@pytest.mark.slow
@pytest.mark.parametrize("work", ["count", "cache", "seek"])
def test_a_function_that_hangs_is_named_where_no_batch_is_awaited(
    work, release, tmp_path, monkeypatch
):
    said = []
    monkeypatch.setattr(warnings, "showwarning", lambda m, *_: release.set() or said.append(m))
    monkeypatch.setattr(run, "Watchdog", lambda _, places: task.Watchdog(0.1, places))
    warnings.simplefilter("always")
    pipeline = numbers(30).filter(hang_at(17, release))
    if work == "seek":
        fl.Loader(pipeline, 2).seek(12)
    else:
        assert (pipeline.cache(tmp_path) if work == "cache" else pipeline).count() == 30
    assert "filter(hang) has been at work on" in str(said[0])


def test_a_generator_that_hangs_while_it_is_sampled_is_named(release, monkeypatch):
    said = []
    monkeypatch.setattr(warnings, "showwarning", lambda m, *_: release.set() or said.append(m))
    warnings.simplefilter("always")

    def rows():
        yield from map(hang_at(3, release), documents(9))

    assert len(ids_of(fl.Loader(fl.source(rows).shuffle(), 2, warn_after=0.2))) == 9
    assert "source(rows) has been at work on its first rows" in str(said[0])


def test_close_during_next_is_an_error_and_not_the_end_of_the_epoch(release):
    loader = fl.Loader(numbers(8).map(hang_at(0, release)), 2, workers=1)
    closer = threading.Timer(0.3, loader.close)
    closer.start()
    with pytest.raises(fl.WorkerError, match="was closed"):
        next(iter(loader))
    release.set()
    closer.join()
    assert (loader.epoch, ids_of(loader)) == (0, list(range(8)))


@pytest.mark.slow
def test_a_peek_that_leaves_a_function_behind_does_not_end_the_run(release, caplog):
    peeking = threading.Event()

    def hang_in_a_peek(row):
        if row["id"] == 2 and peeking.is_set():
            release.wait(60)
        return row if row["id"] != 1 else time.sleep(0.2) or row

    loader = fl.Loader(numbers(9000).map(hang_in_a_peek), 1, workers=4)
    first = next(batches := iter(loader))
    peeking.set()
    assert ids_of([loader.peek()]) == [1]
    assert "left behind" in caplog.text
    release.set()
    assert ids_of([first, *batches]) == list(range(9000))


@pytest.mark.slow
def test_a_slow_function_that_moves_on_draws_no_warning():
    slow = numbers(40).map(lambda row: time.sleep(0.02) or row)
    assert ids_of(fl.Loader(slow, 40, warn_after=0.6)) == list(range(40))


@pytest.mark.slow
def test_close_leaves_a_hanging_function_behind_and_the_loader_goes_on(release, caplog):
    entered = threading.Event()

    def hang_once(row):
        if row["id"] == 4 and not entered.is_set():
            entered.set()
            release.wait(60)
        return row

    loader = fl.Loader(numbers(8).map(hang_once), 2, workers=1)
    first = next(batches := iter(loader))
    assert entered.wait(60)
    loader.close()
    assert "map(hang_once) has not returned" in caplog.text
    assert ids_of([first, *batches]) == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_ctrl_c_ends_a_program_whose_function_hangs(executor):
    process = start(
        "import signal, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # Background jobs ignore it.
        "hangs = fl.source([{'n': 1}]).map(lambda row: time.sleep(600))\n"
        f"next(iter(fl.Loader(hangs, 1, executor={executor!r}, workers=1, warn_after=0.2)))"
    )
    assert "map(<lambda>) has been at work on" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_at_any_line_of_next_loses_no_batch(workers):
    """Each call is interrupted one line later than the last, until one gets through."""
    loader = fl.Loader(numbers(6).shuffle(), 2, workers=workers)
    expected = ids_of(fl.Loader(numbers(6).shuffle(), 2))
    batches, seen, interrupts = iter(loader), [], 0

    def interrupt_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            if "/feedline/loader/" not in frame.f_code.co_filename:
                return None
            if event == "line" and (lines := lines - 1) < 0:
                raise KeyboardInterrupt
            return trace

        return trace

    while len(seen) < 3:
        usual = sys.gettrace()
        sys.settrace(interrupt_after(interrupts))
        try:
            seen.append(next(batches))
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(usual)
    assert interrupts > 20
    assert ids_of([*seen, *batches]) == expected
