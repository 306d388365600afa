"""Bad input gives one clear error, as early as it can be known, and loses nothing."""

import os
import subprocess
import sys
import threading

import numpy as np
import pyarrow.compute as pc
import pytest
from contract import check_batches, check_contract
from data import ids_of, numbers

import feedline as fl

N = numbers(10, text="a")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.read("/no/such/folder"), "does not exist"),
        (lambda: fl.read(os.path.dirname(__file__) + "/*.parquet"), "matches no file"),
        (lambda: N.select("idd"), "no column 'idd'.*Did you mean 'id'"),
        (lambda: N.select(["id"]), "a column name must be a string"),
        (lambda: list(N), r"Iterate over pipeline.rows\(\)"),
        (lambda: N.filter(pc.field("id") > 1, on_error="skip"), "an expression takes no"),
        (lambda: N.filter(pc.field("size") > 1), "no column 'size'"),
        (lambda: N.rename({"id": "text"}), "two columns would be named 'text'"),
        (lambda: N.tokenize("bytes", column="body"), "no column 'body'"),
        (lambda: N.pack(8), "no column 'input_ids'"),
        (lambda: N.map("upper"), "takes a function"),
        (lambda: N.map(dict, on_error="ignore"), "on_error must be one of"),
        (lambda: N.map(dict, max_errors=3), 'Pass on_error="skip" as well'),
        (lambda: N.map(dict, on_error="mask").filter(bool), "cannot keep a masked row's slot"),
        (lambda: N.take(-1), "at least 0, but it is -1"),
        (lambda: N.shuffle(0), "window must be an integer of at least 1"),
        (lambda: N.repeat().repeat(), "never ends"),
        (lambda: N.repeat().count(), "never ends"),
        (lambda: N.split([0.5, 0.4]), "add up to 1"),
        (lambda: fl.sample([N, N, N], [1, 2]), "weights has 2 entries, but there are 3"),
        (lambda: fl.sample({"a": N}, {"b": 1}), "weights has the names 'b'"),
        (lambda: fl.sample([N, N], [1, -1]), "that of '1' is -1"),
        (lambda: fl.sample([N, N], [1, float("nan")]), "must be finite"),
        (lambda: fl.sample([N, N], [0, 0]), "All weights are 0"),
        (lambda: fl.sample([N], [1], until="first"), "until must be one of"),
        (lambda: fl.concat([N.repeat(), N]), "nothing can follow it"),
        (lambda: fl.zip([N, N]), "more than one pipeline has the column"),
        (lambda: fl.zip([N.select("id"), N.select("text").take(3)]), "differ in length"),
        (lambda: fl.Loader([{"id": 1}], 1), "Start one with fl.read or fl.source"),
        (lambda: fl.Loader(N, 0), "batch_size"),
        (lambda: fl.Loader(N, 1, rank=2, world_size=2), "rank must be below"),
        (lambda: fl.Loader(N, 1, memory="lots"), "512MB"),
        (lambda: fl.Loader(N, 1, executor="forks"), "executor must be one of"),
    ],
)
def test_a_mistake_is_refused_when_the_pipeline_is_built(build, message):
    with pytest.raises(fl.FeedlineError, match=message):
        build()


def fails_at_seven(row):
    return {"id": row["id"], "x": 1 / (row["id"] - 7)}


@pytest.mark.parametrize("shared", [False, True])
def test_a_failure_comes_after_the_batches_before_it_and_never_looks_like_an_end(shared):
    pipeline = N.map(fails_at_seven)
    loader = fl.Loader(pipeline.filter(bool) if shared else pipeline, 2)
    batches = iter(loader)
    assert ids_of(next(batches) for _ in range(3)) == list(range(6))
    for _ in range(2):
        with pytest.raises(fl.DataError, match=r"map\(fails_at_seven\): row 7") as caught:
            next(batches)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert (loader.epoch, loader.state_dict()["rows"]) == (0, 6)


def test_an_error_names_the_file_and_the_line(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1}\n\n{"id": 7}\n{"id": \n')
    with pytest.raises(fl.DataError, match=r"a\.jsonl, line 4: not valid JSON \(unexpected end\)"):
        list(fl.read(tmp_path).rows())
    with pytest.raises(fl.DataError, match=r"a\.jsonl, line 3: ZeroDivisionError"):
        list(fl.read(tmp_path, on_error="skip").map(fails_at_seven).rows())


def test_skipped_rows_are_counted_listed_and_capped():
    twice = fl.source([{"id": n % 10} for n in range(20)])
    loader = fl.Loader(twice.map(fails_at_seven, on_error="skip", max_errors=2), 4)
    assert len(ids_of(loader)) == 18
    assert loader.stats().skipped == len(loader.stats().errors) == 2
    with pytest.raises(fl.DataError, match="max_errors=1"):
        list(twice.map(fails_at_seven, on_error="skip", max_errors=1).rows())


def test_a_bad_row_that_comes_again_is_listed_once_and_adds_nothing_to_the_cap():
    loader = fl.Loader(N.repeat(3).map(fails_at_seven, on_error="skip", max_errors=1), 4)
    assert len(ids_of(loader)) == 27
    assert (loader.stats().skipped, len(loader.stats().errors)) == (3, 1)


def test_bad_rows_that_were_made_from_one_row_each_count_towards_the_cap():
    children = N.take(1).flat_map(lambda row: [{"id": 7}] * 3)
    with pytest.raises(fl.DataError, match="max_errors=2"):
        list(children.map(fails_at_seven, on_error="skip", max_errors=2).rows())


@pytest.mark.parametrize("join", [fl.concat, fl.round_robin])
def test_a_step_that_would_skip_a_whole_source_warns(join):
    other = fl.source([{"body": "b"}])
    with pytest.warns(fl.FeedlineWarning, match="the source 'b' seems to have no 'text'"):
        join({"a": N, "b": other}).shuffle().tokenize("bytes", on_error="skip")
    with pytest.warns(fl.FeedlineWarning, match="the source 'b' seems to have no 'text'"):
        join({"c": N, "both": join({"a": N, "b": other})}).tokenize("bytes", on_error="skip")
    for mended in (other.rename({"body": "text"}), other.map(lambda row: {"text": row["body"]})):
        joined = join({"a": N, "b": mended}, into="source").tokenize("bytes", on_error="skip")
        assert {row["source"] for row in joined.rows()} == {"a", "b"}
    filled = join({"a": N, "b": other}).map(lambda row: {"text": row.get("text") or "b"})
    assert filled.tokenize("bytes", on_error="skip").count() >= 11
    assert fl.zip([N.take(1), other]).tokenize("bytes", on_error="skip").count() == 1


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (N.map(lambda _: None, on_error="skip"), "Return the row, or drop rows with filter"),
        (N.flat_map(lambda row: row), "must give a list of rows"),
        (N.map_batches(lambda b: {"id": b["id"][:0]}, rowwise=True), "rowwise=True promises"),
        (N.map_batches(lambda b: {"a": [1], "b": [1, 2]}), "differ in length"),
        (N.map(dict).select("size"), "no column 'size'"),
        (N.filter(lambda _: False).repeat(), "no rows to go on with"),
        (N.map(lambda _: 1 / 0, on_error="mask"), "No row is good"),
        (fl.zip([N.select("id"), N.select("text").filter(bool).take(3)]), "'1' ended before '0'"),
    ],
)
def test_a_mistake_that_only_running_shows_is_named_too(pipeline, message):
    with pytest.raises(fl.DataError, match=message):
        list(pipeline.rows())


@pytest.mark.slow
def test_a_dead_worker_is_replaced_and_one_that_always_dies_is_an_error(tmp_path):
    def dies_once(row):
        if row["id"] == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return row

    with fl.Loader(N.map(dies_once), 2, executor="processes", workers=1) as loader:
        assert ids_of(loader) == list(range(10))
    assert (tmp_path / "died").exists()
    with pytest.raises(fl.WorkerError, match="A worker process died"):
        list(N.map(lambda _: os._exit(1)).rows(executor="processes", workers=1))


def test_what_cannot_reach_a_process_is_named():
    lock = threading.Lock()
    with pytest.raises(fl.WorkerError, match=r"Cannot send map\(<lambda>\)"):
        list(N.map(lambda row: lock and row).rows(executor="processes", workers=1))


@pytest.mark.slow
def test_a_missing_extra_gives_the_install_command():
    program = (
        "import sys; sys.modules['torch'] = None; import feedline as fl;"
        "fl.Loader(fl.source([{'n': 1}]), 1, format='torch')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "MissingExtraError" in done.stderr
    assert 'pip install ".[torch]"' in done.stderr


def test_a_seed_in_the_place_of_a_window_draws_a_warning():
    with pytest.warns(fl.FeedlineWarning, match="A seed goes to the Loader"):
        N.shuffle(42)


def test_a_warning_points_into_a_package_whose_name_begins_with_feedline():
    caller = os.path.join(os.path.dirname(fl.__file__) + "_extras", "job.py")
    with pytest.warns(fl.FeedlineWarning) as warned:
        exec(compile("N.shuffle(42)", caller, "exec"))
    assert warned[0].filename == caller


def test_a_map_that_names_what_it_writes_is_held_to_that():
    rows = fl.source([{"a": [1], "b": [2], "c": 3}])

    def moved(row):
        row["d"] = row.pop("a")
        return row

    assert next(rows.map(moved, writes=["a", "d"]).rows()) == {"b": [2], "c": 3, "d": [1]}
    assert next(rows.map(lambda row: {"c": 4}, writes="c").rows()) == {"a": [1], "b": [2], "c": 4}
    for function in (moved, lambda row: row | {"b": [3]}):
        with pytest.raises(fl.DataError, match=r"gave a new '[bd]', but writes names only 'a'"):
            next(rows.map(function, writes="a", on_error="skip").rows())


def test_a_map_that_names_what_it_writes_leaves_the_types_of_the_rest():
    rows = fl.source({"a": np.arange(4, dtype=np.int8), "b": np.ones(4, np.float16)})
    batch = fl.Loader(rows.map(lambda row: {"c": row["a"]}, writes="c"), 4).peek()
    assert [values.dtype for values in batch.values()] == [np.int8, np.float16, np.int64]


def test_a_map_that_names_what_it_writes_may_remove_it_from_some_rows():
    rows = fl.source([{"n": 0, "x": 0}, {"n": 1}, {"n": 2, "x": 2, "y": 2}, {"n": 3, "y": 3}])
    odd = rows.map(lambda row: {"x": -1} if row["n"] % 2 else {}, writes=["x", "never"])
    kept = [{"n": 0}, {"n": 1, "x": -1}, {"n": 2, "y": 2}, {"n": 3, "y": 3, "x": -1}]
    check_contract(odd, kept)
    check_batches(odd, 2)
    assert set(fl.Loader(odd, 2).peek()) == {"n", "x"}


def test_a_run_that_skips_every_row_says_so_with_the_first_error(tmp_path):
    (tmp_path / "a.jsonl").write_text("{oops\n" * 3)
    failing = fl.source([{"n": 0}] * 3).map(lambda row: 1 / row["n"], on_error="skip")
    for pipeline, why in [
        (failing, "ZeroDivisionError"),
        (fl.read(tmp_path / "a.jsonl", on_error="skip"), "line 1"),
        (fl.source([{"n": 9}] * 3).batch_by_length("n", max_total=2, too_long="skip"), "too long"),
    ]:
        with pytest.warns(fl.FeedlineWarning, match=f"No row is left, and 3 were skipped.*{why}"):
            assert not list(pipeline.rows())
    with pytest.warns(fl.FeedlineWarning, match="No row is left"):
        assert len(list(fl.concat([fl.source([{"n": 1}]), failing]).rows())) == 1


@pytest.mark.slow
def test_a_long_pass_that_skips_every_row_says_so_early():
    rows = fl.source({"n": [0] * 50_000 + [1]}).map(lambda r: {"n": 1 / r["n"]}, on_error="skip")
    with pytest.warns(fl.FeedlineWarning, match="No row has come yet.*row 0.*ZeroDivision"):
        assert list(rows.rows()) == [{"n": 1}]


@pytest.mark.parametrize("on_error", ["skip", "mask"])
@pytest.mark.parametrize("step", ["read_bytes", "tokenize"])
def test_a_row_that_lacks_a_column_takes_no_other_row_with_it(step, on_error):
    cell = b"x" if step == "read_bytes" else "x"
    rows = numbers(50).map(lambda row: row | {"text": cell} if row["id"] % 7 else row)
    name = "text" if step == "read_bytes" else "bytes"
    loader = fl.Loader(getattr(rows, step)(name, on_error=on_error), 50, collate=list)
    good = [row["id"] for batch in loader for row in batch if row.get("valid", True)]
    assert good == [n for n in range(50) if n % 7]
    assert loader.stats().skipped + loader.stats().masked == 8
