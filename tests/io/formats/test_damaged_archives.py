"""Damage that `tarfile` or `zipfile` would pass over, and odd archives that are sound."""

import io
import struct
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from format_files import read, save, tar, zipped
from fuzz.sparse import sparse_tar

import feedline as fl

MEMBERS = [(f"{n:02}.jpg", bytes([n + 1]) * 1500) for n in range(20)]
"""Each takes 2,048 bytes of a shard."""
SHARD = tar(MEMBERS)
PICTURES = {"cat/1.jpg": b"one", "cat/2.jpg": b"two", "dog/3.jpg": b"three"}
ENTRY = b"PK\1\2"


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (patched(SHARD, 4096, bytes(4096)), "4,096 zeros from byte 4,096"),
        (SHARD[:5000].ljust(len(SHARD), b"\0"), "45,056 zeros from byte 6,144"),
        (bytes(3000), "3,000 zeros from byte 0"),
    ],
    ids=["a page", "an unfinished download", "all"],
)
def test_zeros_in_place_of_samples_draw_a_warning(tmp_path, data, message):
    with pytest.warns(fl.FeedlineWarning, match=rf"a\.tar has {message}.*samples are lost"):
        assert len(read(save(tmp_path / "a.tar", data))) < 20


@pytest.mark.parametrize(
    ("data", "count"),
    [
        (SHARD[: 20 * 2048 + 1024] * 2, 40),
        (SHARD * 2, 40),
        (SHARD + bytes(10_240), 20),
        (SHARD.ljust(1 << 20, b"\0"), 20),
        (SHARD[: 20 * 2048 + 512], 20),
    ],
    ids=["joined without padding", "joined", "tar -A", "tar -b 2048", "one block"],
)
def test_zeros_that_end_an_archive_draw_none(tmp_path, data, count):
    assert len(read(save(tmp_path / "a.tar", data))) == count


@pytest.mark.parametrize("dialect", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_long_name_is_never_given_to_another_member_or_cut(tmp_path, dialect):
    data = tar([("a" * 120 + ".jpg", b""), ("b" * 120 + ".jpg", b"")], dialect)
    for damaged, message in [
        (patched(data, 1024, bytes(512)), "the member at byte 0 has lost its header"),
        (data[:1024] + data[1536:], "the member at byte 0 has lost its header"),
        (patched(data, 512, bytes(512)), "there is no tar header at byte 0"),
        (patched(data, 540, bytes(9)), "there is no tar header at byte 0"),
    ]:
        with pytest.raises(fl.DataError, match=rf"a\.tar: {message}"):
            read(save(tmp_path / "a.tar", damaged))


def test_a_pax_record_must_be_as_long_as_it_states(tmp_path):
    data = tar([("a" * 120 + ".jpg", b"")]).replace(b"134 path=", b"634 path=")
    with pytest.raises(fl.DataError, match="there is no tar header at byte 0"):
        read(save(tmp_path / "a.tar", data))


def test_a_folder_that_states_a_size_hides_no_member(tmp_path):
    folder = tarfile.TarInfo("d")
    folder.type, folder.size = tarfile.DIRTYPE, 4096
    assert len(read(save(tmp_path / "a.tar", folder.tobuf() + SHARD))) == 20


@pytest.mark.skipif(sys.platform != "linux", reason="it needs GNU tar")
@pytest.mark.parametrize("dialect", ["gnu", "pax"])
def test_a_sparse_member_makes_its_own_sample_bad_and_no_other(tmp_path, dialect):
    path = save(tmp_path / "a.tar", sparse_tar(dialect))
    with pytest.raises(fl.DataError, match=r"sample 'b': the member 'b\.bin' is .* special file"):
        read(path)
    assert [row["__key__"] for row in read(path, on_error="skip")] == ["a", "c"]


@pytest.mark.parametrize("shape", [b"(3,(  ", b"(9999999999999,)}"])
def test_an_array_with_a_damaged_header_is_a_bad_sample(tmp_path, shape):
    np.save(out := io.BytesIO(), np.arange(3))
    bad = patched(sound := out.getvalue(), sound.index(b"(3,)"), shape)
    path = save(tmp_path / "a.tar", tar([("a.npy", bad), ("b.npy", sound)]))
    with pytest.raises(fl.DataError, match="sample 'a': its npy cannot be decoded: its header"):
        read(path)
    assert [row["npy"].tolist() for row in read(path, on_error="skip")] == [[0, 1, 2]]


@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.npy", "a.npz", "a.parquet", "a.arrow"])
def test_a_file_that_was_cut_to_nothing_draws_a_warning(tmp_path, name):
    with pytest.warns(fl.FeedlineWarning, match=f"{name}': a file of 0 bytes"):
        fl.read(save(tmp_path / name, b""))


def test_an_empty_file_that_only_the_format_makes_a_table_draws_a_warning(tmp_path):
    save(tmp_path / "a.parquet", [{"n": 1}]).rename(tmp_path / "000000_0")
    save(tmp_path / "000001_0", b"")
    with pytest.warns(fl.FeedlineWarning, match="000001_0': a file of 0 bytes"):
        assert read(tmp_path, format="parquet") == [{"n": 1}]


@pytest.mark.parametrize(
    ("at", "new", "message"),
    [
        (32, b"\xff\x7f", "its directory lists 1 of 3 members"),
        (46, b"b", "its own header calls it 'cat/1.jpg'"),
        (46, b"\xe3", "its own header calls it 'cat/1.jpg'"),
        (50, b"\0", "a member has the name"),
        (24, bytes(4), "is said to hold 0 bytes in 5"),
        (24, b"\xff\xff\xff\x7f", "is said to hold 2,147,483,647 bytes in 5"),
        (42, b"\xff\xff\xff\x7f", "does not lie within it"),
    ],
)
def test_a_damaged_entry_of_a_zip_directory_is_noticed(tmp_path, at, new, message):
    data = zipped(PICTURES)
    path = save(tmp_path / "a.zip", patched(data, data.index(ENTRY) + at, new))
    with pytest.raises(fl.DataError, match=rf"a\.zip.*damaged.*{message}"):
        read(path)


def test_a_stored_array_is_not_read_under_a_damaged_name(tmp_path):
    np.savez(out := io.BytesIO(), x=np.arange(3))
    data = patched(out.getvalue(), out.getvalue().index(ENTRY) + 46, b"y")
    with pytest.raises(fl.DataError, match=r"its own header calls it 'x\.npy'"):
        read(save(tmp_path / "a.npz", data))


def test_the_directory_of_another_archive_is_not_taken_for_the_whole(tmp_path):
    inner = zipped(PICTURES)
    cut = zipped({"1.docx": inner, "2.docx": inner}, zipfile.ZIP_STORED)[:-30]
    for data in (cut, inner + inner):
        with pytest.raises(fl.DataError, match="cut short or damaged: its directory is at byte"):
            read(save(tmp_path / "a.zip", data))


def test_odd_archives_that_are_sound_are_read(tmp_path):
    data = zipped(PICTURES)
    commented = data[:-2] + struct.pack("<H", 60_000) + b"x" * 60_000
    for each in (b"#!/bin/sh\n" + data, commented, data.replace(b"cat/", b"cat\\", 1)):
        assert [row["path"] for row in read(save(tmp_path / "a.zip", each))] == list(PICTURES)
    other_encoding = zipped({"é.jpg": b"1"}).replace("é".encode(), b"\x82\x82", 1)
    assert read(save(tmp_path / "b.zip", other_encoding))[0]["path"] == "é.jpg"
