"""What `read_bytes`, `decode_image` and `decode_audio` have in common."""

import io
import os
import subprocess
import sys
import tarfile
import threading
import time
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import check_contract
from media_files import encoded, flat, picture, recorded, tone
from servers import Server

import feedline as fl
from feedline.runtime.prefetch import TaskSizes
from feedline.runtime.run import Run


def write_table(folder, count, first=0):
    """A CSV file of `n`, an image whose colour is `n`, and a clip of `n + 1` samples."""
    (folder / "media").mkdir(parents=True, exist_ok=True)
    lines = ["n,image,clip"]
    for n in range(first, first + count):
        (folder / f"media/{n - first} #.png").write_bytes(flat(n))
        (folder / f"media/{n - first}.wav").write_bytes(recorded(np.zeros(n + 1), 8000))
        lines.append(f"{n},media/{n - first} #.png,media/{n - first}.wav")
    (folder / "table.csv").write_text("\n".join(lines))
    return folder / "table.csv"


def levels(pipeline):
    return [int(row["image"][0, 0, 0]) for row in pipeline.rows()]


def test_a_cell_may_hold_any_way_of_naming_or_holding_a_file(server, monkeypatch):
    path = server.folder / "a b.bin"
    path.write_bytes(b"abc")
    monkeypatch.chdir(server.folder)
    monkeypatch.setenv("HOME", str(server.folder))
    cells = [str(path), path, "a b.bin", "~/a b.bin", path.as_uri(), f"{server.url}/a%20b.bin?v=1"]
    cells += [b"abc", bytearray(b"abc"), {"bytes": b"abc", "path": "gone"}]
    cells += [{"bytes": None, "path": "a b.bin"}]
    rows = fl.source([{"x": cell} for cell in cells]).read_bytes("x").rows()
    assert list(rows) == [{"x": b"abc"}] * len(cells)


def test_the_hubs_image_columns_are_decoded(tmp_path):
    (tmp_path / "2.png").write_bytes(flat(2))
    cells = [{"bytes": flat(1), "path": "1.png"}, {"bytes": None, "path": "2.png"}]
    pq.write_table(pa.table({"image": cells}), tmp_path / "data.parquet")
    assert levels(fl.read(tmp_path / "data.parquet").decode_image("image")) == [1, 2]


def test_tar_members_are_decoded(tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for n in (3, 4):
            (tmp_path / "member").write_bytes(flat(n))
            shard.add(tmp_path / "member", f"{n}.png")
    assert levels(fl.read(tmp_path / "shard.tar").decode_image("png", into="image")) == [3, 4]


def test_into_keeps_the_path_and_does_not_overwrite_a_column(tmp_path):
    table = fl.read(write_table(tmp_path, 1))
    (row,) = table.read_bytes("image", into="data").rows()
    assert (row["image"], row["data"]) == ("media/0 #.png", flat(0))
    with pytest.raises(fl.ArgumentError, match="there is such a column"):
        table.read_bytes("image", into="clip")


def test_an_unknown_column_is_named_as_early_as_it_can_be(tmp_path):
    with pytest.raises(fl.ArgumentError, match="Did you mean 'image'"):
        fl.read(write_table(tmp_path, 1)).decode_image("images")
    with pytest.raises(fl.DataError, match="no column 'images'"):
        list(fl.read(tmp_path / "table.csv").map(dict).decode_image("images").rows())


def test_a_relative_path_starts_at_its_own_tables_folder(tmp_path):
    tables = [write_table(tmp_path / name, 3, first) for name, first in (("a", 0), ("b", 10))]
    for both in (fl.read(tables), fl.round_robin([fl.read(table) for table in tables])):
        rows = list(both.shuffle().decode_image("image").rows())
        assert sorted(row["n"] for row in rows) == [0, 1, 2, 10, 11, 12]
        assert all(row["image"][0, 0, 0] == row["n"] for row in rows)
    assert levels(fl.read(tables[0]).decode_image("image", folder=tmp_path / "b")) == [10, 11, 12]


@pytest.mark.parametrize("scheme", ["http", "s3", "gs", "az"])
def test_files_beside_a_remote_table_are_reached_as_the_table_was(server, scheme):
    write_table(server.folder / "bucket", 5)
    root = f"{server.url}/bucket" if scheme == "http" else f"{scheme}://bucket"
    table = fl.read(f"{root}/table.csv", storage_options=server.options(scheme))
    assert levels(table.decode_image("image")) == [0, 1, 2, 3, 4]


def test_a_step_takes_storage_options_of_its_own(server):
    write_table(server.folder / "bucket", 5)
    rows = fl.source([{"image": "../media/4 #.png"}])
    options = {"folder": "s3://bucket/tables", "storage_options": server.options("s3")}
    assert levels(rows.decode_image("image", **options)) == [4]


def test_columns_stay_aligned_and_each_file_is_fetched_once_in_the_whole_job(server):
    write_table(server.folder / "once", 24)
    table = fl.read(f"{server.url}/once/table.csv")
    pipeline = table.decode_image("image", size=4).decode_audio("clip").shuffle()
    seen = []
    for rank in range(3):
        for batch in fl.Loader(pipeline, 4, rank=rank, world_size=3):
            assert batch["image"][:, 0, 0, 0].tolist() == batch["n"].tolist()
            assert (batch["clip_length"] - 1).tolist() == batch["n"].tolist()
            seen += batch["n"].tolist()
    fetched = [request.path for request in server.requests() if "/media/" in request.path]
    assert sorted(seen) == list(range(24))
    assert len(fetched) == len(set(fetched)) == 48


def test_grouping_by_duration_comes_before_decoding(server):
    write_table(server.folder / "grouped", 24, first=1)
    clips = fl.read(f"{server.url}/grouped/table.csv").decode_audio("clip")
    groups = clips.batch_by_length("n", max_total=50)
    batches = [b for rank in (0, 1) for b in fl.Loader(groups, None, rank=rank, world_size=2)]
    assert all(len(batch["n"]) * (batch["clip"].shape[1] - 1) <= 50 for batch in batches)
    fetched = [request for request in server.requests() if request.path.endswith(".wav")]
    assert len(fetched) == sum(len(batch["n"]) for batch in batches)


@pytest.fixture
def ten_with_a_cut_one(tmp_path):
    for n in range(10):
        file = encoded(picture(seed=n))
        (tmp_path / f"{n}.jpg").write_bytes(file[: len(file) // 2] if n == 4 else file)
    (tmp_path / "t.csv").write_text("n,path\n" + "".join(f"{n},{n}.jpg\n" for n in range(10)))
    return fl.read(tmp_path / "t.csv")


def test_a_bad_file_is_named_with_its_row_and_the_epoch_does_not_look_finished(ten_with_a_cut_one):
    batches = iter(fl.Loader(ten_with_a_cut_one.decode_image("path", size=8), 2))
    assert [next(batches)["n"].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    for _ in range(2):
        with pytest.raises(fl.DataError, match=r"t\.csv, line 6: .*/4\.jpg: damaged.*on_error"):
            next(batches)


def test_mask_keeps_the_slot_and_stats_name_the_file(ten_with_a_cut_one):
    rows = fl.source(list(ten_with_a_cut_one.read_bytes("path").rows()))
    assert len(fl.Loader(rows.decode_image("path", size=8, on_error="mask"), 5)) == 2
    loader = fl.Loader(ten_with_a_cut_one.decode_image("path", size=8, on_error="mask"), 5)
    assert [batch["valid"].tolist() for batch in loader] == [[True] * 4 + [False], [True] * 5]
    assert loader.stats().masked == 1
    assert "4.jpg" in loader.stats().errors[0]


def test_skip_leaves_the_row_out(ten_with_a_cut_one):
    loader = fl.Loader(ten_with_a_cut_one.decode_image("path", size=8, on_error="skip"), 9)
    assert [batch["n"].tolist() for batch in loader] == [[0, 1, 2, 3, 5, 6, 7, 8, 9]]
    assert loader.stats().skipped == 1


@pytest.mark.parametrize("on_error", ["mask", "skip"])
def test_max_errors_caps_what_is_forgiven(on_error):
    rows = fl.source([{"x": b"a"}, {"x": None}, {"x": None}])
    assert list(fl.Loader(rows.read_bytes("x", on_error=on_error, max_errors=2), 3))
    with pytest.raises(fl.DataError, match="max_errors=1"):
        list(fl.Loader(rows.read_bytes("x", on_error=on_error, max_errors=1), 3))


def test_whatever_names_no_file_is_a_bad_row(tmp_path, server):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "large").write_bytes(bytes(11))
    (server.folder / "large").write_bytes(bytes(11))
    reasons = [
        *((empty, "the cell is empty") for empty in (None, "", float("nan"), {"path": None})),
        (7, "must hold a path"),
        ("gone", "gone: no such file"),
        ("a\0b", "not a valid path"),
        (".", "not a regular file"),
        ("pipe", "not a regular file"),
        ("large", "11 bytes, more than max_file_bytes=10"),
        (f"{server.url}/large", "11 bytes, more than max_file_bytes=10"),
        (f"{server.url}/gone?token=secret", "/gone: no such file"),
    ]
    rows = fl.source([{"x": cell} for cell, _ in reasons])
    loader = fl.Loader(rows.read_bytes("x", folder=tmp_path, max_file_bytes=10, on_error="skip"), 1)
    assert not list(loader)
    for error, (_, reason) in zip(loader.stats().errors, reasons, strict=True):
        assert reason in error
        assert "secret" not in error


def test_a_server_that_falters_costs_no_row(server):
    write_table(server.folder / "falters", 6)
    server.inject("/2", status=502)
    server.inject("/4", cut=20)
    table = fl.read(f"{server.url}/falters/table.csv")
    assert levels(table.decode_image("image", on_error="skip")) == list(range(6))


@pytest.mark.parametrize("fault", [{}, {"status": 429}, {"cut": 3}, {"lengths": False}])
def test_many_plain_urls_of_one_server_arrive_whole_whatever_goes_wrong(tmp_path, fault):
    contents = [b"file %d" % n for n in range(20)] + [b""]
    for n, content in enumerate(contents):
        (tmp_path / f"{n}.bin").write_bytes(content)
    with Server(tmp_path) as server:  # Of its own, since a failure is remembered for a while.
        if fault:
            server.set(**fault) if "lengths" in fault else server.inject("/7.bin", **fault)
        rows = fl.source([{"x": f"{server.url}/{n}.bin"} for n in range(22)])
        (batch,) = fl.Loader(rows.read_bytes("x", on_error="mask"), 22)
    assert batch["x"][:21] == contents
    assert batch["valid"].tolist() == [True] * 21 + [False]


def test_headers_go_with_every_request(server):
    (server.folder / "small").write_bytes(b"x")
    rows = fl.source([{"x": f"{server.url}/small"}] * 20)
    list(fl.Loader(rows.read_bytes("x", storage_options={"headers": {"x-key": "k"}}), 20))
    assert [request.headers.get("x-key") for request in server.requests()] == ["k"] * 20


@pytest.mark.parametrize("on_error", ["mask", "skip"])
def test_no_policy_hides_a_file_that_the_server_withholds(server, on_error):
    write_table(server.folder / "withheld", 3)
    server.inject("1.wav", status=403, times=99)
    clips = fl.read(f"{server.url}/withheld/table.csv").read_bytes("clip", on_error=on_error)
    with pytest.raises(fl.DataError, match=r"line 3: .*1\.wav"):
        list(fl.Loader(clips, 3))


@pytest.mark.parametrize(("concurrency", "least", "most"), [(None, 33, 64), (3, 2, 3)])
def test_fetching_has_a_concurrency_of_its_own(server, concurrency, least, most):
    (server.folder / "small").write_bytes(b"x")
    server.set(latency=0.5 if concurrency is None else 0.02)
    rows = fl.source([{"x": f"{server.url}/small"}] * 80).read_bytes("x", concurrency=concurrency)
    list(fl.Loader(rows, 80, workers=0))
    assert least <= max(request.waiting for request in server.requests()) <= most


@pytest.mark.parametrize("concurrency", [1, 2])
def test_tasks_overlap_their_waits_but_only_workers_of_them_compute(server, concurrency):
    (server.folder / "small").write_bytes(b"x")
    server.set(latency=0.05)
    inside, most = set(), []

    def count(row):
        inside.add(threading.get_ident())
        time.sleep(0.02)
        most.append(len(inside))
        inside.remove(threading.get_ident())
        return row

    rows = fl.source([{"x": f"{server.url}/small"}] * 24).read_bytes("x", concurrency=concurrency)
    assert len(list(fl.Loader(rows.map(count), 2, workers=1))) == 12
    assert max(request.waiting for request in server.requests()) > concurrency
    assert max(most) == 1


def test_no_fetching_thread_outlives_a_loader_that_is_left_early(server):
    (server.folder / "small").write_bytes(b"x")
    rows = fl.source([{"x": f"{server.url}/small"}] * 2000).read_bytes("x")
    with fl.Loader(rows, 40) as loader:
        next(iter(loader))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("feedline")]


@pytest.mark.slow
def test_a_program_that_takes_one_row_ends_in_silence(server):
    write_table(server.folder / "exit", 30)
    program = f"""
import feedline as fl
table = fl.read("{server.url}/exit/table.csv").repeat()
batches = iter(fl.Loader(table.decode_image("image").decode_audio("clip", sample_rate=100), 16))
next(batches)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_cache_knows_a_media_step_again(server, tmp_path):
    write_table(server.folder / "cached", 3)
    for expected in (pytest.warns(fl.FeedlineWarning, match="Pass key="), nullcontext()):
        server.requests()
        images = fl.read(f"{server.url}/cached/table.csv").decode_image("image", size=4)
        with expected:
            assert levels(images.cache(tmp_path)) == [0, 1, 2]
    assert not [request for request in server.requests() if "/media/" in request.path]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("step", ["read_bytes", "decode_image", "decode_small"])
def test_a_batch_of_large_files_is_never_in_memory_at_once(server, remote, step):
    path = Path(server.folder, "large.ppm")
    path.write_bytes(encoded(picture(8, 8).resize((1200, 1100)), "PPM"))  # 4 MB, so 160 in all.
    rows = fl.source([{"x": f"{server.url}/large.ppm" if remote else path}] * 40)
    large = rows.decode_image("x", size=8) if step == "decode_small" else getattr(rows, step)("x")
    loader = fl.Loader(large.map(lambda row: {"n": len(row["x"])}), 40, workers=0)
    tracemalloc.start()
    try:
        (batch,) = loader
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(batch["n"]) == 40
    assert peak < 60e6


@pytest.mark.parametrize("on_error", ["mask", "skip"])
def test_the_contract_holds_with_bad_files_among_the_good(tmp_path, monkeypatch, on_error):
    monkeypatch.setattr("feedline.media.step.DECODED_SLICE_BYTES", 100)
    table = fl.read(write_table(tmp_path, 14))
    (tmp_path / "media/3 #.png").write_bytes(b"junk")
    (tmp_path / "media/7.wav").unlink()
    images = table.decode_image("image", size=4, flip=True, on_error=on_error)
    pipeline = images.read_bytes("clip", on_error=on_error).select("n", "image", "clip")
    check_contract(pipeline)
    good = [row["n"] for row in pipeline.rows() if row.get("valid", True)]
    assert good == [n for n in range(14) if n not in (3, 7)]


@pytest.mark.parametrize("kind", ["AVIF", "JPEG2000"])
def test_rarer_image_formats_decode(kind):
    (row,) = fl.source([{"x": flat(100, kind)}]).decode_image("x").rows()
    assert row["x"].shape == (8, 8, 3)
    assert np.abs(row["x"].astype(int) - 100).max() <= 2


@pytest.mark.parametrize(
    ("container", "codec"), [("ogg", "libopus"), ("webm", "libopus"), ("adts", "aac")]
)
def test_rarer_audio_formats_decode(container, codec):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, 48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(
            tone(440, rate=48000)[None], format="fltp", layout="mono"
        )
        frame.sample_rate, frame.pts = 48000, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    (row,) = fl.source([{"x": file.getvalue()}]).decode_audio("x", sample_rate=8000).rows()
    assert np.abs(np.fft.rfft(row["x"], 8000)).argmax() == pytest.approx(440, abs=2)


def test_one_small_table_is_decoded_by_several_workers_at_once(tmp_path):
    together = threading.Barrier(2, timeout=30)

    def meet(row):
        if row["n"] in (0, 4):
            together.wait()
        return row

    images = fl.read(write_table(tmp_path, 8)).decode_image("image").map(meet)
    assert len(list(fl.Loader(images.select("n"), 4, workers=2))) == 2


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_jump_from_small_files_to_large_ones_makes_no_large_block(tmp_path, on_error):
    (tmp_path / "small").write_bytes(bytes(2000))
    (tmp_path / "large").write_bytes(bytes(20_000_000))
    paths = ["small"] * 700 + ["large"] * 50 + ["small"] * 30
    table = fl.source({"n": range(len(paths)), "x": paths})
    files = table.read_bytes("x", folder=tmp_path, on_error=on_error)
    tracemalloc.start()
    try:
        seen = [(batch["n"][0], len(batch["x"][0])) for batch in fl.Loader(files, 1, workers=1)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert seen == [(n, (tmp_path / path).stat().st_size) for n, path in enumerate(paths)]
    assert peak < 350e6  # The large files come to 1,000 MB, and several tasks run at once.


@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
def test_tasks_that_are_cut_up_and_run_again_keep_rows_and_states(tmp_path, monkeypatch, last):
    images = fl.read(write_table(tmp_path, 47)).shuffle().decode_image("image")

    def run():
        loader = fl.Loader(images, 2, rank=1, world_size=2, last=last)
        steps = [(batch["n"].tolist(), loader.state_dict()) for batch in loader]
        return steps, loader.stats().events

    usual = run()
    monkeypatch.setattr(Run, "sizes", TaskSizes(first_task_rows=20, max_bytes=1))
    assert run() == usual


def test_a_rank_with_only_masked_rows_left_borrows_a_good_one(tmp_path):
    table = write_table(tmp_path, 6)
    (tmp_path / "media/5 #.png").write_bytes(b"")
    images = fl.read(table).decode_image("image", size=4, on_error="mask")
    loader = fl.Loader(images, 1, rank=1, world_size=2)
    loader.seek(2)
    assert loader.peek()["valid"].tolist() == [False]
    (batch,) = loader
    assert (batch["valid"].tolist(), batch["image"].shape) == ([False], (1, 4, 4, 3))
    assert loader.stats().masked == 1
