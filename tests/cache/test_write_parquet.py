import os
import sqlite3
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import LARGE, TINY, cut_by

import feedline as fl

ROWS = [{"n": n, "text": "word " * (n % 5), "tags": [n, n]} for n in range(60)]


def test_the_files_hold_the_rows_in_order_for_any_reader(tmp_path):
    pipeline = fl.source(ROWS).shuffle()
    paths = pipeline.write_parquet(tmp_path, seed=2, part_bytes=400)
    assert len(paths) > 3
    assert paths == sorted(tmp_path.glob("*.parquet"))
    assert (tmp_path / "_SUCCESS").exists()
    assert list(fl.read(tmp_path).rows()) == list(pipeline.rows(2))
    assert pq.read_table(tmp_path).to_pylist() == list(pipeline.rows(2))


def test_the_files_are_the_same_however_the_work_was_cut(tmp_path):
    pipeline = fl.source(ROWS).map(lambda row: {**row, "text": row["text"] or None})
    written = []
    for name, chosen, workers in (("a", TINY, 3), ("b", LARGE, 0)):
        with cut_by(chosen):
            paths = pipeline.write_parquet(tmp_path / name, part_bytes=400, workers=workers)
        written.append([path.read_bytes() for path in paths])
    assert written[0] == written[1]


def test_a_rerun_after_a_failure_skips_finished_files(tmp_path, monkeypatch):
    def work(row):
        if os.environ.get("BROKEN") and row["n"] == 50:
            raise TimeoutError
        return row

    pipeline = fl.source(ROWS).map(work)
    monkeypatch.setenv("BROKEN", "yes")
    with cut_by(TINY), pytest.raises(fl.DataError, match="row 50"):
        pipeline.write_parquet(tmp_path, part_bytes=400)
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.parquet")}
    assert finished
    assert not (tmp_path / "_SUCCESS").exists()
    monkeypatch.delenv("BROKEN")
    for _ in range(2):
        assert list(fl.read(pipeline.write_parquet(tmp_path, part_bytes=400)).rows()) == ROWS
        assert {path: path.stat().st_mtime_ns for path in finished} == finished


def test_another_output_is_replaced_only_on_request_and_none_of_it_is_left(tmp_path):
    fl.source(ROWS).write_parquet(tmp_path, part_bytes=400)
    with pytest.raises(fl.ArgumentError, match="overwrite=True"):
        fl.source(ROWS[:2]).write_parquet(tmp_path)
    assert list(fl.read(tmp_path).rows()) == ROWS
    fl.source(ROWS[:2]).write_parquet(tmp_path, overwrite=True)
    assert list(fl.read(tmp_path).rows()) == ROWS[:2]


def test_overwrite_writes_a_finished_output_again(tmp_path, monkeypatch):
    pipeline = fl.source([{}]).map(lambda row: {"x": os.environ["VALUE"]})
    for value in "ab":
        monkeypatch.setenv("VALUE", value)
        assert list(fl.read(pipeline.write_parquet(tmp_path, overwrite=True)).rows()) == [
            {"x": value}
        ]


def test_a_pipeline_never_overwrites_the_files_that_it_reads(tmp_path):
    fl.source(ROWS).write_parquet(tmp_path)
    with pytest.raises(fl.ArgumentError, match="reads from"):
        fl.read(tmp_path).take(3).write_parquet(tmp_path, overwrite=True)
    assert list(fl.read(tmp_path).rows()) == ROWS


def test_files_that_it_did_not_write_are_never_touched(tmp_path):
    (tmp_path / "part-000000.parquet").write_text("mine")
    with pytest.raises(fl.ArgumentError, match="did not write"):
        fl.source(ROWS).write_parquet(tmp_path, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_function_that_cannot_be_looked_into_is_written_but_never_taken_as_finished(tmp_path):
    with closing(sqlite3.connect(":memory:")) as database:
        pipeline = fl.source(ROWS).filter(lambda row: database is not None)
        assert list(fl.read(pipeline.write_parquet(tmp_path)).rows()) == ROWS
        with pytest.raises(fl.ArgumentError, match="Without key="):
            pipeline.write_parquet(tmp_path)


def test_arrays_keep_their_shapes_and_their_type_of_number(tmp_path):
    pictures = [np.arange(6, dtype=np.uint8).reshape(shape) for shape in ((2, 3), (3, 2))]
    source = fl.source({"picture": [pictures[0], None, pictures[1]], "x": np.ones((3, 2), "f4")})
    table = pq.read_table(source.write_parquet(tmp_path)[0])
    assert table["picture"].to_pylist() == [pictures[0].tolist(), None, pictures[1].tolist()]
    assert table["picture"].type.value_type.value_type == pa.uint8()
    assert table["x"].type == pa.list_(pa.float32(), 2)


def test_types_gives_every_file_the_same_schema(tmp_path):
    source = fl.source([{"n": 0}, {"n": 1, "note": None}, {"n": 2, "note": "late"}])
    paths = source.write_parquet(tmp_path, part_bytes=1, types={"n": "int8", "note": str})
    assert len(paths) == 3
    assert len({pq.read_schema(path) for path in paths}) == 1
    assert pq.read_table(tmp_path)["note"].to_pylist() == [None, None, "late"]


@pytest.mark.parametrize(
    ("values", "types"),
    [(["a", ["b"]], None), ([2**70], None), ([object()], None), ([300], {"x": "int8"})],
)
def test_values_that_parquet_cannot_hold_are_refused_by_column(tmp_path, values, types):
    with pytest.raises(fl.DataError, match="column 'x'"):
        fl.source({"x": values}).write_parquet(tmp_path, types=types)
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith("_")] == []


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (fl.source([{"n": 1, "text": "a"}]), {"n": pa.int8(), "text": pa.large_string()}),
        (fl.source([{"n": 1, "more": {}}]), {"n": pa.int8(), "more": pa.null()}),
        (fl.source([{"n": 1}]).map(lambda row: row), {}),
    ],
    ids=["known columns", "a type that Parquet lacks", "unknown columns"],
)
def test_no_rows_read_back_as_no_rows(tmp_path, rows, columns):
    none = rows.filter(lambda row: False)
    for _ in range(2):
        assert none.write_parquet(tmp_path, types={"n": "int8"}) == []
        assert (tmp_path / "_SUCCESS").exists()
        found = fl.read(tmp_path).select("n")
        assert (found.count(), list(found.shuffle().rows())) == (0, [])
        assert pq.read_table(tmp_path).schema == pa.schema(columns)
    fl.source([{"n": 2}]).write_parquet(tmp_path, overwrite=True)
    assert list(fl.read(tmp_path).rows()) == [{"n": 2}]


@pytest.mark.slow
def test_processes_write_the_same_rows(tmp_path):
    pipeline = fl.source(ROWS).map(lambda row: {**row, "pid": os.getpid()})
    table = pq.read_table(pipeline.write_parquet(tmp_path, executor="processes", workers=1)[0])
    assert table.drop_columns("pid").to_pylist() == ROWS
    assert os.getpid() not in table["pid"].to_pylist()
