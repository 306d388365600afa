"""`.npy` and `.npz` as tables. `numpy.load` is the oracle."""

import io
import zipfile

import numpy as np
import pytest
from contract import check_batches, check_contract, job, joined, plain
from format_files import people, read, save

import feedline as fl
from feedline.io.formats.npy_header import read_header

RECORD = np.dtype([("id", ">i4"), ("名", "U3"), ("xy", "<f4", (2,)), ("raw", "S3")], align=True)
ARRAYS = {
    "numbers": np.arange(23) * 3,
    "images": np.arange(23 * 12, dtype=np.uint8).reshape(23, 2, 2, 3),
    "big-endian": np.arange(46, dtype=">f4").reshape(23, 2),
    "fortran": np.asfortranarray(np.arange(23 * 6, dtype=">i2").reshape(23, 2, 3)),
    "halves": np.linspace(0, 1, 46, dtype=np.float16).reshape(23, 2),
    "flags": np.arange(46).reshape(23, 2) % 3 == 0,
    "words": np.array([f"é\0{n}" for n in range(23)]),
    "days": np.arange(23).astype("datetime64[D]"),
}
SAVERS = [np.savez, np.savez_compressed]


def cells(array):
    native = array.astype(array.dtype.newbyteorder("="))
    return native.tolist() if array.ndim == 1 else list(native)


def rows_of(arrays):
    each = zip(*map(cells, arrays.values()), strict=True)
    return [dict(zip(arrays, row, strict=True)) for row in each]


def same(rows, expected):
    assert list(map(plain, rows)) == list(map(plain, expected))


@pytest.mark.parametrize("name", ARRAYS)
def test_a_row_is_an_entry_along_the_first_axis(tmp_path, name):
    np.save(tmp_path / "a.npy", ARRAYS[name])
    same(read(tmp_path / "a.npy"), rows_of({"array": ARRAYS[name]}))
    assert len(fl.Loader(fl.read(tmp_path / "a.npy"), 1)) == 23


@pytest.mark.parametrize("write", SAVERS)
def test_an_archive_has_a_column_for_each_array(tmp_path, write):
    write(tmp_path / "a.npz", **ARRAYS)
    same(read(tmp_path / "a.npz"), rows_of(ARRAYS))
    batch = fl.Loader(fl.read(tmp_path / "a.npz").select("fortran"), 23).peek()
    assert plain(batch["fortran"]) == plain(np.array(cells(ARRAYS["fortran"])))


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_the_fields_of_a_structured_array_are_columns(tmp_path):
    records = np.array([(7, "abc", (1, 2), b"a\0b"), (-8, "", (3, 4), b"")], RECORD)
    np.save(tmp_path / "a.npy", records)
    np.savez(tmp_path / "a.npz", table=records)
    same(read(tmp_path / "a.npy"), rows_of({name: records[name] for name in RECORD.names}))
    assert read(tmp_path / "a.npy", columns=["raw", "id"])[0] == {"raw": b"a\0b", "id": 7}
    first = {"id": 7, "名": "abc", "xy": [1, 2], "raw": b"a\0b"}
    assert read(tmp_path / "a.npz")[0] == {"table": first}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["images", "fortran"])
def test_the_contract_holds_for_shards(tmp_path, name):
    for number, part in enumerate(np.split(ARRAYS[name], [9, 9, 14])):
        np.save(tmp_path / f"{number}.npy", np.array(part, order="F" if name == "fortran" else "C"))
    pipeline = fl.read(tmp_path, format="npy")
    check_contract(pipeline.shuffle(8), rows_of({"array": ARRAYS[name]}), resumes=4)
    check_batches(pipeline, 4)


@pytest.mark.slow
@pytest.mark.parametrize("write", SAVERS)
@pytest.mark.parametrize("other", ["images", "fortran"])
def test_the_contract_holds_for_archives(tmp_path, write, other):
    arrays = {"x": ARRAYS[other], "y": ARRAYS["numbers"]}
    write(tmp_path / "a.npz", **arrays)
    check_contract(fl.read(tmp_path / "a.npz").shuffle(8), rows_of(arrays), resumes=4)


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
def test_a_large_remote_array_is_read_by_ranges(server, order):
    array = np.arange(6_000_000, dtype=np.int32).reshape(-1, 4).copy(order)
    np.save(server.folder / f"{order}.npy", array)
    with fl.Loader(fl.read(f"{server.url}/{order}.npy").skip(1_200_000).take(3), 3) as loader:
        server.requests()
        assert loader.peek()["array"].tolist() == array[1_200_000:1_200_003].tolist()
    requests = server.requests()
    assert len(requests) < 8
    assert 0 < sum(each.size for each in requests) < array.nbytes / 2


@pytest.mark.slow
def test_a_shuffle_draws_on_all_of_an_array_that_is_larger_than_its_window(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1 << 14).repeat(1 << 9).reshape(1 << 14, -1))
    first = fl.Loader(fl.read(tmp_path / "a.npy").shuffle(2048), 256).peek()["array"]
    assert (first == first[:, :1]).all()
    assert len(set(first[:, 0] >> 10)) == 16


@pytest.mark.parametrize("write", SAVERS)
def test_lanes_divide_an_array(tmp_path, write):
    write(tmp_path / "a.npz", n=np.arange(24))
    steps, _ = job(fl.read(tmp_path / "a.npz").shuffle().repeat(), 4, 2, 4, 3)
    assert sorted(joined(steps)) == sorted(plain({"n": n}) for n in range(24))


def test_columns_chooses_among_arrays_of_several_lengths(tmp_path):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, x=[1, 2, 3], y=[4, 5, 6], x_test=[7], notes={"a": 1}, version=2)
    with pytest.raises(fl.DataError, match=r"'notes'.*pickled.*columns="):
        fl.read(path)
    with pytest.raises(fl.ArgumentError, match=r"equally long.*'x': 3, 'x_test': 1"):
        fl.read(path, columns=["x", "x_test"])
    with pytest.raises(fl.ArgumentError, match="Did you mean 'x_test'"):
        fl.read(path, columns=["xtest"])
    index = tmp_path / "index"
    for _ in range(2):
        assert read(path, columns=["y", "x"], index=index)[2] == {"y": 6, "x": 3}
    with pytest.raises(fl.ArgumentError, match="was built with columns"):
        fl.read(path, columns=["x_test"], index=index)


def test_an_index_and_types_keep_rows_as_arrays(tmp_path):
    np.save(tmp_path / "a.npy", ARRAYS["images"])
    same(read(tmp_path / "a.npy", index=tmp_path / "i"), rows_of({"array": ARRAYS["images"]}))
    np.savez(tmp_path / "a.npz", x=ARRAYS["images"], y=ARRAYS["numbers"])
    assert repr(read(tmp_path / "a.npz", types={"y": float})[1]["y"]) == "3.0"


def saved(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (saved(np.array([{}, 1])), "pickled objects"),
        (saved(np.zeros(2, [("a", "O")])), "pickled objects"),
        (saved(np.arange(9))[:-1], "cut short"),
        (saved(np.arange(9))[:40], "cut short"),
        (saved(np.arange(9)) * 2, "one array to a file"),
        (saved(np.arange(9)).replace(b"(9,)", b"(9,("), "header"),
        (saved(np.array(3)), "single value.*decode_array"),
        (saved(np.zeros((3, 0))), "rows hold nothing"),
        (saved(np.zeros(3, complex)), "complex128"),
        (np.arange(99, dtype=np.uint16).tobytes(), 'format="tokens"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(fl.DataError, match=rf"a\.npy.*{message}"):
        fl.read(save(tmp_path / "a.npy", content))


def test_a_damaged_compressed_array_is_an_error(tmp_path):
    np.savez_compressed(path := tmp_path / "a.npz", x=np.random.default_rng(0).random(99_999))
    content = bytearray(path.read_bytes())
    content[-2000] ^= 1
    with pytest.raises(fl.DataError, match=r"damaged|checksum"):
        read(save(path, bytes(content)))


def test_what_must_be_inflated_whole_is_limited(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=ARRAYS["fortran"])
    with pytest.raises(fl.DataError, match="Fortran order, and is larger than max_record_bytes"):
        fl.read(tmp_path / "a.npz", max_record_bytes=100)


def test_arrays_are_the_data_only_where_there_is_no_other(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", [1, 2])
    with pytest.warns(fl.FeedlineWarning, match='parts of one table.*format="files"'):
        assert len(read(tmp_path)) == 4
    save(tmp_path / "c.jsonl", people(3))
    with pytest.warns(fl.FeedlineWarning, match="left out"):
        assert read(tmp_path) == people(3)
    assert len(read(tmp_path, format="npy", columns=["array"])) == 4


def test_splits_and_zip_archives_hold_arrays(tmp_path):
    for name in ("train", "test"):
        np.save(tmp_path / f"{name}.npy", [len(name)])
    assert read(tmp_path, split="test") == [{"array": 4}]
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "train.npy", "x.npy")
    assert read(tmp_path / "a.zip/x.npy") == [{"array": 5}]
    assert read(tmp_path / "a.zip")[0]["path"] == "x.npy"


def test_a_header_of_many_fields_is_read():
    dtype = np.dtype([(f"field {n}", "f4") for n in range(900)])
    assert read_header(io.BytesIO(saved(np.zeros(1, dtype)))).dtype == dtype


def test_files_whose_rows_differ_in_shape_still_give_arrays_of_their_type(tmp_path):
    arrays = [np.arange(12, dtype=np.uint8).reshape(2, *shape) for shape in [(2, 3), (3, 2)]]
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number}.npy", array)
    rows = [{"array": row} for array in arrays for row in array]
    check_contract(fl.read(tmp_path, format="npy").shuffle(), rows, resumes=2)
