import gzip
import logging
import os
import random
import socket
import subprocess
import sys
import time
from email.utils import formatdate

import psutil
import pytest
from contract import joined, loader
from data import in_order
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.io.stores import client, listing
from feedline.io.stores.context import StorageContext
from feedline.io.stores.listing import find

DATA = random.Random(0).randbytes(300_000)
LINES = [f"line {number} {DATA[number : number + 20].hex()}" for number in range(20_000)]
TEXT = "\n".join(LINES).encode()

both = pytest.mark.parametrize("scheme", ["http", "s3"])


@pytest.fixture
def listed(tmp_path, server, at):
    """A remote file that holds `DATA`, with the requests of its listing forgotten."""

    def file(scheme, **options):
        (tmp_path / "a.bin").write_bytes(DATA)
        location, options = at(scheme, "a.bin", **options).values()
        (found,) = find(location, StorageContext(options))
        server.requests()
        return found.files[0]

    return file


@pytest.fixture
def pauses(monkeypatch):
    asked = []
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.2)
    monkeypatch.setattr(client, "sleep", asked.append)
    return asked


def texts(pipeline):
    return [row["text"] for row in pipeline.rows()]


@pytest.mark.slow
@both
def test_a_502_a_429_a_cut_and_a_stall_cost_no_row(tmp_path, server, at, scheme):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(TEXT))
    pipeline = fl.read(**at(scheme, "a.txt.gz", timeout=0.5))
    server.requests()
    server.inject(status=502)
    server.inject(status=429, headers={"Retry-After": "0"})
    server.inject(cut=1)
    server.inject(stall=30_000)
    server.inject(cut=-1)
    assert texts(pipeline) == LINES
    assert [request.status for request in server.requests()[:2]] == [502, 429]


@both
def test_a_cut_body_goes_on_at_its_byte(server, listed, scheme):
    file = listed(scheme)
    server.inject(cut=70_000, times=3)
    assert file.stream(5).read() == DATA[5:]
    # A bucket's client loses what it had gathered when it was first cut.
    starts = {"http": [5, 70_005, 140_005, 210_005], "s3": [5, 5, 70_005, 140_005]}
    assert [request.start for request in server.requests()] == starts[scheme]


@both
def test_any_faults_leave_the_bytes_exact(server, listed, pauses, scheme):
    file = listed(scheme)
    fault = st.one_of(
        st.builds(dict, status=st.sampled_from([408, 429, 500, 503])),
        st.builds(dict, cut=st.integers(-1, len(DATA))),
    )
    edge = st.integers(0, len(DATA))

    @settings(max_examples=25)
    @given(st.lists(fault, max_size=5), edge, edge, st.booleans(), st.booleans())
    def check(faults, start, stop, ranges, lengths):
        server.reset()
        if scheme == "http":
            server.set(ranges=ranges, lengths=lengths)
        for each in faults * 2:
            server.inject(**each)
        assert file.read(start, stop) == DATA[start:stop]
        assert file.stream(start, stop).read() == DATA[start:]

    check()


@both
def test_a_short_body_is_never_an_end_and_is_never_skipped(tmp_path, server, at, scheme):
    (tmp_path / "a.txt").write_bytes(TEXT)
    pipeline = fl.read(**at(scheme, "a.txt", retries=3), on_error="skip")
    server.inject(cut=200_000)
    server.inject(cut=0, times=99)
    with pytest.raises(fl.StorageError, match=r"a\.txt: the connection was cut. Gave up after 4"):
        texts(pipeline)


@pytest.mark.slow
@both
def test_a_store_that_fails_one_request_in_five_gives_the_same_stream(tmp_path, server, at, scheme):
    for number in range(40):
        (tmp_path / f"{number:02}.txt").write_text("\n".join(LINES[number:4000:40]))
    server.set(failing=0.2)
    pipeline = fl.read(**at(scheme, "{00..39}.txt")).shuffle(window=1000)
    assert texts(pipeline) == texts(fl.read(tmp_path).shuffle(window=1000))
    assert any(request.status >= 429 for request in server.requests())


def test_progress_renews_the_retries(server, listed):
    file = listed("http", retries=1)
    server.inject(cut=10_000, times=99)
    assert file.read(0, file.size) == DATA


@both
def test_pauses_double_up_to_a_bound_and_then_it_gives_up(server, listed, pauses, scheme):
    file = listed(scheme)
    server.inject(status=503, times=99)
    with pytest.raises(fl.StorageError, match=r"503 Service Unavailable\. Gave up after 11"):
        file.read(0, 10)
    bounds = [0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30]
    assert all(bound / 2 <= pause <= bound for pause, bound in zip(pauses, bounds, strict=True))
    assert len(server.requests()) == 11


@both
def test_each_retry_is_logged_and_a_long_pause_is_a_warning(server, listed, pauses, caplog, scheme):
    file = listed(scheme)
    server.inject(status=503, times=7)
    with caplog.at_level(logging.INFO, "feedline"):
        assert file.read(0, 10) == DATA[:10]
    assert [record.levelname for record in caplog.records] == [
        "WARNING" if pause >= 5 else "INFO" for pause in pauses
    ]
    assert (caplog.records[0].levelname, caplog.records[6].levelname) == ("INFO", "WARNING")
    assert "a.bin: the server answered 503 Service Unavailable. Retry 7 of 10 in" in caplog.text


def test_a_pause_leaves_the_global_generator_alone(server, listed):
    file, state = listed("http"), random.getstate()
    server.inject(status=503)
    assert file.read(0, 10) == DATA[:10]
    assert random.getstate() == state


@pytest.mark.parametrize("header", ["seconds", "date", "quota"])
def test_the_pause_that_a_server_asks_for_is_kept(server, listed, pauses, header):
    file = listed("http")
    headers = {
        "seconds": {"Retry-After": "200"},
        "date": {"Retry-After": formatdate(time.time() + 200, usegmt=True)},
        "quota": {"RateLimit": '"resolvers";r=0;t=200'},
    }
    server.inject(status=429, headers=headers[header])
    assert file.read(0, 10) == DATA[:10]
    assert pauses == [pytest.approx(200, abs=20 if header == "date" else 0.2)]


def test_a_pause_of_a_day_is_an_error(server, listed, pauses):
    file = listed("http")
    server.inject(status=429, headers={"Retry-After": "86400"})
    with pytest.raises(fl.StorageError, match="asks for a pause of 86,400 s"):
        file.read(0, 10)


@both
@pytest.mark.parametrize(
    ("status", "error"), [(403, fl.DeniedError), (404, fl.NotFoundError), (400, fl.StorageError)]
)
def test_a_refusal_is_not_tried_again(server, listed, scheme, status, error):
    file = listed(scheme)
    server.inject(status=status)
    with pytest.raises(error, match=rf"a\.bin.*{status}"):
        file.read(0, 10)
    assert len(server.requests()) == 1


@pytest.mark.slow
@both
def test_a_silent_server_times_out(server, listed, scheme):
    file = listed(scheme, timeout=0.3, retries=0)
    server.inject(stall=-1)
    with pytest.raises(fl.StorageError, match="fell silent"):
        file.read(0, 10)


@both
def test_a_wrong_address_is_given_up_soon(server, pauses, scheme):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        location = f"{url}/a.txt" if scheme == "http" else "s3://corpus/a.txt"
        with pytest.raises(fl.StorageError, match=r"no connection can be made.*Check the address"):
            fl.read(location, storage_options=server.options("s3") | {"endpoint": url})
    assert sum(pauses) < 1


def test_a_listing_goes_on_after_its_last_page(tmp_path, server, at):
    for number in range(2100):
        (tmp_path / f"{number:04}.txt").touch()
    server.inject("list-type", status=503, skip=2)
    location, options = at("s3").values()
    (found,) = find(location, StorageContext(options))
    assert [file.name for file in found.files] == [f"{number:04}.txt" for number in range(2100)]
    assert len(server.requests()) <= 5


@pytest.mark.parametrize("scheme", ["http", "s3", "gs", "az"])
@pytest.mark.parametrize("new", [DATA[::-1], DATA + b"more", b"less"], ids=["same", "more", "less"])
def test_a_file_that_changed_is_never_spliced_to_the_old_one(tmp_path, server, listed, scheme, new):
    file = listed(scheme)
    server.inject(cut=280_000)
    stream = file.stream()
    assert stream.read(600) == DATA[:600]
    (tmp_path / "a.bin").write_bytes(new)
    os.utime(tmp_path / "a.bin", (1, 1))
    with pytest.raises(fl.StorageError, match=r"a\.bin changed while it was in use"):
        stream.read()


@pytest.mark.slow
@pytest.mark.parametrize("lacks", [["ranges"], ["etags"], ["ranges", "lengths", "etags"]])
def test_a_plain_server_gives_the_same_stream(tmp_path, server, at, lacks):
    (tmp_path / "a.txt").write_bytes(TEXT)
    server.set(**dict.fromkeys(lacks, False))
    assert texts(
        in_order(fl.read(**at("http", "a.txt")), text_fragment_bytes=300_000).shuffle()
    ) == texts(in_order(fl.read(tmp_path), text_fragment_bytes=300_000).shuffle())


def test_a_large_file_without_ranges_draws_a_warning(tmp_path, server, at, monkeypatch):
    monkeypatch.setattr(listing, "_SLOW_WITHOUT_RANGES", 1000)
    (tmp_path / "a.txt").write_bytes(TEXT)
    server.set(ranges=False)
    with pytest.warns(fl.FeedlineWarning, match="ignores ranges.*Pass cache="):
        fl.read(**at("http", "a.txt"))


def test_redirects_are_followed_but_not_for_ever(server, listed):
    file = listed("http")
    server.inject(status=307, headers={"Location": "a.bin?moved=1"})
    assert file.read(5, 10) == DATA[5:10]
    server.inject(status=302, headers={"Location": "a.bin"}, times=99)
    with pytest.raises(fl.StorageError, match="redirects more than 10 times"):
        file.read(5, 10)


def test_a_later_fragment_fails_at_its_turn_and_not_when_it_is_opened_ahead(tmp_path, in_s3):
    for number in range(10):
        (tmp_path / f"{number}.txt").write_text(f"{number}\n")
    pipeline, seen = fl.read(**in_s3()), []
    (tmp_path / "7.txt").unlink()
    in_s3()
    with pytest.raises(fl.NotFoundError, match=r"7\.txt"):
        seen += (row["text"] for row in pipeline.rows())
    assert seen[:6] == list("012345")  # A row is delivered once the position after it is known.


@pytest.mark.slow
@both
def test_closing_a_loader_ends_a_long_pause(tmp_path, server, at, scheme, monkeypatch, own_threads):
    monkeypatch.setattr(client, "FIRST_PAUSE", 500)
    monkeypatch.setattr(client, "LONGEST_PAUSE", 2000)
    for number in range(3):
        (tmp_path / f"{number}.txt").write_bytes(TEXT)
    pipeline = fl.read(**at(scheme, "{0..2}.txt"))
    server.inject("1.txt", status=503, times=99)
    with loader(pipeline, 1, workers=2) as each:
        next(batches := iter(each))  # Dropping it would stop the run.
        while all(request.status != 503 for request in server.requests()):
            time.sleep(0.01)
    del batches
    assert not own_threads()


@pytest.mark.slow
@both
def test_leaving_early_again_and_again_leaks_no_connection(tmp_path, server, at, scheme):
    for number in range(4):
        (tmp_path / f"{number}.txt").write_bytes(TEXT * 8)
    pipeline = fl.read(**at(scheme, "{0..3}.txt"))
    before = psutil.Process().num_fds()
    for _ in range(15):
        with loader(pipeline, 2, workers=2) as each:
            assert len(joined([next(iter(each))])) == 2
    assert psutil.Process().num_fds() < before + 10


@pytest.mark.slow
def test_a_program_that_keeps_its_iterator_exits_cleanly(tmp_path, server, at):
    (tmp_path / "0.txt").write_bytes(TEXT * 8)
    (tmp_path / "1.txt").write_bytes(TEXT * 8)
    program = f"""
import feedline as fl
web, bucket = fl.read(**{at("http", "{0..1}.txt")}), fl.read(**{at("s3")})
kept = iter(fl.Loader(fl.round_robin([web, bucket]), 2))
next(kept)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
