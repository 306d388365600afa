"""Random pipelines over untidy rows give one stream under any ranks, workers, cuts and memory."""

import json
from itertools import islice

import pyarrow.compute as pc
import pytest
import vectorised
from contract import ALONE, check_batches, check_ranks, cut_by, joined, loader
from data import KINDS, by_bytes, small, stored, untidy
from hypothesis import Phase, assume, example, given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.pipeline import op_of
from feedline.runtime.prefetch import TaskSizes

LIMIT = 24


def as_document(row):
    return {"id": sum(row["input_ids"]), "text": str(row["position_ids"])[:9]}


def on_every_column(step):
    """Where a row may lack a column that the plan does not know of, a function fills it in."""

    def build(pipeline, _):
        schema = op_of(pipeline, "test").properties.schema
        known = schema.types.keys() >= set(vectorised.filled({})) and schema.names
        return step(pipeline if known else pipeline.map(vectorised.filled))

    return build


def packed(pipeline, n, mode):
    tokens = pipeline.tokenize("bytes")
    return tokens.pack(n + 6, mode=mode, too_long="split").map(as_document)


STEPS = {
    "map": lambda p, n: p.map(lambda row, rng: row | {"id": int(rng.integers(99))}, rng=True),
    "filter": lambda p, n: p.filter(lambda row: row["id"] % (n + 1)),
    "chance": lambda p, n: p.filter(lambda _, rng: rng.random() < 0.8, rng=True),
    "where": lambda p, n: p.filter(pc.field("id") != n),
    "flat_map": lambda p, n: p.flat_map(lambda row: [row] * (row["id"] % 3)),
    "runs": lambda p, n: p.map_batches(lambda b: b | {"id": b["id"].cumsum()}, batch_rows=n),
    "shuffle": lambda p, n: p.shuffle(n if n < 9 else None),
    "on disk": lambda p, n: p.shuffle(f"{n / 2}KB"),
    "take": lambda p, n: p.take(4 * n),
    "skip": lambda p, n: p.skip(n),
    "repeat": lambda p, n: p.repeat(2 if n < 7 else None),
    "concat": lambda p, n: packed(p, n, "concat"),
    "whole": lambda p, n: packed(p, n, "whole"),
    **{f"vectorised {name}": on_every_column(step) for name, step in vectorised.STEPS.items()},
}
UNTIL = st.sampled_from(["shortest", "longest", "once", "never"])
SOURCES = st.tuples(st.just("source"), st.sampled_from(KINDS), st.sampled_from([1, 7, 23]))
PLANS = st.recursive(
    SOURCES,
    lambda plans: st.one_of(
        *[st.tuples(st.just("step"), plans, st.sampled_from(sorted(STEPS)), st.integers(1, 9))] * 3,
        st.tuples(st.sampled_from(["sample", "turns", "chain"]), plans, plans, UNTIL),
    ),
    max_leaves=4,
)
CUTS = st.builds(
    TaskSizes,
    task_rows=st.integers(1, 30),
    chunk_bytes=st.integers(30, 2000),
    first_chunk_bytes=st.integers(1, 500),
)
STAGES = st.lists(st.tuples(st.integers(1, 7), st.integers(1, 4), st.integers(0, 3)), max_size=4)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        (kind, size): stored(kind, untidy(size, 100 * size), tmp_path_factory.mktemp(kind))
        for kind in KINDS
        for size in (1, 7, 23)
    }


def build(plan, sources):
    kind, *rest = plan
    if kind == "source":
        return sources[tuple(rest)]
    if kind == "step":
        return STEPS[rest[1]](build(rest[0], sources), rest[2])
    parts = [build(each, sources) for each in rest[:2]]
    if kind == "chain":
        return fl.concat(parts)
    return (
        fl.sample(parts, [2, 3], until=rest[2])
        if kind == "sample"
        else fl.round_robin(parts, until=rest[2])
    )


def unbroken(pipeline, seed):
    """Rows and the state before each, over two epochs or up to the limit."""
    one, rows, states = loader(pipeline, 1, seed=seed), [], []
    states.append(one.state_dict())
    for _ in range(2):
        for batch in islice(one, LIMIT - len(rows)):
            rows += batch
            states.append(one.state_dict())
    return rows, states


def position(state):
    """`carried` only saves work. A run that was resumed after a mix had ended lacks its entry."""
    return {key: value for key, value in state.items() if key not in ("carried", "check")}


def next_rows(one, count):
    rows = []
    for _ in range(2):
        rows += joined(islice(one, count - len(rows)))
    return rows


SHORTEST = (
    "sample",
    ("step", ("source", "gzip", 7), "chance", 1),
    ("source", "parquet", 23),
    "shortest",
)


def as_large(pipeline):
    windows = {"window_bytes": 900, "disk_part_bytes": 500, "first_window": 4}
    return by_bytes(pipeline, pack_window=8, first_pack_window=2, **windows)


@pytest.mark.slow
@pytest.mark.parametrize("ordered", [small, as_large])
@pytest.mark.filterwarnings("ignore:filter.*the first rows have no")
@settings(max_examples=60, phases=[Phase.explicit, Phase.generate])
@given(plan=PLANS, seed=st.integers(0, 3), cut=CUTS, workers=st.integers(0, 3), stages=STAGES)
@example(
    ("step", ("step", SHORTEST, "repeat", 1), "shuffle", 5),
    0,
    TaskSizes(),
    2,
    [(3, 2, 2), (7, 1, 1)],
)
def test_a_random_pipeline_keeps_the_promises(sources, ordered, plan, seed, cut, workers, stages):
    try:
        pipeline = ordered(build(plan, sources))
        with cut_by(ALONE):
            rows, states = unbroken(pipeline, seed)
    except fl.FeedlineError as error:
        assume(not any(reason in str(error) for reason in ("has no rows", "never ends")))
        raise
    assume(rows)

    with cut_by(cut):
        for done, state in enumerate(states[:-1]):
            resumed = loader(
                pipeline,
                1,
                seed=seed,
                workers=workers * (done % 4 == 0),
                memory=1000 if done % 3 == 0 else None,
            )
            resumed.load_state_dict(json.loads(json.dumps(state)))
            wanted = rows[done : done + (3 if done % 10 else LIMIT)]
            assert next_rows(resumed, len(wanted)) == wanted
            assert position(resumed.state_dict()) == position(states[done + len(wanted)])

    check_batches(pipeline, 3, [cut, cut], LIMIT // 3, seed=seed)

    # A chain of resumes within the first epoch, each on another number of ranks.
    length = sum(state["epoch"] == 0 for state in states[:-1])
    done, state = 0, states[0]
    for world_size, batch_size, steps in stages:
        stop = done + world_size * batch_size * steps
        if not done < stop < length:
            continue
        state = check_ranks(pipeline, rows[done:stop], world_size, batch_size, LIMIT, seed, state)
        assert state == states[stop]
        done = stop
