"""`drop`. Its place in the contract is in `test_steps.py`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from data import documents, untidy
from format_files import save

import feedline as fl


def test_untidy_rows_keep_their_other_keys_in_their_own_order():
    rows = [dict(reversed(row.items())) if row["id"] % 3 else row for row in untidy(40)]
    rows += [{"x": 1}, {"one": 1, "rare": 2, "other": 3}]
    expected = [[item for item in row.items() if item[0] not in ("x", "rare")] for row in rows]
    for source in (fl.source(rows), fl.source(lambda: iter(rows)), fl.source(rows).map(dict)):
        assert [list(row.items()) for row in source.drop("x", "rare").rows()] == expected


def test_a_dropped_column_is_not_downloaded_unless_an_earlier_step_reads_it(server):
    blobs = [np.random.default_rng(n).bytes(20_000) for n in range(100)]
    table = pa.table({"id": range(100), "blob": blobs, "odd": [n % 2 for n in range(100)]})
    pq.write_table(table, server.folder / "wide.parquet")
    pipeline = fl.read(f"{server.url}/wide.parquet")
    server.requests()
    rows = pipeline.filter(pc.field("odd") == 1).drop("blob", "odd").rows()
    assert list(rows) == [{"id": n} for n in range(1, 100, 2)]
    assert sum(request.size for request in server.requests()) < 100_000
    measured = pipeline.map(lambda row: {"size": len(row["blob"])}, writes="size").drop("blob")
    assert next(measured.rows()) == {"id": 0, "odd": 0, "size": 20_000}


def test_later_steps_know_that_the_column_is_gone():
    pipeline = fl.source(documents(3)).tokenize("bytes")
    with pytest.raises(fl.ArgumentError, match="no column 'id'"):
        pipeline.drop("id").select("id")
    assert list(next(iter(fl.Loader(pipeline.drop("input_ids"), 3)))) == ["id"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["txet"], "drop: there is no column 'txet'. The columns are .* Did you mean 'text'"),
        ([], "at least one column"),
        ([["id"]], "must be a string"),
        (["id", "text"], "names all columns"),
    ],
)
def test_a_mistake_is_named(names, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.source(documents(3)).drop(*names)


def test_a_name_that_cannot_be_checked_warns_and_still_drops(tmp_path):
    rows = [{"id": n, "text": "word " * 200} for n in range(4000)]
    path = save(tmp_path / "a.jsonl", [*rows, {"id": -1, "late": 1}])
    with pytest.warns(fl.FeedlineWarning, match="in the first rows, there is no column 'late'"):
        pipeline = fl.read(path).drop("late", "text")
    assert list(pipeline.rows())[-1] == {"id": -1}
    made = fl.source(documents(3)).map(lambda row: {"id": row["id"], "label": 1})
    assert made.drop("label").head(1) == [{"id": 0}]
    with pytest.warns(fl.FeedlineWarning, match="no column 'lable'. Did you mean 'label'"):
        made.drop("lable").head(1)


def test_a_cache_tells_drops_apart(tmp_path):
    source = fl.source(documents(3))
    assert [list(source.drop(name).cache(tmp_path).head(1)[0]) for name in ("id", "text")] == [
        ["text"],
        ["id"],
    ]
