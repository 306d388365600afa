"""What a cache holds, and how it comes through kills, full disks and several ranks."""

import collections
import datetime
import decimal
import gc
import json
import math
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import uuid
import zoneinfo
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from contract import LARGE, TINY, check_contract, cut_by, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from media_files import recorded
from PIL import Image

import feedline as fl
from feedline.cache import format1
from feedline.cache.part_file import unpickled
from feedline.cache.writer import row_sizes
from feedline.data import stored_array
from feedline.data.block import Block
from feedline.data.column import compact
from feedline.data.origin import Origins
from feedline.order.spec import DEFAULT_ORDER
from feedline.pipeline import op_of

ROWS = [{"n": n, "text": "word " * (n % 5 + 1)} for n in range(40)]


def parts(folder):
    return sorted(folder.glob("*/part-*"))


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in parts(folder)}


def test_a_cache_keeps_the_order_and_is_counted(tmp_path):
    pipeline = fl.source(ROWS).shuffle().filter(lambda row: row["n"] % 3)
    cached = pipeline.cache(tmp_path, seed=4, part_bytes=100)
    assert len(parts(tmp_path)) > 3
    assert list(cached.rows()) == list(cached.rows(1)) == list(pipeline.rows(4))
    assert len(fl.Loader(cached, 5)) == 6


@pytest.mark.parametrize("after", [lambda rows: rows, lambda rows: rows.shuffle(9)])
def test_a_cache_keeps_the_contract(tmp_path, after):
    check_contract(after(fl.source(ROWS).cache(tmp_path, part_bytes=200)), ROWS, resumes=3)


@pytest.mark.slow
def test_a_large_cache_is_shuffled_from_many_places_and_each_row_comes_once(tmp_path):
    total = 100_003
    cached = fl.source({"n": np.arange(total)}).cache(tmp_path, part_bytes=1 << 16)
    loader = fl.Loader(cached.shuffle(2000), 256)
    first, second = (np.concatenate([batch["n"] for batch in loader]) for _ in range(2))
    assert np.array_equal(np.sort(first), np.arange(total))
    assert np.array_equal(np.sort(second), np.arange(total))
    assert len(set(first[:256] * 10 // total)) == 10
    assert (first == second).mean() < 0.01


def test_neither_order_nor_state_depends_on_the_parts_or_on_how_they_were_made(tmp_path):
    pipeline = fl.source(ROWS).map(
        lambda row: {**row, "half": row["n"] / 2 if row["n"] % 7 else None}
    )
    loaders = []
    for name, chosen, part_bytes in (("a", TINY, 150), ("b", LARGE, 150), ("c", LARGE, 1 << 20)):
        with cut_by(chosen):
            cached = pipeline.cache(tmp_path / name, part_bytes=part_bytes)
        loader = fl.Loader(cached.shuffle(6), 4, collate=list)
        loaders.append([(batch, loader.state_dict()) for batch in loader])
    assert loaders[0] == loaders[1] == loaders[2]


def test_adding_a_cache_changes_neither_a_split_nor_random_numbers(tmp_path):
    def draw(name):
        return lambda row, rng: {**row, name: rng.random()}

    mix = fl.sample([fl.source(ROWS), fl.source(ROWS[:3])], [1, 1]).map(draw("before"), rng=True)
    later = [each.map(draw("after"), rng=True) for each in (mix, mix.cache(tmp_path))]
    assert list(later[0].rows()) == list(later[1].rows())
    assert list(later[1].rows(1)) != list(later[1].rows())
    kept = fl.source(ROWS).skip(3)
    splits = [each.split([0.5, 0.5])[1] for each in (kept, kept.cache(tmp_path))]
    assert list(splits[0].rows()) == list(splits[1].rows())


@pytest.mark.parametrize("after", [lambda rows: rows, lambda rows: rows.pack(16)])
def test_token_columns_are_still_padded_masked_and_packed_as_tokens(tmp_path, after):
    tokens = fl.source(ROWS).tokenize("bytes")
    expected = list(map(plain, fl.Loader(after(tokens), 3)))
    assert list(map(plain, fl.Loader(after(tokens).cache(tmp_path), 3))) == expected
    assert list(map(plain, fl.Loader(after(tokens.cache(tmp_path)), 3))) == expected


def test_every_value_comes_back_with_its_type(tmp_path):
    values = [
        *(None, True, 1, 1.0, float("nan"), 2**80, 1j, "text", "\ud800", b"\0"),
        *([], [1], [1.0], [True], [2**70], (1, 2), {"a": {1: None}}, {3}),
        *(np.float16(2), np.zeros((2, 0)), np.ones((2, 3), np.uint8), np.array(["a"])),
        datetime.datetime(2024, 1, 2, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        *(datetime.date(2024, 1, 2), decimal.Decimal("1.10"), uuid.UUID(int=5), Path("a/b")),
        collections.OrderedDict(a=1),
    ]
    rows = [*({"x": value} for value in values), {"other": 1}, {}]
    for name, chosen in (("tiny", TINY), ("large", LARGE)):
        with cut_by(chosen):
            cached = fl.source(rows).cache(tmp_path / name)
        assert list(map(plain, cached.rows())) == list(map(plain, rows))


def test_pictures_and_tensors_that_a_function_makes_come_back(tmp_path):
    import pandas as pd
    import torch

    picture = Image.new("RGB", (3, 2), "teal").convert("P")
    tensor, time = torch.ones(2, 3, dtype=torch.bfloat16), pd.Timestamp(1, unit="ns")
    made = fl.source([{}]).map(lambda row: {"picture": picture, "tensor": tensor, "time": time})
    (row,) = made.cache(tmp_path).rows()
    assert row["picture"].convert("RGB").tobytes() == picture.convert("RGB").tobytes()
    assert row["time"] == time
    torch.testing.assert_close(row["tensor"], tensor)


def test_rows_of_a_mix_are_not_retyped_to_suit_their_neighbours(tmp_path):
    vectors = pa.array([[1.0], [2.0, 3.0]] * 3, pa.list_(pa.float32()))
    narrow = fl.source({"x": np.ones((6, 2), np.float32), "vector": vectors})
    mix = fl.round_robin([narrow, fl.source({"x": np.ones((6, 2))})])
    cached = mix.cache(tmp_path)
    assert list(map(plain, fl.Loader(cached, 1))) == list(map(plain, fl.Loader(mix, 1)))
    assert sorted(map(plain, cached.shuffle().rows())) == sorted(map(plain, mix.rows()))


def test_relative_paths_still_start_at_their_tables_folders(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "table.jsonl").write_text('{"path": "file.bin"}\n')
        (tmp_path / name / "file.bin").write_text(name)

    def table():
        return fl.read(tmp_path / "*/table.jsonl")

    for _ in range(2):
        before = table().read_bytes("path", into="data").cache(tmp_path / "cache", key="v1")
        after = table().cache(tmp_path / "cache").read_bytes("path", into="data")
        for pipeline in (before, after):
            assert [row["data"] for row in pipeline.rows()] == [b"a", b"b"]
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_an_object_of_the_users_own_class_is_refused_by_column(tmp_path):
    class Box:
        pass

    with pytest.raises(fl.DataError, match=r"column 'box' holds a .*Box"):
        fl.source(ROWS).map(lambda row: {"box": Box()}).cache(tmp_path)
    assert not parts(tmp_path)


def test_reading_a_cache_calls_nothing_but_the_builders_of_plain_data():
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.eval"):
        unpickled(pickle.dumps(eval))


@pytest.mark.slow
@settings(max_examples=40)
@given(st.one_of(*(st.lists(s, min_size=1) for s in (st.text(), st.integers(), st.booleans()))))
def test_a_rows_size_is_the_same_whichever_kind_of_column_holds_it(values):
    origins = Origins.of(0, "", np.arange(len(values)), 0)
    sizes = [row_sizes(Block({"x": held}, origins)).tolist() for held in (values, compact(values))]
    assert sizes[0] == sizes[1]


def test_nested_arrow_types_can_be_cached(tmp_path):
    table = pa.table(
        {
            "chat": [[{"role": "user", "content": "hi"}], None, []],
            "map": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int8())),
            "kind": pa.array(["a", None, "a"]).dictionary_encode(),
            "time": pa.array([1, None, 3], pa.timestamp("ms", "UTC")),
            "nothing": pa.nulls(3),
        }
    )
    assert list(fl.source(table).cache(tmp_path, part_bytes=1).rows()) == table.to_pylist()


def test_a_second_call_writes_nothing_and_a_cache_among_its_source_is_not_read(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    fl.read(tmp_path).cache(tmp_path)
    before = stamps(tmp_path)
    assert list(fl.read(tmp_path).cache(tmp_path).rows()) == ROWS
    assert stamps(tmp_path) == before


def test_a_pipeline_with_no_rows_is_cached_as_such(tmp_path):
    for _ in range(2):
        cached = fl.source(ROWS).take(0).cache(tmp_path)
        assert (cached.count(), list(cached.shuffle().rows())) == (0, [])


def test_skipped_rows_are_reported_when_the_cache_is_made(tmp_path):
    pipeline = fl.source(ROWS).map(lambda row: {"x": 1 / row["n"]}, on_error="skip")
    with pytest.warns(fl.FeedlineWarning, match="1 rows were skipped.*ZeroDivisionError"):
        assert pipeline.cache(tmp_path).count() == 39


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["missing", "short", "torn journal"])
def test_what_is_damaged_is_written_again_and_what_is_before_it_is_kept(tmp_path, damage):
    pipeline = fl.source(ROWS).shuffle(7).tokenize("bytes").pack(8)
    pipeline.cache(tmp_path, part_bytes=500)
    before, victim = stamps(tmp_path), parts(tmp_path)[4]
    if damage == "missing":
        victim.unlink()
    elif damage == "short":
        os.truncate(victim, 100)
    else:
        journal = victim.with_name("_feedline.jsonl")
        os.truncate(journal, journal.read_bytes().index(victim.name.encode()))
    assert list(pipeline.cache(tmp_path, part_bytes=500).rows()) == list(pipeline.rows())
    assert stamps(tmp_path).keys() == before.keys()
    assert [stamps(tmp_path)[path] for path in list(before)[:4]] == list(before.values())[:4]


def test_a_cache_that_is_deleted_while_in_use_is_an_error_that_names_the_file(tmp_path):
    cached = fl.source(ROWS).cache(tmp_path)
    parts(tmp_path)[0].unlink()
    with pytest.raises(fl.DataError, match=r"part-000000.arrows cannot be read"):
        list(cached.rows())


def test_another_format_is_refused(tmp_path):
    fl.source(ROWS).cache(tmp_path)
    (journal,) = tmp_path.glob("*/_feedline.jsonl")
    journal.write_text(journal.read_text().replace('"format":2', '"format":3'))
    with pytest.raises(fl.DataError, match=r"format 3, but .* reads format 2"):
        fl.source(ROWS).cache(tmp_path)


def test_a_state_is_refused_by_the_cache_of_other_rows(tmp_path):
    state = fl.Loader(fl.source(ROWS).cache(tmp_path), 2).state_dict()
    with pytest.raises(fl.StateError, match="has changed"):
        fl.Loader(fl.source(ROWS).shuffle().cache(tmp_path), 2).load_state_dict(state)


def test_what_cannot_be_cached_is_refused_before_any_work(tmp_path):
    source = fl.source(ROWS)
    (tmp_path / "file").touch()
    for call, message in [
        (lambda: source.repeat().cache(tmp_path), "never ends"),
        (lambda: source.map(dict, on_error="mask").cache(tmp_path), 'on_error="skip"'),
        (lambda: source.batch_by_length("n", max_total=99).cache(tmp_path), "Put cache first"),
        (lambda: source.cache("s3://bucket/cache"), "local or a mounted"),
        (lambda: source.cache(tmp_path / "file"), "is a file"),
        (lambda: source.cache(tmp_path, key=3), "key must be a string"),
        (lambda: source.cache(tmp_path, part_bytes=0), "part_bytes"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            call()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


SCRIPT = """
import os, resource, signal, sys, time
from pathlib import Path
import feedline as fl

STOP = {"the", "a", "of", "and"}

def work(row):
    with open("calls", "a") as calls:
        calls.write(f"{row['n']}\\n")
    if row["n"] == 300 and "kill" in sys.argv:
        while len(list(Path("cache").glob("*/part-*"))) < 3:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    return {"n": row["n"], "text": "x" * (10_000 if row["n"] == 300 else len(STOP))}

if "full" in sys.argv:
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
cached = fl.source({"n": range(400)}).map(work).cache("cache", part_bytes=400, workers=2)
assert [row["n"] for row in cached.rows()] == list(range(400))
"""


def start(folder, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT), *arguments]
    return subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)


def outcome(process):
    errors = process.communicate()[1]
    return process.returncode, errors


@pytest.mark.slow
def test_ranks_that_ask_at_once_share_one_cache_that_is_made_once(tmp_path):
    ranks = [start(tmp_path) for _ in range(3)]
    assert list(map(outcome, ranks)) == [(0, "")] * 3
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == list(range(400))


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["kill", "full"])
def test_a_rerun_after_a_kill_or_a_full_disk_skips_finished_parts(tmp_path, mishap):
    status, errors = outcome(start(tmp_path, mishap))
    assert status == -9 if mishap == "kill" else "DataError: cache: cannot write to" in errors
    (tmp_path / "calls").unlink()
    assert outcome(start(tmp_path)) == (0, "")
    calls = sorted(map(int, (tmp_path / "calls").read_text().split()))
    assert 0 < calls[0] <= 300
    assert calls == list(range(calls[0], 400))
    assert not list(tmp_path.glob("cache/*/.*"))


def test_caching_the_files_that_a_column_names_draws_a_warning(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"a")
    pipeline = fl.source([{"path": str(tmp_path / "a.bin")}]).read_bytes("path")
    with pytest.warns(fl.FeedlineWarning, match="will not be noticed"):
        assert list(pipeline.cache(tmp_path / "cache").rows()) == [{"path": b"a"}]


def test_a_changed_query_file_makes_a_new_cache(tmp_path):
    (tmp_path / "a.svm").write_text("1 1:1\n" * 3)
    for sizes, queries in (("2\n1\n", [0, 0, 1]), ("1\n1\n1\n", [0, 1, 2])):
        (tmp_path / "a.svm.query").write_text(sizes)
        cached = fl.read(tmp_path / "a.svm").cache(tmp_path / "cache")
        assert [row["qid"] for row in cached.rows()] == queries


@pytest.mark.parametrize("cell", [[1], b"a"])
def test_the_type_of_a_stored_column_does_not_depend_on_the_blocks(tmp_path, cell):
    rows = fl.source([{"x": cell, "y": 1}] * 9 + [{"x": None, "y": None}])
    types = []
    for number, cut in enumerate([LARGE, TINY]):
        with cut_by(cut):
            cached = rows.cache(tmp_path / str(number))
        types.append(fl.Loader(cached, 1, format="arrow").peek()["x"].type)
    assert types[0] == types[1]


def test_a_new_key_in_each_row_takes_no_cell_in_the_others(tmp_path):
    rows = [{"n": n, f"key{n}": n} for n in range(300)]
    with cut_by(LARGE):
        cached = fl.source(rows).cache(tmp_path)
        assert list(cached.rows()) == rows
    assert sum(path.stat().st_size for path in parts(tmp_path)) < 100 * len(rows)
    assert list(cached.select("key1").take(2).rows()) == [{"key1": None}, {"key1": 1}]


def photographs(count):
    rng = np.random.default_rng(0)
    return [{"n": n, "x": rng.integers(0, 256, (110 + n, 100, 3), np.uint8)} for n in range(count)]


@pytest.mark.parametrize("dtype", ["u1", ">u2", "f2", "c8", "?"])
@pytest.mark.parametrize("side", [0, 3, 400])
def test_arrays_of_many_shapes_come_back_exactly_and_may_be_changed(tmp_path, dtype, side):
    shapes = [(side, 5), (0, 4), (side, side), (7, side)]
    arrays = [(np.arange(math.prod(shape)) % 99).reshape(shape).astype(dtype).T for shape in shapes]
    source = fl.source([{"n": n} for n in range(4)]).map(lambda row: {"x": arrays[row["n"]]})
    cached = source.cache(tmp_path, key="v1")
    for _ in range(2):
        for row, array in zip(cached.rows(), arrays, strict=True):
            assert plain(row["x"]) == plain(array)
            row["x"][...] = 1


@pytest.mark.slow
def test_a_shuffle_of_images_in_many_parts_gives_each_its_own_pixels(tmp_path):
    rows = photographs(24)
    cached = fl.source(rows).cache(tmp_path, part_bytes=140_000)
    images = cached.shuffle().decode_image("x")
    check_contract(images, rows, resumes=4)
    assert all(row["x"].flags.writeable for row in images.rows())


@pytest.mark.slow
def test_large_arrays_are_cropped_as_without_the_cache_and_reach_other_steps_whole(tmp_path):
    source = fl.source([row | {"m": row["x"][..., 0] * np.int32(9)} for row in photographs(6)])
    cached = source.cache(tmp_path, part_bytes=200_000)
    framing = {"size": 9, "crop": "random", "flip": True}
    for options in ({"mask": "m"}, {"raw": True}, {"gray": True}, {"into": "y"}):
        ours, theirs = (each.decode_image("x", **framing, **options) for each in (cached, source))
        assert list(map(plain, ours.rows())) == list(map(plain, theirs.rows()))
    check_contract(cached.decode_image("x", mask="m", **framing), processes=True, resumes=2)


@pytest.mark.slow
def test_long_bytes_come_back_exactly_and_leave_no_file_open(tmp_path):
    lengths = [30_000, 0, 9_000, 70_000] * 4 + [3] * 40 + [20_000] * 4
    cells = [bytes([n]) * length for n, length in enumerate(lengths)] + [None, bytes(50_000)]
    table = pa.table({"n": range(len(cells)), "x": pa.array(cells, pa.large_binary())})
    cached = fl.source(table).cache(tmp_path, part_bytes=100_000)
    check_contract(cached.shuffle(), table.to_pylist(), resumes=3)
    (batch,) = fl.Loader(cached, len(cells), format="arrow")
    assert batch["x"].type == pa.large_binary()
    gc.collect()
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_a_part_that_goes_missing_during_a_run_is_no_bad_row(tmp_path, monkeypatch):
    """As in a cache of more parts than can stay open."""
    monkeypatch.setattr(stored_array, "_SPARE_DESCRIPTORS", threading.Semaphore(0))
    cached = fl.source(photographs(80)).cache(tmp_path)
    batches = iter(fl.Loader(cached.decode_image("x", size=4, on_error="mask"), 1, workers=0))
    next(batches)
    (part,) = tmp_path.glob("*/part-*")
    part.unlink()
    with pytest.raises(fl.DataError, match="cannot be read"):
        list(batches)


@pytest.mark.slow
def test_labels_are_read_without_the_images_beside_them(tmp_path):
    rows = photographs(40)
    cached = fl.source(rows).cache(tmp_path, part_bytes=300_000)
    some = cached.filter(pc.field("n") >= 10).shuffle()
    some = some.with_order(replace(DEFAULT_ORDER, small_bytes=None))  # As for a large cache.
    check_contract(some, rows[10:], resumes=3)
    loader = fl.Loader(some, 2, rank=0, world_size=5)
    assert list(loader)
    assert 0 < loader.stats().bytes_read < sum(row["x"].nbytes for row in rows) / 2


@pytest.mark.parametrize("fault", ["skipped rows with a list", "cut joined", "lost good rows"])
def test_a_released_cache_of_media_that_may_lack_something_warns(tmp_path, fault):
    sound = recorded(np.zeros(4))
    files = {
        "skipped rows with a list": fl.source({"x": [[sound]]}).read_bytes("x", on_error="skip"),
        "cut joined": fl.source({"x": [sound]}).decode_audio("x"),
        "lost good rows": fl.source([{"x": sound}]).map(dict).read_bytes("x", on_error="skip"),
    }[fault]
    files.cache(tmp_path, key="v1")
    (folder,) = tmp_path.iterdir()
    released = format1.fingerprint(op_of(files, "test"), "v1", 0)
    folder.rename(tmp_path / f"_cache-{released}")
    with pytest.warns(fl.FeedlineWarning, match=fault):
        files.cache(tmp_path, key="v1")


@pytest.mark.slow
@pytest.mark.parametrize("rare_keys", [0, 100])
@pytest.mark.parametrize("cut", [TINY, LARGE], ids=["tiny", "large"])
def test_each_row_keeps_the_order_of_its_keys(tmp_path, rare_keys, cut):
    draw = np.random.default_rng(rare_keys)
    rows = []
    for n in range(150):
        row = {"id": n, "a": [n], "b": None, "c": "x", f"k{n}" if n < rare_keys else "d": 0.5}
        keys = [key for key in draw.permutation(list(row)).tolist() if key != "b" or n % 3]
        rows.append({key: row[key] for key in keys})
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with cut_by(cut):
        cached = fl.read(tmp_path / "a.jsonl").cache(tmp_path / "cache")
    assert repr(list(cached.rows())) == repr(rows)
    assert repr(sorted(cached.shuffle().rows(), key=lambda row: row["id"])) == repr(rows)
    assert list(cached.select("c", "id").rows()) == [{"c": "x", "id": n} for n in range(150)]
