"""Ray's workers read the files that they can reach, and the caller reads the others."""

import json
import os
from contextlib import chdir

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clusters import ray_cluster  # noqa: F401
from contract import cut_by, joined, loader
from data import by_bytes
from format_files import people, save
from indexed_files import KINDS, write

import feedline as fl
from feedline.integrations.ray import executor
from feedline.runtime.prefetch import TaskSizes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::ray"),
    pytest.mark.usefixtures("ray_cluster"),
]

ON_RAY = {"executor": "ray", "workers": 1}
SMALL = TaskSizes(first_task_rows=64, chunk_bytes=700, first_chunk_bytes=700)


def run(pipeline, state=None, **options):
    with cut_by(SMALL), loader(pipeline, 9, **options) as each:
        if state:
            each.load_state_dict(state)
        return [(batch, each.state_dict()) for batch in each]


@pytest.mark.filterwarnings("ignore:.*a file of 0 bytes")  # One of the files is empty on purpose.
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_the_rows_and_states_that_threads_give(kind, tmp_path):
    rows = fl.read(write(kind, tmp_path))
    for pipeline in (rows, by_bytes(rows.shuffle(20), least_fragment_bytes=1500)):
        wanted = run(pipeline)
        assert run(pipeline, **ON_RAY) == wanted
        assert run(pipeline, wanted[1][1], **ON_RAY) == wanted[2:]


def wide(folder, kind):
    """Rows of 2 KB, of which the job needs a few bytes."""
    rows = [{"id": n, "unused": os.urandom(1000).hex()} for n in range(2000)]
    folder.mkdir(exist_ok=True)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "0.parquet", row_group_size=500)
    else:
        save(folder / f"0.{kind}", rows)
    return folder


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize("place", ["disk", "s3"])
def test_stored_bytes_do_not_pass_through_the_caller(kind, place, server):
    folder, options = (
        wide(server.folder / kind, kind),
        {"multiline": False} if kind == "csv" else {},
    )
    if place == "s3":
        folder, options["storage_options"] = f"s3://{kind}", server.options("s3")
    with fl.Loader(fl.read(folder, columns=["id"], **options), 500, **ON_RAY) as each:
        assert [n for batch in each for n in batch["id"]] == list(range(2000))
    stats = each.stats()
    assert stats.bytes_read > 4e6 > 10 * (stats.bytes_sent + stats.bytes_received)


def test_a_worker_decodes_a_row_group(tmp_path):
    with fl.Loader(fl.read(wide(tmp_path, "parquet")), 500, **ON_RAY) as each:
        assert len(list(each)) == 4
    assert each.stats().bytes_received > 4e6 > 100 * each.stats().bytes_sent


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("there", ["nothing", "another file"])
def test_the_caller_reads_what_workers_do_not_have(kind, there, tmp_path, monkeypatch):
    """`/proc/self/cwd` is another folder in each process, as a local disk is on each node."""
    save(tmp_path / f"here/data/0.{kind}", people(30))
    (tmp_path / "there").mkdir()
    if there == "another file":
        content = (tmp_path / f"here/data/0.{kind}").read_bytes()
        other = save(tmp_path / f"there/data/0.{kind}", content.replace(b"plain", b"wrong"))
        os.utime(other, (0, 0))
    feeders = executor()
    submit = feeders.submit

    def elsewhere(work, *args):
        def task():
            with chdir(tmp_path / "there"):
                return work(*args)

        return submit(task)

    monkeypatch.setattr(feeders, "submit", elsewhere)
    monkeypatch.chdir(tmp_path / "here")
    rows = fl.read(f"/proc/self/cwd/data/0.{kind}")
    with loader(rows, 9, executor=feeders, workers=1) as each:
        assert joined(each) == joined(loader(rows, 9))
        assert not each._context._running.workers.read_files


def test_the_caller_reads_with_options_that_cannot_be_sent(server):
    class Key(str):
        def __reduce__(self):
            raise TypeError("it stays in this process")

    options = {
        name: Key(v) if isinstance(v, str) else v for name, v in server.options("s3").items()
    }
    wide(server.folder / "unsent", "parquet")
    rows = fl.read("s3://unsent", columns=["id"], storage_options=options)
    assert [row["id"] for row in rows.rows(**ON_RAY)] == list(range(2000))


@pytest.mark.parametrize("line", ["{broken", json.dumps({"text": "x" * 900_000})], ids=len)
def test_an_error_comes_after_the_same_rows_as_on_threads(line, tmp_path):
    lines = [json.dumps({"text": f"{n:500}"}) for n in range(700)]
    save(tmp_path / "0.jsonl", "\n".join([*lines[:650], line, *lines[650:]]))
    given, rows = ([], []), fl.read(tmp_path, max_record_bytes=500_000)
    for own, options in zip(given, ({}, ON_RAY), strict=True):
        with pytest.raises(fl.DataError, match="line 651"):
            own.extend(rows.rows(**options))
    assert given[1] == given[0]
    assert len(given[0]) >= 649  # A row is given once the next is known to exist.
