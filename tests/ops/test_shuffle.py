"""The shuffle of large data, on data that is small only because the order's constants are."""

import gzip
import json
import re
import tarfile
from collections import Counter
from io import BytesIO
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from contract import check_contract
from data import by_bytes, documents, ids, numbers, stored, untidy

import feedline as fl
from feedline.order.shards import Division
from feedline.order.slots import by_slot, stratified
from feedline.order.spec import ORDER_2

FILES = ("jsonl", "gzip", "parquet")


def mixed_files(rows, folder):
    """Plain and compressed files, an empty one, and a JSON array, which cannot be entered."""
    stored("jsonl", rows[:30], folder, (1, 0, 9, 5))
    lines = "".join(json.dumps(row) + "\n" for row in rows[30:45])
    (folder / "1a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (folder / "2a.json").write_text(json.dumps(rows[45:]))
    return fl.read(folder)


@pytest.mark.parametrize("window", [7, "2KB"])
@pytest.mark.parametrize(
    "kind",
    [
        "parquet",
        pytest.param("jsonl", marks=pytest.mark.slow),
        pytest.param("gzip", marks=pytest.mark.slow),
        pytest.param("mixed", marks=pytest.mark.slow),
    ],
)
def test_the_contract_holds(kind, window, tmp_path):
    rows = untidy(50)
    source = mixed_files(rows, tmp_path) if kind == "mixed" else stored(kind, rows, tmp_path)
    pipeline = by_bytes(source.shuffle(window), window_bytes=900, disk_part_bytes=900)
    check_contract(pipeline, list(source.rows()), resumes=4)


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [("parquet", "dicts"), ("gzip", "parquet")])
def test_the_contract_holds_for_a_shuffled_concat(kinds, tmp_path):
    first, second = (
        stored(kind, documents(count, 100 * n), tmp_path / kind)
        for n, (kind, count) in enumerate(zip(kinds, (30, 11), strict=True))
    )
    joined = fl.concat([first, numbers(0), second])
    check_contract(by_bytes(joined.shuffle(6)), list(joined.rows()), resumes=6)


def test_a_window_on_disk_keeps_pending_steps_packed_rows_and_groups(tmp_path):
    tokens = stored("gzip", documents(40), tmp_path).tokenize("bytes")
    for pipeline in (tokens.pack(8), tokens.batch_by_length("input_ids", max_total=30)):
        on_disk = by_bytes(pipeline.shuffle("0.3KB"), window_bytes=200, disk_part_bytes=200)
        found, expected = ([repr(r) for r in each.rows()] for each in (on_disk, pipeline))
        assert found != expected
        assert sorted(found) == sorted(expected)


def sorted_classes(kind, folder, files=4, rows=40_000, classes=200):
    labels = np.arange(rows) * classes // rows
    for number, part in enumerate(np.array_split(labels, files)):
        lines = "".join(f'{{"label": {label:3}}}\n' for label in part).encode()
        if kind == "parquet":
            table = pa.table({"label": part})
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=50)
        elif kind == "gzip":
            (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines, 0))
        else:
            (folder / f"{number}.jsonl").write_bytes(lines)
    return fl.read(folder)


def variety(pipeline, steps):
    """In each batch, as a share of the 55 out of 200 classes that 64 random rows have."""
    return [len(set(batch["label"])) / 55 for batch in islice(fl.Loader(pipeline, 64), steps)]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_sorted_data_is_mixed_from_the_first_batch(kind, tmp_path):
    source = sorted_classes(kind, tmp_path)
    found = variety(by_bytes(source.shuffle(5000), strata=128, window_fragments=128), 100)
    assert min(found) > 0.8
    assert np.mean(found) > 0.9


def test_a_window_on_disk_that_holds_the_data_shuffles_it_whole(tmp_path):
    source = sorted_classes("gzip", tmp_path, files=1)
    (spill := tmp_path / "spill").mkdir()
    small = {"window_bytes": 100_000, "disk_part_bytes": 100_000, "disk_read_bytes": 1}
    assert np.mean(variety(by_bytes(source.shuffle(), **small), 20)) < 0.2
    whole = by_bytes(source.shuffle("3MB", spill=spill), **small)
    assert "shuffle, whole" in whole.explain()
    with fl.Loader(whole, 64) as loader:
        labels = [batch["label"] for batch in loader]
        assert loader.stats().work["spill"].rows == 40_000
    assert np.mean([len(set(each)) for each in labels]) > 0.97 * 55
    assert abs(np.corrcoef(np.concatenate(labels), np.arange(40_000))[0, 1]) < 0.02
    assert not list(spill.iterdir())


@pytest.mark.parametrize(
    "arguments", [{"window": "20"}, {"window": "0GB"}, {"spill": "/none/such"}]
)
def test_a_bad_window_or_folder_is_refused(arguments):
    with pytest.raises(fl.ArgumentError, match=r'such as "20GB"|a local folder that exists'):
        numbers(5).shuffle(**arguments)


def test_a_shuffled_concat_is_mixed_throughout(tmp_path):
    large = stored("jsonl", documents(3000), tmp_path / "large")
    small = stored("parquet", documents(1000, 5000), tmp_path / "small")
    order = np.array(ids(fl.concat([large, small]).shuffle(100)))
    shares = (order.reshape(10, -1) >= 5000).mean(axis=1)
    assert np.abs(shares - 0.25).max() < 0.05


def test_one_large_row_group_is_mixed_from_the_first_batch(tmp_path):
    pq.write_table(pa.table({"id": np.arange(1_000_000)}), tmp_path / "a.parquet")
    first = next(iter(fl.Loader(fl.read(tmp_path).shuffle(), 256)))["id"]
    assert len(set(first // 100_000)) == 10


def test_the_window_is_sized_by_the_columns_read(tmp_path):
    images = [np.random.default_rng(n).bytes(100_000) for n in range(20)]
    pq.write_table(pa.table({"id": range(20), "image": images}), tmp_path / "0.parquet")
    for number in range(1, 150):
        (tmp_path / f"{number}.parquet").hardlink_to(tmp_path / "0.parquet")
    assert "in windows of 2,6" in fl.read(tmp_path).shuffle().explain()
    for narrow in (fl.read(tmp_path, columns=["id"]), fl.read(tmp_path).select("id")):
        assert "shuffle, whole" in narrow.shuffle().explain()


@pytest.mark.slow
def test_each_rank_gets_its_share_of_each_source(tmp_path):
    table = stored("parquet", documents(900), tmp_path / "table").shuffle(200)
    lines = stored("jsonl", documents(300, 5000), tmp_path / "lines").shuffle(200)
    mix = by_bytes(fl.sample([table, lines], [0.75, 0.25]), round_rows=1024)
    for rank in range(4):
        own = np.hstack([batch["id"] for batch in fl.Loader(mix, 20, rank=rank, world_size=4)])
        assert abs((own >= 5000).mean() - 0.25) < 0.04


@pytest.mark.parametrize(("world_size", "most"), [(8, 1.2), (7, 1.6), (64, 2.2)])
def test_a_rank_reads_its_own_row_groups(world_size, most, tmp_path):
    pipeline = by_bytes(sorted_classes("parquet", tmp_path).shuffle(20_000), strata=1024)
    with fl.Loader(pipeline, 16, rank=world_size // 2, world_size=world_size) as loader:
        own = sum(len(batch["label"]) for batch in loader)
        assert own <= loader.stats().work["read"].rows <= most * own


def test_a_shuffle_after_pack_spreads_a_long_document():
    rows = [{"input_ids": np.full(200_000 if n == 0 else 500, n)} for n in range(8000)]
    packed = fl.source(rows).shuffle().pack(2048).shuffle()
    most = max((batch["input_ids"][:, 0] == 0).mean() for batch in fl.Loader(packed, 64))
    assert most < 0.25


def test_explain_says_how_much_a_window_holds_and_from_where(tmp_path):
    source = sorted_classes("jsonl", tmp_path)
    text = by_bytes(source.shuffle(4000), window_fragments=200).explain()
    assert "shuffle, in windows of 4,000 rows: 10% of the data, from 200 places" in text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "txt", "csv", "arrow"])
def test_a_default_window_draws_on_a_thousand_places(kind, tmp_path):
    """The order's constants are the real ones. The data is 2 GB of links to one file."""
    first, texts = tmp_path / f"0.{kind}", ["x" * 1000] * 32_000
    if kind == "arrow":
        feather.write_feather(pa.table({"text": texts}), first, "uncompressed")
    else:
        lines = [json.dumps({"text": text}) for text in texts] if kind == "jsonl" else texts
        first.write_text("\n".join(["text", *lines] if kind == "csv" else lines))
    for number in range(1, 64):
        (tmp_path / f"{number}.{kind}").hardlink_to(first)
    source = fl.read(tmp_path, multiline=False) if kind == "csv" else fl.read(tmp_path)
    places = re.search(r"from ([\d,]+) places", source.shuffle().explain())[1]
    assert int(places.replace(",", "")) >= 1000


def test_a_weak_shuffle_warns_once_and_names_a_remedy(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress((b"x" * 999 + b"\n") * 15_000, 0))
    source = fl.read(tmp_path)
    for weak, remedy in (
        (source.shuffle(500), r'from 1 place\. .*shuffle\("66MB"\), or decompress'),
        (source.skip(1).shuffle(500), r"or shuffle before skip\(1\) too"),
    ):
        with pytest.warns(fl.FeedlineWarning, match=remedy) as caught:
            list(fl.Loader(weak, 5000))
        assert len(caught) == 1
    for good in (source.shuffle(), source.shuffle(500).shuffle("66MB")):
        assert len(list(fl.Loader(good, 5000))) == 3


def test_many_tar_shards_are_read_at_once(tmp_path):
    for shard in range(40):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for number in range(20):
                (member := tarfile.TarInfo(f"{number}.cls")).size = 2
                tar.addfile(member, BytesIO(b"%2d" % shard))
    first = next(iter(fl.Loader(by_bytes(fl.read(tmp_path).shuffle(80)), 80)))
    assert Counter(first["cls"].tolist()) == dict.fromkeys(range(40), 2)


@pytest.mark.parametrize("size", [1, 2, 5, 1000, 1024, 5001])
def test_strata_give_a_permutation_whose_runs_are_spread_evenly(size):
    places, slots = stratified(size, size, ORDER_2)
    assert sorted(places) == list(range(size))
    assert (np.diff(slots[np.argsort(places)].astype(int)) >= 0).all()
    eighths = np.sort(slots[: size // 8 * 8].reshape(-1, 8) // 8192, axis=1)
    assert (eighths == np.arange(8)).all()


def test_rows_without_a_slot_are_spread_among_the_others():
    slots = np.array([[0, 0, 9, 7, 5, 3], [4, 3, 2, 1, 6, 5]], np.uint16)
    assert by_slot(slots).tolist() == [[5, 4, 0, 3, 2, 1], [3, 2, 1, 0, 5, 4]]


@pytest.mark.parametrize("seed", range(40))
def test_shards_hold_each_byte_once_and_about_equally_many(seed):
    draw = np.random.default_rng(seed)
    sizes = (draw.lognormal(8, draw.uniform(0, 3), draw.integers(1, 300))).astype(np.int64)
    run, shards = int(draw.choice([0, 1, 10**6])), int(draw.integers(2, 70))
    division, covered = Division.of(seed, sizes, run, shards, ORDER_2), [[] for _ in sizes]
    for shard in range(shards):
        files, parts, (low, high) = division.shard(shard)
        nbytes = run * (high - low)
        for file in files.tolist():
            covered[file].append(part := parts.get(file, (0, 1)))
            nbytes += sizes[file] * (part[1] - part[0])
        assert nbytes <= 1.11 * (sizes.sum() + run) / shards
    for size, parts in zip(sizes, covered, strict=True):
        edges = [0, *(edge for part in sorted(parts) for edge in part), int(size > 0)]
        assert edges[::2] == edges[1::2]
    assert division.run_edges[[0, -1]].tolist() == [0, int(run > 0)]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [120_000, 130_000])
def test_long_windows_of_a_wide_table_are_the_same_when_workers_draw_them_ahead(tmp_path, rows):
    table = pa.table({f"x{n}": np.arange(rows, dtype=np.int32) + n for n in range(9)})
    pq.write_table(table, tmp_path / "wide.parquet", row_group_size=7000)
    pipeline = by_bytes(fl.read(tmp_path).shuffle(40_000))
    alone, ahead = (list(fl.Loader(pipeline, 5000, workers=workers)) for workers in (0, 2))
    np.testing.assert_equal(ahead, alone)
    assert sorted(np.concatenate([batch["x0"] for batch in ahead])) == list(range(rows))
    assert all((batch["x8"] == batch["x0"] + 8).all() for batch in ahead)
