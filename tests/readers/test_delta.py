import json
import struct
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import islice

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import check_contract

import feedline as fl
from feedline.readers import delta

Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def read(path, **options):
    return fl.read(path, format="delta", **options)


def in_any_order(rows):
    return sorted(repr(sorted(row.items())) for row in rows)


def assert_as_the_library(path):
    expected = pa.table(deltalake.DeltaTable(path).scan()).to_pylist()
    assert expected
    assert in_any_order(read(path).rows()) == in_any_order(expected)
    return expected


def ids(pipeline):
    return sorted(row["id"] for row in pipeline.rows())


def commit(path, *actions):
    number = len(list(path.glob("_delta_log/*.json")))
    lines = "".join(json.dumps(action) + "\n" for action in actions)
    (path / f"_delta_log/{number:020}.json").write_text(lines)


def actions(path, kind):
    lines = (path / f"_delta_log/{0:020}.json").read_text().splitlines()
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def deletion_vector(rows):
    """Inline, as the protocol has it. The library reads such vectors, but writes none."""
    bitmap = struct.pack(f"<IIHHI{len(rows)}H", 12346, 1, 0, len(rows) - 1, 16, *rows)
    data = struct.pack("<IQI", 1681511377, 1, 0) + bitmap
    words = struct.iter_unpack(">I", data + bytes(-len(data) % 4))
    text = "".join(Z85[word // 85**power % 85] for (word,) in words for power in range(4, -1, -1))
    sizes = {"sizeInBytes": len(data), "cardinality": len(rows)}
    return {"storageType": "i", "pathOrInlineDv": text, **sizes}


@pytest.mark.parametrize("few_files", [0, 128], ids=["by file", "by row group"])
def test_deletion_vectors_are_applied(tmp_path, monkeypatch, few_files):
    monkeypatch.setattr(delta, "_FEW_FILES", few_files)
    path = tmp_path / "a table"
    deltalake.write_deltalake(
        path,
        pa.table({"id": range(40), "part": ["a b%"] * 20 + ["c"] * 20}),
        partition_by=["part"],
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=deltalake.WriterProperties(max_row_group_size=5),
    )
    add = min(actions(path, "add"), key=lambda each: each["path"])
    gone = [0, 3, 5, 6, 7, 8, 9, 10, 19]
    commit(path, {"remove": add}, {"add": add | {"deletionVector": deletion_vector(gone)}})
    expected = assert_as_the_library(path)
    assert ids(read(path)) == [n for n in range(40) if n not in gone]
    check_contract(read(path), expected, resumes=8)
    with pytest.warns(fl.FeedlineWarning, match="Delta Lake"):
        assert ids(fl.read(path)) == ids(read(path))


def test_deletion_vectors_are_not_missed_with_an_older_library(tmp_path, monkeypatch):
    """1.5 does not show them among a table's actions, and 1.2 cannot read them."""
    on = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(tmp_path, pa.table({"id": range(4)}), configuration=on)
    (add,) = actions(tmp_path, "add")
    commit(tmp_path, {"remove": add}, {"add": add | {"deletionVector": deletion_vector([1])}})
    shown = pa.table(deltalake.DeltaTable(tmp_path).get_add_actions())
    older = shown.select(["path", "size_bytes", "num_records"])
    monkeypatch.setattr(deltalake.DeltaTable, "get_add_actions", lambda self: older)
    assert ids(read(tmp_path)) == [0, 2, 3]
    monkeypatch.delattr(deltalake.DeltaTable, "deletion_vectors")
    with pytest.raises(fl.DataError, match=r"need deltalake 1\.7"):
        read(tmp_path)


def test_partition_values_come_from_the_log_with_their_types(tmp_path):
    parts = {
        "text": ["a/b=c%20 é", "007", None],
        "day": [date(2024, 2, 29), None, date(1, 1, 1)],
        "flag": [True, False, None],
        "small": pa.array([-1, 2, None], pa.int8()),
        "at": [datetime(2024, 1, 2, 3, 4, 5, 6, UTC)] * 3,
    }
    table = pa.table({"id": [0, 1, 2], "price": [Decimal("1.50")] * 3, **parts})
    deltalake.write_deltalake(tmp_path, table, partition_by=list(parts))
    assert sorted(read(tmp_path).rows(), key=lambda row: row["id"]) == table.to_pylist()
    assert sorted(row["flag"] or 0 for row in read(tmp_path, columns=["flag"]).rows()) == [0, 0, 1]


NESTED = pa.table(
    {
        "id": [0, 1, 2],
        "point": [{"x": 1, "tags": [{"z": 2}, None]}, None, {"x": None, "tags": None}],
        "map": pa.array(
            [[("k", {"v": 1})], [], None], pa.map_(pa.string(), pa.struct({"v": pa.int64()}))
        ),
    }
)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_mapped_columns_get_their_names_at_every_depth(tmp_path, mode):
    deltalake.write_deltalake(tmp_path, NESTED, configuration={"delta.columnMapping.mode": mode})
    assert list(read(tmp_path).rows()) == NESTED.to_pylist()
    assert list(read(tmp_path).skip(1).rows()) == NESTED.to_pylist()[1:]
    (metadata,) = actions(tmp_path, "metaData")
    renamed = metadata["schemaString"].replace('"name":"z"', '"name":"new"')
    commit(tmp_path, {"metaData": metadata | {"schemaString": renamed}})
    assert next(read(tmp_path).rows())["point"]["tags"][0] == {"new": 2}


def test_older_files_get_the_columns_that_were_added_since(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"id": [0], "point": [{"x": 1}]}))
    later = pa.table({"id": [1], "point": [{"x": 2, "y": 3}], "more": ["m"]})
    deltalake.write_deltalake(tmp_path, later, mode="append", schema_mode="merge")
    assert {"id": 0, "point": {"x": 1, "y": None}, "more": None} in assert_as_the_library(tmp_path)
    assert in_any_order(read(tmp_path, columns=["more"]).rows()) == in_any_order(
        [{"more": None}, {"more": "m"}]
    )


def test_a_feature_that_changes_rows_and_is_unknown_is_refused(tmp_path):
    deltalake.write_deltalake(tmp_path, pa.table({"id": [0]}))
    features = {"readerFeatures": ["variantType"], "writerFeatures": ["variantType"]}
    commit(tmp_path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(fl.DataError, match="uses variantType"):
        read(tmp_path)


@pytest.mark.parametrize(
    "name", ["simple_table", "delta-0.8.0-partitioned", "table_with_column_mapping"]
)
def test_tables_that_spark_wrote(samples, name):
    assert_as_the_library(samples / "delta" / name)


@pytest.fixture
def appended(tmp_path):
    for start in (0, 10):
        table = pa.table({"id": range(start, start + 10), "part": [start] * 10})
        deltalake.write_deltalake(tmp_path / "data", table, mode="append", partition_by=["part"])
    return tmp_path / "data"


def test_a_table_that_was_only_appended_to_stays_a_folder_of_parquet(appended):
    states = [
        fl.Loader(fl.read(place).shuffle(), 1).state_dict()
        for place in (appended, sorted(appended.glob("*/*.parquet")))
    ]
    assert states[0] == states[1]


def test_deleted_rows_never_come_back_silently(appended, in_bucket):
    first = fl.Loader(fl.read(appended), 1)
    list(islice(first, 3))
    deltalake.DeltaTable(appended).delete("id = 4")
    for arguments in ({"location": appended}, in_bucket):
        with pytest.warns(fl.FeedlineWarning, match=r'Delta Lake table.*format="delta"'):
            current = fl.read(**arguments)
        assert ids(current) == [n for n in range(20) if n != 4]
        for inside in ("/part=0", "/*/*.parquet"):
            with pytest.warns(fl.FeedlineWarning, match="deleted or replaced"):
                fl.read(**arguments | {"location": f"{arguments['location']}{inside}"})
    assert ids(fl.read(appended / "part=10")) == list(range(10, 20))
    for options in ({"format": "parquet"}, {"index": appended.parent / "index"}):
        with pytest.warns(fl.FeedlineWarning, match="deleted or replaced"):
            fl.read(appended, **options)
    with pytest.raises(fl.StateError, match=r'every Parquet file.*format="parquet"'):
        fl.Loader(current, 1).load_state_dict(first.state_dict())


@pytest.mark.filterwarnings("ignore:.*is a Delta Lake table")
def test_each_version_of_the_log_is_loaded_once(appended, monkeypatch):
    def loads(action):
        versions.clear()
        action()
        return versions

    def load(path, version, options):
        versions.append(version)
        return table(path, version, options)

    versions, table = [], deltalake.DeltaTable
    table(appended).delete("id = 4")
    state = fl.Loader(fl.read(appended), 1).state_dict()
    monkeypatch.setattr(deltalake, "DeltaTable", load)

    def resume():
        loader = fl.Loader(fl.read(appended), 1)
        loader.load_state_dict(state)
        assert len(list(loader)) == 19

    assert loads(lambda: fl.read(appended)) == [None]
    assert loads(lambda: read(appended, revision=2)) == [None]
    assert loads(resume) == [None]
    table(appended).delete("id = 5")
    assert loads(resume) == [None, 2]


def test_a_file_that_the_folder_has_lost_is_named(appended):
    (file,) = appended.glob("part=10/*")
    file.unlink()
    with pytest.warns(fl.FeedlineWarning, match=f"{file.name}', which the folder lacks"):
        assert ids(fl.read(appended)) == list(range(10))
    assert ids(fl.read(appended, format="parquet")) == list(range(10))


def test_the_log_may_name_its_own_files_by_their_urls(appended):
    (add,) = actions(appended, "add")
    commit(appended, {"remove": add}, {"add": add | {"path": f"{appended.as_uri()}/{add['path']}"}})
    assert ids(fl.read(appended)) == ids(read(appended)) == list(range(20))


def test_a_log_that_fails_is_tried_as_often_as_was_asked(appended, server, in_bucket):
    server.inject("_last_checkpoint", times=100, status=503)
    in_bucket["storage_options"] |= {"retries": 0}
    with pytest.warns(fl.FeedlineWarning, match="Its log is unread"):
        assert ids(fl.read(**in_bucket)) == list(range(20))
    assert sum(each.status == 503 for each in server.requests()) <= 2


def test_without_the_library_a_table_is_read_as_before_with_a_warning(appended, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.warns(fl.FeedlineWarning, match=r"Delta Lake.*pip install"):
        assert ids(fl.read(appended)) == list(range(20))
    assert ids(fl.read(appended, format="parquet")) == list(range(20))
    with pytest.raises(fl.MissingExtraError, match=r"\[delta\]"):
        read(appended)


@pytest.mark.parametrize(
    ("marker", "inside", "name"),
    [
        (".hoodie/hoodie.properties", "", "Hudi"),
        ("metadata/00001-a.metadata.json", "", "Iceberg"),
        ("metadata/v1.metadata.json", "/data", "Iceberg"),
    ],
)
def test_other_table_formats_are_named_in_a_warning(tmp_path, in_bucket, marker, inside, name):
    for file in (tmp_path / "data" / marker, tmp_path / "data/data/a.parquet"):
        file.parent.mkdir(parents=True)
        pq.write_table(pa.table({"id": [1]}), file)
    for arguments in ({"location": tmp_path / "data"}, in_bucket):
        with pytest.warns(fl.FeedlineWarning, match=name):
            fl.read(
                **arguments | {"location": f"{arguments['location']}{inside}"}, format="parquet"
            )
