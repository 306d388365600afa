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


class Delta:
    name, first = "delta", 0

    def write(self, path, table, mode="append", group_rows=7):
        import deltalake

        groups = deltalake.WriterProperties(max_row_group_size=group_rows)
        deltalake.write_deltalake(path, table, mode=mode, writer_properties=groups)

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
    with pytest.raises(fl.DataError, match=str(tmp_path)):
        fl.read(tmp_path, format=kind.name)


CHANGES = st.tuples(st.sampled_from(["append", "overwrite", "delete"]), st.integers(1, 12))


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
        assert (list(batch["file"]), batch["select"].tolist()) == ([b"one", b"two"], [1, 2])
