"""Columns of tensors keep their shapes, and other types that Arrow's kernels refuse are read."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from contract import check_contract
from format_files import read, save

import feedline as fl
from feedline.data.foreign_types import converted

COUNT = 12
CUBES = np.arange(COUNT * 24, dtype=np.int16).reshape(COUNT, 2, 3, 4)
STRIPS = [np.arange(2 * (1 + n % 3), dtype=np.float32).reshape(2, -1) + n for n in range(COUNT)]
each_format = pytest.mark.parametrize("extension", ["parquet", "arrow"])


def marked(values, name, parameters):
    """As a file has it. Reading gives the extension type, if its library has been imported."""
    marks = {"ARROW:extension:name": name, "ARROW:extension:metadata": parameters}
    return values, pa.field("t", values.type, metadata=marks)


def of_arrow(permutation=None):
    kind = pa.fixed_shape_tensor(pa.int16(), (2, 3, 4), permutation=permutation)
    flat = pa.FixedSizeListArray.from_arrays(pa.array(CUBES.ravel()), 24)
    return pa.ExtensionArray.from_storage(kind, flat), pa.field("t", kind)


def of_ray(cells, name="ray.data.arrow_tensor_v2", lists=pa.large_list, shape="[2, 3, 4]"):
    flat = [None if cell is None else cell.ravel() for cell in cells]
    return marked(pa.array(flat, lists(pa.int16())), name, shape)


def with_shapes(cells, data, shape):
    rows = [None if c is None else {"data": c.ravel(), "shape": c.shape} for c in cells]
    return pa.array(rows, pa.struct({"data": data(pa.float32()), "shape": shape}))


def variable(cells, parameters):
    stored = with_shapes(cells, pa.list_, pa.list_(pa.int32(), 2))
    return marked(stored, "arrow.variable_shape_tensor", json.dumps(parameters))


def variable_of_ray(cells):
    stored = with_shapes(cells, pa.large_list, pa.list_(pa.int64()))
    return marked(stored, "ray.data.arrow_variable_shaped_tensor", "2")


def table_of(values, field):
    return pa.table([np.arange(len(values)), values], schema=pa.schema([("id", pa.int64()), field]))


def described(cell):
    return (cell.dtype, cell.shape, cell.tolist()) if isinstance(cell, np.ndarray) else cell


def by_id(pipeline):
    return {row["id"]: described(row["t"]) for row in pipeline.rows(workers=0)}


def with_gaps(cells):
    return [None if n % 5 == 1 else cell for n, cell in enumerate(cells)]


TENSORS = {
    "arrow": (of_arrow(), CUBES),
    "permuted": (of_arrow([2, 0, 1]), CUBES.transpose(0, 3, 1, 2)),
    "ray": (of_ray(CUBES), CUBES),
    "old ray": (of_ray(CUBES, "ray.data.arrow_tensor", pa.list_), CUBES),
    "ray with nulls": (of_ray(with_gaps(CUBES)), with_gaps(CUBES)),
    "variable": (variable(STRIPS, {}), STRIPS),
    "variable, permuted": (variable(STRIPS, {"permutation": [1, 0]}), [each.T for each in STRIPS]),
    "variable of ray": (variable_of_ray(with_gaps(STRIPS)), with_gaps(STRIPS)),
}


@pytest.mark.parametrize(
    ("kind", "extension"), list(zip(TENSORS, ["parquet", "arrow"] * 4, strict=True))
)
def test_tensors_keep_their_shapes_through_every_step(tmp_path, extension, kind):
    stored, cells = TENSORS[kind]
    expected = dict(enumerate(map(described, cells)))
    source = fl.read(save(tmp_path / f"a.{extension}", table_of(*stored)))
    assert by_id(source) == by_id(source.shuffle(5)) == expected
    assert by_id(fl.source(table_of(*stored)).shuffle()) == expected
    assert by_id(source.map(lambda row: row)) == by_id(source.map_batches(lambda b: b)) == expected
    assert by_id(source.cache(tmp_path / "cache", workers=0).shuffle()) == expected
    assert by_id(source.filter(pc.field("id") > 8)) == {n: expected[n] for n in (9, 10, 11)}
    with fl.Loader(source.shuffle(), 5, pad={"t": None}, memory=1000) as loader:  # Blocks spill.
        pairs = (pair for batch in loader for pair in zip(batch["id"], batch["t"], strict=True))
        assert {n: described(cell) for n, cell in pairs} == expected


@pytest.mark.parametrize("kind", ["permuted", "ray with nulls", "variable", "variable of ray"])
def test_tensors_survive_write_parquet(tmp_path, kind):
    source = fl.read(save(tmp_path / "a.arrow", table_of(*TENSORS[kind][0])))
    assert by_id(fl.read(source.write_parquet(tmp_path / "out", workers=0))) == by_id(source)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrow", "permuted", "ray"])
def test_a_batch_of_one_shape_is_one_array(tmp_path, kind):
    stored, cells = TENSORS[kind]
    source = fl.read(save(tmp_path / "a.parquet", table_of(*stored))).skip(2)
    batch = fl.Loader(source, 4).peek()
    assert list(batch) == ["id", "t"]
    assert described(batch["t"]) == described(cells[2:6])
    assert batch["t"].flags.c_contiguous
    assert batch["t"].flags.writeable
    assert fl.Loader(source, 4, pad={"t": fl.Pad(length=5)}).peek()["t"].shape[-1] == 5
    arrow = fl.Loader(source, 4, format="arrow").peek()["t"]
    assert isinstance(arrow.type, pa.FixedShapeTensorType)
    assert fl.trees.matrix(source, label="id").num_col() == 24


def test_a_batch_of_several_shapes_is_padded(tmp_path):
    source = fl.read(save(tmp_path / "a.parquet", table_of(*variable_of_ray(STRIPS))))
    batch = fl.Loader(source, 3).peek()
    assert (batch["t"].shape, batch["t"].dtype) == ((3, 2, 3), np.float32)
    assert batch["t_length"].tolist() == [1, 2, 3]
    assert np.array_equal(batch["t"][1, :, :2], STRIPS[1])


def test_token_ids_that_ray_stored_as_tensors_get_a_mask(tmp_path):
    ids = [np.arange(1, n + 2) for n in range(3)]
    kind = pa.struct({"data": pa.large_list(pa.int64()), "shape": pa.list_(pa.int64())})
    stored = pa.array([{"data": each, "shape": each.shape} for each in ids], kind)
    table = table_of(*marked(stored, "ray.data.arrow_variable_shaped_tensor", "1"))
    source = fl.read(save(tmp_path / "a.parquet", table), columns=["t"]).rename({"t": "input_ids"})
    batch = fl.Loader(source, 3, pad={"input_ids": fl.Pad(length=4)}).peek()
    assert batch["attention_mask"].tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0]]
    (batch,) = fl.Loader(source.batch_by_length("input_ids", max_total=9), None)
    assert sorted(batch["input_ids"].sum(axis=1)) == [1, 3, 6]
    assert sorted(next(source.pack(6).rows())["input_ids"]) == [1, 1, 1, 2, 2, 3]


@pytest.mark.slow
def test_tensors_keep_the_contract(tmp_path):
    for n, stored in enumerate([of_ray(CUBES), variable_of_ray(STRIPS)]):
        save(tmp_path / f"{n}.parquet", table_of(*stored))
    source = fl.read(tmp_path)
    check_contract(source.shuffle(7), source.rows(), resumes=2)


@each_format
def test_files_may_differ_in_their_tensors_or_lack_them(tmp_path, extension):
    tables = [table_of(*of_ray(CUBES[:1], shape=shape)) for shape in ("[2, 3, 4]", "[6, 4]")]
    tables += [table_of(*variable_of_ray(STRIPS[:1])), pa.table({"id": [0], "t": [None]})]
    paths = [save(tmp_path / f"{n}.{extension}", t) for n, t in enumerate(tables)]
    paths.append(save(tmp_path / f"4.{extension}", [{"id": 0}]))
    shapes = [(2, 3, 4), (6, 4), (2, 1), None, None]
    for chosen in ([0, 1, 2, 3, 4], [3, 0, 4], [3, 2, 4]):
        found = [getattr(row["t"], "shape", None) for row in read([paths[n] for n in chosen])]
        assert found == [shapes[n] for n in chosen]


@each_format
def test_tensors_keep_their_shapes_within_lists_structs_and_maps(tmp_path, extension):
    for stored, field in (of_ray(CUBES[:3]), variable_of_ray(STRIPS[:3])):
        cells = CUBES if "v2" in str(field.metadata) else STRIPS
        inner = pa.StructArray.from_arrays([stored], fields=[field])
        lists = pa.ListArray.from_arrays([0, None, 2, 3], inner)
        maps = pa.MapArray.from_arrays([0, 2, 2, 3], ["a", "b", "c"], inner)
        table = pa.table({"lists": lists, "maps": maps})
        first, second, third = read(save(tmp_path / f"a.{extension}", table))
        assert described(first["lists"][1]["t"]) == described(cells[1])
        assert second == {"lists": None, "maps": []}
        assert [(k, described(v["t"])) for k, v in third["maps"]] == [("c", described(cells[2]))]


def test_a_shape_that_ray_pickled_is_read_without_unpickling():
    """Not from a file, which Ray itself refuses once another test has imported it."""
    tensors = converted(*of_ray(CUBES, shape=pickle.dumps((2, 3, 4), protocol=5)))
    assert described(tensors.to_numpy_ndarray()) == described(CUBES)


def test_a_declared_type_gives_the_stored_values(tmp_path):
    path = save(tmp_path / "a.parquet", table_of(*of_ray(CUBES)))
    assert read(path, types={"t": pa.list_(pa.int64())})[1]["t"] == CUBES[1].ravel().tolist()


@pytest.mark.parametrize("shape", ["[5, 5]", "[-4, -6]", "[2, 3", '"abc"', "[99999999999, 2]"])
def test_a_shape_that_does_not_fit_is_an_error_that_names_the_file(tmp_path, shape):
    path = save(tmp_path / "a.parquet", table_of(*of_ray(CUBES, shape=shape)))
    with pytest.raises(fl.DataError, match=r"a\.parquet"):
        read(path)


def test_a_row_that_does_not_fill_its_shape_is_an_error(tmp_path):
    stored, field = variable_of_ray(STRIPS)
    wrong = pa.array([{"data": [1, 2, 3], "shape": [2, 2]}], stored.type)
    with pytest.raises(fl.DataError, match=r"3 values do not fill the shape \[2, 2\]"):
        read(save(tmp_path / "a.parquet", table_of(wrong, field)))


def test_run_end_encoded_columns_are_their_values(tmp_path):
    words = pc.run_end_encode(pa.array([None, None, "a", "a", "a", "b"] * 3))
    numbers = pc.run_end_encode(pa.array(np.arange(18) // 4))
    inner = pa.StructArray.from_arrays([words], ["word"])
    table = pa.table({"id": range(18), "word": words, "n": numbers, "inner": inner})
    rows = table.to_pylist()
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    returned = fl.source({"id": range(18)}).map_batches(lambda batch: table)
    for n, source in enumerate([fl.read(tmp_path / "a.arrow"), fl.source(table), returned]):
        assert sorted(source.shuffle().rows(), key=lambda row: row["id"]) == rows
        kept = source.filter(pc.field("word") == "a")
        assert list(kept.rows()) == [row for row in rows if row["word"] == "a"]
        assert fl.Loader(source.skip(3), 2).peek()["n"].tolist() == [0, 1]
        assert pq.read_table(source.write_parquet(tmp_path / str(n), key="v")).to_pylist() == rows
