"""Which files are read, and what holds for all formats."""

import tracemalloc
from itertools import islice

import pyarrow as pa
import pytest
from format_files import COMPRESSORS, jsonl, people, read, save, shards

import feedline as fl

each_format = pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet", "arrow"])


@each_format
def test_a_file_a_folder_a_glob_and_a_list_give_the_same_rows(tmp_path, extension):
    rows = shards(tmp_path / "données 日本", extension, [3, 2])
    paths = sorted(tmp_path.glob("*/*"))
    assert read(tmp_path) == read(f"{tmp_path}/**/*.{extension}") == read(paths) == rows
    assert read(paths[1]) == rows[3:]


@pytest.mark.parametrize(
    ("extension", "no_rows"),
    [
        ("jsonl", "\n"),
        ("array.json", "[]"),
        ("jsonl.gz", ""),
        ("csv", "id,text,score\n"),
        ("parquet", pa.Table.from_pylist(people(1)).slice(0, 0)),
        ("arrow", pa.Table.from_pylist(people(1)).slice(0, 0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "table",
)
@pytest.mark.filterwarnings(r"ignore:.*0\.(parquet|arrow)'. a file of 0 bytes")
def test_files_without_rows_add_none(tmp_path, extension, no_rows):
    rows = shards(tmp_path, extension, [3, 2])
    for name in ("a", "z"):
        (tmp_path / f"{name}0.{extension}").touch()
        save(tmp_path / f"{name}1.{extension}", no_rows)
    assert read(tmp_path) == rows
    assert sorted(fl.read(tmp_path).shuffle(2).rows(), key=lambda row: row["id"]) == rows
    assert read(tmp_path / f"a0.{extension}") == read(tmp_path / f"a1.{extension}") == []


def test_the_files_of_tools_beside_the_data_are_ignored(tmp_path):
    rows = shards(tmp_path, "jsonl", [2])
    for name in ("_SUCCESS", ".DS_Store", "._part-000.jsonl", ".ipynb_checkpoints/a.jsonl"):
        save(tmp_path / name, "not data")
    assert read(tmp_path) == read(tmp_path / "*") == rows


def test_a_path_may_lie_under_a_dot_folder_and_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    rows = shards(tmp_path / ".cache/data", "jsonl", [2])
    assert read("~/.cache/data") == read("~/.cache/*/*.jsonl") == rows


def test_extensions_may_be_upper_case(tmp_path):
    assert read(save(tmp_path / "A.JSONL.GZ", people(2))) == people(2)


def test_a_missing_path_and_an_empty_glob_are_refused_at_once(tmp_path):
    with pytest.raises(fl.NotFoundError, match="does not exist"):
        fl.read(tmp_path / "absent.csv")
    with pytest.raises(fl.NotFoundError, match="matches no file"):
        fl.read(tmp_path / "*.csv")


@each_format
@pytest.mark.parametrize("options", [{"columns": ["txet"]}, {"types": {"txet": str}}], ids=str)
def test_an_unknown_column_is_refused_at_once(tmp_path, extension, options):
    shards(tmp_path, extension, [2])
    with pytest.raises(fl.ArgumentError, match=r"no column 'txet'.* Did you mean 'text'"):
        fl.read(tmp_path, **options)


@each_format
def test_types_apply_to_the_columns_that_folders_give(tmp_path, extension):
    shards(tmp_path / "year=2024", extension, [1])
    assert read(tmp_path)[0]["year"] == 2024
    assert read(tmp_path, types={"year": str})[0]["year"] == "2024"


@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
def test_a_file_that_changes_after_listing_is_noticed(tmp_path, extension):
    shards(tmp_path, extension, [2])
    pipeline = fl.read(tmp_path)
    shards(tmp_path, extension, [3])
    with pytest.raises(fl.DataError, match="when it was listed"):
        list(pipeline.rows())


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
def test_a_shuffle_draws_on_many_files_at_once(tmp_path, extension):
    shards(tmp_path, extension, [50] * 8)
    first = islice(fl.read(tmp_path).shuffle(16).rows(), 16)
    assert len({row["id"] // 50 for row in first}) > 4


@pytest.mark.slow
def test_many_slots_hold_under_a_megabyte_each_when_memory_is_short(tmp_path):
    megabyte = COMPRESSORS["zst"](jsonl([{"text": ["x" * 10_000]}] * 100))
    for number in range(16):
        (tmp_path / f"{number}.jsonl.zst").write_bytes(megabyte * 30)
    loader = fl.Loader(fl.read(tmp_path).shuffle(20), 20, collate=len, workers=0, memory="4MB")
    loader.peek()  # Imports are not to be counted.
    tracemalloc.start()
    try:
        assert sum(islice(loader, 250)) == 5000
        assert tracemalloc.get_traced_memory()[1] < 16_000_000
    finally:
        tracemalloc.stop()
