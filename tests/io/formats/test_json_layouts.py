"""JSON files that are one value, with the rows inside."""

import json

import pytest
from contract import check_contract
from format_files import outcome, people, read, save
from indexed_files import padded

import feedline as fl

ROWS = people(3)


def by_columns(rows):
    return {name: {str(n): row[name] for n, row in enumerate(rows)} for name in rows[0]}


def under_a_key(rows):
    return {"note": 'é "data": [', "meta": {"data": [{}]}, "data": rows, "test": [{"id": "]"}]}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
@pytest.mark.parametrize("rows", [ROWS, []])
def test_field_gives_the_array_under_a_key_of_the_outermost_object(tmp_path, name, indent, rows):
    text = json.dumps(under_a_key(rows), indent=indent, ensure_ascii=False)
    save(tmp_path / "b.json", "\n")
    save(tmp_path / name, f"\ufeff{text}\n")
    assert outcome(tmp_path, field="data") == (rows, [])


def test_a_field_is_streamed_and_its_bad_records_are_named(tmp_path):
    text = json.dumps({"test": people(50), "data": [*people(50), 7], "dev": people(50)}, indent=0)
    rows, (fault,) = outcome(save(tmp_path / "a.json", text), field="data", max_record_bytes=200)
    assert rows == people(50)
    assert "line 505: a row must be a JSON object" in fault


@pytest.mark.slow
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize(
    ("make", "options"), [(under_a_key, {"field": "data"}), (by_columns, {"orient": "columns"})]
)
def test_the_promises_hold(tmp_path, make, options, index):
    rows = padded(people(30))
    path = save(tmp_path / "a.json", json.dumps(make(rows)))
    pipeline = fl.read(path, index=tmp_path / "index" if index else None, **options)
    assert list(pipeline.rows()) == rows
    check_contract(pipeline.shuffle(12), rows, resumes=2)


def test_columns_may_be_lists_under_a_field(tmp_path):
    path = save(tmp_path / "a.json", '{"d": {"n": [1, "x", 3], "a": [[], null, {}]}}')
    rows, (fault,) = outcome(path, field="d", orient="columns", types={"n": int})
    assert rows == [{"n": 1, "a": []}, {"n": 3, "a": {}}]
    assert "a.json, row 1: column 'n' holds 'x'" in fault


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('{"a": [], "b": 1}', {"field": "d"}, "field='d', but the keys are 'a', 'b'"),
        ('{"a": []}', {"field": "d", "orient": "values"}, "field='d', but the keys are 'a'"),
        ('{"d": {"n": [1]}}', {"field": "d"}, 'holds no array.* orient="columns"'),
        ('[{"d": []}]', {"field": "d"}, "not one valid JSON object"),
        ('{"d": [{}]}\n{"d": [{}]}', {"field": "d"}, "line 2.*something follows"),
        ('{"d": [{}], "d": []}', {"field": "d"}, "has the key 'd' twice"),
        ('{"d": [{}], "e": [1,', {"field": "d"}, "cut short"),
        ('{"d": [{}, {', {"field": "d"}, "ends before its array is closed"),
        ('{"n": [1], "a": []}', {"orient": "columns"}, "lists of one length"),
        ('{"columns": ["n"], "data": [[1, 2]]}', {"orient": "split"}, "a list as long"),
        ('{"columns": ["n", "n"], "data": [[1, 2]]}', {"orient": "split"}, "distinct"),
        ('{"0": 1}', {"orient": "index"}, "an object for each row"),
        ("{}\n{}", {"orient": "index"}, "not valid JSON.* a file is one value"),
        ('{"0": {}}', {"orient": "index", "max_record_bytes": 8}, "is parsed whole"),
        ("[[1], [2]]", {}, 'pass orient="values"'),
    ],
)
def test_a_file_of_another_layout_is_refused_by_name(tmp_path, text, options, message):
    with pytest.raises(fl.DataError, match=f"a.json.*{message}"):
        read(save(tmp_path / "a.json", text), **options)


@pytest.mark.parametrize(
    ("value", "files", "remedy"),
    [
        (under_a_key(ROWS), 3, 'field="data"'),
        ({"version": 1, "questions": ROWS}, 1, 'field="questions"'),
        (by_columns(ROWS), 3, 'orient="columns"'),
        ({"n": [1, 2], "a": ["x", "y"]}, 1, 'orient="columns"'),
        ({row["text"]: row for row in ROWS}, 1, 'orient="index" if they are rows'),
    ],
)
def test_a_table_that_is_read_as_one_row_draws_a_warning(tmp_path, value, files, remedy):
    assert read(save(tmp_path / "0.json", json.dumps([value]))) == [value]  # Plainly one row.
    for number in range(files):
        save(tmp_path / f"{number}.json", json.dumps(value))
    with pytest.warns(fl.FeedlineWarning, match=f"is read as one row.*{remedy}"):
        assert read(tmp_path) == [value] * files
    assert read(tmp_path, orient="records") == read(tmp_path, columns=[*value]) == [value] * files


@pytest.mark.parametrize(
    ("names", "value"),
    [
        (["a.json", "b.json"], {"image": "a.jpg", "objects": ROWS}),
        (["a.json"], {"messages": ROWS}),
        (["a.json"], {"id": 1, "tokens": [1, 2], "meta": {"a": 1}}),
        (["a.jsonl"], {"data": ROWS}),
    ],
)
def test_a_row_in_each_file_may_be_meant(tmp_path, names, value):
    for name in names:
        save(tmp_path / name, json.dumps(value))
    assert read(tmp_path) == [value] * len(names)
