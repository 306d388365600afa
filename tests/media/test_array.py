import io

import numpy as np
import pytest
from contract import check_batches, check_contract, plain
from format_files import save, tar

import feedline as fl


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def npz(write=np.savez_compressed, **arrays):
    write(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def decoded(content, **options):
    (row,) = fl.source([{"file": content}]).decode_array("file", **options).rows()
    return row


@pytest.mark.parametrize("stored", ["<f4", ">f4", "U2", ">c8", "M8[s]", "i2,>f8"])
@pytest.mark.parametrize("order", "CF")
def test_an_array_is_numpys_in_the_layout_that_pytorch_takes(stored, order):
    array = np.arange(6).reshape(2, 3).astype(stored, order=order)
    found = decoded(npy(array))["file"]
    assert plain(found) == plain(array.astype(array.dtype.newbyteorder("=")))
    assert (found.flags.c_contiguous, found.flags.writeable) == (True, True)


def test_the_contract_holds_for_a_tree_of_arrays(tmp_path):
    arrays = [np.full((n % 4, 2), n, np.float32) for n in range(12)]
    for n, array in enumerate(arrays):
        save(tmp_path / f"{'ab'[n // 6]}/{n}.npy", npy(array))
    save(tmp_path / "b/bad.npy", b"none")
    tree = fl.read(tmp_path, format="files", columns=["path", "label"])
    pipeline = tree.shuffle().decode_array("path", on_error="skip")
    expected = [{"path": array, "label": n // 6} for n, array in enumerate(arrays)]
    check_contract(pipeline, expected, resumes=4)
    check_batches(pipeline, 3, pad={"path": fl.Pad(axis=0)})


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_an_archive_gives_a_dict_one_array_or_columns(write):
    x = np.eye(2)
    content = npz(write, x=x, y=np.int8(3))
    assert plain(decoded(content)) == plain({"file": {"x": x, "y": np.int8(3)}})
    assert plain(decoded(content, arrays="x")) == plain({"file": x})
    assert plain(decoded(content, arrays=["y", "x"])) == plain(
        {"file": content, "y": np.int8(3), "x": x}
    )


def test_members_of_tar_shards_are_bytes_until_they_are_decoded(tmp_path):
    members = [(f"{n}.npz", npz(x=np.full(2, n), y=n, notes={})) for n in range(6)]
    shard = fl.read(save(tmp_path / "a.tar", tar(members)))
    assert next(shard.rows())["npz"] == members[0][1]
    pipeline = shard.decode_array("npz", arrays=["x", "y"]).select("x", "y")
    batch = fl.Loader(pipeline, 6).peek()
    assert batch["x"][:, 1].tolist() == batch["y"].tolist() == list(range(6))
    check_contract(pipeline, resumes=2)


def test_a_member_that_the_shard_has_decoded_gets_the_same_layout(tmp_path):
    array = np.arange(4, dtype=">i4").reshape(2, 2).T
    shard = fl.read(save(tmp_path / "a.tar", tar([("a.npy", npy(array))])))
    (row,) = shard.decode_array("npy").rows()
    assert plain(row["npy"]) == plain(array.astype("=i4"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (npy(np.array([{}])), {}, "pickled objects"),
        (npz(x=[1], notes={}), {}, "'notes': it holds pickled objects"),
        (b"\x80\x04N.", {}, "does not start as a .npy"),
        (npy(np.arange(9))[:-1], {}, "cut short"),
        (npz(x=[1])[:-30], {}, "not a zip file"),
        (npz(x=[1]), {"arrays": "y"}, "no array 'y', but 'x'"),
        (npy([1]), {"arrays": "y"}, "no .npz"),
        (npz(x=np.zeros(9999)), {"max_file_bytes": 999}, "inflates to .*max_file_bytes"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_its_rows_error(content, options, message):
    with pytest.raises(fl.DataError, match=f"{message}.*on_error"):
        decoded(content, **options)


def test_damage_anywhere_gives_the_array_or_a_rows_error():
    array = np.arange(6, dtype=np.int16)
    content = npz(x=array)
    flips = ((at, bit) for at in range(len(content)) for bit in (1, 4, 128))
    files = [content[:at] + bytes([content[at] ^ bit]) + content[at + 1 :] for at, bit in flips]
    rows = list(fl.source({"f": files}).decode_array("f", arrays="x", on_error="skip").rows())
    assert 0 < len(rows) < len(files)
    assert {plain(row["f"]) for row in rows} == {plain(array)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arrays": []}, "a name or a list of names"),
        ({"arrays": ["x"], "into": "y"}, "into has no effect"),
        ({"arrays": ["x", "file"]}, "there is such a column"),
    ],
)
def test_arguments_are_checked_at_once(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.source([{"file": b""}]).decode_array("file", **options)
