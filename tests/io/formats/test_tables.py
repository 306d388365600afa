import csv
import datetime
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data import in_order
from format_files import people, read, save, shards
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl

each_format = pytest.mark.parametrize("extension", ["parquet", "arrow", "arrows"])


@each_format
@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["ab", "ba"])
def test_files_are_unified_by_column_name(tmp_path, extension, order):
    first = pa.table({"a": pa.array([1], pa.int8()), "b": [None], "c": [[]]})
    second = pa.table({"d": [True], "c": [["x"]], "b": ["word"], "a": [2**40]})
    paths = [save(tmp_path / f"{n}.{extension}", table) for n, table in enumerate([first, second])]
    rows = [{"a": 1, "b": None, "c": [], "d": None}, second.to_pylist()[0]]
    assert read(paths[order]) == rows[order]


@pytest.mark.parametrize(
    "values",
    [
        (pa.array([2**60 + 1]), pa.array([0.5])),
        (pa.array([1]), pa.array(["one"])),
        (pa.array([2**64 - 1], pa.uint64()), pa.array([-1])),
        (pa.array(["text"]), pa.array([b"\xff"])),
        (pa.array([[2**60 + 1]]), pa.array([[0.5]])),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"])),
    ],
    ids=lambda pair: " and ".join(str(each.type) for each in pair),
)
def test_types_that_have_nothing_in_common_keep_their_values(tmp_path, values):
    for number, column in enumerate(values):
        save(tmp_path / f"{number}.parquet", pa.table({"x": column}))
    assert repr(read(tmp_path)) == repr([{"x": column[0].as_py()} for column in values])


def test_a_struct_may_gain_a_field(tmp_path):
    save(tmp_path / "0.parquet", [{"meta": {"x": 1}}])
    save(tmp_path / "1.parquet", [{"meta": {"y": "new", "x": 2}}])
    assert read(tmp_path) == [{"meta": {"x": 1, "y": None}}, {"meta": {"x": 2, "y": "new"}}]


def test_a_column_that_only_an_unsampled_file_has_is_not_dropped(tmp_path):
    shards(tmp_path, "parquet", [1] * 130)
    save(tmp_path / "part-001.parquet", [{"id": 1, "rare": "kept"}])
    assert read(tmp_path)[1] == {"id": 1, "text": None, "score": None, "rare": "kept"}
    with pytest.raises(fl.ArgumentError, match="declare it with types"):
        fl.read(tmp_path, columns=["rare"])
    rows = read(tmp_path, columns=["rare"], types={"rare": str})
    assert rows[:2] == [{"rare": None}, {"rare": "kept"}]


def test_a_name_with_a_dot_is_one_column(tmp_path):
    path = save(tmp_path / "a.parquet", [{"a": {"b": 1, "c": 2}, "a.b": 3}])
    assert read(path, columns=["a.b"]) == [{"a.b": 3}]
    assert read(path, columns=["a"]) == [{"a": {"b": 1, "c": 2}}]


@each_format
def test_types_convert_columns_or_name_the_row_that_does_not_fit(tmp_path, extension):
    path = save(tmp_path / f"a.{extension}", people(9))
    assert read(path, columns=["id"], types={"id": str})[8] == {"id": "8"}
    with pytest.raises(
        fl.DataError, match=r"row 1: column 'score' holds 0\.25, which is not int64"
    ):
        read(path, types={"score": int})


@each_format
def test_a_file_that_is_cut_short_is_named(tmp_path, extension):
    path = save(tmp_path / f"a.{extension}", people(9))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(fl.DataError, match=rf"a\.{extension}: .*cut short"):
        fl.read(path)


def test_a_table_inside_gzip_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(fl.DataError, match=r"a\.parquet\.gz: .*Decompress"):
        fl.read(save(tmp_path / "a.parquet.gz", people(2)))


def test_a_damaged_page_is_an_error_and_unread_columns_stay_unread(tmp_path):
    out = io.BytesIO()
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    pq.write_table(pa.table({"a": ["sound"], "b": [1]}), out, **options)
    path = save(tmp_path / "a.parquet", out.getvalue().replace(b"sound", b"wrong"))
    with pytest.raises(fl.DataError, match=r"a\.parquet: the rows from 0 on cannot be read"):
        read(path)
    assert read(path, columns=["b"]) == [{"b": 1}]


@pytest.mark.parametrize("length", [2000, 8000])
def test_a_long_string_that_is_stored_once_is_not_decoded_all_at_once(tmp_path, length):
    prompts = pa.DictionaryArray.from_arrays(pa.repeat(0, 50_000), ["x" * length])
    pq.write_table(pa.table({"prompt": prompts}), tmp_path / "a.parquet", store_schema=False)
    before = pa.total_allocated_bytes()
    batches = iter(fl.Loader(fl.read(tmp_path), 1, workers=0))
    assert next(batches) == {"prompt": ["x" * length]}
    assert pa.total_allocated_bytes() - before < 20_000_000


def test_old_style_timestamps_far_from_today_are_exact(tmp_path):
    rows = [{"at": datetime.datetime(9999, 12, 31, 3)}, {"at": datetime.datetime(1, 1, 1)}]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", **options)
    assert read(tmp_path) == rows


def test_what_polars_writes_can_be_shuffled(tmp_path):
    import polars

    rows = [{"text": f"t{n}", "tags": [f"a{n}"], "kind": "ab"[n % 2]} for n in range(9)]
    frame = polars.DataFrame(rows, schema_overrides={"kind": polars.Categorical})
    frame.write_ipc(tmp_path / "a.arrow")
    frame.write_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert sorted(fl.read(path).shuffle(4).rows(), key=lambda row: row["text"]) == rows


@pytest.mark.slow
def test_parquet_from_many_writers_equals_what_arrow_reads(samples):
    paths = sorted((samples / "parquet-testing").rglob("*.parquet"))
    assert len(paths) > 50
    for path in paths:
        expected = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
        batches = list(fl.Loader(fl.read(path), 10**6, format="arrow", workers=0))
        assert sum(len(batch[expected.column_names[0]]) for batch in batches) == len(expected), (
            path.name
        )
        for name in expected.column_names if batches else ():
            found, column = batches[0][name], expected[name].combine_chunks()
            as_text = {"window": 10**6, "container_window": 10**6}
            assert found.equals(column) or found.to_string(**as_text) == column.to_string(**as_text)


def test_parquet_samples_give_their_expected_values(samples):
    paths = sorted((samples / "parquet-testing").rglob("*_expect.csv"))
    assert len(paths) == 4
    for path in paths:
        rows = read(path.with_name(path.name.replace("_expect.csv", ".parquet")))
        found = [["" if cell is None else str(cell) for cell in row.values()] for row in rows]
        assert found == list(csv.reader(path.read_text().splitlines()))[1:], path.name


@settings(max_examples=30)
@given(
    lengths=st.lists(st.integers(0, 9), max_size=6),
    new=st.sampled_from([pa.ipc.new_file, pa.ipc.new_stream]),
    compression=st.sampled_from([None, "lz4"]),
    fragment_bytes=st.integers(1, 2000),
    width=st.sampled_from([1, 300]),
)
def test_what_arrow_writes_is_counted_and_read(
    scratch, lengths, new, compression, fragment_bytes, width
):
    words = pa.array([f"w{n}" for n in range(10)])
    schema = pa.schema(
        {"word": pa.dictionary(pa.int64(), pa.string())}
        | {f"n{n}": pa.int8() for n in range(width)}
    )
    rows, options = [], pa.ipc.IpcWriteOptions(compression=compression, emit_dictionary_deltas=True)
    with new(scratch / "a.arrow", schema, options=options) as writer:
        for n, length in enumerate(lengths):
            word = pa.DictionaryArray.from_arrays(
                pa.array([n] * length, pa.int64()), words[: n + 1]
            )
            writer.write(pa.record_batch([word, *[[n] * length] * width], schema=schema))
            rows += [{"word": f"w{n}", "n0": n}] * length
    pipeline = fl.read(scratch / "a.arrow", columns=["word", "n0"])
    pipeline = in_order(pipeline, arrow_fragment_bytes=fragment_bytes)
    assert pipeline.count() == len(rows)
    assert list(pipeline.rows(workers=0)) == rows
