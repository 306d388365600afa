import zipfile

import pytest
from contract import check_contract
from data import in_order
from format_files import COMPRESSORS, delimited, jsonl, parquet, people, save, zipped
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl

METHODS = {"stored": zipfile.ZIP_STORED, "deflate": zipfile.ZIP_DEFLATED, "bz2": zipfile.ZIP_BZIP2}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def rows_of(members):
    return [
        {"path": name, "folder": ["", *name.split("/")][-2], "bytes": data}
        for name, data in members.items()
    ]


@each_method
def test_an_archive_of_media_gives_a_row_a_member(tmp_path, method):
    members = {"pets/cat/1.jpg": b"\xff" * 600_000, "pets/dög/2.jpg": b"", "labels.csv": b"a\n1\n"}
    ignored = {"pets/": b"", "__MACOSX/pets/._1.jpg": b"x", "pets/.DS_Store": b"", "README": b""}
    pipeline = fl.read(save(tmp_path / "a.ZIP", zipped(ignored | members, method)))
    assert len(fl.Loader(pipeline, 1)) == 3
    assert list(pipeline.rows()) == rows_of(members)


def test_members_keep_the_promises(tmp_path):
    members = {f"{n % 3}/{n}.png": bytes([n]) * n for n in range(17)}
    path = save(tmp_path / "a.zip", zipped(members))
    check_contract(
        in_order(fl.read(path), zip_fragment_bytes=700).shuffle(5), rows_of(members), resumes=4
    )


@each_method
@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("csv", delimited),
        ("parquet", parquet),
        ("jsonl.gz", lambda rows: COMPRESSORS["gz"](jsonl(rows))),
    ],
)
def test_an_archive_of_data_files_reads_as_the_folder_would(tmp_path, method, name, encode):
    members = {f"d/b.{name}": encode(people(3, 5)), f"d/a.{name}": encode(people(5)), "LICENSE": ""}
    assert list(fl.read(save(tmp_path / "a.zip", zipped(members, method))).rows()) == people(8)


@pytest.mark.slow
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_large_member_is_resumed_midway(tmp_path, method):
    rows = [{"id": n, "text": "x" * 20_000} for n in range(12)]
    path = save(tmp_path / "a.zip", zipped({"a.jsonl": jsonl(rows), "b.jsonl": ""}, method))
    check_contract(in_order(fl.read(path), text_fragment_bytes=100_000).shuffle(3), rows, resumes=3)


def test_members_can_be_named(tmp_path):
    members = {"train.csv": "n\n1\n", "more/a.csv": "n\n2\n", "r.svm": "1 1:1", "r.svm.query": "1"}
    path = save(tmp_path / "a.zip", zipped(members))
    assert list(fl.read(path / "train.csv").rows()) == [{"n": 1}]
    assert (
        list(fl.read(path / "more").rows()) == list(fl.read(path / "*/*.csv").rows()) == [{"n": 2}]
    )
    assert next(fl.read(path / "r.svm").rows())["qid"] == 0
    with pytest.raises(fl.NotFoundError, match=r"has no test\.csv, but .*'train\.csv'"):
        fl.read(path / "test.csv")


def test_format_chooses_between_the_members_and_their_rows(tmp_path):
    members = {"a.csv": b"n\n1\n", "b.jsonl": b'{"n": 2}'}
    path = save(tmp_path / "a.zip", zipped(members))
    assert list(fl.read(path, format="json").rows()) == [{"n": 2}]
    assert list(fl.read(path, format="zip").rows()) == rows_of(members)
    with pytest.raises(fl.ArgumentError, match="several formats"):
        fl.read(path)


def test_an_archive_beside_what_was_unzipped_from_it_repeats_no_row(tmp_path):
    save(tmp_path / "a.zip", zipped({"a.csv": delimited(people(3))}))
    save(tmp_path / "a.csv", people(3))
    assert list(fl.read(tmp_path, format="csv").rows()) == people(3)


def test_an_error_names_the_member_and_its_line(tmp_path):
    path = save(tmp_path / "a.zip", zipped({"d/a.jsonl": '{"n": 1}\n{'}))
    with pytest.raises(fl.DataError, match=r"a\.zip/d/a\.jsonl, line 2: not valid JSON"):
        list(fl.read(path).rows())


def test_a_name_that_climbs_out_is_only_a_name(tmp_path):
    path = save(tmp_path / "x/y/a.zip", zipped({"../../a.csv": "n\n1\n", "/b.csv": "n\n2\n"}))
    assert list(fl.read(path).rows()) == [{"n": 1}, {"n": 2}]
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [path]


@pytest.mark.parametrize("name", ["a.txt", "a.jpg"])
def test_a_changed_byte_is_noticed(tmp_path, name):
    data = zipped({name: "sound data"}, zipfile.ZIP_STORED).replace(b"sound", b"wrong")
    with pytest.raises(fl.DataError, match=f"a.zip/{name}: its size or checksum is wrong"):
        list(fl.read(save(tmp_path / "a.zip", data)).rows())


def test_a_member_never_inflates_past_its_stated_size_or_the_limit(tmp_path):
    size = 3_000_001
    data = zipped({"a.jpg": bytes(size)})
    with pytest.raises(fl.DataError, match="3,000,001 bytes, which is over max_record_bytes=1,000"):
        list(fl.read(save(tmp_path / "a.zip", data), max_record_bytes=1000).rows())
    understated = data.replace(size.to_bytes(4, "little"), (10).to_bytes(4, "little"))
    with pytest.raises(fl.DataError, match="its size or checksum is wrong"):
        list(fl.read(save(tmp_path / "a.zip", understated)).rows())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (zipped({"a.jpg": "1"})[:-30], "it is cut short, or is no zip archive"),
        (zipped({"a.jpg": "1"}, zipfile.ZIP_LZMA), "zip method 14.* Unzip the archive"),
    ],
    ids=["cut", "lzma"],
)
def test_an_unreadable_archive_is_refused(tmp_path, data, message):
    with pytest.raises(fl.DataError, match=message):
        list(fl.read(save(tmp_path / "a.zip", data)).rows())


@pytest.mark.slow
@settings(max_examples=25)
@given(
    members=st.dictionaries(
        st.from_regex(r"([a-zé]{1,9}/){0,2}[a-z日 ]{1,9}\.png", fullmatch=True),
        st.builds(bytes.__mul__, st.binary(max_size=9), st.sampled_from([1, 1 << 15, 1 << 16])),
        min_size=1,
        max_size=4,
    ),
    method=st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
)
def test_what_zipfile_writes_is_read(scratch, members, method):
    path = save(scratch / "a.zip", zipped(members, method))
    assert list(fl.read(path).rows(workers=0)) == rows_of(members)
