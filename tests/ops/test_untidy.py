"""A row's result never depends on the rows that share its block."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from contract import ALONE, LARGE, TINY, check_batches, check_contract, cut_by, plain, random_cut
from data import ids, small, stored, untidy
from vectorised import STEPS, X, encoded, filled, narrowed, with_ids

import feedline as fl

ROWS = untidy(36)
CUTS = (ALONE, TINY, LARGE, random_cut(0))
OTHERS = {
    "rename": lambda p: p.rename({"word": "w"}),
    "select": lambda p: p.select("seq", "n"),
    "order of keys": lambda p: fl.concat([p.rename({"id": "i"}).tokenize("bytes")], into="s").map(
        lambda row: {"keys": str([*row])}
    ),
    "tokenize": lambda p: p.tokenize("bytes", max_length=9),
    "pack": lambda p: p.map(with_ids).pack(5),
    "encoder": encoded,
    "zip": lambda p: fl.zip([p.map_batches(narrowed, rowwise=True), p.map(lambda _: {"one": 1})]),
}


def jsonl(path, rows):
    (path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return fl.read(path / "rows.jsonl")


def one_answer(pipeline, cuts=CUTS):
    """The rows, which must be the same under every cut."""
    answers = []
    for cut in cuts:
        with cut_by(cut):
            answers.append(list(pipeline.rows(workers=0)))
    assert all([*map(plain, each)] == [*map(plain, answers[0])] for each in answers)
    return answers[0]


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("dicts", marks=pytest.mark.slow),
        "jsonl",
        pytest.param("parquet", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("step", [*STEPS, *OTHERS])
def test_a_step_gives_the_same_rows_and_batches_under_any_cut(step, kind, tmp_path):
    pipeline = (STEPS | OTHERS)[step](stored(kind, ROWS, tmp_path))
    assert one_answer(pipeline)
    check_batches(pipeline, 3)


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_a_step_keeps_the_contract_where_the_plan_knows_no_types(step, tmp_path):
    source = small(stored("jsonl", ROWS[:20], tmp_path)).shuffle(8)
    check_contract(STEPS[step](source.map(filled)), resumes=1)


@pytest.mark.parametrize("kind", ["dicts", "jsonl", "table"])
def test_a_batch_depends_on_its_own_rows_alone(kind, tmp_path):
    source = stored(kind, ROWS, tmp_path)
    check_batches(source, 2, pad={"n": -1, "x": 0, "flag": 0})
    check_batches(source, 1, format="arrow")
    check_batches(source.select("n", "word", "meta"), 2, format="arrow")


def test_a_mask_in_other_batches_does_not_take_a_batchs_own_away():
    rows = [{"input_ids": [5], "attention_mask": [0]}, {"input_ids": [6]}, {"labels": [1]}]
    check_batches(fl.source(rows), 1)


def test_integers_among_floats_are_floats_to_an_expression(tmp_path):
    source = jsonl(tmp_path, [{"x": 3.5 if n % 97 == 96 else 3} for n in range(300)])
    for pipeline in (source, source.filter(lambda row: row["x"])):
        kept = one_answer(pipeline.filter(X / 2 > 1.2), CUTS[1:])
        assert plain(kept) == plain(list(source.rows()))


def test_a_row_that_does_not_fit_the_sample_keeps_its_own_type():
    source = fl.source([{"x": 3}] * 1030 + [{"x": 3.5}, {"x": 3}, {"x": None}, {"x": 2**63}])
    seen = source.map_batches(lambda b: {"type": [str(b["x"].dtype)] * len(b["x"])}, rowwise=True)
    types = [row["type"] for row in seen.rows()]
    assert types == ["int64"] * 1030 + ["float64", "int64", "object", "uint64"]
    assert list(source.take(1033).filter(X / 2 > 1.2).rows()) == [{"x": 3.5}]


@pytest.mark.parametrize(
    ("odd", "form", "wanted"),
    [(0.5, "numpy", "float64"), (None, "numpy", "object"), (0.5, "arrow", "double")],
)
@pytest.mark.parametrize("kind", ["dicts", "jsonl", "parquet"])
def test_a_rowwise_function_sees_one_type(kind, odd, form, wanted, tmp_path):
    seen = set()

    def note(batch):
        seen.add(str(batch["v"].dtype if form == "numpy" else batch["v"].type))
        return batch

    rows = [{"v": odd if n % 9 == 4 else 60} for n in range(30)]
    source = stored(kind, rows, tmp_path, shards=[1])
    one_answer(source.map_batches(note, rowwise=True, format=form))
    assert seen == {wanted}


def test_rows_that_a_filter_has_tidied_keep_their_types_and_keys(tmp_path):
    rows = [{"n": None, "b": 1}, {"n": 0.5}, {"n": 1, "a": 2}, {"n": 0, "a": 3}]
    tidy = jsonl(tmp_path, rows).filter(lambda row: "a" in row)
    looked_up = tidy.map_batches(lambda b: b | {"n": np.array([7, 8])[b["n"]]}, rowwise=True)
    assert plain(one_answer(looked_up)) == plain([{"n": 8, "a": 2}, {"n": 7, "a": 3}])


def test_a_null_of_no_known_type_is_given_as_one_that_the_function_takes():
    rows = fl.source([{"x": None, "s": None}, {"x": 1.5, "s": "a"}]).map(dict)
    doubled = one_answer(rows.map_batches(lambda b: b | {"x": b["x"] * 2}, rowwise=True))
    assert plain(doubled) == plain([{"x": np.nan, "s": None}, {"x": 3.0, "s": "a"}])
    upper = rows.map_batches(lambda t: {"s": pc.utf8_upper(t["s"])}, format="arrow", rowwise=True)
    assert one_answer(upper) == [{"s": None}, {"s": "A"}]


@pytest.mark.parametrize("first", [{}, {"s": None, "m": None}, {"m": {}}, {"m": "n/a"}])
def test_an_expression_takes_a_null_or_absent_value_in_the_first_row(first, tmp_path):
    rest = [{"s": "abc"[: n % 4], "m": {"a": "abc"[: n % 4], "b": [n, "x"]}} for n in range(1, 9)]
    source = jsonl(tmp_path, [{"id": n, **row} for n, row in enumerate([first, *rest])])
    for field in (pc.field("s"), pc.field("m", "a")):
        kept = source.filter((pc.utf8_length(field) > 2) | field.is_null())
        assert [row["id"] for row in one_answer(kept)] == [0, 3, 7]


def test_a_nested_field_that_the_sample_lacks_is_pointed_out():
    with pytest.warns(fl.FeedlineWarning, match="have no 'm.lnag'"):
        fl.source([{"m": {"lang": "en"}}]).filter(pc.field("m", "lnag") == "en")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda p: p.filter(pc.field("id") / X >= 0), "row 4 of the source.*divide by zero"),
        (lambda p: p.filter(pc.field("s") >= 0), "row 4 of the source.*no kernel"),
        (lambda p: p.map(dict).rename({"x": "y"}), "row 4 of the source.*two columns"),
    ],
)
def test_an_error_comes_at_its_own_row(step, message):
    rows = [{"id": n, "x": 1, "s": 1} for n in range(7)]
    rows[4] |= {"x": 0, "s": "a", "y": 1}
    for cut in CUTS:
        with cut_by(cut), pytest.raises(fl.DataError, match=message):
            list(step(fl.source(rows)).rows(workers=0))


def test_a_column_of_rows_that_are_gone_clashes_with_nothing():
    rows = fl.source([{"id": 0, "y": 1}, {"id": 1, "x": 1}]).map(dict).filter(lambda r: r["id"])
    assert one_answer(rows.rename({"x": "y"})) == [{"id": 1, "y": 1}]
    left, right = (fl.source(each).map(dict) for each in ([{"k": 1}, {}], [{}, {"k": 2}]))
    assert one_answer(fl.zip([left, right])) == [{"k": 1}, {"k": 2}]


def test_a_row_without_a_folders_column_gets_the_folders_value(tmp_path):
    for year in (1, 2):
        (tmp_path / f"year={year}").mkdir()
        jsonl(tmp_path / f"year={year}", [{"a": 0, "year": 7}, {"a": 1}])
    assert [row["year"] for row in one_answer(fl.read(tmp_path))] == [7, 1, 7, 2]


def test_an_encoder_is_the_same_under_any_cut(tmp_path):
    source = fl.source([{"c": value} for value in [True, 1, 2, None, 1.0, 2.5] * 2])
    for cut in CUTS:
        with cut_by(cut):
            assert plain(source.fit(fl.Categories("c")).categories["c"]) == "[1.0, 2.0, 2.5]"


@pytest.mark.parametrize("held", [list, pa.Table.from_pylist])
def test_an_encoder_takes_an_empty_list_or_nan_for_a_missing_list(held):
    missing = np.nan if held is list else None
    rows = [{"v": [], "c": missing}, {"v": [1, 2], "c": ["a"]}, {"v": [3, 6], "c": []}]
    source = fl.source(held(rows))
    encoder = source.fit(fl.Scale("v", fill=9), fl.Categories("c"))
    found = [(row["v"].tolist(), row["c"]) for row in one_answer(source.map_batches(encoder))]
    assert found == [([9, 9], []), ([-1, -1], [0]), ([1, 1], [])]


def test_groups_by_length_are_the_same_under_any_cut(tmp_path):
    source = stored("jsonl", ROWS, tmp_path).filter(lambda row: row.get("seq") is not None)
    check_batches(source.batch_by_length("seq", max_total=5), None)


def test_what_is_stored_is_the_same_under_any_cut(tmp_path):
    source = stored("jsonl", ROWS, tmp_path / "in").map_batches(narrowed, rowwise=True)
    tables = []
    for number, cut in enumerate(CUTS):
        with cut_by(cut):
            cached = source.cache(tmp_path / f"cache{number}", key="k", workers=0)
            kept = source.select("id", "n", "word", "meta", "narrow")
            (part,) = kept.write_parquet(tmp_path / f"out{number}", key="k", workers=0)
        assert [*map(plain, cached.rows())] == [*map(plain, source.rows())]
        tables.append(pq.read_table(part))
    assert all(table.equals(tables[0]) for table in tables)
    assert tables[0]["id"].to_pylist() == ids(source)
    assert tables[0]["word"].type == pa.large_string()


def test_rows_that_leave_a_function_only_short_batches_are_pointed_out():
    clips = fl.source([{"x": np.zeros(n)} for n in range(60)])
    clips = clips.map_batches(lambda batch: batch, rowwise=True)
    with cut_by(LARGE), pytest.warns(fl.FeedlineWarning, match="each call gets only a few"):
        assert [len(row["x"]) for row in clips.rows(workers=0)] == list(range(60))


def test_parquet_takes_a_flag_among_floats_only_if_it_is_told_to(tmp_path):
    source = fl.source([{"x": 1.5}, {"x": True}])
    with pytest.raises(fl.DataError, match="bool and float do not mix"):
        source.write_parquet(tmp_path / "refused")
    (part,) = source.write_parquet(tmp_path / "told", types={"x": float})
    assert pq.read_table(part)["x"].to_pylist() == [1.5, 1.0]
