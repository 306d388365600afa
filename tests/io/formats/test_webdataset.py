import io
import tarfile

import numpy as np
import pytest
from contract import TINY, check_contract, cut_by
from format_files import save, tar
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl


def shard(keys):
    return tar(
        member
        for n in keys
        for member in ((f"s/{n}.jpg", bytes([n]) * 700 * n), (f"s/{n}.cls", b"%d\n" % n))
    )


def samples_of(keys):
    return [{"__key__": f"s/{n}", "jpg": bytes([n]) * 700 * n, "cls": n} for n in keys]


def special(name, kind):
    header = tarfile.TarInfo(name)
    header.type, header.linkname = kind, "a.jpg"
    return header


def npy(array):
    out = io.BytesIO()
    np.save(out, array)
    return out.getvalue()


def test_the_key_ends_at_the_first_dot_and_a_sample_ends_with_its_shard(tmp_path):
    save(tmp_path / "0.tar", tar([("v1.2/a.jpg", b"1"), ("v1.2/a.seg.png", b"2"), ("b.JPG", b"3")]))
    save(tmp_path / "1.tar", tar([("b.txt", "é\n".encode())]))
    assert list(fl.read(tmp_path).rows()) == [
        {"__key__": "v1.2/a", "jpg": b"1", "seg.png": b"2"},
        {"__key__": "b", "jpg": b"3"},
        {"__key__": "b", "txt": "é\n"},
    ]


def test_text_classes_json_and_arrays_are_decoded_and_pickles_are_not(tmp_path):
    members = {"cls": b"7", "meta.json": b'[1, {"a": null}]', "pkl": b"N.", "npy": npy(np.eye(2))}
    path = save(tmp_path / "a.tar", tar((f"k.{name}", data) for name, data in members.items()))
    (row,) = fl.read(path).rows()
    assert row.pop("npy").tolist() == [[1, 0], [0, 1]]
    assert row == {"__key__": "k", "cls": 7, "meta.json": [1, {"a": None}], "pkl": b"N."}


def test_types_say_how_a_member_is_decoded(tmp_path):
    path = save(tmp_path / "a.tar", tar([("k.cls", b"cat"), ("k.json", b"{"), ("k.score", b"0.5")]))
    rows = fl.read(path, types={"cls": str, "json": bytes, "score": float}).rows()
    assert list(rows) == [{"__key__": "k", "cls": "cat", "json": b"{", "score": 0.5}]


def test_folders_and_the_files_of_tools_are_no_samples(tmp_path):
    members = [special("./d", tarfile.DIRTYPE), ("./README.md", b""), ("./.cache/a.jpg", b"1")]
    members += [("./.cache/._a.jpg", b"x"), ("./.cache/a.txt", b"2"), ("./.DS_Store", b"x")]
    rows = fl.read(save(tmp_path / "a.tar", tar(members))).rows()
    assert list(rows) == [{"__key__": ".cache/a", "jpg": b"1", "txt": "2"}]


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ([("b.jpg", b"1"), ("b.jpg", b"2")], "'b.jpg' occurs twice"),
        ([("b", b"1")], "'b' has no extension"),
        ([special("b.jpg", tarfile.SYMTYPE)], "'b.jpg' is a link"),
        ([special("b.jpg", tarfile.LNKTYPE)], "'b.jpg' is a link"),
        ([("b.json", b"{")], "its json cannot be decoded: not valid JSON"),
        ([("b.cls", b"cat")], r"types=\{'cls': bytes\}"),
        ([("b.npy", npy(np.array([{}])))], "its npy cannot be decoded"),
    ],
)
def test_a_bad_sample_is_named_or_skipped(tmp_path, members, reason):
    path = save(tmp_path / "a.tar", tar([("a.jpg", b""), *members, ("c.jpg", b"")]))
    with pytest.raises(fl.DataError, match=f"a.tar, sample 'b': .*{reason}"):
        list(fl.read(path).rows())
    skipping = fl.read(path, on_error="skip")
    assert [row["__key__"] for row in skipping.rows()] == ["a", "c"]
    assert skipping.count() == 2


@pytest.mark.parametrize("length", [700, 1024, 1100, 1536, 2048])
def test_a_shard_that_is_cut_short_is_an_error_even_between_members(tmp_path, length):
    path = save(tmp_path / "a.tar", tar([("a.jpg", bytes(500)), ("b.jpg", b"2")])[:length])
    with pytest.raises(fl.DataError, match=r"a\.tar: the archive is cut short"):
        fl.read(path).count()


def test_what_is_no_tar_is_refused(tmp_path):
    with pytest.raises(fl.DataError, match="there is no tar header at byte 0"):
        fl.read(save(tmp_path / "a.tar", "<html>Not found</html>"))


def test_shards_that_were_joined_are_read_to_the_end(tmp_path):
    path = save(tmp_path / "a.tar", shard([1, 2]) + shard([3]))
    assert list(fl.read(path).rows()) == samples_of([1, 2, 3])


def test_a_sample_over_the_limit_is_refused_from_its_header(tmp_path):
    header = tarfile.TarInfo("a.mp4")
    header.size = 1 << 40
    path = save(tmp_path / "a.tar", header.tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(fl.DataError, match="sample 'a': it is larger than max_record_bytes"):
        fl.read(path)


@pytest.mark.slow
def test_shards_keep_the_promises(tmp_path):
    save(tmp_path / "0.tar", shard(range(10)))
    save(tmp_path / "1.tar.gz", shard(range(10, 14)))
    save(tmp_path / "2.tar.gz", shard([14])).rename(tmp_path / "2.tgz")
    save(tmp_path / "3.tar", shard([]))
    check_contract(fl.read(tmp_path).shuffle(3), samples_of(range(15)), resumes=5)


@settings(max_examples=40)
@given(
    contents=st.dictionaries(
        st.from_regex(r"([a-zé]{1,60}/){0,3}k[a-z日 ]{1,70}", fullmatch=True),
        st.sampled_from([0, 1, 511, 512, 513, 1024]),
        max_size=4,
    ),
    dialect=st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_what_tarfile_writes_is_read(scratch, contents, dialect):
    data = tar([(f"{key}.bin", bytes(size)) for key, size in contents.items()], dialect)
    with cut_by(TINY):
        rows = fl.read(save(scratch / "a.tar", data)).rows(workers=0)
        assert list(rows) == [{"__key__": k, "bin": bytes(size)} for k, size in contents.items()]


def test_a_long_ustar_name_is_joined_from_its_two_fields(tmp_path):
    key = "d" * 120 + "/" + "k" * 80
    path = save(tmp_path / "a.tar", tar([(f"{key}.bin", b"1")], tarfile.USTAR_FORMAT))
    assert list(fl.read(path).rows()) == [{"__key__": key, "bin": b"1"}]
