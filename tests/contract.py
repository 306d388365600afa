"""The promises that hold for every pipeline, as one check for every step and format."""

import json
import pickle
import random
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pyarrow as pa

import feedline as fl
from feedline.runtime.prefetch import TaskSizes
from feedline.runtime.run import Run

TINY = TaskSizes(task_rows=3, chunk_bytes=97, first_chunk_bytes=13)
ALONE = TaskSizes(task_rows=1, chunk_bytes=1, first_chunk_bytes=1)
"""Each row is a block and a task by itself, and so has no neighbour."""
LARGE = TaskSizes(first_task_rows=150, first_chunk_bytes=1 << 20)


@contextmanager
def cut_by(chosen):
    usual, Run.sizes = Run.sizes, chosen
    try:
        yield
    finally:
        Run.sizes = usual


def random_cut(seed):
    draw = random.Random(seed).randint
    return TaskSizes(
        task_rows=draw(2, 40),
        first_task_rows=draw(1, 9),
        chunk_bytes=draw(100, 3000),
        first_chunk_bytes=draw(1, 700),
    )


def plain(value):
    """A value in a form that `==` compares exactly: types, NaN and the order of keys included."""
    if isinstance(value, dict) and value.get("valid") is False:
        return "masked"  # What fills its slot depends on the batch around it.
    if isinstance(value, dict):
        return repr({name: plain(cell) for name, cell in value.items()})
    if isinstance(value, pa.Array):
        return (str(value.type), repr(value.to_pylist()))
    if isinstance(value, list) and any(isinstance(item, np.ndarray) for item in value):
        return list(map(plain, value))
    if isinstance(value, np.ndarray):
        return (str(value.dtype), value.shape, value.tobytes())
    return repr(value)


def loader(pipeline, batch_size, **options):
    """A loader whose batches are lists of comparable rows."""
    options.setdefault("workers", 0)
    return fl.Loader(pipeline, batch_size, collate=lambda rows: list(map(plain, rows)), **options)


def joined(given):
    return [row for batch in given for row in batch]


def stream(pipeline, limit=None, seed=0):
    """The first epoch, and the second. An endless stream gives its first `limit` rows instead."""
    one = loader(pipeline, 1, seed=seed)
    return [joined(islice(one, limit)) for _ in range(1 if limit else 2)]


def check_contract(pipeline, expected=None, *, limit=None, seed=0, processes=False, resumes=12):
    """Check order, ranks and resume. `expected` lists the rows, in any order.

    An endless pipeline needs a `limit`. `resumes` is about how many positions to resume from.
    """
    epochs = stream(pipeline, limit, seed)
    assert epochs[0], "the pipeline has no rows to check"
    if expected is not None:
        assert sorted(epochs[0]) == sorted(map(plain, expected))
    check_one_stream(pipeline, epochs[0], limit, seed, processes)
    for world_size, batch_size in ((2, 1), (3, 2), (7, 3)):
        check_ranks(pipeline, epochs[0], world_size, batch_size, limit, seed)
    check_resume(pipeline, epochs, limit, seed, resumes)


def check_one_stream(pipeline, rows, limit, seed, processes):
    def run(batch_size, source=pipeline, **options):
        with loader(source, batch_size, seed=seed, **options) as each:
            return joined(islice(each, limit and -(-limit // batch_size)))[:limit]

    with cut_by(TINY):
        assert run(3, workers=3, memory=1000) == rows  # Blocks spill.
    with cut_by(random_cut(len(rows))):
        assert run(2) == rows
    with cut_by(LARGE):
        assert run(64, pickle.loads(pickle.dumps(pipeline)), workers=1) == rows
    if processes:
        assert run(5, workers=2, executor="processes") == rows
    direct = pipeline.rows(seed)
    assert [plain(row) for row in islice(direct, limit)] == rows
    direct.close()
    if limit is None:
        assert pipeline.count(seed) == len(rows)


def batches(pipeline, batch_size, limit=None, **options):
    """Comparable batches, in a Loader's own format."""
    with fl.Loader(pipeline, batch_size, workers=0, **options) as each:
        return list(map(plain, islice(each, limit)))


def check_batches(pipeline, batch_size, cuts=(LARGE, TINY), limit=None, **options):
    """A batch depends on its own rows alone, types included, wherever blocks are cut."""
    with cut_by(ALONE):
        alone = batches(pipeline, batch_size, limit, **options)
    for number, cut in enumerate(cuts):
        with cut_by(cut):
            memory = 1000 if number % 2 else None
            assert batches(pipeline, batch_size, limit, memory=memory, **options) == alone


def check_ranks(pipeline, rows, world_size, batch_size, limit=None, seed=0, state=None):
    """Each step is the next rows of `rows`, each on one rank. Returns the ranks' one state."""
    size = world_size * batch_size
    steps = -(-len(rows) // size) if limit is None else len(rows) // size
    runs = []
    for rank in range(world_size):
        each = fl.Loader(
            pipeline,
            batch_size,
            seed=seed,
            rank=rank,
            world_size=world_size,
            last="pad",
            collate=list,
            workers=0,
        )
        if state is not None:
            each.load_state_dict(json.loads(json.dumps(state)))
        with cut_by((Run.sizes, TINY, LARGE)[rank % 3]):
            taken = islice(each, None if limit is None else steps)
            runs.append([(batch, each.state_dict()) for batch in taken])
    assert [len(run) for run in runs] == [steps] * world_size

    flagged = any(row == "masked" or "'valid': 'True'" in row for row in rows)
    for step, shares in enumerate(zip(*runs, strict=True)):
        assert all(len(batch) == batch_size and now == shares[0][1] for batch, now in shares)
        seen = [row for batch, _ in shares for row in batch if row.pop("valid")]
        wanted = rows[step * size : (step + 1) * size]
        if flagged:
            wanted = [row for row in wanted if row != "masked"]
            seen = [row | {"valid": True} for row in seen]
        assert sorted(map(plain, seen)) == sorted(wanted)
    return each.state_dict()


def job(pipeline, lanes, world_size, batch_size, steps, states=None):
    """The rows of each step, and every rank's state after the last."""
    ranks = [
        loader(pipeline, batch_size, lanes=lanes, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    for each in ranks if states else ():
        each.load_state_dict(json.loads(json.dumps(states)))
    shares = zip(*(list(islice(each, steps)) for each in ranks), strict=True)
    return [sorted(joined(step)) for step in shares], [each.state_dict() for each in ranks]


def check_resume(pipeline, epochs, limit, seed, resumes):
    rows = epochs[0]
    first = loader(pipeline, 1, seed=seed)
    states = [first.state_dict(), *(first.state_dict() for _ in islice(first, limit))]
    assert all(state.keys() == states[0].keys() for state in states)
    assert {type(value) for state in states for value in state.values()} <= {str, int}

    every = max(1, len(rows) // resumes)
    for done in sorted({*range(0, len(rows), every), len(rows) - 1}):
        resumed = loader(pipeline, 1, seed=seed)
        resumed.load_state_dict(json.loads(json.dumps(states[done])))
        assert joined(islice(resumed, limit and limit - done)) == rows[done:]
        assert resumed.state_dict() == states[-1]
        sought = loader(pipeline, 1, seed=seed)
        sought.seek(done)
        assert sought.peek() == [rows[done]]
        assert sought.state_dict() == states[done] or not done
    middle = len(rows) // 2
    check_ranks(pipeline, rows[middle:], 3, 2, limit, seed, states[middle])

    if limit is None:
        resumed = loader(pipeline, 4, seed=seed)
        resumed.load_state_dict(states[-1])
        assert joined(resumed) == epochs[1]
        jumped = loader(pipeline, 4, seed=seed)
        jumped.set_epoch(1)
        assert joined(jumped) == epochs[1]
