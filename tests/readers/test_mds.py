import gzip
import json
import pickle
import shutil

import numpy as np
import pytest
from contract import check_batches, check_contract, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from mds_files import CODECS, MOSAIC, every_encoding, simple, write

import feedline as fl

COMPRESSED = [codec.partition(":")[0] for codec in CODECS]


def read(folder, **options):
    return fl.read(folder, format="mds", **options)


def ids(pipeline):
    return [row["id"] for row in pipeline.rows()]


def copied(name, tmp_path):
    return shutil.copytree(MOSAIC / name, tmp_path / "data")


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index["shards"][0])
    (folder / "index.json").write_text(json.dumps(index))


def test_the_tests_writer_gives_the_bytes_of_mosaics(tmp_path):
    counts = [s["samples"] for s in json.loads((MOSAIC / "plain/index.json").read_text())["shards"]]
    write(
        tmp_path,
        [[*map(simple, n.tolist())] for n in np.split(np.arange(30), np.cumsum(counts)[:-1])],
    )
    files = [{p.name: p.read_bytes() for p in f.iterdir()} for f in (tmp_path, MOSAIC / "plain")]
    assert files[0] == files[1]


def test_every_encoding_gives_the_value_that_was_written():
    for n, row in enumerate(read(MOSAIC / "encodings").rows()):
        written = every_encoding(n)
        assert pickle.loads(row.pop("pkl")) == written.pop("pkl")
        for name, format in (("jpeg", b"\xff\xd8"), ("png", b"\x89PNG")):
            files = [row.pop(name), *row.pop(f"list[{name}]")]
            assert len(files) == 1 + n
            assert all(file.startswith(format) for file in files)
            del written[name], written[f"list[{name}]"]
        written = {k: v.item() if isinstance(v, np.generic) else v for k, v in written.items()}
        assert plain(dict(sorted(row.items()))) == plain(dict(sorted(written.items())))
    assert n == 2


def test_numbers_keep_their_types_and_images_can_be_decoded():
    images = read(MOSAIC / "encodings").decode_image("png").decode_image("pil", into="pixels")
    (batch,) = fl.Loader(images, 3)
    assert [batch[name].dtype.name for name in ("uint8", "float16", "int")] == [
        "uint8",
        "float16",
        "int64",
    ]
    assert batch["ndarray:float32:2,3"].shape == (3, 2, 3)
    first = next(images.rows())
    assert np.array_equal(first["png"], every_encoding(0)["png"])
    assert np.array_equal(first["pixels"], first["png"])


@pytest.mark.parametrize("name", COMPRESSED)
def test_every_compression_is_read(name):
    assert list(map(plain, read(MOSAIC / name).rows())) == [plain(simple(n)) for n in range(20)]
    assert sorted(ids(read(MOSAIC / name).shuffle())) == list(range(20))


@pytest.mark.parametrize(
    ("name", "options"), [("plain", {}), ("zstd", {}), ("plain", {"on_error": "skip"})]
)
def test_it_keeps_the_promises(name, options):
    rows = read(MOSAIC / name, **options)
    expected = list(map(simple, range(30 if name == "plain" else 20)))
    check_contract(rows.shuffle(), expected, resumes=4)
    check_batches(rows, 4)


def test_it_is_counted_without_reading_its_shards(tmp_path, server, in_bucket):
    write(tmp_path / "data", [[*map(simple, range(n * 100, n * 100 + 100))] for n in range(40)])
    rows = fl.read(**in_bucket, format="mds")
    touched = {each.path for each in server.requests() if each.path.endswith(".mds")}
    assert len(touched) == 4  # The sample.
    assert len(fl.Loader(rows, 10)) == 400
    assert not server.requests()
    assert ids(rows.shuffle()) == ids(read(tmp_path / "data").shuffle())


def test_ranks_divide_the_reading(tmp_path, server, in_bucket):
    long = [
        [simple(n) | {"text": "x" * 4000} for n in range(k, k + 500)] for k in (0, 500, 1000, 1500)
    ]
    write(tmp_path / "data", long)
    rows, seen = fl.read(**in_bucket, format="mds").shuffle(), []
    for rank in range(4):
        server.requests()
        with fl.Loader(rows, 50, rank=rank, world_size=4) as loader:
            seen += [n for batch in loader for n in batch["id"].tolist()]
        assert sum(each.size for each in server.requests()) < 0.4 * 2000 * 4000
    assert sorted(seen) == list(range(2000))


@pytest.mark.slow
def test_the_fragments_of_a_large_shard_are_fetched_together(tmp_path, server, in_bucket):
    write(tmp_path / "data", [[simple(n) | {"text": "x" * 4000} for n in range(3000)]])
    rows = fl.read(**in_bucket, format="mds").shuffle()
    server.set(latency=0.02)
    with fl.Loader(rows, 3000, memory="100MB") as loader:
        next(iter(loader))
    assert max(each.waiting for each in server.requests()) > 8


def test_it_is_read_from_a_web_server_that_lists_nothing(tmp_path, server):
    copied("gz", tmp_path)
    assert ids(read(f"{server.url}/{tmp_path.name}/data")) == list(range(20))


def test_the_indexes_of_parallel_writers_are_joined_but_never_twice(tmp_path):
    for n in range(2):
        write(tmp_path / f"part/{n}", [[simple(n)]])
    assert ids(read(tmp_path)) == [0, 1]
    shards = []
    for n in range(2):
        (shard,) = json.loads((tmp_path / f"part/{n}/index.json").read_text())["shards"]
        shard["raw_data"]["basename"] = f"{n}/shard.00000.mds"
        shards.append(shard)
    (tmp_path / "part/index.json").write_text(json.dumps({"version": 2, "shards": shards}))
    assert ids(read(tmp_path)) == ids(read(tmp_path / "part")) == [0, 1]


def test_splits_are_subfolders_and_never_join_silently(tmp_path):
    write(tmp_path / "train", [[simple(0)]])
    write(tmp_path / "val", [[simple(1)]])
    assert ids(read(tmp_path, split="val")) == [1]
    with pytest.warns(fl.FeedlineWarning, match="splits 'train', 'validation'"):
        read(tmp_path)


def test_a_shard_that_was_kept_only_inflated_gives_the_same_stream(tmp_path):
    folder = copied("gz", tmp_path)
    before = ids(read(folder).shuffle())
    zipped = folder / "shard.00000.mds.gz"
    zipped.with_suffix("").write_bytes(gzip.decompress(zipped.read_bytes()))
    zipped.unlink()
    assert ids(read(folder).shuffle()) == before


def test_no_samples_are_no_rows(tmp_path):
    assert ids(read(write(tmp_path, []))) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(samples=2**31), "samples do not fit"),
        (lambda s: s.update(samples=s["samples"] - 1), r"shard.00000.mds: it has 13 samples"),
        (lambda s: s.update(samples=0), "shard.00000.mds: it has 13 samples"),
        (lambda s: s.update(samples=-1), "number of samples is -1"),
        (lambda s: s.update(format="csv"), "its shards are 'csv'"),
        (lambda s: s.update(compression="lz9"), "compression 'lz9'"),
        (lambda s: s.update(column_sizes=[4, None, 6]), "column 'id' is int, but has the size 4"),
        (lambda s: s.update(column_encodings=["int", "wav", "int"]), "unknown encoding 'wav'"),
        (lambda s: s.pop("raw_data"), "index.json is no index .* lacks 'raw_data'"),
        (lambda s: s["raw_data"].update(bytes=580), "shard.00000.mds has 579 bytes"),
        (lambda s: s["raw_data"].update(basename="../a.mds"), "lies outside"),
        (lambda s: s["raw_data"].update(basename="gone.mds"), "gone.mds does not exist"),
    ],
)
def test_an_index_that_does_not_fit_its_shards_is_refused_at_once(tmp_path, change, message):
    edit_index(folder := copied("plain", tmp_path), change)
    with pytest.raises(fl.FeedlineError, match=message):
        read(folder)


def test_a_checksum_is_checked(tmp_path):
    file = copied("gz", tmp_path) / "shard.00001.mds.gz"
    file.write_bytes(file.read_bytes()[:-8] + b"\0\0\0\0" + file.read_bytes()[-4:])
    with pytest.raises(fl.DataError, match=r"shard.00001.mds: .*check"):
        ids(read(file.parent))


def test_a_damaged_sample_is_named_or_skipped(tmp_path):
    rows = [simple(n) | {"text": "broken" if n == 77 else "fine"} for n in range(90)]
    file = write(tmp_path, [rows]) / "shard.00000.mds"
    file.write_bytes(file.read_bytes().replace(b"broken", b"br\xffken"))
    with pytest.raises(fl.DataError, match="mds, row 77: column 'text' cannot be decoded"):
        ids(read(tmp_path))
    good = [n for n in range(90) if n != 77]
    skipping = read(tmp_path, on_error="skip")
    assert ids(skipping) == ids(skipping.select("id")) == good
    with fl.Loader(skipping, 100) as loader:
        list(loader)
        assert "row 77" in str(loader.stats().errors)


@pytest.mark.slow
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.text(max_size=20), max_size=12), max_size=5), st.integers(0, 60))
def test_any_shards_read_back_from_any_row(tmp_path_factory, texts, skipped):
    numbers = iter(range(100))
    shards = [[simple(next(numbers)) | {"text": text} for text in each] for each in texts]
    rows = read(write(tmp_path_factory.mktemp("mds"), shards))
    expected = [plain(row) for shard in shards for row in shard]
    assert list(map(plain, rows.skip(skipped).rows())) == expected[skipped:]
    assert sorted(map(plain, rows.shuffle().rows())) == sorted(expected)
