"""Building an index, and what it does when files come, go, move and change."""

import os
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
from contract import joined, loader, plain, stream
from data import ids
from format_files import jsonl, people, save, shards, zipped
from indexed_files import indexed, write
from typer.testing import CliRunner

import feedline as fl
from feedline.cli import app

# The sources have an empty file among their others.
pytestmark = pytest.mark.filterwarnings("ignore:.*a file of 0 bytes")

STORED = Path(__file__).with_name("format1")


def update(data):
    index = str(data.parent / "data.index")
    result = CliRunner().invoke(app, ["index", str(data), index, "--update"])
    assert result.exit_code == 0, result.output


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "tar", "zipped", "parquet"])
def test_the_index_is_the_same_whatever_builds_it(kind, tmp_path):
    data = write(kind, tmp_path)
    builders = [("threads", 0), ("threads", 3), ("processes", 1)][: 2 + (kind == "csv")]
    for number, (executor, workers) in enumerate(builders):
        fl.read(data, index=tmp_path / f"{number}", index_executor=executor, index_workers=workers)
    assert len({(tmp_path / f"{n}").read_bytes() for n in range(len(builders))}) == 1


@pytest.mark.slow
def test_worker_processes_read_an_indexed_source(tmp_path):
    pipeline = indexed(write("tar", tmp_path)).shuffle(16)
    with loader(pipeline, 5, workers=1, executor="processes") as each:
        assert joined(each) == stream(pipeline)[0]


RANK = """
import sys
import feedline as fl
from feedline.sources.index import read

scan = read.scan_files

def scan_when_told(*arguments):
    print("building", flush=True)
    sys.stdin.readline()
    return scan(*arguments)

read.scan_files = scan_when_told
print("started", flush=True)
print(fl.read(sys.argv[1], index=sys.argv[2]).count())
"""


def rank(data):
    command = [sys.executable, "-c", RANK, data, data.parent / "data.index"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_ranks_that_start_together_build_it_once_even_if_the_first_is_killed(tmp_path):
    data = write("jsonl", tmp_path)
    with rank(data) as first:
        assert [first.stdout.readline() for _ in range(2)] == ["started\n", "building\n"]
        others = [rank(data) for _ in range(2)]
        assert [each.stdout.readline() for each in others] == ["started\n"] * 2
        first.kill()
    assert not (tmp_path / "data.index").exists()
    for each in others:
        each.stdin.close()
    said = []
    for each in others:
        with each:
            said.append(each.stdout.read())
    assert sorted(said) == ["52\n", "building\n52\n"]


def test_a_damaged_or_truncated_index_is_refused(tmp_path):
    data, path = write("jsonl", tmp_path, [3]), tmp_path / "data.index"
    indexed(data)
    whole = path.read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in range(0, len(whole), 7)]
    for content in [*flipped, *(whole[:n] for n in range(0, len(whole), 5)), b'{"a": 1}\n']:
        path.write_bytes(content)
        with pytest.raises(fl.DataError, match=r"data\.index"):
            indexed(data)
        assert path.read_bytes() == content


def test_a_later_format_is_refused(tmp_path):
    data = write("jsonl", tmp_path, [3])
    save(tmp_path / "data.index", b"feedline index 2\nwhatever comes")
    with pytest.raises(fl.DataError, match=r"data\.index.*format 2"):
        indexed(data)


@pytest.mark.parametrize("extension", ["jsonl", "csv", "tar.gz", "arrow", "parquet"])
def test_an_index_of_format_1_still_opens(extension):
    """These files are never written again."""
    index, name = STORED / f"rows.{extension}.index", "cls" if "tar" in extension else "id"
    assert index.read_bytes().startswith(b"feedline index 1\n")
    pipeline = fl.read(index.with_suffix(""), index=index)
    assert list(pipeline.rows()) == list(fl.read(index.with_suffix("")).rows())
    assert [row[name] for row in pipeline.skip(17).rows()] == list(range(17, 30))


def test_an_index_may_lie_among_its_data(tmp_path):
    rows = shards(tmp_path, "jsonl", [3, 4])
    for name in ("index.json", "rows.idx", "index.json"):
        assert list(fl.read(tmp_path, index=tmp_path / name).rows()) == rows
    assert list(fl.read(tmp_path).rows()) == rows


def flip(path):
    """The size and the time stay as they were."""
    content, status = bytearray(path.read_bytes()), path.stat()
    content[len(content) * 2 // 3] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "changed": flip,
    "grown": lambda path: path.write_bytes(path.read_bytes() * 2),
    "shrunk": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "deleted": Path.unlink,
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["jsonl", "csv", "gzip", "tar", "stored", "parquet", "arrows"])
def test_a_changed_file_is_refused_by_name_and_gives_no_wrong_row(kind, change, tmp_path):
    data = write(kind, tmp_path, [2, 2, 30, 2, 2, 2])  # The third is not among those sampled.
    before, seen = stream(indexed(data))[0], []
    (path,) = data.glob("2.*")
    CHANGES[change](path)
    with pytest.raises(fl.FeedlineError, match=rf"{path.name}.*data\.index.*--update"):
        seen.extend(map(plain, indexed(data).rows()))
    assert seen == before[: len(seen)]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "tree"])
def test_an_index_of_other_data_is_refused_at_once(kind, tmp_path):
    indexed(write(kind, tmp_path, [3]))
    other = write(kind, tmp_path / "other", [0, 4])
    with pytest.raises(fl.FeedlineError, match="of other data"):
        fl.read(other, index=tmp_path / "data.index")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"format": "text"}, "format="),
        ({"types": {"id": str}}, "types="),
        ({"delimiter": ";"}, "delimiter="),
        ({"header": 2}, "header="),
        ({"multiline": False}, "multiline="),
        ({"encoding": "latin-1"}, "encoding="),
    ],
)
def test_arguments_that_decide_the_rows_must_be_those_of_the_build(options, problem, tmp_path):
    indexed(data := write("csv", tmp_path, [3]))
    with pytest.raises(fl.ArgumentError, match=problem):
        indexed(data, **options)


def test_a_format_that_was_given_need_not_be_the_usual_one(tmp_path):
    data = write("jsonl", tmp_path, [3])
    assert indexed(data, format="text").count() == 3
    with pytest.raises(fl.ArgumentError, match="format="):
        indexed(data)
    save(tmp_path / "odd/data/a.log", "one\ntwo\n")
    assert indexed(tmp_path / "odd/data", format="text").count() == 2


def test_a_split_of_a_data_set_has_an_index_of_its_own(tmp_path):
    for name, first in (("train-0", 0), ("train-1", 2), ("test-0", 9)):
        save(tmp_path / f"set/data/{name}.jsonl", people(2, first))
    for _ in range(2):
        assert ids(indexed(tmp_path / "set", split="train")) == [0, 1, 2, 3]
    for other in ("test", None):
        with pytest.raises(fl.ArgumentError, match="split="):
            indexed(tmp_path / "set", split=other)


@pytest.mark.parametrize("inside", ["a.jsonl", "*.jsonl"])
def test_members_of_an_archive_may_be_named(inside, tmp_path):
    save(tmp_path / "d.zip", zipped({"a.jsonl": jsonl(people(3)), "b.csv": "id\n7\n"}))
    assert ids(fl.read(tmp_path / "d.zip" / inside, index=tmp_path / "i")) == [0, 1, 2]
    with pytest.raises(fl.FeedlineError):
        ids(fl.read(tmp_path / "d.zip/b.csv", index=tmp_path / "i"))


def test_a_single_file_may_be_renamed_but_is_never_taken_for_another(tmp_path):
    shards(tmp_path, "jsonl", [2, 2])
    fl.read(tmp_path / "part-000.jsonl", index=tmp_path / "i")
    with pytest.raises(fl.FeedlineError, match="other data"):
        fl.read(tmp_path / "part-001.jsonl", index=tmp_path / "i")
    renamed = (tmp_path / "part-000.jsonl").rename(tmp_path / "rows.jsonl")
    assert ids(fl.read(renamed, index=tmp_path / "i")) == [0, 1]


def test_a_path_in_a_row_starts_at_the_folder_of_its_file(tmp_path):
    save(tmp_path / "data/a/rows.jsonl", [{"path": "x.bin"}])
    save(tmp_path / "data/a/x.bin", b"content")
    pipeline = fl.read(tmp_path / "data/*/*.jsonl", index=tmp_path / "i").read_bytes("path")
    assert b"content" in next(pipeline.rows()).values()


def test_another_glob_is_refused(tmp_path):
    data = write("jsonl", tmp_path)
    fl.read(data / "[01].jsonl", index=tmp_path / "i")
    with pytest.raises(fl.ArgumentError, match="another location"):
        fl.read(data / "*.jsonl", index=tmp_path / "i")


@pytest.mark.parametrize("index", ["", 3, True, ".", "file/below"])
def test_index_must_be_a_place_for_a_file(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fl.ArgumentError, match="index"):
        fl.read(save(tmp_path / "file", "a\n"), format="text", index=index)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "zipped", "parquet"])
@pytest.mark.parametrize("spelled", ["data", "data/*", "data/2.{}", ["data/2.{}", "data/0.{}"]])
def test_a_state_resumes_on_a_copy_that_has_new_files(kind, spelled, tmp_path):
    extension = next(write(kind, tmp_path / "here").iterdir()).suffix[1:]

    def shuffled(root):
        named = [spelled] if isinstance(spelled, str) else spelled
        location = [root / each.format(extension) for each in named]
        return loader(fl.read(location, index=root / "index").shuffle(8), 3)

    batches = iter(first := shuffled(tmp_path / "here"))
    list(islice(batches, 4))
    state, rest = first.state_dict(), list(batches)
    there = shutil.move(tmp_path / "here", tmp_path / "there")
    shutil.copy(there / f"data/0.{extension}", there / f"data/00.{extension}")
    (resumed := shuffled(there)).load_state_dict(state)
    assert list(resumed) == rest


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
def test_rows_stay_in_their_split_when_a_year_is_added(extension, tmp_path):
    def held_out(pipeline):
        return {n for n in ids(pipeline.split([0.8, 0.2])[1]) if n < 1000}

    data = tmp_path / "d"
    save(data / f"2024/a.{extension}", people(400))
    before, state = held_out(indexed(data)), loader(indexed(data), 1).state_dict()
    save(data / f"2025/a.{extension}", people(400, 1000))
    assert held_out(fl.read(data)) != before
    assert (indexed(data).count(), held_out(indexed(data))) == (400, before)
    for rows in (800, 1200):
        update(data)
        assert (indexed(data).count(), held_out(indexed(data))) == (rows, before)
        save(data / f"2023/a.{extension}", people(400, 2000))
    assert sorted(ids(indexed(data))) == [*range(400), *range(1000, 1400), *range(2000, 2400)]
    with pytest.raises(fl.StateError):
        loader(indexed(data), 1).load_state_dict(state)


def test_an_update_takes_in_changed_and_deleted_files(tmp_path):
    shards(data := tmp_path / "data", "jsonl", [2, 2, 2])
    indexed(data)
    (data / "part-000.jsonl").unlink()
    save(data / "part-002.jsonl", people(1, 9))
    update(data)
    assert ids(indexed(data)) == [2, 3, 9]


def test_a_state_from_without_an_index_is_refused(tmp_path):
    data = write("jsonl", tmp_path)
    with pytest.raises(fl.StateError, match="indexed"):
        loader(indexed(data), 1).load_state_dict(loader(fl.read(data), 1).state_dict())
