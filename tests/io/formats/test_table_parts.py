"""A row group is read with its own part of the footer, and rows of an Arrow batch by themselves."""

import decimal
import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import check_contract
from data import as_table, by_bytes, ids, untidy
from format_files import read, save
from servers import Server

import feedline as fl
from feedline.io.formats import parquet, parquet_footer


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.getbasetemp()) as running:
        yield running


def url(server, path):
    return f"{server.url}/{path.parent.name}/{path.name}"


def written(path, table, rows=None, new=pa.ipc.new_file, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return path


def finely(pipeline, **constants):
    sizes = {"arrow_fragment_bytes": 64, "arrow_column_bytes": 1, "least_fragment_bytes": 1}
    return by_bytes(pipeline, **sizes | constants)


def test_statistics_that_look_like_the_end_of_a_row_group_mislead_nobody(tmp_path):
    def write(value):
        rows = [{"x": value, "n": n} for n in range(3)]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=1)
        return rows

    write(b"123456")
    size = pq.read_metadata(tmp_path / "a.parquet").row_group(0).total_byte_size
    rows = write(b"\0\x16" + parquet_footer._encoded(size) + b"\x16\x02")
    assert pq.read_metadata(tmp_path / "a.parquet").row_group(0).total_byte_size == size
    assert read(tmp_path) == rows


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "requests"), [(1 << 20, 1), (0, 2)])
def test_a_remote_footer_is_kept_unless_it_is_large(tmp_path, server, monkeypatch, kept, requests):
    monkeypatch.setattr(parquet_footer, "_MOST_KEPT", kept)
    monkeypatch.setattr(parquet_footer, "_PAGE_BYTES", 1000)
    monkeypatch.setattr(parquet, "_LARGE_FOOTER", -(1 << 20))
    rows = [{"id": n, "text": "x" * n} for n in range(70)]
    pipeline = fl.read([url(server, save(tmp_path / f"{n}.parquet", rows)) for n in range(2)])
    server.requests()
    assert list(pipeline.rows()) == 2 * rows
    assert len(server.requests()) == 2 * 18 * requests


def test_no_parsed_footer_is_kept(tmp_path):
    import gc

    pipeline = fl.read(save(tmp_path / "a.parquet", [{"id": n} for n in range(40)]))
    layout = pipeline._op.source._layouts([0], fl.order.spec.ORDER_1)[0]
    found = gc.get_referents(*layout.details, *vars(layout.details.footer).values())
    assert not any(isinstance(each, pq.FileMetaData) for each in [*layout.details, *found])


def many_types(count):
    draw = random.Random(0)

    def column(make, kind):
        return pa.array([None if draw.random() < 0.2 else make(n) for n in range(count)], kind)

    def text(n):
        return f"é{n}" * draw.choice([0, 1, 9, 900])

    def some(make):
        return lambda n: [draw.choice([None, make(n)]) for _ in range(n % 4)]

    words = column(text, pa.string())
    views = words.cast(pa.string_view())
    pointers = np.frombuffer(views.buffers()[1], "V16")[::-1][np.argsort(np.arange(count) % 7)]
    scattered = [None, pa.py_buffer(pointers.tobytes()), *views.buffers()[2:]]
    tensors = np.arange(count * 6, dtype="f4").reshape(count, 2, 3)
    inner = pa.struct({"a": pa.list_(pa.string()), "b": pa.bool_(), "c": pa.null()})
    return pa.table(
        {
            "id": np.arange(count),
            "null": pa.nulls(count),
            "flag": column(lambda n: n % 3 == 0, pa.bool_()),
            "views": views,
            "scattered": pa.Array.from_buffers(pa.string_view(), count, scattered),
            "text": words,
            "bytes": column(lambda n: text(n).encode(), pa.large_binary()),
            "fixed": column(lambda n: b"%03d" % n, pa.binary(3)),
            "decimal": column(decimal.Decimal, pa.decimal128(9, 2)),
            "kind": column(lambda n: "abc"[n % 3], pa.string()).dictionary_encode(),
            "lists": column(some(some(int)), pa.large_list(pa.list_(pa.int16()))),
            "pairs": column(lambda n: [text(n), None], pa.list_(pa.string(), 2)),
            "struct": column(lambda n: {"a": some(text)(n), "b": n % 2 == 0}, inner),
            "empty": column(lambda n: [], pa.list_(inner)),
            "map": column(lambda n: [(f"k{n}", n)], pa.map_(pa.string(), pa.int8())),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        }
    )


def by_id(pipeline):
    return repr(sorted(pipeline.rows(workers=0), key=lambda row: row["id"]))


@pytest.mark.slow
@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_parts_of_a_batch_hold_what_the_whole_does(tmp_path, new, compression):
    table = many_types(100)
    path = written(tmp_path / "a.arrow", table, 61, new, compression=compression)
    for columns in (None, ["struct", "id", "kind", "scattered"]):
        source = fl.read(path, columns=columns)
        assert by_id(finely(source.shuffle(10), window_fragments=1)) == by_id(source)
    assert [row["map"] for row in read(path)] == table["map"].to_pylist()


@pytest.mark.parametrize(
    "arrange", [lambda source: source, lambda source: finely(source.shuffle())]
)
def test_empty_arrays_may_come_without_offsets(tmp_path, arrange):
    nothing, zeros = pa.py_buffer(b""), pa.py_buffer(bytes(4 * 61))
    words = pa.Array.from_buffers(pa.string(), 0, [None, nothing, nothing])
    inner = pa.Array.from_buffers(pa.list_(words.type), 0, [None, nothing], children=[words])
    outer = pa.Array.from_buffers(pa.list_(inner.type), 60, [None, zeros], children=[inner])
    source = fl.read(written(tmp_path / "a.arrow", pa.table({"id": range(60), "x": outer})))
    assert by_id(arrange(source)) == repr([{"id": n, "x": []} for n in range(60)])


def test_types_whose_rows_lie_anywhere_stay_in_whole_batches(tmp_path):
    table = pa.table({"id": range(60), "x": pa.array([[1, 2]] * 60, pa.list_view(pa.int64()))})
    source = fl.read(written(tmp_path / "a.arrow", table))
    assert by_id(finely(source.shuffle(4))) == by_id(source)


def test_what_polars_writes_is_cut_too(tmp_path):
    import polars

    rows = [{"id": n, "text": f"t{n}" * n, "kind": "ab"[n % 2]} for n in range(90)]
    polars.DataFrame(rows, schema_overrides={"kind": polars.Categorical}).write_ipc(tmp_path / "a")
    found = list(finely(fl.read(tmp_path / "a", format="arrow").shuffle(8)).rows(workers=0))
    assert sorted(found, key=lambda row: row["id"]) == rows


def test_a_stream_may_replace_its_dictionaries(tmp_path):
    words = [pa.array([f"w{n}"] * 40).dictionary_encode() for n in range(3)]
    table = pa.table({"id": range(120), "word": pa.chunked_array(words)})
    source = fl.read(written(tmp_path / "a.arrow", table, new=pa.ipc.new_stream))
    assert by_id(finely(source.shuffle(8))) == repr(table.to_pylist())


@pytest.mark.slow
def test_a_file_of_one_batch_keeps_the_contract(tmp_path):
    source = fl.read(written(tmp_path / "a.arrow", as_table(untidy(50))))
    check_contract(finely(source.shuffle(12), window_fragments=4), source.rows(), resumes=4)


@pytest.mark.slow
def test_one_batch_is_shuffled_in_small_pieces_of_which_a_rank_fetches_its_own(tmp_path, server):
    table = pa.table({"id": range(8000), "text": [f"{n:1000}" for n in range(8000)]})
    path = written(tmp_path / "a.arrow", table)
    local, remote = (
        by_bytes(fl.read(place).shuffle(), window_bytes=2 << 20, window_fragments=32)
        for place in (path, url(server, path))
    )
    assert len({n // 500 for n in ids(local.take(256))}) >= 14
    assert ids(local.take(40)) == ids(remote.take(40))
    server.requests()
    with fl.Loader(remote, 50, rank=3, world_size=8) as loader:
        assert all(int(batch["text"][0]) == batch["id"][0] for batch in loader)
    assert sum(request.size for request in server.requests()) < path.stat().st_size / 5


@pytest.mark.parametrize("rows", [1, 50])
def test_arrow_holds_and_counts_only_the_columns_read(tmp_path, rows):
    path = written(
        tmp_path / "a.arrow", pa.table({"id": range(50), "x": [bytes(10**5)] * 50}), rows
    )
    pipeline = by_bytes(fl.read(path, columns=["id"]).shuffle(), window_bytes=10**4)
    assert "100%" in pipeline.explain() or "all" in pipeline.explain()
    with fl.Loader(pipeline, 1, format="arrow") as loader:
        assert sorted(batch["id"][0].as_py() for batch in loader) == list(range(50))


def test_offsets_that_point_outside_are_an_error(tmp_path):
    out = written(io.BytesIO(), pa.table({"text": ["abcdefg"] * 99}))
    offsets = np.arange(0, 700, 7, dtype="<i4")
    path = save(tmp_path / "a.arrow", out.getvalue().replace(offsets.tobytes(), bytes(offsets * 9)))
    with pytest.raises(fl.DataError, match=r"a\.arrow: the rows from \d+ on cannot be read"):
        list(finely(fl.read(path).shuffle(4)).rows())


@pytest.mark.slow
@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_opening_a_remote_file_of_small_batches_fetches_none_of_them(tmp_path, server, new):
    table = pa.table({"id": range(2000), "text": [f"{n:500}" for n in range(2000)]})
    path = written(tmp_path / "a.arrow", table, 10, new)
    server.requests()
    source = fl.read(url(server, path), columns=["id"])
    assert sum(request.size for request in server.requests()) < path.stat().st_size / 100
    assert source.count() == 2000
    assert ids(source.shuffle(100)) == ids(fl.read(path, columns=["id"]).shuffle(100))


def test_a_remote_file_is_counted_by_the_headers_that_its_footer_lists(tmp_path, server):
    words = pa.array(["a", "b"] * 1000).dictionary_encode()
    table = pa.table({"id": range(2000), "word": words, "text": [f"{n:500}" for n in range(2000)]})
    path = written(tmp_path / "a.arrow", table, 100)
    server.requests()
    source = fl.read(url(server, path))
    assert source.count() == 2000
    assert sum(request.size for request in server.requests()) < path.stat().st_size / 100
    assert list(source.rows()) == table.to_pylist()
