"""What `read_bytes`, `decode_image` and `decode_audio` have in common."""

import subprocess
import sys
import threading
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import pytest
from contract import check_contract
from media_files import encoded, flat, levels, picture, write_table

import feedline as fl
from feedline.runtime.prefetch import TaskSizes
from feedline.runtime.run import Run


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


@pytest.mark.slow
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


def test_one_small_table_is_decoded_by_several_workers_at_once(tmp_path):
    together = threading.Barrier(2, timeout=30)

    def meet(row):
        if row["n"] in (0, 4):
            together.wait()
        return row

    images = fl.read(write_table(tmp_path, 8)).decode_image("image").map(meet)
    assert len(list(fl.Loader(images.select("n"), 4, workers=2))) == 2


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_shuffle_after_a_decode_that_skips_keeps_to_the_budget(tmp_path):
    rows = fl.source([{"n": n, "x": flat(n % 256)} for n in range(400)])
    images = rows.decode_image("x", size=256, on_error="skip").shuffle()
    loader = fl.Loader(images, 4, workers=1, memory="8MB", spill=tmp_path)
    tracemalloc.start()
    try:
        seen = [
            pair for b in loader for pair in zip(b["n"], b["x"][:, 0, 0, 0].tolist(), strict=True)
        ]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sorted(seen) == [(n, n % 256) for n in range(400)]
    assert peak < 30e6  # The pixels come to 79 MB.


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
