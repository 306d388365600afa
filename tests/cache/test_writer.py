"""What `cache` and `write_parquet` share: journals, orders, resuming, logging and the budget."""

import json
import logging
import shutil
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from contract import TINY, cut_by
from release import programs

import feedline as fl
from feedline.cache import format1
from feedline.cache.journal import Journal
from feedline.cache.writer import WriteJob
from feedline.order.spec import ORDER_1
from feedline.pipeline import op_of
from feedline.runtime.run import RunOptions

ROWS = [{"n": n} for n in range(60)]
OTHER_ORDER = replace(ORDER_1, version=99, rows_key="other", shuffle_key="other")


def header(folder):
    (journal,) = folder.rglob("_feedline.jsonl")
    return json.loads(journal.read_text().splitlines()[0])


def finish(pipeline, folder, write, part_bytes=90, part_rows=1000, **options):
    options = RunOptions(**{"workers": 2} | options)
    job = WriteJob("cache", op_of(pipeline, "test"), 0, None, part_bytes, options, part_rows)
    job.finish(Journal.read(folder) or job.new_journal(folder, "x"), ".bin", write)
    return Journal.read(folder)


def numbers(rows):
    return sorted(row["n"] for block, _ in rows.taken() for row in block.rows())


@pytest.mark.parametrize("step", ["cache", "write_parquet"])
def test_a_new_journal_has_format_2_and_the_order(tmp_path, step):
    getattr(fl.source(ROWS).with_order(OTHER_ORDER), step)(tmp_path)
    assert (header(tmp_path)["format"], header(tmp_path)["order"]) == (2, 99)


def test_each_order_has_its_own_cache_and_the_steps_after_it_keep_that_order(tmp_path):
    found = []
    for order in (1, OTHER_ORDER):
        pipeline = fl.source(ROWS).with_order(order).shuffle()
        cached = pipeline.cache(tmp_path)
        found.append(list(cached.rows()))
        assert found[-1] == list(pipeline.rows())
        assert list(cached.shuffle().rows()) == list(cached.shuffle().with_order(order).rows())
    assert found[0] != found[1]


def test_rows_of_an_earlier_default_order_are_found_and_bring_their_order(tmp_path):
    pipeline = fl.source(ROWS).shuffle()
    joined = fl.concat([pipeline.with_order(1).cache(tmp_path, part_bytes=90)] * 2).shuffle(4)
    before = list(joined.rows())
    assert before != list(joined.with_order(2).rows())
    sorted(tmp_path.glob("*/part-*"))[2].unlink()
    found = pipeline.cache(tmp_path, part_bytes=90)
    assert list(fl.concat([found] * 2).shuffle(4).rows()) == before
    assert header(tmp_path)["order"] == 1


def test_output_of_format_1_is_not_taken_for_that_of_another_order(tmp_path):
    folder = shutil.copytree(programs.STORED / "parquet", tmp_path / "rows")
    journal = folder / "_feedline.jsonl"
    pipeline = fl.source(ROWS).shuffle()
    released = format1.fingerprint(op_of(pipeline, "test"), None, 0, 64 << 20, {}, "zstd")
    journal.write_text(journal.read_text().replace(header(folder)["fingerprint"], released))
    for same in (pipeline, pipeline.with_order(1)):
        assert same.write_parquet(folder) == sorted(folder.glob("part-*"))
    with pytest.raises(fl.ArgumentError, match="another run"):
        pipeline.with_order(OTHER_ORDER).write_parquet(folder)


@pytest.mark.parametrize("step", ["take", "tokenize", "read_bytes"])
def test_format_1_has_no_fingerprint_for_an_argument_that_came_later(step, monkeypatch):
    argument = {"take": 1, "tokenize": "bytes", "read_bytes": "text"}[step]
    op = op_of(getattr(fl.source([{"text": "a"}]), step)(argument), "test")
    assert format1.fingerprint(op, None, 0)
    (changed,) = op.transforms or [op]
    later = changed.identity()._replace(arguments={**changed.identity().arguments, "new": 1})
    monkeypatch.setattr(type(changed), "identity", lambda _: later)
    assert format1.fingerprint(op, None, 0) is None


@pytest.mark.parametrize("step", ["cache", "write_parquet"])
def test_a_miss_a_hit_and_a_resumed_build_are_logged(tmp_path, caplog, step):
    def logged():
        caplog.clear()
        with caplog.at_level(logging.INFO, "feedline.cache"):
            getattr(fl.source(ROWS), step)(tmp_path, part_bytes=90)
        (message,) = caplog.messages
        assert message.startswith(f"{step}: {tmp_path}")
        return message

    assert "has no rows" in logged()
    assert "already holds all 60 rows" in logged()
    sorted(tmp_path.rglob("part-*"))[2].unlink()
    assert "holds the first 20 rows" in logged()


def test_the_parts_before_a_write_that_fails_are_recorded_and_not_written_again(tmp_path):
    written = []

    def write(rows, file):
        if numbers(rows)[0] == 30:
            raise OSError("full")

    with pytest.raises(OSError, match="full"):
        finish(fl.source(ROWS), tmp_path, write)
    assert Journal.read(tmp_path).rows == 30
    assert finish(fl.source(ROWS), tmp_path, lambda rows, _: written.extend(numbers(rows))).complete
    assert sorted(written) == list(range(30, 60))


def test_a_part_that_is_being_written_at_an_interrupt_is_recorded(tmp_path):
    begun, interrupted = threading.Event(), threading.Event()

    def rows():
        for row in ROWS:
            if begun.wait(0.02):
                interrupted.set()
                raise KeyboardInterrupt
            yield row
        assert begun.wait(10)
        interrupted.set()
        raise KeyboardInterrupt

    def write(rows, file):
        begun.set()
        assert interrupted.wait(10)
        time.sleep(0.05)

    with cut_by(TINY), pytest.raises(KeyboardInterrupt):
        finish(fl.source(rows), tmp_path, write, part_bytes=18, workers=4)
    assert [part.name for part in Journal.read(tmp_path).parts][:1] == ["part-000000.bin"]


def test_a_part_ends_at_the_limit_of_rows(tmp_path):
    journal = finish(fl.source(ROWS), tmp_path, lambda rows, _: numbers(rows), 1000, 25)
    assert [part.details for part in journal.parts] == [
        list(range(start, min(60, start + 25))) for start in (0, 25, 50)
    ]


def test_parts_beyond_the_budget_are_spilled_and_written_one_at_a_time(tmp_path, caplog):
    writing = threading.Lock()

    def write(rows, file):
        assert writing.acquire(blocking=False)
        time.sleep(0.01)
        writing.release()
        return numbers(rows)

    wide = fl.source(ROWS).map(lambda row: row | {"x": np.zeros(50_000, np.uint8)})
    with caplog.at_level(logging.INFO, "feedline"):
        journal = finish(wide, tmp_path, write, 10**6, memory=10**6, spill=str(tmp_path))
    assert "spilled" in caplog.text
    assert [n for part in journal.parts for n in part.details] == list(range(60))
