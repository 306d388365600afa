import csv
import datetime
import io
import json

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from format_files import delimited, outcome, people, read, save
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.io.formats.csv_records import after_last_record, find_records
from feedline.io.formats.csv_types import CellType, convert


@pytest.fixture
def cells(tmp_path):
    """Reads cells as one column of a file."""

    def column(*texts, delimiter=",", **options):
        lines = [f"x{delimiter}y", *(f"{text}{delimiter}y" for text in texts)]
        return [row["x"] for row in read(save(tmp_path / "a.csv", "\n".join(lines)), **options)]

    return column


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["1", " -2 ", "", "NA"], [1, -2, None, None]),
        (["1", "2.5", "1e3", "-inf", "null"], [1.0, 2.5, 1000.0, float("-inf"), None]),
        (["true", "FALSE", ""], [True, False, None]),
    ],
)
def test_numbers_and_booleans_are_inferred(cells, texts, values):
    assert repr(cells(*texts)) == repr(values)


@pytest.mark.parametrize(
    "texts",
    [
        ["007", "0420", "12"],
        ["null", "NA", "None", "word", ""],
        ["null", "NA", "None"],
        ["+4912345", "1"],
        ["0x1F", "1"],
        ["2024-01-02", "2024-03-04"],
        ["9223372036854775808", "1"],
        ["9007199254740993", "1.5"],
    ],
)
def test_what_would_lose_by_converting_stays_text(cells, texts):
    assert cells(*texts) == texts


def test_types_override_inference(cells):
    assert cells("007", types={"x": int}) == [7]
    assert cells("1", "", types={"x": str}) == ["1", ""]
    assert cells("2024-01-02", "", types={"x": "date"}) == [datetime.date(2024, 1, 2), None]


@pytest.mark.parametrize("late", ["word", "-007", "1.5"])
def test_a_late_cell_of_another_type_is_an_error_with_its_place_and_remedy(tmp_path, late):
    path = save(tmp_path / "a.csv", "id,n\n" + f"{'a' * 90},12\n" * 30_000 + f"a,{late}\n")
    message = rf"a.csv, line 30002: column 'n' holds '{late}'.* types=\{{'n': str\}}"
    with pytest.raises(fl.DataError, match=message):
        fl.read(path).count()
    assert fl.read(path, types={"n": str}).count() == 30_001
    assert fl.read(path, columns=["id"]).count() == 30_001


def test_one_type_holds_for_all_files(tmp_path):
    save(tmp_path / "a.csv", "x,y\n1,1\n")
    save(tmp_path / "b.csv", "y,x\nz,2.5\n")
    assert repr([(row["x"], row["y"]) for row in read(tmp_path)]) == repr([(1.0, "1"), (2.5, "z")])


def test_decimal_commas_are_read_where_they_are_certain(cells):
    assert cells("1,5", "2", "-0,25", delimiter=";") == [1.5, 2.0, -0.25]
    with pytest.raises(fl.DataError, match=r'1,234, whose comma may .* decimal=","'):
        cells("1,234", "56", delimiter=";")
    assert cells("1,234", delimiter=";", decimal=",") == [1.234]


def test_a_point_among_semicolons_may_set_thousands_apart(cells):
    with pytest.raises(fl.DataError, match=r'12\.000, whose point may .* decimal="\."'):
        cells("12.000", "7", delimiter=";")
    assert repr(cells("12.000", "7", delimiter=";", decimal=",")) == "[12000, 7]"
    assert cells("12.000", "7.5", delimiter=";") == [12.0, 7.5]
    assert cells("1.234", delimiter="\t") == [1.234]


@pytest.mark.parametrize(
    "text",
    ["x;n\n1.234,5;12.000\n", 'x,n\n"1,234.5","12,000"\n', "x\tn\n1\xa0234,5\t12\xa0000\n"],
)
def test_one_column_settles_how_all_write_their_numbers(tmp_path, text):
    assert repr(read(save(tmp_path / "a.csv", text))) == repr([{"x": 1234.5, "n": 12000}])


def test_commas_in_a_cell_may_be_a_list(tmp_path, cells):
    assert cells('"100,200"', '"1,5"') == ["100,200", "1,5"]
    assert read(save(tmp_path / "a.tsv", "p\ttags\n0.5\t8,20\n")) == [{"p": 0.5, "tags": "8,20"}]


def test_a_stray_word_among_numbers_draws_a_warning(cells):
    with pytest.warns(fl.FeedlineWarning, match="mostly numbers.* also holds '#DIV/0!'"):
        assert cells(*"123456789", "#DIV/0!")[0] == "1"


@pytest.mark.slow
def test_line_breaks_within_quotes_are_kept_wherever_a_chunk_ends(tmp_path):
    rows = [{"id": n, "text": "a\r\nb\n" * (n % 7) + "x" * (n % 13) + "\r"} for n in range(12_000)]
    assert read(save(tmp_path / "a.csv", rows)) == rows
    assert outcome(save(tmp_path / "b.csv", rows[:100])) == (rows[:100], [])


def test_the_delimiter_is_not_guessed_from_prose(tmp_path):
    titles = ["It's a dog's life; or not", "Don't look; it's 5\" long", "A | B; 'C' and D"]
    path = save(tmp_path / "a.csv", "id,title\n" + "".join(f"1,{each}\n" for each in titles))
    assert [row["title"] for row in read(path)] == titles
    path = save(tmp_path / "b.csv", "title\n" + "\n".join(titles))
    assert [row["title"] for row in read(path)] == titles


CLEAN = "name,age\nAda,36\nBo,5\n"
ROWS = [{"name": "Ada", "age": 36}, {"name": "Bo", "age": 5}]


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace(",", delimiter) for delimiter in ";\t|"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "\n\nname,age\n\nAda,36\n  \nBo,5\n,\n\n",
        " name , age\nAda,36\nBo,5",
        '"name","age"\n"Ada","36"\n"Bo","5"\n',
        "age, name\n36, Ada\n5, Bo\n",
        "name,age,,\nAda,36,,\nBo,5,,\n",
    ],
)
def test_a_file_as_spreadsheets_save_it_gives_the_clean_rows(tmp_path, text):
    assert read(save(tmp_path / "A.CSV", text)) == ROWS


@pytest.mark.parametrize("title", ["Staff list\n", "Staff list,\n,\n", "Staff\nAs of May\n\n"])
def test_a_title_above_the_header_is_passed_over_with_a_warning(tmp_path, title):
    path, line = save(tmp_path / "a.csv", title + CLEAN), title.count("\n") + 1
    with pytest.warns(fl.FeedlineWarning, match=f"Pass header={line} to confirm"):
        assert read(path) == ROWS
    assert read(path, header=line) == ROWS


def test_spaces_are_dropped_only_where_one_follows_each_delimiter(tmp_path):
    path = save(tmp_path / "a.csv", 'n, a, b\n1, x,"y, z"\n2, v, w\n')
    assert read(path) == [{"n": 1, "a": "x", "b": "y, z"}, {"n": 2, "a": "v", "b": "w"}]
    assert read(save(tmp_path / "b.csv", "n,a\n1, x\n")) == [{"n": 1, "a": " x"}]


def test_a_file_without_a_header_needs_names(tmp_path):
    path = save(tmp_path / "a.csv", "1.5,2\n3.5,4\n")
    with pytest.raises(fl.DataError, match=r"line 1: .* header=\[\.\.\.\]"):
        fl.read(path)
    assert read(path, header=["a", "b"]) == [{"a": 1.5, "b": 2}, {"a": 3.5, "b": 4}]
    assert read(path, header=1) == [{"1.5": 3.5, "2": 4}]


def test_a_header_that_may_be_a_row_draws_a_warning(tmp_path):
    with pytest.warns(fl.FeedlineWarning, match="may be a row"):
        fl.read(save(tmp_path / "a.csv", "1,Ada\n2,Bo\n"))
    assert read(save(tmp_path / "b.csv", "land,2024\nUK,1\n")) == [{"land": "UK", "2024": 1}]


def test_a_late_cell_under_no_name_is_not_lost_in_silence(tmp_path):
    with pytest.raises(
        fl.DataError, match="line 32: field 2 is filled, but the header gives it no"
    ):
        read(save(tmp_path / "a.csv", "n,\n" + "1,\n" * 30 + "2,note\n"))


def test_what_pandas_writes_for_unnamed_columns_is_a_header(tmp_path):
    path = save(tmp_path / "a.csv", ",0,1\n0,5,6\n")
    assert read(path, pandas_index="keep") == [{"column_1": 0, "0": 5, "1": 6}]


def test_a_header_may_be_very_long(tmp_path):
    row = {f"{'gene' * 50}{n}": n for n in range(400)}
    assert read(save(tmp_path / "a.csv", delimited([row], ";"))) == [row]


def test_a_name_that_occurs_twice_is_refused(tmp_path):
    with pytest.raises(fl.DataError, match="line 1: the header names 'a' more than once"):
        fl.read(save(tmp_path / "a.csv", "a,b,a\n1,2,3\n"))


def test_quotation_marks_in_a_tsv_without_quoting_are_text(tmp_path):
    path = save(tmp_path / "a.tsv", 'id\ttext\n1\t"Yes," she said\n2\t"open\n3\tend\n')
    assert [row["text"] for row in read(path)] == ['"Yes," she said', '"open', "end"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"Cy,1,2", "the header has 2 fields, but this row has 3"),
        (b"Cy", "the header has 2 fields, but this row has 1"),
        (b'"Cy,1', "a quote is never closed"),
        (b"C\xff,1", "not valid UTF-8"),
    ],
)
def test_a_malformed_row_is_named_or_skipped(tmp_path, line, reason):
    path = save(tmp_path / "a.csv", CLEAN.encode() + line + b"\n")
    with pytest.raises(fl.DataError, match=f"a.csv, line 4: {reason}"):
        read(path, encoding="utf-8")
    rows, faults = outcome(path, encoding="utf-8")
    assert (rows, len(faults)) == (ROWS, 1)


def test_a_line_break_in_a_cell_is_an_error_after_multiline_false(tmp_path):
    with pytest.raises(fl.DataError, match=r"line 5: .*multiline is False"):
        read(save(tmp_path / "a.csv", people(5)), multiline=False)


def test_csv_spectrum_gives_its_expected_values(samples, tmp_path):
    paths = sorted((samples / "csv-spectrum/csvs").iterdir())
    assert paths
    for path in paths:
        expected = json.loads((path.parents[1] / f"json/{path.stem}.json").read_bytes())
        if "crlf" in path.name:  # A checkout may have changed the line ends.
            path = save(tmp_path / path.name, path.read_text().replace("\n", "\r\n"))
        assert read(path, types=dict.fromkeys(expected[0], str)) == expected, path.name


@pytest.mark.slow
@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(*[st.text('a1",;\t \r\n\ufeffé', max_size=6)] * 2), max_size=8),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_is_read(scratch, rows, delimiter, quoting):
    rows = [{"a": a, "b": b, "id": 1} for a, b in [("x", "y"), *rows]]
    path = save(scratch / "a.csv", delimited(rows, delimiter, quoting=quoting))
    assert outcome(path, types={"a": str, "b": str}) == (rows, [])


@pytest.mark.slow
@settings(max_examples=150)
@given(
    texts=st.lists(st.text("0019.-+ex ", max_size=4) | st.just("1" * 17), min_size=1, max_size=3),
    to=st.sampled_from([pa.int64(), pa.float64()]),
)
def test_a_cell_converts_alike_whatever_its_neighbours(texts, to):
    types = dict.fromkeys("xy", CellType(to))
    (values,), errors = convert({"x": pa.array(texts)}, types)
    beside_gaps = {"y": pa.array([""] * (len(texts) + 1)), "x": pa.array([*texts, ""])}
    (_, same_values), same_errors = convert(beside_gaps, types)
    assert (values, errors) == (same_values[:-1], same_errors)


@pytest.mark.slow
def test_a_wide_table_takes_no_call_for_each_column(tmp_path, monkeypatch):
    calls, match = [], pc.match_substring_regex
    monkeypatch.setattr(pc, "match_substring_regex", lambda *a: calls.append(1) or match(*a))
    names, cells = [f"c{n}" for n in range(2000)], ["1", "0.5", "true", "a", ""] * 400
    lines = [names, cells, [cell or "7" for cell in cells], [*cells[:-5], "x", *cells[-4:]]]
    path = tmp_path / "wide.csv"
    path.write_text("".join(",".join(line) + "\n" for line in lines[:3]))
    first, second = fl.read(path).rows()
    assert repr(list(first.values())) == repr([1, 0.5, True, "a", None] * 400)
    assert second["c1999"] == 7
    assert len(calls) < 50
    path.write_text("".join(",".join(line) + "\n" for line in lines))
    with pytest.raises(fl.DataError, match="line 4: column 'c1995' holds 'x'"):
        list(fl.read(path, types={"c0": int, "c1995": int}).rows())


@settings(max_examples=300)
@given(text=st.text('a",\n', max_size=20))
def test_any_text_is_split_as_the_csv_module_splits_it(text):
    data = text.encode()
    records = find_records(data, ",")
    expected = [max(1, len(row)) for row in csv.reader(io.StringIO(text, newline=""))]
    assert records.fields.tolist() == expected
    assert after_last_record(data, ",") in records.bounds[-2:]


@pytest.mark.slow
@settings(max_examples=60)
@given(body=st.text('aa1",,\r\n\n ', max_size=60), multiline=st.booleans())
def test_any_text_gives_rows_or_faults_however_it_is_cut(scratch, body, multiline):
    path = save(scratch / "a.csv", "a,b\n" + body)
    options = {"header": 1, "delimiter": ",", "quote": '"', "types": {"a": str, "b": str}}
    rows, faults = outcome(path, multiline=multiline, nulls=[], **options)
    if not faults:
        found = csv.reader(io.StringIO(body, newline=""))
        expected = [row for row in found if "".join(row).strip(' ,"\r\n')]
        assert [
            [*row.values()] for row in rows if "".join(row.values()).strip(' ,"\r\n')
        ] == expected
