"""An index changes how rows are found, and never the rows."""

import random
import shutil
import tarfile
from contextlib import nullcontext

import pytest
from contract import batches, check_batches, check_contract, job, joined, loader, plain, stream
from data import by_bytes, ids
from format_files import jsonl, people, save, tar
from indexed_files import KINDS, indexed, one_batch, padded, write

import feedline as fl
from feedline.order.spec import ORDER_2
from feedline.shuffle_quality import shuffle_qualities
from feedline.sources.index import build

# The sources have an empty file among their others.
pytestmark = pytest.mark.filterwarnings("ignore:.*a file of 0 bytes")

ALL = [*KINDS, "tree"]
SEEDS = 6


def rows(pipeline):
    return list(map(plain, pipeline.rows(workers=0)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ALL)
def test_rows_types_origins_and_splits_are_those_without_an_index(kind, tmp_path):
    data = write(kind, tmp_path)
    without, with_index = fl.read(data), indexed(data)
    expected = rows(without)
    assert rows(with_index) == expected
    assert len(fl.Loader(with_index, 1)) == len(expected)
    assert batches(with_index, 7) == batches(without, 7)
    for steps in (
        lambda p: p.split([0.7, 0.3])[1],
        lambda p: p.map(lambda row, rng: {"drawn": rng.integers(1 << 30)}, rng=True),
    ):
        assert rows(steps(with_index)) == rows(steps(without))
    assert loader(with_index, 52).origin(0) == loader(without, 52).origin(0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ALL)
def test_the_contract_holds_under_a_shuffle(kind, tmp_path):
    data = write(kind, tmp_path, (2, 0, 19, 1))
    check_contract(indexed(data).shuffle(8), list(fl.read(data).rows()), resumes=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "gzip", "tar", "parquet"])
def test_the_contract_holds_in_order_and_in_the_first_order(kind, tmp_path):
    data = write(kind, tmp_path, (1, 0, 15))
    check_contract(indexed(data), resumes=3)
    check_contract(indexed(data).shuffle(8).with_order(1), list(fl.read(data).rows()), resumes=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gzip", "zstd", "utf-16", "tar.gz", "zipped", "array", "libsvm"])
def test_a_long_file_is_entered_at_any_row(kind, tmp_path):
    data = write(kind, tmp_path, [300])
    if kind == "libsvm":
        save(data / "0.libsvm.query", "100\n" * 3)
    expected, pipeline = rows(fl.read(data)), indexed(data)
    assert rows(pipeline) == expected
    for row in range(1, 300, 37):
        assert rows(pipeline.skip(row).take(9)) == expected[row : row + 9]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "gzip", "parquet"])
def test_entries_that_are_joined_into_fragments_keep_the_contract(kind, tmp_path):
    data = write(kind, tmp_path, (14, 0, 1, 2, 22, 1))
    pipeline = by_bytes(indexed(data).shuffle(25), window_fragments=1)
    check_contract(pipeline, list(fl.read(data).rows()), resumes=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "gzip"])
@pytest.mark.parametrize("sizes", [[40], [1, 2] * 12])
def test_a_row_does_not_depend_on_those_that_are_read_with_it(kind, sizes, tmp_path):
    data = write(kind, tmp_path, sizes)
    check_batches(indexed(data).shuffle(16), 3)
    assert batches(indexed(data), 1) == batches(fl.read(data), 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "gzip", "csv", "tar", "parquet"])
def test_many_small_files_give_each_row_once(kind, tmp_path):
    data = write(kind, tmp_path, [1, 2, 0, 1] * (35 if kind == "parquet" else 9))
    expected = rows(fl.read(data))
    assert rows(indexed(data)) == expected
    first, second = stream(indexed(data).shuffle(30))
    assert sorted(first) == sorted(second) == sorted(expected)
    assert first != second


@pytest.mark.parametrize("kind", ["jsonl", "gzip", "csv", "tar", "parquet", "zip"])
def test_columns_are_chosen_as_without_an_index(kind, tmp_path):
    data, name = write(kind, tmp_path), {"tar": "cls", "zip": "path"}.get(kind, "id")
    assert rows(indexed(data).select(name)) == rows(fl.read(data).select(name))
    assert rows(indexed(data, columns=[name])) == rows(fl.read(data, columns=[name]))


@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
def test_folders_give_their_columns(extension, tmp_path):
    for year in (2023, 2024):
        save(tmp_path / f"data/year={year}/a.{extension}", people(3, year))
    assert rows(indexed(tmp_path / "data")) == rows(fl.read(tmp_path / "data"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.jsonl.gz", "a.tar", "a.parquet"])
def test_a_source_without_rows_has_none(name, tmp_path):
    binary = name in ("a.tar", "a.parquet")
    with pytest.warns(fl.FeedlineWarning, match="0 bytes") if binary else nullcontext():
        pipeline = indexed(save(tmp_path / "data" / name, b"").parent)
    assert pipeline.count() == 0
    assert rows(pipeline) == rows(pipeline.shuffle()) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "crlf", "text", "libsvm", "csv", "array"])
def test_a_file_that_several_tasks_scan_gets_the_same_index(kind, tmp_path, monkeypatch):
    data = write(kind, tmp_path, [150])
    with data.joinpath(f"0.{KINDS[kind][0]}").open("ab") as file:
        file.write((b" " * 999 + b"\n") * 20 * (kind not in ("array", "csv")))
    fl.read(data, index=tmp_path / "whole")
    monkeypatch.setattr(build, "_TASK_BYTES", 9000)
    monkeypatch.setattr(build, "_CHUNK_BYTES", 1000)
    divided = indexed(data)
    assert rows(divided) == rows(fl.read(data))
    assert stream(divided.shuffle(9)) == stream(fl.read(data, index=tmp_path / "whole").shuffle(9))


def spoiled(folder, extension):
    """Bad records at the start, in a run that spans entry points, at the end, and alone."""
    lines = jsonl(padded(people(40))).splitlines(keepends=True)
    bad = [b"{oops" + b"s" * 900 + b"\n"]
    save(folder / f"data/a.{extension}", b"".join(bad + lines[:20] + bad * 12 + lines[20:] + bad))
    save(folder / f"data/b.{extension}", bad[0])
    return folder / "data"


@pytest.mark.parametrize("extension", ["jsonl", "jsonl.gz"])
def test_bad_records_are_left_out_and_reported(extension, tmp_path):
    data = spoiled(tmp_path, extension)
    outcomes = []
    for pipeline in (fl.read(data, on_error="skip"), indexed(data, on_error="skip")):
        with loader(pipeline, 4) as each:
            outcomes.append((joined(each), each.stats().skipped, list(each.stats().errors)))
    assert outcomes[0] == outcomes[1]
    assert len(fl.Loader(pipeline, 1)) == 40
    check_contract(pipeline.shuffle(8), padded(people(40)), resumes=2)


def test_a_bad_sample_of_tar_is_left_out(tmp_path):
    members = [(f"{n}.cls", b"%d" % n if n % 7 else b"x") for n in range(50)]
    pipeline = indexed(save(tmp_path / "data/a.tar", tar(members)), on_error="skip")
    kept = sorted(row["cls"] for row in pipeline.shuffle().rows())
    assert kept == [n for n in range(50) if n % 7]


PIECES = {
    "csv": [b"a,b\n", b'"x\ny",2\r\n', b"x,1\n", b"y,3\n", b'"', b'5",6\n', b",", b"\n", b"\xff"],
    "jsonl": [b'{"a": 1}\n', b'{"a": 2.5}\r\n', b'{"b": "x"}\n', b"\n", b"{", b"3\n", b"\xff"],
    "json": [b'{\n "a": 1\n}\n', b'{"a": "}"}', b'{"a": [2]}\n', b"\n", b"{]", b"3", b"[1]"],
    "txt": [b"a\n", b"bc\r\n", b"\n", b"\r", b"\xef\xbb\xbf", b"\xff", b" "],
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(goes on after its closing quote|header recurs)")
@pytest.mark.parametrize("extension", [*PIECES, "csv.gz"])
def test_entering_dirty_text_anywhere_changes_no_row(extension, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "_LEAST_SPACING", 8)
    pieces, compared = PIECES[extension.removesuffix(".gz")], 0
    for seed in range(SEEDS):
        drawn = random.Random(seed).choices(pieces, [4, 4, 4, *[1] * (len(pieces) - 3)], k=40)
        path = save(tmp_path / f"{seed}/a.{extension}", pieces[0] * 4 + b"".join(drawn))
        try:
            expected = rows(fl.read(path, on_error="skip"))
        except fl.DataError:
            continue
        assert sorted(rows(indexed(path, on_error="skip").shuffle(4))) == sorted(expected), seed
        compared += 1
    assert compared >= SEEDS / 2


def test_a_bad_record_is_refused_by_line_before_any_batch(tmp_path):
    data = spoiled(tmp_path, "jsonl")
    with pytest.raises(fl.DataError, match=r"a\.jsonl, line 1:.*on_error"):
        indexed(data)
    assert not (tmp_path / "data.index").exists()
    indexed(data, on_error="skip")
    with pytest.raises(fl.DataError, match=r"a\.jsonl, line 1:.*on_error"):
        indexed(data)
    with pytest.raises(fl.DataError, match="max_errors=3"):
        indexed(data, on_error="skip", max_errors=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "gzip", "tar", "parquet"])
def test_lanes_divide_the_rows_and_resume_on_other_ranks(kind, tmp_path):
    data = write(kind, tmp_path)
    pipeline = indexed(data).shuffle(4).repeat()
    whole, _ = job(pipeline, 4, 4, 1, 26)
    assert set(joined(whole)) == set(rows(fl.read(data)))
    begun, states = job(pipeline, 4, 2, 2, 9)
    assert begun + job(pipeline, 4, 1, 4, 17, states)[0] == whole


@pytest.mark.parametrize("kind", ["tar", "gzip", "parquet"])
def test_a_cache_holds_the_rows_and_follows_the_index(kind, tmp_path):
    data = write(kind, tmp_path)
    expected = list(fl.read(data).rows())
    for _ in range(2):
        assert list(indexed(data).cache(tmp_path / "cache").rows()) == expected
    assert len(list((tmp_path / "cache").glob("_cache-*"))) == 1


def test_a_cache_is_not_found_for_other_content_of_the_same_size(tmp_path):
    for word in ("old", "new"):
        shutil.rmtree(tmp_path / "place", ignore_errors=True)
        pipeline = indexed(save(tmp_path / "place/a.txt", word))
        assert list(pipeline.cache(tmp_path / "cache").rows()) == [{"text": word}]


@pytest.mark.slow
def test_indexed_sources_are_mixed_and_shuffled_together(tmp_path):
    parts = [indexed(write(kind, tmp_path / kind, [9, 3])) for kind in ("gzip", "parquet")]
    check_contract(fl.sample(parts, [3, 1], until="once").shuffle(6), resumes=2)


def test_write_parquet_writes_each_row(tmp_path):
    indexed(write("csv", tmp_path)).shuffle().write_parquet(tmp_path / "out")
    assert sorted(ids(fl.read(tmp_path / "out"))) == list(range(52))


def test_a_large_arrow_batch_is_shuffled_in_parts(tmp_path):
    one_batch(tmp_path / "data/a.arrow", 40_000)
    order = [n for b in fl.Loader(indexed(tmp_path / "data").shuffle(8000), 1000) for n in b["id"]]
    assert sorted(order) == list(range(40_000))
    # Sixteen slots that each read on from one place would reach about 30 of these stretches.
    assert len({n // 400 for n in order[:8000]}) > 35


@pytest.mark.slow
def test_a_default_window_draws_on_a_thousand_places_of_tar(tmp_path, monkeypatch):
    """All is 32 times smaller than usual: the default window, and the gaps between entry points."""
    monkeypatch.setattr(build, "_USUAL_SPACING", build._USUAL_SPACING // 32)
    content = tar([(f"{n}.bin", bytes(4600)) for n in range(5000)], tarfile.GNU_FORMAT)
    pipeline = indexed(save(tmp_path / "data/a.tar", content)).shuffle()
    scaled = by_bytes(pipeline, window_bytes=ORDER_2.window_bytes // 32)
    (window,) = shuffle_qualities(scaled._op)
    first = {int(row["__key__"]) for row in scaled.take(window.windows.rows).rows(workers=0)}
    assert len(first) < 2000
    assert sum(n - 1 not in first for n in first) >= 1000
