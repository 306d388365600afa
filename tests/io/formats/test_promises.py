"""Every format keeps the promises, in order and shuffled, however its files are divided."""

from importlib import import_module
from itertools import islice

import numpy as np
import pytest
from contract import check_batches, check_contract, stream
from data import as_table, in_order, untidy
from format_files import COMPRESSORS, ENCODERS, people, save, shards

import feedline as fl
from feedline.order.spec import ORDER_1

either_order = pytest.mark.parametrize(
    "arrange", [lambda rows: rows, lambda rows: rows.shuffle(6)], ids=["in order", "shuffled"]
)


def small_fragments(pipeline, **constants):
    return in_order(pipeline, text_fragment_bytes=150, arrow_fragment_bytes=150, **constants)


@pytest.mark.parametrize("extension", ENCODERS)
def test_rows_come_in_the_order_of_files_and_lines(tmp_path, extension):
    rows = shards(tmp_path, extension, [13, 1, 9])
    assert list(small_fragments(fl.read(tmp_path)).rows()) == rows


@pytest.mark.slow
@either_order
@pytest.mark.parametrize("extension", [name for name in ENCODERS if name not in ("tsv", "feather")])
def test_files_of_several_fragments(tmp_path, extension, arrange):
    rows = shards(tmp_path, extension, [13, 1, 9])
    check_contract(arrange(small_fragments(fl.read(tmp_path))), rows, resumes=5)


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["jsonl", "array.json", "indented.json", "csv", "arrow"])
def test_untidy_rows(tmp_path, extension):
    rows = untidy(20)
    if "json" not in extension:
        rows = as_table(rows).drop_columns(["meta", "seq"]).to_pylist()
    pipeline = small_fragments(fl.read(save(tmp_path / f"a.{extension}", rows))).shuffle(6)
    if extension == "csv":  # Among words, an empty cell is one.
        rows = [row | {"word": row["word"] or ""} for row in rows]
    check_contract(pipeline, rows, resumes=2)
    check_batches(pipeline, 3)


@pytest.mark.slow
@either_order
def test_lines_of_text(tmp_path, arrange):
    lines = [f"line {n} " + "é" * (n % 5 * 30) if n % 7 else "" for n in range(20)]
    save(tmp_path / "a.txt", "\n".join(lines))
    check_contract(
        arrange(small_fragments(fl.read(tmp_path))), [{"text": line} for line in lines], resumes=5
    )


@pytest.mark.slow
@either_order
def test_csv_that_is_entered_midway(tmp_path, arrange):
    rows = [row for row in people(25) if "\n" not in row["text"]]
    save(tmp_path / "a.csv", rows)
    check_contract(arrange(small_fragments(fl.read(tmp_path, multiline=False))), rows, resumes=5)


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["jsonl.gz", "csv.zst", "array.json.xz", "tsv.bz2"])
def test_compressed_files_shuffled(tmp_path, extension):
    rows = shards(tmp_path, extension, [9, 1, 7])
    check_contract(fl.read(tmp_path).shuffle(6), rows, resumes=5)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compression_is_told_from_the_bytes(tmp_path, suffix):
    path = save(tmp_path / f"a.jsonl.{suffix}", people(60)).rename(tmp_path / "a.jsonl")
    assert list(small_fragments(fl.read(path)).rows()) == people(60)


@pytest.mark.slow
@either_order
def test_table_files_in_several_groups(tmp_path, arrange):
    rows = shards(tmp_path, "parquet", [5, 1, 0, 2, 6, 1, 3, 0])
    check_contract(arrange(in_order(fl.read(tmp_path), table_group_files=3)), rows, resumes=8)


@pytest.mark.slow
def test_more_table_files_than_one_group_holds(tmp_path):
    rows = shards(tmp_path, "parquet", [1] * (ORDER_1.table_group_files + 3))
    pipeline = fl.read(tmp_path)
    assert len(fl.Loader(pipeline, 1)) == len(rows)
    assert list(pipeline.rows()) == rows
    first, second = stream(pipeline.shuffle(10))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(stream(pipeline)[0])


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet", "arrow"])
def test_chosen_columns_and_folder_columns(tmp_path, extension):
    rows = []
    for year in (2023, 2024):
        rows += [
            {"year": year, "id": row["id"]}
            for row in shards(tmp_path / f"year={year}", extension, [5])
        ]
    check_contract(fl.read(tmp_path, columns=["year", "id"]).shuffle(4), rows, resumes=3)


@pytest.mark.slow
@either_order
@pytest.mark.parametrize(("extension", "files"), [("jsonl", 2), ("parquet", 2), ("parquet", 6)])
def test_lanes_share_out_the_fragments(tmp_path, extension, files, arrange):
    rows = shards(tmp_path, extension, [12] * files)
    loader = fl.Loader(
        arrange(small_fragments(fl.read(tmp_path), table_group_files=2)).repeat(),
        3,
        lanes=3,
        workers=0,
    )
    lanes = np.array([batch["id"] for batch in islice(loader, len(rows))]).T
    assert set(lanes.flat) == set(range(len(rows)))
    first = lanes[:, :4].reshape(-1).tolist()
    assert len(set(first)) == len(first)


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["jsonl.gz", "csv", "parquet"])
def test_worker_processes_give_the_same_stream(tmp_path, extension):
    rows = shards(tmp_path, extension, [7, 5])
    check_contract(fl.read(tmp_path).shuffle(6), rows, processes=True, resumes=1)


@pytest.mark.parametrize(
    ("module", "name", "text"), [("json", "a.jsonl", '{"n": 1}\n'), ("csv", "a.csv", "n\n1\n")]
)
def test_reading_works_while_another_thread_finishes_an_import(
    tmp_path, monkeypatch, module, name, text
):
    """Python marks a submodule as imported a moment before it binds it to its package."""
    import_module(f"pyarrow.{module}")
    monkeypatch.delattr(f"pyarrow.{module}")
    (tmp_path / name).write_text(text)
    assert list(fl.read(tmp_path / name).rows()) == [{"n": 1}]
