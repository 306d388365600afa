"""What Delta Lake and Lance have in common. Each table is written by its own library."""

import pickle
from datetime import timedelta
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from contract import check_contract, job, joined, loader, plain
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline import ext
from feedline.pipeline import op_of


class Delta:
    name, first = "delta", 0

    def write(self, path, table, mode="append", group_rows=7):
        import deltalake

        groups = deltalake.WriterProperties(max_row_group_size=group_rows)
        columns = "overwrite" if mode == "overwrite" else None
        deltalake.write_deltalake(
            path, table, mode=mode, schema_mode=columns, writer_properties=groups
        )

    def open(self, path):
        import deltalake

        return deltalake.DeltaTable(path)

    def rows(self, path):
        return pa.table(self.open(path).scan()).to_pylist()

    def forget_old_versions(self, path):
        self.open(path).vacuum(0, dry_run=False, enforce_retention_duration=False)


class Lance:
    name, first = "lance", 1

    def write(self, path, table, mode="append", group_rows=None):
        import lance

        lance.write_dataset(table, path, mode=mode if path.exists() else "create")

    def open(self, path):
        import lance

        return lance.dataset(path)

    def rows(self, path):
        return self.open(path).to_table().to_pylist()

    def forget_old_versions(self, path):
        self.open(path).cleanup_old_versions(timedelta(0), delete_unverified=True)


@pytest.fixture(params=[Delta(), Lance()], ids=lambda kind: kind.name, scope="module")
def kind(request):
    return request.param


def numbers(start, stop):
    ids = range(start, stop)
    return pa.table({"id": ids, "text": [None if n % 5 == 0 else f"row {n}" for n in ids]})


@pytest.fixture
def path(kind, tmp_path):
    """Two writes and a delete."""
    kind.write(path := tmp_path / "data", numbers(0, 20))
    kind.write(path, numbers(20, 40))
    kind.open(path).delete("id % 6 = 1")
    return path


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}], ids=["counted", "streamed"])
def test_it_gives_the_current_rows_and_keeps_the_promises(kind, path, options):
    rows = fl.read(path, format=kind.name, **options)
    assert len(kind.rows(path)) == 33
    check_contract(rows.shuffle(), kind.rows(path), resumes=3)


def test_it_is_counted_and_takes_columns_types_and_a_revision(kind, path):
    assert len(fl.Loader(fl.read(path, format=kind.name), 1)) == 33
    first = fl.read(
        path, format=kind.name, revision=kind.first, columns=["id"], types={"id": "float32"}
    )
    assert next(iter(fl.Loader(first, 50)))["id"].tolist() == list(map(float, range(20)))
    with pytest.raises(fl.ArgumentError, match=r"no column 'txt'.*Did you mean 'text'"):
        fl.read(path, format=kind.name, columns=["txt"])
    with pytest.raises(fl.DataError, match=str(path)):
        fl.read(path, format=kind.name, revision=99)


def test_a_resume_survives_later_writes(kind, path):
    def mix():
        table = fl.read(path, format=kind.name).shuffle()
        return fl.concat({"a/b": table, "other": fl.source([{"id": -1}])})

    unbroken = loader(mix(), 1)
    epochs = [joined(unbroken), joined(unbroken)]
    first = loader(mix(), 1)
    list(islice(first, 10))
    kind.open(path).delete("id < 10")
    kind.write(path, numbers(100, 130), "overwrite")

    resumed = fl.Loader(mix(), 1, collate=list)
    assert len(resumed) == 31
    resumed.load_state_dict(first.state_dict())
    assert len(resumed) == 34
    assert resumed.state_dict() == first.state_dict()
    resumed = pickle.loads(pickle.dumps(resumed))
    again = [[plain(row) for (row,) in resumed] for _ in range(2)]
    assert again == [epochs[0][10:], epochs[1]]


def test_a_resume_fits_its_steps_to_the_columns_that_the_table_had(kind, tmp_path):
    def batches():
        rows = fl.read(path, format=kind.name).drop("text").map_batches(lambda batch: batch)
        return fl.Loader(rows, 2)

    old = numbers(0, 6).append_column("gone", pa.array(range(6)))
    kind.write(path := tmp_path / "data", old)
    state, expected = batches().state_dict(), repr(list(batches()))
    kind.write(path, pa.table({"new": [1, 2], "id": [1, None], "text": ["a", "b"]}), "overwrite")
    resumed = batches()
    resumed.load_state_dict(state)
    assert repr(list(resumed)) == expected


def test_a_resume_finds_the_files_that_rows_name(kind, tmp_path):
    class Text(ext.Decoder):
        name, version = "text", 1

        def decode(self, data, rng):
            return data.decode()

    def notes():
        return fl.Loader(fl.read(path, format=kind.name).decode("file", Text()), 1)

    kind.write(path := tmp_path / "data", pa.table({"file": ["note"]}))
    (path / "note").write_text("hello")
    state = notes().state_dict()
    kind.write(path, pa.table({"file": ["other"]}))
    resumed = notes()
    resumed.load_state_dict(state)
    assert list(resumed) == [{"file": ["hello"]}]


def test_two_revisions_in_one_pipeline_keep_their_own_origins(kind, tmp_path):
    kind.write(path := tmp_path / "data", numbers(1, 2))
    kind.write(path, numbers(2, 3), "overwrite")
    both = fl.concat([fl.read(path, format=kind.name, revision=kind.first + n) for n in (0, 1)])
    assert len({each.file for (each,) in fl.Loader(both, 2).origin(0)}) == 2


def test_a_place_that_the_library_would_reach_by_itself_is_refused(kind, path, server):
    with pytest.raises(fl.ArgumentError, match="read from a disk, S3"):
        fl.read(f"{server.url}/{path.parent.name}/data", format=kind.name)
    assert not server.requests()


def test_values_that_repeat_come_in_batches_of_bounded_length(kind, tmp_path):
    kind.write(path := tmp_path / "data", pa.table({"n": np.zeros(20000)}), group_rows=20000)
    assert max(batch_lengths(fl.read(path, format=kind.name))) <= 8192


def test_lance_reads_large_blobs_a_few_at_a_time(tmp_path):
    lance = pytest.importorskip("lance", "15", reason="older ones cannot give these blobs as bytes")
    blobs = lance.blob_array([None, *[bytes(1 << 20)] * 9])
    table = pa.table([blobs], schema=pa.schema([lance.blob_field("video")]))
    lance.write_dataset(table, tmp_path, data_storage_version="2.2")
    assert batch_lengths(fl.read(tmp_path, format="lance")) == [2] * 5


def batch_lengths(pipeline):
    source = op_of(pipeline, "test").source
    reader, (shard,) = source.extension, source.shards
    return list(map(len, reader.read(shard, 0, shard.rows, reader.columns)))


def test_lanes_resume_at_their_revision_too(kind, path):
    def endless():
        return fl.read(path, format=kind.name).shuffle().repeat()

    whole, _ = job(endless(), 2, 2, 2, 12)
    _, states = job(endless(), 2, 2, 2, 5)
    kind.write(path, numbers(100, 130))
    assert job(endless(), 2, 1, 4, 7, states)[0] == whole[5:]


def test_a_state_is_refused_if_its_revision_is_gone_or_another_is_asked_for(kind, path):
    state = fl.Loader(fl.read(path, format=kind.name), 1).state_dict()
    with pytest.raises(fl.StateError, match=f"revision {kind.first + 2},.*revision {kind.first},"):
        fl.Loader(fl.read(path, format=kind.name, revision=kind.first), 1).load_state_dict(state)
    kind.write(path, numbers(100, 130), "overwrite")
    kind.forget_old_versions(path)
    with pytest.raises(fl.StateError, match=f"saved at revision {kind.first + 2}, which cannot"):
        fl.Loader(fl.read(path, format=kind.name), 1).load_state_dict(state)


def test_a_cache_is_that_of_its_revision(kind, path, tmp_path):
    def cached():
        return len(list(fl.read(path, format=kind.name).cache(tmp_path / "cache").rows()))

    assert (cached(), cached()) == (33, 33)
    assert len(list((tmp_path / "cache").glob("_cache-*"))) == 1
    kind.write(path, numbers(100, 102))
    assert cached() == 35


@pytest.mark.slow
def test_ranks_divide_the_reading_of_a_bucket(kind, tmp_path, server, in_bucket):
    noise = np.random.default_rng(0).bytes
    table = pa.table({"id": range(2000), "noise": [noise(4000) for _ in range(2000)]})
    kind.write(tmp_path / "data", table, group_rows=50)
    rows, seen = fl.read(**in_bucket, format=kind.name).shuffle(), []
    for rank in range(4):
        server.requests()
        with fl.Loader(rows, 50, rank=rank, world_size=4) as each:
            seen.append([n for batch in each for n in batch["id"].tolist()])
        assert sum(each.size for each in server.requests()) < 0.4 * 2000 * 4000
    assert sorted(joined(seen)) == list(range(2000))
    local = fl.read(tmp_path / "data", format=kind.name).shuffle()
    assert fl.Loader(local, 50, rank=0, world_size=4).peek()["id"].tolist() == seen[0][:50]


@pytest.mark.parametrize("damage", ["cut", "zeroed", "gone"])
def test_a_damaged_file_is_refused_by_name(kind, tmp_path, damage):
    kind.write(path := tmp_path / "data", numbers(0, 20))
    (file,) = [*path.glob("*.parquet"), *path.glob("data/*.lance")]
    if damage == "gone":
        file.unlink()
    else:
        data = file.read_bytes()
        file.write_bytes(data[:-30] if damage == "cut" else bytes(len(data)))
    with pytest.raises(fl.DataError, match=file.name):
        fl.read(path, format=kind.name)


def test_a_folder_that_is_no_table_is_refused(kind, tmp_path):
    with pytest.raises(fl.DataError, match=f"{tmp_path}.*(no Lance table|TableNotFound)"):
        fl.read(tmp_path, format=kind.name)


CHANGES = st.tuples(st.sampled_from(["append", "overwrite", "delete"]), st.integers(1, 12))


@pytest.mark.slow
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.lists(CHANGES, max_size=4), st.integers(0, 20))
def test_any_history_reads_as_the_library_reads_it(kind, tmp_path_factory, changes, skipped):
    kind.write(path := tmp_path_factory.mktemp("table") / "data", numbers(0, 15))
    for step, (change, n) in enumerate(changes, 1):
        if change == "delete":
            kind.open(path).delete(f"id % {n} = 0")
        else:
            kind.write(path, numbers(100 * step, 100 * step + n), change)
    rows = fl.read(path, format=kind.name)
    assert by_id(rows.rows()) == by_id(rows.shuffle().rows()) == by_id(kind.rows(path))
    assert list(rows.skip(skipped).rows()) == list(rows.rows())[skipped:]


def test_lance_gives_vectors_as_a_matrix_blobs_as_bytes_and_any_name(tmp_path):
    import lance

    blob = pa.field("file", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
    schema = pa.schema([("a b", pa.list_(pa.float32(), 2)), blob, ("select", pa.int8())])
    table = pa.table([[[1, 2], [3, 4]], [b"one", b"two"], [1, 2]], schema=schema)
    lance.write_dataset(table, tmp_path / "t.lance", data_storage_version="2.1").tags.create("v", 1)
    for options in ({}, {"format": "lance", "revision": "v"}):
        (batch,) = fl.Loader(fl.read(tmp_path / "t.lance", **options), 2)
        assert batch["a b"].tolist() == [[1, 2], [3, 4]]
        plain_names = fl.read(tmp_path / "t.lance", columns=["select", "file"], **options)
        assert next(plain_names.rows()) == {"select": 1, "file": b"one"}
        assert (list(batch["file"]), batch["select"].tolist()) == ([b"one", b"two"], [1, 2])
