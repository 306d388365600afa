"""A step that seeks gets short files whole, and of long ones only what it reads."""

import os
import pickle
import threading
import time

import av
import numpy as np
import pytest
import soundfile
from media_files import recorded, tone

import feedline as fl
from feedline.errors import BadFile
from feedline.media.options import MEDIA, with_defaults
from feedline.media.step import MediaStep

WHOLE = 300_000
LONG = np.random.default_rng(0).bytes(3_000_000)


class Seeking(MediaStep):
    step = "seeking"

    def __init__(self, op, read, options):
        super().__init__(op, "x", None, with_defaults(self.step, options, MEDIA), WHOLE)
        self.also_read("at", optional=True)
        self._read = read

    def decode(self, data, row, out):
        return self._read(data, row.cells.get("at")), 1


def hundred_bytes(file, at):
    file.seek(at or 0)
    return file.read(100)


def seeking(rows, read=hundred_bytes, **options):
    source = fl.source(rows)
    return source._apply(Seeking(source._op, read, options))


def results(pipeline):
    return [row["x"] for row in pipeline.rows()]


@pytest.fixture
def at(server):
    """The location of a new file, and the options that reach it."""

    def put(scheme, content, name="ranged"):
        (server.folder / "bucket").mkdir(exist_ok=True)
        (server.folder / "bucket" / name).write_bytes(content)
        roots = {"disk": f"{server.folder}/", "http": f"{server.url}/"}
        options = {} if scheme == "disk" else {"storage_options": server.options(scheme)}
        return f"{roots.get(scheme, f'{scheme}://')}bucket/{name}", options

    return put


@pytest.mark.parametrize("scheme", ["disk", "http", "s3", "gs", "az"])
@pytest.mark.parametrize("size", [0, 1, WHOLE, WHOLE + 1, len(LONG)])
def test_any_seeks_and_reads_give_the_files_bytes(at, scheme, size):
    def wander(file, _):
        rng = np.random.default_rng(size)
        for start, count in rng.integers(0, size + 9, (12, 2)).tolist():
            file.seek(start - size, os.SEEK_END)
            assert file.read(count // 8) == LONG[:size][start : start + count // 8]
        file.seek(0)
        return b"".join(iter(lambda: file.read(50_000), b""))

    location, options = at(scheme, LONG[:size])
    assert results(seeking([{"x": location}], wander, **options)) == [LONG[:size]]


def test_short_files_take_one_request_each_and_come_together(at, server):
    rows = [{"x": at("s3", LONG[n:WHOLE], f"short{n}")[0]} for n in range(20)]
    server.set(latency=0.1)
    pipeline = seeking(rows, lambda file, _: file.whole, storage_options=server.options("s3"))
    (batch,) = fl.Loader(pipeline, 20, workers=0)
    assert batch["x"] == [LONG[n:WHOLE] for n in range(20)]
    assert len(requests := server.requests()) == 20
    assert max(request.waiting for request in requests) > 10


def test_rows_of_one_long_file_share_its_head(at, server):
    location, options = at("s3", LONG)
    starts = range(1_000_000, 2_000_000, 100_000)
    pipeline = seeking([{"x": location, "at": start} for start in starts], **options)
    assert results(pipeline) == [LONG[start : start + 100] for start in starts]
    assert len(server.requests()) == 1 + len(starts)
    assert results(pickle.loads(pickle.dumps(pipeline))) == results(pipeline)


def test_where_all_files_are_long_little_of_each_is_asked_for(at, server):
    rows = [{"x": at("http", LONG[: 2 * WHOLE], f"long{n}")[0]} for n in range(12)]
    assert results(seeking(rows, concurrency=1)) == [LONG[:100]] * 12
    assert server.requests()[-1].size == 64 << 10


def test_a_short_file_is_whole_even_after_many_long_ones(at):
    """A decoder may treat the two differently, and a row must not depend on those before it."""
    rows = [{"x": at("http", LONG[: 2 * WHOLE], f"long{n}")[0]} for n in range(9)]
    rows.append({"x": at("http", LONG[:WHOLE], "short")[0]})
    *_, last = seeking(rows, lambda file, _: file.whole, concurrency=1).rows(workers=0)
    assert last["x"] == LONG[:WHOLE]


def test_reading_on_takes_ever_larger_ranges(at, server):
    def in_pieces(file, _):
        return b"".join(iter(lambda: file.read(4096), b""))

    assert results(seeking([{"x": at("http", LONG)[0]}], in_pieces)) == [LONG]
    assert len(requests := server.requests()) <= 4
    assert sum(request.size for request in requests) == len(LONG)


@pytest.mark.parametrize("settings", [{"ranges": False}, {"ranges": False, "lengths": False}])
def test_a_server_without_ranges_sends_the_file_whole(at, server, settings):
    server.set(**settings)
    rows = [{"x": at("http", LONG)[0], "at": 2_000_000}]
    assert results(seeking(rows)) == [LONG[2_000_000:2_000_100]]


def test_a_download_cache_keeps_what_was_read(at, server, tmp_path):
    for name, size in (("a", 10), ("b", len(LONG))):
        at("http", LONG[:size], name)
    table = fl.read(at("http", b"x,at\na,0\nb,2000000", "t.csv")[0], cache=tmp_path)
    pipeline = table._apply(Seeking(table._op, hundred_bytes, {}))
    for _ in range(2):
        server.requests()
        assert results(pipeline) == [LONG[:10], LONG[2_000_000:2_000_100]]
    assert not server.requests()


@pytest.mark.parametrize("scheme", ["disk", "s3"])
def test_max_file_bytes_counts_what_is_read(at, scheme):
    location, options = at(scheme, LONG)
    rows, options = [{"x": location, "at": 2_000_000}], options | {"max_file_bytes": 1000}
    assert results(seeking(rows, **options)) == [LONG[2_000_000:2_000_100]]
    loader = fl.Loader(seeking(rows, lambda file, _: file.read(), on_error="skip", **options), 1)
    with pytest.warns(fl.FeedlineWarning, match="No row is left"):
        assert not list(loader)
    assert "max_file_bytes=1,000 of its 3,000,000 bytes" in loader.stats().errors[0]


def with_soundfile(file, _):
    return len(soundfile.read(file)[0])


def with_av(file, _):
    with av.open(file) as container:
        return sum(frame.samples for frame in container.decode(audio=0))


def blaming_the_file(file, _):
    if len(file.read()) < file.size:
        raise BadFile("cut short")


@pytest.mark.parametrize("read", [with_soundfile, with_av, blaming_the_file])
def test_a_failure_inside_a_decoders_read_is_neither_hidden_nor_a_short_clip(at, server, read):
    location, options = at("s3", recorded(tone(440, 10)))
    assert results(seeking([{"x": location}], read, **options)) in ([441_000], [None])
    server.inject("ranged", status=403, skip=1, times=99)
    with pytest.raises(fl.DataError, match="access is denied"):
        results(seeking([{"x": location}], read, on_error="skip", **options))


def test_nor_is_one_while_a_step_works_out_what_to_fetch_ahead(at, server, monkeypatch):
    monkeypatch.setattr(Seeking, "wanted", lambda _, file, row: blaming_the_file(file, row))
    location, options = at("s3", LONG)
    server.inject("ranged", status=403, skip=1, times=99)
    with pytest.raises(fl.DataError, match="access is denied"):
        results(seeking([{"x": location}], on_error="skip", **options))


@pytest.mark.parametrize("scheme", ["disk", "s3"])
def test_a_file_that_changes_between_two_reads_is_an_error(at, server, scheme):
    def touching(file, _):
        file.read(10)
        os.utime(server.folder / "bucket/ranged", (1, 1))
        return hundred_bytes(file, 2_000_000)

    location, options = at(scheme, LONG)
    with pytest.raises(fl.DataError, match="changed while it was in use"):
        results(seeking([{"x": location}], touching, on_error="skip", **options))


def test_a_file_on_disk_that_is_rewritten_between_runs_is_read_afresh(at):
    for content in (LONG, LONG[::-1]):
        assert results(seeking([{"x": at("disk", content)[0]}])) == [content[:100]]


@pytest.mark.slow
def test_a_decoder_that_waits_for_a_range_lends_its_core(at, server):
    inside, most = set(), []

    def computing(file, start):
        data = hundred_bytes(file, start)
        inside.add(threading.get_ident())
        time.sleep(0.01)
        most.append(len(inside))
        inside.remove(threading.get_ident())
        return data

    rows = [{"x": at("http", LONG)[0], "at": 2_000_000}] * 12
    server.set(latency=0.05)
    assert len(list(fl.Loader(seeking(rows, computing), 1, workers=1))) == 12
    assert max(request.waiting for request in server.requests()) > 1
    assert max(most) == 1
