import json

import numpy as np
import pyarrow as pa
import pytest
from table_fixtures import stored  # noqa: F401

import feedline as fl
from feedline import scan
from feedline.distributed.shards import shard_of
from feedline.pipeline import op_of
from feedline.runtime.run import RunOptions

ROWS = 1200


def jitter(row, rng):
    return row | {"noise": rng.random()}


def centred(batch):
    return batch | {"gap": batch["n"] - batch["n"].mean()}


STEPS = {
    "nothing": lambda data: data,
    "shuffle": lambda data: data.shuffle(100).map(jitter, rng=True),
    "split": lambda data: data.split([0.7, 0.3])[0],
    "filter, shuffle": lambda data: data.filter(lambda row: row["n"] % 3).shuffle(50),
    "flat_map": lambda data: data.flat_map(lambda row: [row] * (row["n"] % 3)).map(
        jitter, rng=True
    ),
    "concat": lambda data: fl.concat([data.split([0.5, 0.5])[0], fl.source([{"n": -1}])]),
    "runs": lambda data: data.map_batches(centred, batch_rows=70),
    "filter, take": lambda data: data.filter(lambda row: row["n"] % 2).shuffle().take(400),
}


@pytest.fixture(params=["parquet", "jsonl", "one jsonl"])
def numbers(request, stored, tmp_path):  # noqa: F811
    parts = np.split(np.arange(ROWS), 1 if request.param == "one jsonl" else 6)
    if request.param == "parquet":
        return stored(*(pa.table({"n": part}) for part in parts))
    for index, part in enumerate(parts):
        lines = (json.dumps({"n": n}) + "\n" for n in part.tolist())
        (tmp_path / f"{index}.jsonl").write_text("".join(lines))
    return fl.read(tmp_path)


def shards(pipeline, world_size):
    ops = (shard_of(op_of(pipeline, "test"), rank, world_size) for rank in range(world_size))
    return [
        [row for block in scan.blocks(op, RunOptions(), seed=3) for row in block.rows()]
        for op in ops
    ]


@pytest.mark.slow
@pytest.mark.parametrize("steps", STEPS)
def test_the_shards_hold_exactly_the_rows_of_the_stream(numbers, steps):
    pipeline = STEPS[steps](numbers)
    expected = sorted(map(repr, pipeline.rows(seed=3)))
    for world_size in (2, 5):
        found = shards(pipeline, world_size)
        assert sorted(repr(row) for shard in found for row in shard) == expected
    assert all(shards(pipeline, 2))


@pytest.mark.parametrize("steps", ["split", "filter, shuffle", "flat_map", "runs"])
def test_each_row_is_worked_on_by_one_rank_only(numbers, steps):
    seen = []
    shards(STEPS[steps](numbers.map(lambda row: seen.append(row["n"]) or row)), 3)
    assert len(seen) == len(set(seen)) > ROWS / 2


def test_a_rank_does_not_parse_the_text_files_of_another(tmp_path):
    for index in range(2):
        (tmp_path / f"{index}.jsonl").write_text(f'{{"n": {index}}}\n')
    op = op_of(fl.read(tmp_path).filter(lambda row: True), "test")
    (tmp_path / "1.jsonl").unlink()
    assert [block.rows() for block in scan.blocks(shard_of(op, 0, 2), RunOptions())] == [[{"n": 0}]]
