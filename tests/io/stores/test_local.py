"""A file on disk that changes under a pipeline."""

import gzip
import io
import os
import random
import time
import zipfile
from contextlib import suppress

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


@pytest.mark.slow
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
        lambda pipeline: list(pipeline.shuffle(window=4).rows(workers=2)),
        lambda pipeline: pipeline.count(workers=0),
        lambda pipeline: list(fl.Loader(pipeline, 9, rank=1, world_size=2)),
        lambda pipeline: pipeline.cache("cache", key="1"),
    ],
    ids=["shuffled", "counted", "by a rank", "cached"],
)
def test_every_way_of_reading_notices(tmp_path, monkeypatch, name, read):
    path, new = written(tmp_path / name, CONTENTS[name]("1")), [CONTENTS[name]("2")]
    monkeypatch.chdir(tmp_path)

    def replace_once(row):
        with suppress(IndexError):
            rename_over(path, new.pop())
        return True

    with pytest.raises(fl.DataError, match="changed while it was in use"):
        read(fl.read(path).filter(replace_once).repeat(3))


def test_a_file_is_watched_before_it_is_opened_and_between_epochs(tmp_path):
    first, second = (written(tmp_path / f"{n}.jsonl", CONTENTS["a.jsonl"]("1")) for n in (1, 2))
    with batches(fl.read(tmp_path)) as loader:
        next(each := iter(loader))
        time.sleep(0.02)  # File times are coarse.
        overwrite(second, CONTENTS["a.jsonl"]("2"))
        with pytest.raises(fl.StorageError, match=r"2\.jsonl changed while it was in use"):
            list(each)
    with batches(fl.read(first)) as loader:
        assert joined(loader) == rows("1")
        overwrite(first, CONTENTS["a.jsonl"]("2"))
        with pytest.raises(fl.StorageError, match=r"1\.jsonl changed while it was in use"):
            list(loader)


def test_a_link_that_is_turned_to_an_older_folder_is_noticed(tmp_path):
    for digit in "21":
        (tmp_path / digit).mkdir()
        for n in range(100):
            (path := tmp_path / digit / f"{n:02}.txt").write_text(digit)
            os.utime(path, (int(digit), int(digit)))
    (link := tmp_path / "current").symlink_to("1")
    with batches(fl.read(link)) as loader:
        seen = [next(each := iter(loader))]
        link.unlink()
        link.symlink_to("2")
        with pytest.raises(fl.StorageError, match="changed while it was in use"):
            seen += each
    assert {row["text"] for row in joined(seen)} == {"1"}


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
    with batches(fl.read(path := written(tmp_path / name, CONTENTS[name]("1")))) as loader:
        seen = [next(each := iter(loader))]
        path.chmod(0o400)
        os.link(path, tmp_path / "backup")
        os.utime(path, (5, LONG_AGO[1]))
        assert joined([*seen, *each]) == rows("1")


@pytest.mark.parametrize("change", [os.utime, copy_back])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "jsonl.zip"])
def test_a_pipeline_outlasts_a_touch_or_a_copy_between_its_runs(tmp_path, name, change):
    pipeline = fl.read(path := written(tmp_path / name, CONTENTS[name]("1")))
    with batches(pipeline) as loader:
        first, state = next(iter(loader)), loader.state_dict()
    change(path)
    resumed = batches(pipeline)
    resumed.load_state_dict(state)
    assert joined([first, *resumed]) == rows("1")
