"""A file on disk that changes under a pipeline."""

import gzip
import io
import os
import pickle
import platform
import random
import shutil
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import joined
from data import in_order
from format_files import ENCODERS, jsonl, parquet, tar, zipped

import feedline as fl

ROWS, WIDTH = 40, 50_000
"""Far more than a reader holds after its first batch."""
TEXTS = [random.Random(n).randbytes(WIDTH // 2).hex() for n in range(ROWS)]
LONG_AGO = (1_000_000_000, 1_000_000_000)


def rows(digit):
    return [{"digit": int(digit), "x": text} for text in TEXTS]


def members(digit):
    return {f"{n:03}.bin": digit.encode() * WIDTH for n in range(ROWS)}


def stored(name, encode):
    return lambda digit: zipped({name: encode(rows(digit))}, zipfile.ZIP_STORED)


def deflated(digit):
    with zipfile.ZipFile(
        out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=0
    ) as archive:
        archive.writestr("a.jsonl", jsonl(rows(digit)))
    return out.getvalue()


def one_row_group(digit):
    """It is too large to be read in one go, so it is open when it changes."""
    table, out = pa.Table.from_pylist(rows(digit) * 10), io.BytesIO()
    pq.write_table(table, out, use_dictionary=False, compression="none", write_batch_size=4)
    return out.getvalue()


CONTENTS = {
    **{
        f"a.{extension}": lambda digit, encode=encode: encode(rows(digit))
        for extension, encode in ENCODERS.items()
    },
    "one-group.parquet": one_row_group,
    "a.txt": lambda digit: f"{digit * WIDTH}\n".encode() * ROWS,
    "a.libsvm": lambda digit: f"{digit} 1:{digit} # {digit * WIDTH}\n".encode() * ROWS,
    "a.jsonl.gz": lambda digit: gzip.compress(jsonl(rows(digit)), 0, mtime=0),
    "a.tar": lambda digit: tar(members(digit).items()),
    "members.zip": lambda digit: zipped(members(digit), zipfile.ZIP_STORED),
    "jsonl.zip": stored("a.jsonl", jsonl),
    "deflated.zip": deflated,
    "parquet.zip": stored("a.parquet", parquet),
}


def written(path, content):
    path.write_bytes(content)
    os.utime(path, LONG_AGO)
    return path


def overwrite(path, content):
    with path.open("r+b") as file:
        file.write(content)


def rename_over(path, content):
    """As `rsync -t` does, from a source that gives all files one date."""
    written(path.with_name(".new"), content).replace(path)


def batches(pipeline):
    fragments = ["text_fragment_bytes", "arrow_fragment_bytes", "zip_fragment_bytes"]
    small = in_order(pipeline, **dict.fromkeys(fragments, 10 * WIDTH))
    return fl.Loader(small, 2, collate=list, workers=0)


@pytest.mark.parametrize("replace", [overwrite, rename_over])
@pytest.mark.parametrize("name", CONTENTS)
def test_no_row_comes_from_a_file_that_took_the_place_of_the_listed_one(tmp_path, name, replace):
    path, new = written(tmp_path / name, CONTENTS[name]("1")), CONTENTS[name]("2")
    assert len(new) == path.stat().st_size
    pipeline = fl.read(path, format="zip" if name == "members.zip" else None, on_error="skip")
    old = joined(fl.Loader(pipeline, 1000, collate=list, workers=0))
    with batches(pipeline) as loader:
        seen = [next(each := iter(loader))]
        replace(path, new)
        with pytest.raises(fl.StorageError, match=f"{name} changed while it was in use"):
            seen += each
    assert repr(joined(seen)) == repr(old[: len(joined(seen))])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "jsonl.zip"])
@pytest.mark.parametrize(
    "read",
    [
        lambda pipeline: list(pipeline.shuffle().rows()),
        lambda pipeline: pipeline.filter(lambda row: row["x"]).count(),
        lambda pipeline: list(fl.Loader(pipeline, 9, rank=1, world_size=2)),
        lambda pipeline: list(pickle.loads(pickle.dumps(pipeline)).rows()),
    ],
    ids=["shuffled", "counted", "by a rank", "pickled"],
)
def test_every_way_of_reading_notices(tmp_path, name, read):
    pipeline = fl.read(path := written(tmp_path / name, CONTENTS[name]("1")))
    overwrite(path, CONTENTS[name]("2"))
    with pytest.raises(fl.DataError, match="changed while it was in use"):
        read(pipeline)


def test_a_link_that_is_turned_to_an_older_folder_is_noticed(tmp_path):
    for digit in "21":
        (tmp_path / digit).mkdir()
        (tmp_path / digit / "a.txt").write_text(digit)
        os.utime(tmp_path / digit / "a.txt", (int(digit), int(digit)))
    (link := tmp_path / "current").symlink_to("1")
    pipeline = fl.read(link)
    link.unlink()
    link.symlink_to("2")
    with pytest.raises(fl.StorageError, match="changed while it was in use"):
        list(pipeline.rows())


def copy_back(path):
    rename_over(path, path.read_bytes())


@pytest.mark.parametrize("change", [os.utime, copy_back])
def test_a_touch_or_a_copy_stops_the_run_and_its_state_resumes(tmp_path, change):
    path = written(tmp_path / "a.jsonl", CONTENTS["a.jsonl"]("1"))
    with batches(fl.read(path)) as loader:
        seen = [next(each := iter(loader))]
        change(path)
        with pytest.raises(fl.StorageError, match="resume from the last state"):
            seen += each
        resumed = batches(fl.read(path))
        resumed.load_state_dict(loader.state_dict())
    assert joined([*seen, *resumed]) == rows("1")


def test_an_append_stops_the_run(tmp_path):
    path = written(tmp_path / "a.jsonl", CONTENTS["a.jsonl"]("1"))
    with batches(fl.read(path)) as loader:
        next(each := iter(loader))
        with path.open("ab") as file:
            file.write(jsonl(rows("1")[:1]))
        with pytest.raises(fl.DataError, match="bytes when it was listed"):
            list(each)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_new_permissions_links_and_access_times_are_no_change(tmp_path, name):
    pipeline = fl.read(path := written(tmp_path / name, CONTENTS[name]("1")))
    path.chmod(0o400)
    os.link(path, tmp_path / "backup")
    os.utime(path, (5, LONG_AGO[1]))
    assert list(pipeline.rows()) == rows("1")


def test_another_machine_may_have_its_own_copy_which_must_then_stay(tmp_path, monkeypatch):
    path = written(tmp_path / "a.jsonl", CONTENTS["a.jsonl"]("1"))
    sent = pickle.dumps(fl.read(path))
    monkeypatch.setattr(platform, "node", lambda: "another machine")
    os.replace(shutil.copyfile(path, tmp_path / "copy"), path)
    pipeline = pickle.loads(sent)
    assert list(pipeline.rows()) == rows("1")
    rename_over(path, CONTENTS["a.jsonl"]("2"))
    with pytest.raises(fl.StorageError, match="changed while it was in use"):
        list(pipeline.rows())
