import gzip
import json
import pickle
import shutil
import subprocess
import sys

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import check_contract, joined, loader, stream
from data import in_order
from hypothesis import given
from hypothesis import strategies as st
from servers.seaweedfs import SEAWEEDFS

import feedline as fl
from feedline.io.stores import local
from feedline.io.stores.patterns import matches

BUCKETS = ["s3", "gs", "az"]


def write(folder, names, rows=5):
    """Files whose rows say where they are from."""
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        records = [{"file": name, "row": row} for row in range(rows)]
        text = "".join(json.dumps(record) + "\n" for record in records).encode()
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(records), path, row_group_size=3)
        else:
            path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)


def files_of(pipeline):
    return list(dict.fromkeys(row["file"] for row in pipeline.rows()))


@pytest.mark.parametrize("scheme", ["http", *BUCKETS, SEAWEEDFS])
@pytest.mark.parametrize("extension", ["jsonl", "jsonl.gz", "parquet"])
def test_the_same_files_give_the_same_stream_and_state_anywhere(tmp_path, at, scheme, extension):
    write(tmp_path, [f"año 1/part #{n}.{extension}" for n in range(3)], rows=9)
    path = f"a%C3%B1o%201/part%20%23{{0..2}}.{extension}" if scheme == "http" else "año 1"
    here, there = (
        in_order(fl.read(tmp_path), text_fragment_bytes=150).shuffle(),
        in_order(fl.read(**at(scheme, path)), text_fragment_bytes=150).shuffle(),
    )
    assert stream(there) == stream(here)

    first, second = loader(here, 4), loader(there, 4, workers=2)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with second:
        assert joined(second) == stream(here)[0][4:]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "s3", SEAWEEDFS])
def test_remote_files_keep_the_contract(tmp_path, at, scheme):
    extension = "jsonl.gz" if scheme == "http" else "parquet"
    write(tmp_path, [f"{n}.{extension}" for n in range(3)])
    pipeline = fl.read(**at(scheme, f"{{0..2}}.{extension}")).shuffle()
    check_contract(pipeline, list(fl.read(tmp_path).rows()), resumes=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", ["d", "d/", "d/*.jsonl", "d/**/b.jsonl", "d/s?b", "d/a.jsonl", "d/x[1].jsonl", "d/_*/*"]
)
def test_folders_and_globs_in_a_bucket_find_what_they_find_on_disk(tmp_path, in_s3, path):
    names = ["a", "x[1]", "x1", "sub/b", "sub/k=1/b", ".hidden/b", "_temporary/b"]
    write(tmp_path, [f"d/{name}.jsonl" for name in names] + ["d2/c.jsonl"])
    (tmp_path / "d/_SUCCESS").touch()
    assert list(fl.read(**in_s3(path)).rows()) == list(fl.read(f"{tmp_path}/{path}").rows())


def test_any_pattern_matches_in_a_listing_what_it_matches_on_disk(tmp_path):
    names = ["a.x", "b.y", ".c.x", "_m", "a/a.x", "a/b/a.x", "a/.h/a.x", "_t/a.x", "b/_u/b.y"]
    write(tmp_path, names, rows=0)
    parts = st.sampled_from(["*", "**", "a", "?", "*.x", "[ab]*", "_*", ".*", "[!a]"])

    @given(st.sampled_from(["*", "**", "[a_]*"]), st.lists(parts, max_size=3))
    def check(first, rest):
        pattern = "/".join([first, *rest])
        on_disk = {file.path for file in local.find(f"{tmp_path}/{pattern}").files}
        assert {f"{tmp_path}/{name}" for name in names if matches(pattern, name)} == on_disk

    check()


def test_the_objects_that_stand_for_folders_are_no_files(tmp_path, in_s3):
    write(tmp_path, ["a.jsonl"])
    for name in ("empty", "old_$folder$"):
        (tmp_path / name).touch()
    assert files_of(fl.read(**in_s3())) == ["a.jsonl"]


@pytest.mark.parametrize("scheme", BUCKETS)
def test_a_folder_that_the_store_describes_as_an_empty_file_is_listed(tmp_path, server, at, scheme):
    write(tmp_path, ["out.jsonl/a.jsonl"])
    server.inject(
        status=200, headers={"Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT", "ETag": "0"}
    )
    assert files_of(fl.read(**at(scheme, "out.jsonl"))) == ["out.jsonl/a.jsonl"]


def test_an_empty_file_is_read_by_whoever_may_not_list(tmp_path, server, at):
    (tmp_path / "a.jsonl").touch()
    server.inject("list-type", status=403, times=99)
    assert fl.read(**at("s3", "a.jsonl")).count() == 0


@pytest.mark.slow
@pytest.mark.parametrize("scheme", BUCKETS)
def test_thousands_of_files_open_with_no_request_for_each(tmp_path, server, at, scheme):
    for number in range(2100):
        (tmp_path / f"{number}.txt").write_text(f"{number}\n")
    pipeline = fl.read(**at(scheme))
    assert "2,100 text files" in pipeline.explain()
    assert len(next(iter(loader(pipeline, 2)))) == 2
    assert len(server.requests()) < 60


def test_many_names_in_one_folder_are_found_in_its_listing(tmp_path, server, at):
    write(tmp_path, [f"{number:03}.jsonl" for number in range(100)], rows=1)
    pipeline = fl.read(**at("s3", "{010..089}.jsonl"))
    assert len(server.requests()) < 12
    assert files_of(pipeline) == [f"{number:03}.jsonl" for number in range(10, 90)]


def test_a_list_keeps_its_order_across_places(tmp_path, server, at):
    write(tmp_path, ["a.jsonl", "b.jsonl", "c.jsonl", "d.jsonl"])
    locations = [at("s3", "c.jsonl")["location"], tmp_path / "a.jsonl"]
    locations += [at("http", "d.jsonl")["location"], (tmp_path / "b.jsonl").as_uri()]
    pipeline = fl.read(locations, storage_options=server.options("s3"))
    assert files_of(pipeline) == ["c.jsonl", "a.jsonl", "d.jsonl", "b.jsonl"]


@pytest.mark.parametrize("scheme", ["http", "s3", SEAWEEDFS])
def test_an_empty_remote_file_adds_no_rows(tmp_path, at, scheme):
    write(tmp_path, ["0.jsonl"])
    (tmp_path / "1.jsonl").touch()
    assert fl.read(**at(scheme, "{0..1}.jsonl")).count() == 5


@pytest.mark.parametrize("scheme", ["http", "s3", SEAWEEDFS])
def test_the_query_file_beside_remote_libsvm_is_found(tmp_path, at, scheme):
    (tmp_path / "a.svm").write_text("1 1:1\n0 1:2\n1 1:3\n")
    (tmp_path / "a.svm.query").write_text("2\n1\n")
    assert stream(fl.read(**at(scheme, "a.svm"))) == stream(fl.read(tmp_path / "a.svm"))


def test_other_schemes_go_through_fsspec(tmp_path):
    write(tmp_path, ["d/a.parquet", "d/k=1/b.parquet"])
    fsspec.filesystem("memory").put(str(tmp_path / "d"), f"/{tmp_path.name}", recursive=True)
    for path in ("", "/a.parquet", "/*/*.parquet"):
        there = fl.read(f"memory://{tmp_path.name}{path}")
        assert stream(there.shuffle()) == stream(fl.read(f"{tmp_path}/d{path}").shuffle())
    with pytest.raises(fl.NotFoundError, match="memory://nowhere holds no file"):
        fl.read("memory://nowhere")


@pytest.mark.parametrize(
    ("scheme", "path", "error", "message"),
    [
        ("http", "none.txt", fl.NotFoundError, r"none\.txt does not exist .*404"),
        ("http", "*.txt", fl.ArgumentError, "cannot be listed. Give a list of URLs"),
        ("http", "{9..1}.txt", fl.ArgumentError, "a range must ascend"),
    ],
)
def test_a_location_without_data_is_refused_by_name(at, scheme, path, error, message):
    with pytest.raises(error, match=message):
        fl.read(**at(scheme, path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"location": "nosuch://a/b.txt"}, "Protocol not known: nosuch"),
        ({"location": "zip://a.txt::memory://a.zip"}, "chained URLs"),
        ({"storage_options": "anonymous"}, "storage_options must be a dict"),
        ({"storage_options": {"timeout": 0}}, "positive number of seconds"),
        ({"storage_options": {"retries": -1}}, "at least 0"),
        ({"revision": "main"}, "revision is for hf://"),
        ({"split": 1}, "split must be a name"),
        ({"cache": True}, "cache must be a local folder"),
        ({"max_cache_bytes": "1G"}, "max_cache_bytes must be an integer"),
    ],
)
def test_bad_arguments_are_refused_when_the_pipeline_is_built(tmp_path, arguments, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.read(**{"location": tmp_path} | arguments)


def test_a_file_that_may_not_be_read_is_not_called_missing(tmp_path, server, at):
    write(tmp_path, ["a.jsonl", "d/b.jsonl"])
    server.inject(status=403)
    with pytest.raises(fl.DeniedError, match=r"a\.jsonl: access is denied"):
        fl.read(**at("s3", "a.jsonl"))
    server.inject(status=403)
    assert files_of(fl.read(**at("s3", "d"))) == ["d/b.jsonl"]


def test_a_missing_bucket_or_key_and_an_unknown_option_are_named(in_s3):
    for location in ("s3://nosuch", "s3://nosuch/data", "s3://nosuch/a.txt"):
        with pytest.raises(fl.NotFoundError, match=r"s3://nosuch.*NoSuchBucket"):
            fl.read(**in_s3() | {"location": location})
    with pytest.raises(fl.NotFoundError, match=r"none\.txt holds no file"):
        fl.read(**in_s3("none.txt"))
    with pytest.raises(fl.NotFoundError, match="matches no file"):
        fl.read(**in_s3("*.csv"))
    with pytest.raises(fl.ArgumentError, match="'regoin' is not valid"):
        fl.read(**in_s3(regoin="x"))


@pytest.mark.slow
def test_workers_start_after_remote_storage_was_used(tmp_path, in_s3):
    write(tmp_path, ["a.jsonl", "b.jsonl"])
    pipeline = fl.read(**in_s3()).map(lambda row: row | {"more": 1})
    rows = stream(pipeline)[0]
    with loader(pickle.loads(pickle.dumps(pipeline)), 3, workers=1, executor="processes") as each:
        assert joined(each) == rows


@pytest.mark.slow
def test_a_fork_reads_the_web_and_is_told_that_it_cannot_read_a_bucket(tmp_path, at):
    write(tmp_path, ["a.jsonl"])
    program = f"""
import os, feedline as fl
web, bucket = fl.read(**{at("http", "a.jsonl")}), fl.read(**{at("s3")})
if not os.fork():
    print(web.count(), flush=True)
    try:
        bucket.count()
    except fl.FeedlineError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(web.count() + bucket.count())
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    first, second, third = done.stdout.splitlines()
    assert (first, third) == ("5", "10")
    assert 'Start processes with "spawn"' in second


@pytest.mark.parametrize("scheme", ["http", "s3", SEAWEEDFS])
def test_a_member_of_a_remote_archive_is_named_by_its_path(tmp_path, at, scheme):
    query = "?sig=abc" if scheme == "http" else ""
    write(tmp_path, ["d/train.parquet", "d/test.parquet", "folder.zip/a.jsonl"])
    shutil.make_archive(tmp_path / "data", "zip", tmp_path / "d")
    assert files_of(fl.read(**at(scheme, f"data.zip/test.parquet{query}"))) == ["d/test.parquet"]
    assert files_of(fl.read(**at(scheme, "folder.zip/a.jsonl"))) == ["folder.zip/a.jsonl"]


def test_half_an_output_never_passes_for_a_whole_one(tmp_path):
    write(tmp_path, ["0.parquet", "_feedline.jsonl"])
    with pytest.raises(fl.DataError, match="write_parquet that has not finished"):
        fl.read(tmp_path)
    (tmp_path / "_SUCCESS").touch()
    assert files_of(fl.read(tmp_path)) == files_of(fl.read(tmp_path / "*")) == ["0.parquet"]


def test_the_usual_first_mistakes_come_with_their_remedy(tmp_path, at, monkeypatch):
    write(tmp_path, ["corpus/0.jsonl.gz", "odd/a.xml"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fl.NotFoundError, match='write "hf://datasets/allenai/c4"'):
        fl.read("allenai/c4")
    with pytest.raises(fl.ArgumentError, match="or 'files' for a row a file"):
        fl.read("odd")
    for arguments in ({"location": "corpus/*.jsonl"}, at("s3", "corpus/*.jsonl")):
        with pytest.raises(fl.NotFoundError, match=r"Its folder holds '0\.jsonl\.gz'"):
            fl.read(**arguments)
