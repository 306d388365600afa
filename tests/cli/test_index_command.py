import json

from format_files import jsonl, people, save, shards
from typer.testing import CliRunner

import feedline as fl
from feedline.cli import app


def index(folder, *options, status=0):
    arguments = ["index", str(folder / "data"), str(folder / "data.index"), *options]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False, env={"COLUMNS": "300"})
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in options else result.output


def test_it_builds_once_and_again_when_told(tmp_path):
    shards(tmp_path / "data", "jsonl", [3, 4])
    size = len(jsonl(people(7)))
    expected = {"built": True, "format": "json", "files": 2, "bytes": size, "rows": 7}
    assert index(tmp_path, "--json").items() >= expected.items()
    shards(tmp_path / "data", "jsonl", [3, 4, 5])
    assert "2 files, 7 rows.\nIt was there already" in index(tmp_path)
    assert "3 files, 12 rows." in index(tmp_path, "--update")


def test_read_takes_what_it_built_with_the_same_options(tmp_path):
    save(tmp_path / "data/a.csv", "1;x\n2;y\n")
    index(tmp_path, "--header", "n,word", "--type", "n=float32", "--no-multiline", "--workers", "0")
    options = {"header": ["n", "word"], "types": {"n": "float32"}, "multiline": False}
    rows = fl.read(tmp_path / "data", index=tmp_path / "data.index", **options).rows()
    assert list(rows) == [{"n": 1.0, "word": "x"}, {"n": 2.0, "word": "y"}]


def test_a_bad_record_stops_it_unless_it_may_skip(tmp_path):
    save(tmp_path / "data/a.jsonl", '{"a": 1}\n{oops\n{"a": 2}\n')
    refusal = index(tmp_path, status=2)
    assert "a.jsonl, line 2" in refusal
    assert "--skip" in refusal
    assert "1 file, 2 rows, 1 bad record left out." in index(tmp_path, "--skip")


def test_an_update_overwrites_no_file_that_is_not_an_index(tmp_path):
    shards(tmp_path / "data", "jsonl", [3])
    notes = save(tmp_path / "data.index", "my notes")
    assert "is no index" in index(tmp_path, "--update", status=2)
    assert notes.read_text() == "my notes"
