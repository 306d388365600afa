"""The options that say how a CSV file is written, from wherever the file is entered."""

import csv
import io

import pytest
from commands import report
from contract import check_contract
from data import in_order
from format_files import outcome, read, save
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl

TEXT = {"a": str, "b": str}


def as_spark(cell, quote='"'):
    """`test_text_writers.py` has Spark itself."""
    if cell and not set(cell) & {quote, ",", "\n", "\r"}:
        return cell
    return quote + cell.replace("\\", "\\\\").replace(quote, f"\\{quote}") + quote


def written(lines, **dialect):
    out = io.StringIO(newline="")
    csv.writer(out, **dialect).writerows(lines)
    return out.getvalue()


pairs = st.lists(st.tuples(*[st.text("a\\\\\"', \r\né\0", max_size=5)] * 2), max_size=6)


@settings(max_examples=20)
@given(cells=pairs, quote=st.sampled_from("\"'"))
def test_an_escape_counts_within_quotes_only(scratch, cells, quote):
    rows = [{"id": 1, "a": a, "b": b} for a, b in cells]
    body = "".join(f"1,{as_spark(a, quote)},{as_spark(b, quote)}\n" for a, b in cells)
    path = save(scratch / "a.csv", "id,a,b\n" + body)
    options = {"quote": quote, "escape": "\\", "encoding": "utf-8", "delimiter": ","}
    assert outcome(path, types=TEXT if rows else {}, **options) == (rows, [])


@pytest.mark.slow
@settings(max_examples=20)
@given(cells=pairs.filter(bool))
def test_without_quotes_an_escape_counts_everywhere(scratch, cells):
    lines = [("id", "a", "b"), *((1, *pair) for pair in cells)]
    path = save(scratch / "a.csv", written(lines, quoting=csv.QUOTE_NONE, escapechar="\\"))
    options = {"quote": False, "escape": "\\", "encoding": "utf-8", "delimiter": ","}
    rows = [{"id": 1, "a": a, "b": b} for a, b in cells]
    assert outcome(path, types=TEXT, **options) == (rows, [])


def test_an_escape_that_protects_nothing_is_a_bad_record(tmp_path):
    path = save(tmp_path / "a.csv", "n,a\\,b\n1,x\\\n2,y\n3,z\\")
    rows, faults = outcome(path, quote=False, escape="\\", multiline=False)
    assert rows == [{"n": 2, "a,b": "y"}]
    assert ["nothing follows an escape" in fault for fault in faults] == [True, True]


def test_a_header_has_the_quoting_of_the_rows(tmp_path):
    path = save(tmp_path / "a.csv", "n;'it\\'s; so'\n1;'\"a\";b'\n")
    assert read(path, quote="'", escape="\\") == [{"n": 1, "it's; so": '"a";b'}]


def test_quote_overrules_what_a_tsv_seems_to_have(tmp_path):
    path = save(tmp_path / "a.tsv", 'n\ta\n1\t"x" y\n2\t"z"\n')
    assert [row["a"] for row in read(path)] == ['"x" y', '"z"']
    assert [row["a"] for row in read(path, quote='"')] == ["x y", "z"]


def test_nulls_are_unquoted_cells_of_any_column(tmp_path):
    path = save(tmp_path / "a.csv", 'n,a\n1,""\n?,\n,\n\n4,"?"\n5,?\n')
    cells = [(1, ""), (None, None), (None, None), (4, "?"), (5, None)]
    assert outcome(path, nulls=["", "?"]) == ([{"n": n, "a": a} for n, a in cells], [])
    path = save(tmp_path / "b.csv", "n, a\n1, ?\n2, x\n")
    assert [row["a"] for row in read(path, nulls=["?"])] == [None, "x"]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_an_empty_line_of_one_column_is_a_null_if_nulls_says_so(tmp_path, end):
    path = save(tmp_path / "a.csv", "x\n\n1\n\n\n3\n\n".replace("\n", end))
    assert outcome(path, nulls=[""]) == ([{"x": x} for x in (None, 1, None, None, 3, None)], [])
    with pytest.warns(fl.FeedlineWarning, match="cells are all empty"):
        assert read(path) == [{"x": 1}, {"x": 3}]


def test_a_file_without_a_header_may_have_a_title(tmp_path):
    path = save(tmp_path / "a.csv", "Staff\n\nAda;36\nBo;5\n")
    assert read(path, header=False, first_row=3)[0] == {"column_1": "Ada", "column_2": 36}
    assert read(path, header=["name", "age"], first_row=4) == [{"name": "Bo", "age": 5}]
    assert read(path, header=["name", "age"], first_row=9) == []


def test_a_footer_is_left_out_of_each_file_whatever_it_holds(tmp_path):
    save(tmp_path / "a.csv", 'n,a\n1,"x\ny"\n2,z\n\nTotal,3\n"Source: us,\nin May"\n\n')
    save(tmp_path / "b.csv.gz", "n,a\n3,w\nTotal,3\nEnd")
    save(tmp_path / "c.csv", "n,a\nTotal,0\n")
    rows = [{"n": 1, "a": "x\ny"}, {"n": 2, "a": "z"}, {"n": 3, "a": "w"}]
    assert outcome(tmp_path, footer=2) == (rows, [])


WORDS = ['say "hi"', "ends in \\", 'a,\\"b', '"opens', 'closes"', "plain"]
ROWS = [{"id": n, "text": f"{'x' * 500 * (n % 2)}{WORDS[n % 6]}"} for n in range(29)]
SPARK = "".join(f"{row['id']},{as_spark(row['text'])}\n" for row in ROWS)
BARE = "".join(f"{row['id']}\t{row['text']}\n" for row in ROWS)
DIALECTS = {
    "escape": ("a.csv", SPARK, {"header": ["id", "text"], "escape": "\\"}),
    "no quotes": ("a.tsv", f"id\ttext\n{BARE}", {"quote": False}),
    "units and totals": (
        "a.tsv",
        f"id\ttext\n#\tquoted\n{BARE}Total\t\n",
        {"quote": False, "first_row": 3, "footer": 1},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("entered", ["by ranges", "by an index"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_dialect_holds_where_a_file_is_entered_midway(tmp_path, dialect, entered):
    name, content, options = DIALECTS[dialect]
    how = {"multiline": False} if entered == "by ranges" else {"index": tmp_path / "index"}
    pipeline = fl.read(save(tmp_path / name, content), **options, **how)
    assert list(pipeline.rows()) == ROWS
    check_contract(in_order(pipeline, text_fragment_bytes=2000).shuffle(12), ROWS, resumes=2)


def test_a_state_an_index_and_a_cache_belong_to_their_dialect(tmp_path):
    path, index = save(tmp_path / "a.csv", 'n,a\n1,"x,\\\\"\n2,y\n'), tmp_path / "index"

    def loader(**options):
        return fl.Loader(fl.read(path, **options), 1, workers=0)

    state = loader().state_dict()
    loader(quote='"', footer=0).load_state_dict(state)
    with pytest.raises(fl.StateError, match="escape="):
        loader(escape="\\").load_state_dict(state)

    assert len(loader(index=index, escape="\\")) == len(loader(index=index, escape="\\")) == 2
    with pytest.raises(fl.ArgumentError, match=r"built with escape=.*, but here it is None"):
        loader(index=index)

    for options, cell in (({}, "x,\\\\"), ({"escape": "\\"}, "x,\\")):
        assert next(fl.read(path, **options).cache(tmp_path / "cache").rows())["a"] == cell


@pytest.mark.parametrize(
    ("name", "content", "flags", "row"),
    [
        ("a.csv", '1,"a\\"b"\n', "--no-header --escape \\", {"column_1": 1, "column_2": 'a"b'}),
        ("a.csv", 'n,a\nkg,\n1,"b"\nSum,\n', "--no-quote --first-row 3 --footer 1", {"a": '"b"'}),
        ("a.csv", ",n,a\n0,?,'b'\n", "--quote ' --null ? --pandas-index drop", {"n": None}),
        ("a.json", '{"d": {"n": {"0": 1}}}', "--field d --orient columns", {"n": 1}),
    ],
)
def test_the_command_line_has_the_options(tmp_path, name, content, flags, row):
    shown = report("peek", save(tmp_path / name, content), *flags.split())
    assert shown["warnings"] == []
    assert [{name: each[name] for name in row} for each in shown["first_rows"]] == [row]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quote": ""}, "quote must be one punctuation mark, or False for no quoting"),
        ({"quote": True}, "quote must be one punctuation mark"),
        ({"escape": "\\\\"}, "escape must be one punctuation mark"),
        ({"escape": ";", "delimiter": ";"}, "escape must differ from the delimiter"),
        ({"first_row": 2, "header": 2}, "first_row, .* at least 3, but it is 2"),
        ({"footer": -1}, "footer, .* at least 0"),
        ({"nulls": "NA"}, "nulls must be a list of strings"),
        ({"pandas_index": True}, "pandas_index must be one of 'drop', 'keep'"),
        ({"field": "data"}, "field is for JSON, but the format is 'csv'"),
        ({"quote": False, "format": "text"}, "quote is for CSV and TSV"),
        ({"quote": False, "format": "tokens"}, "quote is for CSV and TSV"),
        ({"pandas_index": "keep", "format": "json"}, "pandas_index needs orient="),
    ],
)
def test_a_wrong_option_is_refused(tmp_path, options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        fl.read(save(tmp_path / "a.csv", "n\n1\n"), **options)
