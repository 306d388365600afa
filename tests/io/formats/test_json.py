import gzip
import json

import pyarrow as pa
import pytest
from contract import check_contract, cut_by
from format_files import jsonl, outcome, people, read, save, sorted_keys
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.data import column
from feedline.io.formats.json import Json
from feedline.io.formats.json_parsing import Lines, parse_joined, parse_uniform
from feedline.io.formats.records import line_bounds
from feedline.runtime.prefetch import TaskSizes


def same(found, expected):
    """Equal in type too: 1, 1.0 and True differ, and NaN equals itself."""
    return repr(sorted_keys(found)) == repr(sorted_keys(expected))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_values_that_appear_late_survive_in_any_order_of_files(tmp_path, order):
    early = [{"a": None, "b": [], "meta": {"x": 1}}] * 3
    late = [{"a": "word", "b": [{"c": 1}], "meta": {"x": 2, "y": "new"}, "d": 0.5}]
    parts = [[early, late][which] for which in order]
    paths = [save(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate(parts)]
    assert same(read(paths), parts[0] + parts[1])


def test_a_field_may_change_its_type_from_row_to_row(tmp_path):
    values = ["hi", [{"type": "text", "text": "hi"}], 1, 1.0, True, None, {}, 2**63, -(10**30)]
    rows = [{"content": value} for value in values]
    check_contract(fl.read(save(tmp_path / "a.jsonl", rows)).shuffle(4), rows, resumes=2)


def test_strings_that_look_like_dates_stay_strings_unless_types_says_otherwise(tmp_path):
    rows = [{"day": "2024-02-29", "at": "2024-02-29T12:00:00"}]
    path = save(tmp_path / "a.jsonl", rows)
    assert read(path) == rows
    assert read(path, types={"day": "date"})[0]["day"].isoformat() == "2024-02-29"


def test_the_content_decides_between_lines_and_an_array(tmp_path):
    assert read(save(tmp_path / "a.json.gz", jsonl(people(5)))) == people(5)
    assert read(save(tmp_path / "b.jsonl", json.dumps(people(5)))) == people(5)


def test_a_large_array_is_streamed(tmp_path):
    path = save(tmp_path / "a.json", json.dumps(people(20_000)))
    assert read(path, max_record_bytes=50_000) == people(20_000)


@pytest.mark.slow
def test_a_line_of_20_mb_loads_with_no_option(tmp_path):
    rows = [{"text": "a"}, {"text": "b" * 20_000_000}, {"text": "c"}]
    assert read(save(tmp_path / "a.jsonl", rows)) == rows


def test_all_that_pythons_json_writes_is_read(tmp_path):
    rows = [{"x": float(x)} for x in ("nan", "inf", "-inf", "1e308", "-0.0")]
    rows += [{"x": "\ud83d"}, {"x": "\U0001f600\u2028\0"}, {"x": [2**64]}, {}]
    assert same(read(save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))), rows)


def test_a_row_keeps_its_own_keys_unless_columns_are_named(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"a": 1}, {"a": None, "b": 2}])
    assert read(path) == [{"a": 1}, {"a": None, "b": 2}]
    assert read(path, columns=["b"]) == [{"b": None}, {"b": 2}]


@pytest.mark.slow
def test_a_column_that_appears_late_is_found_or_can_be_declared(tmp_path):
    rows = [{"a": "x" * 1000}] * 3000
    assert read(save(tmp_path / "a.jsonl", [*rows[:300], {"b": 1}]), columns=["b"])[-1] == {"b": 1}
    path = save(tmp_path / "b.jsonl", [*rows, {"b": 1}])
    with pytest.raises(fl.ArgumentError, match=r"no column 'b'.* types=\{'b': \.\.\.\}"):
        fl.read(path, columns=["b"])
    assert read(path, columns=["b"], types={"b": int})[-2:] == [{"b": None}, {"b": 1}]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"n": 1', r"not valid JSON \(unexpected end\)"),
        (b'{"n": 1}{"n": 1}', "Extra data"),
        (b"{'n': 1}", "not valid JSON"),
        (b"[1]", r"a row must be a JSON object, but this is \[1\]"),
        (b'{"n": "\xff"}', "not valid UTF-8"),
        (b'{"n": "one"}', "column 'n' holds 'one', which is not int64"),
    ],
)
def test_a_malformed_line_is_named_after_the_rows_before_it(tmp_path, line, reason):
    path = save(tmp_path / "a.jsonl.gz", b'{"n": 0}\n{"n": 1}\n\n' + line + b'\n{"n": 2}\n')
    options = {"types": {"n": int}, "encoding": "utf-8"}
    rows = fl.read(path, **options).rows()
    assert next(rows) == {"n": 0}
    with pytest.raises(fl.DataError, match=f'a.jsonl.gz, line 4: .*{reason}.*on_error="skip"'):
        next(rows)
    found, faults = outcome(path, **options)
    assert (found, len(faults)) == ([{"n": 0}, {"n": 1}, {"n": 2}], 1)


def test_skipping_keeps_the_promises_up_to_max_errors(tmp_path):
    path = save(tmp_path / "a.jsonl", jsonl(people(6)) + b"{\n}\n" + jsonl(people(6, 6)))
    check_contract(fl.read(path, on_error="skip").shuffle(5), people(12), resumes=3)
    with pytest.raises(fl.DataError, match="more bad rows than max_errors=1"):
        read(path, on_error="skip", max_errors=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"n": 1},\n{"n": 2}', "line 2: the file ends before its array is closed"),
        ('[{"n": 1}]\n[{"n": 2}]', "something follows the array's closing bracket"),
        ('[\n{"n": 1},\n{"n": }\n]', "line 3: not valid JSON"),
        ('{\n"n": 1\n}\n{\n"n": 2\n', "line 4: not valid JSON"),
    ],
)
def test_a_broken_array_is_an_error(tmp_path, text, message):
    with pytest.raises(fl.DataError, match=message):
        read(save(tmp_path / "a.json", text))


def test_origin_counts_rows_from_the_start_of_the_file(tmp_path):
    path = save(tmp_path / "a.jsonl", "\n" + "\n\n".join(map(json.dumps, people(5))))
    assert fl.Loader(fl.read(path), 2).origin(1) == [[(str(path), 2)], [(str(path), 3)]]


def test_the_c4_sample_equals_what_json_reads(samples):
    paths = sorted((samples / "c4-sample").iterdir())
    lines = [line for path in paths for line in gzip.decompress(path.read_bytes()).splitlines()]
    assert len(lines) == 30
    assert read(samples / "c4-sample") == list(map(json.loads, lines))


awkward = st.text('ab"\\{}[],: \n\té\U0001f600', max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | awkward,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.filterwarnings("ignore:.*Pass orient=")  # One drawn row may look like a table.
@settings(max_examples=60)
@given(
    rows=st.lists(st.dictionaries(st.sampled_from("abc"), values, min_size=1), max_size=6),
    layout=st.sampled_from(["lines", "array", "indented array", "indented"]),
    escaped=st.booleans(),
)
def test_what_json_writes_is_read(scratch, rows, layout, escaped):
    options = {"ensure_ascii": escaped, "indent": 2 if "indented" in layout else None}
    parts = [rows] if "array" in layout else rows
    text = "\n".join(json.dumps(part, **options) for part in parts)
    found, faults = outcome(save(scratch / "a.json", text))
    assert same(found, rows)
    assert not faults


STRINGS = [
    b'"a"',
    b'"\\ud83d\\ude00"',
    b'"\\ud83d"',
    b'"\\udc00"',
    b'"\xff"',
    b'"\t"',
    b'"\\u0000"',
]
NUMBERS = [b"1", b"-0", b"1.0", b"1e2", b"01", b"+1", b"1.", b"9223372036854775808", b"1e999"]
OTHERS = [b"null", b"true", b"NaN", b"-NaN", b"Inf", b"-Infinity", b"[]", b"[Inf]", b'{"x": Inf}']
TEMPLATE = b'{"s": %b, "n": %b, "rest": {"x": %b, "y": [%b]}}'
USUAL = (b'"2024-01-01"', b"7", b"0.5", b"0.5")
ODD_LINES = [
    *(
        TEMPLATE % (*USUAL[:place], cell, *USUAL[place + 1 :])
        for place in range(4)
        for cell in STRINGS + NUMBERS + OTHERS
    ),
    *(TEMPLATE % USUAL + tail for tail in (b"\r", b" ", b"{}", b"\0}", b"}", b"//}")),
    *(b"", b"{}", b'{"s": "a"}', b'{"n": 1, "s": "a"}', b'{"s": "a", "s": "b", "n": 1}'),
    *(b'{"s": "a", "n": 1, "more": 1}', b'{"s": "a",\n"n": 1}{"s": "a", "n": 1}'),
]


def test_arrow_parses_only_what_it_reads_as_python_does():
    usual, accepted = TEMPLATE % USUAL, 0
    for line in ODD_LINES:
        data = usual + b"\n" + line + b"\n"
        columns = parse_uniform(data, line_bounds(data), [json.loads(usual)], frozenset("sn"))
        if columns is not None:
            accepted += 1
            row = json.loads(line.decode())
            assert repr([columns[name][1].as_py() for name in "sn"]) == repr([row["s"], row["n"]])
    assert accepted > 10


@pytest.mark.parametrize("end", [b"", b"\n", b"\r\n"])
def test_chunks_that_are_parsed_together_give_what_each_gives_alone(end):
    def shown(parsed):
        columns = [(name, column.cells(values)) for name, values in parsed.data.items()]
        return repr((columns, parsed.offsets.tolist(), list(parsed.bad)))

    usual, joined = b"\n".join([TEMPLATE % USUAL] * 20) + end, 0
    other_order = b'{"n": 1, "s": "a", "rest": {"x": 0.5, "y": [0.5]}}'
    for line in filter(None, [*ODD_LINES, other_order]):
        parts = {900: usual, 3: b"\n".join([TEMPLATE % USUAL] * 2 + [line + end]), 70: usual}
        chunks = [Lines(frozenset("sn"), 100, *each) for each in parts.items()]
        assert list(map(shown, Json.parse_all(chunks))) == [shown(chunk()) for chunk in chunks]
        joined += parse_joined(chunks) is not None
    assert joined > 10


def test_odd_lines_have_the_values_and_faults_of_pythons_json(tmp_path):
    expected, refused = [], 0
    data = b"\n".join([TEMPLATE % USUAL, *ODD_LINES])
    for line in filter(None, data.split(b"\n")):
        try:
            expected.append(json.loads(line.decode()))
        except ValueError:
            refused += 1
    found, faults = outcome(save(tmp_path / "a.jsonl", data), encoding="utf-8")
    assert same(found, expected)
    assert len(faults) == refused


@pytest.mark.parametrize("step", [lambda p: p, lambda p: p.shuffle().map(dict).rename({"n": "m"})])
def test_a_new_key_in_each_row_takes_room_in_proportion_to_the_rows(step, tmp_path, monkeypatch):
    rows = [{"n": n, f"key{n}": n} for n in range(3000)]
    (tmp_path / "keys.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    cells, compact = [], column.compact
    monkeypatch.setattr(column, "compact", lambda v: cells.append(len(v)) or compact(v))
    with cut_by(TaskSizes(first_task_rows=3000, first_chunk_bytes=1 << 20)):
        found = list(step(fl.read(tmp_path / "keys.jsonl")).rows())
    assert sorted(list(row)[1] for row in found) == sorted(f"key{n}" for n in range(3000))
    assert sum(cells) < 100 * len(rows)


@pytest.mark.parametrize(
    ("kind", "cell"),
    [
        (pa.list_(pa.int64()), "[1, %s]"),
        (pa.struct({"a": pa.list_(pa.int8(), 1)}), '{"a": [%s]}'),
        (pa.map_(pa.string(), pa.timestamp("s")), '{"a": %s}'),
    ],
)
def test_a_fraction_is_no_integer_within_a_declared_type(tmp_path, kind, cell):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(f'{{"x": {each}}}\n' for each in (cell % 2.0, "null", cell % 1.5)))
    with pytest.raises(fl.DataError, match=r"line 3: column 'x' holds .*1\.5"):
        list(fl.read(path, types={"x": kind}).rows())
