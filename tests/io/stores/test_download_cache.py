import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import check_contract, stream
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.io.stores import download_cache
from feedline.io.stores.context import StorageContext
from feedline.io.stores.listing import find

BLOCK = 8000
LINES = [f"{number:099}" for number in range(3000)]
TEXT = "".join(f"{line}\n" for line in LINES)


@pytest.fixture
def cache(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(download_cache, "BLOCK_BYTES", BLOCK)
    (tmp_path / "a.txt").write_text(TEXT)
    return tmp_path_factory.mktemp("cache")


def blobs(cache):
    return sorted(cache.glob("downloads-1/??/*"))


def texts(pipeline):
    return [row["text"] for row in pipeline.rows()]


def fetched(server):
    """The bytes of data that were asked for. A web server's listing is a request for one byte."""
    return sum(request.size for request in server.requests() if request.size > 1)


def rank(arguments):
    program = f"import feedline as fl; print(fl.read(**{arguments}).count())"
    return subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_each_byte_is_downloaded_once(server, at, cache, scheme):
    assert texts(fl.read(**at(scheme, "a.txt"), cache=cache)) == LINES
    assert fetched(server) == len(TEXT)
    assert texts(fl.read(**at(scheme, "a.txt"), cache=cache)) == LINES
    assert fetched(server) == 0


@pytest.mark.slow
def test_a_cache_changes_neither_the_stream_nor_the_contract(tmp_path, in_s3, cache):
    (tmp_path / "a.txt").write_text("".join(f"{number:0999}\n" for number in range(30)))
    pipeline = fl.read(**in_s3(), cache=cache, max_cache_bytes=3 * BLOCK).shuffle()
    assert stream(pipeline) == stream(fl.read(tmp_path).shuffle())
    check_contract(pipeline, resumes=3)


def test_any_reads_give_the_files_bytes_within_the_cap(server, at, cache):
    location, options = at("http", "a.txt").values()
    edge = st.integers(0, len(TEXT))

    @settings(max_examples=12)
    @given(st.lists(st.tuples(edge, edge), max_size=4), st.integers(1, 400_000), st.booleans())
    def check(reads, cap, ranges):
        shutil.rmtree(cache)
        server.set(ranges=ranges)
        (file,) = find(location, StorageContext(options, cache, cap))[0].files
        for start, stop in reads:
            assert file.read(start, stop) == TEXT[start:stop].encode()
            assert sum(blob.stat().st_size for blob in blobs(cache)) <= cap

    check()


def test_what_was_unused_for_longest_goes_first(tmp_path, server, at, cache):
    context = StorageContext(None, cache, max_cache_bytes=45_000)
    for name in "abcdef":
        (tmp_path / name).write_bytes(random.Random(name).randbytes(BLOCK))
    for name in "abcdeaf":
        context.get(at("http", name)["location"])
        time.sleep(0.02)  # File times are coarse.
    server.requests()
    for name in "afb":
        assert context.get(at("http", name)["location"]) == (tmp_path / name).read_bytes()
    assert [request.path[-1] for request in server.requests()] == ["b"]


@pytest.mark.slow
def test_only_the_parquet_columns_that_were_read_are_kept(tmp_path, in_s3, cache):
    table = pa.table({f"x{n}": np.random.default_rng(n).random(30_000) for n in range(10)})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False)
    pipeline = fl.read(**in_s3("a.parquet"), columns=["x4"], cache=cache)
    assert [row["x4"] for row in pipeline.rows()] == table["x4"].to_pylist()
    assert len(blobs(cache)) * BLOCK < 0.15 * table.nbytes


@pytest.mark.slow
def test_a_new_version_of_a_file_is_never_served_from_the_old(tmp_path, in_s3, cache):
    assert texts(fl.read(**in_s3(), cache=cache)) == LINES
    (tmp_path / "a.txt").write_text(TEXT.replace("0", "x"))
    assert texts(fl.read(**in_s3(), cache=cache)) == [line.replace("0", "x") for line in LINES]


@pytest.mark.slow
def test_a_new_signature_is_the_same_file_but_another_query_is_not(server, at, cache):
    for query, cost in (("id=1&sig=a", len(TEXT)), ("id=1&sig=b", 0), ("id=2&sig=b", len(TEXT))):
        assert texts(fl.read(**at("http", f"a.txt?{query}"), cache=cache)) == LINES
        assert fetched(server) == cost


def test_a_server_without_ranges_is_asked_once(server, at, cache):
    server.set(ranges=False)
    pipeline = fl.read(**at("http", "a.txt"), cache=cache)
    assert len(server.requests()) == 2
    assert texts(pipeline) == LINES
    assert not server.requests()


@pytest.mark.slow
def test_damaged_or_deleted_files_of_the_cache_are_fetched_again(server, at, cache):
    pipeline = fl.read(**at("s3"), cache=cache)
    assert texts(pipeline) == LINES
    first, second, third, *_ = [blob for blob in blobs(cache) if blob.stat().st_size > BLOCK]
    first.write_bytes(first.read_bytes()[:100])
    second.write_bytes(bytes(second.stat().st_size))
    third.write_bytes(b"")
    (cache / "downloads-1/used").write_text("junk")
    server.requests()
    assert texts(pipeline) == LINES
    assert fetched(server) == 3 * BLOCK
    shutil.rmtree(cache)
    assert texts(pipeline) == LINES
    assert blobs(cache)


@pytest.mark.slow
def test_other_files_in_the_folder_are_left_alone(at, cache):
    (cache / "ab").mkdir()
    (cache / "ab/mine").write_text("x" * 100_000)
    assert texts(fl.read(**at("s3"), cache=cache, max_cache_bytes=20_000)) == LINES
    assert (cache / "ab/mine").exists()


def test_a_full_disk_draws_one_warning_and_costs_no_row(at, cache):
    pipeline = fl.read(**at("s3"), cache=cache)
    kept = blobs(cache)
    (cache / "downloads-1/incoming").symlink_to("/dev/full")
    with pytest.warns(fl.FeedlineWarning, match=r"No space left on device.*streamed") as warned:
        assert [texts(pipeline), texts(pipeline)] == [LINES, LINES]
    assert (len(warned), blobs(cache)) == (1, kept)


def test_a_folder_that_cannot_be_made_is_refused(tmp_path, at, cache):
    with pytest.raises(fl.ArgumentError, match="that folder cannot be made"):
        fl.read(**at("s3"), cache=tmp_path / "a.txt/cache")


@pytest.mark.slow
def test_ranks_that_share_a_cache_download_each_byte_once_among_them(tmp_path, server, at, cache):
    (tmp_path / "a.txt").write_text(TEXT * 40)
    server.set(latency=0.2)
    ranks = [rank(at("s3") | {"cache": str(cache)}) for _ in range(3)]
    assert [each.communicate()[0] for each in ranks] == ["120000\n"] * 3
    assert fetched(server) == 40 * len(TEXT)


@pytest.mark.slow
def test_a_kill_within_a_download_leaves_no_lock_and_no_wrong_byte(tmp_path, server, at, cache):
    (tmp_path / "a.txt").write_text(TEXT * 20)
    arguments = at("http", "a.txt", timeout=200) | {"cache": str(cache)}
    server.inject(stall=1_500_000, skip=2)
    with rank(arguments) as killed:
        while len(blobs(cache)) < 2:
            time.sleep(0.01)
        killed.kill()
    server.reset()
    assert rank(arguments).communicate(timeout=50)[0] == "60000\n"
    assert 0 < fetched(server) <= 20 * len(TEXT) - (2 << 20)
