"""Every step, over every kind of source, keeps the contract."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from contract import check_contract
from data import KINDS, as_table, ids, small, stored, untidy

import feedline as fl

ROWS = untidy(45)
ODD = pc.bit_wise_and(pc.field("id"), 1) == 1


def odd(row):
    return row["id"] % 2


def fails_on_fives(row):
    return {"id": row["id"], "ratio": 10 // (row["id"] % 5)}


def running_total(batch):
    return {"total": batch["id"].cumsum()[::2]}


def text_as(row, new, value):
    return dict((new, value) if name == "text" else (name, cell) for name, cell in row.items())


def steps(rows):
    """Each step, and the rows that it makes of these if they are easily told."""
    documents = [{"id": row["id"], "text": row["text"]} for row in rows]
    return {
        "none": (lambda p: p, rows),
        "map": (lambda p: p.map(lambda r: {"n": r["id"] * 2}), [{"n": n * 2} for n in range(45)]),
        "map rng": (lambda p: p.map(lambda r, g: r | {"x": g.random()}, rng=True), None),
        "map skip": (
            lambda p: p.map(fails_on_fives, on_error="skip"),
            [fails_on_fives(row) for row in rows if row["id"] % 5],
        ),
        "map writes": (
            lambda p: p.map(lambda r: {"text": len(r["text"])}, writes="text").filter(ODD),
            [row | {"text": len(row["text"])} for row in rows[1::2]],
        ),
        "resample": (lambda p: p.resample(weights="id", window=8), None),
        "filter": (lambda p: p.filter(odd), rows[1::2]),
        "filter rng": (lambda p: p.filter(lambda _, g: g.random() < 0.5, rng=True), None),
        "expression": (lambda p: p.filter(pc.field("id") >= 20), rows[20:]),
        "flat_map": (
            lambda p: p.flat_map(lambda r: [r] * (r["id"] % 3)),
            [row for row in rows for _ in range(row["id"] % 3)],
        ),
        "map_batches": (lambda p: p.map_batches(running_total, batch_rows=7), None),
        "rowwise": (
            lambda p: p.map_batches(lambda b: {"n": b["id"] + 1}, rowwise=True, batch_rows=4),
            [{"n": n + 1} for n in range(45)],
        ),
        "select": (lambda p: p.select("id"), [{"id": n} for n in range(45)]),
        "drop": (
            lambda p: p.drop("text", "meta", "n").filter(odd).drop("x"),
            [
                {k: v for k, v in r.items() if k not in ("text", "meta", "n", "x")}
                for r in rows[1::2]
            ],
        ),
        "rename": (
            lambda p: p.rename({"text": "t"}),
            [text_as(r, "t", r["text"]) for r in rows],
        ),
        "take": (lambda p: p.take(17), rows[:17]),
        "skip": (lambda p: p.skip(17), rows[17:]),
        "repeat": (lambda p: p.shuffle(8).repeat(2), rows * 2),
        "shuffle whole": (lambda p: p.shuffle(), rows),
        "shuffle": (lambda p: p.shuffle(8), rows),
        "split": (lambda p: p.split([0.6, 0.4])[0].shuffle(8), None),
        "tokenize": (
            lambda p: p.tokenize("bytes"),
            [text_as(r, "input_ids", [*r["text"].encode(), 256]) for r in rows],
        ),
        "pack": (lambda p: p.shuffle(8).tokenize("bytes").pack(10), None),
        "pack whole": (
            lambda p: p.tokenize("bytes").pack(12, mode="whole", too_long="split"),
            None,
        ),
        "concat": (lambda p: fl.concat([p.take(4), p.filter(odd)]), rows[:4] + rows[1::2]),
        "zip": (lambda p: fl.zip([p.select("id"), p.select("text")]).shuffle(8), documents),
        "once": (
            lambda p: fl.sample([p.shuffle(8), p.take(5)], [1, 1], until="once"),
            rows + rows[:5],
        ),
        "longest": (
            lambda p: fl.sample({"a": p, "b": p.take(5).shuffle()}, [3, 1], into="s"),
            None,
        ),
        "shortest": (
            lambda p: fl.sample([p.shuffle(8), p.take(9)], [2, 1], until="shortest"),
            None,
        ),
        "round_robin": (lambda p: fl.round_robin([p.take(20), p.skip(39)]).shuffle(8), None),
    }


@pytest.mark.parametrize(
    "kind",
    [
        "dicts",
        pytest.param("jsonl", marks=pytest.mark.slow),
        pytest.param("parquet", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("step", steps(ROWS))
def test_a_step_keeps_the_contract(step, kind, tmp_path):
    build, expected = steps(as_table(ROWS).to_pylist() if kind == "parquet" else ROWS)[step]
    check_contract(build(small(stored(kind, ROWS, tmp_path))), expected, resumes=4)


@pytest.mark.parametrize(
    "kind", [KINDS[0], *(pytest.param(k, marks=pytest.mark.slow) for k in KINDS[1:])]
)
def test_an_endless_stream_keeps_the_contract(kind, tmp_path):
    source = small(stored(kind, ROWS, tmp_path)).shuffle(8)
    check_contract(source.repeat(), limit=120, resumes=4)
    check_contract(fl.sample([source, source.take(7)], [2, 1], until="never"), limit=60, resumes=2)


def test_masked_rows_keep_their_slots():
    pipeline = fl.source(ROWS).map(fails_on_fives, on_error="mask").shuffle()
    check_contract(pipeline, resumes=4)
    loader = fl.Loader(pipeline, 4)
    batches = list(loader)
    assert len(batches) == len(loader) == 12
    good = sorted(n for batch in batches for n in batch["id"][batch["valid"]])
    assert good == [n for n in range(45) if n % 5]
    assert loader.stats().masked == 9


@pytest.mark.slow
def test_processes_give_the_stream_of_threads(tmp_path):
    source = small(stored("gzip", ROWS, tmp_path)).shuffle(8).filter(lambda row: row["id"] % 4)
    noisy = source.map(lambda row, rng: {"text": row["text"] * rng.integers(3)}, rng=True)
    check_contract(noisy.tokenize("bytes").pack(9), processes=True, resumes=2)


def test_split_parts_are_disjoint_whole_and_the_same_under_every_seed_and_order():
    rows = fl.source([{"id": n, "user": n % 200} for n in range(2000)])
    train, valid = (set(ids(part)) for part in rows.split([0.9, 0.1]))
    assert (len(train | valid), len(train & valid)) == (2000, 0)
    assert 160 < len(valid) < 240
    assert set(ids(rows.shuffle().split({"t": 0.9, "v": 0.1})["v"], seed=3)) == valid
    by_user = [{n % 200 for n in ids(part)} for part in rows.split([0.5, 0.5], by="user")]
    assert not by_user[0] & by_user[1]


def test_map_batches_sees_fixed_runs_and_builds_a_class_once_a_worker():
    built = []

    class Sizes:
        def __init__(self):
            built.append(self)

        def __call__(self, table):
            return {"id": [len(table)]}

    pipeline = fl.source(ROWS).select("id").map_batches(Sizes, format="arrow", batch_rows=10)
    assert [row["id"] for row in pipeline.rows(workers=1)] == [10, 10, 10, 10, 5]
    assert len(built) == 1


def test_a_function_that_changes_its_row_leaves_the_source_as_it_was():
    def grow(row):
        row["items"].append(1)
        return row

    pipeline = fl.source([{"items": []}]).map(grow).repeat(2)
    assert list(pipeline.rows()) == [{"items": [1]}] * 2


def test_a_wide_table_keeps_its_values_and_types_through_a_shuffle(tmp_path):
    kinds = ["int8", "uint16", "float16", "float32", "int64", "float64", "date32", "int32"]
    for file in range(3):
        values = pa.array(range(20 * file, 20 * file + 20), pa.int32())
        table = pa.table({kind: values.cast(kind) for kind in kinds})
        if file == 2:  # A null keeps this file's blocks in columns.
            table = table.set_column(3, "float32", pa.array([None, *range(19)], pa.float32()))
        pq.write_table(table, tmp_path / f"{file}.parquet", row_group_size=10)
    pipeline = small(fl.read(tmp_path)).shuffle(16)
    check_contract(pipeline, pq.read_table(tmp_path).to_pylist(), resumes=2)
    for batch in fl.Loader(pipeline, 7, format="arrow"):
        assert pa.table(batch).schema == table.schema


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_long_rows_keep_the_contract_through_a_shuffle(kind, tmp_path):
    rows = [{"id": n, "text": f"{n:04}" * (400 + n)} for n in range(40)]
    check_contract(small(stored(kind, rows, tmp_path, shards=[1] * 5)).shuffle(30), rows, resumes=2)
